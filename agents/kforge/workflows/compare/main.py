"""Kernel files and runs' winners side by side: each is checked, and all are timed in one interleaved benchmark."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kforge.bench.comparison import Comparison, Contender
from kforge.bench.contrast import most_different, totals
from kforge.judge.hindrances import explained
from kforge.profiler.diagnosis import diagnose
from kforge.runs.archive import measured
from kforge.runs.folder import LOG, is_run, read_history, read_source
from kforge.runs.hand_edits import edit_notes
from kforge.runs.history import History
from kforge.runs.kernel_files import KernelFile, read_kernel
from kforge.runs.result import result_of
from kforge.runs.types import label
from kforge.workflows.compare.pair import Compared, compare_pairs
from kforge.workflows.inputs.pair_kernels import read_kernels
from kforge.workflows.inputs.tasks import PathLike, find_task
from kforge_toolchain.build.remedies import for_its_author, in_its_terms
from kforge_toolchain.errors import InputError, KforgeError
from kforge_toolchain.evaluator import Evaluator, Pool, Report
from kforge_toolchain.floor import Floor, under_floor
from kforge_toolchain.outcomes import Failure, Profile, Times, Timings
from kforge_toolchain.pools.choice import Gpus, Where, open_fleet
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature, Task, review_task
from kforge_toolchain.timing import geometric_mean, speedup

Step = Callable[[str], None]


@dataclass(eq=False)
class _Kernel:
    """`file_name` is what messages call its source. `times` are those of the common benchmark."""

    path: Path
    source: Source
    file_name: str
    notes: list[str] = field(default_factory=list)
    name: str = ""
    audited: bool = False
    report: Report = field(init=False)
    times: Times | None = None
    workspace_bytes: dict[str, int] | None = None
    profile: Profile = field(default_factory=Profile)
    metrics: dict[str, dict[str, float]] | None = None


def compare(
    task: PathLike,
    kernels: Sequence[PathLike],
    *,
    no_profile: bool = False,
    arch: str | None = None,
    gpus: Gpus = None,
    ray: str | None = None,
    card: str | None = None,
    _step: Step = lambda what: None,
    _pool: Pool | None = None,
) -> Comparison:
    """Checks each of `kernels`, which are kernel files and run folders, and on a GPU times and profiles them.

    `task` is a task file, or the name of a shipped task. `arch` is what to build for where there is no GPU.
    For a pair, CUDA files come two at a time, the forward kernel first. A kernel in Python comes alone.
    A rejection is a result: only bad input raises `InputError`, and only a fault of the machine `MachineError`.
    A wrong result in the benchmark that no kernel repeats alone raises `KforgeError`.
    """
    loaded = find_task(task)
    if not (paths := [Path(each) for each in ([kernels] if isinstance(kernels, str | os.PathLike) else kernels)]):
        raise InputError("there is nothing to compare; name kernel files or run folders")
    pairs = read_kernels(loaded, paths) if loaded.task.backward else []
    for each in pairs:  # so that a bad one is refused before any is built
        for name, path in each.paths.items():
            _kernel(path, getattr(each.passes, name), loaded.task)
    given = [] if pairs else [_kernel(path, loaded.task) for path in paths]
    _name(given)
    where, notes = Where(gpus, ray, card, arch), [*review_task(loaded)]
    with open_fleet(where, pool=_pool) as fleet, fleet.pool(loaded.folder, notes.append) as pool:
        notes += fleet.notes

        def compare_pass(task: Task, named: Mapping[str, Path]) -> Compared:
            own = [_kernel(path, task, loaded.task) for path in named.values()]
            for kernel, name in zip(own, named, strict=True):
                kernel.name = name
            return _compared(task, own, pool, lambda what: _step(f"{task.name}: {what}"), no_profile, len(pairs) > 1)

        if pairs:
            result: Comparison = compare_pairs(loaded.task, pairs, compare_pass)
        else:
            result = _compared(loaded.task, given, pool, _step, no_profile).comparison
    return result.model_copy(update={"notes": tuple(dict.fromkeys([*notes, *result.notes]))})


def _compared(
    task: Task, kernels: Sequence[_Kernel], pool: Pool, step: Step, no_profile: bool, among_steps: bool = False
) -> Compared:
    """Each is audited, here or by its run, so that none is called correct which `check` would reject.

    `among_steps`, they are passes, and even the fastest of them may be what makes its step slower than another.
    """
    evaluator, device = Evaluator(pool, task), pool.device
    step("building" + ", and measuring the device" * device.is_gpu)
    evaluator.build_ahead(*(each.source for each in kernels))
    for each in kernels:
        step(f"checking {each.name}")
        evaluate = evaluator.challenge if each.audited else evaluator.audit
        each.report = evaluator.second_look(each.source, evaluate(each.source))
        if each.report.built and each.report.is_workable and not each.source.entry:
            each.workspace_bytes = evaluator.workspace_bytes(each.source)
    notes = _time_all(evaluator, kernels, step)
    timed, floors = [each for each in kernels if each.times], evaluator.floors
    fastest = _fastest(timed, floors)
    slower = [each for each in timed if fastest and _is_behind(each, fastest[0])]
    if not no_profile and (among_steps or timed[1:]):
        notes += _profile(evaluator, timed, timed if among_steps else slower, step)
    causes = {each: functools.partial(_causes, each, task, evaluator) for each in kernels}
    whys = {each: _why(each, fastest[0], causes[each]) for each in slower}
    profiles = [each.metrics for each in timed if each.metrics]
    comparison = Comparison(
        task=task.name,
        device=device.name,
        arch=device.arch,
        kernels=tuple(_contender(each, timed, floors, whys.get(each)) for each in kernels),
        speedup_over=timed[0].name if timed else None,
        fastest=tuple(each.name for each in fastest),
        floors_us={shape: floor.us for shape, floor in floors.items()} or None,
        differing={shape: most_different([each[shape] for each in profiles]) for shape in floors if profiles},
        notes=tuple(notes),
    )
    doubted = [each.name for each in timed if _doubt(each, timed, floors)]
    return Compared(comparison, [each.times for each in kernels], doubted, list(causes.values()))


def _kernel(path: Path, task: Task, pair: Task | None = None) -> _Kernel:
    if not (file := KernelFile.of(path).path).is_dir():
        return _Kernel(path, read_kernel(path, task, pair), file.name)
    if not is_run(path):
        raise InputError(f"{path}: this folder is no run, as it has no {LOG}; for its kernel files, give {path}/*.cu")
    history = read_history(path)
    own, wanted = Signature(history.task), Signature(task)
    if own.header != wanted.header:
        raise InputError(
            f"{path}: this run is for the task {history.task.name}, whose kernels take other arguments:\n"
            f"  {own.launch}\nThose of {task.name} take:\n  {wanted.launch}"
        )
    if history.leader is None:
        raise InputError(f"{path}: this run has no winner, as none of its kernels has passed the checks")
    winner = history.candidates[_best_in_cuda(path, history, history.leader)]
    kernel = _Kernel(path, read_source(path, winner), winner.path)
    kernel.notes += edit_notes(path)
    if winner.id != history.leader:
        kernel.notes.append(f"nothing in its run beat its baseline in Python, so this is {label(winner.id)}")
        return kernel
    if (history.task.reference, history.task.shapes) != (task.reference, task.shapes):
        kernel.notes.append(f"its run, of {history.task.name}, had another reference or other shapes")
    else:
        kernel.audited = bool(result_of(history, path.name).times_us) and history.task.constraints == task.constraints
    if not history.here.device.is_gpu:
        kernel.notes.append("its run was never timed, so this is only the last of its kernels that passed")
    return kernel


def _best_in_cuda(path: Path, history: History, leader: int) -> int:
    """A run may be someone else's, so Python that it holds is not run."""
    if not history.candidates[leader].entry:
        return leader
    if not (others := [each for each in measured(history).values() if not history.candidates[each.id].entry]):
        raise InputError(f"{path}: this run has no timed kernel but its baseline in Python; name that file itself")
    return min(others, key=lambda each: each.time).id


