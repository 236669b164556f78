"""Turns a flipped or shifted view of a scan into a reverse or exclusive scan, so that no copy follows the scan."""

from collections.abc import Iterable

from kforge.compiler.ir import lowering
from kforge.compiler.ir.graph import Kind, Node, Sweep, in_order, node, readers_of
from kforge.compiler.ir.movements import loops
from kforge.compiler.ir.scans import sweep_of


def directed(roots: Iterable[Node]) -> dict[Node, Node]:
    """For the roots of a lowered graph and all that they read, a node of the same shape and values."""
    roots = list(roots)
    nodes, new = in_order(roots), dict[Node, Node]()
    readers = readers_of(nodes)
    for old in nodes:
        each = old.reading(edge._replace(node=new[edge.node]) for edge in old.operands)
        is_alone = old.source and old.source not in roots and len(readers[old.source]) == 1
        new[old] = (_as_scan(each) if is_alone and each.kind is Kind.VIEW else None) or each
    if all(each is old for old, each in new.items()):
        return new
    again = directed(new[root] for root in roots)  # a flip may have moved on to an earlier scan
    return {old: again[each] for old, each in new.items() if each in again}


def _as_scan(view: Node) -> Node | None:
    edge, shape, own = view.operands[0], view.shape, loops(view.shape)
    source = edge.node
    if source.kind is not Kind.SCAN or len(source.shape) != len(shape):
        return None
    old = sweep_of(source)
    axis, length = old.axis, shape[old.axis].expr
    if any((edge.indices[at], source.shape[at]) != (own[at], shape[at]) for at in range(len(own)) if at != axis):
        return None
    for reverse in (False, True):
        steps = length - 1 - own[axis] if reverse else own[axis]  # that the new scan has taken
        first = source.shape[axis].expr - 1 - steps if old.reverse else steps
        for lag in range(2 - old.exclusive):
            if edge.indices[axis] == first + (lag if old.reverse else -lag):
                at = [*own[:axis], first, *own[axis + 1 :]]
                terms = (lowering.read_at(x.node, [at[loop] for loop in x.axes], shape) for x in source.operands)
                sweep = Sweep(axis, reverse, old.exclusive or bool(lag))
                edges = [each.edge(range(len(shape))) for each in terms]
                return lowering.masked(node(Kind.SCAN, source.op, source.number, shape, edges, value=sweep), edge.mask)
    return None
