"""A cross entropy whose GEMM stores exponentials, so that nothing makes a pass over the logits."""

import random
from pathlib import Path

import numpy as np
import pytest

from codegen.emulate import DEVICE, run
from codegen.losses import SIZES, loss, pair_of, small_chunks, step_of
from codegen.test_chunks import GPT2, HOPPER, assert_passes
from ir.evaluate import truth
from ir.references import make_task
from kforge.codegen import Planner
from kforge.codegen.designs import Designs
from kforge.compiler.frontend.passes import split_pair
from kforge.compiler.kernels.gemm.config import Engine, WgmmaConfig
from kforge_toolchain.task.draw import Data, draw_inputs
from support import hopper

FITTING = ("bias", "shift", "weights", "z_loss", "tied", "norm")


def fused(planner, plan, fits=lambda config: True):
    """Whatever the cost model says of these sizes."""
    main, sizes = plan.shapes["main"], planner.task.shapes["main"]
    (step,) = (each for each in main.steps if each.kind == "chunk_product" and each.fuses)
    best = next(x for x in planner.selector[step].rivals(sizes) if not x.parts and fits(x.config))
    return planner.plan(
        {"main": main.model_copy(update={"steps": tuple(best if x is step else x for x in main.steps)})}
    )


def portable(planner, plan):
    return fused(planner, plan, lambda config: config.engine is Engine.MMA)


@small_chunks()
def test_a_chunk_is_made_again_only_if_it_leaves_the_range():
    """The row kernel is made to spoil the gradient's sign, which shows the rows that went through it."""
    task = step_of(loss("bias", "weights", "z_loss")).forward
    planner, inputs = Planner(task, DEVICE), draw_inputs(task, Path(), SIZES, Data(0))
    inputs["x"][1, 5] *= 200
    inputs["labels"][1, 5] = 3
    text = planner.render(portable(planner, planner.first()))
    store = "group.store(p.dflat, at, dflat);"
    assert store in text
    text = text.replace(store, f"for (float& each : dflat.at) each = -each;\n{store}")
    expected = truth(task, SIZES, inputs)
    expected["x_gradient"].reshape(-1, SIZES["K"])[16:32] *= -1
    for outputs in run(task, text, [(SIZES, inputs)] * 2):
        assert outputs["y"] == pytest.approx(expected["y"], rel=5e-3)
        errors = np.abs(outputs["x_gradient"] - expected["x_gradient"]).max(-1)
        assert (errors <= 0.03 * np.abs(expected["x_gradient"]).max(-1)).all()


@pytest.mark.exhaustive
@pytest.mark.device
@pytest.mark.parametrize("variants", [(), FITTING], ids=["plain", "all that fit"])
@small_chunks()
def test_it_passes_the_checks(variants):
    assert_passes(step_of(loss(*variants, sizes=SIZES | {"V": 523})).forward, fused)


@pytest.mark.exhaustive
@pytest.mark.device
@small_chunks()
def test_a_backward_pass_that_makes_the_logits_again():
    assert_passes(split_pair(pair_of(loss("bias")), Path()).backward, portable, ["timed"])


@pytest.mark.gpu
@pytest.mark.parametrize("ping_pong", [True, False])
def test_on_wgmma_in_several_chunks(ping_pong):
    """TMA adds up the weights' gradient, whose last tiles are cut on both sides."""

    def change(planner, plan):
        config = WgmmaConfig(
            tile=(128, 192, 64), stages=4, epilogue="tma_store", cluster=(2, 1, 1), ping_pong=ping_pong
        )
        main = fused(planner, plan).shapes["main"]
        steps = (
            x.model_copy(update={"config": config}) if x.fuses or x.name == "w_gradient" else x for x in main.steps
        )
        return planner.plan({"main": main.model_copy(update={"steps": tuple(steps)})})

    hopper()
    with small_chunks():
        assert_passes(step_of(loss("bias", sizes={"B": 2, "T": 300, "K": 264, "V": 20001})).forward, change, ["timed"])


@pytest.mark.parametrize(("variant", "dtype"), [("cap", "bfloat16"), ("smoothing", "bfloat16"), ("bias", "float16")])
def test_other_gradients_keep_the_row_kernel(variant, dtype):
    planner = Planner(split_pair(pair_of(loss(variant, dtype=dtype, sizes=GPT2)), Path()).backward, HOPPER)
    assert "chunk_rows" in [step.kind for step in planner.first().shapes["main"].steps]


def test_the_first_round_times_it_first_and_the_row_kernel_too():
    designs = Designs(Planner(step_of(loss(sizes=GPT2)).forward, HOPPER)).by_shape["main"]
    has_rows = [any(x.kind == "chunk_rows" for step in each.steps for x in step.launches) for each in designs]
    assert not has_rows[0]
    assert any(has_rows)


@pytest.mark.exhaustive
@pytest.mark.parametrize("outputs", ["dx[B,K]:float32", "dw[K,V]:float32"])
@small_chunks()
def test_one_gradient_with_a_temperature_and_masked_columns(outputs):
    """The weights are MN-major. A negative label is picked but is never hot, so its chunk is made again."""
    reference = """
        z = x @ w
        scores = z / 0.7 + b
        power = np.exp(scores - scores.max(1)[:, None])
        total = power.sum(1)
        y = (np.log(total) + scores.max(1) - z[np.arange(B), labels] / 0.7).sum()
        d = (power / total[:, None] - (np.arange(V) == labels[:, None])) * g[:, None]
        dx, dw = d @ w.T, x.T @ d
        """
    sizes, inputs = {"B": 40, "K": 12, "V": 131}, "x[B,K] w[K,V] b[V] g[B] labels[B]:int64"
    task = make_task(inputs, f"y[]:float32 {outputs}", reference, "bfloat16", {"main": sizes})
    planner, inputs = Planner(task, DEVICE), draw_inputs(task, Path(), sizes, Data(0))
    inputs["labels"][:] = np.arange(40) * 3
    inputs["labels"][35], inputs["g"][2], inputs["b"][1::3] = -2, 0, -np.inf
    (found,) = run(task, planner.render(portable(planner, planner.first())), [(sizes, inputs)])
    for name, expected in truth(task, sizes, inputs).items():
        assert np.abs(found[name] - expected).max() <= 0.03 * np.abs(expected).max(), name


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(3))
@small_chunks()
def test_random_variants_and_sizes(seed):
    rng = random.Random(seed)
    sizes = {"B": rng.randint(2, 5), "T": rng.randint(3, 30), "K": rng.randint(5, 40), "V": rng.randint(100, 300)}
    task = step_of(loss(*rng.sample(FITTING, rng.randint(1, 4)), sizes=sizes)).forward
    planner, inputs = Planner(task, DEVICE), draw_inputs(task, Path(), sizes, Data(seed))
    (found,) = run(task, planner.render(portable(planner, planner.first())), [(sizes, inputs)])
    for name, expected in truth(task, sizes, inputs).items():
        assert np.abs(found[name] - expected).max() <= 0.03 * np.abs(expected).max(), name
