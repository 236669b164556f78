"""Reductions along the rows of a GEMM's result, in its epilogue."""

import numpy as np
import pytest

from codegen.choices import assert_all_right, options
from codegen.emulate import DEVICE, run
from codegen.losses import loss, small_chunks
from codegen.test_compile import compile_quietly
from ir.evaluate import draw, truth
from ir.references import make_task
from kforge.codegen import Move, Planner, Schedule
from kforge.compiler.kernels.statistics.kernel import GemmWithStatistics
from kforge.compiler.schedule import workspace
from kforge_toolchain.pools.local import local_device

HOPPER = DEVICE.model_copy(update={"name": "H100"})
SIZES, WIDE = {"B": 2, "T": 37, "K": 24, "V": 531}, {"B": 8, "T": 1024, "K": 768, "V": 50257}
LSE = (
    "top = z.max(-1)\nshift = np.where(np.isinf(top), 0, top)\ny = shift + np.log(np.exp(z - shift[..., None]).sum(-1))"
)
CASES = {
    "logsumexp": ("y[B,T]", LSE),
    "folds": ("y[B,T]", "y = np.tanh(z).sum(-1) / V + z.max(-1) * z.min(-1) + (1 + z / 512).prod(-1)"),
    "layer norm's statistics": ("m[B,T]:float32 r[B,T]:float32", "m = z.mean(-1)\nr = 1 / np.sqrt(z.var(-1) + 1e-5)"),
    "masked": ("y[B,T]", "y = np.where(np.arange(V) <= 9 * np.arange(T)[:, None], z, -9).max(-1) + z[..., 0]"),
}


def task_of(outputs, rest, dtype="bfloat16", sizes=SIZES):
    return make_task("x[B,T,K] w[V,K] b[V]", outputs, f"z = x @ w.T / 4 + b\n{rest}", dtype, {"main": sizes})


def residual_norm(dtype="bfloat16", sizes=SIZES | {"V": 200}):
    reference = "h = h + x @ w.T / 4\nr = 1 / np.sqrt((h * h).mean(-1) + 1e-5)"
    return make_task("x[B,T,K] w[V,K] h[B,T,V]", "h[B,T,V] r[B,T]:float32", reference, dtype, {"main": sizes})


def fused(planner):
    """The first plan's schedule with each tile that the fused kernel has, however the cost model ranks them."""
    ((shape, sizes),) = planner.task.shapes.items()
    steps = planner.first().shapes[shape].steps
    (own,) = (step for step in steps if isinstance(planner.selector[step].kernel, GemmWithStatistics))
    rivals = {each.config.tiling: each for each in options(planner, own, sizes) if can_run(each, planner.device)}
    return [Schedule(steps=tuple(each if step is own else step for step in steps)) for each in rivals.values()]


def can_run(step, device):
    return device.is_gpu or Move.WARPGROUP_MMA not in step.config.moves


def assert_right(task, folder, most=None):
    planner = Planner(task, local_device())
    assert_all_right(planner, fused(planner)[:most], planner.device, folder)


@pytest.mark.device
@small_chunks()
def test_a_loss_with_every_variant(tmp_path):
    assert_right(loss("bias", "cap", "shift", "smoothing", "weights", "z_loss", sizes=SIZES), tmp_path, most=1)


@pytest.mark.exhaustive
@pytest.mark.device
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", CASES)
def test_every_tile(name, dtype, tmp_path):
    assert_right(task_of(*CASES[name], dtype), tmp_path)


@pytest.mark.exhaustive
@pytest.mark.device
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_result_that_is_stored_too_and_in_place(dtype, tmp_path):
    assert_right(residual_norm(dtype), tmp_path)


def test_infinities_and_nan_give_what_numpy_gives():
    softmax = "\np = 1 / np.exp(z - top[..., None]).sum(-1)\nv = z.var(-1)"
    task = task_of("y[B,T]:float32 p[B,T]:float32 v[B,T]:float32", LSE + softmax, "float16", SIZES | {"V": 70})
    planner, sizes, calls = Planner(task, DEVICE), task.shapes["main"], []
    for places, value in [(69, np.inf), (3, np.nan), (slice(None), -np.inf), (slice(65), -np.inf), (slice(None), -300)]:
        calls.append((sizes, inputs := draw(task, sizes)))
        inputs["b"][places] = value
    text = planner.render(planner.plan({"main": fused(planner)[0]}))
    for (_, inputs), outputs in zip(calls, run(task, text, calls), strict=True):
        with np.errstate(all="ignore"):
            expected = truth(task, sizes, inputs)
        for name, values in outputs.items():
            np.testing.assert_allclose(values, expected[name], rtol=2e-4, err_msg=name)


@pytest.mark.parametrize(
    "task",
    [loss(sizes=WIDE), loss("bias", "z_loss", "shift", sizes=WIDE | {"T": 1025}), task_of("y[B,T]", LSE, sizes=WIDE)],
)
def test_no_logits_are_stored(task):
    planner = Planner(task, HOPPER)
    schedule = planner.apply(planner.first(), Move.WARPGROUP_MMA).shapes["main"]
    assert workspace.bytes_taken(planner.selector, schedule, WIDE) < 16 << 20  # of 785 MiB
    (step,) = (each for each in schedule.steps if each.fuses)
    assert Move.WARPGROUP_MMA in step.config.moves
    assert "p.V % 8" not in planner.render(planner.plan({"main": schedule}))


def test_weights_with_odd_rows_are_padded_for_tma():
    planner = Planner(make_task("x[B,T,K] w[K,V]", "y[B,T]", f"z = x @ w\n{LSE}", "bfloat16", {"main": WIDE}), HOPPER)
    plan = planner.apply(planner.first(), Move.WARPGROUP_MMA)
    (step,) = plan.shapes["main"].steps
    assert step.config.padded
    assert "p.V % 8" not in planner.render(plan)


@pytest.mark.parametrize(
    ("outputs", "rest"),
    [
        ("y[B,T,V]", "y = z - z.max(-1, keepdims=True)"),
        ("y[B,T]", "y = np.abs(z - z.mean(-1, keepdims=True)).sum(-1)"),
        ("y[B,T]", "y = (z - z.mean(-1, keepdims=True)).max(-1)"),
        ("y[B,T]", "y = (z * (z - z.mean(-1, keepdims=True))).sum(-1)"),
    ],
)
def test_what_needs_whole_rows_is_not_offered(outputs, rest):
    assert Planner(task_of(outputs, rest), DEVICE).selector.rankings(GemmWithStatistics) == []


@pytest.mark.exhaustive
def test_it_builds_beside_a_tma_store(tmp_path):
    task = residual_norm(sizes=WIDE | {"V": 2048})
    assert compile_quietly(task, "sm_90a", tmp_path, only="main") == (0, "")
    assert all(each in (tmp_path / "kernel.cu").read_text() for each in ("WithStatistics", "kforge::Staged"))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_it_builds_without_spills(arch, tmp_path):
    assert compile_quietly(loss("bias", sizes=WIDE), arch, tmp_path, only="main") == (0, "")
    assert "WithStatistics" in (tmp_path / "kernel.cu").read_text()
