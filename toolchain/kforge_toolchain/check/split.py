"""How a reference comes apart along a dimension, so that it can be worked out a part at a time.

Each output either has that dimension, or is a sum or a mean over it. Two things may tie the parts together: a sum over
the dimension that the reference goes on to use, such as a loss's count of labels, and `arange`, as in a causal mask.
All of that is found by trying the reference at a small size, and confirmed with each dimension long in turn.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kforge_toolchain.check.cost import reference_cost
from kforge_toolchain.check.observe import Observer, Operation, evaluate, is_array
from kforge_toolchain.task import Sizes, Task, Tensor, fit_shape
from kforge_toolchain.task.dims import evaluate as size_of
from kforge_toolchain.task.dims import names_in
from kforge_toolchain.task.draw import Arrays, Data, draw_inputs
from kforge_toolchain.task.reference import ReferenceFailed

Run = Callable[[Sizes, Arrays, Observer], Arrays]
_Key = tuple[int, str, int]  # an operation's place in the text, its name, and how often it has come before

_MOST_PASSES, _MOST_POSITIONS = 4, 4
_LARGEST_SUM = 1 << 18  # elements. Counts and statistics are small, and a trial keeps only the shape of the rest.
_LEAST_LONG, _MOST_ELEMENTS, _MOST_OPERATIONS = 1 << 13, 1 << 19, 2000  # of a long trial
_LARGE_GAIN = 64
# What these give depends on the place, though perhaps only past the sizes that are tried.
_PLACED = frozenset({"tri", "tril", "triu", "eye", "linspace"})


class Part(NamedTuple):
    """It stands for `count` like parts."""

    start: int
    length: int
    count: int = 1  # type: ignore[assignment]


class _Total(NamedTuple):
    key: _Key
    is_mean: bool


class _Enough(BaseException):
    """Ends a pass that has all of its sums. A reference's own handlers let it through."""


@dataclass(frozen=True)
class Split:
    """`averaged` outputs are divided by the dimension's size, and every part gives the `whole` ones in full.

    `passes` has the sums to collect before the outputs can be made; each set needs those before it. `positions` are
    the places in the text whose `arange` goes on from where the part starts.
    """

    dimension: str
    averaged: frozenset[str] = frozenset()
    whole: frozenset[str] = frozenset()
    passes: tuple[frozenset[_Total], ...] = ()
    positions: frozenset[int] = frozenset()

    def axis(self, tensor: Tensor) -> int | None:
        return next((at for at, axis in enumerate(tensor.shape) if self.dimension in names_in(axis)), None)

    def sums(self, tensor: Tensor) -> bool:
        return self.axis(tensor) is None and tensor.name not in self.whole

    def each(
        self, task: Task, sizes: Sizes, inputs: Arrays, observer: Observer, run: Run, parts: Sequence[Part]
    ) -> Iterator[Arrays]:
        """What each part gives to the outputs. One that is a sum has the part's `count` in it."""
        totals: dict[_Key, Any] = {}

        def ran(part: Part, wanted: Mapping[_Key, Callable[[Any], None]]) -> Arrays:
            cut = {each.name: self._cut(each, inputs[each.name], sizes, part) for each in task.inputs}
            return run({**sizes, self.dimension: part.length}, cut, self._seeing(observer, part, totals, wanted))

        for sought in self.passes:
            found: dict[_Key, Any] = {}
            for part in parts:

                def add(total: _Total, value: Any, part: Part = part, found: dict[_Key, Any] = found) -> None:
                    weight = part.count * part.length / sizes[self.dimension] if total.is_mean else part.count
                    found[total.key] = found.get(total.key, 0) + value * weight

                with contextlib.suppress(_Enough):
                    ran(part, {each.key: functools.partial(add, each) for each in sought})
                    raise ReferenceFailed(f"it takes other steps at {self.dimension}={part.length} than at other sizes")
            totals |= found
        for part in parts:
            outputs = ran(part, {})
            for tensor in task.outputs:
                share = part.length / sizes[self.dimension] if tensor.name in self.averaged else 1
                if (weight := share * (part.count if self.sums(tensor) else 1)) != 1:
                    outputs[tensor.name] = outputs[tensor.name] * weight
            yield outputs

    def joined(self, task: Task, results: Iterator[Arrays], join: Callable[[list[Any], int], Any]) -> Arrays:
        """`join` makes an output of its pieces along an axis."""
        kept = {name: [value] for name, value in next(results).items()}
        for outputs in results:
            for tensor in task.outputs:
                if self.sums(tensor):
                    kept[tensor.name][0] = kept[tensor.name][0] + outputs[tensor.name]
                elif self.axis(tensor) is not None:
                    kept[tensor.name].append(outputs[tensor.name])
        axes = {tensor.name: self.axis(tensor) for tensor in task.outputs}
        return {name: kept[name][0] if axis is None else join(kept[name], axis) for name, axis in axes.items()}

    def _cut(self, tensor: Tensor, values: Any, sizes: Sizes, part: Part) -> Any:
        if (axis := self.axis(tensor)) is None:
            return values
        inner = size_of(tensor.shape[axis], {**sizes, self.dimension: 1})
        return values[(slice(None),) * axis + (slice(part.start * inner, (part.start + part.length) * inner),)]

    def _seeing(
        self, observer: Observer, part: Part, totals: Mapping[_Key, Any], wanted: Mapping[_Key, Callable[[Any], None]]
    ) -> Observer:
        key_of, left = _keys(), set(wanted)

        def see(operation: Operation) -> Any:
            key = key_of(operation)
            if key in left:
                wanted[key](operation())
                left.remove(key)
                if not left:
                    raise _Enough
            if key in totals:
                operation = _giving(operation, lambda _: totals[key].copy())
            elif operation.name == "arange" and operation.site in self.positions:
                operation = _giving(operation, lambda own: own + part.start)
            return observer(operation)

        return see


