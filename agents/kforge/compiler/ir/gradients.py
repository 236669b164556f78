"""Reverse-mode differentiation of an op graph."""

import string
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from kforge.compiler.ir import contractions, gathers, moving, one_hot, scans, views, windows
from kforge.compiler.ir.derivatives import Derivatives
from kforge.compiler.ir.elementwise import call
from kforge.compiler.ir.graph import Edge, Graph, Kind, Node, Number, readers_of
from kforge.compiler.ir.movements import Movement, Range, loop_along, loops
from kforge.compiler.ir.reductions import REDUCTIONS
from kforge.compiler.ir.sizes import ZERO, Shape
from kforge.compiler.ir.terms import Term, factor, total
from kforge.compiler.ir.views import View, whole
from kforge_toolchain.task import DType
from kforge_toolchain.task.backward import gradient_name

_MOST_FACTORS = 12  # a gradient with more is computed and goes on as one, so that a long chain takes linear time


class Reverse:
    """Takes the gradients of `graph`'s outputs, which are `incoming`, back to the inputs that are `wanted`.

    `gradients` has those, laid out as the inputs' nodes are, and `names` a name for each gradient on the way.
    Nothing flows into the `steady` maxima, which is right where they only keep an exponential in range. GEMMs take
    operands of `dtype`.
    """

    def __init__(
        self,
        graph: Graph,
        incoming: Mapping[str, Node],
        wanted: Collection[str],
        saved: Collection[Node],
        steady: Collection[Node],
        dtype: DType = DType.FLOAT32,
    ) -> None:
        self._derivatives, self._dtype = Derivatives(graph, saved), dtype
        self._terms: dict[Node, list[Term]] = defaultdict(list)
        self._pieces: dict[Node, list[tuple[Movement, View]]] = defaultdict(list)  # the gradients of its slices
        self._active: set[Node] = set()
        for each in graph.nodes:
            moves = any(edge.node in self._active for edge in each.operands) and each.number is Number.FLOAT
            if (moves and each not in steady) or (each.kind is Kind.INPUT and each.op in wanted):
                self._active.add(each)
        for name, each in incoming.items():
            self._terms[graph.outputs[name]].append(factor(whole(each)))

        self.gradients: dict[str, View] = {}
        self.names: dict[Node, str] = {}
        names = dict(graph.names)
        for each in reversed(graph.nodes):
            for edge in each.operands if each in names else ():
                names.setdefault(edge.node, f"{names[each].removesuffix('_in')}_in")
            if each in self._active and (term := self._total(each)):
                if each in graph.names:
                    self.names[term.view(each.shape).node] = gradient_name(names[each])
                elif each.kind in (Kind.CONTRACT, Kind.CONV):
                    self.names.setdefault(term.view(each.shape).node, gradient_name(names[each]))
                if each.kind is Kind.INPUT:
                    self.gradients[each.op] = term.view(each.shape)
                else:
                    self._pass_on(each, term)

    def _total(self, each: Node) -> Term | None:
        pieces = self._pieces.pop(each, [])
        joined = _joined(pieces)
        for movement, view in [(pieces[0][0], joined)] if joined else pieces:
            spread = view if joined else moving.padded(view, movement.ranges, movement.before)
            self._terms[each].append(_summed(factor(spread), movement.before, movement.axes))
        term = total(self._terms.pop(each, []), each.shape)
        if term and len(term.factors) > _MOST_FACTORS:
            return factor(term.view(each.shape))
        return term and self._derivatives.shortened(term, each.shape)

    def _pass_on(self, each: Node, term: Term) -> None:
        """Each step gives terms that are laid out as the operands are."""
        if each.kind is Kind.CONTRACT:
            term = self._narrowed(each, term)
        if moving.movements_of(each):
            steps = self._movements(each, term)
        elif each.kind is Kind.MAP:
            steps = self._map(each, term)
        elif each.kind in (Kind.CONV, Kind.POOL):
            steps = windows.gradients(each, term)
        elif each.kind is Kind.SCAN:
            steps = _scan(each, term)
        else:
            steps = {Kind.REDUCE: _reduction, Kind.CONTRACT: _gemm, Kind.SCATTER: _scatter}.get(each.kind, _gather)(
                each, term
            )
        for operand, part in steps:
            if operand in self._active and part.coefficient:
                self._terms[operand].append(part)

    def _narrowed(self, gemm: Node, term: Term) -> Term:
        """The float32 gradient of a 16-bit GEMM is rounded, as under autocast. Only then can tensor cores take it."""
        view = term.view(gemm.shape)
        is_16_bit = self._dtype.size == 2 and all(edge.node.storage is not DType.FLOAT32 for edge in gemm.operands)
        if not (is_16_bit and view.node.storage is DType.FLOAT32):
            return term
        rounded = views.apply(self._dtype.value, Number.FLOAT, view)
        self.names[rounded.node] = f"{view.node.op}_rounded"
        return factor(rounded)

    def _map(self, each: Node, term: Term) -> Iterator[tuple[Node, Term]]:
        for operand, partial in self._derivatives.of(each):
            if operand.node in self._active and partial.coefficient:
                yield operand.node, _summed(term * partial, each.shape, operand.axes)

    def _movements(self, each: Node, term: Term) -> Iterator[tuple[Node, Term]]:
        for edge, movement in zip(each.operands, moving.movements_of(each), strict=True):
            axes = views.long_axes(movement.after)
            view = _unmasked(term, movement).view(each.shape)
            view = View(view.node, movement.after, tuple(axes[axis] for axis in view.axes))
            if movement.op == "slice":
                self._pieces[edge.node].append((movement, view))
            else:
                yield edge.node, _summed(factor(_moved_back(view, movement)), movement.before, movement.axes)


