"""A GEMM whose epilogue takes statistics of its rows by tile, and a second kernel that finishes each row."""

from collections.abc import Iterator, Sequence

from kforge.compiler.kernels import epilogue, expressions
from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule, GemmConfig, WgmmaConfig
from kforge.compiler.kernels.gemm.joined import JoinedGemm
from kforge.compiler.kernels.gemm.kernel import Gemm, multiples_of_8
from kforge.compiler.kernels.gemm.model import Problem
from kforge.compiler.kernels.pointwise.kernel import Pointwise
from kforge.compiler.kernels.printer import Stored
from kforge.compiler.kernels.reduction.row_fusions import ROWS
from kforge.compiler.kernels.statistics.formulas import Form, Formulas, NeedsWholeRows
from kforge.compiler.kernels.statistics.printer import FinishBody, TermsBody
from kforge.compiler.kernels.templating import fill
from kforge.compiler.schedule.aliases import count_batch_axes
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Refusal, Region, merged
from kforge.compiler.schedule.work import instructions
from kforge_toolchain.device import Device
from kforge_toolchain.task import Sizes

_LEAST_COLUMNS = 64  # a narrower result costs little to store, and may suit a back-to-back GEMM
_SCHEDULES = (EpilogueSchedule.DIRECT, EpilogueSchedule.TMA_STORE)

# Estimates. The tensor cores idle during an epilogue, so its instructions add to the time.
_INSTRUCTIONS = {Form.FOLD: 1, Form.EXP_SUM: 9, Form.SQUARES: 5, Form.PICK: 1}  # for an element
_LOAD_INSTRUCTIONS = 16  # of a matrix, which a lane reads in the accumulators' layout
_INSTRUCTIONS_PER_US, _FINISH_US = 128 * 1750, 2.0  # of a multiprocessor


