"""Split-K for the last wave of tiles alone."""

import pytest

from codegen.choices import assert_all_right, options, sort_of, source_of
from ir.references import make_task
from kforge.codegen import Move, Planner, Schedule
from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device
from support import hopper

LAYER = "x[M,K] w[N,K] r[M,N] s[M]", "r[M,N]", "r = r + (x @ w.T) * s[:, None] + np.arange(M)[:, None] % 7", "bfloat16"


def planner_of(device, *shapes):
    return Planner(make_task(*LAYER, {str(x): dict(zip("MNK", x, strict=True)) for x in shapes}), device)


def tails(planner):
    (shape, sizes), *_ = planner.task.shapes.items()
    return [step for step in options(planner, planner.first().shapes[shape].steps[0], sizes) if step.config.split_tail]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_only_the_tuner_takes_it(arch):
    """The largest tiles make a little over one wave."""
    planner = planner_of(emulated(arch), (2176, 2048, 16384))
    plan = planner.apply(planner.first(), Move.WARPGROUP_MMA) or planner.first()
    for each in filter(None, (planner.apply(plan, move) for move in Move)):
        assert not any(step.config.split_tail for schedule in each.shapes.values() for step in schedule.steps)
    tried = [x for trial in planner.trials(plan) for x in trial.schedules if x.steps[0].config.split_tail]
    assert tried
    assert not planner.plan(dict.fromkeys(plan.shapes, tried[0])).other.steps[0].config.split_tail


@pytest.mark.device
def test_it_meets_the_bound(tmp_path):
    """The later shapes have no tail, no head, and too short a K to split."""
    device = local_device()
    if device.capability < 80:
        pytest.skip("needs sm_80")
    device = device if device.is_gpu else device.model_copy(update={"multiprocessors": 5})
    rows = 64 * device.multiprocessors
    planner = planner_of(device, (rows + 70, 40, 1100), (rows, 40, 520), (9, 19, 523), (rows + 70, 40, 24))
    steps = {sort_of(step): step for step in tails(planner) if step.config.tile[:2] == (64, 64)}
    assert_all_right(planner, [Schedule(steps=(steps[Engine.MMA, None],), chained=True)], device, tmp_path)


@pytest.mark.gpu
def test_it_meets_the_bound_on_wgmma(tmp_path):
    device = hopper()
    planner = planner_of(device, (2176, 2048, 4096), (4500, 1000, 2056), (64, 64, 64))
    steps = [step for step in tails(planner) if step.config.engine is Engine.WGMMA]
    assert_all_right(
        planner, [Schedule(steps=(x,), chained=True) for x in steps[:: len(steps) // 8 + 1]], device, tmp_path
    )


@pytest.mark.exhaustive
def test_it_builds_for_wgmma():
    planner = planner_of(emulated(), (2176, 2048, 4096))
    step = next(each for each in tails(planner) if sort_of(each) == (Engine.WGMMA, EpilogueSchedule.DIRECT))
    assert build_library(planner.task, source_of(planner, [Schedule(steps=(step,))]), emulated()).built.notes == ()
