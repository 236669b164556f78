"""The modules and built-ins that a reference sees while it is traced."""

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from kforge.compiler.frontend.numpy import windows  # noqa: F401 - it enters its functions in the registry
from kforge.compiler.frontend.numpy.array import Array, add_at, call, lift
from kforge.compiler.frontend.numpy.functions import astype
from kforge.compiler.frontend.numpy.registry import FUNCTIONS
from kforge.compiler.frontend.numpy.scans import ACCUMULATES
from kforge.compiler.ir import operators
from kforge.compiler.ir.elementwise import size_of
from kforge.compiler.ir.errors import Untraceable
from kforge.compiler.ir.views import constant

_CONSTANTS = {"pi", "e", "inf", "nan", "newaxis", "finfo", "iinfo"}
_TYPES = {"float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool_", "bool", "intp"}


class _Type:
    """A scalar type: it converts a value, and serves as a dtype."""

    def __init__(self, real: type) -> None:
        self._real, self.dtype = real, np.dtype(real)

    def __call__(self, value: Any) -> Any:
        return astype(value, self.dtype) if isinstance(value, Array) else self._real(value)

    def __instancecheck__(self, value: Any) -> bool:
        raise Untraceable("`isinstance`")


class _Module:
    """`real` has the constants, and computes any function of plain numbers."""

    def __init__(self, name: str, real: Any, prefix: str = "") -> None:
        self._name, self._real, self._prefix = name, real, prefix

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("linalg", "special", "lib", "stride_tricks"):
            return _Module(f"{self._name}.{name}", math, "linalg." if name == "linalg" else "")
        if name in _CONSTANTS:
            return getattr(self._real, name)
        if name in _TYPES:
            return _Type(getattr(np, name))
        if self._prefix + name in FUNCTIONS:
            return FUNCTIONS[self._prefix + name]
        if name in operators.FUNCTIONS:
            return self._elementwise(name)
        raise Untraceable(f"`{self._name}.{name}`")

    def _elementwise(self, name: str) -> Callable[..., Any]:
        def function(*operands: Any, **options: Any) -> Any:
            if options or len(operands) != operators.FUNCTIONS[name].arity:
                raise Untraceable(f"`{self._name}.{name}` with more than its operands")
            if hasattr(self._real, name) and not any(isinstance(operand, Array) for operand in operands):
                return getattr(self._real, name)(*operands)
            return call(name, *operands)

        def refuse(method: str, *_: Any, **__: Any) -> None:
            raise Untraceable(f"`{self._name}.{name}.{method}`")

        vars(function)["at"] = add_at if name == "add" else functools.partial(refuse, "at")
        vars(function)["accumulate"] = ACCUMULATES.get(name, functools.partial(refuse, "accumulate"))
        return function


NUMPY, NN = _Module("np", np), _Module("nn", None, "nn.")
_MODULES = {"numpy": NUMPY, "math": _Module("math", math), "scipy": _Module("scipy", math), "ml_dtypes": ml_dtypes}


def erf(values: Any) -> Array:
    return call("erf", values)


def _import(name: str, _globals: Any = None, _locals: Any = None, names: Any = (), _level: int = 0) -> Any:
    first, *rest = name.split(".")
    if first in ("__future__", "typing"):
        return builtins.__import__(name, fromlist=names)
    if first not in _MODULES:
        raise Untraceable(f"`import {name}`")
    return functools.reduce(getattr, rest if names else (), _MODULES[first])


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Array) else len(value)


def _extreme(name: str, *values: Any, **options: Any) -> Any:
    """Of sizes, it is a size."""
    if options or len(values) < 2 or not any(isinstance(value, Array) for value in values):
        return getattr(builtins, name)(*values, **options)
    sizes = [size for value in values if (size := size_of(lift(value)))]
    if len(sizes) < len(values):
        raise Untraceable(f"Python's `{name}` of values")
    return Array(constant(functools.reduce(lambda left, right: left.combine(name, right), sizes)))


def _range(*bounds: Any) -> range:
    if any(isinstance(bound, Array) for bound in bounds):
        raise Untraceable("a loop whose length is a size; a linear recurrence can be written as `nn.linear_scan`")
    return range(*bounds)


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, Array):
        raise Untraceable("`isinstance`")
    return isinstance(value, kinds)


BUILTINS = vars(builtins) | {
    "__import__": _import,
    "len": _len,
    "min": functools.partial(_extreme, "min"),
    "max": functools.partial(_extreme, "max"),
    "range": _range,
    "isinstance": _isinstance,
    "float": _Type(float),
    "int": _Type(int),
}
