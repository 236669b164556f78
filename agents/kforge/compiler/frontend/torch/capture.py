"""Exports a module as a graph with symbolic sizes, and refuses what no check could hold a kernel to."""

import contextlib
import traceback
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kforge.compiler.frontend.torch.errors import Unreadable, blaming, line_of, quiet
from kforge.compiler.frontend.torch.example import Example, Given
from kforge.compiler.frontend.torch.recurrence import real_operator
from kforge_toolchain.dialect.wide import Tensor
from kforge_toolchain.errors import InputError
from kforge_toolchain.task.load import MAX_NAMES

Node = Any

_MOST_INLINED = 64  # elements of a constant


class Freedom(Enum):
    """Whose sizes may become dimensions."""

    ALL = "all"
    ARGUMENTS = "arguments"
    LEADING = "leading"  # the arguments', but for the last axis of a matrix of floats
    BATCH = "batch"  # the first of each argument
    NONE = "none"


@dataclass(frozen=True)
class Program:
    """`inputs` are the tensors that the results depend on, and every argument. `steps` are the calls, in order."""

    inputs: dict[Node, Given]
    constants: dict[Node, Tensor]
    steps: tuple[Node, ...]
    results: tuple[Node, ...]

    @property
    def mutates(self) -> bool:
        return any(map(_written, self.steps))

    @property
    def overwritten(self) -> list[Node]:
        """The inputs that a step may write to."""
        roots = {_root(each) for step in self.steps for each in _written(step)}
        return [node for node in self.inputs if node in roots]

    @property
    def statistics(self) -> set[Node]:
        """The running statistics that its norms update. No gradient goes through those."""
        return {each for step in self.steps for each in _statistics(step)}


def operator_of(node: Node) -> str:
    """Such as `add` for `aten.add.Tensor`."""
    return str(getattr(node.target, "overloadpacket", node.target).__name__)


