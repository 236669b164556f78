"""One TF32 product for a float32 GEMM, where the task allows it."""

import numpy as np
import pytest

from codegen.choices import assert_all_right, with_config
from codegen.emulate import run
from codegen.test_compile import compile_quietly
from ir.references import make_task
from kforge.codegen import Move, Plan, Planner, Schedule
from kforge.compiler.kernels.gemm.config import Engine
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device

LARGE = {"M": 4096, "N": 4096, "K": 4096}
BACKWARD = "dy[M,N] x[M,K] w[N,K]", "dx[M,K] dw[N,K] db[N]", "dx, dw, db = dy @ w, dy.T @ x, dy.sum(0)"
FORWARD = "x[M,K] w[N,K]", "y[M,N]", "y = x @ w.T"


def task_of(parts, *shapes, **fields):
    task = make_task(*parts, shapes={f"s{at}": sizes for at, sizes in enumerate(shapes)})
    return task.model_copy(update={"allow": ("tf32",)} | fields)


@pytest.mark.parametrize(
    ("allow", "arch", "engine"),
    [(("tf32",), "sm_86", Engine.TF32), ((), "sm_80", Engine.TF32X3), (("tf32",), "sm_75", Engine.FMA)],
)
def test_it_needs_the_tasks_word_and_sm_80(allow, arch, engine):
    plan = Planner(task_of(FORWARD, LARGE, allow=allow), emulated(arch)).first()
    assert {step.config.engine for each in (plan.shapes["s0"], plan.other) for step in each.steps} == {engine}


def test_a_sum_that_may_be_long_is_not_left_to_the_tensor_cores():
    planner = Planner(task_of(BACKWARD, LARGE, dynamic=("M",)), emulated())
    plan = planner.first()
    assert [step.config.rounded for step in plan.shapes["s0"].steps[:2] + plan.other.steps[:2]] == [0, 0, 1, 1]
    assert "M <= 65536" in planner.render(plan)
    free = Planner(task_of(FORWARD, LARGE | {"K": 8192}), emulated())  # as the largest size is
    assert "K <= 65536" in free.render(free.first())
    long = Planner(task_of(BACKWARD, LARGE | {"M": 1 << 20}), emulated()).first()
    assert [step.config.rounded for step in long.shapes["s0"].steps[:2]] == [False, True]


@pytest.mark.device
def test_both_forms_meet_the_bound(tmp_path):
    device = local_device()
    if device.capability < 80:
        pytest.skip("needs sm_80")
    planner = Planner(task_of(BACKWARD, {"M": 136, "N": 136, "K": 72}, {"M": 67, "N": 19, "K": 130}), emulated("sm_80"))
    dx, dw = planner.apply(planner.first(), Move.FUSE_REDUCTIONS).shapes["s0"].steps
    steps = with_config(dx, tile=(64, 64, 32), rounded=True), with_config(dw, tile=(128, 128, 32), stages=2, splits=2)
    assert_all_right(planner, [Schedule(steps=steps)], device, tmp_path)


def test_it_rounds_to_nearest_and_keeps_every_nan():
    sizes = {"M": 4, "N": 1, "K": 1}
    task = task_of(FORWARD, sizes)
    planner, nan = Planner(task, emulated()), np.uint32(0x7FFFFFFF).view(np.float32)
    x = np.array([[1 + 0.75 * 2**-10], [1 + 0.25 * 2**-10], [np.inf], [0]], np.float32)
    x[3] = nan
    text = planner.render(Plan(shapes={}, other=planner.first().other))
    (outputs,) = run(task, text, [(sizes, {"x": x, "w": np.ones((1, 1), np.float32)})])
    np.testing.assert_array_equal(outputs["y"][:, 0], [1 + 2**-10, 1, np.inf, np.nan])


@pytest.mark.parametrize("arch", ["sm_80", pytest.param("sm_90a", marks=pytest.mark.exhaustive)])
def test_it_builds_without_spills(arch, tmp_path):
    assert compile_quietly(task_of(BACKWARD, LARGE), arch, tmp_path, only="s0") == (0, "")
