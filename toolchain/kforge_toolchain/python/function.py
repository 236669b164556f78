"""Makes one function of tensors from what a user has named: a function, an operator, an autograd class or a module."""

import contextlib
import inspect
import itertools
import math
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.peers.functions import Tensor, torch_dtype
from kforge_toolchain.task import Task

Function = Callable[[Mapping[str, Tensor], list[float]], Any]  # of the task's inputs by name, and its scalars


def function_of(names: dict[str, Any], expression: str, task: Task, device: str) -> Function:
    found = eval(expression, names)
    if isinstance(found, torch.autograd.function.FunctionMeta):
        found = found.apply
    if isinstance(found, torch.nn.Module) or (inspect.isclass(found) and issubclass(found, torch.nn.Module)):
        return _Module(found, names, task, device)
    if not callable(found):
        raise Rejected(f"`{expression}` is a {type(found).__name__}, and no function")
    _require_parameters(found, expression, [*(each.name for each in task.inputs), *task.scalars], task)
    return lambda inputs, scalars: found(*inputs.values(), *scalars)


def _require_parameters(function: Any, name: str, given: list[str], task: Task) -> None:
    try:
        with contextlib.suppress(ValueError):  # a function in C++ does not tell
            inspect.signature(function).bind(*given)
    except TypeError as error:
        outputs = ", ".join(each.name for each in task.outputs)
        raise Rejected(f"it is called as `{outputs} = {name}({', '.join(given)})`, which fails: {error}") from None


class _Module:
    """The task's tensors stand in for its parameters and buffers. A KernelBench problem says how it is made."""

    def __init__(self, made: Any, names: dict[str, Any], task: Task, device: str) -> None:
        self._task, problem = task, types.ModuleType("problem")
        if task.problem:
            exec(compile(task.problem, "<problem>", "exec"), vars(problem))
        if inspect.isclass(made):
            made = made(*(vars(problem) if task.problem else names).get("get_init_inputs", list)())
        self._module = made.to(device, torch_dtype(task.dtype))
        if task.module and "eval" in (task.module.modes or {}).values():
            self._module.eval()
        self._held = dict(itertools.chain(made.named_parameters(), made.named_buffers()))
        self._keys, self._example = self._matched(), []
        if task.problem:
            with contextlib.suppress(Exception), torch.device("meta"):  # it is only for ranks and constants
                self._example = list(problem.get_inputs())

    def __call__(self, inputs: Mapping[str, Tensor], scalars: list[float]) -> Any:
        state = {key: _like(inputs[name], self._held[key]) for name, key in self._keys.items()}
        order = self._task.module.arguments if self._task.module else [x for x in inputs if x not in self._keys]
        arguments = [inputs[name] for name in order]
        if sum(map(torch.is_tensor, self._example)) == len(arguments):
            own = iter(arguments)
            arguments = [self._unmerged(next(own), x) if torch.is_tensor(x) else x for x in self._example]
        return torch.func.functional_call(self._module, state, (*arguments, *scalars))

    def _matched(self) -> dict[str, str]:
        """By name, and else in order among those of one size: a `ModelNew` often renames the original's."""
        task, sizes = self._task, next(iter(self._task.shapes.values()))
        if not task.module:
            known = {each.name for each in task.inputs}
            return {key.replace(".", "_"): key for key in self._held if key.replace(".", "_") in known}
        wanted = task.module.parameters | task.module.buffers
        keys = {name: key for name, key in wanted.items() if key in self._held}
        for tensor in (each for each in task.inputs if each.name in wanted and each.name not in keys):
            free = [
                key for key, x in self._held.items() if key not in keys.values() and x.numel() == tensor.count(sizes)
            ]
            leaf = wanted[tensor.name].rpartition(".")[2]
            if not free:
                raise Rejected(
                    f"it has no parameter or buffer for the original's `{wanted[tensor.name]}`, of shape "
                    f"{list(tensor.extent(sizes))}. It has: {', '.join(self._held) or 'none'}"
                )
            keys[tensor.name] = next((key for key in free if key.endswith(leaf)), free[0])
        return keys

    def _unmerged(self, tensor: Tensor, example: Tensor) -> Tensor:
        """The task has one axis for all leading ones, where the original treats those alike."""
        count = example.ndim - tensor.ndim + 1
        if count < 2 or not (tensor.ndim and self._task.module and self._task.module.batch):
            return _like(tensor, example) if tensor.ndim != example.ndim else tensor
        leading = tuple(example.shape[:count])
        return tensor.unflatten(0, leading if math.prod(leading) == len(tensor) else (*[1] * (count - 1), len(tensor)))


def _like(tensor: Tensor, other: Tensor) -> Tensor:
    """A task leaves out axes of length 1."""
    is_same = [n for n in tensor.shape if n != 1] == [n for n in other.shape if n != 1]
    return tensor.view(other.shape) if is_same else tensor
