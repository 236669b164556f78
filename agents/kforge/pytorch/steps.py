"""Runs a graph or a region on the model's tensors, and leaves no trace in them, in autograd or in the random state."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kforge.pytorch.operators import Role, role_of, statistics_of, tensors_of
from kforge.pytorch.outline import hint
from kforge.pytorch.regions import graphs_in, is_checkpoint

Tensor = Any

_SMALL = 1 << 26  # elements of all its values


def obstacle_in(module: Any, inputs: Sequence[Any]) -> str | None:
    """Why the graph cannot be run one more time, if it cannot."""
    kinds = (torch.Tensor, torch.nn.Parameter, int, torch.SymInt)
    if other := next((type(each).__name__ for each in inputs if type(each) not in kinds), None):
        return f"its graph takes a {other}"
    for part in (each for each in module.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in part.graph.nodes:
            target = f"{getattr(node.target, '__module__', '')} {node.target}" if node.op == "call_function" else ""
            if "c10d" in target or "torch.distributed" in target:
                return "its graph has a collective"
            if node.op == "call_module":
                return "its graph calls a module that Dynamo has not looked into"
    held = (node for node in module.graph.nodes if node.op == "get_attr" and tensors_of(node))
    return "its graph may write to a constant" if any(map(_exposure(module), held)) else None


def is_small(module: Any) -> bool:
    """Whether a CPU runs it in seconds."""
    tensors = (each for graph in graphs_in(module) for node in graph.nodes for each in tensors_of(node))
    return sum(math.prod(map(hint, each.shape)) for each in tensors) <= _SMALL


def stand_ins(module: Any, inputs: Sequence[Any]) -> tuple[list[Any], list[tuple[Tensor, Tensor]]]:
    """New leaves for the graph's inputs: copies of those that it may write to, and else the same memory.

    With them come the copies of integers, each with its original. A counter that ran on could index out of range.
    """
    is_exposed, made, counters = _exposure(module), list[Any](), []
    for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if not isinstance(given, torch.Tensor):
            made.append(hint(given))
            continue
        own = given.detach()
        if is_exposed(node):
            own = torch._prims_common.clone_preserve_strides(own)
            counters += [] if own.is_floating_point() else [(own, given)]
        made.append(own.requires_grad_() if given.requires_grad and not own.is_inference() else own)
    return made, counters


def _exposure(module: Any) -> Callable[[Any], bool]:
    """Tells whether a node shares memory with an operand of one that may have any effect."""
    nodes = (node for graph in graphs_in(module) for node in graph.nodes if node.op != "output")
    others = [node for node in nodes if role_of(node) is Role.OTHER and not is_checkpoint(node)]
    statistics = [each for graph in graphs_in(module) for node in graph.nodes for each in statistics_of(node)]

    def storages(node: Any) -> set[int]:
        return {each.untyped_storage()._cdata for each in tensors_of(node) if each.layout == torch.strided}

    exposed = {storage for node in others for each in node.all_input_nodes for storage in storages(each)}
    exposed = exposed.union(*map(storages, statistics))
    return lambda node: not exposed.isdisjoint(storages(node))


@contextlib.contextmanager
def untraced(device: Any) -> Iterator[None]:
    """The caller's hooks would count what is saved here, and a backward pass in another thread would compile there."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


@contextlib.contextmanager
def same_modes(kind: str) -> Iterator[None]:
    """A graph that ends at a break may leave gradients or autocast switched."""
    autocast, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    depth = torch.autocast_increment_nesting()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        torch.set_autocast_enabled(kind, autocast)
        torch.set_autocast_dtype(kind, dtype)
        while torch.autocast_increment_nesting() <= depth:
            pass
        while torch.autocast_decrement_nesting() >= depth:
            pass


class Feed:
    """Inputs, and the same random gradient for each result of every function that is stepped on them."""

    def __init__(
        self, inputs: Sequence[Any], counters: Sequence[tuple[Tensor, Tensor]] = (), loss_scale: float = 1
    ) -> None:
        self.inputs, self._counters, self._loss_scale = list(inputs), counters, loss_scale
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        self._leaves = [each for each in tensors if each.requires_grad]
        self._kind = "cuda" if any(each.is_cuda for each in tensors) else "cpu"
        self._gradients: dict[int, Tensor] = {}

    def widened(self, dtype: Any) -> "Feed":
        inputs = (
            x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in self.inputs
        )
        feed = Feed(list(inputs))
        feed._gradients = {at: each.to(dtype) for at, each in self._gradients.items()}
        return feed

    def step(self, function: Callable[..., Any], between: Callable[[], None] = lambda: None) -> list[Tensor | None]:
        """The results, and then the gradients. `between` is called after the forward pass."""
        if self._counters:
            torch._foreach_copy_(*map(list, zip(*self._counters, strict=True)))
        with same_modes(self._kind):
            results = [each for each in tree_leaves(function(*self.inputs)) if isinstance(each, torch.Tensor)]
        between()
        moved = {at: each for at, each in enumerate(results) if each.requires_grad}
        if not (moved and self._leaves):
            return list(results)
        for at in moved.keys() - self._gradients.keys():
            self._gradients[at] = _gradient(moved[at], at, self._loss_scale)
        with torch._C._DisableAutocast():
            given = [self._gradients[at] for at in moved]
            return [*results, *torch.autograd.grad([*moved.values()], self._leaves, given, allow_unused=True)]


def _gradient(result: Tensor, seed: int, loss_scale: float) -> Tensor:
    if not result.ndim:
        return torch.full_like(result, loss_scale)
    return torch.empty_like(result).normal_(generator=torch.Generator(result.device).manual_seed(seed))
