"""Rewrites that rest on a GEMM's linearity: factors move across it, and GEMMs that are added are brought together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from kforge.compiler.ir import Edge, Graph, Kind, Node, Number
from kforge.compiler.ir.graph import in_order, node, readers_of
from kforge.compiler.ir.sizes import count
from kforge.compiler.schedule.aliases import count_batch_axes
from kforge_toolchain.task import DType, Task

_SMALL = 4  # times fewer elements than the result has: to write such an operand again costs little
_FLOAT16_FACTORS = 1 / 8, 1  # others could take a small operand out of float16's range
_FEW_ROWS, _FEW_COLUMNS = 32, 64  # an epilogue takes statistics of more rows, and of no fewer columns
_Steps = list[tuple[str, list[Edge]]]  # operations, and the factors that each takes


class Rewritten(NamedTuple):
    """Each of the `totals` is stored in the place of its GEMMs, and the `factors` are stored too.

    An operand that is `weighted` is what is left of a norm whose statistic has moved past the GEMMs that read it.
    """

    graph: Graph
    totals: dict[Node, list[Node]]
    factors: set[Node]
    weighted: set[Node]


def rewritten(task: Task, graph: Graph) -> Rewritten:
    done = _Rewriter(task, graph)
    return Rewritten(done.graph, done.totals, done.factors, done.weighted)


class _Rewriter:
    def __init__(self, task: Task, graph: Graph) -> None:
        self._task, self.graph = task, graph
        self.totals: dict[Node, list[Node]] = {}
        self.factors: set[Node] = set()
        self.weighted: set[Node] = set()
        for rule in (self._narrowed, self._hoisted, self._past_weights, self._summed):
            self._apply(rule)

    def _apply(self, rule: Callable[[Node, Mapping[Node, Node]], Node | None]) -> None:
        """The rule sees each node of the graph as it was, and has the new nodes for those before it."""
        graph, new = self.graph, dict[Node, Node]()
        self._readers, self._outputs = readers_of(graph.nodes), {each: name for name, each in graph.outputs.items()}
        totals, factors = dict(self.totals), set(self.factors)
        for each in graph.nodes:
            new[each] = rule(each, new) or each.reading(_renewed(edge, new) for edge in each.operands)
        outputs = {name: new[each] for name, each in graph.outputs.items()}
        if outputs == graph.outputs:
            return
        if len(set(outputs.values())) < len(outputs):  # each needs a node of its own
            self.totals, self.factors = totals, factors
            return
        # A factor comes before its GEMM, whose epilogue reads it
        early = {new.get(each, each) for each in self.factors}
        nodes = in_order(outputs.values(), lambda each: sorted(each.operands, key=lambda edge: edge.node not in early))
        kept, names = set(nodes), {new[each]: name for each, name in graph.names.items()}
        names |= {each: name for name, each in outputs.items()}
        self.graph = Graph(nodes, outputs, {each: name for each, name in names.items() if each in kept})
        self.totals = {
            new.get(total, total): [new.get(each, each) for each in gemms]
            for total, gemms in self.totals.items()
            if new.get(total, total) in kept
        }
        self.factors = early & kept
        self.weighted = {new.get(each, each) for each in self.weighted} & kept

    # ---- Operands in float32

    def _narrowed(self, gemm: Node, new: Mapping[Node, Node]) -> Node | None:
        """A float32 output is rounded for a GEMM, as any other computed operand is."""
        dtype, dtypes = self._task.dtype, {tensor.name: tensor.dtype for tensor in self._task.outputs}
        if gemm.kind is not Kind.CONTRACT or dtype.size != 2:
            return None

        def narrowed(edge: Edge) -> Edge:
            own = new[edge.node]
            is_wide = edge.node in self._outputs and dtypes[self._outputs[edge.node]] is DType.FLOAT32
            return edge._replace(node=_map(dtype.value, own, _whole(own)) if is_wide else own)

        return gemm.reading(map(narrowed, gemm.operands))

    # ---- Factors that leave an operand

    def _hoisted(self, gemm: Node, new: Mapping[Node, Node]) -> Node | None:
        """`(s * x) @ w` becomes `s * (x @ w)` where `x` is in memory, and no kernel then has to write `s * x`."""
        if not _is_plain_gemm(gemm):
            return None
        edges, steps = [], _Steps()
        for edge in gemm.operands:
            users = [(reader, own) for reader in self._readers[edge.node] for own in reader.operands]
            is_free = all(self._peeled(reader, own) for reader, own in users if own.node is edge.node)
            inner, own_steps = (is_free and self._peeled(gemm, edge)) or (edge.node, [])
            edges.append(edge._replace(node=new[inner]))
            steps += own_steps
        return self._scaled(gemm.reading(edges), steps, new) if steps else None

    def _scaled(self, bare: Node, steps: _Steps, new: Mapping[Node, Node]) -> Node:
        result = bare
        for op, factors in steps:
            factors = [_renewed(each, new) for each in factors]
            self.factors.update(each.node for each in factors if each.node.is_data)
            result = _map(op, result, _whole(result), *factors)
        self.totals[result] = [bare]
        return result

    def _peeled(self, gemm: Node, edge: Edge) -> tuple[Node, _Steps] | None:
        """What is in memory of an operand, and the operations on that, with their factors along the GEMM's loops."""
        if not _is_plain_gemm(gemm) or self._is_term(gemm):
            return None
        each, steps = edge.node, _Steps()
        while each not in self._outputs and (each is edge.node or len(self._readers[each]) == 1):
            for scaled, factors in _scalings(each):
                moved = [Edge(x.node, tuple(edge.axes[axis] for axis in x.axes)) for x in factors]
                if all(axis < len(gemm.shape) for x in moved for axis in x.axes):
                    each, steps = scaled, [(each.op, moved), *steps]
                    break
            else:
                break
        is_input = each.kind is Kind.INPUT and each.storage is self._task.dtype and not self._task.writes(each.op)
        is_operand = each.kind is not Kind.INPUT and any(x.kind is Kind.CONTRACT for x in self._readers[each])
        return (each, steps) if steps and (is_input or (is_operand and each not in self._outputs)) else None

    def _past_weights(self, gemm: Node, new: Mapping[Node, Node]) -> Node | None:
        """`(x * s * g) @ w` becomes `s * ((x * g) @ w)`, where `s` is a statistic of a GEMM's result `x`: an RMS norm.

        The row kernel then stores `x * g` and `s`, at no more cost, and that GEMM's epilogue can do so in its place. In
        float16, `x * g` could leave the range.
        """
        if not _is_plain_gemm(gemm) or self._task.dtype is DType.FLOAT16:
            return None
        left, right = gemm.operands
        users = self._readers[left.node]
        is_free = all(
            _is_plain_gemm(x) and x.operands[0] == left and x.operands[1].node is not left.node and not self._is_term(x)
            for x in users
        )
        rank, shape = len(gemm.shape) - 1, left.node.shape
        if not is_free or left.axes != (*range(rank), rank + 1):
            return None
        each, outer, inner = left.node, _Steps(), _Steps()
        while each not in self._outputs and (each is left.node or len(self._readers[each]) == 1):
            if each.op == self._task.dtype.value and each.operands == (_whole(each.operands[0].node),):
                each = each.operands[0].node  # it is rounded as it is stored
                continue
            scaled, factors = next(_scalings(each), (each, []))
            axes = {axis for x in factors for axis in x.axes}
            if scaled is each or (rank in axes and len(axes) > 1):
                break
            (inner if rank in axes else outer).insert(0, (each.op, factors))
            each = scaled
        statistics = (x for x in in_order(edge.node for _, own in outer for edge in own) if x.kind is Kind.REDUCE)
        is_norm = any(x.loops == shape and each in _maps_before(x.operands[0].node) for x in statistics)
        extents = ((count(shape[:-1]).at(x), shape[-1].at(x)) for x in self._task.shapes.values())
        is_large = all(rows > _FEW_ROWS and columns >= _FEW_COLUMNS for rows, columns in extents)
        if not (inner and is_norm and is_large and any(map(_is_plain_gemm, _maps_before(each)))):
            return None
        weighted = new[each]
        for op, factors in inner:
            weighted = _map(op, each, _whole(weighted), *(_renewed(x, new) for x in factors))
        self.weighted.add(weighted)
        return self._scaled(gemm.reading([left._replace(node=weighted), _renewed(right, new)]), outer, new)

    # ---- Sums of GEMMs

    def _summed(self, top: Node, new: Mapping[Node, Node]) -> Node | None:
        """The GEMMs of a sum are added first, each without a factor and laid out as the longest is, where it can be."""
        if not _is_addition(top) or self._sum_above(top):
            return None
        addends = list(self._addends(top))
        terms = {at: term for at, edge in enumerate(addends) if (term := self._term(top, edge, new))}
        if len(terms) < 2:
            return None
        sizes = next(iter(self._task.shapes.values()))
        longest = max(terms.values(), key=lambda each: count(each.over).at(sizes))
        gemms = [self._laid_out_as(longest, each) for each in terms.values()]
        total = reduce(lambda a, b: _map("add", top, _whole(a), _whole(b)), gemms)
        self.totals[total] = gemms
        others = (_renewed(edge, new) for at, edge in enumerate(addends) if at not in terms)
        return reduce(lambda a, b: _map("add", top, _whole(a), b), others, total)

    def _sum_above(self, each: Node) -> Node | None:
        """The addition that alone reads it, element for element."""
        readers = self._readers[each]
        is_own = len(readers) == 1 and each not in self._outputs and _is_addition(readers[0])
        return readers[0] if is_own and readers[0].shape == each.shape and _whole(each) in readers[0].operands else None

    def _addends(self, top: Node) -> Iterator[Edge]:
        pending = list(top.operands[::-1])
        while pending:
            edge = pending.pop()
            if _is_addition(edge.node) and self._sum_above(edge.node):
                pending += edge.node.operands[::-1]
            else:
                yield edge

    def _is_term(self, gemm: Node) -> bool:
        """Of a sum with another GEMM."""
        top = gemm
        while above := self._sum_above(top):
            top = above
        return top is not gemm and sum(_is_plain_gemm(edge.node) for edge in self._addends(top)) > 1

    def _term(self, top: Node, edge: Edge, new: Mapping[Node, Node]) -> Node | None:
        """An addend as a bare GEMM. Its factor goes into a small operand, as in a low-rank adapter."""
        if not self._sum_above(edge.node):
            return None
        if _is_plain_gemm(edge.node):
            return new[edge.node]
        for gemm, factors in _scalings(edge.node):
            if not _is_plain_gemm(gemm) or len(self._readers[gemm]) > 1 or gemm in self._outputs:
                continue
            edges = list(new[gemm].operands)
            for at in sorted(range(2), key=lambda at: edges[at].node.kind is Kind.INPUT):  # an epilogue can write it
                own = edges[at]
                takes = all(axis in own.axes for x in factors for axis in x.axes)
                if takes and self._is_small(own.node, top) and self._keeps_range(edge.node.op, factors):
                    moved = (Edge(new[x.node], tuple(map(own.axes.index, x.axes))) for x in factors)
                    edges[at] = own._replace(node=_map(edge.node.op, own.node, _whole(own.node), *moved))
                    return new[gemm].reading(edges)
        return None

    def _laid_out_as(self, model: Node, gemm: Node) -> Node:
        edges = []
        for own, wanted in zip(gemm.operands, model.operands, strict=True):
            if own.axes == wanted.axes[::-1] and len(own.axes) == 2 and self._is_small(own.node, gemm):
                turned = node(Kind.MAP, "copy", Number.FLOAT, own.node.shape[::-1], [Edge(own.node, (1, 0))])
                edges.append(Edge(turned, wanted.axes))
            else:
                edges.append(own)
        return gemm.reading(edges)

    def _is_small(self, operand: Node, result: Node) -> bool:
        """And of a type that a copy in the task's would hold."""
        is_wide = operand.kind is Kind.INPUT and operand.storage is not self._task.dtype
        counts = ((count(operand.shape).at(x), count(result.shape).at(x)) for x in self._task.shapes.values())
        return not is_wide and all(_SMALL * own <= whole for own, whole in counts)

    def _keeps_range(self, op: str, factors: Sequence[Edge]) -> bool:
        if self._task.dtype is not DType.FLOAT16 or not factors:
            return True
        value, (least, most) = factors[0].node.value, _FLOAT16_FACTORS
        if factors[0].node.kind is not Kind.CONSTANT or not isinstance(value, float) or not value:
            return False
        return least <= (abs(value) if op == "multiply" else 1 / abs(value)) <= most


