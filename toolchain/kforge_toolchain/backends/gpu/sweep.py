"""Times the many choices of one kernel file: all of them briefly, and then the best few at length."""

import ctypes
import random
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kforge_toolchain.backends.base import Watch
from kforge_toolchain.backends.gpu.backend import GpuBackend, GpuGraph, GpuKernel, as_rejection
from kforge_toolchain.backends.gpu.timer import Timer
from kforge_toolchain.check.case import Case
from kforge_toolchain.check.harness import POISONS, Harness
from kforge_toolchain.check.settings import choose_setting
from kforge_toolchain.jobs import CHOICE, Sweep
from kforge_toolchain.outcomes import Rejected, Swept
from kforge_toolchain.task.draw import Data

_FIRST_SAMPLES, _FINALISTS, _FINAL_SAMPLES = 3, 6, 21


class _Blame(Watch):
    """Names the choice whose code runs, so that a fault, a crash or a hang costs only that one."""

    def __init__(self, watch: Watch, choices: int) -> None:
        self._watch, self._choices = watch, choices
        self.choice: int | None = None

    @contextmanager
    def __call__(self, what: str, patience: float = 1) -> Iterator[None]:
        with self._watch(self.on(what), patience):
            yield

    def on(self, text: str) -> str:
        return text if self.choice is None else f"choice {self.choice % self._choices}: {text}"


class _Choice:
    """A kernel that is one choice of a file."""

    def __init__(self, kernel: GpuKernel, number: int, blame: _Blame) -> None:
        self._kernel, self._number, self._blame = kernel, number, blame
        self.stream, self.unsupported, self.runs_ahead = kernel.stream, kernel.unsupported, kernel.runs_ahead

    @property
    def library(self) -> ctypes.CDLL:
        self._choose()
        return self._kernel.library

    def capture(self, arguments: list[Any]) -> GpuGraph:
        self._choose()
        graph = self._kernel.capture(arguments)
        self._blame.choice = None
        return graph

    def _choose(self) -> None:
        self._blame.choice = ctypes.c_int.in_dll(self._kernel.library, CHOICE).value = self._number


def sweep(backend: GpuBackend, watch: Watch, folder: Path, job: Sweep) -> Swept:
    """Raises `Rejected` at the first wrong choice."""
    blame = _Blame(watch, job.choices)
    try:
        return _sweep(backend, blame, folder, job)
    except Rejected as fault:
        raise Rejected(blame.on(str(fault))) from None


def _sweep(backend: GpuBackend, blame: _Blame, folder: Path, job: Sweep) -> Swept:
    kernel, timer = backend.load(job.task, job.source, blame), Timer(backend.device)
    case = Case(choose_setting(backend, job.task, folder, job.task.shapes[job.shape]), Data(0, "timed", real=True))
    numbers = [number for number in range(job.choices) if number not in job.skip]
    trial_of = {number: number + job.choices * job.alone for number in numbers[1:]}
    branches = list(dict.fromkeys([*numbers, *trial_of.values()]))
    harness = Harness(backend, blame, case.setting, [_Choice(kernel, branch, blame) for branch in branches])
    graphs = dict(zip(branches, harness.graphs, strict=True))

    def check(numbers: list[int]) -> None:
        approved = None
        for number in numbers:
            blame.choice = number
            harness.prepare(case.inputs, POISONS[0])
            with harness.running():
                graphs[number].run(0)
            approved, _ = harness.check_outputs(case, POISONS[0], approved)

    def sample(number: int) -> float:
        blame.choice, graph = number, graphs[number]
        assert isinstance(graph, GpuGraph)
        if any(job.task.writes(name) for name in case.inputs):
            harness.prepare(case.inputs, POISONS[0])
        with harness.running(), as_rejection():
            return timer.measure(graph.launch)

    def medians(numbers: list[int], count: int) -> dict[int, float]:
        samples = [{number: sample(number) for number in random.sample(numbers, len(numbers))} for _ in range(count)]
        return {number: round(statistics.median(each[number] for each in samples), 3) for number in numbers}

    check(numbers[:1] if job.alone else numbers)  # it leaves real intermediates in the workspace
    first = medians(list(trial_of.values()), _FIRST_SAMPLES)
    finalists = sorted(trial_of, key=lambda number: first[trial_of[number]])[:_FINALISTS]
    if job.alone:
        check(finalists)
    return Swept(times_us=medians([numbers[0], *finalists], _FINAL_SAMPLES))