def _moved_back(view: View, movement: Movement) -> View:
    """The transpose of a movement other than a slice, whose transpose is a pad."""
    axis = movement.along
    match movement.op:
        case "pad":
            return moving.sliced(view, movement.ranges)
        case "flip":
            return moving.flipped(view, axis)
        case "roll":
            return moving.rolled(view, axis, ZERO - movement.shift)
        case "reshape":
            return moving.reshape(view, movement.before)
    # Element j is at place k of window j - k. Zeros on both sides stand for the windows that do not exist.
    margin, shape = movement.after[-1] - 1, list(view.shape)
    ranges = moving.whole_ranges(view.shape)
    ranges[axis], shape[axis] = Range(margin, margin + shape[axis]), shape[axis] + margin * 2
    spread = (*movement.before, movement.after[-1])
    at = loops(spread)
    at[axis] += margin.expr - at[-1]
    terms = gathers.gather(moving.padded(view, ranges, tuple(shape)), at, spread)
    return views.arrange(views.reduce("sum", terms, [len(spread) - 1]), range(len(spread) - 1))


def _unmasked(term: Term, movement: Movement) -> Term:
    """Without the mask of an assignment to a slice, where only that slice is wanted."""
    if movement.op != "pad":
        return term
    inside = moving.inside(movement.ranges, movement.after).node
    own = Edge(inside, whole(inside).axes)
    return Term(term.coefficient, {edge: power for edge, power in term.factors.items() if edge != own})


def _joined(pieces: list[tuple[Movement, View]]) -> View | None:
    """The gradients of slices that tile one axis, as those of a split do, side by side."""
    if len(pieces) < 2 or len({(movement.before, movement.axes) for movement, _ in pieces}) > 1:
        return None
    shape = pieces[0][0].before
    axis = next(axis for axis, size in enumerate(shape) if size != pieces[0][0].after[axis])
    ordered, end = sorted(pieces, key=lambda piece: piece[0].ranges[axis].start.order), ZERO
    for movement, _ in ordered:
        wanted = moving.whole_ranges(shape)
        wanted[axis] = Range(end, end := movement.ranges[axis].stop)
        if list(movement.ranges) != wanted:
            return None
    return moving.concatenate([view for _, view in ordered], axis) if end == shape[axis] else None


def shifts(graph: Graph) -> frozenset[Node]:
    """The maxima that are only added and subtracted, as in a softmax. Any other use has a gradient, however rarely."""
    readers, outputs, shifting = readers_of(graph.nodes), set(graph.outputs.values()), set[Node]()
    for each in reversed(graph.nodes):
        if each not in outputs and all(
            reader.number is Number.BOOL
            or reader.op in ("add", "subtract")
            or (reader.op in ("copy", "where", "absolute", "max", "multiply", "divide") and reader in shifting)
            for reader in readers[each]
        ):
            shifting.add(each)
    return frozenset(each for each in shifting if each.kind is Kind.REDUCE and each.op == "max")


