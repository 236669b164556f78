"""Times one run's winner beside its peers: a kernel, or the two of a pair as one training step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kforge.bench.problems import TOLERANCE, WIDE_TOLERANCE, ProblemBench
from kforge.bench.result import ShapeBench, TaskBench
from kforge.runs.folder import read_history, read_source
from kforge.runs.group.pair import read_pair
from kforge.runs.history import History
from kforge.runs.kernel_files import KernelFile, read_kernel
from kforge.runs.types import BASELINE, PASSES
from kforge_toolchain.build.remedies import for_its_author
from kforge_toolchain.errors import InputError, KforgeError, MachineError
from kforge_toolchain.evaluator import Evaluator, Pool
from kforge_toolchain.floor import under_floor
from kforge_toolchain.jobs import Mode
from kforge_toolchain.outcomes import Failure
from kforge_toolchain.peers.dispatch import WINNER, compile_shape, follow_protocol, time_shape
from kforge_toolchain.peers.lineup import CUBLASLT, PYTORCH, lineup
from kforge_toolchain.peers.step import Step, timed_task
from kforge_toolchain.pools.fleet import Fleet
from kforge_toolchain.source import Source
from kforge_toolchain.task import DType, Task
from kforge_toolchain.task.reference import INSTALL_PYTORCH

_STATUS = {"task": InputError.exit_status, "machine": MachineError.exit_status, "unchecked": MachineError.exit_status}


@dataclass(frozen=True)
class _Searched:
    """An ordinary run, or one of a pair's two."""

    folder: Path
    history: History
    leader: int

    @classmethod
    def of(cls, folder: Path) -> Self:
        history = read_history(folder)
        if history.leader is None:
            raise KforgeError(f"the run {folder} has no kernel that passed the checks")
        return cls(folder, history, history.leader)

    def source(self, candidate: int) -> Source:
        return read_source(self.folder, self.history.candidates[candidate])


def _read_own(paths: Sequence[Path], task: Task) -> list[tuple[Task, Source]]:
    """Each pass's source, with the task to check it against. A kernel in Python is checked as a whole step."""
    if not task.backward:
        return [(task, read_kernel(paths[0], task))]
    if KernelFile.of(paths[0]).is_python:
        return [(Step(task).task, read_kernel(paths[0], task))] * 2
    if not paths[1:]:
        raise InputError(f"{task.name} is a pair, so {paths[0]} needs a second file: that of the backward pass")
    return [(own, read_kernel(path, own)) for path, own in zip(paths, Step(task).passes, strict=True)]


def _checked(evaluator: Evaluator, source: Source, path: Path) -> list[str]:
    """Gives notes. As for a run's baseline, one that is wrong at a timed shape is bad input."""
    report = evaluator.second_look(source, evaluator.challenge(source))
    if not report.times:
        reason = for_its_author(report.reason or "", source, KernelFile.of(path).path.name)
        raise InputError(f"{path}: it is {report.verdict} in stage {report.stage}: {reason}")
    return [f"the baseline {report.shortfall}"] * report.partial


