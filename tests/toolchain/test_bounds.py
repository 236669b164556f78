"""The bounds against kernels simulated in NumPy, which is quick enough to try thousands of launches."""

import functools
import os
import random

import numpy as np
import pytest

from kforge_toolchain.check import shapes
from kforge_toolchain.check.bounds import Bound
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.check.explain import locate
from kforge_toolchain.check.observe import evaluate
from kforge_toolchain.check.rounding import Rounding
from kforge_toolchain.check.variety import varied_cases
from kforge_toolchain.task import DType, load_task
from kforge_toolchain.task.draw import Data
from simulated import PRODUCT, SOFTMAX, TASKS, eagerly, fused, launch, misses
from support import write_task


def usual_case(folder, reference, **fields):
    task = load_task(write_task(folder, reference, **{"shape": "{R: 128, C: 512}"} | fields)).task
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
def test_tiny_outputs_are_held_to_their_own_size(tmp_path, dtype):
    case = usual_case(tmp_path, SOFTMAX, shape="{R: 64, C: 16384}", dtype=dtype)
    y = launch(case, fused(case.setting.task))["y"]
    assert not misses(case, {"y": y})
    assert misses(case, {"y": (y.astype(np.float32) * 1.025).astype(y.dtype)})
    for place, value in [(..., 0), (..., 1 / 16384), ((31, 777), 2e-4), ((31, 777), np.nan)]:
        wrong = y.copy()
        wrong[place] = value
        assert misses(case, {"y": wrong}), (place, value)


def in_tf32(operation):
    cut = operation.on(lambda x: (x.astype(np.float32).view(np.uint32) & 0xFFFFE000).view(np.float32))
    return cut.astype(np.float64) if operation.name == "matmul" else operation()


@pytest.mark.parametrize(
    ("fields", "accepted"), [({}, False), ({"allow": "[tf32]"}, True), ({"tolerance": 2e-3}, True)]
)
def test_tf32_products_need_the_tasks_leave(tmp_path, fields, accepted):
    case = usual_case(tmp_path, "y = x @ w.T + b", outputs="{y: [R, N]}", **PRODUCT, **fields)
    assert (not misses(case, launch(case, in_tf32))) == accepted


@pytest.mark.parametrize("step", ["y += x[:, c]", "y = y + x[:, c]"])
def test_a_sum_in_a_python_loop_is_kept_in_float32_too(tmp_path, step):
    reference = f"y = np.zeros(R)\nfor c in range(C):\n  {step}"
    case = usual_case(tmp_path, reference, outputs="{y: [R]}", dtype="bfloat16")
    x = case.inputs["x"]
    assert not misses(case, {"y": x.astype(np.float32).sum(axis=1).astype(x.dtype)})
    assert misses(case, {"y": functools.reduce(np.add, x.T)})


def test_a_state_that_a_loop_also_reads_may_be_rounded_at_each_step(tmp_path):
    reference = "y = np.zeros(R)\nfor c in range(C):\n  y = y + (x[:, c] + np.tanh(y) / 999)"
    case = usual_case(tmp_path, reference, outputs="{y: [R]}", dtype="bfloat16")
    assert not misses(case, launch(case, eagerly(case.setting.task)))


def test_a_true_minus_infinity_must_be_met(tmp_path):
    case = usual_case(tmp_path, "y = np.log(np.maximum(x, 0))")
    y = launch(case, fused(case.setting.task))["y"]
    assert np.isinf(y).any()
    assert not misses(case, {"y": y})
    assert misses(case, {"y": np.where(np.isinf(y), np.float32(0), y)})
    assert misses(case, {"y": np.where(np.isinf(y), -y, y)})


@pytest.mark.parametrize(
    ("truth", "value", "accepted"),
    [
        (65540, np.inf, True),
        (65540, 65472, True),
        (65490, np.inf, True),
        (65540, 64000, False),
        (64000, np.inf, False),
        (1e6, 65472, False),
        (np.inf, 65472, False),
        (65540, -np.inf, False),
        (65540, np.nan, False),
    ],
)
@pytest.mark.parametrize("neighbour", [60000, np.inf])
def test_at_the_end_of_float16_a_value_may_be_off_by_its_bound_and_no_more(truth, value, accepted, neighbour):
    others = [neighbour, *[60000.0] * 30]
    bound = Bound(np.array([truth, *others]), DType.FLOAT16, 0, np)
    assert (bound.miss(np.array([value, *others], np.float16)) is None) == accepted


def test_an_infinity_far_from_the_end_fails_even_where_only_the_norm_counts():
    truth = np.array([1e5, 1.0, *[10000.0] * 10000])
    bound = Bound(truth, DType.FLOAT16, 0, np)
    bound.add_rounded(truth * 1.05)
    assert not bound.miss(np.array([np.inf, 1.0, *truth[2:]], np.float16), lenient=True)
    assert bound.miss(np.array([np.inf, np.inf, *truth[2:]], np.float16), lenient=True)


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


