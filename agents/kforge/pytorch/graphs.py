"""Copies of Dynamo's graph, and the edits that put a call where a site was."""

import hashlib
import re
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher

from kforge.pytorch.kernels import Kernel
from kforge.pytorch.operators import Node, is_size, statistics_of, value_of, writes
from kforge.pytorch.outline import Outline, inverse, is_permuted
from kforge.pytorch.regions import Site, graphs_in, is_checkpoint

# What Dynamo leaves on its graph for AOTAutograd.
_NOTES = ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason", "_backend_id")


def copied(module: Any) -> Any:
    """Inductor changes the graph that it is given. `copy.deepcopy` would also copy the tensors in the nodes' notes."""
    graph, nodes = torch.fx.Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        nodes[node] = graph.node_copy(node, nodes.__getitem__)
        if hasattr(node, "_dynamo_source"):
            nodes[node]._dynamo_source = node._dynamo_source
    copy = torch.fx.GraphModule(module, graph)
    copy.meta.update(module.meta)
    vars(copy).update({name: vars(module)[name] for name in _NOTES if name in vars(module)})
    for node in filter(is_checkpoint, graph.nodes):
        setattr(copy, node.args[0].target, copied(getattr(module, node.args[0].target)))
    return copy


def tidied(module: Any) -> Any:
    """A copy that asks no tensor for a size that it knows already. Such a tensor would have to be stored."""
    copy = copied(module)
    for graph in graphs_in(copy):
        known: dict[Any, Node] = {}
        for node in graph.nodes:
            if isinstance(value_of(node), torch.SymInt):
                node.replace_all_uses_with(known.setdefault(value_of(node).node.expr, node))
        for node in reversed(graph.nodes):
            if is_size(node) and not node.users and node.target in ("size", "numel", "dim", getitem):
                graph.erase_node(node)
    return finished(copy)


def finished(module: Any) -> Any:
    for graph in graphs_in(module):
        graph.lint()
        graph.owning_module.recompile()
    return module


def digest_of(module: Any) -> str:
    """Of its operators, types and sizes, without its names. A size that varies counts as any."""

    def text(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            shape = [size if isinstance(size, int) else "any" for size in value.shape]
            return f"{value.dtype}{shape}{value.requires_grad}"
        return "any" if isinstance(value, torch.SymInt) else ""

    lines = []
    for graph in graphs_in(module):
        places = {node: f"%{at}" for at, node in enumerate(graph.nodes)}
        for node in graph.nodes:
            target = getattr(node.target, "__name__", node.target) if node.op.startswith("call") else node.op
            arguments = torch.fx.map_arg((node.args, node.kwargs), places.__getitem__)
            lines.append(f"{target}{arguments}{text(value_of(node))}")
    return hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", "\n".join(lines)).encode()).hexdigest()


def watch(site: Site, outline: Outline, watcher: Callable[[Sequence[Any], Sequence[Any]], None]) -> None:
    """After the site, `watcher` is given its inputs as a kernel would be, and its outputs as it would give them."""
    graph = site.steps[0].graph

    def watched(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        taken = [x.permute(own.order).to(own.dtype).contiguous() for x, own in zip(inputs, outline.inputs, strict=True)]
        watcher(taken, [y.permute(own.order) for y, own in zip(outputs, outline.outputs, strict=True)])

    before = {each: each for each in site.inputs}
    for node in site.steps:
        with graph.inserting_before(node):
            changed = [*statistics_of(node), *node.args[:1] * writes(node)]
            before |= {each: graph.call_method("clone", (each,)) for each in changed if each in before}
    with graph.inserting_after(site.steps[-1]):
        graph.call_function(watched, ([*before.values()], [*site.outputs, *site.statistics]))


def unhook(module: Any) -> None:
    """For a run without gradients, in which PyTorch refuses a tensor's hook. The hook's node stands for the tensor."""
    for graph in graphs_in(module):
        for node in graph.nodes:
            if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.__name__ == "register_hook":
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)


def swap(site: Site, outline: Outline, kernel: Kernel) -> None:
    graph, last = site.steps[0].graph, [*site.roles][-1]

    def call(target: Any, *args: Any) -> Node:
        node = graph.call_method(target, args) if isinstance(target, str) else graph.call_function(target, args)
        first, *rest = torch.fx.map_arg(args, value_of)
        with torch.set_grad_enabled(outline.trains), enable_python_dispatcher():  # or sizes would be fixed
            value = getattr(first, target)(*rest) if isinstance(target, str) else target(first, *rest)
        node.meta = site.steps[-1].meta | {"example_value": value}
        return node

    with graph.inserting_before(after := last.next):
        operands = []
        for node, own in zip(site.inputs, outline.inputs, strict=True):
            node = call("permute", node, own.order) if is_permuted(own.order) else node
            node = call("to", node, own.dtype) if value_of(node).dtype != own.dtype else node
            operands.append(node if value_of(node).is_contiguous() else call("contiguous", node))
        made = call(kernel.op, *(operands[at] for at in kernel.places))
        for at, (node, own) in enumerate(zip([*site.outputs, *site.statistics], outline.outputs, strict=True)):
            result = call(getitem, made, at) if kernel.count > 1 else made
            result = call("permute", result, inverse(own.order)) if is_permuted(own.order) else result
            if node in site.outputs:
                node.replace_all_uses_with(result)
            else:
                call("copy_", node, call("detach", result))
    for node in site.views:
        after.prepend(node)
    for node in reversed(site.roles):
        if node not in site.views:
            graph.erase_node(node)
