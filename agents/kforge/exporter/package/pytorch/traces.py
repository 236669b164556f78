"""What a module or a task's `peer` does at any size, as it shows in the task's types on tensors without data."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..wide import defaults
from .habits import memory, quiet
from .launcher import Tensor

_MOST_STEPS = 5000  # a loop over a very large size would not end
_CAST = "to "


class Trace(NamedTuple):
    """`steps` are the operators that reach a result, each with those that it reads, and `numbers` what they are given.

    `largest` counts the elements of the largest tensor that is made, and `constant` those of the largest that has data.
    `types` has each `dtype` that is asked for.
    """

    steps: tuple[tuple[str, tuple[int, ...]], ...]
    numbers: Counter[float]
    largest: int
    constant: int
    types: tuple[Any, ...]

    @property
    def casts(self) -> list[str]:
        return [name for name, _ in self.steps if name.startswith(_CAST)]


def trace(run: Callable[["Recorder"], Sequence[Tensor]]) -> Trace | None:
    """`run` makes its tensors with the recorder, and gives the results. None where it fails."""

    def tried() -> Trace | None:
        without_data = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
        with contextlib.suppress(Exception), quiet(), defaults("cpu", torch.float32), without_data:
            return (recorder := Recorder()).trace(run(recorder))
        return None

    # A new thread has none of the caller's modes and autocast.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(tried).result()


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._steps: list[tuple[str, tuple[int, ...], list[float]]] = []
        self._writers: dict[int, tuple[int, Tensor]] = {}  # by memory, with a tensor that keeps it from being reused
        self._largest, self._constant, self._types = 0, 0, _Asked()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def blank(self, name: str, shape: Sequence[int], dtype: Any, numbers: Sequence[float] = ()) -> Tensor:
        self._note(name, (), list(numbers), [tensor := torch.empty(tuple(shape), dtype=dtype)])
        return tensor

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self, self._types:
            yield

    def trace(self, results: Sequence[Tensor]) -> Trace:
        live, ahead = set[int](), [self._writers[memory(each)][0] for each in results]
        while ahead:
            if (at := ahead.pop()) not in live:
                live.add(at)
                ahead += self._steps[at][1]
        places = {at: place for place, at in enumerate(sorted(live))}
        steps = tuple((self._steps[at][0], tuple(places[each] for each in self._steps[at][1])) for at in places)
        numbers = Counter(_rounded(each) for at in places for each in self._steps[at][2] if math.isfinite(each))
        return Trace(steps, numbers, self._largest, self._constant, tuple(self._types.answers))

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if made := [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]:
            if len(self._steps) > _MOST_STEPS:
                raise RuntimeError("too many operators")
            named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | (kwargs or {})
            # A recurrent layer is told its mode only so that it keeps more. Its dropout is another operator.
            idle = ("train",) if "rnn_layer" in str(op) else ("size", "shape")
            given = tree_leaves([value for name, value in named.items() if name not in idle])
            numbers, reads = [each for each in given if isinstance(each, int | float)], []
            for tensor in (each for each in given if isinstance(each, torch.Tensor)):
                if memory(tensor) in self._writers:
                    reads.append(self._writers[memory(tensor)][0])
                else:
                    self._constant = max(self._constant, tensor.numel())
                    with torch._subclasses.fake_tensor.unset_fake_temporarily():
                        numbers += numbers_of(tensor)
            name = f"{_CAST}{made[0].dtype}" if op is torch.ops.aten._to_copy.default else str(op)
            self._note(name, tuple(reads), numbers, made)
            self._largest = max(self._largest, *(0 if op.is_view else each.numel() for each in made))
        return result

    def _note(self, name: str, reads: tuple[int, ...], numbers: list[float], made: Sequence[Tensor]) -> None:
        self._writers |= {memory(each): (len(self._steps), each) for each in made}
        self._steps.append((name, reads, numbers))


def numbers_of(tensor: Tensor) -> list[float]:
    """Of a constant: its one value, or else its sizes."""
    has_value = tensor.numel() == 1 and not tensor.is_meta and type(tensor) is torch.Tensor
    return [tensor.item()] if has_value else list(tensor.shape)


def _rounded(number: float) -> float:
    """A task has a float32 constant by its shortest digits."""
    return number if abs(number) < 2**31 and number == int(number) else float(f"{number:.5g}")


class _Asked(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.answers: list[Any] = []

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function == torch.Tensor.dtype.__get__:
            self.answers.append(result)
        return result


class Answering(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A module that runs in float64 is told the types of its trace, and so takes the same branches."""

    def __init__(self, answers: Sequence[Any]) -> None:
        super().__init__()
        self._answers = iter(answers)

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        named: Mapping[str, Any] = kwargs or {}
        if getattr(named.get("dtype"), "is_floating_point", False):  # `torch.tensor` rounds before any operator runs
            named = {**named, "dtype": torch.float64}
        result = function(*args, **named)
        answer = next(self._answers, result) if function == torch.Tensor.dtype.__get__ else None
        return answer if answer is not None and answer.is_floating_point and result.is_floating_point else result
