"""NumPy's cumulative functions, the linear recurrence that a reference has beside them, and `argmax` and `argmin`."""

import functools
from typing import Any

from kforge.compiler.frontend.numpy.array import Array, lift
from kforge.compiler.frontend.numpy.functions import astype
from kforge.compiler.frontend.numpy.registry import axes_of, traces
from kforge.compiler.frontend.numpy.shapes import reshape
from kforge.compiler.ir import views
from kforge.compiler.ir.picks import PICKS, pick
from kforge.compiler.ir.scans import SCANS, scan


def _accumulate(op: str, array: Any, axis: Any = 0, dtype: Any = None) -> Array:
    (along,) = axes_of(array, axis)
    return Array(scan(op, along, lift(astype(array, dtype))))


def _cumulative(op: str, a: Any, axis: Any = None, dtype: Any = None) -> Array:
    return _accumulate(op, reshape(a, -1), 0, dtype) if axis is None else _accumulate(op, a, axis, dtype)


# By the name of the ufunc
ACCUMULATES = {
    each.ufunc: traces(f"{each.ufunc}.accumulate")(functools.partial(_accumulate, each.name))
    for each in SCANS.values()
    if each.ufunc
}
traces("cumsum", method=True)(functools.partial(_cumulative, "sum"))
traces("cumprod", method=True)(functools.partial(_cumulative, "prod"))


@traces("nn.linear_scan")
def _linear_scan(a: Any, b: Any, axis: Any = -1) -> Array:
    factors, terms = lift(a), lift(b)
    (along,) = axes_of(Array(views.broadcast(terms, views.common_shape([factors.shape, terms.shape]))), axis)
    return Array(scan("linear", along, factors, terms))


def _pick(op: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    rank = len(lift(a).shape)
    if axis is None:
        return Array(views.arrange(pick(op, lift(reshape(a, -1)), 0), [None] * rank * keepdims))
    (along,) = axes_of(a, axis)
    return Array(views.arrange(pick(op, lift(a), along), [each for each in range(rank) if keepdims or each != along]))


for _name in PICKS:
    traces(_name, method=True)(functools.partial(_pick, _name))
