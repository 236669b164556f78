"""Runs the loop with a SQLite checkpoint in the run's folder."""

import contextlib
import functools
import importlib
import os
import sqlite3
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kforge.loop.graph import Loop, RoundState
from kforge.runs import events as ev
from kforge.runs.disk import LOG, is_out_of_space
from kforge.runs.errors import Waiting
from kforge.runs.folder import Run
from kforge_toolchain.errors import KforgeError, MachineError
from kforge_toolchain.threads import in_background

_FILE = "checkpoint.sqlite"
_BETWEEN_STEPS = (ev.Configured, ev.Noted, ev.Ended)
# The budget of rounds ends a run, and never the limit on steps.
_CONFIG: Any = {"configurable": {"thread_id": "run"}, "recursion_limit": 1_000_000, "max_concurrency": 32}


def drive(loop: Loop) -> None:
    """Goes on from the checkpoint if the log is as it was left with. Else the graph finds its place in the log."""
    path = loop.run.folder / _FILE
    if loop.promoter.is_moved or not _is_sealed(path, loop.run):
        _remove(path)
    try:
        with ThreadPoolExecutor(1) as thread:  # LangGraph takes as long to load as the card to be measured
            thread.submit(importlib.import_module, "langgraph.graph")
            loop.prepare()
        _drive(loop, path)
    except BaseException as error:
        with contextlib.suppress(MachineError):  # the first error is the one to tell
            loop.stop(hands_over=not isinstance(error, Waiting))
            if loop.memory:
                loop.memory.learn()
        if not isinstance(error, sqlite3.Error):
            raise
        cause = "No space left on device. Free some space" if is_out_of_space(error, path) else error
        _remove(path)
        raise MachineError(f"cannot write {path}: {cause}") from None
    _remove(path)
    if loop.memory:
        loop.memory.learn()


def _drive(loop: Loop, path: Path) -> None:
    import langsmith
    from langgraph.checkpoint.sqlite import SqliteSaver

    # Tracing is off whatever the environment says: it would send the run to a third party.
    for retired in ("LANGCHAIN_TRACING", "LANGCHAIN_HANDLER"):  # with one of these set, LangChain only raises
        os.environ.pop(retired, None)
    # A Coder's command could write to the file. Without one, the graph finds its place in the log.
    store = sqlite3.connect(":memory:" if loop.run.history.settings.agent else path, check_same_thread=False)
    with contextlib.closing(store), langsmith.tracing_context(enabled=False):
        saver = SqliteSaver(store)
        store.execute("PRAGMA user_version = 0")
        machine = loop.graph().compile(checkpointer=saver)
        start = None if machine.get_state(_CONFIG).next else RoundState(attempts=[])
        work = functools.partial(machine.invoke, start, _CONFIG, durability="sync")
        try:
            if loop.run.history.settings.width > 1 or len(loop.run.history.open_attempts) > 1:
                # In this thread, LangGraph would hold an interrupt until every attempt had its reply.
                in_background(work, "kforge-loop").result()
            else:
                work()
        except KforgeError:
            with contextlib.suppress(sqlite3.Error):
                store.execute(f"PRAGMA user_version = {_seal(loop.run)}")
            raise


def _seal(run: Run) -> int:
    """Names this very log file, and its last step. A copy has another seal, so no stranger's checkpoint is loaded."""
    last = next(each for each in reversed(run.history.events) if not isinstance(each, _BETWEEN_STEPS))
    return zlib.crc32(f"{(run.folder / LOG).stat().st_ino} {last.at}".encode()) >> 1 | 1


def _is_sealed(path: Path, run: Run) -> bool:
    try:
        with contextlib.closing(sqlite3.connect(path)) as store:
            found = [store.execute(f"PRAGMA {name}").fetchone()[0] for name in ("user_version", "quick_check")]
            return found == [_seal(run), "ok"]
    except sqlite3.DatabaseError:
        return False


def _remove(path: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-journal"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)
