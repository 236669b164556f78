"""Float32 convolutions on wgmma: on Hopper, or on the emulator with stand-ins for wgmma and the mbarriers."""

import random

import numpy as np
import pytest

from codegen.choices import assert_all_right, options
from codegen.emulate import _run
from codegen.test_attention_wgmma import with_stand_in
from codegen.test_conv import STRIDED, UNEVEN, conv_task, exhaustive
from codegen.test_special_values import run, spoilt
from ir.evaluate import draw, truth
from kforge.codegen import Planner
from kforge.codegen.designs import Designs
from kforge.codegen.tuning import replaced
from kforge.compiler.kernels.conv.config import WgmmaConvConfig
from kforge_toolchain.backends.cpu.emulator import Emulator, build_emulated
from kforge_toolchain.device import emulated
from kforge_toolchain.jobs import Sanitize
from kforge_toolchain.outcomes import Checked
from kforge_toolchain.pools.local import LocalPool
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature
from support import ROOT, hopper


def sized(task, **sizes):
    return task.model_copy(update={"shapes": {"main": task.shapes["main"] | sizes}})


def on_wgmma(planner, count):
    schedule = planner.first().shapes["main"]
    (step,) = schedule.steps
    found = [x for x in options(planner, step, planner.task.shapes["main"]) if isinstance(x.config, WgmmaConvConfig)]
    return [replaced(schedule, step, each) for each in random.Random(planner.task.reference).sample(found, count)]


CASES = {
    "transposed": (sized(conv_task("conv_transpose", (3, 3), groups=2, **STRIDED), C=26, K=5, N=1), 1),
    "unpadded": (sized(conv_task("conv", (3, 3), after="np.tanh({})"), C=19, K=70, N=7), 3),
    "uneven": (sized(conv_task("conv", (3, 2), groups=2, **UNEVEN), N=30), 2),
    "few channels": (sized(conv_task("conv", (2, 3, 3), padding=1), C=3, K=16), 2),
    "phases without taps": (conv_task("conv_transpose", (2, 2), **UNEVEN), 2),
    "transposed volume": (sized(conv_task("conv_transpose", (3, 4, 5), **STRIDED), C=5, K=9, D=3, H=4), 2),
    "several tiles a block": (sized(conv_task("conv", (3,), groups=67, padding=1), C=90, K=2, N=1, W=520), 1),
    "several tiles of few steps": (sized(conv_task("conv_transpose", (3,), groups=67, **STRIDED), C=2, K=2, W=270), 1),
    "line": (sized(conv_task("conv_transpose", (5,), dilation=3), K=130, W=300), 2),
}


@pytest.mark.device
@pytest.mark.parametrize("case", [pytest.param(x, marks=[exhaustive] * (at > 0)) for at, x in enumerate(CASES)])
def test_it_agrees_with_numpy(case, tmp_path):
    (task, count), device = CASES[case], hopper()
    planner = Planner(task, device)
    assert_all_right(planner, on_wgmma(planner, count), device, tmp_path, with_stand_in)


def outputs_of(task, calls):
    planner = Planner(task, device := hopper())
    text = planner.render(planner.plan({"main": on_wgmma(planner, 1)[0]}))
    if device.is_gpu:
        return run(task, text, calls, device)
    built = build_emulated(with_stand_in(Source.of(text)), Signature(task).header, device)
    return (_run(task, Emulator(built.library, device), sizes, inputs, 0) for sizes, inputs in calls)


@pytest.mark.device
@exhaustive
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("op", "given", "names", "allow"),
    [("conv", {}, "xw", ()), ("conv", {"padding": 1}, "xw", ("tf32",)), ("conv_transpose", STRIDED, "x", ())],
)
def test_infinities_and_nans_reach_only_the_windows_that_hold_them(op, given, names, allow):
    task = sized(conv_task(op, (3, 3), **given), C=5, K=9).model_copy(update={"allow": allow})
    calls = list(spoilt(task, task.shapes["main"], names))
    for (sizes, inputs), found in zip(calls, outputs_of(task, calls), strict=True):
        np.testing.assert_allclose(found["y"], truth(task, sizes, inputs)["y"], atol=0.05 if allow else 1e-4)


@pytest.mark.device
@exhaustive
def test_a_long_sum_of_one_sign_keeps_the_accuracy_of_float32():
    task = sized(conv_task("conv", (3, 3)), C=256, K=8, N=1)
    sizes = task.shapes["main"]
    inputs = {name: np.abs(each) for name, each in draw(task, sizes).items()}
    (found,) = outputs_of(task, [(sizes, inputs)])
    np.testing.assert_allclose(found["y"], truth(task, sizes, inputs)["y"], rtol=1e-6)


def test_the_search_begins_on_wgmma_and_other_sizes_stay_portable():
    task = sized(conv_task("conv", (3, 3)), N=16, C=64, K=64, H=64, W=64)
    planner = Planner(task, emulated().model_copy(update={"name": "H100"}))
    plan = planner.plan({"main": Designs(planner).by_shape["main"][0]})
    schedules = plan.shapes["main"], plan.other, planner.first().shapes["main"]
    assert [each.steps[0].config.TAG for each in schedules] == ["wgmma_conv", "implicit_gemm", "implicit_gemm"]


@pytest.mark.gpu
@exhaustive
def test_the_sanitizers_find_nothing():
    """The ring goes round."""
    task = sized(conv_task("conv_transpose", (3, 3), **STRIDED), C=40, K=24)
    planner = Planner(task, device := hopper())
    source = Source.of(planner.render(planner.plan({"main": on_wgmma(planner, 1)[0]})))
    with LocalPool(device, ROOT) as pool:
        outcome = pool.run(Sanitize(task=task, source=source, seed=1))
    assert isinstance(outcome, Checked), outcome
    assert outcome.sanitized, outcome
