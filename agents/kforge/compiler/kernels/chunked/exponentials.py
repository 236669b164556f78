"""The logits' GEMM together with the row kernel, as in chunked/exponentials.cuh."""

from collections.abc import Iterator, Sequence

from kforge.compiler.ir import Node
from kforge.compiler.ir.sizes import ONE, ZERO, written
from kforge.compiler.kernels import expressions
from kforge.compiler.kernels.chunked import factors
from kforge.compiler.kernels.chunked.gemm import ChunkGemm
from kforge.compiler.kernels.chunked.rows import ChunkRows
from kforge.compiler.kernels.gemm.config import Engine, GemmConfig
from kforge.compiler.kernels.gemm.kernel import under_tma_limit
from kforge.compiler.kernels.gemm.model import Problem
from kforge.compiler.kernels.printer import Body, Place, Stored, home
from kforge.compiler.kernels.statistics.kernel import holds_finished_strips
from kforge.compiler.kernels.templating import fill
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Refusal, Region, merged, unfused
from kforge_toolchain.device import Device
from kforge_toolchain.task import Sizes

_INSTRUCTIONS = 8  # for an element: the time of one exponential
_OTHER_KERNELS_US = 20.0  # for a chunk


class ChunkExponentials(ChunkGemm):
    ANY_SIZE, REVERSIBLE = False, True
    IDEA = "the logits' GEMM stores exponentials, and the GEMMs that read them apply each row's factor"

    def __init__(self, program: Program, fusion: Fusion, device: Device) -> None:
        super().__init__(program, fusion, device)
        self._rows = ChunkRows(program, unfused(fusion.parts[1]), device)
        softmax = factors.find(program, self._rows.region)
        assert not isinstance(softmax, str)
        self._softmax = softmax

    @classmethod
    def match(cls, program: Program, device: Device) -> Iterator[Fusion | Refusal]:
        for rows in program.regions(ChunkRows.KIND):
            gemm = next(each for each in program.regions(cls.KIND) if program.loop.logits in each.members)
            if isinstance(found := factors.find(program, rows), str):
                yield Refusal([gemm, rows], found)
            else:
                region = merged([gemm, rows], gemm, f"{gemm.name}_with_{rows.name}")
                yield Fusion(region, [gemm, rows], forwarded={(rows, program.loop.logits)})

    @property
    def is_optional(self) -> bool:
        """It takes longer than its parts where logits lie far apart."""
        return True

    @property
    def stored(self) -> Sequence[Stored]:
        return [Stored(self.anchor, self.anchor)]

    # ---- Planning

    def _problem(self, sizes: Sizes) -> Problem:
        return super()._problem(sizes)._replace(instructions=_INSTRUCTIONS)

    def _takes(self, config: GemmConfig) -> bool:
        return config.engine in (Engine.MMA, Engine.WGMMA) and holds_finished_strips(config) and super()._takes(config)

    def cost(self, config: GemmConfig, sizes: Sizes) -> float:
        return super().cost(config, sizes) + _OTHER_KERNELS_US * self._count_chunks(sizes)

    def conditions(self, config: GemmConfig) -> list[str]:
        return super().conditions(config) + under_tma_limit([self.n])

    def on_chip(self) -> set[Node]:
        return set()

    # ---- Emitting

    @property
    def finishes(self) -> Sequence[Region]:
        return [self._rows.region]

    @property
    def functions(self) -> set[str]:
        return super().functions | {f"shifts_{self.name}", f"redo_{self.name}"}

    def headers(self, config: GemmConfig) -> set[str]:
        return super().headers(config) | {"chunked/exponentials.cuh", "chunked/rows.cuh"}

    def takes_scratch(self, config: GemmConfig) -> bool:
        return True

    def reserves(self) -> list[str]:
        operand = self._softmax.operand
        sizes = map(expressions.size, (self.program.loop.extent[0], operand.shape[-1] if operand else ZERO))
        return [f"const auto {self.name}_job = kforge::Exponentials::take(queue, {', '.join(map(str, sizes))});"]

    def call(self, config: GemmConfig) -> str:
        return super().call(config).replace("p, queue, ", f"p, queue, {self.name}_job, ")

    def emit(self, configs: Sequence[GemmConfig]) -> str:
        program, softmax, rows = self.program, self._softmax, self._rows.region
        of_row = {softmax.top: "top", softmax.total: "total"} | ({softmax.pick: "picked"} if softmax.pick else {})
        of_element = of_row | {softmax.power: "power", softmax.is_hot: "is_hot"}
        operand, clamped = softmax.operand, f"return kforge::wrap(hot(at), {expressions.size(self.n)});"
        return fill(
            "chunked/exponentials",
            name=self.name,
            operands=self._operands(),
            label=_Printer(program, rows, {}).column_of(softmax.pick) if softmax.pick else [clamped],
            hot=_Printer(program, rows, {}).returning(softmax.hot),
            scores=_Printer(program, rows, {self.anchor: "total[i]"}).filling("scores", softmax.scores),
            gradient=_Printer(program, rows, of_element).returning((softmax.gradient, home(softmax.gradient))),
            stores=_Printer(program, rows, of_row).storing([x for x in rows.writes if x is not softmax.gradient]),
            chunk=f"p.{program.chunk}",
            logits=self._pointer(self.anchor),
            powers=self._pointer(softmax.gradient),
            pitch=self._rows_of(self.anchor, self.n)[1],
            operand=self._rows_of(operand, operand.shape[-1])[0] if operand else "nullptr",
            pointers=self._pointers(),
            sizes=[expressions.size(size) for size in (self.batches, self.m, self.n, self.k)],
            strides=map(expressions.size, (self.k, ONE) if self.right_k_major else (ONE, self.n)),
            redo_rows=self._rows.call(self._rows.general(())),
        )


class _Printer(Body):
    """The body of one of the functions of a `Softmax`."""

    _HAS_NEIGHBOURS = False

    def returning(self, place: Place) -> list[str]:
        value = self._value(*place)
        return [*self.lines, f"return {value};"]

    def column_of(self, pick: Node) -> list[str]:
        column = expressions.size(written(pick.operands[0].indices[-1]), self._loops_of(pick, home(pick), self._value))
        return [*self.lines, f"return {column};"]

    def filling(self, array: str, each: Node) -> "_Printer":
        self._names.claim(array)
        self.lines.append(f"{array}[i] = {self._value(each, home(each))};")
        return self

    def storing(self, results: Sequence[Node]) -> list[str]:
        for each in results:
            name, dtype = self._program.buffers[each]
            self.lines.append(f"p.{name}[at.row] = {dtype.c_type}({self._value(each, home(each))});")
        return self.lines
