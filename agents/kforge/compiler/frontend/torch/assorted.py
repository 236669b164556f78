"""NumPy for less common operators that are a line each: shrinkages, blends, diagonals and small products."""

import string

import torch

from kforge.compiler.frontend.torch.as_numpy import NumpyCode, Operands, over
from kforge.compiler.frontend.torch.code import Text

_SAME_NAME = "exp2 log10 tan sinh cosh trunc isnan isinf isfinite"
FORMULAS = {
    **{name: f"np.{name}({{x}})" for name in _SAME_NAME.split()},
    **{f"a{name}": f"np.arc{name}({{x}})" for name in "sin cos tan sinh cosh tanh".split()},
    "atan2": "np.arctan2({x}, {other})",
    "logaddexp": "np.logaddexp({x}, {other})",
    "logical_xor": "np.logical_xor({x}, {other})",
    "hardshrink": "np.where(np.abs({x}) <= {lambd}, 0, {x})",
    "softshrink": "np.where(np.abs({x}) <= {lambd}, 0, {x} - np.sign({x}) * {lambd})",
    "threshold": "np.where({x} <= {threshold}, {value}, {x})",
    "lerp": "{x} + {weight} * ({end} - {x})",
    "addcmul": "{x} + {value} * {tensor1} * {tensor2}",
    "addcdiv": "{x} + {value} * {tensor1} / {tensor2}",
    "frac": "{x} - np.trunc({x})",
    "special_expit": "1 / (1 + np.exp(-{x}))",
    "xlogy": "{x} * np.log(np.where(({x} == 0) & (({other} <= 0) | np.isinf({other})), 1, {other}))",
    "dot": "({x} * {tensor}).sum()",
}


