"""The device library's GEMMs for any GPU: which configs each has, and about how long they take."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from kforge.compiler.kernels.gemm.config import Engine, GemmConfig, PortableConfig, Tile
from kforge.compiler.schedule.work import slowest
from kforge_toolchain.device import Device

_ENOUGH_BLOCKS = 1056  # as in columns.cuh
_TILES = {
    Engine.FMA: ((128, 128), (128, 64), (64, 64), (128, 16), (16, 128)),
    Engine.MMA: (
        (128, 128),
        (128, 64),
        (64, 128),
        (64, 64),
        (128, 32),
        (128, 16),
        (64, 16),
        (32, 128),
        (16, 128),
        (16, 64),
    ),
    Engine.TF32X3: ((128, 128), (128, 64), (64, 128), (64, 64), (128, 16), (64, 16), (32, 128), (16, 128), (16, 64)),
}
_TILES[Engine.TF32] = _TILES[Engine.TF32X3]
_IN_TF32 = (Engine.TF32X3, Engine.TF32)


class Problem(NamedTuple):
    """`epilogue_reads` and `epilogue_writes` are bytes for each element of the result.

    `results` counts its outputs if TMA can store them all, and `source` is whether it can fetch one of its inputs.
    A dual GEMM has two `sides`, and `n` counts the columns of both. An `odd` operand has 16-bit rows of odd length.
    The epilogue takes `instructions` for each element, and one that `adds` to its result may leave that to TMA.
    """

    batches: int
    m: int
    n: int
    k: int
    element_bytes: int
    epilogue_reads: float
    epilogue_writes: float
    aligned: bool
    results: int = 0
    source: bool = False
    sides: int = 1
    odd: tuple[bool, bool] = (False, False)
    right_k_major: bool = True
    instructions: float = 0
    adds: bool = False
    ping_pongs: bool = False


class _Traits(NamedTuple):
    """Fitted to the times of single GEMMs on an H100 and an H200."""

    peak_share: float  # of the multiprocessor's rate, with a tile of no overhead
    edge: float  # the overhead of a tile is this over its side
    issue_us: float  # of the multiprocessor's time, for each step
    wait_us: float  # in each step, which another block can fill
    latency_us: float  # of a load
    start_us: float  # before a tile's first step
    drain_us: float  # of a 128 x 128 tile's epilogue, memory aside
    crowding: float  # the share of a neighbouring block's work that a block waits for


_TRAITS = {
    Engine.FMA: _Traits(1, 26, 0.19, 0.026, 0.037, 0.63, 2.5, 0.44),
    Engine.MMA: _Traits(0.66, 8.3, 0.11, 0.12, 0.14, 0.69, 2.7, 0.49),
    # Not fitted: MMA's, at a sixth of its rate and with more work for each operand.
    Engine.TF32X3: _Traits(0.11, 12, 0.11, 0.12, 0.14, 0.69, 2.7, 0.49),
    Engine.TF32: _Traits(0.33, 16, 0.11, 0.12, 0.14, 0.69, 2.7, 0.49),  # nor this, at half of its rate
}
_L2_BYTES_PER_US = 230000.0  # into one multiprocessor
_ODD_ELEMENTS_PER_US = 3500  # an estimate: a block waits for memory once for every 2048, in memory/unaligned_load.cuh
_CROWDING_OUT = 0.04  # the price of taking all the shared memory, which leaves none to L1 or to other kernels
_SECOND_STAGE_US = 3.1
_PARTIALS_TRAFFIC = 5.2  # the bytes of DRAM traffic that a partial sum costs as much as


def tf32x3_pays(device: Device) -> bool:
    """TF32 has half the 16-bit rate, so on a card with small tensor cores three GEMMs lose to one of FMAs."""
    return device.capability >= 80 and rates(Engine.TF32X3, device)[0] / 6 > rates(Engine.FMA, device)[0]


def configs(engine: Engine, problem: Problem, device: Device) -> Iterator[PortableConfig]:
    """Those that fit the device, less those with tiles that are far larger than the problem."""
    pipelined_ks = (16,) if problem.k <= 16 else (32,) if engine in _IN_TF32 else (32, 64)
    pipelined_stages = (2, 3, 4, 6) if device.capability >= 80 else (2,)  # without cp.async no load runs ahead
    ks, stage_counts = ((16,), (2,)) if engine is Engine.FMA else (pipelined_ks, pipelined_stages)
    for m, n in _TILES[engine]:
        too_tall, too_wide = m > max(2 * problem.m, 64), n > max(2 * problem.n, 64)
        if (too_tall and n > 16) or (too_wide and m > 16):
            continue
        if problem.sides == 2 and n < (32 if m >= 64 else 128):  # each warp needs 16 of each side
            continue
        for tile, stages in itertools.product((Tile(m, n, k) for k in ks), stage_counts):
            useful = stages <= math.ceil(problem.k / tile.k) + 1
            if useful and shared_bytes(engine, tile, stages) <= device.shared_bytes_per_block:
                for splits in _splits(tile, problem, device):
                    yield PortableConfig(engine=engine, tile=tile, stages=stages, splits=splits)


def shared_bytes(engine: Engine, tile: Tile, stages: int) -> int:
    stage = (tile.m + tile.n) * tile.k * 2
    if engine is Engine.FMA:
        return 4 * stage + 1024
    if engine is Engine.MMA:
        return max(stages * stage, min(16384, tile.m * tile.n * 4))
    return stages * stage * 2


def occupancy(config: GemmConfig, device: Device) -> int:
    """Blocks on one multiprocessor."""
    engine, area = config.engine, config.tile.m * config.tile.n
    shared = shared_bytes(engine, config.tile, config.stages)
    fit = (device.shared_bytes_per_block + 1024) // (shared + 1024)
    if engine is Engine.MMA:
        return min(fit, 2 if area > 8192 else 3 if area > 4096 else 5)
    if engine in _IN_TF32:
        return min(fit, 1 if area > 8192 else 2 if area > 4096 else 3 if area > 2048 else 4)
    return min(fit, 2)


def _count_tiles(tile: Tile, problem: Problem) -> int:
    return problem.batches * math.ceil(problem.m / tile.m) * math.ceil(problem.n / tile.n)


def _splits(tile: Tile, problem: Problem, device: Device) -> list[int]:
    """Those that make about a whole number of blocks for each multiprocessor."""
    if problem.sides == 2:
        return [1]
    tiles, steps = _count_tiles(tile, problem), math.ceil(problem.k / tile.k)
    wanted = (int(share * device.multiprocessors) // tiles for share in (0.25, 0.5, 1, 2, 3, 4))
    return sorted({1, *(max(1, min(count, steps // 2, _ENOUGH_BLOCKS // tiles)) for count in wanted)})


def microseconds(config: GemmConfig, problem: Problem, device: Device) -> float:
    engine, tile, split = config.engine, config.tile, config.splits
    shared = shared_bytes(engine, tile, config.stages)
    traits, multiprocessors = _TRAITS[engine], device.multiprocessors
    flops_per_us, bytes_per_us = rates(engine, device)
    area, results = tile.m * tile.n, problem.batches * problem.m * problem.n

    # One step, and one epilogue
    overhead = 1 + traits.edge * (1 / tile.m + 1 / tile.n)
    multiply = 2 * area * tile.k * overhead / (traits.peak_share * flops_per_us / multiprocessors)
    loaded = (min(tile.m, problem.m) + min(tile.n, problem.n)) * min(tile.k, problem.k)
    step = traits.issue_us + max(multiply, loaded * problem.element_bytes / _L2_BYTES_PER_US)
    step *= 1 if problem.aligned else 1.5
    drain = traits.drain_us * area / 128**2 * (1.5 if problem.epilogue_reads and split == 1 else 1)

    # The busiest multiprocessor: what its blocks ask of it together, or the chain of waits in each one
    blocks = math.ceil(_count_tiles(tile, problem) * split / multiprocessors)
    steps = math.ceil(math.ceil(problem.k / tile.k) / split)
    paced = slowest(step + traits.wait_us, (traits.latency_us + step) / (config.stages - 1))
    paced += (tile.m * problem.odd[0] + tile.n * problem.odd[1]) * tile.k / _ODD_ELEMENTS_PER_US
    chain = traits.start_us + steps * paced + drain
    resident = min(blocks, occupancy(config, device))
    sharing = (resident - 1) * traits.crowding * (steps * step + drain)
    compute = max(blocks * steps * step, math.ceil(blocks / resident) * (chain + sharing))

    operands = problem.batches * (problem.m + problem.n) * problem.k * problem.element_bytes
    memory = (operands + results * (problem.epilogue_reads + problem.epilogue_writes)) / bytes_per_us
    second_stage = _SECOND_STAGE_US + split * results * _PARTIALS_TRAFFIC / bytes_per_us if split > 1 else 0
    footprint = 1 + _CROWDING_OUT * shared / device.shared_bytes_per_block
    return slowest(compute, memory) * footprint + second_stage


def rates(engine: Engine, device: Device) -> tuple[float, float]:
    """Operations and bytes in a microsecond. A card that was not measured is taken as a large one of its time."""
    if measured := device.rates:
        flops = measured.float32_flops_per_s if engine is Engine.FMA else measured.tensor_flops_per_s
        memory = measured.bytes_per_s / 1e6
        if flops and memory:
            return flops / 1e6, memory
    return device.multiprocessors * (0.4e6 if engine is Engine.FMA else 5.6e6), device.multiprocessors * 24e3
