"""Finds attention in Dynamo's graph. Each is a site of its own, so one that loses to PyTorch costs no other gain."""

from collections.abc import Iterator, Mapping

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from kforge.pytorch import operators as ops
from kforge.pytorch.operators import Node, Role, name_of, value_of

_BETWEEN = (Role.POINTWISE, Role.REDUCTION, Role.VIEW)
_SDPA = "query key value attn_mask dropout_p is_causal".split()
_WIDEST_WITH_TMA, _FEWEST_WITH_TMA = 128, 64  # of a head, and of queries


def attentions(roles: Mapping[Node, Role]) -> Iterator[dict[Node, Role]]:
    """The nodes of each, in order, with the roles that they have there."""
    taken = set[Node]()
    for node in (each for each, role in roles.items() if role is Role.KEPT):
        if node not in taken and ops.is_plain(node):
            found = _fused(node, roles) if is_fused(node) else _by_hand(node, roles) if _is_product(node) else {}
            if found and taken.isdisjoint(found):
                taken.update(found)
                yield found


def is_fused(node: Node) -> bool:
    return name_of(node) == "scaled_dot_product_attention"


def is_causal(node: Node) -> bool:
    return bool(_arguments(node).get("is_causal"))


def _arguments(node: Node) -> dict[str, object]:
    return dict(zip(_SDPA, node.args, strict=False), **node.kwargs)


def _fused(node: Node, roles: Mapping[Node, Role]) -> dict[Node, Role]:
    return dict.fromkeys(_cutting(node, roles), Role.VIEW) | {node: Role.GEMM} if _is_worth_a_search(node) else {}


def _cutting(node: Node, roles: Mapping[Node, Role]) -> list[Node]:
    """The views that cut one projection into its queries, keys and values. A region with those copies none of them."""
    operands, views, sources = node.all_input_nodes[:3], set[Node](), set[Node]()
    for each in operands:
        while roles[each] is Role.VIEW and not ops.is_size(each):
            views.add(each)
            each = each.all_input_nodes[0]
        sources.add(each)
    if len(sources) > 1 or len(operands) < 3 or not isinstance(value_of(each), torch.Tensor):
        return []
    if any(x is not node and x not in views for each in views for x in each.users):
        return []
    order = list(roles)
    between = order[min(map(order.index, views)) : order.index(node)]
    is_whole = statically_known_true(value_of(sources.pop()).numel() == sum(value_of(x).numel() for x in operands))
    return [each for each in between if each in views] if is_whole and Role.OTHER not in map(roles.get, between) else []


def _is_worth_a_search(node: Node) -> bool:
    """With no mask and 16 bits, PyTorch has FlashAttention or cuDNN. Only kforge's kernels with TMA can beat those."""
    given, factors = _arguments(node), ops.factors_of(node)
    if given.get("dropout_p") or any(each.ndim <= 2 for each in factors):
        return False
    if given.get("attn_mask") is not None or value_of(node).dtype == torch.float32:
        return True
    queries, widths = factors[0].shape[-2], (factors[0].shape[-1], value_of(node).shape[-1])
    fits = all(isinstance(each, int) and each % 8 == 0 and each <= _WIDEST_WITH_TMA for each in widths)
    is_long = not isinstance(queries, int) or queries > _FEWEST_WITH_TMA
    return fits and is_long and _is_hopper(value_of(node).device) and not torch.are_deterministic_algorithms_enabled()


def _is_hopper(device: torch.device) -> bool:
    return bool(device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0))


def _is_product(node: Node) -> bool:
    """Of two batches of matrices."""
    if name_of(node) not in ("matmul", "bmm", "einsum") or not ops.is_plain(node) or len(node.all_input_nodes) > 2:
        return False
    factors = ops.factors_of(node)
    return len(factors) == 2 and all(each.ndim > 2 and each.is_floating_point() for each in factors)


def _by_hand(first: Node, roles: Mapping[Node, Role]) -> dict[Node, Role]:
    """From one product to the next, if nothing else reads the scores, and nothing between may have an effect."""
    order, found = list(roles), {first: Role.GEMM}
    for node in order[order.index(first) + 1 :]:
        if roles[node] is Role.OTHER:
            break
        if found.keys().isdisjoint(node.all_input_nodes) or ops.is_size(node):
            continue
        if roles[node] in _BETWEEN:
            found[node] = roles[node]
            continue
        is_closed = all(user is node or user in found for each in found for user in each.users)
        is_last = roles[node] is Role.KEPT and _is_product(node) and value_of(node).dtype == value_of(first).dtype
        has_work = any(role in (Role.POINTWISE, Role.REDUCTION) for role in found.values())
        return found | {node: Role.GEMM} if is_closed and is_last and has_work else {}
    return {}
