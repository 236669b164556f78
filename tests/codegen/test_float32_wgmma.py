"""Float32 GEMMs on wgmma: in TF32, and as products of bfloat16 slices."""

import random
import re
from collections import Counter

import numpy as np
import pytest

from codegen.choices import assert_all_right, options, source_of
from codegen.emulate import run
from ir.references import make_task
from kforge.codegen import Move, Planner, Schedule
from kforge.codegen.designs import Designs
from kforge.compiler.kernels.gemm.config import Float32
from kforge.compiler.kernels.gemm.float32_wgmma import form_of
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from support import hopper

LARGE = {"M": 4096, "N": 4096, "K": 4096}
PRODUCTS = {"y = a @ b.T": "a[M,K] b[N,K]", "y = a @ b": "a[M,K] b[K,N]", "y = a.T @ b": "a[K,M] b[K,N]"}


def planner_of(reference, sizes, form, device=None):
    task = make_task(PRODUCTS[reference], "y[M,N]", reference, shapes={"main": sizes})
    return Planner(task.model_copy(update={"allow": ("tf32",) * (form is Float32.IN_TF32)}), device or emulated())


def on_wgmma(planner):
    (step,) = planner.first().shapes["main"].steps
    steps = options(planner, step, planner.task.shapes["main"])
    return [Schedule(steps=(each,)) for each in steps if form_of(each.config)]


def on_mma(planner, gemm):
    """The emulator has no wgmma, so the copies go to a GEMM on mma.sync."""
    text = planner.render(planner.plan({"main": on_wgmma(planner)[0]}))
    pattern = r"WgmmaGemm<([\w:<>]+),.*?>>>\(\s*p, queue, .*?\);"
    text, count = re.subn(pattern, rf"{gemm}<\1, 64, 64, 32, 2, false, true>>>(p, queue, 1);", text, flags=re.DOTALL)
    assert count == 1
    return re.sub(r'"kforge/(gemm_wgmma|direct|pooled).cuh"', '"kforge/gemm_mma.cuh"', text)


@pytest.mark.parametrize("form", Float32)
def test_the_move_to_wgmma_chooses_it_and_only_for_whole_rows_on_hopper(form):
    planner = planner_of("y = a @ b", LARGE, form)
    (step,) = planner.apply(planner.first(), Move.WARPGROUP_MMA).shapes["main"].steps
    assert form_of(step.config) is form
    (trial,) = (each for each in planner.trials(planner.first()) if len(each.schedules) > 2)
    forms = Counter({each.steps[0].code: form_of(each.steps[0].config) for each in trial.schedules}.values())
    assert forms == {None: 3, form: 7}
    assert not on_wgmma(planner_of("y = a @ b", LARGE | {"K": 4100}, form))
    assert not on_wgmma(planner_of("y = a @ b", LARGE, form, emulated("sm_80")))


def test_statistics_give_way_to_it_and_the_later_fallbacks_do_without():
    reference, sizes = "y = np.log(np.exp(a @ b.T).sum(axis=1))", {"M": 1024, "N": 1024, "K": 4096}
    planner = Planner(make_task("a[M,K] b[N,K]", "y[M]", reference, shapes={"main": sizes}), emulated())
    assert "Sliced<" in planner.render(planner.apply(planner.first(), Move.WARPGROUP_MMA))
    assert not any("WgmmaGemm" in planner.render(plan) for plan in Designs(planner).fallbacks()[1:])


def test_a_long_sum_is_not_left_to_tf32():
    long = planner_of("y = a.T @ b", LARGE | {"K": 1 << 20}, Float32.IN_TF32)
    assert {form_of(each.steps[0].config) for each in on_wgmma(long)} == {Float32.SLICED}
    free = planner_of("y = a.T @ b", LARGE | {"K": 8192}, Float32.IN_TF32)
    assert "K <= 65536" in free.render(free.plan({"main": on_wgmma(free)[0]}))


def test_slices_keep_float32s_accuracy_up_to_its_largest_value():
    planner = planner_of("y = a @ b", sizes := {"M": 40, "N": 24, "K": 8}, Float32.SLICED)
    rng = np.random.default_rng(0)
    a = (rng.standard_normal((40, 8)) * 10.0 ** rng.integers(-20, 20, (40, 1))).astype(np.float32)
    b = (rng.standard_normal((8, 24)) / 9).astype(np.float32)
    a[:3, 0], b[0, :2] = (np.inf, np.nan, np.finfo(np.float32).max), (0.5, 0)
    (outputs,) = run(planner.task, on_mma(planner, "MmaGemm"), [(sizes, {"a": a, "b": b})])
    with np.errstate(invalid="ignore"):
        truth, scale = a.astype(float) @ b, abs(a).astype(float) @ abs(b)
    assert not np.isfinite(outputs["y"][:2]).any()
    assert (abs(outputs["y"][2:] - truth[2:]) < 2**-22 * scale[2:]).all()


def test_both_operands_are_transposed_for_tf32():
    planner = planner_of("y = a.T @ b", sizes := {"M": 136, "N": 24, "K": 72}, Float32.IN_TF32)
    a, b = (np.random.default_rng(n).integers(-9, 9, (72, n)).astype(np.float32) for n in (136, 24))
    (outputs,) = run(planner.task, on_mma(planner, "Tf32Gemm"), [(sizes, {"a": a, "b": b})])
    np.testing.assert_array_equal(outputs["y"], a.T @ b)


@pytest.mark.parametrize(("form", "tile"), [(Float32.SLICED, (128, 192)), (Float32.IN_TF32, (128, 256))])
def test_the_largest_tile_spills_nothing(form, tile):
    planner = planner_of("y = a @ b", LARGE, form)
    largest = next(each for each in on_wgmma(planner) if each.steps[0].config.tile[:2] == tile)
    built = build_library(planner.task, source_of(planner, [largest]), emulated()).built
    assert (sum(kernel.matrix == "wgmma" for kernel in built.kernels), built.notes) == (1, ())


@pytest.mark.gpu
@pytest.mark.parametrize("form", Float32)
@pytest.mark.parametrize("reference", ["y = a @ b.T", "y = a.T @ b"])
def test_tiles_clusters_and_splits_meet_the_bound(reference, form, tmp_path):
    device = hopper()
    planner = planner_of(reference, {"M": 1000, "N": 392, "K": 9000}, form, device)
    assert_all_right(planner, random.Random(0).sample(on_wgmma(planner), 6), device, tmp_path)
