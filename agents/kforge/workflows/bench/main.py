"""Times the winners of a suite beside their peers."""

import contextlib
import importlib.metadata
import os
import platform
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from kforge import __version__
from kforge.bench.problems import ProblemBench
from kforge.bench.result import Bench, TaskBench
from kforge.bench.table import Tally
from kforge.compiler.frontend.passes import split_pair
from kforge.runs.folder import Listener
from kforge.runs.group.folder import read_result
from kforge.runs.hand_edits import edit_notes
from kforge.runs.result import Result
from kforge.runs.types import BUILTIN, MANUAL
from kforge.workflows.bench.folder import BenchFolder, digest, open_bench_folder
from kforge.workflows.bench.parallel import in_parallel
from kforge.workflows.bench.suite import Entry, Member, Problem, gather, traceable
from kforge.workflows.bench.timing import Timing
from kforge.workflows.bench.whole import whole_model
from kforge.workflows.inputs.tasks import PathLike
from kforge.workflows.optimize.settings import chosen_model
from kforge_toolchain.check.shortcuts import shortcut
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError, KforgeError, MachineError
from kforge_toolchain.jobs import Mode
from kforge_toolchain.outcomes import Failure
from kforge_toolchain.peers.dispatch import compile_shape
from kforge_toolchain.peers.lineup import CUBLASLT, EAGER, PYTORCH, TF32, known_peers, lineup
from kforge_toolchain.peers.step import Step, timed_task
from kforge_toolchain.pools.choice import Gpus, Where, open_fleet
from kforge_toolchain.pools.fleet import Fleet, OneCard
from kforge_toolchain.pools.kinds import kind
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.process import excerpt
from kforge_toolchain.task.reference import INSTALL_PYTORCH


@dataclass(frozen=True)
class Progress:
    """Who is told of a run's events, the step at hand, each task's figures, how the suite stands, and all else."""

    event: Listener | None = None
    step: Callable[[str], None] = lambda what: None
    task: Callable[[TaskBench], None] = lambda figures: None
    suite: Callable[[Tally], None] = lambda tally: None
    say: Callable[[str], None] = lambda text: None


