"""Cuts the op graph into groups, each of which becomes one step, and decides what is kept in memory between them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kforge.codegen.names import Names
from kforge.ops import Edge, Graph, Kind, Node, Number
from kforge.ops.graph import node
from kforge.ops.sizes import Shape
from kforge_toolchain.task import DType, Task

Index = tuple[int, ...]
GroupKind = Literal["pointwise", "rows", "columns", "product"]
_ANCHORS = (Kind.REDUCE, Kind.CONTRACT)


class Buffer(NamedTuple):
    name: str
    dtype: DType


class Read(NamedTuple):
    """`loops` gives the reader's loop for each axis of `node`, and is None where any element may be read."""

    node: Node
    loops: Index | None

    @property
    def is_aligned(self) -> bool:
        return self.loops == tuple(range(len(self.node.shape)))


@dataclass(eq=False)
class Group:
    """Nodes that are computed together, over `shape`. Each has that shape, or in a row kernel all but its last axis.

    `members` are the reductions and the stored values. Maps between them belong to no group, and are computed
    wherever they are read.
    """

    kind: GroupKind
    shape: Shape
    members: list[Node] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    after: list["Group"] = field(default_factory=list)
    name: str = ""

    @property
    def anchors(self) -> list[Node]:
        return [member for member in self.members if member.kind in _ANCHORS]


class Program:
    """The groups in an order in which they can run, and the buffer of each node that is in memory."""

    def __init__(self, task: Task, graph: Graph) -> None:
        self.task, self.graph = task, graph
        self.groups: list[Group] = []
        self.buffers: dict[Node, Buffer] = {}
        self.intermediates: list[Node] = []
        self.readers: dict[Node, list[Node]] = {each: [] for each in graph.nodes}
        for each in graph.nodes:
            for edge in each.operands:
                self.readers[edge.node].append(each)
        self._home: dict[Node, Group] = {}
        self._names = Names([*(tensor.name for tensor in task.tensors), *task.dimensions, *task.scalars])

        self._operands = {edge.node for each in graph.nodes if each.kind is Kind.CONTRACT for edge in each.operands}
        sources = {each.operands[0].node for each in graph.nodes if each.kind is Kind.GATHER}
        stored = self._operands | sources | set(graph.outputs.values())
        self._cuts = stored | {each for each in graph.nodes if each.kind in (Kind.INPUT, *_ANCHORS)}
        for each in graph.nodes:
            if each in self._cuts and each.kind is not Kind.INPUT:
                self._place(each)
        self._assign_buffers(stored)
        for group in self.groups:
            group.name = self.buffers[self.stores(group)[-1]].name

    def stores(self, group: Group) -> list[Node]:
        return [member for member in group.members if member in self.buffers]

    def name_of(self, each: Node) -> str:
        """The reference's own name, or one made from that of the value which it goes into."""
        if each in self.graph.names:
            return self.graph.names[each]
        reader = each
        while reader not in self.graph.names:
            reader = self.readers[reader][0]
        role = {Kind.CONTRACT: "product", Kind.REDUCE: each.op}.get(each.kind, "part")
        return f"{self.graph.names[reader]}_{role}"

    # ---- Groups

    def _place(self, member: Node) -> None:
        reads = self._reads(member)
        kind = _kind_of(member)
        shape = member.loops if kind == "rows" else member.shape
        if kind in ("product", "columns"):
            reads = [Read(read.node, None) for read in reads]
        sources = [self._home[read.node] for read in reads if read.node in self._home]
        earliest = max(map(self.groups.index, sources), default=0)

        def takes(group: Group) -> bool:
            inside = [read for read in reads if read.node in group.members]
            if kind not in ("pointwise", "rows") or not all(read.is_aligned for read in inside):
                return False
            if group.kind in ("product", "columns"):
                return kind == "pointwise" and bool(inside) and shape == group.shape
            by_row = kind == "pointwise" and group.kind == "rows" and bool(inside) and shape == group.shape[:-1]
            return by_row or shape == group.shape

        group = next(filter(takes, self.groups[earliest:]), None)
        if group is None:
            group = Group(kind, shape)
            self.groups.append(group)
        elif kind == "rows":
            group.kind = kind
        group.members.append(member)
        group.reads += [read for read in reads if read.node not in group.members]
        group.after += [source for source in dict.fromkeys(sources) if source not in (group, *group.after)]
        self._home[member] = group

    def _reads(self, member: Node) -> list[Read]:
        """The nearest inputs, reductions and stored values that `member` is computed from."""
        seen: dict[Read, None] = {}

        def visit(reader: Node, loops: Index) -> None:
            for at, edge in enumerate(reader.operands):
                anywhere = reader.kind is Kind.GATHER and at == 0
                read = Read(edge.node, None if anywhere else tuple(loops[axis] for axis in edge.axes))
                if read not in seen:
                    seen[read] = None
                    if edge.node not in self._cuts and read.loops is not None:
                        visit(edge.node, read.loops)

        visit(member, tuple(range(len(member.loops))))
        return [read for read in seen if read.node in self._cuts]

    # ---- Memory

    def _assign_buffers(self, stored: set[Node]) -> None:
        dtypes = {tensor.name: tensor.dtype for tensor in self.task.tensors}
        inputs = {each.op: each for each in self.graph.nodes if each.kind is Kind.INPUT}
        self.buffers = {each: Buffer(name, dtypes[name]) for name, each in inputs.items()}
        for name, output in self.graph.outputs.items():
            if name in inputs:
                output = self._overwrite(inputs[name], output, dtypes[name])
            self.buffers[output] = Buffer(name, dtypes[name])
        stored = stored | {read.node for group in self.groups for read in group.reads}
        for each in self.graph.nodes:
            if each in stored and each not in self.buffers:
                exact = DType.FLOAT32 if each.number is Number.FLOAT else DType.INT64
                # Only what tensor cores read is rounded to the task's type.
                self._keep(each, self.name_of(each), self.task.dtype if each in self._operands else exact)

    def _keep(self, each: Node, name: str, dtype: DType) -> None:
        self.buffers[each] = Buffer(self._names.claim(name), dtype)
        self.intermediates.append(each)

    def _overwrite(self, old: Node, new: Node, dtype: DType) -> Node:
        """The node that is stored over `old`: `new` itself if none can still need the old values, else a late copy."""
        writer = self._home[new]
        readers = [group for group in self.groups if any(read.node is old for read in group.reads)]
        own = all(read.is_aligned and old.shape == writer.shape for read in writer.reads if read.node is old)
        if not own or any(self.groups.index(reader) > self.groups.index(writer) for reader in readers):
            self._keep(new, f"new_{old.op}", dtype)
            loops = tuple(range(len(new.shape)))
            copy = node(Kind.MAP, "copy", new.number, new.shape, [Edge(new, loops)], value=old.op)
            writer = Group("pointwise", new.shape, [copy], [Read(new, loops)], [writer])
            self.groups.append(writer)
            new = copy
        writer.after += [reader for reader in readers if reader not in (writer, *writer.after)]
        return new


def _kind_of(member: Node) -> GroupKind:
    if member.kind is Kind.CONTRACT:
        return "product"
    if member.kind is not Kind.REDUCE:
        return "pointwise"
    along_rows = member.shape and member.operands[0].axes[-1] >= len(member.shape)
    return "rows" if along_rows else "columns"
