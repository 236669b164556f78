"""The Coder without a model: it turns a move into a change of plan."""

from collections.abc import Callable, Sequence

from kforge.codegen import Move, Plan
from kforge.codegen.config_store import remember
from kforge.codegen.tuning import Trial
from kforge.coder.tuner import Sweeper, choose, trial_source, tune
from kforge.roles.brief import Brief, Draft, Refusal
from kforge.roles.planning import Planning, Plans, stored_plan
from kforge.runs.history import History
from kforge.runs.types import BUILTIN, Advice, Candidate, label
from kforge_toolchain.source import Source
from kforge_toolchain.timing import NOISE, SHAPE_GAIN, geometric_mean

_FROM_THE_REFERENCE = "Planned from the reference: the built-in Coder does not edit CUDA."
_WORTH_A_ROUND = 1 + NOISE  # a promotion needs as much, and the tuner's times flatter their winners


def has_own_kernel(history: History) -> bool:
    """Whether one of the built-in Coder's has not been rejected."""
    reports = (history.report(each.id) for each in history.candidates.values() if stored_plan(each))
    return any(each and each.verdict != "rejected" for each in reports)


def refinable(history: History) -> list[Candidate]:
    """It cannot edit CUDA. Another's kernel is a parent only until it has a correct one of its own."""
    candidates = list(history.candidates.values())
    return list(filter(stored_plan, candidates)) if has_own_kernel(history) else candidates


class BuiltinCoder:
    """Without `sweep`, which needs a GPU, it cannot tune. `prebuild` is given the files that it expects to need."""

    name = BUILTIN

    def __init__(
        self, plans: Plans, sweep: Sweeper | None = None, prebuild: Callable[..., None] = lambda *sources: None
    ) -> None:
        self._plans, self._sweep, self._prebuild = plans, sweep, prebuild

    def prepare(self, history: History) -> None:
        """Starts the builds of its first round on this device, and of the tuning that is likely to follow."""
        left = history.settings.last_round - history.rounds
        if left <= 0 or any(each.plans and each.place == len(history.places) for each in history.attempts.values()):
            return
        planning = self._plans(history.here.device)
        self._prebuild(Source.of(planning.planner.render(planning.favourite)))
        self._prebuild_trials(planning, [trial for trial in planning.first_trials if trial.schedules[1:]])
        if left > 1:
            self._prebuild_trials(planning, planning.planner.trials(planning.favourite))

    def _prebuild_trials(self, planning: Planning, trials: Sequence[Trial]) -> None:
        for trial in trials if self._sweep else ():
            self._prebuild(trial_source(planning.planner, trial))

    def write(self, brief: Brief, advice: Advice) -> Draft | Refusal:
        planning = self._plans(brief.device)
        planner, old = planning.planner, planning.plan_of(brief.parent)
        donors: dict[str, int] = {}
        notes: list[str] = []
        new: Plan | None
        if planning.opens(brief):
            new, notes = self._first(planning, brief)
        elif old is None or brief.attempt.repair:
            new = planning.fallback(brief)
        elif advice.move == Move.TUNE and self._sweep:
            new, gains, notes = tune(planner, old, planning.trials(old, advice.targets, brief), self._sweep)
            if (gain := geometric_mean(gains)) < _WORTH_A_ROUND and max(gains) < 1 + SHAPE_GAIN:
                found = "nothing faster" if new == old else f"{gain - 1:.1%}, which is too little for a promotion"
                return Refusal(f"tuning found {found}. {'; '.join(notes)}", ask_again=True)
        else:
            new, donors = planning.moved(old, advice, brief)
            notes = [
                f"{shape}: takes the steps of {label(donor)}, which were faster" for shape, donor in donors.items()
            ]
            if advice.move == Move.FUSE_PRODUCTS and self._sweep:
                new, measured = choose(planner, new, planner.groupings(old, new), self._sweep)
                notes += measured
        if new is None or not planning.is_new(new, brief):
            return Refusal(f"{advice.move} leads to no plan that has not been tried.", ask_again=True)
        return Draft(
            source=Source.of(planner.render(new)),
            changes=(*[_FROM_THE_REFERENCE] * (old is None), *notes, *planner.changes(old, new)),
            plan=new.model_dump(mode="json"),
            also_from=tuple(sorted(set(donors.values()))),
            moves=tuple(planner.moves_in(*new.shapes.values())),
        )

    def _first(self, planning: Planning, brief: Brief) -> tuple[Plan, list[str]]:
        planner, plan = planning.planner, planning.favourite
        if not self._sweep:
            return plan, []
        plan, notes = choose(planner, plan, [each for each in planning.first_trials if each.schedules[1:]], self._sweep)
        if Source.of(planner.render(plan)).digest in brief.known:  # the baseline is an earlier run's first kernel
            plan, _, measured = tune(planner, plan, planner.trials(plan), self._sweep)
            return plan, notes + measured
        if plan != planning.favourite:
            self._prebuild_trials(planning, planner.trials(plan))
        return plan, notes

    def learn(self, history: History) -> None:
        """Remembers those steps of its last leader on this device that have been through a whole tuning."""
        tunings = [
            advice.targets
            for attempt in history.attempts.values()
            if attempt.plans and attempt.place == len(history.places)
            for advice in attempt.advice[: len(attempt.refusals) + _is_whole(history.candidates.get(attempt.id))]
            if advice.move == Move.TUNE
        ]
        if not tunings:
            return
        planning = self._plans(history.here.device)
        plans = (planning.plan_of(history.candidates[each]) for each in reversed(history.here.leaders))
        for shape, schedule in plan.shapes.items() if (plan := next(filter(None, plans), None)) else ():
            aims = [targets.get(shape, ()) for targets in tunings if shape in targets or not targets]
            for step in schedule.steps:
                if any(planning.planner.is_aimed_at(step, kernels) for kernels in aims):
                    remember(planning.planner, step, shape)


def _is_whole(candidate: Candidate | None) -> bool:
    return candidate is not None and not candidate.cut_short
