"""A run's folder: the log, the sources, and the files that are derived from them."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kforge.runs import events as ev
from kforge.runs.disk import LOG as LOG
from kforge.runs.disk import Log, group_kind, read_log
from kforge.runs.history import History
from kforge.runs.own_files import BEST, INCLUDE, RESULT, TRANSCRIPT, OwnFiles
from kforge.runs.result import Result, result_of
from kforge.runs.text.edits import in_place_note, kept_note
from kforge.runs.text.transcript import Story, transcript
from kforge.runs.types import Candidate, header_path, source_path, text_digest
from kforge_toolchain.errors import InputError, MachineError, is_disk_full
from kforge_toolchain.source import Source

Listener = Callable[[ev.Event, History], None]
MILESTONES = (ev.Placed, ev.Promoted, ev.Closed, ev.Audited, ev.Ended)  # after which the derived files are written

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
        kind = MachineError if is_disk_full(error) else InputError
        raise kind(f"{runs}: cannot make a run folder here: {error.strerror}. Use --runs-dir") from None
    raise InputError(f"{runs}: too many runs of {task} in one second")


def is_run(path: Path) -> bool:
    return (path / LOG).is_file()


def read_history(folder: Path) -> History:
    if kind := group_kind(folder):
        which = "its forward or backward pass" if kind == "paired" else "one of them"
        what = "is a pair's run" if kind == "paired" else "is a group of runs"
        raise InputError(f"{folder}: this {what}; give the folder of {which}, within it")
    history = read_log(folder, lambda line: History(ev.Started.model_validate_json(line)), _EVENT, least=2)
    if not hasattr(history, "settings"):
        raise InputError(f"{folder / LOG}:{len(history.events)}: this line is damaged or missing")
    return history


def read_source(folder: Path, candidate: Candidate) -> Source:
    """A file that a copy of the run lacks is taken from the log."""

    def read(name: str) -> str:
        try:
            return (folder / name).read_text(encoding="utf-8", errors="replace")
        except OSError as error:
            if (text := read_history(folder).texts.get(name)) is None:
                raise InputError(f"{folder / name}: this file of the run is missing: {error.strerror}") from None
            return text

    headers = {name: read(header_path(name, digest)) for name, digest in candidate.headers.items()}
    with contextlib.suppress(ValidationError):
        if (
            source := Source(text=read(candidate.path), headers=headers, entry=candidate.entry)
        ).digest == candidate.digest:
            return source
    raise InputError(
        f"{folder / candidate.path} or one of its headers was changed after the run. "
        "Undo that, and give a copy with the edit to `kforge check`"
    )


def edits_of(folder: Path, history: History) -> list[str]:
    """Which of `best.cu` and the files in `include/` hold a text that the run did not write."""
    return _edits(OwnFiles(folder, _source_texts(folder, history)))


def _edits(files: OwnFiles) -> list[str]:
    """An editor's or a file manager's hidden files do not count."""
    return [name for name in (BEST, *files.headers()) if "/." not in name and files.is_edited(name)]


def _source_texts(folder: Path, history: History) -> Iterator[str]:
    yield from history.texts.values()
    for candidate in history.candidates.values():
        if candidate.path not in history.texts:
            with contextlib.suppress(InputError):
                source = read_source(folder, candidate)
                yield from (source.text, *source.headers.values())


class Run:
    """The one writer of a run folder. Safe to use from several threads: with `lock`, its history stands still.

    A write that fails raises `MachineError`, and leaves a run that can be resumed.
    """

    def __init__(self, folder: Path, listener: Listener | None = None, started: ev.Started | None = None) -> None:
        """Opens the folder's run, or with `started` begins it."""
        self.folder, self._listener, self.lock = folder.absolute(), listener, threading.RLock()
        self._story, self._to_note = Story(), list[str]()
        if not started:
            read_history(folder)  # says what is wrong with a folder before anything is written to it
        self._log = Log(folder)
        if started:
            self._log.append([started])
        self.history = History(started) if started else read_history(folder)
        texts = () if started else (*_source_texts(folder, self.history), *self._views().values())
        self._files, self._is_restored = OwnFiles(self.folder, texts), False

    def log(self, *events: ev.Event) -> None:
        """Events that are given together are written together, so that a kill leaves all of them or none."""
        with self.lock:
            if self.history.end and not isinstance(events[0], ev.Configured):
                raise RuntimeError("the run has ended, and an attempt that outlived an interrupt may add nothing")
            self._add(*events)
            while self._to_note:
                if (text := self._to_note.pop(0)) not in self.history.notes:
                    self._add(ev.Noted(text=text))

    def _add(self, *events: ev.Event) -> None:
        self._log.append(events)
        for event in events:
            self.history.add(event)
            if isinstance(event, MILESTONES) or (isinstance(event, ev.Configured) and self.history.candidates):
                self._derive()
            if self._listener:
                self._listener(event, self.history)

    @contextlib.contextmanager
    def mirrored(self, path: Path) -> Iterator[None]:
        """Within this context, events are also appended to that file."""
        self._log.mirror = path
        try:
            yield
        finally:
            self._log.mirror = None

    def log_after_end(self, *events: ev.Benchmarked | ev.Noted) -> None:
        with self.lock:
            self._add(*events)
            self._derive()

    def end(self, ended: ev.Ended) -> None:
        """Logs the end. If even that cannot be written, the folder is left as after a kill, and the result says why."""
        with self.lock:
            size = self._log.size
            try:
                self.log(ended)
            except MachineError as error:
                self._log.cut(size)
                self.history.add(ended if ended.status == "stopped" else ev.Ended(status="stopped", message=str(error)))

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
        headers = {name: text_digest(text) for name, text in source.headers.items()}
        texts = {header_path(name, headers[name]): text for name, text in source.headers.items()}
        texts = {path: text for path, text in texts.items() if path not in self.history.texts}
        texts[source_path(candidate, source.entry)] = source.text
        self._write(texts)
        proposed = Candidate(id=candidate, digest=source.digest, headers=headers, entry=source.entry, **facts)
        return ev.Proposed(candidate=proposed, texts=texts)

    def source(self, candidate: int) -> Source:
        return source_of(self.folder, self.history, candidate)

    def write(self, name: str, text: str) -> None:
        self._write({name: text})

    @property
    def result(self) -> Result:
        return result_of(self.history, str(self.folder))

    def close(self) -> None:
        self._log.close()

    def _write(self, files: Mapping[str, str]) -> None:
        with self.lock:
            if kept := self._files.write(files):
                self._to_note.append(kept_note(self.folder, kept))

    def _views(self) -> dict[str, str]:
        return {
            RESULT: result_of(self.history, self.folder.name).model_dump_json(indent=2) + "\n",
            TRANSCRIPT: transcript(self.history, self._story),
        }

    def _derive(self) -> None:
        files = self._views() if self._is_restored else self.history.texts | self._views()
        if self.history.leader is not None and not (best := self.source(self.history.leader)).entry:
            files |= {f"{INCLUDE}/{name}": text for name, text in best.headers.items()} | {BEST: best.text}
        self._write(files)
        self._is_restored = True
        self._files.remove({BEST, *self._files.headers()} - files.keys())
        if names := _edits(self._files):
            self._to_note.append(in_place_note(self.folder, names))


def source_of(folder: Path, history: History, number: int) -> Source:
    """A candidate's source: from the log if that holds it, and else from its files."""
    candidate = history.candidates[number]
    with contextlib.suppress(KeyError, ValidationError):
        headers = {name: history.texts[header_path(name, digest)] for name, digest in candidate.headers.items()}
        if (
            source := Source(text=history.texts[candidate.path], headers=headers, entry=candidate.entry)
        ).digest == candidate.digest:
            return source
    return read_source(folder, candidate)
