"""The shipped mixture-of-experts task: its groups, its floor, and the faults that its check finds."""

import numpy as np
import pytest

from kforge_toolchain.check.case import Setting
from kforge_toolchain.floor import weigh
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from kforge_toolchain.task.draw import Data, draw_inputs
from support import ROOT, examine

PATH = ROOT / "tasks/grouped_gemm.yaml"
TASK = load_task(PATH).task

WALK = "start = end, end = offsets[expert];"
FAULTS = {
    "a boundary one row late": (WALK, "start = end, end = min(offsets[expert] + 1, offsets[E - 1]);"),
    "a boundary one row early": (WALK, "start = end, end = max(offsets[expert] - (expert < E - 1), 0);"),
    "even groups": (WALK, "start = end, end = int64_t(offsets[E - 1]) * (expert + 1) / E;"),
    "an empty group ends the walk": (WALK, WALK + " if (start == end) return;"),
    "an empty group has no weights": (WALK, WALK + " if (start == end) w -= N * K;"),
    "a tile runs into the next group": ("m < end &&", "m < offsets[E - 1] &&"),
    "too few tiles": ("T / kTile + std::min(E, T)", "ceil_div(T, kTile)"),
}


def lengths(experts, tokens, data):
    offsets = draw_inputs(TASK, ROOT, {"E": experts, "T": tokens, "N": 8, "K": 8}, data)["offsets"]
    return np.diff(offsets, prepend=0)


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize(("experts", "tokens"), [(1, 1), (1, 999), (2, 5), (1023, 1), (77, 301), (1023, 70001)])
def test_the_groups_share_out_the_tokens(experts, tokens, skewed):
    for seed in range(10):
        found = lengths(experts, tokens, Data(seed, skewed=skewed))
        assert found.min() >= 0
        assert found.sum() == tokens


@pytest.mark.parametrize(("shape", "empty"), [("few_experts", 0), ("many_experts", 2)])
def test_timed_groups_are_uneven_and_each_draw_is_the_same_work_in_another_order(shape, empty):
    experts, tokens = (TASK.shapes[shape][name] for name in "ET")
    first, second = (lengths(experts, tokens, Data(seed)) for seed in range(2))
    assert abs(first - second).max() > 100
    assert abs(np.sort(first) - np.sort(second)).max() <= 1
    assert first.max() > 2 * first.mean()
    assert (first % 16 > 0).mean() > 0.7
    assert (first == 0).sum() == empty
    assert (lengths(experts, tokens, Data(0, skewed=True)) == 0).sum() > empty


def test_the_floor_counts_one_expert_for_each_token_and_all_tensors():
    sizes = {"E": 40, "T": 301, "N": 16, "K": 24}
    work = weigh(Setting(TASK, ROOT, sizes))
    assert (work.flops, work.bytes) == (2 * 301 * 16 * 24, TASK.nbytes(sizes))


@pytest.mark.device
@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_mistakes_the_groups_is_rejected(fault, tmp_path):
    text, (right, wrong) = (ROOT / "baselines/grouped_gemm.cu").read_text(), FAULTS[fault]
    assert text.count(right) == 1
    (tmp_path / "plain.cuh").write_text((ROOT / "baselines/plain.cuh").read_text())
    (tmp_path / "wrong.cu").write_text(text.replace(right, wrong))
    report = examine(PATH, Source.read(tmp_path / "wrong.cu"), nvcc=False)
    assert (report.verdict, report.stage) == ("rejected", "small")
    assert "`y`" in report.reason
