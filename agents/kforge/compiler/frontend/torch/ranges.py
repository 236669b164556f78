"""The values that an input of integers may have, as far as the module's use of them tells. None is ever guessed."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from kforge.compiler.frontend.torch.axes import Axes
from kforge.compiler.frontend.torch.capture import Node, is_aten, operands_of, operator_of, targets_of
from kforge.compiler.frontend.torch.example import Given
from kforge_toolchain.errors import InputError
from kforge_toolchain.task.dims import evaluate, names_in, tidy

# The operand that holds indices, the one that they pick from, and its axis or the operand that names it.
_LOOKUPS: dict[str, tuple[str, str, int | str]] = {
    "embedding": ("indices", "weight", 0),
    "embedding_bag": ("indices", "weight", 0),
    **dict.fromkeys(("gather", "index_select", "index_add", "index_copy", "index_fill"), ("index", "x", "dim")),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), ("index", "x", "dim")),
    "take_along_dim": ("indices", "x", "dim"),
    **dict.fromkeys(("cross_entropy_loss", "nll_loss_nd", "nll_loss", "multi_margin_loss"), ("target", "x", 1)),
}
# These keep the values of their first operand, as a view does.
_MOVES = {*"clone _to_copy type_as cat concat stack pad constant_pad_nd roll flip repeat repeat_interleave".split()}
_MOVES |= {"index", "gather", "index_select"}
_REPLACES = ("where", "masked_fill", "clamp", "clamp_min")
_ORDERS, _EQUALITIES = ("lt", "le", "gt", "ge"), ("eq", "ne")
_MOST_CODES = 16  # a draw from a wider range would seldom meet the values that it is compared with


@dataclass(frozen=True)
class Range:
    """From `low` up to `high`, which is left out. Values beyond the `clamped` ends act as those. All are formulas."""

    low: str
    high: str
    ignored: int | None = None
    clamped: tuple[str, str] | None = None


@dataclass(frozen=True)
class _Lookup:
    """`replaced` says that some values were put aside before they came here."""

    low: str
    high: str
    ignored: int | None
    replaced: bool


@dataclass
class _Uses:
    """`lengths` are the ends of the ranges that it is held against, and `codes` the numbers that it meets.

    `floors` has, for each test of its order with positions, the value under which all give the same answer.
    It `wraps` where a step or a cast may overflow, or where a write hides a step from its other readers.
    """

    lookups: list[_Lookup] = field(default_factory=list)
    lengths: list[str] = field(default_factory=list)
    floors: list[int] = field(default_factory=list)
    codes: set[int] = field(default_factory=set)
    equalled: set[int] = field(default_factory=set)
    others: bool = False
    wraps: bool = False


def range_of(node: Node, given: Given, axes: Axes, shortest: int) -> Range:
    """A length starts at `shortest`; then 0 is its ignored value, which only some draws have.

    Raises `InputError` where the user must give the range.
    """
    uses, (least, most) = _Uses(), given.stored.span
    _follow(node, axes, uses, offset=0, replaced=False)
    ignored = _ignored(uses, axes)
    ignored = ignored if ignored is not None and least <= ignored < most else None
    lookups = [each for each in uses.lookups if not each.replaced or ignored is not None]
    if given.span:
        return Range(str(given.span[0]), str(given.span[1]), ignored)
    clamped = None
    if lookups:
        low, high = _extreme("max", (x.low for x in lookups)), _extreme("min", (x.high for x in lookups))
    elif uses.lengths and not given.keeps_values:
        low, high, ignored = str(shortest), _extreme("max", uses.lengths), 0 if shortest else None
        clamped = _ends_of_length(uses, high, least)
    elif (sample := given.sample) is not None:
        low, high = str(int(sample.min())), str(int(sample.max()) + 1)
    elif not (uses.others or uses.lookups) and max(codes := uses.codes or {0}) - min(codes) < _MOST_CODES:
        low, high = str(min(codes) - 1), str(max(codes) + 2)
        if not uses.lengths and least <= min(codes) <= max(codes) < most:  # PyTorch wraps a number into the type
            clamped = str(max(min(codes) - 1, least)), str(min(max(codes) + 1, most - 1))
    else:
        example = f"{given.name}={'x'.join(map(str, given.shape))}:{given.stored}:0..9"
        raise InputError(
            f"its `forward` does not show which values `{given.name}` may have, and kernels are checked only on "
            f"those; give the least and the greatest, like --input {example}"
        )
    if evaluate(low, axes.sizes) < least:
        low = _extreme("max", (low, str(least)))
    if evaluate(high, axes.sizes) > most:
        high = _extreme("min", (high, str(most)))
    return Range(low, high, ignored, None if uses.wraps else clamped)


def _ends_of_length(uses: _Uses, high: str, least: int) -> tuple[str, str] | None:
    """A length past the last position masks nothing more. But a mean that divides by it goes on changing."""
    if uses.others or uses.lookups or len(uses.floors) < len(uses.lengths):
        return None
    if uses.codes - {0} or (uses.codes and min(uses.floors) < 0):  # `n > 0` holds at the end, as it does beyond
        return None
    is_flat = min(uses.floors) >= 0 and not uses.codes
    return str(0 if is_flat else least), _shifted(high, -1)


def _ignored(uses: _Uses, axes: Axes) -> int | None:
    """A loss's `ignore_index`, or the one value that the module picks out itself, if every lookup is safe from it."""
    for value in sorted({each.ignored for each in uses.lookups if each.ignored is not None} | uses.equalled):
        if uses.lookups and all(
            value == each.ignored
            or (each.replaced and value in uses.equalled)
            or (not names_in(each.high) and evaluate(each.low, axes.sizes) <= value < int(each.high))
            for each in uses.lookups
        ):
            return value
    return None


