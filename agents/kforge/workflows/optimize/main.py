"""Begins a run, or goes on with one."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from kforge.runs.disk import group_kind
from kforge.runs.folder import Listener, Run
from kforge.runs.group.folder import is_model
from kforge.runs.guard import recover
from kforge.runs.history import History
from kforge.runs.result import Result
from kforge.workflows.inputs.tasks import PathLike, find_task
from kforge.workflows.model.resume import resume_model
from kforge.workflows.optimize.agent_factory import AgentFactory
from kforge.workflows.optimize.eager import EagerBenchmark
from kforge.workflows.optimize.group import GroupSearch, Watchers
from kforge.workflows.optimize.pair import PairSearch, optimize_pair
from kforge.workflows.optimize.settings import Options, Texts, first_settings
from kforge.workflows.optimize.start import ALONE, Start, begun, fresh_folder, resumed
from kforge.workflows.optimize.work import work
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError
from kforge_toolchain.evaluator import Pool
from kforge_toolchain.pools.choice import Gpus, Where, open_fleet
from kforge_toolchain.pools.fleet import Fleet
from kforge_toolchain.task import DType, review_task

Say = Callable[[str], None]


def model_named(text: PathLike) -> tuple[Path, str] | None:
    """The file and the Python after the colon, where that names a whole model and no task's file."""
    named = re.fullmatch(r"(.+?\.py)::?(.*)", str(text).strip(), re.DOTALL | re.IGNORECASE)
    if not named or os.path.isfile(text):  # noqa: PTH113, as `Path.is_file` raises for a name that is too long
        return None
    if not named[2].strip():
        raise InputError(f"{named[1]}: name a model after the colon: Python that gives (module, inputs)")
    return Path(named[1]).expanduser(), named[2].strip()


def optimize(
    task: PathLike,
    *,
    baseline: PathLike | None = None,
    backward_baseline: PathLike | None = None,
    model: str | None = None,
    judge_model: str | None = None,
    base_url: str | None = None,
    model_param: Texts = None,
    price: Texts = None,
    replay: PathLike | None = None,
    max_rounds: int | None = None,
    max_cost: float | None = None,
    max_minutes: float | None = None,
    no_lessons: bool = False,
    no_builtin: bool = False,
    width: int | None = None,
    max_steps: int | None = None,
    agent: str | None = None,
    agent_minutes: float | None = None,
    runs_dir: PathLike = "runs",
    arch: str | None = None,
    gpus: Gpus = None,
    ray: str | None = None,
    card: str | None = None,
    _listener: Listener | None = None,
    _say: Say = lambda text: None,
    _pool: Pool | None = None,
    _fleet: Fleet | None = None,
    _began: Callable[[Path], None] = lambda folder: None,
    _eager: bool = False,
    _tf32: bool = False,
) -> Result:
    """Refines a kernel for `task`, which is a task file or the name of a shipped task, in a new run folder.

    Bad input raises `InputError`. Once the run has begun, a fault of the machine or the endpoint is a result
    instead, with the status "stopped", and `resume` goes on from there.
    """
    if model_named(task):
        raise InputError(f"{task}: this names a whole model; from Python, give the module itself to kforge.compile")
    # Whoever brings a pool or a fleet, as a bench does, times the peers too.
    eager = EagerBenchmark(_eager or not (_pool or _fleet), _say, Path(replay) if replay else None)
    options = Options(
        model,
        judge_model,
        base_url,
        model_param,
        price,
        max_rounds,
        max_cost,
        max_minutes,
        no_lessons,
        no_builtin,
        width,
        max_steps,
        agent,
        agent_minutes,
    )
    loaded, where = find_task(task), Where(gpus, ray, card, arch)
    if _tf32 and loaded.task.dtype is DType.FLOAT32 and "tf32" not in loaded.task.allow:
        loaded = replace(loaded, task=loaded.task.model_copy(update={"allow": (*loaded.task.allow, "tf32")}))
    baseline = baseline or loaded.baseline
    if loaded.task.backward:
        baselines = baseline, backward_baseline or loaded.backward_baseline
        with open_fleet(where, None, _fleet, _pool) as fleet:
            return optimize_pair(
                loaded, baselines, options, replay, runs_dir, fleet, Watchers(_listener, _say, _began), eager
            )
    if backward_baseline:
        raise InputError(f"--backward-baseline is for a pair, and {loaded.task.name} has no `backward`")
    start = Start.of(loaded, baseline, replay)
    if max_rounds == 0 and not start.source:
        raise InputError("with no baseline and no rounds there is no kernel; give --baseline, or more --max-rounds")
    with open_fleet(where, None, _fleet, _pool) as fleet:
        settings = first_settings(options, fleet.device, start.recording)
        factory, warnings = AgentFactory(settings, loaded.task, fleet.device, start.recording), review_task(loaded)
        with (
            fresh_folder(runs_dir, loaded.task.name, {ALONE: start}) as folder,
            begun(folder, start, settings, _listener) as run,
        ):
            for warning in warnings:
                run.note(warning)
            _began(folder)
            return _work(run, factory, fleet, eager)


