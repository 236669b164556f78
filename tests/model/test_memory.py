"""What regions save, so that the step's peak does not grow."""

import torch
from torch import nn

from kforge.compiler.frontend.passes import choices
from kforge.pytorch import reading, survey
from kforge.workflows.model.memory import Claim, Saving, fix, within
from kforge.workflows.optimize.step_memory import Memory
from kforge_toolchain.device import emulated
from kforge_toolchain.task import load_task
from model.surveys import surveying

MIB = 1 << 20


def saving(us, peak, kept):
    return Saving(estimate_us=us, memory=Memory(peak, kept), key=str(us))


def test_the_cheapest_region_gives_way_and_only_where_that_is_enough():
    early = Claim(Memory(50, 40), [saving(10, 60, 40), saving(12, 60, 10), saving(30, 45, 10)])
    late = Claim(Memory(30, 20), [saving(10, 40, 20), saving(11, 40, 0)])
    claims, step = {"early": early, "late": late}, Memory(peak=70, kept=60)
    assert within(["early", "late"], claims, step, 0) == {"early": early.savings[1]}
    assert within(["early", "late"], claims, step, 0.2) == {}
    assert within(["early", "late"], claims, Memory(peak=100, kept=60), 0) == {}  # its peak lies elsewhere
    assert within(["late"], {"late": late}, Memory(peak=30, kept=20), 0) == {}


def test_a_deep_chain_is_cut_and_its_first_part_computes_again(tmp_path, monkeypatch):
    backend, regions = surveying(monkeypatch)
    layers = (each for at in range(6) for each in (nn.Linear(128 if at else 64, 128), nn.ReLU()))
    model, size = nn.Sequential(*layers, nn.Linear(128, 4)).bfloat16(), 256 * MIB
    for names in (["linear7_relu"], ["linear4_relu", "linear3_relu"]):  # its weights fit on chip, and then do not
        regions.clear()
        torch.compiler.reset()
        torch.compile(model, backend=backend)(torch.empty(MIB, 64, dtype=torch.bfloat16))
        assert [each.outline.name for each in regions] == names
        monkeypatch.setattr("kforge.pytorch.regions._ON_CHIP_BYTES", 96 << 10)
    first, second = (reading.read(x.outline, survey.scales(x), tmp_path / x.outline.name, emulated()) for x in regions)
    # PyTorch keeps each layer's result, and in the backward pass has one gradient beside those.
    claims = {"first": Claim(Memory(5 * size, 4 * size), first.savings)}
    claims["second"] = Claim(Memory(3 * size + 8 * MIB, 2 * size + 8 * MIB), second.savings)
    fixed = within(["first", "second"], claims, Memory(7 * size + 8 * MIB, 6 * size + 8 * MIB), 0)
    assert fixed["first"].memory.kept < 4 * size
    fix(first.task, fixed["first"])
    loaded = load_task(first.task)
    (only,) = choices(loaded.task, loaded.folder)
    assert sum(each.nbytes(loaded.task.shapes["main"]) for each in only.forward.outputs) == fixed["first"].memory.kept
