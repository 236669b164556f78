"""Configs that run a float32 GEMM on wgmma: in TF32 (gemm/k_major.cuh), or from bfloat16 slices (gemm/sliced.cuh).

Either is as long as some 16-bit GEMM, whose configs and cost it takes.
"""

from collections.abc import Iterator

from kforge.compiler.kernels.gemm import wgmma_model
from kforge.compiler.kernels.gemm.config import Float32, GemmConfig, WgmmaConfig
from kforge.compiler.kernels.gemm.model import Problem
from kforge_toolchain.device import Device

_LENGTHS = {Float32.IN_TF32: 2, Float32.SLICED: 6}  # times K
_LARGEST_SLICED = 128, 192  # since a tile's sums are held twice
_PROMOTING = 1.05  # the tensor cores wait while FADDs take over their sums
_LAUNCH_US, _SLICING_BYTES, _TRANSPOSING_BYTES = 2.0, 4 + 3 * 2, 4 + 4


def configs(form: Float32, problem: Problem, device: Device) -> Iterator[GemmConfig]:
    if device.capability != 90 or not problem.aligned or (form is Float32.IN_TF32 and problem.k % 8):
        return
    rows, columns = _LARGEST_SLICED
    for config in wgmma_model.configs(_in_16_bits(form, problem), device):
        if form is Float32.IN_TF32 or (config.tile.m <= rows and config.tile.n <= columns):
            yield config.model_copy(update={"float32": form})


def microseconds(config: WgmmaConfig, problem: Problem, left_k_major: bool, device: Device) -> float:
    assert config.float32
    copied, each = [problem.m, problem.n], _SLICING_BYTES
    if config.float32 is Float32.IN_TF32:
        copied, each = [problem.m] * (not left_k_major) + [problem.n] * (not problem.right_k_major), _TRANSPOSING_BYTES
    copying = sum(_LAUNCH_US + size * problem.k * each / device.bytes_per_us for size in copied)
    share = _PROMOTING if config.float32 is Float32.SLICED else 1
    return copying + share * wgmma_model.microseconds(config, _in_16_bits(config.float32, problem), device)


def form_of(config: GemmConfig) -> Float32 | None:
    return config.float32 if isinstance(config, WgmmaConfig) else None


def _in_16_bits(form: Float32, problem: Problem) -> Problem:
    k_major = problem.right_k_major or form is Float32.IN_TF32
    return problem._replace(k=_LENGTHS[form] * problem.k, element_bytes=2, right_k_major=k_major)
