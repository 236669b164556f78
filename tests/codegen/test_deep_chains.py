"""Deep narrow networks: the forward pass is one kernel, and the backward pass moves few bytes."""

import pytest

from codegen.choices import assert_all_right, options
from codegen.test_b2b_gemm import chains, fused
from ir.references import make_task
from kforge.codegen import Planner, Schedule
from kforge.compiler.frontend.passes import choices
from kforge.compiler.schedule.work import bytes_of
from kforge.workflows.optimize.saved_tensors import ranked
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.task.backward import Backward

HOPPER = emulated("sm_90a").model_copy(update={"name": "card"})


def network(widths, rows, stored=(), dtype="bfloat16"):
    layers = range(1, len(widths))
    inputs = " ".join(f"w{n}[H{n},H{n - 1}] b{n}[H{n}]" for n in layers)
    lines = [f"h{n} = np.maximum(h{n - 1} @ w{n}.T + b{n}, 0)" for n in layers[:-1]]
    lines.append("y = h{0} @ w{1}.T + b{1}".format(*layers[-2:]))
    outputs = " ".join([f"y[B,H{layers[-1]}]", *(f"h{n}[B,H{n}]" for n in stored)])
    sizes = {"B": rows} | {f"H{n}": width for n, width in enumerate(widths)}
    return make_task(f"h0[B,H0] {inputs}", outputs, "\n".join(lines), dtype, {"main": sizes})


def test_seven_layers_are_one_kernel_that_stores_them_all():
    planner = Planner(network([64, *[128] * 6, 4], 1 << 20, range(1, 7)), HOPPER)
    assert chains(fused(planner)) == [{*(f"h{n}" for n in range(1, 7)), "y"}]


def test_some_layers_are_computed_again_on_chip(tmp_path):
    pair = network([64, *[128] * 4, 4], 1 << 20)
    pair = pair.model_copy(update={"backward": Backward(gradients=tuple(each.name for each in pair.inputs[1:]))})

    def moved(task):
        planner = Planner(task, HOPPER)
        kernels = [planner.selector[step].kernel for step in fused(planner).shapes["main"].steps]
        tensors = [{*(read.node for read in x.region.reads), *x.region.writes} - x.on_chip() for x in kernels]
        return sum(bytes_of(planner.selector.program, each, pair.shapes["main"]) for each in tensors)

    splits = [choice.halves for choice in ranked(choices(pair, tmp_path), HOPPER)]
    best, whole = splits[0], next(each for each in splits if len(each.saved) == 4)
    assert 0 < len(best.saved) < 4
    assert moved(best.forward) + moved(best.backward) < 0.8 * (moved(whole.forward) + moved(whole.backward))


@pytest.mark.device
@pytest.mark.parametrize(
    ("widths", "arch"),
    [((24, 64, 40, 21, 4), "sm_90a"), pytest.param((19, 8, 48, 72, 32), "sm_80", marks=pytest.mark.exhaustive)],
)
def test_each_way_out_meets_the_bound(widths, arch, tmp_path):
    """Whole vectors, a last fragment that is alone and partial, odd rows, and very narrow ones. Blocks take turns."""
    device = local_device()
    if device.capability < 80:
        pytest.skip("needs sm_80")
    device = device if device.is_gpu else emulated(arch).model_copy(update={"multiprocessors": 1})
    task = network(widths, 100_001 if device.is_gpu else 601, (1, 2, 3))
    planner = Planner(task, emulated("sm_86"))
    (step,) = fused(planner).shapes["main"].steps
    found = {(x.config.rows, x.config.warps, x.config.blocks, x.config.stages): x for x in options(planner, step, {})}
    schedules = [Schedule(steps=(found[each],)) for each in [(256, 8, 1, 1), (64, 4, 1, 2)]]
    assert_all_right(planner, schedules, device, tmp_path)
