"""Reads a task file's `backward`."""

from pathlib import Path

from kforge_toolchain.task.backward import Backward
from kforge_toolchain.task.document import Value
from kforge_toolchain.task.fields import read_path
from kforge_toolchain.task.model import Task

KEYS = ("gradients", "baseline")


def read_backward(value: Value, task: Task, folder: Path) -> tuple[Backward, Path | None]:
    """Also gives the backward half's baseline, relative to `folder`."""
    fields = value.fields(KEYS, "backward: {gradients: [x, w]}", "`backward`")
    if "gradients" not in fields:
        value.fail("`backward` has no `gradients`; write it like backward: {gradients: [x, w]}")
    gradients = tuple(entry.text() for entry in fields["gradients"].entries("[x, w]"))
    return Backward(gradients=gradients), read_path(fields["baseline"], folder) if "baseline" in fields else None
