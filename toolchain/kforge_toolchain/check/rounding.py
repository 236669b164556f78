"""Observers that show what a task's own precision does to its reference."""

import dataclasses
import math
import re
import weakref
from typing import Any, NamedTuple

import numpy as np

from kforge_toolchain.check.noise import Reach, finite, moved
from kforge_toolchain.check.observe import PRODUCTS, Operation, anywhere, is_array, is_float, module_of
from kforge_toolchain.check.precision import FLOAT32_UNIT, Precision, Precisions, normal_range, rounded, underflow, unit
from kforge_toolchain.check.ties import PICKS, is_stable, with_ties_broken
from kforge_toolchain.task import DType, Task

# Operations that move or choose values, and so round nothing.
EXACT = frozenset(
    """widen neg abs absolute fabs negative positive copysign maximum minimum fmax fmin max min amax amin nanmax
    nanmin clip maximum.reduce minimum.reduce maximum.at minimum.at maximum.accumulate minimum.accumulate
    where select choose sort partition reshape
    transpose permute_dims matrix_transpose swapaxes moveaxis squeeze expand_dims ravel flatten view copy astype array
    asarray ascontiguousarray broadcast_to repeat tile roll flip pad take take_along_axis tril triu diag diagonal
    zeros_like ones_like full_like empty_like sliding_window_view as_strided nan_to_num float64 flatnonzero extract
    compress delete max_pool""".split()
)
_SUMS = PRODUCTS | {"sum", "nansum", "mean", "cumsum", "bincount", "trace", "convolve", "correlate"}
_SUMS |= {"add.reduce", "add.reduceat", "add.accumulate", "add.at", "sum_pool", "linear_scan"}
_ADDITIONS = frozenset({"add", "sub", "subtract"})
# Operations whose result jumps when an operand moves by a hair.
_DECISIONS = PICKS | frozenset(
    """lt le gt ge eq ne less less_equal greater greater_equal equal not_equal sign signbit heaviside floor ceil round
    around rint trunc floordiv floor_divide mod remainder fmod searchsorted digitize""".split()
)

_TF32 = 2.0**-10  # tensor cores truncate to 10 bits
_EXPLODED = 1e50  # an exponential that is past every type's range by far more than a rounding
_LOOPED = 16  # additions to one array at one place in the text, past which they are a sum


def terms(operation: Operation, result: Any, xp: Any) -> Any:
    """How many terms go into each element of an operation's result."""
    name, first = operation.name, operation.operands[0]
    if name in {"matmul", "dot", "inner"} and is_array(first) and first.ndim:
        return first.shape[-1]
    if name in _SUMS and name not in {"sum", "mean", "nansum", "add.reduce"}:
        return operation.on(xp.ones_like)
    if not is_array(first) or not first.ndim:
        return 1
    return max(first.shape) if re.search("cum|accumulate", name) else first.size / max(result.size, 1)


def _decides(operation: Operation) -> bool:
    if operation.name == "astype":  # to integers, it truncates
        target = (*operation.operands[1:], operation.options.get("dtype"))[0]
        return is_float(operation.operands[0]) and np.dtype(target).kind in "iu"
    return operation.name in _DECISIONS


def _can_turn(operation: Operation) -> bool:
    """Whether rounding may change a decision. It changes no position, and makes no value infinite."""
    operands = (*operation.operands, *operation.options.values())
    with_infinity = len(operands) == 2 and any(isinstance(x, float) and math.isinf(x) for x in operands)
    return any(is_float(x) or isinstance(x, float) for x in operands) and not with_infinity


class _Running(NamedTuple):
    """The result of an addition, which has been added to `steps` times at `site` and used nowhere else."""

    result: "weakref.ref[Any]"
    site: int
    steps: int
    move: Any


