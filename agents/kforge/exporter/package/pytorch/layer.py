"""The drop-in as the `forward` of an original, which is what Hugging Face's `kernels` swaps."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .drop_in import DropIn
from .sharing import HOOKS

LEFT_OUT = object()
_KEY = "_kforge_layer"


def forward(
    kind: type[DropIn], original: Any, names: Sequence[str], arguments: Sequence[Any], named: Mapping[str, Any]
) -> Any:
    """It reads the original's tensors and modes at each call, and compares the two again after any other change.

    `names` are those of the `arguments`, which go by name if any is left out, lest a later one take its place.
    """
    held = original.__dict__.get(_KEY)
    if held is None or type(held.drop_in) is not kind or held.is_outdated():
        held = _hold(kind, original)
    if any(each is LEFT_OUT for each in arguments):
        arguments, named = (), {**dict(zip(names, arguments, strict=False)), **named}
    return held.drop_in.call_with(original, arguments, {name: x for name, x in named.items() if x is not LEFT_OUT})


class _Held:
    """A drop-in, with the submodules that it was compared against."""

    def __init__(self, drop_in: DropIn, original: Any) -> None:
        self.drop_in = drop_in
        self._parts = tuple((part, tuple(part._modules.items())) for part in original.modules())

    def is_outdated(self) -> bool:
        for part, children in self._parts:
            if len(part._modules) != len(children):
                return True
            for name, child in children:
                if part._modules.get(name) is not child or (child is not None and _has_hooks(child)):
                    return True
        return any(getattr(part, name) != value for _, part, name, value in self.drop_in._constants)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the original is compared afresh."""
        return type(None), ()


def _has_hooks(part: Any) -> bool:
    return bool(part._forward_pre_hooks or part._forward_hooks or part._backward_pre_hooks or part._backward_hooks)


@torch.compiler.disable(reason="call the model once before compiling it, so that its layers can be compared")  # type: ignore[untyped-decorator]
def _hold(kind: type[DropIn], original: Any) -> _Held:
    original.__dict__.pop(_KEY, None)
    with _as_written(original):
        original.__dict__[_KEY] = held = _Held(kind.sharing(original), original)
    return held


@contextlib.contextmanager
def _as_written(original: Any) -> Iterator[None]:
    """Without the swaps of `kernels`, and without the original's own hooks, which still run around the layer."""
    swapped = [part for part in original.modules() if part is original or "_kernel_repo" in vars(part)]
    taken = [(part, {"forward": vars(part).pop("forward")}) for part in swapped if "forward" in vars(part)]
    taken.append((original, {name: vars(original)[name] for name in HOOKS}))
    vars(original).update({name: {} for name in HOOKS})
    try:
        yield
    finally:
        for part, attributes in taken:
            vars(part).update(attributes)
