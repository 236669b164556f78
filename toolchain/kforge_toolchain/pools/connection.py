"""Connects to a Ray cluster that is already running, and never starts one."""

import contextlib
import logging
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from urllib.parse import urlsplit

import ray

from kforge_toolchain.errors import InputError, MachineError
from kforge_toolchain.process import excerpt, number_setting

_AUTO, _CLIENT = "auto", "ray://"
_KNOCK_SECONDS = 10
_TRIES = 4
_PORTS = "ray:// takes the client port, 10001 by default. Without ray://, this machine must be one of its nodes"


def patience() -> float:
    """Seconds. Ray keeps the GPUs of a lost ray:// driver for half a minute, and its `resume` must outwait that."""
    return number_setting("KFORGE_CLUSTER_SECONDS", 90)


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """A program that has its own connection lends it as `auto`, and keeps it."""
    if ray.is_initialized():
        if address != _AUTO:
            raise InputError(f'this program is connected to a Ray cluster already; ray="{_AUTO}" uses that one')
        yield
        return
    if address != _AUTO:
        _knock(address)
    _connect(address)
    try:
        yield
    finally:
        with contextlib.suppress(Exception):  # the cluster may be gone
            ray.shutdown()


def told(error: BaseException) -> str:
    """Ray's messages may hold a whole traceback, whose last line says the most."""
    text = str(error).strip() or type(error).__name__
    return excerpt(" ".join((text.splitlines()[-1] if "Traceback" in text else text).split()), 600)


def _knock(address: str) -> None:
    """Ray itself tries a closed port for minutes."""
    try:
        parts = urlsplit("//" + address.removeprefix(_CLIENT))
        host, port = parts.hostname, None if parts.path or parts.username else parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise InputError(f"--ray takes ray://HOST:PORT, or on a node of the cluster HOST:PORT or auto; not {address!r}")
    try:
        socket.create_connection((host, port), _KNOCK_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise MachineError(f"the cluster at {address} cannot be reached: {told(error)}") from None


def _connect(address: str) -> None:
    """The head forks a server for each ray:// driver, and a race in gRPC now and then kills it at its start.

    See https://github.com/ray-project/ray/issues/63202. Ray's words for that vary, but it is the client's only
    ConnectionAbortedError. It comes after up to a minute, so each try has its own deadline.
    """
    seconds = patience()
    for _ in range(_TRIES):
        done = _init(address)
        try:
            return done.result(seconds)
        except ConnectionAbortedError as error:
            cause = told(error)
        except Exception as error:
            cause = told(error) if done.done() else f"it has not answered in {seconds:.0f} s"
            raise MachineError(f"the cluster at {address} cannot be reached: {cause.rstrip('.')}. {_PORTS}") from None
    raise MachineError(f"the cluster at {address} has failed {_TRIES} times to start a server for this driver: {cause}")


def _init(address: str) -> Future[None]:
    """In a thread of its own, which can be given up on, and where Ray leaves the signal handlers alone."""
    done: Future[None] = Future()

    def init() -> None:
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
            done.set_result(None)
        except BaseException as error:
            try:
                if address.startswith(_CLIENT):
                    ray.util.disconnect()  # or Ray stays in client mode, and the process cannot connect as a node
            finally:
                done.set_exception(error)

    threading.Thread(target=init, daemon=True).start()
    return done
