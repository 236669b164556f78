"""Float32 parameters and inputs under autocast: their casts are in the region, and its GEMMs on tensor cores."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kforge
from kforge.codegen import Planner
from kforge.compiler.frontend.passes import choices
from kforge.compiler.kernels.gemm.config import Engine
from kforge.pytorch import reading, survey
from kforge_toolchain.device import emulated
from kforge_toolchain.task import DType, load_task
from model.scripted import scripted
from model.surveys import surveying


class Adapted(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.a, self.b = nn.Linear(width, 8), nn.Linear(8, width, bias=False)

    def forward(self, x):
        return x + (self.base(x) + 2.0 * self.b(self.a(x))).tanh()


class PostNorm(nn.Module):
    """The norm's float32 result goes into a GEMM, and also out of the region."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return (h := self.norm(x)), self.linear(h)


@pytest.mark.parametrize("module", [Adapted, PostNorm])
def test_gradients_are_stored_in_float32_and_no_gemm_takes_it(module, tmp_path, monkeypatch):
    backend, regions = surveying(monkeypatch)
    torch.compiler.reset()
    with torch.autocast("cpu", torch.bfloat16):
        torch.compile(module(256), backend=backend)(torch.empty(4096, 256, requires_grad=True))
    (region,) = regions
    assert all(each.dtype == (torch.float32 if each.learns else torch.bfloat16) for each in region.outline.inputs)
    loaded = load_task(reading.read(region.outline, survey.scales(region), tmp_path / "region").task)
    splits = choices(loaded.task, loaded.folder)
    assert any(name.endswith("_rounded") for split in splits for name in split.saved)
    for split in splits:
        assert {each.dtype for each in split.backward.outputs} == {DType.FLOAT32}
        for task in (split.forward, split.backward):
            steps = Planner(task, emulated()).first().other.steps
            assert {step.config.engine for step in steps if step.kind == "product"} == {Engine.MMA}


def test_the_logits_of_a_head_with_a_bias_and_their_gradient_have_16_bits(tmp_path, monkeypatch):
    backend, regions = surveying(monkeypatch)
    head, x = nn.Linear(64, 8192), torch.empty(8192, 64, dtype=torch.bfloat16, requires_grad=True)
    torch.compiler.reset()
    with torch.autocast("cpu", torch.bfloat16):
        torch.compile(lambda x, t: F.cross_entropy(head(x), t), backend=backend)(
            x, torch.zeros(8192, dtype=torch.int64)
        )
    (region,) = regions
    loaded = load_task(reading.read(region.outline, survey.scales(region), tmp_path / "region").task)
    planners = (Planner(split.forward, emulated()) for split in choices(loaded.task, loaded.folder))
    chunked = [text for each in planners if "chunk_rows_" in (text := each.render(each.first()))]
    assert chunked and not any(re.search(r"take<float>\(kforge::least", text) for text in chunked)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_compiled_step_agrees_with_pytorch(dtype, tmp_path, monkeypatch):
    def step(module, owner):
        x = inputs.clone().requires_grad_()
        with torch.autocast("cpu", dtype):
            y = module(x)
        return y, *torch.autograd.grad(y, [x, *(each for each in owner.parameters() if each.requires_grad)], given)

    monkeypatch.setenv("KFORGE_WINNERS", str(tmp_path / "winners"))
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    torch.manual_seed(0)
    model, inputs, given = Adapted(32), torch.randn(3, 14, 32), torch.randn(3, 14, 32)
    plain = copy.deepcopy(model)
    with scripted() as machine:
        found = step(kforge.compile(model, card="cpu", max_rounds=1), model)
    (region,) = json.loads(next(Path("runs").glob("*/result.json")).read_text())["regions"]
    assert region["status"] == "used" and machine.launches, region
    for own, wanted in zip(found, step(plain, plain), strict=True):
        assert own.dtype == wanted.dtype and (own - wanted).norm() < 2 * torch.finfo(dtype).eps * wanted.norm()
