"""Chooses what a pair saves, for far less than a search: by the cost model, and then by one sweep for each pass."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kforge.codegen import Planner, Untraceable
from kforge.codegen.tuning import Trial
from kforge.coder import tuner
from kforge.loop.budget import Deadline, TimedPool
from kforge.loop.prebuild import Prebuilder
from kforge.roles.planning import Planning
from kforge.runs.group.pair import Choice, Screened
from kforge.runs.text.describe import saved_text
from kforge.runs.types import PASSES, Pass
from kforge.workflows.optimize.step_memory import memory_of
from kforge_toolchain.check.settings import fits_on_card
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError
from kforge_toolchain.evaluator import Evaluator, Pool
from kforge_toolchain.outcomes import Failure, Swept
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task
from kforge_toolchain.task.passes import Passes
from kforge_toolchain.threads import side_by_side
from kforge_toolchain.timing import NOISE, geometric_mean

_MOST, _WITHIN = 3, 1.75  # of the choices are measured; times the lowest estimate
_FREE_SHARE = 0.9  # of a card's memory

Measured = dict[int, dict[Pass, dict[str, float]]]


def checkable(splits: Sequence[Passes], folder: Path, device: Device) -> list[Passes]:
    """Those whose references the card can hold, if any are. Saved scores of attention may be too many in float64."""
    if len(splits) == 1 or not (free := int(_FREE_SHARE * device.memory_bytes)):
        return list(splits)
    fitting = [x for x in splits if all(fits_on_card(task, folder, free) for task in (x.forward, x.backward))]
    return fitting or list(splits)


def affordable(splits: Sequence[Passes], most_mib: float | None, device: Device) -> list[Passes]:
    """Those whose step stays within the task's `max_mib`, by estimate."""
    if most_mib is None:
        return list(splits)
    peaks = [memory_of(each, device).peak / 2**20 for each in splits]
    if (least := min(peaks)) > most_mib:
        raise InputError(
            f"`max_mib` under `backward` is {most_mib:g}, and the leanest step, which saves "
            f"{saved_text(splits[peaks.index(least)].saved)}, takes about {math.ceil(least)} MiB; "
            "raise it, or time a smaller shape"
        )
    return [each for each, peak in zip(splits, peaks, strict=True) if peak <= most_mib]


def ranked(splits: Sequence[Passes], device: Device) -> tuple[Choice, ...]:
    """By the estimate for both passes, and by memory where that ties with the best.

    Those that the built-in Coder cannot take come last, by their bytes.
    """
    if len(splits) == 1:
        return (Choice(halves=splits[0]),)
    card = device if device.is_gpu else device.model_copy(update={"name": "card"})  # a CPU would rule out wgmma

    def rated(split: Passes) -> Choice:
        try:
            forward, backward = (_estimate(task, card) for task in (split.forward, split.backward))
        except Untraceable:
            return Choice(halves=split)
        return Choice(halves=split, estimate_us={s: round(forward[s] + backward[s], 1) for s in forward})

    def cost(choice: Choice) -> tuple[bool, float]:
        times = choice.estimate_us
        return not times, geometric_mean(times.values()) if times else _bytes(choice.halves)

    order = sorted(map(rated, splits), key=cost)
    tied = [each for each in order if each.estimate_us and cost(each)[1] <= (1 + NOISE) * cost(order[0])[1]]
    if tied[1:]:
        order[: len(tied)] = sorted(tied, key=lambda each: memory_of(each.halves, card))
    return tuple(order)


def shortlist(choices: Sequence[Choice]) -> list[int]:
    """Those that are worth measuring against each other: none, or at least two."""
    times = [geometric_mean(choice.estimate_us.values()) for choice in choices if choice.estimate_us]
    close = [number for number, own in enumerate(times[:_MOST]) if own <= _WITHIN * min(times)]
    return close if close[1:] else []


def measure(
    choices: Sequence[Choice], numbers: Sequence[int], pool: Pool, minutes: float = math.inf
) -> tuple[Screened, list[str]]:
    """Each pass's fastest design at each shape, and a note for each choice that had to be left out.

    No sweep begins after half of the search's `minutes`. Only some of the times would favour the quickest to build.
    """
    deadline, prebuilder = Deadline(pool, minutes / 2), Prebuilder(pool)
    timed = TimedPool(pool, deadline) if minutes < math.inf else pool
    device = Evaluator(pool, choices[0].halves.forward).device  # with its rates, as the search plans

    def unmeasured() -> tuple[Screened, list[str]]:
        screened = Screened(device=device.name, minutes=deadline.minutes_spent, times_us={}, schedules={})
        return screened, ["the choices of what to save were not all measured in half of the minutes"]

    plannings: dict[tuple[int, Pass], Planning] = {}
    files: list[tuple[tuple[int, Pass], Trial, Source]] = []
    for key in itertools.product(numbers, PASSES):
        if not deadline.allows():  # planning a whole block takes seconds
            return unmeasured()
        each = plannings[key] = Planning(getattr(choices[key[0]].halves, key[1]), device, recalls=True)
        files += ((key, trial, tuner.trial_source(each.planner, trial)) for trial in each.first_trials)
    for each in plannings.values():  # the likeliest first kernels, whichever choice wins
        prebuilder.start(each.planner.task, Source.of(each.planner.render(each.favourite)))

    def sweep(file: tuple[tuple[int, Pass], Trial, Source]) -> Swept | Failure:
        key, trial, source = file
        return Evaluator(timed, plannings[key].planner.task).sweep(source, trial.shape, len(trial.schedules))

    try:
        outcomes = side_by_side(sweep, files)
    finally:
        prebuilder.cancel()
    if not deadline.allows() and any(isinstance(each, Failure) for each in outcomes):
        return unmeasured()
    times: Measured = {number: {direction: {} for direction in PASSES} for number in numbers}
    schedules: dict[int, dict[Pass, dict[str, Any]]] = {
        number: {direction: {} for direction in PASSES} for number in numbers
    }
    failures = {}
    for ((number, direction), trial, _), outcome in zip(files, outcomes, strict=True):
        if isinstance(outcome, Failure):
            saved = saved_text(choices[number].halves.saved)
            failures[number] = (
                f"saving {saved} could not be measured, as its {direction} pass failed: {outcome.reason[:300]}"
            )
        else:
            best = tuner.fastest(outcome)
            times[number][direction][trial.shape] = outcome.times_us[best]
            schedules[number][direction][trial.shape] = trial.schedules[best].model_dump(
                mode="json", exclude_defaults=True
            )
    for number in failures:
        del times[number], schedules[number]
    screened = Screened(device=device.name, minutes=deadline.minutes_spent, times_us=times, schedules=schedules)
    return screened, [*failures.values()]


def fastest(choices: Sequence[Choice], measured: Measured, device: Device) -> int:
    """Of those that tie with the fastest, the one with the lowest peak of memory. With no times, the first."""
    steps = {
        number: geometric_mean(own + times["backward"][shape] for shape, own in times["forward"].items())
        for number, times in measured.items()
    }
    tied = [number for number, own in steps.items() if own <= (1 + NOISE) * min(steps.values())]
    return min(tied, key=lambda number: memory_of(choices[number].halves, device)) if tied[1:] else [*tied, 0][0]


def _estimate(task: Task, device: Device) -> dict[str, float]:
    selector = Planner(task, device).selector
    return {shape: selector.rough_estimate(shape) for shape in task.shapes}


def _bytes(split: Passes) -> float:
    shapes = split.forward.shapes.values()
    return geometric_mean(split.forward.nbytes(sizes) + split.backward.nbytes(sizes) for sizes in shapes)
