"""What the agents hand to each other."""

import hashlib
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

from pydantic import Field, JsonValue

from kforge.runs.techniques import techniques_in
from kforge_toolchain.floor import Floor
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.outcomes import KernelStats, StalledLine
from kforge_toolchain.source import Called
from kforge_toolchain.timing import Ratio

BUILTIN = "builtin"
TUNER = "tuner"
MANUAL = "manual"  # the model whose replies are files
AGENT = "agent"  # stands for the model where the Coder is a command
SUBMITTED = "submitted"  # the author of a file that was given to `kforge submit`
BASELINE = 0  # its id as a candidate
PATIENCE = 4  # rounds without a gain
STEPS = 30  # uses of tools in one attempt
AGENT_MINUTES = 20.0  # for one attempt
STOP = "stop"  # the move of a Judge that sees nothing left to try


def label(candidate: int) -> str:
    return "baseline" if candidate == BASELINE else f"candidate {candidate}"


def source_path(candidate: int, entry: Called | None = None) -> str:
    suffix = ".py" if entry and entry.file.lower().endswith(".py") else ".cu"
    return f"candidates/{'baseline' if candidate == BASELINE else candidate}{suffix}"


def header_path(name: str, digest: str) -> str:
    return f"headers/{digest}-{PurePosixPath(name).name}"


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def require_inside(*paths: str) -> None:
    """Raises `Outside` if a path leaves the run's folder. The log that names it may be someone else's."""
    for path in map(PurePosixPath, paths):
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in str(path):
            raise Outside(str(path))


class Outside(ValueError):
    """A path that leads out of the run's folder."""


Role = Literal["judge", "coder"]
Pass = Literal["forward", "backward"]
PASSES: tuple[Pass, Pass] = ("forward", "backward")
Aim = Literal["refine", "redesign", "merge", "tune", "submit"]


class Direction(Frozen):
    """What one attempt sets out to do. `beside` are the kernels that its prompts show with the parent.

    Attempts of one round with the same parent and aim differ in `rank`: 0 takes the best idea, and 1 the next.
    """

    parent: int | None
    repair: bool = False
    aim: Aim = "refine"
    rank: int = 0
    beside: tuple[int, ...] = ()


class Call(NamedTuple):
    """Names one question to a model. `turn` counts from 1 within an attempt and a role."""

    attempt: int
    role: Role
    turn: int

    def __str__(self) -> str:
        return f"{self.attempt}-{self.role}-{self.turn}"

    @classmethod
    def named(cls, name: str) -> "Call":
        attempt, role, turn = name.split("-")
        return cls(int(attempt), "judge" if role == "judge" else "coder", int(turn))

    @property
    def prompt_path(self) -> str:
        return f"prompts/{self}.md"

    @property
    def reply_path(self) -> str:
        return f"prompts/{self}.reply.md"


class ToolCall(Frozen):
    """A model's function call. `arguments` is JSON as it wrote it, and `extra` is what its provider wants back."""

    id: str
    name: str
    arguments: str
    extra: dict[str, JsonValue] = {}


class Price(Frozen):
    """Dollars for a million tokens."""

    prompt: float
    reply: float


class Allowance(Frozen):
    """The run may spend `amount` beyond the `spent` that it had when this was set."""

    amount: float
    spent: float = 0
    is_default: bool = False

    @property
    def limit(self) -> float:
        return self.spent + self.amount


class Settings(Frozen):
    """`last_round`, `dollars` and `minutes` are the budget. `patience` is how many rounds may pass without a gain.

    `prices` are those that the user gave, by model. `replay_of` names the run whose replies stand in for the models.
    `width` is how many attempts a model makes in a round, and `steps` how often its Coder may use a tool in one.
    `agent` is the command that plays the Coder, for up to `agent_minutes` an attempt. `agent_nonce` is drawn when a
    user names it.
    """

    model: str
    judge_model: str | None = None
    base_url: str | None = None
    model_params: dict[str, JsonValue] = {}
    prices: dict[str, Price] = {}
    replay_of: str | None = None
    last_round: int
    dollars: Allowance | None = None
    minutes: Allowance | None = None
    patience: int = PATIENCE
    no_lessons: bool = False
    no_builtin: bool = False
    width: int = 1
    steps: int = STEPS
    agent: str | None = None
    agent_nonce: str = ""
    agent_minutes: float = AGENT_MINUTES

    @property
    def models(self) -> dict[Role, str]:
        return {"coder": self.model, "judge": self.judge_model or (BUILTIN if self.agent else self.model)}

    def less(self, rounds: int = 0, dollars: float = 0, minutes: float = 0) -> "Settings":
        """These settings for a new run, with what is left of the budget after so much was spent."""

        def left(allowance: Allowance | None, spent: float) -> Allowance | None:
            return allowance and allowance.model_copy(update={"amount": max(allowance.limit - spent, 0), "spent": 0})

        limits = {"dollars": left(self.dollars, dollars), "minutes": left(self.minutes, minutes)}
        return self.model_copy(update={"last_round": max(self.last_round - rounds, 0), **limits})

    @property
    def served(self) -> list[str]:
        """The models that an endpoint is asked for."""
        models = {self.models["judge"]} if self.agent else set(self.models.values())
        return [] if self.replay_of else sorted(models - {BUILTIN, MANUAL})


