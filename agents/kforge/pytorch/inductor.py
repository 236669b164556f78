"""Hands a graph to Inductor, for the model or for a trial."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor.compile_fx import compile_fx

from kforge_toolchain.errors import InputError

Function = Callable[..., Any]
Lower = Callable[[Any, Sequence[Any]], Function]

_GRAPHS = "triton.cudagraphs"


def settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's, as torch.compile would make and check them."""
    try:
        return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)
    except RuntimeError as error:
        raise InputError(str(error).partition(", known options")[0]) from None


def records_graphs(patches: Mapping[str, Any]) -> bool:
    return bool(patches.get(_GRAPHS, torch._inductor.config.triton.cudagraphs))


def lowering(patches: Mapping[str, Any]) -> Lower:
    """As torch.compile's. A backward pass is compiled at its first call, and only so can it take `retain_graph`."""
    return lambda module, inputs: compile_fx(module, inputs, config_patches=dict(patches))


def trial_lowering(patches: Mapping[str, Any]) -> Lower:
    """For a graph that is run within a compilation, where no backward pass can be compiled late or be recorded."""

    def lower(module: Any, inputs: Sequence[Any]) -> Function:
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            return lowering({**patches, _GRAPHS: False})(module, inputs)

    return lower
