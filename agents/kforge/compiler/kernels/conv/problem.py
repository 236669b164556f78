"""A convolution or a pool at some sizes, as its cost models see it."""

import math
from typing import NamedTuple

from kforge.compiler.ir.sizes import ONE, Shape
from kforge_toolchain.task.windows import Axis, Window


class Problem(NamedTuple):
    """Always with three axes. `inputs` and `outputs` are one group's channels.

    `pixels` is the extent of the result, or of its gradient where that is an operand. `bytes` is all that it must move.
    """

    op: str
    window: Window
    channels_last: bool
    is_depthwise: bool
    batch: int
    groups: int
    inputs: int
    outputs: int
    pixels: tuple[int, ...]
    image: tuple[int, ...]
    operand_bytes: tuple[int, ...]
    bytes: int
    in_tf32: bool
    writes: int
    epilogue_instructions: int

    @property
    def phases(self) -> list[int]:
        return [axis.stride if self.op == "conv_transpose" else 1 for axis in self.window]

    @property
    def image_elements(self) -> int:
        return self.batch * self.groups * self.inputs * math.prod(self.image)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.window)

    @property
    def points(self) -> int:
        return self.batch * math.prod(self.pixels)


def three_axes(window: Window) -> Window:
    return (Axis(),) * (3 - len(window)) + window


def five_axes(shape: Shape) -> Shape:
    return (*shape[:2], *[ONE] * (5 - len(shape)), *shape[2:])
