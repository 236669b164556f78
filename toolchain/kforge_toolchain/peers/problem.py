"""A KernelBench problem as that benchmark runs it: its own module and inputs, PyTorch's defaults, eager calls."""

import contextlib
import operator
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kforge_toolchain.peers.functions import Tensor, torch_dtype
from kforge_toolchain.task import Task

_SEED, _TRIALS = 42, 5
_MOST_ON_HOST = 1 << 24  # elements. A gigabyte would take seconds to draw there, seven times over.


class Problem:
    """`tensors` are a kernel's own, and lie on the device that the module is to run on."""

    def __init__(self, task: Task, tensors: Mapping[str, Tensor]) -> None:
        assert task.problem and task.module
        # PyTorch's defaults, which an earlier peer may have changed. Where the kernel may use TF32, so may the module
        torch.set_float32_matmul_precision("high" if "tf32" in task.allow else "highest")
        torch.backends.cudnn.allow_tf32 = True
        self._roles, self._tensors = task.module, tensors
        self._device = next(iter(tensors.values())).device
        file = sys.modules["_kforge_problem"] = types.ModuleType("_kforge_problem")
        exec(compile(task.problem, "<problem>", "exec"), vars(file))
        self._get_inputs = file.get_inputs
        torch.manual_seed(_SEED)
        arguments = file.get_init_inputs() if hasattr(file, "get_init_inputs") else []
        torch.manual_seed(_SEED)
        self._model = file.Model(*arguments).to(self._device, torch_dtype(task.dtype))
        self._inputs: list[Any] = []

    def difference(self, launch: Callable[[], None]) -> float:
        """The least tolerance, absolute and relative at once, at which `torch.allclose` passes every trial.

        `launch` runs the kernel and waits for it.
        """
        torch.manual_seed(_SEED)
        worst = 0.0
        for seed in torch.randint(0, 2**32 - 1, (_TRIALS,)).tolist():
            self.draw(seed)
            result = self()
            launch()
            for name, wanted in zip(self._roles.results, [result] if torch.is_tensor(result) else result, strict=True):
                found = self._tensors[name].reshape(wanted.shape).float()
                gaps = torch.where(wanted == found, 0, (wanted.float() - found).abs() / (1 + found.abs()))
                worst = max(worst, float(gaps.nan_to_num(torch.inf, posinf=torch.inf).max()))
        return worst

    def draw(self, seed: int = _SEED) -> None:
        """New inputs for the module. The kernel gets them too, and the module's parameters."""
        torch.manual_seed(seed)
        self._inputs = []
        is_large = sum(self._tensors[name].numel() for name in self._roles.arguments) > _MOST_ON_HOST
        with self._device if is_large else contextlib.nullcontext():
            drawn = self._get_inputs()
        self._inputs = [each.to(self._device) if torch.is_tensor(each) else each for each in drawn]
        roles = self._roles
        given = dict(zip(roles.arguments, filter(torch.is_tensor, self._inputs), strict=True))
        given |= {
            name: operator.attrgetter(key)(self._model) for name, key in (roles.parameters | roles.buffers).items()
        }
        for name, values in given.items():
            self._tensors[name].copy_(values.detach().reshape(self._tensors[name].shape))
        for name in roles.results:  # or a kernel that writes nothing would pass on what the last one left
            self._tensors[name].reshape(-1).view(torch.uint8).fill_(0xFF)

    def __call__(self) -> Any:
        with torch.no_grad():
            return self._model(*self._inputs)
