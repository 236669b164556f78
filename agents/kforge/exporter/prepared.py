"""All that an export needs from running the task's Python. A finished run keeps it, so that exporting runs none."""

import hashlib
from pathlib import Path

from pydantic import ValidationError

from kforge.exporter.batch import independent_rows
from kforge.exporter.portable import portable_source
from kforge.exporter.ranges import derived_ranges
from kforge.exporter.trial import Trial, trial
from kforge.runs.folder import Run
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task

FILE = "export.json"


class Prepared(Frozen):
    """`task` is a digest. `rowwise` are the outputs whose rows follow each from the same row of the inputs alone.

    `ranges` has the [low, high) that each integer input with a `from` was seen to keep to.
    `portable` is the kernel for other cards, where the built-in Coder can write one.
    """

    task: str
    trial: Trial
    rowwise: tuple[str, ...]
    ranges: dict[str, tuple[str, str]]
    portable: Source | None = None


def prepare(task: Task, folder: Path) -> Prepared:
    """It runs the task's Python."""
    return Prepared(
        task=_digest(task),
        trial=trial(task, folder),
        rowwise=independent_rows(task, folder),
        ranges=derived_ranges(task, folder),
        portable=portable_source(task),
    )


def stored(task: Task, folder: Path) -> Prepared | None:
    """None where the run in that folder has none for its task."""
    try:
        found = Prepared.model_validate_json((folder / FILE).read_bytes())
    except (OSError, ValidationError):
        return None
    return found if found.task == _digest(task) else None


def store(run: Run) -> None:
    if not stored(task := run.history.task, run.folder):
        run.write(FILE, prepare(task, run.folder).model_dump_json(indent=1) + "\n")


def _digest(task: Task) -> str:
    """Without defaults, so that a later field of tasks leaves it as it is."""
    return hashlib.sha256(task.model_dump_json(exclude_defaults=True).encode()).hexdigest()
