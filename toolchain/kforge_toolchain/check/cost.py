"""What a reference will cost at a large shape, foretold from how it grows at small ones."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kforge_toolchain.check.observe import Operation, evaluate, is_array
from kforge_toolchain.task import Sizes, Task, fit_shape
from kforge_toolchain.task.draw import Data, draw_inputs
from kforge_toolchain.task.reference import ReferenceFailed

_BASE, _MOST_BYTES = 8, 1 << 22


@dataclass(frozen=True)
class Cost:
    """The elements of its largest intermediate, and how many operations it runs. Zero where that is not known."""

    elements: float = 0
    operations: float = 0


_Counts = tuple[Counter[int], Counter[int]]  # both of those, for each place in the reference's text


def reference_cost(task: Task, folder: Path, sizes: Sizes) -> Cost:
    if not (probes := _probes(task.model_dump_json(), folder)):
        return Cost()
    base, at_base, grown = probes

    def foretold(which: int) -> list[float]:
        # Each count is taken to be a product of powers of the sizes.
        return [
            count
            * math.prod(
                (sizes[name] / base[name]) ** max(0, round(math.log(max(more[which][site], 1) / count, factor)))
                for name, (factor, more) in grown.items()
            )
            for site, count in at_base[which].items()
        ]

    return Cost(max(foretold(0), default=0), sum(foretold(1)))


@functools.lru_cache(maxsize=4)
def _probes(task_json: str, folder: Path) -> tuple[Sizes, _Counts, dict[str, tuple[float, _Counts]]] | None:
    task = Task.model_validate_json(task_json)
    base = fit_shape(task, dict.fromkeys(task.dimensions, _BASE))
    if not base or task.nbytes(base) > _MOST_BYTES:
        return None
    larger = {name: fit_shape(task, base | {name: 2 * base[name]}) for name in base}
    try:
        grown = {
            name: (sizes[name] / base[name], _count(task, folder, sizes))
            for name, sizes in larger.items()
            if sizes and base[name] < sizes[name] <= 4 * base[name]
        }
        return base, _count(task, folder, base), grown
    except ReferenceFailed:
        return None


def _count(task: Task, folder: Path, sizes: Sizes) -> _Counts:
    elements, operations = Counter[int](), Counter[int]()

    def count(operation: Operation) -> Any:
        result = operation()
        elements[operation.site] = max(elements[operation.site], result.size if is_array(result) else 1, 1)
        operations[operation.site] += 1
        return result

    evaluate(task, sizes, draw_inputs(task, folder, sizes, Data(0)), np, count)
    return elements, operations