def test_positions_keep_float32_precision_in_a_16_bit_task(tmp_path):
    reference = "y = x * np.cos(np.arange(R)[:, None] * np.exp(-np.log(1e4) * np.arange(C) / C))"
    case = usual_case(tmp_path, reference, shape="{R: 4096, C: 16}", dtype="bfloat16")
    x, speeds = case.inputs["x"], np.exp(-np.log(1e4) * np.arange(16) / 16).astype(np.float32)

    def turned(positions):
        return {"y": x * np.cos(positions.astype(np.float32)[:, None] * speeds).astype(x.dtype)}

    assert not misses(case, turned(np.arange(4096)))
    assert misses(case, turned(np.arange(4096).astype(x.dtype)))


def test_float32_weights_keep_their_precision_in_a_16_bit_task(tmp_path):
    fields = {"inputs": "{g: [R, C], p: {shape: [R, C], dtype: float32}}", "scalars": "{rate: 1e-3, decay: 0.1}"}
    outputs = "{y: {shape: [R, C], dtype: float32}}"
    case = usual_case(tmp_path, "y = p - rate * g - rate * decay * p", outputs=outputs, dtype="bfloat16", **fields)
    g, p = case.inputs["g"], case.inputs["p"]
    assert not misses(case, {"y": p - (g * 1e-3).astype(g.dtype).astype(np.float32) - 1e-4 * p})
    assert misses(case, {"y": p - g.astype(np.float32) * 1e-3})


def test_arithmetic_on_scalars_may_be_done_in_float32(tmp_path):
    case = usual_case(tmp_path, "y = x / (1 - beta**3)", scalars="{beta: 0.9999}")
    assert not misses(case, {"y": case.inputs["x"] / (1 - np.float32(0.9999) ** np.float32(3))})


def test_another_stable_formula_is_accepted_on_large_data(tmp_path):
    task = load_task(write_task(tmp_path, SOFTMAX)).task
    case = Case(Setting(task, tmp_path, {"R": 64, "C": 64}), Data(0, gain=64, shift=-6))
    x = case.inputs["x"]
    assert not misses(case, {"y": np.exp(x - np.logaddexp.reduce(x, axis=1, keepdims=True))})


def test_arithmetic_on_indices_widens_no_bound(tmp_path):
    reference = "y = x[:, np.floor(np.arange(2 * C) * 0.5).astype(int)]"
    case = usual_case(tmp_path, reference, outputs="{y: [R, 2*C]}", dtype="bfloat16")
    y = np.repeat(case.inputs["x"], 2, axis=1)
    assert not misses(case, {"y": y})
    assert misses(case, {"y": np.roll(y, 1, axis=1)})


def test_a_cast_to_integers_may_go_either_way_at_a_near_tie(tmp_path):
    reference = "y = (x / (abs(x).max(axis=1, keepdims=True) / 127)).astype(np.int8)"
    case = usual_case(tmp_path, reference, outputs="{y: {shape: [R, C], dtype: int8}}", shape="{R: 64, C: 64}")
    x = case.inputs["x"]
    scaled = x * (127 / abs(x).max(axis=1, keepdims=True))
    assert not misses(case, {"y": scaled.astype(np.int8)})
    assert misses(case, {"y": np.rint(scaled).astype(np.int8)})


def test_a_float32_intermediate_may_be_rounded_for_a_product(tmp_path):
    """Where tanh is steep, that rounding is all that shows."""
    fields = {"inputs": "{x: [R, C], b: {shape: [C], dtype: float32}, w: [C, C]}", "outputs": "{y: [C]}"}
    reference = "y = np.tanh((x + b) @ w).sum(axis=0)"
    case = usual_case(tmp_path, reference, shape="{R: 2, C: 1500}", dtype="bfloat16", **fields)
    x, b, w = (case.inputs[name] for name in "xbw")
    rounded = (x.astype(np.float32) + b).astype(x.dtype).astype(np.float32)
    assert not misses(case, {"y": np.tanh(rounded @ w.astype(np.float32)).sum(axis=0).astype(x.dtype)})
    assert misses(case, {"y": np.tanh(rounded[:, 1:] @ w[1:].astype(np.float32)).sum(axis=0).astype(x.dtype)})


def test_the_rounding_of_a_float32_operand_is_shared_by_a_row_of_the_product(tmp_path):
    """Both weights have one sign, so the second product adds up what that error has done to each column."""
    ones = "{shape: %s, from: '1 + 0.01 * %s'}"
    inputs = f"{{x: {{shape: [R, C], dtype: float32}}, w: {ones % ('[C, N]', 'w')}, v: {ones % ('[N, 2]', 'v')}}}"
    fields = {"inputs": inputs, "outputs": "{y: [R, 2]}", "shape": "{R: 256, C: 64, N: 512}"}
    case = usual_case(tmp_path, "y = (x * 1.1) @ w @ v", dtype="bfloat16", **fields)
    x, w, v = (case.inputs[name] for name in "xwv")

    def product(left, right):
        return (left.astype(w.dtype).astype(np.float32) @ right.astype(np.float32)).astype(w.dtype)

    assert not misses(case, {"y": product(product(x * np.float32(1.1), w), v)})
    assert misses(case, {"y": product(product(x * np.float32(1.12), w), v)})


