"""Concatenations whose pieces are stored in place, as attention's three gradients are for a fused QKV projection."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from kforge.compiler.ir import Edge, Graph, Kind, Node, Size
from kforge.compiler.ir.algebra import Expr
from kforge.compiler.ir.gathers import arithmetic
from kforge.compiler.ir.movements import flat, loops, unflat
from kforge.compiler.ir.sizes import ZERO, Shape, count
from kforge.compiler.ir.views import View
from kforge_toolchain.task import Task

_MOST_AXES = 5  # every order of them is tried
_MOST_PARTS = 32  # a longer chain of choices is no concatenation of attention's results


class Piece(NamedTuple):
    """Where a value lies in the `whole`: its first element and the step of each axis, in elements."""

    whole: Node
    start: Size
    strides: Shape


def find(
    task: Task,
    graph: Graph,
    readers: Mapping[Node, Sequence[Node]],
    stored: Collection[Node],
    movable: Collection[Node],
) -> dict[Node, Piece]:
    """The pieces of those values that are `stored`, and are made only of results whose rows are `movable`."""
    found: dict[Node, Piece] = {}
    updated = {graph.outputs.get(tensor.name) for tensor in task.inputs}
    for whole in (each for each in graph.nodes if each in stored and each not in updated and _is_choice(each)):
        inner = list(_parts(whole))[1:]
        pieces = [each.source or each for each in inner if not _is_choice(each)]
        is_own = all(len(readers[x]) == 1 and x not in graph.outputs.values() for x in (*inner, *pieces))
        are_movable = all(each in movable and len(each.shape) <= _MOST_AXES for each in pieces)
        if pieces[1:] and is_own and are_movable and all(each in pieces or each not in stored for each in inner):
            found |= _placed(whole, pieces)
    return found


def _is_choice(each: Node) -> bool:
    return each.kind is Kind.MAP and each.op in ("where", "copy")


def _values(choice: Node) -> Sequence[Edge]:
    return choice.operands[choice.op == "where" :]


def _parts(whole: Node) -> Iterator[Node]:
    """The choices, and what they choose among in its order."""
    pending = [whole]
    for _ in range(_MOST_PARTS):
        if pending:
            yield (each := pending.pop())
            pending += [edge.node for edge in _values(each)[::-1]] if _is_choice(each) else []


def _placed(whole: Node, pieces: Sequence[Node]) -> dict[Node, Piece]:
    """None of them, unless each is proved to lie at its place, and together they fill the whole."""
    found, before = dict[Node, Piece](), ZERO
    for each in pieces:
        if (piece := next((x for x in _guesses(whole, each, before) if _lies_at(each, x)), None)) is None:
            return {}
        found[each], before = piece, before + count(each.shape)
    return found if before == count(whole.shape) else {}


def _guesses(whole: Node, each: Node, before: Size) -> Iterator[Piece]:
    """Its rows in any order, with the pieces side by side within some of those axes. `before` counts earlier ones."""
    last = len(each.shape) - 1
    for rows in itertools.permutations(range(last)):
        order = (*rows, last)
        sizes = [each.shape[axis] for axis in order]
        for split in range(last + 1):
            outer = count(sizes[:split])
            start, pitch = before // outer, count(whole.shape) // outer
            strides = [
                count([*sizes[at + 1 : split], pitch] if at < split else sizes[at + 1 :]) for at in range(last + 1)
            ]
            if all(own.is_multiple_of(sizes[-1]) for own in (start, pitch)):  # so rows are aligned as its own would be
                yield Piece(whole, start, tuple(strides[order.index(axis)] for axis in range(last + 1)))


def _lies_at(each: Node, piece: Piece) -> bool:
    own, value = loops(each.shape), piece.whole
    place = sum((index * stride.expr for index, stride in zip(own, piece.strides, strict=True)), piece.start.expr)
    at = unflat(place, value.shape)
    if (
        any(index.quotients for index in at)
        or flat(at, value.shape) != place
        or not at[0].lies_below(value.shape[0].expr)
    ):
        return False
    while _is_choice(value):
        holds = _holds(value, at) if value.op == "where" else True
        if holds is None:
            return False
        edge = _values(value)[not holds]
        value, at = edge.node, [at[axis] for axis in edge.axes]
    if value.kind is not Kind.VIEW:
        return value is each and at == own
    edge, there = value.operands[0], dict(enumerate(at))
    is_inside = all(test.at(there).is_not_negative for test in edge.mask)
    return edge.node is each and is_inside and [x.at(there) for x in edge.indices] == own


def _holds(choice: Node, at: Sequence[Expr]) -> bool | None:
    """The condition at these indices, if it is the same for all of them."""
    test, axes = choice.operands[0][:2]
    if test.kind is not Kind.MAP or test.op not in ("less", "greater_equal"):
        return None
    left, right = (arithmetic(View(x.node, choice.shape, tuple(axes[axis] for axis in x.axes))) for x in test.operands)
    if left is None or right is None:
        return None
    excess = (left - right).at(dict(enumerate(at)))
    if excess.is_not_negative or (-excess - 1).is_not_negative:
        return excess.is_not_negative == (test.op == "greater_equal")
    return None