class Timing:
    """It keeps to one card. `versions` are afterwards those of the libraries that took part."""

    def __init__(
        self, fleet: Fleet, chosen: Sequence[str] | None, mode: Mode, with_baseline: bool, step: Callable[[str], None]
    ) -> None:
        self._fleet, self._chosen, self._mode, self._with_baseline = fleet, chosen, mode, with_baseline
        self._step = step
        self.versions: dict[str, str] = {}

    def of(self, run: Path, names: Sequence[str], own: Sequence[Path] = ()) -> TaskBench:
        """`own` is a user's kernel, or a pair's two, to time in place of the run's baseline."""
        pair = read_pair(run)
        runs = [_Searched.of(folder) for folder in (map(pair.run_of, PASSES) if pair else [run])]
        timed = Step.of(pair.task, pair.passes).pair if pair else runs[0].history.task
        task = timed_task(timed)
        winner = [each.source(each.leader) for each in runs]
        has_baseline = self._with_baseline and all(BASELINE in each.history.candidates for each in runs)
        has_baseline &= any(each.leader != BASELINE for each in runs)
        baseline = [each.source(BASELINE) for each in runs] if has_baseline else None
        labels = [f"{name}: " for name in PASSES] if pair else [""]
        mine = _read_own(own, timed) if own else []
        if mine:
            baseline, has_baseline = [source for _, source in mine], False
        notes = [
            label + note for label, each in zip(labels, runs, strict=True) for note in self._notes(each, has_baseline)
        ]
        peers = lineup(task, run, self._chosen)
        if set(peers) & set(PYTORCH) and not self._fleet.has_pytorch:
            peers = tuple(peer for peer in peers if peer == CUBLASLT)
            notes.append(f"PyTorch's peers are left out, as it is missing; {INSTALL_PYTORCH}")

        shapes, status, with_pytorch = {}, 0, bool(set(peers) & set(PYTORCH))
        problem: ProblemBench | None = None
        with self._fleet.alone(run, notes.append) as pool:
            self._step(f"{task.name}: measuring the device")
            floors = Evaluator(pool, task.model_copy(update={"shapes": {s: task.shapes[s] for s in names}})).floors
            for path, (part, source) in zip(own, mine, strict=False):
                self._step(f"{task.name}: checking {path}")
                notes += _checked(Evaluator(pool, part), source, path)
            for name in names:
                self._step(f"{task.name}: compiling and timing at {name}")
                sizes, floor_us = task.shapes[name], floors[name].us
                if with_pytorch and getattr(pool, "overlaps", False):  # while others have the card
                    compile_shape(pool, timed, name, [peer for peer in peers if peer != CUBLASLT])
                outcome = time_shape(pool, timed, name, winner, baseline, peers, self._mode)
                if isinstance(outcome, Failure):
                    shapes[name] = ShapeBench(sizes=sizes, floor_us=floor_us, error=outcome.reason)
                    status = status or _STATUS.get(outcome.kind, KforgeError.exit_status)
                    continue
                shapes[name] = ShapeBench.of(sizes, floor_us, outcome)
                self.versions |= outcome.versions
                notes += outcome.notes
                if flag := under_floor({name: shapes[name].contenders[WINNER].time_us or 0}, floors):
                    notes.append(f"{flag}; do not believe it until you know why")
            if task.problem and with_pytorch and not status:
                problem, status = self._by_protocol(pool, task, winner[0])
        return TaskBench(
            task=task.name,
            run=str(run.absolute()),
            winner=None if pair else runs[0].leader,
            model=runs[-1].history.settings.model,
            dtype=task.dtype.value,
            peer=("stated" if task.stated_peer else "derived") if with_pytorch else None,
            pair=bool(pair),
            problem=problem,
            notes=tuple(dict.fromkeys(notes)),
            exit_status=status,
        ).with_shapes(shapes)

    def _notes(self, run: _Searched, has_baseline: bool) -> list[str]:
        here, notes = run.history.here, []
        if not (here.device.is_gpu and here.audit and here.audit.candidate == run.leader):
            notes.append("this winner has had no final audit on a GPU; `kforge resume` gives it one")
        elif here.device.name != self._fleet.device.name:
            notes.append(f"this winner was tuned for the {here.device.name}")
        if run.leader == BASELINE:
            notes.append("no candidate beat the baseline, so the winner is the baseline itself")
        if has_baseline and (report := run.history.report(BASELINE)) and report.partial:
            notes.append(f"the baseline {report.shortfall}")
        return notes

    def _by_protocol(self, pool: Pool, task: Task, winner: Source) -> tuple[ProblemBench, int]:
        """Also gives an exit status. To fail the protocol is a result, unless it was the machine that failed."""
        self._step(f"{task.name}: checking and timing by KernelBench's protocol")
        outcome = follow_protocol(pool, task, winner)
        if isinstance(outcome, Failure):
            faulted = outcome.lost or _STATUS.get(outcome.kind) == MachineError.exit_status
            return ProblemBench(error=outcome.reason), MachineError.exit_status if faulted else 0
        return ProblemBench.of(outcome, TOLERANCE if task.dtype is DType.FLOAT32 else WIDE_TOLERANCE), 0
