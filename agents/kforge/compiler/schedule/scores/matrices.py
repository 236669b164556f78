"""Finds the matrices of scores that need not be stored. It goes by the graph's structure, and knows no formula."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kforge.compiler.ir import Edge, Graph, Kind, Node, Number, Size
from kforge.compiler.ir.graph import in_order, node, readers_of
from kforge.compiler.ir.sizes import count
from kforge.compiler.schedule.aliases import count_batch_axes
from kforge.compiler.schedule.scores.sweeps import Reader, Sweep
from kforge_toolchain.task import Sizes, Task

WIDEST_HEAD = 256
_MLP_RATIO = 8  # an MLP's hidden layer is seldom so many times its width
_MOST_NODES = 128  # each kernel computes them all again


class Matrix(NamedTuple):
    """`nodes` are short GEMMs and all the elementwise work on their results. Only the `readers` read them."""

    nodes: set[Node]
    readers: list[Node]

    @property
    def products(self) -> list[Node]:
        return [each for each in self.nodes if each.kind is Kind.CONTRACT]


class Scores(NamedTuple):
    """The `nodes` of all such matrices, and the sweep that computes each of their readers."""

    nodes: set[Node]
    sweeps: dict[Node, Sweep]

    @property
    def sources(self) -> set[Node]:
        """What the sweeps' GEMMs read from memory."""
        return {each.source for sweep in self.sweeps.values() for each in sweep.operands}

    def transposed(self, nodes: Iterable[Node]) -> set[Node]:
        """What those nodes copy of a sweep's results. Its epilogue can store that in their order."""
        copied = (each.operands[0].node for each in nodes if each.kind is Kind.MAP and each.op == "copy")
        return {
            each
            for each in copied
            if each.kind is Kind.MAP
            and any(x.node in self.sweeps and x.node.shape == each.shape for x in each.operands)
        }

    def has(self, each: Node) -> bool:
        return each in self.nodes or each in self.sweeps

    def products(self, anchors: Sequence[Node]) -> set[Node]:
        """The GEMMs that a kernel with these anchors computes on the way."""
        return {x.place.node for each in anchors if each in self.sweeps for x in self.sweeps[each].products}


def reader_of(task: Task, graph: Graph) -> Reader:
    inputs = {each: each.op for each in graph.nodes if each.kind is Kind.INPUT}
    return Reader(task, inputs | {each: name for name, each in graph.outputs.items()})


def find(task: Task, graph: Graph) -> Scores:
    found, reader = Scores(set(), {}), reader_of(task, graph)
    for matrix in candidates(task, graph):
        sweeps = {each: sweep for each in matrix.readers if (sweep := reader.sweep(each, matrix.nodes))}
        if len(sweeps) == len(matrix.readers):
            found.nodes.update(matrix.nodes)
            found.sweeps.update(sweeps)
    return found


def with_gradients_as_sums(task: Task, graph: Graph) -> Graph:
    """The gradient of a bias that no batches share is one of the scores' own nodes. As a sum over no axis, it is a
    reader like that of a shared bias, and the only matrix in memory.
    """
    matrices = _matrices(task, graph, readers_of(graph.nodes))
    inside = {each for matrix in matrices if len(matrix.products) > 1 for each in matrix.nodes}
    sums = {
        name: node(Kind.REDUCE, "sum", each.number, each.shape, [Edge(each, tuple(range(len(each.shape))))])
        for name, each in graph.outputs.items()
        if each in inside and each.number is Number.FLOAT
    }
    outputs, names = {**graph.outputs, **sums}, {**graph.names, **{each: name for name, each in sums.items()}}
    return Graph(in_order(outputs.values()), outputs, names) if sums else graph


def candidates(task: Task, graph: Graph) -> Iterator[Matrix]:
    """Those that look like attention's. Where one would be made from another, the larger has its way."""
    readers, outputs, taken = readers_of(graph.nodes), set(graph.outputs.values()), set[Node]()
    sizes = next(iter(task.shapes.values()))
    matrices = (x for x in _matrices(task, graph, readers) if x.nodes.isdisjoint(outputs) and _attends(task, x))
    for matrix in sorted(matrices, key=lambda each: -count(each.products[0].shape).at(sizes)):
        if taken.isdisjoint(own := {*matrix.nodes, *matrix.readers}):
            taken |= own
            yield matrix


