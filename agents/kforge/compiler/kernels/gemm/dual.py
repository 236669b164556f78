"""A dual GEMM: two of one left operand, with one epilogue. A tile has half its columns from each."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kforge.compiler.ir import Node, Size
from kforge.compiler.ir.sizes import ZERO
from kforge.compiler.kernels import epilogue, expressions
from kforge.compiler.kernels.gemm.config import Engine, GemmConfig
from kforge.compiler.kernels.gemm.joined import JoinedGemm
from kforge.compiler.kernels.gemm.kernel import MOST_RESULTS, multiples_of_8
from kforge.compiler.kernels.pointwise.kernel import Pointwise
from kforge.compiler.kernels.printer import Place, Stored, home, operands
from kforge.compiler.schedule import slices
from kforge.compiler.schedule.aliases import count_batch_axes
from kforge.compiler.schedule.names import Names
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Refusal, Region, aligned, merged
from kforge_toolchain.device import Device
from kforge_toolchain.task import Sizes


class _Side(NamedTuple):
    """`total` is the left operand times the columns of `weights` from `start` on."""

    total: Node
    weights: Node
    start: Size = ZERO


@dataclass(frozen=True, eq=False, kw_only=True)
class _Dual(Fusion):
    sides: Sequence[_Side]
    stores: Sequence[Stored] | None = None


class DualGemm(JoinedGemm):
    SIDES, ENGINES = 2, (Engine.MMA, Engine.SKINNY, Engine.WGMMA)
    IDEA = "two GEMMs of one operand run as a dual GEMM"
    fusion: _Dual

    @classmethod
    def match(cls, program: Program, device: Device) -> Iterator[Fusion | Refusal]:
        """Two GEMMs as they are, and a wide one with what reads it. Those whose results meet come first."""
        cover = program.cover
        edges = [(first, second) for second in cover.regions for first in cover.needs(second) if first.kind == cls.KIND]
        for first, second in sorted(edges, key=lambda edge: cover.regions.index(edge[0])):
            if second.kind != cls.KIND:
                offer: Fusion | Refusal | None = _of_halves(program, first, second)
            else:
                offer = _of_two(program, first, second) if first.shape == second.shape else None
            if offer:
                yield offer
        yield from _of_siblings(program, program.regions(cls.KIND))

    @property
    def stored(self) -> Sequence[Stored]:
        return self.fusion.stores or super().stored

    @property
    def _lengths(self) -> list[Size]:
        left, right = super()._lengths
        return [left, *(right if self.right_k_major else side.weights.shape[-1] for side in self.fusion.sides)]

    @property
    def _starts(self) -> list[Size]:
        """Those that lie within a row of the weights, and so must be aligned."""
        return [] if self.right_k_major else [side.start for side in self.fusion.sides]

    def _engines(self, sizes: Sizes) -> list[Engine]:
        return [] if any(start.at(sizes) % 8 for start in self._starts) else super()._engines(sizes)

    def _epilogue(self, tma: bool) -> str:
        names = Names()
        totals = {side.total: names.claim(self.program.name_of(side.total)) for side in self.fusion.sides}
        return epilogue.functor(self.program, self.region, totals, self.stored, (), self._source, tma)

    def _operands(self) -> str:
        return f"kforge::Paired<{super()._operands()}>"

    def _pointers(self) -> list[str]:
        axis = self.right.axes.index(len(self.region.shape) - 1)
        sides = (
            f"{{{self._pointer(weights)}, {expressions.size(weights.shape[axis])}, {expressions.size(start)}}}"
            for _, weights, start in self.fusion.sides
        )
        return [self._pointer(self.left.node), f"{{{', '.join(sides)}}}"]

    def conditions(self, config: GemmConfig) -> list[str]:
        first, second = (side.total.shape[-1] for side in self.fusion.sides)
        alike = [f"{expressions.size(first)} == {expressions.size(second)}"] * (first != second)
        return alike + multiples_of_8(self._starts) + super().conditions(config)


def _region(parts: Sequence[Region]) -> Region:
    region = merged(parts, parts[-1], f"{parts[-2].name}_with_{parts[-1].name}")
    region.kind, region.loop = parts[-2].kind, parts[-2].loop
    return region


def _of_two(program: Program, first: Region, second: Region) -> Fusion | Refusal | None:
    parts, totals = [first, second], first.anchors + second.anchors
    (left, right), (other_left, other_right) = (total.operands for total in totals)
    if left != other_left:
        return None
    dtypes = {program.buffers[each.node].dtype for each in (right, other_right)}
    if right.axes != other_right.axes or len(dtypes) > 1:
        return Refusal(parts, "their weights differ in layout or type")
    sides, forwarded = [_Side(total, total.operands[1].node) for total in totals], aligned(second)
    if copies := _copies(program, sides):
        forwarded |= {(part, side.weights) for part, side in zip(parts, sides, strict=True)}
        parts, sides = [copies[0], *parts], copies[1]
    return _Dual(_region(parts), parts, forwarded, sides=sides)


def _of_siblings(program: Program, gemms: Sequence[Region]) -> Iterator[Fusion | Refusal]:
    """Pairs that only share their left operand, as keys and values do. Their widths need be equal only when timed.

    Weights' gradients are left alone, since one of them may also have a bias gradient to take.
    """
    waiting: dict[Hashable, Region] = {}
    for second in (each for each in gemms if not count_batch_axes(each.anchors[0])):
        left = second.anchors[0].operands[0]
        if left.axes[-1] < len(second.shape):
            continue
        key = left, *map(second.shape[-1].at, program.task.shapes.values())
        first = waiting.get(key)
        if first is None or first in program.cover.needs(second) or len(first.writes + second.writes) > MOST_RESULTS:
            waiting[key] = second
        elif offer := _of_two(program, waiting.pop(key), second):
            yield offer


def _copies(program: Program, sides: Sequence[_Side]) -> tuple[Region, list[_Side]] | None:
    """A region that only cuts out the two weights, and the sides that read them where they lie instead."""
    direct = []
    for total, copy, _ in sides:
        start = slices.start_of(copy, total.operands[1].axes.index(len(total.shape) - 1))
        if start is None or program.readers[copy] != [total] or copy not in program.intermediates:
            return None
        source = copy.operands[0].node
        if program.buffers[source].dtype is not program.buffers[copy].dtype:
            return None
        direct.append(_Side(total, source, start))
    region = program.cover.home(sides[0].weights)
    return (region, direct) if set(region.members) == {side.weights for side in sides} else None


def _of_halves(program: Program, wide: Region, reader: Region) -> Fusion | None:
    """`reader` takes two slices of the columns of `wide`'s result, such as a gate and what it gates."""
    (gemm,), parts = wide.anchors, [wide, reader]
    if reader.kind != Pointwise.KIND or reader.shape[:-1] != wide.shape[:-1]:
        return None
    sides, places = [], _places(program, reader)
    for each, index in places:
        is_computed = each in reader.members or each not in program.buffers
        if each in wide.members or (is_computed and each.source in wide.members):
            start = slices.start_of(each, len(wide.shape) - 1)
            if start is None or each.source is not gemm or (each.shape, index) != (reader.shape, home(gemm)):
                return None
            sides.append(_Side(each, gemm.operands[1].node, start))
    if len(sides) != 2:
        return None
    sides.sort(key=lambda side: side.start.order)

    # What else is wanted of the wide result is stored a half at a time
    half, stores = reader.shape[-1], []
    for whole, start in itertools.product(program.needed(wide, parts), (ZERO, half)):
        if wide.shape[-1] != half.combine("+", half):
            return None
        value = slices.cut(whole, len(whole.shape) - 1, start, half)
        if (value, home(whole)) not in places:
            return None
        stores.append(Stored(value, whole, start))
    stores += [Stored(each, each) for each in program.needed(reader, parts)]
    return _Dual(_region(parts), parts, {(reader, gemm)}, sides=sides, stores=stores)


def _places(program: Program, region: Region) -> dict[Place, None]:
    """All that a pointwise region computes or loads."""
    pending = [(member, home(member)) for member in region.members]
    places = dict.fromkeys(pending)
    for each, index in pending:
        if each in region.members or each not in program.buffers:
            fresh = dict.fromkeys(place for place in operands(each, index) if place not in places)
            pending += fresh
            places |= fresh
    return places
