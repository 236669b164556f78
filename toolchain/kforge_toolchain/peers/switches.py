"""Undoes what a kernel's file has set in PyTorch, which would slow or spoil the next kernel and the peers."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")
_REDUCTIONS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
_UNDO: list[Callable[[], object]] = []


def remember_switches() -> None:
    """Before the first file runs."""
    if _UNDO:
        return
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    values = {
        torch.set_default_device: None,
        torch.set_default_dtype: torch.get_default_dtype(),
        torch.set_grad_enabled: torch.is_grad_enabled(),
        torch.autograd.set_detect_anomaly: torch.is_anomaly_enabled(),
        torch.use_deterministic_algorithms: torch.are_deterministic_algorithms_enabled(),
    }
    values |= {getattr(cuda, f"enable_{each}_sdp"): getattr(cuda, f"{each}_sdp_enabled")() for each in _ATTENTION}
    _UNDO.extend(functools.partial(switch, value) for switch, value in values.items())
    owners = [
        (cudnn, {name: getattr(cudnn, name) for name in ("enabled", "benchmark", "deterministic")}),
        (cuda.matmul, {name: getattr(cuda.matmul, name) for name in (*_REDUCTIONS, "allow_fp16_accumulation")}),
    ]
    with warnings.catch_warnings(action="ignore"):
        owners += ((config, config.get_config_copy()) for config in (dynamo, inductor))
    _UNDO.extend(functools.partial(_put_back, *each) for each in owners)


def restore_switches() -> None:
    """It does nothing in a process that has run no file. TF32 is left to each kernel and peer, which all set it."""
    with warnings.catch_warnings(action="ignore"):  # some are deprecated
        for undo in _UNDO:
            undo()


def _put_back(owner: object, values: dict[str, Any]) -> None:
    """Lists and sets stay, as imports register in them."""
    for name, value in values.items():
        if isinstance(value, int | float | str | None) and getattr(owner, name) != value:
            setattr(owner, name, value)