def _matrices(task: Task, graph: Graph, readers: Mapping[Node, Sequence[Node]]) -> Iterator[Matrix]:
    homes: dict[Node, set[Node]] = {}
    for each in graph.nodes:
        if each.kind is Kind.CONTRACT and len(each.over) == 1 and _is_head(task, each, -1):
            homes[each] = {each}
        elif each.kind is Kind.MAP:
            joined = [homes[x.node] for x in each.operands if x.node in homes and len(x.axes) == len(each.shape)]
            if joined:
                home = max(joined, key=len)
                for other in (other for other in [*joined, {each}] if other is not home):
                    home |= other
                    homes |= dict.fromkeys(other, home)
    order = {each: at for at, each in enumerate(graph.nodes)}
    for nodes in {id(home): home for home in homes.values() if len(home) <= _MOST_NODES}.values():
        outside = {x for each in nodes for x in readers[each] if x not in nodes or x.kind is Kind.CONTRACT}
        if outside.isdisjoint(nodes):
            yield Matrix(nodes, sorted(outside, key=order.__getitem__))


def _is_head(task: Task, gemm: Node, loop: int) -> bool:
    return all(gemm.loops[loop].at(sizes) <= WIDEST_HEAD for sizes in task.shapes.values())


def _attends(task: Task, matrix: Matrix) -> bool:
    """A GEMM, elementwise work and a GEMM are also an MLP or a classifier, which have better kernels.

    So it takes a softmax with batches, or with values of its own to weigh; or else batches of matrices that are long,
    or whose elements depend on both their positions, as under a causal mask.
    """
    gemms = [each for each in matrix.readers if each.kind is Kind.CONTRACT]
    if not gemms or all(each.op == "copy" for each in matrix.nodes if each.kind is Kind.MAP):
        return False
    heads = [each.loops[-1] for each in matrix.products]
    for gemm in gemms:
        values = next((edge for edge in gemm.operands if edge.node not in matrix.nodes), None)
        own = set(values.axes if values else ()) - {x for edge in gemm.operands if edge != values for x in edge.axes}
        if len(own) != 1 or not _is_head(task, gemm, min(own)):
            return False
        heads.append(gemm.loops[min(own)])
    has_batches = all(map(count_batch_axes, matrix.products))
    if not any(map(_is_shifted_exp, matrix.nodes)):
        is_long = any(_is_long(matrix, heads, sizes) for sizes in task.shapes.values())
        return has_batches and (is_long or _has_positions(matrix))
    operands = {edge.node for each in matrix.products + gemms for edge in each.operands} - matrix.nodes
    return has_batches or len(operands) > 2


def _is_long(matrix: Matrix, heads: Sequence[Size], sizes: Sizes) -> bool:
    """Whether storing it would cost more than its GEMMs do, and far more than reading their operands."""
    width = max(each.at(sizes) for each in heads)
    sides = (
        count(gemm.loops[axis] for axis in own.axes if axis not in other.axes).at(sizes)
        for gemm in matrix.products
        for own, other in itertools.permutations(gemm.operands)
    )
    return width <= WIDEST_HEAD // 2 and min(sides) >= _MLP_RATIO * width


def _has_positions(matrix: Matrix) -> bool:
    """Whether it takes in a value that is made of two positions, and of no data."""
    inner = in_order(matrix.nodes, lambda each: each.operands if each.kind is Kind.MAP else ())
    pairs = (each for each in inner if len(each.shape) == 2 and not each.is_data)
    return any(x.kind is Kind.IOTA for each in pairs for x in in_order([each]))


def _is_shifted_exp(each: Node) -> bool:
    """As a softmax's, whether the maximum is computed or was saved."""
    inner = each.operands[0].node
    return each.op == "exp" and inner.op == "subtract" and len(inner.operands[-1].axes) == len(each.shape) - 1
