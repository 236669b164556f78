"""Cuts Dynamo's graph into the places where one kernel call could stand.

A site holds no node but those that the front end reads, and spans none that may have an effect. Nothing reads it
before its last node, so its call can stand there.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from kforge.pytorch import operators as ops
from kforge.pytorch.attention import attentions
from kforge.pytorch.operators import Node, Role, learns, name_of, role_of, tensors_of, value_of

_MOST_GEMMS = 10  # or its inputs would be more than a task has
_DEEPEST, _ON_CHIP_BYTES = 4, 192 << 10  # GEMMs one after the other; their weights
_COMPUTING = (Role.GEMM, Role.REDUCTION, Role.POINTWISE)
_OUTSIDE = (Role.KEPT, Role.OTHER)


@dataclass(frozen=True, eq=False)
class Site:
    """`steps` compute the `outputs`. `views` of those are taken outside, where they cost nothing."""

    steps: tuple[Node, ...]
    outputs: tuple[Node, ...]
    views: tuple[Node, ...]
    roles: dict[Node, Role]
    place: int = 0  # among the sites of its module

    @property
    def inputs(self) -> list[Node]:
        """The tensors that it reads. Of a cast or a reshape, that is only the first."""
        operands = (each for node in self.steps for each in operands_of(node))
        return list(dict.fromkeys(each for each in operands if each not in self.roles))

    @property
    def statistics(self) -> list[Node]:
        """The inputs that it updates. Their new values follow its outputs."""
        return [each for node in self.steps for each in ops.statistics_of(node)]

    @property
    def attends(self) -> bool:
        """Only attention has a GEMM of two batches of matrices."""
        gemms = (node for node in self.of_role(Role.GEMM) if name_of(node) not in ops.CONVOLUTIONS)
        return any(min(each.ndim for each in ops.factors_of(node)) > 2 for node in gemms)

    def of_role(self, role: Role) -> list[Node]:
        return [node for node in self.steps if self.roles[node] is role]


def operands_of(node: Node) -> list[Node]:
    tensors = [each for each in node.all_input_nodes if tensors_of(each)]
    return tensors[:1] if name_of(node).endswith("_as") or name_of(node) in ops.CASTS else tensors


def graphs_in(module: Any) -> Iterator[Any]:
    """Its own graph, and those of its checkpoints."""
    yield module.graph
    for node in module.graph.nodes:
        if is_checkpoint(node):
            yield from graphs_in(getattr(module, node.args[0].target))


def is_checkpoint(node: Node) -> bool:
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


def sites_in(module: Any) -> list[Site]:
    """In the order in which they stand. Elementwise work alone is left out: Inductor is at the floor there."""
    found = []
    for graph in graphs_in(module):
        roles = {node: role_of(node) for node in graph.nodes}
        # Each convolution and attention stands alone, so one that loses to cuDNN takes no other work with it
        alone = list(attentions(roles))
        alone += [{x: role} for x, role in roles.items() if role is Role.GEMM and name_of(x) in ops.CONVOLUTIONS]
        groups = [*_groups(roles | {node: Role.KEPT for group in alone for node in group}), *map(list, alone)]
        roles |= {node: role for group in alone for node, role in group.items()}
        sites = (_site(group, roles) for group in sorted(groups, key=lambda group: group[-1]))
        found += [site for site in sites if site.of_role(Role.GEMM) or site.of_role(Role.REDUCTION)]
    return [replace(site, place=at) for at, site in enumerate(found)]


def _groups(roles: dict[Node, Role]) -> list[list[Node]]:
    """A group grows until something outside it reads one of its values."""
    order, ends, passing = {node: at for at, node in enumerate(roles)}, _ends(roles), _passing_gradients(roles)
    growing: dict[Node, list[Node]] = {}
    groups: dict[int, list[Node]] = {}
    for node, role in roles.items():
        if role is Role.OTHER:
            growing.clear()
            continue
        read = {id(growing[each]): growing[each] for each in node.all_input_nodes if each in growing}
        joined = [node]
        for group in read.values():
            is_cut = any(each in ends for each in node.all_input_nodes if growing.get(each) is group)
            is_apart = role in (Role.KEPT, Role.IDLE) or is_cut or _must_part(group, node, roles)
            # Or a weight that gets no gradient would get one of zeros, and decay.
            is_apart = is_apart or (node in passing) != (not passing.isdisjoint(group))
            if (role is Role.VIEW and len(read) == 1) or not is_apart:
                joined += groups.pop(id(group))
            else:
                for each in group:
                    del growing[each]
        if len(joined) > 1 or (role in _COMPUTING and not _is_copy(node)):
            joined.sort(key=order.__getitem__)
            groups[id(joined)] = joined
            growing |= dict.fromkeys(joined, joined)
    return sorted(groups.values(), key=lambda group: order[group[-1]])


def _passing_gradients(roles: dict[Node, Role]) -> set[Node]:
    """The nodes that a gradient of the graph's results comes to. What has an effect may pass one on unseen."""
    passing = set[Node]()
    for node in reversed(roles):
        if learns(node) and any(each in passing or _may_hand_on(each, roles) for each in node.users):
            passing.add(node)
    return passing


