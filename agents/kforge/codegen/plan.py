"""A plan: every choice that, with the task, fixes a kernel file."""

from enum import StrEnum

from kforge_toolchain.frozen import Frozen


class Engine(StrEnum):
    """The instructions that a product runs on."""

    FMA = "fma"
    MMA = "mma.sync"
    TF32X3 = "3xtf32"
    WGMMA = "wgmma"


class Step(Frozen):
    """How one group of nodes runs. A kind leaves at their defaults the parameters that it has no use for.

    `tile` is rows, columns and depth for a product, and the spans that a thread takes for a row kernel. `splits` is
    an upper bound on the blocks that share one sum. `rider` names a column sum that a product takes on the way.
    """

    kind: str
    name: str
    engine: Engine | None = None
    tile: tuple[int, ...] = ()
    stages: int = 0
    splits: int = 1
    rider: str | None = None


class Schedule(Frozen):
    """With `overlap`, steps that do not depend on each other run on different streams."""

    steps: tuple[Step, ...]
    overlap: bool = False


class Plan(Frozen):
    """A schedule for each timed shape, and a portable one for any other size."""

    shapes: dict[str, Schedule]
    other: Schedule
