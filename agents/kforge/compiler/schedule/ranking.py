"""Ranks the steps that one kernel can be, by its cost model."""

from collections.abc import Iterable, Sequence

from kforge.compiler.schedule.kernel import AnyKernel
from kforge.compiler.schedule.moves import Move
from kforge.compiler.schedule.plan import Config, Step
from kforge.compiler.schedule.work import bytes_moved, microseconds_alone
from kforge_toolchain.task import Sizes

_TIE = 0.025  # steps whose costs differ by less than this share are taken as equally fast
_LAUNCH_US = 2.0  # an estimate of what each kernel adds
_WORTH_TIMING = 1.5  # times the lowest cost


class Ranking:
    """If its kernel's fusion is reversible, one more option is to run the kernels of the `parts` in turn.

    `others` are always the steps of this name at other shapes.
    """

    def __init__(self, kernel: AnyKernel, parts: Sequence["Ranking"] = ()) -> None:
        self.kernel, self._parts = kernel, {part.kernel.name: part for part in parts}
        self._costs: dict[tuple[int, ...], dict[Config, float]] = {}

    def step(self, config: Config) -> Step:
        return Step(kind=self.kernel.KIND, name=self.kernel.name, config=config, fuses=self.fuses)

    def unfused(self, parts: Iterable[Step]) -> Step:
        return Step(kind=self.kernel.KIND, name=self.kernel.name, fuses=self.fuses, parts=tuple(parts))

    @property
    def fuses(self) -> tuple[str, ...]:
        return () if self.kernel.ANY_SIZE else tuple(part.name for part in self.kernel.fusion.parts)

    @property
    def functions(self) -> set[str]:
        return self.kernel.functions.union(*(part.functions for part in self._parts.values()))

    def knows(self, step: Step) -> bool:
        if not step.parts:
            return self.kernel.knows(step.config)
        is_whole = [part.name for part in step.parts] == list(self._parts)
        return is_whole and all(self._parts[part.name].knows(part) for part in step.parts)

    def describe(self, step: Step) -> str:
        each = (f"{part.name} by {self._parts[part.name].describe(part)}" for part in step.parts)
        return "; then ".join(each) or self.kernel.describe(step.config)

    # ---- Costs

    def cost(self, step: Step, sizes: Sizes) -> float:
        if not step.parts:
            return self._cost(step.config, sizes)
        times = [self._parts[part.name]._time(part, sizes) for part in step.parts]
        return sum(times) + _LAUNCH_US * (len(times) - 1)

    def estimate(self, step: Step, sizes: Sizes) -> float:
        """Its µs in a pass. Where a cost only ranks, the region's bytes give them."""
        kernel = self.kernel
        if kernel.COST_IS_TIME:
            return self.cost(step, sizes) + _LAUNCH_US
        return microseconds_alone(kernel.program, kernel.region, sizes, kernel.device)

    def _time(self, step: Step, sizes: Sizes) -> float:
        kernel = self.kernel
        if kernel.COST_IS_TIME:
            return self.cost(step, sizes)
        return bytes_moved(kernel.program, kernel.region, sizes) / kernel.device.bytes_per_us

    def _cost(self, config: Config, sizes: Sizes) -> float:
        costs = self._costs.setdefault(tuple(sizes.values()), {})
        if (cost := costs.get(config)) is None:
            cost = costs[config] = self.kernel.cost(config, sizes)
        return cost

    # ---- Choices

    def best(self, configs: Iterable[Config], sizes: Sizes, others: Sequence[Step] = ()) -> Step:
        """A tie goes to a kernel that another shape has, since each one costs the compiler time."""
        built = {other.config.code for other in others}
        return self.step(min(configs, key=lambda each: self._cost(each, sizes) * (1 - _TIE * (each.code in built))))

    def first(self, sizes: Sizes, others: Sequence[Step] = ()) -> Step:
        step = self.best(self.kernel.first_configs(sizes), sizes, others)
        if not self._parts or self.kernel.MOVE:
            return step
        return self._cheaper(step, self.unfused(part.first(sizes) for part in self._parts.values()), sizes)

    def taken(self, sizes: Sizes, earlier: Step | None) -> Step | str:
        """Its step in a new cover, which goes on from an `earlier` step of its name; or why it has none."""
        if earlier:
            config = earlier.config if earlier.parts else self.kernel.adapt(earlier.config)
            return config if isinstance(config, str) else earlier if earlier.parts else self.step(config)
        if not self.kernel.first_configs(sizes):
            return "the fused kernel does not take these sizes or types"
        step = self.first(sizes)
        if self._parts and self.kernel.MOVE:
            fused, apart = self.cost(step, sizes), self.cost(self._best_unfused(sizes), sizes)
            if fused >= apart:
                return f"the cost model expects {fused:.1f} µs fused, and {apart:.1f} unfused"
        return step

    def rivals(self, sizes: Sizes) -> list[Step]:
        """All its options, the most promising first.

        The unfused one comes early enough to be timed, since costs of different kernels do not compare well.
        """
        steps = list(map(self.step, sorted(self.kernel.configs(sizes), key=lambda each: self._cost(each, sizes))))
        if self._parts:
            unfused = self._best_unfused(sizes)
            steps[1:1] = [unfused] * (self.cost(unfused, sizes) < _WORTH_TIMING * self.cost(steps[0], sizes))
        return steps

    def moved(self, step: Step, move: Move, sizes: Sizes, others: Sequence[Step]) -> Step:
        """The best step in the move's direction, or `step` itself where the move does not apply."""
        configs = self.kernel.configs(sizes)
        options = [each for each in configs if (move in each.moves if step.parts else step.config.leads_to(move, each))]
        new = self.best(options, sizes, others) if options else step
        # A shape is judged as a whole, so a kernel that loses by a new design would hide the gain of the others
        if move in new.config.moves and self.cost(new, sizes) > self.cost(step, sizes):
            new = step
        if not step.parts:
            if not (self._parts and move is Move.WARPGROUP_MMA and (self.kernel.is_optional or new == step)):
                return new
            parts = (part.moved(part.first(sizes), move, sizes, ()) for part in self._parts.values())
            return self._cheaper(new, self.unfused(parts), sizes)  # they have forms on wgmma that it lacks
        unfused = self.unfused(self._parts[part.name].moved(part, move, sizes, ()) for part in step.parts)
        return unfused if new == step else self._cheaper(new, unfused, sizes)

    def _best_unfused(self, sizes: Sizes) -> Step:
        return self.unfused(part.best(part.kernel.configs(sizes), sizes) for part in self._parts.values())

    def _cheaper(self, step: Step, other: Step, sizes: Sizes) -> Step:
        return min(step, other, key=lambda each: self.cost(each, sizes))
