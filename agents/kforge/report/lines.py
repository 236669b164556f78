"""What `kforge show` says, as lines with a style. Text from a model is indented, so that none passes for a heading."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kforge.bench.table import aligned, one_line
from kforge.llm.client import ANSWER_HEADING
from kforge.report.files import diff_of, prompt_of
from kforge.report.steps import Step, Steps
from kforge.runs.group.text import outcome
from kforge.runs.history import History
from kforge.runs.result import Result
from kforge.runs.text.describe import agents_text, minutes, moves_text, summary, summary_rows, use_line
from kforge.runs.text.metrics import sections
from kforge.runs.text.why import why
from kforge.runs.types import Call, label
from kforge.runs.usage import dollars
from kforge_toolchain.process import excerpt

_STYLES = {"winner": "bold green", "leader": "bold green", "former best": "green", "rejected": "red", "failed": "red"}
_STYLES |= dict.fromkeys(("unchecked", "not believed", "waiting", "stopped"), "yellow")
_METRIC_PARTS = slice(1, 10), slice(10, 17), slice(17, None)
_DIFF_STYLES = {"file": "bold", "hunk": "cyan", "added": "green", "removed": "red", "kept": ""}


class Line(NamedTuple):
    text: str = ""
    style: str = ""


class Unreadable(NamedTuple):
    run: str
    error: str


def list_lines(runs: Sequence[Result | Unreadable]) -> Iterator[Line]:
    rows = [["run", "status", "model", "device", "rounds", "speedup", "over", "cost", ""]]
    for run in runs:
        name = one_line(Path(run.run).name)
        if isinstance(run, Unreadable):
            why = run.error.removeprefix(run.run).lstrip("/: ")
            rows.append([name, "unreadable", *"------", one_line(why)])
            continue
        speedup = f"{run.speedup:.2f}x" if run.speedup else "untimed" if run.device == "cpu" else "-"
        cost = "unknown" if run.cost_usd is None else dollars(run.cost_usd) if run.cost_usd else "-"
        status = "unfinished" if run.status == "running" else run.status
        over = (run.speedup and run.speedup_over) or "-"
        rows.append([name, status, _cut(run.model), _cut(run.device or "-"), str(run.rounds), speedup, over, cost, ""])
    yield from table_lines(
        rows, (0, 1, 2, 3, 6, 8), [_STYLES.get(row[1], "red" if row[-1] else "") for row in rows[1:]]
    )


def run_lines(history: History, result: Result, in_group: bool = False) -> Iterator[Line]:
    """A run's summary for `show`. With `in_group`, its notes and how to go on are left to the group."""
    steps, run = Steps(history), shlex.quote(result.run)
    yield Line(one_line(f"{result.task}: {history.task.description}".removesuffix(": ")), "bold")
    yield Line(one_line(f"{agents_text(history.settings)}. It ran for {minutes(result.minutes)}."))
    if result.device == "cpu":
        yield Line(one_line(f"Untimed: built for {result.arch} and checked on the CPU, as there was no GPU."), "yellow")
    for place in history.places[:-1]:
        yield Line(one_line(f"It was on the {place.device.name} before. Nothing measured there is shown."))
    if steps.all:
        yield Line()
        yield from _step_table(steps)
    if rows := summary_rows(result):
        yield Line()
        yield from table_lines(rows)
    yield Line()
    yield from [Line(one_line(summary(result)))] if in_group else ending_lines(result)
    lead, points, close = why(history)
    yield from (Line(one_line(text)) for text in (lead, *(f"- {each}" for each in points), close) if text)
    if steps.all:
        yield Line(f"One round: kforge show {run} --round {(steps.leader or steps.all[-1]).round}", "dim")


def ending_lines(result: Result) -> Iterator[Line]:
    yield from (Line(f"note: {one_line(note)}", "yellow") for note in result.notes)
    yield Line(one_line(outcome(result)), "bold")
    for awaited in result.waiting_for:
        yield Line(f"It waits for {awaited.reply}, the answer to {awaited.prompt}.")
    if result.status in ("stopped", "waiting"):
        yield Line(f"Go on with: kforge resume {shlex.quote(result.run)}")


def _step_table(steps: Steps) -> Iterator[Line]:
    rows = [["round", "attempt", "from", "by", "move", "outcome"]]
    rows[0] += ["µs", f"over {steps.origin.name}"] if steps.origin else []
    for step in steps.all:
        author = step.candidate.author if step.candidate else "-"
        row = [str(step.round), str(step.id), ", ".join(map(str, step.parents)) or "-", _cut(author)]
        row += [_cut(moves_text(step.advice)) if step.advice else "-" if step.selected else "baseline", step.outcome]
        if steps.origin:
            row += [f"{step.time:.1f}", f"{steps.speedup(step):.2f}x"] if step.time else ["-", "-"]
        rows.append(row)
    yield from table_lines(rows, (3, 4, 5), [_STYLES.get(step.outcome, "") for step in steps.all])
    if steps.origin:
        yield Line("Each time is from that kernel's own benchmark, as a geometric mean over the shapes.", "dim")


