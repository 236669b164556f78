"""Where the cheaper forms of `tanh` and `erf` are used, and how far off they are."""

import math
import re

import numpy as np
import pytest

from codegen.emulate import DEVICE, assert_right, run
from ir.evaluate import draw, truth
from ir.references import make_task
from kforge.codegen import Planner


def text_of(task):
    planner = Planner(task, DEVICE)
    return planner.render(planner.first())


@pytest.mark.parametrize(
    ("dtype", "reference", "calls"),
    [
        ("bfloat16", "y = 0.5 * x * (1 + erf(x / np.sqrt(2)))", {"rough_erf"}),
        ("float16", "t = np.tanh(x)\ny = 0.5 * t + 0.5 + x * (1 - t**2)", {"rough_tanh"}),
        ("float32", "y = 1 + erf(x)", {"erff"}),
        ("bfloat16", "t = np.tanh(x)\ny = (1 + t) * t", {"tanhf"}),
        ("bfloat16", "y = 1 + 1000 * np.tanh(x) + erf(x) * x", {"tanhf", "erff"}),
        ("bfloat16", "y = np.floor(1 + np.tanh(x))", {"tanhf"}),
    ],
)
def test_only_a_result_that_is_added_to_one_may_be_rough(dtype, reference, calls):
    text = text_of(make_task("x[B]", "y[B]", reference, dtype, {"main": {"B": 8}}))
    assert set(re.findall(r"rough_\w+|erff|tanhf", text)) == calls


def test_they_are_off_by_a_few_roundings_at_every_float16():
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)]
    sizes = {"B": len(x)}
    task = make_task("x[B]", "e[B]:float32 t[B]:float32", "e, t = 1 + erf(x), 1 + np.tanh(x)", "float16", {"m": sizes})
    (outputs,) = run(task, text_of(task), [(sizes, {"x": x})])
    exact = x.astype(np.float64)
    assert np.abs(outputs["e"] - 1 - np.vectorize(math.erf)(exact)).max() < 2**-21
    assert np.abs(outputs["t"] - 1 - np.tanh(exact)).max() < 2**-21


@pytest.mark.parametrize(
    ("reference", "rounded"),
    [
        ("h = np.tanh(x @ w.T)\ny = np.maximum(h @ v.T, 0)", ["h"]),
        ("h = 2 * (x @ w.T)\ny = np.maximum(h @ v.T, 0)", ["h"]),
        ("h = x @ w.T\ny = np.tanh(0.01 * (h @ v.T))", ["h", "y"]),
    ],
)
def test_at_untimed_sizes_only_a_gemm_that_feeds_a_curve_or_a_sum_adds_outside_the_tensor_cores(reference, rounded):
    task = make_task(
        "x[B,I] w[H,I] v[O,H]", "y[B,O]", reference, "bfloat16", {"m": {"B": 256, "I": 64, "H": 64, "O": 64}}
    )
    text = text_of(task)
    assert re.findall(r"run_(\w+)<.*ROUNDED", text) == rounded
    assert "ROUNDED" in text.partition("void enqueue_other")[2]
    assert_right(task, text, [{"B": 37, "I": 131, "H": 70, "O": 9}])


@pytest.mark.parametrize(
    "reference",
    [
        "h = x * g\nz = h @ w.T\ny = h + 1e-6 * z",
        "h = x * g\nz = h[::-1] @ w.T\ny = h + 1e-6 * z",
        "h = x - x.mean(axis=1, keepdims=True)\nz = h @ w.T\ny = h + 1e-6 * z",
        pytest.param(
            "h = x + 1e-6 * (n @ w.T)\nz = np.maximum(h @ w, 0) @ w\ny = x + g * h.sum(axis=0)",
            marks=pytest.mark.exhaustive,
        ),
        "z = x - x.mean(axis=1, keepdims=True) + 1e-6 * (n @ w)\ny = x + g * z.sum(axis=0)",
        "z = x * g\ny = z + 1e-6 * (z @ w)",
    ],
)
def test_a_float32_output_does_not_read_a_rounded_copy(reference):
    shapes = [{"B": 128, "D": 32}, {"B": 5, "D": 19}]
    inputs = "x[B,D]:float32 g[D]:float32 n[B,D] w[D,D]"
    task = make_task(inputs, "y[B,D]:float32 z[B,D]", reference, "bfloat16", {"m": shapes[0]})
    calls = [(sizes, draw(task, sizes)) for sizes in shapes]
    for (sizes, given), found in zip(calls, run(task, text_of(task), calls), strict=True):
        expected = truth(task, sizes, given)
        assert np.abs(found["y"] - expected["y"]).max() < 1e-5 * np.abs(expected["y"]).max()
        assert np.abs(found["z"].astype(float) - expected["z"]).max() < 3e-2 * np.abs(expected["z"]).max()
