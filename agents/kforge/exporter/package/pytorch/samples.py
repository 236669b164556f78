"""The sizes and the tensors on which a module is held against a task."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..arrays import host_erf, scope
from ..dims import evaluate
from ..sizes import extent, infer, solve
from .export import Export
from .launcher import Tensor
from .traces import Recorder, numbers_of

FEW = 6  # the least size of a dimension that only arguments have
_MOST_PRODUCTS = {"cpu": 1 << 29, "cuda": 1 << 36}  # of rows and parameters
_MOST_PAIRS = {"cpu": 1 << 20, "cuda": 1 << 24}  # of the arguments' elements, and of a row with each of its sequence
_MOST_IN_DOUBT = 2  # times the CPU's pairs, for sizes at which a module may differ
_MOST_BELOW = 64  # how far under a size one is looked for that the task allows


@dataclass(frozen=True)
class Draw:
    """Factors on the usual size of `arguments` and `parameters`. With `unit`, arguments lie between 0 and 1.

    `beyond` is among the values of each argument that a drop-in would clamp it in.
    """

    arguments: float = 1
    parameters: float = 1
    unit: bool = False
    beyond: int | None = None


class Samples:
    """`held` has the module's tensors by key. Raises `ValueError` where the task does not allow their sizes."""

    def __init__(self, export: Export, held: Mapping[str, Tensor], device: Any, settings: Iterable[int]) -> None:
        self._module, self._spec, self._dtypes = export.interface["module"], export.forward.spec, export.forward.dtypes
        self._held, self._device, self.settings = held, device, sorted(settings)
        self._names = {
            id(held[key]): name for name, key in (self._module["parameters"] | self._module["buffers"]).items()
        }
        self._shapes = {self._names[id(x)]: tuple(x.shape) for x in held.values() if id(x) in self._names}
        self._open = {name: self._module["sizes"][name] for name in export.forward.open}
        self._random = torch.Generator(device).manual_seed(0)
        free: dict[str, int] = {}
        for name in self._spec["dimensions"]:
            if name not in solve(self._spec, self._shapes, self._open | free):
                free[name] = self._module["sizes"][name]
        self._sizes(free)
        few = free
        for place, name in enumerate(free):
            few = self._with(few, name, range(FEW + place, max(free[name], 4 * FEW)))
        self.free, self._few = list(free), few
        self.small, self.long = self._sizes(few), self._sizes(self._affordable(free, few))
        self._state = {id(x): self._stand_in(key, x) for key, x in held.items()}
        self._numbers = {id(x): numbers_of(x) for x in held.values() if id(x) not in self._names}

    def grown(self, names: Sequence[str], size: int) -> Mapping[str, int] | None:
        """The small sizes, with these at that size or just under it. None where the task allows none."""
        for each in range(size, max(size - _MOST_BELOW, 0), -1):
            with contextlib.suppress(ValueError):
                return self._sizes(self._few | dict.fromkeys(names, each))
        return None

    def is_in_reach(self, sizes: Mapping[str, int], largest: int) -> bool:
        """Whether a comparison takes no more than seconds, if the module makes a tensor of that many elements."""
        kind, own = self._device.type, list(map(math.prod, self._shapes.values()))
        elements = max(largest, *(math.prod(extent(self._spec, name, sizes)) for name in self._spec["tensors"]))
        products = math.prod(sizes[name] for name in self.free) * sum(own)
        most = max([_MOST_IN_DOUBT * _MOST_PAIRS["cpu"], *own])
        return elements <= most and products <= 8 * _MOST_IN_DOUBT * _MOST_PRODUCTS[kind]

    def blanks(self, sizes: Mapping[str, int], recorder: Recorder) -> tuple[dict[str, Tensor], dict[int, Tensor]]:
        """`inputs` and `state` in the task's types and without data."""
        names = (*self._module["arguments"], *self._names.values())
        inputs = {name: recorder.blank(name, extent(self._spec, name, sizes), self._dtypes[name]) for name in names}
        others = {id(x): (key, x) for key, x in self._held.items() if id(x) not in self._names}
        state = {at: recorder.blank(key, x.shape, x.dtype, self._numbers[at]) for at, (key, x) in others.items()}
        return inputs, state | {at: inputs[name] for at, name in self._names.items()}

    def state(self, draw: Draw) -> dict[int, Tensor]:
        """What stands for each of the module's tensors, by its id. Parameters are leaves."""
        found = {}
        for tensor in self._held.values():
            values = self._state[id(tensor)]
            if isinstance(tensor, torch.nn.Parameter) and values.is_floating_point():
                found[id(tensor)] = (values * draw.parameters).requires_grad_()
            else:
                found[id(tensor)] = values.clone()
        return found

    def inputs(self, sizes: Mapping[str, int], state: Mapping[int, Tensor], draw: Draw) -> dict[str, Tensor]:
        """The task's. Arguments of floats are leaves."""
        found = {name: state[key] for key, name in self._names.items()}
        for name in self._module["arguments"]:
            shape = extent(self._spec, name, sizes)
            if not self._dtypes[name].is_floating_point:
                found[name] = self._integers(name, shape, sizes)
                if draw.beyond is not None and self._is_clamped(name, draw.beyond, sizes):
                    found[name].view(-1)[::2] = draw.beyond
                continue
            values = self.normal(shape).sigmoid() if draw.unit else self.normal(shape) * self._module["scales"][name]
            found[name] = self._derived(name, values * draw.arguments).requires_grad_()
        return found

    def beyond(self, sizes: Mapping[str, int], numbers: Iterable[float]) -> list[Draw]:
        """For integers that a drop-in clamps: far ones, and those at and beside a module's own numbers."""
        whole = {int(each) for each in (*numbers, *self.settings, 100, 1 << 30) if float(each).is_integer()}
        near = sorted({sign * each + step for each in whole for sign in (1, -1) for step in (-1, 0, 1)})
        return [Draw(beyond=x) for x in near if any(self._is_clamped(own, x, sizes) for own in self._module["clamped"])]

    def normal(self, shape: Iterable[int]) -> Tensor:
        return torch.randn(tuple(shape), generator=self._random, device=self._device, dtype=torch.float32).double()

    def _stand_in(self, key: str, tensor: Tensor) -> Tensor:
        """A table or a mask keeps its values. All else is drawn, or a weight that is still zero would not show."""
        name, is_float = self._names.get(id(tensor), ""), tensor.is_floating_point()
        is_table = name in self._module["buffers"] and not key.endswith(("running_mean", "running_var"))
        if not is_float or (is_table and not tensor.is_meta):
            values = torch.zeros_like(tensor, device=self._device) if tensor.is_meta else tensor.detach()
            return values.to(self._device, torch.float64 if is_float else None)
        values = self.normal(tensor.shape) * self._module["scales"].get(name, 0.1)
        return values.abs() + 0.1 if key.endswith("running_var") else self._derived(name, values)

    def _derived(self, name: str, values: Tensor) -> Tensor:
        """By its `from`, if that reads nothing else. It may keep values where the module is defined."""
        with contextlib.suppress(KeyError, NameError), np.errstate(all="ignore"):
            names = scope(np, host_erf, {}, {name: values.cpu().numpy()}) if name in self._module["expressions"] else {}
            return values.copy_(torch.as_tensor(eval(self._module["expressions"][name], names)))
        return values

    def _integers(self, name: str, shape: tuple[int, ...], sizes: Mapping[str, int]) -> Tensor:
        """Every other one is an end of its range, the ignored label, or a setting such as `padding_idx`."""
        *ends, ignored = self._spec["ranges"].get(name, ("0", "2", None))
        low, high = (evaluate(end, sizes) for end in ends)
        special = [each for each in (ignored, *(x for x in self.settings if low <= x < high)) if each is not None]
        values = torch.randint(low, high, shape, generator=self._random, device=self._device)
        chosen = values.view(-1)[::2]
        chosen.copy_(torch.as_tensor(np.resize([*special, low, high - 1], len(chosen))))
        return values.to(self._dtypes[name])

    def _is_clamped(self, name: str, value: int, sizes: Mapping[str, int]) -> bool:
        if name not in self._module["clamped"]:
            return False
        least, greatest = (evaluate(end, sizes) for end in self._module["clamped"][name])
        limits = torch.iinfo(self._dtypes[name])
        return bool(limits.min <= value < least or greatest < value <= limits.max)

    def _sizes(self, free: Mapping[str, int]) -> dict[str, int]:
        return infer(self._spec, self._shapes, {**self._open, **free})

    def _with(self, free: dict[str, int], name: str, options: Iterable[int]) -> dict[str, int]:
        """With the first of those sizes that the task allows, if any."""
        for size in options:
            with contextlib.suppress(ValueError):
                self._sizes(free | {name: size})
                return free | {name: size}
        return free

    def _affordable(self, free: dict[str, int], few: Mapping[str, int]) -> dict[str, int]:
        """The timed sizes, at which a window or a longest length shows, as far as that takes no more than a moment."""
        kind, parameters = self._device.type, sum(map(math.prod, self._shapes.values()))

        def is_dear(given: Mapping[str, int]) -> bool:
            rows, sizes = math.prod(given.values()), self._sizes(given)
            elements = max(
                math.prod(extent(self._spec, name, sizes)) for name in self._spec["tensors"] if name not in self._shapes
            )
            pairs = max(elements, rows * max(given.values(), default=1))
            return rows * parameters > _MOST_PRODUCTS[kind] or pairs > _MOST_PAIRS[kind]

        for name in [*list(free)[:1], *sorted(free, key=free.__getitem__, reverse=True)]:
            while (
                is_dear(free) and (fewer := self._with(free, name, range(free[name] // 2, few[name] - 1, -1))) != free
            ):
                free = fewer
        return free
