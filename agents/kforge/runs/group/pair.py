"""A pair is a group of two runs, forward and backward. What it adds is the choice of the tensors to save."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from kforge.runs import events as ev
from kforge.runs.disk import is_pair
from kforge.runs.folder import source_of
from kforge.runs.group.result import added
from kforge.runs.group.state import Group, GroupStarted, Section
from kforge.runs.own_files import BEST
from kforge.runs.result import GroupResult, PairResult, Weighed
from kforge.runs.text.describe import saved_text
from kforge.runs.types import PASSES, Pass, require_inside
from kforge_toolchain.build.nvcc import gencode
from kforge_toolchain.errors import InputError
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.task import Task
from kforge_toolchain.task.passes import Passes


class Choice(Frozen):
    """One way to split the pair. `estimate_us` is the cost model's for both passes by shape, where it has one."""

    halves: Passes
    estimate_us: dict[str, float] | None = None


class Paired(GroupStarted):
    """The first line of a pair's log. `choices` are the sets of tensors to save, the most promising first."""

    type: Literal["paired"] = "paired"
    task: Task
    choices: tuple[Choice, ...]


class Screened(ev.BaseEvent):
    """The choices were timed. `times_us` is by a choice's index, then by pass, then by shape.

    `schedules` are the built-in Coder's that took those times, as plain data.
    """

    type: Literal["screened"] = "screened"
    device: str
    minutes: float
    times_us: dict[int, dict[Pass, dict[str, float]]]
    schedules: dict[int, dict[str, dict[str, dict[str, Any]]]] = {}


class Chosen(ev.BaseEvent):
    """A choice is made, and both runs are begun. From the second choice on, their folders end with `count`."""

    type: Literal["chosen"] = "chosen"
    choice: int
    count: int = 1

    @property
    def folders(self) -> dict[str, str]:
        return {name: name if self.count == 1 else f"{name}-{self.count}" for name in PASSES}


