"""`kforge init`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from kforge.cli.app import Json, reporting
from kforge_toolchain.errors import InputError


def init(
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The task file to write; with --stub-for, the kernel file.")
    ] = None,
    stub_for: Annotated[
        str | None, typer.Option(metavar="TASK", help="Write only a kernel stub, for this task or shipped task.")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="FILE.py:CLASS", help="Read this PyTorch module; or 'FILE.py:CLASS(64, 128)'."),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="x=8192x64:bfloat16",
            help="An argument of its forward, a part of a tuple (pair.0=8x64), or None (mask=None). Integers may add "
            "their range, as in n=64:int64:0..9. May be repeated.",
        ),
    ] = None,
    backward: Annotated[bool, typer.Option("--backward", help="Write a pair: forward and backward pass.")] = False,
    as_json: Json = False,
) -> None:
    """Write a new task and a kernel stub, or read a PyTorch module. No file is overwritten."""
    with reporting(as_json) as terminal:
        from kforge.workflows.init.from_module import task_from_module
        from kforge.workflows.init.main import StartedPair, new_pair, new_stub, new_task

        if stub_for is not None and (source is not None or backward):
            raise InputError("--stub-for writes only a stub; leave out --from and --backward")
        if inputs and source is None:
            raise InputError("--input describes a module's argument; name the module, like --from model.py:MLP")
        if out is None and (source is not None or backward):
            raise InputError("give the task file to write, like --out my_task.yaml")
        if source is not None and out is not None:
            terminal.busy("reading the module")
            started = task_from_module(source, inputs or [], out, backward)
        elif backward and out is not None:
            started = new_pair(out)
        elif stub_for is not None:
            started = new_stub(stub_for, out)
        elif out is not None:
            started = new_task(out)
        else:
            raise InputError("give --out my_task.yaml for a new task, or --stub-for TASK for a kernel stub alone")
        task, kernel = _word(started.task or stub_for or ""), _word(started.kernel or "")
        second = started.backward_kernel if isinstance(started, StartedPair) else None
        written = [_word(path) for path in (started.task, started.kernel, second) if path]
        terminal.say(f"Wrote {' and '.join(written)}.", "bold")
        for note in started.notes:
            terminal.say(f"note: {note}", "yellow")
        if second:
            terminal.say(f"Write the kernels at their TODOs, then:  kforge check {task} {' '.join(written)}")
        elif started.kernel:
            terminal.say(f"Write the kernel at its TODO, then:  kforge check {task} {kernel}")
            terminal.say(f"Have it refined:                     kforge optimize {task} --baseline {kernel}")
        else:
            terminal.say(f"Have its kernels written:  kforge optimize {task}")
        if started.task and started.kernel:
            terminal.say(f"A stub for the task once it changes: kforge init --stub-for {task} --out NEW.cu")
        terminal.document(started.model_dump_json())


def _word(path: str) -> str:
    """The path as one would type it here."""
    short = path.removeprefix(f"{Path.cwd()}{os.sep}")
    return shlex.quote(f"./{short}" if short.startswith("-") else short)
