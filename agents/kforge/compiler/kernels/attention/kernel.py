"""Attention's kernel. Each reader of the scores is a sweep by itself, and sweeps over the same scores then join.

The forward pass is a maximum, which a sum and a GEMM join by an online softmax. The backward pass is one sweep for dQ,
and one over the transposed scores for dK and dV. No block adds to another's results, so they repeat bit for bit.
`backward` offers the two as one kernel.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

from kforge.compiler.ir import Node
from kforge.compiler.ir.sizes import Size
from kforge.compiler.kernels import epilogue, expressions
from kforge.compiler.kernels.attention import config as model
from kforge.compiler.kernels.attention.config import (
    AttentionConfig,
    MmaAttentionConfig,
    Problem,
    TmaAttentionConfig,
    WgmmaAttentionConfig,
)
from kforge.compiler.kernels.attention.frame import Frame
from kforge.compiler.kernels.attention.functor import Functor
from kforge.compiler.kernels.attention.region import SweepRegion
from kforge.compiler.kernels.pointwise.kernel import Pointwise
from kforge.compiler.kernels.templating import fill
from kforge.compiler.schedule.kernel import Kernel
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Read, Refusal, Region
from kforge.compiler.schedule.scores.matrices import WIDEST_HEAD
from kforge.compiler.schedule.scores.sweeps import places
from kforge_toolchain.device import Device
from kforge_toolchain.task import Sizes

_PLAIN_LINES, _SOFTMAX_REGISTERS = 10, 16  # the statements of a causal softmax's gradient; what an online one holds
_PLAIN_SLOWDOWN = 1e6  # it is never worth timing


class Attention(Kernel[AttentionConfig]):
    KIND, CONFIG = "attention", AttentionConfig
    IDEA = "attention's scores stay in registers, and each kernel that needs them computes them again"

    # ---- Matching

    @classmethod
    def seed(cls, program: Program, each: Node) -> Region | None:
        if not (sweep := program.scores.sweeps.get(each)):
            return None
        reads = [Read(operand.source, None) for operand in sweep.operands]
        for inner, loops in places([sweep.term], program.cuts):
            if read := inner if inner in program.cuts else inner.source:
                reads.append(Read(read, loops if inner in program.scores.sweeps else None))
        return SweepRegion(cls.KIND, each.shape, [each], list(dict.fromkeys(reads)), each.over, program=program)

    @classmethod
    def absorb(cls, host: Region, guest: Region) -> Fusion | Refusal | None:
        if not isinstance(host, SweepRegion) or not any(read.node in host.members for read in guest.reads):
            return None
        if isinstance(guest, SweepRegion):
            return host.with_softmax(guest)
        return host.with_epilogue(guest) if guest.kind == Pointwise.KIND else None

    @classmethod
    def match(cls, program: Program, device: Device) -> Iterator[Fusion | Refusal]:
        """Sweeps that do not need each other, as dK and dV, share their scores.

        A softmax is joined here where its values are computed only after its maximum.
        """
        for guest in program.regions(cls.KIND):
            others = program.regions(cls.KIND)
            for host in others[: others.index(guest)] if guest in program.cover else ():
                if guest in program.cover and isinstance(host, SweepRegion):
                    offer = cls.absorb(host, guest) if host.frame.peak else host.beside(guest)
                    yield from [offer] if offer else ()

    # ---- Planning

    @property
    def _swept(self) -> SweepRegion:
        assert isinstance(self.region, SweepRegion)
        return self.region

    @cached_property
    def _frame(self) -> Frame:
        return self._swept.frame

    @cached_property
    def _functor(self) -> Functor:
        return Functor(self.program, self._frame)

    def _problem(self, sizes: Sizes) -> Problem:
        frame, first = self._frame, self._functor.first
        batches, row_groups, rows, column_groups, columns = (each.at(sizes) for each in frame.extent)
        return Problem(
            batches=batches,
            row_groups=row_groups,
            rows=rows,
            column_groups=column_groups,
            columns=columns,
            widths=tuple(each.width.at(sizes) for each in frame.streams),
            products=len(frame.products),
            results=frame.weighed,
            summed=frame.count(frame.summed).at(sizes) if frame.is_matrix else 0,
            element_bytes=self.program.task.dtype.size,
            batch_bytes=self._functor.printer.batch.size,
            row_bytes=self._functor.printer.row.size,
            column_bytes=self._functor.printer.column.size,
            aligned=all(step.at(sizes) % 8 == 0 for step in frame.steps),
            strided=bool(frame.pitches),
            masked=bool(first.masks),
            loads=first.loads,
            busy=max(len(first.lines) - _PLAIN_LINES, 0) + _SOFTMAX_REGISTERS * bool(frame.peak),
        )

    def configs(self, sizes: Sizes) -> Sequence[AttentionConfig]:
        return [*self.first_configs(sizes), *model.wgmma_configs(self._problem(sizes), self.device)]

    def first_configs(self, sizes: Sizes) -> Sequence[AttentionConfig]:
        return list(model.configs(self._problem(sizes), self.device)) or self.simplest_configs(sizes)

    def simplest_configs(self, sizes: Sizes) -> Sequence[AttentionConfig]:
        return [AttentionConfig()]

    def cost(self, config: AttentionConfig, sizes: Sizes) -> float:
        if not isinstance(config, MmaAttentionConfig):
            return _PLAIN_SLOWDOWN
        return model.microseconds(config, self._problem(sizes), self.device)

    def general(self, timed: Sequence[AttentionConfig]) -> AttentionConfig:
        """The widest that is timed. Where the task allows wider heads, one more kernel takes those."""
        if any(each.moves for each in timed):
            shapes = self.program.task.shapes.values()
            timed = [min(self.first_configs(sizes), key=partial(self.cost, sizes=sizes)) for sizes in shapes]
        tiled = [each for each in timed if isinstance(each, MmaAttentionConfig)]
        if not tiled:
            return timed[0]
        config = max(tiled, key=lambda each: (each.widths, not each.aligned, each.rows))
        config = config.model_copy(update={"grid": config.blocks * self.device.multiprocessors})
        room = WIDEST_HEAD // (2 if max(config.widths) < WIDEST_HEAD // 2 else 1)
        pairs = zip(self._frame.streams, config.widths, strict=True)
        widths = tuple(width if each.width.never_above(Size.of(width)) else room for each, width in pairs)
        if widths == config.widths:
            return config
        problem = self._problem(next(iter(self.program.task.shapes.values())))._replace(widths=widths, aligned=True)
        options = (each for each in model.configs(problem, self.device) if each.grid)
        wider = min(options, key=lambda each: model.microseconds(each, problem, self.device), default=None)
        return config.model_copy(update={"wider": wider})

    # ---- Emitting

    def emit(self, configs: Sequence[AttentionConfig]) -> str:
        is_tiled = any(isinstance(each, MmaAttentionConfig) for each in configs)
        return self._filled("attention/attention", configs, is_tiled=is_tiled)

    def _epilogue(self, region: SweepRegion, result: Node) -> Region:
        return region.epilogue(result)

    def _filled(self, template: str, configs: Sequence[AttentionConfig], **values: object) -> str:
        program, frame = self.program, self._frame
        totals = {each.anchor: (f"sum_{n}", f"totals.sums[{n}]") for n, each in enumerate(frame.sums)}
        totals |= {frame.peak.anchor: ("peak", "totals.peak")} if frame.peak else {}
        regions = [self._epilogue(self._swept, each.anchor) for each in frame.results]
        names = {each: name for each, (name, _) in totals.items()}
        return fill(
            template,
            name=self.name,
            c_type=program.task.dtype.c_type,
            has_maps=any(isinstance(each, TmaAttentionConfig) for each in configs),
            in_tf32="tf32" in program.task.allow,
            frame=frame,
            functor=self._functor,
            sizes=lambda sizes: [expressions.size(each).text for each in sizes],
            epilogues={x.name: epilogue.functor(program, x, {x.members[0]: "total"} | names) for x in regions},
            totals=[text for _, text in totals.values()],
            stored=[(program.buffers[each], text) for each, (_, text) in totals.items() if each in self.region.writes],
            **values,
        )

    def call(self, config: AttentionConfig) -> str:
        tries, each = [], config if isinstance(config, MmaAttentionConfig) else None
        while each:
            tiled = self._type("AcrossBatches" if self._frame.is_matrix else each.KERNEL, each.parameters)
            tries.append(f"!run_{self.name}<{tiled}>(p, queue, {each.grid})")
            each = each.wider
        return f"if ({' && '.join(tries)}) " * bool(tries) + f"run_{self.name}(p, queue);"

    def _type(self, kernel: str, parameters: Sequence[int]) -> str:
        return f"kforge::attention::{kernel}<Sweep_{self.name}, {', '.join(str(x).lower() for x in parameters)}>"

    def headers(self, config: AttentionConfig) -> set[str]:
        if self._frame.is_matrix:
            return {"attention/across.cuh"}
        own = "tma_flash" if isinstance(config, TmaAttentionConfig) else "wgmma" if config.moves else "flash"
        return {"attention/plain.cuh", f"attention/{own}.cuh"}

    def takes_scratch(self, config: AttentionConfig) -> bool:
        return isinstance(config, MmaAttentionConfig)

    def describe(self, config: AttentionConfig) -> str:
        if not isinstance(config, MmaAttentionConfig):
            return "attention with a warp for each row"
        splits = f", split for up to {config.grid} blocks" * bool(config.grid)
        engine = "mma.sync"
        if isinstance(config, TmaAttentionConfig):
            engine, splits = "wgmma and TMA", f", {config.stages} stages"
        elif isinstance(config, WgmmaAttentionConfig):
            engine = "wgmma" + " with its second GEMM a tile behind" * config.lags
        return f"attention on {engine}, {config.rows} x {config.columns} tiles, {config.warps} warps{splits}"
