"""Puts a missed bound into words that point to the bug."""

from typing import Any

import numpy as np

from kforge_toolchain.check.bounds import Miss
from kforge_toolchain.check.observe import to_host

_NEAR = 30


def explain(name: str, miss: Miss, poison: int) -> str:
    values, bad = np.ascontiguousarray(to_host(miss.values)), to_host(miss.bad)
    norms = f"Its relative error is {miss.error:.3g}, against a bound of {miss.allowed:.3g}"
    if miss.error < _NEAR * miss.allowed:
        norms += " (where an approximation is meant, the task's `tolerance` allows it)"
    count = int(bad.sum())
    if not count:
        return f"`{name}` is slightly wrong all over. {norms}. Look for a lost term, or arithmetic in too few bits"
    where = f"{count} of {bad.size} elements, in {locate(bad)}" if count < bad.size else "every element"
    if values.itemsize > 1 and (values[bad].view(np.uint8) == poison).all():
        return f"`{name}` is never written, or is made from unwritten memory, at {where}"
    got, truth = values.astype(np.float64), to_host(miss.truth)
    with np.errstate(all="ignore"):
        distance = np.where(bad, np.nan_to_num(abs(got - truth), nan=np.inf), -1)
    worst = np.unravel_index(int(distance.argmax()), bad.shape)
    example = f"{name}[{', '.join(map(str, worst))}] is {got[worst]:.7g} and should be {truth[worst]:.7g}"
    if miss.limits is None:
        return f"`{name}` is wrong at {where}. {example}"
    return f"`{name}` is wrong at {where}. {example}, within {float(miss.limits[worst]):.2g}. {norms}"


def locate(bad: Any) -> str:
    """Where the marked elements lie, such as "the last 5 columns of every row"."""
    nouns = {1: ["element"], 2: ["row", "column"]}.get(bad.ndim) or [f"axis-{axis} slice" for axis in range(bad.ndim)]
    hit = [bad.any(axis=tuple(other for other in range(bad.ndim) if other != axis)) for axis in range(bad.ndim)]
    if all(marks.all() for marks in hit):
        return "all parts of it"
    return " of ".join(_span(marks, noun) for marks, noun in reversed(list(zip(hit, nouns, strict=True))))


def _span(marks: Any, noun: str) -> str:
    found = np.flatnonzero(marks)
    count, first, last = len(found), int(found[0]), int(found[-1])
    some = noun if count == 1 else f"{count} {noun}s"
    if count == len(marks):
        return f"every {noun}"
    if last - first + 1 == count:
        if last == len(marks) - 1:
            return f"the last {some}"
        if first == 0:
            return f"the first {some}"
        return f"{noun} {first}" if count == 1 else f"{noun}s {first} to {last}"
    steps = np.unique(np.diff(found))
    if len(steps) == 1 and count > 2:
        return f"one {noun} in {steps[0]}, from {first} to {last}"
    return f"{some} ({', '.join(map(str, found[:4]))}{f', ... {last}' if count > 4 else ''})"
