"""Observers for the order of equal values, which few operations define."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from kforge_toolchain.check.noise import finite
from kforge_toolchain.check.observe import Operation, anywhere, is_float
from kforge_toolchain.check.precision import rounded, underflow, unit
from kforge_toolchain.task import DType, Task

# Operations that give indices by the order of values. `argpool` stands for the indices of PyTorch's max pools.
PICKS = frozenset({"argmax", "argmin", "argsort", "argpartition", "argpool"})


def is_stable(operation: Operation, task: Task) -> bool:
    """Whether the order of its ties is defined. A module's caller may count on PyTorch's first extreme."""
    if operation.name in ("argmax", "argmin"):
        return task.stands_in
    kind = operation.options.get("kind", (*operation.operands, None, None)[2])
    return operation.name == "argsort" and (kind in ("stable", "mergesort") or bool(operation.options.get("stable")))


def with_ties_broken(values: Any, noise: Any) -> Any:
    """Moves each finite value by far less than a rounding, in the direction of `noise`."""
    return values + (abs(finite(values)) + 1e-200) * noise * 2.0**-40


def _is_exact(values: Any, dtype: DType) -> bool:
    """Values that the task's type holds exactly are inputs, and no rounding has moved them."""
    return not is_float(values) or not anywhere(rounded(values, dtype) != values)


class Favouring:
    """Computes exactly, but lets a pick give the kernel's indices wherever their values tie with its own, or nearly.

    `outputs` pairs the truth of each integer output with the kernel's answer. `shown` collects the numbers of the picks
    that an output turns out to hold. Near ties count in a sort only with `tied`; the samples of rounding find a few.
    """

    def __init__(self, task: Task, xp: Any, outputs: Sequence[tuple[Any, Any]], tied: bool) -> None:
        self.shown: set[int] = set()
        self._task, self._dtype = task, task.dtype
        self._xp, self._outputs, self._tied, self._picks = xp, outputs, tied, 0

    def __call__(self, operation: Operation) -> Any:
        result, xp, name = operation(), self._xp, operation.name
        if name not in PICKS - {"argpool"}:
            return result
        self._picks += 1
        values, single = operation.operands[0], name in ("argmax", "argmin")
        exact = _is_exact(values, self._dtype)
        if exact and is_stable(operation, self._task):
            return result
        given = operation.operands[2 if name == "argpartition" else 1 :]
        axis = given[0] if given else operation.options.get("axis", None if single else -1)
        if axis is None or not values.ndim:
            values, axis = values.reshape(-1), 0
        count = values.size // values.shape[axis]

        def rows(array: Any) -> Any:
            return (xp.moveaxis(array, axis, -1) if array.ndim == values.ndim else array).reshape(count, -1)

        table, order = rows(values), rows(xp.asarray(result))
        slack = 0 if exact else 4 * underflow(self._dtype)  # the small terms of a softmax all become zero
        if not exact and (single or self._tied):
            slack += 4 * unit(self._dtype) * abs(finite(table)).max(axis=1, keepdims=True)
        for truth, answer in self._outputs:
            if truth.size % count or (spots := _spots(order, rows(truth), table.shape[1], xp)) is None:
                continue
            self.shown.add(self._picks)
            taken = _taking(order, spots, rows(answer).astype(np.int64), table, slack, xp)
            if result.ndim != values.ndim:
                return taken.reshape(result.shape)
            return xp.ascontiguousarray(xp.moveaxis(taken.reshape(xp.moveaxis(result, axis, -1).shape), -1, axis))
        return result


def _spots(order: Any, truth: Any, length: int, xp: Any) -> Any:
    """The columns of `order` that `truth` is a slice of, if it is one."""
    if int(truth.min()) < 0 or int(truth.max()) >= length or truth.shape[1] > order.shape[1]:
        return None
    first, count = int((order[0] == truth[0, 0]).argmax()), truth.shape[1]
    for step in (1, -1):
        spots = first + step * xp.arange(count)
        if 0 <= first + step * (count - 1) < order.shape[1] and not anywhere(order[:, spots] != truth):
            return spots
    return None


def _taking(order: Any, spots: Any, answer: Any, table: Any, slack: Any, xp: Any) -> Any:
    """`order` with `answer` in the columns `spots`, in each row where that moves indices only among equal values."""
    rows = xp.arange(len(order))[:, None]
    inside = xp.clip(answer, 0, table.shape[1] - 1)
    is_answer, is_spot = xp.zeros(table.shape, np.int32), xp.zeros(order.shape[1], np.int32)
    is_answer[rows, inside], is_spot[spots] = 1, 1
    taken = xp.empty_like(order)
    taken[:, xp.argsort(is_spot, kind="stable")] = order[rows, xp.argsort(is_answer[rows, order], kind="stable")]
    taken[:, spots] = inside
    new, old = table[rows, taken], table[rows, order]
    moved = (new != old) & ~(abs(new - old) <= slack) if is_float(table) else new != old
    faults = moved.sum(axis=1) + (inside != answer).sum(axis=1) + len(spots) - is_answer.sum(axis=1)
    return xp.where(faults[:, None] == 0, taken, order)


class Reordering:
    """Computes exactly, but breaks the ties whose order is left open, apart from those of the picks that are `shown`.

    Seed 0 prefers early elements, seed 1 late ones, and the others choose at random.
    """

    def __init__(self, task: Task, xp: Any, seed: int, shown: Collection[int]) -> None:
        self.found = False
        self._task, self._xp, self._seed, self._shown, self._picks = task, xp, seed, shown, 0
        self._rng = xp.random.default_rng(seed)

    def __call__(self, operation: Operation) -> Any:
        if operation.name not in PICKS:
            return operation()
        self._picks += operation.name != "argpool"
        shown = operation.name != "argpool" and self._picks in self._shown
        if shown or (is_stable(operation, self._task) and _is_exact(operation.operands[0], self._task.dtype)):
            return operation()
        self.found = True
        return operation.on(lambda values: with_ties_broken(values, self._noise(values)))

    def _noise(self, like: Any) -> Any:
        if self._seed > 1:
            return self._rng.random(size=like.size).reshape(like.shape) * 256
        # A step must stay above float64's last bit along every axis, and the whole far below float32's.
        places = (self._xp.arange(size).reshape(-1, *[1] * at) / size for at, size in enumerate(like.shape[::-1]))
        return sum(places) * (256 if self._seed else -256)
