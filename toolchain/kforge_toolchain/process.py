"""Child processes that handle untrusted code: no secrets, bounded, and gone with their parent."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

_KEPT = {
    *("PATH", "HOME", "TMPDIR", "XDG_CACHE_HOME", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CONDA_PREFIX"),
    *("CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUPY_CACHE_DIR"),
    *("KFORGE_CACHE", "KFORGE_NVCC", "OPENBLAS_CORETYPE", "PYTHONPATH"),
}
_OUTPUT_BYTES = 1 << 20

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
    """A process group of its own, whose output is kept up to a limit."""

    def __init__(self, command: Sequence[str | Path], cwd: Path, pass_fds: Sequence[int] = ()) -> None:
        self._watchdog = subprocess.Popen(["/bin/sh", "-c", _WATCHDOG], stdin=subprocess.PIPE, env={}, process_group=0)
        try:
            self.process = subprocess.Popen(
                command,
                cwd=cwd,
                env=clean_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=pass_fds,
                process_group=self._watchdog.pid,
            )
        except OSError:
            self._watchdog.communicate()
            raise
        self._output = bytearray()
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

    def stop(self) -> None:
        if self._watchdog.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.communicate()
            self.process.wait()
            self._reader.join(timeout=5)


@dataclass(frozen=True)
class Finished:
    """`status` is None where the deadline passed."""

    status: int | None
    output: str


def run_bounded(command: Sequence[str | Path], cwd: Path, seconds: float) -> Finished:
    child = Child(command, cwd)
    try:
        status = child.process.wait(seconds)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        child.stop()
    return Finished(status, child.take_output())
