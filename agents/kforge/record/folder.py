"""A run's folder: the log, the sources, and the files that are derived from them."""

import fcntl
import hashlib
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import TypeAdapter, ValidationError

from kforge.record import events as ev
from kforge.record.history import History
from kforge.record.result import Result, result_of
from kforge.record.transcript import Story, transcript
from kforge.record.types import Candidate, source_path
from kforge_toolchain.errors import InputError
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.source import Source

LOG = "events.jsonl"
PAIR_MARK = b'"type":"paired"'  # near the start of a pair's log
Listener = Callable[[ev.Event, History], None]

_EVENT: TypeAdapter[ev.Event] = TypeAdapter(ev.Event)


def new_folder(runs: Path, task: str) -> Path:
    stem = f"{task}-{datetime.now():%Y%m%d-%H%M%S}"
    try:
        runs.mkdir(parents=True, exist_ok=True)
        for count in range(1, 1000):
            folder = runs / (stem if count == 1 else f"{stem}-{count}")
            try:
                folder.mkdir()
                return folder.absolute()
            except FileExistsError:
                continue
    except OSError as error:
        raise InputError(f"{runs}: cannot make a run folder here: {error.strerror}. Use --runs-dir") from None
    raise InputError(f"{runs}: too many runs of {task} in one second")


def is_run(path: Path) -> bool:
    return (path / LOG).is_file()


def read_history(folder: Path) -> History:
    """A last line that a kill cut short is passed over."""
    try:
        lines = (folder / LOG).read_bytes().split(b"\n")[:-1]
    except OSError as error:
        raise InputError(f"{folder}: not a run folder: cannot read its {LOG} ({error.strerror})") from None
    if lines and PAIR_MARK in lines[0][:100]:
        raise InputError(f"{folder}: this is a pair's run; give the folder of its forward or backward half, within it")
    if len(lines) < 2 and all(b'"format":%d,' % ev.FORMAT in line for line in lines):
        raise InputError(f"{folder}: this run was ended before it began, and holds no work; optimize again")
    number = 1
    try:
        if (version := json.loads(lines[0])["format"]) > ev.FORMAT:
            raise InputError(f"{folder}: this run has format {version}, and this kforge reads {ev.FORMAT}; upgrade it")
        history = History(ev.Started.model_validate_json(lines[0]))
        for line in lines[1:]:
            number += 1
            history.add(_EVENT.validate_json(line))
        _ = history.settings
    except (ValidationError, ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{folder / LOG}:{number}: this line is damaged or missing") from None
    return history


def read_source(folder: Path, candidate: Candidate) -> Source:
    def read(name: str) -> str:
        return (folder / name).read_text(encoding="utf-8", errors="replace")

    try:
        headers = {name: read(_header_path(name, digest)) for name, digest in candidate.headers.items()}
        source = Source(text=read(source_path(candidate.id)), headers=headers)
    except OSError as error:
        raise InputError(f"{error.filename}: this file of the run is missing: {error.strerror}") from None
    if source.digest != candidate.digest:
        raise InputError(f"{folder / source_path(candidate.id)} or one of its headers was changed after the run")
    return source


def write_whole(path: Path, text: str) -> None:
    """Replaces a file in one step, so that a kill never leaves half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8", errors="replace")
    draft.replace(path)


def open_log(folder: Path) -> BinaryIO:
    """For its one writer, without a last line that a kill cut short."""
    try:
        log = (folder / LOG).open("a+b")
    except OSError as error:
        raise InputError(f"{folder}: cannot write to this run: {error.strerror}") from None
    try:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        log.close()
        raise InputError(f"{folder}: another kforge is working on this run") from None
    log.truncate((folder / LOG).read_bytes().rfind(b"\n") + 1)
    return log


def append_to(log: BinaryIO, events: Iterable[Frozen]) -> None:
    log.write(b"".join(event.model_dump_json().encode() + b"\n" for event in events))
    log.flush()
    os.fsync(log.fileno())


class Run:
    """The one writer of a run folder. Safe to use from several threads: with `lock`, its history stands still."""

    def __init__(self, folder: Path, listener: Listener | None = None, started: ev.Started | None = None) -> None:
        """Opens the folder's run, or with `started` begins it."""
        self.folder, self._listener, self.lock = folder.absolute(), listener, threading.RLock()
        self._story = Story()
        if not started:
            read_history(folder)  # says what is wrong with a folder before anything is written to it
        self._log = open_log(folder)
        if started:
            append_to(self._log, [started])
        self.history = History(started) if started else read_history(folder)

    def log(self, *events: ev.Event) -> None:
        """Events that are given together are written together, so that a kill leaves all of them or none."""
        with self.lock:
            if self.history.end and not isinstance(events[0], ev.Configured):
                raise RuntimeError("the run has ended, and an attempt that outlived an interrupt may add nothing")
            append_to(self._log, events)
            for event in events:
                self.history.add(event)
                if isinstance(event, ev.Promoted | ev.Closed | ev.Audited | ev.Ended | ev.Placed):
                    self._derive()
                if self._listener:
                    self._listener(event, self.history)

    def note(self, text: str) -> None:
        """Says something once a run."""
        with self.lock:
            if text not in self.history.notes:
                self.log(ev.Noted(text=text))

    def propose(self, candidate: int, source: Source, **facts: Any) -> None:
        """Stores a source, and then logs it with the other fields of `Candidate`."""
        self.log(self.stored(candidate, source, **facts))

    def stored(self, candidate: int, source: Source, **facts: Any) -> ev.Proposed:
        """Stores a source, and gives the event that is still to be logged."""
        headers = {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in source.headers.items()}
        for name, text in source.headers.items():
            self.write(_header_path(name, headers[name]), text)
        self.write(source_path(candidate), source.text)
        return ev.Proposed(candidate=Candidate(id=candidate, digest=source.digest, headers=headers, **facts))

    def source(self, candidate: int) -> Source:
        return read_source(self.folder, self.history.candidates[candidate])

    def write(self, name: str, text: str) -> None:
        with self.lock:
            write_whole(self.folder / name, text)

    @property
    def result(self) -> Result:
        return result_of(self.history, str(self.folder))

    def close(self) -> None:
        self._log.close()

    def _derive(self) -> None:
        history = self.history
        self.write("result.json", result_of(history, self.folder.name).model_dump_json(indent=2) + "\n")
        self.write("transcript.md", transcript(history, self._story))
        shutil.rmtree(self.folder / "include", ignore_errors=True)
        if history.leader is None:
            (self.folder / "best.cu").unlink(missing_ok=True)
            return
        best = self.source(history.leader)
        for name, text in best.headers.items():
            self.write(f"include/{name}", text)
        self.write("best.cu", best.text)


def _header_path(name: str, digest: str) -> str:
    return f"headers/{digest}-{Path(name).name}"
