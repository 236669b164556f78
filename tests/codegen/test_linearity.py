"""Factors that move across a GEMM, sums of GEMMs that are brought together, and operands that are rounded for one."""

import numpy as np
import pytest

from codegen.choices import assert_all_right
from codegen.emulate import DEVICE, run
from ir.evaluate import truth
from ir.references import make_task
from kforge.codegen import Plan, Planner
from kforge.compiler.frontend.passes import split_pair
from kforge.compiler.kernels.gemm.config import Engine
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.task.backward import Backward

LARGE, SMALL = {"M": 4096, "K": 2048, "N": 2048, "R": 16}, {"M": 70, "K": 72, "N": 37, "R": 8}

# Inputs, outputs, reference, type, and the kinds of the kernels.
CASES = {
    "adapter": (
        "x[M,K] w[N,K] a[R,K] b[N,R] bias[N]",
        "y[M,N] h[M,R]",
        "h = x @ a.T\ny = np.tanh(x @ w.T + bias + (h @ b.T) * 0.5)",
        "float16",
        "product product",
    ),
    "adapter_backward": (
        "x[M,K] w[N,K] a[R,K] b[N,R] h[M,R] dy[M,N]",
        "dx[M,K] da[R,K] db[N,R]",
        "g = scale * dy\ndh = g @ b\ndx, da, db = dh @ a + dy @ w, dh.T @ x, g.T @ h",
        "bfloat16",
        "product product product product",
    ),
    "adapter_turned_and_gated": (
        "x[M,K] w[N,K] a[K,R] b[R,N] gate[M]:float32",
        "y[M,N]",
        "y = x @ w.T + gate[:, None] * (x @ a @ b)",
        "bfloat16",
        "product pointwise product",
    ),
    "sum_into_a_norm": (
        "r[M,N]:float32 a[M,K] b[M,K] u[K,N] v[K,N]",
        "y[M,N]",
        "t = r + a @ u + b @ v\ny = t - t.mean(1, keepdims=True)",
        "bfloat16",
        "product rows",
    ),
    "norm_before": (
        "x[M,K] w[N,K] g[N]",
        "y[M,N]",
        "y = (x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)) @ (-w * g[:, None]).T",
        "float16",
        "rows product",
    ),
    "float32_output_as_operand": (
        "x[M,K]:float32 z[M,K] w[N,K]",
        "s[M,K]:float32 y[M,N]",
        "s = x + z\ny = s @ w.T",
        "bfloat16",
        "pointwise product",
    ),
}


def task_of(inputs, outputs, reference, dtype, *shapes):
    scalars = {"scale": 0.3} if "scale" in reference else None
    return make_task(inputs, outputs, reference, dtype, {f"s{at}": x for at, x in enumerate(shapes)}, scalars)


def launches(task):
    (schedule,) = Planner(task, DEVICE).first().shapes.values()
    return [each for step in schedule.steps for each in step.launches]


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_that_are_left(name):
    *parts, kinds = CASES[name]
    steps = launches(task_of(*parts, LARGE))
    assert sorted(step.kind for step in steps) == sorted(kinds.split())
    assert {step.config.engine for step in steps if step.kind == "product"} == {Engine.MMA}


@pytest.mark.device
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("adapter", "norm_before") else pytest.mark.exhaustive) for x in CASES]
)
def test_they_meet_the_bound(name, tmp_path):
    planner = Planner(task_of(*CASES[name][:-1], SMALL), DEVICE)
    plan = planner.first()
    assert_all_right(planner, [plan.shapes["s0"], plan.other], local_device(), tmp_path)


@pytest.mark.parametrize(
    ("reference", "dtype", "count"),
    [
        ("y = (x * g) @ w.T", "bfloat16", 2),
        ("y = (np.tanh(x) * 2) @ w.T", "bfloat16", 2),
        ("y = x @ w.T + 1000.0 * (x @ a.T @ b.T)", "float16", 3),
        ("y = x @ w.T + scale * (x @ a.T @ b.T)", "float16", 3),
        ("y = x @ w.T + 1000.0 * (x @ a.T @ b.T)", "bfloat16", 2),
    ],
    ids=["along K", "computed anyway", "past float16", "any in float16", "within bfloat16"],
)
def test_which_factors_stay(reference, dtype, count):
    assert len(launches(task_of("x[M,K] w[N,K] a[R,K] b[N,R] g[K]", "y[M,N]", reference, dtype, LARGE))) == count


def test_a_result_is_rounded_only_after_its_factor():
    """Without the factor it would overflow float16."""
    task = task_of("x[M,K] w[N,K]", "y[M,N]", "y = ((x / 512) @ w.T)[::-1]", "float16", SMALL)
    planner, inputs = Planner(task, DEVICE), {"x": np.full((70, 72), 512, "f2"), "w": np.full((37, 72), 4, "f2")}
    (outputs,) = run(task, planner.render(Plan(shapes={}, other=planner.first().other)), [(SMALL, inputs)])
    assert (outputs["y"] == 4 * 72).all()


@pytest.mark.parametrize(("dtype", "engine"), [("bfloat16", Engine.MMA), ("float32", Engine.TF32X3)])
def test_a_float32_gradient_is_rounded_only_for_16_bit_gemms(dtype, engine, tmp_path):
    pair = task_of("r[M,N]:float32 x[M,K] w[N,K]", "y[M,N]:float32", "y = r + x @ w.T", dtype, LARGE)
    backward = split_pair(pair.model_copy(update={"backward": Backward(gradients=("r", "x", "w"))}), tmp_path).backward
    assert ("astype" in backward.reference) == (dtype == "bfloat16")
    assert [step.config.engine for step in launches(backward) if step.kind == "product"] == [engine] * 2


def test_a_factor_that_is_a_sum_comes_before_its_gemm():
    steps = launches(task_of("x[M,K] w[N,K]", "y[M,N]", "y = (x / np.abs(x).max()) @ w.T", "bfloat16", LARGE))
    assert steps[-1].kind == "product"
    assert "pointwise" not in [step.kind for step in steps]


@pytest.mark.parametrize(
    "reference",
    [
        "t = (x / 512) @ w.T\ny = t * ((x / t.max()) @ w.T / 512)",
        pytest.param("t = r + z @ w.T + z @ v.T\ny = t / t.max(1, keepdims=True)", marks=pytest.mark.exhaustive),
        pytest.param("y = z @ w.T + 2.0 * (z @ a.T @ b.T)", marks=pytest.mark.exhaustive),
    ],
    ids=["a GEMM without its factors", "a sum without its other terms", "an operand with a factor"],
)
def test_no_value_that_a_rewrite_makes_overflows_float16(reference):
    task = task_of("x[M,K] z[M,K] w[N,K] v[N,K] a[R,K] b[N,R] r[M,N]", "y[M,N]", reference, "float16", SMALL)
    values = {"x": 512, "z": 128, "w": 4, "v": 4, "a": 4, "b": 2**-10, "r": -60000}
    inputs = {each.name: np.full(each.extent(SMALL), values[each.name], "f2") for each in task.inputs}
    planner = Planner(task, DEVICE)
    (outputs,) = run(task, planner.render(Plan(shapes={}, other=planner.first().other)), [(SMALL, inputs)])
    np.testing.assert_allclose(outputs["y"], truth(task, SMALL, inputs)["y"], rtol=5e-3)
