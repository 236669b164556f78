"""A site as a Python function of dense tensors, which has no name of the model's and no size of its batch.

So like sites have one text, also at another batch size. The casts that autocast would make are written out.
"""

import hashlib
import json
import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from kforge.pytorch import operators as ops
from kforge.pytorch.attention import is_causal, is_fused
from kforge.pytorch.operators import Node, Role, name_of, value_of
from kforge.pytorch.regions import Site, operands_of

_HEADER = """\
import operator
from math import inf, nan

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32


"""
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "matmul": "@"}
_WORDS = {"layer_norm": "norm", "rms_norm": "norm", "group_norm": "norm", "rsqrt": "norm", "cat": "cat"}
_WORDS |= {"cross_entropy": "loss", "nll_loss": "loss", "mse_loss": "loss"}
_WORDS |= {name: name for name in "relu gelu silu tanh sigmoid softmax log_softmax logsumexp".split()}
_WORDS |= {"batch_norm": "norm"} | dict.fromkeys(ops.CONVOLUTIONS, "conv")


class Unfit(Exception):
    """The site cannot be written apart from its graph."""


class Operand(NamedTuple):
    """A tensor as the function takes or gives it: the model's, with its axes in `order`, and cast to `dtype`."""

    name: str
    order: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: Any
    learns: bool
    is_parameter: bool = False


@dataclass(frozen=True)
class Outline:
    """`dtype` is that of its GEMMs. `stored_bytes` is an estimate of what PyTorch writes between its kernels."""

    name: str
    source: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    dtype: Any
    tf32: bool
    deterministic: bool
    flops: float
    stored_bytes: float
    convolution: Literal["dense", "grouped"] | None = None

    @property
    def key(self) -> str:
        """Of its structure, types and parameters' sizes."""
        forms = [
            (each.shape if each.is_parameter else [size == 1 for size in each.shape], str(each.dtype), each.learns)
            for each in self.inputs
        ]
        facts = [self.source, forms, self.tf32, *["deterministic"] * self.deterministic]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(each.shape for each in self.inputs)

    @property
    def trains(self) -> bool:
        return any(each.learns for each in self.outputs)

    def function(self, wide: Any = None) -> Any:
        """With `wide`, every cast of floats is to that type."""
        return function_of(self.source, wide)


def function_of(source: str, wide: Any = None) -> Any:
    names: dict[str, Any] = {}
    exec(compile(source, "region.py", "exec"), names)
    names |= dict.fromkeys(("bfloat16", "float16", "float32"), wide) if wide else {}
    return names["region"]


def outline(site: Site) -> Outline:
    gemms = site.of_role(Role.GEMM)
    if len(types := {value_of(node).dtype for node in gemms}) > 1:
        raise Unfit("its GEMMs have different types")
    inputs = tuple(_input(site, node, at) for at, node in enumerate(site.inputs))
    outputs = tuple(_operand(f"y{at}", node, value_of(node).dtype) for at, node in enumerate(site.outputs))
    outputs += tuple(_operand(f"s{at}", node, value_of(node).dtype) for at, node in enumerate(site.statistics))
    floats = [each.dtype for each in (*inputs, *outputs) if each.dtype.is_floating_point]
    dtype = min(types or floats, key=lambda each: each.itemsize, default=torch.float32)
    stored = {each for node in (*gemms, *site.of_role(Role.REDUCTION)) for each in (node, *operands_of(node))}
    return Outline(
        name=_name(site),
        source=_HEADER + _Printer(site, inputs).function(outputs),
        inputs=inputs,
        outputs=outputs,
        dtype=dtype,
        tf32=bool(gemms) and dtype == torch.float32 and _allows_tf32(gemms[0]),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        flops=sum(map(_flops, gemms)),
        stored_bytes=sum(_count(value_of(node)) * dtype.itemsize for node in stored & {*site.steps} - {*site.outputs}),
        convolution=_convolution(site.steps[0]),
    )


