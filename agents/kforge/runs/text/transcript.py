"""`transcript.md`: the result and why, and then the log, told briefly and in order."""

import difflib
import functools
import itertools
from collections.abc import Iterable, Iterator

from kforge.runs import events as ev
from kforge.runs.archive import ancestors, archive, measured
from kforge.runs.forecasts import forecast_text, outcome_text
from kforge.runs.history import History
from kforge.runs.result import STOP_REASONS, result_of
from kforge.runs.text.changes import opening, sentence, short_changes
from kforge.runs.text.describe import (
    agents_text,
    aim_text,
    minutes,
    moves_text,
    passed_line,
    stage_name,
    summary,
    summary_rows,
    times_text,
    use_line,
    verdict_line,
)
from kforge.runs.text.markdown import fenced, inline, text_table
from kforge.runs.text.metrics import launch_names
from kforge.runs.text.why import Why, peak, why
from kforge.runs.types import BASELINE, SUBMITTED, Call, Diagnosis, Settings, label, source_path
from kforge.runs.usage import dollars
from kforge_toolchain.evaluator import Report
from kforge_toolchain.process import excerpt

_MOST_ARCHIVED, _MOST_LINES, _DIFF_LINES = 12, 4, 30
_REST = (
    "This is the short account. `kforge show RUN --round N` has every metric, all of the advice and the diff, "
    "and `kforge report RUN` makes a page of them."
)


def transcript(history: History, story: "Story | None" = None) -> str:
    """With the same `story` in each call, only new events are worked on."""
    task, result = history.task, result_of(history, "")
    parts = [f"# {inline(task.name)}", inline(summary(result)), text_table(summary_rows(result))]
    parts += [*why_parts(why(history)), "## Task", inline(task.description), fenced(task.reference, "python")]
    sizes = ([name, *(str(shape[d]) for d in task.dimensions)] for name, shape in task.shapes.items())
    parts.append(text_table([["shape", *task.dimensions], *sizes]))
    parts += itertools.chain.from_iterable((story or Story()).sections(history))
    parts += _archive(history)
    return "\n\n".join(filter(None, [*parts, "---", _REST])) + "\n"


def why_parts(reasons: Why) -> list[str]:
    return [inline(reasons.lead), _bullets(reasons.points), inline(reasons.close)]


class Story:
    """The events in the log's order, except that attempts which ran side by side are told one after the other."""

    def __init__(self) -> None:
        self._sections: list[list[str]] = []
        self._apart: dict[int, list[str]] = {}  # by attempt, in a round of several
        self._diagnosed: dict[int, str] = {}  # by candidate, the stage that has its diagnosis
        self._contrasted: set[int] = set()
        self._foretold: set[int] = set()  # attempts whose forecast, made on this device, has had no answer
        self._stage, self._told = "round 0", 0
        self._terms = ""  # who plays and with what budget, as last told

    def sections(self, history: History) -> list[list[str]]:
        for event in history.events[self._told :]:
            self._add(event, history)
        self._told = len(history.events)
        return self._sections

    def _add(self, event: ev.Event, history: History) -> None:
        text = list(_tell(event, history))
        if isinstance(event, ev.Placed | ev.Closed | ev.Concluded):
            self._apart.clear()
        if isinstance(event, ev.Configured):
            if (terms := _terms(event.settings)) != self._terms or event.afresh:
                text, self._terms = ["## Resumed" if self._terms else "## Start", terms], terms
        elif isinstance(event, ev.Placed):
            self._diagnosed.clear()
            self._foretold.clear()
        elif isinstance(event, ev.Advised):
            self._foretold.add(event.attempt)
        elif isinstance(event, ev.Diagnosed):
            whose = f", on {_link(history, event.candidate)}" * (event.candidate in self._contrasted)
            text = [f"**Profiler{whose}.** {figures}"] if (figures := inline(_figures(event.diagnosis))) else []
            if text:
                self._diagnosed[event.candidate] = self._stage
            text += self._forecast(history, event.candidate, None, event.diagnosis)
        elif isinstance(event, ev.Evaluated):
            text += self._forecast(history, event.candidate, event.report, None)
        elif isinstance(event, ev.Selected):
            self._stage = stage_name(event)
            self._contrasted.update(event.beside)
            if event.width > 1:
                self._apart[event.attempt] = text
            if event.parent in self._diagnosed and not event.repair:
                shown = self._diagnosed[event.parent]
                text.append(f"**Profiler.** Its diagnosis stands in [{shown}](#{shown.replace(' ', '-')}).")
        if (attempt := self._attempt_of(event, history)) in self._apart:
            self._apart[attempt] += text
        else:
            self._sections.append(text)

    def _forecast(self, history: History, number: int, report: Report | None, diagnosis: Diagnosis | None) -> list[str]:
        """What came of the advice that led to this candidate, at the first event that can tell."""
        attempt = history.attempts.get(number)
        if not (attempt and attempt.advice and number in self._foretold):
            return []
        if not (outcome := outcome_text(attempt.advice[-1].expect, report, diagnosis)):
            return []
        self._foretold.remove(number)
        return [f"**Forecast** for {_link(history, number)}. {inline(outcome)}."]

    def _attempt_of(self, event: ev.Event, history: History) -> int | None:
        match event:
            case ev.Recalled() | ev.Advised() | ev.Declined() | ev.Used() | ev.Exited():
                return event.attempt
            case ev.Charge():
                return Call.named(event.call).attempt
            case ev.Proposed():
                return event.candidate.id
            case ev.Evaluated():
                return event.candidate
            case ev.Diagnosed():
                attempts = (history.attempts[each] for each in self._apart)
                return next(
                    (each.id for each in attempts if event.candidate in (each.id, each.parent, *each.beside)), None
                )
        return None


