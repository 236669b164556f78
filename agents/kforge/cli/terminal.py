"""What the commands print. Nothing is read as markup, and control characters are taken out."""

import contextlib
import json
import os
import shlex
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.status import Status
from rich.text import Text

from kforge.bench.result import Bench, TaskBench
from kforge.bench.table import Tally, aligned, closing_lines, heading, one_line, task_lines
from kforge.runs import events as ev
from kforge.runs.group.model import TEXT_COLUMNS, ModelResult, region_rows
from kforge.runs.group.text import outcome, outcome_rows
from kforge.runs.history import History
from kforge.runs.result import Result
from kforge.runs.text.describe import (
    agents_text,
    aim_text,
    minutes,
    moves_text,
    passed_line,
    rounds,
    stage_name,
    use_line,
    verdict_line,
)
from kforge.runs.text.markdown import printable
from kforge.runs.types import BASELINE, BUILTIN, Call, label
from kforge.runs.usage import dollars
from kforge_toolchain.process import excerpt

if TYPE_CHECKING:
    from kforge.workflows.check import CheckResult
    from kforge.workflows.doctor import Probe

_COLOURS = {"correct": "green", "ok": "green", "rejected": "red", "failed": "red"}
_OFFER = "OPENAI_API_KEY is set, but nothing is sent unless you name a model with --model or KFORGE_MODEL."


class Terminal:
    def __init__(self, as_json: bool) -> None:
        self._as_json, self._console = as_json, Console(stderr=as_json, soft_wrap=True)
        self._status = Status("", console=self._console)
        self._stdout, self._since, self._said = sys.stdout, time.monotonic(), set[str]()

    def keep_stdout(self) -> None:
        """While another thread runs a task's code, the process's standard output leads to standard error."""
        if not self._as_json and sys.stdout is sys.__stdout__:
            self._console.file = os.fdopen(os.dup(1), "w", encoding=self._stdout.encoding, errors="replace")

    def say(self, text: str, style: str = "", console: Console | None = None) -> None:
        (console or self._console).print(Text(printable(text), style))

    def busy(self, what: str | None) -> None:
        if what and self._console.is_terminal:
            self._status.update(Text(what))
            self._status.start()
        else:
            self._status.stop()

    def document(self, text: str) -> None:
        self.busy(None)
        if self._as_json:
            print(json.dumps(json.loads(text), indent=2), file=self._stdout, flush=True)

    def fail(self, message: str, status: int) -> None:
        self.busy(None)
        with contextlib.suppress(OSError):  # the output may go to the disk that is full
            self.say(f"kforge: {message}", "red", Console(stderr=True, soft_wrap=True))
            self.document(json.dumps({"error": message, "exit_status": status}))

    def follow(self, event: ev.Event, history: History) -> None:
        """Live progress, a line or two for each event."""
        match event:
            case ev.Configured():
                self.say(_opening(history), "bold")
                self._offer_model(history)
                self.busy("building, and measuring the device")
            case ev.Placed(device=device):
                untimed = f"No GPU: building for {device.arch} and checking on the CPU. Nothing will be timed."
                self.say(f"Device: {device.name} ({device.arch})" if device.is_gpu else untimed)
                self.busy("checking")
            case ev.Noted(text=text):
                self.say(f"note: {text}", "yellow")
            case ev.Selected():
                which = f", attempt {event.attempt}" * (event.width > 1)
                self.say(f"{stage_name(event).capitalize()}{which}: {aim_text(event)}", "bold")
                if event.opening and event.attempt == 1 and history.attempts[1].plans:
                    self.say(
                        "  The built-in Coder goes first, and uses up no round. --no-builtin leaves it out.", "dim"
                    )
                self.busy("profiling and judging")
            case ev.Asked():
                self.busy(printable(f"asking {event.model} as the {Call.named(event.call).role.capitalize()}"))
            case ev.Replied() | ev.Lost() if event.usage.tokens:
                what = "replied" if isinstance(event, ev.Replied) else "did not finish"
                self.say(f"  {event.model} {what}: {event.usage}. So far: {history.total_usage}", "dim")
            case ev.Advised(advice=advice):
                self.say(_line(f"  Judge{_whose(event.attempt, history)}: {advice.bottleneck} -> {moves_text(advice)}"))
                self.busy("the command is running" if history.settings.agent else "writing")
            case ev.Used(run=True) if not (event.ok and event.tool in ("write", "edit", "submit")):
                self.say(f"  Tool{_whose(event.attempt, history)} {use_line(event)}", "dim")
            case ev.Exited():
                self.say(f"  The command {event.how}", "dim")
            case ev.Declined(reason=reason):
                self.say(_line(f"  Coder{_whose(event.attempt, history)}: {reason}"))
            case ev.Proposed():
                self.busy("building and checking")
            case ev.Evaluated(report=report) | ev.Audited(report=report):
                line = f"  {label(event.candidate)}: {verdict_line(report, event.rival)}"
                self.say(
                    line + (f": {_line(report.reason)}" if report.reason else ""),
                    _COLOURS.get(report.verdict, "yellow"),
                )
            case ev.Promoted(candidate=candidate) if candidate != BASELINE and history.here.device.is_gpu:
                self.say(f"  {label(candidate)} leads")
            case ev.Concluded():
                self.say("Final audit", "bold")
                self.busy("checking with new seeds and shapes")

    def _offer_model(self, history: History) -> None:
        if history.settings.model == BUILTIN and os.environ.get("OPENAI_API_KEY") and _OFFER not in self._said:
            self._said.add(_OFFER)
            self.say(_OFFER, "dim")

    def announce(self, text: str) -> None:
        """Prints what a group does between its runs' events."""
        self.say(text, "yellow" if text.startswith("note:") else "" if text.startswith(" ") else "bold")
        self.busy("building, and measuring")

    def overhear(self, event: ev.Event, history: History) -> None:
        """In place of `follow`, for runs that go side by side: prints their agents and each note, once."""
        text = f"note: {event.text}" if isinstance(event, ev.Noted) else None
        if isinstance(event, ev.Configured) and not self._said:
            self._said.add("")
            self.say(f"For each task: {_opening(history)}", "bold")
            self._offer_model(history)
        elif text and text not in self._said:
            self._said.add(text)
            self.say(f"{history.task.name}: {text}", "yellow")

    def show_result(self, result: Result, where: Sequence[str] = ()) -> None:
        """`where` are the options that `resume` needs to find the same cards."""
        self.busy(None)
        self._table(outcome_rows(result))
        if isinstance(result, ModelResult):
            self._table(region_rows(result.regions), TEXT_COLUMNS)
        self.say(outcome(result), "bold")
        for awaited in result.waiting_for:
            self.say(f"Give this to a model: {result.run}/{awaited.prompt}")
            self.say(f"Save its answer as:   {result.run}/{awaited.reply}")
        if result.status in ("stopped", "waiting") or result.stop_reason in ("cost", "minutes"):
            self.say(f"Go on with: kforge resume {shlex.join([result.run, *where])}")
        self.say(f"Transcript: {result.run}/transcript.md")

    def show_check(self, result: "CheckResult") -> None:
        self.busy(None)
        where = f"on the {result.device}" if result.device != "cpu" else f"on the CPU, built for {result.arch}"
        self.say(f"{result.verdict} {where} (seed {result.seed})", f"bold {_COLOURS.get(result.verdict, 'yellow')}")
        if result.reason:
            self.say(f"In stage {result.stage}: {result.reason}")
        else:
            self.say(passed_line(result.launches, bool(result.repeats), on_cpu=result.device == "cpu"))
        if result.times_us and result.floors_us:
            columns = {f"{name} µs": each.times_us for name, each in getattr(result, "halves", {}).items()}
            columns |= {"µs": result.times_us, "floor µs": result.floors_us}
            rows = [[shape, *(f"{each[shape]:.1f}" for each in columns.values())] for shape in result.times_us]
            self._table([["shape", *columns], *rows])
        elif result.verdict == "correct":
            self.say("Only small shapes were run, and nothing was timed: that takes a GPU.")
        if result.quick and result.verdict == "correct":
            self.say("This is no final verdict: the audit and the sanitizers were left out. `kforge check` runs them.")
        for note in result.notes:
            self.say(f"note: {note}", "yellow")

    def step(self, what: str) -> None:
        """A spinner on a terminal, and a line in a log."""
        if self._console.is_terminal:
            self.busy(printable(what))
        else:
            self.say(what)

    def show_task_bench(self, task: TaskBench) -> None:
        self.busy(None)
        self.say(f"\n{heading(task)}", "bold")
        for line in task_lines(task):
            self.say(line)
        for note in task.notes:
            self.say(f"note: {note}", "yellow")

    def show_tally(self, tally: Tally) -> None:
        line = tally.line(time.monotonic() - self._since)
        if tally.kept or (tally.done and tally.total > 1):
            self.say(line, "dim")
        if tally.concurrency > 1:
            self.busy(printable(line))

    def show_bench(self, bench: Bench) -> None:
        self.say("")
        for line in closing_lines(bench):
            self.say(line, "bold")

    def show_probe(self, probe: "Probe") -> "Probe":
        self.say(f"{probe.state:8}{probe.name:16}{probe.detail}", _COLOURS.get(probe.state, "yellow"))
        return probe

    def _table(self, rows: list[list[str]], texts: tuple[int, ...] = (0,)) -> None:
        lines = aligned([[one_line(cell) for cell in row] for row in rows], texts) if rows else ()
        for number, line in enumerate(lines):
            self.say(line, "" if number else "bold")