def _keys() -> Callable[[Operation], _Key]:
    seen = Counter[tuple[int, str]]()

    def key_of(operation: Operation) -> _Key:
        seen[operation.site, operation.name] += 1
        return operation.site, operation.name, seen[operation.site, operation.name]

    return key_of


def _giving(operation: Operation, change: Callable[[Any], Any]) -> Operation:
    """An observer may also try it on other operands, and then gets their own result."""

    def function(*operands: Any, **options: Any) -> Any:
        result = operation.function(*operands, **options)
        return change(result) if all(map(operator.is_, operands, operation.operands)) else result

    return dataclasses.replace(operation, function=function)


def find_split(task: Task, folder: Path, dimension: str) -> Split | None:
    """None where the parts do not make the whole."""
    return _found(task.model_dump_json(), folder, dimension)


@functools.lru_cache(maxsize=64)
def _found(task_json: str, folder: Path, dimension: str) -> Split | None:
    task = Task.model_validate_json(task_json)
    small = fit_shape(task, {name: 11 if name == dimension else 4 + i % 6 for i, name in enumerate(task.dimensions)})
    if small is None or small[dimension] < 8 or not _scales_its_axes(task, small, dimension):
        return None
    with contextlib.suppress(ReferenceFailed):
        first, *others = (_Trial(task, small, draw_inputs(task, folder, small, x), dimension) for x in _data(task))
        for split in filter(None, map(first.search, first.beginnings())):
            if all(each.agrees(split) for each in others) and _holds_when_long(task, folder, split):
                return split
    return None


def _holds_when_long(task: Task, folder: Path, split: Split) -> bool:
    """A small trial reaches no threshold: neither that of `h[200:]` or a wide window, nor a cap on a norm."""
    draws = [(split.dimension, Data(seed=2, gain=_LARGE_GAIN)), *((name, Data(seed=1)) for name in task.dimensions)]
    for name, data in draws:
        if not (sizes := _long_shape(task, folder, split.dimension, name)):
            continue
        cuts = 5, sizes[split.dimension] // 2 + 2
        try:
            trial = _Trial(task, sizes, draw_inputs(task, folder, sizes, data), split.dimension, cuts)
        except ReferenceFailed:  # the whole does, which says nothing of its parts
            continue
        if not trial.agrees(split, share=1e-7):
            return False
    return True


def _long_shape(task: Task, folder: Path, dimension: str, long: str) -> Sizes | None:
    """`long` is as near its timed size as is cheap. `dimension` has room for three parts, and the others are tiny."""
    length = max(_LEAST_LONG, *(sizes[long] for sizes in task.shapes.values()))
    growing = [tensor for tensor in task.tensors if any(long in names_in(axis) for axis in tensor.shape)]
    while length >= 8:
        sizes = fit_shape(task, dict.fromkeys(task.dimensions, 2) | {dimension: 11} | {long: length})
        if sizes and sizes[dimension] >= 8:
            cost = reference_cost(task, folder, sizes)
            largest = max([cost.elements, *(tensor.count(sizes) for tensor in growing)])
            if largest <= _MOST_ELEMENTS and cost.operations <= _MOST_OPERATIONS:
                return sizes
        length //= 2
    return None


def _data(task: Task) -> list[Data]:
    """A mean over labels passes for one over rows, until some are ignored."""
    ignoring = any(tensor.ignore_index is not None for tensor in task.inputs)
    return [Data(seed, ignored=0.4) for seed in range(1, 4)] if ignoring else [Data(seed=1)]


def _scales_its_axes(task: Task, sizes: Sizes, dimension: str) -> bool:
    """Whether it is a factor of at most one axis of each tensor, of some tensor's, and bounds no index."""
    uses = [[axis for axis in tensor.shape if dimension in names_in(axis)] for tensor in task.tensors]
    ends = (end for tensor in task.tensors for end in tensor.range or ())
    if not any(uses) or any(axes[1:] for axes in uses) or any(dimension in names_in(end) for end in ends):
        return False
    lengths = ({n: size_of(axis, {**sizes, dimension: n}) for n in (1, 2, 7)} for axes in uses for axis in axes)
    return all(length[n] == n * length[1] for length in lengths for n in length)


