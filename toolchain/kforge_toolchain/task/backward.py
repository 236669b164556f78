"""The backward half of a pair."""

from kforge_toolchain.frozen import Frozen


class Backward(Frozen):
    """`gradients` are the forward pass's inputs that get one. `gradient_name` names each gradient."""

    gradients: tuple[str, ...]


def gradient_name(tensor: str) -> str:
    return f"d{tensor}"
