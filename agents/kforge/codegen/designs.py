"""The designs that a search begins with, and those that it falls back to."""

from collections.abc import Iterator

from kforge.codegen.planner import Planner
from kforge.compiler.schedule.moves import Move
from kforge.compiler.schedule.plan import Plan, Schedule

_SHORT_US = 60  # while kernels are no longer, their starts and ends leave room for another beside them
_WITHIN = 2  # times the estimate for separate GEMMs. A fusion that is further behind is not timed.


class Designs:
    """`first` is portable. `engines` adds wgmma to it, and `plain` also takes column sums in its GEMMs.

    `by_shape` has each design that is worth timing, with the cost model's favourite first. Without a GPU it has only
    that one, which is then the best that the emulator can run.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner, self.first = planner, planner.first()
        self.engines = (planner.apply(self.first, Move.WARPGROUP_MMA) if planner.device.is_gpu else None) or self.first
        self.plain = planner.apply(self.engines, Move.FUSE_REDUCTIONS) or self.engines
        found = {shape: tuple(dict.fromkeys(self._at(shape))) for shape in planner.task.shapes}
        self.by_shape = found if planner.device.is_gpu else {shape: each[:1] for shape, each in found.items()}

    def fallbacks(self) -> list[Plan]:
        """Each takes less of the device library than the one before, or at least other kernels of it."""
        planner, portable = self._planner, dict(self.first.shapes)
        for shape, schedule in portable.items():
            if schedule.steps == self.by_shape[shape][0].steps:
                portable[shape] = planner.runner_up(schedule, shape)
        return [self.plain, planner.plan(portable), planner.apply(self.first, Move.SIMPLIFY) or self.first]

    def _at(self, shape: str) -> Iterator[Schedule]:
        planner, plain = self._planner, self.plain.shapes[shape]
        apart = planner.estimate(plain, shape)
        fused = [
            each
            for each in planner.fusions(plain, shape)
            if planner.estimate(each, shape) < _WITHIN * apart
            and (planner.device.is_gpu or Move.WARPGROUP_MMA not in planner.moves_in(each))
        ]
        favourite = fused[0] if fused and planner.estimate(fused[0], shape) < apart else plain
        for each in (favourite, plain):
            yield from self._orderings(each, shape)
        for each in (*fused, *(other for best in fused[:1] for other in planner.other_families(best, shape))):
            yield self._orderings(each, shape)[0]
        yield self.engines.shapes[shape]
        for plan in planner.other_firsts(shape) if planner.device.is_gpu else ():
            for move in (Move.WARPGROUP_MMA, Move.FUSE_REDUCTIONS):
                plan = planner.apply(plan, move, {shape: ()}) or plan
            yield self._orderings(plan.shapes[shape], shape)[0]

    def _orderings(self, schedule: Schedule, shape: str) -> list[Schedule]:
        """On one stream and on several, the likelier first."""
        if not self._planner.can_overlap(schedule.steps):
            return [schedule]
        overlapped = schedule.model_copy(update={"overlap": True})
        longest = max(self._planner.estimate(Schedule(steps=(step,)), shape) for step in schedule.steps)
        return [overlapped, schedule] if longest < _SHORT_US else [schedule, overlapped]
