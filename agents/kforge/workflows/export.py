"""Hands a run's winner over: as a folder that needs no kforge, or as a function."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kforge.exporter import prepared
from kforge.exporter.files import all_files, library_files, pair_files
from kforge.exporter.interface import drop_in_name, module_notes
from kforge.exporter.naming import export_name
from kforge.exporter.winner import Winner
from kforge.runs import events as ev
from kforge.runs.folder import read_history, read_source
from kforge.runs.group.folder import read_group, read_result
from kforge.runs.group.model import Model
from kforge.runs.group.pair import Pair, read_pair
from kforge.runs.hand_edits import edit_notes
from kforge.runs.history import History
from kforge.runs.result import result_of
from kforge.runs.types import BUILTIN, PASSES
from kforge.workflows.inputs.tasks import PathLike
from kforge.workflows.model.export import store_files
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
    `archs` have a winner each, and all else is said of the first. With `portable`, there is a kernel for other GPUs.
    A model's is a `store` of winners.
    """

    folder: str
    name: str
    winner: int | None
    verdict: Verdict | None
    device: str
    arch: str
    archs: tuple[str, ...]
    portable: bool
    times_us: dict[str, float] | None
    files: tuple[str, ...]
    notes: tuple[str, ...]
    module: str | None = None
    store: bool = False
    halves: "dict[str, ExportResult] | None" = None


def export(
    run: PathLike,
    *more: PathLike,
    out: PathLike,
    name: str | None = None,
    layer: bool = False,
    _say: Say = lambda _: None,
) -> ExportResult:
    """Writes the run's winner, or a pair's two, into `out`, which must be new or empty. `name` may replace the task's.

    `more` are runs of that task for other architectures. With `layer`, Hugging Face's `kernels` can load the drop-in.
    Of models' runs it writes a store of their winners.
    It needs no GPU and no compiler. A run without a winner raises `InputError`.
    """
    folder, runs, said = Path(out).absolute(), [Path(each) for each in (run, *more)], list[str]()

    def say(text: str) -> None:
        said.append(text)
        _say(text)

    groups = [read_group(each) for each in runs]
    if unlike := [each for each, group in zip(runs, groups, strict=True) if type(group) is not type(groups[0])]:
        for each in (each for each, group in zip(runs, groups, strict=True) if not group):
            read_history(each)  # it may be no run at all
        raise InputError(f"{unlike[0]} is not a run of the same task as {runs[0]}")
    if models := [each for each in groups if isinstance(each, Model)]:
        if name or layer:
            raise InputError(f"{run}: a model's winners have no --name and no --layer; export a region's run for those")
        return _model_result(folder, out, models)
    if pairs := [each for each in groups if isinstance(each, Pair)]:
        task = _one_task(runs, [each.task for each in pairs], layer)
        name = export_name(task.name, Source(text=""), name)
        name = f"{name}_op" if name in PASSES else name  # both passes' folders lie beside the package
        sides = [_winners([pair.run_of(side) for pair in pairs], name, say, f"_{side}") for side in PASSES]
        if sides[0][0].device.arch != sides[1][0].device.arch:
            raise InputError(f"{run}: its two passes were last checked on different kinds of GPU; resume it first")
        files = _fill(folder, out, lambda: pair_files(name, task, *sides, layer=layer))
        result = _pair_result(folder, files, name, task, *sides)
    else:
        winners = _winners(runs, name, say)
        task = _one_task(runs[:1], [winners[0].task], layer)
        result = _result(winners, folder, _fill(folder, out, lambda: all_files(winners, layer)))
    notes = (*(note for each in runs for note in edit_notes(each)), *result.notes, *module_notes(task), *said)
    return result.model_copy(update={"notes": notes})


def load(run: PathLike) -> "Kernel":
    """The run's winner as a function of CuPy arrays: the same as `run` in its export.

    Its first call builds and tests it.
    A run without a winner raises `InputError`, and a machine without a GPU or a compiler `MachineError`.
    """
    if pair := read_pair(Path(run)):
        forward, backward = map(pair.run_of, PASSES)
        raise InputError(f"{run}: this run has two kernels; load {forward} or {backward}, or export it")
    winners = _winners([Path(run)], None, lambda text: None)  # its test runs the task's Python in any case
    if not (gpu := find_gpu()):
        raise MachineError("there is no GPU to load a kernel on; `kforge export` works without one")
    from kforge.exporter.package.wrapper import Kernel

    for note in edit_notes(Path(run)):
        warnings.warn(note, stacklevel=2)
    nvcc, files = find_nvcc(gpu.arch, gpu.driver_major), library_files(winners)
    key = [nvcc.identity, *files, *map(str, files.values())]
    return Kernel(cached_folder("exports", key, lambda folder: _write(folder, files)) / winners[0].name, nvcc.path)


def _one_task(runs: Sequence[Path], tasks: Sequence[Task], layer: bool = False) -> Task:
    """Their kernels get one C interface, and one test of the timed shapes. So the order of keys counts too."""
    documents = (each.model_dump(exclude={"name", "description"}) for each in tasks)
    first, *others = ({key: repr(value) for key, value in each.items()} for each in documents)
    for run, other in zip(runs[1:], others, strict=True):
        if keys := [key for key in first | other if first.get(key) != other.get(key)]:
            saves = " Pairs must save the same tensors: list them under the task's `backward`." * (run.name in PASSES)
            raise InputError(f"{run} is not a run of the same task as {runs[0]}: they differ in `{keys[0]}`.{saves}")
    if layer and not drop_in_name(tasks[0]):
        cause = module_notes(tasks[0]) or ["Its task was not read from a module, as by `kforge init --from`."]
        raise InputError(f"{runs[0]}: a layer needs a drop-in. {cause[0]}")
    return tasks[0]


