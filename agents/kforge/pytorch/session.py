"""What the graphs of one model share: the options, the budget, the run's folder and the lines that are shown."""

import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_type_hints

from pydantic import TypeAdapter, ValidationError

from kforge.bench.table import aligned, one_line
from kforge.pytorch import ranks
from kforge.pytorch.machine import Gpu, Machine
from kforge.pytorch.outline import Outline
from kforge.runs import events as ev
from kforge.runs.group.model import TEXT_COLUMNS, ModelResult, Tried, model_summary, region_rows, together
from kforge.runs.text.markdown import printable
from kforge.workflows.model.search import ModelRun
from kforge.workflows.model.winners import ending
from kforge.workflows.optimize.settings import Options, chosen_model, first_settings
from kforge_toolchain.device import DEFAULT_ARCH, emulated
from kforge_toolchain.errors import InputError, KforgeError
from kforge_toolchain.pools.choice import Where
from kforge_toolchain.text import suggest

MINUTES = 10.0

_SEARCH, _PLACE = map(get_type_hints, (Options, Where))
KEYWORDS = {"minutes", "extra_memory", "runs_dir", *_SEARCH, *_PLACE}


def _say(text: str) -> None:
    if ranks.is_first():
        print(printable(text if text.startswith(" ") else f"kforge: {text}"), file=sys.stderr, flush=True)


@dataclasses.dataclass
class Session:
    """`extra_memory` is the share by which a step's peak may grow.

    One that works `ahead` of training leaves a folder in any case, and searches whatever has no stored outcome.
    """

    options: Options
    where: Where
    minutes: float
    extra_memory: float
    runs_dir: Path
    name: str = "model"
    ahead: bool = False
    say: Callable[[str], None] = _say

    def __post_init__(self) -> None:
        for word, value in (("minutes", self.minutes), ("extra_memory", self.extra_memory)):
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise InputError(f"`{word}` must be a number of 0 or more, not {value!r}")
        first_settings(self.options, emulated(), None)  # it refuses options that do not go together
        self.seconds_left = 60.0 * self.minutes
        self.run: ModelRun | None = None
        self._machines: dict[Any, Machine] = {}
        self._unlogged: list[Tried] = []
        self._names: dict[tuple[str, int], str] = {}
        self.structures: set[str] = set()  # of the graphs that have been compiled

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """From those of `kforge.compile`. `max_minutes` is another name for `minutes`."""
        for name in keywords.keys() - KEYWORDS:
            raise InputError(f"kforge.compile has no keyword {name!r}; {suggest(name, sorted(KEYWORDS))}")
        search, place = ({name: keywords[name] for name in keywords.keys() & names} for names in (_SEARCH, _PLACE))
        for name, value in (search | place).items():
            try:
                TypeAdapter((_SEARCH | _PLACE)[name]).validate_python(value, strict=True)
            except ValidationError as error:
                raise InputError(f"`{name}` is {value!r}. {error.errors()[0]['msg']}") from None
        limits = [each for each in (search.pop("max_minutes", None), keywords.get("minutes")) if each is not None]
        if not isinstance(runs_dir := keywords.get("runs_dir", "runs"), str | os.PathLike):
            raise InputError(f"`runs_dir` must be a path, not {runs_dir!r}")
        return cls(
            Options(**search), Where(**place), [*limits, MINUTES][0], keywords.get("extra_memory", 0), Path(runs_dir)
        )

    @property
    def coder(self) -> str:
        return chosen_model(self.options.coder)

    def machine(self, device: Any) -> Machine | None:
        """None where nothing is to be done for tensors on that device. On the CPU, kernels gain nothing."""
        if device not in self._machines:
            if device.type == "cuda" and not self.where.on_cpu:
                self._machines[device] = Gpu(device.index, self.where.arch)
            elif device.type == "cpu" and (self.ahead or self.where.on_cpu):
                self._machines[device] = Machine(emulated(self.where.arch or DEFAULT_ARCH))
        return self._machines.get(device)

    def place(self, device: Any) -> Where:
        """By default the search has the tensors' own GPU."""
        is_default = (self.where.gpus, self.where.ray, self.where.card) == (None, None, None)
        return Where(gpus=device.index) if is_default and device.index else self.where

    def names_for(self, outlines: Sequence[Outline]) -> list[str]:
        """Of one graph's regions. A region keeps its name in a later graph, and no other has it."""
        found = []
        for at, outline in enumerate(outlines):
            if (key := (outline.key, [each.key for each in outlines[:at]].count(outline.key))) not in self._names:
                count = sum(each.partition("-")[0] == outline.name for each in self._names.values())
                self._names[key] = f"{outline.name}-{count + 1}" if count else outline.name
            found.append(self._names[key])
        return found

    def begun(self, machine: Machine) -> ModelRun:
        """The folder is made by the first search, so a start that finds all in the store leaves none."""
        if self.run is None:
            self.run = ModelRun(self.name, self.runs_dir, self.options, machine.device, self.say)
            self.run.log(*self._unlogged)
        return self.run

    def report(self, tried: Tried, is_new: bool) -> None:
        """A graph that is not `new` stands for one that is logged, at other sizes."""
        if is_new and self.run:
            with self.run.opened() as writer:
                writer.log(tried)
                writer.log(ending(writer))
        elif is_new:
            self._unlogged.append(tried)
        if self.ahead or not tried.regions:
            return
        for line in aligned([list(map(one_line, row)) for row in region_rows(tried.regions)], TEXT_COLUMNS):
            self.say(f"  {line}".rstrip())
        facts = {"run": "", "task": self.name, "status": "finished", "model": self.coder, "device": tried.device}
        self.say(model_summary(ModelResult.model_validate(facts | {"rounds": 0} | together([tried]))))
        if self.run and is_new:
            self.say(f"Transcript: {self.run.folder}/transcript.md")

    def stopped(self, message: str) -> None:
        with contextlib.suppress(KforgeError):  # its folder may be what is at fault
            if self.run and self.run.result.status == "running":
                self.run.log(ev.Ended(status="stopped", message=message))
