"""What `compare` finds."""

from kforge_toolchain.evaluator import Verdict
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.outcomes import KernelStats
from kforge_toolchain.timing import Ratio


class Contender(Frozen):
    """One kernel file, or one run's winner. Every mapping is by shape, and None where nothing was measured.

    A `partial` kernel is rejected, and yet right at the timed shapes: it is timed, and is never among the fastest.
    Speedups are over the comparison's `speedup_over`. `ties` names those whose times cannot be told from its own.
    `why` says what holds it back, if it is slower than the fastest.
    """

    name: str
    path: str
    verdict: Verdict
    partial: bool = False
    reason: str | None = None
    stage: str | None = None
    times_us: dict[str, float] | None = None
    speedup: Ratio | None = None
    shape_speedups: dict[str, Ratio] | None = None
    ties: tuple[str, ...] = ()
    over_floor: dict[str, float] | None = None
    workspace_bytes: dict[str, int] | None = None
    metrics: dict[str, dict[str, float]] | None = None
    why: str | None = None
    compiled: tuple[KernelStats, ...] = ()
    notes: tuple[str, ...] = ()


class Comparison(Frozen):
    """`kernels` are in the order given, and all their times come from one interleaved benchmark.

    `speedup_over` names the first that was timed, and is None where none was. `fastest` names the fastest correct
    kernel, and then those that tie with it. `differing` names, for each shape, the metrics that differ most.
    """

    task: str
    device: str
    arch: str
    kernels: tuple[Contender, ...]
    speedup_over: str | None = None
    fastest: tuple[str, ...] = ()
    floors_us: dict[str, float] | None = None
    differing: dict[str, tuple[str, ...]] = {}
    notes: tuple[str, ...] = ()


class PairComparison(Comparison):
    """Each of its `kernels` is a training step, whose times are the sums of two. `floors_us` are the lowest of any.

    `halves` has the comparisons themselves: a forward and a backward one for each set of saved tensors.
    """

    halves: tuple[Comparison, ...]
