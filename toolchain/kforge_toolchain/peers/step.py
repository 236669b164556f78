"""A pair as one contender: its two kernels in one graph, against PyTorch's forward and backward pass in another."""

import ast
import ctypes
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

from kforge_toolchain.task import Signature, Sizes, Task, Tensor
from kforge_toolchain.task.backward import Backward
from kforge_toolchain.task.passes import Passes, backward_task, differentiated, forward_task, incoming, outgoing

BACKWARD = " backward"  # ends the name of the source that holds a contender's backward pass
_ALIGNMENT = 256


@dataclass(frozen=True)
class Step:
    """`pair` holds its whole split, so a job can carry it: what is saved, and the backward pass's inputs and text."""

    pair: Task

    @classmethod
    def of(cls, pair: Task, passes: Passes) -> Self:
        return cls(pair.model_copy(update={"backward": passes.as_key(pair)}))

    @property
    def passes(self) -> tuple[Task, Task]:
        split = self._split
        forward = forward_task(self.pair, split.saved or (), split.forward_reference)
        return forward, backward_task(self.pair, forward, split.reference or "", split.inputs)

    @property
    def task(self) -> Task:
        """From the inputs and the outputs' gradients, to the outputs and the inputs' gradients."""
        pair, (forward, backward) = self.pair, self.passes
        reference = _sheltered(forward.reference, pair.inputs, pair)
        reference += _sheltered(backward.reference, pair.outputs, pair)
        tensors = {"inputs": pair.inputs + incoming(pair), "outputs": pair.outputs + outgoing(pair)}
        rest = {"reference": reference, "peer": self._peer, "tolerance": pair.tolerance | backward.tolerance}
        return pair.model_copy(update=tensors | rest | {"backward": None, "module": None})

    def library(self, forward: Any, backward: Any) -> Any:
        """What stands for the library of a kernel for `task`. The saved tensors lie in its workspace."""
        task, passes = self.task, list(zip(map(Signature, self.passes), (forward, backward), strict=True))
        saved = passes[0][0].task.outputs[len(self.pair.outputs) :]

        def offsets(dimensions: Sequence[Any]) -> tuple[Sizes, list[int]]:
            """Of each pass's workspace, of each saved tensor, and of the end."""
            sizes = {name: each.value for name, each in zip(task.dimensions, dimensions, strict=False)}
            parts = [
                *(signature.workspace_size(own, sizes) for signature, own in passes),
                *(t.nbytes(sizes) for t in saved),
            ]
            return sizes, [0, *itertools.accumulate(-(-part // _ALIGNMENT) * _ALIGNMENT for part in parts)]

        def launch(*arguments: Any) -> None:
            sizes, starts = offsets(arguments[len(task.tensors) :])
            workspace, stream = (each.value or 0 for each in arguments[-2:])
            addresses: Mapping[str, int] = {
                **{tensor.name: each.value for tensor, each in zip(task.tensors, arguments, strict=False)},
                **{tensor.name: workspace + start for tensor, start in zip(saved, starts[2:], strict=False)},
            }
            for (signature, own), start in zip(passes, starts, strict=False):
                own.launch(*signature.arguments(addresses, sizes, workspace + start, stream))

        def workspace_bytes(*dimensions: ctypes.c_int) -> int:
            return offsets(dimensions)[1][-1]

        def last_error() -> bytes | None:
            return next(filter(None, [own.kforge_last_error() for _, own in passes]), None)

        return SimpleNamespace(launch=launch, workspace_bytes=workspace_bytes, kforge_last_error=last_error)

    @property
    def _split(self) -> Backward:
        assert self.pair.backward
        return self.pair.backward

    @property
    def _peer(self) -> str | None:
        """Autograd's backward pass of a stated peer. Without one, both passes are derived from the references."""
        pair, wanted = self.pair, self._split.gradients
        if not pair.stated_peer:
            return None
        outputs = ", ".join(tensor.name for tensor in differentiated(pair))
        given, found = (", ".join(tensor.name for tensor in each) for each in (incoming(pair), outgoing(pair)))
        leaves = "".join(f"{name} = {name}.detach().requires_grad_()\n" for name in wanted)
        return (
            f"{leaves}__leaves, __given = [{', '.join(wanted)}], [{given}]\n{pair.stated_peer}import torch as __torch\n"
            f"[{found}] = __torch.autograd.grad([{outputs}], __leaves, __given, materialize_grads=True)\n"
            f"[{outputs}] = [each.detach() for each in [{outputs}]]\n"
        )


def timed_task(task: Task) -> Task:
    """A `Step`'s pair as that step, and any other task as it is."""
    return Step(task).task if task.backward else task


def _sheltered(reference: str, tensors: Sequence[Tensor], pair: Task) -> str:
    """The reference, after which those tensors are as they were before it. No task has a name that starts with `__`."""
    written = _written(reference)
    kept = [tensor.name for tensor in tensors if tensor.name in written]
    copy = "clone" if pair.dialect == "pytorch" else "copy"
    before = "".join(f"__{name} = {name}.{copy}()\n" for name in kept)
    return before + reference + "".join(f"{name} = __{name}\n" for name in kept)


def _written(reference: str) -> set[str]:
    """The names that stand on the left of an assignment, whole or indexed."""
    targets = (node for node in ast.walk(ast.parse(reference)) if isinstance(getattr(node, "ctx", None), ast.Store))
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
