"""Relates the shapes of a call, which may have any leading axes, to the kernel's dimensions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..dims import evaluate, names_in, tidy
from ..sizes import infer, solve

# The batch's entry is the list of axes that it stands for. Under torch.compile a size may be symbolic.
Dimensions = dict[str, Any]
Shapes = Mapping[str, Sequence[Any]]


class Layout:
    """`batch` is None, or has the dimension's `name`, a valid `size` of it, and whether it may be `many` axes."""

    def __init__(self, spec: Mapping[str, Any], batch: Mapping[str, Any] | None) -> None:
        self._spec, self._batch = spec, batch or {"name": None, "many": False}
        self.batch: str | None = self._batch["name"]
        self._axes: dict[str, list[str]] = {name: tensor["shape"] for name, tensor in spec["tensors"].items()}
        self.batched = {name for name, axes in self._axes.items() if axes and axes[0] == self.batch}

    def measure(self, shapes: Shapes, given: Mapping[str, Any]) -> Dimensions:
        """Every dimension. Raises `ValueError` unless the task allows them and each shape fits."""
        plain = {name: tuple(map(int, shape)) for name, shape in shapes.items()}
        sizes = {name: int(given[name]) for name in self._spec["dimensions"] if name in given and name != self.batch}
        if self.batch is None:
            return infer(self._spec, plain, sizes)
        leading = [int(size) for size in self._leading(plain, given)]
        rows = math.prod(leading)
        sizes[self.batch] = rows or self._batch["size"]  # the other dimensions of an empty batch must still fit
        flat = {}
        for name, shape in plain.items():
            axes = self._axes[name]
            if name in self.batched:
                if list(shape[: len(leading)]) != leading or len(shape) != len(leading) + len(axes) - 1:
                    wanted = ", ".join([*map(str, leading), *axes[1:]])
                    raise ValueError(f"{name} has the shape {list(shape)}, and must be [{wanted}]")
                shape, axes = (sizes[self.batch], *shape[len(leading) :]), axes[1:]
            if rows or not any(self.batch in names_in(axis) for axis in axes):
                flat[name] = shape
        try:
            return infer(self._spec, flat, sizes) | {self.batch: leading}
        except ValueError as error:
            note = "" if leading == [sizes[self.batch]] else f" ({self.batch} stands for the leading axes {leading})"
            raise ValueError(f"{error}{note}") from None

    def read_off(self, shapes: Shapes, given: Mapping[str, Any]) -> Dimensions:
        """`measure` for a tracer. Where each dimension is an axis, sizes stay symbolic. The call checks the rest."""
        from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import, and tracers have done so

        found = {name: given[name] for name in self._spec["dimensions"] if name in given}
        if self.batch is not None:
            found[self.batch] = self._leading(shapes, given)
        for name, shape in shapes.items():
            axes = self._axes[name]
            leading, axes = (found[axes[0]], axes[1:]) if name in self.batched else ([], axes)
            if len(shape) != len(leading) + len(axes):
                return self.measure(shapes, given)
            known = [found.setdefault(axis, size) for axis, size in zip(axes, shape[len(leading) :], strict=True)]
            sizes = [math.prod(size) if isinstance(size, list) else size for size in known]
            if any(guard_or_false(size != wanted) for size, wanted in zip(shape, [*leading, *sizes], strict=True)):
                return self.measure(shapes, given)
        if not all(name in found for name in self._spec["dimensions"]):
            fixed = {name: tuple(x) for name, x in shapes.items() if name not in self.batched and _are_numbers(x)}
            numbers = {name: size for name, size in found.items() if _are_numbers([size])}
            found = solve(self._spec, fixed, numbers) | found
        if all(name in found for name in self._spec["dimensions"]):
            return {name: found[name] for name in self._spec["dimensions"]}
        return self.measure(shapes, given)

    def rank(self, name: str) -> int:
        """With one leading axis."""
        return len(self._axes[name])

    def flat(self, dimensions: Dimensions) -> Dimensions:
        """The kernel's own dimensions."""
        return {name: math.prod(size) if name == self.batch else size for name, size in dimensions.items()}

    def extent(self, name: str, dimensions: Dimensions) -> tuple[Any, ...]:
        sizes, axes = self.flat(dimensions), self._axes[name]
        shape = [sizes[axis] if axis in sizes else _size(axis, sizes) for axis in axes]
        return (*dimensions[axes[0]], *shape[1:]) if name in self.batched else tuple(shape)

    def _leading(self, shapes: Shapes, given: Mapping[str, Any]) -> list[Any]:
        if self.batch and self.batch in given:
            return list(given[self.batch])
        name = next(name for name in shapes if name in self.batched)
        shape, (_, *others) = shapes[name], self._axes[name]
        count = len(shape) - len(others)
        if count < 0 or (count != 1 and not self._batch["many"]):
            wanted = ", ".join(["..." if self._batch["many"] else self._batch["name"], *others])
            raise ValueError(f"{name} has the shape {list(shape)}, and must be [{wanted}]")
        return list(shape[:count])


def value_of(formula: str, sizes: Mapping[str, Any]) -> Any:
    """Symbolic where one of its sizes is. `tidy` lets nothing but arithmetic through."""
    if _are_numbers([sizes[name] for name in names_in(formula)]):
        return evaluate(formula, sizes)
    return eval(tidy(formula), {"__builtins__": {}, "min": min, "max": max}, dict(sizes))


def _size(axis: str, sizes: Mapping[str, Any]) -> Any:
    size = value_of(axis, sizes)
    return max(size, 0) if isinstance(size, int) else size


def _are_numbers(sizes: Sequence[Any]) -> bool:
    return all(isinstance(each, int) for each in sizes)