def _may_hand_on(node: Node, roles: dict[Node, Role]) -> bool:
    return roles[node] is Role.OTHER and (value_of(node) is None or ops.writes(node))


def _must_part(group: list[Node], node: Node, roles: dict[Node, Role]) -> bool:
    """What no gradient passes through stays apart from what one does. A task's GEMMs all have one type."""
    if learns(node) != any(map(learns, group)):
        return True
    gemms = [each for each in group if roles[each] is Role.GEMM]
    if roles[node] is not Role.GEMM or not gemms:
        return False
    return len(gemms) >= _MOST_GEMMS or value_of(gemms[0]).dtype != value_of(node).dtype or _is_deep(group, roles)


def _is_deep(group: list[Node], roles: dict[Node, Role]) -> bool:
    """One call frees nothing that it has saved until it ends. So a long chain is cut, unless it could stay on chip."""
    depths, weights = dict[Node, int](), 0
    for node in group:
        depths[node] = max((depths.get(each, 0) for each in node.all_input_nodes), default=0)
        if roles[node] is Role.GEMM:
            depths[node] += 1
            count = ops.factors_of(node)[1].numel()
            weights += count * value_of(node).element_size() if isinstance(count, int) else 0
    return max(depths.values()) >= _DEEPEST and weights > _ON_CHIP_BYTES


def _ends(roles: dict[Node, Role]) -> set[Node]:
    """The GEMMs whose results go through a reduction into another GEMM, and their views.

    Such a result is stored in any case. A cut there leaves the residual sum with the norm that reads it, and makes the
    blocks of a model alike.
    """
    before_gemm, before_reduction = set[Node](), set[Node]()
    for node, role in reversed(roles.items()):
        users = [each for each in node.users if roles[each] not in _OUTSIDE]
        passing = [each for each in users if roles[each] is not Role.GEMM]
        if role not in _OUTSIDE and (len(passing) < len(users) or before_gemm.intersection(passing)):
            before_gemm.add(node)
        if before_reduction.intersection(passing) or (role is Role.REDUCTION and node in before_gemm):
            before_reduction.add(node)
    ends = set[Node]()
    for node, role in roles.items():
        is_view = role is Role.VIEW and ends.intersection(node.all_input_nodes)
        if is_view or (role is Role.GEMM and node in before_reduction):
            ends.add(node)
    return ends


def _is_copy(node: Node) -> bool:
    """To another layout or a narrower type. It begins no site, as Inductor joins it to the kernel before it."""
    name = name_of(node)
    return name in ops.RESHAPES | ops.IDENTITIES or (name in ops.CASTS and value_of(node).dtype in ops.NARROW)


def _site(group: list[Node], roles: dict[Node, Role]) -> Site:
    inside, leaving = set(group), set[Node]()
    for node in reversed(group):
        if any(user not in inside or (user in leaving and roles[user] is Role.VIEW) for user in node.users):
            leaving.add(node)
    outputs = [node for node in group if node in leaving and roles[node] is not Role.VIEW]
    needed = {*outputs, *filter(ops.statistics_of, group)}
    for node in reversed(group):
        if node in needed:
            needed.update(operands_of(node))
    steps = tuple(node for node in group if node in needed)
    views = tuple(node for node in group if node in leaving and roles[node] is Role.VIEW)
    return Site(steps, tuple(outputs), views, {node: roles[node] for node in group})
