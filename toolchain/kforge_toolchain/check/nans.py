"""Which of a reference's NaNs and infinities a kernel must pass on."""

import dataclasses
from typing import Any

import numpy as np

from kforge_toolchain.check.noise import finite
from kforge_toolchain.check.observe import PRODUCTS, Operation, anywhere, is_array, is_float, module_of
from kforge_toolchain.check.rounding import EXACT

_FACTORS = PRODUCTS | {"mul", "multiply", "outer"}
_QUOTIENTS = frozenset({"truediv", "div", "divide", "true_divide"})
_HUGE = 1e30


def dropping(operation: Operation) -> Any:
    """Computes as the most forgiving right kernel would, so that what is still not finite must show in any kernel.

    A term with an exact zero factor is zero, as in a kernel that selects or skips. A NaN that arises on the way is zero
    too, unless it lies well inside a function's undefined range: `inf - inf` and `0 / 0` come of masks, and the root of
    -1e-17 comes of rounding.
    """
    name = operation.name
    if name in EXACT or name == "add.at":
        result = operation()
        is_cast = name in ("astype", "copy") and is_array(result) and result.dtype.kind in "iu"
        if is_cast and any(map(_is_spoiled, operation.operands)):
            raise ValueError("it casts a value that is not finite to an integer, which is undefined")
        return result
    before = _copied(operation) if operation.in_place else operation
    result = operation()
    if not _is_spoiled(result):
        return result
    xp, kept = module_of(result), result
    if name not in PRODUCTS:
        sides = (before.on(lambda values, side=side: _nudged(values, side)) for side in (1, -1))  # type: ignore[misc]
        kept = xp.where(xp.isnan(result) & ~(xp.isnan(next(sides)) & xp.isnan(next(sides))), 0, result)
    if name in _QUOTIENTS:
        kept = xp.where(xp.asarray(before.operands[0] == 0), 0, kept)
    elif name in _FACTORS and any(_has_zeros(each) for each in before.operands):
        terms = before.on(lambda values: (values != 0).astype(np.float64))
        finite_terms = before.on(lambda values: (_finite(values) != 0).astype(np.float64))
        kept = xp.where(terms == finite_terms, before.on(_finite), kept)
    if operation.in_place and result.ndim:
        result[...] = kept
        return result
    return kept[()]  # CuPy takes a NumPy scalar as an operand, and no NumPy array


def _is_spoiled(values: Any) -> bool:
    return is_float(values) and values.size > 0 and anywhere(~module_of(values).isfinite(values))


def _has_zeros(values: Any) -> bool:
    return anywhere(values == 0) if is_array(values) else isinstance(values, int | float) and values == 0


def _finite(values: Any) -> Any:
    return finite(values)[()]


def _nudged(values: Any, side: int) -> Any:
    step = 1e-6 + 1e-3 * float(abs(_finite(values)).max())
    return module_of(values).clip(values, -_HUGE, _HUGE) + side * step


def _copied(operation: Operation) -> Operation:
    operands = tuple(each.copy() if is_array(each) else each for each in operation.operands)
    return dataclasses.replace(operation, operands=operands)
