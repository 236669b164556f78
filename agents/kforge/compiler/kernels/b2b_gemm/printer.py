"""Prints a row-wise link's epilogue for one fragment of a tile."""

import itertools
from collections.abc import Iterator, Mapping

from kforge.compiler.ir import Kind, Node
from kforge.compiler.ir.sizes import ZERO
from kforge.compiler.kernels.expressions import Code
from kforge.compiler.kernels.printer import Body, Load, Place, home, operands
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Index, Region


class FragmentBody(Body):
    """`places` has the C++ of each value that is on chip. Any other is read from global memory, element by element."""

    _ROW = "at.row(i)"  # a lane's elements of a fragment lie in two rows
    _HAS_NEIGHBOURS = False

    def __init__(self, program: Program, region: Region, places: Mapping[Node, str]) -> None:
        super().__init__(program, region, dict.fromkeys(region.anchors, "total[i]"))
        self._places, self._own = places, region
        for name in ("regs", "stage", "smem", "rows", "Tiling", "resident", "subtile", "release"):
            self._names.claim(name)

    def _load(self, each: Node, index: Index) -> Code:
        on_chip = (self._lane,) if len(each.shape) == 1 else home(self._own.members[0])
        if each not in self._places or index != on_chip:
            coordinates = [self._coordinate(loop) for loop in index]
            element = self._element(each, coordinates) if index else f"p.{self._program.buffers[each].name}[0]"
            return Code(f"kforge::widen({element})")
        buffer = self._program.buffers[each]
        name = self._names.claim(buffer.name)
        self.loads.append(Load(name, buffer.dtype.c_type, f"at.load({self._places[each]})"))
        return Code(f"{name}[i]")

    def _address(self, each: Node, index: Index) -> str:
        return self._places[each]


class GatedBody(FragmentBody):
    """If the last value stored is `x * (h > 0)` or `where(h > 0, x, 0)`, it stores `x`, and leaves `h` as its `gate`.

    That is the way back through a ReLU. On packed 16-bit pairs it takes a third of the instructions. With
    `where(h <= 0, 0, x)`, the gate `opens_at_nan`.
    """

    gate: Node | None = None
    opens_at_nan = False

    def _result(self, each: Node) -> Code:
        program = self._program
        for passed, (gate, index), opens_at_nan in _gated(each) if each is self._own.writes[-1] else ():
            packed = gate in self._places and {program.buffers[x].dtype for x in (each, gate)} == {program.task.dtype}
            if packed and index == home(each) and gate.shape == each.shape and gate not in self._own.members:
                self.gate, self.opens_at_nan = gate, opens_at_nan
                return self._value(*passed)
        return super()._result(each)


def _gated(each: Node) -> Iterator[tuple[Place, Place, bool]]:
    """Each way to read `each` as one value where another is positive, or also where that is NaN, and zero elsewhere."""

    def of(op: str, place: Place) -> list[Place]:
        return operands(*place) if place[0].kind is Kind.MAP and place[0].op == op else []

    def is_zero(place: Place) -> bool:
        return place[0].kind is Kind.CONSTANT and place[0].value in (0.0, ZERO)

    factors, choice = of("multiply", (each, home(each))), of("where", (each, home(each)))
    tests = [(test, other) for own, other in itertools.permutations(factors, 2) for test in of("float", own)]
    for test, passed in tests + ([(choice[0], choice[1])] if choice and is_zero(choice[2]) else []):
        if (sides := of("greater", test)) and is_zero(sides[1]):
            yield passed, sides[0], False
    if choice and is_zero(choice[1]) and (sides := of("less_equal", choice[0])) and is_zero(sides[1]):
        yield choice[2], sides[0], True
