"""Lays a rotary embedding's result out as its projection is, so that the GEMM's epilogue can store it by TMA."""

from collections.abc import Collection

from kforge.compiler.ir import Edge, Graph, Kind, Node, Size
from kforge.compiler.ir.graph import node
from kforge.compiler.ir.lowering import read_at
from kforge.compiler.ir.movements import loop_along, loops
from kforge.compiler.schedule.aliases import count_batch_axes
from kforge.compiler.schedule.region import Index

_TWO = Size.of(2)


def row_loops(view: Node, index: Index) -> Index | None:
    """The reader's loop for each axis of a GEMM's rows, if the view takes them as they are."""
    edge = view.operands[0]
    along = [loop_along(own, size) for own, size in zip(edge.indices[:-1], edge.node.shape, strict=False)]
    found = tuple(index[axis] for axis in along if axis is not None)
    return found if len(set(found)) == len(along) else None


def as_projected(graph: Graph, operands: Collection[Node]) -> Graph:
    """Attention reads its `operands` in any order of their rows. An output's interleaved pairs become one axis."""
    new, orders = dict[Node, Node](), dict[Node, Index]()
    outputs, read = set(graph.outputs.values()), {edge.node for each in graph.nodes for edge in each.operands}

    def renewed(edge: Edge, reader: Node) -> Edge:
        own = new[edge.node]
        if (order := orders.get(edge.node)) is None:
            return edge._replace(node=own)
        if reader.kind is Kind.CONTRACT:
            back = Edge(own, order)
            return edge._replace(node=node(Kind.MAP, "copy", own.number, edge.node.shape, [back]))
        if edge.indices:
            return edge._replace(node=own, indices=tuple(edge.indices[axis] for axis in order))
        return Edge(own, tuple(edge.axes[axis] for axis in order))

    changed = False
    for old in graph.nodes:
        new[old] = each = old.reading(renewed(edge, old) for edge in old.operands)
        if old in operands and old not in outputs and (rows := _projected_rows(each)):
            order = (*rows, *(axis for axis in range(len(each.shape)) if axis not in rows))
            if order != tuple(sorted(order)) and order[-1] == len(order) - 1:
                edges = (Edge(edge.node, tuple(map(order.index, edge.axes))) for edge in each.operands)
                new[old] = node(Kind.MAP, each.op, each.number, tuple(each.shape[axis] for axis in order), edges)
                orders[old], changed = order, True
        elif old in outputs - read and each.shape[-1:] == (_TWO,) and _can_merge(each):
            shape = (*each.shape[:-2], each.shape[-2] * 2)
            *outer, column = loops(shape)
            merged = read_at(each, [*outer, column // 2, column % 2], shape)
            if merged.axes == tuple(range(len(shape))):
                new[old], changed = merged.node, True
    return graph.rebuilt(new) if changed else graph


def _can_merge(each: Node) -> bool:
    rows = _projected_rows(each)
    return bool(rows) and not each.value and max(rows or ()) < len(each.shape) - 2


def _projected_rows(top: Node) -> Index | None:
    """Of a map of several views of one GEMM."""
    places = [(top, tuple(range(len(top.shape))))] * (top.kind is Kind.MAP)
    seen = set(places)
    for each, index in places:
        for edge in each.operands if each.kind is Kind.MAP else ():
            if (place := (edge.node, tuple(index[axis] for axis in edge.axes))) not in seen:
                seen.add(place)
                places.append(place)
    views = [(x, index) for x, index in places if x.kind is Kind.VIEW and x.operands[0].node.kind is Kind.CONTRACT]
    gemms, rows = {each.operands[0].node for each, _ in views}, {row_loops(*view) for view in views}
    is_rotary = len(views) > 1 and len(gemms) == len(rows) == 1 and not count_batch_axes(gemms.pop())
    return rows.pop() if is_rotary else None
