"""Prints the loads, statements and stores that compute nodes for one span. Every kind of step uses it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kforge.codegen import expressions
from kforge.codegen.expressions import C_TYPES, Code
from kforge.codegen.fusion import Group, Index, Program
from kforge.codegen.names import Names
from kforge.ops import Kind, Node
from kforge.ops.sizes import Shape

_LONGEST_INLINE = 60


class Load(NamedTuple):
    name: str
    c_type: str
    call: str


class Store(NamedTuple):
    name: str
    c_type: str
    address: str


class Body:
    """Straight-line code at a span `at`, whose element is `i`.

    The group's last axis runs along the span, its others are counted by `at.row`, and the axes `over` by `k`.
    `known` has the C++ of the reductions that are finished. Loaded spans are read as `holder` + their name.
    """

    def __init__(
        self, program: Program, group: Group, known: Mapping[Node, str], holder: str = "", over: Shape = ()
    ) -> None:
        self.loads: list[Load] = []
        self.lines: list[str] = []
        self.stores: list[Store] = []
        self._program, self._group, self._holder = program, group, holder
        self._loops = group.shape + over
        self._lane = len(group.shape) - 1
        self._counters = {"at.row": tuple(range(self._lane)), "k": tuple(range(len(group.shape), len(self._loops)))}
        self._names = Names(known.values())
        self._values = {(each, _home(each)): Code(text) for each, text in known.items()}

    def term(self, reduction: Node) -> Code:
        """What a reduction over this body's loops takes in."""
        return self._value(*reduction.operands[0])

    def span_of(self, each: Node) -> Load | None:
        """The load of a value that lies in memory as the group's own do."""
        call = f"at.load({self._address(each, tuple(range(len(each.shape))))})"
        return next((load for load in self.loads if load.call == call), None)

    def store(self, members: Iterable[Node]) -> "Body":
        """Gathers each one's values in an array, to be stored after the loop over `i`."""
        for each in members:
            buffer = self._program.buffers[each]
            name = self._names.claim(buffer.name)
            self.lines.append(f"{name}[i] = {self._result(each)};")
            self._values[each, _home(each)] = Code(f"{name}[i]")
            self.stores.append(Store(name, C_TYPES[each.number], self._address(each, _home(each))))
        return self

    def store_by_row(self, members: Iterable[Node]) -> "Body":
        for each in members:
            buffer = self._program.buffers[each]
            self.lines.append(f"p.{buffer.name}[at.row] = {buffer.dtype.c_type}({self._result(each)});")
        return self

    def _result(self, each: Node) -> Code:
        return self._values.get((each, _home(each))) or self._compute(each, _home(each))

    def _value(self, each: Node, index: Index) -> Code:
        if (each, index) not in self._values:
            program = self._program
            if each in program.buffers and each not in self._group.members:
                code = self._load(each, index)
            else:
                code = self._compute(each, index)
                shared = len(program.readers[each]) > 1 or each in program.graph.names
                if each.operands and (shared or len(code.text) > _LONGEST_INLINE):
                    name = self._names.claim(program.name_of(each))
                    self.lines.append(f"const {C_TYPES[each.number]} {name} = {code};")
                    code = Code(name)
            self._values[each, index] = code
        return self._values[each, index]

    def _compute(self, each: Node, index: Index) -> Code:
        if each.kind is Kind.CONSTANT:
            return expressions.constant(each)
        if each.kind is Kind.SCALAR:
            return Code(f"p.{each.op}")
        if each.kind is Kind.IOTA:
            return self._coordinate(index[0])
        edges = each.operands[1:] if each.kind is Kind.GATHER else each.operands
        operands = [self._value(edge.node, tuple(index[axis] for axis in edge.axes)) for edge in edges]
        if each.kind is Kind.MAP:
            return expressions.operation(each.op, each.number, operands)
        source = each.operands[0].node
        offset = expressions.total(expressions.product([at, *source.shape[i + 1 :]]) for i, at in enumerate(operands))
        return Code(f"kforge::widen(p.{self._program.buffers[source].name}[{offset}])")

    def _load(self, each: Node, index: Index) -> Code:
        buffer = self._program.buffers[each]
        if self._lane not in index:
            return Code(f"kforge::widen(p.{buffer.name}[{self._offset(each, index) or 0}])")
        inner = each.shape[index.index(self._lane) + 1 :]
        stride = f", {expressions.product(inner)}" if inner else ""
        name = self._names.claim(buffer.name)
        self.loads.append(Load(name, buffer.dtype.c_type, f"at.load({self._address(each, index)}{stride})"))
        return Code(f"{self._holder}{name}[i]")

    def _address(self, each: Node, index: Index) -> str:
        return " + ".join(filter(None, [f"p.{self._program.buffers[each].name}", self._offset(each, index)]))

    def _offset(self, each: Node, index: Index) -> str:
        """Of the element at `index`, in column 0. Axes that lie in memory as they are counted are not taken apart."""
        terms, at = [], 0
        while at < len(index):
            whole = [name for name, axes in self._counters.items() if axes and index[at : at + len(axes)] == axes]
            first, at = at, at + (len(self._counters[whole[0]]) if whole else 1)
            if index[first] != self._lane:
                position = Code(whole[0]) if whole else self._coordinate(index[first])
                terms.append(expressions.product([position, *each.shape[at:]]))
        return expressions.total(terms)

    def _coordinate(self, loop: int) -> Code:
        for name, axes in self._counters.items():
            if loop in axes:
                return expressions.coordinate(name, [self._loops[axis] for axis in axes], axes.index(loop))
        return Code("at.index(i)")


def _home(each: Node) -> Index:
    return tuple(range(len(each.shape)))
