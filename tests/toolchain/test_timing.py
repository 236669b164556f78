import numpy as np
import pytest

from kforge_toolchain.outcomes import Times
from kforge_toolchain.timing import earns_lead, speedup


def race(rng, gain):
    """35 laps with 1.5% jitter, rare long delays, and a drift that both contenders feel."""
    drift = np.linspace(1, 1.05, 35)

    def times(base):
        return Times(samples={"main": tuple(base * drift * (rng.normal(1, 0.015, 35) + (rng.random(35) < 0.05)))})

    return speedup(times(100 / gain), times(100))


def test_equal_kernels_never_gain_and_a_faster_one_does():
    rng = np.random.default_rng(0)
    assert not any(race(rng, 1).is_gain for _ in range(200))
    assert sum(race(rng, 1.05).is_gain for _ in range(200)) >= 190


def test_the_interval_holds_the_true_ratio():
    rng = np.random.default_rng(1)
    assert sum(ratio.low <= 1.3 <= ratio.high for ratio in (race(rng, 1.3) for _ in range(200))) >= 180


def test_shapes_count_by_their_geometric_mean():
    new, old = Times(samples={"a": (1,) * 9, "b": (8,) * 9}), Times(samples={"a": (8,) * 9, "b": (4,) * 9})
    assert speedup(new, old).value == pytest.approx(2)
    assert str(speedup(new, old, ["b"])) == "0.50x [0.50, 0.50]"


@pytest.mark.parametrize(
    ("gains", "leads"),
    [([], False), ([1.1], True), ([1.03], False), ([1.2, 0.95], False), ([1.08, *[0.99] * 12], False)],
    ids=["equal", "one shape", "slight", "another loses", "the mean loses"],
)
def test_a_gain_at_one_shape_of_many(gains, leads):
    rng = np.random.default_rng(0)

    def times(speeds):
        each = (tuple(100 / speed * rng.normal(1, 0.005, 35)) for speed in [*speeds, *[1] * (24 - len(speeds))])
        return Times(samples={str(shape): samples for shape, samples in enumerate(each)})

    new, old = times(gains), times([])
    assert not speedup(new, old).is_gain
    assert earns_lead(new, old) == leads
