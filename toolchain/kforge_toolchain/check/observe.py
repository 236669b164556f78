"""Runs a reference with an observer on each of its operations.

The reference's text is rewritten, not its arrays wrapped, so it computes with plain NumPy or CuPy as it always would.
"""

import ast
import functools
import importlib
import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kforge_toolchain.task import Sizes, Task
from kforge_toolchain.task.draw import Arrays, widen
from kforge_toolchain.task.reference import ReferenceFailed, run_reference, scope

CONVOLUTIONS = frozenset({"conv", "conv_transpose", "conv_weight"})
PRODUCTS = CONVOLUTIONS | {"matmul", "dot", "inner", "vdot", "vecdot", "tensordot", "einsum"}
_BLANKS = frozenset({"zeros", "ones", "empty", "full"})
_OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.MatMult: "matmul", ast.Pow: "pow"},
    **{ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
}


@dataclass(frozen=True)
class Operation:
    """One call or operator. For a method, `operands` start with its array. Ufunc methods are named like `add.at`.

    Each input first passes through `widen`, and each scalar through `float64`. `site` numbers its place in the text.
    """

    name: str
    function: Callable[..., Any]
    operands: tuple[Any, ...]
    options: Mapping[str, Any]
    in_place: bool = False
    site: int = 0

    def __call__(self) -> Any:
        return self.function(*self.operands, **self.options)

    def on(self, change: Callable[[Any], Any]) -> Any:
        """The same operation on changed copies of its floating-point arrays."""
        operands = [change(value) if is_float(value) else value for value in self.operands]
        options = {key: change(value) if is_float(value) else value for key, value in self.options.items()}
        result = self.function(*operands, **options)
        return operands[0] if result is None else result


Observer = Callable[[Operation], Any]


def is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "ndim") and not isinstance(value, type)


def is_float(value: Any) -> bool:
    return is_array(value) and value.dtype.kind == "f"


def module_of(values: Any) -> Any:
    """NumPy or CuPy. Scalars stay on the host, wherever the tensors are."""
    return np if isinstance(values, np.generic | np.ndarray) else importlib.import_module("cupy")


def to_host(values: Any) -> Any:
    return values.get() if hasattr(values, "get") else values


def anywhere(marks: Any) -> bool:
    """`marks.any()`, by way of `max`, which CuPy can hand to a CUB kernel that it ships built."""
    return bool(marks.view(np.uint8).max())


def evaluate(task: Task, sizes: Sizes, inputs: Arrays, xp: Any, observer: Observer = Operation.__call__) -> Arrays:
    """The outputs, in float64 or int64. `observer` is given each operation on arrays, and returns its result."""

    def call(site: int, function: Callable[..., Any], /, *operands: Any, **options: Any) -> Any:
        name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if is_array(owner):
            function, operands = getattr(type(owner), name), (owner, *operands)
        elif type(owner).__name__ == "ufunc":
            name = f"{owner.__name__}.{name}"  # type: ignore[union-attr]
        name = name.removeprefix("cupy_")
        own = getattr(function, "__globals__", None) is names
        constant = operands and name not in _BLANKS and all(isinstance(value, int | float) for value in operands)
        if own or not (constant or any(map(is_array, (*operands, *options.values())))):
            return function(*operands, **options)
        return observer(Operation(name, function, operands, options, "out" in options, site))

    def operate(site: int, name: str, in_place: bool, left: Any, right: Any) -> Any:
        operation = Operation(name, getattr(operator, "i" * in_place + name), (left, right), {}, in_place, site)
        return observer(operation) if is_array(left) or is_array(right) else operation()

    wide = {name: observer(Operation("widen", widen, (values,), {}, site=-1)) for name, values in inputs.items()}
    names = scope(task, sizes, wide, xp)
    del wide
    names.update({name: observer(Operation("float64", np.float64, (names[name],), {})) for name in task.scalars})
    names.update(_kforge_call=call, _kforge_operate=operate, _kforge_negate=operator.neg)
    try:
        outputs = run_reference(task.model_copy(update={"reference": _rewritten(task.reference)}), names)
    except ReferenceFailed as error:
        raise ReferenceFailed(error.cause) from error  # its line is one of the rewritten text
    finally:
        names.clear()  # `call` and `names` refer to each other, which would keep every intermediate alive
    return {tensor.name: _shaped(xp.asarray(outputs[tensor.name]), tensor.extent(sizes)) for tensor in task.outputs}


def _shaped(values: Any, extent: tuple[int, ...]) -> Any:
    if [n for n in values.shape if n != 1] != [n for n in extent if n != 1]:
        raise ReferenceFailed(f"it gives an output of shape {values.shape} where {extent} is declared")
    return values.astype(np.int64 if values.dtype.kind in "iub" else np.float64, copy=False).reshape(extent)


@functools.lru_cache(maxsize=16)
def _rewritten(reference: str) -> str:
    return ast.unparse(ast.fix_missing_locations(_Rewriter().visit(ast.parse(reference))))


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._sites = (ast.Constant(number) for number in itertools.count(1))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.USub) or isinstance(node.operand, ast.Constant):
            return node
        return ast.Call(ast.Name("_kforge_call"), [next(self._sites), ast.Name("_kforge_negate"), node.operand], [])

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in {"super", "locals", "globals", "vars", "eval", "exec"}:
            return node  # these look at their caller's frame
        return ast.Call(ast.Name("_kforge_call"), [next(self._sites), node.func, *node.args], node.keywords)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return self._operate(node.op, node.left, node.right) or node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        return (len(node.ops) == 1 and self._operate(node.ops[0], node.left, node.comparators[0])) or node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        value = self._operate(node.op, node.target, node.value, in_place=True)
        return ast.Assign([node.target], value) if value else node

    def _operate(self, op: ast.AST, left: ast.expr, right: ast.expr, in_place: bool = False) -> ast.Call | None:
        if type(op) not in _OPERATORS:
            return None
        arguments = [next(self._sites), ast.Constant(_OPERATORS[type(op)]), ast.Constant(in_place), left, right]
        return ast.Call(ast.Name("_kforge_operate"), arguments, [])
