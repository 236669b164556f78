"""Prints the work on pairs of columns, at a vector whose column counts within `at.head`."""

from kforge.compiler.ir import Node
from kforge.compiler.ir.algebra import Expr
from kforge.compiler.ir.movements import flat, loop
from kforge.compiler.ir.sizes import written
from kforge.compiler.kernels import expressions
from kforge.compiler.kernels.expressions import Code
from kforge.compiler.kernels.printer import Body, Evaluate, operands
from kforge.compiler.kernels.rotary.pairs import Pairs
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Index, Region

TOTALS = "total", "partner"
FRAGMENT = 32  # the columns that a vector's elements spread over, where it lies as the accumulators do


class PairsBody(Body):
    """`group` has the reader's shape, and the GEMM's members too."""

    def __init__(self, program: Program, group: Region, pairs: Pairs) -> None:
        super().__init__(program, group, {group.anchors[0]: "total[i]"}, holder="in.")
        self._names.claim("partner")
        self._pairs, self._counters = pairs, {self._ROW: pairs.rows, "at.head": pairs.heads}

    def _gather(self, each: Node, index: Index, value: Evaluate) -> Code:
        if (offsets := self._pairs.views.get((each, index))) is None:
            return super()._gather(each, index, value)
        code = Code("partner[i]" if offsets - {0} else "total[i]")
        if 0 in offsets and offsets - {0}:
            offset = expressions.size(written(self._pairs.offset((each, index))), self._coordinate)
            code = Code(f"({offset} == 0 ? total[i] : partner[i])")
        code = self._of_total(each.operands[0].node, code)
        return expressions.masked(each.operands[0].mask, code, "0.0f", self._loops_of(each, index, value))

    def _of_total(self, each: Node, total: Code) -> Code:
        """A value that differs from column to column only by the GEMM's total."""
        if each is self._group.anchors[0]:
            return total
        places = operands(each, (*self._pairs.rows, self._lane))
        codes = [self._of_total(x, total) if self._lane in index else self._value(x, index) for x, index in places]
        return expressions.operation(each.op, each.number, codes, each in self._program.fast)

    def _coordinate(self, loop: int) -> Code:
        """A row's number is divided in 32 bits. In 64 that is a call, round which the accumulators would spill."""
        rows = self._pairs.rows
        if loop not in rows or len(rows) == 1:
            return super()._coordinate(loop)
        at, sizes = rows.index(loop), [self._loops[axis] for axis in rows]
        text = "unsigned(at.row)" + f" / unsigned({expressions.product(sizes[at + 1 :])})" * (loop != rows[-1])
        return Code(f"int64_t({text}" + f" % unsigned({expressions.size(sizes[at])})" * (at > 0) + ")")

    def _takes_vectors(self, each: Node, index: Index) -> bool:
        """A head's width is known, so a table's offsets and masks can be tried at each of its columns."""
        if self._lane not in index or any(self._lane in own for _, own in operands(each, index)):
            return False
        pairs, edge, lane = self._pairs, each.operands[0], index.index(self._lane)
        width, length = self._loops[self._lane], edge.node.shape[-1]
        is_aligned = pairs.is_fixed(length.expr) and length.at(pairs.pinned) % 8 == 0
        units = [Expr.of(8), width.expr, *[length.expr] * is_aligned]
        terms = (Expr([term]) for term in (flat(edge.indices, edge.node.shape) - loop(lane, width)).terms)
        start = sum((x for x in terms if lane in x.loops or not any(map(x.is_multiple_of, units))), Expr())
        tests = [test for test in edge.mask if lane in test.loops]
        if not all(own.loops <= {lane} and pairs.is_fixed(own) for own in (start, *tests)):
            return False
        starts = pairs.along(written(start), lane)
        found = [starts, *(pairs.along(written(test), lane) >= 0 for test in tests)]
        vectors = [own.reshape(-1, 8 if pairs.width % FRAGMENT else FRAGMENT) for own in found]
        return not (starts % 8).any() and all((own == own[:, :1]).all() for own in vectors)
