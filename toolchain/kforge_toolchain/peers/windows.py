"""A reference's `nn` on PyTorch's tensors, by PyTorch's own convolutions and pools."""

import math
from typing import Any

import torch
from torch.nn import functional

from kforge_toolchain.task.windows import Window, window_of

Tensor = Any


class WindowFunctions:
    """`nn_NAME` is `nn.NAME`."""

    def nn_conv(
        self, x: Tensor, w: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> Any:
        x, steps = _evenly_padded(x, window_of(x.ndim, w.shape[2:], stride, padding, dilation))
        return getattr(functional, f"conv{x.ndim - 2}d")(x, w.to(x.dtype), None, *steps, groups)

    def nn_conv_transpose(
        self,
        x: Tensor,
        w: Tensor,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        output_padding: Any = 0,
        size: Any = None,
    ) -> Tensor:
        window = window_of(x.ndim, w.shape[2:], stride, padding, dilation, output_padding)
        counts = list(zip(window, x.shape[2:], strict=True))
        size = size or [axis.covered(count) for axis, count in counts]
        extra = [own - axis._replace(after=axis.before).covered(n) for own, (axis, n) in zip(size, counts, strict=True)]
        _, strides, dilations, befores, _ = zip(*window, strict=True)
        function, w = getattr(functional, f"conv_transpose{x.ndim - 2}d"), w.to(x.dtype)
        if min(befores) >= 0 and all(0 <= own < step for own, step in zip(extra, strides, strict=True)):
            return function(x, w, None, strides, befores, extra, groups, dilations)
        cuts = [cut for before, own in zip(befores[::-1], extra[::-1], strict=True) for cut in (-before, own - before)]
        return functional.pad(function(x, w, None, strides, 0, 0, groups, dilations), cuts)

    def nn_conv_weight(
        self, x: Tensor, dy: Tensor, size: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> Tensor:
        window = window_of(x.ndim, size, stride, padding, dilation)
        x, steps = _evenly_padded(x, window)
        shape = (dy.shape[1], x.shape[1] // groups, *(axis.taps for axis in window))
        return getattr(torch.nn.grad, f"conv{x.ndim - 2}d_weight")(x, shape, dy.to(x.dtype), *steps, groups)

    def nn_sum_pool(self, x: Tensor, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1) -> Tensor:
        window = window_of(x.ndim, size, stride or size, padding, dilation)
        taps = [axis.taps for axis in window]
        if x.ndim == 3 or any(axis.dilation > 1 for axis in window):
            return self.nn_conv(x, x.new_ones(x.shape[1], 1, *taps), stride or size, padding, dilation, x.shape[1])
        x, steps = _evenly_padded(x, window, is_pool=True)
        return getattr(functional, f"avg_pool{x.ndim - 2}d")(x, taps, *steps[:2], divisor_override=1)

    def nn_max_pool(self, x: Tensor, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1) -> Tensor:
        window = window_of(x.ndim, size, stride or size, padding, dilation)
        x, steps = _evenly_padded(x, window, -math.inf, is_pool=True)
        return getattr(functional, f"max_pool{x.ndim - 2}d")(x, [axis.taps for axis in window], *steps)

    def nn_argpool(self, x: Tensor, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1) -> Tensor:
        window = window_of(x.ndim, size, stride or size, padding, dilation)
        x, steps = _evenly_padded(x, window, -math.inf, is_pool=True)
        pool = getattr(functional, f"max_pool{x.ndim - 2}d")
        places = pool(x, [axis.taps for axis in window], *steps, return_indices=True)[1]
        number = torch.zeros_like(places)
        for at, (axis, pad) in enumerate(zip(window, steps[1], strict=True), 2):
            starts = torch.arange(places.shape[at], device=x.device).view(-1, *[1] * (x.ndim - 1 - at)) * axis.stride
            place = places // math.prod(x.shape[at + 1 :]) % x.shape[at]
            number = number * axis.taps + (place + pad - starts) // axis.dilation
        return number


def _evenly_padded(x: Tensor, window: Window, fill: float = 0, is_pool: bool = False) -> tuple[Tensor, list[Any]]:
    """With the stride, padding and dilation. It is padded here only where PyTorch's operator cannot do that."""
    _, strides, dilations, befores, afters = zip(*window, strict=True)
    if befores == afters and min(befores) >= 0 and not (is_pool and any(2 * a.before > a.taps for a in window)):
        return x, [strides, befores, dilations]
    pads = [pad for axis in window[::-1] for pad in (axis.before, axis.after)]
    return functional.pad(x, pads, value=fill), [strides, [0] * len(window), dilations]
