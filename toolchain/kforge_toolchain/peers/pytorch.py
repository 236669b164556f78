"""PyTorch's peers on the card: compiled where asked, and captured as CUDA graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import cupy
import torch

from kforge_toolchain.backends.gpu.backend import STREAM
from kforge_toolchain.peers.attention.program import with_attention
from kforge_toolchain.peers.functions import Tensor, torch_dtype
from kforge_toolchain.peers.lineup import BACK_ENDS, COMPILE, EAGER, FLEX, MAX_AUTOTUNE, TF32, Absent
from kforge_toolchain.peers.program import Program, trace_peer, untraced_peer
from kforge_toolchain.peers.step import timed_task
from kforge_toolchain.peers.switches import restore_switches
from kforge_toolchain.task import Sizes, Task

_MODES = dict.fromkeys((COMPILE, *BACK_ENDS), "default") | dict.fromkeys(
    (MAX_AUTOTUNE, FLEX), "max-autotune-no-cudagraphs"
)


def start_afresh() -> None:
    """Makes the next shape a first compile, and gives the memory of the last one back."""
    restore_switches()
    torch.cuda.init()
    torch.compiler.reset()
    torch.cuda.empty_cache()


def build(task: Task, sizes: Sizes, inputs: Sequence[Tensor], peer: str) -> Program:
    """That peer's function, which compiles on its first call. The settings for TF32 hold until the next `build`."""
    restore_switches()
    tf32 = peer.endswith(TF32) or "tf32" in task.allow
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = tf32
    peer = peer.removesuffix(TF32)
    compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False, mode=_MODES.get(peer))
    if peer in (*BACK_ENDS, FLEX):
        return with_attention(task, sizes, inputs, peer, compiled)
    task = timed_task(task)
    try:
        program = trace_peer(task, sizes, inputs)
    except Absent as untraceable:
        if task.stated_peer is None:
            raise
        program = untraced_peer(task, sizes, inputs)
        if peer != EAGER:
            raise Absent(f"it runs only eagerly. When it is traced, {untraceable}") from None
    return program if peer == EAGER else compiled(program)


class Peer:
    """`addresses` are where the task's tensors lie. The inputs there must be valid. `whole` may be a `Step`'s pair."""

    def __init__(self, whole: Task, sizes: Sizes, addresses: Mapping[str, int], peer: str) -> None:
        task = timed_task(whole)
        self._tensors = {
            tensor.name: tensor_at(
                addresses[tensor.name], tensor.nbytes(sizes), torch_dtype(tensor.dtype), tensor.extent(sizes)
            )
            for tensor in task.tensors
            if tensor.name in addresses
        }
        self._task, self._inputs = task, [self._tensors[tensor.name] for tensor in task.inputs]
        # A stream of its own, as cuBLAS keeps a workspace for each stream and a graph holds its address.
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._outputs: Sequence[Tensor] = ()
        with self._own_stream():
            self._program = build(whole, sizes, self._inputs, peer)

    def warm_up(self) -> None:
        """Compiles and tunes, and makes the handles that a capture forbids."""
        with self._own_stream():
            for _ in range(2):
                self._program(*self._inputs)

    def capture(self) -> None:
        with torch.cuda.graph(self._graph, stream=self._stream):
            self._outputs = self._program(*self._inputs)
        self._executable = self._graph.raw_cuda_graph_exec()

    def launch(self) -> None:
        cupy.cuda.runtime.graphLaunch(self._executable, STREAM.ptr)

    def deliver(self) -> None:
        with self._own_stream():
            for tensor, values in zip(self._task.outputs, self._outputs, strict=True):
                if values.data_ptr() != self._tensors[tensor.name].data_ptr():
                    self._tensors[tensor.name].copy_(values)

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[None]:
        """Nothing orders it with CuPy's stream, so the card is idle on both sides."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()


def tensor_at(address: int, nbytes: int, dtype: Any, extent: tuple[int, ...]) -> Tensor:
    """A tensor on memory that CuPy owns. It goes by way of bytes, since the array interface has no bfloat16."""
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "strides": None, "version": 2}
    tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    assert tensor.data_ptr() == address
    return tensor.view(dtype).view(extent).detach()


@contextlib.contextmanager
def tuning_under(lock: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Has Inductor hold `lock` while it times its choices, so that processes side by side do not mislead each other."""
    from torch._inductor.runtime.benchmarking import benchmarker

    measure = benchmarker.benchmark_gpu

    def alone(*arguments: Any, **options: Any) -> Any:
        with lock():
            return measure(*arguments, **options)

    with mock.patch.object(benchmarker, "benchmark_gpu", alone):
        yield
