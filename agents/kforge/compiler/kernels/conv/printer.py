"""Prints elementwise work for one element of an image, whose coordinates the kernel knows."""

from collections.abc import Mapping

from kforge.compiler.ir import Node
from kforge.compiler.ir.geometry import Image
from kforge.compiler.kernels.expressions import Code
from kforge.compiler.kernels.printer import Body, home
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Region


class ElementBody(Body):
    """No axis runs along a vector, so each load is of one element, and `at.offset` counts through all axes."""

    _ROW = "at.offset"

    def __init__(self, program: Program, group: Region, image: Image, known: Mapping[Node, str]) -> None:
        super().__init__(program, group, known)
        self._image, self._lane = image, -1
        self._counters = {self._ROW: tuple(range(len(group.shape)))}

    def value(self, each: Node) -> Code:
        return self._value(each, home(each))

    def _coordinate(self, loop: int) -> Code:
        axis = self._image.axes[loop]
        return Code(f"at.axis[{axis if axis < 2 else axis + 5 - len(self._image.shape)}]")
