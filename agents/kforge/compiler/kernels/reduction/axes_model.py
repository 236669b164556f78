"""The ways to lay out a reduction over any axes, and how long each runs. See reduction/axes.cuh."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple, Self

from kforge.compiler.schedule.moves import Move
from kforge.compiler.schedule.plan import Config
from kforge.compiler.schedule.work import slowest
from kforge_toolchain.device import Device

VECTOR, ENOUGH_BLOCKS, _THREADS, _WARP, _STREAMS = 8, 1056, 256, 32, 4  # as in the headers
_REGISTERS, _MOST_HELD = 65536, 64
_CLOCKS_PER_US, _PLACE_INSTRUCTIONS, _MERGE_INSTRUCTIONS = 1750, 25, 6
_SHORT_PIECE = 28  # bytes; pieces of this length take memory twice as long
_LATENCY_US, _BARRIER_US, _EXCHANGE_US, _LAUNCH_US, _L2_TRIP_US = 1.2, 0.2, 2.5, 2.0, 0.4


class AxesConfig(Config):
    """A group has `width` threads along the columns and `slices` along the steps; with 0, the sizes decide.

    A thread has `vectors` in flight, which are all that it has if they are `resident`. Otherwise up to `splits` blocks
    share a group's work.
    """

    TAG = "axes"
    vectors: int
    width: int = 0
    slices: int = 0
    splits: int = 1
    resident: bool = False
    aligned: bool = False

    @property
    def holding(self) -> str:
        return "NONE" if not self.resident else "IN_GROUP" if self.splits == 1 else "ACROSS_BLOCKS"

    @property
    def code(self) -> Hashable:
        return self.vectors, self.holding, self.aligned

    @property
    def family(self) -> Hashable:
        return self.resident

    def leads_to(self, move: Move, other: Self) -> bool:
        return {
            Move.LARGER_TILES: other.vectors > self.vectors,
            Move.SMALLER_TILES: other.vectors < self.vectors,
            Move.MORE_SPLITS: other.splits > self.splits,
            Move.FEWER_SPLITS: other.splits < self.splits,
        }.get(move, False)


class Problem(NamedTuple):
    """Bytes and instructions are for one element. `reads` has the bytes of each pass, and `words` are of all totals."""

    is_inner: bool
    element_bytes: int
    reads: tuple[int, ...]
    held_bytes: int
    streamed_bytes: int
    stored_bytes: int
    instructions: int
    levels: int
    totals: int
    words: int
    rows: int = 1
    columns: int = 1
    steps: int = 1

    @property
    def batch(self) -> int:
        """A thread loads about 128 bytes at once, or more where its totals leave room for few threads."""
        return 4 if max(self.reads) <= (4 if self.is_inner else 6) else 2 if max(self.reads) <= 12 else 1

    def tiles(self, width: int) -> int:
        return math.ceil(self.columns / (VECTOR * width))

    def groups(self, width: int) -> int:
        return self.rows * (1 if self.is_inner else self.tiles(width))

    def turns(self, width: int, slices: int) -> int:
        """The vectors of each thread, if no blocks split them."""
        return math.ceil(self.steps / slices) * (self.tiles(width) if self.is_inner else 1)


def configs(problem: Problem, device: Device) -> Iterator[AxesConfig]:
    powers, aligned = [1 << power for power in range(_THREADS.bit_length())], problem.columns % VECTOR == 0
    widths = [each for each in powers if each < 2 * math.ceil(problem.columns / VECTOR)]
    for width, slices in ((x, y) for x in widths for y in powers if x * y <= _THREADS and y < 2 * problem.steps):
        turns, is_block = problem.turns(width, slices), width * slices == _THREADS
        if width < min(widths[-1], 2) or (not is_block and turns > 64):
            continue
        looped = AxesConfig(
            vectors=min(problem.batch, 1 << (turns - 1).bit_length()), width=width, slices=slices, aligned=aligned
        )
        most = min(ENOUGH_BLOCKS // problem.groups(width), turns // looped.vectors) if is_block else 1
        for splits in {1, max(most // 4, 1), max(most // 2, 1), max(most, 1)}:
            yield looped.model_copy(update={"splits": splits})
        for vectors in (1, 2, 4, 8) if problem.reads[1:] else ():
            splits = math.ceil(turns / vectors)
            can_wait = is_block and vectors >= 4 and splits * _STREAMS <= device.multiprocessors
            can_wait &= problem.is_inner or splits <= 2 * slices  # a thread waits for its partials one by one
            if 2 * vectors * problem.held_bytes <= _MOST_HELD and vectors < 2 * turns and (splits == 1 or can_wait):
                yield looped.model_copy(update={"vectors": vectors, "splits": splits, "resident": True})


def most_blocks(config: AxesConfig, problem: Problem) -> int:
    """On a multiprocessor, by an estimate of the registers."""
    loaded = 2 * config.vectors * max(problem.reads)
    if config.resident:
        loaded = 2 * config.vectors * problem.held_bytes + 2 * min(config.vectors, 2) * problem.streamed_bytes
    loaded += 3 * config.vectors * (not config.aligned)
    totals = 16 + 2 * problem.words if problem.is_inner else 12 * problem.words
    return max(_REGISTERS // _THREADS // (40 + loaded + totals), 1)


def microseconds(config: AxesConfig, problem: Problem, device: Device) -> float:
    """A smooth maximum of three bounds: memory's rate, the rate of instructions, and the blocks' trips one by one."""
    width, size, splits, levels = config.width, config.width * config.slices, config.splits, problem.levels
    batches = math.ceil(problem.turns(width, config.slices) / (config.vectors * splits))
    blocks, lanes = math.ceil(problem.groups(width) * size / _THREADS) * splits, 1 if problem.is_inner else VECTOR
    at_once = min(blocks, device.multiprocessors * most_blocks(config, problem))

    elements, first = problem.rows * problem.columns * problem.steps, problem.reads[0]
    moved: float = first + problem.stored_bytes
    if not config.resident:
        # Hopper's L2 keeps a copy of a line in each of its halves.
        between = elements * moved * (1 if splits > 1 else at_once / blocks)
        moved += sum(problem.reads[1:]) * (1 - 0.8 * min(device.l2_bytes / 2 / max(between, 1), 1))
    # Short pieces use only a part of each line. Few blocks end unevenly, and blocks that wait have no loads in flight.
    piece = width * VECTOR * problem.element_bytes
    loss = 0.1 / width**2 if problem.is_inner or problem.tiles(width) == 1 else (_SHORT_PIECE / piece) ** 2
    loss += 0.05 * device.multiprocessors / blocks
    memory = elements * moved / device.bytes_per_us * (1 + loss + 0.1 * (config.resident and splits > 1))

    apart = 1 if problem.is_inner else width
    merges = math.log2(max(min(size, _WARP) / apart, 1)) + size // max(apart, _WARP) - (size <= max(apart, _WARP))
    own = batches * config.vectors * (VECTOR * problem.instructions + _PLACE_INSTRUCTIONS * len(problem.reads))
    own += int(max(merges, 0) * (1 + (splits > 1)) * lanes * problem.words * _MERGE_INSTRUCTIONS)
    issue = math.ceil(blocks / device.multiprocessors) * own * _THREADS / 128 / _CLOCKS_PER_US

    trip = levels * _BARRIER_US * (size > _WARP) + _LATENCY_US * (
        1 if config.resident else batches * len(problem.reads)
    )
    trip += _EXCHANGE_US * levels * (config.resident and splits > 1) + 2 * own / _CLOCKS_PER_US
    launches = 0 if splits == 1 else 1 if config.resident else levels * (1 + (splits * apart > 2 * _THREADS))
    # A thread fetches its share of the partials in turns, while nothing else runs
    together = 4 if problem.words == problem.totals and not (config.resident or problem.is_inner) else 1
    fetches = math.ceil((splits - 1) // (_THREADS // apart) / together) * problem.totals
    return slowest(memory, issue, math.ceil(blocks / at_once) * trip) + _LAUNCH_US * launches + _L2_TRIP_US * fetches
