"""Has the planner's trials measured, and keeps what won."""

import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kforge.codegen import Plan, Planner, Schedule
from kforge.codegen.tuning import Trial
from kforge_toolchain.outcomes import Failure, Swept
from kforge_toolchain.source import Source
from kforge_toolchain.threads import side_by_side
from kforge_toolchain.timing import NOISE

Sweeper = Callable[[Source, str, int, bool], Swept | Failure]

_LEAST_GAIN = 1.004  # of the whole pass. The plan that comes of it must still earn its promotion.
_LEAST_GAIN_OF_A_DESIGN = 1 + NOISE / 2  # over the favourite, whose file is built already


class _Win(NamedTuple):
    trial: Trial
    schedule: Schedule
    gain: float


def trial_source(planner: Planner, trial: Trial) -> Source:
    return Source.of(planner.render_trial(trial))


def tune(planner: Planner, plan: Plan, trials: Sequence[Trial], sweep: Sweeper) -> tuple[Plan, list[float], list[str]]:
    """The tuned plan, the speedup that the trials promise it at each shape, and a note on what was measured there."""
    wins, notes = _measure(planner, trials, sweep, _LEAST_GAIN)
    gains = [math.prod(win.gain for win in wins if win.trial.shape == shape) for shape in plan.shapes]
    return planner.tuned(plan, [(win.trial, win.schedule) for win in wins]), gains, notes


def choose(planner: Planner, plan: Plan, designs: Sequence[Trial], sweep: Sweeper) -> tuple[Plan, list[str]]:
    """The plan with each shape's fastest design, and the notes."""
    wins, notes = _measure(planner, designs, sweep, _LEAST_GAIN_OF_A_DESIGN)
    return planner.plan(plan.shapes | {win.trial.shape: win.schedule for win in wins}), notes


def fastest(swept: Swept, least_gain: float = _LEAST_GAIN_OF_A_DESIGN) -> int:
    """The first choice, unless another beats it by so much."""
    times = swept.times_us
    best = min(times, key=times.__getitem__)
    return best if times.get(0, math.inf) > least_gain * times[best] else 0


def _measure(
    planner: Planner, trials: Sequence[Trial], sweep: Sweeper, least_gain: float
) -> tuple[list[_Win], list[str]]:
    files = [(trial_source(planner, each), each.shape, len(each.schedules), bool(each.alone)) for each in trials]
    outcomes = side_by_side(lambda file: sweep(*file), files, 2 * len(os.sched_getaffinity(0)))

    wins, counts, failures = [], dict.fromkeys((trial.shape for trial in trials), 0), []
    for trial, outcome in zip(trials, outcomes, strict=True):
        if isinstance(outcome, Failure):
            failures.append(f"{trial.shape}: a trial was left out: {outcome.reason[:300]}")
            continue
        failures += [f"{trial.shape}: an option was left out: {why[:300]}" for why in outcome.dropped.values()]
        counts[trial.shape] += len(trial.schedules) - 1 - len(outcome.dropped.keys() - {0})
        if best := fastest(outcome, least_gain):
            wins.append(_Win(trial, trial.schedules[best], outcome.times_us.get(0, math.inf) / outcome.times_us[best]))
    notes = [
        f"{shape}: {n} {'alternative was' if n == 1 else 'alternatives were'} timed" for shape, n in counts.items()
    ]
    return wins, notes + failures
