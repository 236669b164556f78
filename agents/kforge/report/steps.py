"""The baseline and each attempt, with what came of it on the run's latest device."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Literal

from kforge.runs import events as ev
from kforge.runs.forecasts import forecast_text, outcome_text
from kforge.runs.history import Attempt, History
from kforge.runs.text.describe import aim_text, stage_name, verdict_line
from kforge.runs.types import BASELINE, Advice, Call, Candidate, Diagnosis, label
from kforge.runs.usage import Usage
from kforge_toolchain.errors import InputError
from kforge_toolchain.evaluator import Report
from kforge_toolchain.timing import geometric_mean, speedup

Outcome = Literal[
    "winner", "leader", "former best", "no gain", "passed", "not believed", "rejected", "unchecked", "no kernel", "open"
]


@dataclass
class Step:
    """`id` is the attempt's, and that of its candidate. `calls` are its questions to a model, in order."""

    history: History
    id: int
    selected: ev.Selected | None = None
    advised: list[ev.Advised] = field(default_factory=list)
    calls: dict[str, ev.Asked] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)

    @property
    def name(self) -> str:
        return label(self.id) if self.candidate else f"attempt {self.id}"

    @property
    def round(self) -> int:
        return self.selected.round if self.selected else 0

    @property
    def stage(self) -> str:
        return stage_name(self.selected) if self.selected else "start"

    @property
    def aim(self) -> str:
        return aim_text(self.selected) if self.selected else "the kernel that the run was given"

    @property
    def attempt(self) -> Attempt | None:
        return self.history.attempts.get(self.id)

    @property
    def candidate(self) -> Candidate | None:
        return self.history.candidates.get(self.id)

    @property
    def parents(self) -> tuple[int, ...]:
        if self.candidate:
            return self.candidate.parents
        return (self.selected.parent,) if self.selected and self.selected.parent is not None else ()

    @property
    def advice(self) -> Advice | None:
        """The Judge's last advice in this attempt."""
        return self.advised[-1].advice if self.advised else None

    @property
    def uses(self) -> list[ev.Used]:
        return [use for use in self.attempt.uses if use.run] if self.attempt else []

    @property
    def forecast(self) -> str | None:
        """How the advice's forecast came out, or the forecast itself until that is measured."""
        if not (self.advice and (expect := self.advice.expect)):
            return None
        diagnosis = self.history.here.diagnoses.get(self.id)
        is_here = self.attempt and self.attempt.place == len(self.history.places)
        outcome = outcome_text(expect, self.report, diagnosis) if is_here else None
        return f"{outcome}." if outcome else forecast_text(expect)

    @property
    def exchanges(self) -> list[tuple[ev.Advised | None, ev.Declined | None]]:
        """Each piece of advice, with the Coder's refusal if there was one."""
        return list(itertools.zip_longest(self.advised, self.attempt.refusals if self.attempt else ()))

    @property
    def evaluation(self) -> ev.Evaluated | None:
        return self.history.here.evaluations.get(self.id) if self.history.places else None

    @property
    def diagnoses(self) -> list[tuple[str, Diagnosis]]:
        """Its kernel's diagnosis on each device that has one, with the device's name."""
        places = (place for place in self.history.places if self.id in place.diagnoses)
        return [(place.device.name, place.diagnoses[self.id]) for place in places]

    @property
    def report(self) -> Report | None:
        return self.evaluation.report if self.evaluation else None

    @property
    def verdict(self) -> str | None:
        """The verdict in a phrase, without the times, which have a table."""
        report = self.report
        if report and report.times and report.verdict == "correct":
            doubt = f"; its times are not believed, as {report.flag}" if report.flag else ""
            return f"correct in {report.checked.launches} checked launches{doubt}"
        return verdict_line(report) if report else None

    @property
    def times(self) -> dict[str, float]:
        """The medians from its own benchmark. A rejected kernel may have some too."""
        return self.evaluation.medians if self.evaluation else {}

    @functools.cached_property
    def time(self) -> float | None:
        return geometric_mean(self.times.values()) if self.times else None

    @property
    def gain(self) -> float | None:
        """Over the kernel that it was timed against, without the interval, which is slow to work out."""
        rival_times = self.report.rival_times if self.report else None
        return geometric_mean(rival_times.medians.values()) / self.time if rival_times and self.time else None

    def time_rows(self, intervals: bool = False) -> list[list[str]]:
        """Its times with their head, beside those of the kernel that it was timed against and the floor."""
        if not (self.evaluation and self.times):
            return []
        floors, rival, rival_times = self.history.here.floors, self.evaluation.rival, self.evaluation.report.rival_times
        rows = [["shape", f"{self.name} µs", "floor µs"]]
        rows += [[shape, f"{time:.1f}", f"{floors[shape].us:.1f}"] for shape, time in self.times.items()]
        if rival is not None and rival_times:
            other = rival_times.medians
            own = self.evaluation.report.times
            more = [
                (
                    f"{other[s]:.1f}",
                    str(speedup(own, rival_times, [s])) if intervals and own else f"{other[s] / time:.2f}x",
                )
                for s, time in self.times.items()
            ]
            more.insert(0, (f"{label(rival)} µs", "speedup" + " [95%]" * intervals))
            rows = [[row[0], before, *row[1:], ratio] for row, (before, ratio) in zip(rows, more, strict=True)]
        return rows

    @functools.cached_property
    def outcome(self) -> Outcome:
        history, report = self.history, self.report
        if not self.candidate:
            return "no kernel" if self.attempt and history.is_settled(self.attempt) else "open"
        if not report:
            return "open"
        if report.verdict != "correct":
            return report.verdict
        if not report.times:
            return "passed"
        if self.id == history.leader:
            return "winner" if history.end and history.end.status == "finished" else "leader"
        if self.id in history.here.leaders:
            return "former best"
        if report.flag:
            return "not believed"
        return "open" if self.attempt in history.open_attempts else "no gain"


