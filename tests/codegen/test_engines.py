"""Float32 on tensor cores, and the plans of older cards, through the real checker."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from codegen.choices import with_config
from codegen.emulate import run
from ir.references import make_task
from kforge.codegen import Move, Planner, Schedule
from kforge.compiler.kernels.gemm.config import Engine
from kforge_toolchain.build.library import build_library
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.device import emulated
from kforge_toolchain.jobs import Check
from kforge_toolchain.outcomes import Checked
from kforge_toolchain.pools.local import LocalPool, local_device
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from kforge_toolchain.task.draw import Data
from support import ROOT

LAYOUTS = [("M,K", "K,N", "a @ b"), ("M,K", "N,K", "a @ b.T"), ("K,M", "K,N", "a.T @ b"), ("K,M", "N,K", "a.T @ b.T")]
# One of each shape of a warp's tile, and of each count of warps.
TILES = [(128, 128, 32), (128, 64, 16), (64, 64, 32), (128, 16, 16), (16, 128, 32), (16, 64, 64)]
# Rows of whole chunks, of pairs and of single elements, each with whole and ragged tiles and steps.
SHAPES = [{"M": 136, "N": 136, "K": 264}, {"M": 130, "N": 10, "K": 66}, {"M": 17, "N": 131, "K": 259}]
# Each architecture's plan of a shipped task, and the engine that it must have.
OLDER = [
    ("sm_75", "hgemm", Engine.MMA),
    ("sm_86", "hgemm_nn", Engine.MMA),
    ("sm_86", "mlp_backward_fp32", Engine.TF32X3),
]


def assert_passes_small_stage(task, source, device):
    with LocalPool(device, ROOT) as pool:
        outcome = pool.run(Check(task=task, source=source, seed=1, stage="small"))
    assert isinstance(outcome, Checked), outcome
    assert outcome.repeats


def at_every_size(planner, schedule):
    return planner.render(planner.first().model_copy(update={"shapes": {}, "other": schedule}))


@pytest.mark.parametrize(("left", "right", "product"), LAYOUTS)
@pytest.mark.parametrize(("arch", "dtype", "tiles"), [("sm_80", "float32", TILES), ("sm_75", "float16", TILES[::5])])
def test_tiles_and_layouts_meet_the_bound(arch, dtype, tiles, left, right, product, tmp_path):
    """Every GEMM also sums its left operand, and every other one is split.

    Of many tiles, each layout takes every other one, so that each tile meets both layouts of each operand.
    """
    tiles = tiles[LAYOUTS.index((left, right, product)) in (1, 2) :: 2] if len(tiles) > 2 else tiles
    numbers, axis = range(len(tiles)), left.split(",").index("K")
    task = make_task(
        " ".join([f"b[{right}]", *(f"a{i}[{left}]" for i in numbers)]),
        " ".join(f"y{i}[M,N] s{i}[M]" for i in numbers),
        "\n".join(f"y{i}, s{i} = {product.replace('a', f'a{i}')}, a{i}.sum(axis={axis})" for i in numbers),
        dtype,
        {"main": SHAPES[0]},
    )
    planner = Planner(task, emulated(arch))
    plan = planner.first()
    schedule = (planner.apply(plan, Move.FUSE_REDUCTIONS) or plan).shapes["main"]
    gemms = [step for step in schedule.steps if step.kind == "product"]
    assert all(step.config.engine is not Engine.FMA and (step.fuses or axis == 1) for step in gemms)
    steps = [
        with_config(step, tile=tile, stages=2 + i % 3, splits=1 + i % 2)
        for i, (step, tile) in enumerate(zip(gemms, tiles, strict=True))
    ]
    sums = {step.name for step in schedule.steps if step not in gemms}
    text = at_every_size(planner, Schedule(steps=steps + [step for step in plan.other.steps if step.name in sums]))
    cases = [Case(Setting(task, tmp_path, sizes), Data(seed=1)) for sizes in SHAPES]
    for case, outputs in zip(
        cases, run(task, text, [(c.setting.sizes, c.inputs) for c in cases], emulated(arch)), strict=True
    ):
        assert [tensor.name for tensor in task.outputs if case.judge(tensor, outputs[tensor.name])] == []


def test_the_ends_of_float32s_range_are_as_the_header_says():
    sizes, largest = {"M": 5, "N": 1, "K": 1}, np.finfo(np.float32).max
    task = make_task("x[M,K] w[K,N]", "y[M,N]", "y = x @ w", shapes={"main": sizes})
    planner = Planner(task, emulated())
    x = np.array([[np.inf], [largest], [np.nan], [largest * (1 - 2**-11)], [1]], np.float32)
    (outputs,) = run(task, planner.render(planner.first()), [(sizes, {"x": x, "w": np.full((1, 1), 0.5, np.float32)})])
    np.testing.assert_allclose(outputs["y"][:, 0], x[:, 0] / 2, rtol=2**-22)


def older_plan(arch, name, engine):
    """Its first timed shape's schedule, at every size, in a file that builds for no other architecture."""
    task, device = load_task(ROOT / f"tasks/{name}.yaml").task, emulated(arch)
    planner = Planner(task, device)
    plan = planner.first()
    schedule = next(iter((planner.apply(plan, Move.FUSE_REDUCTIONS) or plan).shapes.values()))
    assert {step.config.engine for step in schedule.steps} == {engine}
    guard = f"#ifdef __CUDA_ARCH__\nstatic_assert(__CUDA_ARCH__ == {device.capability}0);\n#endif\n"
    return task, Source.of(guard + at_every_size(planner, schedule))


@pytest.mark.parametrize(
    ("arch", "name", "engine"), [OLDER[0], *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in OLDER[1:])]
)
def test_older_cards_plans_on_the_emulator(arch, name, engine):
    assert_passes_small_stage(*older_plan(arch, name, engine), emulated(arch))


@pytest.mark.gpu
def test_older_cards_plans_through_ptx():
    gpu, checks = local_device(), []
    for arch, name, engine in OLDER:
        if emulated(arch).capability <= gpu.capability:
            checks.append((*older_plan(arch, name, engine), gpu.standing_for(arch)))
    with ThreadPoolExecutor() as builders:
        list(builders.map(lambda check: build_library(*check), checks))
    for check in checks:
        assert_passes_small_stage(*check)


def test_a_card_that_stands_in_gets_its_own_machine_code_from_the_older_ptx():
    task, source = older_plan(*OLDER[0])  # it asserts the older __CUDA_ARCH__
    binary = build_library(task, source, emulated("sm_90").standing_for(OLDER[0][0])).path.read_bytes()
    assert set(re.findall(rb"-arch (sm_\w+)", binary)) == {b"sm_90"}
