"""The module that takes the place of the one that the task was read from."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch

from .call import Call
from .export import Export, bind
from .holder import Holder, part_of
from .settings import settings_of
from .sharing import Comparison, vet
from .signature import Signature


class DropIn(Holder):
    """Its parameters and buffers have the original's names. They start as noise: load the original's `state_dict`.

    A non-persistent buffer, which that leaves out, starts with the values that were read.
    Keywords give other sizes than the task's first shape has. Without a `dtype` each tensor has the kernel's type.
    """

    _export: ClassVar[Export]
    # Of the original that it shares with: plain attributes and parameters, each with its key, owner, name and value.
    _constants: tuple[tuple[str, Any, str, Any], ...] = ()
    _shared: tuple[tuple[str, Any, str, Any], ...] = ()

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
        cls._call, cls._signature = Call(cls._export), Signature(module)

    def __init__(self, *, device: Any = None, dtype: Any = None, **sizes: int) -> None:
        super().__init__()
        forward, module = self._export.forward, self._export.interface["module"]
        sizes = module["sizes"] | bind((), (), sizes, [name for name in module["sizes"] if name != module["batch"]])
        if module["numbers"] and (other := [name for name in sizes if sizes[name] != module["sizes"][name]]):
            kind, numbers = type(self).__name__, ", ".join(map(str, module["numbers"]))
            raise ValueError(
                f"{kind} was read at {other[0]}={module['sizes'][other[0]]}, and its constructor may have worked "
                f"{numbers} out from that. Make the original at the size you want, and give it to {kind}.sharing, "
                "which holds the two against each other"
            )
        self._open = {name: sizes[name] for name in forward.open}
        dimensions = sizes | ({forward.layout.batch: [sizes[forward.layout.batch]]} if forward.layout.batch else {})
        for name, key in (module["parameters"] | module["buffers"]).items():
            shape, own = forward.layout.extent(name, dimensions), forward.dtypes[name]
            if name in module["non_persistent"]:
                stored = np.load(self._export.package / "buffers" / f"{name}.npy")
                # A table that was read in float32 beside 16-bit tensors holds angles, which must not be rounded.
                kept = own if own == torch.float32 or not own.is_floating_point else dtype or own
                values = torch.tensor(stored, device=device, dtype=kept)
            elif own.is_floating_point:
                values = module["scales"][name] * torch.randn(shape, device=device, dtype=dtype or own)
            else:
                values = torch.zeros(shape, device=device, dtype=own)
            if name in module["parameters"]:
                values = torch.nn.Parameter(values, requires_grad=name in module["trained"])
            for each in (key, *(other for other, tied in module["tied"].items() if tied == name)):
                self._hold(each, values, persistent=name not in module["non_persistent"])
        for key, unused in module["unused"].items():
            own = getattr(torch, unused["dtype"])
            values = torch.zeros(
                unused["shape"], device=device, dtype=dtype if dtype and own.is_floating_point else own
            )
            self._hold(key, torch.nn.Parameter(values, own.is_floating_point) if unused["parameter"] else values)
        modes = {path: mode == "train" for path, mode in module["modes"].items()}
        self.train(modes.get("", not modes or any(modes.values())))
        self._keep_to(modes)

    @classmethod
    def sharing(cls, original: Any) -> Self:
        """A drop-in that holds the original's own parameters and buffers, so an optimizer of those stays valid.

        It runs the original in float64 on other tensors, and raises `ValueError` unless the task computes the same.
        """
        made, tensors = cls.__new__(cls), vet(cls._export, original)
        Holder.__init__(made)
        modes = (comparison := Comparison(cls._export, original, tensors)).modes()
        stored = original.state_dict()
        for key, tensor in tensors.items():
            made._hold(key, tensor, persistent=key in stored)
        made.train(original.training)
        made._keep_to(modes)
        parts = dict(original.named_modules(remove_duplicate=False))
        for path, part in made.named_modules():
            part._settings = settings_of(parts[path])
        made._constants = tuple(comparison.settings())
        places = ((key, *key.rpartition(".")[::2]) for key in cls._export.interface["module"]["parameters"].values())
        made._shared = tuple((key, parts[at], name, parts[at]._parameters.get(name)) for key, at, name in places)
        return made

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares nothing with the original."""
        return {**super().__getstate__(), "_constants": (), "_shared": ()}

    def forward(self, /, *arguments: Any, **named: Any) -> Any:
        return self.call_with(self, arguments, named)

    def call_with(self, holder: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """With the tensors and the modes of `holder`, which is this or the original that it shares with."""
        if named or len(arguments) != self._count or not self._signature.is_plain:
            arguments = self._signature.tensors(arguments, named)
        for path, training in self._modes:
            if part_of(holder, path).training != training:
                raise RuntimeError(self._wrong_mode(path, training))
        for key, part, name, value in self._constants:
            if getattr(part, name) != value:
                raise RuntimeError(self._outdated(key))
        for key, part, name, value in self._shared:
            now = part._parameters.get(name)
            if now is not value and now is not part_of(holder, key.split(".")[:-1])._parameters.get(name):
                raise RuntimeError(self._outdated(key))
        tensors = []
        for place, path, leaf in self._sources:
            if place is not None:
                tensors.append(arguments[place])
                continue
            # Module.__getattr__ is slow. It is still needed for a buffer, and where a wrapper has replaced a parameter.
            owner = holder
            for name in path:
                owner = owner._modules[name]
            tensors.append(owner._parameters[leaf] if leaf in owner._parameters else getattr(owner, leaf))
        return self._signature.returned(self._call.results(tensors, self._open))

    def _keep_to(self, modes: dict[str, bool]) -> None:
        """`modes` has the `training` of each submodule that computes something else in its other mode."""
        self._modes = tuple((tuple(filter(None, path.split("."))), training) for path, training in modes.items())
        for path, training in self._modes:
            self._made_part(path).training = training

    def _outdated(self, key: str) -> str:
        return (
            f"`{key}` of the original has been set since `sharing`, and the kernels would go on with the old one. "
            f"Give the original to {type(self).__name__}.sharing again, which holds the two against each other"
        )

    def _wrong_mode(self, path: Sequence[str], training: bool) -> str:
        read, other = ("training", "evaluation") if training else ("evaluation", "training")
        part = f"`{'.'.join(path)}` of {type(self).__name__}" if path else type(self).__name__
        return (
            f"{part} is in {other} mode, and the kernels compute its {read} mode, which differs, as with dropout or "
            f"batch norm. Call .{'train' if training else 'eval'}() on it, or use the original module for this call"
        )
