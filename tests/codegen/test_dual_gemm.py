"""Dual GEMMs: which are fused, that the planner can work with them, and that their kernels meet the bound."""

import pytest

from codegen.choices import assert_all_right, options, sample, sort_of, source_of
from ir.references import make_task
from kforge.codegen import Move, Plan, Planner, Schedule
from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device
from support import hopper

LARGE = {"M": 4096, "H": 4096, "K": 2048}
GATED = "h = a / (1 + np.exp(-a)) * b"
# Inputs, outputs, reference, type, and the regions that are fused.
CASES = {
    "saved": (
        "x[M,K] u[H,K] v[2*H,K] c[H]",
        "a[M,H] b[M,H] h[M,H]",
        f"a, b = x @ u.T + c, x @ v[H:].T\n{GATED}",
        "bfloat16",
        "a h",
    ),
    "split_result": (
        "x[M,K] w[K,2*H] c[2*H]",
        "z[M,2*H] h[M,H]",
        f"z = x @ w + c\na, b = np.split(z, 2, axis=-1)\n{GATED}",
        "float16",
        "z h",
    ),
    "split_weights": (
        "x[M,K] w[K,2*H] r[M,H]",
        "h[M,H]",
        f"u, v = w[:, :H], w[:, H:]\na, b = x @ u, x @ v\n{GATED} + r",
        "float16",
        "v a h",
    ),
    "backward": (
        "x[K,M] u[K,H] v[K,H] dh[M,H]",
        "da[M,H] db[M,H]",
        "a, b = x.T @ u, x.T @ v\nda, db = dh * b * (1 - np.tanh(a) ** 2), dh * np.tanh(a)",
        "bfloat16",
        "b da",
    ),
    "split_rows": ("x[M,K] w[2*H,K]", "h[M,H]", f"a, b = np.split(x @ w.T, 2, axis=1)\n{GATED}", "bfloat16", "z h"),
    "float32": ("x[M,K] w[2*H,K]", "h[M,H]", f"z = x @ w.T\na, b = z[:, :H], z[:, H:]\n{GATED}", "float32", "z h"),
}
PORTABLE = [(Engine.MMA, None), (Engine.SKINNY, None)]
HOPPER = [(Engine.WGMMA, EpilogueSchedule.TMA_STORE), (Engine.WGMMA, EpilogueSchedule.DIRECT)]


def planner_of(name, *shapes, device=None):
    task = make_task(*CASES[name][:4], {f"shape_{at}": sizes for at, sizes in enumerate(shapes)})
    return Planner(task, device or emulated())


def steps_of(plan):
    return next(iter(plan.shapes.values())).steps


@pytest.mark.parametrize("name", CASES)
def test_the_regions_that_are_fused(name):
    plan = planner_of(name, LARGE | {"M": 4} if name == "float32" else LARGE).first()
    (step,) = steps_of(plan)
    assert not step.parts
    assert step.fuses == tuple(each.name for each in plan.other.steps)
    assert len(step.fuses) == len(CASES[name][-1].split())


def test_tma_fetches_no_source_that_is_as_wide_as_both_halves():
    reference = f"z = x @ w + r\na, b = np.split(z, 2, axis=-1)\n{GATED} + q"
    task = make_task("x[M,K] w[K,2*H] r[M,2*H] q[M,H]", "z[M,2*H] h[M,H]", reference, "float16", {"main": LARGE})
    planner = Planner(task, emulated())
    (own,) = steps_of(planner.first())
    staged = next(step for step in options(planner, own, LARGE) if sort_of(step) == HOPPER[0])
    text = planner.render(Plan(shapes={}, other=Schedule(steps=(staged,))))
    assert "/*source=*/p.q" in text
    assert "load_source(p.q" in text


@pytest.mark.parametrize(
    ("outputs", "reference"),
    [
        ("h[H,H]", "h = (x @ u) * (v @ u)"),
        ("h[H,H]", "h = (x @ u) * (x @ v.T)"),
        ("h[H,H]", "h = x @ (x @ u)"),
        ("u[H,H]", "u = (x @ u) * (x @ v)"),
        ("h[H,H]", "z = x @ w\nh = z[:, ::2] * z[:, 1::2]"),
        ("h[H,H]", "z = x @ w\nh = z[:, :H] * z[:, H:].T"),
        ("h[H,H]", "z = x @ w\nh = z[:, :H] * z[::-1, H:]"),
    ],
    ids=["left", "layout", "operand", "in place", "stride", "turned half", "other rows"],
)
def test_what_is_no_dual_gemm(outputs, reference):
    task = make_task("x[H,H] u[H,H] v[H,H] w[H,2*H]", outputs, reference, "float16", {"main": {"H": 2048}})
    assert not any(step.fuses for step in steps_of(Planner(task, emulated()).first()))


