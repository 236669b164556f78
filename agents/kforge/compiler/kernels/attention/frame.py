"""The sweeps of one kernel together: their loops, their operands and their softmax."""

from collections.abc import Collection, Sequence

from kforge.compiler.ir import Node
from kforge.compiler.ir.algebra import Expr, Loop
from kforge.compiler.ir.sizes import ONE, Size, count, written
from kforge.compiler.kernels.attention import softmax
from kforge.compiler.schedule.scores.matrices import Scores
from kforge.compiler.schedule.scores.sweeps import Operand


class Frame:
    """The loops are `batch`, `rows`, `groups` and `position`, by their numbers. The last two are the columns."""

    def __init__(self, scores: Scores, anchors: Collection[Node]) -> None:
        self.sweeps = sweeps = [scores.sweeps[each] for each in anchors]
        self.results = [each for each in sweeps if each.values or each.is_matrix]
        self.sums = [each for each in sweeps if each not in self.results and each.anchor.op == "sum"]
        self.peak = next((each for each in sweeps if each.anchor.op == "max"), None)
        self.exponentials = {
            softmax.exponential(self.peak, each, scores.nodes) for each in self.results + self.sums if self.peak
        }
        self.products = max((each.products for each in sweeps), key=len)
        self.streams = [each.streamed for each in self.products]
        self.streams += dict.fromkeys(x.values for x in self.results if x.values and x.values not in self.streams)

        first = sweeps[0]
        self.sizes, self.position, self.summed = first.outer + first.columns, first.position, first.summed
        self.is_matrix = first.is_matrix
        self.batch = range(max(each.batch_axes for each in sweeps))
        self.rows = range(len(self.batch), len(first.outer))
        self.groups = [axis for axis in range(len(first.outer), len(self.sizes)) if axis != self.position]

    @property
    def exponential(self) -> softmax.Exponential | None:
        return next(iter(self.exponentials), None)

    def count(self, loops: Sequence[int]) -> Size:
        return count(self.sizes[axis] for axis in loops)

    @property
    def extent(self) -> list[Size]:
        """As `kforge::attention::Extent` has it."""
        return list(map(self.count, (self.batch, self.rows[:-1], self.rows[-1:], self.groups, [self.position])))

    @property
    def weighed(self) -> tuple[int, ...]:
        """For each GEMM, the stream that has its values."""
        return tuple(self.streams.index(each.values) for each in self.results if each.values)

    @property
    def pitches(self) -> list[Size] | None:
        """From row to row of each resident operand, and then of each stream. None unless those rise evenly."""
        axis, found = self.rows[-1], []
        for start in (each.resident.start for each in self.products):
            pitch, rest = start.linear_in(Loop(axis, self.sizes[axis].expr))
            if pitch.loops or axis in rest.loops:
                return None
            found.append(pitch)
        pitches = list(map(written, [*found, *map(self.sweeps[0].pitch, self.streams)]))
        return pitches if all(map(ONE.never_above, pitches)) else None

    @property
    def steps(self) -> list[Size]:
        """If these are multiples of eight elements, every row of every operand is aligned."""
        operands = [*self.streams, *(each.resident for each in self.products)]
        widths = [each.width for each in operands]
        steps = (step for each in operands for step in _steps(each) if not any(map(step.is_multiple_of, widths)))
        return [step for step in dict.fromkeys([*widths, *steps]) if not step.is_multiple_of(8)]


def _steps(operand: Operand) -> list[Size]:
    """What its start is a sum of multiples of."""
    factors: dict[object, Expr] = {}
    for monomial, factor in operand.start.terms:
        moving = tuple(each for each in monomial if Expr.of(each[0]).loops)
        fixed = tuple(each for each in monomial if each not in moving)
        factors[moving] = factors.get(moving, Expr()) + Expr([(fixed, factor)])
    return list(map(written, factors.values()))
