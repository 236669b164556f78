"""What jobs give back. A failure is a result like any other."""

import statistics
from typing import Literal

from pydantic import Field

from kforge_toolchain.frozen import Frozen

Stage = Literal["build", "small", "timed", "timing", "sanitizers", "audit"]
FailureKind = Literal["rejected", "unchecked", "rival", "machine", "task"]

# How a reason or a note begins.
HIDES = "it hides values that are not finite"
UNREACHED = "the CPU did not reach"


class Failure(Frozen):
    """`rejected` is the kernel's fault. The other kinds say nothing against it.

    With `lost`, the worker died and the cause may lie elsewhere, so the job is worth a second try.
    """

    kind: FailureKind
    stage: Stage
    reason: str
    lost: bool = False


class Rejected(Exception):
    """Raised inside a job for a fault of the kernel's. The pool turns it into a `Failure`."""


class Unbuilt(Rejected):
    """A fault of the kernel's build that shows only when it is loaded."""


class Unchecked(Exception):
    """Raised inside a job where the kernel cannot be run here."""


class TooLong(Unchecked):
    """The kernel takes too long to run here, but could be run at a smaller shape."""


class RivalFailed(Exception):
    """Raised inside a benchmark for a fault of the kernel that the first is timed against."""


Matrix = Literal["mma", "wgmma", "tcgen05"]


class KernelStats(Frozen):
    """What ptxas says of one `__global__` function. `name` has no namespace and no template arguments.

    `matrix` is the kind of tensor-core instruction in it.
    """

    symbol: str
    name: str
    registers: int
    shared_bytes: int
    stack_bytes: int
    spill_bytes: int
    matrix: Matrix | None = None


class Built(Frozen):
    """`notes` are the compiler's remarks on silent slowdowns. `compiler` is the version of nvcc, as 13.2.51.

    A file `is_cut` if it builds only without what its `launch` cannot reach.
    """

    kernels: tuple[KernelStats, ...]
    notes: tuple[str, ...] = ()
    compiler: str = ""
    is_cut: bool = Field(default=False, exclude_if=lambda is_cut: not is_cut)


class Checked(Frozen):
    """`repeats` says whether equal inputs always gave equal bits. `notes` name what could not be tried.

    `varied` are the scalars that were also passed at another value than the task's.
    """

    launches: int = 0
    repeats: bool = True
    sanitized: bool = False
    notes: tuple[str, ...] = ()
    varied: tuple[str, ...] = ()

    def __add__(self, other: "Checked") -> "Checked":
        return Checked(
            launches=self.launches + other.launches,
            repeats=self.repeats and other.repeats,
            sanitized=self.sanitized or other.sanitized,
            notes=tuple(dict.fromkeys(self.notes + other.notes)),
            varied=tuple(dict.fromkeys(self.varied + other.varied)),
        )


class Work(Frozen):
    """What the reference must do at one shape: the FLOPs of its products, and the bytes of its tensors."""

    flops: float
    bytes: float


class Workload(Frozen):
    shapes: dict[str, Work]


class Times(Frozen):
    """One contender's replays in µs, by shape. Those of one benchmark line up by index."""

    samples: dict[str, tuple[float, ...]]

    @property
    def medians(self) -> dict[str, float]:
        return {shape: round(statistics.median(times), 3) for shape, times in self.samples.items()}


class Swept(Frozen):
    """The median µs of choice 0 and of its closest rivals. They serve to choose, and are never reported as a result.

    `dropped` says why each wrong choice was left out; choice 0 may be one.
    """

    times_us: dict[int, float]
    dropped: dict[int, str] = {}


class Timings(Frozen):
    """The contenders' times, in the order given. `notes` name what may have disturbed them."""

    times: tuple[Times, ...]
    clock_mhz: tuple[int, int] | None = None
    notes: tuple[str, ...] = ()


class Entry(Frozen):
    """One contender at one shape of a bench. `absent` says why it has no samples, and `miss` how it passed its bound.

    `relative_error` is that of its worst output, in the L2 norm and against float64.
    """

    samples_us: tuple[float, ...] = ()
    relative_error: float | None = None
    miss: str | None = None
    absent: str | None = None


class PeerTimings(Frozen):
    """One interleaved benchmark of kernels and peers, by name. `versions` are those of the libraries that took part."""

    entries: dict[str, Entry]
    clock_mhz: tuple[int, int] | None = None
    notes: tuple[str, ...] = ()
    versions: dict[str, str] = {}


class StalledLine(Frozen):
    """`share` is of its launch's samples of a waiting warp, and `reason` the commonest among them."""

    file: str
    line: int
    text: str
    share: float
    reason: str


class KernelProfile(Frozen):
    """One launch of one function. A metric that the profiler lacks is absent, never zero.

    `sass` is its hottest loop, an instruction a line.
    """

    symbol: str
    metrics: dict[str, float]
    lines: tuple[StalledLine, ...] = ()
    sass: tuple[str, ...] = ()


class Profile(Frozen):
    """The launches at each shape, or in `missing` why there are none."""

    shapes: dict[str, tuple[KernelProfile, ...]] = {}
    missing: str | None = None
