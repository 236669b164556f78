"""The Coder as a coding agent's command line plays it, in a folder of its own.

Its `./tool` leaves each request as a file there, and kforge answers with another. So the tools work from inside a
sandbox that has no network, no GPU and no other folder to write to.
"""

import contextlib
import os
import re
import signal
import tempfile
import time
from pathlib import Path

from kforge.coder.drafts import draft_of, workspace_for
from kforge.llm.replay import Origin
from kforge.roles.brief import Brief, Draft, Refusal
from kforge.roles.conversation import Budget
from kforge.roles.prompting import prompt
from kforge.runs import events as ev
from kforge.runs.disk import write_whole
from kforge.runs.errors import Spent, Waiting
from kforge.runs.guard import guarded
from kforge.runs.text.describe import minutes
from kforge.runs.types import AGENT, Advice
from kforge.tools.requests import Build, Request, from_line
from kforge.tools.workspace import Tools, Workspace
from kforge_toolchain.errors import InputError
from kforge_toolchain.source import MAIN, MAX_BYTES
from kforge_toolchain.supervisor import Supervised
from kforge_toolchain.task.stub import kernel_stub
from kforge_toolchain.text import read_text

_CALLS = ".calls"
_TOOL = f"""#!/bin/sh
# Asks kforge to run one of the tools that TASK.md names, and prints its answer.
cd "$(dirname "$0")/{_CALLS}" && call=$(mktemp XXXXXXXX) || exit 3
printf '%s\\n' "$*" > "$call" && mv "$call" "$call.request"
until [ -e "$call.answer" ]; do [ -e ../tool ] && sleep 0.1 || exit 3; done
tail -n +2 "$call.answer"
exit "$(head -n 1 "$call.answer")"
"""
_NOT_STARTED = (126, 127)  # a shell's statuses
_OUTPUT, _SUMMARY = 4000, 400  # characters
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_SHORTEST_SECRET = 12


def without_secrets(text: str) -> str:
    """The command has the user's environment, and its words are stored in the run."""
    for name, value in os.environ.items():
        if _SECRET.search(name) and len(value) >= _SHORTEST_SECRET and not value.startswith("/"):
            text = text.replace(value, f"[{name}]")
    return text


class CommandCoder:
    name = AGENT

    def __init__(self, command: str, tools: Tools, budget: Budget) -> None:
        self._command, self._tools, self._budget = command, tools, budget

    def write(self, brief: Brief, advice: Advice) -> Draft | Refusal:
        run, workspace = self._tools.run, workspace_for(brief, self._tools, Origin())
        workspace.start = workspace.start or kernel_stub(brief.task)
        if not workspace.attempt.exit:
            settings = run.history.settings
            terms = {"steps": max(workspace.steps_left, 0), "minutes": settings.agent_minutes}
            task = prompt("coder", brief, short=False, command=True, advice=advice, **terms)
            run.write(f"prompts/{brief.attempt.id}-TASK.md", task)
            try:
                with guarded(run):
                    self._play(task, workspace)
            finally:
                self._tools.evaluator.refresh()  # a worker may have read the run's files while they were changed
        ended = workspace.attempt.exit
        assert ended
        text = (workspace.best if ended.timed_out else None) or ended.text  # it may have been stopped in mid-edit
        said = " ".join(ended.output.split("\n\n")[-1].split())[-_SUMMARY:]
        if text and _is_new(text, workspace):
            return draft_of(workspace.source_of(text), brief, said)
        left = f"no new kernel in {MAIN}" if text else f"no text in {MAIN}"
        return Refusal(f"its command {ended.how}, and left {left}." + f" It printed: {said}" * bool(said))

    def _play(self, task: str, workspace: Workspace) -> None:
        run, began = self._tools.run, time.monotonic()
        limit, left = run.history.settings.agent_minutes * 60, self._budget.seconds_left
        with tempfile.TemporaryDirectory(prefix="kforge-attempt-", ignore_cleanup_errors=True) as scratch:
            folder = Path(scratch)
            _lay_out(folder, task, workspace)
            command, status = Supervised(self._command, folder), None
            try:
                while time.monotonic() < began + min(limit, left) and (status := command.status(0.05)) is None:
                    _serve(folder, workspace)
            except Spent:
                left = 0
            finally:
                command.stop()
            text, output = _kernel(folder), without_secrets(command.output).strip()[-_OUTPUT:]
        is_new = bool(text and _is_new(text, workspace))
        if status in _NOT_STARTED and not is_new:
            raise InputError(
                f"the command of --agent could not be started: {output[-300:]}. "
                "It runs in a new folder, so give a script's absolute path"
            )
        if status is None and left < limit:
            self._budget.halt("minutes")
            if not (is_new or workspace.best):
                raise Spent
        seconds = round(time.monotonic() - began, 3)
        how = _how(status, "the run's time was up" if left < limit else f"its {minutes(limit / 60)} had passed")
        facts = {"how": how, "output": output, "text": text, "timed_out": status is None, "seconds": seconds}
        run.log(ev.Exited.model_validate({"attempt": workspace.attempt.id, **facts}))


def _is_new(text: str, workspace: Workspace) -> bool:
    return text.split() != workspace.start.split() and workspace.twin_of(text) is None


def _how(status: int | None, limit: str) -> str:
    if status is None:
        return f"was stopped, as {limit}"
    if status - 128 in signal.valid_signals():
        return f"crashed ({signal.strsignal(status - 128)})"
    return f"exited with status {status}"


def _lay_out(folder: Path, task: str, workspace: Workspace) -> None:
    """After a kill, the file is as the last tool saw it."""
    (folder / _CALLS).mkdir()
    for name, text in {"TASK.md": f"{task}\n", MAIN: workspace.text, "tool": _TOOL}.items():
        (folder / name).write_text(text, encoding="utf-8")
    (folder / "tool").chmod(0o755)


def _serve(folder: Path, workspace: Workspace) -> None:
    """Answers one request, if there is any."""
    if not (path := min(folder.glob(f"{_CALLS}/*.request"), default=None)):
        return
    request, text = from_line(without_secrets(_read(path) or "")), _kernel(folder)
    if request.tool in ("submit", "skip"):
        ok, output = False, f"To hand {MAIN} in, exit."
    elif workspace.steps_left <= 0:  # not logged, so that a command in a loop cannot fill the log
        ok, output = False, f"No step is left. Leave your best version in {MAIN}, and exit."
    else:
        ok, output = _use(request, text or "", workspace)
    with contextlib.suppress(OSError):  # the folder is the command's, to do with as it likes
        path.unlink()
        write_whole(path.with_suffix(".answer"), f"{int(not ok)}\n{output}\n")


def _use(request: Request, text: str, workspace: Workspace) -> tuple[bool, str]:
    try:
        used = workspace.use(request, text=text)
        return used.ok, used.output
    except Waiting:  # a model's attempt can move to the run's GPU and go on there, and a running command cannot
        used = workspace.use(Build(), text=text)
        return used.ok, f"This machine has no GPU, so the file was only built. {used.output}"


def _kernel(folder: Path) -> str | None:
    text = _read(folder / MAIN)
    return without_secrets(text) if text and text.strip() else None


def _read(path: Path) -> str | None:
    """A link could lead to any of the user's files, and a pipe would never end."""
    with contextlib.suppress(InputError):
        return read_text(path, "file", MAX_BYTES) if path.is_file() and not path.is_symlink() else None
    return None
