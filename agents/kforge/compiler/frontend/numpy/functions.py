"""NumPy's functions that compute or make traced arrays."""

import functools
import operator
from typing import Any

import numpy as np

from kforge.compiler.frontend.numpy.array import Array, as_size, call, lift
from kforge.compiler.frontend.numpy.registry import as_shape, axes_of, traces, view_of
from kforge.compiler.frontend.numpy.shapes import reshape
from kforge.compiler.ir import contractions, views
from kforge.compiler.ir.errors import Untraceable
from kforge.compiler.ir.graph import Number
from kforge.compiler.ir.movements import Range
from kforge.compiler.ir.operators import NARROW_INTEGERS
from kforge.compiler.ir.reductions import REDUCTIONS
from kforge.compiler.ir.sizes import ONE, ZERO, Shape, Size, count, require

_LONGEST_LIST = 64

# ---- Types and elementwise functions


@traces("astype", method=True)
def astype(a: Any, dtype: Any, *, copy: bool = True) -> Array:
    name, view = lift(a).number.name if dtype is None else np.dtype(dtype).name, lift(a)
    if name in ("float16", "bfloat16"):
        view = views.apply(name, Number.FLOAT, views.cast(view, Number.FLOAT))
    elif name in NARROW_INTEGERS:
        view = views.apply(name, Number.INT, views.cast(view, Number.INT))
    elif dtype is not None:
        numbers = {"float64": Number.FLOAT, "float32": Number.FLOAT, "int64": Number.INT, "bool": Number.BOOL}
        if name not in numbers:
            raise Untraceable(f"the type {name}")
        view = views.cast(view, numbers[name])
    return Array(view) if copy else view_of(a, view)


@traces("copy", "array", method=True)
def _copy(a: Any, dtype: Any = None) -> Array:
    result: Array = astype(_listed(a), dtype)
    return result


def _listed(values: Any) -> Any:
    """A short list becomes a choice by position, so it is stored nowhere."""
    if not isinstance(values, list | tuple):
        return values
    if not 0 < len(values) <= _LONGEST_LIST:
        raise Untraceable(f"a list of {len(values)} values")
    first, *rest = parts = [lift(_listed(each)) for each in values]
    shape = (Size.of(len(parts)), *first.shape)
    result, places = Array(views.broadcast(first, shape)), Array(views.iota(shape, 0))
    for at, part in enumerate(rest, 1):
        result = call("where", call("equal", places, at), Array(part), result)
    return result


traces("asarray", "ascontiguousarray")(lambda a, dtype=None: astype(_listed(a), dtype, copy=False))
traces("where")(lambda condition, x, y: call("where", condition, x, y))
traces("round", "around", method=True)(lambda a: call("rint", a) if lift(a).number is Number.FLOAT else _copy(a))


@traces("clip", method=True)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Array:
    for name, bound in (("maximum", a_min), ("maximum", min), ("minimum", a_max), ("minimum", max)):
        a = a if bound is None else call(name, a, bound)
    return Array(lift(a))


# ---- Reductions


