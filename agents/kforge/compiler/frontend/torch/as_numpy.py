"""Writes a module's graph as the NumPy that the built-in Coder traces, for the operators that it covers."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kforge.compiler.frontend.torch.axes import Axes
from kforge.compiler.frontend.torch.capture import Node, Program, operands_of, operator_of
from kforge.compiler.frontend.torch.code import OPERATORS, Code, Text
from kforge.compiler.frontend.torch.errors import Unreadable
from kforge.compiler.frontend.torch.roundings import compared, for_gemm, round_trip, wrapped
from kforge_toolchain.dialect.wide import Tensor

_SAME_NAME = "exp expm1 log log1p log2 sqrt square sin cos tanh floor ceil logical_not zeros_like ones_like"
# A field is an operand, under its name in the operator's schema.
_FORMULAS = {
    **{name: f"np.{name}({{x}})" for name in _SAME_NAME.split()},
    **{name: f"np.{name}({{x}}, {{other}})" for name in ("logical_and", "logical_or")},
    **dict.fromkeys("contiguous clone alias detach lift_fresh_copy dropout feature_dropout".split(), "{x}"),
    "neg": "-{x}",
    "bitwise_not": "~{x}",
    "erf": "erf({x})",
    "rsqrt": "1 / np.sqrt({x})",
    "reciprocal": "1 / {x}",
    "pow": "{x} ** {exponent}",
    "relu": "np.maximum({x}, 0)",
    "relu6": "np.clip({x}, 0, 6)",
    "leaky_relu": "np.where({x} > 0, {x}, {negative_slope} * {x})",
    "celu": "np.where({x} <= 0, {alpha} * np.expm1({x} / {alpha}), {x})",
    "selu": "1.0507009873554805 * np.where({x} <= 0, 1.6732632423543772 * np.expm1({x}), {x})",
    "sigmoid": "1 / (1 + np.exp(-{x}))",
    "log_sigmoid": "-np.logaddexp(-{x}, 0)",
    "silu": "{x} / (1 + np.exp(-{x}))",
    "mish": "{x} * np.tanh(np.logaddexp({x}, 0))",
    "softplus": "np.where({beta} * {x} > {threshold}, {x}, np.logaddexp({beta} * {x}, 0) / {beta})",
    "hardtanh": "np.clip({x}, {min_val}, {max_val})",
    "hardsigmoid": "np.clip({x} + 3, 0, 6) / 6",
    "hardswish": "{x} * np.clip({x} + 3, 0, 6) / 6",
    "clamp_min": "np.maximum({x}, {min})",
    "clamp_max": "np.minimum({x}, {max})",
    "where": "np.where({condition}, {self}, {other})",
    "masked_fill": "np.where({mask}, {value}, {x})",
    "tril": "np.tril({x}, {diagonal})",
    "triu": "np.triu({x}, {diagonal})",
    "mm": "{x} @ {mat2}",
    "bmm": "{x} @ {mat2}",
    "mv": "{x} @ {vec}",
    "t": "{x}.T",
    "numpy_T": "{x}.T",
    "mT": "{x}.swapaxes(-1, -2)",
    "transpose": "{x}.swapaxes({dim0}, {dim1})",
    "swapaxes": "{x}.swapaxes({axis0}, {axis1})",
    "permute": "{x}.transpose({dims})",
    "cat": "np.concatenate({tensors}, axis={dim})",
    "stack": "np.stack({tensors}, axis={dim})",
    "outer": "{x}[:, None] * {vec2}",
    "ones": "np.ones({size})",
    "zeros": "np.zeros({size})",
    "full": "np.full({size}, {fill_value})",
    "full_like": "np.full_like({x}, {fill_value})",
    "scalar_tensor": "{s}",
}
_GELUS = {
    "none": "0.5 * {x} * (1 + erf({x} / np.sqrt(2)))",
    "tanh": "0.5 * {x} * (1 + np.tanh(np.sqrt(2 / np.pi) * ({x} + 0.044715 * {x} ** 3)))",
}
_MAY_OVERFLOW = {
    *"add sub rsub mul neg abs pow square bitwise_not to copy matmul mm bmm einsum sum prod arange".split(),
    *"cumsum cumprod addcmul dot tensordot".split(),
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ALIASES = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub", "clip": "clamp"}
_ALIASES |= dict.fromkeys("view _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as".split(), "reshape")
_ALIASES |= {"expand_as": "expand", "type_as": "to", "_to_copy": "to", "split": "chunk", "split_with_sizes": "chunk"}
_ALIASES |= {"select": "slice", "concat": "cat", "amax": "max", "amin": "min", "std": "var"}
_ALIASES |= {"concatenate": "cat", "moveaxis": "movedim", "broadcast_to": "expand", "swapdims": "transpose"}

Operands = dict[str, Any]


class NumpyCode(Code):
    """A method `_write_NAME` takes the operator NAME. What it overlooks is found by the check against the module.

    With `rounds`, a cast or a write to a narrow float and back is kept, and so is that of a float32 tensor for a GEMM.
    """

    formulas = _FORMULAS

    def __init__(self, program: Program, axes: Axes, outputs: Sequence[str], rounds: bool) -> None:
        super().__init__(program, axes, outputs)
        self._rounds = rounds

    def begin(self) -> None:
        if self._rounds and any(round_trip(each, self.program) == "bfloat16" for each in self.program.steps):
            self._lines.append("from ml_dtypes import bfloat16")

    def call(self, node: Node) -> Text:
        name = operator_of(node)
        name = name if name.endswith("__") else name.removesuffix("_")
        self._node, self._name = node, _ALIASES.get(name, name)
        text = self._written(self._name, operands_of(node))
        if self._rounds and (narrow := round_trip(node, self.program)):
            return f"({text}).astype({'np.' * (narrow == 'float16')}{narrow}).astype(np.float64)"
        return wrapped(text, node) if isinstance(text, str) and self._name in _MAY_OVERFLOW else text

    def _written(self, name: str, operands: Operands) -> Text:
        rule: Callable[[Operands], Text] | None = getattr(self, f"_write_{name}", None)
        if rule:
            return rule(operands)
        if name in _COMPARISONS:
            return self._compared(operands["x"], OPERATORS[name], operands["other"])
        if name.removesuffix("_like") in ("ones", "zeros", "full") and operands["dtype"] == torch.bool:
            value = bool(operands["fill_value"]) if "fill_value" in operands else name.startswith("ones")
            self._require(isinstance(operands.get("fill_value", 0), int | float))
            return f"np.full([{', '.join(map(str, self.axes.shape(self._node)))}], {value})"
        if name in self.formulas:
            self._require(operands.get("dtype") in (None, torch.float32, torch.float16, torch.bfloat16))
            if name.endswith("_like") and operands["dtype"] and not operands["x"].meta["val"].is_floating_point():
                return self._floats_like(name, operands)
            return self._fill(self.formulas[name], operands)
        self._require(name in OPERATORS and not operands.get("rounding_mode"))
        scale = "{alpha} * " * (operands.get("alpha", 1) != 1)
        return self._fill(f"{{x}} {OPERATORS[name]} {scale}{{other}}", operands)

    def _floats_like(self, name: str, operands: Operands) -> str:
        """NumPy would keep the type of the mask or the integers. PyTorch's attention layers turn masks to floats so."""
        value = self.text(operands["fill_value"]) if name == "full_like" else int(name == "ones_like")
        return f"np.full([{', '.join(map(str, self.axes.shape(self._node)))}], {value}, np.float64)"

    def constant(self, values: Tensor) -> str:
        return f"np.array({self.numbers(values)})" if values.ndim else self.numbers(values)

    def nonfinite(self, word: str) -> str:
        return f"np.{word}"

    def _require(self, covered: object) -> None:
        if not covered:
            raise Unreadable(f"`{operator_of(self._node)}` is not covered")

    def _fill(self, formula: str, operands: Operands) -> str:
        fields = [field for _, field, _, _ in string.Formatter().parse(formula) if field]
        self._require(set(fields) <= operands.keys())
        return formula.format(**{f: (self.named if fields.count(f) > 1 else self.text)(operands[f]) for f in fields})

    def _compared(self, x: Node, sign: str, other: Any) -> str:
        return compared(x, sign, other, self.named, self.text)

    def _write_abs(self, o: Operands) -> str:
        return self._fill("np.abs({x})", o)

    def _write_sign(self, o: Operands) -> str:
        """PyTorch's is 0 at NaN."""
        one = "1.0" if o["x"].meta["val"].is_floating_point() else "1"
        return self._fill(f"np.where({{x}} > 0, {one}, np.where({{x}} < 0, -{one}, 0))", o)

    def _write_linear(self, o: Operands) -> str:
        return self._fill("{x} @ {weight}.T" + " + {bias}" * (o["bias"] is not None), o)

    def _write_addmm(self, o: Operands) -> str:
        if o["alpha"] == o["beta"] == 1:
            return self._fill("{mat1} @ {mat2} + {x}", o)
        return self._write_baddbmm(o | {"batch1": o["mat1"], "batch2": o["mat2"]})

    def _write_baddbmm(self, o: Operands) -> str:
        """With a `beta` of 0 the first operand is not read, and may be uninitialized."""
        scale, added = "{alpha} * " * (o["alpha"] != 1), f" + {'{beta} * ' * (o['beta'] != 1)}{{x}}" * (o["beta"] != 0)
        return self._fill(f"{scale}({{batch1}} @ {{batch2}}){added}", o)

    def _write_einsum(self, o: Operands) -> str:
        return f"np.einsum({o['equation'].replace(' ', '')!r}, {', '.join(map(self.text, o['tensors']))})"

    def _write_rsub(self, o: Operands) -> str:
        self._require(o["alpha"] == 1)
        return self._fill("{other} - {x}", o)

    def _write_gelu(self, o: Operands) -> str:
        return self._fill(_GELUS[o["approximate"]], o)

    def _write_elu(self, o: Operands) -> str:
        self._require(o["scale"] == o["input_scale"] == 1)
        return self._fill(f"np.where({{x}} <= 0, {'{alpha} * ' * (o['alpha'] != 1)}np.expm1({{x}}), {{x}})", o)

    def _write_prelu(self, o: Operands) -> str:
        x = self.named(o["x"])
        return f"np.where({x} > 0, {x}, {self._by_channel(o['weight'], o['x'])} * {x})"

    def _by_channel(self, vector: Node, x: Node) -> str:
        trailing: int = x.meta["val"].ndim - 2
        return self.text(vector) + f"[:{', None' * trailing}]" * (trailing > 0)

    def _write_glu(self, o: Operands) -> str:
        self.named(o["x"])
        half = self.axes.shape(self._node)[o["dim"]]
        value, gate = (self.indexed(o["x"], o["dim"], index) for index in (f":{half}", f"{half}:"))
        return f"{value} / (1 + np.exp(-{gate}))"

    def _write_clamp(self, o: Operands) -> str:
        one_sided = "clamp_max" if o["min"] is None else "clamp_min" if o["max"] is None else ""
        return self._fill(_FORMULAS.get(one_sided, "np.clip({x}, {min}, {max})"), o)

    def _write_to(self, o: Operands) -> str:
        before, after = o["x"].meta["val"].dtype, self._node.meta["val"].dtype
        if self._rounds and (narrow := for_gemm(self._node, self.program)):
            source = self.text(o["x"]).strip("()")  # with a name, it can be saved
            label = f"{source if source.isidentifier() else 'operand'}_rounded"
            return self.let(label, f'{self.text(o["x"])}.astype("{narrow}").astype(np.float64)')
        if before == after or (before.is_floating_point and after.is_floating_point):
            return self.text(o["x"])
        if after.is_floating_point or after == torch.bool:
            return self.text(o["x"]) + (" != 0" if after == torch.bool else ".astype(np.float64)")
        self._require(not before.is_floating_point)
        return self.text(o["x"]) + (".astype(np.int64)" if before == torch.bool else "")

    def _write_arange(self, o: Operands) -> str:
        return f"np.arange({', '.join(map(self.text, self._node.args))})"

    def _reduced(self, text: str, function: str, o: Operands, *options: str) -> str:
        return f"({text}).{function}({over(o.get('dim'), o.get('keepdim', False), *options)})"

    def _write_sum(self, o: Operands) -> str:
        return self._reduced(self.text(o["x"]), self._name, o)

    _write_mean = _write_prod = _write_sum

    def _write_max(self, o: Operands) -> Text:
        if "other" in o:
            return self._write_maximum(o)
        values = self._write_sum(o)
        return [values, self._indices(o)] if isinstance(self._node.meta["val"], tuple | list) else values

    def _indices(self, o: Operands) -> str:
        return self._reduced(self.text(o["x"]), f"arg{self._name}", o)

    _write_min = _write_max

    def _write_maximum(self, o: Operands) -> str:
        return self._fill(f"np.{self._name[:3]}imum({{x}}, {{other}})", o)

    _write_minimum = _write_maximum

    def _root(self, square: str) -> str:
        return f"np.sqrt({square})"

    def _magnitude(self, name: str) -> str:
        return f"np.abs({name})"

    def _at_least(self, text: str, bound: float) -> str:
        return f"np.maximum({text}, {bound!r})"

    def _write_var(self, o: Operands) -> str:
        lost = int(o["unbiased"]) if "unbiased" in o else 1 if o["correction"] is None else o["correction"]
        variance = self._reduced(self.text(o["x"]), "var", o, *[f"ddof={lost}"] * bool(lost))
        return self._root(variance) if operator_of(self._node) == "std" else variance

    def _write_linalg_vector_norm(self, o: Operands) -> str:
        self._require(o["ord"] >= 1)
        if o["ord"] == math.inf:
            return self._reduced(self._write_abs(o), "max", o)
        if o["ord"] not in (1, 2):
            total = self.let("total", self._reduced(f"({self._write_abs(o)}) ** {o['ord']!r}", "sum", o))
            return f"np.where({total} == 0, 0, {total} ** {1 / o['ord']!r})"
        if o["ord"] == 1:
            return self._reduced(self._write_abs(o), "sum", o)
        return self._root(self._reduced(self._fill("{x} * {x}", o), "sum", o))

    def _write_norm(self, o: Operands) -> str:
        return self._write_linalg_vector_norm(o | {"ord": 2 if o["p"] is None else o["p"]})

    def _write_linalg_norm(self, o: Operands) -> str:
        """Of a vector, or else Frobenius's."""
        is_vector = len(o["dim"] or range(o["x"].meta["val"].ndim)) == 1
        self._require(is_vector or o["ord"] in (None, "fro"))
        return self._write_linalg_vector_norm(o | {"ord": 2 if o["ord"] in (None, "fro") else o["ord"]})


def over(dim: int | list[int] | None, keep: bool = True, *options: str) -> str:
    """The arguments of a NumPy reduction."""
    axes = [dim] if isinstance(dim, int) else dim or []
    axis = [f"axis={axes[0] if len(axes) == 1 else tuple(axes)}"] if axes else []
    return ", ".join([*axis, *options, *["keepdims=True"] * keep])


def covers(code: type[NumpyCode], operator: str) -> bool:
    """Whether it writes some form of the operator."""
    name = _ALIASES.get(operator, operator)
    return hasattr(code, f"_write_{name}") or name in code.formulas or name in OPERATORS