def _opening(history: History) -> str:
    """Who plays, what is left of the budget, and how to change both."""
    settings = history.settings
    who = agents_text(settings, "built-in rules") + (f" at {settings.base_url}" if settings.base_url else "")
    options = "--model" if len(set(settings.models.values())) == 1 else "--model and --judge-model"
    options = "--agent and --judge-model" if settings.agent else options
    limits = [f"{rounds(max(settings.last_round - history.rounds, 0))} (--max-rounds)"]
    if settings.width > 1 and settings.model != BUILTIN:
        limits.append(f"{settings.width} attempts in each (--width)")
    if settings.agent:
        limits.append(f"{minutes(settings.agent_minutes)} in each (--agent-minutes)")
    if settings.dollars:
        from kforge.llm.prices import probe_costs

        unpriced = settings.dollars.is_default and None in probe_costs(settings).values()
        left = dollars(max(settings.dollars.limit - history.dollars, 0))
        limits.append(f"{left}{' if the endpoint reports its cost' * unpriced} (--max-cost)")
    if settings.minutes:
        limits.append(f"{minutes(max(settings.minutes.limit - history.minutes, 0))} (--max-minutes)")
    return f"{who} (change with {options}). Budget: {', '.join(limits)}."


def _whose(attempt: int, history: History) -> str:
    return f" of attempt {attempt}" * (history.attempts[attempt].width > 1)


def _line(text: str) -> str:
    return excerpt(text, 300).replace("\n", " ") if len(text) > 300 else text.replace("\n", " ")