def _follow(node: Node, axes: Axes, uses: _Uses, offset: int, replaced: bool) -> None:
    """`node` holds the input's values plus `offset`, in any order."""
    for user in node.users:
        uses.wraps |= is_aten(user) and _may_wrap(user, node)
        name = operator_of(user).removesuffix("_") if user.op == "call_function" else ""
        if name == "getitem":
            _follow(user, axes, uses, offset, replaced)
        elif not is_aten(user):
            uses.others = True
        elif found := _lookup(name, user, node, axes):
            size, wraps, ignored = found
            low, high = _shifted(f"-({size})" if wraps else "0", -offset), _shifted(size, -offset)
            uses.lookups.append(_Lookup(low, high, None if ignored is None else ignored - offset, replaced))
        elif name in (*_ORDERS, *_EQUALITIES):
            _compare(name, user, node, axes, uses, offset)
        elif (step := _step(name, user, node)) is not None:
            _follow(user, axes, uses, offset + step, replaced)
        elif name in _REPLACES:
            _follow(user, axes, uses, offset, replaced=True)
        elif name == "to" and user.meta["val"].dtype == torch.bool:
            uses.codes.add(-offset)
        elif user.target.is_view or name in _MOVES:
            _follow(user, axes, uses, offset, replaced)
        elif not (name.startswith(("sym_", "_assert")) or name.endswith("_like")):
            uses.others = True


def _may_wrap(user: Node, node: Node) -> bool:
    before, after = (each.meta.get("val") for each in (node, user))
    if not (torch.is_tensor(before) and torch.is_tensor(after)) or after.dtype == torch.bool:
        return False
    is_step = operator_of(user).removesuffix("_") in ("add", "sub")
    return bool(targets_of(user) or after.itemsize < max(before.itemsize, 4 * is_step))


def _lookup(name: str, user: Node, node: Node, axes: Axes) -> tuple[str, bool, int | None] | None:
    """The size that `node` picks from, whether a negative index counts from its end, and the one that is ignored."""
    operands = operands_of(user)
    if name in ("index", "index_put") and node in operands["indices"]:
        return axes.shape(operands["x"])[list(operands["indices"]).index(node)], True, None
    if name == "one_hot" and operands["num_classes"] != -1:
        return axes.shape(user)[-1], False, None
    if name in _LOOKUPS and operands[_LOOKUPS[name][0]] is node:
        _, source, axis = _LOOKUPS[name]
        shape, axis = axes.shape(operands[source]), axis if isinstance(axis, int) else operands[axis]
        if axis is not None:
            return shape[min(int(axis), len(shape) - 1)], False, operands.get("ignore_index")
    return None


def _compare(name: str, user: Node, node: Node, axes: Axes, uses: _Uses, offset: int) -> None:
    other = user.args[1] if user.args[0] is node else user.args[0]
    if isinstance(other, int):
        uses.codes.add(other - offset)
        uses.equalled |= {other - offset} if name in _EQUALITIES else set()
    elif count := _positions(other, axes):
        uses.lengths.append(_shifted(count, (name in _ORDERS) - offset))
        uses.wraps |= other.meta["val"].itemsize < 4
        if name in _ORDERS:
            is_strict = (name in ("gt", "le")) == (user.args[0] is node)  # as `positions < n` and its opposite are
            uses.floors.append(is_strict - 1 - offset)
    else:
        uses.others = True


def _positions(value: Node, axes: Axes) -> str | None:
    """The `n` of a view of `arange(n)`."""
    while isinstance(value, torch.fx.Node) and is_aten(value):
        if operator_of(value) == "arange":
            return axes.shape(value)[0] if len(value.args) == 1 or (value.args[0], value.args[2:]) == (0, ()) else None
        if not (value.target.is_view or operator_of(value) in ("repeat", "_to_copy", "type_as")):
            break
        value = value.args[0]
    return None


def _step(name: str, user: Node, node: Node) -> int | None:
    if name in ("add", "sub") and user.args[0] is node and isinstance(user.args[1], int):
        return int(user.args[1] * operands_of(user)["alpha"]) * (1 if name == "add" else -1)
    return None


def _shifted(formula: str, by: int) -> str:
    text = f"{formula} {'-' if by < 0 else '+'} {abs(by)}" if by else formula
    return tidy(text) if names_in(text) else str(evaluate(text, {}))


def _extreme(function: str, formulas: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(formulas))
    if function == "max" and "0" in distinct:
        distinct = [each for each in distinct if not each.startswith("-")]
    return _shifted(f"{function}({', '.join(distinct)})", 0) if distinct[1:] else distinct[0]
