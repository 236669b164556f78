"""Prints nodes as the NumPy that a person would write, and that traces back to the same work."""

import math
import string
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kforge.compiler.frontend.numpy.windows import call_text
from kforge.compiler.ir import gathers, moving, scans
from kforge.compiler.ir.algebra import Expr
from kforge.compiler.ir.graph import Edge, Kind, Node, Number, in_order
from kforge.compiler.ir.movements import Movement, Range, loop_along
from kforge.compiler.ir.operators import OPERATORS
from kforge.compiler.ir.sizes import ONE, ZERO, Shape, Size, written
from kforge.compiler.ir.views import View, long_axes
from kforge.compiler.ir.windows import geometry_of

AGAIN = "_again"  # ends the name of an output that is computed once more
_COMPARISON, _BITS, _SUM, _PRODUCT, _SIGN, _ATOM = range(6)
_BINDINGS = {"&": _BITS, "+": _SUM, "-": _SUM} | dict.fromkeys(("*", "/", "//", "%"), _PRODUCT)  # others compare
_INDEXED = (Kind.GATHER, Kind.SCATTER)
_ROLES = {"add": "sum", "subtract": "difference", "multiply": "product", "divide": "ratio", "wrap": "index"}


class _Text(NamedTuple):
    """`layout` gives, for each axis of the NumPy value, the node's axis that it is, or None for one of length 1."""

    text: str
    binding: int = _ATOM
    layout: tuple[int | None, ...] = ()

    def bound(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def numpy_text(
    outputs: Mapping[str, View], given: Mapping[str, View], names: Mapping[Node, str], taken: Collection[str]
) -> str:
    """Lines that assign the `outputs` from the `given` variables. Others get their `names`, unless `taken`."""
    return _Printer(given, names, {*taken, *given, *outputs, "np", "erf", "nn"}).lines(outputs)


def needed(roots: Sequence[Node], given: Collection[Node]) -> list[Node]:
    """The roots and all that they read, operands first, as far down as the `given` nodes."""
    return list(in_order(roots, lambda each: () if each in given else _shown(each)))


def _shown(each: Node) -> Sequence[Edge]:
    """NumPy wraps an index itself, and checks it."""
    if each.kind is Kind.MAP:
        return each.operands[:1] if each.op == "checked" else each.operands
    return [*each.operands[:1], *map(gathers.unwrapped, each.operands[1:])] if each.kind in _INDEXED else each.operands


class _Printer:
    def __init__(self, given: Mapping[str, View], names: Mapping[Node, str], taken: set[str]) -> None:
        self._names, self._taken = names, taken
        self._earlier = needed([*names], ())  # a value is named after the first of `names` that it goes into
        self._lines: list[str] = []
        self._claimed: Counter[str] = Counter()
        self._texts = {view.node: _Text(name, _ATOM, _layout(view)) for name, view in reversed([*given.items()])}

    def lines(self, outputs: Mapping[str, View]) -> str:
        nodes = needed([view.node for view in outputs.values()], self._texts)
        computed = [each for each in nodes if each not in self._texts]
        uses = Counter(edge.node for each in computed for edge in _shown(each))
        readers = {edge.node: each for each in reversed(computed) for edge in _shown(each)}
        readers |= {edge.node: each for each in reversed(self._earlier) for edge in each.operands}
        goes_into = dict(self._names)
        for each in dict.fromkeys([*self._earlier[::-1], *nodes[::-1]]):
            goes_into.setdefault(each, goes_into.get(readers.get(each, each), "a"))
        assigned = defaultdict(list)
        for name, view in outputs.items():
            assigned[view.node].append(name)
        for each in nodes:
            results = assigned[each]
            if each not in self._texts:
                text = self._texts[each] = self._compute(each)
                is_worth_a_line = each.shape and each.kind is not Kind.IOTA and (uses[each] > 1 or each in self._names)
                if (is_worth_a_line or len(text.text) > 100) and not results:
                    self._assign(each, self._claim(self._name(each, goes_into[each])), text)
            for name in results:
                view = outputs[name]
                self._lines.append(f"{name} = {self._spread(view).text}")
                if len(view.axes) == len(long_axes(view.shape)):
                    self._texts[each] = _Text(name, _ATOM, _layout(view))
        return "".join(f"{line}\n" for line in self._lines)

    def _name(self, each: Node, goes_into: str) -> str:
        op = "multiply" if each.kind is Kind.CONTRACT else each.op
        role = "mask" if each.number is Number.BOOL else _ROLES.get(op, op or "part")
        return self._names.get(each) or f"{goes_into.removesuffix(AGAIN)}_{role}"

    def _claim(self, name: str) -> str:
        free = name
        while free in self._taken:
            self._claimed[name] += 1
            free = f"{name}_{self._claimed[name] + 1}"
        self._taken.add(free)
        return free

    def _assign(self, each: Node, name: str, text: _Text) -> None:
        self._lines.append(f"{name} = {text.text}")
        self._texts[each] = _Text(name, _ATOM, text.layout)

    # ---- Axes

    def _placed(self, edge: Edge, rank: int, whole: bool = False) -> _Text:
        """The operand with its axes where the edge puts them. Unless `whole`, broadcasting adds the leading ones."""
        text = self._texts[edge.node]
        wanted = [edge.axes.index(loop) if loop in edge.axes else None for loop in range(rank)]
        while wanted and wanted[0] is None and not whole:
            wanted.pop(0)
        if tuple(wanted) == text.layout:
            return text
        code, own = text.bound(_ATOM), [axis for axis in text.layout if axis is not None]
        if len(own) < len(text.layout):
            code += f"[{', '.join('0' if axis is None else ':' for axis in text.layout)}]"
        order = [own.index(axis) for axis in wanted if axis is not None]
        if order != sorted(order):
            code += ".T" if len(order) == 2 else f".transpose({', '.join(map(str, order))})"
        if None in wanted:
            code += f"[{', '.join('None' if axis is None else ':' for axis in wanted)}]"
        return _Text(code)

    def _spread(self, view: View) -> _Text:
        """With every axis of the view."""
        edge = Edge(view.node, view.axes)
        if view.axes and len(view.axes) == len(long_axes(view.shape)):
            return self._placed(edge, len(view.shape), whole=True)
        text = self._placed(edge, len(view.shape))
        if view.node.kind is Kind.CONSTANT:
            return _Text(f"np.full({_extent(view.shape)}, {text.text})")
        return _Text(f"np.broadcast_to({text.text}, {_extent(view.shape)})") if view.shape else text

    # ---- Nodes

    def _compute(self, each: Node) -> _Text:
        dense = tuple(range(len(each.shape)))
        match each.kind:
            case Kind.CONSTANT:
                text = _constant(each)
            case Kind.IOTA:
                text = _Text(f"np.arange({each.shape[0]})")
            case Kind.MAP:
                text = self._map(each)
            case Kind.REDUCE:
                return self._reduction(each)
            case Kind.SCAN:
                values = ", ".join(self._spread(View(x.node, each.shape, x.axes)).text for x in each.operands)
                text = _Text(f"{scans.SCANS[each.op].numpy}({values}, axis={scans.sweep_of(each).axis})")
            case Kind.CONTRACT:
                text = self._gemm(each)
            case Kind.CONV | Kind.POOL:
                geometry = geometry_of(each)
                pairs = zip(each.operands, geometry.operands, strict=True)
                operands = [self._spread(View(edge.node, image.shape, image.axes)).text for edge, image in pairs]
                result = View(each, geometry.result.shape, geometry.result.axes)
                return _Text(call_text(each, operands), _ATOM, _layout(result))
            case Kind.VIEW if movements := moving.movements_of(each):
                return self._moved(each, movements)
            case Kind.VIEW | Kind.GATHER:
                text = self._gather(each)
            case Kind.SCATTER:
                text = self._scatter(each)
            case _:
                text = _Text(each.op)
        return text._replace(layout=dense)

    def _map(self, each: Node) -> _Text:
        if each.op in ("copy", "checked"):
            return self._spread(View(each.operands[0].node, each.shape, each.operands[0].axes))
        first, *rest = operands = [self._placed(edge, len(each.shape)) for edge in each.operands]
        form = OPERATORS[each.op].numpy or f"np.{each.op}({', '.join(['{}'] * len(operands))})"
        if "{" in form:
            is_call = "{}" in form  # a numbered operand may stand beside an operator
            return _Text(form.format(*(x.text if is_call else x.bound(_SUM) for x in operands)))
        if form.startswith("."):
            if each.operands[0].node.kind is Kind.CONSTANT and each.op == "float":
                return first
            return _Text((first.bound(_ATOM) if each.shape else f"np.asarray({first.text})") + form)
        if not rest:
            return _Text(form + first.bound(_ATOM), _SIGN)
        binding = _BINDINGS.get(form, _COMPARISON)
        return _Text(f"{first.bound(max(binding, _BITS))} {form} {rest[0].bound(max(binding + 1, _SUM))}", binding)

    def _reduction(self, each: Node) -> _Text:
        (edge,) = each.operands
        values = self._placed(Edge(edge.node, tuple(range(len(edge.axes)))), len(edge.axes))
        over = [axis for axis, loop in enumerate(edge.axes) if loop >= len(each.shape)]
        axis = f"axis={over[0] if len(over) == 1 else tuple(over)}" if each.shape else ""
        layout = [loop if loop < len(each.shape) else None for loop in edge.axes]
        return _Text(f"{values.bound(_ATOM)}.{each.op}({axis})", _ATOM, tuple(x for x in layout if x is not None))

    def _gemm(self, each: Node) -> _Text:
        (left, right), rank = each.operands, len(each.shape)
        batches = [loop for loop in range(rank) if loop in left.axes and loop in right.axes]
        if len(each.over) == 1 and len(batches) in (0, rank - 2):
            orders = [*range(rank - 1), rank], [*batches, rank, rank - 1]
            a, b = (
                self._placed(Edge(edge.node, tuple(map(order.index, edge.axes))), len(order))
                for edge, order in zip((left, right), orders, strict=True)
            )
            return _Text(f"{a.bound(_PRODUCT)} @ {b.bound(_ATOM)}", _PRODUCT)
        labels = [
            "".join(string.ascii_lowercase[loop] for loop in axes) for axes in (left.axes, right.axes, range(rank))
        ]
        a, b = (self._own(edge.node) for edge in (left, right))
        return _Text(f'np.einsum("{labels[0]},{labels[1]}->{labels[2]}", {a.text}, {b.text}, optimize=True)')

    def _own(self, each: Node) -> _Text:
        return self._placed(Edge(each, tuple(range(len(each.shape)))), len(each.shape))

    def _moved(self, each: Node, movements: Sequence[Movement]) -> _Text:
        pairs = zip(each.operands, movements, strict=True)
        parts = [self._spread(View(edge.node, own.before, own.axes)) for edge, own in pairs]
        first, movement = parts[0], movements[0]
        ranges, axis = movement.ranges, movement.along
        match each.op:
            case "concatenate":
                text = f"np.concatenate([{', '.join(part.text for part in parts)}], axis={axis})"
            case "slice":
                text = f"{first.bound(_ATOM)}[{_slices(ranges, movement.before)}]"
            case "pad" if all(own.step == 1 for own in ranges):
                widths = (f"({own.start}, {size - own.stop})" for own, size in zip(ranges, movement.after, strict=True))
                text = f"np.pad({first.text}, [{', '.join(widths)}])"
            case "pad":
                text = self._zeros("spread", movement.after, each.number)
                self._lines.append(f"{text}[{_slices(ranges, movement.after)}] = {first.text}")
            case "flip":
                text = f"np.flip({first.text}, {axis})"
            case "roll":
                text = f"np.roll({first.text}, {movement.shift}, axis={axis})"
            case "windows":
                text = f"np.lib.stride_tricks.sliding_window_view({first.text}, {movement.after[-1]}, axis={axis})"
            case _:
                text = f"{first.bound(_ATOM)}.reshape({_extent(movement.after)})"
        return _Text(text, _ATOM, _layout(View(each, movement.after, long_axes(movement.after))))

    def _gather(self, each: Node) -> _Text:
        source, *data = _shown(each)
        looked_up: dict[int | None, Edge] = dict(enumerate(data, len(each.shape)))
        along = map(loop_along, source.indices, source.node.shape)
        indices = [looked_up.get(loop, x) for loop, x in zip(along, source.indices, strict=True)]
        return _Text(f"{self._own(source.node).bound(_ATOM)}[{self._key(indices, source.node.shape, each.shape)}]")

    def _scatter(self, each: Node) -> _Text:
        values, *edges = (Edge(x.node, tuple(axis - len(each.shape) for axis in x.axes)) for x in _shown(each))
        found = (
            gathers.position(View(x.node, each.over, x.axes), size) for x, size in zip(edges, each.shape, strict=True)
        )
        indices = [index if isinstance(index, Expr) else edge for index, edge in zip(found, edges, strict=True)]
        name, key = self._zeros("scattered", each.shape, each.number), self._key(indices, each.shape, each.over)
        self._lines.append(f"np.add.at({name}, ({key},), {self._placed(values, len(each.over)).text})")
        return _Text(name)

    def _key(self, indices: Sequence[Edge | Expr], source: Shape, shape: Shape) -> str:
        """Index arrays that broadcast to `shape`. Trailing axes that are taken whole need none."""
        indices, rank = list(indices), len(shape)

        def loops_of(index: Edge | Expr) -> Collection[int]:
            return index.axes if isinstance(index, Edge) else index.loops

        while (
            indices[1:]
            and isinstance(last := indices[-1], Expr)
            and loop_along(last, source[len(indices) - 1]) == rank - 1
        ):
            if any(rank - 1 in loops_of(index) for index in indices[:-1]):
                break
            indices, rank = indices[:-1], rank - 1

        def arithmetic(size: Size, bracket: bool = False) -> str:
            if size.terms and size.expr.loops:
                text = f" {size.head} ".join(arithmetic(term, bracket=True) for term in size.terms)
                return f"({text})" if bracket else text
            if not size.expr.loops:
                return f"({size})" if bracket and size.terms else str(size)
            (axis,) = size.expr.loops
            return f"np.arange({shape[axis]})" + f"[:{', None' * (rank - 1 - axis)}]" * (axis < rank - 1)

        texts = [self._placed(x, rank).text if isinstance(x, Edge) else arithmetic(written(x)) for x in indices]
        if len(set[int]().union(*map(loops_of, indices))) < rank:  # a scatter adds several values at one index
            texts[0] = f"np.broadcast_to({texts[0]}, {_extent(shape[:rank])})"
        return ", ".join(texts)

    def _zeros(self, wanted: str, shape: Shape, number: Number) -> str:
        name, dtype = self._claim(wanted), {Number.BOOL: ", bool", Number.INT: ", np.int64"}.get(number, "")
        self._lines.append(f"{name} = np.zeros({_extent(shape)}{dtype})")
        return name


def _layout(view: View) -> tuple[int | None, ...]:
    return tuple(view.axes.index(axis) if axis in view.axes else None for axis in range(len(view.shape)))


def _extent(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def _slices(ranges: Sequence[Range], shape: Shape) -> str:
    return ", ".join(
        f"{'' if start == ZERO else start}:{'' if stop == size else stop}{f':{step}' * (step > 1)}"
        for (start, stop, step), size in zip(ranges, shape, strict=True)
    )


def _constant(each: Node) -> _Text:
    value = each.value
    if isinstance(value, Size):
        if each.number is Number.BOOL:
            return _Text(str(value == ONE))
        return _Text(str(value), _BITS if value.terms else _SIGN if str(value)[0] == "-" else _ATOM)
    assert isinstance(value, float)
    text = repr(value) if math.isfinite(value) else repr(value).replace("inf", "np.inf").replace("nan", "np.nan")
    return _Text(text, _SIGN if text[0] == "-" else _ATOM)
