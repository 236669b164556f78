"""Puts PyTorch's fused operators into a graph that was traced from NumPy, where they do the same."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten
Call = tuple[Any, tuple[Any, ...], dict[str, Any]]  # an operator, with its arguments and options

_REACH = 24  # how many nodes after its operand a function of one tensor may end
_ACTIVATIONS: list[Call] = [
    (aten.sigmoid.default, (), {}),
    (aten.silu.default, (), {}),
    (aten.gelu.default, (), {}),
    (aten.gelu.default, (), {"approximate": "tanh"}),
    (aten.softplus.default, (), {}),
    (aten.rsqrt.default, (), {}),
]
# A function is known by its values only if it is made of these. A `clip` or a `where` could differ far from the probe.
_SMOOTH = set(
    "add sub rsub mul div neg reciprocal pow square sqrt exp log log1p logaddexp tanh erf sum mean var std amax "
    "linalg_vector_norm unsqueeze to".split()
)


def fuse(graph: Any) -> None:
    graph.eliminate_dead_code()
    for rule in (_function_of_one, _linear, _affine, _mask, _relu_in_place):
        for node in list(graph.nodes):
            if node.users and (found := rule(node)):
                _replace(graph, *found)
        graph.eliminate_dead_code()


def _replace(graph: Any, parts: list[Node], call: Call) -> None:
    """Has `call` give what the last of `parts` gave, unless another part is needed or a write lies between."""
    last, node = parts[-1], min(parts)
    if any(user not in parts for part in parts[:-1] for user in part.users):
        return
    while node is not last:
        if is_mutating(node):
            return
        node = node.next
    last.target, last.args, last.kwargs = call
    for part in reversed(parts[:-1]):
        graph.erase_node(part)


def calls(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets


def is_mutating(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def name_of(node: Any) -> str:
    """Of the operator that it calls, whatever the overload."""
    return getattr(getattr(getattr(node, "target", None), "overloadpacket", None), "__name__", "")


def _value(node: Node) -> Any:
    return node.meta["val"]


def _either_way(node: Node, target: Any) -> list[tuple[Any, Any]]:
    plain = node.target == target and not node.kwargs and all(isinstance(each, Node) for each in node.args)
    return list(itertools.permutations(node.args, 2)) if plain else []


def _is_row(vector: Node, of: Node) -> bool:
    return (_value(vector).shape, _value(vector).dtype) == (_value(of).shape[-1:], _value(of).dtype)


def _linear(node: Node) -> tuple[list[Node], Call] | None:
    """`x @ w + b`."""
    for product, bias in _either_way(node, aten.add.Tensor):
        if calls(product, aten.matmul.default) and _value(product.args[1]).ndim == 2 and _is_row(bias, product):
            with node.graph.inserting_before(node):
                weight = node.graph.call_function(aten.t.default, (product.args[1],))
            return [product, node], (aten.linear.default, (product.args[0], weight, bias), {})
    return None


def _affine(node: Node) -> tuple[list[Node], Call] | None:
    """A norm times its weight, and then plus its bias."""
    for norm, row in _either_way(node, aten.mul.Tensor) + _either_way(node, aten.add.Tensor):
        scales = node.target == aten.mul.Tensor
        norms = (aten.layer_norm.default, aten.rms_norm.default) if scales else (aten.layer_norm.default,)
        at = 2 if scales else 3
        if calls(norm, *norms) and _is_row(row, norm) and not any(norm.args[at:-1]):
            return [norm, node], (norm.target, (*norm.args[:at], row, *norm.args[at + 1 :]), {})
    return None


def _mask(node: Node) -> tuple[list[Node], Call] | None:
    """`g * (h > 0)`, which is the one kernel that autograd runs for a ReLU."""
    pairs = _either_way(node, aten.mul.Tensor)
    if calls(node, aten.where.ScalarOther) and node.args[2] == 0:
        pairs = [(node.args[1], node.args[0])]
    for gradient, mask in pairs:
        parts = [mask, node]
        while calls(parts[0], aten.to.dtype):
            parts.insert(0, parts[0].args[0])
        if calls(parts[0], aten.gt.Scalar) and parts[0].args[1] == 0:
            values = [_value(each) for each in (gradient, parts[0].args[0], node)]
            if len({(value.shape, value.dtype) for value in values}) == 1 and values[0].is_floating_point():
                return parts, (aten.threshold_backward.default, (gradient, parts[0].args[0], 0), {})
    return None


def _relu_in_place(node: Node) -> tuple[list[Node], Call] | None:
    fresh = (aten.linear.default, aten.matmul.default, aten.add.Tensor)
    if calls(node, aten.relu.default) and calls(node.args[0], *fresh) and len(node.args[0].users) == 1:
        return [node], (aten.relu_.default, node.args, {})
    return None


def _function_of_one(source: Node) -> tuple[list[Node], Call] | None:
    """An activation, a softmax or a norm of `source`, however it is spelled: it is known by its values on a probe."""
    value = source.meta.get("val")
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or not value.ndim:
        return None
    noise = torch.randn(
        *[3] * (value.ndim - 1), min(value.shape[-1], 1 << 20), dtype=torch.float64, generator=_seeded()
    )
    # Rows of several sizes, so that an epsilon shows.
    probe = noise * torch.logspace(0.5, -3, noise[..., :1].numel(), dtype=torch.float64).reshape(*noise.shape[:-1], 1)
    values, parts = {source: probe}, dict[Node, set[Node]]({source: set()})
    for node in itertools.islice(_after(source), _REACH):
        operands = node.all_input_nodes
        name = name_of(node)
        if name in _SMOOTH and operands and all(each in values for each in operands):
            with contextlib.suppress(RuntimeError):
                arguments, options = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = arguments[0] if name == "to" else node.target(*arguments, **options)
                parts[node] = {node}.union(*(parts[each] for each in operands))
    for node, found in reversed(values.items()):
        closed = all(user in parts[node] for part in parts[node] - {node} for user in part.users)
        if len(parts[node]) > 1 and closed and found.shape == probe.shape and _value(node).dtype == value.dtype:
            for target, arguments, options in _candidates(value, parts[node]):
                if _gives(found, lambda: target(probe, *arguments, **options)):  # noqa: B023 - it is called at once
                    return sorted(parts[node]), (target, (source, *arguments), options)
    return None


def _candidates(value: Any, parts: set[Node]) -> Iterator[Call]:
    yield from _ACTIVATIONS
    for axis in range(value.ndim):
        yield aten.softmax.int, (axis,), {}
        yield aten.log_softmax.int, (axis,), {}
    for epsilon in {each for part in parts for each in part.args if isinstance(each, float) and each > 0}:
        yield aten.layer_norm.default, ([value.shape[-1]], None, None, epsilon), {}
        yield aten.rms_norm.default, ([value.shape[-1]], None, epsilon), {}


def _gives(found: Any, candidate: Callable[[], Any]) -> bool:
    with contextlib.suppress(RuntimeError):
        return bool(found.isfinite().any() and torch.allclose(found, candidate(), 1e-6, 1e-8, equal_nan=True))
    return False


def _after(node: Node) -> Iterator[Node]:
    while (node := node.next).op != "output":
        yield node


def _seeded() -> Any:
    return torch.Generator().manual_seed(0)
