"""A peer whose attention runs on one back end of `scaled_dot_product_attention`, or on FlexAttention."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from kforge_toolchain.peers.attention.elements import Elements, unravelled
from kforge_toolchain.peers.attention.match import MASKED, Attention, attentions, shape_of
from kforge_toolchain.peers.functions import Tensor
from kforge_toolchain.peers.fuse import aten
from kforge_toolchain.peers.lineup import FLEX, Absent
from kforge_toolchain.peers.program import Program, forward_graph
from kforge_toolchain.task import Sizes, Task


def with_attention(
    task: Task, sizes: Sizes, inputs: Sequence[Tensor], back_end: str, compiler: Callable[[Program], Program]
) -> Program:
    """For a pair it is the whole step, and `inputs` end with the outputs' gradients. Raises `Absent`."""
    module, count = forward_graph(task, sizes, inputs[: len(task.inputs)]), 0
    for found in attentions(module.graph):
        with module.graph.inserting_before(found.result):
            _masks_from_biases(module, found)
            _replace(module, found, back_end)
        count += 1
    if not count:
        raise Absent("no attention was found in it; state it with `F.scaled_dot_product_attention` under `peer:`")
    # PyTorch keeps what may draw random numbers, and so the attention that has been replaced.
    module.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    module.recompile()
    return _with_gradients(task, compiler(module)) if task.backward else compiler(module)


def _with_gradients(pair: Task, forward: Program) -> Program:
    assert pair.backward
    wanted = pair.backward.gradients

    def step(*tensors: Tensor) -> list[Tensor]:
        given = {
            each.name: tensor.detach().requires_grad_(each.name in wanted)
            for each, tensor in zip(pair.inputs, tensors, strict=False)
        }
        outputs = forward(*given.values())
        floats, leaves = [each for each in outputs if each.is_floating_point()], [given[name] for name in wanted]
        gradients = torch.autograd.grad(floats, leaves, tensors[len(given) :], materialize_grads=True)
        return [*(each.detach() for each in outputs), *gradients]

    return step


def _masks_from_biases(module: Any, found: Attention) -> None:
    """A constant of zeros and minus infinities is a mask, whose empty blocks the kernels skip."""
    for bias, factor in list(found.biases):
        value = _constant(module, bias)
        if value is not None and bool(((value == 0) | (value * factor <= MASKED)).all()):
            kept = module.graph.call_function(aten.eq.Scalar, (bias, 0))
            kept.meta["val"] = torch.empty(value.shape, dtype=torch.bool, device="meta")
            found.biases.remove((bias, factor))
            found.masks.append((kept, True))


def _replace(module: Any, found: Attention, back_end: str) -> None:
    """Both kernels take [batch, heads, positions, size]. Keys that heads share are copied only where they must be."""
    *batch, _, _ = found.shape
    query, key, value = map(_proxy, (found.query, found.key, found.value))
    own = torch.broadcast_shapes([1] * len(batch), shape_of(found.key)[:-2], shape_of(found.value)[:-2])
    last = max((at for at, size in enumerate(own) if size > 1), default=0)
    shared = [*batch[: max(last, len(batch) > 1)], *own[max(last, len(batch) > 1) :]]
    shared = batch if back_end == "efficient" else shared
    operands = [_in_heads(query, batch), _in_heads(key.mT if found.turned else key, shared), _in_heads(value, shared)]
    options = {"enable_gqa": shared != batch}
    call, more = _flex(module, found, options) if back_end == FLEX else _sdpa(module, found, back_end, options)
    dtype = found.value.meta["val"].dtype
    mixed = _proxy(module.graph.call_function(call, (*(each.to(dtype).node for each in operands), *more)))
    result = mixed.reshape(shape_of(found.result)).to(found.result.meta["val"].dtype).node
    result.meta["val"] = found.result.meta["val"]
    found.result.replace_all_uses_with(result)


def _proxy(node: Node) -> Any:
    return Proxy(node, _tracer(node.graph))


_tracer = functools.lru_cache(maxsize=1)(GraphAppendingTracer)


def _in_heads(values: Any, batch: Sequence[int]) -> Any:
    whole = values.expand(*batch, -1, -1)
    return whole.flatten(1, -3) if batch[1:] else whole[None] if batch else whole[None, None]


def _spanned(found: Attention, nodes: Sequence[Node]) -> list[int]:
    """The batch of the scores, with 1 for the first axis and for the heads where those nodes do not vary."""
    batch = found.shape[:-2]
    own, first = torch.broadcast_shapes([1] * len(found.shape), *map(shape_of, nodes))[:-2], len(batch) > 1
    return [*own[:first], *(batch if math.prod(own[first:]) > 1 else own)[first:]]


