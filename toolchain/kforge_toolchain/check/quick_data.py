"""Inputs for a sanitizer, which looks at addresses and not at results. They are drawn on the host, so floats repeat."""

import dataclasses

import numpy as np

from kforge_toolchain.check.case import Setting
from kforge_toolchain.check.tiling import Tiling, find_tiling
from kforge_toolchain.task.draw import Arrays, Data
from kforge_toolchain.task.reference import ReferenceFailed

_PERIOD = 1_000_003


def draw_quickly(setting: Setting, seed: int) -> Arrays:
    data = Data(seed, real=True, period=_PERIOD)
    if not (tiling := _tiling(setting)):
        return setting.draw(data)
    try:
        inputs = dataclasses.replace(setting, tiling=tiling).draw(data)
    except ReferenceFailed:  # the block's length need not meet the task's constraints
        return setting.draw(data)
    repeats = np.arange(setting.sizes[tiling.dimension]) % tiling.period
    for tensor in filter(tiling.splits, setting.task.inputs):
        inputs[tensor.name] = inputs[tensor.name].take(repeats, tensor.shape.index(tiling.dimension))
    return inputs


def _tiling(setting: Setting) -> Tiling | None:
    """For large inputs that are worked out from others in float64, as saved tensors are. Indices never repeat."""
    task, sizes = setting.task, setting.sizes
    derived = [tensor for tensor in task.inputs if tensor.expression and tensor.count(sizes) > 4 * _PERIOD]
    if not derived or not all(tensor.dtype.is_float for tensor in task.inputs):
        return None
    largest = max(derived, key=lambda tensor: tensor.count(sizes))
    found = (find_tiling(task, setting.folder, sizes, axis, _PERIOD) for axis in largest.shape if axis in sizes)
    return next(filter(None, found), None)
