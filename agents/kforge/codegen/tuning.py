"""Chooses what the tuner measures: for each step, the few rivals that the cost model does not rule out.

A rival is timed in its whole pass, so what it finds in L2 and what it overlaps with are as they will be. Where neither
matters, its first samples time it alone.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kforge.compiler.schedule.kernel import AnyKernel
from kforge.compiler.schedule.plan import Schedule, Step
from kforge.compiler.schedule.ranking import Ranking
from kforge.compiler.schedule.selector import Selector
from kforge.compiler.schedule.work import bytes_of
from kforge_toolchain.task import Sizes

# A kernel costs the compiler about half a second, and other arguments for it cost only their launches.
_KERNELS, _OF_ONE_FAMILY, _OF_ONE_TILING, _ARGUMENTS = 8, 7, 2, 10
_OF_ITS_OWN = 3  # kernels of the step's family, on top of those if need be
_WITHIN = 1.6  # times the lowest estimate


class Trial(NamedTuple):
    """Schedules for one shape that differ from the first, which is the plan's own, in one respect.

    If that is a step which takes as long `alone` as in its pass, it is named.
    """

    shape: str
    schedules: tuple[Schedule, ...]
    alone: str | None = None


def trials(
    selector: Selector, shape: str, schedule: Schedule, steps: Sequence[Step], orderings: Sequence[Schedule]
) -> Iterator[Trial]:
    """One for each of `steps`, and one for the `orderings` of several steps, or of one with a second kernel."""
    sizes = selector.program.task.shapes[shape]
    choices: list[tuple[Sequence[Schedule], str | None]] = []
    if steps and (len(schedule.steps) > 1 or selector[steps[0]].kernel.finishes):
        choices.append((orderings, None))
    for step in steps:
        rivals = [replaced(schedule, step, rival) for rival in _shortlist(selector[step], step, sizes)]
        choices.append((rivals, step.name if _runs_as_alone(selector[step].kernel, schedule, sizes) else None))
    for others, alone in choices:
        if schedules := [each for each in others if each != schedule]:
            yield Trial(shape, (schedule, *schedules), alone)


def _runs_as_alone(kernel: AnyKernel, schedule: Schedule, sizes: Sizes) -> bool:
    """Nothing runs beside it, its inputs do not fit L2, and it finds them unchanged when it runs again."""
    program, parts = kernel.program, kernel.fusion.parts
    if len(schedule.steps) == 1 or schedule.overlap or program.overwritten or program.is_chunked(kernel.region):
        return False
    inputs = {read.node for part in parts for read in part.reads}.difference(*(part.nodes for part in parts))
    return bytes_of(program, inputs, sizes) > kernel.device.l2_bytes


def _shortlist(ranking: Ranking, step: Step, sizes: Sizes) -> list[Step]:
    """No family takes every place, since each has a cost model of its own, and no tiling does by its variants."""
    rivals, kernels = ranking.rivals(sizes), {step.code: [step]}
    limit = _WITHIN * ranking.cost(rivals[0], sizes)
    for rival in rivals:
        if ranking.cost(rival, sizes) > limit:
            break
        if rival.code not in kernels:
            family, tiling = rival.config.family, rival.config.tiling
            tilings = [own.config.tiling for own, *_ in kernels.values() if family and own.config.family == family]
            if len(kernels) >= _KERNELS or len(tilings) >= _OF_ONE_FAMILY or tilings.count(tiling) >= _OF_ONE_TILING:
                continue
        kernels.setdefault(rival.code, []).append(rival)
    if step.config.family:  # another family's estimates may all be too low
        kin = [each for each in rivals if each.config.family == step.config.family]
        for rival in (each for each in kin if ranking.cost(each, sizes) <= _WITHIN * ranking.cost(kin[0], sizes)):
            if sum(own.config.family == step.config.family for own, *_ in kernels.values()) >= _OF_ITS_OWN:
                break
            kernels.setdefault(rival.code, [rival])
    return [each for arguments in kernels.values() for each in dict.fromkeys(arguments[:_ARGUMENTS])]


def replaced(schedule: Schedule, old: Step, new: Step) -> Schedule:
    return schedule.model_copy(
        update={"steps": tuple(new if step.name == old.name else step for step in schedule.steps)}
    )


def adopt(schedule: Schedule, before: Schedule, winner: Schedule) -> Schedule:
    """`schedule`, changed as `winner` changes `before`."""
    if winner.steps == before.steps:
        return winner.model_copy(update={"steps": schedule.steps})
    old, new = next(pair for pair in zip(before.steps, winner.steps, strict=True) if pair[0] != pair[1])
    return replaced(schedule, old, new)
