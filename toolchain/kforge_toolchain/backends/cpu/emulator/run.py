"""Loads a built kernel file, captures its `launch` and replays the result. One thread may use it at a time."""

import ctypes
import re
import shutil
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kforge_toolchain.backends.cpu.emulator.build import SOURCES
from kforge_toolchain.backends.cpu.emulator.errors import Fault, Unsupported
from kforge_toolchain.device import Device
from kforge_toolchain.process import run_bounded

_FAULT = 1
_PER_THREAD_STREAM = 2


class _Report(ctypes.Structure):
    _fields_ = (
        ("ending", ctypes.c_int),
        ("has_address", ctypes.c_int),
        ("address", ctypes.c_size_t),
        ("code_offset", ctypes.c_size_t),
        ("message", ctypes.c_char * 512),
    )


class _Device(ctypes.Structure):
    _fields_ = (
        ("capability", ctypes.c_int),
        ("multiprocessors", ctypes.c_int),
        ("shared_bytes_per_block", ctypes.c_int),
        ("l2_bytes", ctypes.c_int),
        ("memory_bytes", ctypes.c_size_t),
    )


class Emulator:
    """A library from `build_emulated`. `stream` is the handle to pass to its `launch`."""

    stream = _PER_THREAD_STREAM

    def __init__(self, library: Path, device: Device) -> None:
        self._path = library.absolute()
        self._device = _Device(*(getattr(device, field[0]) for field in _Device._fields_))
        try:
            self._library = ctypes.CDLL(str(self._path))
        except OSError as error:
            raise Unsupported(f"the emulator cannot load it: {error}") from None
        self._library.kfemu_capture.restype = ctypes.c_void_p
        self._library.kfemu_size.restype = ctypes.c_size_t

    @property
    def library(self) -> ctypes.CDLL:
        """All libraries share one runtime, so each use tells it whose device it answers for."""
        self._library.kfemu_set_device(ctypes.byref(self._device))
        return self._library

    def capture(self, arguments: Sequence[Any]) -> "Graph":
        """Calls `launch` with these ctypes values, and records its work without running any."""
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        return Graph(self, ctypes.c_void_p(self._call("kfemu_capture", self._library.kfemu_call_launch, pointers)))

    def _call(self, function: str, *arguments: object) -> int:
        report = _Report()
        result: int = getattr(self.library, function)(ctypes.byref(report), *arguments)
        if not report.ending:
            return result
        message = report.message.decode(errors="replace") + _source_line(self._path, report.code_offset)
        if report.ending == _FAULT:
            raise Fault(message, report.address if report.has_address else None)
        raise Unsupported(message)


class Graph:
    """The work of one call of `launch`. `size` counts its kernels, memsets and copies."""

    def __init__(self, emulator: Emulator, handle: ctypes.c_void_p) -> None:
        self._emulator, self._handle = emulator, handle
        self.size: int = emulator.library.kfemu_size(handle)
        weakref.finalize(self, emulator.library.kfemu_free, handle)

    def replay(self, order: int, blocks: int = sys.maxsize) -> None:
        """Orders 0 and 1 run threads, blocks and independent streams in opposite orders. It stops after `blocks`."""
        self._emulator._call("kfemu_replay", self._handle, order, ctypes.c_size_t(blocks))


def _source_line(library: Path, offset: int) -> str:
    """The innermost line of the user's own files among the calls that were inlined there."""
    if not offset or not shutil.which("addr2line"):
        return ""
    frames = run_bounded(["addr2line", "--inlines", "--exe", library, hex(offset)], library.parent, 10).output
    line = re.search(rf"/{SOURCES}/(?:\./)?(.+:[1-9]\d*)", frames)
    return f" (at {line[1]})" if line else ""
