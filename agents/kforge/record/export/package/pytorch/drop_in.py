"""The module that takes the place of the one that the task was read from."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch

from . import gpu
from .custom_op import packed, unpacked
from .export import Export, bind
from .launcher import Tensor


class DropIn(torch.nn.Module):  # type: ignore[misc]
    """Its parameters and buffers have the original's names. They start as noise: load the original's `state_dict`.

    Keywords give other sizes than the task's first shape has. Without a `dtype` each tensor has the kernel's type.
    """

    _export: ClassVar[Export]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        forward, module = cls._export.forward, cls._export.interface["module"]
        keys = {name: key.split(".") for name, key in (module["parameters"] | module["buffers"]).items()}
        cls._arguments = module["arguments"]
        cls._open = {name: module["sizes"][name] for name in forward.open}
        cls._count = len(cls._arguments)
        # For each of the kernel's inputs: its place among the arguments, or else its submodules' names and its own.
        cls._sources = tuple(
            (None, tuple(keys[name][:-1]), keys[name][-1]) if name in keys else (cls._arguments.index(name), (), "")
            for name in forward.inputs
        )
        # For each result: its place among the kernel's, and those of the inputs that widen it. None is for always.
        causes = [module["widened"].get(name, ()) for name in module["results"]]
        places = [cls._export.interface["results"].index(name) for name in module["results"]]
        cls._results = tuple(
            (place, None if by == "always" else tuple(map(forward.inputs.index, by)))
            for place, by in zip(places, causes, strict=True)
        )
        cls._is_plain = places == sorted(places) and not any(causes)

    def __init__(self, *, device: Any = None, dtype: Any = None, **sizes: int) -> None:
        super().__init__()
        forward, module = self._export.forward, self._export.interface["module"]
        sizes = module["sizes"] | bind((), (), sizes, [name for name in module["sizes"] if name != module["batch"]])
        self._open = {name: sizes[name] for name in forward.open}
        dimensions = sizes | ({forward.layout.batch: [sizes[forward.layout.batch]]} if forward.layout.batch else {})
        for name, key in (module["parameters"] | module["buffers"]).items():
            shape, own = forward.layout.extent(name, dimensions), forward.dtypes[name]
            if own.is_floating_point:
                values = module["scales"][name] * torch.randn(shape, device=device, dtype=dtype or own)
            else:
                values = torch.zeros(shape, device=device, dtype=own)
            if name in module["parameters"]:
                values = torch.nn.Parameter(values, requires_grad=name in module["trained"])
            for each in (key, *(other for other, tied in module["tied"].items() if tied == name)):
                self._hold(each, values)

    @classmethod
    def sharing(cls, original: Any) -> Self:
        """A drop-in that holds the original's own parameters and buffers, so an optimizer of those stays valid."""
        made, module = cls.__new__(cls), cls._export.interface["module"]
        torch.nn.Module.__init__(made)
        tensors = dict(original.named_parameters(remove_duplicate=False))
        tensors |= original.named_buffers(remove_duplicate=False)
        keys, kind = module["parameters"] | module["buffers"], type(original).__name__
        if missing := [key for key in keys.values() if key not in tensors]:
            raise ValueError(f"this {kind} has no {missing[0]}, which {cls.__name__} needs")
        for key, name in module["tied"].items():
            if tensors.get(key) is not tensors[keys[name]]:
                raise ValueError(f"this {kind} does not tie {key} to {keys[name]}, as {cls.__name__} does")
        stored = original.state_dict()
        for key, tensor in tensors.items():
            made._hold(key, tensor, persistent=key in stored)
        return made.train(original.training)  # type: ignore[no-any-return]

    def forward(self, /, *arguments: Tensor, **named: Tensor) -> Any:
        if named or len(arguments) != self._count:
            given = bind(self._arguments, arguments, named)
            arguments = tuple(given[name] for name in self._arguments)
        tensors = []
        for place, path, leaf in self._sources:
            if place is not None:
                tensors.append(arguments[place])
                continue
            # Module.__getattr__ is slow. It is still needed for a buffer, and where a wrapper has replaced a parameter.
            owner = self
            for name in path:
                owner = owner._modules[name]
            tensors.append(owner._parameters[leaf] if leaf in owner._parameters else getattr(owner, leaf))
        results = self._export.run(*tensors, **self._open)
        return results if self._is_plain else self._as_original(tensors, unpacked(results))

    def _as_original(self, tensors: Sequence[Tensor], made: Sequence[Tensor]) -> Any:
        """The results in the original's order, and under autocast in its types."""
        casts, found = torch.is_autocast_enabled(gpu.KIND), []
        for place, causes in self._results:
            is_wide = casts and (causes is None or any(tensors[each].dtype == torch.float32 for each in causes))
            found.append(made[place].float() if is_wide else made[place])
        return packed(found)

    def _hold(self, key: str, tensor: Tensor, persistent: bool = True) -> None:
        owner, (*path, leaf) = self, key.split(".")
        for name in path:
            if name not in owner._modules:
                owner.add_module(name, torch.nn.Module())
            owner = owner._modules[name]
        if isinstance(tensor, torch.nn.Parameter):
            owner.register_parameter(leaf, tensor)
        else:
            owner.register_buffer(leaf, tensor, persistent)
