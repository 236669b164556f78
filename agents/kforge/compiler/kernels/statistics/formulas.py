"""Writes reductions along a row in terms of statistics that a part of the row can have by itself.

A sum whose terms need an earlier reduction is taken apart: `exp(x - r)` and `(x - r) ** 2` have statistics that can be
moved to any `r` afterwards, and what is linear in `r` is summed without it.
"""

from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from kforge.compiler.ir import Kind, Node, Number
from kforge.compiler.ir.graph import in_order
from kforge.compiler.kernels.printer import Place, home, operands
from kforge.compiler.schedule.chunks import is_along_rows, is_pick
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Region

_FOLDS = ("sum", "prod", "max", "min")
_MOST_STATISTICS, _DEEPEST = 6, 12  # a thread holds the states of two rows beside its accumulators


class Form(Enum):
    FOLD = auto()
    EXP_SUM = auto()
    SQUARES = auto()
    PICK = auto()


class Statistic(NamedTuple):
    """Of the product of its `factors`. `of` is the reduction of a fold, the exponential of such a sum, or the pick."""

    form: Form
    factors: tuple[Place, ...]
    of: Node | str = ""


class Total(NamedTuple):
    """A whole row's statistic, moved `about` a value of the row if it is a sum of exponentials or of squares."""

    statistic: Statistic
    about: Place | None = None


class OfRow(NamedTuple):
    place: Place


class Applied(NamedTuple):
    op: str
    operands: tuple["Total | OfRow | Applied", ...]


Formula = Total | OfRow | Applied


class NeedsWholeRows(Exception):
    """Its text says why."""


class Formulas:
    """For the parts after a GEMM, which compute one value a row. `of` has a formula for each reduction and pick.

    Of the nodes that they have `computed`, the `late` ones need some result of the whole row.
    """

    def __init__(self, program: Program, gemm: Region, parts: Sequence[Region]) -> None:
        self._program, self._lane = program, len(gemm.shape) - 1
        members = {each for part in parts for each in part.members}
        cone = in_order(
            (each for part in parts for each in part.members),
            lambda each: each.operands if each in members or each not in program.buffers else (),
        )
        self.computed = [each for each in cone if each in members or each not in program.buffers]
        results = [each for each in self.computed if each.over or each.source in gemm.members]
        self.late = set(results)
        for each in self.computed:
            self.late.update([each] if any(edge.node in self.late for edge in each.operands) else ())
        self.of = _sharing_maxima({each: self._formula(each) for each in results})
        self.statistics = list(dict.fromkeys(x.statistic for each in self.of.values() for x in _totals(each)))
        if len(self.statistics) > _MOST_STATISTICS:
            raise NeedsWholeRows(f"an epilogue keeps at most {_MOST_STATISTICS} statistics of a row")

    def _formula(self, each: Node) -> Formula:
        source = each.operands[0].node
        values = source, home(source)
        if is_pick(each) and not each.operands[0].mask and self.late.isdisjoint(x.node for x in each.operands):
            return Total(Statistic(Form.PICK, (values,), each))
        if is_along_rows(each) and each.number is Number.FLOAT and each.op in _FOLDS:
            if source not in self.late:
                return Total(Statistic(Form.FOLD, (values,), each.op))
            if each.op == "sum" and (found := self._sum(values, (), _DEEPEST)):
                return found
        raise NeedsWholeRows(f"`{self._program.name_of(each)}` cannot be put together from parts of a row")

    def _sum(self, place: Place, weights: tuple[Place, ...], depth: int) -> Formula | None:
        """Of the values at `place` times the `weights`, which are the same for all rows."""
        each, index = place
        if self._lane not in index:
            return Applied("multiply", (OfRow(place), Total(Statistic(Form.FOLD, weights, "sum"))))
        if each not in self.late:
            return Total(Statistic(Form.FOLD, (*weights, place), "sum"))
        if each.kind is not Kind.MAP or not depth:
            return None
        parts = operands(each, index)
        if each.op in ("add", "subtract", "negative", "copy"):
            sums = [self._sum(part, weights, depth - 1) for part in parts]
            return Applied(each.op, tuple(filter(None, sums))) if all(sums) else None
        if each.op == "exp" or _is_square(each, parts):
            return None if weights else self._about(each, *parts[0])
        for own, other in {"multiply": (parts, parts[::-1]), "divide": (parts,)}.get(each.op, ()):
            if self._lane not in other[1]:
                inner = self._sum(own, weights, depth - 1)
                return inner and Applied(each.op, (inner, OfRow(other)))
            if each.op == "multiply" and other[1] == (self._lane,):
                return self._sum(own, (*weights, other), depth - 1)
        return None

    def _about(self, outer: Node, inner: Node, index: tuple[int, ...]) -> Total | None:
        if inner.kind is not Kind.MAP or inner.op != "subtract":
            return None
        values, centre = operands(inner, index)
        if values[0] in self.late or self._lane in centre[1]:
            return None
        if outer.op == "exp":
            return Total(Statistic(Form.EXP_SUM, (values,), outer), centre)
        return Total(Statistic(Form.SQUARES, (values,)), centre)


def _is_square(each: Node, parts: Collection[Place]) -> bool:
    return each.op == "square" or (each.op == "multiply" and len(set(parts)) == 1)


def _totals(formula: Formula) -> Iterator[Total]:
    if isinstance(formula, Total):
        yield formula
    for each in formula.operands if isinstance(formula, Applied) else ():
        yield from _totals(each)


def _sharing_maxima(formulas: dict[Node, Formula]) -> dict[Node, Formula]:
    """A sum of exponentials knows the maximum of its terms, and one serves every shift of the same terms."""
    sums = (x.statistic for each in formulas.values() for x in _totals(each) if x.statistic.form is Form.EXP_SUM)
    by_terms = {each.factors: each for each in sums}

    def shared(formula: Formula) -> Formula:
        if isinstance(formula, Applied):
            return Applied(formula.op, tuple(map(shared, formula.operands)))
        if isinstance(formula, Total) and (formula.statistic.form is Form.EXP_SUM or formula.statistic.of == "max"):
            return formula._replace(statistic=by_terms.get(formula.statistic.factors, formula.statistic))
        return formula

    return {each: shared(formula) for each, formula in formulas.items()}
