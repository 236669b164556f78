"""Attention on wgmma. Without a GPU, stand-ins play that instruction and TMA on the emulator."""

import random
import re
from pathlib import Path

import pytest

from codegen.attentions import PRODUCT, ZEROS_IF_EMPTY, attention, masked, passes_of, random_attention
from codegen.choices import assert_all_right, options, source_of, with_config
from kforge.codegen import Planner
from kforge.codegen.designs import Designs
from kforge.codegen.tuning import replaced
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from support import hopper

HOPPER = emulated().model_copy(update={"name": "H100"})
_WAITS = {"commit_group": "stand_in::commit();", "wait_group": "stand_in::wait(PENDING);"}
_PLAYED = r"KFORGE_DEVICE bool elect_one.*?\n}|struct Mbarrier.*?\n};|// A tensor map of.*?(?=// ---- wgmma)"


def with_stand_in(source):
    fences = r'asm volatile\("(?:wgmma\.(\w+)|fence\.proxy\.async|setmaxnreg).*\);'
    sm90 = re.sub(fences, lambda found: _WAITS.get(found[1], ""), source.headers.get("kforge/arch/sm90.cuh", ""))
    tma = Path(__file__).with_name("tma_stand_in.cuh").read_text()
    sm90 = tma + re.sub(f"#pragma once|{_PLAYED}", "", sm90, flags=re.DOTALL)
    wgmma = Path(__file__).with_name("wgmma_stand_in.cuh").read_text()
    return source.model_copy(
        update={"headers": source.headers | {"kforge/arch/sm90.cuh": sm90, "kforge/arch/wgmma.cuh": wgmma}}
    )


def design(config):
    return config.KERNEL, getattr(config, "lags", None)


def on_few_blocks(step):
    """So that each persistent block takes several items."""
    return with_config(step, grid=2) if step.config.KERNEL == "TmaFlash" else step


def on_wgmma(planner, count, seed=0):
    """The first plan with one step on wgmma: for each step, so many of each design."""
    schedule, sizes, rng = planner.first().shapes["main"], planner.task.shapes["main"], random.Random(seed)
    for step in (each for each in schedule.steps if each.kind == "attention"):
        designs = {}
        for each in (x for x in options(planner, step, sizes) if x.config.moves):
            designs.setdefault(design(each.config), []).append(on_few_blocks(each))
        for found in designs.values():
            yield from (replaced(schedule, step, each) for each in rng.sample(found, min(count, len(found))))


def assert_right_on_wgmma(task, folder, count, seed=0):
    device = hopper()
    planner = Planner(task, device)
    assert_all_right(planner, list(on_wgmma(planner, count, seed)), device, folder, with_stand_in)


@pytest.mark.device
@pytest.mark.parametrize("width", [72, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in (32, 64, 256))])
def test_both_passes_agree_with_numpy(width, tmp_path):
    """Rows and columns are ragged, some tiles are skipped, and the stages go round more than once."""
    task = masked("(i + 380 >= j) & (d[:, None, None] > -2)", "d[B,S]:int32", B=1, H=1, T=140, S=530, D=width)
    passes = passes_of(task)
    for each in (passes.forward, passes.backward):
        assert_right_on_wgmma(each, tmp_path, 1, width)


@pytest.mark.device
@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(24))
def test_random_scores_and_masks_agree_with_numpy(seed, tmp_path):
    task, _ = random_attention(seed)
    sizes = task.shapes["main"] | {"B": 2, "H": 1, "T": 603}
    if task.dtype.size == 4 or sizes["D"] % 8 or sizes["E"] % 8:
        pytest.skip("wgmma does not take it")
    passes = passes_of(task.model_copy(update={"shapes": {"main": sizes}}))
    for each in (passes.forward, passes.backward):
        assert_right_on_wgmma(each, tmp_path, 1, seed)


@pytest.mark.device
@pytest.mark.exhaustive
@pytest.mark.parametrize("width", [40, 128])
def test_every_tiling_with_tma_reads_heads_in_a_fused_projection(width, tmp_path):
    """The mask empties the first tile of rows, and others have a single tile of columns."""
    lines = [
        "i, j = np.arange(T)[:, None], np.arange(T)",
        "heads = x.transpose(0, 2, 1, 3)",
        "q, k, v = heads[:, :2], heads[:, 2:4], heads[:, 4:]",
        f"s = np.where(i - 200 >= j, {PRODUCT} / 8, -np.inf)",
        ZEROS_IF_EMPTY,
        "y = w @ v",
    ]
    planner = Planner(attention(lines, "x[B,T,6,D]", "y[B,2,T,D]", B=1, T=450, D=width), device := hopper())
    schedules = [each for each in on_wgmma(planner, 9) if each.steps[-1].config.KERNEL == "TmaFlash"]
    assert_all_right(planner, schedules, device, tmp_path, with_stand_in)


@pytest.mark.parametrize(
    ("sizes", "kernel"),
    [({"T": 4096, "D": 64}, "TmaFlash"), ({"T": 1024, "D": 128}, "TmaFlash"), ({"T": 4096, "D": 256}, "WgmmaFlash")],
)
def test_a_search_on_hopper_begins_with_it_and_other_sizes_stay_portable(sizes, kernel):
    planner = Planner(masked(B=8, H=8, S=sizes["T"], **sizes), HOPPER)
    plan = planner.plan({"main": Designs(planner).by_shape["main"][0]})
    assert [each.config.KERNEL for each in plan.shapes["main"].steps] == [kernel]
    assert plan.other == planner.first().other


def test_keys_in_reverse_get_no_tensor_map():
    lines = ["s = q @ k[:, :, ::-1].swapaxes(-1, -2)", ZEROS_IF_EMPTY, "y = w @ v"]
    found = on_wgmma(Planner(attention(lines), emulated()), 1)
    assert {each.steps[-1].config.KERNEL for each in found} == {"WgmmaFlash"}


@pytest.mark.parametrize("task", [masked(dtype="float32"), masked(D=20), masked(T=8)], ids=["float32", "odd", "short"])
def test_what_it_does_not_take(task):
    assert not list(on_wgmma(Planner(task, emulated()), 1))


@pytest.mark.parametrize("width", [128, pytest.param(64, marks=pytest.mark.exhaustive)])
def test_ptxas_serializes_no_gemm(width):
    planner = Planner(task := masked(T=4096, S=4096, D=width), emulated())
    built = build_library(task, source_of(planner, list(on_wgmma(planner, 1))), emulated()).built
    assert (sum(kernel.matrix == "wgmma" for kernel in built.kernels), built.notes) == (3, ())
