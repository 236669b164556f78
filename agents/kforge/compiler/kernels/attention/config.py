"""How an attention kernel may run, and a cost model for that."""

import itertools
from collections.abc import Hashable, Iterator
from typing import ClassVar, NamedTuple, Self

from kforge.compiler.schedule.moves import Move
from kforge.compiler.schedule.plan import Config
from kforge.compiler.schedule.work import slowest
from kforge_toolchain.device import Device

_REGISTERS, _SPARE = 255, 62  # of a thread; those that hold no scores or results
_BOX = 64  # wgmma's rows, and the width of its operands' boxes
_ROOMY = 192  # the most that the tiles and the elementwise work can have, with none spilled
_RESERVED, _BLOCK_BYTES = 1024, 512  # of shared memory, for each block: CUDA's own, and at most a `RowTile::Block`
_CYCLES_PER_US, _L2_BYTES_PER_CYCLE = 1600, 32  # of a multiprocessor
_ATOMIC_BYTES = 8  # as many bytes of loads take L2 as long as one float's atomic
_FEWEST_COLUMNS = 128  # of a split, as in attention/job.cuh
_CONSUMER_REGISTERS = {8: 232, 12: 160}  # for so many warps, as in attention/pipeline.cuh
_WARP_TILES = ((4, 2), (4, 1), (8, 1), (2, 1), (1, 1))


class AttentionConfig(Config):
    """The plain kernel, which takes any head size."""

    TAG = "attention"


class MmaAttentionConfig(AttentionConfig):
    """Each of the `warps` has `fragments` of 16 rows, and takes `columns` at a time. `blocks` share a multiprocessor.

    `widths` are the streamed operands', rounded up. Columns are split until there are about `grid` blocks. Sizes that
    it does not take go to the `wider` config, or else to the plain kernel.
    """

    TAG = "mma_attention"
    KERNEL: ClassVar[str] = "Flash"
    warps: int
    fragments: int
    columns: int
    blocks: int
    widths: tuple[int, ...]
    aligned: bool = True
    grid: int = 0
    wider: "MmaAttentionConfig | None" = None

    @property
    def rows(self) -> int:
        return self.warps * self.fragments * 16

    @property
    def parameters(self) -> tuple[int, ...]:
        """Of its KERNEL."""
        return self.warps, self.fragments, self.columns, self.blocks, self.aligned, *self.widths

    @property
    def family(self) -> Hashable:
        return self.KERNEL

    @property
    def code(self) -> Hashable:
        return self.model_copy(update={"grid": 0, "wider": None})

    def leads_to(self, move: Move, other: Self) -> bool:
        if move is Move.WARPGROUP_MMA:
            return move in other.moves - self.moves
        if type(other) is not type(self):
            return False
        larger, more = other.rows * other.columns - self.rows * self.columns, other.grid - self.grid
        steps = {Move.LARGER_TILES: larger, Move.SMALLER_TILES: -larger}
        steps |= {Move.MORE_SPLITS: more, Move.FEWER_SPLITS: -more} if other.code == self.code else {}
        return steps.get(move, 0) > 0


class WgmmaAttentionConfig(MmaAttentionConfig):
    """If it `lags`, a tile's second GEMM runs during the next tile's softmax."""

    TAG, KERNEL = "wgmma_attention", "WgmmaFlash"
    lags: bool

    @property
    def parameters(self) -> tuple[int, ...]:
        return self.warps, self.columns, self.blocks, self.lags, *self.widths

    @property
    def moves(self) -> set[Move]:
        return {Move.WARPGROUP_MMA}


class TmaAttentionConfig(MmaAttentionConfig):
    """Its `grid` blocks are persistent, and have a producer's warpgroup besides their `warps`."""

    TAG, KERNEL = "tma_attention", "TmaFlash"
    stages: int

    @property
    def parameters(self) -> tuple[int, ...]:
        return self.warps, self.columns, self.stages, *self.widths

    @property
    def moves(self) -> set[Move]:
        return {Move.WARPGROUP_MMA}


class TmaBackwardConfig(TmaAttentionConfig):
    """If dQ is `staged`, it goes through shared memory, and TMA adds it."""

    TAG = "tma_attention_backward"
    row_stages: int
    staged: bool

    @property
    def parameters(self) -> tuple[int, ...]:
        return self.columns, self.row_stages, self.stages, self.staged, *self.widths


