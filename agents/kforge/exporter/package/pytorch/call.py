"""A call of a drop-in's kernels, with all that the original module does beside giving values."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..dims import names_in, tidy
from . import gpu
from .custom_op import packed, unpacked
from .export import Export
from .habits import Form, Habit, as_constant, form_of, in_order
from .launcher import Launcher, Tensor
from .route import is_direct

_is_compiling, _is_contiguous = torch.compiler.is_compiling, torch.Tensor.is_contiguous
_facts = operator.attrgetter("ndim", "requires_grad")
_PLAIN = Habit()


class Call:
    def __init__(self, export: Export) -> None:
        self._export, forward, module = export, export.forward, export.interface["module"]
        self._arguments = tuple(map(forward.inputs.index, module["arguments"]))
        # Places among the kernel's inputs, its outputs, or for `_results` the one and then the other.
        inputs, outputs = forward.inputs, export.interface["results"]
        self._updates = tuple((inputs.index(name), outputs.index(new)) for name, new in module["updated"].items())
        self._widened = tuple(  # with the inputs that widen each. None is for always.
            (outputs.index(name), None if by == "always" else tuple(map(inputs.index, by)))
            for name, by in module["widened"].items()
        )
        itself = {new: name for name, new in module["updated"].items()}
        named = (module["aliases"].get(name, name) for name in module["results"])
        self._results = tuple([*inputs, *outputs].index(itself.get(name, name)) for name in named)
        in_turn = self._results == tuple(range(len(inputs), len(inputs) + len(outputs)))
        self._is_plain = in_turn and not self._updates and not self._widened
        self._clamped = tuple(
            (inputs.index(name), forward.dtypes[name], _end(least, forward), _end(greatest, forward))
            for name, (least, greatest) in module["clamped"].items()
        )
        self._ranks = tuple(map(forward.layout.rank, inputs))
        self._usual = dict[Any, Habit]()
        self._find_habit = as_constant(lambda forms, device: tuple(self._needed_habit(forms, device)))

    def results(self, tensors: Sequence[Tensor], sizes: Mapping[str, int]) -> Any:
        """`tensors` are the kernel's inputs, and `sizes` the dimensions that they leave open."""
        for place, dtype, least, greatest in self._clamped:  # the kernels take only the range that was checked
            if self._has_ranks(tensors) and (given := tensors[place]).dtype == dtype:  # or else `run` names the fault
                tensors = [*tensors[:place], given.clamp(least(tensors), greatest(tensors)), *tensors[place + 1 :]]
        try:
            is_usual = not _is_compiling() and all(map(_is_contiguous, tensors))
        except TypeError:  # `run` names the one that is no tensor
            is_usual = False
        if not is_usual:
            return self._as_original(tensors, self._habit(tensors), sizes)
        if (habit := self._usual.get(key := tuple(map(_facts, tensors)))) is None:
            habit = self._habit(tensors)
            if tensors[0].device.type == gpu.KIND:
                self._usual[key] = habit = _PLAIN if habit == _PLAIN else habit
        if habit is _PLAIN and self._is_plain:
            return self._export.run(*tensors, **sizes)
        return self._as_original(tensors, habit, sizes)

    def _has_ranks(self, tensors: Sequence[Tensor]) -> bool:
        pairs = zip(tensors, self._ranks, strict=True)
        return all(isinstance(each, torch.Tensor) and each.ndim >= rank for each, rank in pairs)

    def _habit(self, tensors: Sequence[Tensor]) -> Habit:
        if not all(isinstance(each, torch.Tensor) for each in tensors):
            return _PLAIN
        return Habit(*self._find_habit(tuple(form_of(each) for each in tensors), tensors[0].device))

    def _needed_habit(self, forms: tuple[Form, ...], device: Any) -> Habit:
        """With only that part of the original's which the kernels lack."""
        export, count = self._export, len(forms)
        assert export.habits
        habit, kept = export.habits.of(forms, device), export.kept if any(form[1] for form in forms) else ()
        return Habit(
            orders=habit.orders,
            detached=habit.detached if kept else (),
            spare_inputs=tuple(at for at in habit.spare_inputs if at in kept and at in self._arguments),
            spare_outputs=tuple(at for at in habit.spare_outputs if count + at in kept),
            changed=tuple(at for at in habit.changed if at not in [*dict(self._updates), *export.forward.updated]),
        )

    def _as_original(self, tensors: Sequence[Tensor], habit: Habit, sizes: Mapping[str, int]) -> Any:
        """The results in the original's order and layout, and under autocast in its types."""
        made = list(unpacked(self._export.run(*self._taken(tensors, habit), **sizes)))
        returned = list(made)
        for place in habit.detached:
            made[place] = made[place].detach()
        for place, causes in self._widened if torch.is_autocast_enabled(gpu.KIND) else ():
            if causes is None or any(tensors[each].dtype == torch.float32 for each in causes):
                made[place] = made[place].float()
        for place, output in self._updates:
            tensors[place].copy_(made[output])
        for place, order in habit.orders:
            if len(tensors) + place in self._results:
                made[place] = in_order(made[place], order)
        for place in habit.spare_outputs if torch.is_grad_enabled() and not _is_compiling() else ():
            if made[place] is returned[place] or place in habit.detached:
                made[place] = made[place].clone()
        return packed([[*tensors, *made][place] for place in self._results])

    def _taken(self, tensors: Sequence[Tensor], habit: Habit) -> list[Tensor]:
        """With a copy of each argument that the backward pass reads, and that may be written to before it does."""
        export, taken, copied = self._export, list(tensors), list(habit.spare_inputs) if not _is_compiling() else []
        names, dtypes = export.forward.inputs, export.forward.dtypes
        for place in habit.changed:
            raise RuntimeError(
                f"the original of {export.interface['module']['name']} overwrites its argument {names[place]}, and "
                "its task has no output for that; read the module again with `kforge init --from`"
            )
        for place, _ in self._updates:
            for other, tensor in enumerate(tensors):
                if other != place and _overlap(tensors[place], tensor):
                    raise ValueError(f"{names[place]} is updated in place, and must not overlap {names[other]}")
            copied += [place] if place in export.kept and place not in copied else []
        for place in copied if torch.is_grad_enabled() else ():
            if tensors[place].dtype == dtypes[names[place]]:  # or else autocast copies it
                taken[place] = tensors[place].clone(memory_format=torch.contiguous_format)
        return taken


def _end(formula: str, forward: Launcher) -> Callable[[Sequence[Tensor]], Any]:
    """Its value at the inputs' sizes, as a function that Dynamo can trace. `tidy` lets only arithmetic through."""
    shapes = [forward.spec["tensors"][name]["shape"] for name in forward.inputs]
    places = {axis: (place, at) for place, shape in enumerate(shapes) for at, axis in enumerate(shape)}
    read = [places[name] for name in names_in(formula)]
    value = eval(f"lambda {', '.join(names_in(formula))}: {tidy(formula)}")
    return lambda tensors: value(*[tensors[place].shape[at] for place, at in read])


def _overlap(first: Tensor, second: Tensor) -> bool:
    if first is second or not is_direct((first, second)):
        return first is second
    starts = [each.data_ptr() for each in (first, second)]
    ends = [
        start
        + each.element_size() * (1 + sum((n - 1) * step for n, step in zip(each.shape, each.stride(), strict=True)))
        for start, each in zip(starts, (first, second), strict=True)
    ]
    return bool(first.numel() and second.numel() and max(starts) < min(ends))
