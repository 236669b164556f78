"""NumPy for a task whose backward pass will be derived from it. It keeps autograd's rules at ties, zero and NaN."""

import math

import torch

from kforge.compiler.frontend.torch.as_numpy import Operands, over
from kforge.compiler.frontend.torch.capture import Node, operands_of, operator_of, shares_memory, targets_of
from kforge.compiler.frontend.torch.code import Text
from kforge.compiler.frontend.torch.errors import Unreadable
from kforge.compiler.frontend.torch.layers import LayerCode
from kforge.compiler.frontend.torch.stabilizers import is_stabilizer

# Each branch has the derivative that autograd gives there. NaN fails every comparison, and so takes the last.
_BRANCHES = {
    "relu6": "np.where({x} <= 0, 0, np.where({x} >= 6, 6, {x}))",
    "hardtanh": "np.where({x} <= {min_val}, {min_val}, np.where({x} >= {max_val}, {max_val}, {x}))",
    "hardsigmoid": "np.where({x} <= -3, 0, np.where({x} < 3, ({x} + 3) / 6, np.where({x} >= 3, 1, np.nan)))",
    "hardswish": "np.where({x} <= -3, 0, np.where({x} < 3, {x} * ({x} + 3) / 6, {x}))",
}
_SIGNS = {"max": (">", "<"), "min": ("<", ">")}


