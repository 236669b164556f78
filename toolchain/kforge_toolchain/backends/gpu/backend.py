"""Memory, libraries and graphs on the card."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from kforge_toolchain.backends.base import GUARD, Buffer, Watch
from kforge_toolchain.backends.gpu.driver import driver, vet_graph
from kforge_toolchain.backends.gpu.headers import match_headers
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import Device
from kforge_toolchain.errors import MachineError
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task

runtime = cupy.cuda.runtime
STREAM = cupy.cuda.Stream.ptds  # where a kernel file's launches go when they name no stream
_BAND = 4096


class GpuBuffer:
    """Without bands it is an allocation of its own, to the byte, as memcheck needs."""

    def __init__(self, nbytes: int, band: int) -> None:
        size = max(nbytes + 2 * band, 1)
        memory = cupy.cuda.alloc(size) if band else cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)
        whole = cupy.ndarray((size,), np.uint8, memory)
        self._bands = whole[:band], whole[band + nbytes : 2 * band + nbytes]
        self.address: int = memory.ptr + band
        self.bytes = whole[band : band + nbytes]
        for each in self._bands:
            _memset(each, GUARD)

    def fill(self, byte: int) -> None:
        _memset(self.bytes, byte)

    def bands(self) -> tuple[Any, Any]:
        return self._bands[0].get(), self._bands[1].get()


def _memset(array: Any, byte: int) -> None:
    if array.nbytes:
        array.data.memset_async(byte, array.nbytes, STREAM)


@contextlib.contextmanager
def as_rejection() -> Iterator[None]:
    try:
        yield
    except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
        raise Rejected(f"it fails on the GPU with {error}") from None


class GpuGraph:
    """What `launch` enqueues is timed and profiled. What `ready` does before it and `deliver` after it is not."""

    buffers: Sequence[tuple[str, Buffer]] = ()
    notes: tuple[str, ...] = ()

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self.size, self.kernels = vet_graph(graph.graph)

    def ready(self) -> None:
        pass

    def launch(self) -> None:
        self._graph.launch(STREAM)

    def deliver(self) -> None:
        pass

    def finish(self) -> None:
        """Launches it, and waits."""
        with as_rejection():
            self.launch()
            runtime.deviceSynchronize()

    def run(self, order: int = 0) -> None:
        self.ready()
        self.finish()
        self.deliver()

    def begin(self) -> None:
        self.run()


class GpuKernel:
    stream: int = STREAM.ptr
    unsupported: tuple[str, ...] = ()
    runs_ahead = False

    def __init__(self, library: ctypes.CDLL, uses_libraries: bool) -> None:
        self.library, self._uses_libraries = library, uses_libraries
        library.kforge_last_error.restype = ctypes.c_char_p

    def capture(self, arguments: list[Any]) -> GpuGraph:
        graph = failure = None
        try:
            if self._uses_libraries:  # they make their handles and plans on a first call, which a capture forbids
                self.library.launch(*arguments)
                runtime.deviceSynchronize()
            STREAM.begin_capture(runtime.streamCaptureModeRelaxed)
            self.library.launch(*arguments)
            graph = STREAM.end_capture()
            # Work that escaped the capture ends here, before the outputs are poisoned.
            runtime.deviceSynchronize()
        except runtime.CUDARuntimeError as error:
            failure = str(error)
        if left := self.library.kforge_last_error():
            raise Rejected(f"a CUDA call in `launch` fails with: {left.decode()}")
        if failure:
            raise Rejected(f"`launch` cannot be captured as a graph: {failure}")
        return GpuGraph(graph)


class GpuBackend:
    xp = cupy

    def __init__(self, device: Device, guarded: bool = True) -> None:
        self.device, self._band = device, _BAND if guarded else 0
        self._kernels: dict[str, GpuKernel] = {}
        driver()
        match_headers(cupy.cuda.driver.get_build_version() // 1000, cupy.cuda.get_cuda_path())
        # CuPy would compile a CUB kernel for each kind of reduction, at several seconds each from a cold cache.
        cupy._core.set_reduction_accelerators([])
        try:
            STREAM.use()
            runtime.free(0)
        except runtime.CUDARuntimeError as error:
            raise MachineError(f"the GPU cannot be used: {error}; see who holds it with `nvidia-smi`") from None

    def load(self, task: Task, source: Source, watch: Watch) -> GpuKernel:
        path = str(build_library(task, source, self.device).path)
        if path not in self._kernels:
            with watch("while it was loaded"):
                try:
                    self._kernels[path] = GpuKernel(ctypes.CDLL(path), "libraries" in task.allow)
                except OSError as error:
                    raise Rejected(f"it cannot be loaded: {str(error).removeprefix(f'{path}: ')}") from None
        return self._kernels[path]

    def allocate(self, nbytes: int, placement: int) -> GpuBuffer:
        return GpuBuffer(nbytes, self._band)

    def free_bytes(self) -> int:
        return int(runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes())

    def release(self) -> None:
        """Gives unused memory back to the card, for profilers and other processes."""
        cupy.get_default_memory_pool().free_all_blocks()
