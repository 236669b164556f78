"""Launches a winner's kernels on CPU tensors, through the emulator."""

import functools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from kforge.exporter.package.pytorch.launcher import Launcher, Plan, Tensor
from kforge_toolchain.backends.cpu import emulator
from kforge_toolchain.device import Device
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature, Task

_turn = threading.Lock()  # all libraries share one runtime


class EmulatedLauncher(Launcher):
    """`kernels` has each task and source, by the name of its library."""

    def __init__(
        self, kernels: Mapping[str, tuple[Task, Source]], device: Device, folder: Path, *described: Any
    ) -> None:
        super().__init__(folder, *described)
        (self._task, self._source), self._device = kernels[self.spec["name"]], device

    @functools.cached_property
    def _loaded(self) -> emulator.Emulator:
        built = emulator.build_emulated(self._source, Signature(self._task).header, self._device)
        return emulator.Emulator(built.library, self._device)

    def prepare(self, device: Any) -> None:
        _ = self._loaded

    def plan(self, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> Plan:
        shapes = {name: tensor.shape for name, tensor in zip(self.inputs, tensors, strict=True)}
        dimensions = self.layout.measure(shapes, numbers)
        outputs = tuple((self.layout.extent(name, dimensions), self.dtypes[name]) for name in self.made)
        return Plan(0, dimensions, tuple(self.layout.flat(dimensions).values()), outputs, None, 0)

    def launch(self, plan: Plan, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> list[Tensor]:
        signature, sizes = Signature(self._task), self.layout.flat(plan.dimensions)
        taken = [_guarded(each.shape, each.dtype).copy_(each.detach()) for each in tensors]
        made = [_guarded(shape, dtype) for shape, dtype in plan.outputs]
        addresses = {name: x.data_ptr() for name, x in zip((*self.inputs, *self.made), (*taken, *made), strict=True)}
        with _turn:
            loaded = self._loaded
            workspace = emulator.GuardedBuffer(signature.workspace_size(loaded.library, sizes), at_end=True)
            loaded.capture(signature.arguments(addresses, sizes, workspace.address, loaded.stream)).replay(0)
        return [each.clone() for each in made]


def _guarded(shape: Sequence[int], dtype: Any) -> Tensor:
    memory = emulator.GuardedBuffer(torch.Size(shape).numel() * dtype.itemsize, at_end=True)
    return torch.from_numpy(memory.bytes).view(dtype).view(shape)
