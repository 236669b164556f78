"""Decides which values are kept in memory between kernels, in what type and under what name."""

from collections.abc import Callable

from kforge.compiler.ir import Edge, Kind, Node, Number
from kforge.compiler.ir.graph import PRODUCTS, node
from kforge.compiler.schedule import accuracy
from kforge.compiler.schedule.names import Names
from kforge.compiler.schedule.program import Buffer, Program
from kforge.compiler.schedule.region import Region
from kforge_toolchain.task import DType


def assign(program: Program, add: Callable[[Node], Region]) -> None:
    """Once the cover is whole. `add` appends a region that computes one node. A region is named for its last write."""
    task, graph, buffers = program.task, program.graph, program.buffers
    names = Names([*(tensor.name for tensor in task.tensors), *task.dimensions, *task.scalars])

    def keep(each: Node, name: str, dtype: DType) -> None:
        buffers[each] = Buffer(names.claim(name), dtype)
        program.intermediates[each] = None

    dtypes = {tensor.name: tensor.dtype for tensor in task.tensors}
    inputs = {each.op: each for each in graph.nodes if each.kind is Kind.INPUT}
    buffers |= {each: Buffer(name, dtypes[name]) for name, each in inputs.items()}
    buffers |= {each: Buffer(names.claim(program.name_of(each)), task.dtype) for each in program.aliases}
    for name, output in graph.outputs.items():
        if old := inputs.get(name):
            readers = _readers(program, old)
            if not _can_overwrite(program, old, output, readers):
                keep(output, f"new_{name}", dtypes[name])
                output = add(_copy(output, name)).members[0]
            program.cover.put_after(program.cover.home(output), readers)
            program.overwritten[output] = old
        buffers[output] = Buffer(name, dtypes[name])

    stored = {program.storage(read.node) for region in program.cover.regions for read in region.reads}
    program.chunk = names.claim("chunk") if program.chunks else ""
    for each in graph.nodes:
        if each in stored and each not in buffers and each not in program.pieces:
            exact = DType.FLOAT32 if each.number is Number.FLOAT else DType.INT64
            keep(each, program.name_of(each), task.dtype if _may_round(program, each) else exact)
    for each, piece in program.pieces.items():
        buffers[each] = Buffer(names.claim(program.name_of(each)), buffers[piece.whole].dtype)

    for region in program.cover.regions:
        for part in (*region.deferred, region):
            part.writes = [member for member in part.members if member in buffers]
            part.name = buffers[(part.writes or part.deferred[-1].writes)[-1]].name


def _may_round(program: Program, each: Node) -> bool:
    """To the task's type: a GEMM's operand, and the result of a GEMM of that type if it reaches no jump.

    Chunked logits may reach a log-sum-exp's test for infinity. A sum over chunks is never rounded.
    """
    if program.chunks and each in program.chunks.sums:
        return False
    if each in program.operands or not (each.kind in PRODUCTS or each in program.totals):
        return each in program.operands
    if program.task.dtype is DType.FLOAT16 and _is_partial(program, each):
        return False
    gemms = (gemm for gemm in program.totals.get(each, [each]) if not program.scores.has(gemm))
    dtypes = {program.buffers[edge.node].dtype for gemm in gemms for edge in gemm.operands}
    is_logits = program.chunks and each is program.chunks.logits
    smooth = accuracy.smooth(program.graph, ["isinf"]) if is_logits else program.smooth
    return each in smooth and dtypes <= {program.task.dtype}


def _is_partial(program: Program, each: Node) -> bool:
    """A GEMM without its factors, or a sum of GEMMs without its other terms. Either may far exceed the whole."""
    return len(program.totals.get(each, ())) > 1 or [each] in program.totals.values()


def _readers(program: Program, each: Node) -> list[Region]:
    regions = program.cover.regions
    return [region for region in regions if any(program.storage(read.node) is each for read in region.reads)]


def _can_overwrite(program: Program, old: Node, new: Node, readers: list[Region]) -> bool:
    """Whether none can still need the old values when `new` is stored. If not, a copy at the end stores it."""
    writer, place = program.cover.home(new), program.cover.regions.index
    own = [read for read in writer.reads if program.storage(read.node) is old]
    in_step = all(read.node is old and read.is_aligned and old.shape == writer.shape for read in own)
    return in_step and all(place(reader) <= place(writer) for reader in readers)


def _copy(each: Node, name: str) -> Node:
    return node(Kind.MAP, "copy", each.number, each.shape, [Edge(each, tuple(range(len(each.shape))))], value=name)
