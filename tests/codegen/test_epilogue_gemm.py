"""A narrow GEMM in the epilogue of the one before it: where it is planned, and that its kernels meet the bound."""

import random

import pytest

from codegen.choices import assert_all_right
from ir.references import make_task
from kforge.codegen import Move, Planner, Schedule
from kforge.compiler.kernels.b2b_gemm.in_epilogue import EpilogueGemm
from kforge_toolchain.device import emulated
from support import hopper

# Inputs, outputs, reference, type.
CASES = {
    "classifier": (
        "x[M,K] u[N,K] a[N] v[L,N] b[L]",
        "h[M,N] y[M,L]",
        "h = np.maximum(x @ u.T + a, 0)\ny = h @ v.T + b",
        "bfloat16",
    ),
    # Past the result's last column, its epilogue divides zero by zero.
    "second result": (
        "x[M,K] u[K,N] a[N] r[M,N] v[N,L] s[M,L]",
        "z[M,N] y[M,L]",
        "z = x @ u\ny = (np.tanh(z + r) * a / np.abs(a)) @ v + s",
        "float16",
    ),
}
LARGE = (8192, 256, 784, 10)


def planner_of(case, shapes, device):
    return Planner(make_task(*case, {str(each): dict(zip("MNKL", each, strict=True)) for each in shapes}), device)


def fused(planner):
    plan = planner.apply(planner.first(), Move.WARPGROUP_MMA) or planner.first()
    return planner.apply(plan, Move.FUSE_PRODUCTS) or plan


def second_gemms(planner):
    (schedule,) = fused(planner).shapes.values()
    return [step for step in schedule.steps if isinstance(planner.selector[step].kernel, EpilogueGemm)]


@pytest.mark.parametrize("name", CASES)
def test_both_gemms_are_one_step(name):
    (step,) = second_gemms(planner_of(CASES[name], [LARGE], emulated()))
    assert len(step.fuses) == 2
    assert step.config.tile.n == 256


@pytest.mark.parametrize(
    "shape",
    [(8192, 264, 784, 10), (8192, 256, 784, 33), (8192, 250, 784, 10), (64, 256, 65536, 10)],
    ids=["wide first", "wide second", "ragged first", "few rows"],
)
def test_sizes_that_do_not_fit(shape):
    assert not second_gemms(planner_of(CASES["classifier"], [shape], emulated()))


@pytest.mark.parametrize(
    ("output", "second"),
    [("y[N,L]", "h.T @ s"), ("y[M,L]", "h @ v.T + h[:, :1]"), ("y[L,M]", "v @ h.T")],
    ids=["over the rows", "read again", "on the right"],
)
def test_what_does_not_follow_by_rows(output, second):
    case = ("x[M,K] u[N,K] v[L,N] s[M,L]", output, f"h = np.tanh(x @ u.T)\ny = {second}", "float16")
    assert not second_gemms(planner_of(case, [LARGE], emulated()))


def test_other_sizes_of_the_largest_dimension_must_still_fit():
    planner = planner_of(CASES["classifier"], [(192, 256, 128, 10)], emulated())
    (ranking,) = planner.selector.rankings(EpilogueGemm)
    ((shape, sizes),) = planner.task.shapes.items()
    plan = planner.first().model_copy(update={"shapes": {shape: Schedule(steps=(ranking.first(sizes),))}})
    assert "if (p.M == 192 && p.K == 128 && p.L == 10 && p.N % 8 == 0 && p.N <= 256)" in planner.render(plan)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_its_kernels_meet_the_bound(name, tmp_path):
    device = hopper()
    planner = planner_of(CASES[name], [(40001, 184, 392, 31), (333, 136, 64, 1), (1000, 192, 8, 16)], device)
    (ranking,) = planner.selector.rankings(EpilogueGemm)
    steps = list(map(ranking.step, ranking.kernel.configs(next(iter(planner.task.shapes.values())))))
    schedules = [Schedule(steps=(step,), chained=True) for step in random.Random(0).sample(steps, min(len(steps), 6))]
    assert_all_right(planner, schedules, device, tmp_path)
