"""Convolutions and pools, and their gradients. A node's `op` is its function in a reference's `nn`.

Its `over` has the axes of all its operands, any element of which it may read.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

from kforge.compiler.ir import contractions, moving, views
from kforge.compiler.ir.elementwise import call
from kforge.compiler.ir.errors import Untraceable
from kforge.compiler.ir.geometry import Geometry, Image
from kforge.compiler.ir.graph import Edge, Kind, Node, Number, node
from kforge.compiler.ir.movements import Range
from kforge.compiler.ir.sizes import ONE, ZERO, Shape, Size, require, show
from kforge.compiler.ir.terms import Term, factor
from kforge.compiler.ir.views import View
from kforge_toolchain.task.windows import Axis, Window

_MOST_RECOMPUTED = 2.5  # the windows that share an element, up to which a pool computes it and does not load it
_MOST_OVERLAPS = 256  # such windows, each of which is a term of a max pool's gradient


def conv(x: View, w: View, window: Window, groups: Size) -> View:
    _check(x.shape[1] == w.shape[1] * groups and w.shape[0].is_multiple_of(groups), x, w, groups)
    if _is_gemm(x, window, groups):
        return contractions.einsum("nc...,kc->nk...", x, views.arrange(w, [0, 1]))
    return _node("conv", window, groups, (x.shape[0], w.shape[0], *_counts(window, x.shape[2:])), x, w)


def conv_transpose(x: View, w: View, window: Window, groups: Size, size: Shape | None = None) -> View:
    _check(x.shape[1] == w.shape[0] and w.shape[0].is_multiple_of(groups), x, w, groups)
    size = size or tuple(axis.covered(count) for axis, count in zip(window, x.shape[2:], strict=True))
    for own in size:
        require(ONE, own, "a transposed convolution whose result may be empty")
    _check(_counts(window, size) == x.shape[2:], x, w, groups)
    if _is_gemm(x, window, groups):
        return contractions.einsum("nc...,ck->nk...", x, views.arrange(w, [0, 1]))
    return _node("conv_transpose", window, groups, (x.shape[0], w.shape[1] * groups, *size), x, w)


def conv_weight(x: View, dy: View, window: Window, groups: Size) -> View:
    fits = x.shape[0] == dy.shape[0] and all(each.shape[1].is_multiple_of(groups) for each in (x, dy))
    _check(fits and _counts(window, x.shape[2:]) == dy.shape[2:], x, dy, groups)
    shape = (dy.shape[1], x.shape[1] // groups, *(Size.of(axis.taps) for axis in window))
    return _node("conv_weight", window, groups, shape, x, dy)


def pool(op: str, x: View, window: Window) -> View:
    """The node of an `argpool` holds its taps' numbers as floats."""
    if x.number is not Number.FLOAT:
        raise Untraceable(f"`nn.{op}` of integers")
    result = _node(op, window, x.shape[1], (*x.shape[:2], *_counts(window, x.shape[2:])), x)
    return views.cast(result, Number.INT) if op == "argpool" else result


def geometry_of(each: Node) -> Geometry:
    assert isinstance(each.value, Geometry)
    return each.value


def pooled_from_memory(nodes: Sequence[Node]) -> set[Node]:
    """The operands of pools whose windows overlap too much for the pool to compute them as it goes."""
    pools = (each for each in nodes if each.kind is Kind.POOL)
    return {each.operands[0].node for each in pools if _sharing(geometry_of(each).window) > _MOST_RECOMPUTED}


def _sharing(window: Window) -> float:
    return functools.reduce(lambda total, axis: total * max(axis.taps / axis.stride, 1), window, 1.0)


def _check(fits: bool, x: View, other: View, groups: Size) -> None:
    if not fits:
        raise Untraceable(f"a convolution of {show(x.shape)} with {show(other.shape)} in {groups} groups")


def _counts(window: Window, sizes: Shape) -> Shape:
    for axis, size in zip(window, sizes, strict=True):
        require(Size.of(axis.covered(1)), size, f"a window of {axis.reach} on an axis of {size}")
    return tuple(axis.windows(size) for axis, size in zip(window, sizes, strict=True))


def _is_channels_last(view: View) -> bool:
    return view.axes[-1:] == (1,) and any(axis > 1 for axis in view.axes)


def _is_gemm(x: View, window: Window, groups: Size) -> bool:
    return groups == ONE and set(window) == {Axis()} and _is_channels_last(x)


def _node(op: str, window: Window, groups: Size, shape: Shape, *operands: View) -> View:
    """The result is laid out as the first operand is, and so is a second one that is no filter."""
    edges, images, over = list[Edge](), list[Image](), list[Size]()
    result = Image(shape, _is_channels_last(operands[0]))
    axes = result.axes
    for given in operands:
        image = Image(given.shape, result.channels_last if op == "conv_weight" else _is_channels_last(given))
        view = views.cast(given, Number.FLOAT)
        own = view.node if view.axes == image.axes else views.copy(view, image.axes).node
        edges.append(Edge(own, tuple(len(axes) + len(over) + axis for axis in range(len(own.shape)))))
        images.append(image)
        over += own.shape
    kind, geometry = Kind.CONV if operands[1:] else Kind.POOL, Geometry(window, groups, tuple(images), result)
    own = node(kind, op, Number.FLOAT, tuple(shape[axis] for axis in axes), edges, tuple(over), geometry)
    return View(own, shape, axes)


