"""A group's own log, and what its events add up to. Each of its runs is an ordinary run in a folder within."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, TypeAdapter

from kforge.runs import events as ev
from kforge.runs.disk import read_log
from kforge.runs.folder import read_history
from kforge.runs.history import History
from kforge.runs.result import GroupResult
from kforge.runs.types import Settings

RUN_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]*"  # it is also a folder, and an anchor in the report


class GroupStarted(ev.BaseEvent):
    """The first line, whose `type` says what kind of group it is. Each run begins with `settings`."""

    type: str = "grouped"
    format: int = ev.FORMAT
    version: str
    settings: Settings
    replay_of: str | None = None


class Grouped(GroupStarted):
    name: str


class Added(ev.BaseEvent):
    """These runs are begun, each in the folder of its name."""

    type: Literal["added"] = "added"
    runs: tuple[Annotated[str, Field(pattern=f"^{RUN_NAME}$")], ...]


class Section(NamedTuple):
    """What a kind of group adds to the transcript, to `show` and to the report, whose tile for it says `brief`.

    The report draws `bars`: each has a name, a share of the whole, and a word for its colour.
    """

    title: str
    brief: str
    text: str
    rows: list[list[str]]
    caption: str = ""
    yaml: str = ""
    texts: tuple[int, ...] = (0, 1)  # the columns that hold no figures
    bars: Sequence[tuple[str, float, str]] = ()


class Group:
    """A kind of group extends it with events of its own, and with what those add to the result and its views.

    `end` is why the group stopped outside a run's own search. An `Ended` that says "running" takes it back.
    """

    noun: ClassVar[str] = "run"
    has_many: ClassVar[bool] = False  # runs, so that its own sections come before any word on those
    _first: ClassVar[type[GroupStarted]] = Grouped
    _events: ClassVar[TypeAdapter[Any]] = TypeAdapter(Added | ev.Noted | ev.Benchmarked | ev.Ended)

    def __init__(self, folder: Path, started: GroupStarted) -> None:
        self.folder, self.started = folder, started
        self.name, self.description = started.name if isinstance(started, Grouped) else "", ""
        self.folders: dict[str, str] = {}  # of its runs, by their names
        self.own_minutes = 0.0  # spent outside its runs
        self.end: ev.Ended | None = None
        self.notes: list[str] = []
        self.benchmarks: list[ev.Benchmarked] = []

    @classmethod
    def read(cls, folder: Path) -> Self:
        return read_log(folder, lambda line: cls(folder, cls._first.model_validate_json(line)), cls._events)

    def add(self, event: ev.BaseEvent) -> None:
        match event:
            case Added():
                self.folders |= {name: name for name in event.runs}
            case ev.Noted():
                self.notes.append(event.text)
            case ev.Benchmarked():
                self.benchmarks.append(event)
            case ev.Ended():
                self.end = None if event.status == "running" else event

    @cached_property
    def histories(self) -> dict[str, History]:
        """Each run's history, by name. A search that has the runs open replaces this with the live ones."""
        return {name: read_history(self.run_of(name)) for name in self.folders}

    @property
    def names(self) -> Sequence[str]:
        return list(self.folders)

    def run_of(self, name: str) -> Path:
        return self.folder / self.folders[name]

    def title(self, name: str) -> str:
        return f"The {name} {self.noun}"

    def extended(self, result: GroupResult) -> GroupResult:
        """The result, with the fields that this kind of group adds."""
        return result

    def sections(self) -> list[Section]:
        return []

    def best_file(self) -> str | None:
        """The group's own `best.cu`, if its runs' leaders make one."""
        return None
