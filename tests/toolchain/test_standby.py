"""Sanitizers that start ahead of their job, and the data that they get."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

from kforge.compiler.frontend.passes import choices
from kforge_toolchain.check.case import Setting
from kforge_toolchain.check.quick_data import draw_quickly
from kforge_toolchain.check.sanitize import Standby, sanitize
from kforge_toolchain.device import emulated
from kforge_toolchain.jobs import Sanitize
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.pools.card import Waits
from kforge_toolchain.pools.local import LocalPool
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from support import write_task

TASKS = Path(__file__).parents[2] / "tasks"
CARD = emulated().model_copy(update={"name": "H100", "uuid": "GPU-7", "memory_bytes": 80 << 30})
WAITS = f"""#!{sys.executable}
import os, pathlib, sys, time
order, here = pathlib.Path(sys.argv[-1]), pathlib.Path(sys.argv[0]).parent
ahead = not order.exists()
if ahead and (here / "dies").exists():
    sys.exit(1)
if (here / "slow").exists():
    order.with_name((here / "slow").read_text()).touch()
    time.sleep(0.5)
order.with_name("ready").touch()
while not order.exists():
    time.sleep(0.01)
(here / f"{{sys.argv[1][7:]}}.json").write_text('{{"ahead": %d, "order": %s}}' % (ahead, order.read_text()))
print("========= Invalid __global__ read" if "wrong" in order.read_text() else "kforge: done")
"""


@pytest.fixture
def standby(tmp_path, monkeypatch):
    (tmp_path / "compute-sanitizer").write_text(WAITS)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    made = Standby(emulated(), Waits())
    yield made
    made.close()
    assert not waiting(tmp_path)


def waiting(folder):
    return [each for each in psutil.Process().children() if str(folder / "compute-sanitizer") in each.cmdline()]


def sanitized(standby, folder, text):
    job = Sanitize(task=load_task(TASKS / "softmax.yaml").task, source=Source(text=text), seed=0)
    with standby.taken() as ready:
        assert sanitize(emulated(), folder, job, ready).sanitized
    seen = [json.loads((folder / f"{tool}.json").read_text()) for tool in ("memcheck", "racecheck")]
    assert [each["order"]["source"]["text"] for each in seen] == [text, text]
    return [each["ahead"] for each in seen]


def test_each_job_has_processes_of_its_own_that_started_before_it(standby, tmp_path):
    standby.start()
    standby.start()
    assert len(waiting(tmp_path)) == 2
    assert sanitized(standby, tmp_path, "// one") == [1, 1]
    with pytest.raises(Rejected, match="memcheck finds a fault"):
        sanitized(standby, tmp_path, "// wrong")
    assert sanitized(standby, tmp_path, "// two") == [1, 1]
    assert not waiting(tmp_path)
    standby.start()  # and never taken


def test_a_process_that_died_while_it_waited_costs_no_check(standby, tmp_path):
    (tmp_path / "dies").touch()
    assert sanitized(standby, tmp_path, "// one") == [0, 0]


@pytest.mark.parametrize("state", ["starting", "queued"])
def test_only_its_wait_for_the_card_is_taken_off_the_minutes(standby, tmp_path, monkeypatch, state):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "slow").write_text(state)
    job = Sanitize(task=load_task(TASKS / "softmax.yaml").task, source=Source(text="// one"), seed=0)
    with LocalPool(CARD, tmp_path) as pool:
        assert pool.run(job).sanitized
        assert (pool.waited_seconds > 0.2) == (state == "queued")


def test_a_pool_that_was_left_starts_no_process(standby, tmp_path):
    with LocalPool(CARD, tmp_path) as pool:
        pool.start_sanitizers()
        assert len(waiting(tmp_path)) == 2
    pool.start_sanitizers()
    assert not waiting(tmp_path)


def test_an_input_that_cannot_be_drawn_for_some_rows_is_drawn_whole(tmp_path):
    inputs = "{x: [R, C], swapped: {shape: [R, C], from: 'x.reshape(R // 2, 2, C)[:, ::-1].reshape(R, C)'}}"
    task = load_task(write_task(tmp_path, "y = x * swapped", inputs, constraints="[R % 2 == 0]")).task
    drawn = draw_quickly(Setting(task, tmp_path, {"R": 70_000, "C": 64}), 0)
    assert (drawn["swapped"][::2] == drawn["x"][1::2]).all()


def test_large_saved_tensors_repeat_rows_that_belong_to_their_inputs():
    loaded = load_task(TASKS / "pairs/gelu_mlp.yaml")
    tasks = (each.backward for each in choices(loaded.task, loaded.folder))
    task = next(each for each in tasks if any(tensor.expression for tensor in each.inputs))
    saved = next(tensor for tensor in task.inputs if tensor.expression)
    sizes = dict.fromkeys(task.dimensions, 64) | {saved.shape[0]: 70_001}
    inputs = draw_quickly(Setting(task, loaded.folder, sizes), 0)
    assert {name: each.shape for name, each in inputs.items()} == {t.name: t.extent(sizes) for t in task.inputs}
    x, values = (inputs[name].astype(np.float32) for name in ("x", saved.name))
    period = next(row for row in range(1, len(x)) if (x[row] == x[0]).all())
    assert period < len(x) / 4
    assert (values[period:] == values[:-period]).all()
    assert values.std() > 0.01
