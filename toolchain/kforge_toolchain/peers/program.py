"""A task's PyTorch peer at one shape, as one graph of PyTorch's own operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kforge_toolchain.peers.functions import Functions, Tensor, is_same_view, shares_memory, torch_dtype
from kforge_toolchain.peers.fuse import aten, fuse, is_mutating, name_of
from kforge_toolchain.peers.lineup import Absent
from kforge_toolchain.peers.stand_ins import Array, Numpy, Untranslatable
from kforge_toolchain.task import Sizes, Task
from kforge_toolchain.task.reference import ReferenceFailed, run_reference, scope

Program = Callable[..., Sequence[Tensor]]


def trace_peer(task: Task, sizes: Sizes, inputs: Sequence[Tensor]) -> Program:
    """A function from the task's inputs to its outputs: the task's own peer, or else one derived from its reference.

    It is run on `inputs`, and may change them. Raises `Absent` where the task's code cannot be traced.
    """
    versions = [tensor._version for tensor in inputs]
    module = _traced(task, sizes, inputs, set())
    if borrowed := _borrowed(task, inputs, versions):
        module = _traced(task, sizes, inputs, borrowed)
    if task.stated_peer is None:
        fuse(module.graph)
    module.graph.eliminate_dead_code()
    module.recompile()
    program: Program = module
    return program


def forward_graph(task: Task, sizes: Sizes, inputs: Sequence[Tensor]) -> Any:
    """A task's or a pair's forward pass, with its operators whole, and none in place. It runs on no data."""
    function = _function(task, sizes, set())
    module = make_fx(function, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)(*inputs)
    for node in filter(is_mutating, module.graph.nodes):
        target, plain = node.args[0], getattr(aten, name_of(node)[:-1], None)
        is_fresh = target.op == "call_function" and not getattr(target.target, "is_view", True)
        is_seen = any(getattr(user.target, "is_view", False) for user in target.users)
        if not (is_fresh and plain) or is_seen:
            raise Absent(f"its code writes to a tensor that it shares, with `{name_of(node)}`")
        node.target = getattr(plain, node.target._overloadname)
    fuse(module.graph)
    return module


def untraced_peer(task: Task, sizes: Sizes, inputs: Sequence[Tensor]) -> Program:
    """A stated peer as it is written, for what no trace can follow, such as sparse tensors. It is run on `inputs`."""
    versions = [tensor._version for tensor in inputs]
    _function(task, sizes, set())(*inputs)
    return _function(task, sizes, _borrowed(task, inputs, versions))


def _borrowed(task: Task, inputs: Sequence[Tensor], versions: Sequence[int]) -> set[str]:
    written = zip(task.inputs, inputs, versions, strict=True)
    return {t.name for t, tensor, version in written if tensor._version != version and not task.writes(t.name)}


def _traced(task: Task, sizes: Sizes, inputs: Sequence[Tensor], borrowed: set[str]) -> Any:
    # A stated peer may call autograd, which only the later trace follows. The earlier one keeps `matmul` whole.
    return make_fx(_function(task, sizes, borrowed), pre_dispatch=task.stated_peer is None)(*inputs)


def _function(task: Task, sizes: Sizes, borrowed: set[str]) -> Program:
    """The code gets copies of the `borrowed` inputs, which it writes to although they are not outputs."""

    def run(*tensors: Tensor) -> list[Tensor]:
        given = {declared.name: tensor for declared, tensor in zip(task.inputs, tensors, strict=True)}
        own = {name: tensor.clone() if name in borrowed else tensor for name, tensor in given.items()}
        results = _stated(task, text, sizes, own) if (text := task.stated_peer) else _derived(task, sizes, own)
        return [_output(task, sizes, index, results[t.name], given) for index, t in enumerate(task.outputs)]

    return run


def _stated(task: Task, text: str, sizes: Sizes, tensors: dict[str, Tensor]) -> dict[str, Any]:
    names = {"torch": torch, "F": torch.nn.functional} | scope(task, sizes, tensors)
    try:
        return run_reference(task.model_copy(update={"reference": text, "dialect": "numpy"}), names)
    except ReferenceFailed as error:
        raise Absent(
            f"the task's `peer` fails{f' at its line {error.line}' if error.line else ''}: {error.cause}"
        ) from None


def _derived(task: Task, sizes: Sizes, tensors: dict[str, Tensor]) -> dict[str, Any]:
    functions = Functions(task.dtype, next(iter(tensors.values())).device)
    arrays, np = {name: Array(functions, tensor) for name, tensor in tensors.items()}, Numpy(functions)
    try:
        results = run_reference(task, scope(task, sizes, arrays, np, np.erf, np.nn))
    except ReferenceFailed as error:
        if isinstance(error.__cause__, torch.OutOfMemoryError):
            raise error.__cause__ from None
        what = error.__cause__ if isinstance(error.__cause__, Untranslatable) else f"the reference ({error.cause})"
        where = f", at line {error.line} of the reference" if error.line else ""
        where = f", at {error.place}" if error.place else where
        raise Absent(f"no PyTorch is derived for {what}{where}; state it under the task's `peer:` key") from None
    return {
        name: value.tensor if isinstance(value, Array) else functions.asarray(value) for name, value in results.items()
    }


def _output(task: Task, sizes: Sizes, index: int, result: Any, inputs: dict[str, Tensor]) -> Tensor:
    """An output stays where PyTorch put it, in any layout. It is copied only where nothing has been written at all."""
    declared = task.outputs[index]
    extent = declared.extent(sizes)
    if not isinstance(result, torch.Tensor):
        raise Absent(f"the task's `peer` sets the output {declared.name!r} to a {type(result).__name__}, not a tensor")
    if [n for n in result.shape if n != 1] != [n for n in extent if n != 1]:
        raise Absent(f"the task's `peer` gives {declared.name!r} the shape {list(result.shape)}, not {list(extent)}")
    if result.dtype != torch_dtype(declared.dtype):
        result = result.to(torch_dtype(declared.dtype))
    if declared.name in inputs and is_same_view(result, inputs[declared.name]):
        return result
    broadcast = any(size > 1 and not stride for size, stride in zip(result.shape, result.stride(), strict=True))
    if broadcast or any(shares_memory(result, tensor) for tensor in inputs.values()):
        result = result.clone(memory_format=torch.contiguous_format)
    return result if result.shape == extent else result.reshape(extent)
