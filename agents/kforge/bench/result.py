"""`bench.json`."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Literal, Self

from kforge.bench.problems import Level, ProblemBench, Score, Scores
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.jobs import Mode
from kforge_toolchain.outcomes import Entry, PeerTimings, Times
from kforge_toolchain.peers.dispatch import BASELINE, WINNER
from kforge_toolchain.peers.lineup import CUBLASLT, EAGER, PYTORCH
from kforge_toolchain.timing import Ratio, geometric_mean, speedup

FORMAT = 1
Rival = Literal["pytorch", "cublaslt", "baseline"]
# A rival is the fastest of these contenders at each shape. A run with TF32 that the task does not allow is never one.
RIVALS: dict[Rival, tuple[str, ...]] = {"pytorch": PYTORCH, "cublaslt": (CUBLASLT,), "baseline": (BASELINE,)}


class Timed(Entry):
    """`time_us` is the median of the samples."""

    time_us: float | None = None


class Speedup(Ratio):
    """The winner's speedup over the contender `over`."""

    over: str


class ShapeBench(Frozen):
    """One interleaved benchmark. Where `error` says why it failed, it has no contenders."""

    sizes: dict[str, int]
    floor_us: float
    contenders: dict[str, Timed] = {}
    speedups: dict[Rival, Speedup] = {}
    clock_mhz: tuple[int, int] | None = None
    error: str | None = None

    @classmethod
    def of(cls, sizes: dict[str, int], floor_us: float, timings: PeerTimings) -> Self:
        entries, speedups = timings.entries, {}
        times = {
            name: round(statistics.median(each.samples_us), 3) for name, each in entries.items() if each.samples_us
        }
        for rival, names in RIVALS.items():
            if best := min((name for name in names if name in times), key=times.__getitem__, default=None):
                own, other = (Times(samples={"": entries[name].samples_us}) for name in (WINNER, best))
                speedups[rival] = Speedup(over=best, **speedup(own, other).model_dump())
        contenders = {name: Timed(time_us=times.get(name), **entry.model_dump()) for name, entry in entries.items()}
        return cls(
            sizes=sizes, floor_us=floor_us, contenders=contenders, speedups=speedups, clock_mhz=timings.clock_mhz
        )


class TaskBench(Frozen):
    """`peer` says where the PyTorch came from. `error` says why nothing was timed. `exit_status` is its first fault's.

    `speedups` are geometric means, for each rival that was timed at every shape. `key` is a digest of the task and of
    the options, by which a later bench knows that it need not do this again. A `pair` is timed as one training step.
    `problem` is there for every KernelBench problem, solved or not.
    """

    task: str
    run: str | None = None
    winner: int | None = None
    model: str | None = None
    dtype: str | None = None
    peer: Literal["stated", "derived"] | None = None
    shapes: dict[str, ShapeBench] = {}
    speedups: dict[Rival, Ratio] = {}
    notes: tuple[str, ...] = ()
    error: str | None = None
    exit_status: int = 0
    key: str | None = None
    pair: bool = False
    problem: ProblemBench | None = None

    def strict_speedup(self, over: Sequence[str]) -> float | None:
        """Of a problem, which has one shape, over the fastest of those peers. None if unsolved, and 0 without any."""
        if not (timed := next((shape.contenders for shape in self.shapes.values()), None)):
            return None
        times = [time for name in over if name in timed and (time := timed[name].time_us)]
        return min(times, default=0) / (timed[WINNER].time_us or math.inf)

    @property
    def solved_speedup(self) -> float | None:
        """Of a problem, over the fastest PyTorch that it was timed beside. None if no kernel of kforge's runs in it."""
        return self.problem.over_compile if self.problem and self.problem.whole else self.strict_speedup(PYTORCH)

    def with_shapes(self, shapes: Mapping[str, ShapeBench]) -> Self:
        def times(names: Mapping[str, str]) -> Times:
            return Times(samples={shape: shapes[shape].contenders[name].samples_us for shape, name in names.items()})

        means = {
            rival: speedup(
                times(dict.fromkeys(shapes, WINNER)),
                times({name: shape.speedups[rival].over for name, shape in shapes.items()}),
            )
            for rival in RIVALS
            if shapes and all(rival in shape.speedups for shape in shapes.values())
        }
        return self.model_copy(update={"shapes": dict(shapes), "speedups": means})


class Mean(Frozen):
    """A geometric mean over so many tasks, each with the same weight."""

    value: float
    tasks: int


class Bench(Frozen):
    """`out` is the folder that it is saved in. It is `finished` once every task has been tried.

    `suite` is a digest of all tasks' keys, and `runs` has by key the folder of each run that the bench has begun.
    `software` is a digest of the releases of PyTorch and CUDA's libraries. With `tf32`, both sides could use that.
    """

    format: int = FORMAT
    command: str
    date: str
    out: str
    device: str
    arch: str
    mode: Mode
    versions: dict[str, str]
    finished: bool = False
    speedups: dict[Rival, Mean] = {}
    tasks: tuple[TaskBench, ...] = ()
    suite: str | None = None
    software: str | None = None
    runs: dict[str, str] = {}
    kernelbench: Scores | None = None
    levels: tuple[Level, ...] = ()
    tf32: bool = False

    def with_task(self, task: TaskBench, versions: Mapping[str, str]) -> Self:
        tasks = (*self.tasks, task)
        found = {rival: [each.speedups[rival].value for each in tasks if rival in each.speedups] for rival in RIVALS}
        means = {rival: Mean(value=round(geometric_mean(v), 4), tasks=len(v)) for rival, v in found.items() if v}
        figures = {"tasks": tasks, "speedups": means, "kernelbench": _scores(tasks), "levels": _levels(tasks)}
        return self.model_copy(update=figures | {"versions": {**self.versions, **versions}})

    @property
    def exit_status(self) -> int:
        return next((task.exit_status for task in self.tasks if task.exit_status), 0)


def _levels(tasks: Sequence[TaskBench]) -> tuple[Level, ...]:
    problems = [(task.task, task.problem, task.solved_speedup) for task in tasks if task.problem]
    names = sorted({problem.level for _, problem, _ in problems})
    return tuple(Level.of(name, [each for each in problems if each[1].level == name]) for name in names)


def _scores(tasks: Sequence[TaskBench]) -> Scores | None:
    if not (problems := [task.problem for task in tasks if task.problem and not task.problem.whole]):
        return None
    fastest, eager = ([task.strict_speedup(over) for task in tasks if task.problem] for over in (PYTORCH, (EAGER,)))
    return Scores.of(problems, Score.of(fastest), Score.of(eager))
