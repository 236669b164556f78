"""A GEMM whose main loop also sums its left operand over K, such as `dh.sum(0)` beside `dh.T @ x`."""

import dataclasses
from collections.abc import Iterator, Sequence

from kforge.compiler.ir import Edge
from kforge.compiler.kernels.gemm.config import Engine, GemmConfig
from kforge.compiler.kernels.gemm.kernel import Gemm
from kforge.compiler.kernels.reduction.columns import ColumnReduction
from kforge.compiler.schedule.moves import Move
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Refusal, Region
from kforge_toolchain.device import Device
from kforge_toolchain.task import Sizes

_ENGINES = (Engine.MMA, Engine.TF32X3, Engine.TF32, Engine.WGMMA)


class GemmWithReduction(Gemm):
    """It is one more argument of the GEMM's own template, and so has that one's name."""

    ANY_SIZE, MOVE, PING_PONGS = False, Move.FUSE_REDUCTIONS, False
    IDEA = "column sums are fused into the GEMM that reads the same tensor"

    @classmethod
    def match(cls, program: Program, device: Device) -> Iterator[Fusion | Refusal]:
        vectors = (each for each in program.regions(ColumnReduction.KIND) if len(each.shape) == 1)
        sums = {each.anchors[0].operands[0]: each for each in vectors if each.anchors[0].op == "sum"}
        for gemm in (each for each in program.regions(cls.KIND) if len(each.shape) == 2):
            left = gemm.anchors[0].operands[0]
            # The sum has no axis of columns
            if total := sums.get(Edge(left.node, tuple(max(axis - 1, 0) for axis in left.axes))):
                yield Fusion(dataclasses.replace(gemm), [gemm, total])

    def _configs(self, sizes: Sizes, *wanted: Engine) -> list[GemmConfig]:
        plain = super()._configs(sizes, *filter(_ENGINES.__contains__, wanted))
        return [config.model_copy(update={"left_sums": True}) for config in plain]

    def adapt(self, config: GemmConfig) -> GemmConfig | str:
        if config.engine not in _ENGINES:
            return f"a GEMM on {config.engine} cannot sum its left operand"
        taken = super().adapt(config)
        return taken if isinstance(taken, str) else taken.model_copy(update={"left_sums": True})

    @property
    def finishes(self) -> Sequence[Region]:
        return self.fusion.parts[1:]

    def describe(self, config: GemmConfig) -> str:
        return f"{super().describe(config)}, sums {self.finishes[0].name} too"