def bench(
    targets: Sequence[PathLike] = (),
    *,
    out: PathLike | None = None,
    mode: Mode = "back-to-back",
    peers: Sequence[str] | None = None,
    shapes: Sequence[str] | None = None,
    with_baseline: bool = True,
    model: str | None = None,
    base_url: str | None = None,
    max_rounds: int | None = None,
    max_minutes: float | None = None,
    tf32: bool = False,
    whole: bool = False,
    runs_dir: PathLike = "runs",
    gpus: Gpus = None,
    ray: str | None = None,
    card: str | None = None,
    fresh: bool = False,
    command: str = "",
    progress: Progress | None = None,
    _fleet: Fleet | None = None,
) -> Bench:
    """Optimizes each task of `targets`, takes each run as it is, and saves the figures in `out` after each.

    With `tf32`, float32 tasks allow it on both sides. With `whole`, each problem goes through `kforge.compile`.
    Tasks go side by side where they can. Unless `fresh`, it keeps what the same bench has done before.
    Bad arguments raise `InputError`, and a machine that can time nothing `MachineError`. A task that fails is a result.
    """
    chosen, told = None if peers is None else known_peers(peers), progress or Progress()
    suite, model = gather(targets, shapes), chosen_model(model)
    if base_url and model == BUILTIN:
        raise InputError("--base-url needs --model, to name the model that the endpoint serves")
    if model == MANUAL and any(map(_is_searched, suite)):
        raise InputError("a bench cannot wait for replies: optimize with --model manual, and then bench that run")
    if tf32 and any(isinstance(each, Member) and each.is_run for each in suite):
        raise InputError("--tf32 is for tasks; a run is timed as it was searched")
    if whole and (gpus or ray or card or peers is not None or not all(isinstance(each, Problem) for each in suite)):
        raise InputError("--whole takes only KernelBench problems, on this machine's first GPU, with no --peers")
    optimizing = _Optimizing(model, base_url, max_rounds, max_minutes, tf32, whole, Path(runs_dir))
    with open_fleet(Where(gpus, ray, card), given=_fleet) as fleet:
        _require(fleet, PYTORCH if whole else chosen or ())
        if not targets and model == BUILTIN:
            suite = traceable(suite, fleet.device)
        blank = Bench(
            command=command,
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            out="",
            device=fleet.device.name,
            arch=fleet.device.arch,
            mode=mode,
            tf32=tf32,
            versions={"kforge": __version__, "python": platform.python_version()},
            software=_software(fleet.device),
        )
        options = [__version__, kind(fleet.device), mode, chosen, with_baseline, fleet.has_pytorch]
        members = _keyed(suite, options, optimizing)

        def work(key: str) -> TaskBench:
            entry, timing = members[key], Timing(fleet, chosen, mode, with_baseline, told.step)
            facts: dict[str, object] = {"whole": whole, "level": entry.path.absolute().parent.name}
            try:
                if whole:
                    told.step(f"searching {entry.path.name}")
                    figures = optimizing.as_model(entry)
                else:
                    member = entry.read()
                    facts["shortcut"] = shortcut(member.task, member.folder) if member.is_problem else None
                    run = member.path if member.is_run else optimizing.run_of(member, key, store, fleet, told.event)
                    figures = timing.of(run, member.shapes, member.own if member.is_run else ())
                    figures = figures.model_copy(update={"notes": (*figures.notes, *edit_notes(run))})
            except Exception as error:  # even a fault of kforge's own is no reason to give the others up
                if fleet.fault:
                    raise MachineError(f"{fleet.fault}. The same command goes on with {store.result.out}") from None
                figures = _failed(entry.name, error)
            if entry.is_problem and fleet.has_pytorch and (chosen is None or set(chosen) & set(PYTORCH)):
                figures = _counted(figures, Path(figures.run) if figures.run else store.run(key) or entry.path, facts)
            store.add(key, figures, timing.versions)
            return figures

        folder = None if out is None else Path(out)
        with open_bench_folder(blank, list(members), folder, Path(runs_dir), fresh, told.say) as store:
            kept = {figures.key: figures for figures in store.result.tasks}
            for figures in kept.values():
                told.task(figures)

            # Before any thread starts: one that drew a random number meanwhile would have it blamed on the problem.
            for key, entry in members.items():
                if isinstance(entry, Problem) and key not in kept and not whole:
                    told.step(f"reading {entry.path.name}")
                    members[key] = entry.tried()

            def concurrency() -> int:
                return 1 if whole else min(fleet.concurrency, len(members))

            tally = Tally(len(members), len(kept), concurrency(), store.result.out)
            told.suite(tally)
            for figures in in_parallel(work, [key for key in members if key not in kept], concurrency):
                told.task(figures)
                told.suite(tally := tally.after(figures))
            return store.result


@dataclass(frozen=True)
class _Optimizing:
    model: str
    base_url: str | None
    max_rounds: int | None
    max_minutes: float | None
    tf32: bool
    whole: bool
    runs_dir: Path

    @property
    def state(self) -> list[object]:
        """What a search depends on. Two endpoints may serve different models by one name."""
        endpoint = None if self.model == BUILTIN else self.base_url or os.environ.get("OPENAI_BASE_URL") or None
        return [self.model, endpoint, self.max_rounds, self.max_minutes, self.tf32, self.whole]

    def as_model(self, problem: Entry) -> TaskBench:
        budget = {"max-rounds": self.max_rounds, "max-minutes": self.max_minutes}
        options = {"model": self.model, "base-url": self.base_url, "runs-dir": self.runs_dir, **budget}
        return whole_model(problem.name, problem.path, self.tf32, options)

    def run_of(self, member: Member, key: str, store: BenchFolder, fleet: Fleet, listener: Listener | None) -> Path:
        """The run that this bench has begun for the task, taken to its end, or else a new one."""
        from kforge.workflows.optimize.main import optimize, resume

        status = _status(begun) if (begun := store.run(key)) else "failed"
        if begun and status == "finished":
            return begun
        if begun and status != "failed":
            run = resume(begun, model=self.model, base_url=self.base_url, _listener=listener, _fleet=fleet)
        else:
            run = optimize(
                member.path,
                baseline=next(iter(member.own), None),
                backward_baseline=next(iter(member.own[1:]), None),
                model=self.model,
                base_url=self.base_url,
                max_rounds=self.max_rounds,
                max_minutes=self.max_minutes,
                runs_dir=self.runs_dir,
                _listener=listener,
                _fleet=fleet,
                _tf32=self.tf32,
                _began=lambda folder: store.began(key, folder),
            )
        if run.status == "stopped":
            raise MachineError(f"its run stopped: {run.message}. Go on with: kforge resume {run.run}")
        return Path(run.run)


