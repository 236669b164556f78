"""Finds a sweep's masks: the conditions without which all its terms vanish, however the reference wrote them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from kforge.compiler.ir import Kind, Node, Number
from kforge.compiler.kernels.attention.softmax import constant, is_positive
from kforge.compiler.schedule.scores.rewrites import PASSING
from kforge.compiler.schedule.scores.sweeps import Place, places

_Known = float | None


def masks(terms: Sequence[Place], empty: float, matrix: Collection[Node], cuts: Collection[Node]) -> dict[Place, bool]:
    """Each condition, and the value that it must have for any of the terms to be other than `empty`."""
    inner, found = places(terms, cuts), dict[Place, bool]()
    for place in (each for each in inner if each.node.number is Number.BOOL and each.node not in matrix and each.loops):
        for needed in (True, False):
            without = _folded(inner, {place: not needed})
            if all(without[term] == empty for term in terms) and _folded(inner, found)[place] != needed:
                found[place] = needed
                break
    return found


def added_masks(terms: Sequence[Place], empty: float, matrix: Collection[Node], cuts: Collection[Node]) -> list[Place]:
    """Floats in memory that are added to the scores, and leave all the terms `empty` where they are -inf."""
    inner = places(terms, cuts)
    added = (x for each in inner if each.node in matrix and each.node.op == "add" for x in each.operands)
    loaded = (x for x in dict.fromkeys(added) if x.node not in matrix and x.loops and _is_loaded(x.node, cuts))
    return [x for x in loaded if all(_folded(inner, {x: -math.inf})[term] == empty for term in terms)]


def _is_loaded(each: Node, cuts: Collection[Node]) -> bool:
    is_moved = each.kind is Kind.VIEW or each.op in PASSING
    return each.kind is Kind.INPUT or (each not in cuts and is_moved and _is_loaded(each.operands[0].node, cuts))


def _folded(inner: Sequence[Place], given: Mapping[Place, float]) -> dict[Place, _Known]:
    """The values that follow from the given ones. Any other is taken to be finite."""
    known: dict[Place, _Known] = {}
    for place in inner:
        if place in given:
            known[place] = float(given[place])
        elif place.node.kind is Kind.MAP:
            known[place] = _fold(place.node.op, [known.get(each) for each in place.operands], place)
        else:
            known[place] = constant(place)
    return known


def _fold(op: str, values: Sequence[_Known], place: Place) -> _Known:
    a, b = values[0], values[-1]
    if op == "where":
        return (values[1] if a else b) if a is not None or values[1] == b else None
    if op in ("copy", "float") or (op in PASSING and a in (0, math.inf, -math.inf)):
        return a
    if op == "bool" and a is not None:
        return float(bool(a))
    if None not in values:
        ufunc: Any = getattr(np, op, None)
        with np.errstate(all="ignore"):
            return float(ufunc(*values)) if isinstance(ufunc, np.ufunc) and "d" in "".join(ufunc.types) else None
    given = a if b is None else b
    if given is None:
        return None
    if op in ("multiply", "logical_and") and given == 0:
        return 0.0
    if op == "logical_or" and given:
        return 1.0
    if op == "divide" and (a == 0 or b in (math.inf, -math.inf)):
        return 0.0
    if math.isinf(given) and op in ("add", "subtract"):
        return -given if op == "subtract" and a is None else given
    if math.isinf(given) and op in ("multiply", "divide"):
        return given if is_positive(place.operands[b is None].node) else None
    return None