def _summed(term: Term, shape: Shape, kept: tuple[int, ...]) -> Term:
    """Over the loops that an operand was broadcast along.

    What is the same along a row stays out of its sum. A sum across rows is left whole: it is then the plain sum of a
    matrix that a GEMM reads too, and so can be fused into that.
    """
    over = [loop for loop in views.long_axes(shape) if loop not in kept]
    varying = {edge: power for edge, power in term.factors.items() if set(edge.axes).intersection(over)}
    if not over:
        return term.along(kept)
    inside = Term(1.0, varying) if len(shape) - 1 in over else term
    outside = Term(
        term.coefficient / inside.coefficient, {e: p for e, p in term.factors.items() if e not in inside.factors}
    )
    terms = inside.view(shape)
    closed = one_hot.summed(terms, over[0]) if len(over) == 1 else None
    return (outside * factor(closed or views.reduce("sum", terms, over))).along(kept)


def _reduction(each: Node, term: Term) -> Iterator[tuple[Node, Term]]:
    (edge,) = each.operands
    values, result = View(edge.node, each.loops, edge.axes), whole(each)._replace(shape=each.loops)
    term *= REDUCTIONS[each.op].derivative(values, result, range(len(each.shape), len(each.loops)))
    yield edge.node, _summed(term, each.loops, edge.axes)


def _scan(each: Node, term: Term) -> Iterator[tuple[Node, Term]]:
    for edge, gradient in zip(each.operands, scans.gradients(each, term.view(each.shape)), strict=True):
        yield edge.node, _summed(factor(gradient), each.shape, edge.axes)


def _gemm(each: Node, term: Term) -> Iterator[tuple[Node, Term]]:
    def labels(axes: Collection[int]) -> str:
        return "".join(string.ascii_letters[axis] for axis in axes)

    for own, other in (each.operands, each.operands[::-1]):
        spec = f"{labels(range(len(each.shape)))},{labels(other.axes)}->{labels(own.axes)}"
        yield own.node, factor(contractions.einsum(spec, term.view(each.shape), whole(other.node)))


def _gather(each: Node, term: Term) -> Iterator[tuple[Node, Term]]:
    """A scatter-add, unless it takes one element of each row, as `x[np.arange(B), labels]` does."""
    (source, *data), rank = each.operands, len(each.shape)
    shape = source.node.shape
    along = [loop_along(index, size) for index, size in zip(source.indices, shape, strict=True)]
    looked_up = dict(enumerate(data, rank))
    if not set(along).issuperset(range(rank)):
        positions = [
            View(looked_up[loop].node, each.shape, looked_up[loop].axes) if loop in looked_up else index
            for loop, index in zip(along, source.indices, strict=True)
        ]
        yield source.node, factor(gathers.scatter(term.view(each.shape), positions, shape))
        return
    axes = [along.index(loop) for loop in range(rank)]
    term = term.along([axes.index(axis) if axis in axes else -1 for axis in range(len(shape))])
    for axis, loop in enumerate(along):
        if loop in looked_up:
            edge = looked_up[loop]
            edge = plain if gathers.counts_from_zero((plain := gathers.unwrapped(edge)).node) else edge
            index = View(edge.node, shape, tuple(axes[own] for own in edge.axes))
        else:
            index = gathers.values_of(
                source.indices[axis].at({i: loops(shape)[own] for i, own in enumerate(axes)}), shape
            )
        term *= Term() if axis in axes else factor(call("equal", views.iota(shape, axis), index))
    yield source.node, term


def _scatter(each: Node, term: Term) -> Iterator[tuple[Node, Term]]:
    values, *indices = (
        View(edge.node, each.over, tuple(axis - len(each.shape) for axis in edge.axes)) for edge in each.operands
    )
    positions = list(map(gathers.position, indices, each.shape))
    picked = gathers.gather(term.view(each.shape), positions, each.over)
    yield values.node, _summed(factor(picked), each.over, values.axes)
