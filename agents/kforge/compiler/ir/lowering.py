"""Turns a graph as it was written, which is what gets differentiated and printed, into one that can be planned.

Views of views become one access. A view sinks below the maps that it reads, so that those need not be stored. Indices
that are data get their guards.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import reduce

from kforge.compiler.ir import gathers, views
from kforge.compiler.ir.algebra import Expr, Loop
from kforge.compiler.ir.elementwise import call
from kforge.compiler.ir.graph import Kind, Node, Number, in_order, readers_of
from kforge.compiler.ir.movements import flat, inequality, loop, loop_along, loops
from kforge.compiler.ir.sizes import ONE, ZERO, Shape, Size, written
from kforge.compiler.ir.views import View, apply, broadcast, constant

# Past these, a source is stored instead. They keep the work for one view constant, however long the chain before it.
_MOST_MAPS, _MOST_TESTS, _MOST_DIVISIONS = 48, 24, 6
_NO_INDEX = constant(Size.of(-(2**62)))  # out of any range, where an integer is picked at an index that is not valid


def lowered(roots: Iterable[Node]) -> dict[Node, Node]:
    """For the roots and all that they read, a node of the same shape and values."""
    nodes, new = in_order(roots), dict[Node, Node]()
    operands = _read_only_by(nodes, lambda each: each.kind is Kind.CONTRACT, _moves)
    heads, epilogues = _read_only_by(nodes, _is_batched_gemm, lambda each: _moves(each) or _scales(each)), set[Node]()
    stored = {edge.node for each in nodes if each.kind is Kind.CONTRACT for edge in each.operands}
    statistics = {each.shape for each in nodes if each.kind is Kind.REDUCE}
    for old in nodes:
        each = old.reading(edge._replace(node=new[edge.node]) for edge in old.operands)
        if each.source:
            # A GEMM can read it as it lies. Sunk below maps that are computed anyway, it would need a kernel.
            is_free = old.source in stored or (old.op == "reshape" and each.source in epilogues)
            is_head = old in heads and each.source in epilogues  # such as of a QKV projection with its bias
            stays = ((old in operands and is_free) or is_head) and bool(strides_of(each))
            each = _own(_Reader(each.shape, sinks=not stays).node(each))
        elif each.op == "copy" and each.operands and each.operands[0].node.kind is Kind.VIEW and not each.value:
            at = [loops(each.shape)[axis] for axis in each.operands[0].axes]
            each = _own(_Reader(each.shape, sinks=False).access(each.operands[0].node, at, ()))
        elif each.kind is Kind.MAP and each.op == "checked":
            each = _own(_guarded(each, gathers.counts_from_zero(old.operands[1].node)))
        elif each.kind is Kind.REDUCE and len(each.over) > 1:
            each = _in_stages(each, statistics)
        new[old] = each
        follows = each.kind is Kind.MAP and any(edge.node in epilogues for edge in each.operands)
        if follows or each.kind in (Kind.CONTRACT, Kind.REDUCE):
            epilogues.add(each)
    return new


def cut(source: Node, axis: int, start: Size, length: Size) -> Node:
    """A slice of a node that is lowered already."""
    shape = (*source.shape[:axis], length, *source.shape[axis + 1 :])
    indices = [index + start.expr if at == axis else index for at, index in enumerate(loops(shape))]
    return _own(_Reader(shape, sinks=True).access(source, indices, ()))


def read_at(source: Node, indices: Sequence[Expr], shape: Shape) -> View:
    """A node that is lowered already, over the loops `shape`. Where an index is out of bounds, the value is any."""
    return _Reader(shape, sinks=True).inner(source, indices, is_masked=True)


def masked(source: Node, mask: Sequence[Expr]) -> Node:
    """A node that is lowered already, and zero outside the mask."""
    return _own(_Reader(source.shape, sinks=False).access(source, loops(source.shape), mask))


def strides_of(each: Node) -> tuple[Size, Shape] | None:
    """Where the first element of a view or a copy lies in its source, and each axis's step, if those say it all."""
    if not (each.kind is Kind.VIEW or (each.kind is Kind.MAP and each.op == "copy")) or each.operands[0].mask:
        return None
    edge = each.operands[0]
    indices = edge.indices or [loops(each.shape)[axis] for axis in edge.axes]
    start, strides = flat(indices, edge.node.shape), []
    for axis, size in enumerate(each.shape):
        stride, start = start.linear_in(Loop(axis, size.expr))
        strides.append(stride)
    is_affine = not any(part.loops for part in (start, *strides))
    return (written(start), tuple(map(written, strides))) if is_affine else None


