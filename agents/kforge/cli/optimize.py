"""`kforge optimize` and `kforge resume`."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kforge.cli.app import (
    Arch,
    BaseUrl,
    Card,
    Gpus,
    Json,
    MaxRounds,
    Model,
    Ray,
    Run,
    RunsDir,
    place_words,
    reporting,
)
from kforge.cli.bench import shown_bench
from kforge_toolchain.errors import InputError

if TYPE_CHECKING:
    from kforge.cli.terminal import Terminal
    from kforge.runs.result import Result
    from kforge_toolchain.pools.fleet import Fleet

Subject = Annotated[
    str, typer.Argument(metavar="TASK", help="A task file, a shipped task's name, or a whole model as FILE.py:NAME.")
]
JudgeModel = Annotated[str | None, typer.Option(metavar="NAME", help="The Judge's own model; or builtin, or manual.")]
ModelParam = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="A parameter for each request. May be repeated.")
]
Price = Annotated[
    list[str] | None,
    typer.Option(metavar="[MODEL=]IN,OUT", help="Dollars for a million tokens of prompt and reply. May be repeated."),
]
MaxCost = Annotated[float | None, typer.Option(metavar="DOLLARS", help="Stop after spending this much more.")]
MaxMinutes = Annotated[float | None, typer.Option(metavar="N", help="Stop after this many more minutes.")]
NoLessons = Annotated[bool, typer.Option("--no-lessons", help="Neither recall other runs' lessons nor store any.")]
NoBuiltin = Annotated[bool, typer.Option("--no-builtin", help="With a model, leave the built-in Coder's kernels out.")]
Width = Annotated[int | None, typer.Option(metavar="N", help="A model's attempts in each round, made side by side.")]
MaxSteps = Annotated[int | None, typer.Option(metavar="N", help="Uses of tools in each attempt. [default: 30]")]
Agent = Annotated[str | None, typer.Option(metavar="COMMAND", help="A coding agent's command line, to be the Coder.")]
AgentMinutes = Annotated[float | None, typer.Option(metavar="N", help="The --agent's time per attempt. [default: 20]")]

RUN_STATUS = {"finished": 0, "failed": 1, "stopped": 3, "waiting": 4}


def optimize(
    task: Subject,
    baseline: Annotated[Path | None, typer.Option(metavar="FILE", help="The kernel to start from.")] = None,
    backward_baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For a pair, the backward kernel to start from.")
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
    max_steps: MaxSteps = None,
    agent: Agent = None,
    agent_minutes: AgentMinutes = None,
    runs_dir: RunsDir = Path("runs"),
    arch: Arch = None,
    gpus: Gpus = None,
    ray: Ray = None,
    card: Card = None,
    peers: Annotated[bool, typer.Option("--peers", help="End by timing the winner beside PyTorch.")] = False,
    autocast: Annotated[str | None, typer.Option(metavar="TYPE", help="Run a whole model under autocast.")] = None,
    forward: Annotated[bool, typer.Option("--forward", help="Run a whole model with no backward pass.")] = False,
    extra_memory: Annotated[
        float | None, typer.Option(metavar="SHARE", help="How far a whole model's peak memory may grow, such as 0.1.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Search for faster kernels, for a task or a whole model. The run is kept in a folder."""
    with reporting(as_json) as terminal, contextlib.ExitStack() as stack:
        from kforge.workflows.optimize.main import model_named, optimize

        where, fleet = place_words(terminal, gpus, ray, card), None
        keywords: dict[str, Any] = {
            "model": model,
            "judge_model": judge_model,
            "base_url": base_url,
            "model_param": model_param,
            "price": price,
            "max_rounds": max_rounds,
            "max_cost": max_cost,
            "max_minutes": max_minutes,
            "no_lessons": no_lessons,
            "no_builtin": no_builtin,
            "width": width,
            "max_steps": max_steps,
            "agent": agent,
            "agent_minutes": agent_minutes,
            "runs_dir": runs_dir,
            "arch": arch,
            "gpus": gpus,
            "ray": ray,
            "card": card,
        }
        if named := model_named(task):
            given = {"--baseline": baseline, "--backward-baseline": backward_baseline, "--replay": replay}
            _refuse(given | {"--peers": peers or None}, "is for a task, and not for a whole model")
            from kforge_toolchain.task.reference import require_pytorch

            require_pytorch("A whole model")
            from kforge.pytorch.ahead import optimize_model

            keywords["extra_memory"] = extra_memory or 0
            _finish(terminal, optimize_model(*named, autocast, forward, keywords, terminal.announce), where)
        given_for_model = {"--autocast": autocast, "--forward": forward or None, "--extra-memory": extra_memory}
        _refuse(given_for_model, "is for a whole model, which is named as FILE.py:NAME")
        if peers:
            from kforge.workflows.bench.main import require_peers
            from kforge_toolchain.pools.choice import Where, open_fleet

            fleet = stack.enter_context(open_fleet(Where(gpus, ray, card, arch)))
            require_peers(fleet)
        result = optimize(
            task,
            baseline=baseline,
            backward_baseline=backward_baseline,
            replay=replay,
            **keywords,
            _listener=terminal.follow,
            _say=terminal.announce,
            _fleet=fleet,
            _eager=True,
        )
        _finish(terminal, result, where, fleet)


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
    max_steps: MaxSteps = None,
    agent: Agent = None,
    agent_minutes: AgentMinutes = None,
    gpus: Gpus = None,
    ray: Ray = None,
    card: Card = None,
    as_json: Json = False,
) -> None:
    """Go on with a stopped, waiting or finished run."""
    with reporting(as_json) as terminal:
        from kforge.workflows.optimize.main import resume

        where = place_words(terminal, gpus, ray, card)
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
            max_steps=max_steps,
            agent=agent,
            agent_minutes=agent_minutes,
            gpus=gpus,
            ray=ray,
            card=card,
            _listener=terminal.follow,
            _say=terminal.announce,
        )
        _finish(terminal, result, where)


def _refuse(options: Mapping[str, object], why: str) -> None:
    for option in (name for name, value in options.items() if value is not None):
        raise InputError(f"{option} {why}")


def _finish(terminal: "Terminal", result: "Result", where: list[str], peers: "Fleet | None" = None) -> None:
    """With `peers`, the winner is timed beside its peers there."""
    terminal.show_result(result, where)
    figures = (
        shown_bench(terminal, [result.run], out=result.run, fresh=True, _fleet=peers)
        if peers and result.status == "finished" and result.times_us
        else None
    )
    if peers and not figures:
        terminal.say(f"The peers are left out, as no winner was timed. Later, on a GPU: kforge bench {result.run}")
    beside = {"peers": figures and json.loads(figures.model_dump_json())} if peers else {}
    terminal.document(json.dumps(json.loads(result.model_dump_json()) | beside))
    raise typer.Exit(figures.exit_status if figures else RUN_STATUS[result.status])
