"""Turns on a card, among the threads and processes of every user. Timing has it alone, and checks may share it."""

import contextlib
import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path

from kforge_toolchain.device import Device

_LEAST_TO_SHARE = 24 << 30  # bytes of memory. On a smaller card, a neighbour could cost a check its largest shapes.


class Use(Enum):
    ALONE = auto()
    BULK = auto()  # it may fill the memory, so only LIGHT work runs beside it
    LIGHT = auto()


def can_share(device: Device) -> bool:
    return device.is_gpu and device.memory_bytes >= _LEAST_TO_SHARE


@contextlib.contextmanager
def turn(device: Device, use: Use = Use.ALONE) -> Iterator[None]:
    """The locks are the kernel's, so they end with their holder."""
    use = use if can_share(device) else Use.ALONE
    with contextlib.ExitStack() as held:
        with _locked(_path(device.uuid, "gate"), fcntl.LOCK_EX):  # so that sharers cannot keep a timing out for ever
            held.enter_context(
                _locked(_path(device.uuid, "lock"), fcntl.LOCK_EX if use is Use.ALONE else fcntl.LOCK_SH)
            )
        if use is Use.BULK:  # after the gate, so that all which wait for the memory follow each other beside LIGHT work
            held.enter_context(_locked(_path(device.uuid, "memory"), fcntl.LOCK_EX))
        yield


def enlist(device: Device) -> None:
    """For a process that uses the card only in its turns. It then counts among `enlisted` until it ends."""
    fcntl.flock(_open(_path(device.uuid, f"{os.getpid()}.worker")), fcntl.LOCK_EX)


def enlisted(uuid: str) -> int:
    count = 0
    for path in Path(tempfile.gettempdir()).glob(_path(uuid, "*.worker").name):
        try:
            with _locked(path, fcntl.LOCK_SH | fcntl.LOCK_NB):
                if _is_exiting(path.suffixes[-2][1:]):
                    count += 1
                else:
                    path.unlink()
        except BlockingIOError:
            count += 1
        except OSError:
            continue  # it was another user's
    return count


def _is_exiting(pid: str) -> bool:
    """Such a process loses its command line first, then its locks, and only then its place on the card."""
    try:
        return not Path("/proc", pid, "cmdline").read_bytes()
    except OSError:
        return False


class Waits:
    """Adds up the time in which some of a pool's jobs wait for a card, and none of them has one."""

    def __init__(self) -> None:
        self._waiting, self._working, self._total, self._since = 0, 0, 0.0, 0.0
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        return self._count(0, 0)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._count(1, 0)
        try:
            yield
        finally:
            self._count(-1, 0)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self._count(0, 1)
        try:
            yield
        finally:
            self._count(0, -1)

    def _count(self, waiting: int, working: int) -> float:
        with self._lock:
            now = time.monotonic()
            self._total += (now - self._since) * (self._waiting > 0 and not self._working)
            self._waiting, self._working, self._since = self._waiting + waiting, self._working + working, now
            return self._total


def _path(uuid: str, suffix: str) -> Path:
    return Path(tempfile.gettempdir(), f"kforge-{uuid}.{suffix}")


def _open(path: Path) -> int:
    """Linux may refuse O_CREAT for another user's file in the temporary folder, so one that exists is only opened."""
    flags = os.O_RDONLY | os.O_NOFOLLOW
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, flags)
    os.fchmod(descriptor, 0o666)
    return descriptor


@contextlib.contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    descriptor = _open(path)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