def _read_only_by(nodes: Sequence[Node], ends: Callable[[Node], bool], passes: Callable[[Node], bool]) -> set[Node]:
    """What only the `ends` read, directly or through nodes that pass it on."""
    readers, found = readers_of(nodes), set[Node]()
    for each in reversed(nodes):
        if readers[each] and all(ends(x) or (x in found and passes(x)) for x in readers[each]):
            found.add(each)
    return found


def _moves(each: Node) -> bool:
    return each.kind is Kind.VIEW or each.op == "copy"


def _scales(each: Node) -> bool:
    return each.kind is Kind.MAP and each.op in ("multiply", "divide") and not all(x.axes for x in each.operands)


def _is_batched_gemm(each: Node) -> bool:
    return each.kind is Kind.CONTRACT and all(0 in edge.axes for edge in each.operands)


def _in_stages(each: Node, statistics: Collection[Shape]) -> Node:
    """A reduction of several axes. A sum of everything has them only where one merged axis was split.

    It then gains wide loads by going along rows first, unless it has only one term for each row of another reduction.
    """
    values = View(each.operands[0].node, each.loops, each.operands[0].axes)
    over = range(len(each.shape), len(each.loops))
    if each.shape or each.op != "sum":
        return views.by_rows(each.op, values, over).node
    if values.node.shape not in statistics:
        values = views.at_once(each.op, values, values.axes[-1:])
    return views.at_once(each.op, values, over).node


def _own(view: View) -> Node:
    """With the axes of the view, as the node that it replaces had them."""
    axes = views.long_axes(view.shape)
    return view.node if view.axes == axes else views.copy(view, axes).node


def _guarded(each: Node, is_unsigned: bool) -> View:
    result, index, size = (View(edge.node, each.shape, edge.axes) for edge in each.operands)
    assert isinstance(size.node.value, Size)
    low = constant(ZERO if is_unsigned else ZERO - size.node.value)
    inside = call("logical_and", call("greater_equal", index, low), call("less", index, size))
    spoilt = constant(math.nan, Number.FLOAT) if each.number is Number.FLOAT else _NO_INDEX
    return apply("where", each.number, inside, result, spoilt)


