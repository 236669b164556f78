"""A scan in one pass, with the elementwise work that comes before and after it. See scan/scan.cuh."""

import math
from collections.abc import Hashable, Sequence
from typing import Self

from kforge.compiler.ir import Kind, Node
from kforge.compiler.ir.scans import SCANS, sweep_of
from kforge.compiler.kernels.axes import AxesBody, cone, layout_of
from kforge.compiler.kernels.expressions import C_TYPES
from kforge.compiler.kernels.pointwise.kernel import Pointwise
from kforge.compiler.kernels.printer import home, operands
from kforge.compiler.kernels.templating import fill
from kforge.compiler.schedule.kernel import Kernel
from kforge.compiler.schedule.moves import Move
from kforge.compiler.schedule.plan import Config
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Refusal, Region, aligned, merged
from kforge.compiler.schedule.work import bytes_moved, slowest
from kforge_toolchain.device import Device
from kforge_toolchain.task import Sizes

_VECTOR, _THREADS, _WARP = 8, 256, 32  # as in scan.cuh
_REGISTERS = 65536
_FEW_BLOCKS = 128  # at an untimed size
_TILE_US, _BARRIER_US, _LEVEL_US, _CLEAR_US = 1.2, 0.2, 0.6, 2.0


class ScanConfig(Config):
    """A group has up to `width` threads across the sequences and `depth` along them, each with `vectors` of a tile.

    Where that makes under `few_blocks`, each tile gets a block, and looks back.
    """

    TAG = "scan"
    vectors: int
    width: int
    depth: int
    few_blocks: int = 0
    aligned: bool = False

    @property
    def code(self) -> Hashable:
        return self.vectors, self.aligned, self.few_blocks > 0

    def leads_to(self, move: Move, other: Self) -> bool:
        return {
            Move.LARGER_TILES: other.vectors > self.vectors,
            Move.SMALLER_TILES: other.vectors < self.vectors,
            Move.MORE_SPLITS: other.few_blocks > self.few_blocks,
            Move.FEWER_SPLITS: other.few_blocks < self.few_blocks,
        }.get(move, False)


