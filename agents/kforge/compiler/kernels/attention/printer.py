"""Prints the elementwise work of a sweep. What a whole batch, row or column shares is computed once for it."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce

from kforge.compiler.ir import Kind, Node, Number
from kforge.compiler.ir.algebra import Expr
from kforge.compiler.ir.elementwise import call
from kforge.compiler.ir.graph import in_order
from kforge.compiler.ir.movements import flat, loop
from kforge.compiler.ir.operators import OPERATORS
from kforge.compiler.ir.sizes import written
from kforge.compiler.ir.views import View, whole
from kforge.compiler.kernels import expressions
from kforge.compiler.kernels.attention import softmax
from kforge.compiler.kernels.attention.frame import Frame
from kforge.compiler.kernels.expressions import C_TYPES, Code
from kforge.compiler.schedule.names import Names
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.scores.sweeps import Place, places
from kforge_toolchain.task import DType

_PARAMETERS = "batch row column loaded products index Index peak MASKED rows groups columns"
# What attention/interval.cuh has, of integers and truth values
_ON_INTERVALS = """negative add subtract multiply maximum minimum absolute where floor_divide less greater less_equal
greater_equal equal not_equal logical_not logical_and logical_or""".split()


class Scope:
    """The body of one function. One with a `holder` returns a struct of that name, with the `fields` that others read.

    `known` are the values that it is given. Those in `same` are printed as another, and the `masks` are taken to hold
    unless the tile is MASKED.
    """

    def __init__(self, printer: "Printer", holder: str = "", known: Mapping[Place, str] | None = None) -> None:
        self.lines: list[str] = []
        self.loads = 0
        self.fields: dict[str, str] = {}
        self.same: dict[Place, Place] = {}
        self.masks: Mapping[Place, bool] = {}
        self._printer, self._holder, self._names = printer, holder, Names(_PARAMETERS.split())
        self._values = {place: Code(text) for place, text in (known or {}).items()}
        self._given = set(self._values)

    @property
    def size(self) -> int:
        """The bytes of its struct, at most."""
        return -(-len(self.fields) * (8 if "int64_t" in self.fields.values() else 4) // 16) * 16

    @property
    def alignment(self) -> int:
        """So that one load reads several fields."""
        return 16 if len(self.fields) > 2 else 8 if len(self.fields) > 1 or "int64_t" in self.fields.values() else 4

    def value(self, place: Place) -> Code:
        if place in self.same:
            return self.value(self.same[place])
        if place not in self._values:
            home = self._printer.home(place)
            if home and home is not self and self._given.isdisjoint(places([place], self._printer.program.buffers)):
                code = home.field(home.named(place), C_TYPES[place.node.number])
            else:
                code = self._compute(place)
                if place.node.operands or place.node.kind is Kind.INPUT:
                    code = self.define(self._printer.name_of(place.node), C_TYPES[place.node.number], code)
            if place in self.masks:
                code = Code(f"(!MASKED || {code})" if self.masks[place] else f"(MASKED && {code})")
            self._values[place] = code
        return self._values[place]

    def named(self, place: Place) -> str:
        return self.value(place).text

    def define(self, wanted: str, c_type: str, code: Code | str) -> Code:
        name = self._names.claim(wanted)
        self.lines.append(f"const {c_type} {name} = {code};")
        return Code(name)

    def field(self, name: str, c_type: str) -> Code:
        self.fields[name] = c_type
        return Code(f"{self._holder}.{name}")

    def coordinate(self, axis: int) -> Code:
        printer, frame = self._printer, self._printer.frame
        if axis == frame.position:
            return Code("int64_t(unsigned(at.column))")  # so that it compares with a row in 32 bits
        if axis in frame.groups:
            sizes = [frame.sizes[each] for each in frame.groups]
            return expressions.coordinate("int64_t(at.group)", sizes, frame.groups.index(axis))
        home, axes = (printer.batch, frame.batch) if axis in frame.batch else (printer.row, frame.rows)
        if axis not in printer.coordinates:
            printer.coordinates[axis] = home.define(f"axis_{axis}", "unsigned", part_of(frame, axes, axis)).text
        name = printer.coordinates[axis]
        return Code(f"int64_t({name if home is self else home.field(name, 'unsigned')})")

    def index(self, index: Expr) -> Code:
        """Over the sweep's loops."""
        return expressions.size(written(index), self.coordinate)

    def _compute(self, place: Place) -> Code:
        each, printer = place.node, self._printer
        self.loads += each in printer.program.buffers or bool(each.source)
        if each in printer.program.buffers:
            return Code(f"kforge::widen({self._load(place)})")
        if each.kind is Kind.CONSTANT:
            return expressions.constant(each)
        if each.kind is Kind.SCALAR:
            return Code(f"p.{each.op}")
        if each.kind is Kind.IOTA:
            return self.coordinate(place.loops[0])
        if each.source:
            return self._picked(place)
        parts = place.operands
        if each.op == "subtract" and all(part.node.kind is Kind.IOTA for part in parts):
            return Code("int64_t(int({}) - int({}))".format(*map(self.value, parts)))  # quicker to make a float of
        if each in printer.matrix and printer.program.task.dtype.size == 2 and (fused := self._with_fma(place)):
            return fused
        if each.op == "divide" and each in printer.matrix and len(parts[1].loops) < len(place.loops):
            return printer.product(self.value(parts[0]), self.value(reciprocal(parts[1])), each)
        if each.op == "multiply" and each in printer.matrix and each.number is Number.FLOAT:
            return printer.product(self.value(parts[0]), self.value(parts[1]), each)
        if each.op == "tanh" and each in printer.matrix and printer.may_be_rounded(parts[0]):
            return Code(f"kforge::attention::approximate_tanh({self.value(parts[0])})")
        return expressions.operation(each.op, each.number, list(map(self.value, parts)), printer.is_fast(each))

    def _with_fma(self, place: Place) -> Code | None:
        """A softmax's gradient has `exp(scale * product - a)` and `b * (product - c)`. Each takes one FMA, if what a
        row or a column shares is multiplied ahead."""
        printer, op = self._printer, place.node.op
        difference, *others = sorted(place.operands, key=lambda each: each.node not in printer.matrix)
        if difference.node.op != "subtract" or (shift := difference.operands[1]).node in printer.matrix:
            return None
        score = difference.operands[0]
        if op == "multiply" and score.node.kind is Kind.CONTRACT and others[0].loops == shift.loops:
            if others[0].node in printer.matrix or place.node in printer.in_exponent:
                return None
            ahead = self.value(_times(shift, whole(others[0].node)))
            return Code(f"fmaf({self.value(score)}, {self.value(others[0])}, -({ahead}))")
        scalings, product = softmax.peeled(score, printer.matrix)
        if op == "exp" and product.node.kind is Kind.CONTRACT and printer.is_fast(place.node):
            scale = reduce(printer.product, self.factors(scalings), Code("kforge::attention::LOG2_E"))
            ahead = self.value(_times(shift, math.log2(math.e)))
            return Code(f"kforge::fast_exp2(fmaf({self._unscaled(score)}, {scale}, -({ahead})))")
        return None

    def factors(self, scalings: Iterable[tuple[Place, Place, Place]]) -> list[Code]:
        return [self.value(reciprocal(by) if scaled.node.op == "divide" else by) for scaled, _, by in scalings]

    def _unscaled(self, score: Place) -> Code:
        if score.node.kind is not Kind.MAP:
            return self.value(score)
        matrix = self._printer.matrix
        if score.node.op != "where":
            return self._unscaled(next(each for each in score.operands if each.node in matrix))
        parts = [self._unscaled(each) if each.node in matrix else self.value(each) for each in score.operands]
        return expressions.operation("where", Number.FLOAT, parts)

    def _load(self, place: Place) -> Code:
        printer, buffer = self._printer, self._printer.program.buffers[place.node]
        at = [loop(axis, printer.frame.sizes[axis]) for axis in place.loops]
        loader = printer.loaded if self is printer.column else self
        element = f"p.{buffer.name}[{loader.index(flat(at, place.node.shape))}]"
        if loader is self:
            return Code(element)
        return loader.field(loader.define(buffer.name, buffer.dtype.c_type, element).text, buffer.dtype.c_type)

    def _picked(self, place: Place) -> Code:
        """Of a view or a gather, whose loops are its axes and then the indices that are data."""
        edge, rank = place.node.operands[0], len(place.loops)

        def loops(at: int) -> Code:
            return self.coordinate(place.loops[at]) if at < rank else self.value(place.operands[at - rank])

        offset = expressions.size(written(flat(edge.indices, edge.node.shape)), loops)
        element = Code(f"kforge::widen(p.{self._printer.program.buffers[edge.node].name}[{offset}])")
        return expressions.masked(edge.mask, element, "0.0f" if place.node.number is Number.FLOAT else "0", loops)


