"""The PyTorch module that a task was read from."""

from typing import Any, Final, Literal

from pydantic import Field

from kforge_toolchain.frozen import Frozen

ALWAYS: Final = "always"
Widened = dict[str, tuple[str, ...] | Literal["always"]]
Mode = Literal["train", "eval"]


def _optional(default: Any) -> Any:
    """Left out of the JSON where it has its default, since a stored bench knows its tasks by a digest of that text."""
    return Field(default=default, exclude_if=lambda value: value == default)


class Unused(Frozen):
    """An entry of the `state_dict` that `forward` does not read. `dtype` is PyTorch's name for its type."""

    shape: tuple[int, ...]
    dtype: str
    parameter: bool = False


class Module(Frozen):
    """What a drop-in for the module needs to know. It has no say in what is right.

    `arguments` are the task's inputs that `forward` takes, in its order, and `results` the outputs that it returns.
    `signature` has a pattern for each parameter of `forward`, in order, unless those are just `arguments`. `returns` is
    the pattern of its result, unless that is one tensor or a flat tuple of several.
    `declared` lists those parameters as Python, where some are not plain ones: `x, *, mask, **kwargs`.
    `parameters` and `buffers` map each other input to its key in the `state_dict`.
    `batch` is the dimension that stands for all leading axes of the arguments, if the module treats those alike.
    `tied` maps each further key of the `state_dict` that holds one of those tensors to that input.
    `widened` has the results that are float32 under autocast: always, or when one of the inputs named is.
    `modes` has each submodule that computes something else in its other mode, by its path, with the mode that it was
    read in. The module's own path is empty. It is None where that is not known.
    `non_persistent` are the buffers that the `state_dict` leaves out. Their key is their path in the module.
    `frozen` are the parameters that required no gradient.
    `updated` maps each argument or buffer that `forward` overwrites to the output that holds its new values. As a
    result, that output stands for the argument itself.
    `aliases` maps each result that is the very tensor of an argument or of an earlier result to that.
    `clamped` has the arguments of integers whose values beyond these two ends, which are formulas, act as the ends do.
    `fixed` has the dimensions that the constructor may have worked numbers out from, with the size that it was given.
    `unused` has the other keys of the `state_dict`.
    `obstacle` says why no drop-in can stand for the module.
    """

    name: str
    arguments: tuple[str, ...]
    results: tuple[str, ...]
    parameters: dict[str, str]
    buffers: dict[str, str]
    batch: str | None = None
    tied: dict[str, str] = {}
    widened: Widened = {}
    modes: dict[str, Mode] | None = _optional(None)
    signature: dict[str, str] = _optional({})
    declared: str | None = _optional(None)
    returns: str | None = _optional(None)
    non_persistent: tuple[str, ...] = _optional(())
    frozen: tuple[str, ...] = _optional(())
    updated: dict[str, str] = _optional({})
    aliases: dict[str, str] = _optional({})
    clamped: dict[str, tuple[str, str]] = _optional({})
    fixed: dict[str, int] = _optional({})
    unused: dict[str, Unused] = _optional({})
    obstacle: str | None = _optional(None)
