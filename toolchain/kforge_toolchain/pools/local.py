"""Runs jobs on this machine: builds side by side, and the card's work one job at a time."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Self, cast

from kforge_toolchain.backends.gpu.driver import find_gpu
from kforge_toolchain.build.library import Library, build_library, prepare_builds
from kforge_toolchain.check.sanitize import Standby, sanitize
from kforge_toolchain.device import DEFAULT_ARCH, Device, emulated
from kforge_toolchain.errors import MachineError
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.jobs import (
    Build,
    Calibrate,
    Check,
    Inspect,
    Job,
    Precompile,
    Result,
    Sanitize,
    Time,
    TimePeers,
    Weigh,
    failure_of,
)
from kforge_toolchain.outcomes import Failure
from kforge_toolchain.pools.card import Use, Waits, can_share, turn
from kforge_toolchain.pools.worker import Worker
from kforge_toolchain.profile import inspect

_JOBS_A_WORKER = 200  # a loaded library is never unloaded
_KNOWN: dict[tuple[str, str], Frozen] = {}  # a card's rates and a task's work, by card and job: once for a command


def local_device(arch: str | None = None) -> Device:
    """The GPU, or without one the CPU. Either stands in for `arch`."""
    cpu, gpu = emulated(arch or DEFAULT_ARCH), find_gpu()
    return gpu.standing_for(arch) if gpu and arch else gpu or cpu


def build(job: Build, device: Device) -> Library | Failure:
    try:
        return build_library(job.task, job.source, device)
    except Exception as error:
        if failure := failure_of(error, job.stage):
            return failure
        raise


def _has_python(job: Job[Result]) -> bool:
    sources = job.sources if isinstance(job, Time) else [job.source] if isinstance(job, Check) else []
    return any(each.entry for each in sources)


class _Slot:
    """A worker, which takes one job at a time and is replaced when it must be."""

    def __init__(self, device: Device, folder: Path, require_open: Callable[[], None]) -> None:
        self.busy = threading.Lock()
        self._device, self._folder, self._require_open = device, folder, require_open
        self._worker: Worker | None = None
        self._starting, self._served = threading.Lock(), 0

    def started(self, pytorch: bool = False) -> Worker:
        with self._starting:
            self._require_open()
            self._worker = self._worker or Worker(self._device, self._folder, pytorch)
            return self._worker

    def run(self, job: Job[Result]) -> Result | Failure:
        outcome = self.started().run(job)
        self._served += 1
        # After a fault nothing in the process can be trusted: not its CUDA context, and not its memory.
        if isinstance(outcome, Failure) or self._served % _JOBS_A_WORKER == 0:
            self.close()
        return outcome

    def close(self) -> None:
        with self._starting:
            worker, self._worker = self._worker, None
        if worker:
            worker.stop()


class LocalPool:
    """Safe to use from several threads. `folder` is where the task's data files are found.

    If it `overlaps`, the small checks and the sanitizers run beside the other checks. PyTorch has a worker of its own,
    in which no other cuBLAS is loaded. Kernels in Python run there too.
    """

    def __init__(self, device: Device, folder: Path) -> None:
        self.device, self._folder, self.overlaps = device, folder.absolute(), can_share(device)
        self._builders, self._waits = threading.Semaphore(len(os.sched_getaffinity(0))), Waits()
        self._main, self._peers, small = (_Slot(device, self._folder, self._require_open) for _ in range(3))
        self._small = small if self.overlaps else self._main
        self._standby, self._is_left = Standby(device, self._waits), False

    @property
    def waited_seconds(self) -> float:
        """For the turns of other processes and pools."""
        return self._waits.seconds

    def with_pytorch(self) -> Self:
        """Starts PyTorch's worker now."""
        self._peers.started(pytorch=True)
        return self

    def start_sanitizers(self) -> None:
        """For a caller that will soon need them."""
        if self.overlaps and not self._is_left:
            self._standby.start()

    def run(self, job: Job[Result]) -> Result | Failure:
        try:
            return cast(Result | Failure, self._run(job))
        except Exception as error:
            if failure := failure_of(error, job.stage):
                return failure
            raise

    def _run(self, job: Job[Result]) -> Frozen:
        self._require_open()
        if isinstance(job, Build):
            for slot in (self._main, self._small):
                slot.started()  # it loads its libraries meanwhile
            if self.device.is_gpu and job.source.entry:
                self.with_pytorch()
            with self._builders:
                self._require_open()
                made = build(job, self.device)
            return made if isinstance(made, Failure) else made.built
        if isinstance(job, Sanitize):
            with contextlib.ExitStack() as held:
                ready = held.enter_context(self._standby.taken()) if self.overlaps else {}
                held.enter_context(self._turn(Use.LIGHT))
                return sanitize(self.device, self._folder, job, ready)
        if isinstance(job, Inspect):
            return inspect(self.device, self._folder, job, lambda: self._turn(Use.ALONE))
        key = (self.device.uuid, job.model_dump_json()) if isinstance(job, Calibrate | Weigh) else None
        if key in _KNOWN:
            return _KNOWN[key]
        if isinstance(job, Calibrate):  # plans wait for the rates, and builds for plans
            threading.Thread(target=prepare_builds, args=(self.device,), daemon=True).start()
        slot, use = self._place(job)
        with slot.busy, self._turn(use):
            outcome = _KNOWN[key] if key in _KNOWN else slot.run(job)
            if key and not isinstance(outcome, Failure):
                _KNOWN[key] = outcome
        return outcome

    def _place(self, job: Job[Result]) -> tuple[_Slot, Use | None]:
        if isinstance(job, TimePeers | Precompile):
            return self._peers, Use.ALONE if isinstance(job, TimePeers) else None
        if self.device.is_gpu and _has_python(job):
            # An autotuner measures at its first call, and what it chooses for a timed shape is kept.
            return self._peers, Use.LIGHT if job.stage == "small" else Use.BULK if job.stage == "audit" else Use.ALONE
        if isinstance(job, Check) and job.stage == "small":
            return self._small, Use.LIGHT
        return self._main, Use.BULK if isinstance(job, Check | Weigh) else Use.ALONE

    @contextlib.contextmanager
    def _turn(self, use: Use | None) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            if use and self.device.is_gpu:
                with self._waits.waiting():
                    held.enter_context(turn(self.device, use))
                held.enter_context(self._waits.working())
            self._require_open()
            yield

    def _require_open(self) -> None:
        """An interrupt leaves threads with jobs. They would start new workers, and hold up the process's exit."""
        if self._is_left:
            raise MachineError("it was interrupted")

    def refresh(self) -> None:
        for slot in (self._main, self._small):
            with slot.busy:
                slot.close()

    def close(self) -> None:
        for each in (self._main, self._small, self._peers, self._standby):
            each.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, at: TracebackType | None) -> None:
        self._is_left = True
        self.close()
