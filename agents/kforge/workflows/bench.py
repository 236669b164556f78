"""Times the winners of a suite beside their peers."""

import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from kforge import __version__
from kforge.record.bench.chart import chart
from kforge.record.bench.result import Bench, ShapeBench, TaskBench
from kforge.record.folder import Listener, new_folder, read_history, read_source, write_whole
from kforge.record.types import BASELINE, BUILTIN, MANUAL
from kforge.workflows.shipped import PathLike
from kforge.workflows.suite import Member, Unreadable, gather, traceable
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError, KforgeError, MachineError
from kforge_toolchain.examiner import Examiner
from kforge_toolchain.floor import under_floor
from kforge_toolchain.jobs import Mode
from kforge_toolchain.outcomes import Failure
from kforge_toolchain.peers.lineup import (
    CUBLASLT,
    EAGER,
    INSTALL_PYTORCH,
    PYTORCH,
    TF32,
    has_pytorch,
    known_peers,
    lineup,
)
from kforge_toolchain.peers.marshal import WINNER, compile_shape, race_shape
from kforge_toolchain.pools.local import LocalPool, local_device

_STATUS = {"task": InputError.exit_status, "machine": MachineError.exit_status, "unchecked": MachineError.exit_status}


@dataclass(frozen=True)
class Progress:
    """Who is told of a run's events, of the step at hand, and of each task's figures."""

    event: Listener | None = None
    step: Callable[[str], None] = lambda what: None
    task: Callable[[TaskBench], None] = lambda figures: None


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
    runs_dir: PathLike = "runs",
    command: str = "",
    progress: Progress | None = None,
) -> Bench:
    """Optimizes each task of `targets`, takes each run as it is, and saves the figures in `out` after each.

    Bad arguments raise `InputError`, and a machine that can time nothing `MachineError`. A task that fails is a result.
    """
    chosen, suite = None if peers is None else known_peers(peers), gather(targets, shapes)
    if base_url and model in (None, BUILTIN):
        raise InputError("--base-url needs --model, to name the model that the endpoint serves")
    if model == MANUAL:
        raise InputError("a bench cannot wait for replies: optimize with --model manual, and then bench that run")
    device, told = _machine(chosen or ()), progress or Progress()
    if not targets and model in (None, BUILTIN):
        suite = traceable(suite, device)
    result = Bench(
        command=command,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        out=str((new_folder(Path(runs_dir), "bench") if out is None else Path(out)).absolute()),
        device=device.name,
        arch=device.arch,
        mode=mode,
        versions={"kforge": __version__, "python": platform.python_version()},
    )

    def run_of(member: Member) -> Path:
        if member.is_run:
            return member.path
        from kforge.workflows.optimize import optimize

        run = optimize(
            member.path,
            model=model or BUILTIN,
            base_url=base_url,
            max_rounds=max_rounds,
            runs_dir=runs_dir,
            _listener=told.event,
        )
        if run.status == "stopped":
            raise MachineError(f"its run stopped: {run.message}. Go on with: kforge resume {run.run}")
        return Path(run.run)

    try:
        Path(result.out).mkdir(parents=True, exist_ok=True)
        _save(result)
    except OSError as error:
        raise InputError(f"{result.out}: cannot write the figures here: {error.strerror}. Use --out") from None
    for member in suite:
        timing = _Timing(device, chosen, mode, with_baseline, told.step)
        try:
            if isinstance(member, Unreadable):
                raise member.error
            figures = timing.of(run_of(member), member.shapes)
        except KforgeError as error:
            name = member.task.name if isinstance(member, Member) else member.path.name
            figures = TaskBench(task=name, error=str(error), exit_status=error.exit_status)
        result = _save(result.with_task(figures, timing.versions))
        told.task(figures)
    return _save(result.model_copy(update={"finished": True}))


def compile_peers(
    targets: Sequence[PathLike] = (), *, peers: Sequence[str] | None = None, shapes: Sequence[str] | None = None
) -> Iterator[tuple[str, str | None]]:
    """Fills the cache with torch.compile's code. Gives each piece of work as it ends, and why it failed, if it did."""
    chosen, suite = None if peers is None else known_peers(peers), gather(targets, shapes)
    device = _machine(PYTORCH)
    for member in suite:
        if isinstance(member, Unreadable):
            yield member.path.name, str(member.error)
            continue
        entered = lineup(member.task, member.folder, chosen)
        compiled = [peer for peer in entered if peer.removesuffix(TF32) not in (EAGER, CUBLASLT)]
        with LocalPool(device, member.folder) as pool:
            for shape in member.shapes if compiled else ():
                outcome = compile_shape(pool, member.task, shape, compiled)
                for peer in compiled:
                    fault = outcome.reason if isinstance(outcome, Failure) else outcome.entries[peer].absent
                    yield f"{member.task.name} at {shape}, {peer}", fault


