"""Which precision each value of a reference may be kept in. It follows PyTorch's promotion of types, leniently."""

import weakref
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np

from kforge_toolchain.check.observe import PRODUCTS, Operation, is_float
from kforge_toolchain.task import DType

FLOAT32_UNIT = 2.0**-24


class Precision(Enum):
    """`CONSTANT` values come from sizes, positions and scalars alone, and `WIDE` ones from `GIVEN` float32 tensors."""

    CONSTANT = "constant"
    GIVEN = "given"
    WIDE = "wide"
    TASK = "task"


class Precisions:
    """Follows the arrays of one run of a reference. One that it has not seen has the task's type."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Callable[[], Any], Precision]] = {}

    def of_result(self, operation: Operation) -> Precision:
        name = operation.name
        if name == "widen":
            return Precision.GIVEN if operation.operands[0].dtype == np.float32 else Precision.TASK
        kinds = {self._of(value) for value in (*operation.operands, *operation.options.values()) if is_float(value)}
        if name in PRODUCTS or name.endswith("_like"):  # tensor cores take the task's type; a blank may hold anything
            return Precision.TASK
        wide = Precision.WIDE in kinds or Precision.GIVEN in kinds
        if wide and (Precision.TASK not in kinds or name in ("add", "sub", "subtract", "add.at")):
            return Precision.WIDE
        return Precision.TASK if Precision.TASK in kinds else Precision.CONSTANT

    def is_wide(self, values: Any) -> bool:
        return is_float(values) and self._of(values) is Precision.WIDE

    def mark(self, values: Any, precision: Precision) -> Any:
        if is_float(values):
            recall = (lambda: values) if isinstance(values, np.generic) else weakref.ref(values)
            self._known[id(values)] = (recall, precision)
        return values

    def _of(self, values: Any) -> Precision:
        for array in (values, getattr(values, "base", None)):
            if array is not None and (known := self._known.get(id(array))) and known[0]() is array:
                return known[1]
        return Precision.TASK


def unit(dtype: DType) -> float:
    """The largest relative error of one rounding. Float32 gets two bits of room for the fast intrinsics."""
    return {DType.BFLOAT16: 2.0**-8, DType.FLOAT16: 2.0**-11}.get(dtype, 4 * FLOAT32_UNIT)


def normal_range(dtype: DType) -> tuple[float, float]:
    return (2.0**-14, 65504.0) if dtype is DType.FLOAT16 else (2.0**-126, 3.38e38)


def underflow(dtype: DType) -> float:
    """The absolute error of a tiny result: float16 has its subnormals, and the others may be flushed to zero."""
    return 2.0**-25 if dtype is DType.FLOAT16 else 2.0**-126


def rounded(values: Any, dtype: DType) -> Any:
    return values.astype(dtype.numpy).astype(np.float64)
