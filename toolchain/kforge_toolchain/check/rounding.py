"""Observers that show what a task's own precision does to its reference."""

import math
from typing import Any

import numpy as np

from kforge_toolchain.check.observe import Operation, anywhere, is_array, is_float
from kforge_toolchain.task import DType, Task

# Operations that move or choose values, and so round nothing.
EXACT = frozenset(
    """abs absolute fabs negative positive copysign maximum minimum fmax fmin max min amax amin nanmax nanmin clip
    maximum.reduce minimum.reduce maximum.at minimum.at where select choose sort partition reshape transpose
    permute_dims matrix_transpose swapaxes moveaxis squeeze expand_dims ravel flatten view copy astype array asarray
    ascontiguousarray broadcast_to repeat tile roll flip pad take take_along_axis tril triu diag diagonal zeros_like
    ones_like full_like empty_like sliding_window_view as_strided nan_to_num float64""".split()
)
PRODUCTS = frozenset({"matmul", "dot", "inner", "vdot", "vecdot", "tensordot", "einsum"})
_SUMS = PRODUCTS | {"sum", "nansum", "mean", "cumsum", "bincount", "trace", "convolve", "correlate"}
_SUMS |= {"add.reduce", "add.reduceat", "add.accumulate", "add.at"}
# Operations whose result jumps when an operand moves by a hair.
_PICKS = frozenset({"argmax", "argmin", "argsort", "argpartition"})
_DECISIONS = _PICKS | frozenset(
    """lt le gt ge eq ne less less_equal greater greater_equal equal not_equal sign signbit heaviside floor ceil round
    around rint trunc floordiv floor_divide mod remainder fmod searchsorted digitize""".split()
)

_FLOAT32 = 2.0**-24
_TF32 = 2.0**-10  # tensor cores truncate to 10 bits


def unit(dtype: DType) -> float:
    """The largest relative error of one rounding. Float32 gets two bits of room for the fast intrinsics."""
    return {DType.BFLOAT16: 2.0**-8, DType.FLOAT16: 2.0**-11}.get(dtype, 4 * _FLOAT32)


def normal_range(dtype: DType) -> tuple[float, float]:
    return (2.0**-14, 65504.0) if dtype is DType.FLOAT16 else (2.0**-126, 3.38e38)


def underflow(dtype: DType) -> float:
    """The absolute error of a tiny result: float16 has its subnormals, and the others may be flushed to zero."""
    return 2.0**-25 if dtype is DType.FLOAT16 else 2.0**-126


def terms(operation: Operation, result: Any, xp: Any) -> Any:
    """How many terms a sum adds up for each element of its result."""
    first = operation.operands[0]
    if operation.name in {"matmul", "dot", "inner"} and is_array(first) and first.ndim:
        return first.shape[-1]
    if operation.name in {"sum", "mean", "nansum", "add.reduce", "var", "std", "norm"} and is_array(first):
        return first.size / max(result.size, 1)
    return operation.on(xp.ones_like)


