"""The command that starts a task."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from kforge.cli.app import Json, app, reporting
from kforge_toolchain.errors import InputError


@app.command()
def init(
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The task file to write; with --stub-for, the kernel file.")
    ] = None,
    stub_for: Annotated[
        str | None, typer.Option(metavar="TASK", help="Write only a kernel stub, for this task or shipped task.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a commented task and a kernel stub with its signature. No file is overwritten."""
    with reporting(as_json) as terminal:
        from kforge.workflows.init import new_stub, new_task

        if stub_for is not None:
            started = new_stub(stub_for, out)
        elif out is not None:
            started = new_task(out)
        else:
            raise InputError("give --out my_task.yaml for a new task, or --stub-for TASK for a kernel stub alone")
        task, kernel = _word(started.task or stub_for or ""), _word(started.kernel)
        terminal.say(f"Wrote {task} and {kernel}." if started.task else f"Wrote {kernel}.", "bold")
        for note in started.notes:
            terminal.say(f"note: {note}", "yellow")
        terminal.say(f"Write the kernel at its TODO, then:  kforge check {task} {kernel}")
        terminal.say(f"Have it refined:                     kforge optimize {task} --baseline {kernel}")
        if started.task:
            terminal.say(f"A stub for the task once it changes: kforge init --stub-for {task} --out NEW.cu")
        terminal.document(started.model_dump_json())


def _word(path: str) -> str:
    """The path as one would type it here."""
    short = path.removeprefix(f"{Path.cwd()}{os.sep}")
    return shlex.quote(f"./{short}" if short.startswith("-") else short)
