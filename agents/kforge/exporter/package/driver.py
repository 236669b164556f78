"""The few calls of the CUDA driver that the test makes, so that it needs neither CuPy nor PyTorch."""

import contextlib
import ctypes
import signal
from collections.abc import Iterator
from typing import Any

from .choice import MAJOR, MINOR

_OUT_OF_MEMORY = 2
_PATIENCE = 300  # seconds


class NoGpu(Exception):
    """There is none that the kernel can be tested on."""


class Gpu:
    """The GPU of that index, or else the first of that compute capability, as this thread's current one."""

    def __init__(self, capability: int, index: int | None) -> None:
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
            self._call("cuInit", 0)
            indices = range(self._asked("cuDeviceGetCount")) if index is None else [index]
            fitting = [each for each in indices if self._capability(each) == capability]
            if not fitting:
                raise NoGpu(f"there is no GPU of sm_{capability}")
            self.index, context = fitting[0], ctypes.c_void_p()
            self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._asked("cuDeviceGet", self.index))
            self._call("cuCtxSetCurrent", context)
        except (OSError, RuntimeError, MemoryError) as error:
            raise NoGpu(f"no GPU can be used ({error})") from None

    @contextlib.contextmanager
    def garbage(self, count: int) -> Iterator[int]:
        """The address of that many bytes with all bits set, which is NaN."""
        address, size = ctypes.c_void_p(), ctypes.c_size_t(max(count, 1))
        self._call("cuMemAlloc_v2", ctypes.byref(address), size)
        try:
            self._call("cuMemsetD8_v2", address, 255, size)
            yield address.value or 0
        finally:
            self._driver.cuMemFree_v2(address)

    def copy(self, target: int, source: int, count: int) -> None:
        """Either may lie on the host. It waits for all work, before and after."""
        self.wait()
        self._call("cuMemcpy", ctypes.c_void_p(target), ctypes.c_void_p(source), ctypes.c_size_t(count))
        self.wait()

    def wait(self) -> None:
        """A kernel that hangs ends this process."""
        signal.alarm(_PATIENCE)
        try:
            self._call("cuCtxSynchronize")
        finally:
            signal.alarm(0)

    def _capability(self, index: int) -> int:
        device = self._asked("cuDeviceGet", index)
        major, minor = (self._asked("cuDeviceGetAttribute", each, device) for each in (MAJOR, MINOR))
        return 10 * major + minor

    def _asked(self, function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        self._call(function, ctypes.byref(answer), *arguments)
        return answer.value

    def _call(self, function: str, *arguments: Any) -> None:
        if status := self._driver[function](*arguments):
            name = ctypes.c_char_p()
            self._driver.cuGetErrorName(status, ctypes.byref(name))
            kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
            raise kind(f"{function} gives {(name.value or b'an error').decode()}")
