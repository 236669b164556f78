"""Takes a group forward: it shares the budget out, and gives each run the ordinary search."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kforge import __version__
from kforge.llm.replay import Recording
from kforge.loop.promotion import promote_at_once
from kforge.roles.conversation import INTERRUPTED
from kforge.roles.planning import Starts
from kforge.runs import events as ev
from kforge.runs.folder import MILESTONES, Listener, Run
from kforge.runs.group.folder import GroupWriter
from kforge.runs.group.state import Group
from kforge.runs.history import History
from kforge.runs.result import Result
from kforge.runs.types import BASELINE, BUILTIN, Settings
from kforge.workflows.optimize.agent_factory import AgentFactory
from kforge.workflows.optimize.settings import Options, chosen_model, first_settings, next_settings
from kforge.workflows.optimize.start import Start, begun, resumed
from kforge.workflows.optimize.work import ended_by, work
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError, KforgeError, MachineError
from kforge_toolchain.evaluator import Pool
from kforge_toolchain.pools.fleet import Fleet
from kforge_toolchain.task import Task
from kforge_toolchain.threads import in_background


class Watchers(NamedTuple):
    """`listener` follows each run, `say` is told what happens between them, and `began` the new folder."""

    listener: Listener | None = None
    say: Callable[[str], None] = lambda text: None
    began: Callable[[Path], None] = lambda folder: None


def first_shares(starts: Mapping[str, Start], options: Options, device: Device, noun: str) -> dict[str, Settings]:
    """Each run's settings. Raises `InputError` where its agents cannot take its task, before anything is written."""
    if options.max_rounds == 0 and not all(each.source for each in starts.values()):
        raise InputError(f"with no rounds, each {noun} needs a baseline; give them, or more --max-rounds")
    replays = any(each.recording for each in starts.values())
    share = _share(options, len(starts), not replays and run_side_by_side(chosen_model(options.coder), device))
    settings = {name: first_settings(share, device, start.recording) for name, start in starts.items()}
    for name, start in starts.items():
        try:
            AgentFactory(settings[name], start.loaded.task, device, start.recording)
        except InputError as error:
            raise InputError(f"in the {name} {noun}, {error}") from None
    return settings


