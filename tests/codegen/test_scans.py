"""Scans: what is fused with them, and that every layout agrees with NumPy."""

import numpy as np
import pytest

from codegen.choices import assert_all_right, options, with_config
from codegen.emulate import DEVICE, assert_right, run
from ir.evaluate import assert_same_as_numpy, backward_of, draw, truth
from ir.references import make_task
from kforge.codegen import Planner, Schedule
from kforge.compiler.ir import Untraceable
from kforge_toolchain.backends.cpu.emulator import Emulator, build_emulated
from kforge_toolchain.backends.cpu.emulator.errors import Fault
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.source import Source
from kforge_toolchain.task import DType, Signature
from kforge_toolchain.task.reference import run_reference, scope

FLIPPED = "np.flip(np.cumsum(np.flip({0}, {1}), axis={1}), {1})"
FORMS = {
    "sum": "np.cumsum(np.where(x > 0, x, w), axis=2) / (1 + np.arange(H))",
    "reverse": FLIPPED.format("x * w", 2),
    "reverse across": FLIPPED.format("x", 0) + " + x",
    "exclusive": "np.concatenate([np.zeros((B, T, 1)), x[:, :, :-1].cumsum(2)], axis=2)",
    "exclusive product": "np.pad(x.cumprod(1), [(0, 0), (1, 0), (0, 0)], constant_values=1)[:, :-1]",
    "reverse and exclusive": "np.pad(" + FLIPPED.format("x", 2) + ", [(0, 0), (0, 0), (0, 1)])[:, :, 1:]",
    "extreme": "x - np.maximum.accumulate(x, axis=1)",
    "least": "np.minimum.accumulate(x * w, axis=-1)",
    "log sum": "np.logaddexp.accumulate(x, axis=2)",
    "recurrence": "nn.linear_scan(1 / (1 + np.exp(-x)), x * w, axis=1) * np.tanh(x)",
    "decay": "nn.linear_scan(0.9, x[..., ::-1])[..., ::-1]",
    "count": "np.cumsum(x > 0, axis=2) * w",
}
SHAPES = [
    {"B": 1, "T": 1, "H": 2},
    {"B": 3, "T": 37, "H": 24},
    {"B": 2, "T": 2, "H": 12301},
    {"B": 2, "T": 700, "H": 5},
]


