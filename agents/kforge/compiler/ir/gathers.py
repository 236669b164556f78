"""Accesses at given indices. What follows from the sizes is index arithmetic; only data makes a gather."""

import functools
from collections.abc import Mapping, Sequence

from kforge.compiler.ir.algebra import Expr, Loop
from kforge.compiler.ir.elementwise import call, passed_on
from kforge.compiler.ir.errors import Untraceable
from kforge.compiler.ir.graph import Edge, Kind, Node, Number, in_order, node
from kforge.compiler.ir.movements import loop, loop_along
from kforge.compiler.ir.operators import OPERATORS
from kforge.compiler.ir.sizes import ARITHMETIC, ZERO, Shape, Size, written
from kforge.compiler.ir.views import View, apply, broadcast, constant, iota, long_axes

# An integer input's `value`, if its range has no negative values; and if its `ignore_index` is negative all the same.
UNSIGNED, UNSIGNED_BUT_IGNORED = "unsigned", "unsigned but ignored"
_ARITHMETIC = {each.numpy: name for name, each in OPERATORS.items() if each.arity == 2 and name == each.name}
_LONGEST_INDEX = 32  # operations. Longer arithmetic is treated as data.

Position = Expr | View  # an index into one axis: arithmetic over the result's axes that is within bounds, or values


# ---- Index arithmetic as values, and back


def values_of(index: Expr, shape: Shape, given: Mapping[int, View] | None = None) -> View:
    """Over loops that are the axes of `shape`, or are `given`."""

    def build(size: Size) -> View:
        if not size.expr.loops:
            return constant(size)
        if size.terms:
            return call(_ARITHMETIC[str(size.head)], *map(build, size.terms))
        (axis,) = size.expr.loops
        return given[axis] if given and axis in given else iota(shape, axis)

    return broadcast(build(written(index)), shape)


def arithmetic(view: View) -> Expr | None:
    """If the reference computed it from `np.arange` and the sizes alone."""
    if view.node.is_data or len(in_order([view.node])) > _LONGEST_INDEX:
        return None

    @functools.cache
    def read(each: Node, axes: tuple[int, ...]) -> Expr | None:
        if each.number is not Number.INT:
            return None
        if each.kind is Kind.IOTA:
            return loop(axes[0], each.shape[0])
        if each.kind is not Kind.MAP:
            return each.value.expr if isinstance(each.value, Size) else None
        symbol = OPERATORS[each.op].numpy
        operands = [read(edge.node, tuple(axes[axis] for axis in edge.axes)) for edge in each.operands]
        known = [operand for operand in operands if operand is not None]
        if len(known) < len(operands) or not (each.op == "copy" or symbol in ARITHMETIC):
            return None
        if len(known) == 1:
            return known[0] if each.op == "copy" else -known[0]
        is_linear = symbol in ("+", "-") or not known[1].loops or (symbol == "*" and not known[0].loops)
        return ARITHMETIC[symbol](*known) if is_linear else None

    return read(view.node, view.axes)


def position(index: View, size: Size) -> Position:
    if index.number is not Number.INT:
        raise Untraceable("indexing by a mask" if index.number is Number.BOOL else "indexing by floats")
    found = arithmetic(index)
    options = () if found is None else (found, found + size.expr)
    return next((each for each in options if each.lies_below(size.expr)), index)


def counts_from_zero(index: Node) -> bool:
    """Whether the task's ranges make a negative value a mistake. An ignored label must be masked by a `where`."""
    pending = [(index, False)]
    for each, masked in pending:
        if each.kind is Kind.INPUT:
            is_unsigned = each.value == UNSIGNED or (masked and each.value == UNSIGNED_BUT_IGNORED)
        else:
            is_unsigned = isinstance(each.value, Size) and ZERO.never_above(each.value)
        inner = each.operands[1:] if each.op == "where" else passed_on(each)
        if not (inner or is_unsigned):
            return False
        pending += {(edge.node, masked or each.op == "where") for edge in inner}.difference(pending)
    return True


def wrapped(index: View, size: Size) -> View:
    is_wrapped = index.node.kind is Kind.MAP and index.node.op == "wrap"
    return index if is_wrapped else apply("wrap", Number.INT, index, constant(size))


def unwrapped(edge: Edge) -> Edge:
    """An index as the reference gave it."""
    is_wrapped = edge.node.kind is Kind.MAP and edge.node.op == "wrap"
    return edge._replace(node=edge.node.operands[0].node) if is_wrapped else edge


def checked(result: View, positions: Sequence[Position], shape: Shape) -> View:
    for index, size in zip(positions, shape, strict=True):
        if isinstance(index, View) and index.node.is_data and result.number is not Number.BOOL:
            result = apply("checked", result.number, result, index, constant(size))
    return result


# ---- Nodes


def indexed(
    source: Node, indices: Sequence[Expr], data: Sequence[View], shape: Shape, mask: Sequence[Expr] = ()
) -> View:
    """`source` at `indices`, over the axes of `shape` and then one more loop for each of the `data`."""
    rank, along = len(shape), list(map(loop_along, indices, source.shape))
    if not mask and len(set(along)) == len(along) and all(axis is not None and axis < rank for axis in along):
        return View(source, shape, tuple(axis for axis in along if axis is not None))
    used = sorted(set[int]().union(*(each.loops for each in (*indices, *mask))))
    looked_up = [axis for axis in used if axis >= rank]
    axes = tuple(sorted({*used, *(own for axis in looked_up for own in data[axis - rank].axes)} - {*looked_up}))
    order = [*axes, *looked_up]
    renamed = {
        each.axis: Expr.of(Loop(order.index(each.axis), each.extent))
        for index in (*indices, *mask)
        for each in index.leaves
        if isinstance(each, Loop)
    }
    edge = Edge(source, (), *(tuple(each.at(renamed) for each in part) for part in (indices, mask)))
    edges = [edge, *(data[axis - rank].edge(axes) for axis in looked_up)]
    kind = Kind.GATHER if looked_up else Kind.VIEW
    return View(node(kind, "", source.number, tuple(shape[axis] for axis in axes), edges), shape, axes)


def gather(view: View, positions: Sequence[Position], shape: Shape) -> View:
    """`view` at one position for each of its axes."""
    indices, data = [], list[View]()
    for axis in view.axes:
        if isinstance(index := positions[axis], View):
            indices.append(loop(len(shape) + len(data), view.shape[axis]))
            data.append(broadcast(wrapped(index, view.shape[axis]), shape))
        else:
            indices.append(index)
    return indexed(view.node, indices, data, shape)


def pick(view: View, positions: Sequence[Position], shape: Shape) -> View:
    """As `gather`, at the reference's own indices, which may be out of range."""
    return checked(gather(view, positions, shape), positions, view.shape)


def scatter(values: View, positions: Sequence[Position], shape: Shape) -> View:
    """Zeros of `shape`, to which each of the `values` is added at its position."""
    axes, over = long_axes(shape), long_axes(values.shape)
    indices = [
        wrapped(index, shape[axis]) if isinstance(index := positions[axis], View) else values_of(index, values.shape)
        for axis in axes
    ]
    spread = (broadcast(each, values.shape).edge(over) for each in (values, *indices))
    edges = [Edge(edge.node, tuple(len(axes) + axis for axis in edge.axes)) for edge in spread]
    sizes = tuple(shape[axis] for axis in axes), tuple(values.shape[axis] for axis in over)
    return View(node(Kind.SCATTER, "sum", Number.FLOAT, sizes[0], edges, sizes[1]), shape, axes)
