"""Begins a run, or goes on with one."""

import contextlib
import os
import shutil
from pathlib import Path

from kforge import __version__
from kforge.codegen import Planner, Untraceable
from kforge.loop.builtin_coder import BuiltinCoder
from kforge.loop.builtin_judge import BuiltinJudge
from kforge.loop.checkpoint import drive
from kforge.loop.client import Client, Conversation, OpenAIClient, checked_url
from kforge.loop.graph import Loop
from kforge.loop.model_agents import ModelCoder, ModelJudge
from kforge.loop.referee import BadBaseline, Referee, Waiting
from kforge.record import events as ev
from kforge.record.folder import Listener, Run, new_folder
from kforge.record.result import Result
from kforge.record.types import BASELINE, BUILTIN, Settings
from kforge.workflows.shipped import PathLike, find_task
from kforge_toolchain.device import Device, emulated
from kforge_toolchain.errors import InputError, KforgeError
from kforge_toolchain.examiner import Examiner
from kforge_toolchain.pools.local import LocalPool, local_device
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task, review_task, store_task

DEFAULT_MODEL = "gpt-5"
_MODEL_ROUNDS, _BUILTIN_ROUNDS, _UNTIMED_ROUNDS = 6, 12, 3


def optimize(
    task: PathLike,
    *,
    baseline: PathLike | None = None,
    model: str | None = None,
    base_url: str | None = None,
    max_rounds: int | None = None,
    runs_dir: PathLike = "runs",
    arch: str | None = None,
    _listener: Listener | None = None,
) -> Result:
    """Refines a kernel for `task`, which is a task file or the name of a shipped task, in a new run folder.

    Bad input raises `InputError`. Once the run has begun, a fault of the machine or the endpoint is a result
    instead, with the status "stopped", and `resume` goes on from there.
    """
    loaded, device = find_task(task), local_device(arch)
    start = baseline or loaded.baseline
    source = Source.read(Path(start)) if start else None
    if max_rounds == 0 and not source:
        raise InputError("with no baseline and no rounds there is no kernel; give --baseline, or more --max-rounds")
    default = DEFAULT_MODEL if os.environ.get("OPENAI_API_KEY") else BUILTIN
    model = model or os.environ.get("KFORGE_MODEL") or default
    if base_url and model == BUILTIN:
        raise InputError("--base-url needs --model, to name the model that the endpoint serves")
    settings = _settings(model, base_url, 0, max_rounds, device)
    client, warnings = _client(settings, loaded.task, device), review_task(loaded)

    folder = new_folder(Path(runs_dir), loaded.task.name)
    started = ev.Started(version=__version__, task=store_task(loaded, folder))
    try:
        with contextlib.closing(Run(folder, _listener, started)) as run:
            run.log(ev.Configured(settings=settings))
            if source:
                run.propose(BASELINE, source, author="user")
            for warning in warnings:
                run.note(warning)
            return _work(run, client, device)
    except BadBaseline as error:
        shutil.rmtree(folder)  # it holds nothing but copies of the user's files
        raise InputError(f"{start}: {error}") from None


def resume(
    run: PathLike,
    *,
    model: str | None = None,
    base_url: str | None = None,
    max_rounds: int | None = None,
    _listener: Listener | None = None,
) -> Result:
    """Goes on with the run in that folder, with its own model unless one is named.

    `max_rounds` counts from here. Without it an unfinished run keeps its budget, and a finished one gets a new one.
    """
    with contextlib.closing(Run(Path(run), _listener)) as opened:
        history, device = opened.history, local_device()
        if not device.is_gpu and history.places:
            device = emulated(history.here.device.arch)
        old, afresh = history.settings, history.end is not None and history.end.status in ("finished", "failed")
        settings = _settings(model or old.model, base_url or old.base_url, history.rounds, max_rounds, device)
        if max_rounds is None and not afresh:
            settings = settings.model_copy(update={"last_round": old.last_round})
        client = _client(settings, history.task, device)
        opened.log(ev.Configured(settings=settings, afresh=afresh or bool(max_rounds)))
        return _work(opened, client, device)


def _settings(model: str, base_url: str | None, done: int, rounds: int | None, device: Device) -> Settings:
    if rounds is None:
        rounds = _UNTIMED_ROUNDS if not device.is_gpu else _BUILTIN_ROUNDS if model == BUILTIN else _MODEL_ROUNDS
    if rounds < 0:
        raise InputError(f"--max-rounds must be 0 or more, not {rounds}")
    url = None if model == BUILTIN else base_url or os.environ.get("OPENAI_BASE_URL")
    return Settings(model=model, base_url=checked_url(url) if url else None, last_round=done + rounds)


def _client(settings: Settings, task: Task, device: Device) -> Client | None:
    """The model's client, or None for the built-in agents. Raises `InputError` where they cannot take the task."""
    if settings.model != BUILTIN:
        return OpenAIClient(settings.model, settings.base_url)
    try:
        Planner(task, device).first()
    except Untraceable as error:
        raise InputError(
            f"the built-in Coder cannot trace this reference: {error}\n"
            "A model can take the task: name one with --model."
        ) from None
    return None


def _work(run: Run, client: Client | None, device: Device) -> Result:
    with LocalPool(device, run.folder) as pool:
        examiner = Examiner(pool, run.history.task)
        referee = Referee(run, examiner, device)
        if client:
            conversation = Conversation(client, run)
            loop = Loop(run, referee, ModelJudge(conversation), ModelCoder(conversation))
        else:
            loop = Loop(run, referee, BuiltinJudge(), BuiltinCoder(examiner.sweep if device.is_gpu else None))
        try:
            drive(loop)
            failed = run.history.leader is None
            run.log(
                ev.Ended(status="failed", message="no kernel passed the checks with a time that can be believed")
                if failed
                else ev.Ended(status="finished")
            )
        except KeyboardInterrupt:
            run.log(ev.Ended(status="stopped", message="it was interrupted"))
            raise
        except KforgeError as error:
            run.log(ev.Ended(status="waiting" if isinstance(error, Waiting) else "stopped", message=str(error)))
            if isinstance(error, InputError):
                raise
    return run.result
