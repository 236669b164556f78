"""Works out a task's dimensions from the shapes of a call's arrays."""

import bisect
from collections.abc import Mapping
from typing import Any

from .dims import FormulaError, evaluate, names_in

MAX_SIZE = 2**31 - 1
Shape = tuple[int, ...]


def infer(spec: Mapping[str, Any], shapes: Mapping[str, Shape], given: Mapping[str, int]) -> dict[str, int]:
    """Every dimension, in the task's order. Raises `ValueError` unless the task allows them and each shape fits."""
    known = solve(spec, shapes, given)
    if missing := [name for name in spec["dimensions"] if name not in known]:
        seen = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        raise ValueError(f"no single size of {missing[0]} follows from {seen}; check them, or pass {missing[0]}=...")
    sizes = {name: known[name] for name in spec["dimensions"]}
    _verify(spec, shapes, sizes)
    return sizes


def solve(spec: Mapping[str, Any], shapes: Mapping[str, Shape], given: Mapping[str, int]) -> dict[str, int]:
    """The dimensions that are given, or that follow from the shapes."""
    facts: list[tuple[str, int]] = []
    for name, shape in shapes.items():
        axes = spec["tensors"][name]["shape"]
        if len(shape) != len(axes):
            raise ValueError(f"{name} has the shape {list(shape)}, and must be [{', '.join(axes)}]")
        if 0 in shape:
            raise ValueError(f"{name} has the shape {list(shape)}, and must not be empty")
        facts += zip(axes, shape, strict=True)
    facts.sort(key=lambda fact: not fact[0].isidentifier())
    facts += ((formula, 0) for formula in spec["equations"])

    known = dict(given)
    for _ in spec["dimensions"]:  # what one pass finds may let the next solve more
        for formula, value in facts:
            unknown = [name for name in names_in(formula) if name not in known]
            if len(unknown) == 1 and (size := _solve(formula, value, unknown[0], known)):
                known[unknown[0]] = size
    return known


def extent(spec: Mapping[str, Any], tensor: str, sizes: Mapping[str, int]) -> Shape:
    return tuple(evaluate(axis, sizes) for axis in spec["tensors"][tensor]["shape"])


def _verify(spec: Mapping[str, Any], shapes: Mapping[str, Shape], sizes: Mapping[str, int]) -> None:
    where = ", ".join(f"{name}={size}" for name, size in sizes.items())
    if not all(1 <= size <= MAX_SIZE for size in sizes.values()):
        raise ValueError(f"each dimension must be from 1 to {MAX_SIZE}, and they are {where}")
    for condition in spec["conditions"]:
        try:
            holds = evaluate(condition, sizes)
        except FormulaError:
            holds = False
        if not holds:
            raise ValueError(f"the task asks for {condition}, and the sizes are {where}")
    for name, shape in shapes.items():
        if shape != (wanted := extent(spec, name, sizes)):
            axes = ", ".join(spec["tensors"][name]["shape"])
            raise ValueError(f"{name} has the shape {list(shape)}, and [{axes}] is {list(wanted)} at {where}")


def _solve(formula: str, value: int, name: str, known: Mapping[str, int]) -> int | None:
    """The one size that gives this value, for a formula that only rises or only falls."""
    if formula == name:
        return value
    if "%" in formula or "&" in formula:
        return None

    def gap(size: int) -> int:
        return evaluate(formula, {**known, name: size}) - value

    try:
        first, high = gap(1), 1
        while high < MAX_SIZE and gap(high) * first > 0:
            high = min(2 * high, MAX_SIZE)
        size = bisect.bisect_left(range(high), True, lo=1, key=lambda size: gap(size) * first <= 0)
        # `N == 2 * (N // 2)` holds again and again.
        return size if gap(size) == 0 and gap(size + 1) and gap(2 * size) else None
    except FormulaError:
        return None
