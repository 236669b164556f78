"""The libraries that the test can draw inputs and evaluate the reference with: NumPy, CuPy and PyTorch.

A stored array has a tensor's own type, and a wide one float64, int64 or bool.
"""

import builtins
import contextlib
import functools
import importlib
import math
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from .sizes import Shape
from .windows import Windows

_SCANS = {"add": "cumsum", "multiply": "cumprod", "maximum": "cummax", "minimum": "cummin", "logaddexp": "logcumsumexp"}


class NumPyArrays:
    """On the host, or with `gpu` CuPy's on that GPU. bfloat16 is stored as its bits."""

    def __init__(self, gpu: int | None = None) -> None:
        self.xp: Any = np
        self.name = "NumPy" if gpu is None else "CuPy"
        self._erf: Any = host_erf
        if gpu is not None:
            self.xp, self._erf = importlib.import_module("cupy"), importlib.import_module("cupyx.scipy.special").erf
            self.xp.cuda.Device(gpu).use()
            self.xp.cuda.set_allocator(None)  # a pool would keep what the kernel's tensors need
            self.xp._core.set_reduction_accelerators([])  # each kind of reduction would take seconds to compile
        self._random, self._on_host = self.xp.random.default_rng(0), np.random.default_rng(1)

    def normal(self, shape: Shape) -> Any:
        return self._random.standard_normal(math.prod(shape), dtype=np.float32).reshape(shape).astype(np.float64)

    def integers(self, low: int, high: int, shape: Shape) -> Any:
        return self.xp.asarray(self._on_host.integers(low, high, shape))

    def stored(self, values: Any, shape: Shape, dtype: str) -> Any:
        values = self.xp.broadcast_to(self.xp.asarray(values), shape)
        if dtype != "bfloat16":
            return values.astype(dtype, order="C")
        bits = values.astype(np.float32, order="C").reshape(-1).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).reshape(shape)

    def empty(self, shape: Shape, dtype: str) -> Any:
        return self.xp.empty(shape, np.uint16 if dtype == "bfloat16" else dtype)

    def wide(self, values: Any, dtype: str) -> Any:
        if dtype == "bfloat16":
            values = (values.reshape(-1).astype(np.uint32) << 16).view(np.float32).reshape(values.shape)
        return self.xp.asarray(values).astype(_wide_type(dtype))

    def address(self, values: Any) -> int:
        return int(values.ctypes.data if self.xp is np else values.data.ptr)

    def evaluate(self, code: Any, numbers: Mapping[str, float], arrays: Mapping[str, Any]) -> Any:
        """The value of an expression in NumPy."""
        return eval(code, scope(self.xp, self._erf, numbers, arrays))

    def execute(self, code: Any, dialect: str, numbers: Mapping[str, float], arrays: Mapping[str, Any]) -> Any:
        """The names that a reference leaves."""
        exec(code, names := scope(self.xp, self._erf, numbers, arrays))
        return names

    def release(self) -> None:
        """Gives back the memory that no array holds."""


class _TorchNumPy:
    """PyTorch's implementation of NumPy, with the padding, windows, scans, draws and rounding that it lacks."""

    def __init__(self) -> None:
        self._own: Any = importlib.import_module("torch._numpy")
        self.lib = SimpleNamespace(stride_tricks=SimpleNamespace(sliding_window_view=self._windows))
        normal = functools.partial(self._own.random.normal, 0.0, 1.0)
        self.random = SimpleNamespace(**vars(self._own.random) | {"standard_normal": normal})

    def __getattr__(self, name: str) -> Any:
        own = getattr(self._own, name)
        if name not in _SCANS:
            return own

        def accumulate(array: Any, axis: int = 0) -> Any:
            result = getattr(self._own.asarray(array).tensor, _SCANS[name])(axis)
            return self._own.asarray(result[0] if isinstance(result, tuple) else result)

        ufunc = functools.partial(own)
        vars(ufunc).update(vars(own), accumulate=accumulate)
        return ufunc

    def pad(self, array: Any, pad_width: Any, mode: Any = "constant", constant_values: float = 0) -> Any:
        values = self._own.asarray(array).tensor
        for axis, ends in enumerate(np.broadcast_to(pad_width, (values.ndim, 2))):
            # Places count from 1, so that 0 stands for the constant.
            places = self._own.asarray(np.pad(np.arange(1, values.shape[axis] + 1), ends, mode).tolist()).tensor
            values = values.index_select(axis, (places - 1).clamp(min=0))
            values = values.index_fill(axis, (places == 0).nonzero()[:, 0], constant_values)
        return self._own.asarray(values)

    def with_bfloat16(self) -> contextlib.AbstractContextManager[Any]:
        """Within it, `astype("bfloat16")` gives the rounded values, as float32."""
        plain = self._own.ndarray.astype

        def astype(array: Any, dtype: Any, *arguments: Any, **options: Any) -> Any:
            if "bfloat16" in str(dtype):
                return self._own.asarray(array.tensor.bfloat16().float())
            return plain(array, dtype, *arguments, **options)

        return mock.patch.object(self._own.ndarray, "astype", astype)

    def _windows(self, x: Any, window_shape: Any, axis: Any = None) -> Any:
        values = self._own.asarray(x).tensor
        axes = np.atleast_1d(np.arange(values.ndim) if axis is None else axis) % values.ndim
        for each, width in zip(axes.tolist(), np.atleast_1d(window_shape).tolist(), strict=True):
            values = values.unfold(each, width, 1)
        return self._own.asarray(values)


