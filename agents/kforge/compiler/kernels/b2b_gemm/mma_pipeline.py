"""Runs a chain on mma.sync: each warp takes its own rows of a tile through every GEMM."""

from typing import NamedTuple

from kforge.compiler.ir import Node
from kforge.compiler.kernels.b2b_gemm import mma_model
from kforge.compiler.kernels.b2b_gemm.config import MmaPipelineConfig
from kforge.compiler.kernels.b2b_gemm.links import Link
from kforge.compiler.kernels.b2b_gemm.pipeline import Phase, Pipeline
from kforge.compiler.kernels.b2b_gemm.printer import FragmentBody


class _Value(NamedTuple):
    """`arguments` are those of the template that holds it on chip."""

    name: str
    pointer: str
    arguments: str


class _Sum(NamedTuple):
    name: str
    c_type: str
    operands: str
    fused_sum: str | None


class MmaPipeline(Pipeline[MmaPipelineConfig]):
    def configs(self) -> list[MmaPipelineConfig]:
        return mma_model.configs(self.chain, self.device)

    def cost(self, config: MmaPipelineConfig) -> float:
        return mma_model.microseconds(self.chain, config, self.device)

    def header(self) -> str:
        if mma_model.is_deep(self.chain):
            return "b2b_gemm/mma_deep.cuh"
        return "b2b_gemm/mma_accumulators.cuh" if self.chain.accumulating else "b2b_gemm/mma_pipeline.cuh"

    def call(self, config: MmaPipelineConfig) -> str:
        rows, warps, blocks, stages = config.rows, config.warps, config.blocks, config.stages
        tiling = f"kforge::Tiling</*ROWS=*/{rows}, /*WARPS=*/{warps}, /*STAGES=*/{stages}, /*BLOCKS=*/{blocks}>"
        return f"run_{self.name}<{tiling}>(p, queue);"

    def describe(self, config: MmaPipelineConfig) -> str:
        rows, warps, blocks, stages = config.rows, config.warps, config.blocks, config.stages
        each = f"{blocks} block{'s' * (blocks > 1)} a multiprocessor"
        return f"on tiles of {rows} rows, {warps} warps, {stages} stage{'s' * (stages > 1)}, {each}"

    def emit(self) -> str:
        chain = self.chain
        return self.fill(
            "mma_pipeline",
            weights=[self._value(each, *chain.extent(each)) for each in chain.weights],
            per_column=[self._value(each)._replace(arguments=str(chain.width(each))) for each in chain.per_column],
            loaded=[self._value(each, chain.width(each)) for each in chain.loaded],
            staged=[self._value(each, chain.width(each)) for each in mma_model.staged(chain)],
            is_deep=mma_model.is_deep(chain),
            buffer_type=self.program.task.dtype.c_type if mma_model.buffered(chain) else None,
            computed=[self._value(each, chain.width(each)) for each in chain.computed],
            phases=[self._phase(link) for link in chain.row_wise],
            summed=[self._tile(each) for each in chain.summed],
            sums=[self._sum(link) for link in chain.accumulators],
        )

    def _value(self, each: Node, *extent: int) -> _Value:
        arguments = ", ".join(["Tiling", self.program.buffers[each].dtype.c_type, *map(str, extent)])
        return _Value(self.names[each], self.pointer(each), arguments)

    def _tile(self, each: Node) -> str:
        return f"{'stage' if each in self.chain.loaded else 'smem'}.{self.names[each]}"

    def _phase(self, link: Link) -> Phase:
        chain, region = self.chain, link.region
        places = {each: self._tile(each) for each in (*chain.loaded, *chain.per_column)}
        places |= {each: f"regs.{self.names[each]}" for each in chain.computed}
        stores, after, staged = region.writes, [], mma_model.staged(chain)
        if mma_model.is_deep(chain) and link is [x for x in chain.links if {*x.row_reads} & {*chain.loaded}][-1]:
            after.append("release();")
        for each in stores:
            if each in staged:
                after.append(f"{self._tile(each)}.put({places[each]});")
            if each in mma_model.buffered(chain):
                after.append(f"smem.store_buffer.store({places[each]}, {self.pointer(each)}, rows);")
            elif each in chain.stored:
                source = self._tile(each) if each in staged else places[each]
                after.append(f"{source}.store(p.{self.program.buffers[each].name}, rows);")
        call = f"for_each_fragment<Tiling, {chain.width(stores[0])}>(rows"
        if link.weights:
            left, right = region.anchors[0].operands
            transposed = str(right.axes[0] < right.axes[1]).lower()
            operand = places[left.node] + ".get()" * (left.node in chain.loaded)
            call = f"warp_gemm</*TRANSPOSED=*/{transposed}>(rows, {operand}, smem.{self.names[right.node]}"
        body = FragmentBody(self.program, region, places)
        body.store(stores)
        return Phase(region.name, call, bool(link.weights), body, after)

    def _sum(self, link: Link) -> _Sum:
        arguments, fused_sum = (
            ["Tiling", *map(str, self.chain.extent(link.region.anchors[0]))],
            self.chain.fused_sums.get(link),
        )
        if fused_sum:
            arguments.append(f"kforge::FusedSum::{'LEFT' if fused_sum.operands[0] is link.operands[0] else 'RIGHT'}")
        c_type = f"Mma{'Accumulator' if link.is_gemm else 'ColumnSums'}<{', '.join(arguments)}>"
        operands = ", ".join(map(self._tile, link.operands))
        return _Sum(link.region.name, c_type, operands, fused_sum.region.name if fused_sum else None)