class Rounding:
    """One sample of how a right kernel may err: each result moves at random by as much as a rounding could move it.

    A sum also moves by what a float32 accumulator loses when it takes the terms one by one. `strength` multiplies
    every move; its negative gives the opposite moves. `decisions` collects the results of comparisons and the like,
    with ties broken at random where their order is open.

    With `literal`, results are truly rounded instead. Those errors can all lean one way, as when a tiny mean is taken
    from values that then round back to what they were. So can those of `tied` data, whose equal values round alike: a
    sum then loses more, and with an odd `seed` equal values move alike. `check.ties` sees to the order of its ties.
    With `clustered`, values within one rounding of each other move alike, by as much as they would at random.
    The `finest` kernel keeps all in float32, but for what it gives to tensor cores.
    """

    def __init__(
        self,
        task: Task,
        xp: Any,
        seed: int,
        strength: float = 1,
        literal: bool = False,
        tied: bool = False,
        clustered: bool = False,
        finest: bool = False,
    ) -> None:
        self.decisions: list[Any] = []
        self.picks, self.wavers = False, False  # whether some decision gives indices, and whether some can turn
        self.explodes = False  # whether an exponential left the range
        self._task, self._strength, self._literal, self._tied = task, strength, literal, tied
        self._alike, self._clustered = tied and strength == 1 and seed % 2 == 1, clustered
        self._finest = finest
        self._rngs, self._precisions = {each: each.random.default_rng(seed) for each in {np, xp}}, Precisions()
        self._products: dict[int, tuple[weakref.ref[Any], Any]] = {}  # with their counts of terms
        self._sums: dict[int, _Running] = {}

    def __call__(self, operation: Operation) -> Any:
        precision = self._precisions.of_result(operation)
        running = self._continued(operation)
        if _decides(operation):
            result = self._decide(operation)
        elif operation.name == "widen" and precision is Precision.GIVEN:
            result = self._nudge(operation())
        else:
            result = self._round(operation, precision, running)
            if operation.name in ("exp", "exp2") and is_float(result) and result.size:
                self.explodes |= anywhere(result > _EXPLODED)
            if operation.name in PRODUCTS and is_float(result) and result.ndim:
                self._products[id(result)] = (weakref.ref(result), terms(operation, result, module_of(result)))
        return self._precisions.mark(result, precision)

    def _continued(self, operation: Operation) -> _Running | None:
        """The sum that this operation adds to, if it is one step of a loop."""
        used = [(each, self._sums.pop(id(each), None)) for each in operation.operands]
        return next((sum_ for x, sum_ in used if sum_ and sum_.result() is x and sum_.site == operation.site), None)

    def _decide(self, operation: Operation) -> Any:
        self.picks |= operation.name in PICKS
        self.wavers |= _can_turn(operation)
        ties = (
            operation.name in PICKS
            and abs(self._strength) > 1
            and not self._tied
            and not is_stable(operation, self._task)
        )
        result = operation.on(lambda x: with_ties_broken(x, self._noise(x))) if ties else operation()
        self.decisions.append(result.copy() if is_array(result) else result)
        return result

    def _nudge(self, values: Any) -> Any:
        """Moves a float32 input by its last bit, as another stable formula would. Round numbers stay, for ties."""
        inexact = rounded(values, DType.BFLOAT16) != values
        values += finite(abs(values)) * inexact * 2 * FLOAT32_UNIT * self._noise(values)
        return values

    def _round(self, operation: Operation, precision: Precision, running: _Running | None) -> Any:
        name = operation.name
        squares = operation.on(lambda x: x * x) if name in _SUMS and not operation.in_place else None
        carried = self._carried(operation)
        result = self._narrowed(operation)()
        target = operation.operands[0] if name == "add.at" else result
        masked = name in {"mul", "multiply"} and any(is_array(x) and x.dtype == bool for x in operation.operands)
        if name in EXACT or masked or not is_float(target):
            return result
        dtype = self._task.dtype if precision is Precision.TASK and not self._finest else DType.FLOAT32
        # A constant that its type can hold stays, so that arithmetic on indices is exact.
        rounds = not self._literal and (precision is not Precision.CONSTANT or rounded(target, dtype) != target)
        sums = self._summing(operation, target, squares)
        reach = sums._replace(
            of_size=sums.of_size + unit(dtype) * rounds, tiny=underflow(dtype) * rounds, more=sums.more + carried
        )
        steps, in_place = running.steps + 1 if running else 1, (operation.in_place or name == "add.at") and target.ndim
        if steps < _LOOPED and not (in_place or self._literal):
            result, own = moved(result, target, reach, self._even(target), self._strength), None
        else:
            move = moved(0, target, reach, self._even(target), self._strength)
            own = move = move + finite(rounded(target, dtype) - target) if self._literal else move
            if running and running.move is not None and dtype is not DType.FLOAT32:
                # A sum in a loop is kept in float32 like any other, so only its last rounding to 16 bits stays.
                move = moved(move - running.move, target, Reach(FLOAT32_UNIT), self._even(target), self._strength)
            if in_place:
                target += move
            else:
                result = result + move
        if name in _ADDITIONS and result.ndim:
            self._sums[id(result)] = _Running(
                weakref.ref(result), operation.site, steps, own if steps >= _LOOPED else None
            )
        return result

    def _carried(self, operation: Operation) -> Any:
        """A product's accumulator may start from what is added to it, such as a bias, and then rounds at that size."""
        pair = operation.operands if operation.name in _ADDITIONS and len(operation.operands) == 2 else ()
        for product, start in zip(pair, reversed(pair), strict=True):
            if (known := self._products.get(id(product))) and known[0]() is product and is_float(start):
                return FLOAT32_UNIT * known[1] ** 0.5 * abs(start)
        return 0

    def _summing(self, operation: Operation, result: Any, squares: Any) -> Reach:
        name, first = operation.name, operation.operands[0]
        count = terms(operation, result, module_of(result))
        of_size, of_spread = self.accumulated(1, 0, count), self.accumulated(0, 1, count)
        if squares is not None:
            in_tf32 = _TF32 * (name in PRODUCTS and "tf32" in self._task.allow)
            of_spread = of_spread + in_tf32 + self._inexact(operation) ** 0.5 * unit(self._task.dtype)
            return Reach(of_size + in_tf32, 0, of_spread / (max(count, 1) ** 0.5 if name == "mean" else 1), squares)
        if count <= 1 or not is_float(first):
            return Reach(0)
        # Any other operation that takes in many values, such as `prod` or `var`.
        averaged = (float(finite(first * first).mean()) / count) ** 0.5 if name in {"average", "nanmean"} else 0
        return Reach(of_size + of_spread, more=of_spread * averaged)

    def _narrowed(self, operation: Operation) -> Operation:
        """Tensor cores take a float32 intermediate only once rounded. A whole row of their result shares that error."""
        dtype = self._task.dtype
        if operation.name not in PRODUCTS or dtype.size != 2 or self._finest:
            return operation

        def narrowed(x: Any) -> Any:
            if self._literal:
                return x + finite(rounded(x, dtype) - x)
            return moved(x, x, Reach(unit(dtype)), self._even(x), self._strength)

        operands = tuple(narrowed(x) if self._precisions.is_wide(x) else x for x in operation.operands)
        return dataclasses.replace(operation, operands=operands)

    def _inexact(self, operation: Operation) -> int:
        """How many operands of a product the finest kernel rounds."""
        if not (self._finest and operation.name in PRODUCTS and self._task.dtype.size == 2):
            return 0
        return sum(anywhere(rounded(x, self._task.dtype) != x) for x in operation.operands if is_float(x) and x.size)

    def accumulated(self, size: Any, spread: Any, count: Any) -> Any:
        """What a float32 sum of `count` terms may lose. `spread` is the root of the sum of their squares."""
        at_random = FLOAT32_UNIT * count**0.5 * (size + spread) / 2
        # A very long sum of one sign drops the low bits of each term, and tensor cores cut off what they add.
        cut_off = FLOAT32_UNIT * count * (1 / 4 if self._tied else 0 if self._task.dtype is DType.FLOAT32 else 1 / 8)
        drift = (FLOAT32_UNIT * count) ** 2 / 8 + cut_off
        return at_random + size * drift / (1 + drift / 0.02)

    def _noise(self, like: Any) -> Any:
        return (2 * self._even(like).astype(np.float64) - 1) * self._strength

    def _even(self, like: Any) -> Any:
        """A number in [0, 1] for each element."""
        xp = module_of(like)
        if not (self._alike or self._clustered):
            return self._rngs[xp].random(size=like.size, dtype=np.float32).reshape(like.shape)
        logarithms, chance = xp.log(abs(finite(like)) + 1e-300), self._rngs[np].random()
        if self._alike:
            return (xp.sin(logarithms * (1e4 * (1 + chance)) + 1) + 1) / 2
        steps = logarithms / (2 * unit(self._task.dtype)) + chance
        return steps - xp.floor(steps)  # the sawtooth of true rounding, on a grid that is shifted at random


class Deciding:
    """Computes exactly, but takes each decision as another run took it."""

    def __init__(self, decisions: list[Any]) -> None:
        self._decisions = iter(decisions)

    def __call__(self, operation: Operation) -> Any:
        result = operation()
        if not _decides(operation):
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
            peak = float(self._xp.nan_to_num(self._xp.asarray(sizes), posinf=0).max())
        self.escapes += peak > largest / 4 or 0 < peak < tiny * 16
