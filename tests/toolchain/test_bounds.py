"""The bounds against kernels simulated in NumPy, which is quick enough to try thousands of launches."""

import os
import random

import numpy as np
import pytest

from kforge_toolchain.check import shapes
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.check.explain import explain, locate
from kforge_toolchain.check.observe import evaluate, is_float
from kforge_toolchain.check.stages import varied_cases
from kforge_toolchain.task import load_task
from kforge_toolchain.task.draw import Data
from support import write_task

SOFTMAX = "e = np.exp(x - x.max(axis=1, keepdims=True))\ny = e / e.sum(axis=1, keepdims=True)"
PRODUCT = {"inputs": "{x: [R, C], w: {shape: [N, C], scale: 0.05}, b: [N]}", "shape": "{R: 64, C: 512, N: 48}"}
ROWS = {"inputs": "{x: [R, C], w: [C], dy: [R, C]}", "scalars": "{eps: 1e-6}"}
TASKS = {
    "softmax": (SOFTMAX, {}),
    "log_softmax": ("z = x - x.max(axis=1, keepdims=True)\ny = z - np.log(np.exp(z).sum(axis=1, keepdims=True))", {}),
    "layernorm": ("y = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + eps) * w + dy", ROWS),
    "rmsnorm_backward": (
        """
        r = 1 / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps)
        dx = r * (dy * w - x * r * r * (dy * w * x).mean(axis=1, keepdims=True))
        dw = (dy * x * r).sum(axis=0)
        """,
        {**ROWS, "outputs": "{dx: [R, C], dw: [C]}"},
    ),
    "gelu": ("z = x @ w.T + b\ny = 0.5 * z * (1 + erf(z / np.sqrt(2)))", {**PRODUCT, "outputs": "{y: [R, N]}"}),
    "recomputed_mask": (
        "z = x @ w.T + b\ny = (z > 0) * b\ndw = y.T @ x",
        {**PRODUCT, "outputs": "{y: [R, N], dw: [N, C]}"},
    ),
    "scalar_loss": ("y = ((x @ w.T + b) ** 2).mean()", {**PRODUCT, "outputs": "{y: []}"}),
    "cancels": ("y = (x - x.mean(axis=1, keepdims=True)).sum(axis=1)", {"outputs": "{y: [R]}"}),
    "argmax": ("y = (x @ w.T + b).argmax(axis=1)", {**PRODUCT, "outputs": "{y: {shape: [R], dtype: int32}}"}),
    "attention": (
        "s = np.where(np.arange(R)[:, None] >= np.arange(R), q @ k.T / np.sqrt(C), -np.inf)\n"
        "e = np.exp(s - s.max(axis=1, keepdims=True))\ny = e / e.sum(axis=1, keepdims=True) @ v",
        {"inputs": "{q: [R, C], k: [R, C], v: [R, C]}", "constraints": "[R <= 330]", "shape": "{R: 64, C: 64}"},
    ),
}


def eagerly(task):
    """Rounds every result to the task's type, as PyTorch does."""

    def observer(operation):
        result = operation()
        return np.asarray(result).astype(task.dtype.numpy).astype(np.float64) if is_float(result) else result

    return observer


def fused(task):
    """Keeps everything in float32, and takes the terms of each sum one by one."""

    def observer(operation):
        if operation.name == "matmul":
            a, b = (operand.astype(np.float32) for operand in operation.operands)
            result = np.zeros((a.shape[0], b.shape[1]), np.float32)
            for k in range(a.shape[1]):
                result += a[:, k, None] * b[k]
        elif operation.name == "sum" and "axis" in operation.options:
            axis = operation.options["axis"]
            result = (
                np.cumsum(operation.operands[0].astype(np.float32), axis).take([-1], axis).reshape(operation().shape)
            )
        else:
            result = operation()
        return np.asarray(result).astype(np.float32).astype(np.float64) if is_float(result) else result

    return observer


def launch(case, observer):
    task = case.setting.task
    outputs = evaluate(task, case.setting.sizes, case.inputs, np, observer)
    with np.errstate(all="ignore"):
        return {tensor.name: outputs[tensor.name].astype(tensor.dtype.numpy) for tensor in task.outputs}


def misses(case, outputs):
    found = ((tensor.name, case.judge(tensor, outputs[tensor.name])) for tensor in case.setting.task.outputs)
    return [explain(name, miss, 0xFF) for name, miss in found if miss]


def usual_case(folder, reference, **fields):
    task = load_task(write_task(folder, reference, **fields)).task
    return Case(Setting(task, folder, task.shapes["main"]), Data(seed=0))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", TASKS)
def test_right_kernels_are_accepted_at_every_shape_and_on_all_data(tmp_path, name, dtype):
    reference, fields = TASKS[name]
    task = load_task(write_task(tmp_path, reference, dtype=dtype, **fields)).task
    for seed in range(int(os.environ.get("KFORGE_TEST_SEEDS", "1"))):
        rng = random.Random(seed)
        small = shapes.small_shapes(task, rng, shapes.EMULATED_WORK)
        cases = [Case(Setting(task, tmp_path, sizes), Data(rng.getrandbits(32))) for sizes in small]
        cases += varied_cases(Setting(task, tmp_path, shapes.ragged_shape(task, rng, shapes.EMULATED_WORK)), rng)
        for case in cases:
            for kernel in (fused, eagerly):
                found = misses(case, launch(case, kernel(task)))
                assert not found, (seed, kernel.__name__, str(case.setting), case.data.name)


