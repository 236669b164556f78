"""What a tuner may choose for a convolution or a pool."""

from collections.abc import Hashable
from typing import Self

from kforge.compiler.schedule.moves import Move
from kforge.compiler.schedule.plan import Config


class WindowConfig(Config):
    """`splits` is an upper bound on the blocks that share the pixels of a filter's gradient.

    `sizes` are compiled in, if it has any: one for each dimension of its channels and pixels.
    """

    tile: tuple[int, int, int]
    sizes: tuple[int, ...] = ()
    splits: int = 1

    @property
    def code(self) -> Hashable:
        return self.model_copy(update={"splits": 1})

    @property
    def family(self) -> Hashable:
        return self.TAG

    @property
    def tiling(self) -> Hashable:
        return self.tile

    @property
    def area(self) -> int:
        return self.tile[0] * self.tile[1]

    def leads_to(self, move: Move, other: Self) -> bool:
        if move is Move.WARPGROUP_MMA:
            return move in other.moves - self.moves
        return type(other) is type(self) and {
            Move.LARGER_TILES: other.area > self.area,
            Move.SMALLER_TILES: other.area < self.area,
            Move.MORE_SPLITS: other.code == self.code and other.splits > self.splits,
            Move.FEWER_SPLITS: other.code == self.code and other.splits < self.splits,
        }.get(move, False)


class ImplicitConfig(WindowConfig):
    """`tile` is M, N and K, and `warps` its warps along M and N. With `gather`, a planar image is read where it lies.

    If `rounded`, 16-bit products are added outside the tensor cores, which is accurate at any K.
    """

    TAG = "implicit_gemm"
    warps: tuple[int, int]
    stages: int
    gather: bool = False
    rounded: bool = False

    @property
    def moves(self) -> set[Move]:
        return {Move.TENSOR_CORES}


class WgmmaConvConfig(WindowConfig):
    """`tile` is M, N and K, with a warpgroup for each 64 of M. A multiprocessor has so many `blocks`."""

    TAG = "wgmma_conv"
    stages: int
    blocks: int

    @property
    def moves(self) -> set[Move]:
        return {Move.TENSOR_CORES, Move.WARPGROUP_MMA}


class DirectConfig(WindowConfig):
    """A thread has a `tile` of depth, height and width, for so many `channels`.

    The taps of the first `rolled` of those axes are a loop. With `spread`, its columns lie a warp apart.
    """

    TAG = "direct_conv"
    channels: int = 1
    rolled: int = 0
    spread: bool = False

    @property
    def area(self) -> int:
        return super().area * self.tile[2] * self.channels
