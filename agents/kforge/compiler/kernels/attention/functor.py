"""Prints the `Sweep` type that attention/sweep.cuh describes."""

import math
from collections.abc import Sequence
from functools import reduce

from kforge.compiler.ir.algebra import Expr
from kforge.compiler.ir.movements import flat, loop, unflat
from kforge.compiler.ir.sizes import written
from kforge.compiler.kernels import expressions
from kforge.compiler.kernels.attention import softmax
from kforge.compiler.kernels.attention.frame import Frame
from kforge.compiler.kernels.attention.masks import added_masks, masks
from kforge.compiler.kernels.attention.printer import Printer, Scope, part_of
from kforge.compiler.kernels.expressions import Code
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.scores.sweeps import Operand, Place, places

_LONGEST_BOUND = 64  # operations


class Functor:
    """Each attribute is a part of the template: a scope, and what its function returns."""

    def __init__(self, program: Program, frame: Frame) -> None:
        self.program, self.frame, self.printer = program, frame, Printer(program, frame)
        terms = [each.term for each in frame.results + frame.sums]
        products = {each.place: f"products[{at}]" for at, each in enumerate(frame.products)}
        self.first = Scope(self.printer, known=products)  # of `score`, or without a softmax of `terms`
        if frame.peak:
            self._find_masks([frame.peak.term], -math.inf)
            self._softmax(frame.peak.term, Place(frame.peak.anchor, tuple(range(len(frame.peak.outer)))))
        else:
            self._find_masks(terms, 0)
            self.term_scope = self.first
        self.terms = [self.term_scope.value(each) for each in terms]
        self.residents = [self._address(each.resident) for each in frame.products]
        self.streams = list(map(self._address, frame.streams))
        self.pitches = [expressions.size(written(frame.sweeps[0].pitch(each))) for each in frame.streams]

    def _softmax(self, score: Place, peak: Place) -> None:
        printer, exponential = self.printer, self.frame.exponential
        scalings, self.scale_scope = softmax.scalings(score, printer.matrix), Scope(printer)
        self.first.same |= {scaled: plain for scaled, plain, _ in scalings}
        self.scale = reduce(printer.product, self.scale_scope.factors(scalings) or [Code("1.0f")])
        self.score = self.first.value(score)
        self.shift_scope = Scope(printer, known={peak: "peak"})
        self.shift = self.shift_scope.value(exponential.shift if exponential else peak)
        self.term_scope = Scope(printer, known={exponential.place: "products[0]"} if exponential else {})

    def _find_masks(self, terms: Sequence[Place], empty: float) -> None:
        """One that is data is only applied if it differs between the groups of a tile, or in a sum of matrices."""
        printer, frame = self.printer, self.frame
        self.bound_scope, self.keep_scope = Scope(printer), Scope(printer)
        self.bounds, self.keeps, taken, loops = list[str](), list[str](), dict[Place, bool](), set[int]()
        for place, needed in masks(terms, empty, printer.matrix, self.program.cuts).items():
            if len(places([place])) <= _LONGEST_BOUND and (bound := printer.interval(place, self.bound_scope)):
                self.bounds.append(bound if needed else f"logical_not({bound})")
            elif not frame.is_matrix and set(place.loops).isdisjoint([*frame.rows[:-1], *frame.groups]):
                self.keeps.append("!" * (not needed) + self.keep_scope.named(place))
                loops.update(place.loops)
            else:
                continue
            taken[place] = needed
        self.first.masks = taken

        # Floats that differ from head to head are a bias, and a table would only read them once more
        heads = [*frame.rows[:-1], *frame.groups] or frame.batch[-1:]
        for place in added_masks(terms, empty, printer.matrix, self.program.cuts):
            if heads and not frame.is_matrix and set(place.loops).isdisjoint(heads):
                self.keeps.append(f"{self.keep_scope.named(place)} != -INFINITY")
                loops.update(place.loops)
        self.bound = reduce(lambda a, b: f"logical_and({a}, {b})", self.bounds or ["point(1)"])

        # The table has a part for each of the batches that differ in their masks
        axes = [axis for axis in frame.batch if axis in loops]
        sizes, self.masks = [frame.sizes[axis] for axis in axes], expressions.size(frame.count(axes))
        self.mask_of = self.keep_scope.index(flat([loop(axis, frame.sizes[axis]) for axis in axes], sizes))
        own = dict(zip(axes, unflat(loop(0, frame.count(axes)), sizes), strict=False))
        batch = flat([own.get(axis, Expr()) for axis in frame.batch], frame.sizes[: len(frame.batch)])
        self.batch_with_mask = expressions.size(written(batch), lambda _: Code("mask"))

    @property
    def resident_tensors(self) -> list[str]:
        return self._tensors[: len(self.frame.products)]

    @property
    def streamed_tensors(self) -> list[str]:
        return self._tensors[len(self.frame.products) :]

    @property
    def _tensors(self) -> list[str]:
        operands = [*(each.resident for each in self.frame.products), *self.frame.streams]
        pairs = zip(operands, self.frame.pitches or (), strict=True)
        return [f"Strided{{p.{self.program.buffers[x.source].name}, {expressions.size(pitch)}}}" for x, pitch in pairs]

    @property
    def sharing(self) -> list[Code]:
        """For a sum of matrices: how many results there are, and how many matrices each has."""
        return [expressions.size(self.frame.count(axes)) for axes in self._kept_and_summed]

    @property
    def matrix(self) -> Code:
        """The number of a `result`'s matrix `n`."""
        frame, at = self.frame, dict[int, Expr]()
        for number, axes in enumerate(self._kept_and_summed):
            at |= zip(axes, unflat(loop(number, frame.count(axes)), [frame.sizes[x] for x in axes]), strict=False)
        index = flat([at[axis] for axis in sorted(at)], frame.sizes[: len(at)])
        return expressions.size(written(index), lambda number: Code(("result", "n")[number]))

    @property
    def _kept_and_summed(self) -> tuple[Sequence[int], Sequence[int]]:
        return [axis for axis in range(self.frame.rows[-1]) if axis not in self.frame.summed], self.frame.summed

    def _address(self, operand: Operand) -> str:
        scope, frame = Scope(self.printer), self.frame

        def coordinate(axis: int) -> Code:
            if axis not in frame.rows:
                return scope.coordinate(axis)
            return Code(f"int64_t({part_of(frame, frame.rows, axis)})")

        start = expressions.size(written(operand.start), coordinate)
        return f"p.{self.program.buffers[operand.source].name} + {expressions.total([start])}"
