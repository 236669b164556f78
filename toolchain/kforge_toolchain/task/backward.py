"""The backward half of a pair."""

from kforge_toolchain.frozen import Frozen
from kforge_toolchain.task.dtypes import DType


class Saved(Frozen):
    """A variable of the forward reference, which the forward half writes for the backward half to read."""

    name: str
    shape: tuple[str, ...]
    dtype: DType


class Backward(Frozen):
    """`gradients` are the forward pass's inputs that get one. `gradient_name` names each gradient.

    `inputs` are the forward half's tensors that the backward half takes. Each None is left to kforge.
    """

    gradients: tuple[str, ...]
    saved: tuple[Saved, ...] | None = None
    inputs: tuple[str, ...] | None = None
    reference: str | None = None


def gradient_name(tensor: str) -> str:
    return f"d{tensor}"
