"""Configs that share the K steps of a last, partly filled wave among all blocks, as in gemm/stream_k.cuh."""

import math
from collections.abc import Iterable, Iterator

from kforge.compiler.kernels.gemm import model, wgmma_model
from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule, GemmConfig, WgmmaConfig
from kforge.compiler.kernels.gemm.model import Problem
from kforge_toolchain.device import Device

_FULL = 0.93  # of the multiprocessors' time. Tiles that fill more leave too little to gain.
_LEAST_STEPS = 8  # of a block's share
_START_US, _SECOND_STAGE_US, _PIECES_TRAFFIC = 3.0, 3.0, 1.3  # estimates; the last is over the pieces' bytes


def configs(plain: Iterable[GemmConfig], problem: Problem, device: Device) -> Iterator[GemmConfig]:
    """From those that split nothing. Clusters of over two blocks leave multiprocessors unused, and are left out."""
    for config in (each for each in plain if each.splits == 1 and each.engine in (Engine.MMA, Engine.WGMMA)):
        if isinstance(config, WgmmaConfig):
            if config.epilogue is EpilogueSchedule.CLUSTER_SPLIT_K or config.padded or math.prod(config.cluster) > 2:
                continue
            if config.ping_pong:
                continue
            blocks = wgmma_model.occupancy(config, problem)
        else:
            blocks = model.occupancy(config, device)
        tiles, wave = _tiles(config, problem), blocks * device.multiprocessors
        steps = tiles % wave * math.ceil(problem.k / config.tile.k)
        if _filled(tiles, device) < _FULL and steps >= _LEAST_STEPS * wave:
            yield config.model_copy(update={"stream_k": blocks})


def microseconds(config: GemmConfig, in_waves_us: float, problem: Problem, device: Device) -> float:
    """From the estimate without stream-K."""
    tiles, wave = _tiles(config, problem), config.stream_k * device.multiprocessors
    pieces = (wave + tiles % wave) * config.tile.m * config.tile.n * 4
    operands = sum(
        _loaded(size, side, tiles % wave, problem, device)
        for size, side in zip((problem.m, problem.n), config.tile[:2], strict=True)
    )
    least = (
        operands + problem.m * problem.n * (problem.epilogue_reads + problem.epilogue_writes)
    ) / device.bytes_per_us
    shared = max((in_waves_us - _START_US) * _filled(tiles, device), least)
    return _START_US + shared + _SECOND_STAGE_US + _PIECES_TRAFFIC * pieces / device.bytes_per_us


def _loaded(size: int, side: int, tail: int, problem: Problem, device: Device) -> int:
    """An operand's bytes from DRAM. The tail's tiles are at different steps, so they share only what L2 holds whole."""
    line = problem.k * problem.element_bytes
    return line * (size if size * line <= device.l2_bytes else max(size, tail * side))


def _tiles(config: GemmConfig, problem: Problem) -> int:
    down, across, _ = config.cluster if isinstance(config, WgmmaConfig) else (1, 1, 1)
    return (
        math.ceil(problem.m / (config.tile.m * down)) * down * math.ceil(problem.n / (config.tile.n * across)) * across
    )


def _filled(tiles: int, device: Device) -> float:
    return tiles / device.multiprocessors / math.ceil(tiles / device.multiprocessors)
