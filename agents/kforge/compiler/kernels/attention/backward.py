"""The backward pass in one kernel: the sweep over keys also adds up dQ, so the scores are computed only once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kforge.compiler.ir import Node, Size
from kforge.compiler.ir.movements import flat, loop
from kforge.compiler.kernels import epilogue, expressions
from kforge.compiler.kernels.attention import config as model
from kforge.compiler.kernels.attention.config import AttentionConfig, MmaAttentionConfig, Problem, TmaBackwardConfig
from kforge.compiler.kernels.attention.kernel import Attention
from kforge.compiler.kernels.attention.printer import Scope
from kforge.compiler.kernels.attention.region import SweepRegion
from kforge.compiler.schedule.moves import Move
from kforge.compiler.schedule.plan import Config
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Index, Refusal, Region, merged
from kforge.compiler.schedule.scores.sweeps import Place
from kforge_toolchain.device import Device
from kforge_toolchain.task import Sizes

_MOST_ROWS = 2**31 - 2**16  # as in attention/tile.cuh


@dataclass(frozen=True, eq=False, kw_only=True)
class _Backward(Fusion):
    """dQ is the transposed weights of one result of the sweep `over_keys`, times the resident operand of one product.

    `loops` has that sweep's loop for each axis of dQ's rows.
    """

    over_keys: SweepRegion
    over_queries: SweepRegion
    result: int
    product: int
    loops: Index


class AttentionBackward(Attention):
    ANY_SIZE, MOVE = False, Move.FUSE_PRODUCTS
    IDEA = "the kernel for dK and dV also adds up dQ, by atomics"
    fusion: _Backward

    @classmethod
    def match(cls, program: Program, device: Device) -> Iterator[Fusion | Refusal]:
        """Where dK has a kernel to itself, the two sweeps can change roles. The one that keeps more on chip stays."""
        regions = [each for each in program.regions(cls.KIND) if isinstance(each, SweepRegion)]
        for parts in itertools.combinations(regions, 2):
            first, second = sorted(parts, key=lambda each: (-len(each.anchors), -len(each.frame.groups)))
            if fusion := _joined(parts, first, second) or _joined(parts, second, first):
                yield Refusal(parts, "atomics would not repeat bit for bit") if program.task.deterministic else fusion

    # ---- Planning

    @property
    def _swept(self) -> SweepRegion:
        return self.fusion.over_keys

    def _problem(self, sizes: Sizes) -> Problem:
        problem = super()._problem(sizes)
        return problem._replace(dq=-(-problem.widths[self.fusion.product] // 16) * 16)

    def configs(self, sizes: Sizes) -> Sequence[AttentionConfig]:
        problem = self._problem(sizes)
        return [*model.configs(problem, self.device), *model.wgmma_configs(problem, self.device)]

    def first_configs(self, sizes: Sizes) -> Sequence[AttentionConfig]:
        """No other sizes need it, so on a GPU it is not kept portable."""
        return [each for each in self.configs(sizes) if self.device.is_gpu or not each.moves]

    def knows(self, config: Config) -> bool:
        return type(config) in (MmaAttentionConfig, TmaBackwardConfig)

    # ---- Emitting

    def emit(self, configs: Sequence[AttentionConfig]) -> str:
        fusion, sizes = self.fusion, self._frame.sizes
        own = self._epilogue(fusion.over_queries, *fusion.over_queries.anchors)
        row = flat([loop(axis, sizes[axis]) for axis in fusion.loops], [sizes[axis] for axis in fusion.loops])
        dq = {"name": own.name, "epilogue": epilogue.functor(self.program, own), "result": fusion.result}
        dq |= {"product": fusion.product, "row": Scope(self._functor.printer).index(row)}
        return self._filled("attention/backward", configs, dq=dq)

    def _epilogue(self, region: SweepRegion, result: Node) -> Region:
        """The kernels for other sizes have the same ones under their own names."""
        own = region.epilogue(result)
        return replace(own, name=f"{own.name}_of_{self.name}")

    def call(self, config: AttentionConfig) -> str:
        assert isinstance(config, MmaAttentionConfig)
        tiled = self._type(f"{config.KERNEL}Backward", config.parameters)
        return f"run_{self.name}<{tiled}>(p, queue, {config.grid});"

    def conditions(self, config: AttentionConfig) -> list[str]:
        """What `Operands::takes` asks, and that the rows of dQ can be counted in 32 bits too."""
        assert isinstance(config, MmaAttentionConfig)
        frame = self._frame
        limits = [(each.width, width) for each, width in zip(frame.streams, config.widths, strict=True)]
        limits += [(frame.count(axes), _MOST_ROWS) for axes in ([*frame.batch, *frame.rows], self.fusion.loops)]
        found = [f"{expressions.size(size)} <= {most}" for size, most in limits if not size.never_above(Size.of(most))]
        found += [f"({expressions.size(step)}) % 8 == 0" for step in frame.steps if config.aligned]
        return list(dict.fromkeys(found))

    def headers(self, config: AttentionConfig) -> set[str]:
        return {"attention/tma_backward.cuh" if config.moves else "attention/flash_backward.cuh"}

    def describe(self, config: AttentionConfig) -> str:
        return f"{super().describe(config)}; it also adds up {self.fusion.over_queries.name}"

    def on_chip(self) -> set[Node]:
        return set()


def _joined(parts: Sequence[Region], over_keys: SweepRegion, over_queries: SweepRegion) -> _Backward | None:
    """If the second is just one GEMM: of the first's weights transposed, with an operand that the first keeps."""
    frame, (dq, *others) = over_keys.frame, over_queries.frame.sweeps
    result = next((each for each in frame.results if each.values and each.term.node is dq.term.node), None)
    if others or frame.peak or not result or not dq.values:
        return None
    loops = dict(zip(dq.term.loops, result.term.loops, strict=True))
    rows = tuple(loops.get(axis, -1) for axis in range(len(dq.outer)))
    if sorted(rows) != [axis for axis in range(len(frame.sizes)) if axis not in frame.rows]:
        return None
    if not len(loops) == len(dq.outer + dq.columns) == len(frame.sizes):
        return None
    with_keys = (each.place for each in dq.products if each.streamed == dq.values)
    transposed = [Place(each.node, tuple(loops[axis] for axis in each.loops)) for each in with_keys]
    product = next((at for at, each in enumerate(frame.products) if each.place in transposed), None)
    if product is None:
        return None
    return _Backward(
        merged(parts, over_keys, f"{over_keys.name}_with_{over_queries.name}"),
        parts,
        forwarded={(over_queries, each) for each in over_keys.writes},  # its epilogue runs after they are stored
        deferred=[over_queries],
        over_keys=over_keys,
        over_queries=over_queries,
        result=frame.results.index(result),
        product=product,
        loops=rows,
    )
