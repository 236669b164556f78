"""A drop-in's submodules. They hold its tensors under the original's keys, and are never called."""

import numbers
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch

from .launcher import Tensor
from .settings import is_plain


def part_of(module: Any, path: Sequence[str]) -> Any:
    for name in path:
        module = module._modules[name]
    return module


class Holder(torch.nn.Module):  # type: ignore[misc]
    """It refuses another submodule in the place of one of its own, since the kernels would not run that.

    It likewise refuses another value for one of the original's `_settings`, and any number where those are not known.
    """

    _settings: dict[str, Any] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_other(name, value)
        self._refuse_setting(name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: Any) -> None:
        self._refuse_other(name, module)
        super().add_module(name, module)

    def _refuse_other(self, name: str, value: Any) -> None:
        if isinstance(own := vars(self).get("_modules", {}).get(name), Part) and value is not own:
            raise TypeError(
                f"`{name}` of a drop-in cannot be replaced, as its kernels would go on computing the old one"
            )

    def _refuse_setting(self, name: str, value: Any) -> None:
        if self._settings is None:
            is_other = isinstance(value, numbers.Number) and name != "training" and not name.startswith("_")
        else:
            is_other = name in self._settings and name not in self._modules
            is_other = is_other and not (is_plain(value) and value == self._settings[name])
        if is_other:
            raise TypeError(
                f"`{name}` of a drop-in cannot be set, as its kernels would go on with the value that was read. Read "
                "the module again with the new one, or keep one that changes in a buffer"
            )

    def _made_part(self, path: Sequence[str]) -> Self:
        owner = self
        for name in path:
            if name not in owner._modules:
                owner.add_module(name, Part().train(owner.training))
            owner = owner._modules[name]
        return owner

    def _hold(self, key: str, tensor: Tensor, persistent: bool = True) -> None:
        *path, leaf = key.split(".")
        if isinstance(tensor, torch.nn.Parameter):
            self._made_part(path).register_parameter(leaf, tensor)
        else:
            self._made_part(path).register_buffer(leaf, tensor, persistent)


class Part(Holder):
    def _refuse_hook(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a drop-in never calls its submodules, so this hook would not run; put it on the drop-in itself"
        )

    register_forward_hook = register_forward_pre_hook = _refuse_hook
    register_backward_hook = register_full_backward_hook = register_full_backward_pre_hook = _refuse_hook
