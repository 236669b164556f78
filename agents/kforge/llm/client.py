"""What stands between the agents and a model: an endpoint, a person with a chat window, or a recording."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pydantic import JsonValue

from kforge.runs.types import Call, ToolCall
from kforge_toolchain.errors import MachineError

ANSWER_HEADING = "# What came of it"
_CHARACTERS_A_TOKEN = 3  # code and tables are denser than prose, and a budget had better err high


@dataclass(frozen=True)
class Tokens:
    """`cached` was read from a cache and `written` to one; both are parts of `prompt`. `reply` includes thinking.

    `cost_usd` is given where the client knows it better than a price list.
    """

    prompt: int = 0
    reply: int = 0
    cached: int = 0
    written: int = 0
    cost_usd: float | None = None
    estimated: bool = False

    @classmethod
    def estimate(cls, prompt: str, reply_characters: int, cost_usd: float | None = None) -> "Tokens":
        asked, answered = (math.ceil(length / _CHARACTERS_A_TOKEN) for length in (len(prompt), reply_characters))
        return cls(asked, answered, cost_usd=cost_usd, estimated=True)


@dataclass(frozen=True)
class Reply:
    text: str
    cut_off: bool = False
    tokens: Tokens = Tokens()
    tool_calls: tuple[ToolCall, ...] = ()
    thoughts: dict[str, JsonValue] = field(default_factory=dict)


@dataclass(frozen=True)
class Exchange:
    """An earlier reply and its answer: one of `results` for each of its `calls`, or for a reply with none, one."""

    text: str
    results: tuple[str, ...]
    calls: tuple[ToolCall, ...] = ()
    thoughts: dict[str, JsonValue] = field(default_factory=dict)

    @property
    def said(self) -> str:
        """The reply as text alone."""
        return "\n\n".join([self.text, *(f"(You called `{each.name}` with {each.arguments})" for each in self.calls)])

    @property
    def answer(self) -> str:
        return "\n\n".join(self.results)


def flattened(prompt: str, exchanges: Sequence[Exchange]) -> str:
    """A conversation as one text, which stands alone."""
    parts = (f"# You answered\n\n{each.said.strip()}\n\n{ANSWER_HEADING}\n\n{each.answer}" for each in exchanges)
    return "\n\n".join([prompt, *parts])


def without_thinking(reply: str) -> str:
    """The reply without `<think>` blocks. Some servers drop the opening tag, and the closing one may be cut off."""
    answer = re.split(r"</think(?:ing)?>", reply.replace("\r\n", "\n"))[-1]
    return re.split(r"<think(?:ing)?>", answer)[0]


@dataclass(frozen=True)
class Question:
    """One request. Its reply is of no use after `seconds`. `note` tells the user, and `lost` logs a wasted charge.

    The first `fixed` characters of the prompt are the same in the role's later questions. `exchanges` follow the
    prompt. Each of `tools` has a function's `name`, `description` and `parameters`.
    """

    call: Call
    prompt: str
    seconds: float = math.inf
    note: Callable[[str], None] = lambda text: None
    lost: Callable[[Tokens], None] = lambda tokens: None
    fixed: int = 0
    exchanges: Sequence[Exchange] = ()
    tools: Sequence[Mapping[str, Any]] = ()

    @property
    def text(self) -> str:
        return flattened(self.prompt, self.exchanges)


class Client(Protocol):
    model: str

    def complete(self, question: Question) -> Reply:
        """Raises one of the errors below, `Waiting`, or `MachineError` where the endpoint cannot answer."""


class TooLong(MachineError):
    """The prompt does not fit the model's context window."""


class TooLate(MachineError):
    """The question's seconds have passed."""


class NoReply(Exception):
    """This question will never be answered, though others may. The text says why."""


class Unfit(NoReply):
    """Its kernels are too long for the context window, and the search can turn to others."""
