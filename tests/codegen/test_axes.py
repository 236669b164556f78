"""Reductions over any axes: which are taken, how often they read, and that every layout agrees with NumPy."""

import random

import numpy as np
import pytest

from codegen.choices import assert_all_right, options
from codegen.emulate import DEVICE, assert_right, run
from ir.evaluate import backward_of, draw, truth
from ir.references import make_task
from kforge.codegen import Planner, Schedule
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device


def norm(x, axes):
    return f"({x} - {x}.mean({axes}, keepdims=True)) / np.sqrt({x}.var({axes}, keepdims=True) + 1e-2)"


SOFTMAX = "e = np.exp(x - x.max({0}, keepdims=True))\ny = e / e.sum({0}, keepdims=True)"
IMAGES, BY_CHANNEL = "y[N,C,H,W]", "[:, None, None]"
# The inputs beside x, the outputs and the reference.
FORMS = {
    "channel norm": ("w[C]", IMAGES, f"y = {norm('x', 1)} * w{BY_CHANNEL}"),
    "channel softmax": ("", IMAGES, SOFTMAX.format(1)),
    "spatial softmax": ("", IMAGES, SOFTMAX.format((2, 3))),
    "instance norm": ("", IMAGES, f"y = {norm('x', (2, 3))}"),
    "layer norm": ("w[C,H,W]", IMAGES, f"y = {norm('x', (1, 2, 3))} * w"),
    "batch norm": ("w[C]", f"{IMAGES} m[C]", f"y = {norm('x', (0, 2, 3))} * w{BY_CHANNEL}\nm = x.mean((0, 2, 3)) + w"),
    "channels last": ("w[W]", f"{IMAGES} v[W]", f"y = {norm('x', (0, 1, 2))} * w\nv = x.var((0, 1, 2)) * w"),
    "group norm": (
        "w[C]",
        IMAGES,
        f"g = x.reshape(N, 2, C // 2, H, W)\ny = ({norm('g', (2, 3, 4))}).reshape(N, C, H, W) * w{BY_CHANNEL}",
    ),
    "three passes": ("", IMAGES, "d = np.abs(x - x.max(1, keepdims=True))\ny = d / (1 + d.mean(1, keepdims=True))"),
    "stored sum": ("z[N,C,H,W]", f"s[N,C,H,W] {IMAGES}", f"s = x + z\ny = {norm('s', 1)}"),
    "shifted view": ("", IMAGES, f"v = np.pad(x, [(0, 0), (1, 0), (0, 0), (8, 0)])[:, :C, :, :W]\ny = {norm('v', 1)}"),
    "statistics": ("", "y[N,C]", "y = x.var((2, 3)) + x.max((2, 3))"),
    "spread of squares": ("", "y[N,H,W]", "y = ((x - x.mean(1, keepdims=True)) ** 2).var(1) / 4"),
    "total": ("z[N,C,H,W]", "y[]", "y = ((x - z) ** 2).mean()"),
}


def images(*extent):
    return dict(zip("NCHW", extent, strict=True))


def task_of(form, sizes, dtype="float32"):
    inputs, outputs, reference = FORMS[form]
    return make_task(f"x[N,C,H,W] {inputs}", outputs, reference, dtype, {"main": sizes}, constraints=["C % 2 == 0"])


def some_of(names, default):
    return [pytest.param(each, marks=[pytest.mark.exhaustive] * (each not in default)) for each in names]


def only_step(task):
    (step,) = Planner(task, emulated("sm_90a")).first().shapes["main"].steps
    assert step.kind == "axes"
    return step.config


@pytest.mark.parametrize("form", FORMS)
def test_it_is_one_kernel(form):
    only_step(task_of(form, images(16, 64, 56, 56)))


@pytest.mark.parametrize("form", ["channel norm", "channel softmax", "instance norm"])
def test_large_images_are_read_once(form):
    assert only_step(task_of(form, images(112, 64, 512, 512))).resident


@pytest.mark.parametrize("factor", [pytest.param("", marks=pytest.mark.exhaustive), "w[:, None, None] * "])
def test_a_batch_norms_gradient_takes_its_sums_in_one_pass(factor):
    reference = f"""
        def mean(values):
            return values.mean((0, 2, 3), keepdims=True)
        rest = {factor}(dy - mean(dy * x) * x)
        dx = rest - mean(rest)
        """
    task = make_task("x[N,C,H,W] dy[N,C,H,W] w[C]", "dx[N,C,H,W]", reference, shapes={"main": images(256, 8, 128, 128)})
    planner = Planner(task, DEVICE)
    (step,) = planner.changes(None, planner.first())[:1]
    assert "in 2 passes" in step
    assert_right(task, planner.render(planner.first()), [images(3, 2, 5, 7), images(9, 1, 40, 64)])


