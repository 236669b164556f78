"""The FLOPs of a reference's GEMMs, less the tiles that a mask empties."""

import dataclasses
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from kforge_toolchain.check.case import Setting
from kforge_toolchain.check.observe import PRODUCTS, Observer, Operation, evaluate, is_array, module_of
from kforge_toolchain.check.parts import Parts
from kforge_toolchain.check.rounding import terms
from kforge_toolchain.task import Sizes
from kforge_toolchain.task.draw import Arrays, Data

_TILE = 16  # a tensor core's. Zeros that come by chance, as after a ReLU, never fill one.
_Extent = tuple[int, ...]


class _Gemm(NamedTuple):
    """`filled` has, by their sorted shapes, the share of its operands' tiles that hold anything."""

    flops: float
    result: _Extent
    filled: dict[_Extent, float]


def flops_of(setting: Setting) -> float:
    """It runs the reference on one draw."""
    tiling, cuts = setting.tiling, [split.dimension for split, _ in setting.parts.cuts]
    whole = dataclasses.replace(setting, sizes=tiling.block(setting.sizes), tiling=None) if tiling else setting
    needed, dense = Counter[int](), Counter[int]()
    for gemms in _runs(whole):
        # Scores that a mask empties are no more computed than they are multiplied.
        least = dict(sorted((each for gemm in gemms for each in gemm.filled.items()), reverse=True))
        for number, gemm in enumerate(gemms):
            share = min(least.get(gemm.result, 1), *gemm.filled.values())
            needed.update({number: round(gemm.flops * share)})
            dense.update({number: round(gemm.flops)})
    totals = _dense(setting, cuts) if cuts else list(dense.values())
    repeats = setting.sizes[tiling.dimension] / tiling.period if tiling else 1
    return repeats * sum(total * (needed[number] / dense[number]) for number, total in enumerate(totals) if total)


def _dense(setting: Setting, dimensions: Sequence[str]) -> list[float]:
    """Of each GEMM, which grows with a dimension in proportion or not at all. Parts repeat the latter kind."""

    def at(**lengths: int) -> list[float]:
        sizes = {**setting.sizes, **dict.fromkeys(dimensions, 1), **lengths}
        return [gemm.flops for gemm in _runs(dataclasses.replace(setting, sizes=sizes, parts=Parts()))[0]]

    totals = least = at()
    for name in dimensions:
        grows = map(operator.gt, at(**{name: 2}), least)
        totals = [total * setting.sizes[name] ** more for total, more in zip(totals, grows, strict=False)]
    return totals


def _runs(setting: Setting) -> list[list[_Gemm]]:
    runs: list[list[_Gemm]] = []

    def run(sizes: Sizes, inputs: Arrays, observer: Observer) -> Arrays:
        runs.append([])
        return evaluate(setting.task, sizes, inputs, setting.xp, observer)

    def count(operation: Operation) -> Any:
        result, operands = operation(), list(filter(is_array, operation.operands))
        if operation.name in PRODUCTS and len(operands) == 2:
            flops = 2 * result.size * float(setting.xp.asarray(terms(operation, result, setting.xp)).mean())
            runs[-1].append(_Gemm(flops, _sorted(result), {_sorted(each): _filled(each) for each in operands}))
        return result

    setting.outputs(run, setting.draw(Data(0)), count)
    return runs


def _sorted(values: Any) -> _Extent:
    return tuple(sorted(size for size in values.shape if size > 1))


def _filled(values: Any) -> float:
    """Ragged edges are left out."""
    if values.ndim < 2 or min(values.shape[-2:]) < _TILE:
        return 1
    rows, columns = (size // _TILE for size in values.shape[-2:])
    marks = values[..., : rows * _TILE, : columns * _TILE] != 0
    tiles = marks.reshape(-1, _TILE, columns, _TILE).any(axis=3).any(axis=1)
    return int(module_of(tiles).count_nonzero(tiles)) / int(tiles.size)