def _software(device: Device) -> str:
    """A digest of the releases that times depend on. A cluster's are not known before a task is timed."""
    libraries = ("torch", "triton", "nvidia", "cupy", "cuda")
    installed = ((each.name or "", each.version) for each in importlib.metadata.distributions())
    return digest(device.driver_major, sorted({each for each in installed if each[0].lower().startswith(libraries)}))


def _status(run: Path) -> str:
    """One that is gone or damaged is as good as failed."""
    return result.status if (result := _result(run)) else "failed"


def _result(run: Path) -> Result | None:
    with contextlib.suppress(InputError):
        return read_result(run, run.name)
    return None


def _counted(figures: TaskBench, run: Path, facts: dict[str, object]) -> TaskBench:
    """As a KernelBench problem, with what its search has taken if it had one, to whatever end."""
    result = _result(run) if run.is_dir() else None
    spent = {"cost_usd": result.cost_usd, "minutes": result.minutes} if result else {}
    return figures.model_copy(update={"problem": (figures.problem or ProblemBench()).model_copy(update=spent | facts)})


def _is_searched(entry: Entry) -> bool:
    return isinstance(entry, Problem) or (isinstance(entry, Member) and not entry.is_run)


def _keyed(suite: Sequence[Entry], options: Sequence[object], optimizing: _Optimizing) -> dict[str, Entry]:
    """By a digest of all that a task's figures depend on. One that is named twice is done twice."""
    members, seen = {}, Counter[str]()
    for member in suite:
        search = optimizing.state if _is_searched(member) else []
        key = digest(member.state, options, search)
        seen[key] += 1
        members[digest(key, seen[key])] = member
    return members


def _failed(name: str, error: Exception) -> TaskBench:
    if isinstance(error, KforgeError):
        return TaskBench(task=name, error=str(error), exit_status=error.exit_status)
    reason = f"kforge failed on it with {excerpt(repr(error), 600)}"
    return TaskBench(task=name, error=reason, exit_status=MachineError.exit_status)


def compile_peers(
    targets: Sequence[PathLike] = (), *, peers: Sequence[str] | None = None, shapes: Sequence[str] | None = None
) -> Iterator[tuple[str, str | None]]:
    """Fills the cache with torch.compile's code. Gives each piece of work as it ends, and why it failed, if it did."""
    chosen, suite = None if peers is None else known_peers(peers), gather(targets, shapes)
    fleet = OneCard(local_device())
    _require(fleet, PYTORCH)
    for entry in suite:
        try:
            member = entry.read()
        except InputError as error:
            yield entry.path.name, str(error)
            continue
        task = (
            Step.of(member.task, split_pair(member.task, member.folder)).pair if member.task.backward else member.task
        )
        entered = lineup(timed_task(task), member.folder, chosen)
        compiled = [peer for peer in entered if peer.removesuffix(TF32) not in (EAGER, CUBLASLT)]
        with fleet.alone(member.folder) as pool:
            for shape in member.shapes if compiled else ():
                outcome = compile_shape(pool, task, shape, compiled)
                for peer in compiled:
                    fault = outcome.reason if isinstance(outcome, Failure) else outcome.entries[peer].absent
                    yield f"{member.task.name} at {shape}, {peer}", fault


def require_peers(fleet: Fleet) -> None:
    """Raises `MachineError` before a run begins, if it could be timed and PyTorch could not."""
    if fleet.device.is_gpu:
        _require(fleet, PYTORCH)


def _require(fleet: Fleet, peers: Sequence[str]) -> None:
    """Raises `MachineError` where there is no GPU, or where those peers lack their library."""
    if not fleet.device.is_gpu:
        raise MachineError(
            "a bench times kernels, and there is no GPU here; `kforge doctor` says what is missing. "
            "A run from this machine can be copied to one with a GPU, resumed and benched there"
        )
    if set(peers) & set(PYTORCH) and not fleet.has_pytorch:
        raise MachineError(f"these peers need PyTorch, on each machine whose GPU is used; {INSTALL_PYTORCH}")
