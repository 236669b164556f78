"""One draw of inputs at one shape, with the truth and how far a right kernel may be from it."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kforge_toolchain.check.bounds import Bound, Miss
from kforge_toolchain.check.nans import dropping
from kforge_toolchain.check.observe import Observer, Operation, anywhere, evaluate, to_host
from kforge_toolchain.check.parts import Parts
from kforge_toolchain.check.precision import FLOAT32_UNIT
from kforge_toolchain.check.rounding import Deciding, Ranging, Rounding
from kforge_toolchain.check.split import Run
from kforge_toolchain.check.ties import Favouring, Reordering
from kforge_toolchain.check.tiling import Span, Tiling
from kforge_toolchain.task import Sizes, Task, Tensor
from kforge_toolchain.task.draw import Arrays, Data, draw_inputs, widen
from kforge_toolchain.task.reference import ReferenceFailed

# A bound starts from the output's own rounding, which most right kernels meet at no further cost. Samples of the
# whole reference's rounding are drawn, up to these counts, only while an output misses it.
_SAMPLES = (2, 8, 24)
# A decision may go either way where this many roundings would turn it.
_WAVERING = 4
# A ReLU hides rounding from most samples where it is seldom on. So many pairs of them are then drawn so much stronger.
_CLAMPED_PAIRS, _CLAMPED_STRENGTH = 12, 6
_ORDERS = 8  # in which ties are broken, where the outputs do not show which a kernel took


@dataclass(frozen=True)
class Setting:
    """A task at one shape. `xp` is NumPy or CuPy, whichever holds its data. `folder` has the task's files.

    `varied` names the scalars whose values in `task` are not the user's.
    """

    task: Task
    folder: Path
    sizes: Sizes
    xp: Any = np
    tiling: Tiling | None = None
    varied: tuple[str, ...] = ()
    parts: Parts = dataclasses.field(default_factory=Parts)

    def with_scalars(self, scalars: dict[str, float]) -> "Setting":
        task = self.task.model_copy(update={"scalars": self.task.scalars | scalars})
        return dataclasses.replace(self, task=task, varied=tuple(scalars))

    def pieces(self, tensor: Tensor, whole: Any, block: Any) -> Iterator[tuple[Span, Any, Any]]:
        return self.tiling.pieces(tensor, whole, block) if self.tiling else iter([(Span(0, 0, 1), whole, block)])

    def draw(self, data: Data) -> Arrays:
        sizes = self.tiling.block(self.sizes) if self.tiling else self.sizes
        try:
            return draw_inputs(self.task, self.folder, sizes, data, self.xp, self.parts.derive)
        except ReferenceFailed:
            if self.xp is np:
                raise
        on_host = draw_inputs(self.task, self.folder, sizes, data, np, self.parts.derive)
        return {name: self.xp.asarray(values) for name, values in on_host.items()}

    def outputs(self, run: Run, inputs: Arrays, observer: Observer) -> Arrays:
        """Of `run`, which is the reference."""
        return (self.tiling or self.parts).outputs(self.task, run, self.sizes, inputs, observer)

    def further_terms(self, tensor: Tensor) -> int:
        """How many entries go into an output by the adding up of repeats or of parts, which no observer sees."""
        if self.tiling:
            return 0 if self.tiling.splits(tensor) else self.sizes[self.tiling.dimension]
        return self.parts.further_terms(tensor, self.sizes)

    def __str__(self) -> str:
        scalars = ", ".join(f"{name}={self.task.scalars[name]:g}" for name in self.varied)
        return ", ".join(f"{name}={self.sizes[name]}" for name in self.task.dimensions) + (
            scalars and f" with {scalars}"
        )


class Case:
    """With `ranged`, `escapes` counts the values that come near the ends of their type's range.

    Such a case of stressed data `explodes` if a sample of rounding makes an exponential overflow, and an output with
    it. Huge scores do that when they are recomputed beside their saved maximum. A weaker draw is then due as well.
    """

    def __init__(self, setting: Setting, data: Data, ranged: bool = False) -> None:
        self.setting, self.data = setting, data
        self.inputs = setting.draw(data)
        self._xp, self._samples = setting.xp, 0
        self.explodes, self._may_explode = False, ranged and data.stressed
        self._unbounded: set[str] = set()
        self._answers: Arrays = {}  # the kernel's integer outputs
        self._shown: set[int] = set()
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
        """How one block of an output misses its bound, if it does. Integer outputs go first: floats may follow them."""
        bound = self._bounds[tensor.name]
        if not tensor.dtype.is_float:
            self._answers[tensor.name] = values.copy()
            if bound.miss(values):
                with contextlib.suppress(ReferenceFailed):
                    self._favour()
        while tensor.name not in self._unbounded and (miss := bound.miss(values, lenient=self.data.stressed)):
            more = next((count for count in _SAMPLES if count > self._samples), None)
            if more is None or (self._samples and miss.hopeless):
                return None if self._is_excused(tensor, miss) else miss
            while self._samples < more and tensor.name not in self._unbounded:
                self._samples += 1
                # Rounding may push an index out of range. That sample is lost, and the miss stands.
                with contextlib.suppress(ReferenceFailed):
                    self._sample()
        return None

    @property
    def has_nans(self) -> bool:
        floats = (tensor.name for tensor in self.setting.task.outputs if tensor.dtype.is_float)
        return any(anywhere(self.setting.xp.isnan(self._bounds[name].truth)) for name in floats)

    @functools.cached_property
    def must_show(self) -> frozenset[str]:
        """The outputs that a NaN reaches by a way that no right kernel may drop. So does an infinity that was drawn."""
        floats = [tensor.name for tensor in self.setting.task.outputs if tensor.dtype.is_float]
        reached = [name for name in floats if anywhere(self._marks(self._bounds[name].truth))]
        try:
            least = self.evaluate(dropping) if reached else {}
        except ReferenceFailed:
            return frozenset()
        marks = {name: self._marks(least[name]).reshape(-1) for name in reached}
        return frozenset(n for n in reached if anywhere(marks[n] & self._marks(self._bounds[n].truth).reshape(-1)))

    def hides(self, tensor: Tensor, values: Any) -> bool:
        """Whether one block of an output in `must_show` is finite at all the elements that would show it."""
        truth = self._bounds[tensor.name].truth
        finite = self.setting.xp.isfinite(values.astype(np.float32).reshape(truth.shape))
        return not anywhere(self._marks(truth) & ~finite)

    def _marks(self, values: Any) -> Any:
        infinite = self.data.spoiled and math.isinf(self.data.spoiled[1])
        return self.setting.xp.isinf(values) if infinite else self.setting.xp.isnan(values)

    def relative_error(self, tensor: Tensor, values: Any) -> float:
        return self._bounds[tensor.name].relative_error(values)

    @property
    def looseness(self) -> dict[str, float]:
        return {name: bound.looseness for name, bound in self._bounds.items()}

    def _truth(self, ranged: bool) -> tuple[Arrays, int]:
        task = self.setting.task
        if not ranged:
            return self.evaluate(Operation.__call__), 0
        ranging = Ranging(task, self._xp)
        truth = self.evaluate(ranging)
        ends = Ranging(task, self.setting.xp)
        for tensor in task.inputs:
            ends.look_at(widen(self.inputs[tensor.name]), tensor.dtype)
        for tensor in task.outputs:
            ends.look_at(truth[tensor.name], tensor.dtype)
        return truth, ranging.escapes + ends.escapes

    def _sample(self) -> None:
        task = self.setting.task
        tied = self.data.repeats_values
        clustered = self._samples > _SAMPLES[0] and self._samples % 2 == 0 and self._clusters
        literal = self._samples == _SAMPLES[0] + 1
        rounding = Rounding(task, self._xp, self._samples, literal=literal, tied=tied, clustered=clustered)
        rounded = self.evaluate(rounding)
        for tensor in task.outputs:
            values = rounded[tensor.name]
            if (count := self.setting.further_terms(tensor)) and tensor.dtype.is_float:
                spread = math.sqrt(float((values**2).mean()))
                values = values + rounding.accumulated(abs(values), spread, count)
            self._bounds[tensor.name].add_rounded(values)
        if self._may_explode and rounding.explodes:
            self._sample_finely([name for name, bound in self._bounds.items() if bound.is_lost(rounded[name])])
        if rounding.wavers and self._samples > _SAMPLES[0]:
            # Two samples in turn make opposite moves, so an exact tie is sure to go both ways.
            pair, second = divmod(self._samples - 1, 2)
            wavering = Rounding(task, self._xp, 100 + pair, -_WAVERING if second else _WAVERING, tied=tied)
            self.evaluate(wavering)
            self._admit(Deciding(wavering.decisions), between=tied and not wavering.picks)

    def _sample_finely(self, lost: list[str]) -> None:
        """For outputs that a sample has lost. One that the finest kernel would lose too has no bound."""
        if lost:
            self.explodes = True
            # In an exponent only the largest error counts, and a sum of roundings has longer tails than a sample.
            rounded = self.evaluate(Rounding(self.setting.task, self._xp, 200 + self._samples, _WAVERING, finest=True))
            for name in lost:
                self._bounds[name].add_rounded(rounded[name])
            self._unbounded.update(name for name in lost if self._bounds[name].is_lost(rounded[name]))

    @property
    def _clusters(self) -> bool:
        """Whether many values of a 16-bit task lie within one rounding, so that their errors add up in a sum.

        Tiny logits give equal probabilities. So does the saved result of a norm at a width of 1, but for its sign.
        A loss gives each label about the same gradient, and shifted weights add their errors up.
        """
        task = self.setting.task
        saved = (each for each in task.inputs if each.expression and each.dtype is task.dtype and each.shape[1:])
        widths = (self.setting.sizes.get(each.shape[-1]) for each in saved)
        has_labels = any(each.range for each in task.inputs)
        return task.dtype.size == 2 and (self.data.gain < 1 or 1 in widths or (has_labels and self.data.shift != 0))

    def _favour(self) -> None:
        outputs = [(self._bounds[name].truth, answer) for name, answer in self._answers.items()]
        if self._xp is np:
            outputs = [(to_host(truth), to_host(answer)) for truth, answer in outputs]
        favouring = Favouring(self.setting.task, self._xp, outputs, self.data.repeats_values)
        self._admit(favouring)
        self._shown = favouring.shown

    def _is_excused(self, tensor: Tensor, miss: Miss) -> bool:
        """For data on which more answers are right than samples can find."""
        if (
            self.data.negated or self.data.parted
        ) and not tensor.dtype.is_float:  # scores of some hundreds leave 16 bits few orders
            return self._bounds[tensor.name].is_unsettled(miss.bad)
        try:
            if self._bounds[tensor.name].is_only_near_zeros(miss) and self._was_nearly_on(tensor, miss):
                return True
            return self.data.repeats_values and self._fits_another_order(tensor, miss)
        except ReferenceFailed:
            return False

    def _was_nearly_on(self, tensor: Tensor, miss: Miss) -> bool:
        """Whether rounding can take each missed zero to the kernel's value. It moves none that is far from a clamp."""
        left = miss.bad
        for seed, sign in itertools.product(range(300, 300 + _CLAMPED_PAIRS), (1, -1)):
            sample = self.evaluate(Rounding(self.setting.task, self._xp, seed, sign * _CLAMPED_STRENGTH))
            if not anywhere(left := self._bounds[tensor.name].unreached(miss, left, sample[tensor.name])):
                return True
        return False

    def _fits_another_order(self, tensor: Tensor, miss: Miss) -> bool:
        """Whether the output depends on an order of ties that none shows, and has the norm that such orders give.

        Which order a kernel took cannot be told then. One that serves every tied element, or none, has another norm.
        """
        xp, truth = self.setting.xp, miss.truth
        finite = xp.isfinite(truth)

        def norm(values: Any) -> float:
            return math.sqrt(float((xp.where(finite, values.astype(np.float64), 0) ** 2).sum()))

        self._favour()
        norms, depends = [norm(truth)], False
        for seed in range(_ORDERS):
            reordering = Reordering(self.setting.task, self._xp, seed, self._shown)
            other = self.evaluate(reordering)[tensor.name].reshape(truth.shape)
            if not reordering.found:
                return False
            norms.append(norm(other))
            depends = depends or norm(other - xp.where(finite, truth, 0)) > 1e-9 * norms[0]
        margin = 3 * (max(norms) - min(norms)) + miss.allowed * max(norms)
        return depends and min(norms) - margin <= norm(miss.values) <= max(norms) + margin

    def _admit(self, observer: Observer, between: bool = False) -> None:
        for name, values in self.evaluate(observer).items():
            self._bounds[name].add_alternative(values, between)

    def evaluate(self, observer: Observer) -> Arrays:
        setting = self.setting
        inputs = {name: x if self._xp is setting.xp else to_host(x) for name, x in self.inputs.items()}

        def run(sizes: Sizes, arrays: Arrays, observer: Observer) -> Arrays:
            return evaluate(setting.task, sizes, arrays, self._xp, observer)

        return {name: setting.xp.asarray(values) for name, values in setting.outputs(run, inputs, observer).items()}
