"""A run's state, as its events add up."""

from dataclasses import dataclass, field

from kforge.runs import events as ev
from kforge.runs.types import (
    BASELINE,
    BUILTIN,
    STOP,
    Advice,
    Aim,
    Call,
    Candidate,
    Diagnosis,
    Entry,
    Lesson,
    Role,
    Settings,
    require_inside,
    text_digest,
)
from kforge.runs.usage import Usage
from kforge_toolchain.device import Device
from kforge_toolchain.evaluator import Report
from kforge_toolchain.floor import Floor


@dataclass
class Attempt:
    """One try at a candidate. The Judge may advise again after a refusal, so all advice but the last has one.

    `place` counts the kinds of device that the run had met when it began. With `builtin`, the built-in Coder plays it.
    """

    id: int
    round: int
    parent: int | None
    repair: bool
    place: int = 0
    aim: Aim = "refine"
    rank: int = 0
    beside: tuple[int, ...] = ()
    width: int = 1
    opening: bool = False
    builtin: bool = False
    advice: list[Advice] = field(default_factory=list)
    refusals: list[ev.Declined] = field(default_factory=list)
    lessons: tuple[Lesson, ...] | None = None
    uses: list[ev.Used] = field(default_factory=list)
    exit: ev.Exited | None = None

    @property
    def tunes(self) -> bool:
        """Whether it only searches its parent's declared constants. Then it counts as built in."""
        return self.aim == "tune"

    @property
    def plans(self) -> bool:
        """Whether the built-in Coder plans this attempt's kernel."""
        return self.builtin and self.aim not in ("tune", "submit")

    @property
    def needs_advice(self) -> bool:
        return len(self.advice) == len(self.refusals) and all(each.ask_again for each in self.refusals)

    @property
    def gave_up(self) -> bool:
        return bool(self.advice) and self.advice[-1].move == STOP


@dataclass
class Measurements:
    """What holds on one kind of device. `leaders` lists the candidates that were promoted, in order."""

    device: Device
    floors: dict[str, Floor]
    evaluations: dict[int, ev.Evaluated] = field(default_factory=dict)
    diagnoses: dict[int, Diagnosis] = field(default_factory=dict)
    leaders: list[int] = field(default_factory=list)
    audit: ev.Audited | None = None
    entries: dict[int, Entry] = field(default_factory=dict)  # as far as the archive has worked them out


