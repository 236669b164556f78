"""Writes a module's graph as PyTorch statements: every task's peer, and the reference where NumPy will not do."""

import inspect

import torch

from kforge.compiler.frontend.torch.capture import Node, operands_of, operator_of, shares_memory
from kforge.compiler.frontend.torch.code import OPERATORS, Code
from kforge.compiler.frontend.torch.roundings import NARROW_INTEGERS
from kforge_toolchain.dialect.wide import Tensor

# Functions of torch.nn.functional that are written in Python, and take the operator's operands in its order.
_FUNCTIONAL = ("leaky_relu", "hardtanh", "pad", "glu", "rms_norm")


class AtenCode(Code):
    """Calls each operator by its full name, which is right for any."""

    def call(self, node: Node) -> str:
        if operator_of(node) == "to" and shares_memory(node, node.args[0]):  # in float64 it would make a copy
            return self.text(node.args[0])
        return f"torch.ops.{node.target}({', '.join(self._operands(node))})"

    def constant(self, values: Tensor) -> str:
        made = "torch.tensor(" if values.ndim else "torch.full((), "
        return f"{made}{self.numbers(values)}, dtype={values.dtype}, device={self._device})"

    def nonfinite(self, word: str) -> str:
        return f"torch.{word}"

    def begin(self) -> None:
        """A reference is given all integers as int64, and must leave its inputs as they are."""
        for node, given in self.program.inputs.items():
            if given.dtype in NARROW_INTEGERS:
                self._assign(given.name, f"{given.name}.to({given.dtype})")
            if node in self.program.overwritten:
                self._texts[node] = self._assign(given.name, f"{self.text(node)}.clone()")

    def _operands(self, node: Node) -> list[str]:
        def text(value: object) -> str:
            return self._device if isinstance(value, torch.device) else self.text(value)

        named = {name: value for name, value in node.kwargs.items() if name not in ("pin_memory", "layout")}
        return [*map(text, node.args), *(f"{name}={text(value)}" for name, value in named.items())]

    @property
    def _device(self) -> str:
        return f"{next(iter(self.program.inputs.values())).name}.device"


class PytorchCode(AtenCode):
    """Calls them as people do, where it can."""

    def call(self, node: Node) -> str:
        name, operands, x = operator_of(node), self._operands(node), operands_of(node)["x"]
        if name in ("slice", "select"):
            return self.subscript(node)
        if name == "to":
            dtype = node.meta["val"].dtype
            if dtype != x.meta["val"].dtype:
                return f"{self.text(x)}.to({dtype})"
            return self.text(x) + ".clone()" * (self.program.mutates and not shares_memory(node, x))
        if name in ("lift_fresh_copy", "alias") or (name == "detach_" and operator_of(x) == "lift_fresh_copy"):
            return self.text(x)
        if node.target is torch.ops.aten.view.default:  # an operator's strides in float64 may not be the traced ones
            name = "reshape"
        if name in OPERATORS and len(operands) == 2 and not node.kwargs:
            return f" {OPERATORS[name]} ".join(operands)
        if name == "rsub" and len(operands) == 2:
            return f"{operands[1]} - {operands[0]}"
        if name.startswith("linalg_"):
            return f"torch.linalg.{name.removeprefix('linalg_')}({', '.join(operands)})"
        functional = getattr(torch.nn.functional, name, None)
        if inspect.isbuiltin(functional) or name in _FUNCTIONAL or (functional and len(operands) == 1):
            return f"F.{name}({', '.join(operands)})"
        if inspect.isbuiltin(getattr(torch, name, None)):
            return f"torch.{name}({', '.join(operands)})"
        if callable(getattr(torch.Tensor, name, None)) and isinstance(x, torch.fx.Node):
            return f"{operands[0]}.{name}({', '.join(operands[1:])})"
        return super().call(node)
