"""Finds NVIDIA's command-line tools, and runs a kernel file under one."""

import contextlib
import importlib.metadata
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from kforge_toolchain.build.nvcc import toolkit_folders
from kforge_toolchain.device import Device
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.pools.card import Waits
from kforge_toolchain.process import Child, Finished
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task

QUEUED, READY, POLL_SECONDS = "queued", "ready", 0.02


class SoloRun(Frozen):
    """What `solo` is to launch."""

    device: Device
    task: Task
    folder: Path
    source: Source
    shapes: tuple[dict[str, int], ...]
    seed: int = 0
    profiled: bool = False

    def under(self, tool: Sequence[str | Path], seconds: float) -> Finished:
        return SoloProcess(tool, self.device, self).finish(seconds)


class SoloProcess:
    """`solo` under a tool.

    Without an order it starts up, takes a turn of its own to open the card, and waits for one. Under a sanitizer that
    is most of its time.
    """

    def __init__(self, tool: Sequence[str | Path], device: Device, order: SoloRun | None = None) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="kforge-", ignore_cleanup_errors=True)
        self._order = Path(self._scratch.name, "order.json")
        if order:
            self.give(order)
        solo = [sys.executable, "-m", "kforge_toolchain.backends.gpu.solo", device.model_dump_json(), str(self._order)]
        # An input may be the product of others, as a backward pass's saved tensors are.
        threads = {"OPENBLAS_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // 2, 1))}
        self._child = Child([*tool, *solo], self._order.parent, env=device.environment | threads)

    def is_ready(self, seconds: float, waits: Waits) -> bool:
        """Waits until the program has started and asks what to launch. The caller must not hold the GPU meanwhile.

        `waits` gets the time for which it stands in line for the card, and not that of its start.
        """
        deadline, ready = time.monotonic() + seconds, self._order.with_name(READY)
        while not ready.exists() and time.monotonic() < deadline and not self._child.ended(0):
            with waits.waiting() if self._order.with_name(QUEUED).exists() else contextlib.nullcontext():
                time.sleep(POLL_SECONDS)
        return ready.exists() and not self._child.ended(0)

    def give(self, order: SoloRun) -> None:
        draft = self._order.with_suffix(".part")
        draft.write_text(order.model_dump_json())
        draft.rename(self._order)

    def finish(self, seconds: float) -> Finished:
        with contextlib.closing(self):
            return self._child.finish(seconds)

    def close(self) -> None:
        self._child.stop()
        self._scratch.cleanup()


def find_tool(name: str) -> Path | None:
    """Finds a tool on the PATH, in a CUDA toolkit, in Nsight Compute's own folder, or from PyPI."""
    folders = [os.environ.get("PATH", ""), *toolkit_folders()]
    folders += map(str, sorted(Path("/opt/nvidia/nsight-compute").glob("*"), reverse=True))
    for package in importlib.metadata.distributions(name="nvidia-cuda-sanitizer-api"):
        folders += (str(Path(str(file.locate())).parent) for file in package.files or () if file.name == name)
    found = shutil.which(name, path=os.pathsep.join(folders))
    return Path(found) if found else None
