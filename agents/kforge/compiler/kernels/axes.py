"""Prints vectors for a kernel that goes along any axes of its region, such as the channels of an image."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from kforge.compiler.ir import Kind, Node, Size
from kforge.compiler.ir.lowering import strides_of
from kforge.compiler.ir.sizes import Shape, count
from kforge.compiler.kernels import expressions
from kforge.compiler.kernels.expressions import Code
from kforge.compiler.kernels.printer import Body, Place, operands
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Index, Region
from kforge_toolchain.task import Sizes


class Layout(NamedTuple):
    """The axes of `shape`: vectors run along the `columns`, `k` counts through the `steps`, and `at.row` the `rows`."""

    shape: Shape
    rows: Index
    steps: Index
    columns: Index

    def size(self, axes: Index) -> Size:
        return count(self.shape[axis] for axis in axes)

    def at(self, sizes: Sizes) -> tuple[int, ...]:
        """As rows, columns and steps."""
        return tuple(self.size(axes).at(sizes) for axes in (self.rows, self.columns, self.steps))

    @property
    def extent(self) -> str:
        """The same in C++."""
        return ", ".join(expressions.size(self.size(axes)).text for axes in (self.rows, self.columns, self.steps))

    @property
    def alignment(self) -> str:
        """In C++, whether every vector is whole and aligned."""
        return f"({expressions.size(self.size(self.columns))}) % 8 == 0"


def cone(program: Program, region: Region, roots: Iterable[Place]) -> list[Place]:
    """All that goes into the roots, as far down as what is loaded and the region's own anchors."""
    found = list(dict.fromkeys(roots))
    seen, anchors = set(found), set(region.anchors)
    for each, index in found:
        if each not in anchors and not is_loaded(program, region, each):
            fresh = [place for place in dict.fromkeys(operands(each, index)) if place not in seen]
            found += fresh
            seen.update(fresh)
    return found


def is_loaded(program: Program, region: Region, each: Node) -> bool:
    return each in program.buffers and each not in region.members


def layout_of(program: Program, region: Region, along: Collection[int], places: Sequence[Place]) -> Layout:
    """Trailing axes, such as an image's height and width, are one axis of columns if all `places` take them so."""
    shape, last = region.shape, len(region.shape) - 1

    def is_run(each: Node, index: Index, axes: Index) -> bool:
        if not set(index).intersection(axes):
            return True
        if each in program.buffers and (each not in region.members or not each.source) and index[-len(axes) :] != axes:
            return False
        if is_loaded(program, region, each) or not (each.source or each.kind is Kind.IOTA):
            return True
        if index[-len(axes) :] != axes or not (layout := strides_of(each)):
            return False
        (start, strides), outer = layout, len(index) - len(axes)
        is_dense = all(strides[at] == count(each.shape[at + 1 :]) for at in range(outer, len(index)))
        return is_dense and all(x.is_multiple_of(count(each.shape[outer:])) for x in (start, *strides[:outer]))

    first = last
    while first and (first - 1 in along) == (last in along):
        if not all(is_run(*place, tuple(range(first - 1, last + 1))) for place in places):
            break
        first -= 1
    rows, steps = (tuple(axis for axis in range(first) if (axis in along) == flag) for flag in (False, True))
    return Layout(shape, rows, steps, tuple(range(first, last + 1)))


class AxesBody(Body):
    """`known` has the C++ of the places that are finished."""

    def __init__(self, program: Program, region: Region, layout: Layout, known: Mapping[Place, str]) -> None:
        super().__init__(program, region, {})
        self._counters = {self._ROW: layout.rows, "k": layout.steps}
        self._merged = layout.columns[:-1]
        self._values |= {place: Code(text) for place, text in known.items()}

    def value(self, place: Place) -> Code:
        return self._value(*place)

    def _takes_vectors(self, each: Node, index: Index) -> bool:
        return self._lane in index if self._merged else super()._takes_vectors(each, index)

    def _coordinate(self, loop: int) -> Code:
        return Code("0") if loop in self._merged else super()._coordinate(loop)
