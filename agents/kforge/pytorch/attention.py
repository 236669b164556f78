"""Finds attention in Dynamo's graph. Each is a site of its own, so one that loses to PyTorch costs no other gain."""

from collections.abc import Iterator, Mapping

import torch

from kforge.pytorch import operators as ops
from kforge.pytorch.operators import Node, Role, name_of, value_of

_BETWEEN = (Role.POINTWISE, Role.REDUCTION, Role.VIEW)
_SDPA = "query key value attn_mask dropout_p is_causal".split()


def attentions(roles: Mapping[Node, Role]) -> Iterator[dict[Node, Role]]:
    """The nodes of each, in order, with the roles that they have there."""
    taken = set[Node]()
    for node in (each for each, role in roles.items() if role is Role.KEPT):
        if node not in taken and ops.is_plain(node):
            found = (
                {node: Role.GEMM} if _is_worth_a_search(node) else _by_hand(node, roles) if _is_product(node) else {}
            )
            if found and taken.isdisjoint(found):
                taken.update(found)
                yield found


def is_fused(node: Node) -> bool:
    return name_of(node) == "scaled_dot_product_attention"


def _is_worth_a_search(node: Node) -> bool:
    """With no mask and 16 bits, PyTorch has FlashAttention or cuDNN, and kforge no kernel that could win."""
    given = dict(zip(_SDPA, node.args, strict=False)) | node.kwargs
    if not is_fused(node) or given.get("dropout_p"):
        return False
    has_heads = all(each.ndim > 2 for each in ops.factors_of(node))
    return has_heads and (given.get("attn_mask") is not None or value_of(node).dtype == torch.float32)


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
