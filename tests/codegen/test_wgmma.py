"""WgmmaGemm in each of its layouts, epilogue schedules and clusters. Without Hopper it is only built."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from codegen.choices import sort_of
from ir.references import make_task
from kforge.codegen import Move, Planner, Schedule
from kforge.codegen.tuning import Trial
from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from kforge_toolchain.evaluator import Evaluator
from kforge_toolchain.outcomes import Swept
from kforge_toolchain.pools.local import LocalPool, local_device
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from support import ROOT, examine, hopper, write_task

WHOLE, ODD = {"M": 1000, "N": 392, "K": 1096}, {"M": 333, "N": 251, "K": 1001}
SHAPES = {"few tiles": WHOLE, "many": {"M": 5000, "N": 3400, "K": 1160}}
BATCHES = {"ragged": {"B": 3, "M": 200, "N": 136, "K": 1096}, "many": {"B": 70, "M": 264, "N": 328, "K": 72}}
HEADS = "y = a.reshape(B, M, 3, K).swapaxes(1, 2) @ b.reshape(B, N, 3, K).transpose(0, 2, 3, 1)"
TASKS = [
    ("a[M,K] b[N,K] c[N]", "y[M,N] z[M,N]", "z = a @ b.T + c\ny = np.maximum(z, 0)", "float16", SHAPES),
    ("a[M,K] b[K,N] h[M,N] r[M,N] v[M]", "y[M,N]", "y = (a @ b) * (h > 0) + r * v[:, None]", "bfloat16", SHAPES),
    ("a[K,M] b[K,N] y[M,N]", "y[M,N] s[M]", "y = y - a.T @ b\ns = a.sum(axis=0)", "bfloat16", SHAPES),
    ("a[K,M] b[N,K] h[N,M]", "y[M,N]", "y = a.T @ b.T + h.T * (np.arange(N) % 3)", "float16", SHAPES),
    ("a[M,K] b[N,K]", "y[M,N]:float32", "y = a @ b.T", "float16", {"few tiles": WHOLE}),
    ("a[K,M] b[N,K] c[N]", "y[M,N] s[M]", "y = a.T @ b.T + c\ns = a.sum(axis=0)", "float16", {"odd": ODD}),
    ("a[M,K] b[K,N] h[M,N]", "y[M,N]:float32 z[M,N]", "y = a @ b\nz = y * h", "bfloat16", {"odd": ODD}),
    ("a[B,M,K] b[B,K,N] c[N]", "y[B,M,N]", "y = np.tanh(a @ b + c)", "float16", BATCHES),
    ("a[B,M,3*K] b[B,N,3*K]", "y[B,3,M,N]", HEADS, "bfloat16", BATCHES),
    (
        "a[B,K,M] b[B,N,K+8]",
        "y[M,B,N]",
        "y = np.einsum('bkm,bnk->bmn', a, b[..., 8:]).swapaxes(0, 1)",
        "float16",
        BATCHES,
    ),
]


def sample(arguments, kernels_of_each):
    """The task, and a file that chooses among some kernels of each epilogue schedule, each in up to 20 divisions."""
    task, rng = make_task(*arguments), random.Random(arguments[2])
    planner = Planner(task, emulated())
    plan, shape = planner.apply(planner.first(), Move.FUSE_REDUCTIONS) or planner.first(), next(iter(task.shapes))
    steps, by_kernel = plan.shapes[shape].steps, {}
    for rival in planner.selector[steps[0]].rivals(task.shapes[shape]):
        by_kernel.setdefault(rival.code, []).append(rival)
    chosen = []
    for epilogue in EpilogueSchedule:
        kernels = [each for each in by_kernel.values() if sort_of(each[0]) == (Engine.WGMMA, epilogue)]
        for divisions in rng.sample(kernels, min(len(kernels), kernels_of_each)):
            chosen += rng.sample(divisions, min(len(divisions), 20))
    trial = Trial(shape, tuple(Schedule(steps=(step, *steps[1:]), chained=True) for step in chosen))
    return task, Source.of(planner.render_trial(trial)), len(chosen)


@pytest.mark.parametrize(
    "arguments", [TASKS[0], TASKS[2], TASKS[5], TASKS[8], pytest.param(TASKS[7], marks=pytest.mark.exhaustive)]
)
def test_each_epilogue_schedule_builds_with_no_note_from_ptxas(arguments):
    task, source, _ = sample(arguments, 1)
    built = build_library(task, source, emulated()).built
    assert sum(kernel.matrix == "wgmma" for kernel in built.kernels) >= 2
    assert built.notes == ()


@pytest.mark.parametrize(("k", "is_offered"), [(72, True), (68, False)])
def test_aligned_batches_are_left_to_the_tuner(k, is_offered):
    planner = Planner(make_task(*TASKS[8][:4], {"main": BATCHES["many"] | {"K": k}}), emulated())
    assert planner.apply(planner.first(), Move.WARPGROUP_MMA) is None
    (trial,) = (each for each in planner.trials(planner.first()) if len(each.schedules) > 2)
    hopper = [each for each in trial.schedules if each.steps[0].config.engine is Engine.WGMMA]
    assert bool(hopper) == is_offered
    for schedule in hopper[:1]:
        (step,) = schedule.steps
        assert "K % 8 == 0" in " ".join(planner.selector[step].kernel.conditions(step.config)).replace("p.", "")


@pytest.mark.gpu
def test_layouts_epilogues_and_clusters_meet_the_bound():
    def sweep(arguments):
        task, source, choices = sample(arguments, 4)
        return [Evaluator(pool, task).sweep(source, shape, choices) for shape in task.shapes]

    hopper()
    with LocalPool(local_device(), ROOT) as pool, ThreadPoolExecutor() as threads:
        outcomes = [each for found in threads.map(sweep, TASKS) for each in found]
    assert [each for each in outcomes if not isinstance(each, Swept) or each.dropped] == []


@pytest.mark.device
def test_an_epilogue_composes_all_that_it_can(tmp_path):
    task = write_task(
        tmp_path,
        "z = x @ w.T + b\ny = np.maximum(z, 0) + r\nrows, columns = y.sum(axis=1), y.sum(axis=0)",
        "{x: [M, K], w: {shape: [N, K], scale: 0.05}, b: [N], r: [M, N]}",
        "{y: [M, N], z: [M, N], rows: [M], columns: [N]}",
        "{M: 5000, N: 1000, K: 328}",
        dtype="float16",
        constraints="[N % 8 == 0, K % 8 == 0]",
    )
    if local_device().is_gpu:
        hopper()
    report = examine(task, Source.read(Path(__file__).with_name("composed.cu")), "challenge")
    assert report.verdict == ("correct" if local_device().is_gpu else "unchecked"), report.reason


def test_a_kernel_written_for_an_earlier_device_library_still_builds():
    text = (ROOT / "tests/formats/run-1-timed/best.cu").read_text()
    built = build_library(load_task(ROOT / "tasks/mlp_backward.yaml").task, Source.of(text), emulated()).built
    assert {kernel.matrix for kernel in built.kernels} == {None, "mma", "wgmma"}
