"""Finds logits that need never be whole: a wide GEMM, a softmax along its rows, and the GEMMs that read what follows.

Those kernels then run in a loop over chunks of rows, as for a linear layer with cross entropy and both its gradients.
Nothing is computed twice. What adds up all rows, such as the weights' gradient, is summed from chunk to chunk.
"""

import math
from dataclasses import dataclass
from enum import IntEnum

from kforge.compiler.ir import Edge, Graph, Kind, Node, Number, Size, views
from kforge.compiler.ir.graph import readers_of
from kforge.compiler.ir.movements import loops
from kforge.compiler.ir.sizes import Shape, count
from kforge.compiler.schedule.aliases import count_batch_axes
from kforge_toolchain.task import DType, Task

# Narrower rows suit other row kernels, and a smaller matrix stays in L2.
LEAST_COLUMNS, LEAST_BYTES = 4096, 64 << 20
# Each chunk reads and writes the float32 sums once more, so chunks are few.
CHUNK_BYTES, TILE_ROWS = 512 << 20, 128
_PICKED_COLUMNS = 512  # with fewer, storing all costs less than a kernel for the picks
_PITCH = 64  # elements, as in chunked/chunk.cuh


class Side(IntEnum):
    BEFORE = 0
    INSIDE = 1
    AFTER = 2


@dataclass(frozen=True)
class Chunks:
    """The loop. A chunk has up to `most_rows` rows of `logits`, and one kernel computes all that is `by_rows` from it.

    Of the values that it makes, the `gemms` read some, and keep their rows. The `sums` add up others over all rows.
    """

    logits: Node
    by_rows: frozenset[Node]
    gemms: tuple[Node, ...]
    sums: tuple[Node, ...]
    later: frozenset[Node]
    most_rows: Size

    @property
    def rows(self) -> Size:
        return count(self.logits.shape[:-1])

    @property
    def pitch(self) -> Size:
        """From row to row of a chunk. It is padded, so that TMA and vectors take rows of any length."""
        return _pitch(self.logits)

    @property
    def extent(self) -> Shape:
        return self.rows.combine("min", self.most_rows), self.pitch

    @property
    def cuts(self) -> set[Node]:
        """What must reach memory within the loop, since the logits are gone after it."""
        read = {edge.node for each in (*self.gemms, *self.sums) for edge in each.operands}
        return {each for each in self.by_rows if each.source or each in read}

    def holds(self, each: Node) -> bool:
        """Whether only a chunk of it is ever in memory."""
        return each is self.logits or (each in self.by_rows and each.shape == self.logits.shape)

    def side(self, each: Node) -> Side:
        if each is self.logits or each in self.by_rows or each in self.gemms or each in self.sums:
            return Side.INSIDE
        return Side.AFTER if each in self.later else Side.BEFORE


def chunked(task: Task, graph: Graph) -> tuple[Graph, Chunks | None]:
    """With a loop, the graph has its nodes side by side, and no narrow output holds one of its sums."""
    if not (found := _find(task, graph)):
        return graph, None
    narrow = {each.name for each in task.outputs if each.dtype is not DType.FLOAT32}
    copies = {
        name: views.copy(views.whole(each), range(len(each.shape)), name).node
        for name, each in graph.outputs.items()
        if name in narrow and each in found.sums
    }
    if copies:
        names = {graph.outputs[name]: f"{name}_sum" for name in copies} | {x: name for name, x in copies.items()}
        whole = Graph((*graph.nodes, *copies.values()), {**graph.outputs, **copies}, {**graph.names, **names})
        return chunked(task, whole)
    readers = {*found.gemms, *found.sums}
    nodes = sorted(graph.nodes, key=lambda each: (found.side(each), each in readers))
    return Graph(tuple(nodes), graph.outputs, graph.names), found


def _find(task: Task, graph: Graph) -> Chunks | None:
    """A tensor that is updated in place might still be read by a later chunk."""
    if any(task.writes(tensor.name) for tensor in task.inputs):
        return None
    return next(filter(None, (_loop(task, graph, each) for each in graph.nodes if is_wide(task, each))), None)


def is_wide(task: Task, each: Node) -> bool:
    """Whether it is a GEMM whose result is worth making in chunks."""
    if each.kind is not Kind.CONTRACT or count_batch_axes(each) or not _has_rows_first(each, each.operands[0]):
        return False
    return any(
        each.shape[-1].at(sizes) >= LEAST_COLUMNS and count(each.shape).at(sizes) * task.dtype.size >= LEAST_BYTES
        for sizes in task.shapes.values()
    )


def _has_rows_first(gemm: Node, left: Edge) -> bool:
    rows = len(gemm.shape) - 1
    return left.axes[:rows] == tuple(range(rows))


