"""An RMS norm with weights between two GEMMs, which runs in their epilogues."""

import pytest

from codegen.choices import assert_all_right, options, sort_of, source_of
from ir.references import make_task
from kforge.codegen import Move, Planner, Schedule
from kforge.codegen.designs import Designs
from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device

LARGE, SMALL = {"M": 16384, "K": 768, "D": 768, "N": 1024}, {"M": 70, "K": 40, "D": 72, "N": 64}
INPUTS = "a[M,K] u[D,K] r[M,D] g[D] w[N,D] v[N,D]"
SUM = "h = r + a @ u.T\n"
RMS = "rms = np.sqrt((h * h).mean(-1, keepdims=True) + 1e-5)\n"
ROUND = ".astype('bfloat16').astype(np.float64)"
# Outputs, and the reference
CASES = {
    "gated": ("h[M,D] y[M,N]", f"{SUM}{RMS}n = h / rms * g\ny = np.tanh(n @ w.T) * (n @ v.T)"),
    "one_plus": ("y[M,N]", f"{SUM}{RMS}y = ((1 + g) * (h * (1 / rms))) @ w.T"),
    "rounded": ("y[M,N]", f"{SUM}{RMS}y = (g * (h / rms){ROUND}){ROUND} @ w.T"),
    "in_place": ("r[M,D] y[M,N]", f"{SUM}{RMS}r, y = h, (h / rms * g) @ w.T"),
    "rotated": (
        "y[M,N//32,32]",
        f"{SUM}{RMS}q = ((h / rms * g) @ w.T).reshape(M, -1, 32)\ny = q - 2 * np.roll(q, 16, -1)",
    ),
}


def planner_of(outputs, reference, sizes, dtype="bfloat16"):
    task = make_task(INPUTS, outputs, reference, dtype, {"main": sizes}, constraints=["N % 32 == 0"])
    return Planner(task, emulated())


def steps_of(plan):
    return plan.shapes["main"].steps


@pytest.mark.parametrize("name", [name for name in CASES if name != "in_place"])
def test_two_kernels_are_timed_against_three(name):
    planner = planner_of(*CASES[name], LARGE)
    plan = planner.apply(planner.first(), Move.WARPGROUP_MMA)
    first, _ = steps_of(plan)
    assert [each.kind for step in steps_of(plan) for each in step.launches] == ["product"] * 2
    rivals = [each.steps[0] for trial in planner.trials(plan) for each in trial.schedules]
    (gemm, rows), *_ = (each.parts for each in rivals if each.parts)
    assert first.fuses == (gemm.name, rows.name)
    assert len(planner.selector[gemm].kernel.region.writes) == 1  # as without the rewrite


def test_the_first_round_also_times_the_row_kernel():
    planner = Planner(planner_of(*CASES["one_plus"], LARGE).task, emulated().model_copy(update={"name": "H100"}))
    kinds = [[step.kind for step in each.steps] for each in Designs(planner).by_shape["main"]]
    assert kinds == [["product", "product"], ["product", "rows", "product"]]


@pytest.mark.parametrize(
    ("outputs", "reference", "dtype"),
    [
        (*CASES["gated"], "float16"),
        ("n[M,D] y[M,N]", f"{SUM}{RMS}n = h / rms * g\ny = n @ w.T", "bfloat16"),
        ("y[M,N]", f"h = r\n{RMS}y = (h / rms * g) @ w.T", "bfloat16"),
        ("y[M,N] z[D,K]", f"{SUM}{RMS}n = h / rms * g\ny, z = n @ w.T, n.T @ a", "bfloat16"),
    ],
    ids=["float16", "saved", "of an input", "summed over its rows"],
)
def test_what_keeps_its_norm_whole(outputs, reference, dtype):
    assert not planner_of(outputs, reference, LARGE, dtype).selector.program.weighted


def test_values_that_need_an_earlier_statistic_stay_in_the_row_kernel():
    before = "o = a @ u.T\nh = r + o / np.sqrt((o * o).mean(-1, keepdims=True))\n"
    planner = planner_of("y[M,N]", f"{before}{RMS}y = (h / rms * g) @ w.T", LARGE)
    assert [step.kind for step in steps_of(planner.first())] == ["product", "rows", "product"]


@pytest.mark.device
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("rotated", "bfloat16"),
        *(pytest.param(name, "bfloat16", marks=pytest.mark.exhaustive) for name in CASES if name != "rotated"),
        pytest.param("gated", "float32", marks=pytest.mark.exhaustive),
    ],
)
def test_it_meets_the_bound(name, dtype, tmp_path):
    device = local_device()
    if device.capability < 80:
        pytest.skip("needs sm_80")
    planner = planner_of(*CASES[name], SMALL, dtype)
    assert planner.selector.program.weighted
    fused = [options(planner, step, SMALL)[0] if step.parts else step for step in steps_of(planner.first())]
    assert_all_right(planner, [Schedule(steps=tuple(fused)), planner.first().other], device, tmp_path)


@pytest.mark.exhaustive
def test_it_builds_for_wgmma_with_no_spill():
    planner = planner_of(*CASES["gated"], LARGE)
    steps = steps_of(planner.apply(planner.first(), Move.WARPGROUP_MMA))
    assert sort_of(steps[0]) == (Engine.WGMMA, EpilogueSchedule.TMA_STORE)
    assert build_library(planner.task, source_of(planner, [Schedule(steps=steps)]), emulated()).built.notes == ()
