"""The one source of `launch`'s prototype and of the call to it."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kforge_toolchain.task.model import Sizes, Task

_INCLUDES = ("cuda_bf16.h", "cuda_fp16.h", "cuda_runtime.h", "stddef.h", "stdint.h")


@dataclass(frozen=True)
class Signature:
    task: Task

    @property
    def launch(self) -> str:
        task = self.task
        tensors = [f"{'' if task.writes(t.name) else 'const '}{t.dtype.c_type}* {t.name}" for t in task.tensors]
        scalars = [f"float {name}" for name in task.scalars]
        parameters = [*tensors, *self._dimensions, *scalars, "void* workspace", "cudaStream_t stream"]
        return f'extern "C" void launch({", ".join(parameters)})'

    @property
    def workspace_bytes(self) -> str:
        return f'extern "C" size_t workspace_bytes({", ".join(self._dimensions)})'

    @property
    def header(self) -> str:
        """Included before a kernel file, it turns any other signature into a compile error."""
        includes = "".join(f"#include <{name}>\n" for name in _INCLUDES)
        return f"#pragma once\n{includes}{self.launch};\n{self.workspace_bytes};\n"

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
    def _dimensions(self) -> list[str]:
        return [f"int {name}" for name in self.task.dimensions]

    def _sizes(self, sizes: Sizes) -> list[ctypes.c_int]:
        return [ctypes.c_int(sizes[name]) for name in self.task.dimensions]
