"""The one source of `launch`'s prototype and of the call to it."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kforge_toolchain.task.model import Sizes, Task
from kforge_toolchain.task.names import c_name

_INCLUDES = ("cuda_bf16.h", "cuda_fp16.h", "cuda_runtime.h", "stddef.h", "stdint.h")


@dataclass(frozen=True)
class Signature:
    task: Task

    @property
    def launch(self) -> str:
        return f'extern "C" void launch({_named(self._parameters)})'

    @property
    def workspace_bytes(self) -> str:
        return f'extern "C" size_t workspace_bytes({_named(self._dimensions)})'

    @property
    def header(self) -> str:
        """Included before a kernel file, it turns any other signature into a compile error.

        It names no parameter, since some header may have a macro of any name.
        """
        includes = "".join(f"#include <{name}>\n" for name in _INCLUDES)
        return (
            f"#pragma once\n{includes}"
            f'extern "C" void launch({", ".join(self._parameters.values())});\n'
            f'extern "C" size_t workspace_bytes({", ".join(self._dimensions.values())});\n'
        )

    @property
    def parameters(self) -> dict[str, str]:
        """The C type of each of `launch`'s parameters, by the name that `launch` gives it."""
        return {c_name(name): c_type for name, c_type in self._parameters.items()}

    def arguments(self, addresses: Mapping[str, int], sizes: Sizes, workspace: int, stream: int) -> list[Any]:
        """`launch`'s arguments, for ctypes."""
        return [
            *(ctypes.c_void_p(addresses[tensor.name]) for tensor in self.task.tensors),
            *self._sizes(sizes),
            *map(ctypes.c_float, self.task.scalars.values()),
            ctypes.c_void_p(workspace),
            ctypes.c_void_p(stream),
        ]

    def workspace_size(self, library: ctypes.CDLL, sizes: Sizes) -> int:
        if not hasattr(library, "workspace_bytes"):
            return 0
        library.workspace_bytes.restype = ctypes.c_size_t
        return int(library.workspace_bytes(*self._sizes(sizes)))

    @property
    def _parameters(self) -> dict[str, str]:
        """The C type of each of `launch`'s parameters, by name."""
        task = self.task
        tensors = {t.name: f"{'' if task.writes(t.name) else 'const '}{t.dtype.c_type}*" for t in task.tensors}
        scalars = dict.fromkeys(task.scalars, "float")
        return {**tensors, **self._dimensions, **scalars, "workspace": "void*", "stream": "cudaStream_t"}

    @property
    def _dimensions(self) -> dict[str, str]:
        return dict.fromkeys(self.task.dimensions, "int")

    def _sizes(self, sizes: Sizes) -> list[ctypes.c_int]:
        return [ctypes.c_int(sizes[name]) for name in self.task.dimensions]


def _named(parameters: Mapping[str, str]) -> str:
    return ", ".join(f"{c_type} {c_name(name)}" for name, c_type in parameters.items())
