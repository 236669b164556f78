"""16-bit rows of odd length, which no wide copy can take as they lie."""

import pytest

from kforge.codegen import Engine, Move, Planner, Schedule
from kforge.codegen.kinds.row_model import Layout
from kforge_toolchain.device import emulated
from kforge_toolchain.examiner import Examiner
from kforge_toolchain.pools.local import LocalPool, local_device
from kforge_toolchain.source import Source
from ops.references import make_task
from support import ROOT


def test_a_long_sum_over_odd_rows_is_worth_padding():
    task = make_task("x[B,I] g[B,H]", "w[I,H]", "w = x.T @ g", "float16", {"main": {"B": 30001, "I": 77, "H": 201}})
    planner = Planner(task, emulated())
    (step,) = planner.apply(planner.first(), Move.WARPGROUP_MMA).shapes["main"].steps
    assert step.engine is Engine.WGMMA
    assert step.padded


@pytest.mark.gpu
def test_a_staged_row_ends_with_its_tensor_under_memcheck():
    reference = "y = x - g * x.sum(1, keepdims=True)\ns = y.sum(0)"
    task = make_task("x[B,H] g[B,H]:float32", "y[B,H] s[H]", reference, "float16", {"main": {"B": 301, "H": 1003}})
    with LocalPool(local_device(), ROOT) as pool:
        if pool.device.capability < 80:
            pytest.skip("stages need sm_80")
        planner = Planner(task, pool.device)
        (kind,) = planner._kinds.values()
        step = next(each for each in kind.space(task.shapes["main"]) if each.stages > 1 and Layout(*each.tile).columns)
        plan = planner.first().model_copy(update={"shapes": {"main": Schedule(steps=(step,))}})
        report = Examiner(pool, task).challenge(Source.of(planner.render(plan)), None)
    assert report.verdict == "correct", report.reason
    assert report.checked.sanitized
