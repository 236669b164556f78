"""Holds a backward reference against finite differences of the forward one. It knows nothing of how either was made."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kforge_toolchain.check.observe import Operation, evaluate, is_float
from kforge_toolchain.task import Sizes, Task
from kforge_toolchain.task.backward import gradient_name
from kforge_toolchain.task.draw import Arrays, Data, draw_inputs, widen
from kforge_toolchain.task.fields import describe
from kforge_toolchain.task.passes import Passes, differentiated, incoming
from kforge_toolchain.task.trial import trial_shape

_GAINS = (1, 8)  # large values reach the clamps and branches that the usual ones miss
_STEPS = (1e-6, 1e-7, 1e-8, 1e-8)  # each with a new draw, as a step may cross a kink
_TOLERANCE, _ROUNDING = 1e-5, 1e-15
_HUGE, _MODERATE = 2.0**13, 32  # of a mask's fill

_Observer = Callable[[Operation], Any]


def gradient_fault(pair: Task, passes: Passes, folder: Path) -> str | None:
    """What is wrong with the first gradient that is, as seen along a random direction in float64."""
    if (sizes := trial_shape(pair)) is None:
        return "the task allows no shape that is small enough to check its gradients at"
    fault = _fault(pair, passes, folder, sizes, unrounded)
    return fault if fault and _fault(pair, passes, folder, sizes, _with_small_masks) else None


def _fault(pair: Task, passes: Passes, folder: Path, sizes: Sizes, observer: _Observer) -> str | None:
    assert pair.backward
    for gain in _GAINS:
        faults = dict.fromkeys(pair.backward.gradients, "")
        for seed, step in enumerate(_STEPS):
            point = _Point(pair, passes, folder, sizes, Data(seed, gain=gain), observer)
            derivatives = {name: point.derivatives(name, step) for name in faults}
            faults = {
                name: f"{gradient_name(name)} gives a slope of {claimed:.6g}, and finite differences of the forward "
                f"reference give {seen:.6g}, at {describe(sizes)}"
                for name, (claimed, seen, slack) in derivatives.items()
                if not abs(claimed - seen) <= slack and (gain == 1 or np.isfinite([claimed, seen, slack]).all())
            }
            if not faults:
                break
        else:
            return next(iter(faults.values()))
    return None


class _Point:
    """One draw of the inputs and of the outputs' gradients, and what the backward pass makes of them."""

    def __init__(self, pair: Task, passes: Passes, folder: Path, sizes: Sizes, data: Data, observer: _Observer) -> None:
        self._observer = observer
        self._pair, self._sizes, self._rng = pair, sizes, np.random.default_rng(data.seed)
        self._inputs = {name: widen(values) for name, values in draw_inputs(pair, folder, sizes, data).items()}
        for values in filter(is_float, self._inputs.values()):
            values *= 1 + 1e-3 * self._rng.random(values.shape)  # 16-bit values tie, with each other and with bounds
        self._given = {each.name: self._rng.standard_normal(each.extent(sizes)) for each in incoming(pair)}
        known = self._inputs | self._run(passes.forward, self._inputs) | self._given
        self._gradients = self._run(passes.backward, {each.name: known[each.name] for each in passes.backward.inputs})

    def derivatives(self, name: str, step: float) -> tuple[float, float, float]:
        """The backward pass's, the forward reference's, and how far they may be apart."""
        values = self._inputs[name]
        with np.errstate(all="ignore"):
            reach = np.where(np.isfinite(values), abs(values), 0) if values.any() else 1
            direction = self._rng.standard_normal(values.shape) * reach
            above, below = (self._loss({name: values + each * direction}) for each in (step, -step))
            counted = np.isfinite(above) | np.isfinite(below) | np.isnan(above)  # a masked score stays at -inf
            terms = self._gradients[gradient_name(name)] * direction
            slack = _TOLERANCE * np.linalg.norm(terms) + _ROUNDING / step * np.linalg.norm(above[counted])
            return float(terms.sum()), float((above - below)[counted].sum() / (2 * step)), float(slack)

    def _loss(self, moved: Arrays) -> Any:
        """The terms of the sum whose gradient the backward pass computes."""
        outputs = self._run(self._pair, self._inputs | moved)
        weighted = (self._given[gradient_name(each.name)] * outputs[each.name] for each in differentiated(self._pair))
        return np.concatenate([each.ravel() for each in weighted])

    def _run(self, task: Task, inputs: Arrays) -> Arrays:
        return evaluate(task, self._sizes, {name: np.asarray(x) for name, x in inputs.items()}, np, self._observer)


def _with_small_masks(operation: Operation) -> Any:
    """An added mask such as -1e9 swallows a small step in a row with no key, where a gradient passes, as in PyTorch.

    So both passes get a smaller fill. A derivative's formula holds for either.
    """
    if operation.name in ("add", "sub", "subtract") and len(operation.operands) == 2:
        masks = list(map(_is_mask, operation.operands))
        if sum(masks) == 1 and not (masks[0] and operation.in_place):
            pairs = zip(operation.operands, masks, strict=True)
            operands = (np.where(np.isinf(x), x, np.sign(x) * _MODERATE) if is_mask else x for x, is_mask in pairs)
            return replace(operation, operands=tuple(operands))()
    return unrounded(operation)


def _is_mask(values: Any) -> bool:
    """Whether its finite values are zero and one huge fill."""
    if not is_float(values) or values.ndim == 0:
        return False
    levels = np.unique(abs(values[np.isfinite(values)]))
    return len(levels) == 2 and levels[0] == 0 and bool(levels[1] > _HUGE)


def unrounded(operation: Operation) -> Any:
    """A gradient passes through a cast to a narrower float, as in PyTorch, and a small step would not."""
    result = operation()
    narrows = operation.name in ("astype", "asarray", "array", "float32", "float16") and is_float(operation.operands[0])
    return operation.operands[0].copy() if narrows and "float" in result.dtype.name else result