def hint(size: Any) -> int:
    """What a size is at this call. Unlike `int`, it does not fix the graph to that."""
    return int(size if isinstance(size, int) else size.node.hint or 0)


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


def is_permuted(order: tuple[int, ...]) -> bool:
    return order != tuple(sorted(order))


def _count(tensor: Any) -> int:
    return math.prod(map(hint, tensor.shape))


def _flops(node: Node) -> float:
    if is_fused(node):
        keys = ops.factors_of(node)[1]
        whole = 2 * hint(keys.shape[-2]) * (_count(ops.factors_of(node)[0]) + _count(value_of(node)))
        return whole / 2 if is_causal(node) else whole
    first, second = map(_count, ops.factors_of(node))
    if name_of(node) in ops.CONVOLUTIONS:
        pixels = first if "transpose" in name_of(node) else _count(value_of(node))
        return 2 * pixels * second / hint(ops.factors_of(node)[1].shape[0])
    return 2 * math.sqrt(first * second * _count(value_of(node)))


def _allows_tf32(gemm: Node) -> bool:
    """Convolutions have a setting of their own. A depthwise one has no use for it."""
    if name_of(gemm) not in ops.CONVOLUTIONS:
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    is_depthwise = _convolution(gemm) == "grouped" and hint(ops.factors_of(gemm)[1].shape[1]) == 1
    return not is_depthwise and torch.backends.cudnn.conv.fp32_precision == "tf32"


def _convolution(node: Node) -> Literal["dense", "grouped"] | None:
    if name_of(node) not in ops.CONVOLUTIONS:
        return None
    return "dense" if node.kwargs.get("groups", (*node.args, *[1] * 7)[6]) == 1 else "grouped"


def _input(site: Site, node: Node, at: int) -> Operand:
    """One that only GEMMs read is cast outside, as under autocast.

    A parameter that learns is cast inside, so that its gradient is stored in its own type at once.
    Integers that only stand for floats, as a mask or a count does, are cast outside too, and so may have any value.
    """
    if not isinstance(value_of(node), torch.Tensor):
        raise Unfit("it reads a tuple of tensors")
    readers = [each for each in site.steps if node in operands_of(each)]
    is_factor = value_of(node).is_floating_point() and all(site.roles[each] is Role.GEMM for each in readers)
    is_parameter = _is_parameter(node)
    is_cast = is_factor and not (is_parameter and node.op == "placeholder" and all(map(ops.learns, (node, *readers))))
    is_cast = is_cast or (ops.is_integer(value_of(node)) and _promote_alike(readers))
    own = _operand(f"{'w' if is_parameter else 'x'}{at}", node, value_of(readers[0] if is_cast else node).dtype)
    return own._replace(is_parameter=is_parameter, learns=own.learns and any(map(ops.learns, readers)))


def _promote_alike(readers: list[Node]) -> bool:
    """Whether all are arithmetic in one type of floats, to which PyTorch converts an operand first."""
    if not all(name_of(each) in (*_SIGNS, "div") for each in readers):
        return False
    return len({value_of(each).dtype for each in readers}) == 1 and value_of(readers[0]).is_floating_point()


def _is_parameter(node: Node) -> bool:
    """Or a view or a cast of one."""
    while node.op != "placeholder" and (ops.role_of(node) is Role.VIEW or name_of(node) in ops.CASTS):
        if name_of(node) in {"getitem", "narrow", *ops.EXPANDS}:  # its size may be the batch's or the length's
            return False
        node = node.all_input_nodes[0]
    return isinstance(value_of(node), torch.nn.Parameter)


