"""Memory for tensors, between regions that fault when they are touched."""

import ctypes
import mmap
import os

import numpy as np

_ALIGNMENT = 256
_GUARD = 4 << 20
_PROT_NONE = 0

_libc = ctypes.CDLL(None, use_errno=True)


class GuardedBuffer:
    """`bytes` starts with the accessible pages, or ends as near their end as its alignment allows.

    `before` and `after` are what it leaves of them. The memory lives as long as the buffer or any of its views.
    """

    def __init__(self, nbytes: int, at_end: bool) -> None:
        size = _round_up(nbytes, mmap.PAGESIZE)
        mapping = np.frombuffer(mmap.mmap(-1, size + 2 * _GUARD, flags=mmap.MAP_PRIVATE), np.uint8)
        self._pages = mapping.ctypes.data + _GUARD
        self._size = size
        _set_access(self._pages - _GUARD, _GUARD, _PROT_NONE)
        _set_access(self._pages + size, _GUARD, _PROT_NONE)
        start = size - _round_up(nbytes, _ALIGNMENT) if at_end else 0
        self.address: int = self._pages + start
        self.before, self.bytes, self.after = np.split(mapping[_GUARD : _GUARD + size], [start, start + nbytes])

    def protect(self, read_only: bool) -> None:
        """While it is read-only, so are the views: a write through one would kill this process."""
        _set_access(self._pages, self._size, mmap.PROT_READ if read_only else mmap.PROT_READ | mmap.PROT_WRITE)
        for view in (self.before, self.bytes, self.after):
            view.flags.writeable = not read_only


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _set_access(address: int, size: int, access: int) -> None:
    if size and _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
