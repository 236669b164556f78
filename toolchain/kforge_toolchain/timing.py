"""Ratios of times, with their intervals, and the rule for promotion."""

import math
from collections.abc import Collection, Iterable

import numpy as np

from kforge_toolchain.frozen import Frozen
from kforge_toolchain.outcomes import Times

# Two builds of one kernel differ by up to about this much, through where their code happens to lie.
NOISE = 0.02
SHAPE_GAIN = 0.05  # at one shape of many, each of which has its own chance to differ by noise
_RESAMPLES = 2000


class Ratio(Frozen):
    """A speedup and its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def is_gain(self) -> bool:
        return self.low > 1 + NOISE

    @property
    def is_loss(self) -> bool:
        return self.high < 1 - NOISE

    def __str__(self) -> str:
        return f"{self.value:.2f}x [{self.low:.2f}, {self.high:.2f}]"


def speedup(of: Times, over: Times, shapes: Collection[str] | None = None) -> Ratio:
    """The geometric mean, over shapes, of the ratio of medians. Both must come from the same interleaved benchmark.

    The interval is a bootstrap over sample indices, so a drift that both contenders felt cancels out.
    """
    rng, logs, resampled = np.random.default_rng(0), [], []
    for shape in shapes or of.samples:
        new, old = np.array(of.samples[shape]), np.array(over.samples[shape])
        picks = rng.integers(len(new), size=(_RESAMPLES, len(new)))
        logs.append(math.log(np.median(old) / np.median(new)))
        resampled.append(np.log(np.median(old[picks], axis=1) / np.median(new[picks], axis=1)))
    low, high = np.exp(np.quantile(np.mean(resampled, axis=0), [0.025, 0.975]))
    return Ratio(value=round(math.exp(np.mean(logs)), 4), low=round(low, 4), high=round(high, 4))


def earns_lead(of: Times, over: Times) -> bool:
    """Whether the mean is a sure gain, or one shape is and none loses. Many shapes would thin that gain out."""
    whole = speedup(of, over)
    if whole.is_gain or whole.value <= 1:
        return whole.is_gain
    shapes = [speedup(of, over, [shape]) for shape in of.samples]
    return any(each.low > 1 + SHAPE_GAIN for each in shapes) and not any(each.is_loss for each in shapes)


def geometric_mean(values: Iterable[float]) -> float:
    return math.exp(np.mean(np.log(list(values))))
