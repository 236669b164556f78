"""The op graph. An axis is known by its position, and an edge is an access: an index for each axis, and a mask."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakValueDictionary

from kforge.compiler.ir.algebra import Expr
from kforge.compiler.ir.geometry import Geometry
from kforge.compiler.ir.movements import Movement
from kforge.compiler.ir.sizes import Shape, Size
from kforge_toolchain.task import DType


class Kind(Enum):
    INPUT = auto()  # `op` names a tensor
    SCALAR = auto()  # `op` names a float argument
    CONSTANT = auto()  # `value` is a number or a Size
    IOTA = auto()  # the index along its one axis
    MAP = auto()  # `op` is applied element by element, to operands that are already of the type it takes
    REDUCE = auto()  # `op` is sum, prod, max or min
    SCAN = auto()  # `op` runs along one axis, as its `value` says, and each step's result is kept
    CONTRACT = auto()  # a GEMM: its axes are batches, rows and one of columns
    VIEW = auto()  # its operand through index arithmetic, and zero outside the mask
    GATHER = auto()  # as a view, where some indices are data: its other operands, which count as further loops
    SCATTER = auto()  # zeros, plus the first operand at the indices that the others give, for each point of `over`
    CONV = auto()  # a convolution or one of its gradients; `value` is its geometry, and `over` its operands' axes
    POOL = auto()  # the same, of one operand


PRODUCTS = (Kind.CONTRACT, Kind.CONV)  # their operands are in memory, in the task's type


class Number(IntEnum):
    """Ordered as NumPy promotes them."""

    BOOL = 0
    INT = 1
    FLOAT = 2


class Edge(NamedTuple):
    """An access. In a plain one, such as a transpose or a broadcast, axis `i` runs along the reader's loop `axes[i]`.

    Any other has `indices` instead, over the reader's loops, and reads only where no expression in `mask` is negative.
    It is always the source of a view or a gather, so that its arithmetic has a node that can be shared or stored.
    """

    node: "Node"
    axes: tuple[int, ...]
    indices: tuple[Expr, ...] = ()
    mask: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Sweep:
    """How a scan goes along its `axis`. An `exclusive` result leaves its own element out."""

    axis: int
    reverse: bool = False
    exclusive: bool = False


# A view that is not lowered yet has the movement of each operand: a concatenation has several.
Value = Size | float | str | tuple[Movement, ...] | Geometry | Sweep | None


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A value of `shape`, which has no axis of constant size 1. Its loops are `shape`, then the reduced `over`.

    `number` is what it is computed in. `storage` is a type that is known to hold it exactly: an input's, a cast's, or
    that of what it only moves. `is_data` says whether an input goes into it.
    """

    kind: Kind
    op: str
    number: Number
    shape: Shape
    operands: tuple[Edge, ...]
    over: Shape
    value: Value
    storage: DType | None
    is_data: bool

    @property
    def loops(self) -> Shape:
        return self.shape + self.over

    @property
    def source(self) -> "Node | None":
        """The operand that it may read at any place, and that must therefore be in memory."""
        return self.operands[0].node if self.kind in (Kind.VIEW, Kind.GATHER) else None

    def reading(self, operands: Iterable[Edge]) -> "Node":
        """The same operation of other operands."""
        edges = tuple(operands)
        if edges == self.operands:
            return self
        return node(self.kind, self.op, self.number, self.shape, edges, self.over, self.value)


_NODES: WeakValueDictionary[object, Node] = WeakValueDictionary()
_CASTS = {each.value: each for each in DType}


def node(
    kind: Kind,
    op: str,
    number: Number,
    shape: Shape = (),
    operands: Iterable[Edge] = (),
    over: Shape = (),
    value: Value = None,
    storage: DType | None = None,
) -> Node:
    """Equal arguments give the same node, so a common subexpression is computed once."""
    edges = tuple(operands)
    if kind is Kind.GATHER or (len(edges) == 1 and (kind is Kind.VIEW or op == "copy")):
        storage = edges[0].node.storage
    elif kind is Kind.MAP:
        storage = _CASTS.get(op)
    fields = (kind, op, number, shape, edges, over, value, storage)
    is_data = kind is Kind.INPUT or any(edge.node.is_data for edge in edges)
    # Sizes and floats may be equal and yet be written differently, as 0.0 and -0.0 are.
    return _NODES.setdefault((*fields, *map(str, (*shape, *over, value))), Node(*fields, is_data))


@dataclass(frozen=True)
class Graph:
    """`nodes` come after their operands. Each output has a node of its own, with its elements in the output's order."""

    nodes: tuple[Node, ...]
    outputs: Mapping[str, Node]
    names: Mapping[Node, str]

    def rebuilt(self, new: Mapping[Node, Node]) -> "Graph":
        """With the `new` node for each. It stays as it is where two outputs would become one."""
        outputs = {name: new[each] for name, each in self.outputs.items()}
        if len(set(outputs.values())) < len(outputs):
            return self
        nodes = in_order(outputs.values())
        kept = set(nodes)
        return Graph(nodes, outputs, {new[each]: name for each, name in self.names.items() if new.get(each) in kept})


def in_order(
    roots: Iterable[Node], edges: Callable[[Node], Iterable[Edge]] = attrgetter("operands")
) -> tuple[Node, ...]:
    """The roots and all that they read, operands first."""
    done: dict[Node, None] = {}
    for root in roots:
        path = [(root, iter(edges(root)))]
        while path:
            each, pending = path[-1]
            if operand := next((edge.node for edge in pending if edge.node not in done), None):
                path.append((operand, iter(edges(operand))))
            else:
                done[each] = None
                path.pop()
    return tuple(done)


def readers_of(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """Of nodes that come after their operands."""
    readers: dict[Node, list[Node]] = {}
    for each in nodes:
        readers[each] = []
        for edge in each.operands:
            readers[edge.node].append(each)
    return readers
