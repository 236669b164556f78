"""Finds the swaps with which the compiled graph is faster, forward and backward, and takes no more memory."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch._dynamo.exc import RestartAnalysis

from kforge.pytorch.faults import cause_of, costing_only
from kforge.pytorch.inductor import Function
from kforge.pytorch.machine import Machine
from kforge.pytorch.steps import Feed
from kforge.pytorch.survey import Region
from kforge.runs.group.model import RegionStatus, StepTimes
from kforge.workflows.model.search import Say
from kforge.workflows.optimize.step_memory import Memory
from kforge_toolchain.outcomes import Times
from kforge_toolchain.timing import Ratio, speedup

_LEAST_GAIN = 1.005
_SLACK_BYTES = 1 << 20
_MOST_TRIALS = 3


class Trial(NamedTuple):
    step: StepTimes
    status: RegionStatus
    refusal: str | None = None
    is_too_large: bool = False


class Trials:
    """The host's time counts unless CUDA graphs will hide it. What is kept for the backward pass counts in a graph
    that `is_part` of a step, since it is held while the rest runs."""

    def __init__(
        self, machine: Machine, feed: Feed, plain: Function, with_host: bool, extra: float, is_part: bool
    ) -> None:
        self._machine, self._feed, self._plain = machine, feed, plain
        self._with_host, self._extra, self._is_part = with_host, extra, is_part
        time = statistics.median(machine.times(feed, [plain], with_host)[0])
        self.plain_memory = machine.memory(feed, plain)
        self.plain_step = self._step(time, time, Ratio(value=1, low=1, high=1), self.plain_memory)

    def best(
        self, regions: Sequence[Region], compiled: Callable[[Sequence[Region]], Function], say: Say
    ) -> tuple[list[Region], StepTimes]:
        """The swaps that are kept, and the step of their `compiled` graph. Each region gets its status."""
        for region in regions:
            assert region.peer and region.kernel
            with costing_only(region, say), region.alone() as feed:
                times = self._machine.times(feed, [region.peer, region.kernel], with_host=False)
                region.pytorch_us, region.kforge_us = map(statistics.median, times)
                region.status = "slower"
        faster = [x for x in regions if not x.reason and (x.kforge_us or 0) < (x.pytorch_us or 0)]
        made = list[Trial]()
        for chosen in subsets(faster, self._is_lean, lambda: made[-1].is_too_large):
            say(f"Trying the step with {', '.join(each.name for each in chosen)}")
            try:
                trial = self._trial(compiled(chosen))
            except RestartAnalysis:
                raise
            except Exception as error:  # without a swap the graph compiles and runs
                trial = Trial(self.plain_step, "left", f"the graph fails with it: {cause_of(error)}")
                for region in chosen:
                    region.has_failed = True  # it may have lacked memory only today
            made.append(trial)
            for region in chosen:
                region.status, region.reason = trial.status, trial.refusal
            if trial.status == "used":
                return chosen, trial.step
            say(f"  Not kept: {trial.refusal}")
        return [], self.plain_step

    def _is_lean(self, region: Region) -> bool:
        assert region.pytorch_memory and region.kernel
        with region.alone() as feed:
            return self._machine.memory(feed, region.kernel).kept <= region.pytorch_memory.kept

    def _trial(self, swapped: Function) -> Trial:
        before, after = self._machine.times(self._feed, [self._plain, swapped], self._with_host)
        ratio = speedup(Times(samples={"step": tuple(after)}), Times(samples={"step": tuple(before)}))
        memory = self._machine.memory(self._feed, swapped)
        step = self._step(statistics.median(before), statistics.median(after), ratio, memory)
        if ratio.low <= 1 or ratio.value < _LEAST_GAIN:
            return Trial(step, "slower", f"with it the step was {ratio}")
        for own, plain in list(zip(memory, self.plain_memory, strict=True))[: 2 if self._is_part else 1]:
            if own > (1 + self._extra) * plain + _SLACK_BYTES:
                cause = (
                    f"with it the step was {ratio.value:.2f}x, and took {own / 2**20:.0f} MiB for {plain / 2**20:.0f}"
                )
                return Trial(step, "left", f"{cause}; `extra_memory` allows more", is_too_large=True)
        return Trial(step, "used")

    def _step(self, before: float, after: float, ratio: Ratio, memory: Memory) -> StepTimes:
        return StepTimes(
            pytorch_us=round(before, 3),
            kforge_us=round(after, 3),
            speedup=ratio,
            pytorch_peak_bytes=self.plain_memory.peak,
            kforge_peak_bytes=memory.peak,
        )


def subsets(
    regions: Sequence[Region], is_lean: Callable[[Region], bool], was_too_large: Callable[[], bool]
) -> Iterator[list[Region]]:
    """All; then the better half, or after too much memory those that are lean alone; then the one that saves most."""

    def ratio(region: Region) -> float:
        return (region.pytorch_us or 0) / (region.kforge_us or 1)

    def saved(region: Region) -> float:
        return len(region.sites) * ((region.pytorch_us or 0) - (region.kforge_us or 0))

    tried, rest = list[set[Region]](), sorted(regions, key=ratio, reverse=True)
    while rest and len(tried) < _MOST_TRIALS:
        tried.append(set(rest))
        yield rest
        lean = [each for each in rest if is_lean(each)] if was_too_large() else []
        if lean and len(lean) < len(rest):
            rest = lean
        elif len(tried) == 1 and len(rest) > 2:
            rest = rest[: (len(rest) + 1) // 2]
        else:
            untried = [each for each in (rest if rest[1:] else regions) if {each} not in tried]
            rest = [max(untried, key=saved)] if untried else []
