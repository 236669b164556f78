"""The PyTorch module that a task was read from."""

from typing import Final, Literal

from kforge_toolchain.frozen import Frozen

ALWAYS: Final = "always"
Widened = dict[str, tuple[str, ...] | Literal["always"]]


class Module(Frozen):
    """What a drop-in for the module needs to know. It has no say in what is right.

    `arguments` are the task's inputs that `forward` takes, in its order, and `results` the outputs that it returns.
    `parameters` and `buffers` map each other input to its key in the `state_dict`.
    `batch` is the dimension that stands for all leading axes of the arguments, if the module treats those alike.
    `tied` maps each further key of the `state_dict` that holds one of those tensors to that input.
    `widened` has the results that are float32 under autocast: always, or when one of the inputs named is.
    """

    name: str
    arguments: tuple[str, ...]
    results: tuple[str, ...]
    parameters: dict[str, str]
    buffers: dict[str, str]
    batch: str | None = None
    tied: dict[str, str] = {}
    widened: Widened = {}
