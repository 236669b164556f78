"""WgmmaGemm: which configs it has, and about how long they take."""

import functools
import itertools
import math
from collections.abc import Iterator

from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule, Tile, WgmmaConfig
from kforge.compiler.kernels.gemm.model import Problem, rates
from kforge.compiler.schedule.work import slowest
from kforge_toolchain.device import Device

_DIRECT, _TMA_STORE, _CLUSTER_SPLIT_K = EpilogueSchedule
_TILES = (
    *((64, n) for n in range(32, 257, 32)),
    *((128, n) for n in range(32, 257, 32)),
    *((192, n) for n in range(64, 193, 32)),
)
_BOX, _MOST_STAGES, _LARGEST_CLUSTER = 64, 12, 8
# Of shared memory, less the barriers: for one block on a multiprocessor, and for each of two.
_ALL_BYTES, _HALF_BYTES = 226 << 10, 112 << 10

# Fitted to 5000 times of single GEMMs on an H100. Of the options at one shape, the eight with the lowest estimates
# held one within 0.4% of the fastest, on average.
_PEAK = 1.12  # a multiprocessor's rate in the main loop, over its share of cuBLAS's in a whole GEMM
_INGEST_BYTES_PER_US, _L2_OVER_DRAM, _SHARPNESS = 102e3, 3.2, 6
_LATENCY_US, _ISSUE_US, _START_US, _CLUSTER_US, _FILL_US_PER_BYTE = 0.75, 0.11, 1.8, 0.35, 17e-6
_FINISH_US = {_TMA_STORE: 0.26, _DIRECT: 1.14, _CLUSTER_SPLIT_K: 5.0}  # of a 128 x 128 tile
_TURN_US, _SOURCE_US = 0.3, 1.5  # estimated, not fitted
_READ_COST, _WRITE_COST, _MULTICAST_COST = 1.22, 0.85, 1.02
_PING_PONG_MULTICAST_COST = 0.99
_SECOND_STAGE_US, _PARTIALS_TRAFFIC = 2.0, 4.7
# Fitted to a dozen GEMMs with large results on an H200
_INSTRUCTION_US = 6e-6  # of an epilogue, for one element
_PLAIN_INSTRUCTIONS, _HIDDEN_INSTRUCTIONS = 3, 7  # that _FINISH_US holds, and that another tile's mainloop hides
_LOAD_INSTRUCTIONS = 16  # for a byte that is read in the accumulators' layout
_HELD_OVER_L2, _K_IN_STEP, _LEAST_TURNS, _PING_PONG_COST = 1.1, 1024, 4, 1.02
_CLUSTERED_SHARE = 0.92  # of the multiprocessors, that clusters of over two blocks can use


@functools.lru_cache(maxsize=64)
def configs(problem: Problem, device: Device) -> tuple[WgmmaConfig, ...]:
    """There are up to thousands, and like layers have the same."""
    return tuple(_configs(problem, device))


def _configs(problem: Problem, device: Device) -> Iterator[WgmmaConfig]:
    """Less those with tiles far larger than the problem, or split further than it takes to fill the GPU."""
    unaligned = problem.n // problem.sides % 8 != 0
    for (m, n), epilogue in itertools.product(_TILES, EpilogueSchedule):
        width = n // problem.sides
        in_boxes = width % _BOX == 0
        fits = m < problem.m + _BOX and width < problem.n // problem.sides + (_BOX if in_boxes else 32)
        takes = {
            _TMA_STORE: problem.results > 0 and not unaligned,
            _DIRECT: in_boxes or width == 32,
            _CLUSTER_SPLIT_K: problem.sides == 1,
        }[epilogue]
        if not (fits and takes and (in_boxes or (problem.right_k_major and width % 32 == 0))):
            continue
        kernel = WgmmaConfig(
            tile=Tile(m, n, _BOX), stages=0, epilogue=epilogue, padded=not problem.aligned, unaligned=unaligned
        )
        for each in (kernel, *_ping_pongs(kernel, problem, device)):
            for stages in _stage_counts(each, problem):
                for division in _divisions(each, problem, device):
                    yield each.model_copy(update={"stages": stages, **division})


def _ping_pongs(config: WgmmaConfig, problem: Problem, device: Device) -> list[WgmmaConfig]:
    """Only where both warpgroups get several tiles."""
    m, n, _ = config.tile
    has_turns = problem.m * problem.n >= _LEAST_TURNS * m * n * device.multiprocessors
    suits = problem.ping_pongs and config.epilogue is _TMA_STORE and m == 128 and n in (128, 192)
    return [config.model_copy(update={"ping_pong": True})] * (suits and has_turns)


