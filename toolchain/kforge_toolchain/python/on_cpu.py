"""Runs a Python kernel without a GPU: on PyTorch's CPU tensors, and Triton in its interpreter."""

import contextlib
import ctypes
import faulthandler
import functools
import math
import os
import re
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from kforge_toolchain.outcomes import TooLong, Unchecked
from kforge_toolchain.peers.functions import Tensor
from kforge_toolchain.python.kernel import Launch
from kforge_toolchain.source import Source
from kforge_toolchain.task import DType, Task

_TRITON = re.compile(r"^\s*(import|from)\s+triton\b", re.MULTILINE)
_MOST_PROGRAMS = 600
_UNTRIED = "the CPU ran it uncaptured, so whether a GPU can capture it as a graph is not known"
_INTERPRETED = "Triton's interpreter ran it, with the first config of each autotuner and without TF32"


class CpuRunner:
    device = "cpu"

    def __init__(self, task: Task, source: Source) -> None:
        self._uses_triton = any(map(_TRITON.search, source.files.values()))
        if self._uses_triton and any(each.dtype is DType.BFLOAT16 for each in task.tensors):
            raise Unchecked("the CPU cannot run it: Triton's interpreter has no arithmetic in bfloat16")
        os.environ["TRITON_INTERPRET"] = "1"
        faulthandler.enable()  # for the line that runs into a guard page
        torch.set_num_threads(1)
        if self._uses_triton:
            with contextlib.suppress(ImportError):  # the file's own import says so
                _ready_the_interpreter()

    def bytes_at(self, address: int, nbytes: int, owner: object) -> Tensor:
        memory = (ctypes.c_ubyte * nbytes).from_address(address)
        vars(memory)["owner"] = owner
        return torch.frombuffer(memory, dtype=torch.uint8)

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._uses_triton:
                stack.enter_context(mock.patch("torch.cuda.device", lambda device: contextlib.nullcontext()))
                stack.enter_context(_AsIfCuda())
            yield

    def aside(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def graph(self, launch: Launch) -> "Repeated":
        return Repeated(launch, (_UNTRIED, *[_INTERPRETED] * self._uses_triton))


class Repeated:
    """A CPU has no graph, so each run is a call."""

    size = 1

    def __init__(self, launch: Launch, notes: tuple[str, ...]) -> None:
        self._launch = launch
        self.buffers, own = launch.rehearse()
        self.notes = own + notes

    def run(self, order: int) -> None:
        launch = self._launch
        with launch.blame(), launch.lending():
            launch.whole()
        launch.call.deliver(launch.results)
        launch.rewind()

    def begin(self) -> None:
        self.run(0)


class _AsIfCuda(TorchFunctionMode):  # type: ignore[misc]
    """A launcher for Triton asserts `is_cuda`, and allocates on "cuda"."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if getattr(function, "__self__", None) is torch.Tensor.is_cuda:
            return True
        if function is torch.Tensor.cuda:
            return arguments[0]
        return function(*map(_on_cpu, arguments), **{key: _on_cpu(each) for key, each in (keywords or {}).items()})


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value)) else value


@functools.cache
def _ready_the_interpreter() -> None:
    from triton.language.extra import libdevice
    from triton.runtime import autotuner, driver, interpreter

    for name, stub in vars(libdevice).copy().items():  # only the compiler replaces these, and they give None
        if isinstance(stub, types.FunctionType):
            setattr(libdevice, name, _in_libdevice)
    autotuner.Autotuner._bench = lambda *arguments, **keywords: [0.0]
    driver.set_active(_NoDriver(get_active_torch_device=lambda: torch.device("cpu")))
    patch_tensor, set_any_grid = interpreter._patch_lang_tensor, interpreter.interpreter_builder.set_grid_dim

    def with_index(tensor: Any, *scope: Any) -> None:
        """Its own takes `int` of an array with one element, which NumPy 2.4 refuses. A loop's bound needs this."""
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    def set_grid(*grid: int) -> None:
        if math.prod(grid) > _MOST_PROGRAMS:
            raise TooLong(f"Triton's interpreter is too slow for over {_MOST_PROGRAMS} programs")
        set_any_grid(*grid)

    interpreter._patch_lang_tensor, interpreter.interpreter_builder.set_grid_dim = with_index, set_grid


def _in_libdevice(*arguments: Any, **keywords: Any) -> None:
    raise NotImplementedError("Triton's interpreter has no libdevice")


class _NoDriver(types.SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(f"Triton's driver has no `{name}` without a GPU")
