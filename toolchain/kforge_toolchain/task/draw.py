"""Draws a task's inputs, with NumPy or with CuPy."""

import contextlib
import dataclasses
import math
import random
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kforge_toolchain.task.dims import evaluate
from kforge_toolchain.task.dtypes import DType
from kforge_toolchain.task.files import Stored, fill_limit, read_stored
from kforge_toolchain.task.model import Sizes, Task, Tensor
from kforge_toolchain.task.reference import ReferenceFailed, contained, explain, scope

Arrays = dict[str, Any]
Derive = Callable[[Task, Tensor, Sizes, Arrays, Any], Any]

_DEFAULT_HIGH = 1 << 16  # of the draw that an integer's `from` sees, where it has no range
_SAMPLE = 1 << 20  # about how many of a file's integers are drawn from
_PLACES = 7  # of each long axis, in sparse data. It is odd, so no half of the axis has half of them.


@dataclass(frozen=True)
class Data:
    """One draw of all inputs.

    A float is `(normal + shift) * gain * scale` before its `from` is applied. `redrawn` inputs take another seed
    than the rest. With `real`, an input that has a file takes it as it stands, where its shape and range fit.
    `ignored` is the share of entries that hold their input's `ignore_index`.

    The rest change floats, also before `from`. `negated` inputs take the opposite shift, and with `parted` so does the
    second of an input's `packed_parts`. `tied` values take seven levels, zero among them. `rising` ones grow along each
    long axis, and `sparse` ones are zero but for a few places of each. `spoiled` names an input, and the NaN or
    infinity that one of its elements gets. With a `period`, the normal values repeat after that many, which is quicker.
    """

    seed: int
    name: str = "usual"
    gain: float = 1.0
    shift: float = 0.0
    skewed: bool = False
    real: bool = False
    redrawn: tuple[str, ...] = ()
    ignored: float = 0.0
    negated: tuple[str, ...] = ()
    parted: bool = False
    tied: bool = False
    rising: bool = False
    sparse: bool = False
    spoiled: tuple[str, float] | None = None
    period: int | None = None

    @property
    def stressed(self) -> bool:
        return self.gain != 1 or self.shift != 0

    @property
    def repeats_values(self) -> bool:
        return self.tied or self.sparse


def draw_inputs(
    task: Task, folder: Path, sizes: Sizes, data: Data, xp: Any = np, derive: Derive = lambda *_: None
) -> Arrays:
    """Each input in its own type, in memory of its own. `folder` is where the task's data files are found.

    `derive` may work out an input's `from` in a way of its own.
    """
    inputs: Arrays = {}
    clean = dataclasses.replace(data, spoiled=None) if data.spoiled else None
    for tensor in task.inputs:
        redrawn = tensor.name in data.redrawn
        seed = zlib.crc32(f"{data.seed} {tensor.name} {redrawn}".encode())
        stored = read_stored(folder, tensor) if tensor.file else None
        if stored and data.real and not redrawn and file_fits(task, tensor, stored, sizes):
            inputs[tensor.name] = xp.asarray(stored.values.copy())
            continue
        with np.errstate(all="ignore"):
            rng = xp.random.default_rng(seed)
            if tensor.dtype.is_float:
                count = tensor.count(sizes)
                values = rng.standard_normal(size=min(count, data.period or count), dtype=np.float32)
                values = xp.resize(values, count) if values.size < count else values
                values = _floats(tensor, sizes, values, (stored.rms or 1.0) if stored else tensor.scale, data, xp)
            elif tensor.dtype is DType.BOOL:
                values = _mask(tensor.extent(sizes), data, rng, xp)
            else:
                even = rng.random(size=tensor.count(sizes))
                values = _integers(task, tensor, stored, sizes, even**16 if data.skewed else even, xp)
            values = values.reshape(tensor.extent(sizes))
            if tensor.expression:
                # An index that is made from a NaN would be invalid.
                indexes = clean and not tensor.dtype.is_float
                earlier = draw_inputs(task, folder, sizes, clean, xp, derive) if clean and indexes else inputs
                arrays = {**earlier, tensor.name: values}
                if (values := derive(task, tensor, sizes, arrays, xp)) is None:
                    values = _derive(task, tensor, sizes, arrays, seed, xp)
            if data.ignored and tensor.ignore_index is not None:
                chosen = rng.random(size=tensor.count(sizes)).reshape(values.shape) < data.ignored
                values = xp.where(chosen, tensor.ignore_index, values)
            inputs[tensor.name] = values.astype(tensor.dtype.numpy, order="C", copy=False)
    return inputs


def widen(values: Any) -> Any:
    """A copy as the reference sees it: float64, int64 or bool."""
    return values.astype({"b": np.bool_, "i": np.int64, "u": np.int64}.get(values.dtype.kind, np.float64))


def file_fits(task: Task, tensor: Tensor, stored: Stored, sizes: Sizes) -> bool:
    """Whether a file's values are a valid input at these sizes."""
    if stored.values.shape != tensor.extent(sizes):
        return False
    if tensor.range:
        return evaluate(tensor.range[0], sizes) <= stored.least and stored.most < evaluate(tensor.range[1], sizes)
    return (
        tensor.dtype.is_float or tensor.dtype is DType.BOOL or stored.most < _index_bound(task, tensor, stored, sizes)
    )


def masks_of(task: Task, folder: Path, sizes: Sizes) -> list[Tensor]:
    """The inputs whose files fit these sizes, and have an additive mask's fills. No random draw has those."""
    files = ((each, read_stored(folder, each)) for each in task.inputs if each.file and each.dtype.is_float)
    return [x for x, stored in files if stored.least <= fill_limit(x.dtype) and file_fits(task, x, stored, sizes)]


