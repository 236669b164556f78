"""What the agents hand to each other."""

from typing import Any

from pydantic import Field

from kforge_toolchain.floor import Floor
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.outcomes import KernelStats

BUILTIN = "builtin"
BASELINE = 0  # its id as a candidate
STOP = "stop"  # the move of a Judge that sees nothing left to try


def label(candidate: int) -> str:
    return "baseline" if candidate == BASELINE else f"candidate {candidate}"


def source_path(candidate: int) -> str:
    return "candidates/baseline.cu" if candidate == BASELINE else f"candidates/{candidate}.cu"


class Settings(Frozen):
    """`last_round` is the budget. `patience` is how many rounds in a row may pass without a gain."""

    model: str
    base_url: str | None = None
    last_round: int
    patience: int = 4


class Candidate(Frozen):
    """Its id is that of the attempt that made it. `headers` maps each header's path to the digest of its text.

    `plan` is the built-in Coder's, kept as plain data so that a run still opens after plans have changed.
    """

    id: int
    parents: tuple[int, ...] = ()
    author: str
    digest: str
    headers: dict[str, str] = {}
    changes: tuple[str, ...] = ()
    plan: dict[str, Any] | None = None


class KernelDiagnosis(Frozen):
    """One launch. `share` is of its shape's time. `roof` is the busiest unit, at `roof_percent` of its peak."""

    name: str
    stats: KernelStats | None
    share: float | None
    roof: str | None
    roof_percent: float | None
    metrics: dict[str, float]


class ShapeDiagnosis(Frozen):
    time_us: float
    floor: Floor
    kernels: tuple[KernelDiagnosis, ...]


class Diagnosis(Frozen):
    """`shapes` is empty where nothing was timed, and a shape's `kernels` where nothing was profiled."""

    compiled: tuple[KernelStats, ...]
    shapes: dict[str, ShapeDiagnosis] = {}
    notes: tuple[str, ...] = ()


class Advice(Frozen):
    """The Judge's one step. The descriptions are shown to a model."""

    bottleneck: str = Field(description="the one bottleneck, or for a rejected kernel the cause of its fault")
    evidence: tuple[str, ...] = Field((), description="the figures or messages that show it")
    kernel: str | None = Field(None, description="the __global__ function that it is in")
    move: str = Field(description="a short name for the one change to make, such as split_k")
    advice: str = Field(description="what to change and how, in a few sentences")
    targets: dict[str, tuple[str, ...]] = Field({}, description="by shape, the functions with this bottleneck")
