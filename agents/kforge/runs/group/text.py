"""A group's `transcript.md`: the sum, and of each run its leaders and a link to its own transcript."""

from collections.abc import Iterator

from kforge.runs.group.model import ModelResult, model_summary
from kforge.runs.group.state import Group
from kforge.runs.history import History
from kforge.runs.result import GroupResult, Result
from kforge.runs.text.describe import moves_text, summary, summary_rows, times_text
from kforge.runs.text.markdown import fenced, inline, text_table
from kforge.runs.text.transcript import why_parts
from kforge.runs.text.why import Why, why
from kforge.runs.types import label
from kforge.runs.usage import Usage
from kforge_toolchain.task import Signature


def outcome(result: Result) -> str:
    """Like `summary`, but it also takes a whole model's result."""
    if not isinstance(result, ModelResult):
        return summary(result)
    usage = sum(result.usage.values(), Usage())
    return model_summary(result) + f" The replies took {usage}." * bool(usage.tokens)


def outcome_rows(result: Result) -> list[list[str]]:
    """Like `summary_rows`, but empty for a whole model, which has a table of regions instead."""
    return [] if isinstance(result, ModelResult) else summary_rows(result)


def group_transcript(group: Group, result: GroupResult) -> str:
    parts = [f"# {inline(group.name)}", inline(outcome(result)), text_table(outcome_rows(result))]
    whys = []
    for name, history in group.histories.items():
        lead, *rest = why_parts(reasons := why(history))
        whys += [f"**{inline(group.title(name))}.** {lead}".strip(), *rest] if reasons != Why() else []
    parts += [] if group.has_many else whys
    parts += ["## Task", inline(group.description)] if group.description else []
    for section in group.sections():
        parts += [f"## {section.title}", inline(section.text), text_table(section.rows)]
        parts += [section.caption, fenced(section.yaml, "yaml")] if section.yaml else []
    parts += whys if group.has_many else []
    for name, history in group.histories.items():
        parts += [f"## {inline(group.title(name))}", *_run(history, result.runs[name])]
    parts += [f"> Note: {inline(note)}" for note in result.notes]
    return "\n\n".join(filter(None, parts)) + "\n"


def _run(history: History, own: Result) -> Iterator[str]:
    yield fenced(history.task.reference, "python")
    yield fenced(Signature(history.task).launch, "cpp")
    yield f"{inline(summary(own))} [Its transcript]({own.run}/transcript.md) has every round."
    lines = []
    for leader in history.here.leaders if history.places else ():
        advice = history.attempts[leader].advice if leader in history.attempts else []
        report = history.report(leader)
        move = f", by {inline(moves_text(advice[-1]))}" if advice else ""
        times = f": {inline(times_text(report.times.medians))}" if report and report.times else ""
        lines.append(f"1. [{label(leader)}]({own.run}/{history.candidates[leader].path}){move}{times}")
    yield "\n".join(lines)