def packed_parts(tensor: Tensor) -> tuple[int, int] | None:
    """An axis such as `3` or `3 * D`, along which it may hold queries, keys and values; and how many parts that is."""
    for axis, formula in enumerate(tensor.shape):
        factors = formula.replace(" ", "").split("*")
        if all(re.fullmatch(r"\w+", each) for each in factors) and (counts := {"2", "3", "4"}.intersection(factors)):
            return axis, int(max(counts))
    return None


def _floats(tensor: Tensor, sizes: Sizes, normal: Any, scale: float, data: Data, xp: Any) -> Any:
    """Turns a flat array of normal values into this kind of data."""
    values, extent, scale = normal, tensor.extent(sizes), scale * data.gain
    if data.tied:  # with a power of two, sums and products are exact, and so tie in any precision
        values, scale = xp.clip(xp.rint(values * 2), -3, 3) / 2, 2.0 ** round(math.log2(scale))
    values += -data.shift if tensor.name in data.negated else data.shift
    if data.parted and (parts := packed_parts(tensor)):
        axis, count = parts
        values.reshape(math.prod(extent[:axis]), count, -1)[:, 1] -= 2 * data.shift
    values *= scale
    long = [axis for axis, size in enumerate(extent) if size > 2 * _PLACES]
    for axis in long if data.rising or data.sparse else ():
        size = extent[axis]
        if data.rising:
            weights = 2 ** ((xp.arange(size) * (3 / size) - 2.5) / max(len(long) / 2, 1))
        else:  # the same places in every axis of this length, so that products meet
            weights = xp.zeros(size)
            inner = random.Random(f"{data.seed} {size}").sample(range(1, size - 1), _PLACES - 2)
            weights[xp.asarray([0, *inner, size - 1])] = 1
        table = values.reshape(-1, size, math.prod(extent[axis + 1 :]))
        table *= weights.astype(np.float32)[:, None]
    if data.repeats_values:
        values += 0.0  # no negative zeros, which some sorts take for smaller
    if data.spoiled and data.spoiled[0] == tensor.name:
        values[random.Random(data.seed).randrange(values.size)] = data.spoiled[1]
    return values


def _mask(extent: tuple[int, ...], data: Data, rng: Any, xp: Any) -> Any:
    """Each element is true by chance. Skewed rows are padded ones: true up to a length, which may be none or all."""
    if not data.skewed:
        return rng.random(size=math.prod(extent)) < 0.5
    *rows, width = extent or (1,)
    lengths = (1.5 * rng.random(size=math.prod(rows)) - 0.25) * width
    return xp.arange(width) < lengths[:, None]


def _index_bound(task: Task, tensor: Tensor, stored: Stored, sizes: Sizes) -> int:
    """Integers from a file, with no range, may be indices along any axis that is long enough where they are timed."""
    timed = task.timed_with(tensor, stored.values.shape)
    axes = {axis for each in task.tensors for axis in each.shape}
    indexed = [axis for axis in axes if all(stored.most < evaluate(axis, shape) for shape in timed)]
    return min([max(int(stored.most), 0) + 1, *(evaluate(axis, sizes) for axis in indexed)])


def _integers(task: Task, tensor: Tensor, stored: Stored | None, sizes: Sizes, unit: Any, xp: Any) -> Any:
    """Turns numbers in [0, 1) into valid values."""

    def below(high: int) -> Any:
        return xp.minimum(unit * float(high), math.nextafter(high, 0)).astype(np.uint64).astype(np.int64)

    if tensor.range:
        low, high = (evaluate(end, sizes) for end in tensor.range)
    elif stored:
        sample = xp.asarray(stored.values.reshape(-1)[:: stored.values.size // _SAMPLE | 1].astype(np.int64))
        values, bound = sample[below(sample.size)], _index_bound(task, tensor, stored, sizes)
        return values if stored.most < bound else xp.where(values < bound, values, values % bound)
    else:
        low, high = 0, min(tensor.dtype.span[1], _DEFAULT_HIGH)
    return below(high - low) + low


def _derive(task: Task, tensor: Tensor, sizes: Sizes, arrays: Arrays, seed: int, xp: Any) -> Any:
    assert tensor.expression is not None
    text = tensor.expression.strip()
    names = scope(task, sizes, dict.fromkeys(arrays), xp)
    names.update({name: widen(values) for name, values in arrays.items() if name in text})
    try:
        with contained(), _seeded(seed, xp) if "random" in text else contextlib.nullcontext():
            values = xp.asarray(eval(text, names))
        if values.dtype.kind not in "biuf":
            raise TypeError(f"it gives {values.dtype}, and must give real numbers")
        extent = tensor.extent(sizes)
        if values.ndim > len(extent) or any(
            a not in (1, b) for a, b in zip(values.shape[::-1], extent[::-1], strict=False)
        ):
            raise ValueError(f"it gives the shape {list(values.shape)}, and must give {list(extent)}")
        wide = np.float64 if tensor.dtype.is_float else np.bool_ if tensor.dtype is DType.BOOL else np.int64
        return xp.broadcast_to(values, extent).astype(wide, order="C")
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise ReferenceFailed(
            f"`from` of input {tensor.name!r}: {explain(error, names)}", tensor=tensor.name
        ) from error


@contextlib.contextmanager
def _seeded(seed: int, xp: Any) -> Iterator[None]:
    """Makes calls such as `np.random.permutation` follow the draw's seed."""
    state = np.random.get_state()
    xp.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)
