"""Gives any source to a back end as a `Kernel`."""

import importlib

from kforge_toolchain.backends.base import Backend, Kernel, Watch
from kforge_toolchain.outcomes import Unchecked
from kforge_toolchain.peers.lineup import Absent
from kforge_toolchain.peers.settings import load_pytorch
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task
from kforge_toolchain.task.reference import INSTALL_PYTORCH


def load_kernel(backend: Backend, task: Task, source: Source, watch: Watch, timed: bool = False) -> Kernel:
    """Loads a CUDA or Python kernel. If it is to be `timed` or profiled, what it allocates is not guarded."""
    if not source.entry:
        return backend.load(task, source, watch)
    try:
        load_pytorch() if backend.device.is_gpu else importlib.import_module("torch")
    except Absent as reason:
        raise Unchecked(str(reason)) from None
    except (ImportError, OSError) as error:
        raise Unchecked(f"a kernel in Python needs PyTorch ({error}); {INSTALL_PYTORCH}") from None
    from kforge_toolchain.python.kernel import PythonKernel

    if backend.device.is_gpu:
        from kforge_toolchain.python.on_gpu import GpuRunner

        return PythonKernel(backend, GpuRunner(source), task, source, watch, timed)
    from kforge_toolchain.python.on_cpu import CpuRunner

    return PythonKernel(backend, CpuRunner(task, source), task, source, watch, timed)
