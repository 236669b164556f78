"""Sums of GEMMs: which share their accumulators, and that their kernels meet the bound."""

import pytest

from codegen.choices import assert_all_right, sample
from ir.references import make_task
from kforge.codegen import Planner
from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device
from support import hopper

# Inputs, outputs, reference, type.
CASES = {
    "three": (
        "a[M,K] b[M,L] c[M,K] u[K,N] v[L,N] w[K,N] r[M,N]",
        "y[M,N]",
        "y = r + a @ u + (b @ v + c @ w)",
        "bfloat16",
    ),
    "cell": ("x[M,K] h[M,L] w[N,K] u[N,L] b[N]", "y[M,N]", "y = np.tanh(x @ w.T + b + h @ u.T)", "float16"),
    "gradient": ("a[K,M] b[L,M] u[K,N] v[L,N] y[M,N]", "y[M,N]", "y = y - (a.T @ u + b.T @ v)", "float16"),
    "float32": ("a[M,K] b[M,L] u[K,N] v[L,N]", "y[M,N]", "y = a @ u + b @ v", "float32"),
}


def planner_of(name, shapes, device):
    return Planner(
        make_task(*CASES[name], {str(each): dict(zip("MNKL", each, strict=True)) for each in shapes}), device
    )


@pytest.mark.parametrize("name", CASES)
def test_all_terms_are_one_step(name):
    (schedule,) = planner_of(name, [(2048, 2048, 1024, 512)], emulated()).first().shapes.values()
    (step,) = schedule.steps
    assert not step.parts
    assert len(step.fuses) == CASES[name][2].count("@")


@pytest.mark.parametrize(
    ("outputs", "reference"),
    [
        ("y[H,H]", "y = a @ u - b @ v"),
        ("y[H,H]", "y = a @ u + 2 * (b @ v)"),
        ("y[H,H]", "y = a @ u + b @ v.T"),
        ("y[H,H]", "y = a @ u + (b @ v).T"),
        ("y[H,H]", "t = a @ u\ny = (t + b @ v) * t"),
        ("y[H,H] t[H,H]", "t = a @ u + 1\ny = t + b @ v"),
        ("y[H,H] t[H,H]", "s = a @ u\nt = b @ v\ny = s + t"),
        ("a[H,H]", "a = a @ u + b @ v"),
    ],
    ids=["difference", "scaled", "layout", "turned", "read twice", "part kept", "term kept", "in place"],
)
def test_what_is_no_sum(outputs, reference):
    task = make_task("a[H,H] b[H,H] u[H,H] v[H,H]", outputs, reference, "float16", {"main": {"H": 2048}})
    assert not any(step.fuses for step in Planner(task, emulated()).first().shapes["main"].steps)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.device if name == "three" else pytest.mark.gpu) for name in CASES]
)
def test_portable_sums_meet_the_bound(name, tmp_path):
    """Splits begin and end inside terms, and terms end inside steps."""
    device = local_device()
    if device.capability < 80:
        pytest.skip("needs sm_80")
    room = {"shared_bytes_per_block": device.shared_bytes_per_block}
    planner = planner_of(name, [(9, 40, 648, 264), (70, 19, 67, 130), (1, 1, 1, 1)], emulated().model_copy(update=room))
    sorts = [(engine, None) for engine in (Engine.MMA, Engine.TF32X3, Engine.SKINNY)]
    assert_all_right(planner, sample(planner, sorts, 3 if device.is_gpu else 1), device, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if name != "float32"])
def test_sums_on_wgmma_meet_the_bound(name, tmp_path):
    device = hopper()
    planner = planner_of(name, [(1000, 392, 1096, 328), (3000, 3400, 200, 8)], device)
    assert_all_right(planner, sample(planner, [(Engine.WGMMA, each) for each in EpilogueSchedule], 3), device, tmp_path)
