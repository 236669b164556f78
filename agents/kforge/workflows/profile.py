"""The Profiler's diagnosis of one kernel."""

from pathlib import Path

from kforge.profiler.diagnosis import diagnose
from kforge.runs.kernel_files import KernelFile, read_kernel
from kforge.runs.text.metrics import sound
from kforge.runs.types import Diagnosis
from kforge.tools.results import profile_text
from kforge.workflows.check import CheckResult, check_result
from kforge.workflows.inputs.tasks import PathLike, find_task
from kforge_toolchain.errors import InputError
from kforge_toolchain.evaluator import Evaluator, Pool
from kforge_toolchain.pools.choice import Gpus, Where, open_fleet
from kforge_toolchain.text import suggest


class ProfileResult(CheckResult):
    """A quick check, and for a kernel that is not rejected its `diagnosis`. `text` is that in Markdown, with the SASS.

    `missing` says why Nsight Compute gave no figures.
    """

    diagnosis: Diagnosis | None = None
    missing: str | None = None
    text: str = ""


def profile(
    task: PathLike,
    kernel: PathLike,
    *,
    shape: str | None = None,
    arch: str | None = None,
    gpus: Gpus = None,
    ray: str | None = None,
    card: str | None = None,
    _pool: Pool | None = None,
) -> ProfileResult:
    """At one of the timed shapes, or else at all. Without a GPU there are only the compiler's statistics."""
    loaded, notes = find_task(task), list[str]()
    if loaded.task.backward:
        raise InputError(f"{loaded.task.name} is a pair, and `kforge profile` takes a task with one pass")
    source = read_kernel(Path(kernel), loaded.task)
    if shape is not None and shape not in loaded.task.shapes:
        raise InputError(f"{loaded.task.name} has no shape {shape!r}; {suggest(shape, loaded.task.shapes)}")
    shapes = [shape] if shape else list(loaded.task.shapes)
    with open_fleet(Where(gpus, ray, card, arch), pool=_pool) as fleet, fleet.pool(loaded.folder, notes.append) as pool:
        evaluator = Evaluator(pool, loaded.task)
        report = evaluator.screen(source)
        checked = check_result(evaluator, fleet.device, report, source, KernelFile.of(kernel).path.name, quick=True)
        facts = vars(checked) | {"notes": (*fleet.notes, *notes, *checked.notes)}
        if report.verdict == "rejected":
            return ProfileResult(**facts)
        found = evaluator.profile(source, lines=True, shapes=shapes, sass=True)
        skipped = [each for each in evaluator.floors if each not in shapes]
        diagnosis = sound(diagnose(report, found, evaluator.floors, skipped))
    return ProfileResult(**facts, diagnosis=diagnosis, missing=found.missing, text=profile_text(diagnosis, found))
