"""The emulator behind the back ends' interface."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from kforge_toolchain.backends.base import GUARD, Watch
from kforge_toolchain.backends.cpu import emulator
from kforge_toolchain.build.library import as_built
from kforge_toolchain.device import Device
from kforge_toolchain.outcomes import Rejected, Unchecked
from kforge_toolchain.process import memory_limit
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature, Task


@contextlib.contextmanager
def _as_verdicts() -> Iterator[None]:
    try:
        yield
    except emulator.Fault as fault:
        raise Rejected(str(fault)) from fault
    except emulator.Unsupported as reason:
        raise Unchecked(f"the CPU cannot run it: {reason}") from None


class CpuBuffer:
    def __init__(self, nbytes: int, at_end: bool) -> None:
        self._memory = emulator.GuardedBuffer(nbytes, at_end)
        self.address, self.bytes = self._memory.address, self._memory.bytes
        for band in self.bands():
            band[:] = GUARD

    def fill(self, byte: int) -> None:
        self.bytes[:] = byte

    def bands(self) -> tuple[Any, Any]:
        return self._memory.before, self._memory.after


class CpuGraph:
    buffers, notes = (), ()

    def __init__(self, graph: emulator.Graph) -> None:
        self._graph, self.size = graph, graph.size

    def run(self, order: int) -> None:
        with _as_verdicts():
            self._graph.replay(order)

    def begin(self) -> None:
        with _as_verdicts():
            self._graph.replay(order=1, blocks=8)  # the last blocks reach farthest into memory


class CpuKernel:
    runs_ahead = False

    def __init__(self, loaded: emulator.Emulator, unsupported: tuple[str, ...]) -> None:
        self._loaded, self.unsupported = loaded, unsupported
        self.library, self.stream = loaded.library, loaded.stream

    def capture(self, arguments: list[Any]) -> CpuGraph:
        with _as_verdicts():
            return CpuGraph(self._loaded.capture(arguments))


class CpuBackend:
    xp: Any = np

    def __init__(self, device: Device) -> None:
        self.device = device

    def load(self, task: Task, source: Source, watch: Watch) -> CpuKernel:
        with _as_verdicts():
            built = emulator.build_emulated(as_built(task, source, self.device), Signature(task).header, self.device)
            with watch("while it was loaded"):
                return CpuKernel(emulator.Emulator(built.library, self.device), built.unsupported)

    def allocate(self, nbytes: int, placement: int) -> CpuBuffer:
        return CpuBuffer(nbytes, at_end=bool(placement))

    def free_bytes(self) -> int:
        return memory_limit()
