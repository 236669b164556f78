"""The one part that differs on a GPU: its clock, its allocator, and the export's own launcher."""

import contextlib
import copy
import itertools
import json
import statistics
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import kforge
from kforge.pytorch import machine
from kforge.pytorch.steps import Feed
from kforge_toolchain.device import emulated


def test_steps_are_timed_in_turns_and_without_the_untimed_one(monkeypatch):
    clock, order = SimpleNamespace(us=0, slept=0), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.us = clock.us

        def synchronize(self):
            pass

        def elapsed_time(self, end):
            return (end.us - self.us) / 1000

    def taking(us):
        def step(x):
            clock.us += us
            order.append(us)
            return x

        return step

    for name, stand_in in {
        "Event": Event,
        "device": contextlib.nullcontext,
        "synchronize": lambda: None,
        "_sleep": lambda cycles: setattr(clock, "slept", clock.slept + cycles),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(machine, "find_gpus", lambda: [emulated()])
    monkeypatch.setattr(machine, "turn", contextlib.nullcontext)
    gpu, feed = machine.Gpu(0), Feed([torch.ones(1)])
    samples = gpu.times(feed, [taking(30), taking(20)], with_host=True)
    assert ([*map(statistics.median, samples)], clock.slept) == ([30, 20], 0)
    assert len(samples[0]) == len(samples[1]) >= 9
    assert sum(one != other for one, other in itertools.pairwise(order)) >= len(samples[0])
    assert gpu.times(feed, [taking(30)], with_host=False)[0][0] == pytest.approx(30)
    assert clock.slept > 0


@pytest.mark.gpu
def test_a_narrow_network_is_faster_and_the_same(tmp_path, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    monkeypatch.setenv("KFORGE_WINNERS", str(tmp_path / "winners"))
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 16)).cuda()
    plain, fast = copy.deepcopy(model), kforge.compile(model, minutes=3, runs_dir=tmp_path / "runs", extra_memory=0.5)
    for rows in (1 << 20, 1 << 19, 600_001):
        x = torch.randn(rows, 64, device="cuda", dtype=torch.bfloat16)
        for each in (fast, plain):
            each.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                each(x).float().square().mean().backward()
        for own, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert (own.grad - theirs.grad).norm() < 0.02 * theirs.grad.norm()
    (result,) = (json.loads(path.read_text()) for path in tmp_path.glob("runs/*/result.json"))
    assert [each["status"] for each in result["regions"]] == ["used"]
    assert result["speedup_interval"][0] > 1