def resume(
    run: PathLike,
    *,
    model: str | None = None,
    judge_model: str | None = None,
    base_url: str | None = None,
    model_param: Texts = None,
    price: Texts = None,
    max_rounds: int | None = None,
    max_cost: float | None = None,
    max_minutes: float | None = None,
    no_lessons: bool = False,
    no_builtin: bool = False,
    width: int | None = None,
    max_steps: int | None = None,
    agent: str | None = None,
    agent_minutes: float | None = None,
    gpus: Gpus = None,
    ray: str | None = None,
    card: str | None = None,
    _listener: Listener | None = None,
    _say: Say = lambda text: None,
    _pool: Pool | None = None,
    _fleet: Fleet | None = None,
    _eager: bool = False,
) -> Result:
    """Goes on with the run in that folder, with its own model unless one is named.

    A limit counts from here. Without one an unfinished run keeps its budget, and a finished one gets a new one.
    """
    options = Options(
        model,
        judge_model,
        base_url,
        model_param,
        price,
        max_rounds,
        max_cost,
        max_minutes,
        no_lessons,
        no_builtin,
        width,
        max_steps,
        agent,
        agent_minutes,
    )
    where, eager = Where(gpus, ray, card), EagerBenchmark(_eager or not (_pool or _fleet), _say)
    if is_model(Path(run)):
        places: dict[str, Any] = {"gpus": gpus, "ray": ray, "card": card, "_pool": _pool, "_fleet": _fleet}

        def go_on(folder: Path, share: Options) -> Result:
            return resume(folder, **dataclasses.asdict(share), **places, _listener=_listener, _say=_say)

        return resume_model(Path(run), options, go_on, _say)
    notes = recover(Path(run))
    with contextlib.ExitStack() as held:
        if not (kind := group_kind(Path(run))):
            opened = held.enter_context(contextlib.closing(Run(Path(run), _listener)))
            fleet = held.enter_context(open_fleet(where, _last_device([opened.history]), _fleet, _pool))
            event, factory = resumed(opened, options, fleet.device)
            opened.log(event)
            for note in notes:
                opened.note(note)
            return _work(opened, factory, fleet, eager)
        watchers = Watchers(_listener, _say)
        search = PairSearch(Path(run), watchers, eager) if kind == "paired" else GroupSearch(Path(run), watchers)
        histories = held.enter_context(contextlib.closing(search)).group.histories.values()
        search.writer.note(*notes)
        return search.resume(held.enter_context(open_fleet(where, _last_device(histories), _fleet, _pool)), options)


def _last_device(histories: Iterable[History]) -> Device | None:
    return next((each.here.device for each in histories if each.places), None)


def _work(run: Run, factory: AgentFactory, fleet: Fleet, eager: EagerBenchmark) -> Result:
    for note in fleet.notes:
        run.note(note)
    with eager.prepared(fleet, run.folder, run.history.task):
        with fleet.pool(run.folder, run.note) as pool:
            work(run, factory, pool)
        return eager.after(run, lambda: run.history.task, {run.folder: run.history})
