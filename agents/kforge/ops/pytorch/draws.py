"""How each input of a module's task is drawn: at the size of its real values, and inside its domain."""

import json
import math
from collections.abc import Iterator

import torch

from kforge.ops.pytorch.axes import Axes
from kforge.ops.pytorch.capture import Node, Program, is_aten, operands_of, operator_of
from kforge.ops.pytorch.example import Given

Domain = dict[str, str]  # an input's `from`

_POSITIVE, _FRACTION, _VARIANCE = "np.abs({})", "1 / (1 + np.exp(-{}))", "np.abs({}) + 0.1"
_BIAS_SCALE = 0.1
_SAMPLE = 1 << 20
# The operand that holds indices, the one that they pick from, and its axis or the operand that names it.
_LOOKUPS: dict[str, tuple[str, str, int | str]] = {
    "embedding": ("indices", "weight", 0),
    "gather": ("index", "x", "dim"),
    "index_select": ("index", "x", "dim"),
    "cross_entropy_loss": ("target", "x", 1),
    "nll_loss_nd": ("target", "x", 1),
}


def domains(program: Program) -> Iterator[Domain]:
    """Any sign first. The others are for a module that gives NaN there, as with a logarithm of its argument."""
    floats = [each for each in program.inputs.values() if each.dtype.is_floating_point and not each.keeps_values]
    always = {each.name: _VARIANCE.format(each.name) for each in floats if each.key.endswith("running_var")}
    yield always
    unsigned = [each for each in floats if each.values is None or bool((_sample(each) >= 0).all())]
    arguments = [each for each in unsigned if each.role == "argument"]
    for formula, tensors in ((_POSITIVE, arguments), (_FRACTION, arguments), (_POSITIVE, unsigned)):
        yield {each.name: formula.format(each.name) for each in tensors} | always


def drawing(node: Node, given: Given, axes: Axes, domain: Domain, data_file: str) -> dict[str, str]:
    """An input's keys in the task file, besides its shape and type."""
    keys = {"file": json.dumps(data_file), "key": given.name} if given.keeps_values else {}
    if not given.dtype.is_floating_point:
        span = _indexed(node, axes) or _span(given)
        return keys | {"range": f"[{span[0]}, {span[1]}]"}
    if not keys and (scale := f"{_scale(given):.2g}") != "1":
        keys["scale"] = scale
    return keys | ({"from": json.dumps(domain[given.name])} if given.name in domain else {})


def _sample(given: Given) -> torch.Tensor:
    assert given.values is not None
    return given.values.detach().reshape(-1)[:: math.prod(given.shape) // _SAMPLE | 1].double()


def _scale(given: Given) -> float:
    """The root mean square. What starts as zeros is drawn too, or a kernel could leave it out."""
    size = 1.0 if given.values is None else float(_sample(given).square().mean().sqrt())
    if 1e-30 < size < 1e30:
        return size
    return 1 / math.sqrt(math.prod(given.shape[1:])) if given.shape[1:] else _BIAS_SCALE


def _span(given: Given) -> tuple[int, int]:
    if given.values is None or given.dtype == torch.bool:
        return 0, 2
    return int(given.values.min()), int(given.values.max()) + 1


def _indexed(node: Node, axes: Axes) -> tuple[int, str] | None:
    """The axis that integers pick from, through any views of them."""
    for user in filter(is_aten, node.users):
        operands = operands_of(user)
        if user.target.is_view and (found := _indexed(user, axes)):
            return found
        if (lookup := _LOOKUPS.get(operator_of(user))) and operands[lookup[0]] is node:
            shape, axis = axes.shape(operands[lookup[1]]), lookup[2]
            return 0, shape[min(axis if isinstance(axis, int) else operands[axis], len(shape) - 1)]
    return None
