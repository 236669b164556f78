"""Views and their gradients as kernels on the CPU emulator, and the copies that they do not take."""

import re

import pytest

from codegen.emulate import DEVICE, assert_right
from ir.evaluate import backward_of
from ir.references import VIEW_SIZES, VIEWS, make_task, view_task
from kforge.codegen import Planner
from support import ALL

SIZES = {"B": 2, "T": 5, "K": 16, "N": 24}


def rendered(task):
    planner = Planner(task, DEVICE)
    return planner.render(planner.first())


def kernels(text):
    return len(re.findall(r"^  run_\w+", text.partition("void enqueue_other")[2], re.MULTILINE))


@pytest.mark.parametrize("name", VIEWS if ALL else ["steps", "cut short", "assigned", "pooling", "repeated keys"])
def test_a_view_and_its_gradient(name):
    for task in (view_task(name), backward_of(view_task(name))):
        assert_right(task, rendered(task), VIEW_SIZES, least_scale=1)


@pytest.mark.parametrize(
    ("output", "reference", "count"),
    [
        ("y[B*T,N]", "y = x.reshape(B * T, K) @ w.T", 1),
        ("y[B,T,N]", "y = (np.tanh(x.reshape(-1, K) @ w.T).reshape(B, T, N) + r)", 1),
        ("y[B,T,N//8,8]", "y = (x @ w.T + r).reshape(B, T, -1, 8)", 1),
        ("y[N,K]", "y = r.reshape(B * T, N).T @ x.reshape(B * T, K)", 1),
        ("y[B*T-1,K] z[B*T,K]", "h = np.tanh(x.reshape(-1, K) @ w.T)\ny, z = h[1:] @ w, h @ w", 3),
        ("y[B,B]", "y = x.reshape(B, T * K) @ x.reshape(B, T * K).T", 1),
        ("y[B*T,N]", "y = (x / (1 + (x * x).sum(-1, keepdims=True))).reshape(B * T, K) @ w.T", 2),
    ],
)
def test_a_reshape_beside_a_gemm_takes_no_kernel(output, reference, count):
    task = make_task(
        "x[B,T,K] w[N,K] r[B,T,N]", output, reference, "float16", {"main": SIZES}, None, ["N % 8 == 0", "B > 1"]
    )
    text = rendered(task)
    assert kernels(text) == count
    assert_right(task, text, [SIZES, SIZES | {"T": 1, "K": 7}])


@pytest.mark.parametrize(
    "last", ["y = v * x", "y = v / (1 + (v * v).sum(-1, keepdims=True))"], ids=["pointwise", "rows"]
)
def test_views_that_keep_vectors_whole_keep_wide_loads(last):
    reference = "v = np.concatenate([-x[..., 16:], x[..., :16]], -1) + np.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1]\n"
    reference += "v = v + np.roll(x, 8, 2) + np.tile(x[..., :16], 2)\n"
    reference += "v = v + x.reshape(B, 2, T, 16).swapaxes(1, 2).reshape(x.shape)\n"
    task = make_task("x[B,T,32]", "y[B,T,32]", reference + last, "bfloat16", {"main": SIZES})
    text = rendered(task)
    assert "widen(p.x" not in text
    assert_right(task, text, [SIZES, SIZES | {"B": 1, "T": 1}])


@pytest.mark.parametrize(
    ("first", "last"),
    [("x", "y"), ("x", "y / np.abs(y).max(1)[:, None]"), ("x @ w / K", "y")],
    ids=["alone", "rows", "gemm"],
)
def test_a_long_chain_is_one_kernel(first, last):
    reference = f"y = {first}\nfor _ in range(250):\n    y = np.sin(y) + x / 4\ny = {last}"
    task = make_task("x[B,K] w[K,K]", "y[B,K]", reference, shapes={"main": SIZES})
    text = rendered(task)
    assert kernels(text) == 1
    assert_right(task, text, [SIZES])


def test_a_maximum_over_several_trailing_axes():
    task = make_task("x[B,T,K,N]", "y[B]", "y = x.max((1, 2, 3))", shapes={"main": SIZES})
    assert_right(task, rendered(task), [SIZES, SIZES | {"T": 1, "N": 3}])


@pytest.mark.parametrize(
    ("reference", "count"),
    [("y = (x.reshape(-1, K).max(1) * r.ravel()).mean()", 2), ("y = x.ravel() @ x.ravel()", 1)],
    ids=["rows", "all"],
)
def test_the_sum_of_a_merged_axis_takes_no_copy(reference, count):
    task = make_task("x[B,T,K] r[B,T]", "y[]", reference, shapes={"main": SIZES})
    text = rendered(task)
    assert kernels(text) == count
    assert_right(task, text, [SIZES])


def test_a_broadcast_may_be_empty():
    reference = "y = np.broadcast_to(x, (T - 1, K)).sum(0) + np.concatenate([np.broadcast_to(x[0], (T - 1,)), x])[:K]"
    task = make_task("x[K]", "y[K]", reference, shapes={"main": SIZES})
    assert_right(task, rendered(task), [SIZES, SIZES | {"T": 1}])


def test_literals_are_not_multiplied_in_32_bits():
    reference = "y = np.where(x > 0, 100000, 0) * 100000 + np.full(K, 70000) * 70000"
    task = make_task("x[K]", "y[K]:int64", reference, shapes={"main": SIZES})
    assert_right(task, rendered(task), [SIZES])
    huge = make_task("x[4,40000,40000] ids[B]:int32", "y[B]", "y = x[3, ids, 0]", shapes={"main": SIZES})
    assert "p.x[int64_t(3) * 40000 * 40000 + " in rendered(huge)


def test_booleans_are_loaded_and_stored():
    reference = "y = np.where(keep[::-1], x, 0) * (keep ^ keep[:, :1])\nz = ~keep | (x > 0)"
    task = make_task("x[B,K] keep[B,K]:bool", "y[B,K] z[B,K]:bool", reference, shapes={"main": SIZES})
    assert_right(task, rendered(task), [SIZES, SIZES | {"K": 13}])
