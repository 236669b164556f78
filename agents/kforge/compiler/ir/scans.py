"""The scans. One entry says all that the compiler knows of one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kforge.compiler.ir import moving
from kforge.compiler.ir.elementwise import call
from kforge.compiler.ir.graph import Kind, Node, Number, Sweep, node
from kforge.compiler.ir.movements import Range
from kforge.compiler.ir.sizes import ONE, ZERO, Size
from kforge.compiler.ir.views import View, broadcast, cast, common_shape, constant, iota, long_axes, whole


class Scan(NamedTuple):
    """`ufunc` is the one whose `accumulate` it is. `cpp` has `{}` for the type of its values."""

    name: str
    ufunc: str
    numpy: str
    cpp: str
    # For each operand, from the operands, the result, the result's gradient and the axis.
    gradients: Callable[[Sequence[View], View, View, int], Sequence[View]]
    least: Number = Number.INT  # narrower operands are promoted to this
    selects: bool = False  # a result is one of the values, so booleans stay booleans


def scan(op: str, axis: int, *operands: View) -> View:
    """Inclusive and forward. Only lowering makes the other forms, from flips and shifts of this one."""
    given = max(view.number for view in operands)
    number, shape = max(given, SCANS[op].least), common_shape([view.shape for view in operands])
    views = [broadcast(cast(view, number), shape) for view in operands]
    if shape[axis] == ONE:
        result = call("add", call("multiply", views[0], 0.0), views[1]) if views[1:] else views[0]
    else:
        axes = next((view.axes for view in views if len(view.axes) == len(long_axes(shape))), long_axes(shape))
        sizes, edges = tuple(shape[each] for each in axes), [view.edge(axes) for view in views]
        result = View(node(Kind.SCAN, op, number, sizes, edges, value=Sweep(axes.index(axis))), shape, axes)
    return cast(result, given) if SCANS[op].selects else result


def sweep_of(each: Node) -> Sweep:
    assert isinstance(each.value, Sweep)
    return each.value


def gradients(each: Node, incoming: View) -> Sequence[View]:
    """For each operand, over the scan's own axes."""
    operands = [View(edge.node, each.shape, edge.axes) for edge in each.operands]
    return SCANS[each.op].gradients(operands, whole(each), incoming, sweep_of(each).axis)


def _backward(op: str, axis: int, *operands: View) -> View:
    return moving.flipped(scan(op, axis, *(moving.flipped(view, axis) for view in operands)), axis)


def _neighbour(view: View, axis: int, is_next: bool) -> View:
    """Each element's, and zero where there is none. It pads first, so that an axis of length 1 will do."""
    length, ranges = view.shape[axis], moving.whole_ranges(view.shape)
    first, second = Range(ZERO, length), Range(ONE, length + 1)
    ranges[axis], kept = (first, second) if is_next else (second, first)
    padded = moving.padded(view, ranges, (*view.shape[:axis], length + 1, *view.shape[axis + 1 :]))
    return moving.sliced_along(padded, axis, kept.start, kept.stop)


def _carried_back(factors: View, incoming: View, axis: int) -> View:
    """The whole gradient of each result, where each goes into the next times that one's factor."""
    return _backward("linear", axis, _neighbour(factors, axis, is_next=True), incoming)


def _is_first(view: View, axis: int) -> View:
    return call("equal", iota(view.shape, axis), constant(Size.of(0)))


def _of_product(operands: Sequence[View], result: View, incoming: View, axis: int) -> list[View]:
    """With no division, so that it is right at zeros."""
    before = call("where", _is_first(result, axis), 1.0, _neighbour(result, axis, is_next=False))
    return [call("multiply", before, _carried_back(operands[0], incoming, axis))]


def _of_recurrence(operands: Sequence[View], result: View, incoming: View, axis: int) -> list[View]:
    carried = _carried_back(operands[0], incoming, axis)
    return [call("multiply", carried, _neighbour(result, axis, is_next=False)), carried]


def _of_log_sum(operands: Sequence[View], result: View, incoming: View, axis: int) -> list[View]:
    """By ratios of neighbouring sums, which never exceed 1."""

    def share(part: View) -> View:
        return call("exp", call("where", call("equal", part, result), 0.0, call("subtract", part, result)))

    earlier = call("where", _is_first(result, axis), result, _neighbour(result, axis, is_next=False))
    return [call("multiply", share(operands[0]), _carried_back(share(earlier), incoming, axis))]


def _of_extreme(opposite: str) -> Callable[[Sequence[View], View, View, int], list[View]]:
    """The last of the tied values gets it, as from `torch.cummax`.

    The extremes are found anew, since a result that was saved and rounded might equal none of the values.
    """

    def rule(operands: Sequence[View], _: View, incoming: View, axis: int) -> list[View]:
        negated = call("negative", operands[0])
        leads = call("logical_or", call("equal", negated, scan(opposite, axis, negated)), call("isnan", negated))
        return [call("where", leads, _carried_back(call("where", leads, 0.0, 1.0), incoming, axis), 0.0)]

    return rule


def _running(operator: str) -> str:
    return f"kforge::Running<kforge::{operator}<{{}}>>"


SCANS = {
    each.name: each
    for each in (
        Scan("sum", "add", "np.cumsum", _running("Sum"), lambda _, __, dy, axis: [_backward("sum", axis, dy)]),
        Scan("prod", "multiply", "np.cumprod", _running("Prod"), _of_product),
        Scan("max", "maximum", "np.maximum.accumulate", _running("Max"), _of_extreme("min"), selects=True),
        Scan("min", "minimum", "np.minimum.accumulate", _running("Min"), _of_extreme("max"), selects=True),
        Scan("logsumexp", "logaddexp", "np.logaddexp.accumulate", _running("LogAddExp"), _of_log_sum, Number.FLOAT),
        Scan("linear", "", "nn.linear_scan", "kforge::LinearRecurrence", _of_recurrence, Number.FLOAT),
    )
}
