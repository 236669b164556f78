"""NumPy for one step of a recurrent layer."""

from kforge.compiler.frontend.torch.as_numpy import NumpyCode, Operands
from kforge.compiler.frontend.torch.capture import Node
from kforge.compiler.frontend.torch.code import Text


class CellCode(NumpyCode):
    def _projections(self, o: Operands, hidden: Node) -> list[str]:
        """Of the input, and of the hidden state."""
        sides = ((o["x"], "ih"), (hidden, "hh"))
        return [self._write_linear({"x": x, "weight": o[f"w_{side}"], "bias": o[f"b_{side}"]}) for x, side in sides]

    def _gates(self, text: str, count: int, hidden: Node) -> list[str]:
        gates, width = self.let("gates", text), self.axes.shape(hidden)[-1]
        return [f"{gates}[:, {at} * ({width}):{at + 1} * ({width})]" for at in range(count)]

    def _write_rnn_tanh_cell(self, o: Operands) -> str:
        return f"np.tanh({' + '.join(self._projections(o, o['hx']))})"

    def _write_rnn_relu_cell(self, o: Operands) -> str:
        return f"np.maximum({' + '.join(self._projections(o, o['hx']))}, 0)"

    def _write_gru_cell(self, o: Operands) -> str:
        hidden = self.named(o["hx"])
        given, held = (self._gates(each, 3, o["hx"]) for each in self._projections(o, o["hx"]))
        reset, update = (_sigmoid(f"{given[at]} + {held[at]}") for at in (0, 1))
        new = self.let("new", f"np.tanh({given[2]} + {reset} * {held[2]})")
        return f"({hidden} - {new}) * {update} + {new}"

    def _write_lstm_cell(self, o: Operands) -> Text:
        hidden, cell = o["hx"]
        enter, forget, new, leave = self._gates(" + ".join(self._projections(o, hidden)), 4, hidden)
        state = self.let("cell", f"{_sigmoid(forget)} * {self.text(cell)} + {_sigmoid(enter)} * np.tanh({new})")
        return [f"{_sigmoid(leave)} * np.tanh({state})", state]


def _sigmoid(text: str) -> str:
    return "(" + NumpyCode.formulas["sigmoid"].format(x=f"({text})") + ")"