class Scan(Kernel[ScanConfig]):
    KIND, CONFIG = "scan", ScanConfig
    IDEA = "a scan takes one pass over memory"

    def __init__(self, program: Program, fusion: Fusion, device: Device) -> None:
        super().__init__(program, fusion, device)
        region, (self._scan,) = self.region, self.region.anchors
        self._sweep, self._terms = sweep_of(self._scan), operands(self._scan, home(self._scan))
        self._in_row = self._sweep.axis == len(region.shape) - 1
        places = cone(program, region, [*self._terms, *((each, home(each)) for each in region.writes)])
        self._layout = layout_of(program, region, [self._sweep.axis], places)

    @classmethod
    def seed(cls, program: Program, each: Node) -> Region | None:
        return Region(cls.KIND, each.shape, [each], program.reads(each)) if each.kind is Kind.SCAN else None

    @classmethod
    def absorb(cls, host: Region, guest: Region) -> Fusion | Refusal | None:
        follows = any(read.node in host.members for read in guest.reads)
        if (host.kind, guest.kind) != (cls.KIND, Pointwise.KIND) or host.shape != guest.shape or not follows:
            return None
        return Fusion(merged([host, guest], host), [host, guest], forwarded=aligned(guest))

    # ---- Planning

    def _extent(self, sizes: Sizes) -> tuple[int, int]:
        """The sequences and their length, in vectors."""
        rows, columns, steps = self._layout.at(sizes)
        vectors = math.ceil(columns / _VECTOR)
        return (rows, vectors) if self._in_row else (rows * vectors, steps)

    def configs(self, sizes: Sizes) -> list[ScanConfig]:
        (sequences, length), found = self._extent(sizes), []
        is_aligned = self._layout.size(self._layout.columns).at(sizes) % _VECTOR == 0
        widths = [1] if self._in_row else [x for x in (1, 2, 4, 8, 32) if x < 2 * sequences]
        for vectors, width in ((x, y) for x in ((1, 2, 4) if self._in_row else (2, 4)) for y in widths):
            deepest = min(_THREADS // width, 1 << (math.ceil(length / vectors) - 1).bit_length())
            for depth in {deepest, min(deepest, _WARP // width)}:
                found.append(own := ScanConfig(vectors=vectors, width=width, depth=depth, aligned=is_aligned))
                blocks, enough = math.ceil(sequences / width), 8 * self.device.multiprocessors
                if width * depth == _THREADS and width <= 8 and length > 2 * depth * vectors and blocks < enough:
                    found.append(own.model_copy(update={"few_blocks": enough}))
        return found

    def cost(self, config: ScanConfig, sizes: Sizes) -> float:
        """A smooth maximum of memory's time and that of the tiles' round trips, one after the other."""
        (sequences, length), device = self._extent(sizes), self.device
        tile, radix = config.depth * config.vectors, min(config.depth, _WARP // config.width)
        tiles, blocks = math.ceil(length / tile), math.ceil(sequences * config.depth / _THREADS)
        registers = 32 + _VECTOR * len(self._terms) * (config.vectors + 3 * (not self._in_row))
        resident = device.multiprocessors * min(_REGISTERS // _THREADS // registers, 8)
        trip = _TILE_US + _BARRIER_US * (config.depth > radix)
        if config.few_blocks:
            trips = _CLEAR_US + math.ceil(blocks * tiles / resident) * (trip + _LEVEL_US * (1 + math.log(tiles, radix)))
        else:
            trips = math.ceil(blocks / resident) * tiles * trip
        # Short pieces of many rows use only a part of each line
        piece = min(length, radix) if self._in_row else config.width
        memory = bytes_moved(self.program, self.region, sizes) / device.bytes_per_us * (1 + 0.5 / piece)
        return slowest(memory, trips)

    def general(self, timed: Sequence[ScanConfig]) -> ScanConfig:
        width = 1 if self._in_row else 4
        return ScanConfig(vectors=2, width=width, depth=_THREADS // width, few_blocks=_FEW_BLOCKS)

    def simplest_configs(self, sizes: Sizes) -> list[ScanConfig]:
        return [self.general(()).model_copy(update={"few_blocks": 0})]

    # ---- Emitting

    def emit(self, configs: Sequence[ScanConfig]) -> str:
        program, region, scan = self.program, self.region, self._scan
        before = AxesBody(program, region, self._layout, {})
        term = ", ".join(before.value(place).text for place in self._terms)
        return fill(
            "scan/scan",
            name=self.name,
            operator=SCANS[scan.op].cpp.format(C_TYPES[scan.number]),
            along="ROWS" if self._in_row else "COLUMNS",
            sweep=self._sweep,
            extent=self._layout.extent,
            before=before,
            term=f"{{{term}}}" if self._terms[1:] else term,
            after=AxesBody(program, region, self._layout, {(scan, home(scan)): "total[i]"}).store(region.writes),
        )

    def call(self, config: ScanConfig) -> str:
        flags = f"/*ALIGNED=*/{str(config.aligned).lower()}, /*LOOKS_BACK=*/{str(config.few_blocks > 0).lower()}"
        group = f"Scan_{self.name}</*VECTORS=*/{config.vectors}, {flags}>"
        grid = f"/*width=*/{config.width}, /*depth=*/{config.depth}, /*few_blocks=*/{config.few_blocks}"
        return f"run_{self.name}<{group}>(p, queue, {grid});"

    def conditions(self, config: ScanConfig) -> list[str]:
        return [self._layout.alignment] * config.aligned

    def headers(self, config: ScanConfig) -> set[str]:
        return {"scan/scan.cuh"}

    def takes_scratch(self, config: ScanConfig) -> bool:
        return config.few_blocks > 0

    def describe(self, config: ScanConfig) -> str:
        tile = config.depth * config.vectors * (_VECTOR if self._in_row else 1)
        return f"a scan in tiles of {tile} steps" + ", with look-back" * (config.few_blocks > 0)
