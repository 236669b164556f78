"""The index of an extreme. It is the first one at a tie, and a NaN beats every number, as in NumPy and PyTorch."""

from collections.abc import Iterable

from kforge.compiler.ir import views
from kforge.compiler.ir.elementwise import call
from kforge.compiler.ir.graph import Kind, Node, Number, in_order, node
from kforge.compiler.ir.sizes import ONE, Size
from kforge.compiler.ir.views import View

PICKS = {"argmax": "max", "argmin": "min"}
LONGEST = 1 << 32  # a key has 32 bits for its index
TOO_LONG = "argmax or argmin over more than 2^32 floats"


def pick(op: str, view: View, axis: int) -> View:
    """The axis stays, as a unit axis."""
    if view.shape[axis] == ONE:
        return views.iota(view.shape, axis)
    if view.number is not Number.FLOAT:
        view = views.cast(view, Number.INT)
        is_extreme = call("equal", view, views.reduce(PICKS[op], view, [axis]))
        places = call("where", is_extreme, views.iota(view.shape, axis), views.constant(view.shape[axis]))
        return views.reduce("min", places, [axis])
    each = (result := views.at_once(op, view, [axis])).node
    return result._replace(node=node(Kind.REDUCE, op, Number.INT, each.shape, each.operands, each.over))


def keyed(roots: Iterable[Node]) -> dict[Node, Node]:
    """Each pick becomes the maximum of keys that hold a value and its index, which any kernel finds in one pass."""
    new: dict[Node, Node] = {}
    for old in in_order(roots):
        each = new[old] = old.reading(edge._replace(node=new[edge.node]) for edge in old.operands)
        if each.kind is Kind.REDUCE and each.op in PICKS:
            values, axis = View(each.operands[0].node, each.loops, each.operands[0].axes), len(each.shape)
            values = values if each.op == "argmax" else call("negative", values)
            keys = views.apply("rank_key", Number.INT, values, views.iota(each.loops, axis))
            best = views.whole(views.at_once("max", keys, [axis]).node)
            new[old] = views.apply("index_of_key", Number.INT, best, views.constant(each.over[0])).node
    return new


def lengths(nodes: Iterable[Node]) -> list[Size]:
    """Of the axes that are picked from by keys."""
    found = (each.operands[1].node.value for each in nodes if each.kind is Kind.MAP and each.op == "index_of_key")
    return [each for each in dict.fromkeys(found) if isinstance(each, Size)]
