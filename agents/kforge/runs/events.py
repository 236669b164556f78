"""The lines of `events.jsonl`. The log is the truth: the run's other files follow from it."""

import functools
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from kforge.runs.types import Advice, Candidate, Diagnosis, Direction, Lesson, Settings, ToolCall
from kforge.runs.usage import Usage
from kforge_toolchain.device import Device
from kforge_toolchain.evaluator import Report
from kforge_toolchain.floor import Floor
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.outcomes import Times
from kforge_toolchain.task import Task
from kforge_toolchain.timing import Ratio

FORMAT = 1

StopReason = Literal["plateau", "floor", "budget", "cost", "minutes", "exhausted"]
Status = Literal["running", "finished", "waiting", "stopped", "failed"]


class BaseEvent(Frozen):
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))


class Started(BaseEvent):
    type: Literal["started"] = "started"
    format: int = FORMAT
    version: str
    task: Task


class Configured(BaseEvent):
    """Begins `optimize` and each `resume`. `afresh` forgets the rounds without a gain."""

    type: Literal["configured"] = "configured"
    settings: Settings
    afresh: bool = False


class Placed(BaseEvent):
    """The run meets a new kind of device, where nothing that was measured before counts."""

    type: Literal["placed"] = "placed"
    device: Device
    floors: dict[str, Floor]


class Noted(BaseEvent):
    type: Literal["noted"] = "noted"
    text: str


class Waited(BaseEvent):
    """The time spent waiting for the GPU since the last such event. It does not count in the run's minutes."""

    type: Literal["waited"] = "waited"
    seconds: float


class Selected(BaseEvent, Direction):
    """One of the `width` attempts of a round.

    With `opening` it is the built-in agents' in a model's run, the tuner's, or a file that was submitted. That uses
    up no round, and `round` is the last one done.
    """

    type: Literal["selected"] = "selected"
    round: int
    attempt: int
    width: int = 1
    opening: bool = False


class Diagnosed(BaseEvent):
    type: Literal["diagnosed"] = "diagnosed"
    candidate: int
    diagnosis: Diagnosis


class Recalled(BaseEvent):
    """The lessons of other runs that this attempt's prompts show."""

    type: Literal["recalled"] = "recalled"
    attempt: int
    lessons: tuple[Lesson, ...]


class Asked(BaseEvent):
    """`call` names the question, and its prompt's file in `prompts/`."""

    type: Literal["asked"] = "asked"
    call: str
    model: str


class Charge(BaseEvent):
    """What one request took."""

    call: str
    model: str
    prompt_tokens: int = 0
    reply_tokens: int = 0
    cost_usd: float | None = None
    estimated: bool = False

    @property
    def usage(self) -> Usage:
        return Usage(calls=1, **self.model_dump(include=set(Usage.model_fields)))


class Replied(Charge):
    """`thoughts` are the model's reasoning in its provider's form, which goes back with the results of its calls."""

    type: Literal["replied"] = "replied"
    text: str
    cut_off: bool = False
    tool_calls: tuple[ToolCall, ...] = ()
    thoughts: dict[str, JsonValue] = {}


class Lost(Charge):
    """A reply that broke off or was given up. It is of no use, and may still be billed."""

    type: Literal["lost"] = "lost"


class Used(BaseEvent):
    """One use of a tool, in answer to the Coder's reply of that `turn`. `output` is what the Coder is told.

    `text` is the working file, if it has changed since the last use. A check that `passed` may have a `speedup` over
    the leader. A call that follows a failed one is answered and not `run`, and costs no step.
    """

    type: Literal["used"] = "used"
    attempt: int
    turn: int = 0
    tool: str
    subject: str = ""
    ok: bool
    output: str
    text: str | None = None
    passed: bool = False
    speedup: float | None = None
    run: bool = True
    seconds: float = 0


class Exited(BaseEvent):
    """A coding agent's command has ended. `how` completes "it ...", and `text` is what it left in its file."""

    type: Literal["exited"] = "exited"
    attempt: int
    how: str
    output: str
    text: str | None
    timed_out: bool = False
    seconds: float = 0


class Advised(BaseEvent):
    type: Literal["advised"] = "advised"
    attempt: int
    author: str
    advice: Advice


class Declined(BaseEvent):
    """With `ask_again`, the Judge may give other advice in the same attempt.

    With `unfit`, the prompt was too long for the model.
    """

    type: Literal["declined"] = "declined"
    attempt: int
    reason: str
    ask_again: bool = False
    unfit: bool = False


class Proposed(BaseEvent):
    """`texts` are those of the candidate's files that the log does not hold yet, by path. Early logs hold none."""

    type: Literal["proposed"] = "proposed"
    candidate: Candidate
    texts: dict[str, str] = {}


class Evaluated(BaseEvent):
    """A candidate's report. Figures derived from it are cached, since every round asks for them again."""

    type: Literal["evaluated"] = "evaluated"
    candidate: int
    rival: int | None
    report: Report

    @functools.cached_property
    def medians(self) -> dict[str, float]:
        return self.report.times.medians if self.report.times else {}

    @functools.cached_property
    def speedup(self) -> Ratio | None:
        return self.report.speedup

    @functools.cached_property
    def beats_rival(self) -> bool:
        return self.report.beats_rival


class Promoted(BaseEvent):
    type: Literal["promoted"] = "promoted"
    candidate: int


class Closed(BaseEvent):
    type: Literal["closed"] = "closed"
    round: int


class Concluded(BaseEvent):
    """The search is over, and the final audit follows."""

    type: Literal["concluded"] = "concluded"
    reason: StopReason


class Audited(BaseEvent):
    type: Literal["audited"] = "audited"
    candidate: int
    rival: int | None
    report: Report


class Benchmarked(BaseEvent):
    """The winner and eager PyTorch, timed in turns after the run has ended. For a pair, each runs the whole step.

    `digests` are those of the winner's sources. `misses` are the shapes at which PyTorch's results are out of bounds.
    """

    type: Literal["benchmarked"] = "benchmarked"
    device: str
    digests: tuple[str, ...]
    pytorch: str
    times: Times
    eager_times: Times
    misses: tuple[str, ...] = ()


class Ended(BaseEvent):
    type: Literal["ended"] = "ended"
    status: Status
    message: str | None = None


Event = Annotated[
    Started
    | Configured
    | Placed
    | Noted
    | Waited
    | Selected
    | Diagnosed
    | Recalled
    | Asked
    | Replied
    | Lost
    | Used
    | Exited
    | Advised
    | Declined
    | Proposed
    | Evaluated
    | Promoted
    | Closed
    | Concluded
    | Audited
    | Benchmarked
    | Ended,
    Field(discriminator="type"),
]
