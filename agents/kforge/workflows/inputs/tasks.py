"""Finds a task by its path, or a shipped one by its bare name. A .py file is a KernelBench problem."""

import difflib
import os
from pathlib import Path

from kforge.workflows.inputs.problems import load_problem
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import TaskFile, load_task

PathLike = str | os.PathLike[str]


def shipped_tasks() -> dict[str, Path]:
    """The shipped tasks by name. A wheel holds them inside the package, and a checkout at its top."""
    package = Path(__file__).parents[2]
    folder = next(path for path in (package / "shipped/tasks", package.parent.parent / "tasks") if path.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_task(name: PathLike) -> TaskFile:
    path = Path(name)
    if path.suffix.lower() == ".py":
        return load_problem(path)
    if path.is_file() or path.suffix or len(path.parts) != 1:
        return load_task(path)
    shipped = shipped_tasks()
    if path.name not in shipped:
        close = difflib.get_close_matches(path.name, shipped, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the shipped tasks are {', '.join(shipped)}"
        raise InputError(f"{path}: no such task file, and no shipped task of that name; {hint}")
    return load_task(shipped[path.name])
