"""What a pool can be asked to do. A job carries its task and sources, so it can run on any machine."""

from collections.abc import Callable
from typing import Annotated, ClassVar, Generic, Literal, Self, TypeVar

from pydantic import Field

from kforge_toolchain.device import Rates
from kforge_toolchain.errors import InputError, MachineError
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.outcomes import (
    Built,
    Checked,
    Failure,
    FailureKind,
    PeerTimings,
    Profile,
    Rejected,
    RivalFailed,
    Stage,
    Swept,
    Timings,
    Unbuilt,
    Unchecked,
    Workload,
)
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task

Result = TypeVar("Result", bound=Frozen)
CHOICE = "kforge_choice"
Mode = Literal["back-to-back", "idle"]


class Job(Frozen, Generic[Result]):
    """`gives` is the type of its result, and `stage` is where a failure is said to lie."""

    gives: ClassVar[type[Frozen]]
    stage: Stage

    def with_files(self, moved: Callable[[str], str]) -> Self:
        """The same job, with another path for each of its task's data files."""
        if not isinstance(task := getattr(self, "task", None), Task):
            return self
        inputs = tuple(
            each.model_copy(update={"file": each.file.model_copy(update={"path": moved(each.file.path)})})
            if each.file
            else each
            for each in task.inputs
        )
        return self.model_copy(update={"task": task.model_copy(update={"inputs": inputs})})


class Build(Job[Built]):
    gives = Built
    stage: Stage = "build"
    task: Task
    source: Source


class Calibrate(Job[Rates]):
    gives = Rates
    kind: Literal["calibrate"] = "calibrate"
    stage: Stage = "timing"


class Weigh(Job[Workload]):
    gives = Workload
    kind: Literal["weigh"] = "weigh"
    stage: Stage = "timed"
    task: Task


class Check(Job[Checked]):
    """With `only`, that is done in place of the stage's own work. With `strict`, hiding a NaN is a fault.

    `shapes` are those that `only` may name. A `stateless` kernel is known to keep nothing from one launch to the next.
    """

    gives: ClassVar[type[Checked]] = Checked
    kind: Literal["check"] = "check"
    stage: Literal["small", "timed", "audit"]
    task: Task
    source: Source
    seed: int
    only: Literal["timed shapes", "workspace", "shapes"] | None = None
    shapes: tuple[dict[str, int], ...] = ()
    strict: bool = False
    stateless: bool = False


class Sized(Checked):
    workspace_bytes: dict[str, int]


class AskWorkspace(Check):
    """Launches nothing, and gives the bytes that the kernel asks for at each timed shape."""

    gives = Sized
    stage: Literal["timed"] = "timed"
    seed: int = 0
    only: Literal["workspace"] = "workspace"


class Time(Job[Timings]):
    gives = Timings
    kind: Literal["time"] = "time"
    stage: Stage = "timing"
    task: Task
    sources: tuple[Source, ...]
    seed: int


class Sweep(Job[Swept]):
    """Finds the fastest of a file's `choices` at one shape. The file reads which to run from its integer `CHOICE`.

    It leaves out those to `skip`. A rejection's reason begins with `choice N:` where one choice is at fault.

    With `alone`, choice `choices + n` runs only the step in which choice `n` differs, on what the pass has left in
    memory. That is timed first, and only the finalists are checked and timed in their whole pass.
    """

    gives = Swept
    kind: Literal["sweep"] = "sweep"
    stage: Stage = "timing"
    task: Task
    source: Source
    shape: str
    choices: int
    skip: tuple[int, ...] = ()
    alone: bool = False


class Sanitize(Job[Checked]):
    """Unless `thorough`, it leaves out the shapes that take longest. `only_timed` is memcheck at the timed ones."""

    gives = Checked
    stage: Stage = "sanitizers"
    task: Task
    source: Source
    seed: int
    thorough: bool = True
    only_timed: bool = False
    times_us: dict[str, float] = {}


class Inspect(Job[Profile]):
    """At each of its task's shapes. With `lines`, it also finds the source lines that stall most, in more passes.

    With `sass` as well, it lists each launch's hottest loop.
    """

    gives = Profile
    stage: Stage = "timing"
    task: Task
    source: Source
    lines: bool = False
    sass: bool = False


class TimePeers(Job[PeerTimings]):
    """Times kernels and peers at one shape. The first of `sources` is the one on trial."""

    gives = PeerTimings
    kind: Literal["time_peers"] = "time_peers"
    stage: Stage = "timing"
    task: Task
    shape: str
    sources: dict[str, Source]
    peers: tuple[str, ...]
    mode: Mode
    seed: int


class Precompile(Job[PeerTimings]):
    """Leaves the peers' code for one shape in the cache. It takes the card's lock itself, and only at times."""

    gives = PeerTimings
    kind: Literal["precompile"] = "precompile"
    stage: Stage = "build"
    task: Task
    shape: str
    peers: tuple[str, ...]


WorkerJob = Annotated[Calibrate | Weigh | Check | Time | Sweep | TimePeers | Precompile, Field(discriminator="kind")]


def failure_of(error: Exception, stage: Stage) -> Failure | None:
    """Whose fault an exception inside a job is, where that is known."""
    if isinstance(error, MemoryError):
        return Failure(kind="machine", stage=stage, reason=f"out of memory: {error}. Use a smaller shape")
    kinds: dict[type[Exception], FailureKind] = {
        Rejected: "rejected",
        Unchecked: "unchecked",
        RivalFailed: "rival",
        MachineError: "machine",
        InputError: "task",
    }
    stage = "build" if isinstance(error, Unbuilt) else stage
    kind = next((kind for cause, kind in kinds.items() if isinstance(error, cause)), None)
    return Failure(kind=kind, stage=stage, reason=str(error)) if kind else None
