"""Holds a task against the module that it was read from, in float64."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kforge.compiler.frontend.passes import choices
from kforge.compiler.frontend.torch.draft import FIXED
from kforge.compiler.frontend.torch.errors import Unreadable, blaming
from kforge.compiler.frontend.torch.example import Example
from kforge.compiler.frontend.torch.reduced import Reduced
from kforge_toolchain.check.gradients import unrounded
from kforge_toolchain.check.observe import evaluate
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import Sizes, Task, TaskFile, fit_shape
from kforge_toolchain.task.backward import gradient_name
from kforge_toolchain.task.dims import evaluate as holds
from kforge_toolchain.task.dims import names_in
from kforge_toolchain.task.draw import Arrays, Data, draw_inputs, widen
from kforge_toolchain.task.fields import describe
from kforge_toolchain.task.passes import Passes, differentiated, incoming

_SMALL = (3, 5, 7, 4, 6)
_LARGE = Data(1, gain=8, ignored=0.4)  # it reaches clamps and thresholds
_MOST_GROWTH = 1000  # of the product of the sizes, for a trial at other ones
_MOST_ROWS, _MOST_VALUES = 512, 1 << 22
_PERIOD = 1_048_573  # of the values of a large tensor. It is a prime, so no two of its rows are alike.
_TOLERANCE = 1e-9
# A float32 constant is written by its shortest digits, and some of autograd's formulas hold one, as hardsigmoid's does.
_WITH_CONSTANTS = 1e-6
_NUDGE, _NOISE_MARGIN = 1e-13, 8
_MOST_NOISE = 1e-9  # of the largest of all gradients


class OutOfDomain(Unreadable):
    """The module itself fails on the task's inputs, or gives NaN."""


