"""Checks tensors too large for a float64 reference, by repeating one block of data along a dimension.

That works where the reference treats the dimension's entries alike, wherever they stand: see `check.split`.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kforge_toolchain.check.observe import Observer
from kforge_toolchain.check.split import Part, Run, Split, find_split
from kforge_toolchain.task import Sizes, Task, Tensor
from kforge_toolchain.task.draw import Arrays

# An input made with one of these has an order, which a kernel may rely on and which repeating would break.
_ORDERED = re.compile(r"sort|cumsum|accumulate|arange|linspace|permut|unique|tri[lu]|eye")


class Span(NamedTuple):
    """The `length` entries of a tensor from `start` on are those of the block from `offset` on."""

    start: int
    offset: int
    length: int


@dataclass(frozen=True)
class Tiling:
    """Data repeats every `period` entries of the split's dimension.

    With `summed`, the reference adds up its entries. Over like repeats, half of them would give the same mean. So the
    whole block comes once, its first half fills up two thirds of the tensor, and its last half the rest.
    """

    split: Split
    period: int
    summed: bool

    @property
    def dimension(self) -> str:
        return self.split.dimension

    def block(self, sizes: Sizes) -> dict[str, int]:
        return {**sizes, self.dimension: self.period}

    def splits(self, tensor: Tensor) -> bool:
        return self.dimension in tensor.shape

    def cut(self, tensor: Tensor, values: Any, start: int, stop: int) -> Any:
        if not self.splits(tensor):
            return values
        return values[(slice(None),) * tensor.shape.index(self.dimension) + (slice(start, stop),)]

    def spans(self, total: int) -> Iterator[Span]:
        yield Span(0, 0, min(self.period, total))
        step = min(self.period // 2 | 1, self.period) if self.summed else self.period
        for start in range(self.period, total, step):
            yield Span(start, self.period - step if 3 * start >= 2 * total else 0, min(step, total - start))

    def pieces(self, tensor: Tensor, whole: Any, block: Any) -> Iterator[tuple[Span, Any, Any]]:
        """Each repeat, its part of `whole`, and the part of `block` that goes with it."""
        for span in self.spans(whole.shape[tensor.shape.index(self.dimension)] if self.splits(tensor) else 1):
            part = self.cut(tensor, whole, span.start, span.start + span.length)
            yield span, part, self.cut(tensor, block, span.offset, span.offset + span.length)

    def outputs(self, task: Task, run: Run, sizes: Sizes, inputs: Arrays, observer: Observer) -> Arrays:
        """One block of each output that has the dimension, and the whole of each other. `run` is the reference."""
        later = Counter((span.offset, span.length) for span in self.spans(sizes[self.dimension]) if span.start)
        parts = [Part(0, self.period), *(Part(*place, count) for place, count in later.items() if self.summed)]
        results = self.split.each(task, sizes, inputs, observer, run, parts)
        return self.split.joined(task, results, lambda pieces, axis: pieces[0])


def find_tiling(task: Task, folder: Path, sizes: Sizes, dimension: str, elements: int) -> Tiling | None:
    """A tiling of that dimension whose block's largest tensor has about that many elements, if there is one."""
    for tensor in task.tensors:
        uses = [axis for axis in (*tensor.shape, *(tensor.range or ())) if re.search(rf"\b{dimension}\b", axis)]
        if uses not in ([], [dimension]) or (uses and dimension not in tensor.shape):
            return None
        if uses and _ORDERED.search(tensor.expression or ""):
            return None
    widths = [tensor.count({**sizes, dimension: 1}) for tensor in task.tensors if dimension in tensor.shape]
    if not (split := find_split(task, folder, dimension)) or split.positions:
        return None
    # An odd period is no power of two, so an offset that wraps round lands on other data.
    period = min(max(elements // max(widths), 2) | 1, sizes[dimension])
    return Tiling(split, period, bool(split.passes) or any(dimension not in tensor.shape for tensor in task.outputs))
