"""The figures of KernelBench problems: each one's by that benchmark's protocol, and scores that count them all."""

import math
import statistics
from collections.abc import Sequence
from typing import Self

from kforge_toolchain.frozen import Frozen
from kforge_toolchain.outcomes import PeerTimings
from kforge_toolchain.peers.dispatch import WINNER
from kforge_toolchain.peers.lineup import EAGER
from kforge_toolchain.timing import geometric_mean

THRESHOLDS = (0, 0.5, 0.8, 1, 1.5, 2)
SLOWER = 0.9
# The benchmark's tolerance for float32, and the one of its versions 0 and 0.1, which it keeps for 16-bit types.
TOLERANCE, WIDE_TOLERANCE = 1e-4, 1e-2


class ProblemBench(Frozen):
    """`cost_usd` and `minutes` are its run's. The rest is the protocol's, and None where an error says why.

    Times are means. `difference` is the least tolerance at which the winner agrees with the module in every trial.
    `level` is the name of its file's folder, and `shortcut` says why it can be solved without its work. One that went
    `whole` through `kforge.compile` has only `over_compile`, and that only if a region was used.
    """

    cost_usd: float | None = 0
    minutes: float = 0
    kforge_us: float | None = None
    eager_us: float | None = None
    speedup: float | None = None
    difference: float | None = None
    tolerance: float = TOLERANCE
    error: str | None = None
    level: str = ""
    shortcut: str | None = None
    whole: bool = False
    over_compile: float | None = None

    @classmethod
    def of(cls, timings: PeerTimings, tolerance: float) -> Self:
        own, eager = (statistics.fmean(timings.entries[name].samples_us) for name in (WINNER, EAGER))
        return cls(
            kforge_us=round(own, 3),
            eager_us=round(eager, 3),
            speedup=round(eager / own, 4),
            difference=timings.entries[WINNER].relative_error,
            tolerance=tolerance,
        )

    def speedup_within(self, tolerance: float) -> float | None:
        return self.speedup if self.difference is not None and self.difference <= tolerance else None


class Score(Frozen):
    """`correct` and `fast_p` are shares of all problems. In `mean` and `median`, one that is not solved counts as 0.

    `geometric_mean` is over the solved ones alone.
    """

    correct: float
    mean: float
    median: float
    geometric_mean: float | None
    fast_p: dict[str, float]

    @classmethod
    def of(cls, speedups: Sequence[float | None]) -> Self:
        """None for a problem that is not solved, and 0 for one that is, but whose PyTorch was not timed."""
        counted, timed = [each or 0 for each in speedups], list(filter(None, speedups))

        def share(count: int) -> float:
            return round(count / len(speedups), 4)

        correct = share(sum(each is not None for each in speedups))
        return cls(
            correct=correct,
            mean=round(statistics.fmean(counted), 4),
            median=round(statistics.median(counted), 4),
            geometric_mean=round(geometric_mean(timed), 4) if timed else None,
            fast_p={f"{p:g}": share(sum(each > p for each in counted)) if p else correct for p in THRESHOLDS},
        )


class Level(Frozen):
    """The problems of one folder. One that is not `solved` by kforge's own kernels falls back to PyTorch.

    The figures leave out the `shortcuts`. `geometric_mean` counts a fallback as 1, and `fast_p` as 0.
    """

    name: str
    problems: int
    solved: int
    shortcuts: tuple[str, ...]
    geometric_mean: float | None
    slower: int
    fast_p: dict[str, float]
    minutes: float

    @classmethod
    def of(cls, name: str, problems: Sequence[tuple[str, ProblemBench, float | None]]) -> Self:
        """Each has its name and its speedup, which is as for a `Score`."""
        speedups = [speedup for _, problem, speedup in problems if not problem.shortcut]
        timed = [1 if each is None else each for each in speedups if each != 0]
        return cls(
            name=name,
            problems=len(problems),
            solved=sum(speedup is not None for _, _, speedup in problems),
            shortcuts=tuple(task for task, problem, _ in problems if problem.shortcut),
            geometric_mean=round(geometric_mean(timed), 4) if timed else None,
            slower=sum(each < SLOWER for each in timed),
            fast_p=Score.of(speedups).fast_p if speedups else {},
            minutes=round(sum(problem.minutes for _, problem, _ in problems), 3),
        )


class Scores(Frozen):
    """`strict` is over the fastest PyTorch and `strict_eager` over eager PyTorch, by kforge's own check and benchmark.

    `protocol` is the benchmark's at its own tolerance, and `protocol_wide` at 1e-2. An unknown price has no cost.
    """

    problems: int
    cost_usd: float | None
    minutes: float
    strict: Score
    strict_eager: Score
    protocol: Score
    protocol_wide: Score

    @classmethod
    def of(cls, problems: Sequence[ProblemBench], strict: Score, strict_eager: Score) -> Self:
        costs = [each.cost_usd for each in problems]
        return cls(
            problems=len(problems),
            cost_usd=None if None in costs else round(math.fsum(filter(None, costs)), 6),
            minutes=round(sum(each.minutes for each in problems), 3),
            strict=strict,
            strict_eager=strict_eager,
            protocol=Score.of([each.speedup_within(each.tolerance) for each in problems]),
            protocol_wide=Score.of([each.speedup_within(WIDE_TOLERANCE) for each in problems]),
        )
