"""A language model's head, from its module to chunks of logits."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kforge
from codegen.losses import small_chunks
from kforge.pytorch import reading, survey
from kforge.workflows.optimize import saved_tensors
from kforge_toolchain.device import emulated
from model.scripted import scripted
from model.surveys import surveying


class Head(nn.Module):
    def __init__(self, width, classes, has_all=False):
        super().__init__()
        self.out, self.has_all = nn.Linear(width, classes, bias=has_all), has_all
        self.register_buffer("weights", torch.rand(classes) + 0.5)

    def forward(self, x, labels):
        logits = self.out(x).float()
        if not self.has_all:
            return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), ignore_index=-100)
        logits = (30 * torch.tanh(logits / 30))[:, :-1].flatten(0, 1)
        loss = F.cross_entropy(logits, labels[:, 1:].flatten(), self.weights.float(), label_smoothing=0.1)
        return loss + 1e-2 * logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize("has_all", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_under_autocast_a_head_is_one_region_that_makes_its_gradients_early(has_all, tmp_path, monkeypatch):
    backend, regions = surveying(monkeypatch)
    x, labels = torch.empty(8, 1024, 64, requires_grad=True), torch.zeros(8, 1024, dtype=torch.int64)
    torch.compiler.reset()
    with torch.autocast("cpu", torch.bfloat16):
        torch.compile(Head(64, 50257, has_all), backend=backend)(x, labels)
    (region,) = regions
    fastest = reading.read(region.outline, survey.scales(region), tmp_path / "region", emulated()).savings[0]
    assert "in_forward: true" in fastest.key
    assert fastest.memory.peak < 8 * 1024 * 50257 * 2 * 0.6


@pytest.mark.exhaustive
@small_chunks()
def test_a_compiled_step_agrees_with_pytorch(tmp_path, monkeypatch):
    def step(module, owner):
        x = inputs.clone().requires_grad_()
        (3 * (loss := module(x, labels))).backward()
        return loss, x.grad, *(each.grad for each in owner.parameters())

    monkeypatch.setenv("KFORGE_WINNERS", str(tmp_path / "winners"))
    monkeypatch.chdir(tmp_path)
    # At these sizes only the launches count, and the choices of what to save tie
    monkeypatch.setattr(saved_tensors, "affordable", lambda splits, *_: [each for each in splits if each.in_forward])
    torch.manual_seed(0)
    model, inputs = Head(16, 139), torch.randn(3, 14, 16)
    plain, labels = copy.deepcopy(model), torch.randint(139, (3, 14)).masked_fill(torch.rand(3, 14) < 0.2, -100)
    with scripted() as machine:
        fast = kforge.compile(model, card="cpu", max_rounds=1)
        torch.testing.assert_close(step(fast, model), step(plain, plain), rtol=1e-4, atol=1e-6)
    (region,) = json.loads(next(Path("runs").glob("*/result.json")).read_text())["regions"]
    assert region["status"] == "used" and machine.launches
    assert any("kforge::Chunk::from" in each.read_text() for each in Path("runs").rglob("forward/best.cu"))