def require_peers() -> None:
    """Raises `MachineError` before a run begins, if it could be timed and PyTorch could not."""
    if local_device().is_gpu:
        _machine(PYTORCH)


def _machine(peers: Sequence[str]) -> Device:
    """The GPU. Raises `MachineError` where there is none, or where those peers lack their library."""
    device = local_device()
    if not device.is_gpu:
        raise MachineError(
            "a bench times kernels, and there is no GPU here; `kforge doctor` says what is missing. "
            "A run from this machine can be copied to one with a GPU, resumed and benched there"
        )
    if set(peers) & set(PYTORCH) and not has_pytorch():
        raise MachineError(f"these peers need PyTorch; {INSTALL_PYTORCH}")
    return device


class _Timing:
    """Times one run's winner. `versions` are then those of the libraries that took part."""

    def __init__(
        self, device: Device, chosen: Sequence[str] | None, mode: Mode, with_baseline: bool, step: Callable[[str], None]
    ) -> None:
        self._device, self._chosen, self._mode, self._with_baseline = device, chosen, mode, with_baseline
        self._step = step
        self.versions: dict[str, str] = {}

    def of(self, run: Path, names: Sequence[str]) -> TaskBench:
        history, notes = read_history(run), []
        task, leader = history.task, history.leader
        if leader is None:
            raise KforgeError(f"the run {run} has no kernel that passed the checks")
        winner = read_source(run, history.candidates[leader])
        start = history.candidates.get(BASELINE) if self._with_baseline and leader != BASELINE else None
        baseline = read_source(run, start) if start else None
        if not (history.here.device.is_gpu and history.here.audit and history.here.audit.candidate == leader):
            notes.append("this winner has had no final audit on a GPU; `kforge resume` gives it one")
        elif history.here.device.name != self._device.name:
            notes.append(f"this winner was tuned for the {history.here.device.name}")
        if leader == BASELINE:
            notes.append("no candidate beat the baseline, so the winner is the baseline itself")
        if baseline and (report := history.report(BASELINE)) and report.partial:
            notes.append("the baseline is right only at the timed shapes")
        peers = lineup(task, run, self._chosen)
        if set(peers) & set(PYTORCH) and not has_pytorch():
            peers = tuple(peer for peer in peers if peer == CUBLASLT)
            notes.append(f"PyTorch's peers are left out, as it is missing; {INSTALL_PYTORCH}")

        shapes, status = {}, 0
        with LocalPool(self._device, run) as pool:
            self._step(f"{task.name}: measuring the device")
            floors = Examiner(pool, task.model_copy(update={"shapes": {s: task.shapes[s] for s in names}})).floors
            pool.close()  # PyTorch gets a worker in which no other cuBLAS is loaded
            for name in names:
                self._step(f"{task.name}: compiling and timing at {name}")
                sizes, floor_us = task.shapes[name], floors[name].us
                outcome = race_shape(pool, task, name, winner, baseline, peers, self._mode)
                if isinstance(outcome, Failure):
                    shapes[name] = ShapeBench(sizes=sizes, floor_us=floor_us, error=outcome.reason)
                    status = status or _STATUS.get(outcome.kind, KforgeError.exit_status)
                    continue
                shapes[name] = ShapeBench.of(sizes, floor_us, outcome)
                self.versions |= outcome.versions
                notes += outcome.notes
                if flag := under_floor({name: shapes[name].contenders[WINNER].time_us or 0}, floors):
                    notes.append(f"{flag}; do not believe it until you know why")
        return TaskBench(
            task=task.name,
            run=str(run.absolute()),
            winner=leader,
            model=history.settings.model,
            dtype=task.dtype.value,
            peer=("stated" if task.peer else "derived") if set(peers) & set(PYTORCH) else None,
            notes=tuple(dict.fromkeys(notes)),
            exit_status=status,
        ).with_shapes(shapes)


def _save(result: Bench) -> Bench:
    write_whole(Path(result.out, "bench.json"), result.model_dump_json(indent=2) + "\n")
    write_whole(Path(result.out, "bench.svg"), chart(result))
    return result
