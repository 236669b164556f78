"""Works out a reference whose intermediates are too large, such as attention's scores, a part at a time.

The tensors stay whole and nothing repeats, so the check is that of the whole reference.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kforge_toolchain.check.observe import Observer, Operation, evaluate, module_of
from kforge_toolchain.check.split import Part, Run, Split, find_split
from kforge_toolchain.task import Sizes, Task, Tensor
from kforge_toolchain.task.draw import Arrays

Excess = Callable[[Task, Sizes], float]  # the bytes by which a reference's intermediates at those sizes do not fit


@dataclass(frozen=True)
class Parts:
    """`cuts` has each split with the length of its parts, outermost first. `derived` has those of inputs' `from`."""

    cuts: tuple[tuple[Split, int], ...] = ()
    derived: Mapping[str, "Parts"] = field(default_factory=dict)

    def largest(self, sizes: Sizes) -> dict[str, int]:
        return {**sizes, **{split.dimension: length for split, length in self.cuts}}

    def further_terms(self, tensor: Tensor, sizes: Sizes) -> int:
        """How many more entries an output adds up than one part does."""
        summed = [(sizes[split.dimension], length) for split, length in self.cuts if split.axis(tensor) is None]
        return math.prod(size for size, _ in summed) - math.prod(length for _, length in summed)

    def outputs(self, task: Task, run: Run, sizes: Sizes, inputs: Arrays, observer: Observer) -> Arrays:
        if not self.cuts:
            return run(sizes, inputs, observer)
        (split, length), inner = self.cuts[0], functools.partial(Parts(self.cuts[1:]).outputs, task, run)
        total = sizes[split.dimension]
        parts = [Part(start, min(length, total - start)) for start in range(0, total, length)]
        results = split.each(task, sizes, inputs, observer, inner, parts)
        return split.joined(task, results, lambda pieces, axis: module_of(pieces[0]).concatenate(pieces, axis))

    def derive(self, task: Task, tensor: Tensor, sizes: Sizes, arrays: Arrays, xp: Any) -> Any:
        """An input's `from`, or None where that needs no parts."""
        if tensor.name not in self.derived:
            return None
        own = _deriving(task, tensor)

        def run(sizes: Sizes, inputs: Arrays, observer: Observer) -> Arrays:
            return evaluate(own, sizes, inputs, xp, observer)

        return self.derived[tensor.name].outputs(own, run, sizes, arrays, Operation.__call__)[tensor.name]


def find_parts(task: Task, folder: Path, sizes: Sizes, excess: Excess) -> Parts | None:
    """Parts whose intermediates fit. Indices need the whole, as a kernel's ties are matched among all rows."""
    if not all(tensor.dtype.is_float for tensor in task.outputs) or not (parts := _cut(task, folder, sizes, excess)):
        return None
    drawn = (each for each in task.inputs if each.expression and "random" not in each.expression)
    derived = {each.name: _cut(_deriving(task, each), folder, sizes, excess) for each in drawn}
    return dataclasses.replace(parts, derived={name: own for name, own in derived.items() if own and own.cuts})


def _cut(task: Task, folder: Path, sizes: Sizes, excess: Excess) -> Parts | None:
    """Cuts one dimension after another. One whose parts share sums takes more passes, and so comes last."""

    def over(parts: Parts) -> float:
        return excess(task, parts.largest(sizes))

    def further(parts: Parts, split: Split) -> Parts:
        length = sizes[split.dimension]
        while length > 1 and over(Parts((*parts.cuts, (split, length)))) > 0:
            length = -(-length // 2)
        return Parts((*parts.cuts, (split, length)))

    parts, sharing = Parts(), list[Split]()
    for name in task.dimensions:
        if over(parts) <= 0:
            break
        helps = excess(task, parts.largest(sizes) | {name: 1}) < over(parts)
        if helps and (split := find_split(task, folder, name)):
            if split.passes:
                sharing.append(split)
            else:
                parts = further(parts, split)
    return next((each for each in (parts, *(further(parts, split) for split in sharing)) if over(each) <= 0), None)


def _deriving(task: Task, tensor: Tensor) -> Task:
    """The task whose reference is an input's `from`."""
    assert tensor.expression
    plain, shape = tensor.model_copy(update={"expression": None}), "".join(f"{axis}, " for axis in tensor.shape)
    reference = f"{tensor.name} = np.broadcast_to((\n{tensor.expression}\n), ({shape}))"
    inputs = (*task.inputs[: task.inputs.index(tensor)], plain)
    return task.model_copy(update={"inputs": inputs, "outputs": (plain,), "reference": reference, "dialect": "numpy"})
