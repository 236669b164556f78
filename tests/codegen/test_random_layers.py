"""Random layers round GEMMs: that they reach each fusion, and agree with NumPy."""

import functools

import pytest
from hypothesis import given, seed

from codegen import graphs
from codegen.choices import assert_all_right, source_of
from kforge.codegen import Move, Planner
from kforge.compiler.kernels.b2b_gemm import mma_model
from kforge.compiler.kernels.b2b_gemm.kernel import B2bGemm
from kforge.compiler.kernels.gemm.config import Engine
from kforge.compiler.kernels.gemm.dual import DualGemm
from kforge.compiler.kernels.gemm.summed import SummedGemm
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device

FUSIONS = (
    "adapter",
    "turned operand",
    "hoisted factor",
    "stored sum",
    "rounded output",
    "siblings",
    "deep chain",
    "tf32",
)


def reached(planner, schedule):
    program, steps = planner.selector.program, [each for step in schedule.steps for each in step.launches]
    kernels = [planner.selector[step].kernel for step in steps]
    terms = [each for x in kernels if isinstance(x, SummedGemm) for each in x.region.anchors]
    duals = [x.fusion.parts for x in kernels if isinstance(x, DualGemm)]
    found = (
        any(str(each.over[0]) == "R" for each in terms),
        any(edge.node.op == "copy" for each in terms for edge in each.operands),
        any(len(gemms) == 1 for gemms in program.totals.values()),
        any(gemms[1:] and total in program.intermediates for total, gemms in program.totals.items()),
        any(each.op == program.task.dtype.value for each in program.operands),
        any(parts[0] not in program.cover.needs(parts[1]) for parts in duals),
        any(isinstance(x, B2bGemm) and mma_model.is_deep(x.chain) for x in kernels),
        any(getattr(step.config, "engine", None) is Engine.TF32 for step in steps),
    )
    return {name for name, is_found in zip(FUSIONS, found, strict=True) if is_found}


@functools.cache
def cases():
    """Each task's first schedule and that with back-to-back GEMMs, and the fusions that each holds."""
    found = []

    @seed(27)
    @graphs.examples(60)
    @given(graphs.layer_tasks())
    def draw(task):
        planner = Planner(task, emulated("sm_80"))
        for plan in filter(None, [planner.first(), planner.apply(planner.first(), Move.FUSE_PRODUCTS)]):
            found.append((planner, plan.shapes["main"], reached(planner, plan.shapes["main"])))

    draw()
    return found


def shortest_with(fusion):
    return min((case for case in cases() if fusion in case[2]), key=lambda case: len(case[1].steps))[:2]


def test_they_reach_every_fusion():
    assert set().union(*(fusions for *_, fusions in cases())) == set(FUSIONS)


@pytest.mark.device
@pytest.mark.parametrize(
    "fusion",
    [pytest.param(x, marks=() if x in ("turned operand", "stored sum") else pytest.mark.exhaustive) for x in FUSIONS],
)
def test_they_meet_the_bound(fusion, tmp_path):
    device = local_device()
    if device.capability < 80:
        pytest.skip("needs sm_80")
    planner, schedule = shortest_with(fusion)
    assert_all_right(planner, [schedule], device if device.is_gpu else planner.device, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("fusion", ["turned operand", "siblings", "deep chain"])
def test_they_build_for_sm_80(fusion):
    planner, schedule = shortest_with(fusion)
    assert build_library(planner.task, source_of(planner, [schedule]), planner.device).built.notes == ()
