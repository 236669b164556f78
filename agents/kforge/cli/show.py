"""`kforge show` and `kforge report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from kforge.cli.app import Json, Run, reporting


def show(
    run: Annotated[
        Path | None, typer.Argument(metavar="RUN", help="A run's folder, or a folder of runs. [default: runs]")
    ] = None,
    round_: Annotated[
        int | None, typer.Option("--round", metavar="N", help="Open this round: metrics, prompts, replies and diffs.")
    ] = None,
    attempt: Annotated[int | None, typer.Option(metavar="N", help="Open only this attempt; 0 is the baseline.")] = None,
    as_json: Json = False,
) -> None:
    """List runs, summarize one, or open one of its rounds."""
    with reporting(as_json) as terminal:
        from kforge.workflows.show import show

        shown = show(run, round_=round_, attempt=attempt)
        for line in shown.lines:
            terminal.say(*line)
        terminal.document(json.dumps(shown.document))


def report(
    run: Run,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write it. [default: report.html in the run's folder]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a run as one HTML page that works offline."""
    with reporting(as_json) as terminal:
        from kforge.workflows.report import report

        terminal.busy("writing")
        path = report(run, out)
        terminal.busy(None)
        terminal.say(f"Report: {path}")
        terminal.document(json.dumps({"report": str(path)}))
