"""Runs PyTorch code in float64, whatever types it asks for, and moves values between its tensors and arrays."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

Tensor = Any


class Wide(TorchDispatchMode):  # type: ignore[misc]
    """Turns `x.float()` and `dtype=torch.bfloat16` into float64. `compute` is given every operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled in here, and shielding it would cost every worker the seconds of importing Dynamo."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self.compute(op, tuple(map(_widened, args)), {k: _widened(v) for k, v in (kwargs or {}).items()})

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)


def _widened(value: Any) -> Any:
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


@contextlib.contextmanager
def defaults(device: str, dtype: Any = torch.float64) -> Iterator[None]:
    """New tensors have this type and lie on this device."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(before)


def device_of(array: Any) -> str:
    return "cpu" if isinstance(array, np.ndarray | np.generic) else "cuda"


def to_tensor(array: Any) -> Tensor:
    """On the same memory. CuPy's per-thread stream and PyTorch's default stream wait for each other."""
    if device_of(array) == "cpu":
        return torch.from_numpy(np.asarray(array))
    return torch.as_tensor(array, device="cuda")


def to_array(tensor: Tensor) -> Any:
    """On the same memory. PyTorch's DLPack refuses the per-thread stream, so it goes by the array interface."""
    plain = tensor.detach().resolve_conj()
    return importlib.import_module("cupy").asarray(plain) if plain.is_cuda else plain.numpy()
