"""Configs that run a float32 GEMM on wgmma, as the six products of bfloat16 slices in gemm/sliced.cuh."""

from collections.abc import Iterator

from kforge.compiler.kernels.gemm import wgmma_model
from kforge.compiler.kernels.gemm.config import GemmConfig, WgmmaConfig
from kforge.compiler.kernels.gemm.model import Problem
from kforge_toolchain.device import Device

_PRODUCTS, _MOST_ROWS, _MOST_COLUMNS = 6, 128, 192  # a tile's sums are held twice
_LAUNCHES_US, _BYTES = 4.0, 4 + 4 * 2  # of the slicing: for both operands, and for each element


def configs(problem: Problem, device: Device) -> Iterator[GemmConfig]:
    if device.capability == 90 and problem.aligned:
        for config in wgmma_model.configs(_inner(problem), device):
            if config.tile.m <= _MOST_ROWS and config.tile.n <= _MOST_COLUMNS:
                yield config.model_copy(update={"sliced": True})


def microseconds(config: WgmmaConfig, problem: Problem, device: Device) -> float:
    slicing = _LAUNCHES_US + (problem.m + problem.n) * problem.k * _BYTES / device.bytes_per_us
    return slicing + wgmma_model.microseconds(config, _inner(problem), device)


def is_sliced(config: GemmConfig) -> bool:
    return isinstance(config, WgmmaConfig) and config.sliced


def _inner(problem: Problem) -> Problem:
    return problem._replace(k=_PRODUCTS * -(-problem.k // 64) * 64, element_bytes=2)