def _stage_counts(config: WgmmaConfig, problem: Problem) -> set[int]:
    """The most that fit: with one block on a multiprocessor, with two, and with all of a tile staged."""
    m, n, _ = config.tile
    stage, results, sides = _stage_bytes(config), problem.results, problem.sides
    narrowest = _BOX if results < 3 else 32  # three results in whole boxes would cost the largest tile a stage
    least = {_ALL_BYTES: _finish_bytes(config, results, sides, n if problem.source else narrowest)}
    if config.ping_pong and _ALL_BYTES - least[_ALL_BYTES] < 4 * stage:  # a source then takes ordinary loads
        least = {_ALL_BYTES: _finish_bytes(config, results, sides, narrowest)}
    if m * n <= 64 * 128:
        least[_HALF_BYTES] = _finish_bytes(config, results, sides, n)
    rooms = {budget - taken for budget, taken in least.items()} | {
        _ALL_BYTES - _finish_bytes(config, results, sides, n)
    }
    return {count for room in rooms if (count := min(room // stage, _MOST_STAGES)) >= 3 + config.ping_pong}


def _divisions(config: WgmmaConfig, problem: Problem, device: Device) -> Iterator[dict[str, object]]:
    down, across = math.ceil(problem.m / config.tile.m), math.ceil(problem.n / config.tile.n)
    steps, slots = math.ceil(problem.k / _BOX), device.multiprocessors
    for m, n in ((1, 1), (2, 1), (1, 2), (2, 2)) if steps > 4 else ((1, 1),):
        for along_k in (2, 3, 4, 6, 8) if config.epilogue is _CLUSTER_SPLIT_K else (1,):
            blocks = problem.batches * math.ceil(down / m) * m * math.ceil(across / n) * n * along_k
            if m > down or n > across or m * n * along_k > _LARGEST_CLUSTER:
                continue
            if along_k > 1 and (blocks > 3 * slots or 2 * along_k > steps):
                continue
            wanted = (int(share * slots) // blocks for share in (0.5, _CLUSTERED_SHARE, 1, 2))
            can_split = config.epilogue is not _TMA_STORE and problem.sides == 1
            splits = {max(1, min(count, steps // along_k // 2)) for count in wanted if can_split}
            for split, group in itertools.product(sorted({1, *splits}), (8, 4, 16) if blocks > slots else (8,)):
                if group == 8 or (min(group, 8) < down and across > 1):
                    yield {"cluster": (m, n, along_k), "splits": split, "raster_group": group}


def _stage_bytes(config: WgmmaConfig) -> int:
    return (config.tile.m + config.tile.n) * _BOX * 2


def _finish_bytes(config: WgmmaConfig, results: int, sides: int, staged_columns: int) -> int:
    """As the header of its epilogue schedule lays it out."""
    m, n = config.tile.m, config.tile.n // sides
    if config.epilogue is _TMA_STORE:
        return m * min(staged_columns, n) * 2 * results
    if config.epilogue is _DIRECT:
        return m * min(n, _BOX) * 4
    return (m * n // 256 + 7) * 1088 if m * n <= 64 * 128 else 0


def staged_columns(config: WgmmaConfig, results: int, sides: int) -> int:
    """For a TMA store: as many as the stages leave room for."""
    n, room = config.tile.n // sides, _ALL_BYTES - config.stages * _stage_bytes(config)
    width = 32 if n % _BOX or room < _finish_bytes(config, results, sides, _BOX) else _BOX
    return min(n, room // _finish_bytes(config, results, sides, width) * width)


def stages_beside(config: WgmmaConfig, results: int, taken: int) -> int:
    """The most that fit with all of a tile staged, and `taken` bytes for another use."""
    return (_ALL_BYTES - taken - _finish_bytes(config, results, 1, config.tile.n)) // _stage_bytes(config)


def shared_bytes(config: WgmmaConfig, results: int, sides: int = 1) -> int:
    staged = staged_columns(config, results, sides) if config.epilogue is _TMA_STORE else 0
    return config.stages * _stage_bytes(config) + _finish_bytes(config, results, sides, staged) + 1024


def occupancy(config: WgmmaConfig, problem: Problem) -> int:
    """Blocks on one multiprocessor."""
    is_small = config.tile.m * config.tile.n <= 64 * 128
    return 2 if is_small and shared_bytes(config, problem.results, problem.sides) <= _HALF_BYTES + 1024 else 1


def _stall(config: WgmmaConfig, problem: Problem, device: Device) -> float:
    """What a long epilogue adds to a tile, or a result that L2 cannot hold.

    All blocks finish their tiles together, so what they cannot leave in shared memory waits for DRAM. Over a
    long K they drift apart.
    """
    area, width = config.tile.m * config.tile.n, config.tile.n // problem.sides
    by_tma = config.epilogue is _TMA_STORE
    loads = _LOAD_INSTRUCTIONS * (problem.epilogue_reads * problem.sides - 2 * problem.source) * by_tma
    free = _HIDDEN_INSTRUCTIONS if occupancy(config, problem) > 1 else _PLAIN_INSTRUCTIONS
    computing = max(problem.instructions + loads * (not problem.adds) - free, 0) * area * _INSTRUCTION_US
    written = problem.batches * problem.m * problem.n * problem.epilogue_writes
    if written <= _HELD_OVER_L2 * device.l2_bytes:
        return computing
    staged = staged_columns(config, problem.results, problem.sides) if by_tma else 0
    burst = area * (1 - staged / width) * problem.epilogue_writes * device.multiprocessors
    burst *= (2 if problem.adds else min(_K_IN_STEP / problem.k, 1)) * (1 - device.l2_bytes / written)
    return math.hypot(computing, burst / device.bytes_per_us)


def _in_turn(config: WgmmaConfig, problem: Problem, turns: int, mainloop: float, finish: float) -> float:
    """A ping-pong. One warpgroup takes twice as long over an epilogue as two, and only a short one is free."""
    each = config.tile.m * config.tile.n * _INSTRUCTION_US
    mainloop = _PING_PONG_COST * mainloop + max(problem.instructions - _HIDDEN_INSTRUCTIONS, 0) * each
    alone = 2 * (finish + problem.instructions * each)
    return turns * max(mainloop, (mainloop + alone) / 2) + alone


def microseconds(config: WgmmaConfig, problem: Problem, device: Device) -> float:
    (m, n, _), (down, across, along_k) = config.tile, config.cluster
    flops_per_us, bytes_per_us = rates(Engine.WGMMA, device)
    area, size, results = m * n, down * across * along_k, problem.batches * problem.m * problem.n
    blocks = math.ceil(problem.m / (m * down)) * math.ceil(problem.n / (n * across)) * size * config.splits
    blocks *= problem.batches
    steps = math.ceil(problem.k / _BOX / along_k / config.splits)

    # The busiest multiprocessor
    slots = device.multiprocessors if size <= 2 else int(device.multiprocessors * _CLUSTERED_SHARE) // size * size
    turns = math.ceil(blocks / slots)
    together = min(turns, occupancy(config, problem))
    multiply = 2 * area * _BOX / (_PEAK * flops_per_us / device.multiprocessors)
    loads = _stage_bytes(config) / _INGEST_BYTES_PER_US, _LATENCY_US / (config.stages - 1) / together
    each = slowest(multiply, *loads, _ISSUE_US, sharpness=_SHARPNESS)
    each *= (_PING_PONG_MULTICAST_COST if config.ping_pong else _MULTICAST_COST) if down * across > 1 else 1
    finish = _FINISH_US[config.epilogue] * area / 128**2 * (1 - 1 / along_k if along_k > 1 else 1)
    finish *= 2 if config.unaligned or (problem.source and config.epilogue is _DIRECT) else 1
    # Between two tiles a block waits, unless another takes its turn; for a source too, if the sum is short
    gap = _TURN_US + (problem.source * max(0, _SOURCE_US - steps * each))
    if config.ping_pong:
        busy = _in_turn(config, problem, turns, steps * each, finish + gap)
    else:
        finish += _stall(config, problem, device) * (config.splits * along_k == 1)
        busy = turns * (steps * each + finish) + (turns - 1) * gap / together**2
    busy += (config.epilogue is _CLUSTER_SPLIT_K) * (math.ceil(turns / together) - 1) * _START_US

    # Memory, and what comes before and after
    operands = problem.batches * (problem.m + problem.n) * problem.k * 2
    l2 = blocks * steps * _BOX * 2 * (m / across + n / down) / _L2_OVER_DRAM
    dram = (operands + results * problem.epilogue_reads) * _READ_COST + results * problem.epilogue_writes * _WRITE_COST
    start = _START_US + _CLUSTER_US * (size > 1) + _FILL_US_PER_BYTE * _stage_bytes(config)
    start += config.padded * (_SECOND_STAGE_US + 3 * operands / bytes_per_us)
    second_stage = (config.splits > 1) * (_SECOND_STAGE_US + config.splits * results * _PARTIALS_TRAFFIC / bytes_per_us)
    return start + slowest(busy, l2 / bytes_per_us, dram / bytes_per_us, sharpness=_SHARPNESS) + second_stage
