"""Child processes that handle untrusted code: no secrets, bounded, and gone with their parent."""

import contextlib
import functools
import math
import os
import signal
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from kforge_toolchain.errors import InputError

_KEPT = {
    *("PATH", "HOME", "TMPDIR", "XDG_CACHE_HOME", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CONDA_PREFIX"),
    *("CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUPY_CACHE_DIR"),
    *("KFORGE_CACHE", "KFORGE_NVCC", "KFORGE_LAUNCH_SECONDS", "KFORGE_MEMORY_GIB"),
    *("PYTHONPATH", "PYTHONPYCACHEPREFIX"),
    *("CC", "CXX", "TRITON_LIBCUDA_PATH", "TRITON_PTXAS_PATH"),  # for torch.compile
    *("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"),  # where both are set, the first alone can crash NumPy's products
}
_OUTPUT_BYTES = 1 << 20
_LOOK_SECONDS, _CENSUS = 0.25, threading.Lock()

# Blocks on a pipe that only the parent writes to. However the parent ends, the read returns and the group is killed.
_WATCHDOG = "read -r _; kill -s KILL 0"


def clean_environment() -> dict[str, str]:
    """Only what compilers and CUDA need. A list of what to keep cannot miss a secret's name."""
    kept = {name: value for name, value in os.environ.items() if name in _KEPT}
    if "PYTHONPATH" in kept:  # children work in another folder
        kept["PYTHONPATH"] = os.pathsep.join(
            str(Path(path).absolute()) for path in kept["PYTHONPATH"].split(os.pathsep)
        )
    return {**kept, "LC_ALL": "C.UTF-8", "OPENBLAS_NUM_THREADS": "1"}


class Child:
    """A process group of its own, whose output is kept up to a limit. `env` is added to the clean environment."""

    def __init__(
        self, command: Sequence[str | Path], cwd: Path, pass_fds: Sequence[int] = (), env: Mapping[str, str] = {}
    ) -> None:
        self._watchdog = subprocess.Popen(["/bin/sh", "-c", _WATCHDOG], stdin=subprocess.PIPE, env={}, process_group=0)
        try:
            self.process = subprocess.Popen(
                command,
                cwd=cwd,
                env={**clean_environment(), **env},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=pass_fds,
                process_group=self._watchdog.pid,
            )
        except OSError:
            self._watchdog.communicate()
            raise
        self._output, self._stopping = bytearray(), threading.Lock()
        self._reader = threading.Thread(target=self._read, args=(self.process.stdout,), daemon=True)
        self._reader.start()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := os.read(pipe.fileno(), 1 << 16):
                self._output += chunk
                del self._output[_OUTPUT_BYTES // 2 : -_OUTPUT_BYTES // 2]

    def take_output(self) -> str:
        """What was printed since the last call; of very much, its start and its end."""
        output, self._output = self._output, bytearray()
        return output.decode(errors="replace")

    def wait(self, done: Callable[[float], bool], seconds: float) -> str | None:
        """Waits until `done`, which blocks for the time it is given. Returns the limit that was passed, if any."""
        deadline = time.monotonic() + seconds
        while not done(_LOOK_SECONDS):
            if time.monotonic() > deadline:
                return f"did not finish within {seconds:.0f} s"
            if _resident_bytes(self._watchdog.pid) > memory_limit():
                return f"used more than {memory_limit() / 2**30:.1f} GiB of host memory"
        return None

    def ended(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode is not None

    def finish(self, seconds: float) -> "Finished":
        try:
            limit = self.wait(self.ended, seconds)
        finally:
            self.stop()
        return Finished(None if limit else self.process.returncode, self.take_output(), limit)

    def stop(self) -> None:
        with self._stopping:
            if self._watchdog.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._watchdog.pid, signal.SIGKILL)
                self._watchdog.communicate()
                self.process.wait()
                self._reader.join(timeout=5)


def memory_limit() -> int:
    """Bytes of host memory that a child may hold, with its own children."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(number_setting("KFORGE_MEMORY_GIB", max(0.75 * machine / 2**30, 4)) * 2**30)


def _resident_bytes(group: int) -> int:
    import psutil  # a worker imports this module, and seldom watches a child

    with _CENSUS:
        members = _groups(int(time.monotonic() / _LOOK_SECONDS))[group]
    resident = 0
    for pid in members:
        with contextlib.suppress(psutil.Error):
            resident += psutil.Process(pid).memory_info().rss
    return resident


@functools.lru_cache(maxsize=1)
def _groups(moment: int) -> defaultdict[int, list[int]]:
    """The processes of each group. One look serves all children at that moment: on a large machine there are dozens."""
    import psutil

    groups = defaultdict[int, list[int]](list)
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            groups[os.getpgid(pid)].append(pid)
    return groups


def number_setting(name: str, default: float) -> float:
    """A positive number from the environment."""
    text = os.environ.get(name)
    if not text:
        return default
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InputError(f"{name} must be a positive number, not {text!r}")


@dataclass(frozen=True)
class Finished:
    """`status` is None where the child was stopped, and `limit` then says why."""

    status: int | None
    output: str
    limit: str | None = None


def run_bounded(command: Sequence[str | Path], cwd: Path, seconds: float, env: Mapping[str, str] = {}) -> Finished:
    return Child(command, cwd, env=env).finish(seconds)


def excerpt(text: str, limit: int = 4000) -> str:
    """The start and the end of a long text."""
    text = text.strip()
    if len(text) <= limit:
        return text
    return f"{text[: limit * 3 // 4]}\n[{len(text) - limit} characters left out]\n{text[-limit // 4 :]}"
