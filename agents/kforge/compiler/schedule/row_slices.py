"""Moves a slice of the logits' rows ahead of their GEMM, as where a language model drops its last position.

It is done to the graph as it was written. The gradient is then padded at the GEMM's narrow input, not at the logits.
"""

from collections.abc import Iterable, Sequence

from kforge.compiler.ir import Kind, Node, moving, views
from kforge.compiler.ir.derivatives import operands
from kforge.compiler.ir.graph import Edge, in_order, node, readers_of
from kforge.compiler.ir.movements import Range
from kforge.compiler.ir.views import View, whole
from kforge.compiler.schedule.chunks import is_wide
from kforge_toolchain.task import Task


def sliced_early(task: Task, roots: Iterable[Node]) -> dict[Node, Node]:
    """For the roots and all that they read, a node of the same shape and values."""
    roots = list(roots)
    nodes, new = in_order(roots), dict[Node, Node]()
    readers, moved = readers_of(nodes), dict[Node, Node]()
    for gemm in (each for each in nodes if is_wide(task, each)):
        cone = [gemm]
        for each in cone:
            cone += [x for x in dict.fromkeys(readers[each]) if _follows(x, each) and x not in cone]
        others = {reader for each in cone for reader in readers[each]}.difference(cone)
        if len(others) == 1 and not set(cone).intersection(roots) and (ranges := _rows_taken(taker := others.pop())):
            moved.setdefault(taker, _sliced(whole(taker.operands[0].node), ranges, cone).node)
    for each in in_order(roots, lambda each: [Edge(moved[each], ())] if each in moved else each.operands):
        own = (edge._replace(node=new[edge.node]) for edge in each.operands)
        new[each] = new[moved[each]] if each in moved else each.reading(own)
    return new


def _follows(reader: Node, each: Node) -> bool:
    edges = (edge for edge in reader.operands if edge.node is each)
    return reader.kind is Kind.MAP and reader.shape == each.shape and all(x.axes == whole(each).axes for x in edges)


def _rows_taken(each: Node) -> Sequence[Range]:
    """Of a slice that keeps every axis, and all of the last."""
    if each.kind is not Kind.VIEW or each.op != "slice":
        return ()
    (movement,), source = moving.movements_of(each), each.operands[0].node
    is_plain = movement.before == source.shape and movement.after == each.shape and movement.axes == whole(source).axes
    return movement.ranges if is_plain and each.shape[-1] == source.shape[-1] else ()


def _sliced(view: View, ranges: Sequence[Range], cone: Sequence[Node]) -> View:
    done: dict[Node, View] = {}
    for each in (x for x in in_order([view.node]) if x in cone):
        if each.kind is Kind.MAP:
            parts = (done.get(x.node) or moving.sliced(x, ranges) for x in operands(whole(each)))
            done[each] = views.apply(each.op, each.number, *parts, in_order=True)
        else:
            (left, right), shape = each.operands, tuple(own.length for own in ranges)
            rows = moving.sliced(whole(left.node), [*ranges[:-1], *moving.whole_ranges(each.over)])
            edges = [left._replace(node=rows.node), right]
            done[each] = whole(node(each.kind, each.op, each.number, shape, edges, each.over))
    return done[view.node]