class GradientCode(LayerCode):
    formulas = LayerCode.formulas | _BRANCHES

    def call(self, node: Node) -> Text:
        """A small draw may miss where these change a gradient, so they are refused by name."""
        name, o = operator_of(node), operands_of(node)
        if name in ("detach", "detach_") and self._moves(o["x"]) and not is_stabilizer(node):
            raise Unreadable("`detach` stops a gradient")
        if name == "embedding" and (o["padding_idx"] >= 0 or o["scale_grad_by_freq"]):
            raise Unreadable("`padding_idx` or `scale_grad_by_freq` changes an embedding's gradient")
        return super().call(node)

    def _moves(self, value: object) -> bool:
        """Whether it is a tensor that a gradient may pass through."""
        seen, waiting = set(), [value]
        writes = list(filter(targets_of, self.program.steps))
        while waiting:
            node: Node = waiting.pop()
            if not isinstance(node, torch.fx.Node) or node in seen:
                continue
            seen.add(node)
            if node in self.program.inputs and self.program.inputs[node].learns:
                return True
            made = node.meta.get("val")
            if isinstance(made, tuple | list) or (isinstance(made, torch.Tensor) and made.is_floating_point()):
                waiting += [*node.all_input_nodes, *(each for each in writes if shares_memory(each, node))]
        return False

    def _write_abs(self, o: Operands) -> str:
        """Its derivative is 0 at NaN too."""
        if not self._moves(o["x"]):
            return super()._write_abs(o)
        return self._magnitude(self.named(o["x"]))

    def _write_pow(self, o: Operands) -> str:
        """At a base of 0 the exponent has no gradient, and its logarithm must not be taken."""
        self._require(isinstance(o["x"], torch.fx.Node) or o["x"] != 0)
        if not (isinstance(o["x"], torch.fx.Node) and _is_tensor(o["exponent"])) or not self._moves(self._node):
            return self._fill("{x} ** {exponent}", o)
        at_zero = "np.where({exponent} > 1, 0, np.where({exponent} == 1, {x}, np.sqrt({x})))"
        general = f"np.where(({{x}} == 0) & ({{exponent}} > 0), {at_zero}, {{x}} ** {{exponent}})"
        return self._fill(f"np.where(({{x}} == 0) & ({{exponent}} == 0), 1, {general})", o)

    def _write_clamp(self, o: Operands) -> str:
        """A value on a bound passes its gradient on, and NaN does not."""
        x, low, high = o["x"], o.get("min"), o.get("max")
        if not self._moves(self._node):
            return super()._write_clamp({"x": x, "min": low, "max": high})
        if low is not None and high is not None:  # where they cross, autograd has rules of its own
            self._require(isinstance(low, int | float) and isinstance(high, int | float) and low <= high)
        bounds = [(sign, bound) for sign, bound in ((">", low), ("<", high)) if bound is not None]
        self.named(x)
        outside = "np.nan"
        for sign, bound in bounds:
            beyond = f"{self.text(x)} {'<' if sign == '>' else '>'} {self.named(bound)}"
            outside = f"np.where({beyond}, {self.text(bound)}, {outside})"
        inside = " & ".join(f"({self._compared(x, f'{sign}=', bound)})" for sign, bound in bounds)
        return f"np.where({inside}, {self.text(x)}, {outside})"

    _write_clamp_min = _write_clamp_max = _write_clamp

    def _write_maximum(self, o: Operands) -> str:
        """Operands that tie get half each. Beside NaN each gets all."""
        if not self._moves(self._node):
            return super()._write_maximum(o)
        wins, loses = _SIGNS[self._name[:3]]
        self.named(o["x"])
        self.named(o["other"])
        share = self.let("share", self._fill("np.where({x} == {other}, 0.5, 1.0)", o))
        parts = (
            f"np.where({{x}} {sign} {{other}}, 0, {share} * {{{own}}})" for sign, own in ((loses, "x"), (wins, "other"))
        )
        return self._fill(" + ".join(parts), o)

    _write_minimum = _write_maximum

    def _write_max(self, o: Operands) -> Text:
        """`amax` shares the gradient among ties, as the derived pass does. `max(dim)` gives it all to the first."""
        node = self._node
        if "other" in o or not self._moves(node) or is_stabilizer(node):
            return super()._write_max(o)
        if operator_of(node) in ("amax", "amin"):
            return self._shared(o)
        x, dim = self.named(o["x"]), o.get("dim")
        if dim is None:  # NaNs share it among themselves
            peak = self._shared(o)
            return f"np.where(np.isnan({peak}), np.where(np.isnan({x}), {x}, 0).sum() / np.isnan({x}).sum(), {peak})"
        # It gets no name, or it could be saved, and then equal none of the values that are computed again.
        peak = f"{x}.{self._name}({over(dim)})"
        shape = self.axes.shape(o["x"])
        self._require(shape)
        size, after = shape[dim], len(shape) - 1 - dim % len(shape)
        place = self.let("place", f"np.arange({size})" + f"[:{', None' * after}]" * bool(after))
        first = self.let("first", f"np.where(({x} == {peak}) | np.isnan({x}), {place}, {size}).min({over(dim)})")
        return [self._reduced(f"np.where({place} == {first}, {x}, 0)", "sum", o), self._indices(o)]

    _write_min = _write_max

    def _shared(self, o: Operands) -> str:
        """Several axes become one. Else they are reduced in turn, and rows with fewer ties would give each more."""
        shape, x = self.axes.shape(o["x"]), self.text(o["x"])
        axes = sorted({each % len(shape) for each in o.get("dim") or range(len(shape))}) if shape else []
        # The derived pass leaves out a maximum's gradient if its trials miss none, and they may never reach this one.
        formula = "(-(-{}).min({}))" if self._name == "max" else "{}.min({})"
        if len(axes) < 2:
            return formula.format(x, over(o.get("dim"), o.get("keepdim", False)))
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        x += f".transpose({kept + axes})" * (kept + axes != sorted(kept + axes))
        sizes = [*(shape[axis] for axis in kept), " * ".join(f"({shape[axis]})" for axis in axes)]
        peak = formula.format(f"{x}.reshape({', '.join(sizes)})", "axis=-1")
        return f"{peak}.reshape({', '.join(self.axes.shape(self._node))})" if o.get("keepdim") else peak

    def _write_atan2(self, o: Operands) -> str:
        """At the origin it has no gradient, and the signs of the zeros give its value."""
        at_origin = "np.where(1 / {other} < 0, np.where(1 / {x} < 0, -np.pi, np.pi), 0)"
        return self._fill(f"np.where(({{x}} == 0) & ({{other}} == 0), {at_origin}, np.arctan2({{x}}, {{other}}))", o)

    def _magnitude(self, name: str) -> str:
        return f"np.where({name} > 0, {name}, np.where({name} < 0, -{name}, np.where({name} == 0, 0, np.nan)))"

    def _at_least(self, text: str, bound: float) -> str:
        name = self.let("unclamped", text)
        return f"np.where({name} >= {bound!r}, {name}, np.where({name} < {bound!r}, {bound!r}, np.nan))"

    def _write_binary_cross_entropy(self, o: Operands) -> str:
        """At 0 and 1 autograd gives 1e12 and not the derivative, which only a sigmoid's slope there hides."""
        source = o["x"]
        while source.op == "call_function" and getattr(source.target, "is_view", False):
            source = source.args[0]
        self._require(not self._moves(source) or operator_of(source) == "sigmoid")
        return super()._write_binary_cross_entropy(o)

    def _adaptive(self, x: Node, function: str) -> str:
        """An adaptive max pool gives its gradient to the first of several maxima, and `max` shares it."""
        self._require(function == "mean" or not self._moves(x))
        return super()._adaptive(x, function)

    def _write_linalg_vector_norm(self, o: Operands) -> str:
        self._require(o["ord"] != math.inf or not self._moves(self._node))  # it may pass for a softmax's maximum
        return super()._write_linalg_vector_norm(o)

    def _root(self, square: str) -> str:
        """A row of zeros, as padding is, has the gradient 0."""
        square = self.let("square", square)
        return f"np.where({square} == 0, 0, np.sqrt({square}))"


def _is_tensor(value: Node) -> bool:
    return isinstance(value, torch.fx.Node) and isinstance(value.meta.get("val"), torch.Tensor)