class GroupSearch:
    """Holds the group's log and its runs open, until it is closed."""

    needs_all = False  # whether one run that fails makes the others useless
    shares_data = False  # whether the group's folder has every run's data files, under the same names

    def __init__(self, folder: Path, watchers: Watchers, new: Group | None = None) -> None:
        self.writer, self._listener, self._say = GroupWriter(folder, new, watchers.say), watchers.listener, watchers.say
        self.group, self._runs = self.writer.group, dict[str, Run]()
        self._lock = threading.RLock()  # of all runs, since the group's files are derived from all
        self._untold: dict[History, list[ev.Event]] = {}  # of runs that work while another is followed

    def begin(self, starts: Mapping[str, tuple[Start, Settings]], *events: ev.BaseEvent) -> None:
        """Begins a run in each of these folders. The events that name them come last, so a kill adds all or none."""
        for name, (start, settings) in starts.items():
            (self.group.folder / name).mkdir()
            with begun(self.group.folder / name, start, settings):
                pass
        self.writer.log(*events)
        self._open()

    def resume(self, fleet: Fleet, options: Options) -> Result:
        self._open()
        runs, device = self._runs, fleet.device
        model = options.coder or next(iter(self.group.histories.values()), self.group.started).settings.model
        share = _share(options, len(self.group.names), run_side_by_side(model, device))
        due = [name for name, run in runs.items() if _is_due(run.history, share, device)] or list(runs)
        events = {name: resumed(runs[name], share, device)[0] for name in due}
        if due:
            history = runs[due[0]].history
            settings = events[due[0]].settings.less(history.rounds, history.dollars, history.minutes)
        else:  # it has yet to begin its runs
            settings = next_settings(share, self._unbegun(self.group.started.settings), device, None)
        self.writer.log(ev.Ended(status="running"))
        for name, event in events.items():
            runs[name].log(event)
        return self.advance(fleet, settings)

    def advance(self, fleet: Fleet, settings: Settings, warnings: Sequence[str] = ()) -> Result:
        """`settings` are those that a run would begin with now."""
        group, writer = self.group, self.writer
        try:
            if self._listener:
                history = self._unbegun(settings)
                self._listener(history.events[-1], history)
            self._say(f"That is the budget of each {group.noun}: {', '.join(group.names)}.")
            writer.note(*warnings, *fleet.notes)
            self._derive()
            with contextlib.ExitStack() as held:
                pool = held.enter_context(fleet.pool(group.folder, writer.note))
                self._prepare(pool, settings)
                pools = {name: pool for name, run in self._runs.items() if not run.history.end}
                for name in () if self.shares_data else pools:
                    if any(tensor.file for tensor in group.histories[name].task.inputs):
                        pools[name] = held.enter_context(fleet.pool(group.run_of(name), writer.note))
                self._search(pools, fleet.device)
        except KeyboardInterrupt:
            writer.end(ev.Ended(status="stopped", message=INTERRUPTED))
            raise
        except (KforgeError, OSError) as error:
            writer.end(ended_by(error))
            if isinstance(error, InputError):
                raise
        finally:
            try:
                self._derive()
            except MachineError as error:
                writer.end(ended_by(error))
        return writer.result

    def close(self) -> None:
        for run in self._runs.values():
            run.close()
        self.writer.close()

    def _prepare(self, pool: Pool, settings: Settings) -> None:
        """What a kind of group does on the card before its runs are searched. It may begin runs."""

    def _starts(self, name: str, device: Device) -> Starts | None:
        """The designs that are known to be fastest for that run."""
        return None

    def _unbegun(self, settings: Settings) -> History:
        """The history of a run that has only its settings."""
        history = History(ev.Started(version=__version__, task=self._a_task()))
        history.add(ev.Configured(settings=settings))
        return history

    def _a_task(self) -> Task:
        if not self._runs:
            raise InputError(f"{self.group.folder}: this run was ended before it began; optimize again")
        return next(iter(self.group.histories.values())).task

    def _open(self) -> None:
        for run in self._runs.values():
            run.close()
        self._runs = {}
        for name in self.group.folders:
            self._runs[name] = Run(self.group.run_of(name), self._follow)
            self._runs[name].lock = self._lock
        self.group.histories = {name: run.history for name, run in self._runs.items()}

    def _derive(self) -> None:
        with self._lock:
            self.writer.derive()

    def _search(self, pools: Mapping[str, Pool], device: Device) -> None:
        """A run that waits for a reply holds up neither the others' questions nor their searches."""
        runs = {name: self._runs[name] for name in pools}
        for name, run in runs.items():
            if BASELINE in run.history.candidates and not run.history.places:  # now, and not after another's search
                self._say(f"{self.group.title(name)}: its baseline")
                loop = self._factory(name, device).loop(run, pools[name])
                loop.place()
                loop.promoter.catch_up()
        if len(runs) > 1 and all(run_side_by_side(run.history.settings.model, device) for run in runs.values()):
            self._search_side_by_side(pools, device)
            return
        for name, run in runs.items():
            self._say(self.group.title(name))
            status = work(run, self._factory(name, device), pools[name]).status
            if status == "stopped" or (status == "failed" and self.needs_all):
                return

    def _search_side_by_side(self, pools: Mapping[str, Pool], device: Device) -> None:
        """Some build while one has the card. The listener still hears of one run after the other."""
        runs, factories, (first, *others) = self._runs, {name: self._factory(name, device) for name in pools}, pools
        self._say(f"{self.group.title(first)}, with {' and '.join(others)} beside it")
        self._untold = {runs[name].history: [] for name in others}
        try:
            searches = {name: functools.partial(work, runs[name], factories[name], pools[name]) for name in pools}
            outcomes = {name: in_background(searches[name], f"kforge-{name}") for name in others}
            searches[first]()
            for name in others:
                with self._lock:
                    self._say(self.group.title(name))
                    for event in self._untold.pop(runs[name].history):
                        self._tell(event, runs[name].history)
                outcomes[name].result()
        except BaseException as error:
            for name in others:
                factories[name].stop_building()
                with self._lock:  # its thread ends at the next thing that it would log
                    if not runs[name].history.end:
                        promote_at_once(runs[name])
                        runs[name].end(ev.Ended(status="stopped", message=str(error) or INTERRUPTED))
            raise

    def _factory(self, name: str, device: Device) -> AgentFactory:
        """Also starts the run's clock, which has stood still while it did not work."""
        run = self._runs[name]
        settings = run.history.settings
        run.log(ev.Configured(settings=settings))
        recording = Recording.kept_by(run) if settings.replay_of else None
        return AgentFactory(settings, run.history.task, device, recording, self._starts(name, device))

    def _follow(self, event: ev.Event, history: History) -> None:
        if isinstance(event, MILESTONES):
            self._derive()
        if history in self._untold:
            self._untold[history].append(event)
        else:
            self._tell(event, history)

    def _tell(self, event: ev.Event, history: History) -> None:
        if self._listener and not isinstance(event, ev.Configured):
            self._listener(event, history)


def run_side_by_side(model: str, device: Device) -> bool:
    """Whether a group's runs do. A model's take turns, as do those on a CPU, whose checks need the cores."""
    return model == BUILTIN and device.is_gpu


def _share(options: Options, count: int, at_once: bool) -> Options:
    """One run's. Dollars and minutes are for the whole group, but runs that work `at_once` spend the same minutes."""
    cost, minutes = options.max_cost, options.max_minutes
    minutes = minutes if at_once else minutes and minutes / count
    return dataclasses.replace(options, max_cost=cost and cost / count, max_minutes=minutes)


def _is_due(history: History, options: Options, device: Device) -> bool:
    """A finished run rests while the others catch up, unless it gets more budget or meets a new kind of GPU."""
    if not history.end or history.end.status != "finished" or options.adds_budget:
        return True
    return device.is_gpu and (device.name, device.arch) != (history.here.device.name, history.here.device.arch)
