"""A task's graph, with all that the kinds of kernel must know of it."""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

from kforge.compiler.ir import Graph, Kind, Node
from kforge.compiler.ir.graph import PRODUCTS
from kforge.compiler.ir.sizes import Shape
from kforge.compiler.ir.windows import pooled_from_memory
from kforge.compiler.schedule import (
    accesses,
    accuracy,
    aliases,
    axes,
    chunks,
    concatenations,
    cuts,
    heads,
    linearity,
    narrowing,
    slices,
)
from kforge.compiler.schedule.cover import Cover
from kforge.compiler.schedule.region import Index, Read, Region
from kforge.compiler.schedule.scores import matrices
from kforge.compiler.schedule.scores.matrices import Scores
from kforge.compiler.schedule.scores.rewrites import with_scores
from kforge_toolchain.task import DType, Task


class Buffer(NamedTuple):
    name: str
    dtype: DType


class Program:
    """Regions meet at the `cuts`. `operands` are what GEMMs read, as it is or through one of the `aliases`.

    Attention's `scores` are never stored, if the device `has_mma` for the task's type. Those of its results that are
    `pieces` of a concatenation are stored within it.

    The selector fills in the rest. `cover` has the regions for any size, and `buffers` each node that is in memory.
    `intermediates` lie in the workspace, and `overwritten` gives the input that an output is stored over.
    """

    def __init__(self, task: Task, graph: Graph, has_mma: bool = True) -> None:
        graph = slices.narrowed(task, graph)
        graph, scores = with_scores(task, graph) if has_mma else (graph, Scores(set(), {}))
        if (projected := heads.as_projected(graph, scores.sources)) is not graph:
            graph, scores = projected, matrices.find(task, projected) if scores.nodes else scores
        if (copied := narrowing.with_own_copies(task, graph, scores.nodes)) is not graph:
            graph, scores = copied, matrices.find(task, copied) if scores.nodes else scores
        graph, loop = chunks.chunked(task, graph)
        self.chunks = None if loop and loop.logits in scores.nodes else loop
        graph = graph if self.chunks else axes.chosen(task, graph, {each.shape for each in scores.nodes})
        linear = linearity.Rewritten(graph, {}, set(), set()) if self.chunks else linearity.rewritten(task, graph)
        graph, self.totals, factors, self.weighted = linear
        self.task, self.graph, self.scores = task, graph, matrices.find(task, graph) if scores.nodes else scores
        self.readers: dict[Node, list[Node]] = {each: [] for each in graph.nodes}
        for each in graph.nodes:
            for edge in each.operands:
                self.readers[edge.node].append(each)
        self.smooth, self.magnified = accuracy.smooth(graph), accuracy.magnified(graph)
        self.fast = self.smooth & accuracy.coarse(task, graph) - accuracy.cancelling(graph, self.readers)
        gemms = (each for each in graph.nodes if each.kind in PRODUCTS and not self.scores.has(each))
        self.operands = {edge.node for each in gemms for edge in each.operands}
        self.aliases = {x: own for x, own in aliases.find(task, graph, self.readers).items() if x in self.operands}
        self.operands |= set(map(self.storage, self.operands)) | self.scores.sources
        stored = self.operands | accesses.sources(graph) | set(graph.outputs.values())
        stored |= pooled_from_memory(graph.nodes) | self.scores.transposed(graph.outputs.values())
        stored |= {*self.totals, *factors}
        self.picks = chunks.picks(task, graph)
        stored |= self.picks | (self.chunks.cuts if self.chunks else set())
        self.cuts = cuts.find(graph, self.readers, stored) - self.scores.nodes
        results = {each for each in self.scores.sweeps if each.kind is Kind.CONTRACT and not self.chunks}
        self.pieces = concatenations.find(task, graph, self.readers, self.cuts, results)

        self.cover = Cover()
        self.buffers: dict[Node, Buffer] = {}
        self.intermediates: dict[Node, None] = {}
        self.overwritten: dict[Node, Node] = {}
        self.chunk = ""  # the name of the chunk at hand, where there are `chunks`
        self._named_after: dict[Node, str] = dict(graph.names)
        for each in reversed(graph.nodes):
            if each not in self._named_after:
                self._named_after[each] = self._named_after[self.readers[each][0]]

    @property
    def loop(self) -> chunks.Chunks:
        """For the kernels within it."""
        assert self.chunks
        return self.chunks

    def is_chunked(self, region: Region) -> bool:
        return bool(self.chunks and self.chunks.side(region.nodes[0]) is chunks.Side.INSIDE)

    def extent(self, each: Node) -> Shape:
        """Of what is in memory of it at a time."""
        return self.chunks.extent if self.chunks and self.chunks.holds(each) else each.shape

    def regions(self, kind: str) -> list[Region]:
        return [region for region in self.cover.regions if region.kind == kind]

    def reads(self, member: Node, loops: Index | None = None) -> list[Read]:
        """The nearest cuts that `member` is computed from, with its loops as given."""
        return accesses.reads(member, self.cuts, loops)

    def is_flat(self, region: Region) -> bool:
        """Whether each element is computed from those at the same place alone, so that rows do not matter."""
        return accesses.is_flat(region, self.cuts)

    def storage(self, each: Node) -> Node:
        """The node in whose memory it lies."""
        return self.aliases[each].source if each in self.aliases else each

    def needed(self, part: Region, parts: Collection[Region]) -> list[Node]:
        """What it writes for others than `parts`."""
        return [
            each
            for each in part.writes
            if each not in self.intermediates or any(other not in parts for other in self._consumers.get(each, ()))
        ]

    @cached_property
    def _consumers(self) -> dict[Node, list[Region]]:
        found: dict[Node, list[Region]] = {}
        for region in self.cover.regions:
            for read in region.reads:
                found.setdefault(self.storage(read.node), []).append(region)
        return found

    def name_of(self, each: Node) -> str:
        """The reference's own name, or one made from that of the value which it goes into."""
        if each in self.graph.names:
            return self.graph.names[each]
        role = {Kind.CONTRACT: "product", Kind.REDUCE: each.op, Kind.CONV: "conv", Kind.SCAN: "scan"}.get(
            each.kind, "part"
        )
        return f"{self._named_after[each]}_{role}"

    def label(self, region: Region) -> str:
        """For a message. A region has its name only once the cover is whole."""
        return region.name or self.name_of(region.nodes[-1])
