"""NumPy's functions on PyTorch's tensors. Floats keep the types that they come in, as a PyTorch user's would."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from kforge_toolchain.peers.windows import WindowFunctions
from kforge_toolchain.task import DType
from kforge_toolchain.task.windows import Windows

Tensor = Any
Axis = int | Sequence[int] | None

_OPERATORS = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "true_divide": "truediv"},
    **{"floor_divide": "floordiv", "mod": "mod", "remainder": "mod", "power": "pow", "pow": "pow"},
    **{"negative": "neg", "positive": "pos", "invert": "invert", "left_shift": "lshift", "right_shift": "rshift"},
    **{"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor", "equal": "eq", "not_equal": "ne"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
}
_NO_BOOLEANS = {"sub", "truediv", "neg", "pow"}
# PyTorch has these under the same name, with the same operands.
_POINTWISE = """abs absolute sign sqrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh
    arcsin arccos arctan arcsinh arccosh arctanh floor ceil trunc isnan isinf isfinite signbit erf erfc arctan2 hypot
    logaddexp copysign fmod fmax fmin heaviside logical_and logical_or logical_xor logical_not""".split()
_ALIASES = {"amax": "max", "amin": "min", "concat": "concatenate", "rint": "round", "around": "round", "fabs": "abs"}


def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.value)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


class Functions(WindowFunctions):
    """Each public method is NumPy's function of that name. `_float` stands for the reference's float64."""

    def __init__(self, dtype: DType, device: Any) -> None:
        self._float, self._device = torch_dtype(dtype), device

    def __call__(self, name: str) -> Callable[..., Any] | None:
        """NumPy's function of that name, such as `sum` or `add.at`."""
        name = _ALIASES.get(name, name)
        if name in _OPERATORS:
            return functools.partial(self._operate, _OPERATORS[name])
        if name in _POINTWISE:
            return lambda *operands: getattr(torch, name)(*map(self._tensor, operands))
        return None if name.startswith("_") else getattr(self, name.replace(".", "_"), None)

    # ---- Types

    def _dtype(self, dtype: Any) -> Any:
        name = np.dtype(getattr(dtype, "dtype", dtype)).name
        return self._float if name == "float64" else getattr(torch, name)

    def _tensor(self, value: Any) -> Tensor:
        if _is_tensor(value):
            return value
        if isinstance(value, list | tuple):
            if any(map(_is_tensor, value)):
                return torch.stack([self._tensor(each) for each in value])
            return torch.tensor(value, dtype=self._dtype(np.asarray(value).dtype), device=self._device)
        return torch.full((), value, device=self._device)

    def _floating(self, a: Tensor) -> Tensor:
        return a if a.is_floating_point() else a.to(torch.float32)

    def astype(self, a: Any, dtype: Any, copy: bool = False) -> Tensor:
        """A float is never widened: that would only slow the peer."""
        a = self._tensor(a)
        wanted = a.dtype if dtype is None else self._dtype(dtype)
        widens = a.is_floating_point() and wanted.is_floating_point and wanted.itemsize > a.dtype.itemsize
        unchanged = widens or (a.is_floating_point() and np.dtype(getattr(dtype, "dtype", dtype)) == np.float64)
        return a if unchanged else _cast(a, wanted)

    def asarray(self, a: Any, dtype: Any = None) -> Tensor:
        return self.astype(a, dtype)

    def array(self, a: Any, dtype: Any = None) -> Tensor:
        return self.astype(a, dtype).clone()

    def copy(self, a: Tensor) -> Tensor:
        return a.clone()

    def ascontiguousarray(self, a: Tensor) -> Tensor:
        return a

    # ---- Element by element

    def _operate(self, name: str, *operands: Any) -> Tensor:
        values = [self._tensor(each) if isinstance(each, list | tuple) else each for each in operands]
        # With a Python float, PyTorch would make float32 of a mask, and of all that follows from it.
        if name in _NO_BOOLEANS or any(isinstance(each, float) for each in values):
            values = [
                each.to(self._float) if _is_tensor(each) and each.dtype == torch.bool else each for each in values
            ]
        return getattr(operator, name)(*values)

    def maximum(self, a: Any, b: Any) -> Tensor:
        a, b = (a, b) if _is_tensor(a) else (b, a)
        return torch.maximum(a, b) if _is_tensor(b) else self.clip(a, b)

    def minimum(self, a: Any, b: Any) -> Tensor:
        a, b = (a, b) if _is_tensor(a) else (b, a)
        return torch.minimum(a, b) if _is_tensor(b) else self.clip(a, None, b)

    def clip(self, a: Tensor, min: Any = None, max: Any = None) -> Tensor:
        if _is_tensor(min) or _is_tensor(max):
            return a.clamp(*(None if end is None else self._tensor(end) for end in (min, max)))
        return a.relu() if min == 0 and max is None and a.is_floating_point() else a.clamp(min, max)

    def where(self, condition: Tensor, x: Any, y: Any) -> Tensor:
        if not (_is_tensor(x) or _is_tensor(y)) and isinstance(x + y, float):
            x = self.full((), float(x))
        elif _is_tensor(x) != _is_tensor(y) and (tensor := x if _is_tensor(x) else y).is_floating_point():
            # PyTorch refuses a fill such as -1e9 in float16, which is meant as the end of the range.
            end = torch.finfo(tensor.dtype).max
            x, y = (v if _is_tensor(v) or not np.isfinite(v) else float(np.clip(v, -end, end)) for v in (x, y))
        return torch.where(_cast(condition, torch.bool), x, y)

    def round(self, a: Tensor, decimals: int = 0) -> Tensor:
        return a.round(decimals=decimals) if decimals else a.round()

    def cbrt(self, a: Tensor) -> Tensor:
        return a.sign() * a.abs() ** (1 / 3)

    # ---- Reductions

    def sum(self, a: Tensor, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        return a.sum(_axes(a, axis), keepdims)

    def mean(self, a: Tensor, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        return self._floating(a).mean(_axes(a, axis), keepdims)

    def var(self, a: Tensor, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        return self._floating(a).var(_axes(a, axis), correction=ddof, keepdim=keepdims)

    def std(self, a: Tensor, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        return self._floating(a).std(_axes(a, axis), correction=ddof, keepdim=keepdims)

    def max(self, a: Tensor, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
        return a.amax(_axes(a, axis), keepdims)

    def min(self, a: Tensor, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
        return a.amin(_axes(a, axis), keepdims)

    def any(self, a: Tensor, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
        return _cast(a, torch.bool).any(_axes(a, axis), keepdims)

    def all(self, a: Tensor, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
        return _cast(a, torch.bool).all(_axes(a, axis), keepdims)

    def prod(self, a: Tensor, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
        for each in reversed(_axes(a, axis)):
            a = a.prod(each, keepdims)
        return a

    def argmax(self, a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return a.argmax(axis, keepdims)

    def argmin(self, a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return a.argmin(axis, keepdims)

    def linalg_norm(self, x: Tensor, *, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return torch.linalg.vector_norm(x, dim=_axes(x, axis), keepdim=keepdims)

    def cumsum(self, a: Tensor, axis: int | None = None) -> Tensor:
        return a.flatten().cumsum(0) if axis is None else a.cumsum(axis)

    def cumprod(self, a: Tensor, axis: int | None = None) -> Tensor:
        return a.flatten().cumprod(0) if axis is None else a.cumprod(axis)

    def add_accumulate(self, array: Tensor, axis: int = 0) -> Tensor:
        return array.cumsum(axis)

    def multiply_accumulate(self, array: Tensor, axis: int = 0) -> Tensor:
        return array.cumprod(axis)

    def maximum_accumulate(self, array: Tensor, axis: int = 0) -> Tensor:
        return array.cummax(axis).values

    def minimum_accumulate(self, array: Tensor, axis: int = 0) -> Tensor:
        return array.cummin(axis).values

    def logaddexp_accumulate(self, array: Tensor, axis: int = 0) -> Tensor:
        return array.logcumsumexp(axis)

    def nn_linear_scan(self, a: Any, b: Any, axis: int = -1) -> Tensor:
        """PyTorch has none. This is the reference's own doubling, in float32."""
        a, b = (self._floating(self._tensor(each)) for each in (a, b))
        return Windows(torch).linear_scan(a.float(), b.float(), axis).to(torch.result_type(a, b))

    def sort(self, a: Tensor, axis: int = -1) -> Tensor:
        return a.sort(axis).values

    def argsort(self, a: Tensor, axis: int = -1, kind: str | None = None) -> Tensor:
        return a.argsort(dim=axis, stable=kind == "stable")

    # ---- Products

    def _product(self, function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
        """In the narrowest float type at hand, as autocast would run it. CUDA has no product of integers."""
        floats = [each.dtype for each in operands if each.is_floating_point()]
        if not floats:
            return function(*(each.double() for each in operands)).long()
        dtype = min(self._float, *floats, key=lambda each: each.itemsize)
        return function(*(_cast(each, dtype) for each in operands))

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return self._product(torch.matmul, a, b)

    def dot(self, a: Any, b: Any) -> Tensor:
        if not all(_is_tensor(each) and each.ndim for each in (a, b)):
            return a * b
        return self.matmul(a, b) if b.ndim <= 2 else self.tensordot(a, b, ([-1], [-2]))

    def tensordot(self, a: Tensor, b: Tensor, axes: Any = 2) -> Tensor:
        dims = axes if isinstance(axes, int) else [np.atleast_1d(each).tolist() for each in axes]
        return self._product(functools.partial(torch.tensordot, dims=dims), a, b)

    def einsum(self, subscripts: str, *operands: Tensor, optimize: Any = False) -> Tensor:
        function = functools.partial(torch.einsum, subscripts)
        return self._product(function, *operands) if operands[1:] else function(*operands)

    def outer(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.outer(a.flatten(), b.flatten())

    # ---- Axes

    def transpose(self, a: Tensor, *order: Any, axes: Any = None) -> Tensor:
        axes = order[0] if len(order) == 1 else order or axes
        return a.permute(tuple(reversed(range(a.ndim))) if axes is None else axes)

    def swapaxes(self, a: Tensor, axis1: int, axis2: int) -> Tensor:
        return a.transpose(axis1, axis2)

    def moveaxis(self, a: Tensor, source: Any, destination: Any) -> Tensor:
        return a.movedim(source, destination)

    def expand_dims(self, a: Tensor, axis: int) -> Tensor:
        return a.unsqueeze(axis)

    def squeeze(self, a: Tensor, axis: Axis = None) -> Tensor:
        return a.squeeze(_axes(a, axis))

    def reshape(self, a: Tensor, *shape: Any) -> Tensor:
        return a.reshape(*shape)

    def ravel(self, a: Tensor) -> Tensor:
        return a.reshape(-1)

    flatten = ravel

    def broadcast_to(self, array: Any, shape: Any) -> Tensor:
        return self._tensor(array).expand(_shape(shape))

    def flip(self, m: Tensor, axis: Axis = None) -> Tensor:
        return m.flip(_axes(m, axis))

    def roll(self, a: Tensor, shift: Any, axis: Axis = None) -> Tensor:
        return a.roll(shift) if axis is None else a.roll(shift, axis)

    def repeat(self, a: Tensor, repeats: int, axis: int | None = None) -> Tensor:
        return a.repeat_interleave(operator.index(repeats), axis)

    def tile(self, a: Tensor, reps: Any) -> Tensor:
        return a.tile(_shape(reps))

    def pad(self, array: Tensor, pad_width: Any, *, constant_values: float = 0) -> Tensor:
        widths = np.broadcast_to(pad_width, (array.ndim, 2))[::-1].ravel().tolist()
        return torch.nn.functional.pad(array, widths, value=constant_values)

    def split(self, a: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
        return list(a.tensor_split(indices_or_sections, axis))

    def concatenate(self, arrays: Sequence[Any], axis: int = 0) -> Tensor:
        return torch.cat([self._tensor(each) for each in arrays], axis)

    def stack(self, arrays: Sequence[Any], axis: int = 0) -> Tensor:
        return torch.stack([self._tensor(each) for each in arrays], axis)

    # ---- Indices

    def getitem(self, a: Tensor, key: Any) -> Tensor:
        keys = self._keys(key)
        if any(_is_tensor(each) and each.dtype == torch.bool for each in keys):
            raise TypeError("a mask gives a result whose size depends on the data")
        axis = 0
        for at, each in enumerate(keys):
            if isinstance(each, slice) and (each.step or 1) < 0:  # PyTorch has no negative strides
                size = a.shape[axis]
                start, stop, step = each.indices(size)
                a, keys[at] = a.flip(axis), slice(size - 1 - start, size - 1 - stop, -step)
            axis += a.ndim - sum(k is not None for k in keys) + 1 if each is Ellipsis else each is not None
        return a[tuple(keys)]

    def setitem(self, a: Tensor, key: Any, value: Any) -> None:
        keys, value = self._keys(key), _cast(self._tensor(value), a.dtype)
        if not any(_is_tensor(each) and each.dtype == torch.bool for each in keys):
            target = a[tuple(keys)] if not any(map(_is_tensor, keys)) else None
            if target is None or not is_same_view(target, value):  # `a[:] += b` has already written it
                a[tuple(keys)] = value.clone() if shares_memory(a, value) else value
        elif len(keys) == 1 and not value.ndim:
            mask = keys[0].reshape(*keys[0].shape, *[1] * (a.ndim - keys[0].ndim))
            a.copy_(torch.where(mask, value, a))
        else:
            raise TypeError("a mask takes a number of values that depends on the data")

    def _keys(self, key: Any) -> list[Any]:
        keys = [self._tensor(k) if isinstance(k, list) else k for k in (key if isinstance(key, tuple) else (key,))]
        # PyTorch would take uint8 for a mask.
        return [k.long() if _is_tensor(k) and k.dtype in (torch.int8, torch.uint8) else k for k in keys]

    def take(self, a: Tensor, indices: Any, axis: int | None = None) -> Tensor:
        before = () if axis is None else (slice(None),) * (axis % a.ndim)
        return self.getitem(a.flatten() if axis is None else a, (*before, indices))

    def take_along_axis(self, arr: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
        return arr.take_along_dim(_cast(indices, torch.int64) % arr.shape[axis], axis)

    def add_at(self, a: Tensor, indices: Any, b: Any) -> None:
        keys, values = self._keys(indices), _cast(self._tensor(b), a.dtype)
        if len(keys) == 1 and keys[0].ndim == 1:  # atomics, where index_put_ would sort
            a.index_add_(0, keys[0] % len(a), values.expand(len(keys[0]), *a.shape[1:]))
        else:
            a.index_put_(keys, values, accumulate=True)

    # ---- New arrays

    def arange(self, *ends: float, dtype: Any = None) -> Tensor:
        """Positions are kept in float32 at least: 16 bits cannot count them."""
        whole = np.dtype(getattr(dtype, "dtype", dtype or type(sum(ends)))).kind in "iu"
        return torch.arange(*ends, dtype=torch.int64 if whole else torch.float32, device=self._device)

    def full(self, shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
        if _is_tensor(fill_value):
            return self.astype(fill_value, dtype).expand(_shape(shape)).clone()
        return torch.full(_shape(shape), fill_value, dtype=self._dtype(dtype or type(fill_value)), device=self._device)

    def zeros(self, shape: Any, dtype: Any = None) -> Tensor:
        return self.full(shape, 0.0, dtype)

    def ones(self, shape: Any, dtype: Any = None) -> Tensor:
        return self.full(shape, 1.0, dtype)

    def full_like(self, a: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
        return torch.full_like(a, fill_value, dtype=None if dtype is None else self._dtype(dtype))

    def zeros_like(self, a: Tensor, dtype: Any = None) -> Tensor:
        return self.full_like(a, 0, dtype)

    def ones_like(self, a: Tensor, dtype: Any = None) -> Tensor:
        return self.full_like(a, 1, dtype)

    empty, empty_like = zeros, zeros_like

    def eye(self, rows: int, columns: int | None = None, *, dtype: Any = float) -> Tensor:
        return torch.eye(rows, columns or rows, dtype=self._dtype(dtype), device=self._device)

    identity = eye

    def tril(self, m: Tensor, k: int = 0) -> Tensor:
        return m.tril(k)

    def triu(self, m: Tensor, k: int = 0) -> Tensor:
        return m.triu(k)


def _cast(a: Tensor, dtype: Any) -> Tensor:
    """A `to` that does nothing would still be traced, and hide a pattern."""
    return a if a.dtype == dtype else a.to(dtype)


def _axes(a: Tensor, axis: Axis) -> list[int]:
    return list(range(a.ndim)) if axis is None else sorted(each % a.ndim for each in _shape(axis))


def _shape(sizes: Any) -> tuple[int, ...]:
    return (sizes,) if isinstance(sizes, int) else tuple(sizes)


def shares_memory(a: Tensor, b: Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())
