"""Reads the user's own tensors, from .npy and safetensors files."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from kforge_toolchain.errors import InputError
from kforge_toolchain.task.dtypes import DType
from kforge_toolchain.task.model import Tensor
from kforge_toolchain.text import suggest

_CHUNK = 1 << 22
_MOST_LOST = 0.01  # of a file's norm, to underflow. Rounding to bfloat16 loses at most 0.004.


@dataclass(frozen=True)
class Stored:
    """A file's values in the tensor's own type. They are shared, so they are read-only.

    `least` and `most` leave out the tensor's `ignore_index`. With no other value, they are inf and -inf.
    `rms` takes a mask's fills as zeros.
    """

    values: Any
    least: float
    most: float
    rms: float


def fill_limit(dtype: DType) -> float:
    """A float at or under it is the fill of an additive mask: -inf, or about the least that its type has."""
    return -65504.0 if dtype is DType.FLOAT16 else -1e29


def read_stored(folder: Path, tensor: Tensor) -> Stored:
    assert tensor.file is not None
    path = folder / tensor.file.path
    try:
        status = path.stat()
        if not path.is_file():
            raise InputError("it is not a file; name a .npy or safetensors file")
        return _read(path, tensor.file.key, tensor.dtype, tensor.ignore_index, (status.st_mtime_ns, status.st_size))
    except (OSError, InputError) as error:
        cause = f"{error.strerror}; check the path" if isinstance(error, OSError) else str(error)
        if isinstance(error, FileNotFoundError):
            nearby = sorted(each.name for each in path.parent.glob("*.*"))
            cause = f"there is no such file; {suggest(path.name, nearby, 'paths are relative to the task file')}"
        raise InputError(f"cannot take {tensor.name!r} from {tensor.file.path}: {cause}") from None


@functools.lru_cache(maxsize=32)
def _read(path: Path, key: str | None, dtype: DType, ignored: int | None, version: tuple[int, int]) -> Stored:
    """`version` only keeps a changed file from being served out of the cache."""
    with path.open("rb") as file:
        start = file.read(16)
    if start.startswith(b"\x93NUMPY"):
        raw = _npy(path, key, dtype)
    elif start[8:9] == b"{":
        raw = _safetensors(path, key)
    elif start.startswith(b"version https:"):
        raise InputError("it is a Git LFS pointer; fetch its data with `git lfs pull`")
    else:
        raise InputError("it is neither a .npy nor a safetensors file; save it with np.save or safetensors")
    values = _convert(raw, dtype)
    values.flags.writeable = False
    flat = values.reshape(-1)
    squares = sum(np.square(chunk).sum() for chunk in _chunks(flat, fill_limit(dtype)))
    number = float if dtype.is_float else int
    kept = flat if ignored is None else flat[flat != ignored]
    least, most = (number(kept.min()), number(kept.max())) if kept.size else (math.inf, -math.inf)
    return Stored(values, least, most, math.sqrt(squares / flat.size))


def _npy(path: Path, key: str | None, dtype: DType) -> Any:
    if key is not None:
        raise InputError("a .npy file holds one tensor; remove `key`")
    try:
        raw = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except Exception as error:  # NumPy's header parser lets many kinds through
        raise InputError(f"it is damaged or holds Python objects ({error}); save plain numbers with np.save") from None
    # The format has no name for bfloat16, and np.save writes it as two opaque bytes.
    return raw.view(DType.BFLOAT16.numpy) if raw.dtype == np.dtype("V2") and dtype.is_float else raw


def _safetensors(path: Path, key: str | None) -> Any:
    library: Any = safetensors
    try:
        with library.safe_open(path, framework="np") as file:
            keys = sorted(file.keys())
            if key is None and len(keys) != 1:
                raise InputError(f"it holds {len(keys)} tensors; add `key` and {suggest('', keys)}")
            if key is not None and key not in keys:
                raise InputError(f"it has no key {key!r}; {suggest(key, keys)}")
            return file.get_tensor(keys[0] if key is None else key)
    except (safetensors.SafetensorError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"it is damaged or of a type that NumPy lacks ({error}); save it again") from None


def _convert(raw: Any, dtype: DType) -> Any:
    if raw.dtype == DType.BFLOAT16.numpy:
        raw = raw.astype(np.float32)
    if raw.dtype.kind not in "biuf":
        raise InputError(f"it holds {raw.dtype}; save real numbers")
    if raw.size == 0:
        raise InputError("it is empty; save at least one value")
    _require(raw < np.inf, raw, "is not finite; replace such values")
    with np.errstate(all="ignore"):
        values = raw.astype(raw.dtype.newbyteorder("="), copy=False).astype(dtype.numpy, order="C")
        kept = np.isfinite(values) == np.isfinite(raw) if dtype.is_float else values == raw
    _require(kept, raw, f"does not fit {dtype}; give the tensor a `dtype` that holds it")
    if dtype.is_float:
        _require_no_underflow(raw.reshape(-1), values.reshape(-1), dtype)
    return values


def _require_no_underflow(raw: Any, values: Any, dtype: DType) -> None:
    """A few values near zero round to it in any tensor. It is refused where most do, or its norm is spoilt."""
    peak = max(np.abs(chunk).max() for chunk in _chunks(raw)) or 1.0
    size = lost = 0.0
    for exact, kept in zip(_chunks(raw), _chunks(values), strict=True):
        size, lost = size + np.square(exact / peak).sum(), lost + np.square((exact - kept) / peak).sum()
    given, left = np.count_nonzero(raw), np.count_nonzero(values != 0)
    if 2 * left < given or lost > _MOST_LOST**2 * size:
        raise InputError(
            f"its values are too small for {dtype}: {given - left} of {given} would become zero, and the whole would "
            f"be off by {math.sqrt(lost / size):.0%}; scale them up, or give the tensor a `dtype` that holds them"
        )


def _chunks(flat: Any, limit: float = -math.inf) -> Iterator[Any]:
    """In float64, with zeros for the values at or under `limit`."""
    for at in range(0, flat.size, _CHUNK):
        chunk = flat[at : at + _CHUNK].astype(np.float64)
        chunk[chunk <= limit] = 0
        yield chunk


def _require(good: Any, raw: Any, problem: str) -> None:
    if not good.all():
        at = tuple(int(index) for index in np.unravel_index(np.argmin(good), raw.shape))
        raise InputError(f"its value {raw[at]} at {list(at)} {problem}")
