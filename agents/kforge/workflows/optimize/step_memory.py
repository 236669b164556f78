"""The memory of a training step, as estimated from its tensors and the built-in Coder's plans."""

from typing import NamedTuple

from kforge.codegen import Untraceable
from kforge.compiler.schedule.workspace import bytes_taken
from kforge.roles.planning import Planning
from kforge_toolchain.device import Device
from kforge_toolchain.task import Task
from kforge_toolchain.task.passes import Passes


class Memory(NamedTuple):
    """Bytes beyond the inputs: at the most, and between the forward and the backward pass."""

    peak: int
    kept: int


def memory_of(split: Passes, device: Device) -> Memory:
    """At the timed shape where the peak is highest. Each pass has its workspace only while it runs."""
    forward, backward = (_workspace(task, device) for task in (split.forward, split.backward))

    def at(shape: str) -> Memory:
        kept = _written(split.forward, shape)
        return Memory(kept + max(forward[shape], backward[shape] + _written(split.backward, shape)), kept)

    return max(map(at, split.forward.shapes))


def _written(task: Task, shape: str) -> int:
    return sum(each.nbytes(task.shapes[shape]) for each in task.outputs)


def _workspace(task: Task, device: Device) -> dict[str, int]:
    """Of the likeliest plan's intermediates. Nothing is known of a task that the built-in Coder cannot take."""
    try:
        planning = Planning(task, device)
    except Untraceable:
        return dict.fromkeys(task.shapes, 0)
    selector, schedules = planning.planner.selector, planning.favourite.shapes
    return {shape: bytes_taken(selector, schedules[shape], sizes) for shape, sizes in task.shapes.items()}
