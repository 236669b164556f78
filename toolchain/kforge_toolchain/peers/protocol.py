"""Checks and times a kernel on the card by KernelBench's protocol, so that its figures compare with published ones."""

from collections.abc import Callable
from typing import Any

import cupy
import torch

from kforge_toolchain.backends.gpu.backend import STREAM, GpuGraph
from kforge_toolchain.check.harness import Harness
from kforge_toolchain.peers.functions import torch_dtype
from kforge_toolchain.peers.problem import Problem
from kforge_toolchain.peers.pytorch import tensor_at
from kforge_toolchain.peers.switches import restore_switches

_WARM_UPS, _DISCARDED, _TRIALS = 3, 1, 100
_FLUSH_BYTES = 256 << 20


class Protocol:
    """It takes `harness`'s first kernel. CuPy's per-thread stream and PyTorch's default stream wait for each other."""

    def __init__(self, harness: Harness) -> None:
        task, sizes, graph = harness.setting.task, harness.setting.sizes, harness.graphs[0]
        assert isinstance(graph, GpuGraph)
        restore_switches()
        tensors = {
            each.name: tensor_at(
                harness.addresses[each.name], each.nbytes(sizes), torch_dtype(each.dtype), each.extent(sizes)
            )
            for each in task.tensors
        }
        self._graph, self._problem = graph, Problem(task, tensors)
        self._filler = cupy.empty(_FLUSH_BYTES, cupy.uint8)

    def difference(self) -> float:
        def launch() -> None:
            torch.cuda.synchronize()
            self._graph.run()

        return self._problem.difference(launch)

    def kernel_samples(self) -> tuple[float, ...]:
        def between(start: Any, end: Any) -> float:
            return float(cupy.cuda.get_elapsed_time(start, end))

        return self._samples(self._graph.launch, STREAM, cupy.cuda.Event, between)

    def eager_samples(self) -> tuple[float, ...]:
        def event() -> Any:
            return torch.cuda.Event(enable_timing=True)

        return self._samples(self._problem, cupy.cuda.Stream.null, event, torch.cuda.Event.elapsed_time)

    def _samples(
        self, call: Callable[[], object], stream: Any, event: Callable[[], Any], between: Callable[[Any, Any], float]
    ) -> tuple[float, ...]:
        """In µs. L2 is flushed by writing, on the stream of the call, and nothing holds that back for the host."""
        self._problem.draw()
        torch.cuda.synchronize()
        for _ in range(_WARM_UPS):
            call()
        samples = []
        for _ in range(_DISCARDED + _TRIALS):
            start, end = event(), event()
            torch.cuda.synchronize()
            self._filler.data.memset_async(1, _FLUSH_BYTES, stream)
            start.record()
            call()
            end.record()
            torch.cuda.synchronize()
            samples.append(round(between(start, end) * 1000, 3))
        return tuple(samples[_DISCARDED:])
