"""What a tuner may choose for a GEMM."""

from collections.abc import Hashable
from enum import StrEnum
from typing import NamedTuple, Self

from kforge.compiler.schedule.moves import Move
from kforge.compiler.schedule.plan import Config


class Engine(StrEnum):
    """The instructions that a GEMM runs on."""

    FMA = "fma"
    MMA = "mma.sync"
    TF32X3 = "3xtf32"
    TF32 = "tf32"
    SKINNY = "skinny mma.sync"
    WGMMA = "wgmma"


class EpilogueSchedule(StrEnum):
    """How a GEMM on wgmma finishes a tile. The device library has a header for each."""

    DIRECT = "direct"
    TMA_STORE = "tma_store"
    CLUSTER_SPLIT_K = "cluster_split_k"


class Float32(StrEnum):
    """How wgmma takes float32 operands."""

    IN_TF32 = "in tf32"
    SLICED = "in bfloat16 slices"


class Tile(NamedTuple):
    """In a dual GEMM, `n` counts the columns of both sides."""

    m: int
    n: int
    k: int


class GemmConfig(Config):
    """`splits` is an upper bound on split-K. With `left_sums`, the main loop also sums the left operand over K.

    With `split_tail`, only the rows of the last wave are split. With `stream_k` blocks on each multiprocessor, they
    all share that wave's steps. No move leads to either, but the tuner may.
    """

    engine: Engine
    tile: Tile
    stages: int
    splits: int = 1
    left_sums: bool = False
    split_tail: bool = False
    stream_k: int = 0

    @property
    def family(self) -> Hashable:
        return self.engine

    @property
    def tiling(self) -> Hashable:
        return self.tile

    @property
    def moves(self) -> set[Move]:
        held = {Move.TENSOR_CORES: self.engine is not Engine.FMA, Move.WARPGROUP_MMA: self.engine is Engine.WGMMA}
        return {move for move, is_held in held.items() if is_held}

    def leads_to(self, move: Move, other: Self) -> bool:
        if other.split_tail or other.stream_k:
            return False
        if move is Move.WARPGROUP_MMA:
            return isinstance(other, WgmmaConfig) and not other.batched and self.engine is not Engine.WGMMA
        growth, same_tile = other.tile.m * other.tile.n - self.tile.m * self.tile.n, other.tile == self.tile
        return other.engine is self.engine and {
            Move.LARGER_TILES: growth > 0,
            Move.SMALLER_TILES: growth < 0,
            Move.MORE_STAGES: same_tile and other.stages > self.stages,
            Move.FEWER_STAGES: same_tile and other.stages < self.stages,
            Move.MORE_SPLITS: same_tile and other.splits > self.splits,
            Move.FEWER_SPLITS: same_tile and other.splits < self.splits,
        }.get(move, False)

    def describe(self) -> list[str]:
        return [f"{self.engine} on {'x'.join(map(str, self.tile))} tiles", f"{self.stages} stages"] + [
            "stream-K"
        ] * bool(self.stream_k)


class PortableConfig(GemmConfig):
    """For every engine but wgmma. If `rounded`, mma.sync adds outside the tensor cores, and is accurate at any K."""

    TAG = "gemm"
    rounded: bool = False

    @property
    def code(self) -> Hashable:
        return self.engine, self.tile, self.stages, self.rounded, self.stream_k


class WgmmaConfig(GemmConfig):
    """`cluster` is its blocks along M, N and K. `raster_group` is the rows of tiles that it goes down before across.

    A `padded` GEMM takes operands of any row length, and an `unaligned` one such a result. Only the tuner, which
    checks and times it, chooses a `batched` one. In a `ping_pong`, two warpgroups take whole tiles in turn.
    """

    TAG = "wgmma_gemm"
    engine: Engine = Engine.WGMMA
    epilogue: EpilogueSchedule = EpilogueSchedule.DIRECT
    cluster: tuple[int, int, int] = (1, 1, 1)
    raster_group: int = 8
    padded: bool = False
    unaligned: bool = False
    batched: bool = False
    float32: Float32 | None = None
    ping_pong: bool = False

    @property
    def code(self) -> Hashable:
        return (
            self.engine,
            self.tile,
            self.stages,
            self.epilogue,
            self.padded,
            self.unaligned,
            self.stream_k,
            self.ping_pong,
        )

    def describe(self) -> list[str]:
        m, n, k = self.cluster
        parts = super().describe() + ["operands padded for TMA"] * self.padded
        parts += [self.float32] if self.float32 else []
        parts += ["ping-pong"] * self.ping_pong
        parts += ["TMA store"] * (self.epilogue is EpilogueSchedule.TMA_STORE)
        parts += [f"multicast in {m}x{n} clusters"] * (m * n > 1) + [f"cluster split-K of {k}"] * (k > 1)
        return parts + [f"raster groups of {self.raster_group}"] * (self.raster_group != 8)
