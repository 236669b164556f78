"""Turns the symbols of an exported graph into a task's dimensions, and its guards into constraints."""

import contextlib
import math
import random
from collections.abc import Iterator
from typing import Any

import sympy  # type: ignore[import-untyped, import-not-found, unused-ignore]  # it comes with PyTorch
import torch
from torch.utils._sympy.functions import FloorDiv, Mod

from kforge.compiler.frontend.torch.capture import Node, Program, is_aten, operands_of, operator_of
from kforge.compiler.frontend.torch.errors import Unreadable
from kforge.compiler.frontend.torch.names import Names
from kforge_toolchain.task.dims import FormulaError, evaluate, tidy
from kforge_toolchain.task.shapes import MAX_SIZE

Expression = Any

_INFIX = {"Mul": "*", "Pow": "**", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%", "And": "and"}
_REMAINDERS = ("Mod", "PythonMod")
_ROWS = {1: "N", 2: "BI", 3: "BTI"}
_IMAGES = {3: "BCL", 4: "BCHW", 5: "BCDHW"}
_ATTENDING = {"scaled_dot_product_attention", "matmul", "einsum"}
_PROBES = 200
_MOST_STEP = 16


class Axes:
    """`sizes` are the example's. Sizes that the module ties together share a dimension, or a formula over one.

    `doubts` are conditions that held while it was traced, and that may be only PyTorch's own choice of a path.
    """

    def __init__(self, program: Program, names: Names) -> None:
        self._values: dict[Expression, int] = {}
        self._solved: list[tuple[Expression, Expression]] = []
        guards: list[Expression] = []
        for node, given in program.inputs.items():
            for size, value in zip(node.meta["val"].shape, given.shape, strict=True):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._values[size.node.expr] = value
                    guards = guards or [size.node.shape_env.replace(each.expr) for each in size.node.shape_env.guards]
        guards = [part for guard in guards for part in sympy.And.make_args(guard)]
        guards = [guard for guard in guards if guard.free_symbols <= self._values.keys()]
        guards = [part for guard in guards for part in sympy.And.make_args(self._one_case(guard))]
        ties, count = [*_parts(program), *guards], -1
        while count < len(self._solved):  # what one pass finds may let the next solve more
            count = len(self._solved)
            self._tie(ties)
        self._names = self._named(program, names)
        self.sizes = {name: self._values[symbol] for symbol, name in self._names.items()}
        conditions = dict(self._conditions(guards))
        counts = (each for each in map(self._settled, _sample_counts(program)) if each.free_symbols)
        conditions |= {f"{self._text(count)} >= 2": True for count in counts if count.as_coeff_Mul()[0] == 1}
        self.constraints = [text for text, certain in conditions.items() if certain]
        self.doubts = [text for text, certain in conditions.items() if not certain]

    def formula(self, size: Any) -> str:
        return str(size) if isinstance(size, int) else self._text(self._settled(size.node.expr))

    def quotient(self, whole: Any, part: Any) -> str:
        """Of two sizes, where the one divides the other."""
        first, second = (self._settled(_expression(each)) for each in (whole, part))
        exact = sympy.cancel(first / second)
        return self._text(exact if sympy.denom(exact) == 1 else FloorDiv(first, second))

    def shape(self, node: Node) -> list[str]:
        return [self.formula(size) for size in node.meta["val"].shape]

    def _settled(self, expression: Expression) -> Expression:
        for symbol, value in self._solved:
            expression = expression.xreplace({symbol: value})
        return expression

    def _one_case(self, guard: Expression) -> Expression:
        """Of `n == 64 or n % 64 == 0`, the case that the example meets and that leaves the most other sizes."""
        if not isinstance(guard, sympy.Or):
            return guard
        example = self._values
        others = [example | {symbol: factor * example[symbol]} for symbol in guard.free_symbols for factor in (2, 3)]
        cases = sorted((each for each in guard.args if _value(each, example) == sympy.true), key=str)
        return max(cases, key=lambda each: sum(_value(each, at) == sympy.true for at in others), default=guard)

    def _tie(self, guards: list[Expression]) -> None:
        """`n % k == 0` makes `n` the product of `k` and a new symbol. An equation gives its largest from the others."""
        equations = [each for each in guards if isinstance(each, sympy.Eq)]
        remainders = [each.lhs.args for each in equations if each.rhs == 0 and type(each.lhs).__name__ in _REMAINDERS]
        for whole, parts in (each for each in remainders if each[1].is_Integer):
            self._factor(whole, parts)
        for guard in equations:
            self._even_out(self._settled(guard.lhs - guard.rhs))
        for guard in equations:
            left, right = self._settled(guard.lhs), self._settled(guard.rhs)
            if left.is_Mul and right.is_Mul:  # sizes are positive, so common factors cancel
                left, right = sympy.fraction(left / right)
            self._solved += list(self._solutions(left - right))[:1]
        for guard in equations:
            self._solved += self._paired(self._settled(guard.lhs), self._settled(guard.rhs))
        for whole, parts in remainders:
            self._factor(whole, parts)

    def _even_out(self, gap: Expression) -> None:
        """`n // 2 == n - n // 2` is how a graph says that `n` is even."""
        divisors = [each.args[1] for each in gap.atoms(FloorDiv) if each.args[1].is_Integer]
        if len(gap.free_symbols) == 1 and divisors:
            (symbol,), step = gap.free_symbols, sympy.Integer(math.lcm(*map(int, divisors)))
            tried = range(1, 4 * min(int(step), _MOST_STEP) + 1)
            if [n for n in tried if _value(gap, {symbol: n}) == 0] == [step * n for n in (1, 2, 3, 4)]:
                self._factor(symbol, step)

    def _factor(self, whole: Expression, parts: Expression) -> None:
        whole, parts = sympy.fraction(self._settled(whole) / self._settled(parts))
        is_product = all(each.is_Symbol or each.is_Integer for each in sympy.Mul.make_args(parts))
        if whole.is_Symbol and is_product and parts != 1:
            quotient, remainder = divmod(self._values[whole], int(parts.xreplace(self._values)))
            if not remainder:
                part = sympy.Symbol(f"{whole}_part", integer=True, positive=True)
                self._values[part] = quotient
                self._solved.append((whole, parts * part))

    def _paired(self, left: Expression, right: Expression) -> list[tuple[Expression, Expression]]:
        """Two tensors that are flattened to one length, as logits and labels are, keep like axes alike."""
        order = list(self._values)
        left, right = sympy.factor(left), sympy.factor(right)
        if not all(side.is_Mul and all(x.as_coeff_Add()[1].is_Symbol for x in side.args) for side in (left, right)):
            return []
        first, second = (
            sorted(a.free_symbols - b.free_symbols, key=order.index) for a, b in ((left, right), (right, left))
        )
        is_alike = [self._values[each] for each in first] == [self._values[each] for each in second]
        pairs = list(zip(second, first, strict=True)) if is_alike else []
        return pairs if right.xreplace(dict(pairs)) == left else []

    def _solutions(self, gap: Expression) -> Iterator[tuple[Expression, Expression]]:
        """Of `gap == 0`. A sole symbol that cannot be doubled is fixed at the example's size."""
        for symbol in sorted(gap.free_symbols, key=lambda each: (-self._values[each], str(each))):
            yield from ((symbol, rest) for rest in (symbol - gap, symbol + gap) if symbol not in rest.free_symbols)
            value = sympy.Integer(self._values[symbol])
            if gap.free_symbols == {symbol} and gap.xreplace({symbol: 2 * value}) != 0:
                yield symbol, value

    def _named(self, program: Program, names: Names) -> dict[Expression, str]:
        """B, I, H and O as for a multilayer perceptron, B, C, H and W as for images, and B, H, T, S, D as for heads."""

        def symbols(node: Node) -> list[list[Expression]]:
            sizes = (size.node.expr if isinstance(size, torch.SymInt) else None for size in node.meta["val"].shape)
            return [sorted(self._settled(each).free_symbols, key=str) if each is not None else [] for each in sizes]

        first, results = symbols(next(iter(program.inputs))), [symbols(node) for node in program.results]
        images = any("conv" in name or "pool" in name for name in map(operator_of, program.steps))
        letters = (_IMAGES if images else _ROWS).get(len(first)) or "BTUVWXYZ"[: len(first) - 1] + "I"
        if letters.endswith("I") and first[-1:] == results[0][-1:]:
            letters = letters.replace("I", "D")
        wanted: dict[Expression, str] = {}
        query, *others = (symbols(node) for node in program.inputs if node.meta["val"].ndim == len(first))
        if len(query) == 4 and others and not images and _ATTENDING & set(map(operator_of, program.steps)):
            for axis, letter in [*zip(query, "BGTD", strict=True), (others[0][1], "H")]:
                wanted |= dict.fromkeys(axis, letter)
            wanted = dict.fromkeys(others[0][2], "S") | wanted
        for axis, letter in [*zip(first, letters, strict=False), *((axis, "O") for each in results for axis in each)]:
            wanted |= {symbol: letter for symbol in axis if symbol not in wanted}
        order = list(dict.fromkeys(symbol for node in program.inputs for axis in symbols(node) for symbol in axis))
        hidden, letter = [symbol for symbol in order if symbol not in wanted], "K" if "H" in letters else "H"
        wanted |= {symbol: f"{letter}{at}" if hidden[1:] else letter for at, symbol in enumerate(hidden, 1)}
        return {symbol: names.fresh(wanted[symbol], "M", "N", "K") for symbol in order}

    def _conditions(self, guards: list[Expression]) -> Iterator[tuple[str, bool]]:
        """Those that can fail, and whether the module surely needs each. Tracing takes no size to be 1."""
        rng, least = random.Random(0), dict.fromkeys(self.sizes, 2)
        probes = [
            {name: rng.randint(2, rng.choice((3, 9, 100, 10**6))) for name in self.sizes} for _ in range(_PROBES)
        ] + [least, *(least | {name: MAX_SIZE} for name in self.sizes)]
        for guard in (each for each in map(self._settled, guards) if each.free_symbols):
            if isinstance(guard, sympy.Rel) and guard.lhs.could_extract_minus_sign():
                guard = guard.reversedsign
            special = isinstance(guard, sympy.Ne) and guard.lhs.is_Symbol and guard.rhs.is_Integer and guard.rhs > 1
            if special or not isinstance(guard, sympy.Ne):
                text = self._text(guard)
                if special or not all(_holds(text, probe) for probe in probes):
                    yield text, True
            elif not (guard.lhs.is_Symbol and guard.rhs.is_Integer):
                with contextlib.suppress(Unreadable):
                    yield self._text(guard), False

    def _text(self, expression: Expression) -> str:
        try:
            return tidy(self._spelled(expression))
        except FormulaError as error:
            raise Unreadable(f"the formula of one of its sizes {error}") from None

    def _spelled(self, expression: Expression) -> str:
        kind = type(expression).__name__
        if expression.is_Symbol and expression not in self._names:
            raise Unreadable("one of its sizes depends on the values in a tensor")
        if expression.is_Symbol or expression.is_Integer:
            return self._names.get(expression, str(expression))
        if kind == "Add":
            terms = sorted(expression.args, key=lambda term: (term.could_extract_minus_sign(), term.is_Integer))
            signed = (("-", -term) if term.could_extract_minus_sign() else ("+", term) for term in terms)
            return " ".join(f"{sign} ({self._spelled(term)})" for sign, term in signed).removeprefix("+ ")
        parts = [f"({self._spelled(each)})" for each in expression.args]
        if kind in ("Max", "Min"):
            return f"{kind.lower()}({', '.join(parts)})"
        if sign := _INFIX.get(kind, getattr(expression, "rel_op", None)):
            return f" {sign} ".join(parts)
        raise Unreadable(f"one of its sizes is {expression}, which a task cannot say")


def _expression(size: Any) -> Expression:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _value(expression: Expression, sizes: dict[Expression, int]) -> Expression:
    """None where it divides by zero, or takes the remainder of a negative size, which PyTorch asserts against."""
    with contextlib.suppress(ZeroDivisionError, AssertionError):
        return expression.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes.items()})
    return None


