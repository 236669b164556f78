"""All work along the rows of a chunk of logits, in one kernel: a block takes a row from logits to gradient."""

from collections.abc import Callable, Sequence

from kforge.compiler.ir import Node
from kforge.compiler.ir.algebra import Expr
from kforge.compiler.ir.sizes import written
from kforge.compiler.kernels import expressions
from kforge.compiler.kernels.expressions import Code
from kforge.compiler.kernels.printer import Place, home
from kforge.compiler.kernels.reduction.row_passes import Passes
from kforge.compiler.kernels.reduction.row_printer import Form, RowPrinter
from kforge.compiler.kernels.templating import fill
from kforge.compiler.schedule.kernel import Kernel
from kforge.compiler.schedule.plan import Config
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Index, Region, merged
from kforge_toolchain.task import Sizes

_THREADS = 1024  # on a multiprocessor, so that each may have 64 registers
_RESERVED_BYTES, _SLOT_BYTES = 1024, 512  # of shared memory: by the driver for each block, and for each reduction
_PORTABLE_BYTES = 24 << 10
# Estimates: what a byte costs that comes from L2 again, and the share of its time that a lone block leaves memory idle.
_AGAIN, _ALONE = 0.5, 0.3


class ChunkRowConfig(Config):
    """`blocks` fit on a multiprocessor, and each keeps `kept_bytes` of its row in shared memory.

    With `any_length`, short rows share a block.
    """

    TAG = "chunk_rows"
    blocks: int
    kept_bytes: int
    any_length: bool = False


class ChunkRows(Kernel[ChunkRowConfig]):
    KIND, CONFIG = "chunk_rows", ChunkRowConfig
    IDEA = "a block takes a row of a chunk through all of its reductions"

    @classmethod
    def seed(cls, program: Program, each: Node) -> Region | None:
        if not program.chunks or each not in program.chunks.by_rows:
            return None
        return Region(cls.KIND, program.chunks.logits.shape, [each], program.reads(each))

    @classmethod
    def absorb(cls, host: Region, guest: Region) -> Fusion | None:
        if host.kind != guest.kind:
            return None
        return Fusion(merged([host, guest], host), [host, guest], forwarded={(guest, x.node) for x in guest.reads})

    def _row_bytes(self, sizes: Sizes) -> int:
        logits = self.program.loop.logits
        return logits.shape[-1].at(sizes) * self.program.buffers[logits].dtype.size

    def configs(self, sizes: Sizes) -> list[ChunkRowConfig]:
        taken = _RESERVED_BYTES + _SLOT_BYTES * len(self.region.anchors)
        rooms = {blocks: self.device.shared_bytes_per_block // blocks - taken for blocks in (1, 2, 4)}
        whole = -(-self._row_bytes(sizes) // 1024)
        return [ChunkRowConfig(blocks=x, kept_bytes=min(room // 1024, whole) * 1024) for x, room in rooms.items()]

    def cost(self, config: ChunkRowConfig, sizes: Sizes) -> float:
        """In passes over the chunk: one reads it, and one writes."""
        missing = max(1 - config.kept_bytes / self._row_bytes(sizes), 0)
        return (2 + _AGAIN * missing * len(Passes(self.program, self.region).levels)) * (1 + _ALONE / config.blocks**2)

    def general(self, timed: Sequence[ChunkRowConfig]) -> ChunkRowConfig:
        return ChunkRowConfig(blocks=2, kept_bytes=_PORTABLE_BYTES, any_length=True)

    def simplest_configs(self, sizes: Sizes) -> list[ChunkRowConfig]:
        return [self.general(())]

    def emit(self, configs: Sequence[ChunkRowConfig]) -> str:
        passes = Passes(self.program, self.region)
        code = _Printer(passes, Form.ONLINE if passes.online else Form.PLAIN)
        code.setup.insert(0, f"if (p.{self.program.chunk}.is_factored()) return;")
        return fill(
            "reduction/rows",
            name=self.name,
            extent=f"p.{self.program.chunk}.rows, {expressions.size(self.region.shape[-1])}",
            kernels=[{"name": f"{self.KIND}_{self.name}", "runner": f"run_{self.name}", "idea": "", "code": code}],
            epilogues=[],
            deferred=[],
            element_bytes=self.program.buffers[self.program.loop.logits].dtype.size,
        )

    def epilogue(self) -> str:
        return self.emit(())

    def call(self, config: ChunkRowConfig) -> str:
        group = f"/*BLOCK=*/{_THREADS // config.blocks}, /*BLOCKS=*/{config.blocks}, /*KEPT_BYTES=*/{config.kept_bytes}"
        group += ", /*ANY_LENGTH=*/true" * config.any_length
        return f"run_{self.name}<kforge::ChunkReduction<{group}>>(p, queue);"

    def headers(self, config: ChunkRowConfig) -> set[str]:
        return {"chunked/rows.cuh"}

    def describe(self, config: ChunkRowConfig) -> str:
        return f"{_THREADS // config.blocks} threads keep {config.kept_bytes // 1024} KiB of each row in shared memory"


class _Printer(RowPrinter):
    def _declare(self, place: Place) -> None:
        program, logits = self._program, self._program.loop.logits
        if place != (logits, home(logits)):
            super()._declare(place)
            return
        buffer = program.buffers[logits].name
        self.setup.insert(0, f"auto {self._name(place, buffer)} = group.keep(p.{buffer}, p.{program.chunk});")

    def _place(self, each: Node, index: Index, indices: Sequence[Expr], loops: Callable[[int], Code]) -> str:
        if each.source is not self._program.loop.logits:
            return super()._place(each, index, indices, loops)
        return expressions.total([Code("group.start()"), expressions.size(written(indices[-1]), loops)])
