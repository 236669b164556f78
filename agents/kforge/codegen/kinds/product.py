"""A matrix product, with the elementwise work that follows it as its epilogue."""

from collections.abc import Sequence

from kforge.codegen import expressions
from kforge.codegen.fusion import Group, Program
from kforge.codegen.kinds import gemm_model
from kforge.codegen.kinds.base import StepKind
from kforge.codegen.kinds.gemm_model import Gemm, Problem
from kforge.codegen.moves import Move
from kforge.codegen.plan import Engine, Step
from kforge.ops import Edge, Size
from kforge.ops.sizes import ONE, count
from kforge_toolchain.device import Device
from kforge_toolchain.task import DType, Sizes

_LIBRARY = {
    Engine.FMA: ("FmaGemm", "gemm_fma.cuh"),
    Engine.MMA: ("MmaGemm", "gemm_mma.cuh"),
    Engine.TF32X3: ("Tf32x3Gemm", "gemm_tf32x3.cuh"),
    Engine.WGMMA: ("WgmmaGemm", "gemm_wgmma.cuh"),
}


class Product(StepKind):
    def __init__(self, program: Program, group: Group, device: Device) -> None:
        super().__init__(program, group, device)
        (self.anchor,) = group.anchors
        self.left, self.right = self.anchor.operands
        batch_axes = sum(axis in self.left.axes for axis in self.right.axes if axis < len(group.shape))
        self.batches, self.rows = count(group.shape[:batch_axes]), count(group.shape[batch_axes:-1])
        self.depth = count(self.anchor.over)
        self.dtypes = [program.buffers[edge.node].dtype for edge in self.anchor.operands]
        halves = self.dtypes[0] is self.dtypes[1] and self.dtypes[0].size == 2
        # Tensor cores cut off the low bits of what they add, which a float32 result of a float32 task would show.
        rounded = program.task.dtype.size == 2 or all(program.buffers[s].dtype.size < 4 for s in program.stores(group))
        self.portable = Engine.FMA
        if halves and rounded and device.capability >= (75 if self.dtypes[0] is DType.FLOAT16 else 80):
            self.portable = Engine.MMA
        elif set(self.dtypes) == {DType.FLOAT32} and gemm_model.tf32x3_pays(device):
            self.portable = Engine.TF32X3

    def _is_k_major(self, edge: Edge) -> bool:
        return edge.axes[-1] >= len(self.group.shape)

    @property
    def _lengths(self) -> list[Size]:
        """Of the rows of both operands, as they lie in memory."""
        own = ((self.left, self.rows), (self.right, self.columns))
        return [self.depth if self._is_k_major(edge) else size for edge, size in own]

    # ---- Planning

    def _problem(self, sizes: Sizes) -> Problem:
        buffers, shape = self.program.buffers, self.group.shape
        reads = {read.node for read in self.group.reads if read.loops and len(read.loops) == len(shape)}
        return Problem(
            batches=self.batches.at(sizes),
            rows=self.rows.at(sizes),
            columns=self.columns.at(sizes),
            depth=self.depth.at(sizes),
            element_bytes=max(dtype.size for dtype in self.dtypes),
            epilogue_reads=sum(buffers[each].dtype.size for each in reads),
            epilogue_writes=sum(buffers[each].dtype.size for each in self.program.stores(self.group)),
            aligned=all(length.at(sizes) % 8 == 0 for length in self._lengths),
        )

    def space(self, sizes: Sizes) -> list[Step]:
        problem, engines = self._problem(sizes), dict.fromkeys([Engine.FMA, self.portable])
        fits_tma = problem.aligned and problem.columns % 8 == 0 and max(problem.rows, problem.depth) < 1 << 31
        if self.portable is Engine.MMA and self.device.capability == 90 and self.batches == ONE and fits_tma:
            engines[Engine.WGMMA] = None
        return [
            self.step(engine=engine, tile=(gemm.rows, gemm.columns, gemm.depth), stages=gemm.stages, splits=splits)
            for engine in engines
            for gemm in gemm_model.gemms(engine, problem, self.device)
            for splits in gemm_model.splits(gemm, problem, self.device)
        ]

    def cost(self, step: Step, sizes: Sizes) -> float:
        assert step.engine is not None
        gemm = Gemm(step.engine, step.tile[0], step.tile[1], step.tile[2], step.stages)
        return gemm_model.microseconds(gemm, step.splits, self._problem(sizes), self.device)

    def first(self, sizes: Sizes, others: Sequence[Step] = ()) -> Step:
        return self.best((step for step in self.space(sizes) if step.engine is self.portable), sizes, others)

    def simplest(self, sizes: Sizes) -> Step:
        return self.best((s for s in self.space(sizes) if s.engine is Engine.FMA and s.tile[:2] == (64, 64)), sizes, ())

    def general(self, timed: Sequence[Step]) -> Step:
        splits = min(max(step.splits for step in timed), 32)
        depth, stages = (16, 2) if self.portable is Engine.FMA else (32, 3 if self.device.capability >= 80 else 2)
        for step in timed:
            all_round = min(step.tile[:2]) >= 64 and (step.engine is Engine.FMA or step.tile[2] >= depth)
            if all_round and step.engine is not Engine.WGMMA and not step.rider:
                return step.model_copy(update={"splits": splits})
        return self.step(engine=self.portable, tile=(64, 64, depth), stages=stages, splits=splits)

    def moved(self, step: Step, move: Move, sizes: Sizes, others: Sequence[Step]) -> Step:
        new = super().moved(step, move, sizes, others).model_copy(update={"rider": step.rider})
        # A shape is judged as a whole, so a product that is too thin for wgmma would hide the gain of the others.
        return step if move is Move.WARPGROUP_MMA and self.cost(new, sizes) > self.cost(step, sizes) else new

    def leads_to(self, step: Step, move: Move, option: Step) -> bool:
        if move is Move.WARPGROUP_MMA:
            return option.engine is Engine.WGMMA and step.engine is not Engine.WGMMA
        growth = option.tile[0] * option.tile[1] - step.tile[0] * step.tile[1]
        same_tile = option.tile == step.tile
        return option.engine is step.engine and {
            Move.LARGER_TILES: growth > 0,
            Move.SMALLER_TILES: growth < 0,
            Move.MORE_STAGES: same_tile and option.stages > step.stages,
            Move.FEWER_STAGES: same_tile and option.stages < step.stages,
            Move.MORE_SPLITS: same_tile and option.splits > step.splits,
            Move.FEWER_SPLITS: same_tile and option.splits < step.splits,
        }.get(move, False)

    def can_carry(self, step: Step, other: Group) -> bool:
        """Whether `other` is the sum of this product's left operand over its depth."""
        if other.kind != "columns" or step.engine is Engine.FMA or len(self.group.shape) != 2:
            return False
        (total,) = other.anchors
        as_in_total = tuple(max(axis - 1, 0) for axis in self.left.axes)  # it has no axis of columns
        return total.op == "sum" and len(total.shape) == 1 and total.operands[0] == (self.left.node, as_in_total)

    # ---- Rendering

    def headers(self, step: Step) -> set[str]:
        return {_LIBRARY[step.engine or self.portable][1]}

    def definitions(self, steps: Sequence[Step]) -> str:
        operands = zip(self.dtypes, self.anchor.operands, strict=True)
        return self.fill(
            "product",
            epilogue=self.epilogue(),
            operands=[f"{d.c_type}, kforge::Major::{'K' if self._is_k_major(edge) else 'MN'}" for d, edge in operands],
            pointers=[f"p.{self.program.buffers[edge.node].name}" for edge in self.anchor.operands],
            sizes=[expressions.size(size) for size in (self.batches, self.rows, self.columns, self.depth)],
            splits=any(step.splits > 1 for step in steps),
            rider=next((step.rider for step in steps if step.rider), None),
        )

    def call(self, step: Step) -> str:
        assert step.engine is not None
        rows, columns, depth = step.tile
        own = {Engine.FMA: [], Engine.WGMMA: [step.stages]}.get(step.engine, [depth, step.stages])
        parameters = [f"Operands_{self.name}", rows, columns, *own, *["/*LEFT_SUMS=*/true"] * bool(step.rider)]
        gemm = f"kforge::{_LIBRARY[step.engine][0]}<{', '.join(map(str, parameters))}>"
        return f"run_{self.name}<{gemm}>(p, queue, /*splits=*/{step.splits});"

    def describe(self, step: Step) -> str:
        parts = [f"{step.engine} on {'x'.join(map(str, step.tile))} tiles", f"{step.stages} stages"]
        parts += [f"split {step.splits} ways"] * (step.splits > 1) + [f"sums {step.rider} too"] * bool(step.rider)
        return ", ".join(parts)

    def conditions(self, step: Step) -> list[str]:
        if step.engine is not Engine.WGMMA:
            return []
        whole = [
            f"({expressions.size(size)}) % 8 == 0" if size.terms else f"{expressions.size(size)} % 8 == 0"
            for size in (*self._lengths, self.columns)
            if not isinstance(size.head, int)
        ]
        return whole + [f"{expressions.size(size)} <= INT32_MAX" for size in (self.rows, self.depth) if size.terms]
