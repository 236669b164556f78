"""A reference's `nn`, its convolutions and pools: for traced arrays, and printed from their nodes."""

import functools
from collections.abc import Sequence
from typing import Any

from kforge.compiler.frontend.numpy.array import Array, as_size, lift
from kforge.compiler.frontend.numpy.registry import as_shape, traces
from kforge.compiler.ir import windows
from kforge.compiler.ir.errors import Untraceable
from kforge.compiler.ir.graph import Node
from kforge.compiler.ir.sizes import ONE
from kforge_toolchain.task.windows import Window, window_of


def _window(x: Any, taps: Any, *options: Any) -> Window:
    sizes = as_shape(taps)
    for size in (size for size in sizes if size.expr.constant is None):
        raise Untraceable(
            f"a window of {size}, which may vary; write it as a number, or add a constraint that fixes it"
        )
    return window_of(len(lift(x).shape), [size.expr.constant for size in sizes], *options)


@traces("nn.conv")
def _conv(x: Any, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1) -> Array:
    window = _window(x, w.shape[2:], stride, padding, dilation)
    return Array(windows.conv(lift(x), lift(w), window, as_size(groups)))


@traces("nn.conv_transpose")
def _conv_transpose(
    x: Any,
    w: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    output_padding: Any = 0,
    size: Any = None,
) -> Array:
    window = _window(x, w.shape[2:], stride, padding, dilation, output_padding)
    return Array(windows.conv_transpose(lift(x), lift(w), window, as_size(groups), size and as_shape(size)))


@traces("nn.conv_weight")
def _conv_weight(
    x: Any, dy: Any, size: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Array:
    return Array(windows.conv_weight(lift(x), lift(dy), _window(x, size, stride, padding, dilation), as_size(groups)))


def _pool(op: str, x: Any, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1) -> Array:
    return Array(windows.pool(op, lift(x), _window(x, size, size if stride is None else stride, padding, dilation)))


for _op in ("sum_pool", "max_pool", "argpool"):
    traces(f"nn.{_op}")(functools.partial(_pool, _op))


def call_text(each: Node, operands: Sequence[str]) -> str:
    """The call that gives a convolution's or a pool's node."""
    geometry = windows.geometry_of(each)
    given = list(operands)
    if each.op not in ("conv", "conv_transpose"):
        given.append(str([axis.taps for axis in geometry.window]))
    given += options_text(geometry.window, is_pool=not operands[1:])
    if operands[1:] and geometry.groups != ONE:
        given.append(f"groups={geometry.groups}")
    if each.op == "conv_transpose":
        given.append(f"size=[{', '.join(map(str, geometry.result.shape[2:]))}]")
    return f"nn.{each.op}({', '.join(given)})"


def options_text(window: Window, is_pool: bool) -> list[str]:
    """The stride, the padding and the dilation, unless they are the defaults."""
    taps, strides, dilations, befores, afters = map(list, zip(*window, strict=True))
    pads = befores if befores == afters else list(zip(befores, afters, strict=True))
    ones = [1] * len(window)
    options = {"stride": (strides, taps if is_pool else ones), "padding": (pads, [0] * len(window))}
    return [
        f"{name}={own[0] if len(set(own)) == 1 and isinstance(own[0], int) else own}"
        for name, (own, default) in (options | {"dilation": (dilations, ones)}).items()
        if own != default
    ]
