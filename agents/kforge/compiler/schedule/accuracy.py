"""Where a cheaper form of an operation, which is off by a few float32 roundings, cannot be told from the exact one."""

import math
from collections.abc import Collection, Mapping

from kforge.compiler.ir import Graph, Kind, Node, Number, Size
from kforge.compiler.ir.graph import in_order
from kforge.compiler.ir.operators import OPERATORS
from kforge.compiler.schedule.region import ANCHORS
from kforge_toolchain.task import DType, Task


def smooth(graph: Graph, harmless: Collection[str] = ()) -> set[Node]:
    """The values that reach no comparison, integer or other jump, where the last bit might decide.

    Operators that are `harmless` do not count.
    """
    jumps = [each for each in graph.nodes if each.number is not Number.FLOAT or _is_jump(each)]
    return set(graph.nodes).difference(in_order(jumps, lambda each: () if each.op in harmless else each.operands))


def magnified(graph: Graph) -> set[Node]:
    """The values whose error may outgrow what is made of them: they reach a curve, or a sum whose terms may cancel."""
    curves = [each for each in graph.nodes if each.kind is Kind.MAP and OPERATORS[each.op].magnifies]
    sums = [each for each in graph.nodes if each.kind in ANCHORS]
    return set(in_order(edge.node for each in (*curves, *sums) for edge in each.operands))


def coarse(task: Task, graph: Graph) -> set[Node]:
    """The values of a 16-bit task that are computed from its 16-bit tensors."""
    found: set[Node] = set()
    for each in graph.nodes:
        is_16_bit = each.kind is Kind.INPUT and each.storage in (DType.FLOAT16, DType.BFLOAT16)
        if is_16_bit or any(edge.node in found for edge in each.operands):
            found.add(each)
    return found if task.dtype.size == 2 else set()


def cancelling(graph: Graph, readers: Mapping[Node, list[Node]]) -> set[Node]:
    """The values whose fast form is too rough near zero, as `tanh`'s is, unless they are only added to about 1."""
    outputs, swamped = set(graph.outputs.values()), set[Node]()

    def swamps(reader: Node, each: Node) -> bool:
        others = [_constant(edge.node) for edge in reader.operands if edge.node is not each]
        if reader.kind is Kind.MAP and reader.op in ("add", "subtract"):
            return bool(others) and others[0] >= 0.5
        shrinks = all(other <= 1 for other in others)  # by a constant, or by itself
        return reader.kind is Kind.MAP and reader.op == "multiply" and shrinks and reader in swamped

    for each in reversed(graph.nodes):
        if each not in outputs and all(swamps(reader, each) for reader in readers[each]):
            swamped.add(each)
    return {each for each in graph.nodes if each.kind is Kind.MAP and OPERATORS[each.op].fast_is_absolute} - swamped


def _constant(each: Node) -> float:
    """Its magnitude, or NaN if it is no fixed number."""
    value = each.value.head if isinstance(each.value, Size) else each.value
    return abs(value) if each.kind is Kind.CONSTANT and isinstance(value, int | float) else math.nan


def _is_jump(each: Node) -> bool:
    return each.kind is Kind.MAP and OPERATORS[each.op].jumps
