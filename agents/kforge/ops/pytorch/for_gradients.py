"""NumPy for a task whose backward pass will be derived from it. It keeps autograd's rules at ties and at zero."""

from kforge.ops.pytorch.as_numpy import NumpyCode, Operands
from kforge.ops.pytorch.capture import Node, operands_of, operator_of
from kforge.ops.pytorch.code import Text
from kforge.ops.pytorch.errors import Unreadable

_CLAMPS = {"min": "np.where({x} < {min}, {min}, %s)", "max": "np.where({x} > {max}, {max}, %s)"}


class GradientCode(NumpyCode):
    def call(self, node: Node) -> Text:
        """A small draw may miss where these change a gradient, so they are refused by name."""
        name, o = operator_of(node), operands_of(node)
        if name == "detach" and not _is_maximum(o["x"]):
            raise Unreadable("`detach` stops a gradient")
        if name == "embedding" and (o["padding_idx"] >= 0 or o["scale_grad_by_freq"]):
            raise Unreadable("`padding_idx` or `scale_grad_by_freq` changes an embedding's gradient")
        return super().call(node)

    def _write_clamp(self, o: Operands) -> str:
        """A value on a bound passes its gradient on."""
        formula = "{x}"
        for bound, around in _CLAMPS.items():
            formula = formula if o.get(bound) is None else around % formula
        return self._fill(formula, o)

    _write_clamp_min = _write_clamp_max = _write_clamp

    def _write_maximum(self, o: Operands) -> str:
        """Operands that tie get half each."""
        return self._fill(f"np.where({{x}} == {{other}}, {{x}} / 2 + {{other}} / 2, {self._extreme()})", o)

    _write_minimum = _write_maximum

    def _root(self, square: str) -> str:
        """A row of zeros, as padding is, has the gradient 0."""
        square = self.let("square", square)
        return f"np.where({square} == 0, 0, np.sqrt({square}))"


def _is_maximum(node: Node) -> bool:
    """One that only steadies an exponential has no gradient to stop. Any draw shows if it does more."""
    node = node.args[0] if node.op == "call_function" and operator_of(node) == "getitem" else node
    return node.op == "call_function" and operator_of(node) in ("max", "amax") and "other" not in operands_of(node)
