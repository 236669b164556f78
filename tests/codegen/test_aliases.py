"""Operands that lie within another tensor: that no kernel copies them, and that every engine reads them right."""

import numpy as np
import pytest

from codegen.choices import assert_all_right, options, with_config
from codegen.emulate import DEVICE, assert_right, run
from ir.evaluate import draw, truth
from ir.references import make_task
from kforge.codegen import Move, Planner, Schedule
from kforge.compiler.kernels.gemm.config import Engine
from kforge_toolchain.pools.local import local_device

ATTENTION = """
        z = (x @ w.T).reshape(B, T, 3, H, D).transpose(2, 0, 3, 1, 4)
        y = z[0] @ z[1].swapaxes(-1, -2) @ z[2] / T
"""
# Heads whose rows are aligned, even and odd; and more positions than a tile has.
SHAPES = [
    {"B": 2, "T": 20, "H": 3, "D": 16, "E": 8},
    {"B": 1, "T": 70, "H": 2, "D": 6, "E": 8},
    {"B": 3, "T": 9, "H": 2, "D": 5, "E": 3},
    {"B": 2, "T": 8, "H": 2, "D": 4, "E": 8},
]
HEADS = "a.reshape(B, T, H, D).swapaxes(1, 2)"


def attention(dtype="float16"):
    return make_task("x[B,T,E] w[3*H*D,E]", "y[B,H,T,D]", ATTENTION, dtype, {"main": SHAPES[0]})


def portable_options(planner, step, sizes):
    """One for each engine that takes any alignment."""
    return {x.config.engine: x for x in options(planner, step, sizes) if x.config.engine is not Engine.WGMMA}


def test_heads_of_a_projection_take_no_kernel_and_no_memory():
    planner = Planner(attention(), DEVICE)
    assert [step.kind for step in planner.first().other.steps] == ["product"] * 3
    text = planner.render(planner.first())
    assert text.partition("void enqueue_other")[2].count("take<") == 2
    assert_right(planner.task, text, SHAPES, least_scale=1)


@pytest.mark.device
@pytest.mark.parametrize(
    ("dtype", "output", "reference"),
    [
        ("float32", "y[B,H,T,T]", f"y = {HEADS} @ {HEADS}.swapaxes(-1, -2)"),
        ("bfloat16", "y[B,H,D,T]", f"y = {HEADS}.swapaxes(-1, -2) @ p"),
        pytest.param("float16", "y[B,H,T,D]", f"y = p @ {HEADS}", marks=pytest.mark.exhaustive),
        pytest.param(
            "float32", "y[B,T,T]", "y = a[:, :, :D] @ a[..., -D:].swapaxes(1, 2)", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_each_engine_reads_strided_operands(dtype, output, reference, tmp_path):
    inputs = "a[B,T,H*D]" + " p[B,H,T,T]" * ("p " in f"{reference} ")
    shapes = {str(at): {name: size for name, size in each.items() if name != "E"} for at, each in enumerate(SHAPES)}
    device = local_device()
    planner = Planner(make_task(inputs, output, reference, dtype, shapes), device)
    (own,) = planner.first().shapes["0"].steps
    by_engine = portable_options(planner, own, shapes["0"])
    assert Engine.FMA in by_engine and "Strided" in planner.render(planner.first())
    assert_all_right(planner, [Schedule(steps=(step,)) for step in by_engine.values()], device, tmp_path)


@pytest.mark.device
def test_each_engine_merges_heads_as_it_stores_them(tmp_path):
    reference = """
        o = p @ v
        merged, y = o.swapaxes(1, 2).reshape(B, T, H * D), o.transpose(2, 0, 1, 3)
        z = np.tanh(o)
    """
    shapes = {"0": {"B": 2, "T": 20, "H": 3, "D": 16, "S": 264}, "1": {"B": 3, "T": 9, "H": 2, "D": 5, "S": 7}}
    task = make_task("p[B,H,T,S] v[B,H,S,D]", "merged[B,T,H*D] y[T,B,H,D] z[B,H,T,D]", reference, "float16", shapes)
    device = local_device()
    planner = Planner(task, device)
    (own,) = planner.first().shapes["0"].steps
    by_engine = portable_options(planner, own, shapes["0"])
    steps = [
        *(with_config(step, splits=1) for step in by_engine.values()),
        with_config(by_engine[Engine.MMA], splits=2),
    ]
    assert_all_right(planner, [Schedule(steps=(step,)) for step in steps], device, tmp_path)


def test_attention_between_projections_is_only_gemms():
    reference = ATTENTION.replace(" / T", "") + "        y = y.swapaxes(1, 2).reshape(B, T, H * D) @ u"
    task = make_task("x[B,T,E] w[3*H*D,E] u[H*D,E]", "y[B,T,E]", reference, "float16", {"main": SHAPES[0]})
    assert [step.kind for step in Planner(task, DEVICE).first().other.steps] == ["product"] * 4


def test_a_transposed_result_is_not_taken_for_the_threads_own():
    reference = "o = p @ v\ny = o.swapaxes(0, 1)\nz = o + y"
    task = make_task("p[T,T,H] v[T,H,H]", "y[T,T,H] z[T,T,H]", reference)
    assert [step.kind for step in Planner(task, DEVICE).first().other.steps] == ["product", "pointwise"]


def test_an_infinity_stays_in_its_own_head():
    sizes = {"B": 1, "T": 40, "H": 2, "D": 6}
    task = make_task("a[B,T,H*D]", "y[B,H,T,T]", f"y = {HEADS} @ {HEADS}.swapaxes(-1, -2)", shapes={"main": sizes})
    planner, inputs = Planner(task, DEVICE), draw(task, sizes)
    inputs["a"][0, 3, 6] = np.inf
    (outputs,) = run(task, planner.render(planner.first()), [(sizes, inputs)])
    np.testing.assert_allclose(outputs["y"], truth(task, sizes, inputs)["y"], atol=1e-4)


def test_a_source_stays_in_memory_and_keeps_its_place_while_an_alias_is_read():
    """`h` would stay on chip, and `g` would take its place in the workspace."""
    reference = """
        h = x @ w
        f = np.tanh(h @ w)
        g = np.tanh(f @ w)
        y = h[B:] @ (g.T @ g / B)
    """
    sizes = {"B": 512, "H": 32}
    task = make_task("x[2*B,H] w[H,H]", "y[B,H]", reference, "float16", {"main": sizes})
    planner = Planner(task, DEVICE)
    assert [each.source for each in planner.selector.program.aliases.values()] != []
    plan = planner.apply(planner.first(), Move.FUSE_PRODUCTS)
    assert any({"h", "f"} <= set(step.fuses) and "y" not in step.fuses for step in plan.shapes["main"].steps)
    assert_right(task, planner.render(plan), [sizes, {"B": 77, "H": 32}, {"B": 9, "H": 5}], least_scale=1)
