"""`kforge bench`."""

import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from kforge.cli.app import BaseUrl, Card, Gpus, Json, MaxRounds, Model, Ray, RunsDir, place_words, reporting
from kforge_toolchain.errors import InputError, MachineError

if TYPE_CHECKING:
    from kforge.bench.result import Bench
    from kforge.bench.table import Tally
    from kforge.cli.terminal import Terminal


def bench(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="TASK_OR_RUN_OR_FOLDER",
            help="What to time. A kernel after one is its baseline. [default: the shipped tasks]",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the figures go. [default: beside the runs]")
    ] = None,
    mode: Annotated[
        Literal["back-to-back", "idle"], typer.Option(help="Whether the GPU is busy or idle before each launch.")
    ] = "back-to-back",
    peers: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Any of eager,compile,max-autotune,sdpa,flex,cublaslt; or none."),
    ] = None,
    shapes: Annotated[str | None, typer.Option(metavar="LIST", help="The shapes to time. [default: all]")] = None,
    no_baseline: Annotated[
        bool, typer.Option("--no-baseline", help="Leave the baseline out of the benchmark.")
    ] = False,
    compile_only: Annotated[
        bool, typer.Option("--compile-only", help="Only fill the cache with torch.compile's code.")
    ] = False,
    model: Model = None,
    base_url: BaseUrl = None,
    max_rounds: MaxRounds = None,
    max_minutes: Annotated[float | None, typer.Option(metavar="N", help="The minutes for each task's search.")] = None,
    tf32: Annotated[bool, typer.Option("--tf32", help="Allow TF32 on both sides, in every float32 task.")] = False,
    whole: Annotated[bool, typer.Option("--whole", help="Put KernelBench problems through kforge.compile.")] = False,
    runs_dir: RunsDir = Path("runs"),
    gpus: Gpus = None,
    ray: Ray = None,
    card: Card = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Keep nothing from an earlier start of this bench.")] = False,
    as_json: Json = False,
) -> None:
    """Time winners against PyTorch, torch.compile and cuBLASLt. A task is optimized first."""
    with reporting(as_json, "the same command, without --fresh, goes on with the bench") as terminal:
        from kforge.workflows.bench.main import compile_peers

        chosen = {"peers": _listed("--peers", peers), "shapes": _listed("--shapes", shapes)}
        where = place_words(terminal, gpus, ray, card)
        if not compile_only:
            optimizing: dict[str, object] = {"model": model, "base_url": base_url, "max_rounds": max_rounds}
            timing = {"out": out, "mode": mode, "with_baseline": not no_baseline, "fresh": fresh, **chosen}
            optimizing |= {"max_minutes": max_minutes, "runs_dir": runs_dir, "tf32": tf32, "whole": whole}
            result = shown_bench(terminal, targets or [], **timing, **optimizing, gpus=gpus, ray=ray, card=card)
            terminal.document(result.model_dump_json())
            raise typer.Exit(result.exit_status)
        if tf32 or whole:
            raise InputError(f"--compile-only takes tasks as they are, so it has no {'--tf32' if tf32 else '--whole'}")
        if where:
            raise InputError(f"--compile-only fills this machine's cache on its first GPU, so it has no {where[0]}")
        compiled = []
        for what, error in compile_peers(targets or [], **chosen):
            terminal.say(f"{what}: {error or 'compiled'}", "red" if error else "")
            compiled.append({"what": what, "error": error})
        terminal.document(json.dumps({"compiled": compiled}))
        raise typer.Exit(MachineError.exit_status if any(each["error"] for each in compiled) else 0)


def shown_bench(terminal: "Terminal", targets: list[str], **options: Any) -> "Bench":
    from kforge.workflows.bench.main import Progress, bench

    is_alone = True  # of tasks that go side by side, only notes and results are shown

    def suite(tally: "Tally") -> None:
        nonlocal is_alone
        if is_alone and tally.concurrency > 1:
            is_alone = False
            terminal.keep_stdout()
        terminal.show_tally(tally)

    progress = Progress(
        lambda event, history: (terminal.follow if is_alone else terminal.overhear)(event, history),
        lambda what: terminal.step(what) if is_alone else None,
        terminal.show_task_bench,
        suite,
        terminal.say,
    )
    result = bench(targets, command=shlex.join(["kforge", *sys.argv[1:]]), progress=progress, **options)
    terminal.show_bench(result)
    return result


def _listed(option: str, text: str | None) -> list[str] | None:
    names = [name.strip() for name in (text or "").split(",") if name.strip()]
    if text is not None and not names:
        raise InputError(f"{option} names nothing; give names with commas between them")
    return names or None