class Pair(Group):
    noun, _first = "pass", Paired
    _events = TypeAdapter(Screened | Chosen | ev.Noted | ev.Benchmarked | ev.Ended)

    def __init__(self, folder: Path, started: Paired) -> None:
        super().__init__(folder, started)
        self.task, self.choices = started.task, started.choices
        self.name, self.description = self.task.name, self.task.description
        self.screened: Screened | None = None
        self.chosen: Chosen | None = None
        for task in (self.task, *(getattr(each.halves, name) for each in self.choices for name in PASSES)):
            require_inside(*(tensor.file.path for tensor in task.inputs if tensor.file))

    def add(self, event: ev.BaseEvent) -> None:
        super().add(event)
        match event:
            case Screened():
                self.screened, self.own_minutes, self.end = event, event.minutes, None
            case Chosen():
                self.chosen, self.folders, self.end = event, event.folders, None
                _ = self.passes

    @property
    def names(self) -> Sequence[str]:
        return PASSES

    @property
    def passes(self) -> Passes:
        if self.chosen is None:
            raise InputError(f"{self.folder}: this run has not yet chosen what to save, and has no kernel; resume it")
        return self.choices[self.chosen.choice].halves

    def run_of(self, name: str) -> Path:
        _ = self.passes
        return super().run_of(name)

    # ---- What is saved

    def extended(self, result: GroupResult) -> PairResult:
        return PairResult(**vars(result), saved=self.passes.saved if self.chosen else None, choices=self._weighed())

    def _weighed(self) -> tuple[Weighed, ...]:
        found = []
        for number, choice in enumerate(self.choices):
            forward, times = choice.halves.forward, self.screened.times_us.get(number, {}) if self.screened else {}
            extra = forward.outputs[len(self.task.outputs) :]
            found.append(
                Weighed(
                    saved=choice.halves.saved,
                    saved_bytes={s: sum(each.nbytes(sizes) for each in extra) for s, sizes in forward.shapes.items()},
                    estimate_us=choice.estimate_us,
                    forward_us=times.get("forward"),
                    backward_us=times.get("backward"),
                )
            )
        return tuple(found)

    def sections(self) -> list[Section]:
        def figure(by_shape: Mapping[str, float] | None, shape: str) -> str:
            return f"{by_shape[shape]:.1f}" if by_shape else "-"

        saved = self.passes.saved if self.chosen else None
        rows = [["saved", "shape", "MB", "estimate µs", "forward µs", "backward µs", "step µs"]]
        for each in self._weighed():
            name = saved_text(each.saved) + " (chosen)" * (each.saved == saved)
            times = each.estimate_us, each.forward_us, each.backward_us, added(each.forward_us, each.backward_us)
            for shape, size in each.saved_bytes.items():
                rows.append([name, shape, f"{size / 1e6:.1f}", *(figure(by_shape, shape) for by_shape in times)])
        brief, has_choice = "Open" if saved is None else saved_text(saved), len(self.choices) > 1
        key = ("In the task file, this fixes that choice:", self.fixing_key()) if self.chosen and has_choice else ()
        return [Section("What is saved", brief, self.reason(), rows if has_choice else [], *key)]

    def reason(self) -> str:
        if self.chosen is None:
            return "What to save has not been chosen yet."
        opening = f"The forward pass saves {saved_text(self.passes.saved)} for the backward pass"
        if self.screened and self.screened.times_us:
            return f"{opening}, as measured with untuned kernels on the {self.screened.device}."
        return f"{opening}, by estimate and not by measurement." if self.choices[1:] else f"{opening}."

    def fixing_key(self) -> str:
        return fixing_key(self.passes, self.task)

    # ---- best.cu

    def best_file(self) -> str | None:
        """Both leaders as one file, in which a macro selects the pass."""
        leaders = [(self.run_of(name), each, each.leader) for name, each in self.histories.items()]
        texts = [source_of(folder, history, leader).text for folder, history, leader in leaders if leader is not None]
        if len(texts) < len(PASSES):
            return None
        nvcc = f"nvcc -std=c++17 -O3 {gencode(self.histories['forward'].here.device.arch)} -c"
        return (
            "// The two kernels of a training step, which are built one at a time:\n"
            f"//   {nvcc} -I{self.folders['forward']}/include {BEST}\n"
            f"//   {nvcc} -I{self.folders['backward']}/include -DKFORGE_BACKWARD {BEST}\n"
        ) + _joined(*texts)

    def is_best(self, text: str) -> bool:
        """Whether the text is both runs' current `best.cu` joined, apart from the comment at its top."""
        with contextlib.suppress(OSError, UnicodeError):
            texts = ((self.run_of(name) / BEST).read_text(encoding="utf-8") for name in PASSES)
            return bool(self.chosen) and re.sub(r"\A(//.*\n)*", "", text) == _joined(*texts)
        return False


def fixing_key(passes: Passes, task: Task) -> str:
    """The lines of a task file that ask for kernels with the arguments of these passes."""
    key = passes.as_key(task)
    lists = {"gradients": key.gradients} | ({"constant": key.constant} if key.constant else {})
    lists |= {} if key.in_forward else {"inputs": key.inputs or ()}
    lines = ["backward:", *(f"  {name}: [{', '.join(items)}]" for name, items in lists.items())]
    if key.in_forward:
        return "\n".join([*lines, "  in_forward: true"])
    saved = [f"    {t.name}: {{shape: [{', '.join(t.shape)}], dtype: {t.dtype}}}" for t in key.saved or ()]
    return "\n".join([*lines, *["  saved:"] * bool(saved), *saved])


def _joined(forward: str, backward: str) -> str:
    return (
        f"#ifndef KFORGE_BACKWARD\n\n{forward}\n\n"
        f"#else  // KFORGE_BACKWARD\n\n{backward}\n\n#endif  // KFORGE_BACKWARD\n"
    )


def read_pair(folder: Path) -> Pair | None:
    """The pair in that folder, or None if it holds none."""
    return Pair.read(folder) if is_pair(folder) else None