# ---- Gradients


def gradients(each: Node, term: Term) -> Iterator[tuple[Node, Term]]:
    """The three convolutions are the gradients of one trilinear form, and so of each other."""
    geometry, incoming = geometry_of(each), term.view(each.shape)
    window, groups, result = geometry.window, geometry.groups, geometry.result
    dy = View(incoming.node, result.shape, tuple(result.axes[axis] for axis in incoming.axes))
    if dy.axes != result.axes:
        dy = views.copy(dy, result.axes)
    pairs = zip(each.operands, geometry.operands, strict=True)
    x, *others = operands = [View(edge.node, image.shape, image.axes) for edge, image in pairs]
    match each.op:
        case "conv":
            found = [conv_transpose(dy, others[0], window, groups, x.shape[2:]), conv_weight(x, dy, window, groups)]
        case "conv_transpose":
            found = [conv(dy, others[0], window, groups), conv_weight(dy, x, window, groups)]
        case "conv_weight":
            found = [conv_transpose(others[0], dy, window, groups, x.shape[2:]), conv(x, dy, window, groups)]
        case "sum_pool":
            found = [_sum_pool_gradient(dy, window, x.shape)]
        case _:
            found = [_max_pool_gradient(dy, pool("argpool", x, window), window, x.shape)]
    for operand, gradient in zip(operands, found, strict=True):
        yield operand.node, factor(views.arrange(gradient, operand.axes))


def _overlaps(axis: Axis) -> range:
    return range(-(-axis.reach // axis.stride))


def _spread(view: View, at: int, axis: Axis, back: int, size: Size) -> View:
    """For each element along an axis, the value of the window that starts `back` before the last one that it is in."""
    view = moving.repeated(view, at, Size.of(axis.stride), each_element=True) if axis.stride > 1 else view
    shift = back * axis.stride - axis.before
    before, after = max(shift, 0), max(axis.reach - axis.after + abs(shift) + abs(axis.before), 0)
    ranges, shape = moving.whole_ranges(view.shape), list(view.shape)
    ranges[at], shape[at] = Range(Size.of(before), shape[at] + before), shape[at] + (before + after)
    start = Size.of(before - shift)
    return moving.sliced_along(moving.padded(view, ranges, tuple(shape)), at, start, start + size)


def _place(at: int, axis: Axis, back: int, shape: Shape) -> View:
    """Of each element, within that window."""
    index = call("add", views.iota(shape, at), _integer(axis.before))
    return call("add", call("remainder", index, _integer(axis.stride)), _integer(back * axis.stride))


def _integer(value: int) -> View:
    return views.constant(Size.of(value))


def _is_tap(place: View, axis: Axis) -> View:
    is_on_grid = call("equal", call("remainder", place, _integer(axis.dilation)), views.constant(ZERO))
    return call("logical_and", call("less", place, _integer(axis.reach)), is_on_grid)


def _sum_pool_gradient(dy: View, window: Window, shape: Shape) -> View:
    """Windows that overlap are a depthwise convolution with ones."""
    if any(axis.reach > axis.stride for axis in window):
        taps = (shape[1], ONE, *(Size.of(axis.taps) for axis in window))
        return conv_transpose(dy, views.broadcast(views.constant(1.0, Number.FLOAT), taps), window, shape[1], shape[2:])
    for at, axis in enumerate(window, 2):
        dy = _spread(dy, at, axis, 0, shape[at])
        if axis.taps != axis.stride:
            dy = call("where", _is_tap(_place(at, axis, 0, dy.shape), axis), dy, 0.0)
    return dy


def _max_pool_gradient(dy: View, chosen: View, window: Window, shape: Shape) -> View:
    """Each element collects from the windows that chose it, so that no atomics are needed."""
    backs = list(itertools.product(*map(_overlaps, window)))
    if len(backs) > _MOST_OVERLAPS:
        raise Untraceable(f"the gradient of a max pool with {len(backs)} windows over each element")
    terms = []
    for back in backs:
        value, tap, own, tests = dy, chosen, views.constant(ZERO), []
        for at, (axis, count) in enumerate(zip(window, back, strict=True), 2):
            value, tap = (_spread(each, at, axis, count, shape[at]) for each in (value, tap))
            place = _place(at, axis, count, shape)
            step = call("floor_divide", place, _integer(axis.dilation)) if axis.dilation > 1 else place
            own = step if at == 2 else call("add", call("multiply", own, _integer(axis.taps)), step)
            tests += [_is_tap(place, axis)] * (axis.dilation > 1 or (count + 1) * axis.stride > axis.reach)
        is_chosen = functools.reduce(lambda a, b: call("logical_and", a, b), tests, call("equal", tap, own))
        terms.append(call("where", is_chosen, value, 0.0))
    return functools.reduce(lambda a, b: call("add", a, b), terms)
