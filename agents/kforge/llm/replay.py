"""The model as a recording: another run's replies, played again."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from kforge.llm.client import NoReply, Question, Reply
from kforge.runs import events as ev
from kforge.runs.folder import Run, read_history, source_of
from kforge.runs.history import History
from kforge.runs.types import AGENT, BUILTIN, STEPS, Call, Direction, Role, ToolCall, text_digest
from kforge_toolchain.errors import InputError
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature, Task

_FILE = "replay.json"


class Recorded(Frozen):
    model: str
    text: str
    cut_off: bool
    tool_calls: tuple[ToolCall, ...] = ()


class Played(Frozen):
    """One attempt. Ids differ from run to run, so `digests` tells which kernels its direction names.

    `library` has the device library's headers that its kernel was built with. `planned_parent` is its parent's text, if
    the built-in Coder wrote that: another release writes another. `kernel` is what it handed in, since times, which
    differ here, may have chosen among its versions. All are keys of `Recording.texts`.
    """

    round: int
    direction: Direction
    digests: dict[int, str]
    library: dict[str, str] = {}
    planned_parent: str | None = None
    kernel: str | None = None


class Origin(NamedTuple):
    """What a recorded reply was written for: its run's device library, and the planned kernel that it edits.

    `kernel` is what came of the attempt's replies.
    """

    library: Source | None = None
    parent: str | None = None
    kernel: str | None = None


class Recording(Frozen):
    """The attempts that a model took part in, and their rounds, numbered from 1 again.

    The run that plays it keeps a copy, and so needs the other no more.
    """

    run: str
    replies: dict[str, Recorded]
    attempts: dict[int, Played] = {}
    rounds: int
    no_builtin: bool = True
    steps: int = STEPS
    texts: dict[str, str] = {}

    @classmethod
    def of(cls, folder: Path, task: Task) -> "Recording":
        history = read_history(folder)
        if Signature(history.task).header != Signature(task).header:
            raise InputError(
                f"{folder}: its kernels are for {history.task.name}, whose `launch` is not that of {task.name}"
            )
        calls = {Call.named(name): reply for name, reply in history.replies.items()}
        commanded = (each.id for each in history.attempts.values() if each.exit)
        calls |= {Call(each, "coder", 1): _as_reply(_source(folder, history, each)) for each in commanded}
        played = sorted({call.attempt for call in calls if call.role == "coder"})
        if not played:
            raise InputError(f"{folder}: no model has written a kernel in this run, so there is nothing to replay")
        replies = {
            str(call._replace(attempt=played.index(call.attempt) + 1)): Recorded.model_validate(vars(reply))
            for call, reply in calls.items()
            if call.attempt in played
        }
        rounds, attempts = sorted({history.attempts[old].round for old in played}), {}
        texts: dict[str, str] = {}

        def keep(text: str) -> str:
            texts[digest := text_digest(text)] = text
            return digest

        for new, attempt in enumerate((history.attempts[old] for old in played), 1):
            named = [each for each in (attempt.parent, *attempt.beside) if each is not None]
            kernel, parent = _source(folder, history, attempt.id), _source(folder, history, attempt.parent)
            planned = attempt.parent is not None and history.candidates[attempt.parent].plan
            attempts[new] = Played(
                round=rounds.index(attempt.round) + 1,
                direction=Direction.model_validate(vars(attempt)),
                digests={each: history.candidates[each].digest for each in named},
                library={name: keep(text) for name, text in kernel.library.items()} if kernel else {},
                planned_parent=keep(parent.text) if parent and planned else None,
                kernel=keep(kernel.text) if kernel and (attempt.uses or attempt.exit) else None,
            )
        alone = not any(attempt.plans for attempt in history.attempts.values())
        return cls(
            run=folder.resolve().name,
            replies=replies,
            attempts=attempts,
            rounds=len(rounds),
            no_builtin=alone,
            steps=history.settings.steps,
            texts=texts,
        )

    @classmethod
    def kept_by(cls, run: Run) -> "Recording":
        try:
            return cls.model_validate_json((run.folder / _FILE).read_bytes())
        except (OSError, ValidationError):
            raise InputError(f"{run.folder / _FILE} is missing or damaged; with --model the run can go on") from None

    def keep(self, run: Run) -> None:
        run.write(_FILE, self.model_dump_json(indent=2) + "\n")

    def model_of(self, role: Role) -> str:
        models = (reply.model for name, reply in self.replies.items() if Call.named(name).role == role)
        return ", ".join(dict.fromkeys(models)) or BUILTIN

    def origin(self, history: History, attempt: int) -> Origin:
        """The `Origin` of the recorded reply that this attempt of the new run gets."""
        if not (played := self.attempts.get(_number(history, attempt))):
            return Origin()
        library = {name: self.texts[digest] for name, digest in played.library.items()}
        parent, kernel = (key and self.texts[key] for key in (played.planned_parent, played.kernel))
        return Origin(Source(text="", headers=library), parent, kernel)


def _as_reply(kernel: Source | None) -> ev.Replied:
    """A command is not run again: its file is written as a model would write it."""
    calls = (ToolCall(id="1", name="write", arguments=json.dumps({"text": kernel.text})),) if kernel else ()
    return ev.Replied(call="", model=AGENT, text="", tool_calls=calls)


def _source(folder: Path, history: History, number: int | None) -> Source | None:
    """None also where the run's copy is damaged: the replies alone still play."""
    with contextlib.suppress(InputError):
        return source_of(folder, history, number) if number is not None and number in history.candidates else None
    return None


def _number(history: History, attempt: int) -> int:
    return sum(not each.builtin and each.id <= attempt for each in history.attempts.values())


class ReplayClient:
    def __init__(self, model: str, recording: Recording, run: Run) -> None:
        self.model, self._recording, self._history = model, recording, run.history

    def complete(self, question: Question) -> Reply:
        call, recording, history = question.call, self._recording, self._history
        number = _number(history, call.attempt)
        played, parent = recording.attempts.get(number), history.attempts[call.attempt].parent
        digest = None if parent is None else history.candidates[parent].digest
        if played and (old := played.direction.parent) is not None and digest != played.digests.get(old):
            question.note(f"some replies were written for another parent than they have here, in {recording.run}")
        if not (reply := recording.replies.get(str(call._replace(attempt=number)))):
            raise NoReply(f"{recording.run} has no reply to this question")
        return Reply(reply.text, reply.cut_off, tool_calls=reply.tool_calls)
