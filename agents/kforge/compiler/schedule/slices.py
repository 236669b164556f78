"""Slices of weights and of GEMMs' results, such as a fused QKV projection has, without a copy of either."""

from functools import reduce

from kforge.compiler.ir import Graph, Kind, Node, Size
from kforge.compiler.ir.graph import node, readers_of
from kforge.compiler.ir.lowering import cut
from kforge.compiler.ir.movements import loops
from kforge.compiler.ir.sizes import ZERO, written
from kforge_toolchain.task import Task

__all__ = ["can_point_into", "cut", "narrowed", "start_of"]
_MOST_PIECES = 4


def start_of(each: Node, axis: int) -> Size | None:
    """Where it begins, if it is a run of neighbours along `axis` of its source, and all of the other axes."""
    if each.kind is not Kind.VIEW or (edge := each.operands[0]).mask or len(edge.indices) != len(each.shape):
        return None
    starts = [index - own for index, own in zip(edge.indices, loops(each.shape), strict=True)]
    others = (at for at in range(len(starts)) if at != axis)
    is_whole = all(starts[at] == ZERO.expr and each.shape[at] == edge.node.shape[at] for at in others)
    return written(starts[axis]) if is_whole and not starts[axis].loops else None


def can_point_into(task: Task, each: Node) -> bool:
    """Whether a pointer to one of its rows will do for an operand: they never change, and are aligned when timed."""
    tensor = next((tensor for tensor in task.inputs if each.kind is Kind.INPUT and tensor.name == each.op), None)
    if tensor is None or tensor.dtype is not task.dtype or task.writes(tensor.name) or len(each.shape) != 2:
        return False
    return all(each.shape[1].at(sizes) % 8 == 0 for sizes in task.shapes.values())


def narrowed(task: Task, graph: Graph) -> Graph:
    """Turns slices of a GEMM into GEMMs of slices of its weights, so that each can have an epilogue.

    Slices that meet in elementwise work stay as they are: one of them would have to wait in memory for the others.
    """
    pieces = _pieces(task, graph)
    if not pieces:
        return graph
    new: dict[Node, Node] = {}
    for each in graph.nodes:
        model = each.operands[0].node if each in pieces else each
        edges = [edge._replace(node=new[edge.node]) for edge in model.operands]
        if each in pieces:
            edges[1] = edges[1]._replace(node=cut(edges[1].node, 0, pieces[each], each.shape[-1]))
        new[each] = node(model.kind, model.op, model.number, each.shape, edges, model.over, model.value, model.storage)
    return graph.rebuilt(new)


def _pieces(task: Task, graph: Graph) -> dict[Node, Size]:
    """The slices to be narrowed, and the first column of each."""
    made_of: dict[Node, set[Node]] = {}  # views of GEMMs that reach a value through maps alone; one stands for several
    meeting: set[Node] = set()
    for each in graph.nodes:
        found = set[Node]().union(*(made_of[edge.node] for edge in each.operands if each.kind is Kind.MAP))
        if len(found) > 1:
            meeting |= found
            found = {found.pop()}
        made_of[each] = {each} if each.source and each.source.kind is Kind.CONTRACT else found

    pieces, all_readers = dict[Node, Size](), readers_of(graph.nodes)
    for gemm in (each for each in graph.nodes if each.kind is Kind.CONTRACT and each not in graph.outputs.values()):
        weights, last, readers = gemm.operands[1], len(gemm.shape) - 1, all_readers[gemm]
        starts = {each: start for each in readers if each not in meeting and (start := start_of(each, last))}
        if (
            weights.axes[0] == last
            and can_point_into(task, weights.node)
            and len(starts) == len(readers) <= _MOST_PIECES
        ):
            columns = reduce(lambda total, each: total + each.shape[-1], readers, ZERO)
            pieces |= starts if columns.never_above(gemm.shape[-1]) else {}
    return pieces