class Printer:
    """Holds the scopes that all of a sweep's functions share."""

    def __init__(self, program: Program, frame: Frame) -> None:
        self.program, self.frame, self.matrix = program, frame, program.scores.nodes
        self.batch, self.row, self.column, self.loaded = (Scope(self, x) for x in ("batch", "row", "column", "loaded"))
        self.coordinates: dict[int, str] = {}
        exponents = (x for x in self.matrix if x.kind is Kind.MAP and x.op == "exp")
        self.in_exponent = set(in_order(edge.node for each in exponents for edge in each.operands))

    def home(self, place: Place) -> Scope | None:
        """None for what is computed where it is needed. A column's value goes through shared memory."""
        each, loops = place.node, set(place.loops).difference(self.frame.batch)
        if not (each.operands or each.kind is Kind.INPUT) or each in self.matrix:
            return None
        if loops.issubset(self.frame.rows):
            return self.row if loops else self.batch
        return self.column if each.is_data and loops.isdisjoint(self.frame.rows) else None

    def name_of(self, each: Node) -> str:
        return (
            self.program.name_of(each)
            if each in self.program.readers
            else "reciprocal"
            if each.op == "divide"
            else "scaled"
        )

    def is_fast(self, each: Node) -> bool:
        """A comparison with a row's maximum does not rule that out here, since it only looks for an empty row."""
        if each not in self.matrix or self.program.task.dtype.size > 2:
            return each in self.program.fast
        return each in self.program.fast or not OPERATORS[each.op].fast_is_absolute

    def may_be_rounded(self, score: Place) -> bool:
        """Whether it is just a multiple of a GEMM's result, which PyTorch would round to bfloat16. A bias is exact."""
        while score.node.kind is Kind.MAP and score.node.op in ("multiply", "divide", "copy"):
            score, *others = sorted(score.operands, key=lambda each: each.node not in self.matrix)
            if any(each.loops for each in others):
                return False
        return score.node.kind is Kind.CONTRACT and self.program.task.dtype is DType.BFLOAT16

    def product(self, left: Code, right: Code, each: Node | None = None) -> Code:
        """A score is rounded as it was for its row's maximum, which an FMA would not do.

        That shows in float32, and where a mask may have made the score huge before it is scaled.
        """
        factors = [edge.node for edge in each.operands] if each and each in self.in_exponent else []
        if self.program.task.dtype.size > 2 or any(x in self.matrix and x.kind is Kind.MAP for x in factors):
            return Code(f"__fmul_rn({left}, {right})")
        return expressions.operation("multiply", Number.FLOAT, [left, right])

    def interval(self, place: Place, scope: Scope) -> str | None:
        """Its least and greatest value in a tile. None unless it is made of positions and of a batch's integers."""
        each, frame = place.node, self.frame
        if each.number is Number.FLOAT:
            return None
        if _is_within(place, frame.batch):
            return f"point({scope.value(place)})"
        if each.kind is Kind.IOTA:
            (axis,) = place.loops
            spans = {"rows": frame.rows, "groups": frame.groups, "columns": [frame.position]}
            name, axes = next((name, list(axes)) for name, axes in spans.items() if axis in axes)
            stride, size = (expressions.size(frame.count(x)) for x in (axes[axes.index(axis) + 1 :], [axis]))
            return f"{name}.axis({stride}, {size})" if axes[1:] else name
        if each.kind is not Kind.MAP or each.op not in (*_ON_INTERVALS, "copy", "int") or each in self.program.buffers:
            return None
        if each.op == "floor_divide" and not _is_within(place.operands[1], frame.batch):
            return None
        parts = [part for operand in place.operands if (part := self.interval(operand, scope))]
        if len(parts) < len(place.operands):
            return None
        return f"{each.op}({', '.join(parts)})" if each.op in _ON_INTERVALS else parts[0]


def part_of(frame: Frame, axes: Sequence[int], axis: int) -> str:
    """One axis of an `index` that counts through all the `axes`, in the index's own type."""
    inner, size = (expressions.size(frame.count(each)) for each in (axes[axes.index(axis) + 1 :], [axis]))
    return "index" + f" / Index({inner})" * (axis != axes[-1]) + f" % Index({size})" * (axis != axes[0])


def reciprocal(place: Place) -> Place:
    return Place(call("divide", 1.0, whole(place.node)).node, place.loops)


def _times(place: Place, factor: View | float) -> Place:
    return Place(call("multiply", whole(place.node), factor).node, place.loops)


def _is_within(place: Place, loops: Collection[int]) -> bool:
    return set(place.loops).issubset(loops)
