"""The backward pass of a pair."""

from pydantic import Field

from kforge_toolchain.frozen import Frozen
from kforge_toolchain.task.dtypes import DType


class Saved(Frozen):
    """A variable of the forward reference, which the forward pass writes for the backward pass to read."""

    name: str
    shape: tuple[str, ...]
    dtype: DType


class Backward(Frozen):
    """`gradients` are the forward pass's inputs that get one. `gradient_name` names each gradient.

    `constant` are the outputs that take none, such as running statistics.

    `inputs` are the forward pass's tensors that the backward pass takes. Each None is left to kforge.

    With `in_forward`, the forward pass makes the gradients of its one loss and saves them, so that the backward pass
    only scales them. Once such a pair is split, `forward_reference` is the reference that does so.

    `max_mib` bounds the step's memory beyond its inputs, where kforge chooses what to save.
    """

    gradients: tuple[str, ...]
    saved: tuple[Saved, ...] | None = None
    inputs: tuple[str, ...] | None = None
    reference: str | None = None
    constant: tuple[str, ...] = Field(default=(), exclude_if=lambda value: not value)  # so stored digests stay
    max_mib: float | None = None
    in_forward: bool = False
    forward_reference: str | None = None


def gradient_name(tensor: str) -> str:
    return f"d{tensor}"