def is_aten(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "aten"


def operands_of(node: Node) -> dict[str, Any]:
    """By their names in the operator's schema, with defaults. The first is also `x`."""
    declared = node.target._schema.arguments
    bound = {each.name: each.default_value for each in declared}
    bound |= dict(zip(bound, node.args, strict=False)) | dict(node.kwargs)
    return {"x": next(iter(bound.values()), None), **bound}


def targets_of(node: Node) -> list[Node]:
    """The operands whose values it overwrites: the first of an in-place operator, or an `out`."""
    if not is_aten(node) or torch.Tag.inplace_view in node.target.tags:
        return []
    operands, declared = operands_of(node), node.target._schema.arguments
    written = [operands[each.name] for each in declared if each.alias_info and each.alias_info.is_write]
    return [each for each in tree_leaves(written) if each is not None]


def shares_memory(first: Node, second: Node) -> bool:
    """As they were traced. A cast or a reshape may or may not."""
    own, other = ([x for x in tree_leaves(each.meta.get("val")) if torch.is_tensor(x)] for each in (first, second))
    return any(torch._C._is_alias_of(a, b) for a in own for b in other)


def layer_of(node: Node) -> tuple[str, str]:
    """The path and the class of the innermost submodule that made a node. The path is empty for the module itself."""
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    return path.removeprefix("inner.") if path.startswith("inner.") else "", str(kind).rpartition(".")[2]


def capture(example: Example, freedom: Freedom) -> Program:
    """Raises `Unreadable`, or a plain `InputError` where no other way would do better.

    `mask[:T, :T]` is contiguous only at the mask's full length, so tracing would fix `T` there, or rule that length
    out. Such a buffer is traced again with gaps between its rows, and is then contiguous at no length.
    """
    program = _exported(example, freedom, ())
    if freedom not in (Freedom.BATCH, Freedom.NONE) and (cut := set(_cut_buffers(program))):
        with contextlib.suppress(InputError):  # as where the module takes a flat view of it, or asks for a layout
            return _exported(example, freedom, cut)
    return program


def _cut_buffers(program: Program) -> Iterator[str]:
    """Those whose rows are cut to an input's size."""
    for node in program.steps:
        if operator_of(node) == "slice" and (given := program.inputs.get(_root(node))) and given.keeps_values:
            operands = operands_of(node)
            has_rows = not all(statically_known_true(n == 1) for n in node.meta["val"].shape[: operands["dim"]])
            if has_rows and any(isinstance(operands[each], torch.fx.Node) for each in ("start", "end")):
                yield given.name


def _exported(example: Example, freedom: Freedom, with_gaps: Collection[str]) -> Program:
    def fake(given: Given) -> Tensor:
        shape = _traced_shape(example, given, freedom)
        strides = torch.empty([size + (given.name in with_gaps) for size in shape]).stride()
        return torch.empty_strided(shape, strides, dtype=given.dtype)

    tensors = example.tensors
    if (count := sum(not each.key.endswith("num_batches_tracked") for each in tensors)) > MAX_NAMES:
        raise InputError(f"it has {count} tensors, and a task at most {MAX_NAMES} inputs; read one of its parts")
    with FakeTensorMode():
        fakes = tuple(map(fake, tensors))
    free = tuple(dict.fromkeys(_free_axes(example, each, freedom), Dim.AUTO) for each in tensors)
    pure = _Pure(example, with_gaps)
    with quiet(), torch.no_grad(), _plain_switches(), blaming("its `forward`", example.path, Unreadable):
        try:
            exported = torch.export.export(pure, (fakes,), dynamic_shapes=(free,), strict=False)
        except GuardOnDataDependentSymNode as error:
            raise InputError(_by_value(example, error)) from None
        except DynamicOutputShapeException as error:
            name = error.func.overloadpacket.__name__.lstrip("_")
            raise InputError(f"the sizes in `{name}` depend on a tensor's values; leave that step to PyTorch") from None
    nodes, signature = list(exported.graph.nodes), exported.graph_signature
    by_name = {node.name: node for node in nodes}
    inputs = {by_name[name]: each for name, each in zip(signature.user_inputs, tensors, strict=True)}
    for node in nodes:
        if node.op == "call_function":
            node.target = real_operator(node.target)
            _vet(node, inputs, example.updated)
    results = tuple(nodes[-1].args[0])
    needed = {*results, *filter(_written, nodes)}
    for node in reversed(nodes):
        if node in needed and not isinstance(node.meta.get("val"), torch.SymInt):
            needed.update(node.all_input_nodes)
    lifted = signature.inputs_to_lifted_tensor_constants
    constants = {by_name[name]: exported.constants[key] for name, key in lifted.items() if by_name[name] in needed}
    inputs = {node: each for node, each in inputs.items() if node in needed or each.role == "argument"}
    for node in needed - inputs.keys():
        if node.op == "placeholder" and (node not in constants or constants[node].numel() > _MOST_INLINED):
            raise InputError(
                f"its `forward` reads a tensor of shape {list(node.meta['val'].shape)} that is no attribute of a "
                "module; make it a parameter or a buffer"
            )
    return Program(inputs, constants, tuple(n for n in nodes if n in needed and n.op == "call_function"), results)


def _by_value(example: Example, error: Exception) -> str:
    """PyTorch's own layer may be what reads a tensor's value, and the user cannot change that."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    paths = {id(part): path for path, part in example.module.named_modules()}
    running = [part for frame in frames if id(part := frame.f_locals.get("self")) in paths]
    if running and type(part := running[-1]).__module__.startswith("torch.nn."):
        subject = f"`{paths[id(part)]}` ({type(part).__name__})" if paths[id(part)] else type(part).__name__
        if getattr(part, "momentum", 0) is None:
            return (
                f"{subject} has momentum=None, so its average depends on how many batches it has seen; give it a "
                "momentum, or read the module in evaluation mode"
            )
        return f"{subject} branches on a tensor's values within PyTorch; write it out with plain operators"
    return f"its `forward` branches on a tensor's values{line_of(error, example.path)}; use torch.where there"


@contextlib.contextmanager
def _plain_switches() -> Iterator[None]:
    """Attention refuses a symbolic `is_causal` or `enable_gqa`, as sizes give, before any mode sees the call."""
    attention = torch.nn.functional.scaled_dot_product_attention

    def decided(*args: Any, **kwargs: Any) -> Tensor:
        args, kwargs = tree_map_only(torch.SymBool, bool, (args, kwargs))
        return attention(*args, **kwargs)

    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", decided):
        yield


class _Pure(torch.nn.Module):  # type: ignore[misc]
    """Takes parameters as arguments, since only an argument's sizes can be symbols."""

    def __init__(self, example: Example, with_gaps: Collection[str]) -> None:
        super().__init__()
        self.inner, self._with_gaps = example.module, with_gaps
        self._names, self._run = [each.name for each in example.tensors], example.run

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        given = dict(zip(self._names, tensors, strict=True))
        with _NoLayouts([given[name] for name in self._with_gaps]) if self._with_gaps else contextlib.nullcontext():
            return tuple(self._run(given))


class _NoLayouts(TorchFunctionMode):  # type: ignore[misc]
    """With made-up strides, a module that asks for them could take another branch than it really does."""

    def __init__(self, with_gaps: list[Tensor]) -> None:
        super().__init__()
        self._with_gaps = with_gaps

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        may_copy = name == "contiguous" and any(torch._C._is_alias_of(args[0], each) for each in self._with_gaps)
        if may_copy or name.startswith(("is_contiguous", "stride", "storage_offset", "dim_order", "_is_view")):
            raise Unreadable("it asks for a tensor's layout")
        return function(*args, **(kwargs or {}))


def _traced_shape(example: Example, given: Given, freedom: Freedom) -> tuple[int, ...]:
    """A size of 1 is never a symbol, so a batch of one is traced as two. Beside a larger batch it is a broadcast."""
    single = all(each.shape[:1] == (1,) and each.shape[1:] for each in (given, example.arguments[0]))
    return (2, *given.shape[1:]) if single and freedom is Freedom.ALL and given.role == "argument" else given.shape


def _free_axes(example: Example, given: Given, freedom: Freedom) -> range:
    """A filter keeps its extent. A buffer with values of its own keeps all its sizes, as a recurrent layer does."""
    if given.role == "argument":
        if freedom is Freedom.BATCH:
            return range(len(given.shape[:1]))
        keeps_width = freedom is Freedom.LEADING and given.dtype.is_floating_point and len(given.shape) > 1
        return range(0 if freedom is Freedom.NONE else len(given.shape) - keeps_width)
    is_recurrent = isinstance(example.module.get_submodule(given.key.rpartition(".")[0]), torch.nn.RNNBase)
    return range(0 if freedom is not Freedom.ALL or given.keeps_values or is_recurrent else len(given.shape[:2]))


def _vet(node: Node, inputs: dict[Node, Given], updated: Collection[str]) -> None:
    name, (path, kind) = operator_of(node), layer_of(node)
    subject = f"`{path}` ({kind})" if path else f"`{name}` in its `forward`"
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        what = {"wrap_with_autocast": "torch.autocast", "wrap_with_set_grad_enabled": "torch.enable_grad"}
        raise InputError(f"it uses {what.get(name, f'`{name}`')} inside `forward`, which cannot be read; take it out")
    if not isinstance(node.target, torch._ops.OpOverload):
        return
    if not is_aten(node):
        raise InputError(f"it calls the operator {node.target}, which is not PyTorch's own and has no float64 truth")
    made = node.meta.get("val")
    if torch.is_tensor(made) and made.is_floating_point() and made.itemsize == 1:
        narrow = str(made.dtype).removeprefix("torch.")
        raise InputError(f"{subject} rounds to {narrow}, which no reference can say; leave that step to PyTorch")
    if node.target is torch.ops.aten.view.dtype:
        raise InputError(f"{subject} takes a tensor's bits for another type, which a reference in float64 cannot do")
    operands = operands_of(node)
    switches = [operands.get(each, True) for each in ("train", "training", "p", "dropout_p", "dropout")]
    if torch.Tag.nondeterministic_seeded in node.target.tags and all(switches):
        off = "train" in operands or "training" in operands or "dropout_p" in operands
        remedy = "take it out, or read the module in evaluation mode, as in --from 'FILE.py:CLASS().eval()'"
        remedy = remedy if off else "make the random values an argument"
        raise InputError(f"{subject} draws random numbers, so no kernel can be checked against it; {remedy}")
    for changed in filter(None, (inputs.get(_root(each)) for each in _written(node))):
        if changed.role != "argument" and changed.name not in updated:
            raise InputError(
                f"{subject} changes the {changed.role} `{changed.key}`, and a task keeps nothing across calls but a "
                "norm's running statistics; read the module in evaluation mode, or make that an argument"
            )


def _statistics(node: Node) -> list[Node]:
    """A norm writes to these, though its schema does not say so."""
    operands = operands_of(node) if is_aten(node) else {}
    learns = operands.get("training") or operands.get("use_input_stats")
    return [each for name in ("running_mean", "running_var") if learns and (each := operands.get(name)) is not None]


def _written(node: Node) -> list[Node]:
    return targets_of(node) or ([node] if _writes(node) else _statistics(node))


def _writes(node: Node) -> bool:
    return is_aten(node) and node.target._schema.is_mutable and operator_of(node) != "detach_"


def _root(node: Node) -> Node:
    """The tensor whose memory a node's value lies in. A cast or a reshape may copy, and is taken not to."""
    while node.op == "call_function" and node.args and isinstance(node.args[0], torch.fx.Node):
        shares = node.target._schema.arguments[0].alias_info if is_aten(node) else operator_of(node) == "getitem"
        if not shares:
            break
        node = node.args[0]
    return node