class Candidate(Frozen):
    """Its id is that of the attempt that made it. `headers` maps each header's path to the digest of its text.

    `plan` is the built-in Coder's, kept as plain data so that a run still opens after plans have changed.
    With `cut_short`, the run's time ended while it was being tuned. `design` is a model's name for its kind.
    `moves` are those of the moves that change a design which its plan holds. Only a baseline has an `entry`.
    """

    id: int
    parents: tuple[int, ...] = ()
    author: str
    digest: str
    headers: dict[str, str] = {}
    changes: tuple[str, ...] = ()
    plan: dict[str, Any] | None = None
    cut_short: bool = False
    design: str | None = None
    moves: tuple[str, ...] = ()
    entry: Called | None = Field(default=None, exclude_if=lambda entry: entry is None)

    @property
    def path(self) -> str:
        return source_path(self.id, self.entry)

    @property
    def may_lead(self) -> bool:
        """False for a pass of a Python kernel's autograd: it needs its own other pass, which may be beaten."""
        return not (self.entry and self.entry.pair)

    @property
    def paths(self) -> list[str]:
        """The paths of its files in the run's folder."""
        return [self.path, *(header_path(name, digest) for name, digest in self.headers.items())]


class Entry(NamedTuple):
    """A correct candidate whose times are believed, as the archive sees it. `time` is their geometric mean."""

    id: int
    kind: str
    times: dict[str, float]
    time: float


class KernelDiagnosis(Frozen):
    """One launch. `share` is of its shape's time. `roof` is the busiest unit, at `roof_percent` of its peak."""

    name: str
    stats: KernelStats | None
    share: float | None
    roof: str | None
    roof_percent: float | None
    metrics: dict[str, float]
    lines: tuple[StalledLine, ...] = ()


class ShapeDiagnosis(Frozen):
    time_us: float
    floor: Floor
    kernels: tuple[KernelDiagnosis, ...]


class Diagnosis(Frozen):
    """`shapes` is empty where nothing was timed, and a shape's `kernels` where nothing was profiled.

    At the shapes that are `skipped`, a profile was not worth its time.
    """

    compiled: tuple[KernelStats, ...]
    shapes: dict[str, ShapeDiagnosis] = {}
    notes: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()


class Lesson(Frozen):
    """What one change did. `traits` are the toolchain's words for the bottleneck, and the rest is the agents'.

    `subject` is that of the run's history, if it is known.
    """

    gpu: str
    arch: str
    task: str
    traits: tuple[str, ...]
    bottleneck: str
    move: str
    change: str
    speedup: Ratio
    subject: str | None = None

    def for_run_on(self, subject: str) -> "Lesson | None":
        """What a run on `subject` may see of it. Another subject gets no word of the task's or of a model's.

        None where nothing of use is left then.
        """
        if subject == self.subject:
            return self
        if not (named := techniques_in(self.move) or techniques_in(self.change)):
            return None
        words = {"task": "another task", "bottleneck": ", ".join(self.traits), "move": ", ".join(named), "change": ""}
        return self.model_copy(update=words | {"subject": subject})

    def __str__(self) -> str:
        measured = f"{self.speedup} in {self.task} on the {self.gpu}"
        return f"{measured}, by {self.move} against '{self.bottleneck}'" + f": {self.change}" * bool(self.change)


class Remedy(Frozen):
    """A move with its reasons, as in `Advice`."""

    move: str
    bottleneck: str
    evidence: tuple[str, ...] = ()
    targets: dict[str, tuple[str, ...]] = {}


class Forecast(Frozen):
    """The figure that a piece of advice should move from `before` to `target`, in the diagnosis's own units."""

    figure: str
    target: float = Field(allow_inf_nan=False)
    shape: str | None = None
    kernel: str | None = None
    before: float | None = None


class Advice(Frozen):
    """The Judge's one step. The descriptions are shown to a model.

    For the built-in Coder's first kernel, the built-in Judge names further moves in `also`.
    """

    bottleneck: str = Field(description="the one bottleneck, or for a rejected kernel the cause of its fault")
    evidence: tuple[str, ...] = Field((), description="the figures or messages that show it")
    kernel: str | None = Field(None, description="the __global__ function that it is in")
    move: str = Field(description="a short name for the one change to make, such as split_k")
    advice: str = Field(description="what to change and how, in one paragraph")
    targets: dict[str, tuple[str, ...]] = Field({}, description="by shape, the functions with this bottleneck")
    also: tuple[Remedy, ...] = ()
    expect: Forecast | None = Field(None, description="the one figure that the change should move, and how far")

    @property
    def moves(self) -> tuple[str, ...]:
        return self.move, *(each.move for each in self.also)
