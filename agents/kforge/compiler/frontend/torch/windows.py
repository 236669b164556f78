"""NumPy for convolutions and pools."""

from typing import Any

import torch

from kforge.compiler.frontend.numpy.windows import options_text
from kforge.compiler.frontend.torch.as_numpy import Operands, over
from kforge.compiler.frontend.torch.capture import Node
from kforge.compiler.frontend.torch.code import Text
from kforge.compiler.frontend.torch.views import ViewCode
from kforge_toolchain.task.windows import Window, window_of


class WindowCode(ViewCode):
    @property
    def _rank(self) -> int:
        """The axes that the operator's window has, as its name says."""
        return int(next(letter for letter in self._name if letter.isdigit()))

    def _numbers(self, value: Any) -> Any:
        """Of an option, which a size that varies cannot be."""
        if isinstance(value, list | tuple | torch.Size):
            return list(map(self._numbers, value))
        text = self.axes.formula(value.meta["val"] if isinstance(value, torch.fx.Node) else value)
        self._require(text.lstrip("-").isdigit())
        return int(text)

    def _windowed(self, function: str, x: Node, *arguments: str) -> str:
        """An image without a batch gets one."""
        is_single: bool = x.meta["val"].ndim == self._rank + 1
        return f"nn.{function}({', '.join([self.text(x) + '[None]' * is_single, *arguments])})" + "[0]" * is_single

    def _write_conv1d(self, o: Operands) -> str:
        taps, padding = self._numbers(o["weight"].meta["val"].shape[2:]), o["padding"]
        steps = self._numbers(o["stride"]), 0 if isinstance(padding, str) else self._numbers(padding)
        window = window_of(self._rank + 2, taps, *steps, self._numbers(o["dilation"]))
        if padding == "same":
            window = tuple(axis._replace(before=(axis.reach - 1) // 2, after=axis.reach // 2) for axis in window)
        options = options_text(window, is_pool=False) + [f"groups={self.text(o['groups'])}"] * (o["groups"] != 1)
        if any(extra := self._numbers(o.get("output_padding", []))):
            options.append(f"output_padding={extra}")
        function = "conv_transpose" if "transpose" in self._name else "conv"
        text = self._windowed(function, o["x"], self.text(o["weight"]), *options)
        return text if o["bias"] is None else f"{text} + {self.text(o['bias'])}[:{', None' * self._rank}]"

    _write_conv2d = _write_conv3d = _write_conv1d
    _write_conv_transpose1d = _write_conv_transpose2d = _write_conv_transpose3d = _write_conv1d

    def _pool_window(self, o: Operands) -> tuple[Window, Window]:
        """As it is given, and with the padding after each axis that `ceil_mode` amounts to."""
        options = o["kernel_size"], o["stride"] or o["kernel_size"], o["padding"], o.get("dilation", 1)
        window = window_of(self._rank + 2, *map(self._numbers, options))
        if not o["ceil_mode"]:
            return window, window
        found = []
        for axis, size in zip(window, o["x"].meta["val"].shape[-self._rank :], strict=True):
            longer, size = axis._replace(after=axis.after + axis.stride - 1), _hint(size)
            starts_inside = (longer.windows(size) - 1) * axis.stride < size + axis.before
            found.append(longer if starts_inside else axis._replace(after=axis.after - 1))
        return window, tuple(found)

    def _write_max_pool1d(self, o: Operands) -> Text:
        text = self._windowed("max_pool", o["x"], *_pool_options(self._pool_window(o)[1]))
        return [text] if self._name.endswith("indices") else text

    _write_max_pool2d = _write_max_pool3d = _write_max_pool1d
    _write_max_pool1d_with_indices = _write_max_pool2d_with_indices = _write_max_pool3d_with_indices = _write_max_pool1d

    def _write_avg_pool1d(self, o: Operands) -> str:
        """It divides by the elements of a window that lie in the image, or with `count_include_pad` in its padding."""
        given, window = self._pool_window(o)
        total = self._windowed("sum_pool", o["x"], *_pool_options(window))
        if divisor := o.get("divisor_override"):
            return f"{total} / {self.text(divisor)}"
        fixed, counts = 1, []
        for at, (axis, own, size) in enumerate(
            zip(window, given, self.axes.shape(o["x"])[-self._rank :], strict=True), -self._rank
        ):
            counted = own.before if o["count_include_pad"] else 0
            if max(axis.before, axis.after) <= counted:
                fixed *= axis.taps
                continue
            starts = f"np.arange({self.axes.shape(self._node)[at]}) * {axis.stride} - {axis.before}"
            start = self.let("start", f"({starts})" + f"[:{', None' * (-1 - at)}]" * (at < -1))
            counts.append(f"(np.minimum({start} + {axis.taps}, {size} + {counted}) - np.maximum({start}, {-counted}))")
        return f"{total} / ({' * '.join([str(fixed)] * (fixed > 1 or not counts) + counts)})"

    _write_avg_pool2d = _write_avg_pool3d = _write_avg_pool1d

    def _write_adaptive_avg_pool1d(self, o: Operands) -> str:
        return self._adaptive(o["x"], "mean")

    _write_adaptive_avg_pool2d = _write_adaptive_avg_pool3d = _write_adaptive_avg_pool1d

    def _write_adaptive_max_pool1d(self, o: Operands) -> Text:
        return [self._adaptive(o["x"], "max")]

    _write_adaptive_max_pool2d = _write_adaptive_max_pool3d = _write_adaptive_max_pool1d

    def _adaptive(self, x: Node, function: str) -> str:
        """Axis by axis. Window i of n goes from `i * size // n` up to `(i + 1) * size / n`, rounded up."""
        text, rank = self.text(x), x.meta["val"].ndim
        result = self._node.meta["val"][0] if function == "max" else self._node.meta["val"]
        sizes, counts = self.axes.shape(x), list(map(self.axes.formula, result.shape))
        axes = [axis for axis in range(rank - self._rank, rank) if sizes[axis] != counts[axis]]
        if whole := [axis for axis in axes if counts[axis] == "1"]:
            text = f"{text}.{function}({over(whole)})"
        for axis in (axis for axis in axes[::-1] if axis not in whole):
            size, count, after = f"({sizes[axis]})", f"({counts[axis]})", ", None" * (rank - 1 - axis)
            start = self.let("start", f"np.arange({count})[:, None] * {size} // {count}")
            end = self.let("end", f"((np.arange({count})[:, None] + 1) * {size} + {count} - 1) // {count}")
            places = self.let("places", f"{start} + np.arange(({size} + 2 * {count} - 2) // {count})")
            taken = f"np.take({text}, np.minimum({places}, {end} - 1), axis={axis})"
            if function == "mean":
                total = f"np.where(({places} < {end})[:, :{after}], {taken}, 0).sum(axis={axis + 1})"
                text = self.let("pooled", f"{total} / ({end} - {start})[:, 0{after}]")
            else:
                text = self.let("pooled", f"{taken}.max(axis={axis + 1})")
        return text


def _hint(size: Any) -> int:
    return int(size if isinstance(size, int) else size.node.hint)


def _pool_options(window: Window) -> list[str]:
    taps = [axis.taps for axis in window]
    return [str(taps[0] if len(set(taps)) == 1 else taps), *options_text(window, is_pool=True)]