def test_the_equal_gradients_of_labels_round_alike(tmp_path):
    """Weights of one sign add that one error up over all rows."""
    inputs = "{x: [R, C], w: [C, N], t: {shape: [R], dtype: int32, range: [0, C]}, dy: {shape: [], dtype: float32}}"
    reference = """
        e = np.exp(x - x.max(axis=1, keepdims=True))
        d = (e / e.sum(axis=1, keepdims=True) - (np.arange(C) == t[:, None])) * (dy / R)
        y = (d @ w).sum(axis=0)
    """
    fields = {"outputs": "{y: {shape: [N], dtype: float32}}", "shape": "{R: 1500, C: 40, N: 30}", "dtype": "bfloat16"}
    task = load_task(write_task(tmp_path, reference, inputs, **fields)).task

    def rounds_operands(operation):
        is_product = operation.name == "matmul"
        return operation.on(lambda x: x.astype(task.dtype.numpy).astype(np.float64)) if is_product else operation()

    for seed in (125, 158, 166):  # where the other roundings of a literal sample happen to cancel it
        case = Case(Setting(task, tmp_path, task.shapes["main"]), Data(seed, gain=4, shift=4))
        assert not misses(case, launch(case, rounds_operands))
    usual = Case(case.setting, Data(0))
    assert misses(usual, {"y": launch(usual, rounds_operands)["y"] * 1.03})


def test_rounding_may_turn_on_a_relu_that_is_seldom_on_but_only_near_its_threshold(tmp_path, monkeypatch):
    """As deep in a network, each column is nearly constant. Twenty are on, the others ever further off."""
    inputs = "{x: [R, C], w: {shape: [C, N], scale: 0.25}}"
    reference = (
        "y = np.maximum((1 + x / 64) @ w - (w.sum(axis=0) + np.arange(N) / 2000 + 0.01 - (np.arange(N) < 20)), 0)"
    )
    fields = {"outputs": "{y: [R, N]}", "shape": "{R: 1024, C: 16, N: 256}", "dtype": "bfloat16"}
    case = usual_case(tmp_path, reference, inputs=inputs, **fields)
    y = launch(case, Rounding(case.setting.task, np, seed=77))["y"]
    with monkeypatch.context() as patch:
        patch.setattr("kforge_toolchain.check.case._CLAMPED_PAIRS", 0)
        assert "and should be 0," in misses(case, {"y": y})[0]
    assert not misses(case, {"y": y})
    for place, value in (((5, 255), 0.005), ((5, 30), 0.2), ((5, 60), -0.02)):
        wrong = y.copy()
        wrong[place] = value
        assert misses(case, {"y": wrong}), (place, value)


def test_a_float32_sum_may_start_from_its_bias_but_not_take_16_bit_terms(tmp_path):
    fields = {"inputs": "{x: [B, I], w: {shape: [I, H], scale: 0.05}, b: [H]}", "outputs": "{y: [B, H]}"}
    task = load_task(write_task(tmp_path, "y = x @ w + b", shape="{B: 64, I: 2048, H: 128}", **fields)).task

    def from_bias(case, through=np.float32):
        x, w = (case.inputs[name].astype(through).astype(np.float32) for name in "xw")
        y = np.tile(case.inputs["b"], (len(x), 1))
        for k in range(len(w)):
            y += x[:, k, None] * w[k]
        return {"y": y}

    setting = Setting(task, tmp_path, task.shapes["main"])
    usual = Case(setting, Data(0))
    for case in (usual, *varied_cases(setting, random.Random(0))):
        assert not misses(case, from_bias(case)), case.data.name
    assert misses(usual, from_bias(usual, through=np.float16))


@pytest.mark.parametrize(
    ("condition", "wavers"),
    [
        ("np.arange(C) > 2", False),
        ("np.arange(C) > float(x.max())", True),
        ("x.max() == -np.inf", False),
        ("x > 0", True),
        ("np.arange(C) > x.argmax()", True),
    ],
)
def test_decisions_are_turned_only_where_rounding_could_turn_one(tmp_path, condition, wavers):
    case = usual_case(tmp_path, f"y = np.where({condition}, x, 0)")
    rounding = Rounding(case.setting.task, np, 0)
    case.evaluate(rounding)
    assert rounding.decisions
    assert rounding.wavers == wavers


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_an_empty_mean_costs_no_sample(tmp_path):
    case = usual_case(tmp_path, "y = x * 3 + np.nan_to_num(x[:0].mean())")
    assert np.isfinite(case.evaluate(Rounding(case.setting.task, np, 0))["y"]).all()


def test_ties_are_broken_in_a_float32_array_too(tmp_path):
    case = usual_case(tmp_path, "y = x + np.ones((R, C), np.float32).argmax(axis=1)[:, None]")
    wavering = Rounding(case.setting.task, np, 0, strength=4)
    case.evaluate(wavering)
    assert wavering.decisions[0].any()
