"""A sum or a maximum over a matrix of scores, or a GEMM with it, as rows that each go through all their columns."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kforge.compiler.ir import Edge, Kind, Node, Size
from kforge.compiler.ir.algebra import Expr, Loop
from kforge.compiler.ir.movements import flat, loop
from kforge.compiler.ir.sizes import ONE, Shape
from kforge.compiler.schedule.region import Index
from kforge_toolchain.task import Task

MOST_PRODUCTS = 2
_WIDTH = -1  # the loop along a head


class Place(NamedTuple):
    """A node, and the sweep's loop along which each of its axes runs."""

    node: Node
    loops: Index

    @property
    def operands(self) -> list["Place"]:
        """Of an elementwise node. The source of a view is left out."""
        edges = self.node.operands[1:] if self.node.source else self.node.operands
        return [Place(edge.node, tuple(self.loops[axis] for axis in edge.axes)) for edge in edges]


class Operand(NamedTuple):
    """Rows of `width` neighbours in `source`. `start` says where one begins, from the sweep's loops."""

    source: Node
    start: Expr
    width: Size


class Product(NamedTuple):
    """`resident` has a row for each of the sweep's rows, and `streamed` for each of its columns."""

    place: Place
    resident: Operand
    streamed: Operand


@dataclass(frozen=True)
class Sweep:
    """Its loops are the `outer` ones, which are batches and then rows, and then the `columns`.

    `term` is what a reduction takes in, or what a GEMM multiplies with its `values`. A bias's gradient `is_matrix`,
    and keeps its rows and columns: it adds up the outer loops that are `summed`, if any.
    """

    anchor: Node
    outer: Shape
    columns: Shape
    position: int  # the longest of the columns, which tiles run along; the others count groups
    term: Place
    products: tuple[Product, ...]
    values: Operand | None
    summed: tuple[int, ...]
    is_matrix: bool

    @property
    def streams(self) -> list[Operand]:
        return [each.streamed for each in self.products] + ([self.values] if self.values else [])

    @property
    def operands(self) -> list[Operand]:
        return [each.resident for each in self.products] + self.streams

    @property
    def batch_axes(self) -> int:
        """Up to the last that a streamed operand changes with."""
        return 1 + max((x for each in self.streams for x in each.start.loops if x < len(self.outer)), default=-1)

    def pitch(self, stream: Operand) -> Expr:
        return stream.start.linear_in(Loop(self.position, (self.outer + self.columns)[self.position].expr))[0]

    def is_like(self, other: "Sweep") -> bool:
        """Whether one kernel can compute both, with no more products than one of them has."""
        own, others = set(self.products), set(other.products)
        is_alike = (self.outer, self.columns) == (other.outer, other.columns)
        return is_alike and not (self.is_matrix or other.is_matrix) and (own <= others or others <= own)


def places(roots: Sequence[Place], ends: Collection[Node] = ()) -> list[Place]:
    """The roots and the elementwise work that they read, operands first, as far as the `ends` and any other node."""

    def operands(place: Place) -> Iterator[Place]:
        is_inner = place.node.kind in (Kind.MAP, Kind.GATHER) and place.node not in ends
        return iter(place.operands if is_inner else ())

    done: dict[Place, None] = {}
    path = [(root, operands(root)) for root in reversed(roots)]
    while path:
        if operand := next((each for each in path[-1][1] if each not in done), None):
            path.append((operand, operands(operand)))
        else:
            done[path.pop()[0]] = None
    return list(done)


