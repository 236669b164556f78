"""A folder's log, and writes that a kill or a full disk leaves whole or absent."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import platformdirs
from pydantic import TypeAdapter

from kforge.runs.events import FORMAT
from kforge.runs.types import Outside, text_digest
from kforge_toolchain.errors import InputError, MachineError, cannot_write, is_disk_full
from kforge_toolchain.frozen import Frozen

LOG = "events.jsonl"
_RESUMED = b'"type":"configured"'


class State(Protocol):
    def add(self, event: Any) -> None: ...


_State = TypeVar("_State", bound=State)


def group_kind(folder: Path) -> str | None:
    """The type of the log's first line, if the folder holds a group of runs."""
    try:
        with (folder / LOG).open("rb") as log:
            found = re.search(rb'"type":"(grouped|paired)"', log.readline(100))
    except OSError:
        return None
    return found[1].decode() if found else None


def is_pair(folder: Path) -> bool:
    return group_kind(folder) == "paired"


def guard_of(folder: Path) -> Path:
    """Where a run or a group is copied to while a user's command may write into it. See `kforge.runs.guard`."""
    return platformdirs.user_data_path("kforge") / "guarded" / text_digest(os.path.realpath(folder))


def trusted_log(folder: Path) -> Path:
    """The log to read: the copy that `kforge.runs.guard` keeps, while there is one, and else the folder's.

    After a kill, the run may have been resumed elsewhere and copied back, or another put in its place. A command could
    feign either, so only the user can say which log is true.
    """
    real, own = Path(os.path.realpath(folder)), folder / LOG
    for root in (real, real.parent):
        copy = guard_of(root) / real.relative_to(root) / LOG
        if os.path.isfile(copy):  # noqa: PTH113, as `Path.is_file` raises where the data folder may not be read
            with contextlib.suppress(OSError):
                found, kept = own.read_bytes(), copy.read_bytes()  # in this order, as the copy is written first
                is_another = b"\n" in found and found.partition(b"\n")[0] != kept.partition(b"\n")[0]
                if is_another or found.count(_RESUMED) > kept.count(_RESUMED):
                    raise InputError(
                        f"{folder}: kforge was stopped while a command played the Coder, and this log has gone on "
                        f"since. If that was your doing, delete the copy in {guard_of(root)}. If not, delete {own}, "
                        "and `resume` goes on from that copy"
                    )
            return copy
    return own


def read_log(folder: Path, first: Callable[[bytes], _State], events: TypeAdapter[Any], least: int = 1) -> _State:
    """The state that the log adds up to, ignoring a last line that a kill cut short. It needs `least` lines."""
    try:
        lines = trusted_log(folder).read_bytes().split(b"\n")[:-1]
    except OSError as error:
        raise InputError(f"{folder}: not a run folder: cannot read its {LOG} ({error.strerror})") from None
    if len(lines) < least and all(b'"format":%d,' % FORMAT in line for line in lines):
        raise InputError(f"{folder}: this run was ended before it began, and holds no work; optimize again")
    number = 1
    try:
        if (version := json.loads(lines[0])["format"]) > FORMAT:
            raise InputError(f"{folder}: this run has format {version}, and this kforge reads {FORMAT}; upgrade it")
        state = first(lines[0])
        for line in lines[1:]:
            number += 1
            state.add(events.validate_json(line))
    except Outside as path:
        raise InputError(f"{folder / LOG}:{number}: this line names {path}, outside the run's folder") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{folder / LOG}:{number}: this line is damaged or missing") from None
    return state


def write_whole(path: Path, text: str) -> None:
    """Replaces a file in one step, and never writes through a link."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Once a run is open, a write that fails is the machine's fault, and the run can be resumed."""
    try:
        yield
    except OSError as error:
        remedy = ". Free some space" * is_disk_full(error)
        raise MachineError(f"cannot write {path}: {error.strerror or error}{remedy}") from None


def is_out_of_space(error: OSError | sqlite3.Error, path: Path) -> bool:
    """SQLite reports a full disk in several ways, of which one says so."""
    if isinstance(error, OSError):
        return is_disk_full(error)
    with contextlib.suppress(OSError):
        return "disk is full" in str(error) or shutil.disk_usage(path.parent).free < 1 << 16
    return False


class Log:
    """A folder's log, for its one writer, without a last line that a kill cut short.

    Where it has a `mirror`, each event goes to that file first.
    """

    _held: ClassVar["weakref.WeakSet[Log]"] = weakref.WeakSet()

    def __init__(self, folder: Path) -> None:
        self._path = folder / LOG
        self.mirror: Path | None = None
        _refuse_links(folder)
        self._open(folder)
        self._held.add(self)

    @classmethod
    def reopen(cls, path: Path) -> None:
        """Makes this process's writer open that log again, after the file was replaced."""
        for log in list(cls._held):
            if not log._file.closed and log._path.resolve() == path:
                log.close()
                log._open(path.parent)

    def _open(self, folder: Path) -> None:
        try:
            self._file = self._path.open("a+b", buffering=0)
        except OSError as error:
            raise cannot_write(folder, error, "Work on a copy of this run") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise InputError(f"{folder}: another kforge is working on this run") from None
        self.cut(self._path.read_bytes().rfind(b"\n") + 1)

    def append(self, events: Iterable[Frozen]) -> None:
        """Writes all of the events, or none."""
        data, size = b"".join(event.model_dump_json().encode() + b"\n" for event in events), self.size
        if self.mirror:
            with writing(self.mirror), self.mirror.open("ab") as mirror:
                mirror.write(data)
        with writing(self._path):
            try:
                while data:
                    data = data[self._file.write(data) :]
                os.fsync(self._file.fileno())
            except OSError:
                self.cut(size)
                raise

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def cut(self, size: int) -> None:
        self._file.truncate(size)

    def close(self) -> None:
        self._file.close()


def _refuse_links(folder: Path) -> None:
    """Through a link, a run from someone else would read or overwrite this user's files."""
    inside = os.path.realpath(folder)
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(inside):
                raise InputError(
                    f"{path}: this is a link to {path.readlink()}, and a run may use nothing outside its folder. "
                    "Remove the link, or put a copy in its place"
                )
