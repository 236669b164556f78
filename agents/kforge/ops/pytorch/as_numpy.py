"""Writes a module's graph as the NumPy that the built-in Coder traces, for the operators that it covers."""

import string
from collections.abc import Callable
from typing import Any

import torch

from kforge.ops.pytorch.capture import Node, operands_of, operator_of
from kforge.ops.pytorch.code import OPERATORS, Code, Text
from kforge.ops.pytorch.errors import Unreadable
from kforge_toolchain.dialect.wide import Tensor

_SAME_NAME = "abs exp expm1 log log1p log2 sqrt square sign sin cos tanh floor ceil logical_not zeros_like ones_like"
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
    "celu": "np.where({x} > 0, {x}, {alpha} * np.expm1(np.minimum({x}, 0) / {alpha}))",
    "selu": "1.0507009873554805 * np.where({x} > 0, {x}, 1.6732632423543772 * np.expm1(np.minimum({x}, 0)))",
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
    "embedding": "{weight}[{indices}]",
    "mm": "{x} @ {mat2}",
    "bmm": "{x} @ {mat2}",
    "mv": "{x} @ {vec}",
    "t": "{x}.T",
    "numpy_T": "{x}.T",
    "mT": "{x}.swapaxes(-1, -2)",
    "transpose": "{x}.swapaxes({dim0}, {dim1})",
    "permute": "{x}.transpose({dims})",
    "cat": "np.concatenate({tensors}, axis={dim})",
    "ones": "np.ones({size})",
    "zeros": "np.zeros({size})",
    "full": "np.full({size}, {fill_value})",
    "scalar_tensor": "{s}",
}
_GELUS = {
    "none": "0.5 * {x} * (1 + erf({x} / np.sqrt(2)))",
    "tanh": "0.5 * {x} * (1 + np.tanh(np.sqrt(2 / np.pi) * ({x} + 0.044715 * {x} ** 3)))",
}
_LOSSES = ("", ".mean()", ".sum()")  # by their `reduction`
_ALIASES = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub", "clip": "clamp"}
_ALIASES |= dict.fromkeys("view _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as".split(), "reshape")
_ALIASES |= {"expand_as": "expand", "type_as": "to", "_to_copy": "to", "split": "chunk", "split_with_sizes": "chunk"}
_ALIASES |= {"select": "slice", "concat": "cat", "amax": "max", "amin": "min", "std": "var"}

Operands = dict[str, Any]


