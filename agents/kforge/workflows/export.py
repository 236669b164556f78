"""Hands a run's winner over: as a folder that needs no kforge, or as a function."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from kforge.exporter import prepared
from kforge.exporter.files import Winner, all_files, library_files, pair_files
from kforge.exporter.interface import drop_in_name, module_notes
from kforge.exporter.naming import export_name
from kforge.runs.folder import read_history, read_source
from kforge.runs.group.pair import read_pair
from kforge.runs.hand_edits import edit_notes
from kforge.runs.result import result_of
from kforge.runs.types import PASSES
from kforge.workflows.inputs.tasks import PathLike
from kforge_toolchain.backends.gpu.driver import find_gpu
from kforge_toolchain.build.nvcc import find_nvcc
from kforge_toolchain.build.reach import reachable
from kforge_toolchain.cache import cached_folder
from kforge_toolchain.errors import InputError, MachineError, cannot_write
from kforge_toolchain.evaluator import Verdict
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task

if TYPE_CHECKING:
    from kforge.exporter.package.wrapper import Kernel

Say = Callable[[str], None]


class ExportResult(Frozen):
    """`name` starts the C functions' names, and is the Python package's. `files` are paths within `folder`.

    `times_us` is None for an untimed kernel. `notes` say what the run does not vouch for. `module` is the name of the
    drop-in. A pair has `halves`, each with its `winner`, and the sum of their times.
    """

    folder: str
    name: str
    winner: int | None
    verdict: Verdict | None
    device: str
    arch: str
    times_us: dict[str, float] | None
    files: tuple[str, ...]
    notes: tuple[str, ...]
    module: str | None = None
    halves: "dict[str, ExportResult] | None" = None


def export(run: PathLike, *, out: PathLike, name: str | None = None, _say: Say = lambda text: None) -> ExportResult:
    """Writes the run's winner, or a pair's two, into `out`, which must be new or empty. `name` may replace the task's.

    It needs no GPU and no compiler. A run without a winner raises `InputError`.
    """
    folder, said = Path(out).absolute(), list[str]()

    def say(text: str) -> None:
        said.append(text)
        _say(text)

    if pair := read_pair(Path(run)):
        name = export_name(pair.task.name, Source(text=""), name)
        name = f"{name}_op" if name in PASSES else name  # both passes' folders lie beside the package
        forward, backward = (_winner(pair.run_of(side), name, say, f"_{side}") for side in PASSES)
        if forward.device.arch != backward.device.arch:
            raise InputError(f"{run}: its two passes were last checked on different kinds of GPU; resume it first")
        files = _fill(folder, out, lambda: pair_files(name, pair.task, forward, backward))
        task, result = pair.task, _pair_result(folder, files, name, pair.task, forward, backward)
    else:
        winner = _winner(Path(run), name, say)
        task, result = winner.task, _result(winner, folder, _fill(folder, out, lambda: all_files(winner)))
    notes = (*edit_notes(Path(run)), *result.notes, *module_notes(task), *said)
    return result.model_copy(update={"notes": notes})


def load(run: PathLike) -> "Kernel":
    """The run's winner as a function of CuPy arrays: the same as `run` in its export.

    Its first call builds and tests it.
    A run without a winner raises `InputError`, and a machine without a GPU or a compiler `MachineError`.
    """
    if pair := read_pair(Path(run)):
        forward, backward = map(pair.run_of, PASSES)
        raise InputError(f"{run}: this run has two kernels; load {forward} or {backward}, or export it")
    winner = _winner(Path(run), None, lambda text: None)  # its test runs the task's Python in any case
    if not (gpu := find_gpu()):
        raise MachineError("there is no GPU to load a kernel on; `kforge export` works without one")
    from kforge.exporter.package.wrapper import Kernel

    for note in edit_notes(Path(run)):
        warnings.warn(note, stacklevel=2)
    nvcc, files = find_nvcc(winner.device.arch, gpu.driver_major), library_files(winner)
    key = [nvcc.identity, *files, *files.values()]
    return Kernel(cached_folder("exports", key, lambda folder: _write(folder, files)) / winner.name, nvcc.path)


def _winner(folder: Path, name: str | None, say: Say, suffix: str = "") -> Winner:
    history = read_history(folder)
    result = result_of(history, folder.absolute().name)
    if result.winner is None or result.verdict == "rejected":
        raise InputError(f"{folder}: this run has no winner, as no kernel has passed its checks; resume it first")
    candidate = history.candidates[result.winner]
    if candidate.entry:
        raise InputError(
            f"{folder}: nothing has beaten its baseline, {candidate.entry.file}, so there is no CUDA to export. "
            "Keep your own kernel, or resume the run with more rounds or a model"
        )
    audit = history.here.audit
    report = audit.report if audit and audit.candidate == candidate.id else history.report(candidate.id)
    assert report
    source = read_source(folder, candidate)
    source = reachable(source) if report.built and report.built.is_cut else source
    name = export_name(history.task.name, source, name) + suffix
    if not (found := prepared.stored(history.task, folder)):
        say(f"{folder} has no {prepared.FILE}, which a run writes when it finishes, so export runs its task's Python.")
        found = prepared.prepare(history.task, folder)
    return Winner(name, folder, history.task, result, history.here.device, candidate, source, report, found)


def _fill(folder: Path, out: PathLike, make: Callable[[], Mapping[str, str | bytes]]) -> list[str]:
    """Writes the files that `make` gives into a new or empty folder, and gives their paths."""
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{out}: this is not an empty folder, and nothing is overwritten; name a new one")
        files = make()
        _write(folder, files)
    except OSError as error:
        raise cannot_write(out, error, "Name another folder") from None
    return sorted(files)


def _result(winner: Winner, folder: Path, files: list[str]) -> ExportResult:
    return ExportResult(
        folder=str(folder),
        name=winner.name,
        winner=winner.candidate.id,
        verdict=winner.result.verdict,
        device=winner.device.name,
        arch=winner.device.arch,
        times_us=winner.result.times_us,
        files=tuple(files),
        notes=tuple(winner.caveats),
        module=drop_in_name(winner.task),
    )


def _pair_result(folder: Path, files: list[str], name: str, task: Task, *winners: Winner) -> ExportResult:
    halves: dict[str, ExportResult] = {}
    for side, winner in zip(PASSES, winners, strict=True):
        own = [path.removeprefix(f"{side}/") for path in files if path.startswith(f"{side}/")]
        halves[side] = _result(winner, folder / side, own)
    forward, backward = halves.values()
    first, second = forward.times_us, backward.times_us if forward.device == backward.device else None
    return ExportResult(
        folder=str(folder),
        name=name,
        winner=None,
        verdict=backward.verdict if forward.verdict == "correct" else forward.verdict,
        device=forward.device,
        arch=forward.arch,
        times_us={shape: time + second[shape] for shape, time in first.items()} if first and second else None,
        files=tuple(files),
        notes=tuple(f"{side}: {note}" for side, own in halves.items() for note in own.notes),
        module=drop_in_name(task),
        halves=halves,
    )


def _write(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """All of the files or none, and never over another."""
    with contextlib.ExitStack() as undo:
        for name, contents in files.items():
            path = folder / name
            for parent in reversed(path.parents):
                if not parent.is_dir():
                    parent.mkdir()
                    undo.callback(parent.rmdir)
            with path.open("xb") as file:
                undo.callback(path.unlink)
                file.write(contents.encode(errors="replace") if isinstance(contents, str) else contents)
        undo.pop_all()
