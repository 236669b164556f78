"""What the checks need of a machine. A back end lives in a worker process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from kforge_toolchain.device import Device
from kforge_toolchain.process import number_setting
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task

GUARD = 0xFF  # a NaN in every float type, so a stray read spoils the result
COMPILING = 20  # times the deadline of a launch, for a call that may compile and tune its kernels


class Buffer(Protocol):
    """Memory at a 256-byte boundary, between bands of `GUARD` bytes. `bytes` is an array of the back end's kind."""

    @property
    def address(self) -> int: ...
    @property
    def bytes(self) -> Any: ...
    def fill(self, byte: int) -> None: ...
    def bands(self) -> tuple[Any, Any]:
        """The bytes before and after it, on the host."""


class Graph(Protocol):
    """One captured call of `launch`. `buffers` are what it has allocated itself, and `notes` what no check can see."""

    @property
    def buffers(self) -> Sequence[tuple[str, Buffer]]: ...
    @property
    def notes(self) -> tuple[str, ...]: ...
    @property
    def size(self) -> int: ...
    def run(self, order: int) -> None:
        """Replays it and waits. An emulator runs threads in another order for each `order`."""

    def begin(self) -> None:
        """Replays as much as costs little: all of it on a GPU, and a few blocks on an emulator."""


class Kernel(Protocol):
    """A loaded kernel file. `unsupported` names features in it that the back end cannot run.

    One that `runs_ahead` is called before its capture, so its inputs must be valid by then.
    """

    @property
    def runs_ahead(self) -> bool: ...
    @property
    def library(self) -> Any: ...
    @property
    def stream(self) -> int: ...
    @property
    def unsupported(self) -> tuple[str, ...]: ...
    def capture(self, arguments: list[Any]) -> Graph: ...


class Backend(Protocol):
    device: Device
    xp: Any

    def load(self, task: Task, source: Source, watch: "Watch") -> Kernel: ...
    def allocate(self, nbytes: int, placement: int) -> Buffer:
        """Where guard pages can stand close to one end only, `placement` chooses which."""

    def free_bytes(self) -> int: ...


class Watch:
    """Tells the pool when the kernel's own code runs, and for how long it may. A death or a hang then is its fault."""

    def __init__(self, tell: Callable[[str | None, float], None] = lambda what, seconds: None) -> None:
        self._tell = tell

    @contextmanager
    def __call__(self, what: str, patience: float = 1) -> Iterator[None]:
        self._tell(what, patience * number_setting("KFORGE_LAUNCH_SECONDS", 15))
        try:
            yield
        finally:
            self._tell(None, 0)