def task_of(form, dtype="float32"):
    return make_task(
        "x[B,T,H] w[H]", "y[B,T,H]", f"y = {FORMS[form]}", dtype, {"main": SHAPES[1]}, constraints=["H > 1"]
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_scan_and_what_surrounds_it_is_one_kernel(form):
    task = task_of(form)
    assert [step.kind for step in Planner(task, DEVICE).first().other.steps] == ["scan"]
    for each in (task, backward_of(task)):
        assert_same_as_numpy(each, SHAPES[0])
        assert_same_as_numpy(each, SHAPES[1])


def some_of(names, default):
    return [pytest.param(each, marks=[pytest.mark.exhaustive] * (each not in default)) for each in names]


@pytest.mark.parametrize("form", some_of(FORMS, ["reverse and exclusive", "recurrence"]))
def test_both_passes_agree_with_numpy_at_any_size(form):
    for task in (task_of(form), backward_of(task_of(form))):
        planner = Planner(task, DEVICE)
        assert_right(task, planner.render(planner.first()), SHAPES)


def test_the_recurrence_of_a_reference_is_the_loop():
    task, sizes = make_task("a[T,H] b[T,H]", "h[T,H]", "h = nn.linear_scan(a, b, 0)"), {"T": 21, "H": 3}
    inputs, state = draw(task, sizes), np.zeros(3)
    for a, b, h in zip(*inputs.values(), truth(task, sizes, inputs)["h"], strict=True):
        np.testing.assert_allclose(h, state := a * state + b)


def test_a_product_is_right_at_zeros_and_past_them():
    sizes = {"B": 3, "H": 4000}
    task = make_task("x[B,H]", "y[B,H]", "y = np.cumprod(x, axis=1)", shapes={"main": sizes})
    x = np.ones((3, 4000), np.float32)
    x[0, 3], x[0, 4:], x[1, :100], x[1, 2048:2248], x[2, 3000] = 0, 3, 0.5, 2, np.nan  # whole stretches overflow
    planner = Planner(task, DEVICE)
    steep = np.ones_like(x)  # and so do single vectors
    steep[0, 3], steep[0, 4:], steep[1:, 0], steep[1:, 8:16] = 0, 1e5, 2.0**-100, 2.0**20
    steep[2] = 1 / steep[2]
    calls = [(sizes, {"x": x}), (sizes, {"x": steep})]
    for (_, inputs), outputs in zip(calls, run(task, planner.render(planner.first()), calls), strict=True):
        np.testing.assert_array_equal(outputs["y"], np.cumprod(inputs["x"], axis=1))

    backward, sizes = backward_of(task), {"B": 2, "H": 4}
    inputs = {"x": np.float32([[2, 0, 3, 5], [2, 0, 3, 0]]), "dy": np.ones((2, 4), np.float32)}
    planner = Planner(backward, DEVICE)
    (outputs,) = run(backward, planner.render(planner.first()), [(sizes, inputs)])
    np.testing.assert_array_equal(outputs["dx"], [[1, 38, 0, 0], [1, 8, 0, 0]])


def test_look_back_repeats_bit_for_bit_in_any_order_of_blocks():
    sizes = {"N": 40 * 4096 + 3}  # two levels of totals
    task = make_task("x[N]", "y[N]", "y = np.cumsum(x)", shapes={"main": sizes})
    planner, inputs = Planner(task, DEVICE), draw(task, sizes)
    assert "with look-back" in planner.changes(None, planner.first())[0]
    forward, backward = (each["y"].copy() for each in run(task, planner.render(planner.first()), [(sizes, inputs)] * 2))
    np.testing.assert_array_equal(forward, backward)
    np.testing.assert_allclose(forward, truth(task, sizes, inputs)["y"], atol=1e-3)


def test_pytorch_runs_each_form_as_a_peer():
    torch = pytest.importorskip("torch")
    from kforge_toolchain.peers.functions import Functions
    from kforge_toolchain.peers.stand_ins import Array, Numpy

    functions = Functions(DType.FLOAT32, "cpu")
    for task in map(task_of, ("extreme", "least", "log sum", "recurrence", "decay")):
        inputs, xp = draw(task, SHAPES[1]), Numpy(functions)
        arrays = {name: Array(functions, torch.from_numpy(each)) for name, each in inputs.items()}
        found = run_reference(task, scope(task, SHAPES[1], arrays, xp, xp.erf, xp.nn))["y"]
        np.testing.assert_allclose(found.tensor, truth(task, SHAPES[1], inputs)["y"], atol=1e-5)


LAYOUTS = {
    "rows": ("nn.linear_scan(np.tanh(x[..., ::-1]), x[..., ::-1])[..., ::-1]", "float32", {"B": 1, "T": 2, "H": 24584}),
    "odd rows": ("np.cumsum(x, -1)", "bfloat16", {"B": 7, "T": 3, "H": 139}),
    "columns": ("np.cumprod(1 + x / 64, 1)", "float16", {"B": 1, "T": 1100, "H": 40}),
    "merged columns": (FLIPPED.format("x", 0), "float32", {"B": 600, "T": 3, "H": 7}),
}


@pytest.mark.device
@pytest.mark.parametrize("layout", some_of(LAYOUTS, ["rows", "columns"]))
def test_every_config_is_right(layout, tmp_path):
    (formula, dtype, sizes), device = LAYOUTS[layout], local_device()
    planner = Planner(make_task("x[B,T,H]", "y[B,T,H]", f"y = {formula}", dtype, {"main": sizes}), device)
    (step,) = planner.first().other.steps
    steps = [*options(planner, step, sizes), step, with_config(step, few_blocks=0)]
    assert_all_right(planner, [Schedule(steps=(each,), chained=True) for each in steps], device, tmp_path)


def test_argmax_takes_the_first_of_its_ties_or_the_first_nan():
    sizes = {"B": 9, "H": 300}
    reference = "a = x.argmax(1)\nb = np.argmin(x, axis=0)\nc = np.argmax(x[:, 1:])\nd = (x > 0).argmax(axis=-1)"
    outputs = "a[B]:int64 b[H]:int32 c[]:int64 d[B]:int64"
    task = make_task("x[B,H]", outputs, reference, shapes={"main": sizes}, constraints=["H > 1"])
    x = np.round(draw(task, sizes)["x"])
    x[0], x[1], x[1, 7], x[2], x[2, :5], x[3, 200], x[4, [290, 11]] = -np.inf, -1, np.inf, 0, -0.0, -np.nan, np.nan
    planner, calls = Planner(task, DEVICE), [(sizes, {"x": x}), ({"B": 2, "H": 13}, {"x": x[1:3, :13].copy()})]
    for (own, inputs), found in zip(calls, run(task, planner.render(planner.first()), calls), strict=True):
        for name, expected in truth(task, own, inputs).items():
            np.testing.assert_array_equal(found[name], expected, name)


def test_argmax_refuses_more_floats_than_its_keys_can_count(capfd):
    def planner_at(sizes):
        task = make_task("x[B,H]", "y[2]:int64", "y = np.pad(x.argmin()[None], (1, 0))", shapes={"main": sizes})
        return Planner(task, DEVICE)

    too_many = {"B": 1 << 16, "H": (1 << 16) + 1}
    with pytest.raises(Untraceable, match=r"more than 2\^32 floats"):
        planner_at(too_many)
    planner = planner_at({"B": 1 << 16, "H": 1 << 16})
    signature = Signature(planner.task)
    built = build_emulated(Source.of(planner.render(planner.first())), signature.header, DEVICE)
    emulator = Emulator(built.library, DEVICE)
    with pytest.raises(Fault, match="refused_sizes"):
        emulator.capture(signature.arguments({"x": 0, "y": 0}, too_many, 0, emulator.stream))
    assert "more than 2^32 floats" in capfd.readouterr().err
