"""Where a narrow type changes what PyTorch computes, and a reference in float64 and int64 must say so."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kforge.compiler.frontend.torch.capture import Node, Program, is_aten, operator_of, shares_memory, targets_of
from kforge.compiler.frontend.torch.code import GEMMS

NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32)
_NARROW_FLOATS = (torch.float16, torch.bfloat16)
_CASTS = ("to", "_to_copy", "type_as")
_MOVES = ("clone", "cat", "stack")


def wrapped(text: str, node: Node) -> str:
    """Integers overflow as those of the node's type do."""
    dtype = node.meta["val"].dtype
    if dtype not in NARROW_INTEGERS or (operator_of(node) in _CASTS and _fits(node.args[0].meta["val"].dtype, dtype)):
        return text
    half, count = -torch.iinfo(dtype).min, 2 ** torch.iinfo(dtype).bits
    return f"(({text}) + {half}) % {count} - {half}" if half else f"({text}) % {count}"


def _fits(source: Any, target: Any) -> bool:
    return bool(torch.promote_types(source, target) == target)


def compared(x: Node, sign: str, other: Any, named: Callable[[Any], str], text: Callable[[Any], str]) -> str:
    """PyTorch first rounds a number to the tensor's type. So in bfloat16, 0.10009765625 is not greater than 0.1."""
    dtype = x.meta["val"].dtype
    if dtype in NARROW_INTEGERS and type(other) is int:
        other = int(torch.tensor(other).to(dtype))
    if dtype in _NARROW_FLOATS and type(other) in (int, float):
        rounded = float(torch.tensor(float(other), dtype=torch.float64).to(dtype))
        if sign in ("==", "!="):
            other = rounded
        elif rounded != other and not math.isnan(other) and (rounded > other) == (sign in (">", "<=")):
            join, equality = ("|", "==") if "=" in sign else ("&", "!=")
            return f"({named(x)} {sign} {text(other)}) {join} ({text(x)} {equality} {text(rounded)})"
    return f"{text(x)} {sign} {text(other)}"


def round_trip(node: Node, program: Program) -> str | None:
    """The type of a cast or a write that is there only to round: no input has it, and the next step leaves it."""
    made = node.meta.get("val")
    if not (torch.is_tensor(made) and made.dtype in _NARROW_FLOATS and (_is_cast(node) or targets_of(node))):
        return None
    if _is_cast(node):
        is_exact = node.args[0].meta["val"].dtype in (made.dtype, torch.bool, torch.int8, torch.uint8)
    else:
        sources = filter(torch.is_tensor, (each.meta["val"] for each in node.all_input_nodes))
        is_exact = all(each.dtype == made.dtype for each in sources if each.is_floating_point())
    if is_exact or any(each.dtype == made.dtype for each in program.inputs.values()):
        return None
    holders = [node] if _is_cast(node) else [each for each in program.steps if shares_memory(each, node)]
    return str(made.dtype).removeprefix("torch.") if any(map(_is_left, holders)) else None


def _is_left(node: Node) -> bool:
    """Whether its type is, past any views and copies: by a cast, a write or a wider operand, as in `x - x.half()`."""
    dtype = tree_leaves(node.meta["val"])[0].dtype
    for user in filter(is_aten, node.users):
        made, is_first = user.meta.get("val"), user.args[0] is node
        if not torch.is_tensor(made) or (_is_cast(user) and not is_first):
            continue
        if made.dtype == dtype:
            if (user.target.is_view or operator_of(user) in _MOVES) and _is_left(user):
                return True
        elif _is_cast(user) or targets_of(user) or (made.is_floating_point() and _promotes(user)):
            return True
    return False


def for_gemm(node: Node, program: Program) -> str | None:
    """The type of a cast of a float32 input or result for a GEMM, which without it would be in float32 in some pass.

    A bias's counts where the GEMM's result is widened next, as logits are. It says that their gradient has 16 bits.
    """
    if not _is_cast(node) or (dtype := node.meta["val"].dtype) not in _NARROW_FLOATS:
        return None
    source, users = node.args[0], list(node.users)
    while is_aten(source) and source.target.is_view and not _is_cast(source):
        source = source.args[0]
    for user in users:
        users += user.users if is_aten(user) and user.target.is_view and not _is_cast(user) else ()
    is_stored = source in program.inputs or source in program.results
    is_wide = is_stored and source.meta["val"].dtype == torch.float32
    gemms = [user for user in users if is_aten(user) and operator_of(user) in GEMMS]
    is_operand = bool(gemms) and (node.meta["val"].ndim > 1 or any(map(_is_left, gemms)))
    return str(dtype).removeprefix("torch.") if is_wide and is_operand else None


def _promotes(node: Node) -> bool:
    return torch.Tag.pointwise in node.target.tags or operator_of(node) in _MOVES


def _is_cast(node: Node) -> bool:
    return is_aten(node) and operator_of(node) in _CASTS
