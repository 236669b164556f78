"""What a convolution's or a pool's node knows beyond its operands."""

from dataclasses import dataclass
from typing import NamedTuple

from kforge.compiler.ir.sizes import ONE, Shape, Size
from kforge_toolchain.task.windows import Window


class Image(NamedTuple):
    """A tensor as [batch, channels, ...], unit axes and all, or a filter. It lies in that order, or channels last."""

    shape: Shape
    channels_last: bool

    @property
    def axes(self) -> tuple[int, ...]:
        """Those of its node, outermost first."""
        order = (0, *range(2, len(self.shape)), 1) if self.channels_last else range(len(self.shape))
        return tuple(axis for axis in order if self.shape[axis] != ONE)


@dataclass(frozen=True)
class Geometry:
    window: Window
    groups: Size
    operands: tuple[Image, ...]
    result: Image
