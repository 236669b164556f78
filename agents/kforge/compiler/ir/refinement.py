"""Splits merged axes wherever they run, so that a reshape that only merges or splits them moves nothing.

`(x.reshape(B * T, K) @ w.T + b).reshape(B, T, N) + x` is then one GEMM with rows B and T, and its epilogue.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kforge.compiler.ir import gathers, moving
from kforge.compiler.ir.algebra import Expr, Loop
from kforge.compiler.ir.graph import Edge, Kind, Node, in_order, node
from kforge.compiler.ir.movements import flat, loop_along, loops, regrouped, unflat
from kforge.compiler.ir.sizes import Shape
from kforge.compiler.ir.views import long_axes

_Axis = tuple[Node, int]  # one of a node's loops


class _Classes:
    """The axes that are one and the same, since a loop of a reader runs along an axis of its operand."""

    def __init__(self) -> None:
        self._parents: dict[_Axis, _Axis] = {}

    def find(self, axis: _Axis) -> _Axis:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = self._parents.get(parent, parent)
            axis = parent
        return axis

    def join(self, one: _Axis, other: _Axis) -> None:
        self._parents[self.find(one)] = self.find(other)


def refined(roots: Iterable[Node]) -> dict[Node, Node]:
    """For the roots and all that they read, a node with the same elements in the same order."""
    nodes = in_order(roots)
    factors, new = _factors(nodes), dict[Node, Node]()
    for each in nodes:
        new[each] = _split(each, factors, new) if factors else each
    return new


def _factors(nodes: Sequence[Node]) -> dict[_Axis, Shape]:
    """An axis is split if all its reshapes agree on how, and nothing else needs it whole."""
    classes, wanted, whole = _Classes(), list[tuple[_Axis, Shape]](), list[_Axis]()
    for each in nodes:
        merged = dict(_merged(each))
        wanted += merged.items()
        # Kernels take vectors along the last axis, and a GEMM has one axis of columns
        whole += [(each, len(each.shape) - 1)] * (len(each.shape) > 1)
        whole += [(each, axis) for axis in range(len(each.shape)) if each.kind is Kind.SCATTER]
        whole += [(each, axis) for axis in range(len(each.loops)) if each.kind in (Kind.CONV, Kind.POOL, Kind.SCAN)]
        for edge in each.operands:
            for axis, loop in enumerate(edge.axes):
                classes.join((edge.node, axis), (each, loop))
            for axis, index in enumerate(edge.indices):
                along = loop_along(index, edge.node.shape[axis])
                if along is not None and along < len(each.shape):
                    classes.join((edge.node, axis), (each, along))
                else:
                    whole += {(edge.node, axis), *((each, own) for own in index.loops)} - merged.keys()
            whole += [(each, own) for test in edge.mask for own in test.loops]
    options: dict[_Axis, set[Shape]] = {}
    for merged_axis, sizes in wanted:
        options.setdefault(classes.find(merged_axis), set()).add(sizes)
    kept = set(map(classes.find, whole))
    chosen = {axis: sizes.pop() for axis, sizes in options.items() if len(sizes) == 1 and axis not in kept}
    every = ((each, axis) for each in nodes for axis in range(len(each.loops))) if chosen else ()
    return {axis: chosen[classes.find(axis)] for axis in every if classes.find(axis) in chosen}


def _merged(each: Node) -> Iterator[tuple[_Axis, Shape]]:
    """The axes on either side of a reshape that are several on the other side, and those in the order of memory."""
    for movement in moving.movements_of(each) if each.op == "reshape" else ():
        for old, new in regrouped(movement.before, movement.after):
            if len(old) > 1 and len(new) == 1:
                yield (each, long_axes(movement.after).index(new[0])), tuple(movement.before[axis] for axis in old)
            elif len(new) > 1 and len(old) == 1 and old[0] in movement.axes:
                yield (each.operands[0].node, movement.axes.index(old[0])), tuple(movement.after[axis] for axis in new)


def _split(each: Node, factors: Mapping[_Axis, Shape], new: Mapping[Node, Node]) -> Node:
    parts = [factors.get((each, axis), (size,)) for axis, size in enumerate(each.loops)]
    sizes = tuple(size for part in parts for size in part)
    starts = [sum(map(len, parts[:axis])) for axis in range(len(parts) + 1)]
    runs = [range(start, stop) for start, stop in itertools.pairwise(starts)]
    at = {axis: flat([loops(sizes)[own] for own in run], parts[axis]) for axis, run in enumerate(runs)}
    if each.kind is Kind.IOTA:
        return gathers.values_of(at[0], sizes).node

    def moved(index: Expr) -> Expr:
        data = (x for x in index.leaves if isinstance(x, Loop) and x.axis >= len(parts))
        return index.at(at | {x.axis: Expr.of(Loop(x.axis + len(sizes) - len(parts), x.extent)) for x in data})

    edges = []
    for edge in each.operands:
        own = (factors.get((edge.node, axis), (size,)) for axis, size in enumerate(edge.node.shape))
        indices = tuple(x for index, part in zip(edge.indices, own, strict=False) for x in unflat(moved(index), part))
        axes = tuple(axis for loop in edge.axes for axis in runs[loop])
        edges.append(Edge(new[edge.node], axes, indices, tuple(map(moved, edge.mask))))
    rank = starts[len(each.shape)]
    return node(each.kind, each.op, each.number, sizes[:rank], edges, sizes[rank:], each.value, each.storage)
