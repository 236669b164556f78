"""Chooses the reductions that row and column kernels serve badly, and takes each over all its axes at once."""

from collections.abc import Collection, Mapping, Sequence

from kforge.compiler.ir import Edge, Graph, Kind, Node, Number
from kforge.compiler.ir.derivatives import operands
from kforge.compiler.ir.elementwise import call
from kforge.compiler.ir.graph import in_order, node, readers_of
from kforge.compiler.ir.sizes import Shape, count
from kforge.compiler.ir.views import View, whole
from kforge.compiler.schedule.region import Index
from kforge_toolchain.task import Task

CHOSEN = "axes"  # the `value` of such a reduction

_FEW_ROWS = 128  # a row kernel gives each row one block
_SHORT_ROW = 128  # under which a partial for each row is worth sparing
_IN_BLOCK, _ACROSS_BLOCKS = 192 << 10, 1 << 19  # the longest rows that stay on chip: in bytes, and in elements
_LONGEST_TOTAL = 1 << 17  # of a vector, which a column kernel loads element by element
_LARGEST_WINDOW, _LARGE = 64, 1 << 20  # elements


def reduced_axes(each: Node) -> Index:
    """Among those of its operand."""
    return tuple(axis for axis, loop in enumerate(each.operands[0].axes) if loop >= len(each.shape))


def chosen(task: Task, graph: Graph, taken: Collection[Shape]) -> Graph:
    """Values of the shapes that are `taken` have kernels of their own."""
    readers, outputs = readers_of(graph.nodes), set(graph.outputs.values())
    wholes: dict[Node, Node] = {}  # for the last stage of each reduction
    for each in (each for each in graph.nodes if each.kind is Kind.REDUCE and _is_in_order(each)):
        inner = each.operands[0].node
        is_stage = inner in wholes and inner.op == each.op and inner not in outputs and len(readers[inner]) == 1
        wholes[each] = _joined(each, wholes.pop(inner)) if is_stage else each
    found = {_extent(each) for each in wholes.values() if each.shape}
    has_gathers = any(each.kind is Kind.GATHER for each in graph.nodes)
    extents = {
        _extent(own)
        for each, own in wholes.items()
        if _extent(own)[0] not in taken
        and _gains(task, own, _returns(each, _extent(own)[0], readers), found, has_gathers)
    }
    new: dict[Node, Node] = {}
    for each in graph.nodes if extents else ():
        is_chosen = each in wholes and _extent(wholes[each]) in extents
        model = wholes[each] if is_chosen else each
        edges = [edge._replace(node=new[edge.node]) for edge in model.operands]
        new[each] = model.reading(edges)
        if is_chosen:
            own = node(Kind.REDUCE, each.op, each.number, each.shape, edges, model.over, CHOSEN)
            new[each] = _distributed(own) or own
    results = {name: new.get(each, each) for name, each in graph.outputs.items()}
    if not new or len(set(results.values())) < len(results):
        return graph
    nodes = in_order(results.values())
    kept = set(nodes)
    return Graph(nodes, results, {new[each]: name for each, name in graph.names.items() if new[each] in kept})


def _distributed(total: Node) -> Node | None:
    """A sum of `a - c * b` as `sum(a) - c * sum(b)`, where only `c` would make it wait for another pass.

    A norm's gradient has such a sum, perhaps with a factor round it.
    """
    (edge,) = total.operands
    if (total.op, total.number) != ("sum", Number.FLOAT):
        return None
    terms = View(edge.node, total.loops, edge.axes)
    if outer := _factored(total, terms):
        inner = _distributed(total.reading([outer[1]]))
        return inner and call("multiply", whole(inner), outer[0]).node
    if not _is_map(edge.node, "add", "subtract"):
        return None
    first, second = operands(terms)
    if first.axes != edge.axes or not (product := _factored(total, second)):
        return None
    factor, scaled = product
    earlier = set(in_order([first.node, scaled.node]))
    if not any(each.value == CHOSEN and each not in earlier for each in in_order([factor.node])):
        return None
    a, b = (whole(total.reading([Edge(each.node, each.axes)])) for each in (first, scaled))
    return call(edge.node.op, a, call("multiply", b, factor)).node


