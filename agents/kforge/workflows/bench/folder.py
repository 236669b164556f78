"""A bench's folder, which keeps what is done so that the same bench, started again, does only the rest."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from kforge.bench.chart import chart
from kforge.bench.result import FORMAT, Bench, TaskBench
from kforge.bench.sheet import sheet
from kforge.runs.disk import write_whole
from kforge.runs.folder import new_folder
from kforge_toolchain.errors import InputError, MachineError, is_disk_full

_SUFFIXES = (".json", ".svg", ".csv")


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


class BenchFolder:
    """`keys` name the suite's tasks, in order. Safe to use from several threads."""

    def __init__(self, blank: Bench, keys: Sequence[str], earlier: Bench | None) -> None:
        self._order, self._lock = {key: index for index, key in enumerate(keys)}, threading.Lock()
        self.result = blank
        if earlier:
            self.result = blank.model_copy(update={"runs": {k: v for k, v in earlier.runs.items() if k in self._order}})
            for task in earlier.tasks:
                if task.key in self._order and not task.exit_status and earlier.software == blank.software:
                    self.result = self.result.with_task(task, earlier.versions).model_copy(
                        update={"date": earlier.date}
                    )

    def run(self, key: str) -> Path | None:
        return Path(self.result.runs[key]) if key in self.result.runs else None

    def began(self, key: str, run: Path) -> None:
        with self._lock:
            self._save(self.result.model_copy(update={"runs": self.result.runs | {key: str(run)}}))

    def add(self, key: str, figures: TaskBench, versions: Mapping[str, str]) -> None:
        with self._lock:
            self._save(self.result.with_task(figures.model_copy(update={"key": key}), versions))

    def save(self) -> None:
        with self._lock:
            self._save(self.result)

    def _save(self, result: Bench) -> None:
        tasks = tuple(sorted(result.tasks, key=lambda task: self._order[task.key or ""]))
        self.result = result.model_copy(update={"tasks": tasks, "finished": len(tasks) == len(self._order)})
        write_whole(Path(self.result.out, "bench.json"), self.result.model_dump_json(indent=2) + "\n")
        write_whole(Path(self.result.out, "bench.svg"), chart(self.result))
        if self.result.levels:
            write_whole(Path(self.result.out, "bench.csv"), sheet(self.result))


@contextlib.contextmanager
def open_bench_folder(
    blank: Bench, keys: Sequence[str], out: Path | None, runs: Path, fresh: bool, say: Callable[[str], None]
) -> Iterator[BenchFolder]:
    """In `out`, or else in the folder of this suite's last bench if that was cut short, or else in a new one.

    Earlier figures that this bench does not take over are kept under another name, which `say` is told.
    """
    blank = blank.model_copy(update={"suite": digest(*keys)})
    folder = (out or (None if fresh else _cut_short(runs, blank)) or new_folder(runs, "bench")).absolute()
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            if _is_held(handle):
                raise InputError(f"{folder}: another kforge is working on this bench. --out names another folder")
            store = BenchFolder(blank.model_copy(update={"out": str(folder)}), keys, None if fresh else _read(folder))
            if _would_lose(folder, store.result):
                say(f"Earlier figures in {folder} are kept as {' and '.join(_set_aside(folder))}")
            store.save()
        except OSError as error:
            kind = MachineError if is_disk_full(error) else InputError
            raise kind(f"{folder}: cannot write the figures here: {error.strerror}. Use --out") from None
        yield store


def _would_lose(folder: Path, result: Bench) -> bool:
    if earlier := _read(folder):
        return any(not task.exit_status and task not in result.tasks for task in earlier.tasks)
    return any((folder / f"bench{suffix}").exists() for suffix in _SUFFIXES)


def _set_aside(folder: Path) -> list[str]:
    stems = (f"bench-{number}" for number in itertools.count(1))
    stem = next(each for each in stems if not any((folder / f"{each}{suffix}").exists() for suffix in _SUFFIXES))
    paths = [path for suffix in _SUFFIXES if (path := folder / f"bench{suffix}").exists()]
    return [path.rename(path.with_stem(stem)).name for path in paths]


def _is_held(handle: int) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # NFS locks no folder
        return isinstance(error, BlockingIOError)
    return False


def _cut_short(runs: Path, blank: Bench) -> Path | None:
    for folder in sorted(runs.glob("bench-*"), reverse=True):
        if (earlier := _read(folder)) and earlier.suite == blank.suite:
            faulted = any(task.exit_status == MachineError.exit_status for task in earlier.tasks)
            return folder if faulted or not earlier.finished else None
    return None


def _read(folder: Path) -> Bench | None:
    with contextlib.suppress(OSError, ValidationError):
        earlier = Bench.model_validate_json((folder / "bench.json").read_bytes())
        return _moved(earlier, folder.absolute()) if earlier.format == FORMAT else None
    return None


def _moved(bench: Bench, folder: Path) -> Bench:
    """Runs that have been copied with its folder, as to another machine, are taken where they now are."""

    def found(run: str) -> str:
        beside = os.path.normpath(folder / os.path.relpath(run, bench.out))
        return beside if Path(beside).is_dir() else run

    tasks = tuple(each.model_copy(update={"run": each.run and found(each.run)}) for each in bench.tasks)
    return bench.model_copy(update={"runs": {key: found(run) for key, run in bench.runs.items()}, "tasks": tasks})
