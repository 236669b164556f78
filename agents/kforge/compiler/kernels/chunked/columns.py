"""Column sums over all chunks, such as the gradient of the logits' bias."""

from collections.abc import Sequence
from types import SimpleNamespace

from kforge.compiler.ir import Kind, Node
from kforge.compiler.kernels import epilogue, expressions
from kforge.compiler.kernels.chunked.gemm import adding_epilogue
from kforge.compiler.kernels.expressions import Code
from kforge.compiler.kernels.printer import Load
from kforge.compiler.kernels.reduction.columns import ColumnConfig, ColumnReduction, operator_of
from kforge.compiler.kernels.templating import extent, fill
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Region


class ChunkColumns(ColumnReduction):
    KIND = "chunk_columns"

    @classmethod
    def seed(cls, program: Program, each: Node) -> Region | None:
        is_own = program.chunks and each.kind is Kind.REDUCE and each in program.chunks.sums
        return epilogue.looping(cls.KIND, program, each) if is_own else None

    @classmethod
    def absorb(cls, host: Region, guest: Region) -> None:
        return None

    @property
    def functions(self) -> set[str]:
        return super().functions | {f"{ColumnReduction.KIND}_{self.name}"}

    def emit(self, configs: Sequence[ColumnConfig]) -> str:
        program, (anchor,) = self.program, self.region.anchors
        terms, pitch = program.buffers[anchor.operands[0].node], expressions.size(anchor.shape[-1])
        vector = f"at.as_whole().load(p.{terms.name} + k * kforge::chunk_pitch({pitch}))"
        load = Load("terms", terms.dtype.c_type, f"p.{program.chunk}.scaled({vector}, k)")
        return fill(
            "reduction/columns",
            name=self.name,
            extent=extent(self.region.shape),
            epilogue=adding_epilogue(program, self.region),
            term=Code("terms[i]"),
            body=SimpleNamespace(loads=[load], lines=[]),
            operator=operator_of(anchor),
            c_type="float",
            length=f"p.{program.chunk}.rows",
        )

    def headers(self, config: ColumnConfig) -> set[str]:
        return {"chunked/chunk.cuh"}