class History:
    settings: Settings

    def __init__(self, started: ev.Started) -> None:
        self.task = started.task
        require_inside(*(tensor.file.path for tensor in self.task.inputs if tensor.file))
        self.events: list[ev.Event] = [started]
        self.candidates: dict[int, Candidate] = {}
        self.texts: dict[str, str] = {}  # of the candidates' files, by path
        self.attempts: dict[int, Attempt] = {}
        self.open_attempts: list[Attempt] = []
        self.replies: dict[str, ev.Replied] = {}
        self.unanswered: dict[str, ev.Asked] = {}
        self.usage: dict[Role, Usage] = {}
        self.dollars = 0.0  # of the calls whose price is known
        self.minutes = 0.0  # of running: the gap before each `resume` is left out, and so are waits for the card
        self.places: list[Measurements] = []
        self.notes: list[str] = []
        self.rounds = 0  # that are closed
        self.gain_round = 0  # after which the rounds without a gain are counted
        self.conclusion: ev.StopReason | None = None
        self.end: ev.Ended | None = None
        self.deposed: int | None = None  # a leader that has failed since the last attempt began, tuning aside

    def add(self, event: ev.Event) -> None:
        if not isinstance(event, ev.Configured | ev.Benchmarked):
            self.minutes += max((event.at - self.events[-1].at).total_seconds(), 0) / 60
        self.events.append(event)
        match event:
            case ev.Configured():
                self.settings, self.end = event.settings, None
                for attempt in self.open_attempts:
                    if not self.is_settled(attempt):
                        attempt.builtin = attempt.opening or self.settings.model == BUILTIN
                if event.afresh:
                    self.gain_round, self.conclusion = self.rounds, None
            case ev.Placed():
                self.places.append(Measurements(event.device, event.floors))
                for attempt in self.open_attempts:
                    if attempt.tunes and not self.is_settled(attempt):  # its search begins again, here
                        attempt.place = len(self.places)
                self.deposed = None
                self.gain_round, self.conclusion = self.rounds, None
            case ev.Noted():
                self.notes.append(event.text)
            case ev.Waited():
                self.minutes = max(self.minutes - event.seconds / 60, 0)
            case ev.Selected():
                facts = event.model_dump(exclude={"at", "type", "attempt"})
                builtin = event.opening or self.settings.model == BUILTIN
                self.attempts[event.attempt] = Attempt(event.attempt, place=len(self.places), builtin=builtin, **facts)
                if event.aim != "submit":  # that comes with its kernel, and is part of no round
                    self.open_attempts.append(self.attempts[event.attempt])
                if event.aim not in ("tune", "submit"):
                    self.deposed = None
            case ev.Diagnosed():
                self.here.diagnoses[event.candidate] = event.diagnosis
            case ev.Recalled():
                told = (lesson.for_run_on(self.subject) for lesson in event.lessons)  # early logs hold others' words
                self.attempts[event.attempt].lessons = tuple(filter(None, told))
            case ev.Asked():
                self.unanswered[event.call] = event
            case ev.Replied():
                self.replies[event.call] = event
                self.unanswered.pop(event.call, None)
                self._charge(event)
            case ev.Lost():
                self._charge(event)
            case ev.Used():
                self.attempts[event.attempt].uses.append(event)
            case ev.Exited():
                self.attempts[event.attempt].exit = event
            case ev.Advised():
                self.attempts[event.attempt].advice.append(event.advice)
            case ev.Declined():
                self.attempts[event.attempt].refusals.append(event)
            case ev.Proposed():
                paths = event.candidate.paths
                require_inside(*paths, *event.candidate.headers)
                self.candidates[event.candidate.id] = event.candidate
                self.texts |= {path: event.texts[path] for path in paths if path in event.texts}
            case ev.Evaluated():
                self.here.evaluations[event.candidate] = event
                self.here.entries.pop(event.candidate, None)
            case ev.Promoted():
                self.here.leaders.append(event.candidate)
                if self.here.device.is_gpu and event.candidate in self.attempts:
                    self.gain_round = max(self.gain_round, self.attempts[event.candidate].round)
            case ev.Closed():
                self.rounds, self.open_attempts = max(self.rounds, event.round), []
            case ev.Concluded():
                self.conclusion = event.reason
            case ev.Audited() if event.report.verdict == "rejected" or (event.report.flag and event.rival is not None):
                self._depose(event)
            case ev.Audited():
                self.here.audit = event
            case ev.Ended():
                self.end = event

    def _charge(self, charge: ev.Charge) -> None:
        role = Call.named(charge.call).role
        self.usage[role] = self.usage.get(role, Usage()) + charge.usage
        self.dollars += charge.cost_usd or 0

    def _depose(self, audit: ev.Audited) -> None:
        """Those that lost to it were never measured against a sound kernel, so they must be timed again."""
        here = self.here
        if audit.candidate in here.leaders:  # a partial baseline is timed, and never leads
            here.leaders.remove(audit.candidate)
        for candidate, evaluation in list(here.evaluations.items()):
            if evaluation.rival == audit.candidate and candidate not in here.leaders and evaluation.report.times:
                del here.evaluations[candidate]
        here.evaluations[audit.candidate] = ev.Evaluated(
            candidate=audit.candidate, rival=audit.rival, report=audit.report
        )
        here.audit = self.conclusion = None
        self.deposed, self.gain_round = audit.candidate, self.rounds

    @property
    def here(self) -> Measurements:
        return self.places[-1]

    @property
    def subject(self) -> str:
        """A digest of all that the user gave: the task and the baseline."""
        baseline = self.candidates.get(BASELINE)
        return text_digest(self.task.model_dump_json() + (baseline.digest if baseline else ""))

    @property
    def next_id(self) -> int:
        return max(self.attempts, default=BASELINE) + 1

    @property
    def leader(self) -> int | None:
        return self.here.leaders[-1] if self.places and self.here.leaders else None

    @property
    def origin(self) -> int | None:
        """What speedups are stated over: the baseline, else the first correct candidate."""
        if (
            self.places
            and (baseline := self.report(BASELINE))
            and (baseline.partial or (baseline.verdict == "correct" and not self.candidates[BASELINE].may_lead))
        ):
            return BASELINE
        return self.here.leaders[0] if self.places and self.here.leaders else None

    @property
    def had_no_time(self) -> bool:
        """Whether the minutes ended a search that has no leader, before any kernel was written for it."""
        return self.conclusion == "minutes" and self.leader is None and self.candidates.keys() <= {BASELINE}

    @property
    def total_usage(self) -> Usage:
        return sum(self.usage.values(), Usage())

    @property
    def tool_calls(self) -> int:
        return sum(use.run for attempt in self.attempts.values() for use in attempt.uses)

    def is_settled(self, attempt: Attempt) -> bool:
        """Whether the attempt has a candidate, or has ended without one."""
        return attempt.gave_up or attempt.id in self.candidates or not all(no.ask_again for no in attempt.refusals)

    def report(self, candidate: int | None) -> Report | None:
        evaluation = self.here.evaluations.get(candidate) if candidate is not None else None
        return evaluation.report if evaluation else None
