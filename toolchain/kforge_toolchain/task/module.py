"""The PyTorch module that a task was read from."""

from kforge_toolchain.frozen import Frozen


class Module(Frozen):
    """What a drop-in for the module needs to know. It has no say in what is right.

    `arguments` are the task's inputs that `forward` takes, in its order, and `results` the outputs that it returns.
    `parameters` and `buffers` map each other input to its key in the `state_dict`.
    `batch` is the dimension that stands for all leading axes of the arguments, if the module treats those alike.
    """

    name: str
    arguments: tuple[str, ...]
    results: tuple[str, ...]
    parameters: dict[str, str]
    buffers: dict[str, str]
    batch: str | None = None