class Problem(NamedTuple):
    """`widths` are the streamed operands'. The first `products` of them make scores, and the `results` index them.

    A sum of `summed` matrices has no such results, and keeps a tile of its own.
    """

    batches: int
    row_groups: int
    rows: int
    column_groups: int
    columns: int
    widths: tuple[int, ...]
    products: int
    results: tuple[int, ...]
    summed: int
    element_bytes: int
    batch_bytes: int
    row_bytes: int
    column_bytes: int
    aligned: bool
    strided: bool  # so that tensor maps describe its operands
    masked: bool
    loads: int  # for each score
    busy: int  # registers that the elementwise work takes, beyond a softmax's gradient
    dq: int = 0  # its width, where a sweep over keys also adds that up


def configs(problem: Problem, device: Device) -> Iterator[MmaAttentionConfig]:
    widths = tuple(-(-width // 16) * 16 for width in problem.widths)
    pitches = [_pitch(problem, width) for width in widths]
    spare = _SPARE + 32 * (problem.element_bytes == 4)
    for (warps, fragments), columns in itertools.product(_WARP_TILES, (128, 64, 32, 16)):
        rows, held = warps * fragments * 16, _held(problem, fragments, columns, widths)
        stages = 1 if problem.summed else 2
        shared = rows * sum(pitches[: problem.products]) + stages * columns * (sum(pitches) + problem.column_bytes)
        shared += rows * (problem.row_bytes + 2 * _pitch(problem, columns) * bool(problem.dq)) + _BLOCK_BYTES
        by_memory = (device.shared_bytes_per_block + _RESERVED) // (shared + _RESERVED)
        if held + spare > _REGISTERS or not by_memory or columns > 32 * warps or _dq_held(problem, warps, columns) > 64:
            continue
        wanted = min(held + spare + problem.busy + problem.loads * fragments * columns // 2 + 8, _REGISTERS)
        wanted = _REGISTERS if problem.element_bytes == 4 else wanted
        blocks = min(by_memory, _by_registers(warps, wanted), 16)
        config = MmaAttentionConfig(
            warps=warps, fragments=fragments, columns=columns, blocks=blocks, widths=widths, aligned=problem.aligned
        )
        yield from _with_grids(config, problem, device)


def wgmma_configs(problem: Problem, device: Device) -> Iterator[MmaAttentionConfig]:
    suits = device.capability == 90 and problem.element_bytes == 2 and problem.aligned
    if not suits or problem.summed or not problem.results or problem.row_groups * problem.rows < _BOX:
        return
    widths = tuple(-(-width // _BOX) * _BOX for width in problem.widths)
    if problem.strided and len(widths) == 2 and problem.rows > _BOX:
        found = (_tma_backward if problem.dq else _tma_forward)(problem, widths, device.multiprocessors)
        yield from (each for each in found if _tma_bytes(each, problem) <= device.shared_bytes_per_block)
    for warps, columns, lags in itertools.product((8, 4), (128, 64, 32), (True, False)) if not problem.dq else ():
        stage = 2 * columns * sum(widths) + -(-columns * problem.column_bytes // 1024) * 1024
        shared = 16 * warps * (2 * sum(widths[: problem.products]) + problem.row_bytes) + (2 + lags) * stage
        by_memory = (device.shared_bytes_per_block + _RESERVED) // (shared + _BLOCK_BYTES + _RESERVED)
        held = _held(problem, 1, columns, widths) + lags * len(problem.results) * columns // 4
        if by_memory and held + _SPARE <= _REGISTERS:
            spare = 16 * (1 + len(problem.results))  # fewer than for mma.sync, as no operand passes through them
            wanted = min(held + spare + problem.busy + problem.loads * columns // 2, _REGISTERS)
            blocks = min(by_memory, _by_registers(warps, wanted))
            config = WgmmaAttentionConfig(
                warps=warps, fragments=1, columns=columns, blocks=blocks, widths=widths, lags=lags
            )
            yield from _with_grids(config, problem, device)


def _tma_forward(problem: Problem, widths: tuple[int, ...], grid: int) -> Iterator[TmaAttentionConfig]:
    if (problem.products, problem.results) == (1, (1,)):
        for warps, columns in itertools.product(_CONSUMER_REGISTERS, (224, 160, 128, 96, 64)):
            others = 32 + 16 * bool(problem.column_bytes or problem.loads)
            if _held(problem, 1, columns, widths) + columns // 4 + others <= _CONSUMER_REGISTERS[warps]:
                yield TmaAttentionConfig(
                    warps=warps, fragments=1, columns=columns, blocks=1, widths=widths, grid=grid, stages=2
                )


def _tma_backward(problem: Problem, widths: tuple[int, ...], grid: int) -> Iterator[TmaAttentionConfig]:
    """Each warpgroup has one square of a tile of dQ."""
    columns = 2 * _BOX // -(-problem.dq // _BOX)
    if problem.products == 2 and columns >= _BOX and _held(problem, 1, columns, widths) <= _ROOMY:
        for row_stages, stages, staged in ((2, 2, False), (1, 2, True), (1, 3, False)):
            yield TmaBackwardConfig(
                warps=8,
                fragments=1,
                columns=columns,
                blocks=1,
                widths=widths,
                grid=grid,
                stages=stages,
                row_stages=row_stages,
                staged=staged,
            )


def _tma_bytes(config: TmaAttentionConfig, problem: Problem) -> int:
    """Of shared memory, as attention/pipeline.cuh lays it out."""
    row_stages, notes, own = 2, config.stages + 1, 0
    if isinstance(config, TmaBackwardConfig):
        row_stages, notes = config.row_stages, config.stages
        own = 4 * config.rows * config.columns + config.staged * 8 * _BOX * _BOX
    rows = row_stages * config.rows * (2 * sum(config.widths[: problem.products]) + max(problem.row_bytes, 1))
    columns = config.columns * (config.stages * 2 * sum(config.widths) + notes * problem.column_bytes)
    return rows + columns + own + 4 * (problem.batch_bytes + 48) + 32 * notes + 256


def _pitch(problem: Problem, width: int) -> int:
    """The bytes of a row in shared memory."""
    size = width * problem.element_bytes
    return size + 16 * bool(size % 128)


def _dq_held(problem: Problem, warps: int, columns: int) -> int:
    """A thread's registers of a tile of dQ."""
    return columns * problem.dq // (32 * warps)


def _by_registers(warps: int, registers: int) -> int:
    """The blocks that a multiprocessor has registers for. A thread gets them eight at a time."""
    return 65536 // (32 * warps * -(-registers // 8) * 8)


def _with_grids(config: MmaAttentionConfig, problem: Problem, device: Device) -> Iterator[MmaAttentionConfig]:
    resident = config.blocks * device.multiprocessors
    yield config.model_copy(update={"grid": resident})
    if _splits(config, problem, 2 * resident) > _splits(config, problem, resident):
        yield config.model_copy(update={"grid": 2 * resident})
    if _splits(config, problem, resident) > 1:
        yield config


def _held(problem: Problem, fragments: int, columns: int, widths: tuple[int, ...]) -> int:
    """A thread's registers of scores and results."""
    in_flight = max(problem.products, len(problem.results)) + bool(problem.summed)
    return fragments * (columns * in_flight + sum(widths[n] for n in problem.results)) // 2


def _unsplit(config: MmaAttentionConfig, problem: Problem) -> int:
    """Its blocks. Short groups of rows share tiles."""
    if problem.summed:
        tiles = -(-problem.rows // config.rows) * -(-problem.columns // config.columns)
        return problem.batches * problem.row_groups // problem.summed * tiles
    if problem.rows < 2 * config.rows and problem.rows % config.rows:
        return problem.batches * -(-problem.row_groups * problem.rows // config.rows)
    return problem.batches * problem.row_groups * -(-problem.rows // config.rows)


def _splits(config: MmaAttentionConfig, problem: Problem, grid: int) -> int:
    most = problem.summed or problem.column_groups * problem.columns // _FEWEST_COLUMNS
    return max(min(grid // _unsplit(config, problem), most), 1)


def microseconds(config: MmaAttentionConfig, problem: Problem, device: Device) -> float:
    """With dQ, its sums are also cleared, read and stored."""
    passes = 10 * problem.dq * problem.batches * problem.column_groups * problem.columns / device.bytes_per_us
    if isinstance(config, TmaAttentionConfig):
        return passes + _tma_microseconds(config, problem, device)
    return passes + _unspecialized_microseconds(config, problem, device)


def _unspecialized_microseconds(config: MmaAttentionConfig, problem: Problem, device: Device) -> float:
    fragments, columns, widths = config.fragments, config.columns, config.widths
    scored, weighed = sum(widths[: problem.products]), sum(widths[n] for n in problem.results)
    is_float32, splits = problem.element_bytes == 4, _splits(config, problem, config.grid)

    # Cycles of a multiprocessor for one warp's tile
    sharing = 4 if isinstance(config, WgmmaAttentionConfig) else 1  # warps that one read of the columns serves
    depth = scored + weighed + problem.dq
    tensor = fragments * columns * depth / 128 * (10 if is_float32 else 1.1 if sharing > 1 else 1.7)
    shared = (columns * depth / sharing + 16 * fragments * scored) * problem.element_bytes / 128
    scalar = fragments * (columns + weighed / 8) + 24 + is_float32 * columns * depth / 32
    streamed = (columns + config.rows * bool(problem.summed)) * sum(widths) * problem.element_bytes
    streamed += columns * problem.dq * _ATOMIC_BYTES
    tile = slowest(tensor, shared, scalar, streamed / config.warps / _L2_BYTES_PER_CYCLE, sharpness=2)
    tile *= 1 + problem.loads

    # Float32 splits its operands in registers, and before sm_80 copies pass through them
    held = _held(problem, fragments, columns, widths)
    others = problem.busy + (held + 8 * fragments) * is_float32 + 16 * (device.capability < 80)
    if (excess := held + problem.loads * fragments * columns // 2 + others - _ROOMY) > 0:
        tile *= 1.25 + excess / _REGISTERS  # registers may spill, so it has to win by measurement

    # A mask leaves about half, and the tiles on its edge
    length = min((problem.columns + config.rows + columns) // 2, problem.columns) if problem.masked else problem.columns
    tiles = (
        problem.summed or problem.column_groups * -(-length // columns)
    ) / splits + 96 / columns  # with a block's start and end
    on_each = -(-_unsplit(config, problem) * splits // device.multiprocessors)
    warps = config.warps * min(config.blocks, on_each)
    busy = min(warps / 4, 1) * warps / (warps + 2) * (1 if config.blocks > 1 else 0.9)
    if isinstance(config, WgmmaAttentionConfig) and not config.lags:  # only other blocks fill its softmax's time
        busy *= 1 - 0.2 / config.blocks
    computing = on_each * config.warps * tiles * tile / busy / _CYCLES_PER_US
    read = problem.batches * problem.column_groups * length * sum(problem.widths) * problem.element_bytes
    partials = 8 * splits * problem.batches * problem.row_groups * problem.rows * weighed
    return slowest(computing, read / device.bytes_per_us) + (splits > 1) * (3 + partials / device.bytes_per_us)


def _tma_microseconds(config: TmaAttentionConfig, problem: Problem, device: Device) -> float:
    """Fitted on an H200, at head sizes of 64 and 128."""
    rows, columns, widths = config.rows, config.columns, config.widths
    if isinstance(config, TmaBackwardConfig):
        # Staging pays with wide heads, but costs the third stage that a mask of data needs for its notes
        pays = columns == _BOX and problem.column_bytes <= 16
        tile = (1.7 + 0.0094 * columns) * (1 if not config.staged else 0.96 if pays else 1.02)
        item = sum(widths) * (0.02 if config.row_stages > 1 else 0.028)
    else:
        tile = (0.25 + columns * (0.0055 + sum(widths) * 1.85e-5)) * (1.3 if config.warps > 8 else 1)
        item = 0.9 + 0.005 * widths[1]
    tile *= 1 + problem.loads

    # A mask leaves about half, and the tiles on its edge
    longest = -(-problem.columns // columns)
    tiles = (
        min((problem.columns + rows) / columns / 2 + bool(rows % columns) / 2, longest) if problem.masked else longest
    )
    items = problem.batches * problem.row_groups * -(-problem.rows // rows)
    rounds = items / config.grid if problem.masked else -(-items // config.grid)
    computing = max(
        rounds * (item + problem.column_groups * tiles * tile), item + problem.column_groups * longest * tile
    )
    resident = (
        problem.row_groups * problem.rows * (sum(widths[: problem.products]) + sum(widths[n] for n in problem.results))
    )
    moved = 2 * problem.batches * (resident + problem.column_groups * problem.columns * sum(widths))
    return 3 + slowest(computing, moved / device.bytes_per_us)
