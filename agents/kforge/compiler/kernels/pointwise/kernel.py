"""One vector of eight elements a thread."""

from collections.abc import Sequence

from kforge.compiler.ir import Node
from kforge.compiler.ir.sizes import count
from kforge.compiler.kernels.printer import Body
from kforge.compiler.kernels.templating import extent, fill
from kforge.compiler.schedule.kernel import Kernel
from kforge.compiler.schedule.plan import Config
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import ELEMENTWISE, Fusion, Refusal, Region, aligned, merged
from kforge_toolchain.task import Sizes


class PointwiseConfig(Config):
    TAG = "pointwise"


class Pointwise(Kernel[PointwiseConfig]):
    KIND, CONFIG = "pointwise", PointwiseConfig
    IDEA = "elementwise work is fused, eight elements a thread"

    @classmethod
    def seed(cls, program: Program, each: Node) -> Region | None:
        return Region(cls.KIND, each.shape, [each], program.reads(each)) if each.kind in ELEMENTWISE else None

    @classmethod
    def absorb(cls, host: Region, guest: Region) -> Fusion | Refusal | None:
        if host.kind != guest.kind or host.shape != guest.shape:
            return None
        return Fusion(merged([host, guest], host), [host, guest], forwarded=aligned(guest))

    def configs(self, sizes: Sizes) -> list[PointwiseConfig]:
        return [PointwiseConfig()]

    def cost(self, config: PointwiseConfig, sizes: Sizes) -> float:
        return 1.0

    def emit(self, configs: Sequence[PointwiseConfig]) -> str:
        region = self.region
        # As one long row, a flat region is aligned at any size
        shape = (count(region.shape),) if self.program.is_flat(region) else region.shape
        body = Body(self.program, region, {}).store(region.writes)
        needs_neighbours = any("at.index(0)" in load.call for load in body.loads)
        spreads = not needs_neighbours and any(self.program.buffers[each].dtype.size == 4 for each in region.writes)
        return fill("pointwise/pointwise", name=self.name, extent=extent(shape), body=body, spreads=spreads)

    def call(self, config: PointwiseConfig) -> str:
        return f"run_{self.name}(p, queue);"

    def headers(self, config: PointwiseConfig) -> set[str]:
        return {"pointwise/grid.cuh"}

    def describe(self, config: PointwiseConfig) -> str:
        return "one elementwise pass"
