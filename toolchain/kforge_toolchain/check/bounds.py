"""How far one output may be from the truth: in its norm, and in its worst element."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kforge_toolchain.check.observe import anywhere
from kforge_toolchain.check.precision import normal_range, underflow, unit
from kforge_toolchain.task import DType

NORM_MARGIN = 2.5  # times the largest norm that rounding gave
ELEMENT_MARGIN = 8.0  # times an element's standard error; the largest of 10^9 normal draws is 6.2
_CHAOTIC = 0.02  # the relative error past which rounding alone can move one element anywhere
_HOPELESS = 1000


@dataclass(frozen=True)
class Miss:
    """`bad` marks the elements past their bound. `error` and `allowed` are norms, relative to the truth's."""

    values: Any
    truth: Any
    bad: Any
    limits: Any
    error: float
    allowed: float
    wavers: bool

    @property
    def hopeless(self) -> bool:
        """Whether more samples cannot help."""
        return not self.wavers and not self.error < _HOPELESS * self.allowed


class Bound:
    def __init__(self, truth: Any, dtype: DType, tolerance: float, xp: Any) -> None:
        self._xp, self._dtype, self._tolerance = xp, dtype, tolerance
        self.truth = truth.reshape(truth.shape or (1,))
        self._largest = normal_range(dtype)[1] if dtype.is_float else math.inf
        self._ordinary = abs(self.truth) <= self._largest
        self._all_ordinary = not anywhere(~self._ordinary)
        self._plain = self.truth if self._all_ordinary else xp.where(self._ordinary, self.truth, 0)
        self._size = _norm(self._plain)
        self._samples, self._squares, self._largest_norm = 0, 0.0, 0.0
        self._alternatives: list[tuple[Any, ...]] = []
        self._leeway: Any = None
        self._limits: tuple[Any, float] | None = None

    @property
    def looseness(self) -> float:
        """The relative error that rounding alone has been seen to make."""
        return self._largest_norm / self._size if self._size else 0

    def add_rounded(self, values: Any) -> None:
        """Widens the bound by one sample of the reference in the task's precision."""
        if self._dtype.is_float:
            deviation = self._deviation(values)
            self._samples += 1
            self._squares = self._squares + deviation * deviation
            self._largest_norm = max(self._largest_norm, _norm(deviation))
            self._limits = None

    def is_lost(self, values: Any) -> bool:
        """Whether a sample has left the type's range where the truth has not."""
        return anywhere(self._ordinary & ~(abs(values.reshape(self.truth.shape)) <= self._largest))

    def add_alternative(self, values: Any, between: bool = False) -> None:
        """Admits the exact answer that follows from other decisions at near ties.

        With `between`, also the integers that lie between it and the truth, as when a value is quantized.
        """
        if self._dtype.is_float:
            deviation = self._deviation(values)
            self._leeway = deviation if self._leeway is None else self._xp.maximum(self._leeway, deviation)
        else:
            xp, values, kind = self._xp, values.reshape(self.truth.shape), self._dtype.numpy
            self._alternatives.append((values.astype(kind),) * 2)
            if between:
                least, most = self._dtype.span
                values = xp.clip(values, least, most - 1)
                self._alternatives.append(
                    tuple(end(values, self.truth).astype(kind) for end in (xp.minimum, xp.maximum))
                )

    def miss(self, values: Any, lenient: bool = False) -> Miss | None:
        """With `lenient`, an output that rounding alone moves far is held only to its norm."""
        xp, values = self._xp, values.reshape(self.truth.shape)
        if not self._dtype.is_float:
            outside = ((values < low) | (values > high) for low, high in self._alternatives)
            bad = functools.reduce(xp.logical_and, outside, values != self.truth.astype(self._dtype.numpy))
            return Miss(values, self.truth, bad, None, float(bad.mean()), 0, True) if anywhere(bad) else None
        limits, allowed = self._limits = self._limits or self._work_out_limits()
        with np.errstate(all="ignore"):
            error = self._error(values.astype(np.float64))
            norm = _norm(error)
            if math.isinf(norm):
                error = self._with_near_overflows(values.astype(np.float64), error, limits)
                norm = _norm(error)
            chaotic = lenient and self.looseness > _CHAOTIC
            bad = ~(error <= (np.inf if chaotic else limits))  # written so that NaN is bad
        if norm <= allowed and not anywhere(bad):
            return None
        size = self._size or 1.0
        wavers = self._leeway is not None or self._samples <= 2
        return Miss(values, self.truth, bad, limits, norm / size, allowed / size, wavers and math.isfinite(norm))

    def is_only_near_zeros(self, miss: Miss) -> bool:
        """Whether it misses only at true zeros, and there by no more than an average element may."""
        if not (self._dtype.is_float and self._samples and miss.error <= miss.allowed):
            return False
        most = ELEMENT_MARGIN * math.sqrt(float(self._xp.mean(self._squares)) / self._samples)
        return not anywhere(miss.bad & ~((self.truth == 0) & (abs(miss.values.astype(np.float64)) <= most)))

    def unreached(self, miss: Miss, marks: Any, sample: Any) -> Any:
        """Those of the marked true zeros that a sample has not moved as far as the kernel has, and the same way."""
        values = miss.values.astype(np.float64)
        return marks & ~(sample.reshape(self.truth.shape) * self._xp.sign(values) + miss.limits >= abs(values))

    def is_unsettled(self, marks: Any) -> bool:
        """Whether each marked element of an integer output is one that other decisions have changed."""
        for low, _ in self._alternatives:
            marks = marks & (low == self.truth)
        return not anywhere(marks)

    def relative_error(self, values: Any) -> float:
        """The norm of the error over that of the truth, with nothing forgiven."""
        with np.errstate(all="ignore"):
            error = values.reshape(self.truth.shape).astype(np.float64) - self._plain
        return _norm(error if self._all_ordinary else self._xp.where(self._ordinary, error, 0)) / (self._size or 1.0)

    def _error(self, values: Any) -> Any:
        xp, truth = self._xp, self.truth
        error = abs(values - truth)
        if not self._all_ordinary:
            # A true NaN admits anything. An infinite truth, or one past the type's range, admits the type's end.
            at_end = (values * xp.sign(truth) >= self._largest) | xp.isnan(truth)
            error = xp.where(at_end & ~self._ordinary, 0, error)
        return error if self._leeway is None else xp.maximum(error - self._leeway, 0)

    def _with_near_overflows(self, values: Any, error: Any, limits: Any) -> Any:
        """An infinity counts as the type's end where the truth is within its limit of that end."""
        xp = self._xp
        gap = self._largest - self.truth * xp.sign(values)
        return xp.where(xp.isinf(values) & self._ordinary & (gap <= limits), gap, error)

    def _deviation(self, values: Any) -> Any:
        with np.errstate(all="ignore"):
            deviation = abs(values.reshape(self.truth.shape) - self.truth)
        return self._xp.where(self._ordinary & (deviation <= self._largest), deviation, 0)

    def _work_out_limits(self) -> tuple[Any, float]:
        xp, count = self._xp, self.truth.size
        relative, tiny = unit(self._dtype) / math.sqrt(3), underflow(self._dtype)
        variance = (self._plain * relative) ** 2
        if self._samples:
            variance = xp.maximum(variance, self._squares / self._samples)
        limits = ELEMENT_MARGIN * (xp.sqrt(xp.maximum(variance, _typical(variance, xp))) + tiny)
        noise = max(self._largest_norm, relative * self._size) + tiny * math.sqrt(count)
        allowed = (NORM_MARGIN + 3 / math.sqrt(count)) * noise
        if self._tolerance:
            limits += self._tolerance * (abs(self._plain) + 4 * self._size / math.sqrt(count))
        return limits, allowed + self._tolerance * self._size


def _typical(variance: Any, xp: Any) -> Any:
    """The variance that an element's row and column suggest, which steadies an estimate from few samples."""
    overall = float(variance.mean())
    if variance.ndim < 2 or not overall:
        return overall
    table = variance.reshape(-1, variance.shape[-1])
    suggested = table.mean(axis=1, keepdims=True) * (table.mean(axis=0, keepdims=True) / overall)
    return xp.maximum(suggested, overall / 400).reshape(variance.shape)


def _norm(values: Any) -> float:
    with np.errstate(all="ignore"):
        return math.sqrt(float((values * values.astype(np.float64, copy=False)).sum()))
