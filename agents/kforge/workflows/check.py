"""One kernel's verdict, and its times where there is a GPU."""

from pathlib import Path

from kforge.workflows.shipped import PathLike, find_task
from kforge_toolchain.build.remedies import for_its_author
from kforge_toolchain.examiner import Examiner, Verdict
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.pools.choice import Gpus, Where, open_fleet
from kforge_toolchain.source import Source
from kforge_toolchain.task import review_task


class CheckResult(Frozen):
    """`reason` says why a kernel is rejected or unchecked, and `stage` where. `seed` repeats the check.

    `repeats` says whether equal inputs gave equal bits, and `sanitized` whether memcheck and racecheck ran through.
    `notes` name what was left out or may have disturbed a time.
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


def check(
    task: PathLike,
    kernel: PathLike,
    *,
    arch: str | None = None,
    seed: int | None = None,
    gpus: Gpus = None,
    ray: str | None = None,
    card: str | None = None,
) -> CheckResult:
    """Takes a kernel file through every stage. `task` is a task file, or the name of a shipped task.

    `arch` is what to build for where there is no GPU. A rejection is a result: only bad input raises `InputError`,
    and only a fault of the machine `MachineError`.
    """
    loaded, source, notes = find_task(task), Source.read(Path(kernel)), list[str]()
    with open_fleet(Where(gpus, ray, card, arch)) as fleet, fleet.pool(loaded.folder, notes.append) as pool:
        examiner, device = Examiner(pool, loaded.task), fleet.device
        report = examiner.audit(source, seed=seed)
        floors = {shape: floor.us for shape, floor in examiner.floors.items()} if report.times else None
    flag = [f"{report.flag}; do not believe it until you know why"] if report.flag else []
    notes += [*review_task(loaded), *flag, *(report.built.notes if report.built else ()), *report.checked.notes]
    return CheckResult(
        verdict=report.verdict,
        reason=report.reason and for_its_author(report.reason, source, Path(kernel).name),
        stage=report.stage,
        device=device.name,
        arch=device.arch,
        times_us=report.times.medians if report.times else None,
        floors_us=floors,
        repeats=report.checked.repeats if report.verdict == "correct" else None,
        sanitized=report.checked.sanitized,
        launches=report.checked.launches,
        seed=report.seed,
        notes=(*fleet.notes, *notes),
    )