class GemmWithStatistics(JoinedGemm):
    """Its parts are the GEMM, a row kernel that stores only `weighted` rows, and those that pick an element a row."""

    ENGINES, PING_PONGS = (Engine.MMA, Engine.TF32X3, Engine.TF32, Engine.WGMMA), False
    IDEA = "a GEMM's epilogue takes the statistics of its rows"

    def __init__(self, program: Program, fusion: Fusion, device: Device) -> None:
        super().__init__(program, fusion, device)
        gemm, *after = fusion.parts
        self._formulas = Formulas(program, gemm, after)
        storing = [gemm, *(part for part in after if not program.weighted.isdisjoint(part.writes))]
        is_stored_from = bool(self.stored) and any(read.node is self._source for x in storing for read in x.reads)
        self._source = self._source if is_stored_from else None

    @classmethod
    def match(cls, program: Program, device: Device) -> Iterator[Fusion | Refusal]:
        for gemm in program.regions(cls.KIND):
            widest = max(map(gemm.shape[-1].at, program.task.shapes.values()))
            if count_batch_axes(gemm.anchors[0]) or widest < _LEAST_COLUMNS:
                continue
            readers = [x for x in program.cover.regions if any(read.node in gemm.members for read in x.reads)]
            picks = [each for each in readers if each.kind == Pointwise.KIND and each.shape == gemm.shape[:-1]]
            for rows in (each for each in readers if each.kind == ROWS and each.shape == gemm.shape and each.anchors):
                yield _offer(program, [gemm, *sorted([rows, *picks], key=program.cover.regions.index)])

    @property
    def is_optional(self) -> bool:
        return any(each.value in self.program.weighted for each in self.stored)

    @property
    def stored(self) -> Sequence[Stored]:
        return [each for each in super().stored if each.value.shape == self.region.shape]

    # ---- Planning

    def _problem(self, sizes: Sizes) -> Problem:
        """With nothing to store, the length of the result's rows does not matter. Its `cost` counts instructions."""
        problem = super()._problem(sizes)._replace(instructions=0)
        return problem if self.stored else problem._replace(n=-(-problem.n // 8) * 8)

    def _engines(self, sizes: Sizes) -> list[Engine]:
        """Unlike other joined GEMMs it takes padded operands. Rows that it stores must be aligned."""
        if self.stored and self.n.at(sizes) % 8:
            return []
        return [each for each in Gemm._engines(self, sizes) if each in self.ENGINES]

    def _configs(self, sizes: Sizes, *wanted: Engine) -> list[GemmConfig]:
        return list(filter(holds_finished_strips, super()._configs(sizes, *wanted)))

    def cost(self, config: GemmConfig, sizes: Sizes) -> float:
        maps = (x for x in self._formulas.computed if x.shape == self.region.shape and x.operands and not x.over)
        each = sum(_INSTRUCTIONS[x.form] for x in self._formulas.statistics) + _LOAD_INSTRUCTIONS * len(
            self._tile_reads
        )
        each += sum(instructions(self.program, x) for x in maps if x not in self._formulas.late)
        rate = _INSTRUCTIONS_PER_US * self.device.multiprocessors
        return super().cost(config, sizes) + self.m.at(sizes) * self.n.at(sizes) * each / rate + _FINISH_US

    def conditions(self, config: GemmConfig) -> list[str]:
        if self.stored:
            return super().conditions(config) + multiples_of_8([self.n])
        is_padded = isinstance(config, WgmmaConfig) and config.padded
        met = multiples_of_8([self.n] * (is_padded or self.n not in self._lengths))
        return [each for each in super().conditions(config) if each not in met]

    # ---- Emitting

    def headers(self, config: GemmConfig) -> set[str]:
        return super().headers(config) | {"statistics/epilogue.cuh"}

    def takes_scratch(self, config: GemmConfig) -> bool:
        return True

    def emit(self, configs: Sequence[GemmConfig]) -> str:
        program, region, parts = self.program, self.region, self.fusion.parts
        tma = any(isinstance(x, WgmmaConfig) and x.epilogue is EpilogueSchedule.TMA_STORE for x in configs)
        terms = TermsBody(program, region, self._formulas)
        results = (each for part in parts[1:] for each in program.needed(part, parts) if each.shape != region.shape)
        return fill(
            "statistics/statistics",
            name=self.name,
            operands=self._operands(),
            stores=bool(self.stored),
            epilogue=self._epilogue(tma),
            terms=terms,
            fields=list(terms.fields.values()),
            finish=FinishBody(program, region, self._formulas, terms).store(results),
            length=expressions.size(region.shape[-2]),
            pointers=self._pointers(),
            sizes=[expressions.size(size) for size in (self.batches, self.m, self.n, self.k)],
            tma=self._tma_tensors() if tma else None,
        )

    def _epilogue(self, tma: bool) -> str:
        if not self.stored:
            return f"using Epilogue_{self.name} = kforge::NoStores;"
        return epilogue.functor(self.program, self.region, None, self.stored, (), self._source, tma)


def _offer(program: Program, parts: Sequence[Region]) -> Fusion | Refusal:
    gemm, *after = parts
    reads = [(part, read) for part in after for read in part.reads]
    try:
        whole = {each for part in after for each in part.writes if each.shape == gemm.shape}
        is_early = whole <= program.weighted and not any(part.deferred for part in after)
        if not is_early or not whole.isdisjoint((formulas := Formulas(program, gemm, after)).late):
            raise NeedsWholeRows("each element needs the statistics of its whole row")
    except NeedsWholeRows as reason:
        return Refusal(parts, str(reason))
    # An extreme of the exact values might equal none of the rounded ones
    is_extreme = any(each.over and each.op in ("max", "min") and each not in program.smooth for each in formulas.of)
    if is_extreme and any(program.buffers[each].dtype.size < 4 for each in program.needed(gemm, parts)):
        return Refusal(parts, "a maximum or minimum is compared, and the result is stored rounded")
    elsewhere = {
        (part, read.node)
        for part, read in reads
        if not (read.is_aligned or (read.loops is None and read.node in gemm.members))
    }
    forwarded = {(part, read.node) for part, read in reads} - elsewhere
    return Fusion(merged(parts, gemm, f"{gemm.name}_with_{after[-1].name}"), parts, forwarded)


def holds_finished_strips(config: GemmConfig) -> bool:
    """Whether each warp ends with whole sums in its accumulators, for a multiple of 32 columns."""
    if isinstance(config, WgmmaConfig):
        return config.splits == 1 and config.epilogue in _SCHEDULES
    return config.splits == 1 and config.tile.m >= 64 and config.tile.n >= 64
