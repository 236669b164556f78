"""Gives a PyTorch reference tensors for its arrays, and takes its outputs back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kforge_toolchain.dialect.steps import Steps
from kforge_toolchain.dialect.wide import Wide, defaults, device_of, to_array, to_tensor
from kforge_toolchain.task.model import Task
from kforge_toolchain.task.windows import Windows


@contextlib.contextmanager
def in_pytorch(task: Task, names: dict[str, Any]) -> Iterator[None]:
    """Inside, `names` holds tensors. Afterwards the outputs among them are arrays of the inputs' kind."""
    steps = Steps(names["_kforge_call"]) if "_kforge_call" in names else None
    device = device_of(names[task.inputs[0].name])
    del names["np"], names["erf"]
    if isinstance(names["nn"], Windows):
        del names["nn"]
    names.setdefault("torch", torch)
    names.setdefault("F", torch.nn.functional)
    names.update({name: float(names[name]) for name in task.scalars}, **(steps.hooks if steps else {}))
    names.update({each.name: (steps.adopt if steps else to_tensor)(names[each.name]) for each in task.inputs})
    if device == "cuda":
        torch.cuda.empty_cache()  # what the last run left is CuPy's to use
    # Without cuDNN and the fused attention kernels, both devices take the operators that `Steps` knows.
    with (
        defaults(device),
        torch.backends.cudnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        torch.autograd.set_multithreading_enabled(False),  # CuPy's stream is this thread's
        steps or Wide(),
    ):
        yield
    for output in task.outputs:
        if isinstance(names.get(output.name), torch.Tensor):
            names[output.name] = to_array(names[output.name]).copy()