class Verifier:
    """The module's own tensors have their real sizes, or `smaller` ones. Its other dimensions are small."""

    def __init__(self, example: Example, loaded: TaskFile, has_constants: bool, smaller: Reduced | None = None) -> None:
        self._example, self._task, self._folder = example, loaded.task, loaded.folder
        self._tolerance = _WITH_CONSTANTS if has_constants else _TOLERANCE
        task, own = loaded.task, {each.name for each in example.state}
        held = {name for each in task.inputs if each.name in own for axis in each.shape for name in names_in(axis)}
        self._derived = {each.name for each in example.arguments if each.span is None}
        real = next(iter(task.shapes.values()))
        self._full, self._gains = (smaller.sizes, smaller.gains) if smaller else (real, {})
        self._free = [name for name in task.dimensions if name not in held]
        fixed = tuple(f"{name} == {self._full[name]}" for name in held)
        self._narrowed = task.model_copy(update={"constraints": task.constraints + fixed})
        self._sizes = self._fitted(dict(zip(self._free, itertools.cycle(_SMALL))))
        self._more = self._fitted({name: self._sizes[name] + 2 for name in self._free})
        # Narrower rows are more, so that as many values have the chance to leave a function's domain.
        factor = max((real[name] // self._full[name] for name in held), default=1)
        if smaller and self._free:  # a row may be large all the same, as attention's scores are at a fixed length
            factor = min(factor, _MOST_VALUES // max(smaller.largest(self._free[0], self._sizes), 1))
        rows = {name: min(factor * self._sizes[name], _MOST_ROWS) for name in self._free[:1] if factor > 1}
        self._tall = self._fitted(self._sizes | rows)

    def runs(self) -> bool:
        """Whether the module takes these sizes. What it computes and then drops may need the real ones."""
        try:
            self._truths(self._sizes, self._draw(self._sizes, Data(0, real=True)))
        except InputError:
            return False
        return True

    def forward(self) -> None:
        """Raises `Unreadable`. The second call follows another, which shows a module that remembers its inputs."""
        self._compare(self._tall, Data(0, real=True), strict=True)
        self._compare(self._more, _LARGE, after=Data(4))

    def needed(self, doubts: Iterable[str]) -> Iterator[str]:
        """The conditions without which the module does something else, as `squeeze()` does at a size of 1."""
        tried = {f"{name} >= 2": self._fitted({**self._sizes, name: 1}) for name in self._free}
        tried = {text: sizes for text, sizes in tried.items() if not holds(text, sizes)}
        for doubt in doubts:
            others = (f"not ({doubt})", *(f"{name} >= 2" for name in self._free))
            task = self._narrowed.model_copy(update={"constraints": self._narrowed.constraints + others})
            sizes = fit_shape(task, self._sizes)
            if sizes and math.prod(sizes.values()) > _MOST_GROWTH * math.prod(self._sizes.values()):
                yield doubt
            elif sizes:
                tried[doubt] = sizes
        for condition, sizes in tried.items():
            try:
                with warnings.catch_warnings(action="ignore"):  # as of a variance of one value
                    self._compare(sizes, Data(2))
            except InputError:  # also where the reference fails
                yield condition

    def backward(self) -> None:
        """Every way to split the pair, against autograd. Raises `Underivable` or `Unreadable`."""
        splits = list(choices(self._task, self._folder))
        self._compare_gradients(splits, self._sizes, Data(3, real=True))
        self._compare_gradients(splits[:1], self._more, _LARGE)

    def _compare_gradients(self, splits: list[Passes], sizes: Sizes, data: Data) -> None:
        rng = np.random.default_rng(0)
        inputs = self._draw(sizes, data)
        given = {each.name: data.gain * rng.standard_normal(each.extent(sizes)) for each in incoming(self._task)}
        truths = self._autograd(inputs, given)
        largest = max(0.1, *map(_largest, truths.values()))
        for split in splits:
            found = _derived(split, sizes, inputs, given)
            # A gradient may cancel to nothing, as that of a bias before a norm does, and so may all.
            gaps = {name: _gap(found[name], truth, 1e-6 * largest) for name, truth in truths.items()}
            if not any(gaps.values()):
                continue
            # One that cancels from larger terms, as behind a saturated softmax, is what their rounding leaves. That
            # much shows when inputs move by a few hundred roundings, and no more is forgiven.
            nudged = {name: _nudged(x, rng) for name, x in inputs.items()}
            runs = ((truths, self._autograd(nudged, given)), (found, _derived(split, sizes, nudged, given)))
            for name, gap in gaps.items():
                noise = max(_largest(first[name] - second[name]) for first, second in runs)
                if gap > min(_NOISE_MARGIN * noise, _MOST_NOISE * largest):
                    raise Unreadable(f"as it was read, `{name}` differs from autograd's{_at(sizes)}")

    def _autograd(self, inputs: Arrays, given: Arrays) -> Arrays:
        assert self._task.backward
        wanted = self._task.backward.gradients
        tensors = {name: torch.tensor(x, requires_grad=name in wanted) for name, x in inputs.items()}
        with blaming("its backward pass", self._example.path, Unreadable):
            found = zip(self._task.outputs, self._example.run_wide(tensors), strict=True)
            results = [each for output, each in found if output in differentiated(self._task)]
            loss = sum((each * torch.tensor(x)).sum() for each, x in zip(results, given.values(), strict=True))
            truths = torch.autograd.grad(loss, [tensors[name] for name in wanted], materialize_grads=True)
        return {gradient_name(name): truth.numpy() for name, truth in zip(wanted, truths, strict=True)}

    def _fitted(self, wanted: Sizes) -> dict[str, int]:
        return fit_shape(self._narrowed, {**self._full, **wanted}) or self._full

    def _draw(self, sizes: Sizes, data: Data) -> Arrays:
        """Off the grid of a 16-bit type, whose values tie."""
        return self._draw_for(self._task, sizes, data)

    def _arguments(self, sizes: Sizes, data: Data) -> Arrays:
        names = {each.name for each in self._example.arguments}
        inputs = tuple(each for each in self._task.inputs if each.name in names)
        return self._draw_for(self._task.model_copy(update={"inputs": inputs}), sizes, data)

    def _draw_for(self, task: Task, sizes: Sizes, data: Data) -> Arrays:
        drawn = draw_inputs(task, self._folder, sizes, replace(data, period=_PERIOD))
        inputs, rng = {name: widen(drawn.pop(name)) for name in list(drawn)}, np.random.default_rng(data.seed)
        for tensor in task.inputs:
            if tensor.dtype.is_float and not tensor.file:
                flat = inputs[tensor.name].reshape(-1)
                factors = self._gains.get(tensor.name, 1) * (1 - 1e-3 * rng.random(min(flat.size, _PERIOD)))
                for start in range(0, flat.size, _PERIOD):
                    flat[start : start + _PERIOD] *= factors[: flat.size - start]
        return inputs

    def _truths(self, sizes: Sizes, *calls: Arrays) -> list[Any]:
        """The calls share one copy of the module's own tensors."""
        own = {x.name: torch.from_numpy(calls[0][x.name].copy()) for x in self._example.state if x.name in calls[0]}
        tensors = ({name: torch.from_numpy(x) for name, x in each.items()} | own for each in calls)
        with torch.no_grad(), blaming(f"its `forward`{_at(sizes)}", self._example.path, OutOfDomain):
            return self._example.run_wide(*tensors)

    def _compare(self, sizes: Sizes, data: Data, strict: bool = False, after: Data | None = None) -> None:
        inputs = self._draw(sizes, data)
        for each in self._task.inputs if strict else ():  # a length of 0 may give NaN, and a small draw may have none
            if each.name in self._derived and each.range and each.range[0] == "0" and each.ignore_index is None:
                inputs[each.name].flat[0] = 0
        calls = [inputs | self._arguments(sizes, after), inputs] if after else [inputs]
        results = self._truths(sizes, *calls)
        truths = [x.detach().numpy() for x in results]
        for name in (x.name for x in self._example.arguments if strict and x.name in self._example.updated):
            if not any(each._version for each in results):
                raise Unreadable(f"it overwrites `{name}` through a cast, which in float64 would be a copy")
        if strict and any(np.isnan(each).any() for each in truths):
            raise OutOfDomain("it gives NaN on random inputs, and on positive ones, so no kernel can be checked")
        found = evaluate(self._task, sizes, inputs, np)
        for tensor, truth in zip(self._task.outputs, truths, strict=True):
            if not _agree(found[tensor.name], truth.astype(np.float64), self._tolerance):
                raise Unreadable(f"as it was read, `{tensor.name}` differs from the module's{_at(sizes)}")


def _at(sizes: Sizes) -> str:
    return "" if set(sizes) == {FIXED} else f" at {describe(sizes)}"


def _derived(split: Passes, sizes: Sizes, inputs: Arrays, given: Arrays) -> Arrays:
    known = inputs | evaluate(split.forward, sizes, inputs, np) | given
    taken = {each.name: known[each.name] for each in split.backward.inputs}
    return evaluate(split.backward, sizes, taken, np, unrounded)


def _nudged(values: Any, rng: np.random.Generator) -> Any:
    return values * (1 + _NUDGE * rng.standard_normal(values.shape)) if values.dtype.kind == "f" else values


def _largest(values: Any) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _gap(found: Any, truth: Any, least: float) -> float:
    """Between two gradients, or 0 if they agree. Autograd also gives NaN where it reaches one only through a mask."""
    kept = np.where(np.isnan(truth), np.nan, found)
    if _agree(kept, truth, _WITH_CONSTANTS, least):
        return 0
    odd = ~(np.isfinite(kept) & np.isfinite(truth))
    return _largest(kept - truth) if np.array_equal(kept[odd], truth[odd], equal_nan=True) else math.inf


def _agree(found: Any, truth: Any, tolerance: float, least: float = 0) -> bool:
    """In every element, relative to the largest or to `least`."""
    size = max(_largest(truth), least)
    return found.shape == truth.shape and np.allclose(found, truth, rtol=0, atol=tolerance * size, equal_nan=True)
