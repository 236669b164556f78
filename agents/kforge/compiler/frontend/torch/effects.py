"""What a call does besides giving values: to its arguments, to the module, and in the module's other mode.

It is all found on tensors without data, so it holds for any values.
"""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kforge.compiler.frontend.torch.errors import quiet
from kforge.compiler.frontend.torch.example import STATISTICS, Example, restored
from kforge.compiler.frontend.torch.recurrence import real_operator
from kforge_toolchain.dialect.wide import Tensor
from kforge_toolchain.errors import InputError
from kforge_toolchain.task.module import Mode


@contextlib.contextmanager
def fake_tensors(example: Example, strided: bool = False) -> Iterator[dict[str, Tensor]]:
    """Its tensors without data. With `strided` the arguments have gaps, so that `contiguous` and `reshape` copy."""
    with quiet(), FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        made = {each.name: torch.empty(each.shape, dtype=each.dtype) for each in example.tensors}
        for each in example.arguments if strided else ():
            whole = torch.empty([2 * size + 1 for size in each.shape], dtype=each.dtype)
            made[each.name] = whole[tuple(slice(1, None, 2) for _ in each.shape)]
        yield made


def with_updates(example: Example) -> Example:
    """With the names of what `forward` overwrites. It refuses one that draws from Python or NumPy."""
    before = _generators()
    updated = _updated(example, strided=False)
    if name := updated and _reshaped(example):
        raise InputError(f"its `forward` changes the axes of `{name}` in place; take a view of it instead")
    if _generators() != before:
        raise InputError(
            "its `forward` draws random numbers from `random` or `np.random`, so no kernel can be checked against it; "
            "make them an argument, or read the module in evaluation mode, as in --from 'FILE.py:CLASS().eval()'"
        )
    return replace(example, updated=updated or ())


def _updated(example: Example, strided: bool) -> tuple[str, ...] | None:
    with (
        contextlib.suppress(Exception, SystemExit),
        fake_tensors(example, strided) as tensors,
    ):  # tracing will name the fault
        with _Statistics() as statistics:
            example.run(tensors)
        kept = [each for each in example.state if each.role == "buffer" and each.key.endswith(STATISTICS)]
        changed = {name for name, x in tensors.items() if x._version or id(x) in statistics.updated}
        return tuple(each.name for each in (*example.arguments, *kept) if each.name in changed)
    return None


def _reshaped(example: Example) -> str | None:
    with fake_tensors(example) as tensors:
        before = {name: (x.shape, x.stride()) for name, x in tensors.items()}
        example.run(tensors)
        return next((name for name, x in tensors.items() if (x.shape, x.stride()) != before[name]), None)


class _Statistics(TorchDispatchMode):  # type: ignore[misc]
    """Notes the running statistics that norms update, whose version does not count that."""

    def __init__(self) -> None:
        super().__init__()
        self.updated: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False))
        if named.get("training"):
            self.updated |= {id(named[name]) for name in STATISTICS if named.get(name) is not None}
        return op(*args, **(kwargs or {}))


def _generators() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]


def modes(example: Example) -> dict[str, Mode]:
    """Each submodule whose mode changes the operators that are run, with the mode that it is in."""
    parts = dict(example.module.named_modules())
    own = _operators(example, ())
    groups = ([part for part in parts.values() if part.training == mode] for mode in (False, True))
    found = []
    if any(_operators(example, group) != own for group in groups if group):
        found = [path for path, part in parts.items() if _operators(example, [part]) != own] or list(parts)
    found += [path for path, part in parts.items() if type(part).train is not torch.nn.Module.train]
    return {path: "train" if parts[path].training else "eval" for path in found}


def _operators(example: Example, switched: Sequence[Any]) -> list[str] | None:
    """With these submodules in their other mode. None where that fails, or draws from Python or NumPy."""
    before = _generators()
    with contextlib.suppress(Exception, SystemExit), restored(example.module), fake_tensors(example) as tensors:
        for part in switched:
            part.training = not part.training
        with _Recorder(list(tensors.values())) as recorder:
            recorder.note("return", example.run(tensors))
        return recorder.lines if _generators() == before else None
    return None


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, known: list[Tensor]) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._known = {id(each): (at, each) for at, each in enumerate(known)}

    def note(self, *parts: Any) -> None:
        self.lines.append(repr([self._name(each) for each in tree_leaves(parts)]))

    def _name(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return f"tensor {self._known.setdefault(id(value), (len(self._known), value))[0]}"

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if real_operator(op) is not op:  # a recurrence drops values only between its layers
            *tensors, layers, dropout, train, bidirectional, batch_first = args
            self.note(op, tensors, layers, dropout if train and layers > 1 else 0.0, bidirectional, batch_first, result)
        elif op.namespace == "aten":
            self.note(op, args, kwargs, result)
        return result


def returned(example: Example) -> list[str | int]:
    """For each result of `forward`, the name of the argument that it is, or else its first place among them."""
    with fake_tensors(example) as tensors:
        known: dict[int, str | int] = {id(tensors[each.name]): each.name for each in example.arguments}
        results = replace(example, updated=()).run(tensors)
    return [known.setdefault(id(each), at) for at, each in enumerate(results)]


def obstacles(example: Example) -> Iterator[str]:
    """What a drop-in could not do as the module does."""
    if example.updated and _updated(example, strided=True) not in (None, example.updated):
        yield f"`forward` overwrites `{example.updated[0]}` or a copy of it, as its layout decides"
    with restored(example.module), fake_tensors(example) as tensors:
        results = example.call_once(tensors)
        before = _numbers(example.module)
        example.call_once(tensors)
        after = _numbers(example.module)
    for key in (key for key in after if repr(after[key]) != repr(before.get(key))):
        yield f"`forward` changes `{key}` at each call"
    for at, result in enumerate(results):
        for each in example.tensors:
            is_itself = (each.role == "argument" or each.name in example.updated) and result is tensors[each.name]
            if not is_itself and torch._C._is_alias_of(result, tensors[each.name]):
                yield f"`forward` returns a view of `{each.key or each.name}`, and a drop-in would return a copy"
        if any(other is not result and _overlap(result, other) for other in results[:at]):
            yield "two results of `forward` share memory, and a drop-in's would not; clone one"


def _numbers(module: Any) -> dict[str, Any]:
    held = ((path, name, value) for path, part in module.named_modules() for name, value in vars(part).items())
    return {f"{path}.{name}".lstrip("."): value for path, name, value in held if isinstance(value, int | float)}


def _overlap(first: Tensor, second: Tensor) -> bool:
    if not torch._C._is_alias_of(first, second):
        return False
    marks = torch.zeros(first.untyped_storage().nbytes() // first.element_size(), dtype=torch.bool)
    places = [marks.as_strided(each.shape, each.stride(), each.storage_offset()) for each in (first, second)]
    places[0].fill_(True)
    return bool(places[1].any())
