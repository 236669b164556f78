"""One kernel as a function of PyTorch's tensors. It knows nothing of autograd or of the dispatcher."""

import json
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..library import Busy, Copies, Library
from . import gpu
from .layout import Dimensions, Layout

Tensor = Any

_ALIGNMENT = 256
_MOST_PLANS = 1024
# A call's host time counts, and `map` runs these with no Python in between.
_facts = operator.attrgetter("shape", "dtype", "device")
_address, _is_contiguous = torch.Tensor.data_ptr, torch.Tensor.is_contiguous


@dataclass(frozen=True, slots=True)
class Plan:
    """All of a call that follows from its tensors' shapes, types and device. An empty batch has no `library`."""

    device: int
    dimensions: Dimensions
    sizes: tuple[int, ...]
    outputs: tuple[tuple[Any, ...], ...]
    library: Library | None
    workspace_bytes: int


class Launcher:
    """`kernel` is an entry of interface.json. A call's `numbers` are scalars and the dimensions in `open`, by name."""

    def __init__(self, folder: Path, kernel: Mapping[str, Any], batch: Mapping[str, Any] | None) -> None:
        path = folder / kernel["spec"]
        self.spec = spec = json.loads(path.read_text(encoding="utf-8"))
        self.inputs: list[str] = spec["inputs"]
        self.made = [name for name in spec["outputs"] if name not in self.inputs]
        self.updated = [place for place, name in enumerate(self.inputs) if name in spec["outputs"]]
        self.open: list[str] = kernel["open"]
        self.scalars: dict[str, float] = spec["scalars"]
        self.dtypes = {name: getattr(torch, tensor["dtype"]) for name, tensor in spec["tensors"].items()}
        self.layout = Layout(spec, batch)
        self._takes_empty = bool(batch and batch["empty"])
        self._defaults = tuple(self.scalars.values())
        self._copies = Copies(path.parent.parent, spec, gpu.capability)
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def prepare(self, device: Any) -> None:
        """Builds and tests the library now, and not at the first call."""
        with gpu.using(index := gpu.index_of(device)):
            self._copies.on(index)

    def plan(self, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> Plan:
        key: Any = tuple(map(_facts, tensors))
        if self.open:
            key = key, repr([numbers[name] for name in self.open])
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._work_out(dict(zip(self.inputs, tensors, strict=True)), numbers)
        return plan

    def launch(self, plan: Plan, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> list[Tensor]:
        """The tensors in `made`. It enqueues on the current stream, and keeps nothing.

        PyTorch lends freed memory again only to the same stream, or within the same graph, so the workspace and the
        copies may go when this returns.
        """
        stream = gpu.stream_if_current(plan.device)
        if stream is None:
            with gpu.using(plan.device):
                return self.launch(plan, tensors, numbers)
        if plan.library is None:
            return [gpu.empty(*output).zero_() for output in plan.outputs]
        taken, addresses, made = tensors, list(map(_address, tensors)), []
        if math.gcd(*addresses) % _ALIGNMENT or not all(map(_is_contiguous, tensors)):
            taken = list(map(_fit, tensors))
            addresses = list(map(_address, taken))
        for output in plan.outputs:
            tensor = gpu.empty(*output)
            made.append(tensor)
            addresses.append(tensor.data_ptr())
        scalars = [numbers.get(*scalar) for scalar in self.scalars.items()] if numbers else self._defaults
        count, address = plan.workspace_bytes, 0
        if count:
            workspace = gpu.empty((count,), (1,), torch.uint8)
            address = workspace.data_ptr()
        try:
            plan.library.run(*addresses, *plan.sizes, *scalars, address, count, stream)
        except Busy:
            self._copies.run(plan.device, *addresses, *plan.sizes, *scalars, address, count, stream)
        for place in self.updated:
            if taken[place] is not tensors[place]:
                tensors[place].copy_(taken[place])
            torch.autograd.graph.increment_version(tensors[place])
        return made

    def dimensions(self, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> Dimensions:
        """Also of tensors that hold no data."""
        shapes = {name: tensor.shape for name, tensor in zip(self.inputs, tensors, strict=True)}
        return self.layout.read_off(shapes, numbers)

    def _work_out(self, tensors: Mapping[str, Tensor], numbers: Mapping[str, Any]) -> Plan:
        device = self._device_of(tensors)
        dimensions = self.layout.measure({name: tensor.shape for name, tensor in tensors.items()}, numbers)
        sizes = tuple(self.layout.flat(dimensions).values())
        outputs = tuple(_dense(self.layout.extent(name, dimensions), self.dtypes[name]) for name in self.made)
        if 0 in sizes:
            if not self._takes_empty:
                raise ValueError(f"{self.layout.batch} must not be empty, as not every output has a row for each")
            return Plan(device, dimensions, sizes, outputs, None, 0)
        with gpu.using(device):
            library = self._copies.on(device)
            return Plan(device, dimensions, sizes, outputs, library, library.workspace_bytes(sizes))

    def _device_of(self, tensors: Mapping[str, Tensor]) -> int:
        """The one GPU of these tensors, each of which must have the kernel's type."""
        devices = {tensor.device for tensor in tensors.values()}
        if len(devices) > 1 or next(iter(devices)).type != gpu.KIND:
            places = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
            raise ValueError(f"all tensors must be on one GPU, and they are: {places}")
        for name, tensor in tensors.items():
            if tensor.dtype != (wanted := self.dtypes[name]):
                may_cast = tensor.dtype == torch.float32 and wanted.is_floating_point
                remedy = f"; convert it, or call under torch.autocast('{gpu.KIND}', dtype={wanted})" * may_cast
                raise TypeError(f"{name} must be {wanted}, and is {tensor.dtype}{remedy}")
        return gpu.index_of(devices.pop())


def _dense(shape: Sequence[int], dtype: Any) -> tuple[Any, ...]:
    """The arguments of `gpu.empty`, with the strides that `torch.empty` gives."""
    spans = [max(size, 1) for size in shape]
    return tuple(shape), tuple(math.prod(spans[axis + 1 :]) for axis in range(len(shape))), dtype


def _fit(tensor: Tensor) -> Tensor:
    """The tensor, or a copy where the kernel cannot take it as it lies."""
    if tensor.is_contiguous() and not tensor.data_ptr() % _ALIGNMENT:
        return tensor
    return gpu.empty(*_dense(tensor.shape, tensor.dtype)).copy_(tensor.detach())
