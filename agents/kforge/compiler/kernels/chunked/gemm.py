"""The GEMMs of a loop over chunks: one makes the logits, and the others read what the row kernel has made of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kforge.compiler.ir import Kind, Node, Size
from kforge.compiler.ir.sizes import ONE
from kforge.compiler.kernels import epilogue, expressions
from kforge.compiler.kernels.gemm import wgmma_model
from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule, GemmConfig, WgmmaConfig
from kforge.compiler.kernels.gemm.kernel import Gemm, multiples_of_8
from kforge.compiler.kernels.gemm.model import Problem
from kforge.compiler.schedule.chunks import Side
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Refusal, Region
from kforge_toolchain.device import Device
from kforge_toolchain.task import Sizes


@dataclass(frozen=True, repr=False)
class _ChunkRows(Size):
    """It is printed as the rows of the chunk at hand, and planned for as those of a full one."""

    full: Size = ONE

    def at(self, sizes: Sizes) -> int:
        return self.full.at(sizes)


class ChunkGemm(Gemm):
    """It has no epilogue but its store, and so is the same for every chunk."""

    KIND = "chunk_product"
    IDEA = "the logits are made and used up in chunks of rows, and are never whole in memory"

    def __init__(self, program: Program, fusion: Fusion, device: Device) -> None:
        super().__init__(program, fusion, device)
        loop, full = program.loop, program.loop.extent[0]
        self._makes, self._adds = self.anchor is loop.logits, self.anchor in loop.sums
        self._is_strided = not self._makes
        rows = _ChunkRows(full.expr, f"{program.chunk}.rows", full=full)
        self.m, self.k = (self.m, rows) if self._adds else (rows, self.k)

    @classmethod
    def seed(cls, program: Program, each: Node) -> Region | None:
        is_own = program.chunks and each.kind is Kind.CONTRACT and program.chunks.side(each) is Side.INSIDE
        return epilogue.looping(cls.KIND, program, each) if is_own else None

    @classmethod
    def absorb(cls, host: Region, guest: Region) -> None:
        return None

    @classmethod
    def match(cls, program: Program, device: Device) -> Iterator[Fusion | Refusal]:
        return iter(())

    # ---- Planning

    @property
    def _lengths(self) -> list[Size]:
        """As far as alignment goes, a chunk's rows are as long as their pitch."""
        loop, pairs = self.program.loop, zip(self.anchor.operands, super()._lengths, strict=True)
        return [loop.pitch if loop.holds(edge.node) else length for edge, length in pairs]

    def _problem(self, sizes: Sizes) -> Problem:
        problem = super()._problem(sizes)
        if self._makes:
            return problem._replace(n=-(-problem.n // 8) * 8)
        # Floats take the room of two results
        return problem._replace(epilogue_reads=4, results=2, adds=True) if self._adds else problem

    def _configs(self, sizes: Sizes, *wanted: Engine) -> list[GemmConfig]:
        return list(filter(self._takes, super()._configs(sizes, *wanted)))

    def _takes(self, config: GemmConfig) -> bool:
        """Partial sums of the logits would be larger than their chunk, and a padded copy is made of dense rows only."""
        if not isinstance(config, WgmmaConfig):
            return config.engine is not Engine.SKINNY and not (self._makes and config.splits > 1)
        is_split = config.splits > 1 or config.epilogue is EpilogueSchedule.CLUSTER_SPLIT_K
        return not (is_split if self._makes else config.padded)

    def cost(self, config: GemmConfig, sizes: Sizes) -> float:
        return super().cost(config, sizes) * self._count_chunks(sizes)

    def _count_chunks(self, sizes: Sizes) -> int:
        return math.ceil(self.program.loop.rows.at(sizes) / self.program.loop.most_rows.at(sizes))

    def conditions(self, config: GemmConfig) -> list[str]:
        takes_any = self.right_k_major or (isinstance(config, WgmmaConfig) and config.padded)
        met = multiples_of_8([self.program.loop.pitch, *[self.n] * (self._makes and takes_any)])
        return [each for each in super().conditions(config) if each not in met]

    # ---- Emitting

    def headers(self, config: GemmConfig) -> set[str]:
        return super().headers(config) | {"chunked/operand.cuh", *["chunked/sums.cuh"] * self._adds_by_tma(config)}

    def _adds_by_tma(self, config: GemmConfig) -> bool:
        return self._adds and isinstance(config, WgmmaConfig) and config.epilogue is EpilogueSchedule.TMA_STORE

    def _epilogue_schedule(self, config: WgmmaConfig) -> str:
        if self._adds_by_tma(config):
            return f"kforge::StagedSums<{wgmma_model.staged_columns(config, 2, 1)}>"
        return super()._epilogue_schedule(config)

    def _epilogue(self, tma: bool) -> str:
        if self._adds:
            return adding_epilogue(self.program, self.region)
        c_type, fields = self.program.buffers[self.anchor].dtype.c_type, self._rows_of(self.anchor, self.n)
        if self._makes:
            return _derived(self.name, f"kforge::StoreRows<{c_type}>", fields)
        return _derived(self.name, f"kforge::StoreScaledRows<{c_type}>", [*fields, f"p.{self.program.chunk}"])

    def _rows_of(self, each: Node, length: Size) -> list[str]:
        """Where the rows that it takes of a matrix begin, and their pitch. It takes all of the weights'."""
        loop, pointer, pitch = self.program.loop, self._pointer(each), expressions.size(length).text
        if loop.holds(each):
            return [pointer, f"kforge::chunk_pitch({expressions.size(each.shape[-1])})"]
        return [f"p.{self.program.chunk}.{'scaled' if self._adds else 'within'}({pointer}, {pitch})", pitch]

    def _pointers(self) -> list[str]:
        (left, right), lengths = (edge.node for edge in self.anchor.operands), self._lengths
        weights = [self._pointer(right), expressions.size(lengths[1]).text]
        both = self._rows_of(left, lengths[0]), self._rows_of(right, lengths[1]) if self._adds else weights
        return [first if self._makes else f"kforge::rows_at({first}, {pitch})" for first, pitch in both]

    def _tma_tensors(self) -> str:
        whole = [self._pointer(self.anchor), expressions.size(self.n).text]
        first, pitch = whole if self._adds else self._rows_of(self.anchor, self.n)
        return f"{{/*source=*/nullptr, /*results=*/{{{first}}}, /*pitches=*/{{{pitch}}}}}"

    def describe(self, config: GemmConfig) -> str:
        return f"{super().describe(config)}, a chunk of rows at a time"


def adding_epilogue(program: Program, region: Region) -> str:
    """`Epilogue_<name>` of a sum over all rows."""
    sums, columns = program.buffers[region.anchors[0]].name, expressions.size(region.shape[-1]).text
    return _derived(region.name, "kforge::AddToEarlier", [f"p.{sums}", columns, f"p.{program.chunk}.first > 0"])


def _derived(name: str, base: str, fields: Sequence[str]) -> str:
    constructor = f"KFORGE_DEVICE Epilogue_{name}(const Pass& p)\n      : {base}{{{', '.join(fields)}}} {{}}"
    return f"struct Epilogue_{name} : {base} {{\n  {constructor}\n}};"
