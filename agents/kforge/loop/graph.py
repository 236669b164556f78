"""The loop.

    baseline -> select -> attempt -> promote -> select ... -> audit

    attempt:  profiler -> judge -> coder -> evaluate

The state holds ids only. Everything else is in the run's log, where a node looks for its result before it works.
"""

from dataclasses import dataclass
from typing import TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from kforge.loop.referee import Referee
from kforge.loop.roles import Brief, Coder, Draft, Judge, Refusal
from kforge.loop.selection import next_parent, stop_reason
from kforge.record import events as ev
from kforge.record.folder import Run
from kforge.record.types import label


class RoundState(TypedDict, total=False):
    attempts: list[int]


class AttemptState(TypedDict):
    attempt: int


@dataclass
class Loop:
    run: Run
    referee: Referee
    judge: Judge
    coder: Coder

    # ---- A round

    def baseline(self, state: RoundState) -> RoundState:
        """Evaluates the baseline, and on a new kind of device every earlier candidate too."""
        self.referee.place()
        self.referee.catch_up()
        return {"attempts": []}

    def select(self, state: RoundState) -> RoundState:
        history = self.run.history
        self.referee.catch_up()
        if not history.open_attempts and not history.conclusion:
            if reason := stop_reason(history):
                self.run.log(ev.Concluded(reason=reason))
            else:
                parent, repair = next_parent(history, self.coder)
                self.run.log(
                    ev.Selected(round=history.rounds + 1, attempt=history.next_id, parent=parent, repair=repair)
                )
        return {"attempts": [attempt.id for attempt in history.open_attempts]}

    def promote(self, state: RoundState) -> RoundState:
        if attempts := self.run.history.open_attempts:
            for attempt in attempts:
                self.referee.promote(attempt.id)
            self.run.log(ev.Closed(round=attempts[0].round))
        return {"attempts": []}

    def audit(self, state: RoundState) -> None:
        """A leader that fails it loses the lead, and the search goes on."""
        if self.run.history.conclusion:
            self.referee.audit()

    # ---- An attempt

    def profile(self, state: AttemptState) -> None:
        attempt = self.run.history.attempts[state["attempt"]]
        if attempt.parent is not None and not attempt.repair:
            self.referee.diagnose(attempt.parent)

    def advise(self, state: AttemptState) -> None:
        if self.run.history.attempts[state["attempt"]].needs_advice:
            author, advice = self.judge.advise(Brief.of(self.run, state["attempt"]))
            self.run.log(ev.Advised(attempt=state["attempt"], author=author, advice=advice))

    def write(self, state: AttemptState) -> None:
        history = self.run.history
        attempt = history.attempts[state["attempt"]]
        if attempt.gave_up or attempt.id in history.candidates or len(attempt.refusals) == len(attempt.advice):
            return
        draft = self.coder.write(Brief.of(self.run, attempt.id), attempt.advice[-1])
        if isinstance(draft, Draft):
            twins = (each.id for each in history.candidates.values() if each.digest == draft.source.digest)
            if (twin := next(twins, None)) is not None:
                draft = Refusal(f"what it wrote is the same as {label(twin)}.", ask_again=draft.plan is not None)
        if isinstance(draft, Refusal):
            self.run.log(
                ev.Declined(attempt=attempt.id, reason=draft.reason, ask_again=draft.ask_again and not attempt.repair)
            )
            return
        parents = (() if attempt.parent is None else (attempt.parent,)) + draft.also_from
        self.run.propose(
            attempt.id, draft.source, parents=parents, author=self.coder.name, changes=draft.changes, plan=draft.plan
        )

    def evaluate(self, state: AttemptState) -> None:
        if state["attempt"] in self.run.history.candidates:
            self.referee.evaluate(state["attempt"])

    # ---- The machine

    def graph(self) -> StateGraph[RoundState, None, RoundState, RoundState]:
        history = self.run.history

        attempt = StateGraph(AttemptState)
        attempt.add_sequence([("profiler", self.profile), ("judge", self.advise), ("coder", self.write)])
        attempt.add_node("evaluate", self.evaluate)
        attempt.add_edge(START, "profiler")
        attempt.add_conditional_edges(
            "coder",
            lambda state: "judge" if history.attempts[state["attempt"]].needs_advice else "evaluate",
            ["judge", "evaluate"],
        )

        loop = StateGraph(RoundState)
        loop.add_sequence([("baseline", self.baseline), ("select", self.select)])
        loop.add_node("attempt", attempt.compile())
        loop.add_node("promote", self.promote)
        loop.add_node("audit", self.audit)
        loop.add_edge(START, "baseline")
        loop.add_conditional_edges(
            "select",
            lambda state: [Send("attempt", {"attempt": each}) for each in state["attempts"]] or "audit",
            ["attempt", "audit"],
        )
        loop.add_edge("attempt", "promote")
        loop.add_edge("promote", "select")
        loop.add_conditional_edges("audit", lambda state: END if history.conclusion else "select", [END, "select"])
        return loop
