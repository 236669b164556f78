"""The configs of the float32 implicit GEMM on wgmma, and their time. See conv/wgmma.cuh."""

import itertools
import math
from collections.abc import Iterator

from kforge.compiler.kernels.conv.config import WgmmaConvConfig
from kforge.compiler.kernels.conv.problem import Problem
from kforge.compiler.schedule.work import slowest
from kforge_toolchain.device import Device

_WIDTHS, _DEPTHS = (16, 32, 64, 96, 128), (16, 24, 32)
_BLOCKS = ((4, 1), (3, 1), (2, 2), (3, 2))  # warpgroups of a block, and blocks on a multiprocessor
_MASK_BITS, _MOST_PHASES = 31, 64
_SPARE_REGISTERS = 32
_LEAST_L1 = 32 << 10
_CLOCKS_PER_US = 1700
_LAUNCHES_US = 5.0
# Fitted on an H200
_STEP, _OWN_LOADS, _TENSOR_SHARE, _LOADS = 500, 2.0, 0.58, 3.7
_EPILOGUE, _INSTRUCTION, _STORE = 240, 0.62, 9.4


def configs(problem: Problem, device: Device) -> Iterator[WgmmaConvConfig]:
    if problem.op == "conv_weight" or problem.channels_last or problem.operand_bytes != (4, 4):
        return
    if sum(axis.taps for axis in problem.window) > _MASK_BITS or math.prod(problem.phases) > _MOST_PHASES:
        return
    padded = (size + axis.reach + abs(axis.before) for size, axis in zip(problem.image, problem.window, strict=True))
    if problem.inputs * math.prod(padded) >> 31:  # a tap's offset has 32 bits
        return
    for n, k, (warpgroups, blocks) in itertools.product(_WIDTHS, _DEPTHS, _BLOCKS):
        registers = n // 2 + (32 if n > 96 else n // 2) + k * (2 + (not problem.in_tf32)) // 2 + _SPARE_REGISTERS
        step = (2 - problem.in_tf32) * n * k * 4 + 256
        room = (device.shared_bytes_per_block - _LEAST_L1) // blocks - warpgroups * 256 * problem.phases[2] * (n + 4)
        stages = min(room // step, 8 if n <= 32 else 6)
        if registers <= 512 // (warpgroups * blocks) and stages >= 3 and n < max(2 * problem.outputs, 17):
            yield WgmmaConvConfig(tile=(64 * warpgroups, n, k), stages=stages, blocks=blocks)


def _steps(config: WgmmaConvConfig, problem: Problem) -> int:
    """Of all phases."""
    taps = (
        [sum((tap * axis.dilation - phase) % phases == 0 for tap in range(axis.taps)) for phase in range(phases)]
        for axis, phases in zip(problem.window, problem.phases, strict=True)
    )
    return sum(max(math.ceil(problem.inputs * math.prod(x) / config.tile[2]), 1) for x in itertools.product(*taps))


def microseconds(config: WgmmaConvConfig, problem: Problem, device: Device) -> float:
    (m, n, k), steps = config.tile, _steps(config, problem)
    pixels = math.prod(math.ceil(size / own) for size, own in zip(problem.pixels, problem.phases, strict=True))
    slices, at_once = problem.groups * math.ceil(problem.outputs / n), device.multiprocessors * config.blocks
    tiles = math.ceil(problem.batch * pixels / m / max(at_once // slices, 1)) * math.ceil(slices / at_once)

    # In clocks. A warpgroup's own work in a step comes in turn, and the others' hides only in part behind it.
    warpgroups, tensor = m // 64 * config.blocks, (1 if problem.in_tf32 else 3) * k * n / 16
    step = _STEP + _OWN_LOADS * k + tensor + warpgroups * (_TENSOR_SHARE * tensor + _LOADS * k)
    epilogue = _EPILOGUE + warpgroups * n * (_INSTRUCTION * problem.epilogue_instructions + _STORE)
    main = tiles * (steps * step + math.prod(problem.phases) * epilogue) / _CLOCKS_PER_US
    return slowest(main, problem.bytes / device.bytes_per_us) + _LAUNCHES_US