class AssortedCode(NumpyCode):
    def _write_round(self, o: Operands) -> str:
        self._require(not o.get("decimals"))
        return self._fill("np.round({x})", o)

    def _write_remainder(self, o: Operands) -> str:
        self._require(self._node.meta["val"].is_floating_point())
        return self._fill(f"np.{self._name}({{x}}, {{other}})", o)

    _write_fmod = _write_floor_divide = _write_remainder

    def _write_logit(self, o: Operands) -> str:
        self._require(o["eps"] is None)
        return self._fill("np.log({x} / (1 - {x}))", o)

    def _write_rrelu(self, o: Operands) -> str:
        self._require(not o["training"])
        return self._fill(f"np.where({{x}} > 0, {{x}}, {(o['lower'] + o['upper']) / 2!r} * {{x}})", o)

    def _write_alpha_dropout(self, o: Operands) -> str:
        self._require(not (o["train"] and o["p"]))
        return self.text(o["x"])

    def _write_new_zeros(self, o: Operands) -> str:
        self._require(self._node.meta["val"].is_floating_point())
        value = self.text(o["fill_value"]) if "fill_value" in o else int(self._name == "new_ones")
        return f"np.full([{', '.join(self.axes.shape(self._node))}], {value}, np.float64)"

    _write_new_ones = _write_new_full = _write_new_zeros

    def _write_nan_to_num(self, o: Operands) -> str:
        """An intermediate that stays in float32 is replaced where its own type would have overflowed."""
        self._require(self._node.meta["val"].is_floating_point())
        most = torch.finfo(self._node.meta["val"].dtype).max
        defaults = {"nan": 0.0, "posinf": most, "neginf": -most}
        ends = f"np.where({{x}} > {most}, {{posinf}}, np.where({{x}} < {-most}, {{neginf}}, {{x}}))"
        given = {name: each if o[name] is None else o[name] for name, each in defaults.items()}
        return self._fill(f"np.where(np.isnan({{x}}), {{nan}}, {ends})", o | given)

    def _write_one_hot(self, o: Operands) -> str:
        """Only an input's range makes a label that is out of range loud."""
        self._require(o["x"] in self.program.inputs)
        return f"({self.text(o['x'])}[..., None] == np.arange({self.axes.shape(self._node)[-1]})).astype(np.int64)"

    # ---- Reductions and products

    def _write__weight_norm(self, o: Operands) -> str:
        v, rank = self.named(o["v"]), o["v"].meta["val"].ndim
        axes = [axis for axis in range(rank) if axis != o["dim"]]
        self._require(axes and o["dim"] >= -1)
        return f"{v} * ({self.text(o['g'])} / np.sqrt(({v} * {v}).sum({over(axes)})))"

    def _write_nansum(self, o: Operands) -> str:
        return self._reduced(self._fill("np.where(np.isnan({x}), 0, {x})", o), "sum", o)

    def _write_count_nonzero(self, o: Operands) -> str:
        return self._reduced(self._fill("{x} != 0", o), "sum", o)

    def _write_any(self, o: Operands) -> str:
        self._require(o.get("dim") != [])
        return self._reduced(self.text(o["x"]), self._name, o)

    _write_all = _write_any

    def _write_var_mean(self, o: Operands) -> Text:
        x = self.named(o["x"])
        variance = self._write_var(o)
        return [variance if self._name == "var_mean" else self._root(variance), self._reduced(x, "mean", o)]

    _write_std_mean = _write_var_mean

    def _write_tensordot(self, o: Operands) -> str:
        ranks = [o[each].meta["val"].ndim for each in ("x", "other")]
        left, right = list(string.ascii_letters[: ranks[0]]), list(string.ascii_letters[ranks[0] : sum(ranks)])
        for own, other in zip(o["dims_self"], o["dims_other"], strict=True):
            right[other] = left[own]
        kept = [each for each in left + right if (each in left) != (each in right)]
        return self._fill(f"np.einsum('{''.join(left)},{''.join(right)}->{''.join(kept)}', {{x}}, {{other}})", o)

    def _write_inner(self, o: Operands) -> str:
        self._require(o["x"].meta["val"].ndim and o["other"].meta["val"].ndim)
        return self._write_tensordot(o | {"dims_self": [-1], "dims_other": [-1]})

    def _write_bilinear(self, o: Operands) -> str:
        product = "(np.einsum('...i,oij->...oj', {input1}, {weight}) * {input2}[..., None, :]).sum(axis=-1)"
        return self._fill(product + " + {bias}" * (o["bias"] is not None), o)

    # ---- Diagonals

    def _write_eye(self, o: Operands) -> str:
        self._require(self._node.meta["val"].is_floating_point())
        rows, columns = self.axes.shape(self._node)
        return f"np.where(np.arange({rows})[:, None] == np.arange({columns}), 1.0, 0.0)"

    def _write_diag(self, o: Operands) -> str:
        self._require(o["diagonal"] == 0)
        return self._spread_diagonal(o) if o["x"].meta["val"].ndim == 1 else self._diagonal(o, 0, 1)

    def _write_diag_embed(self, o: Operands) -> str:
        rank = self._node.meta["val"].ndim
        self._require(o["offset"] == 0 and {o["dim1"] % rank, o["dim2"] % rank} == {rank - 2, rank - 1})
        return self._spread_diagonal(o)

    def _write_diagonal(self, o: Operands) -> str:
        self._require(o["offset"] == 0)
        return self._diagonal(o, o["dim1"], o["dim2"])

    def _write_trace(self, o: Operands) -> str:
        return f"{self._diagonal(o, 0, 1)}.sum()"

    def _spread_diagonal(self, o: Operands) -> str:
        self._require(o["x"].meta["val"].is_floating_point())
        places = f"np.arange({self.axes.shape(o['x'])[-1]})"
        return f"np.where({places}[:, None] == {places}, {self.text(o['x'])}[..., None], 0)"

    def _diagonal(self, o: Operands, *dims: int) -> str:
        rank = o["x"].meta["val"].ndim
        pair = [dim % rank for dim in dims]
        order = [axis for axis in range(rank) if axis not in pair] + pair
        one, other = (self.axes.shape(o["x"])[axis] for axis in pair)
        places = f"np.arange({one if one == other else f'min({one}, {other})'})"
        return f"{self.text(o['x'])}{f'.transpose({order})' * (order != sorted(order))}[..., {places}, {places}]"
