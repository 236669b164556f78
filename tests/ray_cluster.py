"""A real Ray cluster on loopback, for tests/ray. Each node has a cache of its own, as if it were a machine."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from kforge_toolchain.cache import cache_root
from kforge_toolchain.pools.node import CardActor
from support import ROOT, eventually

ADDRESS, CLIENT = "127.0.0.1:6379", "ray://127.0.0.1:10001"
_SETTINGS = {
    # A dead node is noticed in seconds.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "5000",
    "RAY_health_check_failure_threshold": "3",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # as in docs/cluster.md; or a new head's first client server often dies
    "CUDA_VISIBLE_DEVICES": "90,91",  # GPUs that Ray can count and that no machine has
}
# These never travel. Each node would make its own, which takes longer than the tests.
_SHARED = ("compilers", "shims", "emulator", "emulated")


class Cluster:
    def __init__(self):
        links = subprocess.run(["ip", "-o", "link", "show", "up"], capture_output=True, text=True, check=True).stdout
        if [line.split()[1] for line in links.splitlines()] != ["lo:"]:
            raise RuntimeError("Ray may only start in a network that has nothing but loopback: use scripts/test-ray")
        self.folder = Path(tempfile.mkdtemp(prefix="ray-"))  # short, as it holds sockets
        self._nodes = {}
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))  # for its nodes and its drivers

    def start(self, name, cards):
        """Unless it is running. The first is the head. `cards` are the kinds of its simulated GPUs."""
        if name in self._nodes:
            return
        cache = self.cache(name)
        for part in () if cache.exists() else _SHARED:
            cache.mkdir(parents=True, exist_ok=True)
            (cache_root() / part).mkdir(parents=True, exist_ok=True)
            (cache / part).symlink_to(cache_root() / part)
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={self.folder}/t"]
        head.append("--ray-client-server-port=10001")
        options = ["--num-cpus=1", f"--num-gpus={len(cards)}", f"--node-name={name}", "--disable-usage-stats"]
        options += ["--object-store-memory=100000000", *([f"--address={ADDRESS}"] if self._nodes else head)]
        own = {
            "KFORGE_CACHE": str(cache),
            "SIMULATED_CARDS": ",".join(cards),
            "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]),
        }
        environment = os.environ | _SETTINGS | own
        log = self.folder / f"{name}.log"
        with log.open("w") as output:
            self._nodes[name] = node = subprocess.Popen(
                [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *options],
                env=environment | {"PYTHONUNBUFFERED": "1"},
                cwd=self.folder,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        # Ray says that it has started before its client port is open.
        eventually(lambda: ("Ray runtime started" in log.read_text() and _listens()) or node.poll() is not None, 120)
        assert node.poll() is None, log.read_text()

    def cache(self, name):
        return self.folder / name

    def holds(self, secret):
        """Whether it is in the environment of a process of the cluster, or in one of the cluster's files."""
        for pid in (pid for node in self._nodes.values() for pid in _family(node.pid)):
            with contextlib.suppress(psutil.Error):
                if any(secret in os.fsencode(f"{k}={v}") for k, v in psutil.Process(pid).environ().items()):
                    return True
        for path in [*self.folder.glob("t/session_latest/logs/*"), *self.folder.glob("*.log")]:
            with contextlib.suppress(OSError):
                if secret in path.read_bytes():
                    return True
        return False

    def kill(self, name):
        """As a power cut does: every process of the node, and with no warning."""
        node = self._nodes.pop(name)
        family = _family(node.pid)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in family:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        node.wait()

    def close(self):
        for name in reversed(list(self._nodes)):
            self.kill(name)
        shutil.rmtree(self.folder, ignore_errors=True)


class SimulatedActor(CardActor):
    """Its card is of the kind that the node lists for the GPU that Ray has given it."""

    def open_card(self, cpu):
        from simulated_fleet import SimulatedCard

        number = int(os.environ["CUDA_VISIBLE_DEVICES"]) - 90
        return SimulatedCard(number, kind=os.environ["SIMULATED_CARDS"].split(",")[number])


def _listens():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", 10001)) == 0


def _family(root):
    """A process, its descendants, and those of its session that have lost their parent."""
    facts = {}
    for process in psutil.process_iter(["ppid"]):
        with contextlib.suppress(OSError):
            facts[process.pid] = {process.info["ppid"], os.getsid(process.pid)}
    family = {root}
    while more := {pid for pid, elders in facts.items() if elders & family} - family:
        family |= more
    return family
