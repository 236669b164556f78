"""Configs that split K only for the rows of a last, thin wave of tiles. The rows divide as in gemm/split_tail.cuh."""

import math
from collections.abc import Iterable, Iterator

from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule, GemmConfig, WgmmaConfig
from kforge.compiler.kernels.gemm.model import Problem
from kforge_toolchain.device import Device

_MOST_WAVES = 8  # beyond that, the last one is too small a part of the whole
_LEAST_STEPS = 8  # of each split, to make up for its partial sums


def configs(plain: Iterable[GemmConfig], problem: Problem, device: Device) -> Iterator[GemmConfig]:
    """From those that split nothing, and could."""
    for config in plain:
        if config.splits > 1 or config.engine is Engine.SKINNY:
            continue
        if isinstance(config, WgmmaConfig) and (config.epilogue is not EpilogueSchedule.DIRECT or config.padded):
            continue
        rows, head, tail = _divided(config, problem, device)
        if rows and tail and head <= _MOST_WAVES * device.multiprocessors:
            splits = min(device.multiprocessors // tail, math.ceil(problem.k / config.tile.k) // _LEAST_STEPS)
            if splits > 1:
                yield config.model_copy(update={"splits": splits, "split_tail": True})


def launches(config: GemmConfig, problem: Problem, device: Device) -> list[tuple[GemmConfig, Problem]]:
    """The head and the tail, as GEMMs of their own."""
    rows = _divided(config, problem, device)[0]
    both = (config.model_copy(update={"splits": 1}), rows), (config, problem.m - rows)
    return [(own, problem._replace(m=m)) for own, m in both if m]


def without_tail(config: GemmConfig) -> GemmConfig:
    """Neither this nor stream-K."""
    plain = {"splits": 1, "split_tail": False, "stream_k": 0}
    return config.model_copy(update=plain) if config.split_tail or config.stream_k else config


def _divided(config: GemmConfig, problem: Problem, device: Device) -> tuple[int, int, int]:
    """The head's rows, and the tiles of the head and of the tail."""
    down, beside, _ = config.cluster if isinstance(config, WgmmaConfig) else (1, 1, 1)
    height, across = config.tile.m * down, math.ceil(problem.n / (config.tile.n * beside)) * beside * down
    tiles = math.ceil(problem.m / height) * across
    lines = tiles // device.multiprocessors * device.multiprocessors // across
    return min(lines * height, problem.m), lines * across, tiles - lines * across
