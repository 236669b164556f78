"""`kforge compare`."""

from pathlib import Path
from typing import Annotated

import typer

from kforge.cli.app import Arch, Card, Gpus, Json, Ray, Task, reporting


def compare(
    task: Task,
    kernels: Annotated[
        list[Path],
        typer.Argument(metavar="KERNEL_OR_RUN...", help="Kernels as `check` takes them, and run folders."),
    ],
    no_profile: Annotated[bool, typer.Option("--no-profile", help="Leave Nsight Compute's metrics out.")] = False,
    arch: Arch = None,
    gpus: Gpus = None,
    ray: Ray = None,
    card: Card = None,
    as_json: Json = False,
) -> None:
    """Check kernels and runs' winners, and time them together. Speedups are over the first."""
    with reporting(as_json) as terminal:
        from kforge.bench.comparison_table import comparison_lines
        from kforge.workflows.compare.main import compare

        result = compare(
            task, kernels, no_profile=no_profile, arch=arch, gpus=gpus, ray=ray, card=card, _step=terminal.step
        )
        terminal.busy(None)
        for text, style in comparison_lines(result):
            terminal.say(text, style)
        terminal.document(result.model_dump_json())
        raise typer.Exit(int(any(each.verdict == "rejected" and not each.partial for each in result.kernels)))
