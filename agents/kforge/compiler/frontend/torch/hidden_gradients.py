"""Finds what changes a module's gradient and leaves no mark in its graph. No trial would cover all values."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kforge.compiler.frontend.torch.capture import Program, is_aten, operands_of
from kforge.compiler.frontend.torch.effects import fake_tensors
from kforge.compiler.frontend.torch.errors import blaming
from kforge.compiler.frontend.torch.example import Example
from kforge_toolchain.dialect.wide import Tensor
from kforge_toolchain.errors import InputError


def refuse_hidden_gradients(example: Example, program: Program) -> None:
    for given in map(operands_of, filter(is_aten, program.steps)):
        if given.get("sparse") or given.get("sparse_grad"):
            raise InputError("it asks for a sparse gradient, and a task's tensors are dense; take that option out")
    with blaming("its `forward`", example.path), fake_tensors(example) as tensors, torch.enable_grad():
        for each in example.tensors:
            tensors[each.name] = tensors[each.name].requires_grad_(each.learns).clone()
        with _Watch() as watch:
            results = example.run(tensors)
    causes = [*_functions(results), *watch.hooks, *["torch.no_grad"] * any(map(watch.is_cut, results))]
    if causes:
        raise InputError(
            f"{causes[0]} may change its gradient, and cannot be read. Write that part with plain operators, of which "
            "`detach` can be read; or leave --backward out, and write the `reference` under `backward` yourself"
        )


def _functions(results: list[Tensor]) -> Iterator[str]:
    seen, waiting = set(), [each.grad_fn for each in results]
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
            if isinstance(step, torch.autograd.function.BackwardCFunction):
                name = type(step).__name__.removesuffix("Backward")
                yield "a backward hook" if name == "BackwardHookFunction" else f"the autograd.Function `{name}`"


class _Watch(TorchFunctionMode):  # type: ignore[misc]
    """Follows the floats that were computed from a value whose gradient was stopped, and the memory they went into."""

    def __init__(self) -> None:
        super().__init__()
        self.hooks: list[str] = []
        self._cut: dict[int, Tensor] = {}
        self._overwritten: list[Tensor] = []

    def is_cut(self, tensor: Tensor) -> bool:
        return id(tensor) in self._cut or any(torch._C._is_alias_of(tensor, each) for each in self._overwritten)

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        versions = [each._version for each in operands]
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name == "register_hook":
            self.hooks.append("a gradient hook")
        stops = not torch.is_grad_enabled() and name != "detach" and any(each.requires_grad for each in operands)
        if (stops or any(map(self.is_cut, operands))) and not (name.endswith("_like") or name.startswith("new_")):
            written = (each for each, version in zip(operands, versions, strict=True) if each._version != version)
            self._overwritten += [each for each in written if each.is_floating_point()]
            self._cut |= {id(x): x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_floating_point()}
        return result
