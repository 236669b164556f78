"""The commands that search and measure: their arguments and exit statuses."""

import contextlib
import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from kforge.cli.app import Arch, Card, Gpus, Json, Ray, Run, Task, app, reporting
from kforge_toolchain.errors import InputError, MachineError

if TYPE_CHECKING:
    from kforge.cli.terminal import Terminal
    from kforge.record.bench.result import Bench
    from kforge.record.result import Result
    from kforge_toolchain.pools.fleet import Fleet

Model = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model that plays Coder and Judge; or builtin, or manual.")
]
JudgeModel = Annotated[str | None, typer.Option(metavar="NAME", help="The Judge's own model; or builtin, or manual.")]
ModelParam = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="A parameter for each request. May be repeated.")
]
Price = Annotated[
    list[str] | None,
    typer.Option(metavar="[MODEL=]IN,OUT", help="Dollars for a million tokens of prompt and reply. May be repeated."),
]
BaseUrl = Annotated[str | None, typer.Option(metavar="URL", help="An endpoint that speaks OpenAI's chat protocol.")]
MaxRounds = Annotated[int | None, typer.Option(metavar="N", min=0, help="The budget of rounds, from now on.")]
MaxCost = Annotated[float | None, typer.Option(metavar="DOLLARS", help="The budget of dollars, from now on.")]
MaxMinutes = Annotated[float | None, typer.Option(metavar="N", help="The budget of running time, from now on.")]
NoLessons = Annotated[bool, typer.Option("--no-lessons", help="Neither recall other runs' lessons nor store any.")]
NoBuiltin = Annotated[bool, typer.Option("--no-builtin", help="With a model, leave the built-in Coder's kernels out.")]
Width = Annotated[int | None, typer.Option(metavar="N", help="A model's attempts in each round, made side by side.")]
RunsDir = Annotated[Path, typer.Option(metavar="DIR", help="Where a run's folder is made.")]

_RUN_STATUS = {"finished": 0, "failed": 1, "stopped": 3, "waiting": 4}
_VERDICT_STATUS = {"correct": 0, "rejected": 1, "unchecked": 3}


@app.command()
def optimize(
    task: Task,
    baseline: Annotated[Path | None, typer.Option(metavar="FILE", help="The kernel file to start from.")] = None,
    backward_baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For a pair, the backward half's; --baseline is the forward's.")
    ] = None,
    model: Model = None,
    judge_model: JudgeModel = None,
    base_url: BaseUrl = None,
    model_param: ModelParam = None,
    price: Price = None,
    replay: Annotated[Path | None, typer.Option(metavar="RUN", help="Play this run's replies again.")] = None,
    max_rounds: MaxRounds = None,
    max_cost: MaxCost = None,
    max_minutes: MaxMinutes = None,
    no_lessons: NoLessons = False,
    no_builtin: NoBuiltin = False,
    width: Width = None,
    runs_dir: RunsDir = Path("runs"),
    arch: Arch = None,
    gpus: Gpus = None,
    ray: Ray = None,
    card: Card = None,
    peers: Annotated[bool, typer.Option("--peers", help="End by timing the winner beside PyTorch.")] = False,
    as_json: Json = False,
) -> None:
    """Refine a kernel for a task, and keep the run in a folder."""
    with reporting(as_json) as terminal, contextlib.ExitStack() as stack:
        from kforge.workflows.optimize import optimize

        where, fleet = _where(terminal, gpus, ray, card), None
        if peers:
            from kforge.workflows.bench import require_peers
            from kforge_toolchain.pools.choice import Where, open_fleet

            fleet = stack.enter_context(open_fleet(Where(gpus, ray, card, arch)))
            require_peers(fleet)
        result = optimize(
            task,
            baseline=baseline,
            backward_baseline=backward_baseline,
            model=model,
            judge_model=judge_model,
            base_url=base_url,
            model_param=model_param,
            price=price,
            replay=replay,
            max_rounds=max_rounds,
            max_cost=max_cost,
            max_minutes=max_minutes,
            no_lessons=no_lessons,
            no_builtin=no_builtin,
            width=width,
            runs_dir=runs_dir,
            arch=arch,
            gpus=gpus,
            ray=ray,
            card=card,
            _listener=terminal.follow,
            _say=terminal.announce,
            _fleet=fleet,
        )
        _finish(terminal, result, where, fleet)


