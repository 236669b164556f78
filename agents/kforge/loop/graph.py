"""The loop.

    baseline -> select -> attempt, attempt, ... -> promote -> select ... -> audit

    attempt:  profiler -> judge -> coder -> evaluate

A model's Coder is a subgraph in turn, in which it uses tools: see `kforge.coder.model`.

The state holds ids only. Everything else is in the run's log, where a node looks for its result before it works.
A round's attempts run side by side. One that the budget halts or that must wait stays open, for a later `resume`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from kforge.coder.builtin import BuiltinCoder
from kforge.judge.builtin import BuiltinJudge
from kforge.judge.forecast import with_forecast
from kforge.loop.budget import Budget
from kforge.loop.constants import ConstantTuner
from kforge.loop.directions import directions
from kforge.loop.memory import Memory
from kforge.loop.prebuild import Prebuilder
from kforge.loop.promotion import Promoter, gravest, promote_at_once
from kforge.loop.selection import builtin_direction, lacks_first_kernel, opening_goes_on, stop_reason
from kforge.profiler.agent import Profiler
from kforge.profiler.diagnosis import diagnose
from kforge.roles.brief import Agents, Brief, Draft, Refusal
from kforge.runs import events as ev
from kforge.runs.errors import Spent
from kforge.runs.folder import Run
from kforge.runs.forecasts import needs_profile
from kforge.runs.history import Attempt, History
from kforge.runs.types import BUILTIN, Direction, label
from kforge_toolchain.errors import KforgeError
from kforge_toolchain.outcomes import Profile

if TYPE_CHECKING:
    from langgraph.graph import StateGraph


class RoundState(TypedDict, total=False):
    attempts: list[int]


class AttemptState(TypedDict):
    attempt: int


class Builtin(NamedTuple):
    judge: BuiltinJudge
    coder: BuiltinCoder


@dataclass
class Loop:
    run: Run
    promoter: Promoter
    profiler: Profiler
    budget: Budget
    tuner: ConstantTuner
    prebuilder: Prebuilder
    builtin: Builtin | None = None
    model: Agents | None = None
    memory: Memory | None = None
    choose: Callable[[History, int], list[Direction]] = directions
    _held: dict[int, KforgeError] = field(default_factory=dict)  # by attempt, until the round's others are done

    # ---- Before the graph

    def prepare(self) -> None:
        """Measures the device if it is new, and starts the builds that the first round will need."""
        history = self.run.history
        self.place()
        if self.builtin and not (history.settings.no_builtin or history.conclusion) and self.budget.seconds_left > 0:
            self.builtin.coder.prepare(history)

    def place(self) -> None:
        if self.promoter.is_moved:
            self.prebuilder.start(self.run.history.task, *map(self.run.source, self.run.history.candidates))
            self.promoter.place()

    # ---- A round

    def baseline(self, state: RoundState) -> RoundState:
        """Evaluates the baseline, and on a new kind of device every earlier candidate too."""
        self.promoter.catch_up()
        return {"attempts": []}

    def select(self, state: RoundState) -> RoundState:
        history = self.run.history
        self.promoter.catch_up()
        self._log_wait()
        if not history.open_attempts and not history.conclusion:
            opening = bool(self.model and self.builtin) and opening_goes_on(history)
            reason = self.budget.halted or stop_reason(history)
            if self._owes_a_kernel:
                self._begin(opening=bool(self.model))
            elif reason != "floor" and (tuning := self.tuner.direction()) and self.budget.allows():
                self.run.log(ev.Selected(attempt=history.next_id, round=history.rounds, opening=True, **vars(tuning)))
            elif reason or not self.budget.allows(*(() if opening else ("judge", "coder"))):
                self.run.log(ev.Concluded(reason=reason or self.budget.halted or "budget"))
            else:
                self._begin(opening)
        return {"attempts": [] if history.conclusion else [attempt.id for attempt in history.open_attempts]}

    def _begin(self, opening: bool) -> None:
        history = self.run.history
        by_model = self.model and not opening
        chosen = self.choose(history, self.budget.width()) if by_model else [builtin_direction(history)]
        facts: dict[str, Any] = {"round": history.rounds + (not opening), "width": len(chosen), "opening": opening}
        self.run.log(*(ev.Selected(attempt=n, **facts, **vars(each)) for n, each in enumerate(chosen, history.next_id)))

    def promote(self, state: RoundState) -> RoundState:
        history = self.run.history
        if self._held:
            raise gravest([self._held[attempt] for attempt in sorted(self._held)])
        attempts = history.open_attempts
        settled = all(map(history.is_settled, attempts))
        evaluated = all(history.report(each.id) for each in attempts if each.id in history.candidates)
        if attempts and evaluated and (settled or self.budget.halted):  # else `select` sends them on again
            self.promoter.promote_best([attempt.id for attempt in attempts])
            halted = None if settled else self.budget.halted
            self.run.log(ev.Concluded(reason=halted) if halted else ev.Closed(round=attempts[0].round))
        return {"attempts": []}

    def audit(self, state: RoundState) -> None:
        """A leader that fails it loses the lead, and the search goes on."""
        if self.run.history.conclusion:
            self.prebuilder.cancel()
            self.promoter.audit()
            self._log_wait()
        if self.builtin and self.run.history.conclusion:
            self.builtin.coder.learn(self.run.history)

    def stop(self, hands_over: bool) -> None:
        """For an interrupt or an error. A run that `hands_over` its best kernel does not wait for the round's end."""
        self.prebuilder.cancel()
        with self.run.lock:
            if self.run.history.places and not self.run.history.end:
                self._log_wait()
                if hands_over:
                    promote_at_once(self.run)

    def _log_wait(self) -> None:
        if seconds := self.budget.take_wait():
            self.run.log(ev.Waited(seconds=seconds))

    @property
    def _owes_a_kernel(self) -> bool:
        """Whether time is up, and the built-in agents must go on since there is nothing to hand over."""
        if not (self.builtin and lacks_first_kernel(self.run.history)):
            return False
        return not self.budget.allows() and self.budget.halted == "minutes"

    # ---- An attempt

    def profile(self, attempt: Attempt) -> None:
        if attempt.parent is not None and not attempt.repair and not attempt.tunes and self._may_work(attempt):
            for candidate in (attempt.parent, *attempt.beside):
                self.profiler.diagnose(candidate, self._shapes_to_profile(attempt))
            if self.memory and not attempt.builtin:
                self.memory.recall(attempt)

    def _shapes_to_profile(self, attempt: Attempt) -> list[str] | None:
        """A model is shown them all."""
        if not self.builtin or self.run.history.settings.model != BUILTIN:
            return None
        brief = Brief.of(self.run, attempt.id)
        if brief.diagnosis or not brief.report or self.budget.halted:
            return []
        diagnosis = diagnose(brief.report, Profile(), self.run.history.here.floors)
        return self.builtin.judge.shapes_to_profile(replace(brief, diagnosis=diagnosis))

    def advise(self, attempt: Attempt) -> None:
        if attempt.needs_advice and self._may_work(attempt):
            author, advice = self._agents(attempt).judge.advise(brief := Brief.of(self.run, attempt.id))
            self.run.log(ev.Advised(attempt=attempt.id, author=author, advice=with_forecast(advice, brief)))

    def write(self, attempt: Attempt) -> None:
        if attempt.needs_advice or not self._may_work(attempt):
            return
        coder, candidates = self._agents(attempt).coder, self.run.history.candidates
        draft = coder.write(Brief.of(self.run, attempt.id), attempt.advice[-1])
        cut_short = attempt.builtin and self.budget.halted == "minutes"
        with self.run.lock:  # another attempt may have written the same
            digest = draft.source.digest if isinstance(draft, Draft) else None
            if twins := [each.id for each in candidates.values() if each.digest == digest]:
                draft = Refusal(f"what it wrote is the same as {label(twins[-1])}.", ask_again=attempt.plans)
            if isinstance(draft, Draft):
                parents = (() if attempt.parent is None else (attempt.parent,)) + draft.also_from
                facts = {"changes": draft.changes, "plan": draft.plan, "design": draft.design, "cut_short": cut_short}
                self.run.propose(
                    attempt.id, draft.source, parents=parents, author=coder.name, moves=draft.moves, **facts
                )
            elif not cut_short:  # tuning that was cut short has not shown that nothing is faster
                again = draft.ask_again and not attempt.repair
                self.run.log(ev.Declined(attempt=attempt.id, reason=draft.reason, ask_again=again, unfit=draft.unfit))

    def evaluate(self, attempt: Attempt) -> None:
        if attempt.id in self.run.history.candidates:
            self.promoter.evaluate(attempt.id)
            report, forecast = self.run.history.report(attempt.id), attempt.advice[-1].expect
            # The built-in agents' kernels are profiled only where the search needs that anyway.
            if not attempt.builtin and report and report.times and needs_profile(forecast) and self.budget.allows():
                self.profiler.diagnose(attempt.id)

    def _agents(self, attempt: Attempt) -> Agents:
        if attempt.tunes:
            return Agents(self.tuner, self.tuner)
        agents = Agents(*self.builtin) if attempt.builtin and self.builtin else self.model
        assert agents
        return agents

    def _may_work(self, attempt: Attempt) -> bool:
        history = self.run.history
        if history.is_settled(attempt) or attempt.id in self._held:
            return False
        if history.rounds >= history.settings.last_round and not attempt.tunes:
            self.budget.halt("budget")
        return self.budget.allows() or (attempt.plans and self._owes_a_kernel)

    def _node(self, step: Callable[[Attempt], None]) -> Any:
        def node(state: AttemptState) -> None:
            try:
                step(self.run.history.attempts[state["attempt"]])
            except Spent:
                return
            except KforgeError as error:
                self._held[state["attempt"]] = error

        return node

    def _after_coder(self, state: AttemptState) -> str:
        attempt = self.run.history.attempts[state["attempt"]]
        goes_on = attempt.needs_advice and not self.budget.halted and attempt.id not in self._held
        return "judge" if goes_on else "evaluate"

    # ---- The machine

    def graph(self) -> "StateGraph[RoundState, None, RoundState, RoundState]":
        from langgraph.graph import END, START, StateGraph
        from langgraph.types import Send

        history = self.run.history

        attempt = StateGraph(AttemptState)
        steps = {"profiler": self.profile, "judge": self.advise, "coder": self.write}
        attempt.add_sequence([(name, self._node(step)) for name, step in steps.items()])
        attempt.add_node("evaluate", self._node(self.evaluate))
        attempt.add_edge(START, "profiler")
        attempt.add_conditional_edges("coder", self._after_coder, ["judge", "evaluate"])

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