def step_lines(folder: Path, step: Step) -> Iterator[Line]:
    which = f", attempt {step.id}" if step.selected and not step.selected.opening else ""
    yield Line(f"{step.stage.capitalize()}{which}: {step.aim}", "bold underline")
    if step.parents:
        yield from _metrics(Step(step.history, step.parents[0]))
    for name, asked in step.calls.items():
        call, reply = Call.named(name), step.history.replies.get(name)
        prompt = prompt_of(folder, name) or "(This file is missing.)"
        if call.role == "coder" and call.turn > 1:  # it repeats the conversation so far
            prompt = prompt.rpartition(f"\n{ANSWER_HEADING}\n")[2].strip()
        yield from _section(f"Prompt to the {call.role.capitalize()} ({call.prompt_path})", prompt, "dim")
        if reply:
            said = "\n".join([reply.text, *(f"{each.name} {each.arguments}" for each in reply.tool_calls)]).strip()
            yield from _section(f"Reply of {reply.model}: {reply.usage}{', cut off' * reply.cut_off}", said)
        else:
            yield from _section(f"There is no reply of {asked.model}.")
    for advised, declined in step.exchanges:
        if advised:
            advice = advised.advice
            found = [advice.bottleneck + (f" in {advice.kernel}" if advice.kernel else "")]
            found += [*(f"- {each}" for each in advice.evidence)]
            for also in advice.also:
                found += [also.bottleneck, *(f"- {each}" for each in also.evidence)]
            found.append(f"Move: {moves_text(advice)}. {advice.advice}")
            yield from _section(f"Advice ({advised.author})", "\n".join(found))
        if declined:
            yield from _section("The Coder wrote no kernel", declined.reason)
    if step.uses:
        yield from _section("Tools", "\n".join(f"- {use_line(use)}" for use in step.uses))
    if step.attempt and (ended := step.attempt.exit):
        yield from _section(f"The command {ended.how}", ended.output, "dim")
    if step.forecast:
        yield from _section("Forecast", step.forecast)
    if candidate := step.candidate:
        title = f"{step.name.capitalize()} ({candidate.author}): {candidate.path}"
        yield from _section(title, "\n".join(f"- {each}" for each in candidate.changes))
        yield from _verdict(step)
        yield from _metrics(step)
        diff = diff_of(folder, step.history, candidate)
        yield from _section(f"Diff from {label(step.parents[0])}" if step.parents else "Source", diff.note or "")
        yield from (Line(line, _DIFF_STYLES[kind]) for line, kind in zip(diff.lines, diff.kinds(), strict=True))
    elif step.outcome == "open":
        yield from _section("This attempt is still open.")
    yield Line()


def _verdict(step: Step) -> Iterator[Line]:
    if not (evaluation := step.evaluation):
        yield from _section("It has no verdict on the run's latest device.")
        return
    ratio = (
        f"; {evaluation.speedup} over {label(evaluation.rival)}"
        if evaluation.rival is not None and evaluation.speedup
        else ""
    )
    title = f"Verdict: {step.verdict}{ratio} (seed {evaluation.report.seed})"
    yield from _section(title, excerpt(evaluation.report.reason or "", 20_000))
    yield from _indented(step.time_rows(intervals=True))


def _metrics(step: Step) -> Iterator[Line]:
    """Every launch. A wide table comes in parts, each with the launches' names, so that it fits a terminal."""
    for device, diagnosis in step.diagnoses:
        yield from _section(f"Metrics of {label(step.id)}" + f" on the {device}" * bool(step.history.places[1:]))
        for shape, text, rows in sections(diagnosis):
            yield from [Line(), Line(f"    {one_line(f'{shape}: ' * bool(shape) + text)}")] if text else ()
            for columns in _METRIC_PARTS:
                if rows and rows[0][columns]:
                    yield from [Line(), *_indented([[row[0], *row[columns]] for row in rows])]


def _indented(rows: list[list[str]]) -> Iterator[Line]:
    return (line._replace(text=f"    {line.text}") for line in table_lines(rows))


def _section(title: str, text: str = "", style: str = "") -> Iterator[Line]:
    yield Line()
    yield Line(one_line(title), "bold")
    if text:
        yield Line("\n".join(f"    {line}".rstrip() for line in text.rstrip().splitlines()), style)


def table_lines(rows: list[list[str]], words: Sequence[int] = (0,), styles: Sequence[str] = ()) -> Iterator[Line]:
    lines = aligned([[one_line(cell) for cell in row] for row in rows], words)
    for line, style in zip(lines, ["bold", *(styles or [""] * len(rows))], strict=False):
        yield Line(line.rstrip(), style)


def _cut(text: str) -> str:
    line = one_line(text)
    return line if len(line) <= 28 else f"{line[:27]}…"
