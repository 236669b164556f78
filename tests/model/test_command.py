"""`kforge optimize FILE.py:NAME`. Its searches are on a simulated GPU, and the model's tensors on the CPU."""

import contextlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kforge
from kforge.pytorch import searches
from kforge_toolchain.pools.fleet import OneCard
from simulated_gpu import PlannedPool
from support import quick_kforge

NET = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))
        self.norm, self.drop, self.head = nn.LayerNorm(width), nn.Dropout(0.1), nn.Linear(width, 10)
        self.last = nn.Linear(10, 10)

    def forward(self, x):
        x = self.head(self.norm(self.drop(self.mlp(x))))
        torch._dynamo.graph_break()
        return {"loss": self.last(x).logcumsumexp(0)[-1, 0], "logits": x}


MODELS = {"small": lambda: (Net(16), {"x": torch.randn(8, 16)})}
MODELS["large"] = lambda: (Net(512), (torch.randn(1 << 15, 512),))
module = Net(16)


def broken():
    return Net(16), (torch.randn(8, 17),)
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A folder with net.py. Its `pool` does every search."""

    pool = PlannedPool()
    fleet = OneCard(pool.device, pool)
    fleet.concurrency = 4
    monkeypatch.setattr(searches, "open_fleet", lambda where: contextlib.nullcontext(fleet))
    monkeypatch.setenv("KFORGE_WINNERS", str(tmp_path / "winners"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    torch.compiler.reset()
    return SimpleNamespace(folder=tmp_path, pool=pool)


def test_a_large_model_with_a_graph_break_is_searched_shown_and_resumed(here):
    done = quick_kforge("optimize", 'net.py:MODELS["large"]', "--autocast", "bfloat16", "--max-rounds", 1, "--json")
    result = done.document
    assert (done.returncode, result["status"], result["speedup_over"], result["speedup"]) == (
        0,
        "finished",
        "torch.compile",
        None,
    )
    regions = {each["name"]: each for each in result["regions"]}
    assert {name: (each["status"], each["reason"]) for name, each in regions.items()} == {
        "linear2_relu": ("untimed", None),
        "norm_linear": ("untimed", None),
        "linear": ("left", "it has nothing to fuse"),
    }
    assert sorted(result["runs"]) == [
        f"{x}-{y}" for x in ("linear2_relu", "norm_linear") for y in ("backward", "forward")
    ]
    run = Path(result["run"])
    assert json.loads((run / "result.json").read_text())["regions"] == result["regions"]
    assert json.loads((run / regions["norm_linear"]["run"] / "result.json").read_text())["times_us"] == {"main": 200}
    assert "Kernels for 2 of 3 regions were built and checked" in done.stderr
    assert len(list(here.folder.glob("winners/Simulated-H200-*/regions/*/*/export/README.md"))) == 2
    assert "norm_linear" in quick_kforge("show", run).stdout
    assert "finished" in quick_kforge("show").stdout
    assert quick_kforge("report", run).returncode == 0
    assert "set KFORGE_WINNERS=out" in quick_kforge("export", run, "--out", "out").stdout

    resumed = kforge.resume(run, max_rounds=1, _pool=PlannedPool(price=lambda code: 50, name="Simulated B"))
    assert (resumed.status, len(resumed.regions)) == ("finished", 3)
    assert len(list(here.folder.glob("winners/Simulated-B-*/regions/*/*/entry.json"))) == 2


@pytest.mark.exhaustive
def test_a_search_that_waits_for_a_reply_holds_up_nothing_else(here):
    options = "--forward", "--model", "manual", "--no-builtin", "--json"
    done = quick_kforge("optimize", 'net.py:MODELS["small"]', *options)
    assert (done.returncode, done.document["status"]) == (4, "waiting")
    assert sorted(done.document["runs"]) == ["linear2_relu", "norm_linear"]
    prompts = [Path(done.document["run"], each["prompt"]) for each in done.document["waiting_for"]]
    assert len(prompts) == 2 and all(each.is_file() for each in prompts)
    resumed = kforge.resume(done.document["run"], model="builtin", max_rounds=1, _pool=here.pool)
    assert resumed.status == "finished"


def test_a_model_with_no_region_is_told_so(here):
    done = quick_kforge("optimize", "net.py:(torch.nn.ReLU(), torch.ones(3, 8))", "--forward", "--json")
    assert (done.returncode, done.document["regions"]) == (0, [])
    assert "No region was found" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["net.py:"], "name a model after the colon"),
        (["nets.py:module"], "nets.py"),
        (["net.py:MODEL"], "it has no 'MODEL'; did you mean"),
        (['net.py:MODELS["tiny"]'], "fails with KeyError: 'tiny'"),
        (["net.py:module"], "gives a Net; it must give (module, inputs)"),
        (["net.py:(module, 3)"], "give a tuple of arguments or a dict of keywords"),
        (["net.py:broken"], "its step fails with"),
        (["net.py:(torch.nn.Linear(8, 8), torch.ones(3, 7))"], "its step fails with RuntimeError: a and b must"),
        (["net.py:(m := torch.nn.Linear(8, 8), m.compile() or torch.ones(8))"], "own `.compile()`"),
        (["net.py:(torch.jit.script(torch.nn.Linear(8, 8)), torch.ones(8))"], "gives TorchScript"),
        (["net.py:(torch.jit.trace(torch.nn.Linear(8, 8), x := torch.ones(8)), x)"], "gives TorchScript"),
        (["net.py:(torch.relu, (torch.ones(2),))"], "for the call alone, give --forward"),
        (["net.py:broken", "--autocast", "int8"], "--autocast takes bfloat16 or float16"),
        (["net.py:broken", "--baseline", "x.cu"], "--baseline is for a task"),
        (["net.py:broken", "--extra-memory", "-1"], "must be a number of 0 or more"),
        (["softmax", "--forward"], "--forward is for a whole model"),
    ],
)
def test_bad_input_is_named(here, arguments, message):
    done = quick_kforge("optimize", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert not list(here.folder.glob("runs/*"))