def _name(kernels: Sequence[_Kernel]) -> None:
    """The last part of its path, or all of it where that is needed to tell them apart."""
    short = [KernelFile.of(each.path).name for each in kernels]
    names = [name if short.count(name) == 1 else str(each.path) for name, each in zip(short, kernels, strict=True)]
    for index, (name, each) in enumerate(zip(names, kernels, strict=True)):
        earlier = names[:index].count(name)
        each.name = f"{name} ({earlier + 1})" if earlier else name


def _time_all(evaluator: Evaluator, kernels: Sequence[_Kernel], step: Step) -> list[str]:
    """Gives notes. A kernel that fails only now is found by timing each alone, and the others start again."""
    while left := [each for each in kernels if each.report.times]:
        step("timing them in turns")
        outcome = evaluator.time_all([each.source for each in left])
        if isinstance(outcome, Timings):
            for each, times in zip(left, outcome.times, strict=True):
                each.times = times
            return [*outcome.notes]
        for each in left:
            if isinstance(alone := evaluator.time_all([each.source]), Failure):
                facts = {"reason": alone.reason, "stage": alone.stage, "times": None, "partial": False}
                each.report = each.report.model_copy(update={"verdict": "rejected", **facts})
        if all(each.report.times for each in left):
            raise KforgeError(
                "one of these kernels failed while they were timed in turns, and none failed alone, so it is wrong "
                f"only at times. Compare fewer to find it. The fault: {outcome.reason}"
            )
    return []


