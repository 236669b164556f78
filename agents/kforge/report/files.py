"""What a run keeps beside its log. A file that is missing or changed is said to be so, and is no error."""

import difflib
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from kforge.bench.result import FORMAT, Bench, Rival, TaskBench
from kforge.runs.folder import read_source
from kforge.runs.history import History
from kforge.runs.types import Call, Candidate
from kforge_toolchain.errors import InputError
from kforge_toolchain.source import MAX_BYTES, Source
from kforge_toolchain.text import read_text


class Diff(NamedTuple):
    """Unified. `note` says why there are no lines, or which headers they leave out."""

    lines: list[str]
    note: str | None = None

    def kinds(self) -> list[str]:
        """For each line: `file`, `hunk`, `added`, `removed` or `kept`."""
        kinds = [{"@": "hunk", "+": "added", "-": "removed"}.get(line[:1], "kept") for line in self.lines]
        for at in range(len(kinds) - 2):
            if [line[:4] for line in self.lines[at : at + 3]] == ["--- ", "+++ ", "@@ -"]:
                kinds[at : at + 2] = "file", "file"
        return kinds


def diff_of(folder: Path, history: History, candidate: Candidate) -> Diff:
    """Against its first parent, or without one against an empty file."""
    parent = history.candidates[candidate.parents[0]] if candidate.parents else None
    try:
        old, new = read_source(folder, parent) if parent else Source(text=""), read_source(folder, candidate)
    except InputError as error:
        return Diff([], f"There is no diff: {str(error).removeprefix(f'{folder}/')}.")
    lines = _unified(old.text, new.text, parent.path if parent else "/dev/null", candidate.path)
    for name in sorted(old.headers.keys() & new.headers.keys()):
        lines += _unified(old.headers[name], new.headers[name], name, name)
    added = ", ".join(sorted(new.headers.keys() - old.headers.keys()))
    return Diff(lines, f"New headers, not shown: {added}." if added else None)


def _unified(old: str, new: str, old_name: str, new_name: str) -> list[str]:
    before, after = (text.removesuffix("\n").split("\n") if text else [] for text in (old, new))
    return list(difflib.unified_diff(before, after, old_name, new_name, lineterm=""))


def prompt_of(folder: Path, call: str) -> str | None:
    try:
        return read_text(folder / Call.named(call).prompt_path, "prompt", 4 * MAX_BYTES)
    except InputError:
        return None


class Peers(NamedTuple):
    """`stale` says why these figures may not be the winner's."""

    bench: Bench
    task: TaskBench
    stale: str | None

    def caveat(self, rival: Rival, shapes: int) -> str:
        """What the mean speedup over that rival hides: shapes that were not timed, and shapes that were lost."""
        ratios = [shape.speedups[rival] for shape in self.task.shapes.values()]
        losses = sum(ratio.is_loss for ratio in ratios)
        partly = f"; only {len(ratios)} of {shapes} shapes" * (len(ratios) < shapes)
        return partly + f"; slower at {losses} of {len(ratios)} shapes" * (0 < losses < len(ratios))


def peers_of(folder: Path, history: History) -> Peers | str | None:
    """The run's part of the folder's `bench.json`, or why that is of no use, or None without the file."""
    try:
        bench = Bench.model_validate_json((folder / "bench.json").read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError):
        return "The folder's bench.json cannot be read, and is left out."
    if bench.format > FORMAT:
        return "The folder's bench.json is of a later kforge, and is left out."
    tasks = [task for task in bench.tasks if task.task == history.task.name]
    if len(tasks) > 1:
        tasks = [task for task in tasks if Path(task.run or "").name == folder.name]
    if not tasks:
        return "The folder's bench.json holds no figures of this run, and is left out."
    task, stale = tasks[-1], None
    if task.winner is not None and task.winner != history.leader:
        stale = "These figures are of a kernel that no longer leads the run."
    elif history.places and history.here.device.is_gpu and history.here.device.name != bench.device:
        stale = f"These figures are from the {bench.device}, and the run's from the {history.here.device.name}."
    return Peers(bench, task, stale)