def _operand(name: str, node: Node, dtype: Any) -> Operand:
    """Its axes go in the order in which they lie in memory, so a transposed or channels-last tensor is not copied."""
    tensor = value_of(node)
    shape, strides = [*map(hint, tensor.shape)], [*map(hint, tensor.stride())]
    long = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    moved = dict(zip(long, sorted(long, key=lambda axis: -strides[axis]), strict=True))
    order = tuple(moved.get(axis, axis) for axis in range(len(shape)))
    return Operand(name, order, tuple(shape[axis] for axis in order), dtype, tensor.requires_grad)


def _name(site: Site) -> str:
    """Such as `norm_linear2_gelu`."""
    if site.attends:
        return "attention"
    words = Counter(_WORDS.get(name_of(x), "linear" if site.roles[x] is Role.GEMM else None) for x in site.steps)
    words.pop(None, None)
    counted = [f"{word}{count if count > 1 and word == 'linear' else ''}" for word, count in words.items()]
    return "_".join(counted[:4]) or name_of(site.of_role(Role.REDUCTION)[0])


def _symbol(size: Any) -> Any:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


class _Printer:
    def __init__(self, site: Site, inputs: tuple[Operand, ...]) -> None:
        self._site, self._inputs = site, inputs
        self._names: dict[Node, str] = {node: each.name for node, each in zip(site.inputs, inputs, strict=True)}
        self._types: dict[Node, Any] = {node: each.dtype for node, each in zip(site.inputs, inputs, strict=True)}

    def function(self, outputs: tuple[Operand, ...]) -> str:
        lines = [f"{x.name} = {x.name}.permute{inverse(x.order)}" for x in self._inputs if is_permuted(x.order)]
        for node in self._site.statistics:
            lines.append(f"{self._names[node]} = {self._names[node]}.clone()")
        for node in self._site.steps:
            if (text := self._call(node)).isidentifier():
                self._names[node] = text
            else:
                self._names[node] = name = f"v{len(lines)}"
                lines.append(f"{name} = {text}")
            self._types[node] = getattr(value_of(node), "dtype", None)
        results = (
            self._names[node] + f".permute{each.order}" * is_permuted(each.order)
            for node, each in zip([*self._site.outputs, *self._site.statistics], outputs, strict=True)
        )
        lines.append(f"return ({', '.join(results)},)")
        return f"def region({', '.join(x.name for x in self._inputs)}):\n" + "".join(f"    {x}\n" for x in lines)

    def _call(self, node: Node) -> str:
        name, first, made = name_of(node), operands_of(node)[0], value_of(node)
        x = self._names[first]
        if name in ops.IDENTITIES or name in ops.CASTS:
            return self._cast(first, made.dtype)
        if name in ops.RESHAPES:
            sizes = self._reshaped(first, node)
            return x if sizes is None else f"{x}.reshape([{', '.join(sizes)}])"
        if name in ops.EXPANDS:
            return f"{x}.expand([{', '.join(self._expanded(first, node))}])"
        if node.target is getattr:
            return f"{x}.{node.args[1]}"
        if name in ("layer_norm", "rms_norm"):
            return self._norm(node)
        args, kwargs = list(node.args), {key: each for key, each in node.kwargs.items() if key != "inplace"}
        if ops.writes(node) and ops.home_of(node) == "F" and args[-1] is True:
            args.pop()
        texts = [self._text(each, node) for each in args]
        named = [f"{key}={self._text(each, node)}" for key, each in kwargs.items()]
        if (home := ops.home_of(node)) is None:
            text = f"{texts[0]}.{name}({', '.join([*texts[1:], *named])})"
        elif home == "operator" and name in _SIGNS:
            text = f" {_SIGNS[name]} ".join(texts)
        else:
            text = f"{home}.{name}({', '.join([*texts, *named])})"
        return f"({text}).to({self._text(made.dtype, node)})" if ops.writes(node) else text

    def _norm(self, node: Node) -> str:
        """With no size as a number, so that it can be checked at smaller ones."""
        names = ["input", "normalized_shape", "weight", *["bias"] * (name_of(node) == "layer_norm"), "eps"]
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        if given.get("eps") is None:
            given["eps"] = 1e-5 if "bias" in names else torch.finfo(torch.float32).eps
        x, *rest = (self._text(given.get(name), node) for name in names if name != "normalized_shape")
        sizes = f"{self._names[given['input']]}.shape[-{len(given['normalized_shape'])}:]"
        return f"torch.{name_of(node)}({', '.join([x, sizes, *rest])})"

    def _cast(self, node: Node, dtype: Any) -> str:
        return self._names[node] + ("" if self._types[node] == dtype else f".to({self._text(dtype, node)})")

    def _text(self, value: Any, reader: Node) -> str:
        if isinstance(value, torch.fx.Node):
            made, own = getattr(value_of(reader), "dtype", None), self._types[value]
            is_cast = self._site.roles[reader] is Role.GEMM or (made == torch.float32 and own in ops.NARROW)
            return self._cast(value, made if is_cast and own != torch.bool else own)
        if isinstance(value, tuple | list):
            inner = "".join(f"{self._text(each, reader)}, " for each in value)
            return f"({inner.rstrip()})" if isinstance(value, tuple) else f"[{inner.removesuffix(', ')}]"
        if isinstance(value, torch.dtype):
            return re.sub(r"^torch\.(?=b?float(16|32)$)", "", str(value))
        if isinstance(value, slice):
            return f"slice({', '.join(self._text(each, reader) for each in (value.start, value.stop, value.step))})"
        return repr(float(value)) if isinstance(value, float) else repr(value)

    def _reshaped(self, source: Node, node: Node) -> list[str] | None:
        """An axis that stays is named by its place. None where all do."""
        before, after = ([*map(_symbol, value_of(each).shape)] for each in (source, node))
        if before == after:
            return None
        x, shortest = self._names[source], min(len(before), len(after))
        back = next((at for at in range(shortest) if before[-1 - at] != after[-1 - at]), shortest)
        front = next((at for at in range(shortest - back) if before[at] != after[at]), shortest - back)
        middle = after[front : len(after) - back]
        if sum(size != 1 for size in middle) <= 1:
            texts = ["1" if size == 1 else "-1" for size in middle]
        elif self._site.attends and front and len(middle) == 3 and middle[0] == 3 and middle[1] != 1:
            # Queries, keys and values. Were their count free, their gradients would not be stored in place.
            texts = ["3", *self._numbers(middle[1:])]
        else:
            texts = (not front and self._leading(middle)) or self._numbers(middle)
        return [*(f"{x}.shape[{at}]" for at in range(front)), *texts, *(f"{x}.shape[{at}]" for at in range(-back, 0))]

    def _leading(self, sizes: list[Any]) -> list[str] | None:
        """Rows that were made of a batch and a length are split into those again."""
        for node, name in self._names.items():
            shape = getattr(value_of(node), "shape", ())
            if not name.startswith("w") and [*map(_symbol, shape[: len(sizes)])] == sizes:
                return [f"{name}.shape[{at}]" for at in range(len(sizes))]
        return None

    def _numbers(self, sizes: list[Any]) -> list[str]:
        """The first is what the others leave, unless another is not known."""
        open_ = [at for at, size in enumerate(sizes) if not isinstance(size, int)]
        if open_[1:]:
            raise Unfit("it splits an axis by sizes that none of its tensors has")
        rest = (open_ or [next(at for at, size in enumerate(sizes) if size != 1)])[0]
        return ["-1" if at == rest else str(size) for at, size in enumerate(sizes)]

    def _expanded(self, source: Node, node: Node) -> list[str]:
        before, after = ([*map(_symbol, value_of(each).shape)] for each in (source, node))
        before = [None] * (len(after) - len(before)) + before
        if any(old != new and not isinstance(new, int) for old, new in zip(before, after, strict=True)):
            raise Unfit("it broadcasts to a size that varies")
        return ["-1" if old == new else str(new) for old, new in zip(before, after, strict=True)]
