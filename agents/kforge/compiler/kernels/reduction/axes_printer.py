"""Orders the work of a reduction over any axes into passes, and prints them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kforge.compiler.ir import Kind, Node, Number
from kforge.compiler.ir.graph import in_order
from kforge.compiler.ir.movements import flat, loop
from kforge.compiler.kernels.axes import AxesBody, cone, layout_of
from kforge.compiler.kernels.expressions import C_TYPES, Code
from kforge.compiler.kernels.printer import Load, Place, Store, home, operands
from kforge.compiler.kernels.reduction.columns import operator_of
from kforge.compiler.kernels.reduction.row_passes import term
from kforge.compiler.schedule.axes import reduced_axes
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Index, Region


class _Early(NamedTuple):
    """A sum of some function of `values - centre`, which `operator` takes before the centre is known."""

    operator: str
    values: Place
    centre: Place


class Total(NamedTuple):
    name: str
    operator: str
    terms: str
    c_type: str


@dataclass
class Pass:
    """`once` are loads that no step changes.

    Before the pass, the lines of `setup` fill the `constants`, which follow from earlier totals.
    """

    totals: list[Total] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    once: list[Load] = field(default_factory=list)
    constants: dict[str, str] = field(default_factory=dict)
    setup: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)


def kept_axes(region: Region) -> Index:
    reduced = reduced_axes(region.anchors[0])
    return tuple(axis for axis in range(len(region.shape)) if axis not in reduced)


class AxesPrinter(AxesBody):
    """`levels` reduce. Then `results` stores what has only the kept axes, and `last` what has all of them.

    `online`, a variance shares the pass of its mean, and a sum of exponentials that of its maximum.
    """

    def __init__(self, program: Program, region: Region, online: bool) -> None:
        self._kept, self._reduced, anchors = kept_axes(region), reduced_axes(region.anchors[0]), region.anchors
        written = [(each, home(each) if each.shape == region.shape else self._kept) for each in region.writes]
        self.places = cone(program, region, [*map(term, anchors), *written])
        self.layout = layout_of(program, region, self._reduced, self.places)
        super().__init__(program, region, self.layout, {})
        self.is_inner = self._lane in self._reduced
        self._called: dict[str, Load] = {}
        self._finished: dict[Place, Code] = {}
        self.early = {each: early for each in anchors if online and (early := self._as_early(each))}
        self._states: dict[Node, str] = {}

        level: dict[Node, int] = {}
        for each in anchors:
            needed = set(in_order([self.early[each].values[0] if each in self.early else each]))
            level[each] = max((level[x] + (x in needed) for x in in_order([each]) if x in level), default=0)
        self.levels = [self._reduce([x for x in anchors if level[x] == at]) for at in sorted(set(level.values()))]
        self.results = self._store([place for place in written if place[0].shape != region.shape])
        self.last = self._store([place for place in written if place[0].shape == region.shape])

    @property
    def held(self) -> list[Load]:
        return list(dict.fromkeys(load for each in self.levels for load in each.loads))

    def _as_early(self, total: Node) -> _Early | None:
        """Squares about a mean of the same values, or exponentials about their maximum."""
        outer = term(total)
        if total.op != "sum" or not self._is_computed(outer[0], "exp", "multiply"):
            return None
        (difference, *others), is_power = set(operands(*outer)), outer[0].op == "exp"
        if others or not self._is_computed(difference[0], "subtract"):
            return None
        values, centre = operands(*difference)
        behind = [each for each in in_order([centre[0]]) if each in self._group.anchors]
        is_own = any(term(each) == values and each.op == ("max" if is_power else "sum") for each in behind)
        if not is_own or set(centre[1]).intersection(self._reduced) or total.number is not Number.FLOAT:
            return None
        fast = str(outer[0] in self._program.fast).lower()
        return _Early(f"kforge::PowersAbout</*FAST=*/{fast}>" if is_power else "kforge::SquaresAbout", values, centre)

    def _is_computed(self, each: Node, *ops: str) -> bool:
        return each.kind is Kind.MAP and each.op in ops and not self._is_loaded(each)

    # ---- Passes

    def _begin(self) -> Pass:
        self._pass = Pass()
        self.lines, self._values, self._in_setup = self._pass.lines, dict(self._finished), dict(self._finished)
        return self._pass

    def _reduce(self, anchors: Sequence[Node]) -> Pass:
        own = self._begin()
        for each in anchors:
            name, early = self._names.claim(self._program.name_of(each)), self.early.get(each)
            terms, value = self._names.claim(f"{name}_terms"), self.value(early.values if early else term(each))
            own.totals.append(Total(name, early.operator if early else operator_of(each), terms, C_TYPES[each.number]))
            own.lines.append(f"{terms}[i] = {value};")
            if early:
                self._states[each] = name
            else:
                self._finished[each, self._kept] = Code(f"{name}[i]")
        return own

    def _store(self, places: Sequence[Place]) -> Pass:
        own = self._begin()
        for each, index in places:
            if index == self._kept:  # it needs no pass
                self.lines = own.setup
            name, value = self._names.claim(self._program.buffers[each].name), self.value((each, index))
            self.lines.append(f"{name}[i] = {value};")
            own.stores.append(Store(name, C_TYPES[each.number], self._address(each, index)))
        return own

    # ---- Values

    def _value(self, each: Node, index: Index) -> Code:
        if (each, index) not in self._values and self._is_constant(each, index):
            self._values[each, index] = self._before_pass(each, lambda: self._value(each, index))
        if each in self._states and (each, index) not in self._values:
            return Code(f"{self._states[each]}[i].about({self.value(self.early[each].centre)})")
        return super()._value(each, index)

    def _is_constant(self, each: Node, index: Index) -> bool:
        """Whether it follows from earlier totals, and is met in a pass through which it stays the same."""
        if self.lines is self._pass.setup or set(index).intersection(self._reduced):
            return False
        return any(other in self._group.anchors for other in in_order([each]))

    def _before_pass(self, each: Node, compute: Callable[[], Code], prefix: str = "") -> Code:
        own, name = self._pass, self._names.claim(prefix + self._program.name_of(each))
        in_pass, self._values, self.lines = self._values, self._in_setup, own.setup
        own.setup.append(f"{name}[i] = {compute()};")
        own.constants[name] = C_TYPES[each.number]
        self._values, self.lines = in_pass, own.lines
        return Code(f"{name}[i]")

    def _reciprocal(self, each: Node, index: Index) -> Code:
        exact = super()._reciprocal
        if not self._is_constant(each, index):
            return exact(each, index)
        return self._before_pass(each, lambda: exact(each, index), "inverse_")

    def _is_shared(self, divisor: Index, index: Index) -> bool:
        """Not a mean's: with a true division, equal values mostly have themselves as their mean."""
        is_constant = not set(divisor).intersection(self._reduced)
        return bool(set(index).intersection(self._reduced)) and (is_constant or super()._is_shared(divisor, index))

    def _takes_vectors(self, each: Node, index: Index) -> bool:
        """A thread's elements need not be neighbours, so nothing but their place may change along the row."""
        if self._merged or not super()._takes_vectors(each, index):
            return bool(self._merged) and self._lane in index
        edge, lane = each.operands[0], index.index(self._lane)
        rest = flat(edge.indices, edge.node.shape) - loop(lane, each.shape[lane])
        return not any(lane in own.loops for own in (rest, *edge.mask))

    def _load_vector(self, wanted: str, c_type: str, call: str) -> Code:
        """A load has the same name in every pass."""
        if call not in self._called:
            self._called[call] = Load(self._names.claim(wanted), c_type, call)
        load, is_stepped = self._called[call], self.is_inner or re.search(r"(?<![\w.])k\b", call)
        loads = self._pass.loads if is_stepped else self._pass.once
        loads += [load] * (load not in loads)
        return Code(f"{load.name}[i]")
