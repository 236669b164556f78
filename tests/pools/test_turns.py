"""Who may be on a card at once, and what of the waiting counts."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kforge_toolchain.device import emulated
from kforge_toolchain.evaluator import Evaluator
from kforge_toolchain.jobs import Check, Sanitize, Time
from kforge_toolchain.outcomes import Failure
from kforge_toolchain.pools.card import Use, Waits, enlisted, turn
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from simulated_gpu import SimulatedPool, kernel
from support import write_task

CARD = emulated().model_copy(update={"name": "H100", "uuid": "GPU-7", "memory_bytes": 80 << 30})


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def take(use, device=CARD):
    """Sets the event that it returns once it has had its turn."""
    had = threading.Event()

    def wait():
        with turn(device, use):
            had.set()

    threading.Thread(target=wait, daemon=True).start()
    return had


@pytest.mark.parametrize("second", Use)
@pytest.mark.parametrize("first", Use)
def test_only_light_work_runs_beside_a_check(first, second):
    shares = Use.LIGHT in (first, second) and Use.ALONE not in (first, second)
    with turn(CARD, first):
        had = take(second)
        assert had.wait(10 if shares else 0.1) == shares
    assert had.wait(10)


def test_a_small_card_is_never_shared():
    small = CARD.model_copy(update={"memory_bytes": 16 << 30})
    with turn(small, Use.LIGHT):
        assert not take(Use.LIGHT, small).wait(0.1)


def test_a_timing_that_waits_goes_before_later_checks():
    with turn(CARD, Use.LIGHT):
        timing = take(Use.ALONE)
        time.sleep(0.3)
        later = take(Use.LIGHT)
        assert not later.wait(0.1)
    assert timing.wait(10)
    assert later.wait(10)


def test_a_worker_is_known_for_as_long_as_it_lives(tmp_path):
    code = "import types, kforge_toolchain.pools.card as card\n"
    code += "card.enlist(types.SimpleNamespace(uuid='GPU-7')); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {**os.environ, "TMPDIR": str(tmp_path)}}
    with subprocess.Popen([sys.executable, "-u", "-c", code], **pipes) as worker:
        worker.stdout.readline()
        assert (enlisted("GPU-7"), enlisted("GPU-8")) == (1, 0)
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        assert enlisted("GPU-7") == 1  # its lock is free, and the driver may list it still
    assert enlisted("GPU-7") == 0
    assert not list(tmp_path.glob("*.worker"))


def test_waiting_for_a_job_of_one_s_own_does_not_count():
    waits = Waits()
    with waits.working(), waits.waiting():
        time.sleep(0.05)
    assert waits.seconds == 0
    with waits.waiting():
        time.sleep(0.05)
        assert waits.seconds >= 0.05


class Overlapping(SimulatedPool):
    """The small and the timed check each go on only once the other has begun."""

    overlaps = True

    def __init__(self, faults=()):
        super().__init__()
        self.met, self.faults, self.order = threading.Barrier(2, timeout=10), faults, []

    def run(self, job):
        if isinstance(job, Check) and job.stage != "audit":
            self.met.wait()
        if isinstance(job, Check | Sanitize | Time):
            self.order.append(job.stage)
        if job.stage in self.faults:
            return Failure(kind="rejected", stage=job.stage, reason="wrong")
        return super().run(job)


@pytest.mark.parametrize("how", ["challenge", "audit"])
def test_checks_that_overlap_are_all_made_and_the_smallest_fault_is_told(tmp_path, how):
    task, source = load_task(write_task(tmp_path, "y = 2 * x")).task, Source(text=kernel("40 us"))
    with ThreadPoolExecutor() as threads:
        pools = [Overlapping(faults) for faults in ((), ("timed", "small"), ("sanitizers",))]
        right, wrong, racy = threads.map(lambda pool: getattr(Evaluator(pool, task), how)(source), pools)
    assert right.verdict == "correct"
    assert sorted(pools[0].order) == ["audit"] * (how == "audit") + ["sanitizers", "small", "timed", "timing"]
    assert (wrong.stage, racy.stage) == ("small", "sanitizers")
