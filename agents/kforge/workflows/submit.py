"""Enters a file as a candidate of a run. No agent is asked, and the loop's own promotion and audit decide."""

import contextlib
from pathlib import Path

from kforge.loop.promotion import Promoter
from kforge.runs import events as ev
from kforge.runs.folder import Listener, Run, read_history
from kforge.runs.guard import recover
from kforge.runs.kernel_files import KernelFile, read_kernel
from kforge.runs.result import Result
from kforge.runs.types import SUBMITTED
from kforge.workflows.inputs.tasks import PathLike
from kforge.workflows.optimize.work import ending, ending_on_error
from kforge_toolchain.errors import InputError
from kforge_toolchain.evaluator import Evaluator, Pool, Verdict
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.pools.choice import Gpus, Where, open_fleet
from kforge_toolchain.source import Source
from kforge_toolchain.timing import Ratio


class SubmitResult(Frozen):
    """`speedup` is over the candidate `rival`. `verdict` is None where the run stopped first, and `run` says why."""

    candidate: int
    is_new: bool
    verdict: Verdict | None = None
    reason: str | None = None
    stage: str | None = None
    times_us: dict[str, float] | None = None
    rival: int | None = None
    speedup: Ratio | None = None
    leads: bool = False
    run: Result


def submit(
    run: PathLike,
    kernel: PathLike,
    *,
    gpus: Gpus = None,
    ray: str | None = None,
    card: str | None = None,
    _listener: Listener | None = None,
    _pool: Pool | None = None,
) -> SubmitResult:
    """It uses up no round. A run that had finished is finished again, and any other can still be resumed."""
    if KernelFile.of(kernel).is_python:
        raise InputError(f"{kernel}: a run's candidates are CUDA files; `kforge compare` times this beside its winner")
    notes = recover(Path(run))
    source = read_kernel(Path(kernel), read_history(Path(run)).task)
    with contextlib.closing(Run(Path(run), _listener)) as opened:
        history, before = opened.history, opened.history.end
        device = history.here.device if history.places else None
        with open_fleet(Where(gpus, ray, card), device, None, _pool) as fleet:
            opened.log(ev.Configured(settings=history.settings))
            for note in (*notes, *fleet.notes):
                opened.note(note)
            known = {each.digest: each.id for each in history.candidates.values()}
            number = known.get(source.digest, history.next_id)
            with fleet.pool(opened.folder, opened.note) as pool, ending_on_error(opened):
                promoter = Promoter(opened, Evaluator(pool, history.task), pool.device)
                _judge(opened, promoter, None if source.digest in known else source)
                opened.end(ending(opened) if history.conclusion else _unfinished(before))
        result = SubmitResult(candidate=number, is_new=source.digest not in known, run=opened.result)
        if not (history.places and (found := history.here.evaluations.get(number))):
            return result
        facts = {"verdict": found.report.verdict, "reason": found.report.reason, "stage": found.report.stage}
        times = {"times_us": found.medians or None, "rival": found.rival, "speedup": found.speedup}
        return result.model_copy(update=facts | times | {"leads": history.leader == number})


def _judge(run: Run, promoter: Promoter, source: Source | None) -> None:
    """A search that has ended needs an audited winner. One that fails the audit gives the lead back."""
    history, reason = run.history, run.history.conclusion
    promoter.place()
    if source:
        number, parents = history.next_id, () if history.leader is None else (history.leader,)
        selected = ev.Selected(attempt=number, round=history.rounds, parent=history.leader, aim="submit", opening=True)
        run.log(selected, run.stored(number, source, author=SUBMITTED, parents=parents))
    promoter.catch_up()
    while reason:
        if not history.conclusion:
            run.log(ev.Concluded(reason=reason))
        if history.leader is None or (history.here.audit and history.here.audit.candidate == history.leader):
            return
        promoter.audit()
        promoter.catch_up()


def _unfinished(before: ev.Ended | None) -> ev.Ended:
    if before and before.status in ("waiting", "stopped"):
        return ev.Ended(status=before.status, message=before.message)
    return ev.Ended(status="stopped", message="a file was submitted, and the search has not ended")
