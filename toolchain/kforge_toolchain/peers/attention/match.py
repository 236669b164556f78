"""Finds attention in a graph of PyTorch's operators: the fused operator, or two products round a softmax."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from kforge_toolchain.peers.fuse import aten, calls, name_of

CASTS = (aten.to.dtype, aten.to.dtype_layout, aten._to_copy.default, aten.type_as.default, aten.contiguous.default)
_PRODUCTS = (aten.matmul.default, aten.bmm.default)
MASKED = -1e4  # a score this low stands for minus infinity


@dataclass
class Attention:
    """Its scores are `scale * rest + bias * factor + ...`, wherever each mask has the truth value that it comes with.

    `rest` is an elementwise function of `product`, and None where it is that product itself. With `turned`, `key` has
    its positions last.
    """

    result: Node
    query: Node
    key: Node
    value: Node
    turned: bool = False
    scale: float = 1
    causal: bool = False
    masks: list[tuple[Node, bool]] = field(default_factory=list)
    biases: list[tuple[Node, float]] = field(default_factory=list)
    product: Node | None = None
    rest: Node | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the scores."""
        return (*shape_of(self.result)[:-1], shape_of(self.value)[-2])

    def add(self, bias: Node, factor: float) -> None:
        while inner := self.unmasked(bias):
            bias = inner
        if calls(bias, aten.where.Scalar) and bias.args[1] == 0 and _is_masked(bias.args[2]):
            self.masks.append((bias.args[0], True))
        elif not calls(bias, aten.zeros.default, aten.zeros_like.default):
            self.biases.append((bias, factor))

    def unmasked(self, node: Node) -> Node | None:
        """The operand of a cast or of a mask, which is noted."""
        if calls(node, *CASTS):
            return node.args[0]
        if name_of(node) == "masked_fill" and _is_masked(node.args[2]):
            self.masks.append((node.args[1], False))
            return node.args[0]
        for kept, other in ((1, 2), (2, 1)) if name_of(node) == "where" else ():
            if isinstance(node.args[kept], Node) and _is_masked(node.args[other]):
                self.masks.append((node.args[0], kept == 1))
                return node.args[kept]
        return None


def attentions(graph: Any) -> Iterator[Attention]:
    """One at a time, so that each may be replaced before the next is read."""
    for node in list(graph.nodes):
        if found := _fused(node) if calls(node, aten.scaled_dot_product_attention.default) else _spelled(node):
            yield found


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def is_pointwise(node: Node) -> bool:
    name, is_tagged = name_of(node), torch.Tag.pointwise in getattr(node.target, "tags", ())
    return name in ("where", "__and__", "__or__") or (is_tagged and not name.endswith("_"))


def _fused(node: Node) -> Attention | None:
    given = dict(zip((each.name for each in node.target._schema.arguments), node.args, strict=False)) | node.kwargs
    if given.get("dropout_p"):
        return None
    scale = given.get("scale") or 1 / math.sqrt(shape_of(given["query"])[-1])
    found = Attention(
        node, given["query"], given["key"], given["value"], scale=scale, causal=given.get("is_causal", False)
    )
    if (mask := given.get("attn_mask")) and mask.meta["val"].dtype == torch.bool:
        found.masks.append((mask, True))
    elif mask:
        found.add(mask, 1)
    return found


def _spelled(node: Node) -> Attention | None:
    """`softmax(scores) @ v`, or `(e @ v) / e.sum()`."""
    second = node.args[0] if name_of(node) == "div" else node
    if not calls(second, *_PRODUCTS) or len(shape_of(second.args[1])) < 2:
        return None
    weights = second.args[0]
    while calls(weights, *CASTS) or (name_of(weights) == "dropout" and not all(weights.args[1:])):
        weights = weights.args[0]
    if second is node:
        scores = weights.args[0] if name_of(weights) == "softmax" and _is_along_rows(weights) else None
    else:
        scores = weights.args[0] if name_of(weights) == "exp" and _is_of_rows(node.args[1], "sum", weights) else None
    if scores and name_of(scores) == "sub" and _is_peak(scores.args[1], scores.args[0]):
        scores = scores.args[0]
    if not scores or not (product := _product_in(scores)):
        return None
    query, key = product.args
    found = Attention(node, query, key, second.args[1], turned=True, product=product)
    while scores is not product and (inner := _peeled(found, scores)):
        scores = inner
    found.rest = None if scores is product else scores
    return found


def _is_peak(node: Any, scores: Node) -> bool:
    if calls(node, operator.getitem) and calls(peak := node.args[0], aten.max.dim) and node.args[1] == 0:
        return peak.args[0] is scores and shape_of(node) == (*shape_of(scores)[:-1], 1)
    return _is_of_rows(node, "amax", scores)


def _peeled(found: Attention, node: Node) -> Node | None:
    """The operand of a mask, a scale or a bias, which is noted."""
    if inner := found.unmasked(node):
        return inner
    name, operands = name_of(node), node.args
    if name in ("mul", "div") and isinstance(operands[1], int | float) and operands[1] > 0 and not node.kwargs:
        found.scale *= operands[1] if name == "mul" else 1 / operands[1]
        return operands[0]
    for inner, bias in (operands, operands[::-1]) if name == "add" else [operands] * (name == "sub"):
        if isinstance(bias, Node) and not node.kwargs and _product_in(inner) and not _product_in(bias):
            found.add(bias, found.scale if name == "add" else -found.scale)
            return inner
    return None


def _product_in(node: Any) -> Node | None:
    """The product that it is an elementwise function of."""
    if calls(node, *_PRODUCTS):
        return node if all(len(shape_of(each)) > 1 for each in node.args) else None
    if not isinstance(node, Node) or not (is_pointwise(node) or calls(node, *CASTS)):
        return None
    alike = (each for each in node.all_input_nodes if shape_of(each) == shape_of(node))
    return next(filter(None, map(_product_in, alike)), None)


def _is_of_rows(node: Any, name: str, operand: Node) -> bool:
    return name_of(node) == name and node.args[0] is operand and shape_of(node) == (*shape_of(operand)[:-1], 1)


def _is_along_rows(softmax: Node) -> bool:
    return softmax.args[1] in (-1, len(shape_of(softmax)) - 1)


def _is_masked(value: Any) -> bool:
    if name_of(value) in ("scalar_tensor", "full", "full_like"):
        value = value.args[name_of(value) != "scalar_tensor"]
    return isinstance(value, int | float) and value <= MASKED
