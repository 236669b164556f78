"""Results that an epilogue stores with their rows in another order, as where attention merges its heads."""

import itertools

from kforge.compiler.ir import Edge, Kind, Node
from kforge.compiler.ir.graph import node
from kforge.compiler.ir.movements import flat, loops, unflat
from kforge.compiler.ir.sizes import ZERO, count
from kforge.compiler.kernels import expressions
from kforge.compiler.kernels.expressions import Code
from kforge.compiler.kernels.printer import Body, home
from kforge.compiler.schedule.region import Index, Region

_MOST_AXES = 5  # every order of them is tried


def order_of(each: Node, region: Region) -> Index | None:
    """The order of axes, if `each` is a result of the region, transposed but for its last axis and then reshaped.

    One of the region's own shape is left out: a later part of the epilogue would take it for the thread's own element.
    """
    if not (each.kind is Kind.VIEW or (each.kind is Kind.MAP and each.op == "copy")):
        return None
    edge, shape = each.operands[0], region.shape
    is_result = edge.node in region.members and edge.node.shape == shape and not edge.mask
    if not is_result or each.shape == shape or count(each.shape) != count(shape) or len(shape) > _MOST_AXES:
        return None
    indices, own = edge.indices or [loops(each.shape)[axis] for axis in edge.axes], loops(shape)
    for rows in itertools.permutations(range(len(shape) - 1)):
        order = (*rows, len(shape) - 1)
        place = flat([own[axis] for axis in order], [shape[axis] for axis in order])
        at = dict(enumerate(unflat(place, each.shape)))
        if [index.at(at) for index in indices] == own:
            return order
    return None


class EpilogueBody(Body):
    """A thread stores its own vector of a transposed result, or of a concatenation's piece, wherever that belongs."""

    def _result(self, each: Node) -> Code:
        if order_of(each, self._group) is None:
            return super()._result(each)
        source = each.operands[0].node
        return self._value(source, home(source))

    def _address(self, each: Node, index: Index) -> str:
        if piece := self._program.pieces.get(each):
            rows = (expressions.product([self._coordinate(axis), piece.strides[axis]]) for axis in index[:-1])
            offset = expressions.total([*[expressions.size(piece.start)] * (piece.start != ZERO), *rows])
            return f"p.{self._program.buffers[piece.whole].name} + {offset}"
        if each not in self._group.members or (order := order_of(each, self._group)) is None:
            return super()._address(each, index)
        source = each.operands[0].node
        edge = Edge(source, tuple(map(order.index, home(source))))
        transposed = node(Kind.MAP, "copy", each.number, tuple(source.shape[axis] for axis in order), [edge])
        return f"p.{self._program.buffers[each].name} + {self._offset(transposed, order)}"
