"""The kinds of data that a kernel meets at one shape."""

import contextlib
import dataclasses
import math
import random
from collections.abc import Iterable, Iterator, Sequence

from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.errors import InputError
from kforge_toolchain.task.draw import Data, masks_of, packed_parts
from kforge_toolchain.task.reference import ReferenceFailed

# Gain and shift. Each is weakened until the task's values stay in their type's range.
_STRESSES = {"large": (64, 0), "small": (1 / 1024, 0), "shifted": (1, 4), "large negative": (64, -6)}
_STRENGTHS = (1, 0.5, 0.25)
# Far enough apart that the exponential of a short dot product underflows, even when it is weakened once.
_OPPOSED, _OPPOSED_STRENGTHS = (4, 4), (1, 0.75, 0.5, 0.25)
_RISING = "rising (larger towards the end of each axis)"
_TRIES = 3  # to put a NaN where no mask hides it


def usual_cases(setting: Setting, rng: random.Random) -> Iterator[Case]:
    yield Case(setting, Data(rng.getrandbits(32)))
    if masks_of(setting.task, setting.folder, setting.sizes):
        yield Case(setting, Data(rng.getrandbits(32), real=True))
    yield from _index_cases(setting, rng, {"half ignored": 0.5})


def rising_case(setting: Setting, rng: random.Random) -> Case:
    return Case(setting, Data(rng.getrandbits(32), _RISING, rising=True))


def long_cases(setting: Setting, rng: random.Random) -> Iterator[Case]:
    """For a long dimension: a mean of like values hardly changes when half of them are left out."""
    yield rising_case(setting, rng)
    yield from _index_cases(setting, rng, {})


def varied_cases(setting: Setting, rng: random.Random, both_ways: bool = True, alone: bool = True) -> Iterator[Case]:
    """The usual data; each input changed `alone`, or else all at once; all changed in each of the unusual ways.

    Any two inputs are shifted in opposite ways once, and with `both_ways` once more the other way round.
    """
    inputs, data = setting.task.inputs, Data(rng.getrandbits(32), real=True)
    case = Case(setting, data, ranged=True)
    escapes = _usual_escapes(case)
    yield case
    del case  # there is room for two at a time
    names = [tensor.name for tensor in inputs]
    for changed in [[each] for each in names] if alone else [names]:
        name = f"usual (with {f'only `{changed[0]}`' if alone else 'every input'} changed since the last launch)"
        data = dataclasses.replace(data, name=name, redrawn=(*data.redrawn, *changed))
        yield Case(setting, data)
    yield from _index_cases(setting, rng, {"half ignored": 0.5, "all ignored": 1})
    kinds = [_stressed(name, *stress, _STRENGTHS, rng) for name, stress in _STRESSES.items()]
    if floats := [tensor.name for tensor in inputs if tensor.dtype.is_float]:
        for negated in _halves(floats, rng, both_ways):
            name = f"opposed (with the shift reversed in {', '.join(f'`{each}`' for each in negated)})"
            kinds.append(_stressed(name, *_OPPOSED, _OPPOSED_STRENGTHS, rng, negated))
        if any(packed_parts(tensor) for tensor in inputs if tensor.dtype.is_float):
            draws = _stressed(
                "opposed (with the shift reversed in a part of an input)", *_OPPOSED, _OPPOSED_STRENGTHS, rng
            )
            kinds.append([dataclasses.replace(each, parted=True) for each in draws])
        seed, tied, sparse = rng.getrandbits(32), "tied (a few values, repeated)", "sparse (zero but for a few places)"
        # A shift of a quarter leaves the ties, and no zero to divide by.
        kinds.append([Data(seed, tied, tied=True), Data(seed, tied, shift=0.25, tied=True)])
        kinds.append([Data(seed, sparse, gain, sparse=True) for gain in (1, 32)])
        kinds.append([Data(seed + 1, _RISING, rising=True)])
    for draws in kinds:
        yield from _first_in_range(setting, draws, escapes)


def scalar_cases(setting: Setting, rng: random.Random) -> Iterator[Case]:
    """For other scalars. Only large data reaches a cap or a threshold."""
    case = Case(setting, Data(rng.getrandbits(32)), ranged=True)
    escapes = case.escapes
    yield case
    del case
    yield from _first_in_range(setting, _stressed("large", *_STRESSES["large"], _STRENGTHS, rng), escapes)


def spoiled_cases(setting: Setting, rng: random.Random, names: Iterable[str], value: float) -> Iterator[Case]:
    """For each of those inputs that passes it on to an output: one element is `value`, a NaN or an infinity."""
    for name in names:
        label = f"usual (with one {'NaN' if math.isnan(value) else 'infinity'} in `{name}`)"
        for _ in range(_TRIES):
            try:
                case = Case(setting, Data(rng.getrandbits(32), label, spoiled=(name, value)))
            except ReferenceFailed:
                break
            if shows := case.must_show:
                yield case
            del case
            if shows:
                break


def _usual_escapes(real: Case) -> int:
    """Those of a mask's fills excuse none in other data, which has no fills."""
    setting = real.setting
    if not (masks := masks_of(setting.task, setting.folder, setting.sizes)):
        return real.escapes
    drawn = Case(setting, Data(real.data.seed), ranged=True)
    if real.has_nans and not drawn.has_nans:
        names = " and ".join(f"`{each.name}`" for each in masks)
        raise InputError(f"the reference gives NaN where the file of {names} has -inf or the like; replace such values")
    return drawn.escapes


def _index_cases(setting: Setting, rng: random.Random, ignored: dict[str, float]) -> Iterator[Case]:
    if not all(tensor.dtype.is_float for tensor in setting.task.inputs):
        yield Case(setting, Data(rng.getrandbits(32), "skewed", skewed=True))
    if any(tensor.ignore_index is not None for tensor in setting.task.inputs):
        for name, share in ignored.items():
            # A reference may divide by the count of the other labels.
            yield from _first_in_range(setting, [Data(rng.getrandbits(32), name, ignored=share)], math.inf)


def _stressed(
    name: str, gain: float, shift: float, strengths: Sequence[float], rng: random.Random, negated: tuple[str, ...] = ()
) -> list[Data]:
    steps = ((gain**strength, shift * strength) for strength in strengths)
    return [Data(rng.getrandbits(32), f"{name} ((normal {b:+g}) * {a:.3g})", a, b, negated=negated) for a, b in steps]


def _halves(names: Sequence[str], rng: random.Random, both_ways: bool) -> Iterator[tuple[str, ...]]:
    """Subsets, of which some one holds just one of any two names: they follow the bits of each name's place."""
    for bit in range((len(names) - 1).bit_length()):
        for side in (0, 1) if both_ways else (rng.getrandbits(1),):
            yield tuple(name for place, name in enumerate(names) if place >> bit & 1 == side)


def _first_in_range(setting: Setting, draws: Iterable[Data], escapes: float) -> Iterator[Case]:
    for data in draws:
        case = None
        with contextlib.suppress(ReferenceFailed):
            case = Case(setting, data, ranged=escapes < math.inf)
        if case and case.escapes <= escapes:
            yield case
            if not case.explodes:
                return
