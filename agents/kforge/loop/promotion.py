"""Evaluates, promotes and audits candidates. It measures and logs, and no agent has a say in it."""

import math
from pathlib import Path

from kforge.runs import events as ev
from kforge.runs.errors import Waiting
from kforge.runs.folder import Run
from kforge.runs.text.describe import partial_warning
from kforge.runs.types import BASELINE, BUILTIN, TUNER, label
from kforge_toolchain.check.shapes import stand_ins
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError, KforgeError
from kforge_toolchain.evaluator import Evaluator
from kforge_toolchain.timing import NOISE, SHAPE_GAIN, geometric_mean

_ONLY_A_GPU = "\nA CPU cannot run the timed shapes whole. If it is written for just those, optimize it on a GPU."
_HIDING_BASELINE = (
    "the baseline hides a NaN that the module would show. It is refined, and speedups are stated over it, "
    "but it cannot be the winner"
)


def gravest(errors: list[KforgeError]) -> KforgeError:
    """Of those that a round's attempts met: the first fault, or else all that they wait for."""
    faults = (error for error in errors if not isinstance(error, Waiting))
    return next(faults, Waiting("; ".join(map(str, errors))))


def promote_at_once(run: Run) -> None:
    """For a run that stops in mid-round: the best of those that have beaten the leader takes its place."""
    with run.lock:
        history = run.history
        found = (history.here.evaluations.get(attempt.id) for attempt in history.open_attempts)
        winners = [
            each for each in found if each and each.medians and each.rival == history.leader and each.beats_rival
        ]
        if winners:
            best = min(
                winners, key=lambda each: 1 / each.speedup.value if each.speedup else math.prod(each.medians.values())
            )
            run.log(ev.Promoted(candidate=best.candidate))


class BadBaseline(InputError):
    def __init__(self, message: str, folder: Path) -> None:
        super().__init__(message)
        self.folder = folder  # of its run


