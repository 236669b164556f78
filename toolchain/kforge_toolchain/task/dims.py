"""Arithmetic and conditions over dimension names. The text is interpreted here, and never run as Python."""

import ast
import functools
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

MAX_LENGTH = 500
_MAX_DEPTH = 50
_MAX_BITS = 128
_GRAMMAR = "use whole numbers, dimensions, + - * // % ** &, min, max, comparisons, in, and, or, not"

Formula = Callable[[Mapping[str, int]], int]


class FormulaError(ValueError):
    """The text is no formula, or has no value at these sizes. The message reads on from the quoted text."""


def evaluate(expression: str, sizes: Mapping[str, int]) -> int:
    """The value at these sizes. A condition gives 1 or 0."""
    try:
        return int(_formula(expression)(sizes))
    except ZeroDivisionError:
        raise FormulaError("divides by zero") from None
    except KeyError as error:
        raise FormulaError(f"names the unknown dimension {error}") from None


@functools.lru_cache(maxsize=4096)
def parse(expression: str) -> ast.expr:
    """The syntax tree, which callers share and must not change."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(expression.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        single_equals = "=" in expression and not any(sign in expression for sign in ("==", "<=", ">=", "!="))
        raise FormulaError(f"is not a formula; {'compare with ==' if single_equals else _GRAMMAR}") from None


def tidy(expression: str) -> str:
    """The one spelling of a valid formula."""
    if len(expression) > MAX_LENGTH:
        raise FormulaError(f"is longer than {MAX_LENGTH} characters; split it up")
    _formula(expression)
    return ast.unparse(parse(expression))


@functools.lru_cache(maxsize=4096)
def names_in(expression: str) -> tuple[str, ...]:
    """The dimensions that a formula reads."""
    nodes = list(ast.walk(parse(expression)))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    return tuple(dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name) and node not in called))


def is_condition(expression: str) -> bool:
    tree = parse(expression)
    return isinstance(tree, ast.Compare | ast.BoolOp) or isinstance(getattr(tree, "op", None), ast.Not)


def _product(left: int, right: int) -> int:
    if left.bit_length() + right.bit_length() > _MAX_BITS:
        raise FormulaError("is too large")
    return left * right


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise FormulaError("has a negative exponent")
    if (base.bit_length() - 1) * exponent > _MAX_BITS:
        raise FormulaError("is too large")
    return int(base**exponent)


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _product,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.BitAnd: operator.and_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@functools.lru_cache(maxsize=4096)
def _formula(expression: str) -> Formula:
    return _build(parse(expression), 0)


def _build(node: ast.expr, depth: int) -> Formula:
    if depth > _MAX_DEPTH:
        raise FormulaError(f"nests more than {_MAX_DEPTH} operations; split it up")

    def build(*children: ast.expr) -> list[Formula]:
        return [_build(child, depth + 1) for child in children]

    match node:
        case ast.Constant(value=int(number)) if not isinstance(number, bool):
            return lambda sizes: number
        case ast.Name(id=name):
            return lambda sizes: int(sizes[name])
        case ast.UnaryOp(op=sign) if type(sign) in _OPERATORS:
            unary, (operand,) = _OPERATORS[type(sign)], build(node.operand)
            return lambda sizes: unary(operand(sizes))
        case ast.BinOp(op=ast.Div()):
            raise FormulaError("divides with /; use // for whole numbers")
        case ast.BinOp(op=op) if type(op) in _OPERATORS:
            binary, (left, right) = _OPERATORS[type(op)], build(node.left, node.right)
            return lambda sizes: binary(left(sizes), right(sizes))
        case ast.BoolOp():
            join, terms = all if isinstance(node.op, ast.And) else any, build(*node.values)
            return lambda sizes: join(term(sizes) for term in terms)
        case ast.Call(func=ast.Name(id="min" | "max" as function), args=[_, _, *_], keywords=[]):
            pick, terms = min if function == "min" else max, build(*node.args)
            return lambda sizes: pick(term(sizes) for term in terms)
        case ast.Compare(ops=[ast.In() | ast.NotIn() as test], comparators=[ast.Tuple(e) | ast.List(e) | ast.Set(e)]):
            inside, (member, *options) = isinstance(test, ast.In), build(node.left, *e)
            return lambda sizes: (member(sizes) in [option(sizes) for option in options]) == inside
        case ast.Compare(ops=ops) if all(type(each) in _OPERATORS for each in ops):
            tests, terms = [_OPERATORS[type(each)] for each in ops], build(node.left, *node.comparators)
            return lambda sizes: all(test(terms[i](sizes), terms[i + 1](sizes)) for i, test in enumerate(tests))
    raise FormulaError(f"is not a formula; {_GRAMMAR}")
