"""Draws a task's inputs, with NumPy or with CuPy."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kforge_toolchain.task.dims import evaluate
from kforge_toolchain.task.files import read_tensor
from kforge_toolchain.task.model import Sizes, Task, Tensor
from kforge_toolchain.task.reference import ReferenceFailed, scope

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Data:
    """One draw of all inputs.

    A float is `(normal + shift) * gain * scale` before its `from` is applied. `redrawn` inputs take another seed
    than the rest. With `real`, an input that has a file takes it as it stands, where the shape fits.
    """

    seed: int
    name: str = "usual"
    gain: float = 1.0
    shift: float = 0.0
    skewed: bool = False
    real: bool = False
    redrawn: tuple[str, ...] = ()

    @property
    def stressed(self) -> bool:
        return self.gain != 1 or self.shift != 0


def draw_inputs(task: Task, folder: Path, sizes: Sizes, data: Data, xp: Any = np) -> Arrays:
    """Each input in its own type. `folder` is where the task's data files are found."""
    inputs: Arrays = {}
    for tensor in task.inputs:
        values = _draw(tensor, folder, sizes, data, xp)
        if tensor.expression:
            values = _derive(task, tensor, sizes, {**inputs, tensor.name: values}, xp)
        with np.errstate(all="ignore"):
            inputs[tensor.name] = xp.asarray(values).astype(tensor.dtype.numpy, order="C", copy=False)
    return inputs


def widen(values: Any) -> Any:
    """A copy as the reference sees it: float64 or int64."""
    return values.astype(np.int64 if values.dtype.kind in "iub" else np.float64)


def _draw(tensor: Tensor, folder: Path, sizes: Sizes, data: Data, xp: Any) -> Any:
    redrawn = tensor.name in data.redrawn
    seed = zlib.crc32(f"{data.seed} {tensor.name} {redrawn}".encode())
    rng, shape, scale = xp.random.default_rng(seed), tensor.extent(sizes), tensor.scale
    if tensor.file:
        stored = xp.asarray(read_tensor(folder, tensor))
        if data.real and not redrawn and stored.shape == shape:
            return stored
        if tensor.dtype.is_float:
            scale = float(xp.sqrt(xp.mean(widen(stored) ** 2))) or 1.0
    if tensor.dtype.is_float:
        values = rng.standard_normal(size=shape or (1,), dtype=np.float32).reshape(shape)
        values += data.shift
        values *= data.gain * scale
        return values
    assert tensor.range is not None
    low, high = (evaluate(end, sizes) for end in tensor.range)
    even = rng.random(size=shape or (1,)).reshape(shape)
    return xp.floor((even**16 if data.skewed else even) * (high - low)).astype(np.int64) + low


def _derive(task: Task, tensor: Tensor, sizes: Sizes, arrays: Arrays, xp: Any) -> Any:
    assert tensor.expression is not None
    wide = {name: widen(values) for name, values in arrays.items() if name in tensor.expression}
    try:
        with np.errstate(all="ignore"):
            values = xp.asarray(eval(tensor.expression.strip(), scope(task, sizes, wide, xp)))
        return xp.broadcast_to(values, tensor.extent(sizes)).copy()
    except MemoryError:
        raise
    except Exception as error:
        raise ReferenceFailed(f"`from` of input {tensor.name!r}: {type(error).__name__}: {error}") from error
