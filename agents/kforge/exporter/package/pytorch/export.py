"""An export as PyTorch sees it: its ops, and the function that calls them."""

import json
import numbers
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from . import gpu
from .custom_op import cast, cast_under_autocast, define, packed, unpacked
from .gradients import Gradients, refuse_gradients, second_derivative
from .habits import Habits
from .launcher import Launcher, Tensor
from .route import is_direct

_REAL, _WHOLE = (int, float, numbers.Real, torch.SymFloat), (int, torch.SymInt)


class Export:
    """`package` is the folder with interface.json. `backward_op` is None unless the export is a pair's.

    `kept` are the tensors that its backward pass reads, as places among the inputs and then the outputs.
    """

    def __init__(self, package: Path, launcher: Callable[..., Launcher] = Launcher) -> None:
        self.interface = interface = json.loads((package / "interface.json").read_text(encoding="utf-8"))
        self.package = package.absolute()
        folder, name, batch = package.absolute().parent.parent, interface["name"], interface["batch"]
        self.forward = forward = launcher(folder, interface["forward"], batch)
        self._count, self._results = len(forward.inputs), interface["results"]
        self._places = [[*forward.inputs, *forward.made].index(each) for each in self._results]
        self.habits = Habits(interface["module"], forward, self._results) if interface["module"] else None
        self.kept: Sequence[int] = ()
        self.backward: Launcher | None = None
        self.faithful_peer: dict[tuple[int, ...], bool] = {}  # by sizes, as far as `sharing` has found out
        # torch.compile keeps code on disk under an op's name. The overload tells this export from an earlier one.
        self._library, overload = torch.library.Library(f"kforge_{name}", "FRAGMENT"), interface["overload"]
        self.op, self.backward_op, self._with_autograd = define(self._library, f"run.{overload}", forward), None, None
        cast_under_autocast(self._library, self.op, forward)
        if described := interface["backward"]:
            self.backward = backward = launcher(folder, described, batch)
            self.backward_op = define(self._library, f"backward.{overload}", backward)
            refuse_gradients(self._library, self.backward_op, backward, second_derivative(name))
            gradients = Gradients(
                name, forward, backward, self.backward_op, described["gradients"], len(self._results), self.habits
            )
            self.kept = gradients.kept
            gradients.register(self._library, self.op)
            self._with_autograd = gradients.direct()
        else:
            reason = (
                f"{name} was exported without a backward pass. Call it under torch.no_grad(), or make its task with "
                "`kforge init --backward`"
            )
            refuse_gradients(self._library, self.op, forward, reason)

    def run(self, /, *tensors: Tensor, **named: Any) -> Any:
        """Takes the task's inputs, in order or by name, and scalars by name. Gives the one output, or a tuple."""
        forward = self.forward
        if named or len(tensors) != self._count or forward.open:
            tensors, named = self._bind(tensors, named)
        if not is_direct(tensors):
            return self._dispatch(tensors, named)
        given = cast(forward, tensors) if torch.is_autocast_enabled(gpu.KIND) else tensors
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*given):
            return self._with_autograd(*given, named) if self._with_autograd else self._dispatch(given, named)
        return self._pick(given, forward.launch(forward.plan(given, named), given, named))

    def _dispatch(self, tensors: Sequence[Tensor], named: dict[str, Any]) -> Any:
        for name, tensor in zip(self.forward.inputs, tensors, strict=True):
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"{name} must be a tensor, and is a {type(tensor).__name__}")
        return self._pick(tensors, unpacked(self.op(*tensors, **named)))

    def _pick(self, tensors: Sequence[Tensor], made: Sequence[Tensor]) -> Any:
        if len(self._places) == 1 and made:
            return made[0]
        return packed([[*tensors, *made][place] for place in self._places])

    def _bind(self, tensors: tuple[Tensor, ...], named: dict[str, Any]) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        forward = self.forward
        given = bind(forward.inputs, tensors, named, [*forward.open, *forward.scalars])
        for name in forward.open:
            if name not in given:
                raise TypeError(f"the size of {name} does not follow from the inputs; pass {name}=...")
        for name in forward.scalars:
            if name in given and not isinstance(given[name], _REAL):
                raise TypeError(f"{name} must be a number on the host, and is a {type(given[name]).__name__}")
        sizes = {name: _size(given[name]) for name in forward.open}
        scalars = {name: given[name] for name in forward.scalars if name in given}
        return tuple(given[name] for name in forward.inputs), {**sizes, **scalars}


def bind(
    names: Sequence[str], values: Sequence[Any], named: dict[str, Any], more: Sequence[str] = ()
) -> dict[str, Any]:
    """A call's arguments by name. It must give all of `names`, and may give `more` by keyword."""
    if len(values) > len(names):
        raise TypeError(f"the inputs are {', '.join(names)}, and {len(values)} were given")
    given = dict(zip(names, values, strict=False))
    for name, value in named.items():
        if name not in names and name not in more:
            raise TypeError(f"unknown argument {name!r}; choose from {', '.join([*names, *more])}")
        if name in given:
            raise TypeError(f"{name} is given twice")
        given[name] = value
    for name in names:
        if name not in given:
            raise TypeError(f"the input {name} is missing")
    return given


def _size(value: Any) -> Any:
    return value if isinstance(value, _WHOLE) else operator.index(value)
