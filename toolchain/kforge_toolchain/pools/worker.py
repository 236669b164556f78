"""The parent's end of a worker process: it holds the worker to its deadlines, and says whose fault a death is."""

import json
import signal
import socket
import sys
import tempfile
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import cast

from kforge_toolchain.device import Device
from kforge_toolchain.jobs import Job, Result
from kforge_toolchain.outcomes import Failure
from kforge_toolchain.process import Child, excerpt

_OWN_SECONDS = 1800  # for the toolchain's own work between two launches, such as a large reference on the host
_MESSAGE_BYTES = 16 << 20
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)


class Worker:
    """It works in an empty folder of its own, and answers in JSON: nothing that it sends is unpickled."""

    def __init__(self, device: Device, folder: Path, pytorch: bool = False) -> None:
        """With `pytorch`, it loads that while it waits for its first job."""
        self._scratch = tempfile.TemporaryDirectory(prefix="kforge-", ignore_cleanup_errors=True)
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), device.model_dump_json(), str(folder.absolute()), *["pytorch"] * pytorch]
            command = [sys.executable, "-m", "kforge_toolchain.pools.serve", *arguments]
            self._child = Child(command, Path(self._scratch.name), pass_fds=[theirs.fileno()], env=device.environment)
        self._connection, self._in_use = Connection(ours.detach()), threading.RLock()

    def run(self, job: Job[Result]) -> Result | Failure:
        with self._in_use:
            return self._run(job)

    def _run(self, job: Job[Result]) -> Result | Failure:
        running, seconds, lost = None, float(_OWN_SECONDS), False
        self._child.take_output()
        try:
            self._connection.send_bytes(job.model_dump_json().encode())
            while not (cause := self._child.wait(self._connection.poll, seconds)):
                message = json.loads(self._connection.recv_bytes(_MESSAGE_BYTES))
                if "result" in message:
                    return cast(Result, job.gives.model_validate(message["result"]))
                if "failure" in message:
                    return Failure.model_validate(message["failure"])
                running, seconds = message["running"], message["seconds"] or _OWN_SECONDS
        except (EOFError, OSError, ValueError, KeyError):
            self._child.ended(5)
            cause = _death(self._child.process.returncode)
            lost = not running or self._child.process.returncode in _FROM_OUTSIDE
        self.stop()
        output = excerpt(self._child.take_output(), 1500)
        cause += f". It printed:\n{output}" if output else ""
        if running:
            return Failure(kind="rejected", stage=job.stage, reason=f"{running}: it {cause}", lost=lost)
        return Failure(kind="machine", stage=job.stage, reason=f"outside any kernel, the worker {cause}", lost=lost)

    def stop(self) -> None:
        """From any thread. A job in progress ends first: a closed descriptor's number may be another file's at once."""
        self._child.stop()
        with self._in_use:
            self._connection.close()
            self._scratch.cleanup()


def _death(status: int | None) -> str:
    if status is None:
        return "broke its connection"
    return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended the process with status {status}"
