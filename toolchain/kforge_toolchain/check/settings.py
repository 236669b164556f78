"""Chooses how the reference of a shape is worked out: on the host or the card; whole, in parts or for one block."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from kforge_toolchain.backends.base import Backend
from kforge_toolchain.check.case import Setting
from kforge_toolchain.check.cost import reference_cost
from kforge_toolchain.check.parts import find_parts
from kforge_toolchain.check.tiling import Tiling, find_tiling
from kforge_toolchain.errors import MachineError
from kforge_toolchain.process import memory_limit
from kforge_toolchain.task import Sizes, Task

_HOST_ELEMENTS = 1 << 17  # below this NumPy is done before CuPy has launched its kernels
_BLOCK_ELEMENTS = 1 << 24
# Float64 copies, bounds and samples of two cases, for each element of a tensor and of the largest intermediate.
_TENSOR_BYTES, _INTERMEDIATE_BYTES = 96, 80


def choose_setting(backend: Backend, task: Task, folder: Path, sizes: Sizes) -> Setting:
    """Raises `MachineError` where there is room for none."""
    on_host, free = Setting(task, folder, sizes), backend.free_bytes()
    room, needed = free - task.nbytes(sizes), _reference_bytes(task, folder, sizes)
    if room < 0:
        raise MachineError(
            f"the task's tensors take {task.nbytes(sizes) / 2**30:.1f} GiB at {on_host}, and "
            f"{free / 2**30:.1f} GiB are free. Use a smaller shape or a larger card"
        )
    is_large = backend.xp is not np and needed > 2 * _HOST_ELEMENTS * _TENSOR_BYTES
    if is_large and (on_card := _on_card(task, folder, sizes, backend.xp, room)):
        return on_card
    if needed <= 2 * memory_limit():  # the estimate is for the worst case
        return on_host
    if in_parts := _in_parts(on_host, memory_limit()):
        return in_parts
    raise MachineError(
        f"the reference needs about {needed / 2**30:.0f} GiB in float64 at {on_host}, and cannot be worked out in "
        "parts. Use a smaller shape, or a reference with smaller intermediates"
    )


def fits_on_card(task: Task, folder: Path, memory_bytes: int) -> bool:
    """Whether the reference of each timed shape does. On the host it takes far longer."""
    return all(_on_card(task, folder, sizes, np, memory_bytes - task.nbytes(sizes)) for sizes in task.shapes.values())


def _on_card(task: Task, folder: Path, sizes: Sizes, xp: Any, room: int) -> Setting | None:
    """A repeated block costs least. One whose repeats share a sum comes last, as it hides that sum's length."""
    whole = Setting(task, folder, sizes, xp)
    if _reference_bytes(task, folder, sizes) <= room:
        return whole
    sharing = None
    for dimension in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if tiling := fitting_tiling(task, folder, sizes, dimension, room):
            if not tiling.split.passes:
                return dataclasses.replace(whole, tiling=tiling)
            sharing = sharing or dataclasses.replace(whole, tiling=tiling)
    return _in_parts(whole, room) or sharing


def _in_parts(whole: Setting, room: int) -> Setting | None:
    left = room - _tensor_bytes(whole.task, whole.sizes)

    def excess(task: Task, sizes: Sizes) -> float:
        return _intermediate_bytes(task, whole.folder, sizes) - left

    parts = find_parts(whole.task, whole.folder, whole.sizes, excess) if left > 0 else None
    return dataclasses.replace(whole, parts=parts) if parts else None


def fitting_tiling(task: Task, folder: Path, sizes: Sizes, dimension: str, room: int) -> Tiling | None:
    """A tiling of that dimension whose block's reference fits in `room` bytes."""
    tiling = find_tiling(task, folder, sizes, dimension, _BLOCK_ELEMENTS)
    while tiling and _reference_bytes(task, folder, tiling.block(sizes)) > room:
        tiling = dataclasses.replace(tiling, period=tiling.period // 2 | 1) if tiling.period > 3 else None
    return tiling


def _reference_bytes(task: Task, folder: Path, sizes: Sizes) -> float:
    return _tensor_bytes(task, sizes) + _intermediate_bytes(task, folder, sizes)


def _tensor_bytes(task: Task, sizes: Sizes) -> int:
    return _TENSOR_BYTES * sum(tensor.count(sizes) for tensor in task.tensors)


def _intermediate_bytes(task: Task, folder: Path, sizes: Sizes) -> float:
    return _INTERMEDIATE_BYTES * reference_cost(task, folder, sizes).elements
