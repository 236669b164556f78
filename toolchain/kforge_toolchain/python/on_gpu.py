"""Captures a Python kernel as a CUDA graph, which is then replayed, timed and profiled as any other."""

import contextlib
import functools
import gc
import os
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import torch

from kforge_toolchain.backends.gpu.backend import STREAM, GpuGraph, as_rejection, runtime
from kforge_toolchain.backends.gpu.driver import vet_graph
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.peers.functions import Tensor
from kforge_toolchain.python.building import builds_extensions
from kforge_toolchain.python.kernel import Launch
from kforge_toolchain.source import Source


@functools.cache
def _side_stream() -> Any:
    """It blocks, so a launch on the default stream fails the capture, and cannot slip past it."""
    return cupy.cuda.Stream(non_blocking=False)


@contextlib.contextmanager
def _in_cupy(stream: Any, pool: Any) -> Iterator[None]:
    """`with stream` alone would go back to the default stream, and not to the one that the back end `use`s."""
    before = cupy.cuda.get_current_stream()
    try:
        with stream, cupy.cuda.using_allocator(pool.malloc):
            yield
    finally:
        before.use()


class GpuRunner:
    """Extensions are built for the per-thread stream. All else gets another, since DLPack refuses that one."""

    device = "cuda"

    def __init__(self, source: Source) -> None:
        os.environ["TRITON_CACHE_AUTOTUNING"] = "1"  # so that the config that is timed is the one that is profiled
        torch.cuda.init()
        self._stream = STREAM if builds_extensions(source) else _side_stream()
        # A graph goes on using what CuPy has freed in it. In CuPy's own pool, the reference would get that memory.
        self._pool = cupy.cuda.MemoryPool()

    def bytes_at(self, address: int, nbytes: int, owner: object) -> Tensor:
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "strides": None, "version": 2}
        return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface, owner=owner), device="cuda")

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        """Nothing orders its stream with the harness's, so the card is idle on both sides."""
        runtime.deviceSynchronize()
        with _in_cupy(self._stream, self._pool), torch.cuda.stream(torch.cuda.ExternalStream(self._stream.ptr)):
            yield
        torch.cuda.synchronize()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        with _in_cupy(STREAM, cupy.get_default_memory_pool()):
            yield
        STREAM.synchronize()

    def graph(self, launch: Launch) -> "Captured":
        self._pool = cupy.cuda.MemoryPool()
        return Captured(launch, self._pool)


class Captured(GpuGraph):
    """A backward pass has a second graph for its forward pass, which `ready` replays. Both share one pool of memory."""

    def __init__(self, launch: Launch, pool: Any) -> None:
        self._launch, self._pool, call = launch, pool, launch.call
        with launch.blame():
            launch.whole()  # it compiles and tunes, with memory that it will not need again
        launch.results = {}
        torch.cuda.empty_cache()
        self.buffers, self.notes = launch.rehearse()
        torch.cuda.empty_cache()

        def run() -> None:
            launch.results = call.run()

        with launch.blame():
            self._before = _capture(launch, call.before, None) if call.is_backward else None
            self._graph = _capture(launch, run, self._before and self._before.pool())
        self.size, self.kernels = vet_graph(self._graph.raw_cuda_graph())
        if not self.size:
            raise Rejected("it launches nothing on PyTorch's current stream")
        for graph in filter(None, (self._before, self._graph)):
            graph.instantiate()
        self._executable = self._graph.raw_cuda_graph_exec()

    def ready(self) -> None:
        if self._before:
            with as_rejection():
                runtime.graphLaunch(self._before.raw_cuda_graph_exec(), STREAM.ptr)
                runtime.deviceSynchronize()

    def launch(self) -> None:
        runtime.graphLaunch(self._executable, STREAM.ptr)

    def deliver(self) -> None:
        with self._launch.blame():
            self._launch.call.deliver(self._launch.results)


def _capture(launch: Launch, work: Callable[[], None], pool: Any) -> Any:
    graph, collects = torch.cuda.CUDAGraph(keep_graph=True), gc.isenabled()
    gc.disable()  # to free an earlier graph or buffer would fail the capture
    # So cuBLAS takes its workspace from the graph's own pool, and no other graph's end can free it.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with launch.blame(captured=True), warnings.catch_warnings(action="ignore"):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                with launch.lending():
                    work()
            finally:
                # After a fault this fails too, and would hide the cause.
                with contextlib.suppress(*[RuntimeError] * (sys.exception() is not None)):
                    graph.capture_end()
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if collects:
            gc.enable()
    return graph