def _loop(task: Task, graph: Graph, logits: Node) -> Chunks | None:
    wide, narrow, later = {logits}, set[Node](), set[Node]()
    gemms, sums = list[Node](), list[Node]()
    for each in graph.nodes:
        reached = [x for x in each.operands if x.node in wide or x.node in narrow or x.node in later]
        is_early = all(x.node not in later for x in reached)
        in_place = is_early and each.kind is Kind.MAP and all(_is_in_place(x) for x in reached)
        if not reached:
            continue
        if in_place and each.shape in (logits.shape, logits.shape[:-1]):
            (wide if each.shape == logits.shape else narrow).add(each)
        elif not any(x.node in wide for x in reached):
            later.add(each)
        elif len(reached) > 1:
            return None
        elif is_along_rows(each) or (is_pick(each) and each.source is logits):
            narrow.add(each)
        elif _keeps_rows(each, reached[0]) or _adds_rows(each, reached[0]):
            (gemms if _keeps_rows(each, reached[0]) else sums).append(each)
            later.add(each)
        else:
            return None

    # A sum stays in float32, which no later GEMM takes on its tensor cores
    readers, outputs = readers_of(graph.nodes), set(graph.outputs.values())
    is_operand = any(x.kind is Kind.CONTRACT or x.source for each in sums for x in readers[each])
    is_softmax = any(each.kind is Kind.REDUCE and each.op == "max" for each in narrow)
    if is_operand or not is_softmax or wide & outputs or not any(x.kind is Kind.CONTRACT for x in (*gemms, *sums)):
        return None
    if any(logits is edge.node for each in (*gemms, *sums) for edge in each.operands):
        return None
    by_rows = frozenset((wide | narrow) - {logits})
    return Chunks(logits, by_rows, tuple(gemms), tuple(sums), frozenset(later), _most_rows(task, logits))


def _is_in_place(edge: Edge) -> bool:
    return edge.axes == tuple(range(len(edge.node.shape)))


def is_along_rows(each: Node) -> bool:
    """Whether it reduces the last axis of its operand, and keeps the others as they lie."""
    return each.kind is Kind.REDUCE and len(each.over) == 1 and bool(each.shape) and _is_in_place(each.operands[0])


def is_pick(each: Node) -> bool:
    """Whether it takes one element of each row, as `logits[np.arange(B), labels]` and `logits[:, 0]` do."""
    edge = each.operands[0] if each.source else None
    return bool(edge and edge.node.shape[:-1] == each.shape and list(edge.indices[:-1]) == loops(each.shape))


def picks(task: Task, graph: Graph) -> set[Node]:
    """Those from the long rows of a GEMM. Once they are stored, nothing may need the rest of its result."""
    found = set()
    for each in filter(is_pick, graph.nodes):
        gemm = each.operands[0].node
        is_long = any(gemm.shape[-1].at(sizes) >= _PICKED_COLUMNS for sizes in task.shapes.values())
        if gemm.kind is Kind.CONTRACT and is_long and not count_batch_axes(gemm) and each.shape:
            found.add(each)
    return found


def _keeps_rows(each: Node, edge: Edge) -> bool:
    is_gemm = each.kind is Kind.CONTRACT and not count_batch_axes(each) and edge is each.operands[0]
    return is_gemm and each.shape[:-1] == edge.node.shape[:-1] and _has_rows_first(each, edge)


def _adds_rows(each: Node, edge: Edge) -> bool:
    """Whether it sums over all rows, which come first in each operand."""
    is_gemm = each.kind is Kind.CONTRACT and not count_batch_axes(each)
    is_sum = each.kind is Kind.REDUCE and each.op == "sum" and each.number is Number.FLOAT
    over = tuple(range(len(each.shape), len(each.loops)))
    rows_first = all(x.axes[: len(over)] == over for x in each.operands)
    return (is_gemm or is_sum) and each.over == edge.node.shape[:-1] and rows_first


def _pitch(logits: Node) -> Size:
    return (logits.shape[-1] + (_PITCH - 1)) // _PITCH * _PITCH


def _most_rows(task: Task, logits: Node) -> Size:
    """Whole tiles, in even chunks at the timed shapes. Shorter rows than theirs make no smaller chunks.

    With as many rows as K, a chunk is no larger than the weights, so that many are always allowed.
    """
    limits = []
    for sizes in task.shapes.values():
        rows, row_bytes = count(logits.shape[:-1]).at(sizes), logits.shape[-1].at(sizes) * task.dtype.size
        tiles = max(max(CHUNK_BYTES // row_bytes, count(logits.over).at(sizes)) // TILE_ROWS, 1)
        chunks = math.ceil(rows / (tiles * TILE_ROWS))
        limits.append(math.ceil(rows / chunks / TILE_ROWS) if chunks > 1 else tiles)
    tiles, elements = min(limits), min(limits) * min(map(_pitch(logits).at, task.shapes.values()))
    return (Size.of(elements) // _pitch(logits)).combine("max", Size.of(tiles)) * TILE_ROWS
