"""Attention on wgmma. Without a GPU, a stand-in plays that instruction on the emulator."""

import random
import re
from pathlib import Path

import pytest

from codegen.attentions import masked, passes_of, random_attention
from codegen.choices import assert_all_right, options, source_of
from kforge.codegen import Planner
from kforge.codegen.tuning import replaced
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from support import hopper

_WAITS = {"commit_group": "stand_in::commit();", "wait_group": "stand_in::wait(PENDING);"}


def with_stand_in(source):
    fences = r'asm volatile\("(?:wgmma\.(\w+)|fence\.proxy\.async).*"memory"\);'
    sm90 = re.sub(fences, lambda found: _WAITS.get(found[1], ""), source.headers.get("kforge/arch/sm90.cuh", ""))
    wgmma = Path(__file__).with_name("wgmma_stand_in.cuh").read_text()
    return source.model_copy(
        update={"headers": source.headers | {"kforge/arch/sm90.cuh": sm90, "kforge/arch/wgmma.cuh": wgmma}}
    )


def on_wgmma(planner, count, seed=0):
    """The first plan with one step on wgmma: for each step, so many that lag and so many that do not."""
    schedule, sizes, rng = planner.first().shapes["main"], planner.task.shapes["main"], random.Random(seed)
    for step in (each for each in schedule.steps if each.kind == "attention"):
        for lags in (True, False):
            found = [x for x in options(planner, step, sizes) if x.config.moves and x.config.lags == lags]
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


def test_only_the_tuner_chooses_it_and_other_sizes_stay_portable():
    planner = Planner(masked(T=4096, S=4096, D=64), emulated())
    first = planner.first()
    assert "wgmma" not in planner.render(first)
    (trial,) = (each for each in planner.trials(first) if len(each.schedules) > 2)
    fast = next(each for each in trial.schedules if each.steps[0].config.moves)
    tuned = planner.tuned(first, [(trial, fast)])
    assert "WgmmaFlash" in planner.render(tuned)
    assert tuned.other == first.other


@pytest.mark.parametrize("task", [masked(dtype="float32"), masked(D=20), masked(T=8)], ids=["float32", "odd", "short"])
def test_what_it_does_not_take(task):
    assert not list(on_wgmma(Planner(task, emulated()), 1))


@pytest.mark.parametrize("width", [128, pytest.param(64, marks=pytest.mark.exhaustive)])
def test_ptxas_serializes_no_gemm(width):
    planner = Planner(task := masked(T=4096, S=4096, D=width), emulated())
    built = build_library(task, source_of(planner, list(on_wgmma(planner, 1))), emulated()).built
    assert (sum(kernel.matrix == "wgmma" for kernel in built.kernels), built.notes) == (2, ())
