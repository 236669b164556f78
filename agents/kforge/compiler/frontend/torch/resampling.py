"""NumPy for the operators that change an image's resolution, or cut it into patches."""

import numpy as np

from kforge.compiler.frontend.torch.as_numpy import Operands
from kforge.compiler.frontend.torch.windows import WindowCode


class ResamplingCode(WindowCode):
    def _resized(self, o: Operands) -> list[tuple[int, str, str]]:
        """Each axis that changes, with its size before and after. A factor must be their ratio at any size."""
        self._require("scale_factors" in o and all(float(each).is_integer() for each in o["scale_factors"] or ()))
        sizes = enumerate(zip(self.axes.shape(o["x"]), self.axes.shape(self._node), strict=True))
        return [(axis, before, after) for axis, (before, after) in sizes if before != after]

    def _write_upsample_nearest1d(self, o: Operands) -> str:
        """PyTorch multiplies by the ratio in float32. Where that rounds down, it may take the element before."""
        text = self.text(o["x"])
        for axis, *_ in self._resized(o):
            times = self.axes.quotient(self._node.meta["val"].shape[axis], o["x"].meta["val"].shape[axis])
            self._require(times.isdigit() and int(times) > 1 and float(np.float32(1 / int(times))) >= 1 / int(times))
            text = f"np.repeat({text}, {times}, axis={axis})"
        return text

    _write_upsample_nearest2d = _write_upsample_nearest3d = _write_upsample_nearest1d

    def _write_upsample_linear1d(self, o: Operands) -> str:
        """Axis by axis. A position in the input is a fraction of whole numbers."""
        text, rank = self.text(o["x"]), o["x"].meta["val"].ndim
        for axis, before, after in self._resized(o)[::-1]:
            places, source = f"np.arange({after})", self.let("image", text)
            if o["align_corners"]:
                position, unit = f"{places} * ({before} - 1)", f"max({after} - 1, 1)"
            else:
                position, unit = f"np.maximum((2 * {places} + 1) * ({before}) - ({after}), 0)", f"(2 * ({after}))"
            position = self.let("position", position)
            low = self.let("low", f"{position} // {unit}")
            share = self.let("share", f"({position} % {unit} / {unit})[:{', None' * (rank - 1 - axis)}]")
            high = f"np.minimum({low} + 1, {before} - 1)"
            first, second = (f"np.take({source}, {at}, axis={axis})" for at in (low, high))
            text = f"(1 - {share}) * {first} + {share} * {second}"
        return text

    _write_upsample_bilinear2d = _write_upsample_trilinear3d = _write_upsample_linear1d

    def _write_pixel_shuffle(self, o: Operands) -> str:
        (*outer, channels, _, _), (*_, height, width) = self.axes.shape(self._node), self.axes.shape(o["x"])
        factor = self.text(o["upscale_factor"])
        return self._reordered(o, outer, [channels, factor, factor, height, width], (0, 3, 1, 4, 2))

    def _write_pixel_unshuffle(self, o: Operands) -> str:
        (*outer, channels, _, _), (*_, height, width) = self.axes.shape(o["x"]), self.axes.shape(self._node)
        factor = self.text(o["downscale_factor"])
        return self._reordered(o, outer, [channels, height, factor, width, factor], (0, 2, 4, 1, 3))

    def _reordered(self, o: Operands, outer: list[str], inner: list[str], order: tuple[int, ...]) -> str:
        axes = [*range(len(outer)), *(len(outer) + axis for axis in order)]
        split = f"{self.text(o['x'])}.reshape({', '.join([*outer, *inner])})"
        return f"{split}.transpose({axes}).reshape({', '.join(self.axes.shape(self._node))})"

    def _write_im2col(self, o: Operands) -> str:
        taps, gaps, pads, steps = (self._numbers(o[each]) for each in ("kernel_size", "dilation", "padding", "stride"))
        self._require(o["x"].meta["val"].ndim == 4)
        padded = f"np.pad({self.text(o['x'])}, {[(pad, pad) for pad in (0, 0, *pads)]})"
        reach = tuple(gap * (count - 1) + 1 for count, gap in zip(taps, gaps, strict=True))
        windows = self.let("windows", f"np.lib.stride_tricks.sliding_window_view({padded}, {reach}, axis=(2, 3))")
        taken = f"{windows}[:, :, {', '.join(f'::{step}' for step in (*steps, *gaps))}]"
        return f"{taken}.transpose([0, 1, 4, 5, 2, 3]).reshape({', '.join(self.axes.shape(self._node))})"