@app.command()
def resume(
    run: Run,
    model: Model = None,
    judge_model: JudgeModel = None,
    base_url: BaseUrl = None,
    model_param: ModelParam = None,
    price: Price = None,
    max_rounds: MaxRounds = None,
    max_cost: MaxCost = None,
    max_minutes: MaxMinutes = None,
    no_lessons: NoLessons = False,
    no_builtin: NoBuiltin = False,
    width: Width = None,
    gpus: Gpus = None,
    ray: Ray = None,
    card: Card = None,
    as_json: Json = False,
) -> None:
    """Go on with a stopped, waiting or finished run."""
    with reporting(as_json) as terminal:
        from kforge.workflows.optimize import resume

        where = _where(terminal, gpus, ray, card)
        result = resume(
            run,
            model=model,
            judge_model=judge_model,
            base_url=base_url,
            model_param=model_param,
            price=price,
            max_rounds=max_rounds,
            max_cost=max_cost,
            max_minutes=max_minutes,
            no_lessons=no_lessons,
            no_builtin=no_builtin,
            width=width,
            gpus=gpus,
            ray=ray,
            card=card,
            _listener=terminal.follow,
            _say=terminal.announce,
        )
        _finish(terminal, result, where)


@app.command()
def check(
    task: Task,
    kernel: Annotated[
        Path, typer.Argument(metavar="KERNEL", help="A kernel file; for a pair, the forward half's, or a run's folder.")
    ],
    backward: Annotated[
        Path | None, typer.Argument(metavar="BACKWARD_KERNEL", help="For a pair, the backward half's.")
    ] = None,
    arch: Arch = None,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, help="Repeat the check that had this seed.")] = None,
    gpus: Gpus = None,
    ray: Ray = None,
    card: Card = None,
    as_json: Json = False,
) -> None:
    """Give one kernel's verdict, and its times where there is a GPU."""
    with reporting(as_json) as terminal:
        from kforge.workflows.check import check

        terminal.busy("checking")
        result = check(task, kernel, backward, arch=arch, seed=seed, gpus=gpus, ray=ray, card=card)
        terminal.show_check(result)
        terminal.document(result.model_dump_json(indent=2))
        raise typer.Exit(_VERDICT_STATUS[result.verdict])


@app.command()
def bench(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="TASK_OR_RUN_OR_FOLDER", help="What to time. [default: the shipped tasks]"),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For bench.json and bench.svg. [default: beside the runs]")
    ] = None,
    mode: Annotated[
        Literal["back-to-back", "idle"], typer.Option(help="Whether the GPU is busy or idle before each launch.")
    ] = "back-to-back",
    peers: Annotated[
        str | None, typer.Option(metavar="LIST", help="Of eager, compile, max-autotune and cublaslt; or none.")
    ] = None,
    shapes: Annotated[str | None, typer.Option(metavar="LIST", help="The shapes to time. [default: all]")] = None,
    no_baseline: Annotated[bool, typer.Option("--no-baseline", help="Leave the baseline out of the race.")] = False,
    compile_only: Annotated[
        bool, typer.Option("--compile-only", help="Only fill the cache with torch.compile's code.")
    ] = False,
    model: Model = None,
    base_url: BaseUrl = None,
    max_rounds: MaxRounds = None,
    runs_dir: RunsDir = Path("runs"),
    gpus: Gpus = None,
    ray: Ray = None,
    card: Card = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Keep nothing from an earlier start of this bench.")] = False,
    as_json: Json = False,
) -> None:
    """Time the winners of tasks or runs beside PyTorch, torch.compile and cuBLASLt."""
    with reporting(as_json, "the same command, without --fresh, goes on with the bench") as terminal:
        from kforge.workflows.bench import compile_peers

        chosen = {"peers": _listed("--peers", peers), "shapes": _listed("--shapes", shapes)}
        where = _where(terminal, gpus, ray, card)
        if not compile_only:
            optimizing = {"model": model, "base_url": base_url, "max_rounds": max_rounds, "runs_dir": runs_dir}
            timing = {"out": out, "mode": mode, "with_baseline": not no_baseline, "fresh": fresh, **chosen}
            result = _bench(terminal, targets or [], **timing, **optimizing, gpus=gpus, ray=ray, card=card)
            terminal.document(result.model_dump_json())
            raise typer.Exit(result.exit_status)
        if where:
            raise InputError(f"--compile-only fills this machine's cache on its first GPU, so it has no {where[0]}")
        compiled = []
        for what, error in compile_peers(targets or [], **chosen):
            terminal.say(f"{what}: {error or 'compiled'}", "red" if error else "")
            compiled.append({"what": what, "error": error})
        terminal.document(json.dumps({"compiled": compiled}))
        raise typer.Exit(MachineError.exit_status if any(each["error"] for each in compiled) else 0)