def _winners(runs: Sequence[Path], name: str | None, say: Say, suffix: str = "") -> list[Winner]:
    """One for each architecture: where each run is now, and then the GPUs on which it was audited before a resume."""
    histories = [read_history(each) for each in runs]
    _one_task(runs, [each.task for each in histories])
    if not (found := prepared.stored(histories[0].task, runs[0])):
        say(f"{runs[0]} has no {prepared.FILE}, which a run writes when it finishes, so export runs its task's Python.")
    elif "portable" not in found.model_fields_set:
        say(f"{runs[0] / prepared.FILE} has no portable kernel. Without that file, export would write one.")
    winners: dict[int, Winner] = {}
    for run, history in zip(runs, histories, strict=True):
        _require_winner(run, history)
        found = found or prepared.prepare(history.task, run)
        if _has_failed(history):
            found = found.model_copy(update={"portable": None})
        if same := winners.get(history.here.device.capability):
            raise InputError(f"{same.folder} and {run} are both for {same.device.arch}; name one run for each")
        winners[history.here.device.capability] = _winner(run, history, found)
    assert found
    for run, history in zip(runs, histories, strict=True):
        for then in _before_resumes(history):
            audit = then.here.audit if then.here.device.is_gpu else None
            if audit and audit.candidate == then.leader and not then.candidates[audit.candidate].entry:
                winners.setdefault(then.here.device.capability, _winner(run, then, found))
    headers = {path: "" for each in winners.values() for path in each.source.headers}
    name = export_name(histories[0].task.name, Source(text="", headers=headers), name) + suffix
    return [dataclasses.replace(each, name=name, prepared=found) for each in winners.values()]


def _require_winner(run: Path, history: History) -> None:
    result = result_of(history, run.absolute().name)
    if result.winner is None or result.verdict == "rejected":
        raise InputError(f"{run}: this run has no winner, as no kernel has passed its checks; resume it first")
    if entry := history.candidates[result.winner].entry:
        raise InputError(
            f"{run}: nothing has beaten its baseline, {entry.file}, so there is no CUDA to export. "
            "Keep your own kernel, or resume the run with more rounds or a model"
        )


def _has_failed(history: History) -> bool:
    """Whether the checks rejected all of the built-in Coder's kernels. An export's own test is weaker than they are."""
    own = (history.report(each.id) for each in history.candidates.values() if each.author == BUILTIN)
    return {each.verdict for each in own if each} == {"rejected"}


def _before_resumes(history: History) -> Iterator[History]:
    """The run as it stood when it left each earlier device, the latest first."""
    started, moves = history.events[0], [at for at, each in enumerate(history.events) if isinstance(each, ev.Placed)]
    assert isinstance(started, ev.Started)
    for end in reversed(moves[1:]):
        then = History(started)
        for event in history.events[1:end]:
            then.add(event)
        yield then


def _winner(run: Path, history: History, found: prepared.Prepared) -> Winner:
    assert history.leader is not None
    candidate, audit = history.candidates[history.leader], history.here.audit
    report = audit.report if audit and audit.candidate == candidate.id else history.report(candidate.id)
    assert report
    source = read_source(run, candidate)
    source = reachable(source) if report.built and report.built.is_cut else source
    result = result_of(history, run.absolute().name)
    return Winner(history.task.name, run, history.task, result, history.here.device, candidate, source, report, found)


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


def _result(winners: Sequence[Winner], folder: Path, files: list[str]) -> ExportResult:
    first, has_portable = winners[0], winners[0].prepared.portable is not None
    notes = [f"{each.device.arch}: " * (len(winners) > 1) + note for each in winners for note in each.caveats]
    return ExportResult(
        folder=str(folder),
        name=first.name,
        winner=first.candidate.id,
        verdict=first.result.verdict,
        device=first.device.name,
        arch=first.device.arch,
        archs=tuple(each.device.arch for each in winners),
        portable=has_portable,
        times_us=first.result.times_us,
        files=tuple(files),
        notes=tuple(notes),
        module=drop_in_name(first.task),
    )


def _pair_result(folder: Path, files: list[str], name: str, task: Task, *sides: Sequence[Winner]) -> ExportResult:
    halves: dict[str, ExportResult] = {}
    for side, winners in zip(PASSES, sides, strict=True):
        own = [path.removeprefix(f"{side}/") for path in files if path.startswith(f"{side}/")]
        halves[side] = _result(winners, folder / side, own)
    forward, backward = halves.values()
    first, second = forward.times_us, backward.times_us if forward.device == backward.device else None
    return ExportResult(
        folder=str(folder),
        name=name,
        winner=None,
        verdict=backward.verdict if forward.verdict == "correct" else forward.verdict,
        device=forward.device,
        arch=forward.arch,
        archs=tuple(each for each in forward.archs if each in backward.archs),
        portable=forward.portable and backward.portable,
        times_us={shape: time + second[shape] for shape, time in first.items()} if first and second else None,
        files=tuple(files),
        notes=tuple(f"{side}: {note}" for side, own in halves.items() for note in own.notes),
        module=drop_in_name(task),
        halves=halves,
    )


def _model_result(folder: Path, out: PathLike, models: Sequence[Model]) -> ExportResult:
    files = _fill(folder, out, lambda: store_files(models))
    results = [read_result(each.folder, each.folder.name) for each in models]
    return ExportResult(
        folder=str(folder),
        name=results[0].task,
        winner=None,
        verdict=results[0].verdict,
        device=results[0].device or "",
        arch=results[0].arch or "",
        archs=tuple(dict.fromkeys(each.arch for each in results if each.arch)),
        portable=any("/portable/" in each for each in files),
        times_us=results[0].times_us,
        files=tuple(files),
        notes=(),
        store=True,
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