def _scalings(each: Node) -> Iterator[tuple[Node, list[Edge]]]:
    """Each way to read it as a value of its own shape, times or over a factor, or negated."""
    if each.kind is Kind.MAP and each.number is Number.FLOAT and each.op in ("multiply", "divide", "negative"):
        for first, *rest in (each.operands, each.operands[::-1])[: 2 if each.op == "multiply" else 1]:
            if first == _whole(first.node) and first.node.shape == each.shape:
                yield first.node, rest


def _maps_before(top: Node) -> tuple[Node, ...]:
    """It, and what it is computed from element for element."""

    def alike(each: Node) -> Iterator[Edge]:
        edges = each.operands if each.kind is Kind.MAP else ()
        return (edge for edge in edges if edge.node.shape == top.shape and edge == _whole(edge.node))

    return in_order([top], alike)


def _is_plain_gemm(each: Node) -> bool:
    return each.kind is Kind.CONTRACT and not count_batch_axes(each)


def _is_addition(each: Node) -> bool:
    return each.kind is Kind.MAP and each.op == "add" and each.number is Number.FLOAT


def _whole(each: Node) -> Edge:
    return Edge(each, tuple(range(len(each.shape))))


def _renewed(edge: Edge, new: Mapping[Node, Node]) -> Edge:
    return edge._replace(node=new[edge.node])


def _map(op: str, like: Node, *operands: Edge) -> Node:
    return node(Kind.MAP, op, Number.FLOAT, like.shape, operands)
