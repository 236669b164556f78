"""Chooses where the reference of a shape is worked out: on the host, on the card, or for one repeated block."""

from pathlib import Path

import numpy as np

from kforge_toolchain.backends.base import Backend
from kforge_toolchain.check.case import Setting
from kforge_toolchain.check.tiling import find_tiling
from kforge_toolchain.errors import MachineError
from kforge_toolchain.task import Sizes, Task

_HOST_ELEMENTS = 1 << 17  # below this NumPy is done before CuPy has launched its kernels
_BYTES_PER_ELEMENT = 128  # float64 copies, intermediates, bounds and samples, of two cases
BLOCK_ELEMENTS = 1 << 24


def choose_setting(backend: Backend, task: Task, folder: Path, sizes: Sizes) -> Setting:
    elements, room = sum(tensor.count(sizes) for tensor in task.tensors), backend.free_bytes() - task.nbytes(sizes)
    if room < 0:
        raise MachineError(
            f"the task's tensors take {task.nbytes(sizes) / 2**30:.1f} GiB at {Setting(task, folder, sizes)}, and "
            f"{backend.free_bytes() / 2**30:.1f} GiB are free. Use a smaller shape or a larger card"
        )
    if elements <= _HOST_ELEMENTS or backend.xp is np:
        return Setting(task, folder, sizes)
    if elements * _BYTES_PER_ELEMENT <= room:
        return Setting(task, folder, sizes, backend.xp)
    block = min(BLOCK_ELEMENTS, room // (_BYTES_PER_ELEMENT * len(task.tensors)))
    for dimension in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if tiling := find_tiling(task, folder, sizes, dimension, block):
            return Setting(task, folder, sizes, backend.xp, tiling)
    return Setting(task, folder, sizes)
