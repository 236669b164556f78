"""Gives each region of a model the ordinary search, within one folder, and stores what comes of it."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from kforge import __version__
from kforge.runs import events as ev
from kforge.runs.folder import new_folder
from kforge.runs.group.folder import GroupWriter, read_result
from kforge.runs.group.model import Began, Model, ModelResult, ModelStarted
from kforge.runs.history import History
from kforge.runs.text.describe import verdict_line
from kforge.runs.types import label
from kforge.workflows.model.store import Found, Shapes, Store
from kforge.workflows.model.winners import keep
from kforge.workflows.optimize.main import optimize
from kforge.workflows.optimize.settings import Options, first_settings
from kforge_toolchain.device import Device
from kforge_toolchain.pools.fleet import Fleet

Say = Callable[[str], None]

_REGIONS = "regions"  # so that no search takes the model's folder for that of its own group


class ModelRun:
    """A model's folder. Its graphs are compiled one by one, so its log is open only while one is worked on."""

    def __init__(self, name: str, runs_dir: Path, options: Options, device: Device, say: Say) -> None:
        started = ModelStarted(version=__version__, name=name, settings=first_settings(options, device, None))
        self.folder, self._say = new_folder(runs_dir, name), say
        with contextlib.closing(GroupWriter(self.folder, Model(self.folder, started))) as writer:
            writer.log()
            writer.derive()

    @property
    def result(self) -> ModelResult:
        result = read_result(self.folder, str(self.folder))
        assert isinstance(result, ModelResult)
        return result

    @contextlib.contextmanager
    def opened(self) -> Iterator[GroupWriter]:
        with contextlib.closing(GroupWriter(self.folder, say=self._say)) as writer:
            try:
                yield writer
            finally:
                writer.derive()

    def log(self, *events: ev.BaseEvent) -> None:
        with self.opened() as writer:
            writer.log(*events)

    def search(
        self, writer: GroupWriter, region: str, key: str, shapes: Shapes, task: Path, options: Options, fleet: Fleet
    ) -> Found:
        """The Python files beside `task` are kept in its run. Raises `Unfinished`."""

        def began(folder: Path) -> None:
            for path in task.parent.glob("*.py"):
                shutil.copy(path, folder)
            writer.log(Began(region=region, run=f"{_REGIONS}/{folder.name}", key=key, shapes=shapes))

        result = optimize(
            task,
            runs_dir=self.folder / _REGIONS,
            **dataclasses.asdict(options),
            _listener=lambda event, history: self._follow(region, event, history),
            _fleet=fleet,
            _began=began,
        )
        return keep(result, key, shapes, Store(fleet.device))

    def _follow(self, region: str, event: ev.Event, history: History) -> None:
        """A line for each kernel, under its region's name, since searches go side by side."""
        side = history.task.name.rpartition("_")[2]
        who = f"  {region}, {side}" if side in ("forward", "backward") else f"  {region}"
        if isinstance(event, ev.Evaluated | ev.Audited):
            what = "final audit" if isinstance(event, ev.Audited) else label(event.candidate)
            self._say(f"{who}: {what}: {verdict_line(event.report)}")
        elif isinstance(event, ev.Replied) and event.usage.tokens:
            self._say(f"{who}: {event.model} replied. So far: {history.total_usage}")
