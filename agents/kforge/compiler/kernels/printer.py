"""Prints the loads, statements and stores that compute nodes for one vector. Every kind of step uses it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from kforge.compiler.ir import Kind, Node, Number, Size
from kforge.compiler.ir.algebra import Expr
from kforge.compiler.ir.movements import flat, loop, unflat
from kforge.compiler.ir.sizes import ZERO, Shape, count, written
from kforge.compiler.kernels import expressions
from kforge.compiler.kernels.expressions import C_TYPES, Code
from kforge.compiler.schedule.names import Names
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Index, Region

_VECTOR = 8  # kforge::SPAN
_LONGEST_INLINE = 60
_DEEPEST = 64  # values that wait for an operand, each with a few of Python's frames

# A node, and the loop along which each of its axes runs.
Place = tuple[Node, Index]
Evaluate = Callable[[Node, Index], Code]


class Load(NamedTuple):
    name: str
    c_type: str
    call: str


class Store(NamedTuple):
    name: str
    c_type: str
    address: str


class Stored(NamedTuple):
    """`value` goes to the buffer of `tensor`, from column `start` on."""

    value: Node
    tensor: Node
    start: Size = ZERO


class Body:
    """Straight-line code at a vector `at`, whose element is `i`.

    The group's last axis runs along the vector, its others are counted by `at.row`, and the axes `over` by `k`.
    `known` has the C++ of the reductions that are finished. Loaded vectors are read as `holder` + their name.
    Additions leave out the terms that are `absorbed`.
    """

    _ROW = "at.row"
    _HAS_NEIGHBOURS = True  # a thread's elements lie side by side in a row

    def __init__(
        self, program: Program, group: Region, known: Mapping[Node, str], holder: str = "", over: Shape = ()
    ) -> None:
        self.loads: list[Load] = []
        self.lines: list[str] = []
        self.stores: list[Store] = []
        self.absorbed: list[Node] = []
        self._program, self._group, self._holder = program, group, holder
        self._loops = group.shape + over
        self._lane = len(group.shape) - 1
        self._counters = {self._ROW: tuple(range(self._lane)), "k": tuple(range(len(group.shape), len(self._loops)))}
        self._merged: Index = ()  # axes before the last, which the column counts through too
        self._names = Names(text.removesuffix("[i]") for text in known.values())
        self._values = {(each, home(each)): Code(text) for each, text in known.items()}
        self._depth = 0

    def term(self, reduction: Node) -> Code:
        """What a reduction over this body's loops takes in."""
        return self._value(reduction.operands[0].node, reduction.operands[0].axes)

    def scattered(self, scatter: Node) -> tuple[Code, Code]:
        """What a scatter-add over this body's loops adds, and at which element of its result."""
        rank = len(scatter.shape)
        value, *indices = (self._value(x.node, tuple(axis - rank for axis in x.axes)) for x in scatter.operands)
        return value, Code(_flat(indices, scatter.shape) or "0", binding=0)

    def vector_of(self, each: Node) -> Load | None:
        """The load of a value that lies in memory as the group's own do."""
        call = f"at.load({self._address(each, home(each))})"
        return next((load for load in self.loads if load.call == call), None)

    def store(self, members: Iterable[Node]) -> "Body":
        return self.store_in(Stored(each, each) for each in members)

    def store_in(self, stores: Iterable[Stored]) -> "Body":
        """Collects each one's values in an array, to be stored after the loop over `i`."""
        program = self._program
        for each, tensor, start in stores:
            name = self._names.claim(program.buffers[each].name if each is tensor else program.name_of(each))
            self.lines.append(f"{name}[i] = {self._result(each)};")
            self._values[each, home(each)] = Code(f"{name}[i]")
            address = self._address(tensor, home(tensor)) + f" + {expressions.size(start)}" * (start != ZERO)
            self.stores.append(Store(name, C_TYPES[each.number], address))
        return self

    def _result(self, each: Node) -> Code:
        return self._values.get((each, home(each))) or self._compute(each, home(each), self._value)

    def _is_loaded(self, each: Node) -> bool:
        return each in self._program.buffers and each not in self._group.members

    def _value(self, each: Node, index: Index) -> Code:
        if (each, index) not in self._values:
            if self._is_loaded(each):
                code = self._load(each, index)
            else:
                if self._depth == _DEEPEST:
                    self._operands_first(each, index)
                self._depth += 1
                code = self._compute(each, index, self._value)
                self._depth -= 1
                if self._deserves_name(each, index, code):
                    code = self._define(each, index, code)
            self._values[each, index] = code
        return self._values[each, index]

    def _operands_first(self, each: Node, index: Index) -> None:
        """Prints a long chain from its far end, so that no call goes deeper."""
        path = [((each, index), iter(operands(each, index)))]
        self._depth += 1
        while path:
            pending = (x for x in path[-1][1] if x not in self._values and not self._is_absorbed(x[0]))
            if place := next((x for x in pending if not self._is_loaded(x[0])), None):
                path.append((place, iter(operands(*place))))
            elif (done := path.pop()[0]) and path:
                self._value(*done)
        self._depth -= 1

    def _deserves_name(self, each: Node, index: Index, code: Code) -> bool:
        shared = len(self._program.readers[each]) > 1 or each in self._program.graph.names
        return bool(each.operands) and (shared or len(code.text) > _LONGEST_INLINE)

    def _define(self, each: Node, index: Index, code: Code) -> Code:
        name = self._names.claim(self._program.name_of(each))
        self.lines.append(f"const {C_TYPES[each.number]} {name} = {code};")
        return Code(name)

    def _before_loop(self, each: Node, index: Index) -> Code:
        """A value that is the same all along the vector, for use outside the loop over `i`."""
        return self._load(each, index) if self._is_loaded(each) else self._compute(each, index, self._before_loop)

    def _compute(self, each: Node, index: Index, value: Evaluate) -> Code:
        if each.kind is Kind.CONSTANT:
            return expressions.constant(each)
        if each.kind is Kind.SCALAR:
            return Code(f"p.{each.op}")
        if each.kind is Kind.IOTA:
            return self._coordinate(index[0])
        if each.source:
            return self._gather(each, index, value)
        places, program = operands(each, index), self._program
        if len(left := [place for place in places if not self._is_absorbed(place[0])]) < len(places):
            return value(*left[0])
        if each.op == "divide" and each in program.smooth and self._is_shared(places[1][1], index):
            return expressions.operation("multiply", each.number, [value(*places[0]), self._reciprocal(*places[1])])
        return expressions.operation(each.op, each.number, [value(*place) for place in places], each in program.fast)

    def _is_shared(self, divisor: Index, index: Index) -> bool:
        """Whether a thread has several quotients at `index` with the same divisor."""
        return self._lane in index and self._lane not in divisor

    def _is_absorbed(self, each: Node) -> bool:
        is_sum = bool(self.absorbed) and each.kind is Kind.MAP and each.op == "add"
        return each in self.absorbed or (is_sum and all(self._is_absorbed(edge.node) for edge in each.operands))

    def _reciprocal(self, each: Node, index: Index) -> Code:
        """One division serves the whole vector: each takes about ten instructions."""
        quotient = [Code("1.0f"), self._value(each, index)]
        return expressions.operation("divide", Number.FLOAT, quotient, each in self._program.fast)

    def _gather(self, each: Node, index: Index, value: Evaluate) -> Code:
        """Of a view or a gather."""
        if not self._takes_vectors(each, index):
            return self._picked(each, index, value)
        edge, lane, others = each.operands[0], index.index(self._lane), self._loops_of(each, index, self._before_loop)
        buffer, first = self._program.buffers[edge.node], Code("at.index(0)")

        def loops(at: int) -> Code:
            return first if at == lane else others(at)

        start = [*edge.indices[:-1], edge.indices[-1] - loop(lane, each.shape[lane])]  # a load adds its own column
        address = " + ".join(filter(None, [f"p.{buffer.name}", self._place(each, index, start, loops)]))
        call = expressions.masked(
            edge.mask, Code(f"at.load({address})"), f"kforge::Packed<{buffer.dtype.c_type}>{{}}", loops
        )
        return self._load_vector(self._program.name_of(each), buffer.dtype.c_type, call.text)

    def _picked(self, each: Node, index: Index, value: Evaluate, widened: bool = True) -> Code:
        """One element. Under a mask it is always `widened`, to have the type of the zero."""
        edge, loops = each.operands[0], self._loops_of(each, index, value)
        element = f"p.{self._program.buffers[edge.node].name}[{self._place(each, index, edge.indices, loops) or 0}]"
        code = Code(f"kforge::widen({element})" if widened or edge.mask else element)
        return expressions.masked(edge.mask, code, "0.0f" if each.number is Number.FLOAT else "0", loops)

    def _loops_of(self, each: Node, index: Index, value: Evaluate) -> Callable[[int], Code]:
        """Prints the loops of an access: the node's axes, then the indices that are data. The row's number is -1."""
        data = dict(enumerate(operands(each, index), len(index)))
        return lambda at: Code(self._ROW) if at < 0 else value(*data[at]) if at in data else self._coordinate(index[at])

    def _place(self, each: Node, index: Index, indices: Sequence[Expr], loops: Callable[[int], Code]) -> str:
        """In the source. Summed up first, the divisions of a reshape cancel, and so may those of the row's number."""
        shape, rows = each.operands[0].node.shape, self._counters[self._ROW]
        codes = [(expressions.size(written(own), loops), axis) for axis, own in enumerate(indices) if own.terms]
        texts = [expressions.total(expressions.product([code, *shape[axis + 1 :]]) for code, axis in codes)]
        if each.kind is Kind.VIEW and (place := flat(indices, shape)).terms:
            sizes = [self._loops[axis] for axis in rows]
            by_row = dict(zip(rows, unflat(loop(-1, count(sizes)), sizes), strict=False))
            merged = place.at({at: by_row[axis] for at, axis in enumerate(index) if axis in by_row})
            texts += [expressions.size(written(own), loops).text for own in (place, merged)]
        return min(texts, key=lambda text: len(text) + 12 * sum(map(text.count, "/%")) + 6 * (text != texts[0]))

    def _element(self, source: Node, indices: list[Code]) -> str:
        return f"p.{self._program.buffers[source].name}[{_flat(indices, source.shape)}]"

    def _takes_vectors(self, each: Node, index: Index) -> bool:
        """Whether a view or a gather reads neighbours that are aligned as this body's rows are, all or none of them.

        An epilogue also loads for rows past the end, which have no index to look up, so it takes only single rows.
        """
        if not self._HAS_NEIGHBOURS or self._lane not in index:
            return False
        edge, columns, lane = each.operands[0], self._loops[self._lane], index.index(self._lane)
        place, column = flat(edge.indices, edge.node.shape), loop(lane, columns)
        if any(self._lane in own for _, own in operands(each, index)):
            return False
        if self._holder and (edge.mask or (place - column).loops):
            return False
        if not columns.is_multiple_of(_VECTOR):  # vectors are then aligned only at the sizes where it is one
            is_run = not any(lane in own.loops for own in (place - column, *edge.mask))
            return is_run and (place - column).split(columns.expr)[1].is_multiple_of(_VECTOR)
        element = loop(-1, Size.of(_VECTOR))
        at = {lane: loop(lane, columns // _VECTOR) * _VECTOR + element}
        start, tests = place.at(at) - element, (test.at(at) // _VECTOR for test in edge.mask)
        return start.is_multiple_of(_VECTOR) and not any(-1 in own.loops for own in (start, *tests))

    def _load(self, each: Node, index: Index) -> Code:
        buffer = self._program.buffers[each]
        if self._lane not in index:
            return Code(f"kforge::widen(p.{buffer.name}[{self._offset(each, index) or 0}])")
        inner = each.shape[index.index(self._lane) + 1 :]
        stride = f", {expressions.product(inner)}" if inner else ""
        return self._load_vector(buffer.name, buffer.dtype.c_type, f"at.load({self._address(each, index)}{stride})")

    def _load_vector(self, wanted: str, c_type: str, call: str) -> Code:
        name = self._names.claim(wanted)
        self.loads.append(Load(name, c_type, call))
        return Code(f"{self._holder}{name}[i]")

    def _address(self, each: Node, index: Index) -> str:
        return " + ".join(filter(None, [f"p.{self._program.buffers[each].name}", self._offset(each, index)]))

    def _offset(self, each: Node, index: Index) -> str:
        """Of the element at `index`, in column 0. Axes that lie in memory as they are counted are not taken apart."""
        terms, at = [], 0
        while at < len(index):
            whole = [name for name, axes in self._counters.items() if axes and index[at : at + len(axes)] == axes]
            first, at = at, at + (len(self._counters[whole[0]]) if whole else 1)
            if index[first] not in (self._lane, *self._merged):
                position = Code(whole[0]) if whole else self._coordinate(index[first])
                terms.append(expressions.product([position, *each.shape[at:]]))
        return expressions.total(terms)

    def _coordinate(self, loop: int) -> Code:
        for name, axes in self._counters.items():
            if loop in axes:
                return expressions.coordinate(name, [self._loops[axis] for axis in axes], axes.index(loop))
        return Code("at.index(i)")


def operands(each: Node, index: Index) -> list[Place]:
    """All that a value is computed from, but for the source of a view or a gather."""
    edges = each.operands[1:] if each.source else each.operands
    return [(edge.node, tuple(index[axis] for axis in edge.axes)) for edge in edges]


def _flat(indices: list[Code], shape: Shape) -> str:
    return expressions.total(expressions.product([at, *shape[axis + 1 :]]) for axis, at in enumerate(indices))


def home(each: Node) -> Index:
    return tuple(range(len(each.shape)))