def _sdpa(module: Any, found: Attention, back_end: str, options: dict[str, Any]) -> tuple[Any, list[Node]]:
    if found.rest:
        raise Absent("its scores are more than a scaled product with a bias and a mask")
    queries, keys = found.shape[-2:]
    kept = [_proxy(mask) if truth else ~_proxy(mask) for mask, truth in found.masks]
    mask = functools.reduce(operator.and_, kept) if kept else None
    if mask is not None and not found.biases and _is_causal(_constant(module, mask.node), queries, keys):
        mask, options = None, options | {"is_causal": True}
    if found.biases:
        bias = functools.reduce(operator.add, (_proxy(x) * k if k != 1 else _proxy(x) for x, k in found.biases))
        mask = (bias if mask is None else torch.where(mask, bias, -math.inf)).to(found.value.meta["val"].dtype)
    options = {"is_causal": found.causal, "scale": found.scale} | options
    nodes = [*(each for each, _ in found.masks), *(each for each, _ in found.biases)]
    spanned, rows = _spanned(found, nodes), torch.broadcast_shapes((1, 1), *map(shape_of, nodes))[-2]
    chosen = [getattr(SDPBackend, f"{back_end.upper()}_ATTENTION")]

    def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor = None) -> Tensor:
        mask = None if mask is None else _in_heads(mask.expand(*spanned, rows, keys), spanned)
        with sdpa_kernel(chosen):
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)

    return sdpa, [] if mask is None else [_folded(module, mask.node)]


def _is_causal(mask: Tensor | None, queries: int, keys: int) -> bool:
    return mask is not None and bool((mask == mask.new_ones(queries, keys).tril()).all())


def _flex(module: Any, found: Attention, options: dict[str, Any]) -> tuple[Any, list[Node]]:
    """A mask that depends on no input has its blocks worked out ahead, as a model would keep them."""
    (score_of, read), (mask_of, tables) = _score_mod(found), _mask_mod(found)
    spanned = _spanned(found, [mask for mask, _ in found.masks])
    counts = (spanned[0], math.prod(spanned[1:])) if spanned[1:] else (1, math.prod(spanned))
    extent = (*counts, *found.shape[-2:])
    device, scale, first = found.result.meta["val"].device, 1 if found.rest else found.scale, len(read)

    def blocks(*values: Tensor) -> Any:
        return create_block_mask(lambda b, h, i, j: mask_of(b, h, i, j, *values), *extent, device=device)

    constants = [_constant(module, each) for each in tables]
    is_fixed = all(each is not None for each in constants)
    fixed = blocks(*constants) if mask_of and is_fixed else None

    def flex(query: Tensor, key: Tensor, value: Tensor, *values: Tensor) -> Tensor:
        def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return score_of(score, b, h, i, j, *values[:first])

        block_mask = fixed if is_fixed else blocks(*values[first:])
        return flex_attention(query, key, value, score_mod, block_mask, scale, **options)

    return flex, [_folded(module, each) for each in (*read, *([] if is_fixed else tables))]


def _indices(found: Attention, b: Any, h: Any, i: Any, j: Any) -> list[Any]:
    batch = found.shape[:-2]
    return [b, *unravelled(h, batch[1:]), i, j] if batch[1:] else [*unravelled(h, batch), i, j]


def _score_mod(found: Attention) -> tuple[Any, list[Node]]:
    elements = Elements(5)
    score, at = elements.parameters[0], _indices(found, *elements.parameters[1:])
    if found.rest:
        elements.known[found.product] = score
        score = elements.of(found.rest, at) * found.scale
    for bias, factor in found.biases:
        score = score + elements.of(bias, at) * factor
    return elements.function(score), list(elements.tables)


def _mask_mod(found: Attention) -> tuple[Any, list[Node]]:
    elements = Elements(4)
    at = _indices(found, *elements.parameters)
    kept = [elements.of(mask, at) if truth else ~elements.of(mask, at) for mask, truth in found.masks]
    if not (kept := [*kept, at[-2] >= at[-1]] if found.causal else kept):
        return None, []
    return elements.function(functools.reduce(operator.and_, kept)), list(elements.tables)


def _constant(module: Any, node: Node) -> Tensor | None:
    """Its value, if that depends on no input."""
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(module)
    values = {}
    for each in node.all_input_nodes:
        if (value := _constant(module, each)) is None:
            return None
        values[each] = value
    operands, options = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    return (
        None
        if node.op == "placeholder"
        else getattr(torch.fx.Interpreter(module), node.op)(node.target, operands, options)
    )


def _folded(module: Any, node: Node) -> Node:
    if (value := _constant(module, node)) is None:
        return node
    module.register_buffer(name := f"folded{len(list(module.buffers(recurse=False)))}_{node.name}", value)
    return module.graph.get_attr(name)