def _archive(history: History) -> Iterator[str]:
    if history.replies and (entries := archive(measured(history), history.leader)):
        yield "## Archive\n\nThe fastest of each kind of design, with the times of its own benchmark."
        for entry in entries[:_MOST_ARCHIVED]:
            line = ", from ".join(map(functools.partial(_link, history), [entry.id, *ancestors(history, entry.id)]))
            yield f"- {inline(entry.kind)}: {inline(times_text(entry.times))}. It is {line}."


def _terms(settings: Settings) -> str:
    limits = [f"round {settings.last_round}"]
    limits += [dollars(settings.dollars.limit)] if settings.dollars else []
    limits += [minutes(settings.minutes.limit)] if settings.minutes else []
    return inline(f"{agents_text(settings)}. Budget: up to {', '.join(limits)}.")


def _figures(diagnosis: Diagnosis) -> str:
    """The profiled shape that is furthest from its floor, with its longest launch, and the compiler's first warning."""
    parts = []
    if shapes := diagnosis.shapes:
        name = max(shapes, key=lambda each: (bool(shapes[each].kernels), shapes[each].time_us / shapes[each].floor.us))
        shape, where = shapes[name], f"At {name} it" if len(shapes) > 1 else "It"
        parts.append(f"{where} takes {shape.time_us / shape.floor.us:.1f} times the {shape.floor.bound} floor.")
        launches = zip(launch_names(shape.kernels), shape.kernels, strict=True)
        title, longest = max(launches, key=lambda each: each[1].share or 0, default=("", None))
        if longest and longest.share and longest.roof:
            parts.append(f"Its longest launch, {title}, has {longest.share:.0%} of that and runs at {peak(longest)}.")
    return " ".join([*parts, *(sentence(f"Compiler: {note}") for note in diagnosis.notes[:1])])


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {inline(line)}" for line in lines)


