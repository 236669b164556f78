"""One call of a Python kernel on a harness's tensors: a function, or a pass of its autograd, or both passes."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.peers.functions import Tensor, torch_dtype
from kforge_toolchain.python.function import Function
from kforge_toolchain.task import Sizes, Task
from kforge_toolchain.task import Tensor as Declared
from kforge_toolchain.task.backward import gradient_name
from kforge_toolchain.task.passes import differentiated

Results = dict[str, Tensor]


class Call:
    """`whole` is the task that the function computes. If that is a pair, `task` is one of its passes, or its step."""

    def __init__(
        self, function: Function, whole: Task, task: Task, sizes: Sizes, tensors: Results, scalars: list[float]
    ) -> None:
        self._function, self._whole, self._sizes, self._tensors, self._scalars = (
            function,
            whole,
            sizes,
            tensors,
            scalars,
        )
        self._wanted = whole.backward.gradients if whole.backward else ()
        self.is_backward = any(task.writes(gradient_name(name)) for name in self._wanted)
        self._is_forward = task.writes(whole.outputs[0].name)
        self._inputs: Results = {}
        self._outputs: Results = {}
        self._given: Results = {}
        self.copied: set[str] = set()

    def before(self) -> None:
        """What a backward pass needs, and is not timed. It may overwrite the gradients that it is given."""
        floats = (each.name for each in differentiated(self._whole))
        self._given = {name: self._tensors[gradient_name(name)].clone() for name in floats}
        if not self._is_forward:
            self._forward()

    def run(self) -> Results:
        if self._is_forward:
            self._forward()
        results = {name: each.detach() for name, each in self._outputs.items() if self._is_forward}
        results |= self._backward() if self.is_backward else {}
        results = {name: self._written(name, each) for name, each in results.items()}
        self._inputs, self._outputs, self._given = {}, {}, {}
        return results

    def is_in_place(self, name: str) -> bool:
        return any(each.name == name for each in self._whole.inputs)

    def deliver(self, results: Results) -> None:
        """Copies them to where the harness checks them."""
        for name, values in results.items():
            if not _is_same(values, self._tensors[name]):
                self._tensors[name].view(values.shape).copy_(values)

    def _written(self, name: str, result: Tensor) -> Tensor:
        """As for PyTorch's peers, any layout will do. It is copied only where the call has not written it in full."""
        if self.is_in_place(name) and _is_same(result, self._tensors[name]):
            return result
        given = {each.untyped_storage().data_ptr() for each in (*self._tensors.values(), *self._given.values())}
        span = 1 + sum((size - 1) * stride for size, stride in zip(result.shape, result.stride(), strict=True))
        if result.untyped_storage().data_ptr() in given or span < result.numel():
            self.copied.add(name)
            return result.clone(memory_format=torch.contiguous_format)
        return result

    def _forward(self) -> None:
        inputs = self._whole.inputs
        self._inputs = {x.name: self._tensors[x.name].detach().requires_grad_(x.name in self._wanted) for x in inputs}
        with torch.set_grad_enabled(bool(self._wanted)):
            self._outputs = self._named(self._function(self._inputs, self._scalars))
        if self._wanted and not any(each.requires_grad for each in self._outputs.values()):
            raise Rejected(
                "its result has no gradient. For a training step, call the kernels from a `torch.autograd.Function`"
            )

    def _backward(self) -> Results:
        moved = {name: each for name, each in self._outputs.items() if name in self._given and each.requires_grad}
        given = [self._given[name].view(each.shape) for name, each in moved.items()]
        # By their edges, or a mode that is active would be off in the user's `backward`.
        outputs, leaves = list(map(get_gradient_edge, moved.values())), [self._inputs[name] for name in self._wanted]
        with torch.autograd.set_multithreading_enabled(False):  # another thread has another per-thread stream
            found = torch.autograd.grad(outputs, list(map(get_gradient_edge, leaves)), given, allow_unused=True)
        return {
            gradient_name(name): torch.zeros_like(leaf) if each is None else _dense(gradient_name(name), each)
            for name, leaf, each in zip(self._wanted, leaves, found, strict=True)
        }

    def _named(self, returned: Any) -> Results:
        """It need not return what it updates in place."""
        task = self._whole
        names = [each.name for each in task.outputs]
        if isinstance(returned, Mapping):
            values = [returned[name] for name in names if name in returned]
        else:
            values = list(returned) if isinstance(returned, tuple | list) else [returned] * (returned is not None)
        fresh = [name for name in names if name not in self._inputs]
        order = next((x for x in (names, fresh) if len(x) == len(values)), None)
        if task.module and len(task.module.results) == len(values):
            order = list(task.module.results)
        if order is None:
            what = f"{len(values)} value{'s' * (len(values) > 1)}" if values else "nothing"
            raise Rejected(f"it returns {what}, and must return {', '.join(names)}")
        found = self._inputs | dict(zip(order, values, strict=True))
        for output, argument in ((y, x) for x, y in task.module.updated.items()) if task.module else ():
            found.setdefault(output, found[argument])
        if missing := [name for name in names if name not in found]:
            raise Rejected(f"it does not return `{missing[0]}`")
        return {each.name: self._valid(each, found[each.name]) for each in task.outputs}

    def _valid(self, declared: Declared, value: Any) -> Tensor:
        name, extent = declared.name, declared.extent(self._sizes)
        if not torch.is_tensor(value) and hasattr(value, "__dlpack__"):
            value = torch.from_dlpack(value)
        if not torch.is_tensor(value):
            raise Rejected(f"it returns `{name}` as a {type(value).__name__}, and not as a tensor")
        if value.device != next(iter(self._tensors.values())).device:
            raise Rejected(f"it returns `{name}` on the device {value.device}, and not on that of its inputs")
        wanted = torch_dtype(declared.dtype)
        # PyTorch's indices are int64, whatever the task's are.
        is_wider = not (declared.dtype.is_float or value.is_floating_point()) and value.itemsize >= wanted.itemsize
        if value.dtype != wanted and not is_wider:
            kind = str(value.dtype).removeprefix("torch.")
            raise Rejected(f"it returns `{name}` as {kind}, where the task has {declared.dtype}")
        merges = self._whole.module and self._whole.module.batch and value.numel() == math.prod(extent)
        if not merges and [n for n in value.shape if n != 1] != [n for n in extent if n != 1]:
            raise Rejected(f"it returns `{name}` with the shape {list(value.shape)}, where the task has {list(extent)}")
        return _dense(name, value)


def _dense(name: str, value: Tensor) -> Tensor:
    if value.layout != torch.strided:
        raise Rejected(f"it gives `{name}` as {value.layout}, and the task's tensors are dense")
    return value


def _is_same(one: Tensor, other: Tensor) -> bool:
    return bool(one.data_ptr() == other.data_ptr() and one.dtype == other.dtype and one.is_contiguous())
