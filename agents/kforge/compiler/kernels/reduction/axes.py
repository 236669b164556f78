"""Reductions over any axes with all that follows them, as in a norm over channels, images or few long rows."""

import dataclasses
import math
from collections.abc import Sequence

from kforge.compiler.ir import Kind, Node, Number
from kforge.compiler.kernels.axes import is_loaded
from kforge.compiler.kernels.pointwise.kernel import Pointwise
from kforge.compiler.kernels.printer import Load
from kforge.compiler.kernels.reduction import axes_model
from kforge.compiler.kernels.reduction.axes_model import ENOUGH_BLOCKS, VECTOR, AxesConfig, Problem
from kforge.compiler.kernels.reduction.axes_printer import AxesPrinter, kept_axes
from kforge.compiler.kernels.templating import fill
from kforge.compiler.schedule.axes import CHOSEN, reduced_axes
from kforge.compiler.schedule.kernel import Kernel
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Read, Refusal, Region, merged
from kforge.compiler.schedule.work import instructions
from kforge_toolchain.device import Device
from kforge_toolchain.task import DType, Sizes

_MOST_REDUCTIONS = 8  # each may take 24 registers
_EARLY_INSTRUCTIONS = 6
_BYTES = {each.c_type: each.size for each in DType}


class AxesReduction(Kernel[AxesConfig]):
    """Its region has the shape of the values that are reduced, in the order of memory."""

    KIND, CONFIG = CHOSEN, AxesConfig
    IDEA = "reductions over any axes share their passes, and blocks split them where they are few"

    def __init__(self, program: Program, fusion: Fusion, device: Device) -> None:
        super().__init__(program, fusion, device)
        self._online, self._plain = (AxesPrinter(program, self.region, online) for online in (True, False))
        self._layout = self._online.layout
        self._unsized = {code: _problem(program, self.region, code) for code in (self._online, self._plain)}

    # ---- Matching

    @classmethod
    def seed(cls, program: Program, each: Node) -> Region | None:
        if each.kind is not Kind.REDUCE or each.value != CHOSEN:
            return None
        (edge,) = each.operands
        loops = tuple(map(edge.axes.index, range(len(edge.axes))))
        return Region(cls.KIND, edge.node.shape, [each], program.reads(each, loops))

    @classmethod
    def absorb(cls, host: Region, guest: Region) -> Fusion | Refusal | None:
        """Reductions over the same axes, elementwise work of their operands' shape, and work on their results."""
        if {host.kind, guest.kind} - {cls.KIND, Pointwise.KIND}:
            return None
        own = host if host.kind == cls.KIND else guest
        kept, reads, shared = kept_axes(own), guest.reads, set(host.members)
        if guest.kind == Pointwise.KIND and guest.shape == own.anchors[0].shape:
            reads = [Read(x.node, x.loops and tuple(kept[loop] for loop in x.loops)) for x in reads]
        elif guest.shape == host.shape and len(set(map(reduced_axes, host.anchors + guest.anchors))) == 1:
            shared.update(read.node for read in host.reads)
        else:
            return None
        if shared.isdisjoint(read.node for read in reads):
            return None
        if len(host.anchors) + len(guest.anchors) > _MOST_REDUCTIONS:
            return Refusal([host, guest], f"one kernel takes at most {_MOST_REDUCTIONS} reductions over such axes")
        elsewhere = {x.node for x in reads if not (x.is_aligned if x.node.shape == own.shape else x.loops == kept)}
        forwarded = {(guest, read.node) for read in reads if read.node not in elsewhere}
        return Fusion(merged([host, dataclasses.replace(guest, reads=reads)], own), [host, guest], forwarded)

    # ---- Planning

    def _code(self, config: AxesConfig) -> AxesPrinter:
        """Within one group's registers, a further pass costs less than the online forms do."""
        return self._plain if config.holding == "IN_GROUP" and self._online.early else self._online

    def _sized(self, code: AxesPrinter, sizes: Sizes) -> Problem:
        rows, columns, steps = self._layout.at(sizes)
        return self._unsized[code]._replace(rows=rows, columns=columns, steps=steps)

    def configs(self, sizes: Sizes) -> list[AxesConfig]:
        return list(axes_model.configs(self._sized(self._online, sizes), self.device))

    def cost(self, config: AxesConfig, sizes: Sizes) -> float:
        problem = self._sized(self._code(config), sizes)
        return axes_model.microseconds(config, problem, self.device) if config.width else math.inf

    def general(self, timed: Sequence[AxesConfig]) -> AxesConfig:
        aligned = self._layout.size(self._layout.columns).is_multiple_of(VECTOR)
        return AxesConfig(vectors=min(self._unsized[self._online].batch, 2), splits=ENOUGH_BLOCKS, aligned=aligned)

    def simplest_configs(self, sizes: Sizes) -> list[AxesConfig]:
        return [self.general(())]

    # ---- Emitting

    def _function(self, config: AxesConfig) -> str:
        return f"{self.KIND if self._code(config) is self._online else 'resident'}_{self.name}"

    @property
    def functions(self) -> set[str]:
        return super().functions | {f"resident_{self.name}"}

    def emit(self, configs: Sequence[AxesConfig]) -> str:
        kernels = {self._function(config): self._code(config) for config in configs}
        stored = (self.program.buffers[each] for each in self.region.writes if each.shape == self.region.shape)
        return fill(
            "reduction/axes",
            name=self.name,
            kernels=kernels,
            layout=self._layout,
            is_inner=self._online.is_inner,
            halved=any(each.dtype.size == 4 for each in stored),
        )

    def _group(self, config: AxesConfig) -> str:
        flags = f"kforge::Holding::{config.holding}, /*ALIGNED=*/{str(config.aligned).lower()}"
        return f"Axes_{self.name}</*VECTORS=*/{config.vectors}, {flags}>"

    def call(self, config: AxesConfig) -> str:
        grid = f"/*width=*/{config.width}, /*slices=*/{config.slices}, /*splits=*/{config.splits}"
        blocks = min(axes_model.most_blocks(config, self._unsized[self._code(config)]), 2)  # more could make it spill
        return f"run_{self._function(config)}<{self._group(config)}, /*BLOCKS=*/{blocks}>(p, queue, {grid});"

    def conditions(self, config: AxesConfig) -> list[str]:
        layout = self._layout
        fits = f"{self._group(config)}::fits({layout.extent}, {config.width}, {config.slices})"
        return [layout.alignment] * config.aligned + [fits] * config.resident

    def headers(self, config: AxesConfig) -> set[str]:
        return {"reduction/axes.cuh"}

    def takes_scratch(self, config: AxesConfig) -> bool:
        return config.resident or config.splits > 1

    def describe(self, config: AxesConfig) -> str:
        threads, passes = config.width * config.slices or "up to 256", len(self._unsized[self._online].reads)
        if config.resident:
            text = f"{threads} threads keep what they reduce in registers, {config.vectors * VECTOR} elements each"
        else:
            text = f"{threads} threads loop over what they reduce, in {passes} pass{'es' * (passes > 1)}"
        return text + f", split {config.splits} ways" * (config.splits > 1)


