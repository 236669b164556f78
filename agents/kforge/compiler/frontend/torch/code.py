"""What both printers share: a graph as Python statements, under the names of the module's layers."""

import ast
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kforge.compiler.frontend.torch.axes import Axes
from kforge.compiler.frontend.torch.capture import Node, Program, is_aten, layer_of, operands_of, operator_of
from kforge.compiler.frontend.torch.errors import Unreadable
from kforge.compiler.frontend.torch.names import Names
from kforge_toolchain.dialect.wide import Tensor

Text = str | list[str]  # an operator with several results has a list

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "pow": "**", "matmul": "@"}
OPERATORS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "__and__": "&", "__or__": "|"}
_NUMBERS = {"sym_float": "{}", "_sym_sqrt": "{} ** 0.5", "sym_sqrt": "{} ** 0.5", "neg": "-{}"}
GEMMS = ("linear", "matmul", "mm", "bmm", "addmm", "einsum")
_LONGEST_INLINED = 56
_END = 2**62  # a slice that stops here or later has no stop


class Code(ABC):
    """Raises `Unreadable` for an operator that it cannot write."""

    def __init__(self, program: Program, axes: Axes, outputs: Sequence[str]) -> None:
        self.program, self.axes, self._outputs = program, axes, list(zip(outputs, program.results, strict=True))
        self._names = Names(*(each.name for each in program.inputs.values()), *axes.sizes, *outputs)
        self._lines: list[str] = []
        self._texts: dict[Node, Text] = {}

    @abstractmethod
    def call(self, node: Node) -> Text:
        """One of PyTorch's operators."""

    @abstractmethod
    def constant(self, values: Tensor) -> str: ...

    @abstractmethod
    def nonfinite(self, word: str) -> str:
        """`inf` or `nan`."""

    @abstractmethod
    def begin(self) -> None:
        """What comes before the first operator."""

    def write(self) -> str:
        program = self.program
        self._texts |= {node: given.name for node, given in program.inputs.items()}
        self.begin()
        self._texts |= {node: self.constant(values) for node, values in program.constants.items()}
        for node in program.steps:
            text = self._texts[node] = self._step(node)
            output = next((name for name, result in self._outputs if result is node), None)
            if isinstance(text, str) and output:
                self._texts[node] = self._assign(output, text)
            elif isinstance(text, str) and not text.isidentifier() and not self._is_inlined(node, text):
                self._texts[node] = self.let(self._label(node), text)
        for name, result in self._outputs:
            if self._texts[result] != name:
                self._assign(name, self.text(result))
        return "\n".join(self._lines) + "\n"

    def let(self, name: str, text: str) -> str:
        return self._assign(self._names.fresh(name), text)

    def named(self, value: Any) -> str:
        """For an operand that is written more than once."""
        if isinstance(value, torch.fx.Node) and not self.text(value).strip("()").isidentifier():
            self._texts[value] = self.let(self._label(value), self.text(value))
        return self.text(value)

    def text(self, value: Any) -> str:
        """Any operand, in parentheses."""
        if isinstance(value, torch.fx.Node):
            size = value.meta.get("val")
            return f"({self.axes.formula(size) if isinstance(size, torch.SymInt) else self._texts[value]})"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.text, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f"({'-' * (value < 0)}{self.nonfinite(repr(abs(value)))})"
        if not isinstance(value, bool | int | float | str | None | torch.dtype | torch.memory_format | torch.layout):
            raise Unreadable(f"one of its operators takes a {type(value).__name__}")
        return f"({value!r})"

    def numbers(self, values: Tensor) -> str:
        """A float32 by the fewest digits that give it back."""
        if values.ndim:
            return f"[{', '.join(map(self.numbers, values))}]"
        return self.text(float(str(np.float32(values.item()))) if values.dtype == torch.float32 else values.item())

    def indexed(self, x: Node, axis: int, index: str) -> str:
        return f"{self.text(x)}[{':, ' * (axis % x.meta['val'].ndim)}{index}]"

    def subscript(self, node: Node) -> str:
        """`slice` and `select`, which both languages write alike."""
        operands = operands_of(node)
        if operator_of(node) == "select":
            return self.indexed(operands["x"], operands["dim"], self.text(operands["index"]))
        start, end, step = (operands[each] for each in ("start", "end", "step"))
        parts = [start or None, None if isinstance(end, int) and end >= _END else end, *[step] * (step != 1)]
        index = ":".join("" if each is None else self.text(each) for each in parts)
        return self.text(operands["x"]) if index == ":" else self.indexed(operands["x"], operands["dim"], index)

    def _step(self, node: Node) -> Text:
        name = operator_of(node)
        if isinstance(node.meta.get("val"), torch.SymInt):
            return self.axes.formula(node.meta["val"])
        if is_aten(node):
            text = self.call(node)
            return _tidy(text) if isinstance(text, str) else text
        if name == "getitem":
            whole, index = self._texts[node.args[0]], node.args[1]
            if isinstance(whole, list) and index >= len(whole):
                raise Unreadable(f"the indices of `{operator_of(node.args[0])}` are not covered")
            return _tidy(whole[index] if isinstance(whole, list) else f"({whole})[{index}]")
        if name not in OPERATORS and name not in _NUMBERS:
            raise Unreadable(f"its `forward` calls `{name}` on a size")
        return _tidy(_NUMBERS.get(name, f"{{}} {OPERATORS.get(name)} {{}}").format(*map(self.text, node.args)))

    def _assign(self, name: str, text: str) -> str:
        self._lines.append(f"{name} = {_tidy(text)}")
        return name

    def _is_inlined(self, node: Node, text: str) -> bool:
        """Numbers and short steps are. A layer's result and the operand of a GEMM have a name."""
        if isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat):
            return True
        if len(node.users) != 1 or len(text) > _LONGEST_INLINED or self.program.mutates or self._ends_layer(node):
            return False
        is_view = is_aten(node) and node.target.is_view
        return is_view or not {operator_of(node), operator_of(next(iter(node.users)))} & set(GEMMS)

    def _ends_layer(self, node: Node) -> bool:
        path = layer_of(node)[0]
        return bool(path) and not all(f"{layer_of(user)[0]}.".startswith(f"{path}.") for user in node.users)

    def _label(self, node: Node) -> str:
        if self._ends_layer(node):
            return layer_of(node)[0]
        name = operator_of(node).rstrip("_") if node.op == "call_function" else "given"
        return "part" if name == "getitem" else "h" if name in (*OPERATORS, *GEMMS, "to") else name


def _tidy(text: str) -> str:
    return ast.unparse(ast.parse(text, mode="eval"))
