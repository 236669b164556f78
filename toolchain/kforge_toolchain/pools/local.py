"""Runs jobs on this machine: builds side by side, and the card's work one job at a time."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Self, cast

from kforge_toolchain.backends.gpu.driver import find_gpu
from kforge_toolchain.build.library import Library, build_library
from kforge_toolchain.check.sanitize import sanitize
from kforge_toolchain.device import DEFAULT_ARCH, Device, emulated
from kforge_toolchain.errors import InputError
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.jobs import Build, Inspect, Job, Precompile, Result, Sanitize, failure_of
from kforge_toolchain.outcomes import Failure
from kforge_toolchain.pools.card import card_lock
from kforge_toolchain.pools.worker import Worker
from kforge_toolchain.profile import inspect

_JOBS_A_WORKER = 200  # a loaded library is never unloaded


def local_device(arch: str | None = None) -> Device:
    """The GPU, or without one the CPU as a stand-in for `arch`."""
    stand_in, gpu = emulated(arch or DEFAULT_ARCH), find_gpu()
    if gpu and arch and stand_in.capability != gpu.capability:
        raise InputError(
            f"this machine's {gpu.name} is {gpu.arch}, not {stand_in.arch}. "
            "To build for another and check on the CPU, set CUDA_VISIBLE_DEVICES to nothing"
        )
    return gpu or stand_in


def build(job: Build, device: Device) -> Library | Failure:
    try:
        return build_library(job.task, job.source, device)
    except Exception as error:
        if failure := failure_of(error, job.stage):
            return failure
        raise


class LocalPool:
    """Safe to use from several threads. `folder` is where the task's data files are found."""

    def __init__(self, device: Device, folder: Path) -> None:
        self.device, self._folder = device, folder.absolute()
        self._builders, self._turn = threading.Semaphore(len(os.sched_getaffinity(0))), threading.Lock()
        self._worker: Worker | None = None
        self._starting, self._served = threading.Lock(), 0

    def run(self, job: Job[Result]) -> Result | Failure:
        try:
            return cast(Result | Failure, self._run(job))
        except Exception as error:
            if failure := failure_of(error, job.stage):
                return failure
            raise

    def _run(self, job: Job[Result]) -> Frozen:
        if isinstance(job, Build):
            self._started_worker()  # it loads its libraries meanwhile
            with self._builders:
                made = build(job, self.device)
            return made if isinstance(made, Failure) else made.built
        with self._card(shared=isinstance(job, Precompile)):
            if isinstance(job, Sanitize):
                return sanitize(self.device, self._folder, job)
            if isinstance(job, Inspect):
                return inspect(self.device, self._folder, job)
            outcome = self._started_worker().run(job)
            self._served += 1
            # After a fault nothing in the process can be trusted: not its CUDA context, and not its memory.
            if isinstance(outcome, Failure) or self._served % _JOBS_A_WORKER == 0:
                self.close()
            return outcome

    def _started_worker(self) -> Worker:
        with self._starting:
            self._worker = self._worker or Worker(self.device, self._folder)
            return self._worker

    @contextlib.contextmanager
    def _card(self, shared: bool = False) -> Iterator[None]:
        with self._turn, card_lock(self.device) if self.device.is_gpu and not shared else contextlib.nullcontext():
            yield

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, at: TracebackType | None) -> None:
        self.close()