class Promoter:
    """Each method looks in the log first, so a node that runs again repeats no work."""

    def __init__(self, run: Run, evaluator: Evaluator, device: Device) -> None:
        self._run, self._evaluator, self._device, self._history = run, evaluator, device, run.history

    @property
    def is_moved(self) -> bool:
        """Whether this is a new kind of device for the run. One that has been timed never goes back to a CPU."""
        if not self._history.places:
            return True
        old, new = self._history.here.device, self._device
        return (old.name, old.arch) != (new.name, new.arch) and (new.is_gpu or not old.is_gpu)

    def place(self) -> None:
        if self.is_moved:
            device = self._evaluator.device.model_copy(update={"uuid": ""})
            self._run.log(ev.Placed(device=device, floors=self._evaluator.floors))

    def catch_up(self) -> None:
        """Evaluates each candidate that has no report here, apart from those of the open round."""
        history = self._history
        settled = sorted(history.candidates.keys() - {attempt.id for attempt in history.open_attempts})
        while True:
            for candidate in settled:
                self.evaluate(candidate)
                self.promote(candidate)
            if all(map(history.report, settled)):  # a leader that fails on the way undoes some
                return

    def evaluate(self, candidate: int) -> None:
        while not self._history.report(candidate):
            self._evaluate(candidate)

    def _evaluate(self, candidate: int) -> None:
        history = self._history
        source, rival = self._run.source(candidate), history.leader if self._device.is_gpu else None
        if self._lacks_gpu:
            report = self._evaluator.build(source)
            if report.verdict != "rejected":
                raise self._waiting(f"{label(candidate)} is built, and must be timed")
        else:
            other = None if rival is None else self._run.source(rival)
            report = self._evaluator.challenge(
                source, other, by_agent=self._is_by_agent(candidate), stateless=self._is_planned(candidate)
            )
            report = self._evaluator.second_look(source, report) if candidate == BASELINE else report
        with self._run.lock:
            if rival in (None, history.leader):  # else it has failed in another attempt's benchmark meanwhile
                self._log(ev.Evaluated(candidate=candidate, rival=rival, report=report))

    def _is_planned(self, candidate: int) -> bool:
        """Whether the compiler generated it, whose kernels have no variable that outlives a launch."""
        made = self._history.candidates[candidate]
        return made.author == BUILTIN and made.plan is not None

    def _is_by_agent(self, candidate: int) -> bool:
        """The user's kernel stays theirs when its constants are tuned."""
        made = self._history.candidates[candidate]
        return any(map(self._is_by_agent, made.parents)) if made.author == TUNER else candidate != BASELINE

    def promote_best(self, candidates: list[int]) -> None:
        """Of those that were timed against the same leader, the one that beat it by most goes first."""
        found = (self._history.here.evaluations.get(candidate) for candidate in candidates)
        for evaluation in sorted(filter(None, found), key=lambda each: -each.speedup.value if each.speedup else 0):
            self.promote(evaluation.candidate)

    def promote(self, candidate: int) -> None:
        history = self._history
        evaluation, leader = history.here.evaluations.get(candidate), history.leader
        if not evaluation or candidate in history.here.leaders:
            return
        report = evaluation.report
        if candidate == BASELINE and not report.is_workable and not history.attempts and history.deposed is None:
            cut = not self._device.is_gpu and stand_ins(history.task) != list(history.task.shapes.values())
            doubt = _ONLY_A_GPU * (cut and report.stage != "build")
            raise BadBaseline(
                f"the baseline is rejected in stage {report.stage}: {report.reason}{doubt}", self._run.folder
            )
        if not history.candidates[candidate].may_lead:
            return
        if not history.here.device.is_gpu:  # there are no times, so the last correct kernel leads
            earned = (
                report.verdict != "rejected" if leader is None else report.verdict == "correct" and candidate > leader
            )
        elif candidate == BASELINE and leader is None:  # under the floor or not, it is what the user has
            earned = report.verdict == "correct"
        elif evaluation.rival != leader and evaluation.beats_rival and self._seems_ahead(evaluation):
            self._evaluate(candidate)  # it beat an earlier leader, or had none to beat
            self.promote(candidate)
            return
        else:
            earned = evaluation.rival == leader and evaluation.beats_rival
        if earned:
            self._run.log(ev.Promoted(candidate=candidate))

    def _seems_ahead(self, evaluation: ev.Evaluated) -> bool:
        leader = self._history.leader
        if leader is None:
            return True
        own, other = evaluation.medians, self._history.here.evaluations[leader].medians
        gains = [other[shape] / time for shape, time in own.items()]
        return geometric_mean(gains) > (1 if max(gains) > 1 + SHAPE_GAIN else 1 + NOISE)

    def audit(self) -> None:
        """Checks the leader with new seeds and shapes, and times it afresh beside what it is said to beat."""
        history, leader = self._history, self._history.leader
        if self._lacks_gpu:
            raise self._waiting("the winner must be checked and timed")
        if leader is None:
            return
        rival = history.origin if history.origin != leader and self._device.is_gpu else None
        other = None if rival is None else self._run.source(rival)
        report = self._evaluator.audit(
            self._run.source(leader), other, by_agent=self._is_by_agent(leader), stateless=self._is_planned(leader)
        )
        report = self._evaluator.second_look(self._run.source(leader), report) if leader == BASELINE else report
        self._log(ev.Audited(candidate=leader, rival=rival, report=report))

    @property
    def _lacks_gpu(self) -> bool:
        return self._history.here.device.is_gpu and not self._device.is_gpu

    def _waiting(self, what: str) -> Waiting:
        return Waiting(f"{what} on a GPU. Copy the run's folder to a machine that has one, and resume it there")

    def _log(self, event: ev.Evaluated | ev.Audited) -> None:
        if event.report.rival_failed and event.rival is not None:
            fault = event.report.model_copy(update={"verdict": "rejected", "built": None, "rival_failed": False})
            event = ev.Audited(candidate=event.rival, rival=None, report=fault)
        self._run.log(event)
        if event.report.partial:
            self._run.note(_HIDING_BASELINE if event.report.hides_nan else partial_warning(self._device.is_gpu))
        if event.report.flag:
            self._run.note(f"{label(event.candidate)} is flagged: {event.report.flag}")
        for note in event.report.checked.notes:
            self._run.note(note)
