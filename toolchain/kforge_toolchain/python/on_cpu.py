"""Runs a Python kernel without a GPU: on PyTorch's CPU tensors, and Triton in its interpreter."""

import contextlib
import ctypes
import faulthandler
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from kforge_toolchain.peers.functions import Tensor
from kforge_toolchain.python.interpreter import ready_interpreter
from kforge_toolchain.python.kernel import Launch
from kforge_toolchain.source import Source
from kforge_toolchain.task import DType, Task

_UNTRIED = "the CPU ran it uncaptured, so whether a GPU can capture it as a graph is not known"
_INTERPRETED = "Triton's interpreter ran it, with the first config of each autotuner and without TF32"


class CpuRunner:
    device = "cpu"

    def __init__(self, task: Task, source: Source) -> None:
        self._interpreter = ready_interpreter()
        self._interpreter.has_bfloat16 = any(each.dtype is DType.BFLOAT16 for each in task.tensors)
        self._interpreter.has_run = False
        self._compiles = any("torch.compile" in text for text in source.files.values())  # it would trace the disguise
        faulthandler.enable()  # for the line that runs into a guard page
        torch.set_num_threads(1)

    def bytes_at(self, address: int, nbytes: int, owner: object) -> Tensor:
        memory = (ctypes.c_ubyte * nbytes).from_address(address)
        vars(memory)["owner"] = owner
        return torch.frombuffer(memory, dtype=torch.uint8)

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not self._compiles:
                stack.enter_context(mock.patch("torch.cuda.device", lambda device: contextlib.nullcontext()))
                stack.enter_context(_AsIfCuda())
            yield

    def aside(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def graph(self, launch: Launch) -> "Repeated":
        graph = Repeated(launch)
        graph.notes += (_UNTRIED, *[_INTERPRETED] * self._interpreter.has_run)
        return graph


class Repeated:
    """A CPU has no graph, so each run is a call."""

    size = 1

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self.buffers, self.notes = launch.rehearse()

    def run(self, order: int) -> None:
        launch = self._launch
        with launch.blame(), launch.lending():
            launch.whole()
        launch.call.deliver(launch.results)
        launch.rewind()

    def begin(self) -> None:
        self.run(0)


class _AsIfCuda(TorchFunctionMode):  # type: ignore[misc]
    """A launcher asserts `is_cuda`, and allocates on "cuda"."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if getattr(function, "__self__", None) is torch.Tensor.is_cuda:
            return True
        if function is torch.Tensor.cuda:
            return arguments[0]
        return function(*map(_on_cpu, arguments), **{key: _on_cpu(each) for key, each in (keywords or {}).items()})


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value)) else value