def _factored(total: Node, terms: View) -> tuple[View, Edge] | None:
    """Of a product in the sum's loops: a factor that is the same for all terms of one result, and the other."""
    if not _is_map(terms.node, "multiply"):
        return None
    factor, scaled = sorted(operands(terms), key=lambda each: len(each.axes))
    if scaled.axes != total.operands[0].axes or any(axis >= len(total.shape) for axis in factor.axes):
        return None
    return (
        (factor._replace(shape=total.shape), Edge(scaled.node, scaled.axes))
        if scaled.node.number is total.number
        else None
    )


def _is_map(each: Node, *ops: str) -> bool:
    return each.kind is Kind.MAP and each.op in ops


def _extent(each: Node) -> tuple[Shape, Index]:
    return each.operands[0].node.shape, reduced_axes(each)


def _is_in_order(each: Node) -> bool:
    """Whether its operand has all of its loops, and the kept ones in their order."""
    axes = each.operands[0].axes
    kept = [loop for loop in axes if loop < len(each.shape)]
    return not each.value and len(each.operands) == 1 and len(axes) == len(each.loops) and kept == sorted(kept)


def _joined(outer: Node, inner: Node) -> Node:
    (edge,), rank, later = inner.operands, len(outer.shape), outer.operands[0].axes
    over = [axis for axis, loop in enumerate(edge.axes) if loop >= len(inner.shape) or later[loop] >= rank]
    order = [axis for axis in range(len(edge.axes)) if axis not in over] + over
    values, sizes = Edge(edge.node, tuple(map(order.index, sorted(order)))), tuple(edge.node.shape[x] for x in over)
    return node(Kind.REDUCE, outer.op, outer.number, outer.shape, [values], sizes)


def _returns(each: Node, shape: Shape, readers: Mapping[Node, Sequence[Node]]) -> bool:
    """Whether its result is spread over the values again, as in a norm."""
    found = [each]
    for value in found:
        if value.shape == each.shape:
            found += [x for x in dict.fromkeys(readers[value]) if x.kind is Kind.MAP and x not in found]
    return any(value.shape == shape for value in found)


def _gains(task: Task, each: Node, returns: bool, found: set[tuple[Shape, Index]], has_gathers: bool) -> bool:
    """At every timed shape. `found` are the extents of the graph's reductions that keep an axis."""
    shape, axes = _extent(each)
    extents = [(count(shape[:-1]).at(sizes), shape[-1].at(sizes)) for sizes in task.shapes.values()]
    size = task.dtype.size  # a row that fits in a block takes less time there than a further launch does
    are_few = all(rows < _FEW_ROWS and columns * size > _IN_BLOCK for rows, columns in extents)
    if len(shape) == 1:
        return all(columns >= _LONGEST_TOTAL for _, columns in extents)
    if axes == (len(shape) - 1,):  # the row kernels are tuned for picking a label, and for odd rows of 16 bits
        overflow = all(n * size > _IN_BLOCK and n <= _ACROSS_BLOCKS and (size > 2 or n % 8 == 0) for _, n in extents)
        return not has_gathers and (are_few or (returns and overflow))
    if (shape, (len(shape) - 1,)) in found and not are_few:
        return False  # its first stage, or all of it, can join a row kernel
    if returns:
        return True
    if len(shape) - 1 not in axes:  # a column kernel has few loads in flight where rows are not aligned
        return len(each.shape) > 1 and all(columns % 8 and rows * columns >= _LARGE for rows, columns in extents)
    if (shape, tuple(range(len(shape) - 1))) in found and not are_few:
        return False  # a row kernel takes its first stage and those sums across rows in one read
    is_window = all(count(each.over).at(sizes) <= _LARGEST_WINDOW for sizes in task.shapes.values())
    is_window &= any(x.kind is Kind.VIEW and x.shape == shape for x in in_order([each]))
    are_short = all(columns < _SHORT_ROW for _, columns in extents)
    return not is_window and (are_few or are_short or len(shape) > 2)
