"""`kforge check`."""

from pathlib import Path
from typing import Annotated

import typer

from kforge.cli.app import Arch, Card, Gpus, Json, Ray, Task, reporting

VERDICT_STATUS = {"correct": 0, "rejected": 1, "unchecked": 3}


def check(
    task: Task,
    kernel: Annotated[
        Path,
        typer.Argument(
            metavar="KERNEL",
            help="FILE.cu, FILE.py:FUNCTION or 'FILE.cu:NAME<<<BLOCKS, THREADS>>>'. A pair also takes a run.",
        ),
    ],
    backward: Annotated[
        Path | None, typer.Argument(metavar="BACKWARD_KERNEL", help="For a pair, the backward pass's kernel.")
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Skip the audit and the sanitizers, for a first verdict.")
    ] = False,
    arch: Arch = None,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, help="Repeat the check that had this seed.")] = None,
    gpus: Gpus = None,
    ray: Ray = None,
    card: Card = None,
    as_json: Json = False,
) -> None:
    """Check one kernel, and time it if there is a GPU."""
    with reporting(as_json) as terminal:
        from kforge.workflows.check import check

        terminal.busy("checking")
        result = check(task, kernel, backward, quick=quick, arch=arch, seed=seed, gpus=gpus, ray=ray, card=card)
        terminal.show_check(result)
        terminal.document(result.model_dump_json(indent=2))
        raise typer.Exit(VERDICT_STATUS[result.verdict])
