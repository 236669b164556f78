"""Moves the elements of one result at random. Most of a deep reference's check goes here, so a GPU takes one pass."""

import functools
from typing import Any, NamedTuple

import numpy as np

from kforge_toolchain.check.observe import module_of

_IN_CUDA = """
const double reach = of_size * fabs(value) + (value != 0 ? tiny : 0) + of_spread * sqrt(fabs(squares)) + more;
result = isfinite(reach) ? start + reach * (2 * double(even) - 1) * strength : start;
"""


class Reach(NamedTuple):
    """How far a value may move: a share of its size, `tiny` unless it is zero, a share of √`squares`, and `more`."""

    of_size: Any
    tiny: Any = 0.0
    of_spread: Any = 0.0
    squares: Any = 0.0
    more: Any = 0.0


def moved(start: Any, value: Any, reach: Reach, even: Any, strength: float) -> Any:
    """`start` plus a move of `value`. `even` is in [0, 1], from all of the reach down to all of it up."""
    if (xp := module_of(value)) is not np:
        wide = (xp.asarray(x, np.float64) if getattr(x, "ndim", 0) else float(x) for x in (start, *reach, strength))
        return _kernel(xp)(value.astype(np.float64, copy=False), even, *wide)
    far = np.fabs(value, dtype=np.float64)
    far *= reach.of_size
    far += reach.tiny * (value != 0)
    far += reach.of_spread * abs(reach.squares) ** 0.5 + reach.more
    return start + finite(far) * ((2 * even - 1) * strength)


def finite(values: Any) -> Any:
    xp = module_of(values)
    return xp.where(xp.isfinite(values), values, 0)


@functools.cache
def _kernel(cupy: Any) -> Any:
    wide = ", ".join(f"float64 {name}" for name in ("start", *Reach._fields, "strength"))
    return cupy.ElementwiseKernel(f"float64 value, E even, {wide}", "float64 result", _IN_CUDA, "kforge_moved")