class NumpyCode(Code):
    """A method `_write_NAME` takes the operator NAME. What it overlooks is found by the check against the module."""

    def call(self, node: Node) -> Text:
        name, operands = operator_of(node), operands_of(node)
        name = name if name.endswith("__") else name.removesuffix("_")
        name = _ALIASES.get(name, name)
        self._node, self._name = node, name
        rule: Callable[[Operands], Text] | None = getattr(self, f"_write_{name}", None)
        if rule:
            return rule(operands)
        if name in _FORMULAS:
            self._require(operands.get("dtype") in (None, torch.float32, torch.float16, torch.bfloat16))
            return self._fill(_FORMULAS[name], operands)
        self._require(name in OPERATORS and not operands.get("rounding_mode"))
        scale = "{alpha} * " * (operands.get("alpha", 1) != 1)
        return self._fill(f"{{x}} {OPERATORS[name]} {scale}{{other}}", operands)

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

    def _write_linear(self, o: Operands) -> str:
        return self._fill("{x} @ {weight}.T" + " + {bias}" * (o["bias"] is not None), o)

    def _write_addmm(self, o: Operands) -> str:
        self._require(o["alpha"] == o["beta"] == 1)
        return self._fill("{mat1} @ {mat2} + {x}", o)

    def _write_einsum(self, o: Operands) -> str:
        return f"np.einsum({o['equation'].replace(' ', '')!r}, {', '.join(map(self.text, o['tensors']))})"

    def _write_rsub(self, o: Operands) -> str:
        self._require(o["alpha"] == 1)
        return self._fill("{other} - {x}", o)

    def _write_gelu(self, o: Operands) -> str:
        return self._fill(_GELUS[o["approximate"]], o)

    def _write_elu(self, o: Operands) -> str:
        self._require(o["scale"] == o["input_scale"] == 1)
        return self._fill(
            f"np.where({{x}} > 0, {{x}}, {'{alpha} * ' * (o['alpha'] != 1)}np.expm1(np.minimum({{x}}, 0)))", o
        )

    def _write_prelu(self, o: Operands) -> str:
        x = self.named(o["x"])
        return f"np.where({x} > 0, {x}, {self._by_channel(o['weight'], o['x'])} * {x})"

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
        if before == after or (before.is_floating_point and after.is_floating_point):
            return self.text(o["x"])
        self._require(after.is_floating_point or after == torch.bool)
        return self.text(o["x"]) + (" != 0" if after == torch.bool else ".astype(np.float64)")

    def _write_arange(self, o: Operands) -> str:
        return f"np.arange({', '.join(map(self.text, self._node.args))})"

    def _write_reshape(self, o: Operands) -> str:
        return f"{self.text(o['x'])}.reshape({', '.join(self.axes.shape(self._node)) or '()'})"

    def _write_expand(self, o: Operands) -> str:
        return f"np.broadcast_to({self.text(o['x'])}, [{', '.join(self.axes.shape(self._node))}])"

    def _write_slice(self, o: Operands) -> str:
        return self.subscript(self._node)

    def _write_chunk(self, o: Operands) -> Text:
        self.named(o["x"])
        sizes = [part.shape[o["dim"]] for part in self._node.meta["val"]]
        cuts = ["", *(self.axes.formula(sum(sizes[:count])) for count in range(1, len(sizes))), ""]
        return [self.indexed(o["x"], o["dim"], f"{cuts[at]}:{cuts[at + 1]}") for at in range(len(sizes))]

    def _reduced(self, text: str, function: str, o: Operands, *options: str) -> str:
        return f"({text}).{function}({_over(o.get('dim'), o.get('keepdim', False), *options)})"

    def _write_sum(self, o: Operands) -> str:
        return self._reduced(self.text(o["x"]), self._name, o)

    _write_mean = _write_prod = _write_sum

    def _write_max(self, o: Operands) -> Text:
        if "other" in o:
            return self._write_maximum(o)
        values = self._write_sum(o)
        return [values] if isinstance(self._node.meta["val"], tuple | list) else values

    _write_min = _write_max

    def _write_maximum(self, o: Operands) -> str:
        return self._fill(self._extreme(), o)

    _write_minimum = _write_maximum

    def _extreme(self) -> str:
        return f"np.{self._name[:3]}imum({{x}}, {{other}})"

    def _root(self, square: str) -> str:
        return f"np.sqrt({square})"

    def _write_var(self, o: Operands) -> str:
        lost = int(o["unbiased"]) if "unbiased" in o else 1 if o["correction"] is None else o["correction"]
        variance = self._reduced(self.text(o["x"]), "var", o, *[f"ddof={lost}"] * bool(lost))
        return self._root(variance) if operator_of(self._node) == "std" else variance

    def _write_linalg_vector_norm(self, o: Operands) -> str:
        self._require(o["ord"] in (1, 2))
        if o["ord"] == 1:
            return self._reduced(self._fill("np.abs({x})", o), "sum", o)
        return self._root(self._reduced(self._fill("{x} * {x}", o), "sum", o))

    def _softmax(self, x: str, dim: int) -> str:
        e = self.let("e", f"np.exp({x} - {x}.max({_over(dim)}))")
        return f"{e} / {e}.sum({_over(dim)})"

    def _write_softmax(self, o: Operands) -> str:
        return self._softmax(self.named(o["x"]), o["dim"])

    def _write_log_softmax(self, o: Operands) -> str:
        x = self.named(o["x"])
        shifted = self.let("shifted", f"{x} - {x}.max({_over(o['dim'])})")
        return f"{shifted} - np.log(np.exp({shifted}).sum({_over(o['dim'])}))"

    def _write_logsumexp(self, o: Operands) -> str:
        x = self.named(o["x"])
        peak = self.let("peak", f"{x}.max({_over(o['dim'])})")
        kept = f"{peak} + np.log(np.exp({x} - {peak}).sum({_over(o['dim'])}))"
        return kept if o["keepdim"] else f"({kept}).reshape({', '.join(self.axes.shape(self._node)) or '()'})"

    def _write_rms_norm(self, o: Operands) -> str:
        self._require(o["eps"] is not None)
        x, over = self.named(o["x"]), _over(list(range(-len(o["normalized_shape"]), 0)))
        rstd = self.let("rstd", f"1 / np.sqrt(({x} * {x}).mean({over}) + {self.text(o['eps'])})")
        return self._affine(f"{x} * {rstd}", o, self.text)

    def _write_layer_norm(self, o: Operands) -> str:
        axes = list(range(-len(o["normalized_shape"]), 0))
        return self._affine(self._normalized(self.named(o["x"]), axes, o), o, self.text)

    def _write_batch_norm(self, o: Operands) -> str:
        def by_channel(vector: Node) -> str:
            return self._by_channel(vector, o["x"])

        if o["training"]:
            normalized = self._normalized(self.named(o["x"]), [0, *range(2, o["x"].meta["val"].ndim)], o)
        else:
            mean, variance = by_channel(o["running_mean"]), by_channel(o["running_var"])
            normalized = f"({self.text(o['x'])} - {mean}) / np.sqrt({variance} + {self.text(o['eps'])})"
        return self._affine(normalized, o, by_channel)

    def _write_group_norm(self, o: Operands) -> str:
        (rows, channels, *rest), count = self.axes.shape(o["x"]), o["num_groups"]
        each = self.axes.formula(o["x"].meta["val"].shape[1] // count)
        groups = self.let("groups", f"{self.text(o['x'])}.reshape({', '.join([rows, str(count), each, *rest])})")
        normalized = self._normalized(groups, list(range(2, len(rest) + 3)), o)
        text = f"({normalized}).reshape({', '.join([rows, channels, *rest])})"
        return self._affine(text, o, lambda vector: self._by_channel(vector, o["x"]))

    def _normalized(self, x: str, axes: list[int], o: Operands) -> str:
        centered = self.let("centered", f"{x} - {x}.mean({_over(axes)})")
        rstd = self.let("rstd", f"1 / np.sqrt(({centered} * {centered}).mean({_over(axes)}) + {self.text(o['eps'])})")
        return f"{centered} * {rstd}"

    def _affine(self, text: str, o: Operands, spell: Callable[[Node], str]) -> str:
        parts = (("*", o["weight"]), ("+", o.get("bias")))
        return text + "".join(f" {sign} {spell(vector)}" for sign, vector in parts if vector is not None)

    def _by_channel(self, vector: Node, x: Node) -> str:
        trailing: int = x.meta["val"].ndim - 2
        return self.text(vector) + f"[:{', None' * trailing}]" * (trailing > 0)

    def _write_scaled_dot_product_attention(self, o: Operands) -> str:
        self._require(o["attn_mask"] is None and not o.get("enable_gqa"))
        (*_, rows, depth), columns = self.axes.shape(o["query"]), self.axes.shape(o["key"])[-2]
        scale = f"/ np.sqrt({depth})" if o["scale"] is None else "* {scale}"
        scores = self._fill("{query} @ {key}.swapaxes(-1, -2) " + scale, o)
        if o["is_causal"]:
            scores = f"np.where(np.arange({rows})[:, None] >= np.arange({columns}), {scores}, -np.inf)"
        return f"{self.let('weights', self._softmax(self.let('scores', scores), -1))} @ {self.text(o['value'])}"

    def _write_mse_loss(self, o: Operands) -> str:
        return self._fill("(({x} - {target}) ** 2)" + _LOSSES[o["reduction"]], o)

    def _write_cross_entropy_loss(self, o: Operands) -> str:
        (rows, *classes), labelled = self.axes.shape(o["x"]), not o["target"].meta["val"].is_floating_point()
        self._require(len(classes) == 1 and labelled and o["weight"] is None and not o["label_smoothing"])
        self._require(o["ignore_index"] < 0)
        logs = self.let("log_softmax", self._write_log_softmax(o | {"dim": 1}))
        return f"-{logs}[np.arange({rows}), {self.text(o['target'])}]{_LOSSES[o['reduction']]}"


def _over(dim: int | list[int] | None, keep: bool = True, *options: str) -> str:
    """The arguments of a NumPy reduction."""
    axes = [dim] if isinstance(dim, int) else dim or []
    axis = [f"axis={axes[0] if len(axes) == 1 else tuple(axes)}"] if axes else []
    return ", ".join([*axis, *options, *["keepdims=True"] * keep])
