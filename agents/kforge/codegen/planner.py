"""Makes a task's first plan, and turns moves into changes of plan."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from kforge.codegen import host, tuning
from kforge.codegen.tuning import Trial
from kforge.compiler.frontend.numpy.tracer import trace
from kforge.compiler.ir import Kind, Untraceable
from kforge.compiler.kernels.registry import KINDS
from kforge.compiler.schedule import streams
from kforge.compiler.schedule.moves import Move
from kforge.compiler.schedule.plan import Plan, Schedule, Step
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.selector import Selector
from kforge_toolchain.device import Device
from kforge_toolchain.task import DType, Task

Targets = Mapping[str, Collection[str]]  # for each shape, the names of `__global__` functions; none stands for all


class Planner:
    """Raises Untraceable for a reference that it cannot follow."""

    def __init__(self, task: Task, device: Device) -> None:
        self.task, self.device, self._can_chain = task, device, device.capability >= 90
        has_mma = device.capability >= (75 if task.dtype is DType.FLOAT16 else 80)
        self.selector = Selector(Program(task, trace(task), has_mma), KINDS, device)

    # ---- Plans

    def first(self) -> Plan:
        """The best portable plan by the cost model."""
        return self._first

    @cached_property
    def _first(self) -> Plan:
        fused = {shape: self.selector.with_first_fusions(each.steps, shape) for shape, each in self._unfused.items()}
        return self.plan({shape: Schedule(steps=tuple(each), chained=self._can_chain) for shape, each in fused.items()})

    def other_firsts(self, shape: str) -> Iterator[Plan]:
        """The first plan with each other choice of optional fusions at one shape."""
        shapes = self.first().shapes
        for steps in dict.fromkeys(map(tuple, self.selector.other_first_covers(self._unfused[shape].steps, shape))):
            if steps != shapes[shape].steps:
                yield self.plan(shapes | {shape: Schedule(steps=steps, chained=self._can_chain)})

    @cached_property
    def _unfused(self) -> dict[str, Schedule]:
        shapes: dict[str, Schedule] = {}
        for shape, sizes in self.task.shapes.items():
            others = _by_name(shapes.values())
            steps = (ranking.first(sizes, others.get(name, ())) for name, ranking in self.selector.plain.items())
            shapes[shape] = Schedule(steps=tuple(steps))
        return shapes

    def plan(self, shapes: dict[str, Schedule]) -> Plan:
        """The general steps are modelled on the timed ones, and for a fused shape on those of the first plan."""
        plain = self.selector.plain
        timed = _by_name(
            schedule if all(step.name in plain for step in schedule.steps) else self._unfused[shape]
            for shape, schedule in shapes.items()
        )
        other = (x.step(x.kernel.general([step.config for step in timed.get(name, ())])) for name, x in plain.items())
        return Plan(shapes=shapes, other=Schedule(steps=tuple(other)))

    def merge(self, plans: Mapping[str, Plan]) -> Plan:
        """Each shape's schedule from the plan that is given for it, or else the first plan's."""
        return self.plan({shape: (plans.get(shape) or self.first()).shapes[shape] for shape in self.task.shapes})

    def knows(self, plan: Plan) -> bool:
        """Whether the plan has this planner's steps, in order. An earlier release may have cut the task otherwise."""
        return all(
            sorted(self.selector.plain) == sorted(name for step in steps for name in step.regions)
            and all((ranking := self.selector.find(step)) and ranking.knows(step) for step in steps)
            and self.selector.cover(steps).is_in_order()
            for steps in (each.steps for each in (*plan.shapes.values(), plan.other))
        )

    # ---- Moves

    def apply(self, plan: Plan, move: Move, targets: Targets | None = None) -> Plan | None:
        """The plan after `move`, or None if that changes nothing.

        With no `targets` it is meant for every shape. TENSOR_CORES, SIMPLIFY, OVERLAP and the moves that fuse concern a
        whole pass, and go by the shape alone.
        """
        shapes = dict(plan.shapes)
        for shape in shapes:
            if targets is None or shape in targets:
                shapes[shape] = self._moved(shapes, shape, move, targets[shape] if targets else ())
        return None if shapes == plan.shapes else self.plan(shapes)

    def _moved(self, shapes: dict[str, Schedule], shape: str, move: Move, functions: Collection[str]) -> Schedule:
        schedule, sizes, selector = shapes[shape], self.task.shapes[shape], self.selector
        if move is Move.TENSOR_CORES:
            return self.first().shapes[shape]
        if move is Move.SIMPLIFY:
            return Schedule(
                steps=tuple(x.best(x.kernel.simplest_configs(sizes), sizes) for x in selector.plain.values())
            )
        if move is Move.OVERLAP:
            return schedule.model_copy(update={"overlap": self.can_overlap(schedule.steps)})
        if any(kind.MOVE is move for kind in KINDS):
            return next(self.fusions(schedule, shape, move), schedule)
        others = _by_name(shapes.values())
        steps = (
            selector[step].moved(step, move, sizes, others[step.name]) if self.is_aimed_at(step, functions) else step
            for step in schedule.steps
        )
        return schedule.model_copy(update={"steps": tuple(steps)})

    def is_aimed_at(self, step: Step, functions: Collection[str]) -> bool:
        return not functions or not self.selector[step].functions.isdisjoint(functions)

    def fusions(self, schedule: Schedule, shape: str, move: Move = Move.FUSE_PRODUCTS) -> Iterator[Schedule]:
        """Each cover that the move may lead to, the most promising first."""
        for steps in map(tuple, self.selector.covers(schedule.steps, shape, move)):
            if steps != schedule.steps:
                overlap = schedule.overlap and self.can_overlap(steps)
                yield Schedule(steps=steps, overlap=overlap, chained=schedule.chained)

    def can_overlap(self, steps: Sequence[Step]) -> bool:
        return not self.selector.program.chunks and streams.can_overlap(self.selector.cover(steps))

    def moves_in(self, *schedules: Schedule) -> list[Move]:
        """Those that change a design, and that some of the schedules hold."""
        steps = [each for schedule in schedules for step in schedule.steps for each in step.launches]
        held = {move for step in steps for move in (*step.config.moves, self.selector[step].kernel.MOVE)}
        held |= {Move.OVERLAP for schedule in schedules if schedule.overlap}
        return [move for move in Move if move in held]

    def other_families(self, schedule: Schedule, shape: str) -> Iterator[Schedule]:
        """With the best config of another family for one grown fusion, whose estimates do not compare well."""
        for step in (each for each in schedule.steps if self.selector[each].kernel.GROWS):
            rivals = self.selector[step].rivals(self.task.shapes[shape])
            if other := next((each for each in rivals if each.config.family != step.config.family), None):
                yield tuning.replaced(schedule, step, other)

    def runner_up(self, schedule: Schedule, shape: str) -> Schedule:
        """With the next best kernel of the same family for each step that has one."""

        def next_best(step: Step) -> Step:
            rivals = (x for x in self.selector[step].rivals(self.task.shapes[shape]) if not x.parts)
            return next((x for x in rivals if x.config.family == step.config.family and x.code != step.code), step)

        return schedule.model_copy(update={"steps": tuple(map(next_best, schedule.steps))})

    # ---- Tuning

    def trials(self, plan: Plan, targets: Targets | None = None) -> list[Trial]:
        """What is worth measuring in place of the kernels that `targets` names for each shape, or else of all."""
        found: list[Trial] = []
        for shape, schedule in plan.shapes.items():
            if targets is None or shape in targets:
                aimed = [step for step in schedule.steps if self.is_aimed_at(step, targets[shape] if targets else ())]
                found += tuning.trials(self.selector, shape, schedule, aimed, self._orderings(schedule))
        return found

    def _orderings(self, schedule: Schedule) -> list[Schedule]:
        """The same steps, launched in each way that the device and their order allow."""
        overlaps, chains = {False, self.can_overlap(schedule.steps)}, {False, self._can_chain}
        return [Schedule(steps=schedule.steps, overlap=x, chained=chained) for x in overlaps for chained in chains]

    def groupings(self, old: Plan, new: Plan) -> list[Trial]:
        """Where `new` has fused the GEMMs of `old`, the other ways to do so that are worth measuring."""
        trials = (Trial(shape, tuple(self.fusions(schedule, shape))) for shape, schedule in old.shapes.items())
        return [trial for trial in trials if trial.schedules[1:] and trial.schedules[0] == new.shapes[trial.shape]]

    def tuned(self, plan: Plan, winners: Iterable[tuple[Trial, Schedule]]) -> Plan:
        """The plan with what each trial's winner changed."""
        shapes = dict(plan.shapes)
        for trial, winner in winners:
            shapes[trial.shape] = tuning.adopt(shapes[trial.shape], trial.schedules[0], winner)
        return self.plan(shapes)

    # ---- Accounts of a plan

    @property
    def has_gemm(self) -> bool:
        return any(each.kind is Kind.CONTRACT for each in self.selector.program.graph.nodes)

    def estimate(self, schedule: Schedule, shape: str) -> float:
        """Its µs."""
        return sum(self.selector[step].estimate(step, self.task.shapes[shape]) for step in schedule.steps)

    def render(self, plan: Plan) -> str:
        return host.render(self.selector, plan)

    def render_trial(self, trial: Trial) -> str:
        return host.render_choices(self.selector, trial.shape, trial.schedules, trial.alone)

    def changes(self, old: Plan | None, new: Plan) -> list[str]:
        """A line for each step that is new or different."""
        lines = []
        for shape, schedule in new.shapes.items():
            before = old.shapes[shape] if old else Schedule(steps=())
            previous = {step.name: step for step in before.steps}
            for step in schedule.steps:
                if step != (was := previous.get(step.name)):
                    past = f" (was {self.selector[was].describe(was)})" if was else ""
                    lines.append(f"{shape}: {step.name}: {self.selector[step].describe(step)}{past}")
            if schedule.overlap != before.overlap:
                where = "independent steps overlap on side streams" if schedule.overlap else "all on one stream"
                lines.append(f"{shape}: {where}")
            if schedule.chained != before.chained:
                lines.append(f"{shape}: {'with' if schedule.chained else 'no'} programmatic dependent launch")
        return lines


def _by_name(schedules: Iterable[Schedule]) -> dict[str, list[Step]]:
    found: dict[str, list[Step]] = {}
    for step in (step for schedule in schedules for step in schedule.steps):
        found.setdefault(step.name, []).append(step)
    return found


def obstacle(task: Task, device: Device) -> Untraceable | None:
    """What keeps the built-in Coder from a task."""
    try:
        Planner(task, device).first()
    except Untraceable as error:
        return error
    return None
