"""Rotary embeddings in their projection's epilogue: which forms are taken, and that their kernels meet the bound."""

import pytest

from codegen.choices import assert_all_right, options, sort_of, source_of
from ir.references import make_task
from kforge.codegen import Move, Plan, Planner, Schedule
from kforge.codegen.designs import Designs
from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device
from support import hopper

LARGE = {"B": 4, "T": 2048, "H": 16, "K": 2048}
SMALL = [{"B": 2, "T": 37, "H": 3, "K": 40}, {"B": 1, "T": 130, "H": 1, "K": 19}]
HEADS = "q = (x @ w.T).reshape(B, T, H, D)\n"
HALVES = "a, b = q[..., : D // 2], q[..., D // 2 :]\n"
TURNED = HALVES + "y = q * c[:, None] + np.concatenate([-b, a], -1) * s[:, None]"
BY_PARTS = "c, s = c[:, None], s[:, None]\nparts = [a * c - b * s, a * s + b * c]\n"
WHOLE, HALF = "c[T,D] s[T,D]", "c[T,D//2] s[T,D//2]"
# A head's width, the inputs besides x and w, the outputs, and the reference.
CASES = {
    "half_split": (64, WHOLE, "y[B,T,H,D]", HEADS + TURNED),
    "interleaved": (
        32,
        HALF,
        "y[B,T,H,D]",
        f"{HEADS}a, b = q[..., 0::2], q[..., 1::2]\n{BY_PARTS}y = np.stack(parts, -1).reshape(B, T, H, D)",
    ),
    "wide_and_saved": (
        128,
        f"{HALF} bias[H*D]",
        "z[B,T,H*D] y[B,T,H,D]",
        f"z = x @ w.T + bias\nq = z.reshape(B, T, H, D)\n{HALVES}{BY_PARTS}y = np.concatenate(parts, -1)",
    ),
    "heads_first": (16, WHOLE, "y[B,H,T,D]", f"{HEADS}{TURNED}\ny = y.swapaxes(1, 2)"),
    "rolled": (32, WHOLE, "y[B,T,H,D]", f"{HEADS}y = q * c[:, None] + np.roll(q, D // 2, -1) * s[:, None]"),
    "partial": (
        96,
        "c[T,16]:float32 s[T,16]:float32",
        "y[B,T,H,D]",
        f"{HEADS}a, b = q[..., :16], q[..., 16:32]\n{BY_PARTS}y = np.concatenate([*parts, q[..., 32:]], -1)",
    ),
    "by_position": (
        64,
        "c[8,D] s[8,D] at[B,T]:int32",
        "y[B,T,H,D]",
        f"{HEADS}{HALVES}y = q * c[at][:, :, None] + np.concatenate([-b, a], -1) * s[at][:, :, None]",
    ),
    "repeated": (
        32,
        f"{WHOLE} k[B,2*H,T,D]",
        "o[B,2*H,T,D]",
        f"{HEADS}{TURNED}\ny = np.repeat(y.swapaxes(1, 2), 2, axis=1)\nz = k @ y.swapaxes(2, 3) / 64\n"
        "e = np.exp(z - z.max(-1, keepdims=True))\no = e / e.sum(-1, keepdims=True) @ k",
    ),
    "attended": (
        64,
        f"{WHOLE} k[B,H,T,D]",
        "o[B,H,T,D]",
        f"{HEADS}q = q.swapaxes(1, 2)\n{HALVES}y = q * c + np.concatenate([-b, a], -1) * s\n"
        "z = y @ k.swapaxes(2, 3) / 64\ne = np.exp(z - z.max(-1, keepdims=True))\no = e / e.sum(-1, keepdims=True) @ k",
    ),
}


def planner_of(case, *shapes, dtype="bfloat16"):
    width, inputs, outputs, reference = case
    sizes = {f"shape_{at}": {"D": width} | each for at, each in enumerate(shapes)}
    constraints = ["D % 2 == 0", "D >= 34" if "32:" in reference else "D >= 2"]
    task = make_task(f"x[B,T,K] w[H*D,K] {inputs}", outputs, reference, dtype, sizes, constraints=constraints)
    return Planner(task, emulated())


def fused(plan, shape="shape_0"):
    return [step for step in plan.shapes[shape].steps if step.fuses]


@pytest.mark.parametrize("name", CASES)
def test_the_tuner_times_it_against_its_parts(name):
    planner = planner_of(CASES[name], LARGE)
    plan = planner.apply(planner.first(), Move.WARPGROUP_MMA)
    (step,) = fused(plan)
    assert planner.knows(Plan.model_validate_json(plan.model_dump_json()))
    rivals = {x for trial in planner.trials(plan) for each in trial.schedules for x in each.steps if x.fuses}
    assert {bool(each.parts) for each in rivals} == {True, False}
    by_tma = (Engine.WGMMA, EpilogueSchedule.TMA_STORE) in {sort_of(each) for each in rivals if not each.parts}
    assert by_tma == (name != "heads_first")
    assert not step.parts