@pytest.mark.parametrize(
    "reference", ["h = (x @ u) * (x @ v).T", "a = x @ u\nh = (x @ v) * a + a.sum(axis=0)"], ids=["turned", "between"]
)
def test_what_needs_other_tiles_stays_out_of_the_epilogue(reference):
    task = make_task("x[H,H] u[H,H] v[H,H]", "h[H,H]", reference, "float16", {"main": {"H": 2048}})
    last = steps_of(Planner(task, emulated()).first())[-1]
    assert last.kind != "product"
    assert last.regions == ("h",)


def test_halves_that_are_not_aligned_stay_apart():
    planner = planner_of("split_result", LARGE | {"H": 4100})
    assert not any(step.fuses for step in steps_of(planner.first()))
    planner = planner_of("split_result", LARGE | {"H": 8192})
    assert "p.H % 8 == 0) enqueue_shape_0" in planner.render(planner.first())


def test_moves_keep_a_dual_gemm_and_the_tuner_may_part_it():
    planner = planner_of("saved", LARGE)
    plan = planner.apply(planner.first(), Move.WARPGROUP_MMA)
    assert list(map(sort_of, steps_of(plan))) == [(Engine.WGMMA, EpilogueSchedule.TMA_STORE)]
    (trial,) = planner.trials(plan, {"shape_0": ["product_a_with_h"]})
    parted = planner.tuned(plan, [(trial, next(each for each in trial.schedules if each.steps[0].parts))])
    assert "Paired" not in planner.render(parted)
    for start in (plan, parted):
        for move in Move:
            moved = planner.apply(start, move) or start
            assert planner.knows(Plan.model_validate_json(moved.model_dump_json()))
            assert any(step.fuses for step in steps_of(moved)) == (move is not Move.SIMPLIFY)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.device if name == "split_result" else pytest.mark.gpu) for name in CASES],
)
def test_portable_dual_gemms_meet_the_bound(name, tmp_path):
    """Where a half's columns are neighbours in memory, they must start on a multiple of 8."""
    odd = name not in ("split_result", "split_weights")
    shapes = [{"M": 20, "H": 72, "K": 776}, {"M": 131, "H": 16 + 3 * odd, "K": 67}, {"M": 1, "H": 8 + 2 * odd, "K": 2}]
    device = local_device()
    if device.capability < 80:
        pytest.skip("needs sm_80")
    room = {"shared_bytes_per_block": device.shared_bytes_per_block}
    planner = planner_of(name, *shapes, device=emulated().model_copy(update=room))
    *before, last = planner.first().shapes["shape_0"].steps
    parts = [step for step in planner.first().other.steps if step.name in last.fuses]
    apart = Schedule(steps=(*before, planner.selector[last].unfused(parts)))
    assert_all_right(planner, [*sample(planner, PORTABLE, 4 if device.is_gpu else 1), apart], device, tmp_path)


def test_dual_gemms_on_wgmma_build_with_no_note_from_ptxas():
    planner = planner_of("split_result", LARGE)
    built = build_library(planner.task, source_of(planner, sample(planner, HOPPER, 1)), emulated()).built
    assert [kernel.matrix for kernel in built.kernels] == ["wgmma"] * 2
    assert built.notes == ()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if name != "float32"])
def test_dual_gemms_on_wgmma_meet_the_bound(name, tmp_path):
    device = hopper()
    planner = planner_of(name, {"M": 3000, "H": 1672, "K": 584}, {"M": 136, "H": 40, "K": 72}, device=device)
    chosen = Schedule(
        steps=steps_of(planner_of(name, LARGE).apply(planner_of(name, LARGE).first(), Move.WARPGROUP_MMA))
    )
    assert_all_right(planner, [chosen, *sample(planner, HOPPER, 4)], device, tmp_path)


@pytest.mark.device
def test_siblings_of_one_width_are_a_pair(tmp_path):
    inputs, outputs = "x[M,K] wq[Q,K] wk[H,K] wv[V,K] c[V] r[M,H]", "q[M,Q] k[M,H] v[M,V]"
    reference = "q, k, v = x @ wq.T, x @ wk.T * r, x @ wv.T + c"
    sizes = {"M": 70, "K": 72, "Q": 80, "H": 40, "V": 40}
    planner = Planner(make_task(inputs, outputs, reference, "bfloat16", {"main": sizes}), emulated())
    schedule = planner.first().shapes["main"]
    assert [step.regions for step in schedule.steps if not step.parts] == [("q",), ("k", "v")]
    assert "p.H == p.V" in planner.render(planner.first())
    assert_all_right(planner, [schedule], local_device(), tmp_path)
