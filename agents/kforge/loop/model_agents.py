"""The Judge and the Coder as a model plays them."""

import difflib
from pathlib import Path

import jinja2

from kforge.loop.builtin_judge import BuiltinJudge
from kforge.loop.client import Conversation
from kforge.loop.replies import advice_in, kernel_in, prose_in
from kforge.loop.roles import Brief, Draft, Refusal
from kforge.record.describe import diagnosis_text, verdict_line
from kforge.record.history import History
from kforge.record.markdown import fenced
from kforge.record.types import STOP, Advice, Candidate, label
from kforge_toolchain.check.bounds import ELEMENT_MARGIN, NORM_MARGIN
from kforge_toolchain.process import excerpt
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature

_JUDGE_TRIES, _CODER_TRIES, _PAST_SHOWN = 2, 3, 8

_PROMPTS = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "prompts"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_PROMPTS.filters.update(fenced=fenced, excerpt=excerpt, label=label, diagnosis=diagnosis_text, verdict=verdict_line)
_PROMPTS.globals.update(norm_margin=NORM_MARGIN, element_margin=ELEMENT_MARGIN)


def _prompt(role: str, brief: Brief, **more: object) -> str:
    known = {**vars(brief), "past": brief.past[-_PAST_SHOWN:], "signature": Signature(brief.task)}
    return _PROMPTS.get_template(f"{role}.md.jinja").render(**known, **more)


class ModelJudge:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation

    def advise(self, brief: Brief) -> tuple[str, Advice]:
        fields = {name: field.description for name, field in Advice.model_fields.items() if name != "targets"}
        for turn in range(_JUDGE_TRIES if brief.parent else 0):
            prompt = _prompt("judge", brief, fields=fields, again=turn > 0)
            if advice := advice_in(self._conversation.ask(f"{brief.attempt.id}-judge-{turn + 1}", prompt).text):
                # When to stop is the toolchain's to say, and never a model's.
                return self._conversation.model, advice.model_copy(
                    update={"move": "other"} if advice.move == STOP else {}
                )
        author, advice = BuiltinJudge().advise(brief)
        if advice.move == STOP:  # its rules are spent, but a model may still see a way
            advice = advice.model_copy(update={"move": "other", "advice": "Make the change that you expect most from."})
        return author, advice


class ModelCoder:
    def __init__(self, conversation: Conversation) -> None:
        self.name, self._conversation = conversation.model, conversation

    def refines(self, candidate: Candidate, history: History) -> bool:
        return True

    def write(self, brief: Brief, advice: Advice) -> Draft | Refusal:
        problem = None
        for turn in range(_CODER_TRIES):
            prompt = _prompt("coder", brief, advice=advice, problem=problem)
            reply = self._conversation.ask(f"{brief.attempt.id}-coder-{turn + 1}", prompt)
            if reply.cut_off:
                problem = "was cut off at the length limit"
            elif text := kernel_in(reply.text):
                changes = (
                    excerpt(prose_in(reply.text), 600),
                    _diffstat(brief.source.text if brief.source else "", text),
                )
                return Draft(Source.of(text, brief.source), tuple(filter(None, changes)))
            else:
                problem = "held no complete code block that defines `launch`"
        return Refusal(f"it was asked {_CODER_TRIES} times, and its last reply {problem}.")


def _diffstat(old: str, new: str) -> str:
    marks = [line[0] for line in list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=0))[2:]]
    return f"Lines added: {marks.count('+')}; removed: {marks.count('-')}."
