"""Finds the constraints under which a kernel passes that is rejected only away from the timed shapes."""

import math
import re
from collections.abc import Callable, Sequence

from kforge_toolchain.check.shapes import EMULATED_WORK, Shape, valid, work
from kforge_toolchain.task import Task

_ROUNDEST, _TRIES = 256, 3

Fault = Callable[[Task], str | None]  # a whole check's reason for a rejection
Probe = Callable[[Task, Sequence[Shape]], str | None]  # the same, for just those shapes in order


def constraints_to_offer(task: Task, reason: str, probe: Probe, fault: Fault) -> list[str]:
    """Empty unless the whole check passes with them. All hold at the timed shapes."""
    if not (failed := _shape_in(task, reason)) or failed in task.shapes.values():
        return []
    steps = _multiples(task, probe)
    if steps is None:
        return []
    found = [f"{name} % {step} == 0" for name, step in steps.items() if step > 1]
    for _ in range(_TRIES):
        narrow = task.model_copy(update={"constraints": (*task.constraints, *found)})
        if found and (again := fault(narrow)) is None:
            return found
        failed = _shape_in(task, again or "") if found else failed
        if not failed or not (bounds := _upper_bounds(narrow, failed, probe)):
            break
        found += bounds
    return []


def _shape_in(task: Task, reason: str) -> Shape | None:
    named = re.search(r"\bat " + ", ".join(rf"{name}=(\d+)" for name in task.dimensions), reason)
    return named and dict(zip(task.dimensions, map(int, named.groups()), strict=True))


def _multiples(task: Task, probe: Probe) -> dict[str, int] | None:
    """From a shape of whole tiles, one dimension after another gets ever less round. None if that shape fails too."""
    steps = {name: math.gcd(_ROUNDEST, *(sizes[name] for sizes in task.shapes.values())) for name in task.dimensions}
    while work(steps) > 4 * EMULATED_WORK:
        steps[max(steps, key=steps.__getitem__)] //= 2
    if not (start := valid(task, [steps])) or probe(task, start):
        return None
    base = start[0]
    for name in task.dimensions:
        lesser = [steps[name] >> shift for shift in range(1, steps[name].bit_length())]
        wanted = [base | {name: size} for step in lesser for size in (step, steps[name] + step)]
        allowed = [shape for shape in wanted if valid(task, [shape]) == [shape]]
        if not (reason := probe(task, allowed) if allowed else None):
            steps[name], base = 1, (allowed or [base])[-1]
        elif failed := _shape_in(task, reason):
            steps[name] = 2 * math.gcd(_ROUNDEST, failed[name])
            base = next((x for x in reversed(allowed) if x[name] % steps[name] == 0), base)
    return steps


def _upper_bounds(task: Task, failed: Shape, probe: Probe) -> list[str]:
    """For the dimension that has outgrown the timed ones most: the last power of two that passes.

    Where offsets overflow, no bound on one dimension would be enough.
    """
    if huge := [each for each in task.tensors if each.count(failed) >= 2**31]:
        products = (" * ".join(axis if axis.isalnum() else f"({axis})" for axis in each.shape) for each in huge)
        bounds = [f"{product} < {2**31}" for product in dict.fromkeys(products)]
        return [] if any(each.count(sizes) >= 2**31 for each in huge for sizes in task.shapes.values()) else bounds
    most = {name: max(sizes[name] for sizes in task.shapes.values()) for name in task.dimensions}
    name = max(most, key=lambda each: failed[each] / most[each])
    if failed[name] <= most[name]:
        return []
    powers = [1 << power for power in range(most[name].bit_length(), (failed[name] - 1).bit_length())]
    ladder = [shape for shape in valid(task, (failed | {name: size} for size in powers)) if shape[name] < failed[name]]
    first = _shape_in(task, (probe(task, ladder) if ladder else None) or "") or failed
    return [f"{name} <= {max([most[name], *(shape[name] for shape in ladder if shape[name] < first[name])])}"]
