"""Pairs of kernels side by side. Those that save the same tensors are timed together, one pass at a time."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kforge.bench.comparison import Comparison, Contender, PairComparison
from kforge.runs.group.result import added, merged_notes, step_speedup, worse
from kforge.runs.types import PASSES, Pass
from kforge.workflows.inputs.pair_kernels import Kernels
from kforge_toolchain.outcomes import Times
from kforge_toolchain.task import Task
from kforge_toolchain.timing import geometric_mean


class Compared(NamedTuple):
    """`times` go with the comparison's kernels. `doubted` names those whose times are not believed.

    `causes` say for each kernel what holds it back at a shape.
    """

    comparison: Comparison
    times: list[Times | None]
    doubted: list[str]
    causes: Sequence[Callable[[str], str]]


Compare = Callable[[Task, Mapping[str, Path]], Compared]  # from a pass's task, and its kernels by name


class _Step(NamedTuple):
    """`times` are both passes', or empty."""

    kernels: Kernels
    passes: dict[Pass, Contender]
    times: list[Times]
    floors_us: dict[str, float] | None
    is_doubted: bool
    causes: dict[Pass, Callable[[str], str]]


def compare_pairs(pair: Task, entries: Sequence[Kernels], compare: Compare) -> PairComparison:
    names = [each.name for each in entries]
    named = {
        name + f" ({names[:at].count(name) + 1})" * (name in names[:at]): entries[at] for at, name in enumerate(names)
    }
    splits = [each.passes for at, each in enumerate(entries) if each.passes not in [x.passes for x in entries[:at]]]
    found, parts = {}, []
    for split in splits:
        group = {name: each for name, each in named.items() if each.passes == split}
        compared = {
            which: compare(getattr(split, which), {n: each.paths[which] for n, each in group.items()})
            for which in PASSES
        }
        parts += [each.comparison for each in compared.values()]
        for at, (name, entry) in enumerate(group.items()):
            times = [own for each in compared.values() if (own := each.times[at])]
            found[name] = _Step(
                entry,
                {which: each.comparison.kernels[at] for which, each in compared.items()},
                times if len(times) == len(PASSES) else [],
                added(*(each.comparison.floors_us for each in compared.values())),
                any(name in each.doubted for each in compared.values()),
                {which: each.causes[at] for which, each in compared.items()},
            )
    timed = {name: found[name] for name in named if found[name].times}
    kernels = tuple(_contender(name, found[name], timed) for name in named)
    fastest = _fastest([each for each in kernels if each.verdict == "correct" and not found[each.name].is_doubted])
    whys = {name: _why(step, found[fastest[0]], fastest[0]) for name, step in timed.items() if fastest}
    kernels = tuple(each.model_copy(update={"why": whys.get(each.name)}) for each in kernels)
    floors = [step.floors_us for step in found.values() if step.floors_us]
    apart = ["kernels that save different tensors were timed one after the other, and not in turns"]
    return PairComparison(
        task=pair.name,
        device=parts[0].device,
        arch=parts[0].arch,
        kernels=kernels,
        speedup_over=next(iter(timed), None),
        fastest=fastest,
        floors_us={shape: min(each[shape] for each in floors) for shape in floors[0]} if floors else None,
        notes=(
            *(note for split in splits for note in split.warnings),
            *(note for each in parts for note in each.notes),
            *apart * bool(timed and splits[1:]),
        ),
        halves=tuple(parts),
    )


def _contender(name: str, step: _Step, timed: Mapping[str, _Step]) -> Contender:
    forward, backward = step.passes.values()
    verdict, figures = worse(forward.verdict, backward.verdict), dict[str, Any]()
    which, worst = min(step.passes.items(), key=lambda each: (each[1].verdict != verdict, each[1].partial))
    if step.times and step.floors_us and (times := added(forward.times_us, backward.times_us)):
        first = next(iter(timed.values())).times
        figures = {
            "times_us": times,
            "speedup": step_speedup(step.times, first),
            "shape_speedups": {shape: step_speedup(step.times, first, [shape]) for shape in times},
            "ties": tuple(other for other, each in timed.items() if other != name and _ties(step, each)),
            "over_floor": {shape: round(time / step.floors_us[shape], 3) for shape, time in times.items()},
        }
    needs = forward.workspace_bytes, backward.workspace_bytes
    return Contender(
        name=name,
        path=str(step.kernels.path.absolute()),
        verdict=verdict,
        partial=worst.partial,
        reason=worst.reason and f"in the {which} pass, {worst.reason}",
        stage=worst.stage,
        workspace_bytes={s: max(size, needs[1][s]) for s, size in needs[0].items()} if needs[0] and needs[1] else None,
        compiled=forward.compiled + backward.compiled,
        notes=tuple(merged_notes({which: each.notes for which, each in step.passes.items()})),
        **figures,
    )


def _why(step: _Step, fastest: _Step, name: str) -> str | None:
    """For a slower step, from the pass and the shape in which it loses most."""
    if not step_speedup(fastest.times, step.times).is_gain:
        return None
    times = {
        (which, shape): (time, best.medians[shape])
        for which, own, best in zip(PASSES, step.times, fastest.times, strict=True)
        for shape, time in own.medians.items()
    }
    (which, shape), (slow, fast) = max(times.items(), key=lambda each: each[1][0] - each[1][1])
    causes = step.causes[which](shape)
    return f"At {shape} its {which} pass takes {slow / fast:.2f} times as long as that of {name}. {causes}"


def _ties(one: _Step, other: _Step) -> bool:
    return not (step_speedup(one.times, other.times).is_gain or step_speedup(other.times, one.times).is_gain)


def _fastest(sound: Sequence[Contender]) -> tuple[str, ...]:
    times = {each.name: geometric_mean(each.times_us.values()) for each in sound if each.times_us}
    ranked = sorted((each for each in sound if each.name in times), key=lambda each: times[each.name])
    return tuple(each.name for each in ranked if each is ranked[0] or each.name in ranked[0].ties)
