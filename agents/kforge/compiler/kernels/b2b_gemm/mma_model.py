"""Which mma.sync pipelines fit on a multiprocessor, and how long each may take. Sizes are as in the headers."""

import itertools
import math

from kforge.compiler.ir import Node
from kforge.compiler.ir.sizes import count
from kforge.compiler.kernels.b2b_gemm.chain import Chain
from kforge.compiler.kernels.b2b_gemm.config import MmaPipelineConfig
from kforge.compiler.schedule.work import epilogue_instructions
from kforge_toolchain.device import Device

_FRAGMENT, _FRAGMENT_BYTES = 16, 512
MOST_SUMS = 6  # which bounds the search
_RESERVED_BYTES = 1024  # of shared memory, by the system for each block
_SPARE_REGISTERS = 72  # the sums of the four fragments in hand, their operands, and addresses
_CYCLES_PER_US = 1700
START_US = 5  # before the first tile, and after the last
_ENOUGH_IN_FLIGHT = 40e3  # bytes on their way to a multiprocessor, with which memory's latency is hidden
_DEEP = 3  # GEMMs


def is_deep(chain: Chain) -> bool:
    """Whether it runs as in mma_deep.cuh."""
    return len(chain.weights) >= _DEEP and not chain.accumulating


def buffered(chain: Chain) -> list[Node]:
    """The results that leave through the store buffer."""
    return [each for each in chain.staged if chain.width(each) % 8 == 0] if is_deep(chain) else []


def staged(chain: Chain) -> list[Node]:
    """Those with a tile of their own. A deep chain stores a very narrow one straight from its registers."""
    if not is_deep(chain):
        return chain.staged
    return [each for each in chain.staged if chain.width(each) % 8 and chain.width(each) > 8]


def configs(chain: Chain, device: Device) -> list[MmaPipelineConfig]:
    if len(chain.accumulating) > MOST_SUMS or not chain.loaded:
        return []
    stage_counts = (1, 2, 3, 4) if is_deep(chain) else (2, 3, 4)
    options = (
        MmaPipelineConfig(rows=own * warps * _FRAGMENT, warps=warps, blocks=blocks, stages=stages)
        for own, warps, blocks, stages in itertools.product((1, 2), (4, 8), (1, 2, 3), stage_counts)
    )
    return [config for config in options if _fits(chain, config, device)]


def _own(config: MmaPipelineConfig) -> int:
    """The fragments that a warp's rows are high."""
    return config.rows // config.warps // _FRAGMENT


def _fits(chain: Chain, config: MmaPipelineConfig, device: Device) -> bool:
    shared = config.blocks * _shared_bytes(chain, config) + (config.blocks - 1) * _RESERVED_BYTES
    registers = min(255, 65536 // (32 * config.warps * config.blocks))
    return shared <= device.shared_bytes_per_block and _registers(chain, config) <= registers


def _shared_bytes(chain: Chain, config: MmaPipelineConfig) -> int:
    tiles = config.stages * _across(chain, chain.loaded) + _across(chain, staged(chain))
    per_column = sum(128 * math.ceil(chain.width(each) / 32) for each in chain.per_column)
    fragments = tiles * config.rows // _FRAGMENT + sum(_area(chain, each) for each in chain.weights)
    return (fragments + 2 * config.warps * bool(buffered(chain))) * _FRAGMENT_BYTES + per_column


def microseconds(chain: Chain, config: MmaPipelineConfig, device: Device) -> float:
    """Global and shared memory work side by side, the better the more warps and blocks there are to take turns."""
    tiles = math.ceil(count(chain.rows).at(chain.sizes) / config.rows)
    blocks = min(tiles, device.multiprocessors * config.blocks)
    turns, high = math.ceil(tiles / device.multiprocessors), config.rows // _FRAGMENT
    loaded = high * _across(chain, chain.loaded) * _FRAGMENT_BYTES
    in_flight = loaded * max(config.stages - 1, 0.8) * config.blocks  # one stage loads for most of a turn
    moved = loaded + high * _across(chain, chain.stored) * _FRAGMENT_BYTES
    memory = moved * device.multiprocessors / device.bytes_per_us * (1 + 0.1 * _ENOUGH_IN_FLIGHT / in_flight)
    warps = config.warps * min(config.blocks, turns)
    in_step = 1.15 if chain.accumulating and config.blocks == 1 else 1  # all of its warps wait at the same barriers
    chip = high * max(_accesses(chain, config) * 4, _issue_cycles(chain)) / _CYCLES_PER_US * (1 + 3 / warps) * in_step
    partials = blocks * 4 * sum(math.prod(chain.extent(link.region.anchors[0])) for link in chain.accumulating)
    return turns * (max(memory, chip) + 0.2 * min(memory, chip)) + partials / device.bytes_per_us + START_US


def _issue_cycles(chain: Chain) -> float:
    """Of the epilogues, for 16 rows. A fragment is eight instructions for each operation, on one of four schedulers."""
    program, regions = chain.program, [link.region for link in chain.row_wise]
    return sum(2 * _across(chain, each.members[:1]) * epilogue_instructions(program, [each]) for each in regions)


def _accesses(chain: Chain, config: MmaPipelineConfig) -> float:
    """The fragments that enter or leave shared memory for 16 rows. Each takes four cycles."""
    reads = [each for link in chain.row_wise for each in link.row_reads if each in chain.loaded]
    weights = sum(_area(chain, link.weights) for link in chain.row_wise if link.weights) / _own(config)
    shares = sum(sum(_share(chain, link.region.anchors[0], config)) for link in chain.accumulators) * config.warps
    return _across(chain, [*chain.loaded, *reads, *chain.staged, *chain.stored]) + weights + shares


def _registers(chain: Chain, config: MmaPipelineConfig) -> int:
    sums = live_tiles = 0
    for link in chain.accumulators:
        share, fused_sum = _share(chain, link.region.anchors[0], config), chain.fused_sums.get(link)
        sums += 4 * len(share) * math.prod(share) + (
            4 * share[link.operands.index(fused_sum.operands[0])] if fused_sum else 0
        )
    for at, link in enumerate(chain.row_wise):
        so_far = {each for other in chain.row_wise[: at + 1] for each in other.region.writes}
        needed = {each for other in chain.row_wise[at:] for each in other.row_reads}
        live = (so_far & needed) | {*link.operands, *link.region.writes}
        live_tiles = max(
            live_tiles, sum(2 * chain.program.buffers[each].dtype.size * _across(chain, [each]) for each in live)
        )
    return sums + _own(config) * live_tiles + _SPARE_REGISTERS


def _share(chain: Chain, total: Node, config: MmaPipelineConfig) -> tuple[int, ...]:
    """A warp's fragments of a sum over the rows, along each of its axes."""
    fragments = [math.ceil(length / _FRAGMENT) for length in chain.extent(total)]
    if len(fragments) == 1:
        return (math.ceil(fragments[0] / config.warps),)
    divisions = [1 << power for power in range(config.warps.bit_length())]
    shares = [(math.ceil(fragments[0] / down), math.ceil(fragments[1] * down / config.warps)) for down in divisions]
    return min(shares, key=lambda share: (math.prod(share), sum(share)))


def _across(chain: Chain, matrices: list[Node]) -> int:
    return sum(math.ceil(chain.width(each) / _FRAGMENT) for each in matrices)


def _area(chain: Chain, weights: Node) -> int:
    return math.prod(math.ceil(length / _FRAGMENT) for length in chain.extent(weights))
