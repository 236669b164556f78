"""The Coder as a model plays it: a subgraph of the attempt.

    ask -> use, use, ... -> ask ... -> a draft or a refusal

It ends when a file is submitted or the attempt is skipped, when its steps are spent, or at the third reply that was
meant to give a candidate and did not. Both nodes find their place in the log, so it has no state and no checkpoint.
"""

import contextvars
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypedDict

from kforge.coder.dialogue import Turn, shown, turns_of
from kforge.coder.drafts import draft_of, workspace_for
from kforge.llm.client import NoReply, Unfit
from kforge.llm.replay import Origin
from kforge.roles.brief import Brief, Draft, Refusal
from kforge.roles.conversation import Conversation
from kforge.roles.prompting import prompt
from kforge.runs.errors import Spent
from kforge.runs.types import Advice, Call
from kforge.tools.requests import FUNCTIONS
from kforge.tools.workspace import Tools, Workspace

_TRIES = 3


class ModelCoder:
    """In a replay, `origin` tells for an attempt what its replies were written for."""

    def __init__(self, conversation: Conversation, tools: Tools, origin: Callable[[int], Origin] | None = None) -> None:
        self.name, self._conversation, self._tools, self._origin = conversation.model, conversation, tools, origin

    def write(self, brief: Brief, advice: Advice) -> Draft | Refusal:
        origin = self._origin(brief.attempt.id) if self._origin else Origin()
        workspace, steps = workspace_for(brief, self._tools, origin), self._tools.run.history.settings.steps
        opening = functools.cache(functools.partial(prompt, "coder", brief, advice=advice, steps=steps))
        session, silence = _Session(self._conversation, workspace, opening), None
        try:
            contextvars.Context().run(_drive, session)  # or it would inherit the loop's checkpoint
        except NoReply as error:
            silence = error
        except Spent:  # what was paid for and works is handed in. Else the attempt stays open.
            if not workspace.best:
                raise
        turns = session.turns
        is_submitted, is_skipped = any(x.is_submitted for x in turns), any(x.is_skipped for x in turns)
        unchecked = None if is_skipped else workspace.text
        text = workspace.text if is_submitted else origin.kernel or workspace.best or unchecked
        if text and workspace.twin_of(text) is None:
            summary = next(filter(None, (turn.summary for turn in reversed(turns))), "")
            return draft_of(workspace.source_of(text), brief, summary)
        return _refusal(turns, silence)


def _refusal(turns: list[Turn], silence: NoReply | None) -> Refusal:
    if turns and turns[-1].is_skipped:
        return Refusal("it saw no gain to be had.")
    problem = turns[-1].setback if turns else None
    if silence:
        reason = f"its reply {problem}, and then {silence}." if problem else f"{silence}."
        return Refusal(reason, unfit=isinstance(silence, Unfit))
    if problem:
        return Refusal(f"it was asked {len(turns)} times, and its last reply {problem}.")
    return Refusal("it used up its steps, and left no new kernel.")


@dataclass
class _Session:
    conversation: Conversation
    workspace: Workspace
    opening: Callable[[bool], str]

    @property
    def turns(self) -> list[Turn]:
        return turns_of(self.workspace.tools.run.history, self.workspace.attempt)

    def ask(self) -> None:
        turns, conversation = self.turns, self.conversation
        call = Call(self.workspace.attempt.id, "coder", len(turns) + 1)
        conversation.ask(call, self.opening, functools.partial(shown, turns, conversation.model), FUNCTIONS)

    def use(self) -> None:
        turn = self.turns[-1]
        assert turn.pending
        self.workspace.use(turn.pending, turn.number, whole=not turn.reply.tool_calls)

    def next_node(self) -> str:
        if not (turns := self.turns):
            return "ask"
        if turns[-1].pending:
            return "use"
        is_spent = self.workspace.steps_left <= 0 or sum(bool(turn.setback) for turn in turns) >= _TRIES
        return "end" if turns[-1].is_last or is_spent else "ask"


class _State(TypedDict):
    session: _Session


@functools.cache
def _graph() -> Any:
    from langgraph.graph import END, START, StateGraph  # it takes over a second, which a run spends on the card

    graph = StateGraph(_State)
    nodes: dict[Hashable, str] = {"ask": "ask", "use": "use", "end": END}
    graph.add_node("ask", lambda state: state["session"].ask())
    graph.add_node("use", lambda state: state["session"].use())
    for node in (START, "ask", "use"):
        graph.add_conditional_edges(node, lambda state: state["session"].next_node(), nodes)
    return graph.compile()


def _drive(session: _Session) -> None:
    import langsmith

    with langsmith.tracing_context(enabled=False):  # it would send the run to a third party
        _graph().invoke({"session": session}, {"recursion_limit": 1_000_000})  # `next_node` has the bound