class Rounding:
    """One sample of how a right kernel may err: each result moves at random by as much as a rounding could move it.

    A sum also moves by what a float32 accumulator loses when it takes the terms one by one. `strength` multiplies
    every move. `decisions` collects the results of comparisons and the like, with ties broken at random.

    With `literal`, results are truly rounded instead. Those errors can all lean one way, as when a tiny mean is taken
    from values that then round back to what they were.
    """

    def __init__(self, task: Task, xp: Any, rng: Any, strength: float = 1, literal: bool = False) -> None:
        self.decisions: list[Any] = []
        self._task, self._xp, self._rng, self._strength, self._literal = task, xp, rng, strength, literal

    def __call__(self, operation: Operation) -> Any:
        name, xp = operation.name, self._xp
        if name in _DECISIONS:
            ties = name in _PICKS and self._strength > 1
            result = operation.on(lambda x: x + (abs(x) + 1e-200) * self._noise(x, 2.0**-40)) if ties else operation()
            self.decisions.append(result.copy() if is_array(result) else result)
            return result
        squares = operation.on(xp.square) if name in _SUMS and not operation.in_place else None
        result = operation()
        target = operation.operands[0] if name == "add.at" else result
        masked = name in {"mul", "multiply"} and any(is_array(x) and x.dtype == bool for x in operation.operands)
        if name in EXACT or masked or not is_float(target):
            return result
        size = abs(target)
        dtype = self._task.dtype
        reach = xp.zeros_like(size) if self._literal else size * unit(dtype) + (size > 0) * underflow(dtype)
        if squares is not None:
            count = terms(operation, target, xp)
            reach += self.accumulated(size, xp.sqrt(abs(squares) / (count if name == "mean" else 1)), count)
            if name in PRODUCTS and "tf32" in self._task.allow:
                reach += _TF32 * (size + xp.sqrt(squares))
        elif name in {"var", "std", "norm"}:
            reach += self.accumulated(size, 0, terms(operation, target, xp))
        move = xp.where(xp.isfinite(reach), reach, 0) * self._noise(target, 1)
        if self._literal:
            lost = _rounded(target, dtype) - target
            move = move + xp.where(xp.isfinite(lost), lost, 0)
        if (operation.in_place or name == "add.at") and target.ndim:
            target += move
            return result
        return result + move

    def accumulated(self, size: Any, spread: Any, count: Any) -> Any:
        """What a float32 sum of `count` terms may lose. `spread` is the root of the sum of their squares."""
        at_random = _FLOAT32 * count**0.5 * (size + spread) / 2
        # A very long sum of one sign drops the low bits of each term, and tensor cores cut off what they add.
        cut_off = 0 if self._task.dtype is DType.FLOAT32 else _FLOAT32 * count / 8
        drift = (_FLOAT32 * count) ** 2 / 8 + cut_off
        return at_random + size * drift / (1 + drift / 0.02)

    def _noise(self, like: Any, reach: float) -> Any:
        even = self._rng.random(size=like.size, dtype=np.float32).reshape(like.shape)
        return (even.astype(np.float64) * 2 - 1) * (reach * self._strength)


def _rounded(values: Any, dtype: DType) -> Any:
    return values.astype(dtype.numpy).astype(np.float64)


class Favouring:
    """Computes exactly, but lets `argmax` and `argmin` give `answer` wherever it ties with the best, or nearly."""

    def __init__(self, task: Task, xp: Any, answer: Any) -> None:
        self._dtype, self._xp, self._answer = task.dtype, xp, answer.astype(np.int64)

    def __call__(self, operation: Operation) -> Any:
        result, xp = operation(), self._xp
        if operation.name not in ("argmax", "argmin") or result.size != self._answer.size:
            return result
        values, axis = operation.operands[0], (*operation.operands[1:], operation.options.get("axis"))[0]
        table = values.reshape(1, -1) if axis is None else xp.moveaxis(values, axis, -1).reshape(result.size, -1)
        rows, best = xp.arange(result.size), result.reshape(-1)
        answer = xp.clip(self._answer.reshape(-1), 0, table.shape[1] - 1)
        # Values that the task's type holds exactly are inputs, and no rounding has moved them.
        exact = not is_float(table) or not anywhere(_rounded(table, self._dtype) != table)
        slack = 0 if exact else 4 * unit(self._dtype) * xp.where(xp.isfinite(table), abs(table), 0).max(axis=1)
        tied = (table[rows, answer] == table[rows, best]) | (abs(table[rows, answer] - table[rows, best]) <= slack)
        return xp.where(tied, answer, best).reshape(result.shape)


class Deciding:
    """Computes exactly, but takes each decision as another run took it."""

    def __init__(self, decisions: list[Any]) -> None:
        self._decisions = iter(decisions)

    def __call__(self, operation: Operation) -> Any:
        result = operation()
        if operation.name not in _DECISIONS:
            return result
        taken = next(self._decisions, result)
        return taken if getattr(taken, "shape", None) == getattr(result, "shape", None) else result


class Ranging:
    """Counts the results that leave the normal range of the task's type, or come near its ends."""

    def __init__(self, task: Task, xp: Any) -> None:
        self.escapes = 0
        self._dtype, self._xp = task.dtype, xp

    def __call__(self, operation: Operation) -> Any:
        result = operation()
        if operation.name not in EXACT:
            self.look_at(result, self._dtype)
        return result

    def look_at(self, values: Any, dtype: DType) -> None:
        if not is_float(values) or not dtype.is_float or not values.size:
            return
        tiny, largest = normal_range(dtype)
        sizes = abs(values)
        peak = float(sizes.max())
        if not math.isfinite(peak):
            self.escapes += 1
            peak = float(self._xp.where(self._xp.isfinite(sizes), sizes, 0).max())
        self.escapes += peak > largest / 4 or 0 < peak < tiny * 16