class TorchArrays:
    """On the host, or on that GPU. Code in NumPy runs on PyTorch's own implementation of it."""

    def __init__(self, gpu: int | None = None) -> None:
        self.xp: Any = importlib.import_module("torch")
        self._numpy: Any = _TorchNumPy()
        self._device = "cpu" if gpu is None else f"cuda:{gpu}"
        self.name = f"PyTorch on {self._device}"
        self._random = self.xp.Generator(self._device).manual_seed(0)

    def normal(self, shape: Shape) -> Any:
        return self.xp.randn(shape, generator=self._random, device=self._device).double()

    def integers(self, low: int, high: int, shape: Shape) -> Any:
        return self.xp.randint(low, min(high, 2**63 - 1), shape, generator=self._random, device=self._device)

    def stored(self, values: Any, shape: Shape, dtype: str) -> Any:
        return self.empty(shape, dtype).copy_(self._tensor(values))

    def empty(self, shape: Shape, dtype: str) -> Any:
        return self.xp.empty(shape, dtype=getattr(self.xp, dtype), device=self._device)

    def wide(self, values: Any, dtype: str) -> Any:
        return self._tensor(values).to(getattr(self.xp, _wide_type(dtype)), copy=True)

    def address(self, values: Any) -> int:
        return int(values.data_ptr())

    def evaluate(self, code: Any, numbers: Mapping[str, float], arrays: Mapping[str, Any]) -> Any:
        if self._device == "cpu":
            return np.array(eval(code, scope(np, host_erf, numbers, {name: x.numpy() for name, x in arrays.items()})))
        with self._in_numpy(numbers, arrays) as names:
            return eval(code, names)

    def execute(self, code: Any, dialect: str, numbers: Mapping[str, float], arrays: Mapping[str, Any]) -> Any:
        if dialect == "numpy":
            with self._in_numpy(numbers, arrays) as names:
                exec(code, names)
            return names
        wide = importlib.import_module(".wide", __package__)
        names = {"__name__": __name__, "torch": self.xp, "F": self.xp.nn.functional, **numbers, **arrays}
        with wide.defaults(self._device), wide.Wide():
            exec(code, names)
        return names

    def release(self) -> None:
        self.xp.cuda.empty_cache()

    @contextlib.contextmanager
    def _in_numpy(self, numbers: Mapping[str, float], arrays: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        def erf(values: Any) -> Any:
            return self._numpy.asarray(self._tensor(values).double().erf())

        with importlib.import_module(".wide", __package__).defaults(self._device), self._numpy.with_bfloat16():
            yield scope(self._numpy, erf, numbers, {name: self._numpy.asarray(x) for name, x in arrays.items()})

    def _tensor(self, values: Any) -> Any:
        if isinstance(values, self._numpy.ndarray):
            values = values.tensor
        return self.xp.as_tensor(np.float64(values) if type(values) is float else values, device=self._device).detach()


Arrays = NumPyArrays | TorchArrays


def _wide_type(dtype: str) -> str:
    return "float64" if "float" in dtype else dtype if dtype == "bool" else "int64"


def scope(xp: Any, erf: Any, numbers: Mapping[str, float], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The names that a task's NumPy sees. `import numpy` gives `xp` too."""
    with contextlib.suppress(ImportError):
        importlib.import_module("ml_dtypes")  # from then on, NumPy and CuPy know "bfloat16"

    def import_module(name: str, *arguments: Any, **options: Any) -> Any:
        return xp if name == "numpy" else __import__(name, *arguments, **options)

    # A dataclass looks its module up by this name.
    python = {"__name__": __name__, "__builtins__": {**vars(builtins), "__import__": import_module}}
    return {**python, "np": xp, "erf": erf, "nn": Windows(xp), **numbers, **arrays}


def host_erf(values: Any) -> Any:
    array = np.asarray(values)
    return np.fromiter(map(math.erf, array.flat), np.float64, array.size).reshape(array.shape)[()]
