"""What all commands share. Each imports its workflow when it runs, so that `--help` is quick."""

import contextlib
import gc
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kforge_toolchain.errors import InputError, KforgeError, MachineError

if TYPE_CHECKING:
    from kforge.cli.terminal import Terminal

app = typer.Typer(
    help="Refine CUDA kernels until they stop getting faster, with verdicts and times that can be trusted.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Task = Annotated[str, typer.Argument(metavar="TASK", help="A task file, or the name of a shipped task.")]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Arch = Annotated[
    str | None,
    typer.Option(metavar="SM", help="The architecture to build for. [default: the GPU's, or sm_90a]"),
]
Gpus = Annotated[str | None, typer.Option(metavar="LIST", help="This machine's GPUs to work on, such as 0,1; or all.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Ray cluster to work on, such as ray://HOST:10001.")]
Card = Annotated[
    str | None, typer.Option(metavar="KIND", help="The kind of GPU to use, such as H100 or sm_90; or cpu.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and all else on standard error.")]
Model = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model for the Coder and the Judge; or builtin, or manual.")
]
BaseUrl = Annotated[str | None, typer.Option(metavar="URL", help="An endpoint with OpenAI's chat or Responses API.")]
MaxRounds = Annotated[int | None, typer.Option(metavar="N", min=0, help="Stop after this many more rounds.")]
RunsDir = Annotated[Path, typer.Option(metavar="DIR", help="Where a run's folder is made.")]

_INTERRUPTED = 130
_USAGE_ERROR: Any = typer.BadParameter.__base__  # click's UsageError, which Typer does not export


@contextlib.contextmanager
def reporting(
    as_json: bool, going_on: str = "`kforge resume` goes on with a run that had begun"
) -> Iterator["Terminal"]:
    from kforge.cli.terminal import Terminal

    terminal = Terminal(as_json)
    try:
        # Ray prints its warnings on standard output.
        with contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext():
            yield terminal
    except (KforgeError, OSError) as error:
        status = error.exit_status if isinstance(error, KforgeError) else MachineError.exit_status
        terminal.fail(str(error), status)
        raise typer.Exit(status) from None
    except KeyboardInterrupt:
        terminal.fail(f"interrupted; {going_on}", _INTERRUPTED)
        raise typer.Exit(_INTERRUPTED) from None
    finally:
        terminal.busy(None)


def place_words(terminal: "Terminal", gpus: str | None, ray: str | None, card: str | None) -> list[str]:
    """Those of these options that were given, as words of a command."""
    if ray:
        terminal.busy("waiting for the cluster")
    given = {"--gpus": gpus, "--ray": ray, "--card": card}
    return [word for option, value in given.items() if value is not None for word in (option, value)]


def main() -> None:
    gc.set_threshold(50_000)  # by default, a fifth of the time of imports goes to the collector
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        status = app(prog_name="kforge", standalone_mode=False)
        if status and any(thread.name == "kforge-loop" for thread in threading.enumerate()):
            # Python would wait for the attempts that are under way. Their child processes end with this one.
            sys.stdout.flush()
            os._exit(status)
        sys.exit(status)
    except _USAGE_ERROR as error:
        error.show()
        if "--json" in sys.argv:
            print(json.dumps({"error": error.format_message(), "exit_status": InputError.exit_status}))
        sys.exit(InputError.exit_status)