class Steps:
    """`stages` holds those that were made side by side. `origin` is the timed one that speedups are stated over."""

    def __init__(self, history: History) -> None:
        if not _is_whole(history):
            raise InputError("this run's events.jsonl is damaged: a line is missing")
        self.by_id = {BASELINE: Step(history, BASELINE)} if BASELINE in history.candidates else {}
        for event in history.events:
            match event:
                case ev.Selected():
                    self.by_id[event.attempt] = Step(history, event.attempt, event)
                case ev.Advised():
                    self.by_id[event.attempt].advised.append(event)
                case ev.Asked():
                    self.by_id[Call.named(event.call).attempt].calls[event.call] = event
                case ev.Charge():
                    self.by_id[Call.named(event.call).attempt].usage += event.usage
        self.all = list(self.by_id.values())
        self.stages = [list(stage) for _, stage in itertools.groupby(self.all, lambda step: step.stage)]
        timed = [step for step in self.all if step.times]
        self.origin = next((step for step in timed if step.id == history.origin), timed[0] if timed else None)
        self.leader = None if history.leader is None else self.by_id[history.leader]

    def speedup(self, step: Step) -> float | None:
        """The step's speedup over `origin`. The times come from different benchmarks, so it has no interval."""
        return self.origin.time / step.time if self.origin and self.origin.time and step.time else None


def _is_whole(history: History) -> bool:
    """Whether the log holds every attempt and kernel that it refers to."""
    calls = (event.call for event in history.events if isinstance(event, ev.Asked | ev.Charge))
    attempts = {*history.candidates, *(Call.named(call).attempt for call in calls)} - {BASELINE}
    kernels = {parent for candidate in history.candidates.values() for parent in candidate.parents}
    kernels |= {attempt.parent for attempt in history.attempts.values() if attempt.parent is not None}
    kernels |= {leader for place in history.places for leader in place.leaders}
    return attempts <= history.attempts.keys() and kernels <= history.candidates.keys()
