"""Which sizes a task allows, and the allowed ones nearest to a wish."""

from kforge_toolchain.task.dims import evaluate
from kforge_toolchain.task.model import Sizes, Task


def is_valid(task: Task, sizes: Sizes) -> bool:
    return all(evaluate(each, sizes) for each in task.constraints)


def fit_shape(task: Task, wanted: Sizes) -> dict[str, int] | None:
    return dict(wanted) if is_valid(task, wanted) else None
