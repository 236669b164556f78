"""A GEMM on wgmma whose tile holds whole rows, and whose epilogue multiplies them by a narrow matrix."""

import dataclasses
from collections.abc import Iterator, Sequence

from kforge.compiler.ir import Node
from kforge.compiler.kernels import expressions
from kforge.compiler.kernels.gemm import wgmma_model
from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule, GemmConfig, WgmmaConfig
from kforge.compiler.kernels.gemm.joined import JoinedGemm
from kforge.compiler.kernels.gemm.kernel import Gemm
from kforge.compiler.kernels.printer import Stored
from kforge.compiler.schedule.moves import Move
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Refusal, Region, unfused
from kforge_toolchain.device import Device
from kforge_toolchain.task import Sizes

_SECOND_N = 32  # as in b2b_gemm/epilogue.cuh


class EpilogueGemm(JoinedGemm):
    """Each of the two keeps its epilogue, and the first result reaches memory even if nothing else reads it."""

    MOVE, ENGINES, PING_PONGS = Move.FUSE_PRODUCTS, (Engine.WGMMA,), False
    IDEA = "a narrow GEMM runs in the epilogue that makes its left operand"

    def __init__(self, program: Program, fusion: Fusion, device: Device) -> None:
        super().__init__(program, fusion, device)
        self._second = Gemm(program, unfused(fusion.parts[1]), device)

    @classmethod
    def match(cls, program: Program, device: Device) -> Iterator[Fusion | Refusal]:
        cover = program.cover
        edges = [(first, second) for second in program.regions(cls.KIND) for first in cover.needs(second)]
        for first, second in sorted(edges, key=lambda edge: cover.regions.index(edge[0])):
            left = second.anchors[0].operands[0].node
            if first.kind == cls.KIND and left in first.members and left.shape == first.shape and _is_by_rows(second):
                once = [read.node for read in second.reads].count(left) == 1
                region = dataclasses.replace(first, name=f"{first.name}_then_{second.name}")
                yield Fusion(region, [first, second], forwarded=[(second, left)] * once)

    @property
    def stored(self) -> Sequence[Stored]:
        return [Stored(each, each) for each in self.region.writes]

    def _configs(self, sizes: Sizes, *wanted: Engine) -> list[GemmConfig]:
        if self._second.portable is not Engine.MMA or self._second.n.at(sizes) > _SECOND_N:
            return []
        found = []
        for config in super()._configs(sizes, *wanted):
            m, n, _ = config.tile
            assert isinstance(config, WgmmaConfig)
            if config.epilogue is EpilogueSchedule.TMA_STORE and n >= self.n.at(sizes) and n % 64 == 0:
                beside = (n * 2 + m * 4) * _SECOND_N
                stages = min(config.stages, wgmma_model.stages_beside(config, len(self._results), beside))
                found += [config.model_copy(update={"stages": stages})] * (stages >= 3)
        return list(dict.fromkeys(found))

    def first_configs(self, sizes: Sizes) -> list[GemmConfig]:
        return self.configs(sizes)

    @property
    def finishes(self) -> Sequence[Region]:
        return [self._second.region]

    def on_chip(self) -> set[Node]:
        return set()

    def headers(self, config: GemmConfig) -> set[str]:
        return super().headers(config) | {"b2b_gemm/epilogue.cuh"}

    def _functor(self) -> str:
        second = self._second
        parts = [f"Epilogue_{second.name}{{p}}", self._pointer(second.right.node), str(expressions.size(second.n))]
        return f"kforge::with_second_gemm({super()._functor()}, {', '.join(parts)})"

    def _epilogue_schedule(self, config: WgmmaConfig) -> str:
        second = self._second
        result = [each.value for each in self._results].index(second.left.node)
        weights = f"{second.dtypes[1].c_type}, kforge::Major::{'K' if second.right_k_major else 'MN'}"
        parameters = [super()._epilogue_schedule(config), weights, *[f"/*RESULT=*/{result}"] * (result > 0)]
        return f"\n      kforge::BackToBack<{', '.join(parameters)}>"

    def conditions(self, config: GemmConfig) -> list[str]:
        limits = ((self.n, config.tile.n), (self._second.n, _SECOND_N))
        fit = [f"{expressions.size(size)} <= {most}" for size, most in limits if not isinstance(size.head, int)]
        return super().conditions(config) + fit


def _is_by_rows(gemm: Region) -> bool:
    """Whether it multiplies the rows of its left operand by one matrix."""
    (left, right), axes = gemm.anchors[0].operands, len(gemm.shape)
    return left.axes == (*range(axes - 1), axes) and sorted(right.axes) == [axes - 1, axes]
