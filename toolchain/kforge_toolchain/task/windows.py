"""`nn`, the convolutions, pools and recurrence of a NumPy reference. No value in them outgrows its tensors.

An export gets this module whole, so it imports nothing of kforge.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_MOST = 1 << 20  # of a window's reach, stride or padding: kernels hold coordinates in 32 bits


class Axis(NamedTuple):
    """Along one axis, tap `r` of window `i` lies at `i * stride + r * dilation - before`. A negative padding cuts."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def windows(self, size: Any) -> Any:
        return (size + (self.before + self.after - self.reach + self.stride)) // self.stride

    def covered(self, windows: Any) -> Any:
        """The least size that has so many windows."""
        return windows * self.stride - (self.before + self.after - self.reach + self.stride)


Window = tuple[Axis, ...]


def window_of(rank: int, taps: Any, stride: Any, padding: Any, dilation: Any, output_padding: Any = 0) -> Window:
    """For a tensor of `rank` axes. Each option is a number, or has one an axis. A padding may be (before, after)."""
    if not 3 <= rank <= 5:
        raise ValueError(f"`nn` takes [batch, channels] and one to three more axes, and this tensor has {rank} in all")

    def each(name: str, value: Any) -> list[Any]:
        values = list(value) if isinstance(value, tuple | list) else [value]
        if len(values) not in (1, rank - 2):
            raise ValueError(f"the {name} has {len(values)} values for {rank - 2} axes")
        return values * ((rank - 2) // len(values))

    found = []
    options = each("window", taps), each("stride", stride), each("dilation", dilation), each("padding", padding)
    for *steps, pads, extra in zip(*options, each("output padding", output_padding), strict=True):
        before, after = pads if isinstance(pads, tuple | list) else (pads, pads)
        axis = Axis(*map(operator.index, (*steps, before, after - extra)))
        if min(axis[:3]) < 1 or max(axis.reach, *map(abs, axis)) > _MOST:
            raise ValueError(f"a window, its stride and its dilation must be from 1 to {_MOST}, as must any padding")
        found.append(axis)
    return tuple(found)


class Windows:
    """Tensors are [batch, channels, ...] and filters as in PyTorch. `xp` is NumPy, or stands in for it."""

    def __init__(self, xp: Any) -> None:
        self._xp = xp

    def linear_scan(self, a: Any, b: Any, axis: int = -1) -> Any:
        """`h[t] = a[t] * h[t - 1] + b[t]` along `axis`, from `h[-1] = 0`. Each round doubles the steps taken."""
        xp = self._xp
        ones = xp.ones_like(a * 1.0 + b)
        a, b = (xp.moveaxis(each * ones, axis, 0) for each in (a, b))
        h, taken = xp.concatenate([a[:1] * 0 + b[:1], b[1:]]), 1
        while taken < h.shape[0]:
            h = xp.concatenate([h[:taken], a[taken:] * h[:-taken] + h[taken:]])
            a = xp.concatenate([a[:taken], a[taken:] * a[:-taken]])
            taken *= 2
        return xp.moveaxis(h, 0, axis)

    def conv(self, x: Any, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1) -> Any:
        window = window_of(x.ndim, w.shape[2:], stride, padding, dilation)
        _check_channels(x.shape[1], w.shape[1] * groups, w.shape[0], groups)
        y = self._xp.zeros((x.shape[0], w.shape[0], *_counts(window, x.shape[2:])))
        for tap, part in self._taps(x, window, 0.0):
            y += _product(_grouped(w[(..., *tap)][None], groups)[0], _grouped(part, groups)).reshape(y.shape)
        return y

    def conv_transpose(
        self,
        x: Any,
        w: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        output_padding: Any = 0,
        size: Sequence[int] | None = None,
    ) -> Any:
        """The gradient of `conv` by its input, whose last axes have the `size`."""
        window = window_of(x.ndim, w.shape[2:], stride, padding, dilation, output_padding)
        _check_channels(x.shape[1], w.shape[0], w.shape[0], groups)
        size = size or [axis.covered(count) for axis, count in zip(window, x.shape[2:], strict=True)]
        _check_counts(window, size, x.shape[2:])
        y = self._xp.zeros((x.shape[0], w.shape[1] * groups, *size))
        for tap in _each_tap(window):
            shifts = [divmod(r * axis.dilation - axis.before, axis.stride) for r, axis in zip(tap, window, strict=True)]
            phase = y[(..., *(slice(at, None, axis.stride) for (_, at), axis in zip(shifts, window, strict=True)))]
            if math.prod(phase.shape):
                part = self._placed(x, [shift for shift, _ in shifts], phase.shape[2:], 0.0)
                filters = _grouped(w[(..., *tap)][None], groups)[0].swapaxes(1, 2)
                phase += _product(filters, _grouped(part, groups)).reshape(phase.shape)
        return y

    def conv_weight(
        self, x: Any, dy: Any, size: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> Any:
        """The gradient of `conv` by a filter whose last axes have the `size`."""
        window = window_of(x.ndim, size, stride, padding, dilation)
        _check_channels(x.shape[1], x.shape[1] // groups * groups, dy.shape[1], groups)
        _check_counts(window, x.shape[2:], dy.shape[2:])
        dw = self._xp.zeros((dy.shape[1], x.shape[1] // groups, *(axis.taps for axis in window)))
        rows = _grouped(dy, groups)
        for tap, part in self._taps(x, window, 0.0):
            dw[(..., *tap)] = (rows @ _grouped(part, groups).swapaxes(2, 3)).sum(0).reshape(dw.shape[:2])
        return dw

    def sum_pool(self, x: Any, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1) -> Any:
        window = window_of(x.ndim, size, stride or size, padding, dilation)
        return sum((part for _, part in self._taps(x, window, 0.0)), 0.0)

    def max_pool(self, x: Any, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1) -> Any:
        best = -math.inf
        for _, part in self._taps(x, window_of(x.ndim, size, stride or size, padding, dilation), -math.inf):
            best = self._xp.maximum(part, best)
        return best

    def argpool(self, x: Any, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1) -> Any:
        """The number of the tap that `max_pool` gives its gradient to: the last NaN, or else the first maximum."""
        xp, window = self._xp, window_of(x.ndim, size, stride or size, padding, dilation)
        best, chosen = -math.inf, -1
        inside = self._taps(xp.ones((1, 1, *x.shape[2:])), window, 0.0)
        for number, ((_, part), (_, is_inside)) in enumerate(zip(self._taps(x, window, 0.0), inside, strict=True)):
            wins = ((part > best) | xp.isnan(part) | (chosen < 0)) & (is_inside > 0)
            best, chosen = xp.where(wins, part, best), xp.where(wins, number, chosen)
        return chosen

    def _taps(self, x: Any, window: Window, fill: float) -> Iterator[tuple[tuple[int, ...], Any]]:
        """What each tap meets in every window."""
        counts = _counts(window, x.shape[2:])
        spans = [(count - 1) * axis.stride + 1 for axis, count in zip(window, counts, strict=True)]
        if any(axis.before or axis.after for axis in window):
            lengths = [span + axis.reach - 1 for axis, span in zip(window, spans, strict=True)]
            x = self._placed(x, [axis.before for axis in window], lengths, fill)
        for tap in _each_tap(window):
            starts = (r * axis.dilation for r, axis in zip(tap, window, strict=True))
            key = (slice(at, at + span, axis.stride) for at, span, axis in zip(starts, spans, window, strict=True))
            yield tap, x[(..., *key)]

    def _placed(self, x: Any, starts: Sequence[int], lengths: Sequence[int], fill: float) -> Any:
        """Within last axes of these lengths, from the `starts` on. What lies outside is cut off."""
        result = self._xp.full((*x.shape[:2], *lengths), fill)
        ends = (min(at + size, length) for at, size, length in zip(starts, x.shape[2:], lengths, strict=True))
        to = [slice(max(at, 0), end) for at, end in zip(starts, ends, strict=True)]
        if all(own.start < own.stop for own in to):
            result[(..., *to)] = x[(..., *(slice(t.start - at, t.stop - at) for t, at in zip(to, starts, strict=True)))]
        return result


def _each_tap(window: Window) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(axis.taps) for axis in window))


def _counts(window: Window, sizes: Sequence[int]) -> list[int]:
    counts = [axis.windows(size) for axis, size in zip(window, sizes, strict=True)]
    if min(*counts, *sizes) < 1:
        raise ValueError(f"a window of {[axis.reach for axis in window]} does not fit in {list(sizes)} and its padding")
    return counts


def _check_counts(window: Window, sizes: Sequence[int], given: Sequence[int]) -> None:
    if _counts(window, sizes) != list(given):
        raise ValueError(f"axes of {list(sizes)} have {_counts(window, sizes)} windows, and not {list(given)}")


def _check_channels(given: int, wanted: int, filters: int, groups: int) -> None:
    if given != wanted or filters % groups:
        raise ValueError(f"{given} channels and {filters} filters for {wanted} channels do not make {groups} groups")


def _grouped(x: Any, groups: int) -> Any:
    """As [batch, group, channel, all else]."""
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, -1)


def _product(filters: Any, values: Any) -> Any:
    return filters * values if filters.shape[-1] == 1 else filters @ values