def _holds(condition: str, sizes: dict[str, int]) -> bool:
    try:
        return bool(evaluate(condition, sizes))
    except FormulaError:
        return False


def _sample_counts(program: Program) -> Iterator[Expression]:
    """Of the values that each running variance is estimated from. Of one value there is no unbiased estimate."""
    statistics = program.statistics
    for node in filter(is_aten, program.steps):
        if (given := operands_of(node)).get("running_var") in statistics:
            batch, _, *pixels = map(_expression, given["x"].meta["val"].shape)
            yield sympy.Mul(*pixels, 1 if operator_of(node) == "instance_norm" else batch)


def _parts(program: Program) -> Iterator[Expression]:
    """PyTorch lets the last part of a tensor be shorter. Here chunks are even, and given sizes fix their sum."""
    for node in program.steps:
        if is_aten(node) and operator_of(node) == "scaled_dot_product_attention":  # its tracing leaves this unchecked
            query, key, value = (operands_of(node)[each].meta["val"].shape for each in ("query", "key", "value"))
            yield sympy.Eq(_expression(key[-2]), _expression(value[-2]))
            if operands_of(node)["enable_gqa"]:
                yield sympy.Eq(_expression(key[-3]), _expression(value[-3]))
                yield sympy.Eq(Mod(_expression(query[-3]), _expression(key[-3])), 0)
        if is_aten(node) and operator_of(node).startswith("conv") and "weight" in (given := operands_of(node)):
            # A filter keeps its extent in any layout. A grouped one keeps its channels, so it may be known as depthwise
            fixed = given["weight"].meta["val"].shape[2 if given.get("groups") == 1 else 0 :]
            yield from (sympy.Eq(size.node.expr, size.node.hint) for size in fixed if isinstance(size, torch.SymInt))
        if is_aten(node) and operator_of(node) == "gather":  # its index may be shorter along any axis, and seldom is
            source, index = (operands_of(node)[each].meta["val"].shape for each in ("x", "index"))
            for axis, pair in enumerate(zip(source, index, strict=False)):
                if axis != node.args[1] % len(source) and all(isinstance(each, torch.SymInt) for each in pair):
                    yield from [sympy.Eq(*(x.node.expr for x in pair))] * (pair[0].node.hint == pair[1].node.hint)
        if is_aten(node) and operator_of(node) == "pixel_unshuffle":
            image, factor = node.args
            yield from (sympy.Eq(Mod(_expression(size), factor), 0) for size in image.meta["val"].shape[-2:])
        if is_aten(node) and operator_of(node) in ("chunk", "split"):
            operands = operands_of(node)
            size = operands["x"].meta["val"].shape[operands["dim"]]
            if isinstance(size, torch.SymInt) and isinstance(operands.get("chunks"), int):
                yield sympy.Eq(sympy.Mod(size.node.expr, operands["chunks"]), 0)
            elif isinstance(size, torch.SymInt) and isinstance(operands.get("split_size"), int):
                yield sympy.Eq(size.node.expr, size.node.hint)
