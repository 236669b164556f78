"""Lays a rotary embedding's result out as its projection is, so that the GEMM's epilogue can store it by TMA."""

from collections.abc import Collection
from typing import NamedTuple

from kforge.compiler.ir import Edge, Graph, Kind, Node, Size
from kforge.compiler.ir.gathers import indexed
from kforge.compiler.ir.graph import node
from kforge.compiler.ir.lowering import read_at
from kforge.compiler.ir.movements import loop_along, loops
from kforge.compiler.ir.sizes import ONE, count
from kforge.compiler.schedule.aliases import count_batch_axes
from kforge.compiler.schedule.region import Index

_TWO = Size.of(2)


class _Projection(NamedTuple):
    """A map reads several views of the `gemm`, whose rows run along these of its axes."""

    gemm: Node
    rows: Index


def row_loops(view: Node, index: Index) -> Index | None:
    """The reader's loop for each axis of a GEMM's rows, if the view takes them as they are."""
    edge = view.operands[0]
    along = [loop_along(own, size) for own, size in zip(edge.indices[:-1], edge.node.shape, strict=False)]
    found = tuple(index[axis] for axis in along if axis is not None)
    return found if len(set(found)) == len(along) else None


def as_projected(graph: Graph, operands: Collection[Node]) -> Graph:
    """Attention reads its `operands` in any order of their rows, and through a repeat of their heads."""
    new, orders = dict[Node, Node](), dict[Node, Index]()
    outputs, read = set(graph.outputs.values()), {edge.node for each in graph.nodes for edge in each.operands}

    def renewed(edge: Edge, reader: Node) -> Edge:
        own = new[edge.node]
        if (order := orders.get(edge.node)) is None:
            return edge._replace(node=own)
        if reader.kind is Kind.CONTRACT:
            return edge._replace(node=node(Kind.MAP, "copy", own.number, edge.node.shape, [Edge(own, order)]))
        if edge.indices:
            return edge._replace(node=own, indices=tuple(edge.indices[axis] for axis in order))
        return Edge(own, tuple(edge.axes[axis] for axis in order))

    for old in graph.nodes:
        new[old] = each = old.reading(renewed(edge, old) for edge in old.operands)
        if old in operands and old not in outputs and (found := _projection(each)):
            order = (*found.rows, *(axis for axis in range(len(each.shape)) if axis not in found.rows))
            if repeated := _repeated(each, found, order):
                new[old] = repeated
            elif order != tuple(sorted(order)) and order[-1] == len(order) - 1:
                edges = (Edge(edge.node, tuple(map(order.index, edge.axes))) for edge in each.operands)
                new[old] = node(Kind.MAP, each.op, each.number, tuple(each.shape[axis] for axis in order), edges)
                orders[old] = order
        elif old in outputs and old not in read and each.shape[-1:] == (_TWO,):
            new[old] = _with_pairs_merged(each) or each
    return graph if all(each is old for old, each in new.items()) else graph.rebuilt(new)


def _repeated(each: Node, found: _Projection, order: Index) -> Node | None:
    """Grouped keys that are repeated for each query's head, as a view of the same keys rotated once."""
    if len(order) != len(found.rows) + 2 or order[-1] != len(order) - 1:
        return None
    *rows, heads, width = (each.shape[axis] for axis in order)
    times = count(each.shape) // count(found.gemm.shape)
    if times == ONE or (heads // times) * times != heads or heads == times:
        return None
    shape = (*rows, heads // times, width, times)
    *outer, group, column, copy = loops(shape)
    at = [*outer, group * times.expr + copy, column]
    once = read_at(each, [at[order.index(axis)] for axis in range(len(order))], shape)
    if once.axes != tuple(range(len(order))) or once.node.kind is not Kind.MAP:
        return None
    *outer, head, column = (loops(each.shape)[axis] for axis in order)
    return indexed(once.node, [*outer, head // times.expr, column], [], each.shape).node


def _with_pairs_merged(each: Node) -> Node | None:
    """An output needs only its elements in order, so interleaved pairs can be one axis with their head's columns."""
    found = _projection(each)
    if not found or each.value or max(found.rows) >= len(each.shape) - 2:
        return None
    shape = (*each.shape[:-2], each.shape[-2] * 2)
    *outer, column = loops(shape)
    merged = read_at(each, [*outer, column // 2, column % 2], shape)
    return merged.node if merged.axes == tuple(range(len(shape))) and merged.node.kind is Kind.MAP else None


def _projection(top: Node) -> _Projection | None:
    places = [(top, tuple(range(len(top.shape))))] * (top.kind is Kind.MAP)
    seen = set(places)
    for each, index in places:
        for edge in each.operands if each.kind is Kind.MAP else ():
            if (place := (edge.node, tuple(index[axis] for axis in edge.axes))) not in seen:
                seen.add(place)
                places.append(place)
    views = [(x, index) for x, index in places if x.kind is Kind.VIEW and x.operands[0].node.kind is Kind.CONTRACT]
    found = {(each.operands[0].node, row_loops(each, index)) for each, index in views}
    if len(views) < 2 or len(found) > 1:
        return None
    ((gemm, rows),) = found
    return _Projection(gemm, rows) if rows and not count_batch_axes(gemm) else None
