"""Gives each role to the agent that a run's settings name."""

import functools

from kforge.codegen import obstacle
from kforge.coder.builtin import BuiltinCoder
from kforge.coder.command import CommandCoder
from kforge.coder.model import ModelCoder
from kforge.judge.builtin import BuiltinJudge
from kforge.judge.model import ModelJudge
from kforge.llm.client import Client
from kforge.llm.endpoint import EndpointClient
from kforge.llm.manual import ManualClient
from kforge.llm.replay import Recording, ReplayClient
from kforge.loop.budget import Budget, TimedPool
from kforge.loop.constants import ConstantTuner
from kforge.loop.directions import directions, replayed_directions
from kforge.loop.graph import Builtin, Loop
from kforge.loop.memory import Memory
from kforge.loop.prebuild import Prebuilder
from kforge.loop.promotion import Promoter
from kforge.profiler.agent import Profiler
from kforge.roles.brief import Agents
from kforge.roles.conversation import Conversation
from kforge.roles.planning import Planning, Starts
from kforge.runs.folder import Run
from kforge.runs.types import BUILTIN, Settings
from kforge.tools.workspace import Tools
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError
from kforge_toolchain.evaluator import Evaluator, Pool
from kforge_toolchain.task import Task


class AgentFactory:
    """Raises `InputError` where the agents cannot take the task, before anything is written.

    `starts` are the fastest designs on this device, where a pair's choice has measured them.
    """

    def __init__(
        self, settings: Settings, task: Task, device: Device, recording: Recording | None, starts: Starts | None = None
    ) -> None:
        self._settings, self._recording, self._starts = settings, recording, starts
        self._prebuilder: Prebuilder | None = None
        self._endpoints = {
            model: EndpointClient(model, settings.base_url, settings.model_params) for model in settings.served
        }
        error = obstacle(task, device)
        self._traceable = error is None
        if error and settings.model == BUILTIN and settings.last_round:  # with no round, it is never asked
            why = f". {task.description}" * bool(task.dialect == "pytorch" and task.description)
            raise InputError(
                f"{error}{why}\n"
                "A model can take the task: name one with --model. With --max-rounds 0, a baseline is only tuned."
            )

    def loop(self, run: Run, pool: Pool) -> Loop:
        task, budget = run.history.task, Budget(run.history, lambda: getattr(pool, "waited_seconds", 0))
        evaluator = Evaluator(pool, task)
        prebuilder = self._prebuilder = Prebuilder(pool)
        promoter, models = Promoter(run, evaluator, pool.device), self._settings.models
        profiler = Profiler(run, evaluator, pool.device)
        tuner = Evaluator(TimedPool(pool, budget), task) if self._settings.minutes else evaluator
        # A replay's edits fit only the kernels that the recorded run began with.
        plans = functools.cache(functools.partial(Planning, task, starts=self._starts, recalls=not self._recording))
        sweep, prebuild = (
            tuner.sweep if pool.device.is_gpu else None,
            functools.partial(prebuilder.start, task),
        )
        builtin = Builtin(BuiltinJudge(plans), BuiltinCoder(plans, sweep, prebuild))
        constants = ConstantTuner(run, evaluator if pool.device.is_gpu else None, tuner)
        if models["coder"] == BUILTIN:
            return Loop(run, promoter, profiler, budget, constants, prebuilder, builtin if self._traceable else None)

        def conversation(model: str) -> Conversation:
            return Conversation(self._client(model, run), run, budget)

        origin = functools.partial(self._recording.origin, run.history) if self._recording else None
        tools, command = Tools(run, evaluator, pool.device.is_gpu, budget.allows), self._settings.agent
        coder = (
            CommandCoder(command, tools, budget)
            if command
            else ModelCoder(conversation(models["coder"]), tools, origin)
        )
        judge = ModelJudge(None if models["judge"] == BUILTIN else conversation(models["judge"]))
        return Loop(
            run,
            promoter,
            profiler,
            budget,
            constants,
            prebuilder,
            builtin=builtin if self._traceable else None,
            model=Agents(judge, coder),
            memory=None if self._settings.no_lessons or self._recording else Memory(run),
            choose=functools.partial(replayed_directions, self._recording) if self._recording else directions,
        )

    def stop_building(self) -> None:
        """For a loop that is left behind in another thread."""
        if self._prebuilder:
            self._prebuilder.cancel()

    def _client(self, model: str, run: Run) -> Client:
        if self._recording:
            return ReplayClient(model, self._recording, run)
        return self._endpoints.get(model) or ManualClient(run)
