"""Begins a run or takes one up again, the same way whether it stands alone or in a group."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

from kforge import __version__
from kforge.llm.replay import Recording
from kforge.loop.promotion import BadBaseline
from kforge.runs import events as ev
from kforge.runs.folder import Listener, Run, new_folder
from kforge.runs.kernel_files import KernelFile, read_kernel
from kforge.runs.types import BASELINE, Settings
from kforge.workflows.inputs.tasks import PathLike
from kforge.workflows.optimize.agent_factory import AgentFactory
from kforge.workflows.optimize.settings import Options, is_over, next_settings
from kforge_toolchain.build.remedies import for_its_author
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task, TaskFile, store_task

ALONE = "."  # the name of a run that is in no group: its folder is the new folder itself


class Start(NamedTuple):
    """What a run begins from. `source` is that of the file `baseline`."""

    loaded: TaskFile
    baseline: Path | None = None
    source: Source | None = None
    recording: Recording | None = None

    @classmethod
    def of(
        cls,
        loaded: TaskFile,
        baseline: PathLike | None = None,
        replay: PathLike | None = None,
        pair: Task | None = None,
    ) -> Self:
        """For a pass, `pair` is its training step."""
        path = KernelFile.of(baseline).path if baseline else None
        source = read_kernel(Path(baseline), loaded.task, pair) if baseline else None
        return cls(loaded, path, source, Recording.of(Path(replay), loaded.task) if replay else None)


@contextlib.contextmanager
def fresh_folder(runs_dir: PathLike, name: str, starts: Mapping[str, Start]) -> Iterator[Path]:
    """It goes again if a baseline is rejected, as it then holds nothing but copies of the user's files."""
    folder = new_folder(Path(runs_dir), name)
    try:
        yield folder
    except BadBaseline as error:
        shutil.rmtree(folder)
        _, path, source, _ = starts[str(error.folder.relative_to(folder))]
        assert path and source
        raise InputError(f"{path}: {for_its_author(str(error), source, path.name)}") from None


@contextlib.contextmanager
def begun(folder: Path, start: Start, settings: Settings, listener: Listener | None = None) -> Iterator[Run]:
    started = ev.Started(version=__version__, task=store_task(start.loaded, folder))
    with contextlib.closing(Run(folder, listener, started)) as run:
        if start.recording:
            start.recording.keep(run)
        # Together, or a kill between them would leave a run that goes on without its baseline.
        baseline = [run.stored(BASELINE, start.source, author="user")] if start.source else []
        run.log(ev.Configured(settings=settings), *baseline)
        yield run


def resumed(run: Run, options: Options, device: Device) -> tuple[ev.Configured, AgentFactory]:
    """The event that takes the run up again, which is still to be logged, and its agents."""
    history = run.history
    recording = Recording.kept_by(run) if history.settings.replay_of and not options.coder else None
    settings = next_settings(options, history, device, recording)
    factory = AgentFactory(settings, history.task, device, recording)
    return ev.Configured(settings=settings, afresh=is_over(history) or options.adds_budget), factory
