"""Chooses what a pair saves, for far less than a search: by the cost model, and then by one sweep for each half."""

import itertools
from collections.abc import Sequence

from kforge.codegen import Engine, Move, Planner, Schedule, Untraceable, chains
from kforge.codegen.fusion import Program
from kforge.codegen.kinds.tile import Tile
from kforge.codegen.tuning import Trial
from kforge.codegen.work import microseconds_alone
from kforge.ops import trace
from kforge.record.describe import saved_text
from kforge.record.pair import Choice
from kforge.record.types import HALVES, Half
from kforge_toolchain.device import Device
from kforge_toolchain.examiner import Examiner, Pool
from kforge_toolchain.outcomes import Failure
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task
from kforge_toolchain.task.halves import Halves
from kforge_toolchain.threads import side_by_side
from kforge_toolchain.timing import NOISE, geometric_mean

_MOST, _WITHIN = 3, 1.75  # of the choices are measured; times the lowest estimate

Measured = dict[int, dict[Half, dict[str, float]]]


def ranked(splits: Sequence[Halves], device: Device) -> tuple[Choice, ...]:
    """By the estimate for both halves. Those that the built-in Coder cannot take come last, by their bytes."""
    if len(splits) == 1:
        return (Choice(halves=splits[0]),)
    card = device if device.is_gpu else device.model_copy(update={"name": "card"})  # a CPU would rule out wgmma

    def rated(split: Halves) -> Choice:
        try:
            forward, backward = (_estimate(task, card) for task in (split.forward, split.backward))
        except Untraceable:
            return Choice(halves=split)
        return Choice(halves=split, estimate_us={s: round(forward[s] + backward[s], 1) for s in forward})

    def cost(choice: Choice) -> tuple[bool, float]:
        times = choice.estimate_us
        return not times, geometric_mean(times.values()) if times else _bytes(choice.halves)

    return tuple(sorted(map(rated, splits), key=cost))


def contenders(choices: Sequence[Choice]) -> list[int]:
    """Those that are worth measuring against each other: none, or at least two."""
    times = [geometric_mean(choice.estimate_us.values()) for choice in choices if choice.estimate_us]
    close = [number for number, time in enumerate(times[:_MOST]) if time <= _WITHIN * times[0]]
    return close if close[1:] else []


def measure(choices: Sequence[Choice], numbers: Sequence[int], pool: Pool) -> tuple[Measured, list[str]]:
    """Each half's fastest untuned design at each shape, and a note for each choice that had to be left out."""
    files, device = [], Examiner(pool, choices[0].halves.forward).device  # with its rates, as the search plans
    for number in numbers:
        for half in HALVES:
            task = getattr(choices[number].halves, half)
            planner = Planner(task, device)
            files += [(number, half, task, trial, planner.render_trial(trial)) for trial in _designs(planner)]

    def sweep(file: tuple[int, Half, Task, Trial, str]) -> float | Failure:
        _, _, task, trial, text = file
        outcome = Examiner(pool, task).sweep(Source.of(text), trial.shape, len(trial.schedules))
        return outcome if isinstance(outcome, Failure) else min(outcome.times_us.values())

    measured: Measured = {number: {half: {} for half in HALVES} for number in numbers}
    failures = {}
    for (number, half, _, trial, _), outcome in zip(files, side_by_side(sweep, files), strict=True):
        if isinstance(outcome, Failure):
            saved = saved_text(choices[number].halves.saved)
            failures[number] = (
                f"saving {saved} could not be measured, as its {half} half failed: {outcome.reason[:300]}"
            )
        else:
            measured[number][half][trial.shape] = outcome
    return {number: times for number, times in measured.items() if number not in failures}, [*failures.values()]


def fastest(choices: Sequence[Choice], measured: Measured) -> int:
    """Of those that tie with the fastest, the one that keeps least in memory. With no times, the first."""
    steps = {
        number: geometric_mean(time + times["backward"][shape] for shape, time in times["forward"].items())
        for number, times in measured.items()
    }
    tied = [number for number, time in steps.items() if time <= (1 + NOISE) * min(steps.values())]
    return min(tied, key=lambda number: _bytes(choices[number].halves), default=0)


def _designs(planner: Planner) -> list[Trial]:
    """The first plan after a search's design moves; each way to fuse its products, and to carry their tiles."""
    plain = planner.first()
    for move in (Move.WARPGROUP_MMA, Move.FUSE_REDUCTIONS):
        plain = planner.apply(plain, move) or plain
    fused = planner.apply(plain, Move.FUSE_PRODUCTS) or plain
    plans = plain, planner.apply(plain, Move.OVERLAP) or plain, fused
    found = {shape: [plan.shapes[shape] for plan in plans] for shape in planner.task.shapes}
    for trial in planner.groupings(plain, fused):
        found[trial.shape] += trial.schedules
    for trial in planner.trials(fused) if fused != plain else ():
        other = (each for each in trial.schedules if _carriers(each) != _carriers(trial.schedules[0]))
        found[trial.shape] += itertools.islice(other, 1)
    return [Trial(shape, tuple(dict.fromkeys(schedules))) for shape, schedules in found.items()]


def _carriers(schedule: Schedule) -> list[Engine | None]:
    return [step.engine for step in schedule.steps if step.kind == "tile"]


def _estimate(task: Task, device: Device) -> dict[str, float]:
    """By shape: each group as a kernel of its own, or the best grouping's chains and the rest."""
    program, times = Program(task, trace(task)), {}
    for shape, groupings in chains.search(program, device).items():
        sizes = task.shapes[shape]
        alone = {group.name: microseconds_alone(program, group, sizes, device) for group in program.groups}
        times[shape] = plain = sum(alone.values())
        for chain in groupings[0] if groupings else ():
            tile = Tile(chain, device)
            times[shape] += min(tile.cost(step, sizes) for step in tile.space(sizes))
            times[shape] -= sum(alone[name] for name in chain.groups)
        times[shape] = min(times[shape], plain)
    return times


def _bytes(split: Halves) -> float:
    shapes = split.forward.shapes.values()
    return geometric_mean(split.forward.nbytes(sizes) + split.backward.nbytes(sizes) for sizes in shapes)
