"""Brings attention's GEMMs into the form that its kernels take."""

import string
from collections.abc import Collection, Iterable

from kforge.compiler.ir import Edge, Graph, Kind, Node, contractions, views
from kforge.compiler.ir.derivatives import operands
from kforge.compiler.ir.elementwise import call
from kforge.compiler.ir.graph import in_order
from kforge.compiler.ir.terms import number
from kforge.compiler.ir.views import View, whole
from kforge.compiler.schedule.scores import matrices
from kforge.compiler.schedule.scores.matrices import Matrix, Scores
from kforge.compiler.schedule.scores.sweeps import Reader
from kforge_toolchain.task import Task

PASSING = ("copy", "float16", "bfloat16")  # weights are rounded for the tensor cores in any case
_Factors = list[tuple[str, View]]


def with_scores(task: Task, graph: Graph) -> tuple[Graph, Scores]:
    """A graph with no attention is left as it is."""
    summed = matrices.with_gradients_as_sums(task, graph)
    for own in [summed] * (summed is not graph) + [graph]:
        if found := list(matrices.candidates(task, own)):
            changed = _rewritten(own, found, matrices.reader_of(task, own))
            scores = matrices.find(task, changed)
            copies = (each for each in changed.outputs.values() if each.kind is Kind.REDUCE and not each.over)
            if scores.nodes and all(each in scores.sweeps for each in copies):  # which no other kind of kernel takes
                return changed, scores
    return graph, Scores(set(), {})


def _rewritten(graph: Graph, found: Iterable[Matrix], reader: Reader) -> Graph:
    homes = {each: matrix for matrix in found for each in (*matrix.nodes, *matrix.readers)}
    new, inside = dict[Node, Node](), set[Node]()
    for old in graph.nodes:
        each = old.reading(edge._replace(node=new[edge.node]) for edge in old.operands)
        is_inside = old in homes and old in homes[old].nodes
        if old in homes and old.kind is Kind.CONTRACT and is_inside:
            each = _product(each, reader)
        elif old in homes and old.kind is Kind.CONTRACT:
            each = _weighted_sum(each, inside, reader)
        elif old in homes and old.kind is Kind.REDUCE and old.op == "sum":
            each = _in_stages(each)
        new[old] = each
        inside.update([each] * is_inside)
    return graph.rebuilt(new)


def _product(gemm: Node, reader: Reader) -> Node:
    (left, own), (right, others) = (_operand(edge, gemm, len(gemm.shape), reader) for edge in gemm.operands)
    return _scaled(whole(gemm.reading([left, right])), own + others).node


def _operand(edge: Edge, gemm: Node, along: int, reader: Reader) -> tuple[Edge, _Factors]:
    """Without a scale, if the rest is in memory; or a transposed copy, if the head is not the innermost axis."""
    view = View(edge.node, gemm.loops, edge.axes)
    scaled = operands(view)[0] if edge.node.op == "copy" else view
    if scaled.node.kind is Kind.MAP and scaled.node.op in ("multiply", "divide"):
        parts = operands(scaled)
        for values, scale in (parts, parts[::-1])[: 1 + (scaled.node.op == "multiply")]:
            is_stored = values.node.kind in (Kind.INPUT, Kind.VIEW) and reader.has_own_type(values.node)
            if is_stored and values.axes == scaled.axes and not scale.axes:
                plain = edge._replace(node=values.node if scaled is view else views.copy(values, edge.axes).node)
                if reader.has_whole_rows(plain, gemm, along):
                    return plain, [(scaled.node.op, scale)]
    if reader.has_whole_rows(edge, gemm, along):
        return edge, []
    order = [*(axis for axis in edge.axes if axis != along), along]
    return Edge(views.copy(view, order).node, tuple(order)), []


def _scaled(result: View, factors: _Factors) -> View:
    for op, factor in factors:
        result = call(op, result, factor._replace(shape=result.shape))
    return result


def _in_stages(each: Node) -> Node:
    """A sum over rows and batches, as the gradient of a bias for each key is, goes over the rows first."""
    (edge,) = each.operands
    over = range(len(each.shape), len(each.loops))
    if len(over) <= 1 or edge.axes[-1] in over or edge.axes[-2] not in over:
        return each
    by_rows = views.at_once("sum", View(edge.node, each.loops, edge.axes), edge.axes[-2:-1])
    total = views.at_once("sum", by_rows, over)
    return total.node if total.axes == whole(each).axes else each


def _weighted_sum(gemm: Node, matrix: Collection[Node], reader: Reader) -> Node:
    """With the weights on the left, and a softmax's division after the GEMM, where the row's sum is known."""
    left, right = sorted(gemm.operands, key=lambda edge: edge.node not in matrix)
    (along,) = set(right.axes) - set(left.axes)
    right, scales = _operand(right, gemm, along, reader)
    weights, factors = _unnormalized(View(left.node, gemm.loops, left.axes), len(gemm.shape), matrix)
    if left == gemm.operands[0] and not factors:
        return _scaled(whole(gemm.reading([left, right])), scales).node

    def labels(axes: Iterable[int]) -> str:
        return "".join(string.ascii_letters[axis] for axis in axes)

    order = [*(axis for axis in range(len(gemm.shape)) if axis != along), along]
    spec = f"{labels(weights.axes)},{labels(right.axes)}->{labels(order)}"
    result = contractions.einsum(spec, whole(weights.node), whole(right.node))
    result = _scaled(views.arrange(result, [order.index(axis) for axis in range(len(order))]), factors + scales)
    return result.node if result.axes == whole(gemm).axes else views.copy(result, whole(gemm).axes).node


def _unnormalized(weights: View, rank: int, matrix: Collection[Node]) -> tuple[View, _Factors]:
    """Without the factors that come of a row's sums. What is left must be shifted by a maximum, to stay in range."""

    def reduces(view: View, op: str) -> bool:
        inner = in_order([view.node], lambda each: each.operands if each.kind is Kind.MAP else ())
        return any(x.kind is Kind.REDUCE and x.op == op and x.operands[0].node in matrix for x in inner)

    def split(view: View) -> tuple[View, _Factors]:
        op, parts = view.node.op, operands(view) if view.node.kind is Kind.MAP else []
        inside = [at for at, part in enumerate(parts) if part.node in matrix]
        if len(inside) != 1:
            return view, []
        (at,) = inside
        scales = op == "multiply" or (op == "divide" and at == 0)
        if not (scales or op in PASSING or (op == "where" and at and parts[3 - at].node is number(0).node)):
            return view, []
        rest, factors = split(parts[at])
        if scales and max(parts[1 - at].axes, default=rank) < rank and reduces(parts[1 - at], "sum"):
            return rest, [*factors, (op, parts[1 - at])]
        if not factors:
            return view, []
        return rest if op in PASSING else call(op, *parts[:at], rest, *parts[at + 1 :]), factors

    rest, factors = split(weights)
    return (rest, factors) if factors and reduces(rest, "max") and not reduces(rest, "sum") else (weights, [])
