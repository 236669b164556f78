"""The configs of the implicit GEMMs, and their time. Its constants are estimates, from the GEMM's on mma.sync."""

import itertools
import math
from collections.abc import Iterator

from kforge.compiler.kernels.conv.config import ImplicitConfig
from kforge.compiler.kernels.conv.problem import Problem
from kforge.compiler.schedule.work import slowest
from kforge_toolchain.device import Device

# M, N and the warps along them, by the bytes of an operand.
_TILES = {
    2: ((128, 16, 4, 1), (128, 32, 4, 1), (128, 64, 2, 2), (256, 64, 4, 1), (128, 128, 2, 2)),
    4: ((128, 16, 4, 1), (128, 32, 4, 1), (128, 64, 2, 2), (128, 128, 2, 4)),
}
_GRADIENT_TILES = {
    2: ((64, 64, 2, 2), (64, 128, 2, 2), (64, 256, 1, 4), (128, 128, 2, 2)),
    4: ((32, 64, 1, 4), (32, 128, 1, 4), (64, 64, 2, 2), (64, 128, 1, 4)),
}
_MASK_BITS = 63
_ROW_BYTES = 24  # of shared memory, for each pixel of a tile
_FLOPS_PER_US = 6e6  # of a multiprocessor's tensor cores, where the card has not been measured
_PEAK_SHARE, _TF32_SHARE = {2: 0.66, 4: 0.11}, 0.3
_EDGE = {2: 12, 4: 16}  # the overhead of a tile is this over its side
_ISSUES_PER_US = 128 * 1700 * 0.8
_STEP_US, _LATENCY_US, _TILE_US, _LAUNCH_US = 0.03, 0.6, 1.5, 2.0


def configs(problem: Problem, element_bytes: int, device: Device) -> Iterator[ImplicitConfig]:
    """`element_bytes` is that of the type that the tensor cores take."""
    is_gradient = problem.op == "conv_weight"
    if not is_gradient and sum(_phase_taps(problem)) > _MASK_BITS:
        return
    can_gather = not (is_gradient or problem.channels_last) and problem.operand_bytes[0] == 4 and problem.inputs >= 8
    depths = (32,) if is_gradient else (16, 32) if element_bytes == 4 else (32, 64)
    tiles = (_GRADIENT_TILES if is_gradient else _TILES)[element_bytes]
    for (m, n, *warps), k, stages, gather in itertools.product(tiles, depths, (3, 4), {False, can_gather}):
        config = ImplicitConfig(tile=(m, n, k), warps=warps, stages=stages, gather=gather)
        if _shared_bytes(config, element_bytes) <= device.shared_bytes_per_block and m * k <= 128 * 64:
            counts = {
                max(1, waves * device.multiprocessors // _tiles(config, problem, element_bytes))
                for waves in (1, 2, 3, 4, 6)
            }
            yield from (config.model_copy(update={"splits": n}) for n in (sorted(counts) if is_gradient else [1]))


def with_spare_registers(config: ImplicitConfig, is_gradient: bool) -> ImplicitConfig:
    """At most 64 sums a thread, of 16-bit operands. With more, adding outside the tensor cores spills."""
    m, n = (64, 128) if is_gradient else (128, 64)
    smaller = config.model_copy(update={"tile": (m, n, config.tile[2]), "warps": (2, 2)})
    return smaller if config.area > smaller.area else config


def _phase_taps(problem: Problem) -> list[int]:
    pairs = zip(problem.window, problem.phases, strict=True)
    return [math.ceil(axis.taps * math.gcd(phases, axis.dilation) / phases) for axis, phases in pairs]


def _shared_bytes(config: ImplicitConfig, element_bytes: int) -> int:
    m, n, k = config.tile
    return max(config.stages * (m + n) * k * element_bytes, (m + 4) * (n + 8) * 4) + m * _ROW_BYTES


def _channels(config: ImplicitConfig, problem: Problem, element_bytes: int) -> int:
    unit = config.tile[2] if config.gather else 16 // element_bytes
    return math.ceil(problem.inputs / unit) * unit


def _tiles(config: ImplicitConfig, problem: Problem, element_bytes: int) -> int:
    m, n, _ = config.tile
    if problem.op == "conv_weight":
        columns = _channels(config, problem, element_bytes) * problem.taps
        return problem.groups * math.ceil(problem.outputs / m) * math.ceil(columns / n)
    pixels = math.prod(math.ceil(size / own) for size, own in zip(problem.pixels, problem.phases, strict=True))
    rows = math.ceil(problem.batch * pixels / m) * math.prod(problem.phases)
    return problem.groups * rows * math.ceil(problem.outputs / n)


def microseconds(config: ImplicitConfig, problem: Problem, element_bytes: int, device: Device) -> float:
    (m, n, k), count = config.tile, device.multiprocessors
    channels, blocks = _channels(config, problem, element_bytes), _tiles(config, problem, element_bytes)
    lies_so = problem.channels_last and channels == problem.inputs and problem.operand_bytes[0] == element_bytes
    packed = 0.0 if lies_so or config.gather else problem.image_elements * (1 + channels / problem.inputs)
    if problem.op == "conv_weight":
        splits = max(1, min(config.splits, problem.points // (2 * k)))
        steps, blocks = math.ceil(problem.points / splits / k), blocks * splits
        packed += 2 * problem.points * problem.groups * problem.outputs * (not lies_so)
        epilogue, partials = 4, 8 * blocks * m * n
    else:
        steps = math.ceil(channels * problem.taps / math.prod(problem.phases) / k)
        epilogue, partials = problem.epilogue_instructions + (5 if problem.channels_last else 12), 0

    sums = m * n // (32 * math.prod(config.warps))
    by_registers = 1 if math.prod(config.warps) > 4 else 2 if sums > 128 // element_bytes else 3
    resident = min(by_registers, device.shared_bytes_per_block // _shared_bytes(config, element_bytes))
    resident = min(resident, math.ceil(blocks / count))
    rate = device.rates.tensor_flops_per_s / 1e6 / count if device.rates else _FLOPS_PER_US
    step = (
        2
        * m
        * n
        * k
        / (rate * (_TF32_SHARE if problem.in_tf32 else _PEAK_SHARE[element_bytes]))
        * (1 + _EDGE[element_bytes] * (1 / m + 1 / n))
    )
    # For each 16 bytes, and in a filter's gradient for each pixel that eight lanes find
    copies = 6 * (m * (3 if config.gather else 1) + n) * k * element_bytes / 16 + 320 * k * (
        problem.op == "conv_weight"
    )
    step += copies / _ISSUES_PER_US / 2 + _STEP_US / resident
    step = slowest(step, _LATENCY_US / (config.stages - 1) / resident)
    tile = steps * step + m * n * epilogue / _ISSUES_PER_US + _TILE_US / resident
    main = slowest(math.ceil(blocks / count) * tile, problem.bytes / device.bytes_per_us)
    return main + (packed * element_bytes + partials) / device.bytes_per_us + 2 * _LAUNCH_US
