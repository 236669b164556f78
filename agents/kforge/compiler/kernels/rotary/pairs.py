"""Finds which columns of a GEMM's result some elementwise work reads. It goes by the indices, and knows no formula."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kforge.compiler.ir import Kind, Node, Number, Size
from kforge.compiler.ir.algebra import Dimension, Expr
from kforge.compiler.ir.movements import flat, loops
from kforge.compiler.ir.sizes import count, written
from kforge.compiler.kernels.printer import Place, home, operands
from kforge.compiler.schedule.heads import row_loops
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Index, Region

_DISTANCES = (1, 8, 16, 32, 64)  # at which a lane's accumulators hold both columns
_ON_INDICES = {"copy", "add", "subtract", "multiply", "floor_divide", "remainder", "logical_and", "logical_or"}
_ON_INDICES |= {"logical_not", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_Columns = NDArray[np.bool_]
_Places = dict[Place, list[Place]]  # all that is computed or loaded, each after its operands and with them


class NoPairs(Exception):
    """The reader needs elements that another thread holds."""


class Pairs:
    """Each element of `reader` is computed from its own element of the GEMM, and from that at column ^ `distance`.

    The reader's axes are the GEMM's `rows`, the `heads`, and last the `width` columns of a head. Each of the `views`
    has the offsets, from the element's own column, at which it matters. All that holds at the `pinned` sizes.
    """

    def __init__(self, program: Program, gemm: Region, reader: Region) -> None:
        self._sizes, self._shape = next(iter(program.task.shapes.values())), reader.shape
        self.pinned: dict[str, int] = {}
        self.lane, self.width = len(reader.shape) - 1, self._pin(reader.shape[-1].expr).at(self._sizes)
        places = _places(program, reader)
        views = [place for place in places if place[0].source in gemm.members]
        if not all(each.kind is Kind.VIEW and _is_by_rows(each.operands[0].node, gemm) for each, _ in views):
            raise NoPairs
        self.looks_up = any(each.kind is Kind.GATHER for each, _ in places)
        self.rows = self._rows(gemm, places, views)
        self.heads = tuple(axis for axis in range(self.lane) if axis not in self.rows)
        if count(reader.shape[axis] for axis in (*self.heads, self.lane)) != gemm.shape[-1] or self.width % 8:
            raise NoPairs

        used, columns = self._used(reader, places), np.arange(self.width)
        offsets = {place: self.along(self._pin(self.offset(place))) for place in views}
        self.views = {place: set(offsets[place][used[place]].tolist()) for place in views}
        self.distance = max((abs(each) for own in self.views.values() for each in own), default=0)
        to_partner = (columns ^ self.distance) - columns
        is_paired = all(((own == 0) | (own == to_partner))[used[place]].all() for place, own in offsets.items())
        if not is_paired or self.distance not in _DISTANCES or self.width % (2 * self.distance):
            raise NoPairs

    def offset(self, view: Place) -> Expr:
        """From the element's own column to the one that the view reads."""
        columns = (*self.heads, self.lane)
        own = flat([loops(self._shape)[axis] for axis in columns], [self._shape[axis] for axis in columns])
        found = self.in_loops(view[0].operands[0].indices[-1], view[1]) - own
        if found.loops - {self.lane}:
            raise NoPairs
        return found

    def in_loops(self, index: Expr, axes: Index) -> Expr:
        """A view's index or test, over the reader's loops."""
        return index.at({at: loops(self._shape)[axis] for at, axis in enumerate(axes)})

    def along(self, index: Size, lane: int | None = None) -> NDArray[np.int64]:
        """Its value in each column of a head."""
        name = f"#{self.lane if lane is None else lane}"
        return np.array([index.at({**self._sizes, name: column}) for column in range(self.width)])

    def is_fixed(self, index: Expr) -> bool:
        return self.pinned.keys() >= set(_dimensions(index))

    def _pin(self, index: Expr) -> Size:
        self.pinned |= {name: self._sizes[name] for name in sorted(_dimensions(index))}
        return written(index)

    def _rows(self, gemm: Region, places: Iterable[Place], views: Iterable[Place]) -> Index:
        found = {row_loops(*view) for view in views}
        for each, index in places:
            if each in gemm.members:
                found.add(index[:-1] if (self._shape, index) == (gemm.shape, home(each)) else None)
        if len(found) != 1 or (rows := found.pop()) is None or self.lane in rows:
            raise NoPairs
        return rows

    def _used(self, reader: Region, places: _Places) -> dict[Place, _Columns]:
        """The columns in which each value counts. A concatenation reads all its parts everywhere, and picks one."""
        known: dict[Place, NDArray[np.int64]] = {}
        for place, inner in places.items():
            if (values := self._known(place, [known.get(each) for each in inner])) is not None:
                known[place] = values
        used = {place: np.full(self.width, place[0] in reader.members) for place in places}
        for (each, index), inner in reversed(places.items()):
            for test in (self.in_loops(x, index) for x in each.operands[0].mask) if each.kind is Kind.VIEW else ():
                if test.loops == {self.lane}:
                    used[each, index] &= self.along(self._pin(test)) >= 0
            shares = [np.True_] * len(inner)
            if inner and each.op == "where" and inner[0] in known:
                shares[1:] = known[inner[0]] != 0, known[inner[0]] == 0
            for operand, share in zip(inner, shares, strict=True):
                used[operand] |= used[each, index] & share
        return used

    def _known(self, place: Place, inner: list[NDArray[np.int64] | None]) -> NDArray[np.int64] | None:
        """An integer or a condition that follows from the column alone."""
        each, index = place
        if each.number is Number.FLOAT:
            return None
        if each.kind is Kind.IOTA and index == (self.lane,):
            return np.arange(self.width)
        if each.kind is Kind.CONSTANT and isinstance(each.value, Size) and not each.value.is_dynamic:
            return self.along(self._pin(each.value.expr))
        if not inner or each.op not in _ON_INDICES or any(x is None for x in inner):
            return None
        with np.errstate(divide="ignore"):
            return np.asarray(getattr(np, each.op)(*inner), np.int64)


def _is_by_rows(each: Node, gemm: Region) -> bool:
    """Whether it is the GEMM's result, or made of that and of values for whole rows, such as a norm's factor."""
    if each is gemm.anchors[0]:
        return True
    along = [edge for edge in each.operands if len(each.shape) - 1 in edge.axes]
    is_aligned = each.kind is Kind.MAP and len(along) == 1 and along[0].axes == home(each)
    return is_aligned and _is_by_rows(along[0].node, gemm)


def _dimensions(index: Expr) -> list[str]:
    return [each.name for each in index.leaves if isinstance(each, Dimension)]


def _places(program: Program, reader: Region) -> _Places:
    found, seen = [(member, home(member)) for member in reader.members], _Places()
    for each, index in found:
        if (each, index) not in seen:
            seen[each, index] = operands(each, index) if each in reader.members or each not in program.buffers else []
            found += seen[each, index]
    order = {each: at for at, each in enumerate(program.graph.nodes)}
    return {place: seen[place] for place in sorted(seen, key=lambda place: order.get(place[0], len(order)))}
