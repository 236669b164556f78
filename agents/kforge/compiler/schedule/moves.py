"""The techniques that a Judge may name, and that the planner turns into changes of plan."""

from enum import StrEnum


class Move(StrEnum):
    TENSOR_CORES = "tensor_cores"
    WARPGROUP_MMA = "warpgroup_mma"
    MORE_SPLITS = "more_splits"
    FEWER_SPLITS = "fewer_splits"
    LARGER_TILES = "larger_tiles"
    SMALLER_TILES = "smaller_tiles"
    MORE_STAGES = "more_stages"
    FEWER_STAGES = "fewer_stages"
    FUSE_REDUCTIONS = "fuse_reductions"
    FUSE_PRODUCTS = "fuse_products"
    OVERLAP = "overlap"
    TUNE = "tune"
    SIMPLIFY = "simplify"

    @property
    def description(self) -> str:
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Move.TENSOR_CORES: "Run GEMMs as pipelined tiles, on tensor cores (float32 as 3xTF32), with fused epilogues.",
    Move.WARPGROUP_MMA: "Run GEMMs on wgmma, at best from TMA in persistent, warp-specialized blocks.",
    Move.MORE_SPLITS: "Split a long sum over more blocks, to fill the GPU.",
    Move.FEWER_SPLITS: "Split a sum over fewer blocks, to write and read fewer partial sums.",
    Move.LARGER_TILES: "Use larger tiles, so that each loaded value is used more often.",
    Move.SMALLER_TILES: "Use smaller tiles, for more blocks and more warps in flight.",
    Move.MORE_STAGES: "Deepen the load pipeline, to hide more of memory's latency.",
    Move.FEWER_STAGES: "Shorten the load pipeline, so that more blocks fit on a multiprocessor.",
    Move.FUSE_REDUCTIONS: "Take column sums in the main loop of a GEMM that already reads the tensor.",
    Move.FUSE_PRODUCTS: "Keep the weights on chip, and run back-to-back GEMMs in one kernel, a tile of rows at a time.",
    Move.OVERLAP: "Run independent steps at the same time, on side streams.",
    Move.TUNE: "Measure other tiles, stages, clusters, splits and orders for these kernels, and keep the fastest.",
    Move.SIMPLIFY: "Fall back to plain tiles on one stream, with nothing fused across steps.",
}
