"""The worker's limits. The tests' own reference code stands in for a kernel that got past the symbol check."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import pytest

from kforge_toolchain.device import emulated
from kforge_toolchain.errors import MachineError
from kforge_toolchain.evaluator import Evaluator
from kforge_toolchain.jobs import Weigh
from kforge_toolchain.pools.local import LocalPool, local_device
from kforge_toolchain.pools.worker import Worker
from kforge_toolchain.process import clean_environment
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from support import NO_GPU, PoolWithoutNvcc, command, eventually, examine, kforge, pointwise, processes_with, write_task

SPIN = pointwise(host="for (volatile int i = 0; R;) i = i + 1;")


def test_the_worker_sees_no_secret(tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "AWS_SECRET_ACCESS_KEY", "ODDLY_NAMED"):
        monkeypatch.setenv(name, "hunter2")
    seen = tmp_path / "seen.txt"
    reference = (
        "import psutil\nnames = [f'{k}={v}' for k, v in psutil.Process().environ().items()]\n"
        f"open({str(seen)!r}, 'w').write(' '.join([*names, 'ran']))\ny = 2 * x"
    )
    loaded = load_task(write_task(tmp_path, reference))
    seen.unlink()
    with LocalPool(emulated(), tmp_path) as pool:
        assert Evaluator(pool, loaded.task).screen(Source(text=pointwise())).verdict == "correct"
    assert b"PATH=" in seen.read_bytes()
    assert b"hunter2" not in seen.read_bytes()


def slow_task(tmp_path):
    """Its reference adds an x to the file, and then sleeps."""
    began = tmp_path / "began"
    slow = f"import os, time\nif os.path.exists({str(began)!r}):\n    open({str(began)!r}, 'a').write('x')\n"
    task = load_task(write_task(tmp_path, f"{slow}    time.sleep(20)\ny = 2 * x")).task
    began.touch()
    return task, began


def test_a_job_that_waits_when_its_pool_is_left_starts_no_new_worker(tmp_path):
    task, began = slow_task(tmp_path)
    with ThreadPoolExecutor() as threads, LocalPool(emulated(), tmp_path) as pool:
        outcomes = [threads.submit(pool.run, Weigh(task=task)) for _ in range(2)]
        eventually(began.read_text)
    assert [each.result().kind for each in outcomes] == ["machine"] * 2
    assert began.read_text() == "x"


def test_a_worker_stopped_from_another_thread_closes_its_connection_once(tmp_path, monkeypatch):
    task, began = slow_task(tmp_path)
    closed, close = [], Connection._close

    def close_slowly(connection):
        closed.append(connection)
        time.sleep(0.5)
        close(connection)

    monkeypatch.setattr(Connection, "_close", close_slowly)
    worker = Worker(emulated(), tmp_path)
    with ThreadPoolExecutor() as threads:
        outcome = threads.submit(worker.run, Weigh(task=task))
        eventually(began.read_text)
        worker.stop()
    assert outcome.result().kind == "machine"
    assert closed.count(worker._connection) == 1


def test_a_pool_that_is_left_starts_no_worker_for_pytorch(tmp_path):
    with LocalPool(emulated(), tmp_path) as pool:
        pass
    with pytest.raises(MachineError, match="interrupted"):
        pool.with_pytorch()


def test_openblas_settings_reach_the_worker_together(monkeypatch):
    settings = {"OPENBLAS_CORETYPE": "Haswell", "OPENBLAS_L2_SIZE": "512"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert settings.items() <= clean_environment().items()


def test_memory_is_limited(tmp_path, monkeypatch):
    monkeypatch.setenv("KFORGE_MEMORY_GIB", "1")
    host = "static char* volatile kept; for (int i = 0; i < 30; i++) kept = (char*)memset(malloc(1 << 26), 1, 1 << 26);"
    text = pointwise(before="#include <cstdlib>\n#include <cstring>", host=f"{host} for (volatile int i = 1; i;) {{}}")
    assert "more than 1.0 GiB of host memory" in examine(write_task(tmp_path, "y = 2 * x"), text, nvcc=False).reason


def test_output_and_time_are_limited(tmp_path, monkeypatch):
    monkeypatch.setenv("KFORGE_LAUNCH_SECONDS", "1")
    text = pointwise(before="#include <cstdio>", host='while (R) puts("chatter chatter chatter");')
    reason = examine(write_task(tmp_path, "y = 2 * x"), text, nvcc=False).reason
    assert "did not finish within 1 s" in reason
    assert "chatter" in reason
    assert len(reason) < 2000


def test_the_worker_dies_with_its_parent(tmp_path):
    (tmp_path / "k.cu").write_text(SPIN)
    arguments = command("check", write_task(tmp_path, "y = 2 * x").name, "k.cu")
    parent = subprocess.Popen(arguments, env=os.environ | NO_GPU, cwd=tmp_path)
    eventually(lambda: processes_with(str(tmp_path)))
    parent.send_signal(signal.SIGKILL)
    parent.wait()
    eventually(lambda: not processes_with(str(tmp_path)), seconds=5)


def test_a_task_too_large_for_the_machine_blames_no_kernel(tmp_path):
    (tmp_path / "k.cu").write_text(pointwise())
    task = write_task(tmp_path, "y = 2 * x", shape="{R: 1048576, C: 1048576}", constraints="[R == 1048576, C == R]")
    done = kforge("check", task, tmp_path / "k.cu")
    assert done.returncode == 3
    assert "rejected" not in done.stdout + done.stderr


@pytest.mark.device
def test_after_a_crash_a_hang_and_an_illegal_access_the_next_kernel_is_unaffected(tmp_path, monkeypatch):
    loaded = load_task(write_task(tmp_path, "y = 2 * x", shape="{R: 4096, C: 4096}"))
    faults = {
        "crashed": pointwise(before="#include <cstdlib>", host="abort();"),
        "did not finish": pointwise("for (volatile float* p = y; R;) *p = 1;"),
        "illegal": pointwise("y[i + (size_t(1) << 40)] = 0;"),
    }
    with PoolWithoutNvcc(local_device(), tmp_path) as pool:
        evaluator = Evaluator(pool, loaded.task)
        before = evaluator.screen(Source(text=pointwise()))
        for word, text in faults.items():
            monkeypatch.setenv("KFORGE_LAUNCH_SECONDS", "2")  # for the workers that start from here on
            report = evaluator.screen(Source(text=text))
            assert report.verdict == "rejected"
            assert word in report.reason
        monkeypatch.delenv("KFORGE_LAUNCH_SECONDS")
        after = evaluator.screen(Source(text=pointwise()))
    assert before.verdict == after.verdict == "correct"
    assert not processes_with(str(tmp_path))
    if before.times:
        print("before and after:", before.times.medians, after.times.medians)
        assert after.times.medians["main"] == pytest.approx(before.times.medians["main"], rel=0.02)
