"""Runs a user's module in float64 on other tensors than its own, and leaves it and all random state as they were."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..wide import Wide, defaults
from .launcher import Tensor


class Differs(Exception):
    """The module does not do what the drop-in does. The message reads on from the module's name."""


@contextlib.contextmanager
def in_float64(device: Any) -> Iterator[None]:
    """Compiled parts run as they are written. There are none before the compiler is loaded, which takes seconds."""
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()
    with eager, torch.inference_mode(False), torch.enable_grad(), defaults(str(device)), Wide(), _Epsilon():
        yield


@contextlib.contextmanager
def standing_in(module: Any, tensors: Mapping[int, Tensor], modes: Mapping[str, bool]) -> Iterator[None]:
    """`tensors` replace those of these ids, and `modes` the `training` of the submodules at these paths."""
    before = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        for path, part in module.named_modules():
            own = vars(part)
            own |= {name: copy.copy(value) for name, value in own.items() if isinstance(value, list | dict | set)}
            own |= {name: tensors[id(value)] for name, value in own.items() if id(value) in tensors}
            own["training"], own["_compiled_call_impl"] = modes.get(path, part.training), None
            for held in (part._parameters, part._buffers):
                held |= {name: tensors[id(tensor)] for name, tensor in held.items() if tensor is not None}
        yield
    finally:
        for own, contents in before:
            own.clear()
            own.update(contents)


@contextlib.contextmanager
def without_chance(device: Any) -> Iterator[None]:
    """Raises `Differs` if random numbers are drawn inside."""
    gpus = [device] if device.type == "cuda" else []

    def states() -> list[Any]:
        tensors = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
        return [random.getstate(), repr(np.random.get_state()), *(each.tolist() for each in tensors)]

    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(torch.random.fork_rng(gpus))
        before = states()
        yield
        if states() != before:
            raise Differs("draws random numbers, as dropout does in training mode")


class _Epsilon(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """RMSNorm's default `eps` follows the type that it runs in, and a task has that of float32."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.nn.functional.rms_norm and kwargs.get("eps", 0) is None:
            kwargs["eps"] = torch.finfo(torch.float32).eps
        return function(*args, **kwargs)
