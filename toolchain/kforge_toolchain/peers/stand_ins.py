"""The `np` and the arrays that a reference sees while it runs on PyTorch's tensors."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from kforge_toolchain.peers.functions import Functions, shares_memory
from kforge_toolchain.process import excerpt
from kforge_toolchain.task import reference

_BINARY = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "mod", "pow": "power", "matmul": "matmul", "lshift": "left_shift", "rshift": "right_shift"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
}
_OTHERS = {
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"},
    **{"neg": "negative", "pos": "positive", "abs": "abs", "invert": "invert"},
    **{"getitem": "getitem", "setitem": "setitem"},
}
_CONSTANTS = {"pi", "e", "inf", "nan", "newaxis", "finfo", "iinfo", "dtype", "ndarray"}
_TYPES = {"float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool_", "bool", "intp"}
_SPOKEN = {"getitem": "this index", "setitem": "this assignment"}


class Untranslatable(Exception):
    """Its text names the operation."""


class Numpy:
    """The module, or with `path` one of its members, which is a function or has members of its own."""

    def __init__(self, functions: Functions, path: str = "") -> None:
        self._functions, self._path = functions, path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (self._path and name == "dtype"):
            raise AttributeError(name)
        if name in _CONSTANTS:
            return getattr(np, name)
        if name in _TYPES:
            return _Type(getattr(np, name))
        return Numpy(self._functions, f"{self._path}.{name}".lstrip("."))

    def __call__(self, *operands: Any, **options: Any) -> Any:
        return call(self._functions, self._path, *operands, **options)


class _Type:
    """A scalar type: it converts a value, and serves as a dtype."""

    def __init__(self, real: type) -> None:
        self._real, self.dtype = real, np.dtype(real)

    def __call__(self, value: Any) -> Any:
        return value.astype(self.dtype) if isinstance(value, Array) else self._real(value).item()


class Array:
    """Its operators and methods are the NumPy functions of the same meaning."""

    __array_ufunc__ = None  # a NumPy scalar on the left leaves the operation to this class

    def __init__(self, functions: Functions, tensor: Any) -> None:
        self._functions, self.tensor = functions, tensor
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()
        self.dtype = np.dtype(float if tensor.is_floating_point() else bool if tensor.dtype == torch.bool else int)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("T", "mT"):
            return self.transpose() if name == "T" else self.swapaxes(-1, -2)
        if name == "sort":
            raise Untranslatable("the method `sort`")
        return lambda *operands, **options: call(self._functions, name, self, *operands, **options)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator["Array"]:
        return (Array(self._functions, each) for each in self.tensor.unbind())

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise Untranslatable("a Python number or a branch that depends on an array's values")

    __bool__ = __float__ = __int__ = __index__ = __array__ = _refuse


def _method(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda self, *others: call(self._functions, name, *((*others, self) if reflected else (self, *others)))


def _in_place(special: str, name: str) -> Callable[[Array, Any], Array]:
    def method(self: Array, other: Any) -> Array:
        tensor, value = self.tensor, _unwrapped(other)
        overlaps = isinstance(value, torch.Tensor) and shares_memory(tensor, value)
        with _naming(name):
            if special == "matmul" or overlaps:
                tensor.copy_(call(self._functions, name, self, other).tensor)
            else:
                getattr(tensor, f"__i{special}__")(value)
        return self

    return method


for _special, _name in (_BINARY | _OTHERS).items():
    setattr(Array, f"__{_special}__", _method(_name))
for _special, _name in _BINARY.items():
    setattr(Array, f"__r{_special}__", _method(_name, reflected=True))
    setattr(Array, f"__i{_special}__", _in_place(_special, _name))


def call(functions: Functions, name: str, *operands: Any, **options: Any) -> Any:
    """NumPy's function of that name. Arithmetic on plain numbers is left to NumPy."""
    if not any(isinstance(each, Array) for each in tree_leaves((operands, options))):
        real: Any = reference.erf if name == "erf" else getattr(np, name, None)
        numeric = isinstance(real, np.ufunc) or name in ("erf", "prod", "sum", "min", "max", "clip", "round", "where")
        if numeric and not np.ndim(result := real(*operands, **options)):
            return result.item()
    with _naming(name):
        if not (function := functions(name)):
            raise Untranslatable(f"`np.{name}`")
        result = function(*tree_map(_unwrapped, operands), **tree_map(_unwrapped, options))
    return tree_map(lambda each: Array(functions, each) if isinstance(each, torch.Tensor) else each, result)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return value.tensor if isinstance(value, Array) else value


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        cause = excerpt(str(error).partition("\n")[0].removeprefix("Functions."), 200)
        raise Untranslatable(f"{_SPOKEN.get(name, f'this use of `np.{name}`')} ({cause})") from error