class _Trial:
    """The reference on one draw, whole and in unequal parts, which meet at the `cuts`."""

    def __init__(self, task: Task, sizes: Sizes, inputs: Arrays, dimension: str, cuts: Sequence[int] = (3,)) -> None:
        self._task, self._sizes, self._inputs, self._dimension = task, sizes, inputs, dimension
        self._parts = [Part(start, stop - start) for start, stop in itertools.pairwise((0, *cuts, sizes[dimension]))]
        self._steps: dict[_Key, Any] = {}
        self._truth = evaluate(task, sizes, inputs, np, self._recording(self._steps))

    def beginnings(self) -> Iterator[Split]:
        """With as many positions as may be: a wide window masks nothing here. An `arange` that indexes is none."""
        steps: list[dict[_Key, Any]] = []
        next(self._results(Split(self._dimension), steps))
        grown = [key for key, value in steps[0].items() if value.shape[-2:] != self._steps.get(key, value).shape[-2:]]
        sites = {site for site, name, _ in grown if name == "arange"}
        if len(sites) <= _MOST_POSITIONS and _PLACED.isdisjoint(name for _, name, _ in grown):
            for count in range(len(sites), -1, -1):
                for positions in itertools.combinations(sites, count):
                    yield Split(self._dimension, positions=frozenset(positions))

    def search(self, split: Split) -> Split | None:
        """Collects more sums, until the outputs come out right."""
        for _ in range(_MOST_PASSES):
            steps: list[dict[_Key, Any]] = []
            try:
                results = list(self._results(split, steps))
            except ReferenceFailed:
                return None
            if found := self._with_outputs(split, results):
                return found
            if not (totals := frozenset(self._totals(steps[-2:]))):
                return None
            split = dataclasses.replace(split, passes=(*split.passes, totals))
        return None

    def agrees(self, split: Split, share: float = 0) -> bool:
        """To within that share of each output's largest value, as long sums round otherwise in parts."""
        outputs = split.joined(self._task, self._results(split, []), np.concatenate)
        largest = {name: np.abs(x).max(initial=0, where=np.isfinite(x)) for name, x in self._truth.items()}
        return all(_same(outputs[name], x, True, share * largest[name]) for name, x in self._truth.items())

    def _results(self, split: Split, steps: list[dict[_Key, Any]]) -> Iterator[Arrays]:
        def run(sizes: Sizes, arrays: Arrays, observer: Observer) -> Arrays:
            steps.append({})
            return evaluate(self._task, sizes, arrays, np, self._recording(steps[-1], observer))

        return split.each(self._task, self._sizes, self._inputs, Operation.__call__, run, self._parts)

    def _with_outputs(self, split: Split, results: list[Arrays]) -> Split | None:
        averaged, whole = set[str](), set[str]()
        for tensor in self._task.outputs:
            values, truth, axis = [each[tensor.name] for each in results], self._truth[tensor.name], split.axis(tensor)
            join = sum if axis is None else functools.partial(np.concatenate, axis=axis)
            if _same(join(values), truth):
                continue
            if split.passes and axis is None and all(_same(each, truth) for each in values):
                whole.add(tensor.name)
            elif _same(join(self._weighted(values)), truth):
                averaged.add(tensor.name)
            else:
                return None
        return dataclasses.replace(split, averaged=frozenset(averaged), whole=frozenset(whole))

    def _totals(self, steps: list[dict[_Key, Any]]) -> Iterator[_Total]:
        """The results that no part has right, and that their sum or their mean has."""
        for key, truth in self._steps.items():
            values = [each[key] for each in steps if key in each]
            fit = [each.shape for each in values] == [truth.shape] * len(steps)
            if fit and truth.dtype != bool and not all(_same(each, truth) for each in values):
                for is_mean, terms in ((False, values), (True, self._weighted(values))):
                    if _same(functools.reduce(operator.add, terms), truth):
                        yield _Total(key, is_mean)
                        break

    def _weighted(self, values: Sequence[Any]) -> list[Any]:
        total = sum(part.length for part in self._parts)
        return [each * (part.length / total) for each, part in zip(values, self._parts, strict=True)]

    @staticmethod
    def _recording(steps: dict[_Key, Any], observer: Observer = Operation.__call__) -> Observer:
        key_of = _keys()

        def record(operation: Operation) -> Any:
            key, result = key_of(operation), observer(operation)
            if is_array(result) and not operation.in_place:
                steps[key] = result.copy() if result.size <= _LARGEST_SUM else np.broadcast_to(False, result.shape)
            return result

        return record


def _same(found: Any, truth: Any, nans: bool = False, slack: float = 0) -> bool:
    fits = np.shape(found) == np.shape(truth)
    return fits and np.allclose(found, truth, rtol=1e-9, atol=1e-13 + slack, equal_nan=nans)
