"""Prints what the epilogue adds to a row's statistics, and what the second kernel makes of them."""

from functools import reduce
from typing import NamedTuple

from kforge.compiler.ir import Node, Number
from kforge.compiler.ir.reductions import REDUCTIONS
from kforge.compiler.ir.sizes import written
from kforge.compiler.kernels import expressions
from kforge.compiler.kernels.expressions import Code
from kforge.compiler.kernels.printer import Body, Evaluate, home
from kforge.compiler.kernels.statistics.formulas import Applied, Form, Formula, Formulas, OfRow, Statistic
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Index, Region


class Field(NamedTuple):
    """Of the state. `terms` names the array that it takes in, and `arguments` are all that its `add` gets."""

    name: str
    c_type: str
    terms: str
    arguments: str


class TermsBody(Body):
    """At the eight accumulators that a lane has of one row."""

    _HAS_NEIGHBOURS = False

    def __init__(self, program: Program, region: Region, formulas: Formulas) -> None:
        super().__init__(program, region, {region.anchors[0]: "total[i]"})
        self._names.claim("state")
        self.fields = {each: self._field(each) for each in formulas.statistics}

    def _field(self, statistic: Statistic) -> Field:
        form, factors, of = statistic
        name = self._names.claim(of if isinstance(of, str) and of else form.name.lower())
        terms, codes = self._names.claim(f"{name}_terms"), [self._value(*each) for each in factors] or [Code("1.0f")]
        product = reduce(lambda a, b: expressions.operation("multiply", Number.FLOAT, [a, b]), codes)
        self.lines.append(f"{terms}[i] = {product};")
        if form is Form.PICK and isinstance(of, Node):
            loops = self._loops_of(of, home(of), self._before_loop)
            column = expressions.size(written(of.operands[0].indices[-1]), loops)
            return Field(name, "kforge::PartialPick", terms, f"at, {terms}, {column}")
        if form is Form.FOLD:
            c_type = f"kforge::PartialFold<{REDUCTIONS[str(of)].cpp}<float>>"
        elif form is Form.EXP_SUM:
            c_type = f"kforge::PartialExpSum</*FAST=*/{str(of in self._program.fast).lower()}>"
        else:
            c_type = "kforge::PartialSquares"
        return Field(name, c_type, terms, f"at, {terms}")


class FinishBody(Body):
    """At a vector of the rows' results. Only its first element exists, and `state` is that row's."""

    def __init__(self, program: Program, region: Region, formulas: Formulas, terms: TermsBody) -> None:
        super().__init__(program, Region(region.kind, region.shape[:-1], region.members), {})
        self._names.claim("state")
        self._formulas, self._fields = formulas.of, terms.fields

    def _compute(self, each: Node, index: Index, value: Evaluate) -> Code:
        return self._of(self._formulas[each]) if each in self._formulas else super()._compute(each, index, value)

    def _operands_first(self, each: Node, index: Index) -> None:
        """It would go on into the terms of a reduction."""

    def _of(self, formula: Formula) -> Code:
        if isinstance(formula, OfRow):
            return self._value(*formula.place)
        if isinstance(formula, Applied):
            return expressions.operation(formula.op, Number.FLOAT, list(map(self._of, formula.operands)))
        field = f"state.{self._fields[formula.statistic].name}"
        return Code(f"{field}.about({self._value(*formula.about)})" if formula.about else f"{field}.value")
