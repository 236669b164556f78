"""Asks the CUDA driver directly, for what must be known before CuPy loads and what CuPy does not offer."""

import ctypes
import functools
import importlib.metadata
import os
import re
import uuid
from collections.abc import Collection
from typing import Any

from kforge_toolchain.build.nvcc import CUDA_12_TOOLKIT
from kforge_toolchain.device import Device
from kforge_toolchain.errors import MachineError
from kforge_toolchain.outcomes import Rejected

_NO_DEVICE = {100, 34}  # CUDA_ERROR_NO_DEVICE, and the toolkit's stub in place of a driver
_MULTIPROCESSORS, _L2_BYTES, _MAJOR, _MINOR, _SHARED_OPT_IN = 16, 38, 75, 76, 97
_KERNEL, _COPY, _MEMSET, _EMPTY = 0, 1, 2, 5
_BARRED_NODES = {3: "a host function", 4: "a child graph", 10: "an allocation", 11: "a release of memory"}
_ACCESS_POLICY_WINDOW = 1
_WITHOUT_GPU = "To work without the GPU, set CUDA_VISIBLE_DEVICES to nothing"


@functools.cache
def driver() -> ctypes.CDLL:
    """Loaded globally, so that a kernel file may call cuTensorMapEncodeTiled by name."""
    return ctypes.CDLL("libcuda.so.1", mode=ctypes.RTLD_GLOBAL)


def find_gpu() -> Device | None:
    """The first visible GPU, or None. Raises `MachineError` for one that cannot be used. It makes no context."""
    version = _start()
    return None if version is None else usable(_describe(0, version))


def find_gpus() -> list[Device]:
    """Every visible GPU in CUDA's order, `usable` or not, and each pinned."""
    if (version := _start()) is None:
        return []
    count = _ask("cuDeviceGetCount", ctypes.c_int()).value
    return [_describe(number, version).model_copy(update={"pinned": True}) for number in range(count)]


def usable(device: Device) -> Device:
    if device.capability < 75:
        raise MachineError(f"the {device.name} is older than Turing, the oldest that kforge runs on. {_WITHOUT_GPU}")
    return device


def _start() -> int | None:
    """The driver's version, or None where no GPU is visible."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        status = driver().cuInit(0)
    except OSError:
        return None
    if status in _NO_DEVICE:
        return None
    if status:
        raise MachineError(f"the CUDA driver fails with error {status}; see that `nvidia-smi` works. {_WITHOUT_GPU}")
    version = _ask("cuDriverGetVersion", ctypes.c_int()).value
    installed = {str(package.name).replace("_", "-") for package in importlib.metadata.distributions()}
    if problem := driver_problem(version // 1000, installed):
        raise MachineError(f"{problem}\n{_WITHOUT_GPU}")
    return int(version)


def _describe(card: int, version: int) -> Device:
    def attribute(number: int) -> int:
        return int(_ask("cuDeviceGetAttribute", ctypes.c_int(), number, card).value)

    return Device(
        name=_ask("cuDeviceGetName", ctypes.create_string_buffer(256), 256, card).value.decode(),
        capability=10 * attribute(_MAJOR) + attribute(_MINOR),
        multiprocessors=attribute(_MULTIPROCESSORS),
        shared_bytes_per_block=attribute(_SHARED_OPT_IN),
        l2_bytes=attribute(_L2_BYTES),
        memory_bytes=_ask("cuDeviceTotalMem_v2", ctypes.c_size_t(), card).value,
        uuid=f"GPU-{uuid.UUID(bytes=_ask('cuDeviceGetUuid_v2', ctypes.create_string_buffer(16), card).raw)}",
        driver_major=version // 1000,
    )


def driver_problem(major: int, installed: Collection[str]) -> str | None:
    """Why a driver for that CUDA version cannot serve the installed packages, with the command that mends it."""
    if major < 12:
        return f"the driver is for CUDA {major}; install NVIDIA driver 580 or later."
    builds = sorted(name for name in installed if re.fullmatch(r"cupy(-cuda\d+x)?", name))
    if not builds:
        problem = "a GPU needs CuPy, which kforge's extras cu12 and cu13 bring. Run:"
    elif len(builds) > 1:
        problem = f"{' and '.join(builds)} have overwritten each other. Run:"
    elif major == 12 and builds == ["cupy-cuda13x"]:
        problem = (
            "the driver is for CUDA 12, and the installed CuPy is for CUDA 13. Install driver 580 or later, or run:"
        )
    else:
        return None
    # Beside PyTorch for CUDA 12, only a CuPy for 12 finds NVRTC and cuBLAS.
    wanted = 12 if major == 12 or "nvidia-cublas-cu12" in installed else 13
    removal = f"python -m pip uninstall -y {' '.join(builds)} && " if builds else ""
    toolkit = f"\nThis driver also needs a CUDA toolkit from 12.5 to 12.9: {CUDA_12_TOOLKIT}" if major == 12 else ""
    return f"{problem}\n  {removal}python -m pip install 'cupy-cuda{wanted}x==14.2.*'{toolkit}"


def vet_graph(graph: int) -> tuple[int, int]:
    """Counts a graph's operations and its kernels. Raises `Rejected` for a node that a launch may not hold."""
    count = ctypes.c_size_t()
    driver().cuGraphGetNodes(ctypes.c_void_p(graph), None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    if count.value:
        driver().cuGraphGetNodes(ctypes.c_void_p(graph), nodes, ctypes.byref(count))
    kinds = []
    for node in map(ctypes.c_void_p, nodes):
        kind, window = ctypes.c_int(), (ctypes.c_uint64 * 8)()  # the window's second word is its length
        driver().cuGraphNodeGetType(node, ctypes.byref(kind))
        if kind.value not in (_KERNEL, _COPY, _MEMSET, _EMPTY):
            what = _BARRED_NODES.get(kind.value, f"a graph node of type {kind.value}")
            raise Rejected(f"`launch` enqueues {what}; only kernels, memsets and copies are allowed")
        if kind.value == _KERNEL:
            driver().cuGraphKernelNodeGetAttribute(node, _ACCESS_POLICY_WINDOW, window)
        if window[1]:
            raise Rejected("a kernel asks for a persisting window in L2, which would outlast the flush")
        kinds.append(kind.value)
    return len(kinds) - kinds.count(_EMPTY), kinds.count(_KERNEL)


def _ask(function: str, answer: Any, *arguments: int) -> Any:
    if status := getattr(driver(), function)(ctypes.byref(answer), *arguments):
        raise MachineError(f"the CUDA driver fails in {function} with error {status}. {_WITHOUT_GPU}")
    return answer
