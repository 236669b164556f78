"""What a pair does for attention: it saves each row's totals and its result, and no matrix of scores."""

import math
import string
from collections.abc import Collection, Iterable

from kforge.compiler.ir import contractions, moving, views
from kforge.compiler.ir.derivatives import operands
from kforge.compiler.ir.elementwise import call
from kforge.compiler.ir.gradients import Reverse
from kforge.compiler.ir.graph import Edge, Graph, Kind, Node, in_order, readers_of
from kforge.compiler.ir.views import View, whole
from kforge.compiler.schedule.scores.matrices import Matrix, candidates
from kforge.compiler.schedule.scores.rewrites import PASSING
from kforge_toolchain.task import Task

_HUGE = 2.0**20


class Attentions:
    """Those of a forward pass as it was written. What is `unsaved` is computed again by the backward pass."""

    def __init__(self, pair: Task, graph: Graph) -> None:
        matrices = list(candidates(pair, graph))
        self._scores = {each for matrix in matrices for each in matrix.nodes}
        blurred = (each for matrix in matrices if _has_inexact_fill(matrix) for each in matrix.readers)
        self.unsaved = self._scores | {each for each in blurred if each.op == "max"}
        self.anchors = [each for matrix in matrices for each in matrix.readers]
        self._readers = readers_of(graph.nodes)

    def worth_saving(self, usable: Collection[Node]) -> list[Node]:
        """A result is saved with its heads merged, as the next GEMM's gradient needs it too."""
        found = ([each for each in self._reshapes(anchor) if each in usable] for anchor in self.anchors)
        return [own[-1] for own in found if own]

    def shorten(self, reverse: Reverse, saved: Collection[Node]) -> Reverse:
        """A softmax's gradient has the row sums of `weights * (dy @ v.T)`. They are those of `dy * (weights @ v)`."""
        if not self._scores:
            return reverse
        new: dict[Node, Node] = {}
        for old in in_order(view.node for view in reverse.gradients.values()):
            each = old.reading(edge._replace(node=new[edge.node]) for edge in old.operands)
            new[old] = self._row_sums(each, saved) or each
        reverse.gradients = {name: view._replace(node=new[view.node]) for name, view in reverse.gradients.items()}
        reverse.names = {new.get(each, each): name for each, name in reverse.names.items()}
        return reverse

    def _row_sums(self, each: Node, saved: Collection[Node]) -> Node | None:
        if each.kind is not Kind.REDUCE or each.op != "sum" or len(each.over) != 1:
            return None
        terms, rank = View(each.operands[0].node, each.loops, each.operands[0].axes), len(each.shape)
        factors = operands(terms) if terms.node.kind is Kind.MAP and terms.node.op == "multiply" else []
        weights = next((x for x in factors if x.node in self._scores), None)
        product = next((x for x in factors if x.node.kind is Kind.CONTRACT and x.node not in self._scores), None)
        if not weights or not product or len(product.node.over) != 1:
            return None
        loops, kept = (*product.axes, rank + 1), [*range(rank), rank + 1]  # the head is one more loop
        sides = (Edge(x.node, tuple(loops[axis] for axis in x.axes)) for x in product.node.operands)
        gradient, values = sorted(sides, key=lambda side: rank in side.axes)
        if rank in gradient.axes or len(weights.axes) <= rank:
            return None
        spec = f"{_labels(weights.axes)},{_labels(values.axes)}->{_labels(kept)}"
        casts = (x for x in self._readers[weights.node] if x.op in PASSING and x.operands[0].axes == whole(x).axes)
        for rounded in (weights.node, *casts):
            result = contractions.einsum(spec, whole(rounded), whole(values.node))
            if result.node in self.anchors:
                held = self._from_saved(result.node, saved)
                result = View(held.node, result.shape, tuple(result.axes[axis] for axis in held.axes))
                given = View(gradient.node, result.shape, tuple(map(kept.index, gradient.axes)))
                sums = views.reduce("sum", call("multiply", given, result), [rank])
                return sums.node if sums.axes == whole(each).axes else views.copy(sums, whole(each).axes).node
        return None

    def _reshapes(self, each: Node) -> list[Node]:
        """It, its reshape, and so on."""
        chain = [each]
        for last in chain:
            chain += [x for x in self._readers[last] if x.kind is Kind.VIEW and x.op == "reshape"][:1]
        return chain

    def _from_saved(self, result: Node, saved: Collection[Node]) -> View:
        """Its values, out of a saved reshape of it if there is one."""
        chain = self._reshapes(result)
        last = next((at for at, each in enumerate(chain) if each in saved), 0)
        view = whole(chain[last])
        for each in chain[last:0:-1]:
            (movement,) = moving.movements_of(each)
            axes = views.long_axes(movement.after)
            view = View(view.node, movement.after, tuple(axes[axis] for axis in view.axes))
            view = views.arrange(moving.reshape(view, movement.before), movement.axes)
        return view


def _has_inexact_fill(matrix: Matrix) -> bool:
    """Whether a row with no key has a huge maximum, such as -1e30, that would equal none of its scores in float32."""
    peaks = (each.operands[0].node for each in matrix.readers if each.op == "max")
    unchanged = set(in_order(peaks, lambda each: each.operands if each.op in ("where", "copy") else ()))
    for each in in_order(matrix.nodes, lambda each: each.operands if each.kind is Kind.MAP else ()):
        for value in (edge.node.value for edge in each.operands):
            if isinstance(value, float) and _HUGE < abs(value) < math.inf:
                has_few_bits = (math.frexp(value)[0] * 2**24).is_integer()
                if not (has_few_bits and each.op == "where" and each in unchanged):
                    return True
    return False


def _labels(axes: Iterable[int]) -> str:
    return "".join(string.ascii_letters[axis] for axis in axes)
