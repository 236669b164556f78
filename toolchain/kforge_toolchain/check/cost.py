"""What a reference will cost at a large shape, foretold from how it grows at small ones."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kforge_toolchain.check.observe import CONVOLUTIONS, PRODUCTS, Operation, evaluate, is_array
from kforge_toolchain.task import Sizes, Task, fit_shape
from kforge_toolchain.task.dims import names_in
from kforge_toolchain.task.draw import Data, draw_inputs
from kforge_toolchain.task.reference import ReferenceFailed

_BASE, _MOST_BYTES = 8, 1 << 22


@dataclass(frozen=True)
class Cost:
    """The elements of its largest intermediate, how many operations it runs, and the largest batch of a GEMM.

    Each is zero where it is not known.
    """

    elements: float = 0
    operations: float = 0
    batch: float = 0


_Site = tuple[int, str]  # a place in the reference's text, and what is counted there: "elements" or "batch"
_Counts = dict[_Site, list[int]]  # a count for each result that the place gave


def reference_cost(task: Task, folder: Path, sizes: Sizes) -> Cost:
    if not (probes := _probes(task.model_dump_json(), folder)):
        return Cost()
    base, at_base, grown = probes

    def foretold(site: _Site, measure: Callable[[list[int]], int]) -> float:
        """The measure is taken to be a product of powers of the sizes."""
        count = total = float(measure(at_base[site]))
        for name, steps in grown.items():
            points = [(base[name], count), *((size, measure(more.get(site, [1]))) for size, more in steps)]
            (before, less), (size, last) = points[-2:]
            power = max(0, round(math.log(last / less, size / before)))
            start, known = (size, last) if steps[1:] else points[0]
            total *= known / count * (sizes[name] / start) ** power
        return total

    def measures(site: _Site) -> list[Callable[[list[int]], int]]:
        """One place may serve tensors of different shapes, whose largest grows with every size."""
        calls = len(at_base[site])
        fixed = all(len(more.get(site, ())) == calls for steps in grown.values() for _, more in steps)
        return [operator.itemgetter(call) for call in range(calls)] if fixed else [max]

    def largest(what: str) -> float:
        return max((foretold(site, each) for site in at_base if site[1] == what for each in measures(site)), default=0)

    operations = sum(foretold(site, len) for site in at_base if site[1] == "elements")
    return Cost(largest("elements"), operations, largest("batch"))


@functools.lru_cache(maxsize=4)
def _probes(task_json: str, folder: Path) -> tuple[Sizes, _Counts, dict[str, list[tuple[int, _Counts]]]] | None:
    task = Task.model_validate_json(task_json)
    base = fit_shape(task, dict.fromkeys(task.dimensions, _BASE))
    growing = [tensor for tensor in task.tensors if any(map(names_in, tensor.shape))]
    if not base or sum(tensor.nbytes(base) for tensor in growing) > _MOST_BYTES:
        return None

    def steps(name: str, at_base: _Counts) -> list[tuple[int, _Counts]]:
        """At twice the size, and unless all is linear at twice that: a window's offset makes a length look square."""
        found, size = list[tuple[int, _Counts]](), base[name]
        while (sizes := fit_shape(task, base | {name: 2 * size})) and size < sizes[name] <= 4 * size:
            found.append((size := sizes[name], more := _count(task, folder, sizes)))
            ratios = (max(more.get(site, [1])) / max(counts) for site, counts in at_base.items())
            powers = (math.log(each, size / base[name]) for each in ratios)
            if found[1:] or all(min(abs(each), abs(each - 1)) < 0.1 for each in powers):
                break
        return found

    try:
        at_base = _count(task, folder, base)
        return base, at_base, {name: found for name in base if (found := steps(name, at_base))}
    except ReferenceFailed:
        return None


def _count(task: Task, folder: Path, sizes: Sizes) -> _Counts:
    counts: _Counts = {}

    def count(operation: Operation) -> Any:
        result = operation()
        counts.setdefault((operation.site, "elements"), []).append(max(result.size, 1) if is_array(result) else 1)
        if operation.name in PRODUCTS - CONVOLUTIONS and is_array(result):
            counts.setdefault((operation.site, "batch"), []).append(max(math.prod(result.shape[:-2]), 1))
        return result

    evaluate(task, sizes, draw_inputs(task, folder, sizes, Data(0)), np, count)
    return counts
