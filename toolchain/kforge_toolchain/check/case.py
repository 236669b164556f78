"""One draw of inputs at one shape, with the truth and how far a right kernel may be from it."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kforge_toolchain.check.bounds import Bound, Miss
from kforge_toolchain.check.observe import Observer, Operation, evaluate, to_host
from kforge_toolchain.check.precision import FLOAT32_UNIT
from kforge_toolchain.check.rounding import Deciding, Favouring, Ranging, Rounding
from kforge_toolchain.check.tiling import Tiling
from kforge_toolchain.task import Sizes, Task, Tensor
from kforge_toolchain.task.draw import Arrays, Data, draw_inputs, widen
from kforge_toolchain.task.reference import ReferenceFailed

# A bound starts from the output's own rounding, which most right kernels meet at no further cost. Samples of the
# whole reference's rounding are drawn, up to these counts, only while an output misses it.
_SAMPLES = (2, 8, 24)
# A decision may go either way where this many roundings would turn it.
_WAVERING = 4


@dataclass(frozen=True)
class Setting:
    """A task at one shape. `xp` is NumPy or CuPy, whichever holds its data. `folder` has the task's files."""

    task: Task
    folder: Path
    sizes: Sizes
    xp: Any = np
    tiling: Tiling | None = None

    def pieces(self, tensor: Tensor, whole: Any, block: Any) -> Iterator[tuple[int, Any, Any]]:
        return self.tiling.pieces(tensor, whole, block) if self.tiling else iter([(0, whole, block)])

    def draw(self, data: Data) -> Arrays:
        sizes = self.tiling.block(self.sizes) if self.tiling else self.sizes
        try:
            return draw_inputs(self.task, self.folder, sizes, data, self.xp)
        except ReferenceFailed:
            if self.xp is np:
                raise
        return {name: self.xp.asarray(x) for name, x in draw_inputs(self.task, self.folder, sizes, data).items()}

    def __str__(self) -> str:
        return ", ".join(f"{name}={self.sizes[name]}" for name in self.task.dimensions)


class Case:
    """With `ranged`, `escapes` counts the values that come near the ends of their type's range."""

    def __init__(self, setting: Setting, data: Data, ranged: bool = False) -> None:
        self.setting, self.data = setting, data
        self.inputs = setting.draw(data)
        self._xp, self._samples = setting.xp, 0
        try:
            truth, self.escapes = self._truth(ranged)
        except ReferenceFailed:
            if self._xp is np:
                raise
            self._xp = np  # CuPy lacks something that the reference uses
            truth, self.escapes = self._truth(ranged)
        task = setting.task
        # A right formula such as exp(x - logsumexp(x)) loses one float32 rounding of its largest input.
        slack = 2 * FLOAT32_UNIT * data.gain * (4 + abs(data.shift)) if data.gain > 1 else 0
        self._bounds = {
            tensor.name: Bound(truth[tensor.name], tensor.dtype, task.tolerance.get(tensor.name, 0) + slack, setting.xp)
            for tensor in task.outputs
        }

    def judge(self, tensor: Tensor, values: Any) -> Miss | None:
        """How one block of an output misses its bound, if it does."""
        bound = self._bounds[tensor.name]
        if not tensor.dtype.is_float and bound.miss(values):
            with contextlib.suppress(ReferenceFailed):
                self._admit(Favouring(self.setting.task, self._xp, to_host(values) if self._xp is np else values))
        while miss := bound.miss(values, lenient=self.data.stressed):
            more = next((count for count in _SAMPLES if count > self._samples), None)
            if more is None or (self._samples and miss.hopeless):
                return miss
            while self._samples < more:
                self._samples += 1
                # Rounding may push an index out of range. That sample is lost, and the miss stands.
                with contextlib.suppress(ReferenceFailed):
                    self._sample()
        return None

    def relative_error(self, tensor: Tensor, values: Any) -> float:
        return self._bounds[tensor.name].relative_error(values)

    @property
    def looseness(self) -> dict[str, float]:
        return {name: bound.looseness for name, bound in self._bounds.items()}

    def _truth(self, ranged: bool) -> tuple[Arrays, int]:
        task = self.setting.task
        if not ranged:
            return self._evaluate(Operation.__call__), 0
        ranging = Ranging(task, self._xp)
        truth = self._evaluate(ranging)
        ends = Ranging(task, self.setting.xp)
        for tensor in task.inputs:
            ends.look_at(widen(self.inputs[tensor.name]), tensor.dtype)
        for tensor in task.outputs:
            ends.look_at(truth[tensor.name], tensor.dtype)
        return truth, ranging.escapes + ends.escapes

    def _sample(self) -> None:
        task, tiling = self.setting.task, self.setting.tiling
        rounding = Rounding(task, self._xp, self._samples, literal=self._samples == _SAMPLES[0] + 1)
        rounded = self._evaluate(rounding)
        for tensor in task.outputs:
            values = rounded[tensor.name]
            if tiling and not tiling.splits(tensor) and tensor.dtype.is_float:
                spread = math.sqrt(float((values**2).mean()))
                values = values + rounding.accumulated(abs(values), spread, self.setting.sizes[tiling.dimension])
            self._bounds[tensor.name].add_rounded(values)
        if rounding.decisions and self._samples > _SAMPLES[0]:
            wavering = Rounding(task, self._xp, 100 + self._samples, _WAVERING)
            self._evaluate(wavering)
            self._admit(Deciding(wavering.decisions))

    def _admit(self, observer: Observer) -> None:
        for name, values in self._evaluate(observer).items():
            self._bounds[name].add_alternative(values)

    def _evaluate(self, observer: Observer) -> Arrays:
        setting = self.setting
        inputs = {name: x if self._xp is setting.xp else to_host(x) for name, x in self.inputs.items()}

        def run(sizes: Sizes, arrays: Arrays) -> Arrays:
            return evaluate(setting.task, sizes, arrays, self._xp, observer)

        tiling = setting.tiling
        outputs = tiling.outputs(setting.task, setting.sizes, inputs, run) if tiling else run(setting.sizes, inputs)
        return {name: setting.xp.asarray(values) for name, values in outputs.items()}
