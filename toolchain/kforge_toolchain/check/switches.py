"""Finds shapes at which a kernel changes its way of working, from the workspace that it asks for.

A workspace that falls while sizes grow marks such a place, most often where an output has enough tiles that its sums
are no longer split. `workspace_bytes` and `launch` must agree on that place, and no fixed shape lies near it.
"""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise

from kforge_toolchain.check.shapes import Shape, valid
from kforge_toolchain.task import Sizes, Task

_TERMS = 512  # enough for a split, and round, as thresholds are
_SIZES = range(64, 2049, 64)
_ELEMENTS = 1 << 22


def switches(task: Task, workspace_bytes: Callable[[Sizes], int]) -> Iterator[Shape]:
    """Each dimension in turn stays, while all others grow. Gives the first shape past the steepest fall."""
    for fixed in () if _derives_inputs(task) else task.dimensions:
        growing = valid(task, (dict.fromkeys(task.dimensions, size) | {fixed: _TERMS} for size in _SIZES))
        shapes = [shape for shape in growing if all(tensor.count(shape) <= _ELEMENTS for tensor in task.tensors)]
        asked = pairwise(map(workspace_bytes, shapes))
        falls = {place: after / before for place, (before, after) in enumerate(asked, 1) if after < before}
        if falls:
            yield shapes[min(falls, key=falls.__getitem__)]


def _derives_inputs(task: Task) -> bool:
    """Whether one input is made from another. On the way, as in a table of distances, that may take a size's cube."""
    names = {tensor.name for tensor in task.inputs}
    return any((names - {each.name}).intersection(re.findall(r"\w+", each.expression or "")) for each in task.inputs)