def _reduce(op: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    view, axes = lift(astype(a, dtype)), axes_of(a, axis)
    number = view.number if REDUCTIONS[op].selects else max(view.number, Number.INT)
    view = views.cast(views.reduce(op, views.cast(view, max(number, Number.INT)), axes), number)
    return Array(view if keepdims else views.arrange(view, [i for i in range(len(view.shape)) if i not in axes]))


def _count(a: Any, axis: Any) -> Array:
    return Array(views.constant(count(lift(a).shape[i] for i in axes_of(a, axis))))


for _each in REDUCTIONS.values():
    traces(_each.name, *_each.aliases, method=True)(functools.partial(_reduce, _each.name))
traces("any", method=True)(lambda a, axis=None, *, keepdims=False: _reduce("max", a, axis, bool, keepdims=keepdims))
traces("all", method=True)(lambda a, axis=None, *, keepdims=False: _reduce("min", a, axis, bool, keepdims=keepdims))


@traces("mean", method=True)
def _mean(a: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    return call("divide", _reduce("sum", a, axis, dtype, keepdims=keepdims), _count(a, axis))


@traces("var", method=True)
def _var(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    squares = call("square", call("subtract", a, _mean(a, axis, keepdims=True)))
    freedom = call("maximum", call("subtract", _count(a, axis), ddof), 0) if ddof else _count(a, axis)
    return call("divide", _reduce("sum", squares, axis, keepdims=keepdims), freedom)


@traces("std", method=True)
def _std(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    return call("sqrt", _var(a, axis, ddof=ddof, keepdims=keepdims))


@traces("linalg.norm")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    if ord is not None and (ord != 2 or len(axes_of(x, axis)) != 1):
        raise Untraceable(f"`np.linalg.norm` of order {ord}")
    return call("sqrt", _reduce("sum", call("square", astype(x, np.float64)), axis, keepdims=keepdims))


# ---- Contractions

traces("matmul")(lambda a, b: Array(contractions.matmul(lift(a), lift(b))))
traces("outer")(lambda a, b: call("multiply", reshape(a, -1, 1), reshape(b, 1, -1)))


@traces("einsum")
def _einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Array:
    if not isinstance(subscripts, str):
        raise Untraceable("`np.einsum` with lists of axes")
    return Array(contractions.einsum(subscripts, *map(lift, operands)), operands[0] if len(operands) == 1 else None)


@traces("dot", method=True)
def _dot(a: Any, b: Any) -> Array:
    left, right = lift(a), lift(b)
    if len(right.shape) > 2:
        raise Untraceable("`dot` with a right operand of more than two axes")
    return Array(contractions.matmul(left, right)) if left.shape and right.shape else call("multiply", a, b)


# ---- New arrays


def _filled(shape: Shape) -> Shape:
    for size in shape:
        require(ONE, size, "an array that is empty at some sizes")
    return shape


@traces("arange")
def _arange(start: Any, stop: Any = None, step: Any = 1, *, dtype: Any = None) -> Array:
    low, high = (ZERO, as_size(start)) if stop is None else (as_size(start), as_size(stop))
    length = (Range(low, high, step) if operator.index(step) > 0 else Range(high, low, -step)).length
    steps = Array(views.iota(_filled((length,)), 0))
    steps = steps if step == 1 else call("multiply", steps, step)
    result: Array = astype(steps if stop is None else call("add", steps, start), dtype)
    return result


@traces("full")
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    return Array(views.broadcast(lift(astype(fill_value, dtype)), _filled(as_shape(shape))))


@traces("full_like")
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Array:
    value = astype(fill_value, Array(lift(a)).dtype if dtype is None else dtype)
    return Array(views.broadcast(lift(value), lift(a).shape))


def _triangle(comparison: str, m: Any, k: Any = 0) -> Array:
    shape = lift(m).shape[-2:]
    rows, columns = (Array(views.iota(shape, axis)) for axis in (0, 1))
    return call("where", call(comparison, call("subtract", columns, rows), k), m, _full_like(m, 0))


traces("zeros", "empty")(lambda shape, dtype=None: _full(shape, 0.0, dtype))
traces("ones")(lambda shape, dtype=None: _full(shape, 1.0, dtype))
traces("zeros_like", "empty_like")(lambda a, dtype=None: _full_like(a, 0, dtype))
traces("ones_like")(lambda a, dtype=None: _full_like(a, 1, dtype))
traces("tril")(functools.partial(_triangle, "less_equal"))
traces("triu")(functools.partial(_triangle, "greater_equal"))


@traces("eye", "identity")
def _eye(n: Any, *, dtype: Any = np.float64) -> Array:
    rows, columns = (Array(views.iota(_filled(as_shape((n, n))), axis)) for axis in (0, 1))
    result: Array = astype(call("equal", rows, columns), dtype)
    return result
