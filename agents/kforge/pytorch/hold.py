"""Holds a region, and then its kernels, against PyTorch on the tensors that the model gave it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kforge.pytorch.outline import Outline
from kforge.pytorch.steps import Feed, Tensor
from kforge_toolchain.check.precision import unit
from kforge_toolchain.task import DType

_MARGIN = 3  # times PyTorch's own error
# What is allowed in any case. One ReLU that turns at a tie moves a gradient by far more than a rounding does.
_LEAST, _LEAST_OF_GRADIENTS = 1e-5, 1e-3
# As under a GradScaler, the largest that does not overflow. A kernel that scales too late has lost small gradients.
_LOSS_SCALES = (2**15, 2**8, 1)


def misread(outline: Outline, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> str | None:
    """How the outline's function differs from the graph's own nodes, which gave these outputs."""
    with torch.no_grad(), torch._C._DisableAutocast():
        for own, found, given in zip(outline.outputs, outline.function()(*inputs), outputs, strict=True):
            is_alike = (found.shape, found.dtype) == (given.shape, given.dtype)
            if not is_alike or not _error(found, given) <= max(_LEAST, _unit(outline)):
                return f"as it was read, its `{own.name}` differs from the model's"
    return None


def fault_of(outline: Outline, kernel: Callable[..., Any], feed: Feed) -> str | None:
    """How the kernels' results or gradients are further from those in a wider type than PyTorch's are."""
    wide = torch.float64 if outline.dtype == torch.float32 else torch.float32
    with torch._C._DisableAutocast(), torch.set_grad_enabled(outline.trains):
        for scale in _LOSS_SCALES if any(each.learns and not each.shape for each in outline.outputs) else (1,):
            plain = _detached((feed := Feed(feed.inputs, loss_scale=scale)).step(outline.function()))
            if all(each is None or each.isfinite().all() for each in plain):
                break
        found = _detached(feed.step(kernel))
        truths = _detached(feed.widened(wide).step(outline.function(wide)))
    names = [f"`{each.name}`" for each in outline.outputs]
    names += [f"gradient of `{each.name}`" for each in outline.inputs if each.learns]
    for at, (name, own, theirs, truth) in enumerate(zip(names, found, plain, truths, strict=False)):
        if truth is None:
            continue
        if own is None or (own.shape, own.dtype) != (theirs.shape, theirs.dtype):
            return f"on the model's tensors, its {name} has another shape or type than PyTorch's"
        least = max(_LEAST if at < len(outline.outputs) else _LEAST_OF_GRADIENTS, 2 * _unit(outline))
        truth = torch.where(theirs.isfinite() & truth.isfinite(), truth, theirs)  # an overflow of PyTorch's stands
        error, allowed = _error(own, truth), max(_MARGIN * _error(theirs, truth), least)
        if not error <= allowed:
            return (
                f"on the model's tensors, its {name} has a relative error of {error:.1e}, and {allowed:.1e} is allowed"
            )
    return None


def _unit(outline: Outline) -> float:
    """Of the coarsest type in it. TF32 has the digits of float16."""
    types = [outline.dtype, *(each.dtype for each in (*outline.inputs, *outline.outputs)), *[torch.half] * outline.tf32]
    return max(unit(DType(str(each).removeprefix("torch."))) for each in types if each.is_floating_point)


def _detached(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [None if each is None else each.detach() for each in tensors]


def _error(found: Tensor, truth: Tensor) -> float:
    """In the L2 norm, where the truth is finite. It is infinite unless `found` is finite in just those places."""
    if not torch.equal(is_finite := truth.isfinite(), found.isfinite()):
        return math.inf
    wide = torch.promote_types(truth.dtype, torch.float32)
    truth = truth.to(wide)
    gap, size = (float(torch.where(is_finite, each, 0).norm()) for each in (found.to(wide) - truth, truth))
    return math.inf if math.isnan(gap) else gap / size if size else gap