def _problem(program: Program, region: Region, code: AxesPrinter) -> Problem:
    def loaded(loads: Sequence[Load]) -> int:
        return sum(_BYTES[load.c_type] for load in loads)

    full = [each for each, index in code.places if len(index) == len(region.shape)]
    work = sum(1 if is_loaded(program, region, each) else _instructions(program, each) for each in full)
    picked = sum(each.source is not None for each in full) * program.task.dtype.size
    early = len(code.early)
    return Problem(
        is_inner=code.is_inner,
        element_bytes=program.task.dtype.size,
        reads=tuple(loaded(each.loads) or picked for each in (*code.levels, *[code.last] * bool(code.last.stores))),
        held_bytes=loaded(code.held),
        streamed_bytes=loaded([load for load in code.last.loads if load not in code.held]),
        stored_bytes=sum(program.buffers[each].dtype.size for each in region.writes if each.shape == region.shape),
        instructions=work + 2 * len(region.anchors) + _EARLY_INSTRUCTIONS * early,
        levels=len(code.levels),
        totals=len(region.anchors),
        words=sum(1 + (each.number is Number.INT) for each in region.anchors) + 2 * early,
    )


def _instructions(program: Program, each: Node) -> int:
    """A quotient by a statistic is a product with its reciprocal."""
    is_scaled = each.op == "divide" and each in program.smooth and each.operands[1].node.shape != each.shape
    return 1 if is_scaled else instructions(program, each)
