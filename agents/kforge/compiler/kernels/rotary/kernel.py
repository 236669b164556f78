"""A GEMM with a rotary embedding, or other work on pairs of a head's columns, as its epilogue."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kforge.compiler.ir import Number
from kforge.compiler.kernels import epilogue
from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule, GemmConfig, WgmmaConfig
from kforge.compiler.kernels.gemm.joined import JoinedGemm
from kforge.compiler.kernels.gemm.kernel import Gemm, under_tma_limit
from kforge.compiler.kernels.gemm.model import Problem
from kforge.compiler.kernels.pointwise.kernel import Pointwise
from kforge.compiler.kernels.rotary.pairs import NoPairs, Pairs
from kforge.compiler.kernels.rotary.printer import FRAGMENT, TOTALS, PairsBody
from kforge.compiler.schedule.aliases import count_batch_axes
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Refusal, merged
from kforge.compiler.schedule.work import epilogue_instructions
from kforge_toolchain.device import Device
from kforge_toolchain.task import Sizes

_INSTRUCTIONS_PER_US = 128 * 1750  # of a multiprocessor. The tensor cores idle during an epilogue.
_LOAD_INSTRUCTIONS, _PICK_INSTRUCTIONS = 2, 5  # estimates for an element: as part of a vector, and by itself


@dataclass(frozen=True, eq=False, kw_only=True)
class _Rotary(Fusion):
    pairs: Pairs


class RotaryGemm(JoinedGemm):
    """Its parts are the GEMM and a pointwise kernel."""

    ENGINES, PING_PONGS = (Engine.MMA, Engine.WGMMA), False
    IDEA = "a rotary embedding is its projection's epilogue"
    fusion: _Rotary

    def __init__(self, program: Program, fusion: Fusion, device: Device) -> None:
        super().__init__(program, fusion, device)
        self._pairs = pairs = self.fusion.pairs
        self._plain = [each for each in self.stored if each.value in fusion.parts[0].writes]
        self._source = None
        if pairs.width % FRAGMENT or pairs.rows != tuple(range(len(pairs.rows))):  # TMA stores the GEMM's own rows
            self._results = []

    @classmethod
    def match(cls, program: Program, device: Device) -> Iterator[Fusion | Refusal]:
        for reader in program.regions(Pointwise.KIND):
            viewed = {read.node for read in reader.reads if read.loops is None}
            for gemm in (each for each in program.cover.needs(reader) if each.kind == cls.KIND):
                if viewed.isdisjoint(gemm.members) or count_batch_axes(gemm.anchors[0]) or len(reader.shape) < 2:
                    continue
                try:
                    pairs = Pairs(program, gemm, reader)
                except NoPairs:
                    continue  # the plain epilogue's refusal says why
                parts, forwarded = [gemm, reader], {(reader, each) for each in gemm.members}
                yield _Rotary(merged(parts, gemm, f"{gemm.name}_with_{reader.name}"), parts, forwarded, pairs=pairs)

    @property
    def is_optional(self) -> bool:
        return True

    @cached_property
    def _body(self) -> PairsBody:
        reader = self.fusion.parts[1]
        body = PairsBody(self.program, replace(self.region, shape=reader.shape), self._pairs)
        body.store_in(each for each in self.stored if each not in self._plain)
        return body

    # ---- Planning

    def _engines(self, sizes: Sizes) -> list[Engine]:
        """A skinny GEMM gains more as half of a dual one."""
        is_other = Engine.SKINNY in Gemm._engines(self, sizes) or not self._pairs.pinned.items() <= sizes.items()
        return [] if is_other or not self._fits_tma(sizes) else super()._engines(sizes)

    def _problem(self, sizes: Sizes) -> Problem:
        """Its `cost` counts the epilogue's instructions."""
        return super()._problem(sizes)._replace(instructions=0)

    def _configs(self, sizes: Sizes, *wanted: Engine) -> list[GemmConfig]:
        return list(filter(self._holds_pairs, super()._configs(sizes, *wanted)))

    def _holds_pairs(self, config: GemmConfig) -> bool:
        """Whether each warp ends with whole sums for both columns of its pairs."""
        if config.splits > 1 or config.tile.n % (2 * self._pairs.distance):
            return False
        if isinstance(config, WgmmaConfig):
            return config.epilogue is not EpilogueSchedule.CLUSTER_SPLIT_K and not self._would_spill(config)
        return config.tile.m >= 64

    def _would_spill(self, config: WgmmaConfig) -> bool:
        """As ptxas has it: with tables at positions that are data, or with many tables and a second result."""
        if config.epilogue is EpilogueSchedule.DIRECT and self._plain and self._body.loads[2:]:
            return True
        return self._pairs.looks_up and config.tile.m * config.tile.n > 128 * 128

    def cost(self, config: GemmConfig, sizes: Sizes) -> float:
        picks = sum(line.count("kforge::widen(") for line in self._body.lines)
        each = epilogue_instructions(self.program, self.fusion.parts[1:])
        each += _LOAD_INSTRUCTIONS * len(self._body.loads) + _PICK_INSTRUCTIONS * picks
        rate = _INSTRUCTIONS_PER_US * self.device.multiprocessors
        return super().cost(config, sizes) + self.m.at(sizes) * self.n.at(sizes) * each / rate

    def conditions(self, config: GemmConfig) -> list[str]:
        pinned = [f"p.{name} == {size}" for name, size in self._pairs.pinned.items()]
        return list(dict.fromkeys([*pinned, *under_tma_limit([self.m, self.n]), *super().conditions(config)]))

    # ---- Emitting

    def headers(self, config: GemmConfig) -> set[str]:
        return super().headers(config) | {"gemm/rotary.cuh"}

    def _operands(self) -> str:
        return f"kforge::WideWarps<{super()._operands()}, {max(2 * self._pairs.distance, 32)}>"

    def _functor(self) -> str:
        return f"Epilogue_{self.name}{{{{p}}, {{p}}}}"

    def _epilogue(self, tma: bool) -> str:
        scope, pairs = f"parts_{self.name}", self._pairs
        functors = [epilogue.printed("rotated", self._body, TOTALS, Number.FLOAT, None, tma)]
        for name, size in pairs.pinned.items():
            functors[0] = re.sub(rf"\bp\.{name}\b", f"int64_t({size})", functors[0])
        parameters = [f"/*DISTANCE=*/{pairs.distance}", f"/*WIDTH=*/{pairs.width}", f"{scope}::Epilogue_rotated"]
        if self._plain:
            gemm = replace(self.fusion.parts[0], name="plain")
            functors.append(epilogue.functor(self.program, gemm, stored=self._plain, tma=tma))
            parameters += [f"{scope}::Epilogue_plain", str(len(self._plain))]
        alias = f"using Epilogue_{self.name} = kforge::Rotary<{', '.join(parameters)}>;"
        return "\n".join([f"namespace {scope} {{", *functors, "}", alias])