def test_a_right_bfloat16_gradient_passes_where_allclose_fails(tmp_path):
    fields = {"inputs": "{dy: [B, O], w: [O, H], x: [B, I]}", "outputs": "{dw: [H, I]}", "dtype": "bfloat16"}
    case = usual_case(tmp_path, "dw = (dy @ w).T @ x", shape="{B: 2048, O: 16, H: 64, I: 64}", **fields)
    outputs = launch(case, eagerly(case.setting.task))
    truth = evaluate(case.setting.task, case.setting.sizes, case.inputs, np)["dw"]
    assert not np.allclose(outputs["dw"].astype(np.float64), truth, rtol=1e-2, atol=1e-2)
    assert not misses(case, outputs)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", ["zeros", "constant", "one element", "one NaN", "2% too large"])
def test_tiny_outputs_are_held_to_their_own_size(tmp_path, dtype, fault):
    case = usual_case(tmp_path, SOFTMAX, shape="{R: 64, C: 16384}", dtype=dtype)
    y = launch(case, fused(case.setting.task))["y"]
    assert not misses(case, {"y": y})
    if fault == "2% too large":
        y = (y.astype(np.float32) * 1.025).astype(y.dtype)
    else:
        place = (31, 777) if fault.startswith("one") else ...
        y[place] = {"zeros": 0, "constant": 1 / 16384, "one element": 2e-4, "one NaN": np.nan}[fault]
    assert misses(case, {"y": y})


def in_tf32(operation):
    cut = operation.on(lambda x: (x.astype(np.float32).view(np.uint32) & 0xFFFFE000).view(np.float32))
    return cut.astype(np.float64) if operation.name == "matmul" else operation()


@pytest.mark.parametrize(
    ("fields", "accepted"), [({}, False), ({"allow": "[tf32]"}, True), ({"tolerance": 2e-3}, True)]
)
def test_tf32_products_need_the_tasks_leave(tmp_path, fields, accepted):
    case = usual_case(tmp_path, "y = x @ w.T + b", outputs="{y: [R, N]}", **PRODUCT, **fields)
    assert (not misses(case, launch(case, in_tf32))) == accepted


def test_a_true_minus_infinity_must_be_met(tmp_path):
    case = usual_case(tmp_path, "y = np.log(np.maximum(x, 0))")
    y = launch(case, fused(case.setting.task))["y"]
    assert np.isinf(y).any()
    assert not misses(case, {"y": y})
    assert misses(case, {"y": np.where(np.isinf(y), np.float32(0), y)})
    assert misses(case, {"y": np.where(np.isinf(y), -y, y)})


def test_either_of_two_tied_maxima_is_accepted_and_no_other(tmp_path):
    fields = {"inputs": "{x: {shape: [R, C], from: 'np.round(x)'}}", "outputs": "{y: {shape: [R], dtype: int32}}"}
    case = usual_case(tmp_path, "y = x.argmax(axis=1)", shape="{R: 200, C: 300}", **fields)
    x = case.inputs["x"]
    first, last = x.argmax(axis=1).astype(np.int32), (299 - x[:, ::-1].argmax(axis=1)).astype(np.int32)
    middle = np.array([np.flatnonzero(row == row.max())[(row == row.max()).sum() // 2] for row in x], np.int32)
    assert (first != last).any()
    assert not any(misses(case, {"y": answer}) for answer in (first, last, middle))
    first[7] = x[7].argmin()
    assert misses(case, {"y": first})


def test_near_ties_give_no_room_to_a_kernel_without_the_mask(tmp_path):
    case = usual_case(tmp_path, "y = (x @ w.T + b > 0) * b", outputs="{y: [R, N]}", dtype="bfloat16", **PRODUCT)
    assert misses(case, {"y": np.broadcast_to(case.inputs["b"], (64, 48))})


def test_stress_data_keeps_a_float16_product_in_range(tmp_path):
    task = load_task(write_task(tmp_path, "y = x @ x.T", outputs="{y: [R, R]}", dtype="float16")).task
    cases = list(varied_cases(Setting(task, tmp_path, {"R": 8, "C": 512}), random.Random(0)))
    assert any(case.data.gain > 1 for case in cases)
    assert all(np.isfinite(launch(case, fused(task))["y"]).all() for case in cases)


@pytest.mark.parametrize(
    ("place", "words"),
    [
        (np.s_[:, -5:], "the last 5 columns of every row"),
        (np.s_[0, :], "every column of the first row"),
        (np.s_[3:6, 7], "column 7 of rows 3 to 5"),
        (np.s_[:, 3::4], "one column in 4, from 3 to 19 of every row"),
    ],
)
def test_a_rejection_says_where_the_bad_elements_lie(place, words):
    bad = np.zeros((10, 20), bool)
    bad[place] = True
    assert locate(bad) == words
