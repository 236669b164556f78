"""Sums of one-hot rows in closed form. The gradient of a cross entropy has one, which would take a pass of its own."""

from kforge.compiler.ir import views
from kforge.compiler.ir.derivatives import operands
from kforge.compiler.ir.elementwise import call
from kforge.compiler.ir.graph import Kind, Number, in_order
from kforge.compiler.ir.sizes import ONE, ZERO
from kforge.compiler.ir.terms import number
from kforge.compiler.ir.views import View

_MOST_NODES = 200


def summed(view: View, axis: int) -> View | None:
    """Along `axis`, which stays as a unit axis. None unless it is linear in a one-hot row and in single vectors."""
    nodes = in_order([view.node], lambda each: each.operands if each.kind is Kind.MAP else ())
    has_one_hot = any(x.op == "equal" and any(e.node.kind is Kind.IOTA for e in x.operands) for x in nodes)
    return _sum(view, axis) if has_one_hot and len(nodes) <= _MOST_NODES else None


def _sum(view: View, axis: int) -> View | None:
    if axis not in view.axes:
        return view if view.node is number(0).node else call("multiply", _once(view, axis), _length(view, axis))
    if view.axes == (axis,):
        shape = tuple(size if at == axis else ONE for at, size in enumerate(view.shape))
        return views.reduce("sum", view._replace(shape=shape), [axis])
    if view.node.kind is not Kind.MAP:
        return None
    op, parts = view.node.op, operands(view)
    varying = [axis in each.axes for each in parts]
    if op == "where" and varying == [True, False, False] and parts[2].node is number(0).node:
        is_hit = _is_hit(parts[0], axis)
        return is_hit and call("where", is_hit, _once(parts[1], axis), number(0))
    terms = {"add": [True, True], "subtract": [True, True], "negative": [True], "where": [False, True, True]}
    terms |= {"multiply": [varying[0], not varying[0]], "divide": [True, False]}
    if op not in terms or any(varies and not is_term for varies, is_term in zip(varying, terms[op], strict=True)):
        return None
    found = [_sum(x, axis) if is_term else _once(x, axis) for x, is_term in zip(parts, terms[op], strict=True)]
    return call(op, *(_once(x, axis) for x in found if x)) if all(found) else None


def _is_hit(mask: View, axis: int) -> View | None:
    """Whether a row of `np.arange(n) == index` is true anywhere."""
    sides = operands(mask) if mask.node.kind is Kind.MAP and mask.node.op == "equal" else []
    for column, index in (sides, sides[::-1]) if sides else ():
        if column.node.kind is Kind.IOTA and column.axes == (axis,) and axis not in index.axes:
            index, size = _once(index, axis), views.constant(mask.shape[axis])
            return call("logical_and", call("greater_equal", index, views.constant(ZERO)), call("less", index, size))
    return None


def _once(view: View, axis: int) -> View:
    return view._replace(shape=(*view.shape[:axis], ONE, *view.shape[axis + 1 :]))


def _length(view: View, axis: int) -> View:
    return views.cast(views.constant(view.shape[axis]), Number.FLOAT)
