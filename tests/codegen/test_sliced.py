"""Float32 GEMMs as products of bfloat16 slices."""

import random
import re

import numpy as np
import pytest

from codegen.choices import assert_all_right, options, source_of
from codegen.emulate import run
from ir.references import make_task
from kforge.codegen import Move, Planner, Schedule
from kforge.compiler.kernels.gemm.sliced import is_sliced
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device

LARGE = {"M": 4096, "N": 4096, "K": 4096}
PRODUCTS = {"y = a @ b.T": "a[M,K] b[N,K]", "y = a @ b": "a[M,K] b[K,N]", "y = np.tanh(a.T @ b / 99)": "a[K,M] b[K,N]"}


def planner_of(reference, sizes, device=None):
    task = make_task(PRODUCTS[reference], "y[M,N]", reference, shapes={"main": sizes})
    return Planner(task, device or emulated())


def on_slices(planner):
    (step,) = planner.first().shapes["main"].steps
    steps = options(planner, step, planner.task.shapes["main"])
    return [Schedule(steps=(each,)) for each in steps if is_sliced(each.config)]


def on_mma(planner):
    """The emulator has no wgmma, so the slices go to the GEMM on mma.sync."""
    text = planner.render(planner.plan({"main": on_slices(planner)[0]}))
    pattern = r"WgmmaGemm<(kforge::Slices<\w+>),.*?>>>\(\s*p, queue, .*?\);"
    text, count = re.subn(pattern, r"MmaGemm<\1, 64, 64, 32, 2, false, true>>>(p, queue, 1);", text, flags=re.DOTALL)
    assert count == 1
    return re.sub(r'"kforge/(gemm_wgmma|direct|pooled).cuh"', '"kforge/gemm_mma.cuh"', text)


def test_only_the_tuner_chooses_it_and_only_for_whole_rows_on_hopper():
    planner = planner_of("y = a @ b", LARGE)
    assert planner.apply(planner.first(), Move.WARPGROUP_MMA) is None
    (trial,) = (each for each in planner.trials(planner.first()) if len(each.schedules) > 2)
    assert is_sliced(trial.schedules[1].steps[0].config)
    assert not on_slices(planner_of("y = a @ b", LARGE | {"K": 4100}))
    assert not on_slices(planner_of("y = a @ b", LARGE, emulated("sm_80")))


@pytest.mark.parametrize("reference", ["y = a @ b", pytest.param("y = a @ b.T", marks=pytest.mark.exhaustive)])
def test_slices_keep_float32s_accuracy_and_its_infinities(reference):
    planner, rng = planner_of(reference, sizes := {"M": 40, "N": 24, "K": 8}), np.random.default_rng(0)
    a = (rng.standard_normal((40, 8)) * 10.0 ** rng.integers(-20, 20, (40, 1))).astype(np.float32)
    b = (rng.standard_normal((8, 24)) / 9).astype(np.float32)
    a[:3, 0], b[0, :2] = (np.inf, np.nan, np.finfo(np.float32).max), (0.5, 0)
    given = {"a": a, "b": np.ascontiguousarray(b.T) if reference.endswith(".T") else b}
    (outputs,) = run(planner.task, on_mma(planner), [(sizes, given)])
    with np.errstate(invalid="ignore"):
        truth, scale = a.astype(float) @ b, abs(a).astype(float) @ abs(b)
    np.testing.assert_array_equal(outputs["y"][:2], truth[:2])
    assert (abs(outputs["y"][2:] - truth[2:]) < 2**-22 * scale[2:]).all()


def test_the_largest_tile_spills_nothing():
    planner = planner_of("y = a @ b", LARGE)
    largest = next(each for each in on_slices(planner) if each.steps[0].config.tile[:2] == (128, 192))
    built = build_library(planner.task, source_of(planner, [largest]), emulated()).built
    assert (sum(kernel.matrix == "wgmma" for kernel in built.kernels), built.notes) == (1, ())


@pytest.mark.gpu
@pytest.mark.parametrize("reference", PRODUCTS)
def test_tiles_clusters_and_splits_meet_the_bound(reference, tmp_path):
    if (device := local_device()).capability != 90:
        pytest.skip("needs Hopper")
    planner = planner_of(reference, {"M": 1000, "N": 392, "K": 9000}, device)
    assert_all_right(planner, random.Random(0).sample(on_slices(planner), 6), device, tmp_path)
