"""Loads copies of the folder's shared library."""

import contextlib
import ctypes
import itertools
import os
import struct
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .building import Untested, build, sealed
from .choice import for_gpu

_BAD_ARGUMENT, _BUSY = 1, 3


class Busy(RuntimeError):
    """This copy's streams are part of a graph capture that is still open."""


class Library:
    """A copy with statics of its own. It serves the GPU that it is first used on, and holds its own lock."""

    def __init__(self, binary: bytes, folder: Path, spec: Mapping[str, Any]) -> None:
        if spec["calls_driver"]:
            ctypes.CDLL("libcuda.so.1", mode=ctypes.RTLD_GLOBAL)
        # The loader would hand back the same library for the same file. /tmp may not allow code to run.
        with tempfile.NamedTemporaryFile(suffix=".so", dir=folder if os.access(folder, os.W_OK) else None) as copy:
            copy.write(sealed(binary))  # `build` has tested it, or this is the test
            copy.flush()
            library = ctypes.CDLL(copy.name)
        self._name = name = spec["name"]
        self._run, self._size = library[f"{name}_run_packed"], library[f"{name}_workspace_bytes"]
        self._error = library[f"{name}_last_error"]
        tensors, sizes, scalars = (len(spec[kind]) for kind in ("tensors", "dimensions", "scalars"))
        self._pack = struct.Struct(f"{tensors}P{sizes}i{scalars}fPNP").pack
        self._size.argtypes = [*[ctypes.c_int] * sizes, ctypes.c_void_p]
        self._error.restype = ctypes.c_char_p

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        count = ctypes.c_size_t()
        self._check(self._size(*sizes, ctypes.byref(count)))
        return count.value

    def run(self, *arguments: float) -> None:
        """Takes the arguments of the C function, with addresses as integers."""
        if status := self._run(self._pack(*arguments)):
            self._check(status)

    def _check(self, status: int) -> None:
        if status:
            kind = {_BAD_ARGUMENT: ValueError, _BUSY: Busy}.get(status, RuntimeError)
            raise kind(f"{self._name}: {self._error().decode(errors='replace')}")


class Copies:
    """The copies of a folder's library on each GPU. No two GPUs share one, since a kernel's statics belong to one."""

    def __init__(
        self, folder: Path, spec: Mapping[str, Any], capability: Callable[[int], int], nvcc: Path | None = None
    ) -> None:
        self._folder, self._spec, self._capability, self._nvcc = folder, spec, capability, nvcc
        self._lock = threading.Lock()
        self._built: dict[int, tuple[bytes, Mapping[str, Any]]] = {}  # by compute capability, with the kernel's spec
        self._loaded: dict[int, list[Library]] = {}

    def on(self, device: int, index: int = 0) -> Library:
        """The first on each kind of GPU builds and tests its library."""
        with self._lock:
            copies = self._loaded.setdefault(device, [])
            if index == len(copies):
                if (capability := self._capability(device)) not in self._built:
                    self._built[capability] = self._build(device, capability)
                binary, spec = self._built[capability]
                copies.append(Library(binary, self._folder, spec))
            return copies[index]

    def run(self, device: int, *arguments: float) -> None:
        """`Library.run`, on the first copy that no capture holds."""
        for index in itertools.count():  # a new copy is never busy
            with contextlib.suppress(Busy):
                self.on(device, index).run(*arguments)
                return

    def _build(self, device: int, capability: int) -> tuple[bytes, Mapping[str, Any]]:
        name, search = self._spec["name"], "Resume its run on such a GPU, and export it again"
        if not (spec := for_gpu(self._spec, capability)):
            own = ", ".join(f"sm_{each['made_for']}" for each in self._spec["kernels"] if each["serves"])
            raise RuntimeError(f"{name} was made and checked for {own}, and GPU {device} is sm_{capability}. {search}")
        if not spec["serves"]:
            warnings.warn(
                f"{name} runs its portable kernel on sm_{capability}, which may be slow. {search}", stacklevel=1
            )
        try:
            return build(self._folder, spec, self._nvcc, device), spec
        except Untested as error:
            script = self._folder / f"test_{self._spec['name']}.py"
            remedy = f"Run `python {script}` once" if script.exists() else "Call it again"
            raise Untested(f"{error}. {remedy}, with NumPy and while the GPU is free") from None
