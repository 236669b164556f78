"""What a pair adds to a group's search: it chooses the tensors to save, and begins both runs for that choice."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from kforge import __version__
from kforge.roles.planning import Starts
from kforge.runs import events as ev
from kforge.runs.group.pair import Chosen, Pair, Paired, Screened, read_pair
from kforge.runs.kernel_files import KernelFile
from kforge.runs.result import Result
from kforge.runs.text.describe import saved_text, times_text
from kforge.runs.types import PASSES, Settings
from kforge.workflows.inputs.pair_kernels import splits_for
from kforge.workflows.inputs.tasks import PathLike
from kforge.workflows.optimize import saved_tensors
from kforge.workflows.optimize.eager import EagerBenchmark
from kforge.workflows.optimize.group import GroupSearch, Watchers, first_shares, run_side_by_side
from kforge.workflows.optimize.settings import Options
from kforge.workflows.optimize.start import Start, fresh_folder
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError
from kforge_toolchain.evaluator import Pool
from kforge_toolchain.peers.step import Step
from kforge_toolchain.pools.fleet import Fleet
from kforge_toolchain.task import Task, TaskFile, review_task, store_task
from kforge_toolchain.task.passes import Passes


def optimize_pair(
    loaded: TaskFile,
    baselines: Sequence[PathLike | None],
    options: Options,
    replay: PathLike | None,
    runs_dir: PathLike,
    fleet: Fleet,
    watchers: Watchers,
    eager: EagerBenchmark,
) -> Result:
    """`baselines` has a place for each pass. With either, nothing is saved but what the task says."""
    splits, baselines = splits_for(loaded, baselines)
    if options.max_rounds == 0 and baselines[0] and KernelFile.of(baselines[0]).is_python:
        raise InputError("a step in Python is only the time to beat, so it needs rounds; `kforge check` times it alone")
    played = read_pair(Path(replay)) if replay else None
    if replay and not played:
        raise InputError(f"{replay}: this is no run of a pair, so a pair cannot replay it")
    if played:  # a replay saves what the run that it plays did
        splits = [next((each for each in splits if each.saved == played.passes.saved), splits[0])]
    assert loaded.task.backward
    splits = saved_tensors.affordable(splits, loaded.task.backward.max_mib, fleet.device)
    device, kept = fleet.device, saved_tensors.checkable(splits, loaded.folder, fleet.device)
    order = saved_tensors.ranked(kept, device)
    starts: dict[str, Start] = {}
    for name, baseline in zip(PASSES, baselines, strict=True):
        own = TaskFile(getattr(order[0].halves, name), loaded.folder, None)
        starts[name] = Start.of(own, baseline, played.run_of(name) if played else None, loaded.task)
    settings, warnings = first_shares(starts, options, device, Pair.noun), [*review_task(loaded), *splits[0].warnings]
    warnings += (
        f"saving {saved_text(each.saved)} is not tried, as this card could not hold its check in float64"
        for each in splits
        if each not in kept
    )
    with fresh_folder(runs_dir, loaded.task.name, starts) as folder:
        task = store_task(loaded, folder)
        paired = Paired(
            version=__version__,
            task=task,
            settings=settings["forward"],
            choices=tuple(each.model_copy(update={"halves": _with_files(each.halves, task)}) for each in order),
            replay_of=played.folder.resolve().name if played else None,
        )
        with contextlib.closing(PairSearch(folder, watchers, eager, Pair(folder, paired))) as search:
            if search.will_measure(device):
                search.writer.log()
            else:
                search.choose(0, settings, starts)
            watchers.began(folder)
            return search.advance(fleet, paired.settings, warnings)


class PairSearch(GroupSearch):
    group: Pair
    needs_all = shares_data = True

    def __init__(self, folder: Path, watchers: Watchers, eager: EagerBenchmark, new: Pair | None = None) -> None:
        super().__init__(folder, watchers, new)
        self._eager = eager

    def advance(self, fleet: Fleet, settings: Settings, warnings: Sequence[str] = ()) -> Result:
        pair = self.group
        with self._eager.prepared(fleet, pair.folder, pair.task):
            super().advance(fleet, settings, warnings)
            runs = {pair.run_of(name): history for name, history in pair.histories.items()}
            return self._eager.after(self.writer, lambda: Step.of(pair.task, pair.passes).pair, runs)

    def will_measure(self, device: Device) -> bool:
        """Once, on the first GPU. Not after a model was asked, whose kernels are for the arguments that it saw."""
        pair = self.group
        is_settled = pair.screened or any(each.replies or each.unanswered for each in pair.histories.values())
        return device.is_gpu and not is_settled and bool(saved_tensors.shortlist(pair.choices))

    def choose(self, choice: int, settings: Mapping[str, Settings], given: Mapping[str, Start], *log: Screened) -> None:
        """The runs of an earlier choice stay where they are."""
        pair, starts = self.group, {}
        numbered = (Chosen(choice=choice, count=count) for count in itertools.count(1))
        chosen = next(x for x in numbered if not any((pair.folder / name).exists() for name in x.folders.values()))
        for name, folder in chosen.folders.items():
            loaded = TaskFile(getattr(pair.choices[choice].halves, name), pair.folder, None)
            starts[folder] = given[name]._replace(loaded=loaded) if given else Start(loaded), settings[name]
        self.begin(starts, *log, chosen)

    def _prepare(self, pool: Pool, settings: Settings) -> None:
        if settings.last_round and self.will_measure(pool.device):  # with no round, new runs would get no kernel
            self._measure(pool, settings)
        elif not self.group.chosen:
            self.choose(0, dict.fromkeys(PASSES, settings), {})
        self._say(self.group.reason())

    def _measure(self, pool: Pool, settings: Settings) -> None:
        pair, numbers = self.group, saved_tensors.shortlist(self.group.choices)
        self._say(f"Measuring {len(numbers)} choices of what to save")
        shares = 1 if run_side_by_side(settings.model, pool.device) else len(PASSES)  # of the pair's minutes
        minutes = settings.minutes.amount * shares if settings.minutes else math.inf
        screened, notes = saved_tensors.measure(pair.choices, numbers, pool, minutes)
        for number, times in screened.times_us.items():
            both = "; ".join(f"{name} {times_text(each)}" for name, each in times.items())
            self._say(f"  {saved_text(pair.choices[number].halves.saved)}: {both}")
        self.writer.note(*notes)
        best = saved_tensors.fastest(pair.choices, screened.times_us, pool.device)
        if pair.chosen and pair.chosen.choice == best:
            self._charge(screened.minutes / shares)
            self.writer.log(screened)
        else:
            left = settings.less(minutes=screened.minutes / shares)
            self.choose(best, dict.fromkeys(PASSES, left), {}, screened)

    def _charge(self, minutes: float) -> None:
        """Takes them off each run's budget, as a run's own clock stands still while the choices are measured."""
        for run in self._runs.values():
            settings = run.history.settings
            if settings.minutes and not run.history.end:
                left = settings.minutes.model_copy(update={"amount": max(settings.minutes.amount - minutes, 0)})
                run.log(ev.Configured(settings=settings.model_copy(update={"minutes": left})))

    def _starts(self, name: str, device: Device) -> Starts | None:
        screened, chosen = self.group.screened, self.group.chosen
        if not (screened and chosen and screened.device == device.name):
            return None
        return screened.schedules.get(chosen.choice, {}).get(name)

    def _a_task(self) -> Task:
        return self.group.task


def _with_files(split: Passes, stored: Task) -> Passes:
    """With the paths that the data files have in the run's folder."""
    files = {tensor.name: tensor.file for tensor in stored.inputs}

    def moved(task: Task) -> Task:
        inputs = tuple(each.model_copy(update={"file": files.get(each.name)}) for each in task.inputs)
        return task.model_copy(update={"inputs": inputs})

    return split.model_copy(update={"forward": moved(split.forward), "backward": moved(split.backward)})