def _profile(evaluator: Evaluator, timed: Sequence[_Kernel], by_line: Sequence[_Kernel], step: Step) -> list[str]:
    """Gives notes. Where the profiler fails for a first kernel in CUDA, it would for all."""
    for each in timed:
        step(f"profiling {each.name}")
        profile = each.profile = evaluator.profile(each.source, lines=each in by_line)
        if not profile.missing:
            each.metrics = {shape: totals(launches) for shape, launches in profile.shapes.items()}
        elif each is timed[0] and not each.source.entry:
            return [f"there are no metrics: {profile.missing}"]
        else:
            each.notes.append(f"it has no metrics: {profile.missing}")
    return []


def _is_behind(kernel: _Kernel, fastest: _Kernel) -> bool:
    assert kernel.times and fastest.times
    return speedup(fastest.times, kernel.times).is_gain


def _why(kernel: _Kernel, fastest: _Kernel, causes: Callable[[str], str]) -> str:
    """At the shape where it is furthest behind."""
    assert kernel.times and fastest.times
    ratios = {shape: time / fastest.times.medians[shape] for shape, time in kernel.times.medians.items()}
    shape = max(ratios, key=ratios.__getitem__)
    return f"At {shape} it takes {ratios[shape]:.2f} times as long as {fastest.name}. {causes(shape)}"


def _causes(kernel: _Kernel, task: Task, evaluator: Evaluator, shape: str) -> str:
    diagnosis = diagnose(kernel.report.model_copy(update={"times": kernel.times}), kernel.profile, evaluator.floors)
    return in_its_terms(" ".join(explained(diagnosis, shape, task, evaluator.device)), kernel.source, kernel.file_name)


def _ties(one: _Kernel, other: _Kernel) -> bool:
    """By the rule for promotion, neither would take the lead from the other."""
    assert one.times and other.times
    return not (speedup(one.times, other.times).is_gain or speedup(other.times, one.times).is_gain)


def _doubt(kernel: _Kernel, timed: Sequence[_Kernel], floors: dict[str, Floor]) -> str | None:
    """Why its time is not believed. Where all of several are under the floor, it is the floor that is wrong."""
    flags = {each: under_floor(each.times.medians, floors) for each in timed if each.times}
    return None if len(flags) > 1 and all(flags.values()) else flags.get(kernel)


def _fastest(timed: Sequence[_Kernel], floors: dict[str, Floor]) -> list[_Kernel]:
    times = {
        each: geometric_mean(each.times.medians.values())
        for each in timed
        if each.times and each.report.verdict == "correct" and not _doubt(each, timed, floors)
    }
    ranked = sorted(times, key=times.__getitem__)
    return [each for each in ranked if _ties(each, ranked[0])]


def _contender(kernel: _Kernel, timed: Sequence[_Kernel], floors: dict[str, Floor], why: str | None) -> Contender:
    report, notes = kernel.report, [*kernel.notes]
    figures: dict[str, Any] = {}
    if (own := kernel.times) and (first := timed[0].times):
        figures = {
            "times_us": own.medians,
            "speedup": speedup(own, first),
            "shape_speedups": {shape: speedup(own, first, [shape]) for shape in own.samples},
            "ties": tuple(other.name for other in timed if other is not kernel and _ties(kernel, other)),
            "over_floor": {shape: round(time / floors[shape].us, 3) for shape, time in own.medians.items()},
        }
    if doubt := _doubt(kernel, timed, floors):
        notes.append(f"{doubt}; do not believe it until you know why")
    return Contender(
        name=kernel.name,
        path=str(kernel.path.absolute()),
        verdict=report.verdict,
        partial=report.partial,
        reason=report.reason and for_its_author(report.reason, kernel.source, kernel.file_name),
        stage=report.stage,
        workspace_bytes=kernel.workspace_bytes,
        metrics=kernel.metrics,
        why=why,
        compiled=report.built.kernels if report.built else (),
        notes=(*notes, *(report.built.notes if report.built else ()), *report.checked.notes),
        **figures,
    )
