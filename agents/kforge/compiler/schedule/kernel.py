"""What a kind of kernel offers: `match`, `configs`, `cost` and `emit`, and a few things with defaults."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from kforge.compiler.ir import Node
from kforge.compiler.schedule.moves import Move
from kforge.compiler.schedule.plan import Config
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Refusal, Region
from kforge_toolchain.device import Device
from kforge_toolchain.task import Sizes

C = TypeVar("C", bound=Config)


class Kernel(ABC, Generic[C]):
    """A subclass is a kind of kernel. An instance is that kind's kernel for one region on one device.

    A kind only makes offers. The selector checks that they are legal, and chooses among them.
    """

    KIND: ClassVar[str]  # as stored in plans; it begins the name of the `__global__` function
    CONFIG: ClassVar[type[Config]]
    IDEA: ClassVar[str]  # for the top of a kernel file
    COST_IS_TIME: ClassVar[bool] = False  # in µs, so that it compares with other kinds' costs

    # How the selector takes the fusions that `match` offers
    ANY_SIZE: ClassVar[bool] = True  # at once, and for good. Otherwise for each timed shape by itself:
    MOVE: ClassVar[Move | None] = None  # in the first plan, or else when this move is made;
    REVERSIBLE: ClassVar[bool] = False  # with the unfused parts among the tuner's options;
    GROWS: ClassVar[bool] = False  # as the seeds of a search through their `extensions`.

    def __init__(self, program: Program, fusion: Fusion, device: Device) -> None:
        self.program, self.fusion, self.device = program, fusion, device
        self.region = fusion.region

    @property
    def name(self) -> str:
        return self.region.name

    # ---- Matching

    @classmethod
    def seed(cls, program: Program, each: Node) -> Region | None:
        """The region of one node by itself, if it is of this kind."""
        return None

    @classmethod
    def absorb(cls, host: Region, guest: Region) -> Fusion | Refusal | None:
        """An offer to move a new seed into an earlier region. One of the two is of this kind."""
        return None

    @classmethod
    def match(cls, program: Program, device: Device) -> Iterator[Fusion | Refusal]:
        """Offers to fuse regions of `program.cover`. With ANY_SIZE, the cover changes as soon as one is taken."""
        return iter(())

    @property
    def is_optional(self) -> bool:
        """Of a reversible fusion in the first plan: whether the first round also times the plan without it."""
        return False

    # ---- Planning

    @abstractmethod
    def configs(self, sizes: Sizes) -> Sequence[C]:
        """Every one that is right at these sizes and worth a thought. None, if the kernel does not fit."""

    @abstractmethod
    def cost(self, config: C, sizes: Sizes) -> float:
        """An estimate that ranks this kernel's configs."""

    def first_configs(self, sizes: Sizes) -> Sequence[C]:
        """Those among which a search begins."""
        return self.configs(sizes)

    def simplest_configs(self, sizes: Sizes) -> Sequence[C]:
        """Those to fall back to."""
        return self.first_configs(sizes)

    def general(self, timed: Sequence[C]) -> C:
        """A portable config for any size, sharing code with one of `timed` where that suits. Needed with ANY_SIZE."""
        return timed[0]

    def adapt(self, config: C) -> C | str:
        """The config of an earlier step of its name, as this kernel takes it over; or why it cannot."""
        return config

    def knows(self, config: Config) -> bool:
        """Whether it can emit a stored config, which may be from another release or another device."""
        return isinstance(config, self.CONFIG)

    # ---- Emitting

    @abstractmethod
    def emit(self, configs: Sequence[C]) -> str:
        """The device code and the host code that `call` needs for all of these configs."""

    @abstractmethod
    def call(self, config: C) -> str:
        """The statement that enqueues it."""

    @abstractmethod
    def headers(self, config: C) -> set[str]: ...

    @abstractmethod
    def describe(self, config: C) -> str: ...

    @classmethod
    def idea(cls, configs: Sequence[C]) -> str:
        return cls.IDEA

    @property
    def functions(self) -> set[str]:
        """The names of the `__global__` functions that it may launch."""
        return {f"{self.KIND}_{self.name}", f"finish_{self.name}"}

    @property
    def finishes(self) -> Sequence[Region]:
        """The other regions whose epilogues it runs."""
        return ()

    def epilogue(self) -> str:
        """All that is emitted of it where only another kernel `finishes` its region."""
        return ""

    def conditions(self, config: C) -> list[str]:
        """What the sizes must meet, in C++."""
        return []

    def takes_scratch(self, config: C) -> bool:
        """Whether its host code takes workspace for itself, such as for partial sums."""
        return False

    def reserves(self) -> list[str]:
        """Statements that take workspace of its own for the whole pass."""
        return []

    def on_chip(self) -> set[Node]:
        """The intermediates that never reach memory, and so take no workspace."""
        parts = self.fusion.parts
        made = {each for part in parts for each in part.writes} if parts[1:] else set()
        return made.difference(*(self.program.needed(part, parts) for part in parts))


AnyKernel = Kernel[Any]
