"""`kforge profile`, `kforge submit` and `kforge skill`: for someone who writes the kernels, or whose agent does."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kforge.cli.app import Arch, Card, Gpus, Json, Ray, Run, Task, place_words, reporting
from kforge.cli.check import VERDICT_STATUS
from kforge.cli.optimize import RUN_STATUS

if TYPE_CHECKING:
    from kforge.runs.events import Event
    from kforge.runs.history import History

Kernel = Annotated[Path, typer.Argument(metavar="KERNEL", help="A kernel file.")]


def profile(
    task: Task,
    kernel: Kernel,
    shape: Annotated[str | None, typer.Option(metavar="NAME", help="One of the timed shapes. [default: all]")] = None,
    arch: Arch = None,
    gpus: Gpus = None,
    ray: Ray = None,
    card: Card = None,
    as_json: Json = False,
) -> None:
    """Say what limits a kernel. Shows its use of each unit, its stalls by line, and its hottest loop."""
    with reporting(as_json) as terminal:
        from kforge.workflows.profile import profile

        terminal.busy("checking and profiling")
        result = profile(task, kernel, shape=shape, arch=arch, gpus=gpus, ray=ray, card=card)
        terminal.show_check(result)
        if result.text:
            terminal.say(f"\n{result.text}")
        terminal.document(result.model_dump_json())
        raise typer.Exit(VERDICT_STATUS["rejected"] if result.verdict == "rejected" else 0)


def submit(
    run: Run, kernel: Kernel, gpus: Gpus = None, ray: Ray = None, card: Card = None, as_json: Json = False
) -> None:
    """Enter a file as a candidate of a run. If it beats the leader, it takes its place."""
    with reporting(as_json) as terminal:
        from kforge.runs.types import label
        from kforge.workflows.submit import submit

        def follow(event: "Event", history: "History") -> None:
            if event.type != "configured":  # no agent takes part
                terminal.follow(event, history)

        where = place_words(terminal, gpus, ray, card)
        result = submit(run, kernel, gpus=gpus, ray=ray, card=card, _listener=follow)
        terminal.show_result(result.run, where)
        state = f"It is {result.verdict}, and {'leads' if result.leads else 'does not lead'}." * bool(result.verdict)
        terminal.say(f"{kernel} is {label(result.candidate)}{'' if result.is_new else ' already'}. {state}", "bold")
        if result.reason:
            terminal.say(f"In stage {result.stage}: {result.reason}")
        terminal.document(result.model_dump_json())
        raise typer.Exit(VERDICT_STATUS[result.verdict] if result.verdict else RUN_STATUS[result.run.status])


def skill(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The skill's folder, such as .claude/skills/kforge.")],
    force: Annotated[bool, typer.Option("--force", help="Replace a SKILL.md that has another text.")] = False,
    as_json: Json = False,
) -> None:
    """Write SKILL.md, which teaches a coding agent these commands."""
    with reporting(as_json) as terminal:
        from kforge.workflows.skill.main import write_skill

        path = write_skill(out, force)
        terminal.say(f"Wrote {path}")
        terminal.document(json.dumps({"skill": str(path)}))
