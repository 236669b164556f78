"""Compiles a graph that is to be run at once, while Dynamo's own compilation is still under way."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor.compile_fx import compile_fx

from kforge_toolchain.errors import InputError

Function = Callable[..., Any]
Lower = Callable[[Any, Sequence[Any]], Function]

GRAPHS = "triton.cudagraphs"


def settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's, as torch.compile would make and check them."""
    try:
        return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)
    except RuntimeError as error:
        raise InputError(str(error).partition(", known options")[0]) from None


def lowering(patches: Mapping[str, Any], both_passes: bool = False) -> Lower:
    """Without `both_passes` a backward pass is compiled at its first call, which fails within a compilation."""

    def lower(module: Any, inputs: Sequence[Any]) -> Function:
        with torch._functorch.config.patch({"force_non_lazy_backward_lowering": True} if both_passes else {}):
            function: Function = compile_fx(module, inputs, config_patches=dict(patches))
        return function

    return lower