def test_few_long_rows_fill_the_card():
    assert only_step(task_of("layer norm", images(16, 64, 256, 256))).splits * 16 >= 2 * 132
    config = only_step(make_task("x[B,H]", "y[B,H]", SOFTMAX.format(1), shapes={"main": {"B": 4, "H": 1 << 22}}))
    assert config.splits * 4 >= 2 * 132


def kinds_of(task):
    return [step.kind for step in Planner(task, emulated("sm_90a")).first().shapes["main"].steps]


def test_few_rows_that_fit_in_a_block_take_one_launch():
    task = make_task("x[B,H]", "y[B,H]", SOFTMAX.format(1), "bfloat16", {"main": {"B": 64, "H": 32000}})
    assert kinds_of(task) == kinds_of(backward_of(task)) == ["rows"]


def test_a_total_shares_its_read_with_sums_across_rows():
    task = make_task("x[B,H] s[] b[H]", "y[B,H]", "y = np.tanh(x * s + b)", shapes={"main": {"B": 1 << 18, "H": 64}})
    assert kinds_of(backward_of(task)) == ["rows", "columns"]


def test_no_thread_fetches_many_partials_in_turn():
    task = make_task("x[B,H]", "y[B,H]", f"y = {norm('x', 0)}", "bfloat16", {"main": {"B": 16384, "H": 1024}})
    config = only_step(task)
    assert config.splits <= 4 * config.slices


@pytest.mark.parametrize("form", some_of(FORMS, ["batch norm", "channels last"]))
def test_both_passes_agree_with_numpy_at_any_size(form):
    shapes = [images(3, 6, 4, 10), images(1, 2, 1, 1), images(2, 70, 3, 5), images(1, 2, 90, 104), images(600, 2, 1, 9)]
    task = task_of(form, shapes[0])
    for each in (task, backward_of(task)):
        planner = Planner(each, DEVICE)
        assert_right(each, planner.render(planner.first()), shapes, least_scale=1)


LAYOUTS = {
    "inner": ("batch norm", images(5, 2, 40, 104), "float32"),
    "odd inner": ("spatial softmax", images(1, 2, 131, 127), "bfloat16"),
    "outer": ("channels last", images(3, 2, 200, 40), "float16"),
    "odd outer": ("three passes", images(2, 10, 7, 43), "float32"),
    "no stores": ("statistics", images(1, 2, 200, 104), "float32"),
}


@pytest.mark.device
@pytest.mark.parametrize("layout", some_of(LAYOUTS, ["inner", "outer"]))
def test_every_sort_of_config_is_right(layout, tmp_path):
    (form, sizes, dtype), device = LAYOUTS[layout], local_device()
    planner, sorts = Planner(task_of(form, sizes, dtype), device), {}
    for step in options(planner, *planner.first().other.steps, sizes):
        sorts.setdefault((step.config.resident, step.config.splits > 1), []).append(step)
    steps = [each for own in sorts.values() for each in random.Random(0).sample(own, min(len(own), 4))]
    assert_all_right(planner, [Schedule(steps=(each,), chained=True) for each in steps], device, tmp_path)


def outputs_and_truth(task, sizes, x):
    planner = Planner(task, DEVICE)
    (outputs,) = run(task, planner.render(planner.first()), [(sizes, {"x": x})])
    return outputs["y"], truth(task, sizes, {"x": x})["y"]


def test_a_variance_in_one_read_is_accurate_for_shifted_data():
    sizes = images(1, 2, 300, 256)
    task = make_task("x[N,C,H,W]", "y[N,C]", "y = x.var((2, 3))", shapes={"main": sizes})
    x = draw(task, sizes)["x"] + np.float32(1e4)
    x[0, 1, 0, 0] = 0
    np.testing.assert_allclose(*outputs_and_truth(task, sizes, x), rtol=1e-4)


def test_infinities_and_nan_go_through_one_pass_as_through_two():
    sizes = images(1, 40, 1, 8)
    reference = (
        "top = x.max(1, keepdims=True)\nshift = np.where(np.isinf(top), 0, top)\n"
        "y = np.stack([np.exp(x - shift).sum(1), np.exp(x - top).sum(1), x.var(1)])"
    )
    task = make_task("x[N,C,H,W]", "y[3,N,H,W]", reference, shapes={"main": sizes})
    x = draw(task, sizes)["x"]
    x[0, :, 0, 0], x[0, :30, 0, 1], x[0, 7, 0, 2], x[0, 39, 0, 3], x[0, :, 0, 4] = (
        -np.inf,
        -np.inf,
        np.inf,
        np.nan,
        -300,
    )
    np.testing.assert_allclose(*outputs_and_truth(task, sizes, x), rtol=1e-5)