def projections(**sizes):
    """Of queries, and of grouped keys and values, on Hopper."""
    reference = "def rotated(q):\n    return q * c[:, None] + np.roll(q, 64, -1) * s[:, None]\n"
    reference += "q, k = (rotated((x @ w.T).reshape(T, -1, 128)) for w in (wq, wk))\nv = x @ wv.T"
    inputs = "x[T,K] wq[4096,K] wk[1024,K] wv[1024,K] c[T,128] s[T,128]"
    task = make_task(inputs, "q[T,32,128] k[T,8,128] v[T,1024]", reference, "bfloat16", {"main": sizes})
    return Planner(task, emulated().model_copy(update={"name": "H100"}))


def joined(planner, schedule):
    launches = (each for step in schedule.steps for each in step.launches)
    return tuple(type(planner.selector[each].kernel).__name__ for each in launches if each.fuses)


def test_the_first_round_times_it_against_a_dual_gemm_and_without_it():
    planner = projections(T=8192, K=4096)
    found = {joined(planner, each) for each in Designs(planner).by_shape["main"]}
    assert found == {("RotaryGemm", "RotaryGemm"), ("RotaryGemm", "DualGemm"), ("DualGemm",)}


def test_keys_that_are_rotated_apart_still_share_a_dual_gemm():
    planner = projections(T=128, K=4096)
    assert joined(planner, planner.first().shapes["main"]) == ("DualGemm",)


def test_it_keeps_no_gemm_from_wgmma():
    """Only a plain GEMM pads its operands for TMA."""
    favourite, *_ = Designs(projections(T=4096, K=1004)).by_shape["main"]
    gemms = (each for step in favourite.steps for each in step.launches if each.kind == "product")
    assert {each.config.engine for each in gemms} == {Engine.WGMMA}


@pytest.mark.parametrize(
    ("width", "reference"),
    [
        (96, HEADS + TURNED),
        (8, HEADS + TURNED),
        (64, f"{HEADS}y = q * np.roll(q, 8, -1)"),
        (64, f"{HEADS}y = q * q[..., ::-1]"),
        (64, f"{HEADS}y = q * np.roll(q, 1, 2)"),
        (64, f"{HEADS}y = q * np.roll(q, (1, 32), (1, 3))"),
        (64, f"{HEADS}y = q * np.roll(q, 32, -1) * np.roll(q, 16, -1)"),
    ],
    ids=["48 apart", "4 apart", "shifted", "flipped", "next head", "next row", "two distances"],
)
def test_what_another_thread_holds_is_not_taken(width, reference):
    assert fused(planner_of((width, WHOLE, "y[B,T,H,D]", reference), LARGE).first()) == []


@pytest.mark.device
def test_the_epilogue_may_read_a_reduction(tmp_path):
    reference = f"r = (x * x).mean(-1)[:, :, None, None]\nq = (x @ w.T).reshape(B, T, H, D) / np.sqrt(r)\n{TURNED}"
    planner = planner_of((32, WHOLE, "y[B,T,H,D]", reference), SMALL[0])
    assert [bool(step.parts) for step in fused(planner.first())] == [False]
    assert_all_right(planner, [planner.first().shapes["shape_0"]], local_device(), tmp_path)


def test_another_width_and_a_skinny_gemm_keep_their_kernels():
    planner = planner_of(CASES["half_split"], LARGE, LARGE | {"D": 128}, LARGE | {"B": 1, "T": 1})
    assert [len(fused(planner.first(), shape)) for shape in planner.task.shapes] == [1, 0, 0]


@pytest.mark.device
@pytest.mark.parametrize(
    "name",
    [x if x in ("interleaved", "wide_and_saved") else pytest.param(x, marks=pytest.mark.exhaustive) for x in CASES],
)
def test_it_meets_the_bound(name, tmp_path):
    device = local_device()
    if device.capability < 80:
        pytest.skip("needs sm_80")
    planner = planner_of(CASES[name], *SMALL, dtype="float16" if name == "rolled" else "bfloat16")
    (own,), steps = fused(planner.first()), planner.first().shapes["shape_0"].steps
    found = {
        x.config.tile.n: x
        for x in options(planner, own, planner.task.shapes["shape_0"])
        if not x.config.moves - {Move.TENSOR_CORES}
    }
    chosen = [found[n] for n in dict.fromkeys([min(found), max(found)])]
    schedules = [Schedule(steps=tuple(step if x is own else x for x in steps)) for step in chosen]
    assert_all_right(planner, schedules, device, tmp_path)


def on_wgmma(planner):
    """The best of each epilogue schedule."""
    (own,), steps = fused(planner.first()), planner.first().shapes["shape_0"].steps
    rivals = [x for x in planner.selector[own].rivals(planner.task.shapes["shape_0"]) if not x.parts]
    best = {sort_of(x): x for x in reversed(rivals) if x.config.engine is Engine.WGMMA}
    return [Schedule(steps=tuple(step if x is own else x for x in steps)) for step in best.values()]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_it_builds_for_wgmma_with_no_spill(name):
    planner = planner_of(CASES[name], LARGE)
    built = build_library(planner.task, source_of(planner, on_wgmma(planner)), emulated()).built
    assert built.notes == ()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_it_meets_the_bound_on_wgmma(name, tmp_path):
    device = hopper()
    planner = planner_of(CASES[name], {"B": 3, "T": 1001, "H": 7, "K": 584}, {"B": 1, "T": 70, "H": 1, "K": 72})
    assert_all_right(planner, on_wgmma(planner), device, tmp_path)
