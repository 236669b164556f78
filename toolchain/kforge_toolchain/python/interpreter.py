"""Fits Triton's interpreter to launchers that were written for a GPU, and makes it say where it cannot go."""

import functools
import math
import os
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kforge_toolchain.outcomes import TooLong, Unchecked

_MOST_PROGRAMS = 600
_LIBDEVICE: dict[str, Callable[[Any], Any]] = {"rsqrt": lambda x: 1 / np.sqrt(x)}
_LIBDEVICE |= {name: getattr(np, name) for name in "sqrt exp exp2 expm1 log log2 log1p sin cos tanh".split()}


@dataclass
class Interpreter:
    """One for the process. `has_bfloat16` is about the task at hand, and `has_run` about its kernel."""

    has_bfloat16: bool = False
    has_run: bool = False

    def admit(self, grid: tuple[int, ...]) -> None:
        if self.has_bfloat16:
            raise Unchecked("the CPU cannot run it: Triton's interpreter has no arithmetic in bfloat16")
        if math.prod(grid) > _MOST_PROGRAMS:
            raise TooLong(f"Triton's interpreter is too slow for over {_MOST_PROGRAMS} programs")
        self.has_run = True


@functools.cache
def ready_interpreter() -> Interpreter:
    """Before the user's file is run, as a library that it imports may bring Triton in."""
    os.environ["TRITON_INTERPRET"], state = "1", Interpreter()
    try:
        from triton.language.extra import libdevice
        from triton.runtime import autotuner, driver, interpreter
    except ImportError:  # a file that needs it says so
        return state
    for name, stub in vars(libdevice).copy().items():  # only the compiler replaces these, and they give None
        if isinstance(stub, types.FunctionType):
            setattr(libdevice, name, functools.partial(_in_libdevice, name))
    autotuner.Autotuner._bench = lambda *arguments, **keywords: [0.0]
    driver.set_active(_NoDriver(get_active_torch_device=lambda: torch.device("cpu")))
    patch_tensor, set_any_grid = interpreter._patch_lang_tensor, interpreter.interpreter_builder.set_grid_dim

    def with_index(tensor: Any, *scope: Any) -> None:
        """Its own takes `int` of an array with one element, which NumPy 2.4 refuses. A loop's bound needs this."""
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    def set_grid(*grid: int) -> None:
        state.admit(grid)
        set_any_grid(*grid)

    interpreter._patch_lang_tensor, interpreter.interpreter_builder.set_grid_dim = with_index, set_grid
    return state


def _in_libdevice(name: str, value: Any = None, *more: Any, **keywords: Any) -> Any:
    if name not in _LIBDEVICE or not hasattr(value, "handle"):
        raise NotImplementedError(f"Triton's interpreter has no libdevice.{name}")
    handle = type(value.handle)(_LIBDEVICE[name](value.handle.data), value.handle.dtype)
    return type(value)(handle, value.type)


class _NoDriver(types.SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(f"Triton's driver has no `{name}` without a GPU")