@app.command()
def doctor(model: Model = None, base_url: BaseUrl = None, as_json: Json = False) -> None:
    """Try what this machine can do, and name the remedy for what it cannot."""
    with reporting(as_json) as terminal:
        from kforge.workflows.doctor import doctor

        terminal.busy("trying")
        probes = [terminal.show_probe(probe) for probe in doctor(model, base_url)]
        terminal.document(json.dumps({"probes": [probe.model_dump() for probe in probes]}, indent=2))
        raise typer.Exit(MachineError.exit_status if any(probe.state == "failed" for probe in probes) else 0)


@app.command()
def lessons(
    clear: Annotated[bool, typer.Option("--clear", help="Forget them all.")] = False, as_json: Json = False
) -> None:
    """List what runs with a model have measured, and later ones are told."""
    with reporting(as_json) as terminal:
        from kforge.record.lesson_store import LessonStore

        store = LessonStore()
        terminal.say(f"Store: {store.path}", "bold")
        if clear:
            terminal.say(f"Lessons forgotten: {store.clear()}")
        found = store.read()
        for line in [*map(str, found)] or ["It holds no lesson."]:
            terminal.say(line)
        terminal.document(json.dumps({"store": str(store.path), "lessons": [each.model_dump() for each in found]}))


def _where(terminal: "Terminal", gpus: str | None, ray: str | None, card: str | None) -> list[str]:
    """Those of these options that were given, as words of a command."""
    if ray:
        terminal.busy("waiting for the cluster")
    given = {"--gpus": gpus, "--ray": ray, "--card": card}
    return [word for option, value in given.items() if value is not None for word in (option, value)]


def _finish(terminal: "Terminal", result: "Result", where: list[str], peers: "Fleet | None" = None) -> None:
    """With `peers`, the winner is timed beside its peers there."""
    terminal.show_result(result, where)
    figures = (
        _bench(terminal, [result.run], out=result.run, fresh=True, _fleet=peers)
        if peers and result.status == "finished" and result.times_us
        else None
    )
    if peers and not figures:
        terminal.say(f"The peers are left out, as no winner was timed. Later, on a GPU: kforge bench {result.run}")
    beside = {"peers": figures and json.loads(figures.model_dump_json())} if peers else {}
    terminal.document(json.dumps(json.loads(result.model_dump_json()) | beside))
    raise typer.Exit(figures.exit_status if figures else _RUN_STATUS[result.status])


def _bench(terminal: "Terminal", targets: list[str], **options: Any) -> "Bench":
    from kforge.workflows.bench import Progress, bench

    progress = Progress(terminal.follow, terminal.step, terminal.show_task_bench, terminal.show_tally)
    if options.get("gpus") or options.get("ray"):
        terminal.keep_stdout()
        progress = Progress(terminal.overhear, task=terminal.show_task_bench, suite=terminal.show_tally)
    result = bench(targets, command=shlex.join(["kforge", *sys.argv[1:]]), progress=progress, **options)
    terminal.show_bench(result)
    return result


def _listed(option: str, text: str | None) -> list[str] | None:
    names = [name.strip() for name in (text or "").split(",") if name.strip()]
    if text is not None and not names:
        raise InputError(f"{option} names nothing; give names with commas between them")
    return names or None