def _tell(event: ev.Event, history: History) -> Iterator[str]:
    match event:
        case ev.Placed(device=device) if device.rates:
            yield (
                f"Device: {inline(device.name)} ({device.arch}). Measured here: {device.rates.bytes_per_s / 1e12:.2f} "
                f"TB/s in a copy, {device.rates.tensor_flops_per_s / 1e12:.0f} TFLOP/s in cuBLAS, and "
                f"{device.rates.empty_launch_us:.1f} µs for an empty launch, which every time includes."
            )
        case ev.Placed(device=device):
            yield f"No GPU: kernels are compiled for {device.arch} and checked on the CPU. Nothing is timed."
        case ev.Noted(text=text):
            yield f"Note: {inline(text)}"
        case ev.Selected():
            before = history.attempts.get(event.attempt - 1)
            if event.width == 1 or not before or before.round != event.round:
                yield f"## {stage_name(event).capitalize()}"
            yield f"### Attempt {event.attempt}" * (event.width > 1)
            yield f"{aim_text(event, functools.partial(_link, history)).capitalize()}."
        case ev.Recalled(lessons=lessons) if lessons:
            yield "**Lessons** of other runs:"
            yield _bullets(map(str, lessons))
        case ev.Replied():
            taken = inline(f": {event.usage}") if event.usage.tokens else ""
            yield f"{inline(event.model)} answered [a prompt]({Call.named(event.call).prompt_path}){taken}."
        case ev.Lost():
            yield inline(f"A reply of {event.model} was left unfinished: {event.usage}.")
        case ev.Advised(advice=advice):
            bottleneck = opening(advice.bottleneck).removesuffix(".")
            place = f" ({opening(advice.kernel, 80)})" if advice.kernel and advice.kernel not in bottleneck else ""
            yield f"**Judge** ({inline(event.author)}): {inline(sentence(bottleneck + place))}"
            figures = advice.evidence[: max(_MOST_LINES - len(advice.also), 1)]
            figures += tuple(
                " ".join([f"For {each.move}: {each.bottleneck}.", *each.evidence[:1]]) for each in advice.also
            )
            yield _bullets(opening(line, 240) for line in figures)
            yield f"Move: **{inline(opening(moves_text(advice), 120))}**. {inline(opening(advice.advice))}"
            yield inline(forecast_text(advice.expect)) if advice.expect else ""
        case ev.Used(run=True) if not (event.ok and event.tool in ("write", "edit", "submit")):
            yield f"Tool {inline(use_line(event))}"
        case ev.Exited():
            yield f"The Coder's command {inline(event.how)}, after {minutes(event.seconds / 60)}."
        case ev.Declined(reason=reason):
            yield f"**Coder** wrote no kernel: {inline(opening(reason))}"
        case ev.Proposed(candidate=candidate) if candidate.id != BASELINE and candidate.author != SUBMITTED:
            origin = " and ".join(map(label, candidate.parents)) or "the reference"
            yield f"**Coder** ({inline(candidate.author)}) wrote {_link(history, candidate.id)} from {origin}."
            changes = short_changes(candidate, history.task.shapes)
            more = [f"and {len(changes) - _MOST_LINES} more"] * (len(changes) > _MOST_LINES + 1)
            yield _bullets([*changes[:_MOST_LINES], *more] if more else changes)
            yield _diff(history, candidate.id)
        case ev.Evaluated() | ev.Audited():
            yield from _verdict(event, history)
        case ev.Promoted(candidate=promoted):
            what = "leads" if history.candidates[promoted].entry else "is now best.cu"
            yield f"**{label(promoted).capitalize()} {what}.**"
        case ev.Concluded(reason=reason):
            yield f"## Final audit\n\nThe search stops, as {STOP_REASONS[reason]}."
        case ev.Benchmarked():
            yield inline(
                f"In turns with eager PyTorch {event.pytorch}, the winner takes {times_text(event.times.medians)}. "
                f"PyTorch takes {times_text(event.eager_times.medians)}. Both are replayed as CUDA graphs."
            )
        case ev.Ended(message=message) if message and event.status != "waiting":
            yield f"The run is {event.status}: {inline(message)}"


def _diff(history: History, number: int) -> str:
    """Its beginning, where a model or a command has edited the parent with the tools."""
    attempt = history.attempts.get(number)
    if not (attempt and (attempt.uses or attempt.exit) and attempt.parent is not None):
        return ""
    old, new = (history.texts.get(source_path(each), "").splitlines() for each in (attempt.parent, number))
    lines = [line[:160] for line in difflib.unified_diff(old, new, n=0, lineterm="")][2:]
    more = [f"[{len(lines) - _DIFF_LINES} more lines]"] * (len(lines) > _DIFF_LINES)
    return fenced("\n".join([*lines[:_DIFF_LINES], *more]), "diff") if old and lines else ""


def _verdict(event: ev.Evaluated | ev.Audited, history: History) -> Iterator[str]:
    report = event.report
    seed = f" (seed {report.seed})" * bool(report.reason)
    yield f"**Verdict** on {_link(history, event.candidate)}{seed}: {inline(verdict_line(report, event.rival))}."
    if report.reason:
        yield fenced(excerpt(report.reason, 1200))
    if isinstance(event, ev.Audited) and report.verdict == "correct":
        clock = " The GPU's clock stood at {} to {} MHz.".format(*report.clock_mhz) if report.clock_mhz else ""
        yield passed_line(report.checked.launches, report.checked.repeats, on_cpu=not report.times) + clock


def _link(history: History, candidate: int) -> str:
    return f"[{label(candidate)}]({history.candidates[candidate].path})"
