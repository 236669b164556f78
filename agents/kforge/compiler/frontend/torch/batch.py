"""Finds out whether a module treats the leading axes of its arguments alike, by trying it."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kforge.compiler.frontend.torch.axes import Axes
from kforge.compiler.frontend.torch.capture import Program
from kforge.compiler.frontend.torch.effects import fake_tensors
from kforge.compiler.frontend.torch.errors import Unreadable
from kforge.compiler.frontend.torch.example import Example, Given
from kforge.compiler.frontend.torch.names import Names
from kforge.compiler.frontend.torch.reduced import LARGE, reduced
from kforge_toolchain.dialect.wide import Tensor

Shape = tuple[int, ...]

_BITS = 32  # of the count of rows, where all axes are long
_PARTS = ("slice", "select", "split", "split_with_sizes")


def with_batch(example: Example, traced: Callable[[Example], Program]) -> Example:
    """With those axes as one, if it does. The graph of a large module tells at which smaller sizes to try it."""
    leads = {each.shape[:-1] for each in example.arguments}
    if len(leads) > 1 or not (lead := leads.pop()):
        return example
    if not all(each.dtype.is_floating_point for each in example.arguments):
        return example
    flat = example.reshaped([(math.prod(lead), each.shape[-1]) for each in example.arguments])
    tried = sorted({(3, *[2] * more) for more in (0, 1, 2, 3, len(lead) - 1)} | {(1, 3), (3, 1)})
    widths = sum(each.shape[-1] for each in example.arguments)
    is_large = sum(math.prod(each.shape) for each in example.state) + widths * max(map(math.prod, tried)) > LARGE
    if not _keeps_leading_axes(example, [lead] * (len(lead) > 1) + tried * is_large):
        return example
    for shapes in [*(_smaller(flat, traced) if is_large else ()), {each.name: each.shape for each in example.tensors}]:
        with contextlib.suppress(Exception, SystemExit), torch.no_grad():  # it may refuse a rank or a size in any way
            is_batched = _is_alike(example, tried, shapes) and _ignores_lengths(example, lead)
            return replace(flat, batched=True) if is_batched else example
    return example


def _smaller(example: Example, traced: Callable[[Example], Program]) -> list[dict[str, Shape]]:
    try:
        program = traced(example)
        found = reduced(program, Axes(program, Names()))
    except Unreadable:
        return []
    return [found.shapes] if found else []


def _keeps_leading_axes(example: Example, leads: Sequence[Shape]) -> bool:
    """At the real sizes, where a slice may cut what it leaves whole at small ones."""
    with contextlib.suppress(Exception, SystemExit), torch.no_grad(), fake_tensors(example) as tensors:
        for lead in leads:
            if any(result.shape[: len(lead)] != lead for result in example.run(tensors | _rows(example, lead))):
                return False
        return True
    return False


def _rows(example: Example, lead: Shape) -> dict[str, Tensor]:
    return {each.name: torch.empty(*lead, each.shape[-1], dtype=each.dtype) for each in example.arguments}


def _ignores_lengths(example: Example, lead: Shape) -> bool:
    """Whether it does the same on long axes as on the short ones that were tried. `x[:, 1024:]` shows only on those."""

    def work(sizes: Shape) -> list[object]:
        with fake_tensors(example) as tensors:
            given = tensors | _rows(example, sizes)
            with _Work() as seen:
                example.run(given)
        return list(seen.steps)

    rank = max(len(lead), 2)
    own, long = tuple(max(size, 2) for size in (2, *lead)[-rank:]), (1 << _BITS // rank,) * rank
    return work((2,) * rank) == work(own) == work(long)


class _Work(TorchDispatchMode):  # type: ignore[misc]
    """The operators that compute, with their numbers but no sizes, and the share of a tensor that each slice takes."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[object] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if name in _PARTS:
            shares = (Fraction(each.numel(), args[0].numel() or 1) for each in tree_leaves(result))
            self.steps += [share for share in shares if share != 1]
        elif op.namespace == "aten" and not op.is_view:
            has_numbers = name == "arange" or torch.Tag.pointwise in op.tags
            self.steps.append((name, [repr(each) for each in args if has_numbers and isinstance(each, int | float)]))
        return result


def _is_alike(example: Example, leads: Sequence[Shape], shapes: Mapping[str, Shape]) -> bool:
    """Whether each row gives what it gives in a plain matrix of more rows. Constant results would show nothing."""
    most, random, varied = max(map(math.prod, leads)), torch.Generator().manual_seed(0), set()

    def drawn(each: Given, shape: Shape, signed: bool) -> Tensor:
        if each.values is not None and (each.keeps_values or not each.dtype.is_floating_point):
            return each.values.detach().to(torch.float64 if each.dtype.is_floating_point else torch.int64, copy=True)
        even = torch.rand(shape, generator=random, dtype=torch.float64)
        gain = 4 if signed and each.role == "argument" else 1 / math.sqrt(math.prod(shape[1:]))
        return (even.mul_(2).sub_(1) if signed else even).mul_(gain)

    for signed in (False, True):
        state = {each.name: drawn(each, shapes[each.name], signed) for each in example.state if each.name in shapes}
        rows = {each.name: drawn(each, (most + 1, shapes[each.name][-1]), signed) for each in example.arguments}
        wholes = example.run_wide(state | rows)
        for lead in leads:
            count = math.prod(lead)
            parts = example.run_wide(state | {name: x[:count].reshape(*lead, -1) for name, x in rows.items()})
            for index, (whole, part) in enumerate(zip(wholes, parts, strict=True)):
                if part.shape != (*lead, *whole.shape[1:]):
                    return False
                first = whole[:count].double().nan_to_num(0, 0, 0)
                gap = (part.reshape(first.shape).double().nan_to_num(0, 0, 0) - first).abs().max()
                if gap > 1e-10 * first.abs().max():
                    return False
                varied |= {index} if first.max() > first.min() else set()
    return len(varied) == len(wholes)