class _Reader:
    """Reads nodes at indices over the loops `shape`. Each index that is data counts as one more loop."""

    def __init__(self, shape: Shape, sinks: bool) -> None:
        self._shape, self._sinks = shape, sinks
        self._data: list[View] = []
        self._seen: dict[tuple[Node, tuple[Expr, ...], bool], View] = {}

    def node(self, each: Node) -> View:
        at = dict(enumerate(loops(each.shape)))
        if each.kind is Kind.GATHER:
            at |= self._looked_up(each, [View(edge.node, each.shape, edge.axes) for edge in each.operands[1:]])
        parts = [
            (edge.node, [index.at(at) for index in edge.indices], edge.mask)
            for edge in (each.operands[:1] if each.kind is Kind.GATHER else each.operands)
        ]
        if not parts[1:]:
            return self.access(*parts[0])
        # The parts of a concatenation are in order, so each needs only the test of its end
        *firsts, result = (self.inner(source, indices, is_masked=True) for source, indices, _ in parts)
        for value, (_, _, mask) in zip(firsts[::-1], parts[-2::-1], strict=True):
            result = self._where(mask[-1:], value, result)
        return result

    def access(self, source: Node, indices: Sequence[Expr], mask: Sequence[Expr]) -> View:
        if source.source and not source.operands[1:] and (inner := self._composed(source, indices, {})):
            return self._load(source.source, inner[0], [*mask, *inner[1]])
        if not self._is_computed(source):
            return self._load(source, indices, mask)
        return self._where(mask, self._read(source, tuple(indices), bool(mask)), self._zero(source))

    def inner(self, source: Node, indices: Sequence[Expr], is_masked: bool) -> View:
        if source.kind is not Kind.VIEW and not self._is_computed(source):
            return self._load(source, indices, _bounds(indices, source.shape) if is_masked else ())
        return self._read(source, tuple(indices), is_masked)

    def _is_computed(self, source: Node) -> bool:
        """Whether it is computed again at the new indices, and not loaded."""
        if source.kind not in (Kind.MAP, Kind.IOTA, Kind.GATHER):
            return False
        cone = [source]
        for each in cone:
            inner = each.operands if each.kind is Kind.MAP else each.operands[1:] if each.source else ()
            cone += {edge.node for edge in inner if edge.node.operands and edge.node.shape}.difference(cone)
            if len(cone) > _MOST_MAPS:
                return False
        return self._sinks

    def _read(self, each: Node, at: tuple[Expr, ...], is_masked: bool) -> View:
        """Where `is_masked`, the indices may be out of bounds, and the value is then not used."""
        if (each, at, is_masked) not in self._seen:
            self._seen[each, at, is_masked] = self._compute(each, at, is_masked)
        return self._seen[each, at, is_masked]

    def _compute(self, each: Node, at: tuple[Expr, ...], is_masked: bool) -> View:
        along = list(map(loop_along, at, each.shape))
        is_plain = len(set(along)) == len(at) and all(axis is not None and axis < len(self._shape) for axis in along)
        bounds = _bounds(at, each.shape) if is_masked else []
        if is_plain or not (each.source or each.kind in (Kind.MAP, Kind.IOTA)):
            return self._load(each, at, bounds)
        if each.kind is Kind.IOTA:
            return self._values(at[0])
        edges = each.operands[1:] if each.source else each.operands
        operands = [self._read(edge.node, tuple(at[axis] for axis in edge.axes), is_masked) for edge in edges]
        if not each.source:
            return operands[0] if each.op == "copy" else self._map(each.op, each.number, *operands)
        if inner := self._composed(each, at, self._looked_up(each, operands)):
            is_safe = not bounds or all(test.is_not_negative for test in _bounds(inner[0], each.source.shape))
            return self._load(each.source, inner[0], inner[1] if is_safe else [*bounds, *inner[1]])
        return self._load(each, at, bounds)

    def _looked_up(self, gather: Node, values: Sequence[View]) -> dict[int, Expr]:
        """A loop of this reader's for each of the gather's own that stands for data."""
        edge, found = gather.operands[0], {}
        for each in sorted(_loops_in(*edge.indices, *edge.mask), key=lambda each: each.axis):
            if each.axis >= len(gather.shape):
                found[each.axis] = loop(len(self._shape) + len(self._data), written(each.extent))
                self._data.append(values[each.axis - len(gather.shape)])
        return found

    def _composed(
        self, each: Node, at: Sequence[Expr], data: Mapping[int, Expr]
    ) -> tuple[list[Expr], list[Expr]] | None:
        """The access of a view or a gather, at these indices. None if that grows too long."""
        edge, values = each.operands[0], {**dict(enumerate(at)), **data}
        own = (*edge.indices, *edge.mask)
        if _divisions(own) * _divisions(at) > _MOST_DIVISIONS or len(own) > _MOST_TESTS:
            return None
        return [part.at(values) for part in edge.indices], [part.at(values) for part in edge.mask]

    def _load(self, source: Node, indices: Sequence[Expr], mask: Sequence[Expr]) -> View:
        mask = [each for each in dict.fromkeys(mask) if not each.is_not_negative]
        if any((-each - 1).is_not_negative for each in mask):
            return self._zero(source)
        plain = gathers.indexed(source, indices, self._data, self._shape)
        if plain.node is source:
            return self._where(mask, plain, self._zero(source))
        return gathers.indexed(source, indices, self._data, self._shape, mask)

    def _where(self, mask: Sequence[Expr], value: View, other: View) -> View:
        tests = [self._test(each) for each in mask]
        if not tests:
            return value
        holds = reduce(lambda a, b: self._map("logical_and", Number.BOOL, a, b), tests)
        if value.node is constant(ONE, Number.BOOL).node and other.node is self._zero(value.node).node:
            return holds
        return self._map("where", value.number, holds, value, other)

    def _test(self, condition: Expr) -> View:
        left, is_bound, right = inequality(condition)
        return self._map("less" if is_bound else "greater_equal", Number.BOOL, self._values(left), self._values(right))

    def _values(self, index: Expr) -> View:
        return gathers.values_of(index, self._shape, dict(enumerate(self._data, len(self._shape))))

    def _map(self, op: str, number: Number, *operands: View) -> View:
        """Laid out as the reader is, whatever its operands' layouts."""
        return apply(op, number, *operands, in_order=True)

    def _zero(self, like: Node) -> View:
        return broadcast(constant(0.0 if like.number is Number.FLOAT else ZERO, like.number), self._shape)


def _loops_in(*indices: Expr) -> set[Loop]:
    return {each for index in indices for each in index.leaves if isinstance(each, Loop)}


def _divisions(indices: Sequence[Expr]) -> int:
    """The distinct quotients that change with a loop. One access into another may multiply their numbers."""
    return len({each for index in indices for each in index.quotients if each.above.loops})


def _bounds(indices: Sequence[Expr], shape: Shape) -> list[Expr]:
    return [each for index, size in zip(indices, shape, strict=True) for each in (index, size.expr - 1 - index)]
