"""Finds the online softmax in a sweep, and the scale that its exponent can take along."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kforge.compiler.ir import Kind, Node, Size
from kforge.compiler.ir.graph import in_order
from kforge.compiler.ir.sizes import ONE
from kforge.compiler.schedule.scores.rewrites import PASSING
from kforge.compiler.schedule.scores.sweeps import Place, Sweep, places


class Exponential(NamedTuple):
    """`place` is `exp(score - shift)`, where the shift is made of the row's maximum."""

    place: Place
    shift: Place


def exponential(peak: Sweep, sweep: Sweep, matrix: Collection[Node]) -> Exponential | None:
    """The one that the sweep's terms are multiples of. They can then be added up before the maximum is known."""
    rows, place = tuple(range(len(peak.outer))), sweep.term

    def needs_peak(each: Place) -> bool:
        return peak.anchor in in_order([each.node])

    while place.node.kind is Kind.MAP and place.node.op != "exp":
        op, parts = place.node.op, place.operands
        at = next(at for at, part in enumerate(parts) if part.node in matrix)
        others = parts[:at] + parts[at + 1 :]
        is_linear = op in (*PASSING, "multiply") or (op == "divide" and at == 0)
        is_linear = is_linear or (op == "where" and at > 0 and constant(others[1]) == 0)
        if not is_linear or any(each.node in matrix or needs_peak(each) for each in others):
            return None
        place = parts[at]
    if place.node.kind is not Kind.MAP or (difference := place.operands[0]).node.op != "subtract":
        return None
    score, shift = difference.operands
    ends = (each for each in places([shift]) if each.node.kind is not Kind.MAP and needs_peak(each))
    is_own = set(ends) == {Place(peak.anchor, rows)} and set(shift.loops) <= set(rows)
    return Exponential(place, shift) if is_own and score == peak.term and peak.is_like(sweep) else None


def scalings(score: Place, matrix: Collection[Node]) -> Sequence[tuple[Place, Place, Place]]:
    """The last products and quotients of the score with a positive constant: each, its score and its constant.

    Of a score that a mask may have made huge, only one: together they would round otherwise than in the backward pass.
    """
    found, unscaled = peeled(score, matrix)
    return found[:1] if unscaled.node.kind is Kind.MAP else found


def peeled(score: Place, matrix: Collection[Node]) -> tuple[list[tuple[Place, Place, Place]], Place]:
    """All such scalings, and what is left under them and under the masks that fill with -inf."""
    found = []
    while score.node.kind is Kind.MAP:
        op, parts = score.node.op, score.operands
        at = next(at for at, part in enumerate(parts) if part.node in matrix)
        if (op == "multiply" or (op == "divide" and at == 0)) and is_positive(parts[1 - at].node):
            found.append((score, parts[at], parts[1 - at]))
        elif not (op == "copy" or (op == "where" and at > 0 and constant(parts[3 - at]) == -math.inf)):
            break
        score = parts[at]
    return found, score


def constant(place: Place) -> float | None:
    value = place.node.value.head if isinstance(place.node.value, Size) else place.node.value
    return value if place.node.kind is Kind.CONSTANT and isinstance(value, int | float) else None


def is_positive(each: Node) -> bool:
    if each.kind is Kind.CONSTANT:
        value = each.value
        return ONE.never_above(value) if isinstance(value, Size) else isinstance(value, float) and 1e-9 < value < 1e9
    keeps_sign = each.kind is Kind.MAP and each.op in ("float", "sqrt", "multiply", "divide") and not each.shape
    return keeps_sign and all(is_positive(edge.node) for edge in each.operands)
