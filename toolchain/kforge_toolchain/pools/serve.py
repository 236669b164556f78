"""The worker process: the only one that loads kernel files. It takes jobs and answers in JSON."""

import contextlib
import dataclasses
import gc
import importlib
import json
import os
import resource
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import TypeAdapter

from kforge_toolchain.backends.base import Backend, Watch
from kforge_toolchain.check.settings import choose_setting
from kforge_toolchain.check.stages import Checker
from kforge_toolchain.device import Device
from kforge_toolchain.floor import weigh
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.jobs import Calibrate, Check, Precompile, Sweep, TimePeers, Weigh, WorkerJob, failure_of
from kforge_toolchain.outcomes import Failure, Work, Workload
from kforge_toolchain.peers.settings import preload_pytorch
from kforge_toolchain.pools.card import Use, enlist, turn
from kforge_toolchain.process import excerpt
from kforge_toolchain.task.reference import ReferenceFailed

if TYPE_CHECKING:
    from kforge_toolchain.backends.gpu.backend import GpuBackend

_NEEDS_LIBRARIES = "CuPy may lack NVRTC or cuBLAS: python -m pip install 'cuda-toolkit[nvrtc,cublas,curand,nvjitlink]'"


class Server:
    def __init__(self, connection: Connection, device: Device, folder: Path) -> None:
        self._connection, self._device, self._folder = connection, device, folder
        self._watch = Watch(lambda what, seconds: self._send(running=what, seconds=seconds))
        self._gpu: GpuBackend | None = None

    def serve(self, pytorch: bool) -> None:
        jobs: TypeAdapter[WorkerJob] = TypeAdapter(WorkerJob)
        if self._device.is_gpu:
            os.environ["CUPY_NVRTC_USE_PCH"] = (
                "1"  # it halves the time of the fifty kernels that a first check compiles
            )
            with contextlib.suppress(ImportError):  # the first job reports it
                importlib.import_module("cupy")
        if pytorch:
            preload_pytorch()
        while True:
            job = jobs.validate_json(self._connection.recv_bytes())
            try:
                answer = {"result": self._do(job).model_dump(mode="json")}
                gc.collect()
                if self._gpu:
                    self._gpu.release()
                    if torch := sys.modules.get("torch"):
                        torch.cuda.empty_cache()
            except Exception as error:
                answer = {"failure": (failure_of(error, job.stage) or self._unforeseen(error, job)).model_dump()}
            self._send(**answer)

    def _do(self, job: WorkerJob) -> Frozen:
        if isinstance(job, Check):
            return Checker(self._backend(), self._watch, self._folder, job).run()
        if isinstance(job, Weigh):
            return Workload(shapes={name: self._weigh(job, sizes) for name, sizes in job.task.shapes.items()})
        if isinstance(job, TimePeers | Precompile):
            from kforge_toolchain.peers.benchmark import precompile, time_peers

            if isinstance(job, TimePeers):
                return time_peers(self._open_gpu(), self._watch, self._folder, job)
            with turn(self._device, Use.LIGHT):
                backend = self._open_gpu()
            return precompile(backend, self._watch, self._folder, job)

        from kforge_toolchain.backends.gpu.interleaved import benchmark
        from kforge_toolchain.backends.gpu.sweep import sweep
        from kforge_toolchain.backends.gpu.timer import Timer

        place = self._open_gpu(), self._watch, self._folder
        if isinstance(job, Calibrate):
            return Timer(self._device).rates()
        return sweep(*place, job) if isinstance(job, Sweep) else benchmark(*place, job)

    def _weigh(self, job: Weigh, sizes: dict[str, int]) -> Work:
        setting = choose_setting(self._backend(), job.task, self._folder, sizes)
        try:
            return weigh(setting)
        except ReferenceFailed:  # perhaps only in CuPy
            return weigh(dataclasses.replace(setting, xp=np))

    def _backend(self) -> Backend:
        if self._device.is_gpu:
            return self._open_gpu()

        from kforge_toolchain.backends.cpu.backend import CpuBackend

        return CpuBackend(self._device)

    def _open_gpu(self) -> "GpuBackend":
        from kforge_toolchain.backends.gpu.backend import GpuBackend

        if not self._gpu:
            enlist(self._device)
            self._gpu = GpuBackend(self._device)
        return self._gpu

    def _unforeseen(self, error: Exception, job: WorkerJob) -> Failure:
        place = traceback.extract_tb(error.__traceback__)[-1]
        reason = f"the worker failed in {Path(place.filename).name}:{place.lineno} with {excerpt(repr(error), 1000)}"
        hint = _NEEDS_LIBRARIES if isinstance(job, Calibrate) else "Try `kforge doctor`"
        return Failure(kind="machine", stage=job.stage, reason=f"{reason}. {hint}")

    def _send(self, **message: Any) -> None:
        self._connection.send_bytes(json.dumps(message).encode())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    Server(Connection(int(sys.argv[1])), Device.model_validate_json(sys.argv[2]), Path(sys.argv[3])).serve(
        sys.argv[4:] == ["pytorch"]
    )
