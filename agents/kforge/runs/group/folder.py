"""Reads and writes a group's folder as a whole."""

import threading
from collections.abc import Callable
from pathlib import Path

from kforge.runs import events as ev
from kforge.runs.disk import LOG, Log, group_kind
from kforge.runs.folder import read_history
from kforge.runs.group.model import Model
from kforge.runs.group.pair import Pair
from kforge.runs.group.result import group_result
from kforge.runs.group.state import Group
from kforge.runs.group.text import group_transcript
from kforge.runs.own_files import BEST, RESULT, TRANSCRIPT, OwnFiles
from kforge.runs.result import GroupResult, Result, result_of
from kforge.runs.text.edits import kept_note
from kforge_toolchain.errors import MachineError

_KINDS: dict[str | None, type[Group]] = {"grouped": Group, "paired": Pair}


def read_group(folder: Path) -> Group | None:
    """The group in that folder, or None if it holds none."""
    kind = Model if is_model(folder) else _KINDS.get(group_kind(folder))
    return kind.read(folder) if kind else None


def is_model(folder: Path) -> bool:
    if group_kind(folder) != "grouped":
        return False
    with (folder / LOG).open("rb") as log:
        return log.readline().rstrip().endswith(b'"kind":"model"}')


def read_result(folder: Path, run: str) -> Result:
    """Of a run or of a group."""
    group = read_group(folder)
    return group_result(group, run) if group else result_of(read_history(folder), run)


class GroupWriter:
    """The one writer of a group's own log and of the files derived from it. `say` is told each new note."""

    def __init__(self, folder: Path, new: Group | None = None, say: Callable[[str], None] = lambda text: None) -> None:
        """Opens the folder's group, or begins the `new` one. That is written together with the first events."""
        self._log, self._unwritten, self._say = Log(folder), [new.started] if new else [], say
        self._lock = threading.Lock()  # a pool's notes come from its own threads
        group = new or read_group(folder.absolute())
        assert group
        self.group = group
        self._files = OwnFiles(group.folder, () if new else self._derived().values())

    @property
    def result(self) -> GroupResult:
        return group_result(self.group, str(self.group.folder))

    def log(self, *events: ev.BaseEvent) -> None:
        with self._lock:
            self._log.append([*self._unwritten, *events])
            self._unwritten = []
            for event in events:
                self.group.add(event)
                if isinstance(event, ev.Noted):
                    self._say(f"note: {event.text}")

    def log_after_end(self, *events: ev.Benchmarked | ev.Noted) -> None:
        self.log(*events)
        self.derive()

    def note(self, *texts: str) -> None:
        for text in (text for text in texts if text not in self.group.notes):
            self.log(ev.Noted(text=text))

    def end(self, ended: ev.Ended) -> None:
        """Logs the end. If even that cannot be written, the folder is left as after a kill, and the result says why."""
        try:
            self.log(ended)
        except MachineError:
            self.group.add(ended)

    def derive(self) -> None:
        files = self._derived()
        kept = self._files.write(files)
        self._files.remove({BEST} - files.keys())
        if kept:
            self.note(kept_note(self.group.folder, kept))

    def _derived(self) -> dict[str, str]:
        result, best = group_result(self.group, self.group.folder.name), self.group.best_file()
        files = {RESULT: result.model_dump_json(indent=2) + "\n", TRANSCRIPT: group_transcript(self.group, result)}
        return files | ({BEST: best} if best else {})

    def close(self) -> None:
        self._log.close()
