"""Finds a gradient of logits whose rows are exponentials times a factor, but for one element each."""

from enum import Enum, auto
from typing import NamedTuple

from kforge.compiler.ir import Kind, Node
from kforge.compiler.ir.graph import in_order
from kforge.compiler.ir.terms import number
from kforge.compiler.kernels.printer import Place, home, operands
from kforge.compiler.kernels.reduction.row_passes import Passes, term
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Region
from kforge_toolchain.task import DType


class Softmax(NamedTuple):
    """`power` is exp(scores - top), and `total` its sum. The one-hot row `is_hot` at the column `hot`.

    A GEMM adds up the `gradient` times the rows of `operand`.
    """

    scores: Node
    top: Node
    power: Node
    total: Node
    pick: Node | None
    is_hot: Node
    hot: Place
    gradient: Node
    operand: Node | None


class _Form(Enum):
    """Of a value outside the hot column."""

    ZERO = auto()
    OF_ROW = auto()
    LINEAR = auto()  # the power times a value of the row


def find(program: Program, rows: Region) -> Softmax | str:
    """Or why the row kernel's work is not of that form."""
    loop, passes, lane = program.loop, Passes(program, rows), len(rows.shape) - 1
    picks = [each for each in rows.members if each.source]
    if len(rows.anchors) != 2 or len(passes.online) != 1 or len(passes.stores) != 1 or picks[1:]:
        return "the rows go through more than one softmax and one pick"
    ((total, top),), (gradient,), pick = passes.online.items(), passes.stores, next(iter(picks), None)
    others = [x.node for each in loop.sums for x in each.operands if x.node is not gradient]
    tensors = [loop.logits, gradient, *(x.node for each in (loop.logits, *loop.gemms) for x in each.operands), *others]
    if others[1:] or any(program.buffers[each].dtype is not DType.BFLOAT16 for each in tensors):
        return "only bfloat16 has the range for exponentials, and only one operand can be scaled"

    def cone(root: Node, *known: Node) -> set[Node]:
        return set(
            in_order([root], lambda x: () if x in known or (x in program.buffers and x is not root) else x.operands)
        )

    scores, power = term(top)[0], term(total)[0]
    tests = [(each, hot) for each in cone(gradient, power) if (hot := _hot_column(each, rows))]
    if len(tests) != 1 or (pick and pick.operands[0].mask) or power not in program.fast or top not in program.smooth:
        return "the gradient is not that of a cross entropy"
    ((is_hot, hot),) = tests
    inputs = {scores} if scores is loop.logits else cone(scores)
    early = inputs.union(cone(hot[0]), *(cone(edge.node) for each in picks for edge in each.operands[1:]))
    has_matrix = any(x is not loop.logits and x in program.buffers and x.shape[1:] for x in inputs)
    if has_matrix or not early.isdisjoint(rows.members):
        return "the scores or the labels depend on more than a column's own values"
    forms: dict[Place, _Form | None] = {(power, home(power)): _Form.LINEAR, (is_hot, home(is_hot)): _Form.ZERO}

    def form(place: Place) -> _Form | None:
        each, index = place
        if place not in forms:
            if lane not in index:
                forms[place] = _Form.ZERO if each is number(0).node else _Form.OF_ROW
            elif each.kind is Kind.MAP and (each is gradient or each not in program.buffers):
                forms[place] = _combined(each.op, list(map(form, operands(each, index))))
        return forms.get(place)

    if form((gradient, home(gradient))) is not _Form.LINEAR:
        return "the gradient is no multiple of the softmax, as with label smoothing or soft-capping"
    return Softmax(scores, top, power, total, pick, is_hot, hot, gradient, next(iter(others), None))


def _hot_column(each: Node, rows: Region) -> Place | None:
    """The `label` of `np.arange(V) == label[:, None]`."""
    lane = len(rows.shape) - 1
    sides = operands(each, home(each)) if each.op == "equal" and each.shape == rows.shape else []
    for column, label in (sides, sides[::-1]) if sides else ():
        if column[0].kind is Kind.IOTA and column[1] == (lane,) and lane not in label[1]:
            return label
    return None


def _combined(op: str, parts: list[_Form | None]) -> _Form | None:
    zero, of_row, linear = _Form
    if None in parts:
        return None
    if op == "where" and parts[0] is zero:
        return parts[2]
    if op in ("multiply", "logical_and") and zero in parts:
        return zero
    if (op == "multiply" and of_row in parts) or (op == "divide" and parts[1] is of_row):
        return parts[0] if parts[1] is of_row else parts[1]
    is_choice = op == "where" and parts[0] is of_row
    terms = parts[1:] if is_choice else parts if op in ("add", "subtract", "negative", "copy", "float") else [of_row]
    return None if of_row in terms else linear if linear in terms else zero
