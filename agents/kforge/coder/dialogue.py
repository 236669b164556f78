"""One attempt's replies and their answers, as the log has them, and as much of them as a model is shown."""

from collections.abc import Iterator
from dataclasses import dataclass

from kforge.coder.replies import Unusable, prose_in, requests_in
from kforge.llm.client import Exchange, without_thinking
from kforge.runs import events as ev
from kforge.runs.history import Attempt, History
from kforge.runs.text.describe import use_line
from kforge.runs.text.markdown import fenced
from kforge.runs.types import Call
from kforge.tools.requests import Request, Submit, from_call
from kforge_toolchain.process import excerpt

_ROOM, _SHORT_ROOM = 150_000, 6000  # characters of the exchanges that are shown
_MOST_CALLS, _FILE, _RECAPPED = 32, 100_000, 40


@dataclass(frozen=True)
class Turn:
    """`problem` says why nothing can be made of the reply. `uses` answer the first of its `requests`."""

    number: int
    reply: ev.Replied
    requests: list[Request]
    uses: list[ev.Used]
    problem: str | None = None

    @property
    def is_submitted(self) -> bool:
        return any(use.tool == "submit" and use.ok for use in self.uses)

    @property
    def is_skipped(self) -> bool:
        return any(use.tool == "skip" for use in self.uses)

    @property
    def is_last(self) -> bool:
        return self.is_submitted or self.is_skipped

    @property
    def pending(self) -> Request | None:
        return None if self.is_last else next(iter(self.requests[len(self.uses) :]), None)

    @property
    def setback(self) -> str | None:
        """Why it has not led to a candidate, if it was meant to. It goes on from "the reply"."""
        failed = next((use for use in self.uses if not use.ok), None)
        if failed and any(isinstance(each, Submit) for each in self.requests):
            return f"failed in `{failed.tool}`: {' '.join(failed.output.split())[:200].rstrip('.')}"
        return self.problem

    @property
    def summary(self) -> str:
        said = (each.summary for each in self.requests if isinstance(each, Submit))
        return " ".join(next(said, "").split()) or prose_in(self.reply.text)


def turns_of(history: History, attempt: Attempt) -> list[Turn]:
    turns: list[Turn] = []
    while reply := history.replies.get(str(Call(attempt.id, "coder", number := len(turns) + 1))):
        uses = [use for use in attempt.uses if use.turn == number]
        has_file = any(use.text for use in attempt.uses if use.turn < number)
        try:
            turns.append(Turn(number, reply, _requests(reply, has_file), uses))
        except Unusable as unusable:
            turns.append(Turn(number, reply, [], [], str(unusable)))
    return turns


def _requests(reply: ev.Replied, has_file: bool) -> list[Request]:
    if reply.cut_off:
        raise Unusable("was cut off at the length limit")
    found = [from_call(call.name, call.arguments) for call in reply.tool_calls] or requests_in(reply.text, has_file)
    if len(found) > _MOST_CALLS:
        raise Unusable(f"had more than {_MOST_CALLS} edits and calls")
    return found


def shown(turns: list[Turn], model: str, short: bool) -> list[Exchange]:
    """Exchanges are only ever appended, so each request begins with the last, and a provider's cache serves it.

    When they outgrow their room, all so far give way to one recap, and the appending begins again.
    """
    exchanges: list[Exchange] = []
    for count, turn in enumerate(turns, 1):
        exchanges.append(_exchange(turn, model))
        size = sum(len(each.said) + len(each.answer) for each in exchanges)
        if size > (_SHORT_ROOM if short else _ROOM):
            exchanges = [_recap(turns[:count], _SHORT_ROOM if short else _ROOM // 4)]
    return exchanges


def _exchange(turn: Turn, model: str) -> Exchange:
    reply, text = turn.reply, without_thinking(turn.reply.text).strip()
    if turn.problem:
        answer = f"An earlier answer to this {turn.problem}. None of it was kept. Answer afresh, and be brief."
        return Exchange(excerpt(text, 400), (answer,))
    told = tuple(f"`{use.tool}`: {use.output}" for use in turn.uses)
    if reply.tool_calls and reply.model == model:  # another model's calls are signed for that one
        return Exchange(text, tuple(use.output for use in turn.uses), reply.tool_calls, reply.thoughts)
    return Exchange(Exchange(text, (), reply.tool_calls).said, ("\n\n".join(told),))


def _recap(turns: list[Turn], room: int) -> Exchange:
    return Exchange("(My earlier answers are left out.)", ("\n\n".join(_recap_parts(turns, room)),))


def _recap_parts(turns: list[Turn], room: int) -> Iterator[str]:
    uses = [use for turn in turns for use in turn.uses]
    yield "\n".join(["The tools that you have used so far:", *(f"- {use_line(use)}" for use in uses[-_RECAPPED:])])
    if text := next((use.text for use in reversed(uses) if use.text), None):
        yield f"kernel.cu is now:\n\n{fenced(excerpt(text, _FILE), 'cpp')}"
    yield f"What came of your last answer:\n\n{excerpt(_exchange(turns[-1], '').answer, room // 2)}"
