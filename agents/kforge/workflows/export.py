"""Hands a run's winner over: as a folder that needs no kforge, or as a function."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from kforge.record.export.files import Winner, all_files, library_files
from kforge.record.export.naming import export_name
from kforge.record.folder import read_history, read_source
from kforge.record.result import result_of
from kforge.workflows.shipped import PathLike
from kforge_toolchain.backends.gpu.driver import find_gpu
from kforge_toolchain.build.nvcc import find_nvcc
from kforge_toolchain.cache import cached_folder
from kforge_toolchain.errors import InputError, MachineError
from kforge_toolchain.examiner import Verdict
from kforge_toolchain.frozen import Frozen

if TYPE_CHECKING:
    from kforge.record.export.package.wrapper import Kernel


class ExportResult(Frozen):
    """`name` starts the C functions' names, and is the Python package's. `files` are paths within `folder`.

    `times_us` is None for an untimed kernel. `notes` say what the run does not vouch for.
    """

    folder: str
    name: str
    winner: int
    verdict: Verdict | None
    device: str
    arch: str
    times_us: dict[str, float] | None
    files: tuple[str, ...]
    notes: tuple[str, ...]


def export(run: PathLike, *, out: PathLike, name: str | None = None) -> ExportResult:
    """Writes the run's winner into `out`, which must be new or empty. `name` is the task's unless it is given.

    It needs no GPU and no compiler. A run without a winner raises `InputError`.
    """
    winner, folder = _winner(Path(run), name), Path(out).absolute()
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{out}: this is not an empty folder, and nothing is overwritten; name a new one")
        files = all_files(winner)
        _write(folder, files)
    except OSError as error:
        raise InputError(f"{out}: cannot write the export here: {error.strerror}") from None
    return ExportResult(
        folder=str(folder),
        name=winner.name,
        winner=winner.candidate.id,
        verdict=winner.result.verdict,
        device=winner.device.name,
        arch=winner.device.arch,
        times_us=winner.result.times_us,
        files=tuple(sorted(files)),
        notes=tuple(winner.caveats),
    )


def load(run: PathLike) -> "Kernel":
    """The run's winner as a function of CuPy arrays: the same as `run` in its export. Its first call builds it.

    A run without a winner raises `InputError`, and a machine without a GPU or a compiler `MachineError`.
    """
    winner = _winner(Path(run), None)
    if not (gpu := find_gpu()):
        raise MachineError("there is no GPU to load a kernel on; `kforge export` works without one")
    from kforge.record.export.package.wrapper import Kernel

    nvcc, files = find_nvcc(winner.device.arch, gpu.driver_major), library_files(winner)
    key = [nvcc.identity, *files, *files.values()]
    return Kernel(cached_folder("exports", key, lambda folder: _write(folder, files)) / winner.name, nvcc.path)


def _winner(folder: Path, name: str | None) -> Winner:
    history = read_history(folder)
    result = result_of(history, folder.absolute().name)
    if result.winner is None or result.verdict == "rejected":
        raise InputError(f"{folder}: this run has no winner, as no kernel has passed its checks; resume it first")
    candidate = history.candidates[result.winner]
    source = read_source(folder, candidate)
    name = export_name(history.task.name, source, name)
    return Winner(name, folder, history.task, result, history.here.device, candidate, source)


def _write(folder: Path, files: Mapping[str, str]) -> None:
    """All of the files or none, and never over another."""
    with contextlib.ExitStack() as undo:
        for name, text in files.items():
            path = folder / name
            for parent in reversed(path.parents):
                if not parent.is_dir():
                    parent.mkdir()
                    undo.callback(parent.rmdir)
            with path.open("x", encoding="utf-8", errors="replace") as file:
                undo.callback(path.unlink)
                file.write(text)
        undo.pop_all()
