"""Where a cheaper form of an operation, which is off by a few float32 roundings, cannot be told from the exact one."""

from kforge.ops import Graph, Kind, Node, Number
from kforge.ops.graph import in_order
from kforge_toolchain.task import Task

_JUMPS = {"floor", "ceil", "trunc", "rint", "sign", "fmod", "remainder", "floor_divide"}


def smooth(graph: Graph) -> set[Node]:
    """The values that reach no comparison, integer or other jump, where the last bit might decide."""
    jumps = [each for each in graph.nodes if each.number is not Number.FLOAT or _is_jump(each)]
    return set(graph.nodes).difference(in_order(jumps))


def coarse(task: Task, graph: Graph) -> set[Node]:
    """The values of a 16-bit task that are computed from its 16-bit tensors."""
    halves = {tensor.name for tensor in task.inputs if tensor.dtype.is_float and tensor.dtype.size == 2}
    found: set[Node] = set()
    for each in graph.nodes:
        if (each.kind is Kind.INPUT and each.op in halves) or any(edge.node in found for edge in each.operands):
            found.add(each)
    return found if task.dtype.size == 2 else set()


def _is_jump(each: Node) -> bool:
    return each.kind is Kind.MAP and each.op in _JUMPS
