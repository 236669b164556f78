"""The GEMMs of the device library: which tiles each has, and about how long they take."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from kforge.codegen.plan import Engine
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
    Engine.WGMMA: ((128, 256), (128, 128), (128, 64), (64, 256), (64, 128), (64, 64)),
}


class Problem(NamedTuple):
    """`epilogue_reads` and `epilogue_writes` are bytes for each element of the result."""

    batches: int
    rows: int
    columns: int
    depth: int
    element_bytes: int
    epilogue_reads: int
    epilogue_writes: int
    aligned: bool


class Gemm(NamedTuple):
    engine: Engine
    rows: int
    columns: int
    depth: int
    stages: int

    @property
    def shared_bytes(self) -> int:
        stage = (self.rows + self.columns) * self.depth * 2
        if self.engine is Engine.FMA:
            return 4 * stage + 1024
        if self.engine is Engine.MMA:
            return max(self.stages * stage, min(16384, self.rows * self.columns * 4))
        return self.stages * stage + self.rows * 256 + 2048

    def resident(self, device: Device) -> int:
        """Blocks on one multiprocessor."""
        area, fit = self.rows * self.columns, (device.shared_bytes_per_block + 1024) // (self.shared_bytes + 1024)
        if self.engine is Engine.MMA:
            return min(fit, 2 if area > 8192 else 3 if area > 4096 else 5)
        return min(fit, 2 if self.engine is Engine.FMA or area <= 8192 else 1)

    def tiles(self, problem: Problem) -> int:
        return problem.batches * math.ceil(problem.rows / self.rows) * math.ceil(problem.columns / self.columns)


class _Traits(NamedTuple):
    peak_share: float  # of the multiprocessor's rate, with a tile of no overhead
    edge: float  # the overhead of a tile is this over its side
    step_us: float  # the least time of a step in one block
    start_us: float  # before a tile's first step
    drain_us: float  # of a 128 x 128 tile's epilogue, memory aside


_TRAITS = {
    Engine.FMA: _Traits(0.85, 25, 0.5, 1.0, 1.5),
    Engine.MMA: _Traits(0.70, 30, 0.12, 1.2, 1.0),
    Engine.WGMMA: _Traits(1.15, 15, 0.12, 0.3, 1.0),
}
_LATENCY_US, _L2_BYTES_PER_US, _SECOND_STAGE_US = 0.8, 55e3, 2.0


def gemms(engine: Engine, problem: Problem, device: Device) -> Iterator[Gemm]:
    """Those that fit the device, less those that are far larger than the problem."""
    depths = {Engine.FMA: (16,), Engine.MMA: (16,) if problem.depth <= 16 else (32, 64), Engine.WGMMA: (64,)}[engine]
    stages = {Engine.FMA: (2,), Engine.MMA: (2, 3, 4, 6), Engine.WGMMA: (3, 4, 6, 8)}[engine]
    for rows, columns in _TILES[engine]:
        if (rows > max(2 * problem.rows, 64) and columns > 16) or (columns > max(2 * problem.columns, 64) and rows > 16):
            continue
        for gemm in (Gemm(engine, rows, columns, depth, count) for depth in depths for count in stages):
            useful = engine is Engine.WGMMA or gemm.stages <= math.ceil(problem.depth / gemm.depth) + 1
            if useful and gemm.shared_bytes <= device.shared_bytes_per_block:
                yield gemm


def splits(gemm: Gemm, problem: Problem, device: Device) -> list[int]:
    """Those that make about a whole number of blocks for each multiprocessor."""
    tiles, steps = gemm.tiles(problem), math.ceil(problem.depth / gemm.depth)
    wanted = (int(share * device.multiprocessors) // tiles for share in (0.25, 0.5, 1, 2, 3, 4))
    return sorted({1, *(max(1, min(count, steps // 2, _ENOUGH_BLOCKS // tiles)) for count in wanted)})


def microseconds(gemm: Gemm, split: int, problem: Problem, device: Device) -> float:
    traits, multiprocessors = _TRAITS[gemm.engine], device.multiprocessors
    flops_per_us, bytes_per_us = _rates(gemm.engine, device)
    area, results = gemm.rows * gemm.columns, problem.batches * problem.rows * problem.columns

    # The busiest multiprocessor: what its blocks ask of it together, or the chain of waits in each one
    blocks = math.ceil(gemm.tiles(problem) * split / multiprocessors)
    steps = math.ceil(math.ceil(problem.depth / gemm.depth) / split)
    overhead = 1 + traits.edge * (1 / gemm.rows + 1 / gemm.columns)
    multiply = 2 * area * gemm.depth * overhead / (traits.peak_share * flops_per_us / multiprocessors)
    loaded = (min(gemm.rows, problem.rows) + min(gemm.columns, problem.columns)) * min(gemm.depth, problem.depth)
    step = max(multiply, loaded * problem.element_bytes / _L2_BYTES_PER_US) * (1 if problem.aligned else 1.5)
    drain = traits.drain_us * area / 128**2 * (2 if problem.epilogue_reads and split == 1 else 1)
    chain = traits.start_us + steps * max(step + traits.step_us, _LATENCY_US / (gemm.stages - 1)) + drain
    if gemm.engine is Engine.WGMMA:  # its steps overlap each other
        chain = traits.start_us + steps * max(step, traits.step_us, _LATENCY_US / (gemm.stages - 1)) + drain
    compute = max(blocks * (steps * step + drain / 2), math.ceil(blocks / gemm.resident(device)) * chain)

    operands = problem.batches * (problem.rows + problem.columns) * problem.depth * problem.element_bytes
    memory = (operands + results * (problem.epilogue_reads + problem.epilogue_writes)) / bytes_per_us
    second_stage = _SECOND_STAGE_US + split * results * 8 / (1.5 * bytes_per_us) if split > 1 else 0
    return math.hypot(compute**2, memory**2) ** 0.5 + second_stage


def _rates(engine: Engine, device: Device) -> tuple[float, float]:
    """Operations and bytes in a microsecond. A card that was not measured is taken as a large one of its time."""
    if rates := device.rates:
        flops = rates.float32_flops_per_s if engine is Engine.FMA else rates.tensor_flops_per_s
        memory = rates.bytes_per_s / 1e6
        if flops and memory:
            return flops / 1e6, memory
    return device.multiprocessors * (0.4e6 if engine is Engine.FMA else 5.6e6), device.multiprocessors * 22e3
