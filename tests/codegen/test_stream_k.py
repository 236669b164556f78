"""Stream-K: all blocks share the K steps of the last wave of tiles."""

import random
from pathlib import Path

import pytest

from codegen.choices import assert_all_right, options, sort_of, source_of, with_config
from codegen.emulate import assert_right
from ir.references import make_task
from kforge.codegen import Move, Plan, Planner, Schedule
from kforge.compiler.kernels.gemm.config import Engine
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.task import Signature
from support import hopper

LAYERS = {
    "in_place": ("x[M,K] w[N,K] r[M,N] s[M]", "r[M,N]", "r = r + (x @ w.T) * s[:, None] + np.arange(N) % 7"),
    "weight_gradient": ("x[K,M] w[K,N]", "r[M,N]", "r = x.T @ w"),
}


def planner_of(layer, device, *shapes):
    sizes = {str(x): dict(zip("MNK", x, strict=True)) for x in shapes}
    return Planner(make_task(*LAYERS[layer], "bfloat16", sizes), device)


def streamed(planner):
    """The most promising first."""
    (shape, sizes), *_ = planner.task.shapes.items()
    rivals = planner.selector[planner.first().shapes[shape].steps[0]].rivals(sizes)
    return [step for step in rivals if step.config.stream_k]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_only_the_tuner_takes_it(arch):
    planner = planner_of("weight_gradient", emulated(arch), (2304, 2304, 16384))
    plan = planner.apply(planner.first(), Move.WARPGROUP_MMA) or planner.first()
    for each in filter(None, (planner.apply(plan, move) for move in Move)):
        assert not any(step.config.stream_k for schedule in each.shapes.values() for step in schedule.steps)
    tried = [x for trial in planner.trials(plan) for x in trial.schedules if x.steps[0].config.stream_k]
    tuned = planner.plan(dict.fromkeys(plan.shapes, tried[0]))
    assert planner.knows(Plan.model_validate_json(tuned.model_dump_json()))
    assert not tuned.other.steps[0].config.stream_k


def test_whole_waves_have_no_use_for_it():
    device = emulated()
    planner = planner_of("in_place", device, (128 * device.multiprocessors, 1024, 4096))
    assert not any(step.config.tile[:2] == (128, 256) for step in streamed(planner))


@pytest.mark.device
@pytest.mark.parametrize(
    ("layer", "tile", "blocks"),
    [
        ("in_place", (64, 64), 1),
        pytest.param("weight_gradient", (128, 128), 1, marks=pytest.mark.exhaustive),
        pytest.param("in_place", (128, 16), 2, marks=pytest.mark.exhaustive),
        pytest.param("weight_gradient", (64, 128), 3, marks=pytest.mark.exhaustive),
    ],
)
def test_it_meets_the_bound(layer, tile, blocks, tmp_path):
    """A wave and a tail; only a tail; no tail; one tile for all; fewer shares than blocks; too short a K to share."""
    device = local_device()
    if device.capability < 80:
        pytest.skip("needs sm_80")
    device = device if device.is_gpu else device.model_copy(update={"multiprocessors": 5})
    (m, n), wave = tile, device.multiprocessors * blocks
    shapes = [(m * (wave + 2) + 6, n - 3, 715), (m * (wave - 1), n, 600), (m * wave, n, 72), (9, n - 7, 1523)]
    planner = planner_of(layer, device, *shapes, (m, 2 * n, 200), (m + 70, n, 24))
    (shape, sizes), *_ = planner.task.shapes.items()
    own = options(planner, planner.first().shapes[shape].steps[0], sizes)
    step = next(x for x in own if sort_of(x) == (Engine.MMA, None) and x.config.tile[:2] == tile)
    assert_all_right(planner, [Schedule(steps=(with_config(step, stream_k=blocks),), chained=True)], device, tmp_path)


def test_persistent_clusters_take_each_step_once():
    task = make_task("x[M,K] w[N,K]", "y[M,N]", "y = x @ w.T", shapes={"main": {"M": 8, "N": 8, "K": 8}})
    signature, rng = Signature(task), random.Random(0)
    text = Path(__file__).with_name("stream_k.cu").read_text()
    text += f"{signature.workspace_bytes} {{ return enqueue(M, N, K, nullptr, nullptr, nullptr, {{}}); }}\n"
    text += f"{signature.launch} {{ enqueue(M, N, K, x, w, y, {{workspace, stream}}); }}\n"
    shapes = [{"M": rng.randint(1, 200), "N": rng.randint(1, 100), "K": rng.randint(1, 120)} for _ in range(40)]
    assert_right(task, text, shapes, emulated().model_copy(update={"multiprocessors": 15}))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("layer", "arch"), [("in_place", "sm_90a"), ("weight_gradient", "sm_80")])
def test_it_builds_with_no_spill(layer, arch):
    planner = planner_of(layer, emulated(arch), (2304, 2304, 16384))
    best = [Schedule(steps=(step,)) for step in {sort_of(x): x for x in reversed(streamed(planner))}.values()]
    assert len(best) == (3 if arch == "sm_90a" else 1)
    assert build_library(planner.task, source_of(planner, best), emulated(arch)).built.notes == ()


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS)
def test_it_meets_the_bound_on_wgmma(layer, tmp_path):
    device = hopper()
    planner = planner_of(layer, device, (2304, 2304, 8192), (4504, 1000, 2056), (264, 520, 9000), (64, 64, 64))
    steps = [step for step in streamed(planner) if step.config.engine is Engine.WGMMA]
    chosen = steps[:: len(steps) // 12 + 1]
    assert_all_right(planner, [Schedule(steps=(x,), chained=True) for x in chosen], device, tmp_path)
