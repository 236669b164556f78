"""One kernel's verdict, and its times where there is a GPU."""

from collections.abc import Sequence
from pathlib import Path

from kforge.runs.group.result import added, merged_notes, worse
from kforge.runs.kernel_files import KernelFile, read_kernel
from kforge.runs.types import PASSES, Pass
from kforge.workflows.inputs.pair_kernels import Kernels, read_kernels
from kforge.workflows.inputs.tasks import PathLike, find_task
from kforge_toolchain.build.remedies import for_its_author
from kforge_toolchain.check.limits import constraints_to_offer
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError, KforgeError
from kforge_toolchain.evaluator import Evaluator, Pool, Report, Verdict
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.jobs import Check
from kforge_toolchain.outcomes import Failure
from kforge_toolchain.pools.choice import Gpus, Where, open_fleet
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task, TaskFile, review_task


class CheckResult(Frozen):
    """`reason` says why a kernel is rejected or unchecked, and `stage` where. `seed` repeats the check.

    `repeats` says whether equal inputs gave equal bits, and `sanitized` whether memcheck and racecheck ran through.
    `notes` name what was left out or may have disturbed a time. A `quick` check is no final verdict.
    """

    verdict: Verdict
    reason: str | None
    stage: str | None
    device: str
    arch: str
    times_us: dict[str, float] | None
    floors_us: dict[str, float] | None
    repeats: bool | None
    sanitized: bool
    launches: int
    seed: int
    notes: tuple[str, ...]
    quick: bool = False


class PairCheckResult(CheckResult):
    """The worse verdict of the two `halves`, and the sums of their times."""

    halves: dict[Pass, CheckResult]


def check(
    task: PathLike,
    kernel: PathLike,
    backward_kernel: PathLike | None = None,
    *,
    quick: bool = False,
    arch: str | None = None,
    seed: int | None = None,
    gpus: Gpus = None,
    ray: str | None = None,
    card: str | None = None,
    _pool: Pool | None = None,
) -> CheckResult:
    """Takes a kernel file through every stage. `task` is a task file, or the name of a shipped task.

    A kernel is a CUDA file, `FILE.py:FUNCTION`, or `FILE.cu:NAME<<<BLOCKS, THREADS>>>`. A pair takes a CUDA file for
    each pass, or a run's folder or a kernel in Python alone. `quick` leaves out the audit and the sanitizers.
    `arch` is what to build for where there is no GPU. A rejection is a result: only bad input raises `InputError`,
    and only a fault of the machine `MachineError`.
    """
    loaded, notes = find_task(task), list[str]()
    paths = [Path(each) for each in (kernel, backward_kernel) if each is not None]
    if loaded.task.backward:
        found = _one_pair(loaded, paths)
        files = {name: path / "best.cu" if path.is_dir() else path for name, path in found.paths.items()}
        given = [(getattr(found.passes, name), file) for name, file in files.items()]
        notes += found.passes.warnings
    elif backward_kernel is not None:
        raise InputError(f"{loaded.task.name} is no pair, so it takes one kernel file; `kforge compare` takes several")
    else:
        given = [(loaded.task, paths[0])]
    kernels = [(own, read_kernel(file, own, loaded.task), KernelFile.of(file).path.name) for own, file in given]
    results = []
    with open_fleet(Where(gpus, ray, card, arch), pool=_pool) as fleet, fleet.pool(loaded.folder, notes.append) as pool:
        for own, source, name in kernels:
            evaluator = Evaluator(pool, own)
            report = (evaluator.screen if quick else evaluator.audit)(source, seed=seed)
            report = report if quick else _with_offer(pool, own, source, report)
            results.append(check_result(evaluator, fleet.device, report, source, name, quick))
            seed = results[0].seed
    result = _as_one_step(*results) if loaded.task.backward else results[0]
    return result.model_copy(update={"notes": (*fleet.notes, *notes, *review_task(loaded), *result.notes)})


def _one_pair(loaded: TaskFile, paths: list[Path]) -> Kernels:
    if paths[1:] and (paths[0].is_dir() or KernelFile.of(paths[0]).is_python):
        raise InputError(f"{paths[0]}: give a run's folder or a kernel in Python alone, or a CUDA file for each pass")
    return read_kernels(loaded, paths)[0]


def _with_offer(pool: Pool, task: Task, source: Source, report: Report) -> Report:
    """Adds to a rejection the constraints under which the kernel passes, if there are such."""
    if report.verdict != "rejected" or report.stage in ("build", "timing") or not report.reason or report.hides_nan:
        return report

    def probe(narrow: Task, shapes: Sequence[dict[str, int]]) -> str | None:
        job = Check(task=narrow, source=source, seed=report.seed, stage="small", only="shapes", shapes=tuple(shapes))
        return outcome.reason if isinstance(outcome := pool.run(job), Failure) else None

    def fault(narrow: Task) -> str | None:
        try:
            again = Evaluator(pool, narrow).audit(source, seed=report.seed)
        except KforgeError:  # the verdict stands without an offer
            return ""
        return None if again.verdict == "correct" else again.reason or ""

    if not (found := constraints_to_offer(source.narrowed(task), report.reason, probe, fault)):
        return report
    line = ", ".join([*task.constraints, *found])
    offer = f"It passes if {' and '.join(found)}. If you need no other sizes, write in the task: constraints: [{line}]"
    return report.model_copy(update={"reason": f"{report.reason}\n{offer}"})


def check_result(
    evaluator: Evaluator, device: Device, report: Report, source: Source, name: str, quick: bool
) -> CheckResult:
    flag = [f"{report.flag}; do not believe it until you know why"] if report.flag else []
    return CheckResult(
        verdict=report.verdict,
        reason=report.reason and for_its_author(report.reason, source, name),
        stage=report.stage,
        device=device.name,
        arch=device.arch,
        times_us=report.times.medians if report.times else None,
        floors_us={shape: floor.us for shape, floor in evaluator.floors.items()} if report.times else None,
        repeats=report.checked.repeats if report.verdict == "correct" else None,
        sanitized=report.checked.sanitized,
        launches=report.checked.launches,
        seed=report.seed,
        notes=(*flag, *(report.built.notes if report.built else ()), *report.checked.notes),
        quick=quick,
    )


def _as_one_step(forward: CheckResult, backward: CheckResult) -> PairCheckResult:
    halves, verdict = dict(zip(PASSES, (forward, backward), strict=True)), worse(forward.verdict, backward.verdict)
    reasons = [f"in the {name} pass, {each.reason}" for name, each in halves.items() if each.verdict == verdict]
    return PairCheckResult(
        verdict=verdict,
        reason=None if verdict == "correct" else "\n".join(reasons),
        stage=(forward if forward.verdict == verdict else backward).stage,
        device=forward.device,
        arch=forward.arch,
        times_us=added(forward.times_us, backward.times_us),
        floors_us=added(forward.floors_us, backward.floors_us),
        repeats=forward.repeats and backward.repeats if verdict == "correct" else None,
        sanitized=forward.sanitized and backward.sanitized,
        launches=forward.launches + backward.launches,
        seed=forward.seed,
        notes=tuple(merged_notes({name: each.notes for name, each in halves.items()})),
        quick=forward.quick,
        halves=halves,
    )
