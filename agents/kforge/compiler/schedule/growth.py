"""Ranks fusions that grow a region at a time, and that vie with each other for the same regions."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kforge.compiler.schedule.cover import Cover
from kforge.compiler.schedule.region import Fusion, Region, unfused

_BEAM = 6  # the fusions of each length that grow on
_PACKINGS = 64  # the partial covers that are carried on from each region
_MOST_COVERS, _WITHIN = 3, 1.3  # times the lowest estimate


class Rated(NamedTuple):
    """`saving` is the µs that a fusion is estimated to take less than its parts would, each alone."""

    fusion: Fusion
    saving: float


def grow(seeds: Iterable[Fusion], rate: Callable[[Fusion], Rated | None]) -> Iterator[Rated]:
    """A beam search. `rate` gives None for a fusion that is not legal, or does not fit.

    Besides the best, the best that begins at each region grows on, or one end of a long chain would have them all.
    """
    beam = list(seeds)
    while beam:
        longer = {tuple(each.parts): each for shorter in beam for each in shorter.extensions()}
        rated = list(filter(None, map(rate, longer.values())))
        yield from rated
        best = _best_first(rated)
        local = {each.fusion.parts[0]: each for each in reversed(best) if each.saving > 0}
        beam = [each.fusion for each in dict.fromkeys([*best[:_BEAM], *local.values()])]


def best_sets(found: Iterable[Rated], cover: Cover, unfused_us: float) -> list[Sequence[Rated]]:
    """Each of the best fusions, with whatever others save most of the rest. The best set comes first."""
    rated = _best_first(found)
    times: dict[tuple[Rated, ...], float] = {}
    for firsts in (*([each] for each in rated[: _BEAM * _MOST_COVERS]), *_packings(rated, cover.regions)):
        trial, chosen = cover.regrouped(map(unfused, cover.regions)), []
        for each in (*firsts, *(other for other in rated if other.saving > 0)):
            if trial.can_fuse(each.fusion.parts):
                trial.fuse(each.fusion)
                chosen.append(each)
        taken = set(chosen)
        times[tuple(each for each in rated if each in taken)] = unfused_us - sum(each.saving for each in chosen)
    best = sorted(times, key=times.__getitem__)[:_MOST_COVERS]
    return [each for each in best if times[each] <= _WITHIN * times[best[0]]]


def _packings(rated: Sequence[Rated], regions: Sequence[Region]) -> list[tuple[Rated, ...]]:
    """Fusions without a common region that save most together. The longest may leave neighbours that fuse badly.

    Each region in turn is left alone, or begins a fusion. Partial covers compare by their savings, less what their
    regions could have saved at best.
    """
    shares, beginning = dict[Region, float](), dict[Region, list[Rated]]()
    places = {region: at for at, region in enumerate(regions)}
    for each in (each for each in rated if each.saving > 0):
        beginning.setdefault(min(each.fusion.parts, key=places.__getitem__), []).append(each)
        for part in each.fusion.parts:
            shares[part] = max(shares.get(part, 0), each.saving / len(each.fusion.parts))
    # By the later regions that they have taken
    covers: dict[frozenset[Region], tuple[float, tuple[Rated, ...]]] = {frozenset(): (0, ())}
    for region in filter(shares.__contains__, regions):
        found: dict[frozenset[Region], tuple[float, tuple[Rated, ...]]] = {}
        for taken, (saving, chosen) in covers.items():
            free = (each for each in beginning.get(region, ()) if taken.isdisjoint(each.fusion.parts))
            for more in ((), *((each,) for each in free)):
                later = taken.union(*(each.fusion.parts for each in more)) - {region}
                total = saving + sum(each.saving for each in more)
                if later not in found or total > found[later][0]:
                    found[later] = total, chosen + more
        best = sorted(found, key=lambda later: math.fsum(map(shares.__getitem__, later)) - found[later][0])
        covers = {later: found[later] for later in best[:_PACKINGS]}
    return [chosen for _, chosen in covers.values() if chosen]


def _best_first(rated: Iterable[Rated]) -> list[Rated]:
    return sorted(rated, key=lambda each: -each.saving)