class Reader:
    """Finds how a kernel reads the scores of one task. `tensors` names the nodes that are its inputs and outputs."""

    def __init__(self, task: Task, tensors: dict[Node, str]) -> None:
        dtypes = {tensor.name: tensor.dtype for tensor in task.tensors}
        self._timed = next(iter(task.shapes.values()))
        self._of_other_type = {each for each, name in tensors.items() if dtypes[name] is not task.dtype}

    def has_own_type(self, each: Node) -> bool:
        return self._of_other_type.isdisjoint([each, each.source])

    def sweep(self, anchor: Node, matrix: Collection[Node]) -> Sweep | None:
        """None if no kernel can compute the anchor without storing the `matrix`."""
        first, *rest = anchor.operands
        is_gemm = anchor.kind is Kind.CONTRACT and first.node in matrix and rest[0].node not in matrix
        if not (is_gemm or (anchor.kind is Kind.REDUCE and anchor.op in ("sum", "max"))):
            return None
        outer = anchor.shape[: len(anchor.shape) - is_gemm]
        # The columns come in one order for dK and dV, however their weights lie, so that they can share a kernel
        over = sorted(range(len(anchor.over)), key=lambda at: (anchor.over[at].at(self._timed), str(anchor.over[at])))
        sizes = outer + tuple(anchor.over[axis] for axis in over)
        own = (*range(len(outer)), *[_WIDTH] * is_gemm, *(len(outer) + over.index(axis) for axis in range(len(over))))
        term = Place(first.node, tuple(own[axis] for axis in first.axes))
        kept = [axis for axis, at in enumerate(first.axes) if at < len(outer)]
        summed, rank = tuple[int, ...](), len(sizes)
        if is_matrix := anchor.op == "sum" and not is_gemm and kept[-2:] == [rank - 2, rank - 1]:
            if [first.axes[axis] for axis in kept] != list(range(len(kept))):
                return None
            summed = tuple(axis for axis in range(rank) if axis not in kept)
            sizes, outer, term = first.node.shape, first.node.shape[:-1], Place(first.node, tuple(range(rank)))
        found = [each for each in places([term]) if each.node in matrix and each.node.kind is Kind.CONTRACT]
        products = [product for each in found if (product := self._product(each, len(outer), sizes))]
        values = self.operand(rest[0], own, sizes) if is_gemm else None
        if not len(found) == len(products) <= MOST_PRODUCTS or (is_gemm and not values):
            return None
        position = max(range(len(outer), len(sizes)), key=lambda axis: (sizes[axis].at(self._timed), axis))
        sweep = Sweep(anchor, outer, sizes[len(outer) :], position, term, tuple(products), values, summed, is_matrix)
        at = loop(sweep.position, sizes[sweep.position])
        is_even = all(sweep.position not in (x.start - sweep.pitch(x) * at).loops for x in sweep.streams)
        is_even = is_even and not any(sweep.pitch(each).loops for each in sweep.streams)
        return sweep if is_even and sweep.batch_axes < len(outer) else None

    def _product(self, place: Place, outer: int, sizes: Shape) -> Product | None:
        own = (*place.loops, _WIDTH)
        edges = sorted(place.node.operands, key=lambda edge: any(own[axis] >= outer for axis in edge.axes))
        resident, streamed = (self.operand(edge, own, sizes) for edge in edges)
        if resident and streamed and all(own[axis] < outer for axis in edges[0].axes):
            return Product(place, resident, streamed)
        return None

    def operand(self, edge: Edge, own: Index, sizes: Shape) -> Operand | None:
        """Where a view or a transpose lies, if its rows are whole there, and else in its own memory."""
        each, loops = edge.node, [own[axis] for axis in edge.axes]
        width = each.shape[loops.index(_WIDTH)]
        at = [loop(axis, width if axis == _WIDTH else sizes[axis]) for axis in loops]
        options = [(each, flat(at, each.shape))]
        while (each.kind is Kind.VIEW or (each.kind is Kind.MAP and each.op == "copy")) and not each.operands[0].mask:
            inner, is_view = each.operands[0], each.kind is Kind.VIEW
            at = [index.at(dict(enumerate(at))) for index in inner.indices] or [at[axis] for axis in inner.axes]
            options.insert(0, (each := inner.node, flat(at, each.shape)))
            if is_view or each.kind is not Kind.VIEW:  # only a transposed view takes a second step
                break
        for source, offset in options:
            step, start = offset.linear_in(Loop(_WIDTH, width.expr))
            if step == ONE.expr and _WIDTH not in start.loops and source not in self._of_other_type:
                return Operand(source, start, width)
        return None

    def has_whole_rows(self, edge: Edge, gemm: Node, along: int) -> bool:
        """Whether an operand's elements are neighbours along that loop of its GEMM."""
        own = tuple(_WIDTH if axis == along else axis for axis in range(len(gemm.loops)))
        return edge.node in self._of_other_type or self.operand(edge, own, gemm.loops) is not None
