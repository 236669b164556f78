"""WgmmaGemm with two warpgroups that take whole tiles in turn. Without Hopper it is only built."""

import pytest

from codegen.choices import assert_all_right, options, source_of
from codegen.losses import loss, step_of
from codegen.test_chunks import GPT2, HOPPER
from ir.references import make_task
from kforge.codegen import Planner, Schedule
from kforge.codegen.designs import Designs
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from support import hopper

# Blocks get one tile, an odd number and an even one. The last rows leave a lower half empty.
SHAPES = {"many": {"M": 4100, "N": 3336, "K": 328}, "few": {"M": 300, "N": 200, "K": 72}}
TASKS = {
    "source": ("a[M,K] b[K,N] c[N] r[M,N]", "y[M,N]", "y = np.tanh(a @ b + c) * r"),
    "two_loads": ("a[K,M] b[N,K] h[M,N] r[M,N]", "y[M,N] z[M,N]", "z = a.T @ b.T + h\ny = z * r"),
    "dual": ("a[M,K] b[N,K] c[N,K]", "y[M,N]", "y = np.tanh(a @ b.T) * (a @ c.T)"),
}


def ping_pongs(name, device):
    """Each such kernel, alone and in a cluster of two rows."""
    planner = Planner(make_task(*TASKS[name], "bfloat16", SHAPES), device)
    (step,) = planner.first().shapes["many"].steps
    steps = (x for x in options(planner, step, SHAPES["many"]) if getattr(x.config, "ping_pong", False))
    chosen = (x for x in steps if x.config.cluster[1] == 1 and x.config.raster_group == 8)
    return planner, [Schedule(steps=(each,), chained=True) for each in chosen]


@pytest.mark.gpu
@pytest.mark.parametrize("name", TASKS)
def test_it_meets_the_bound(name, tmp_path):
    device = hopper()
    assert_all_right(*ping_pongs(name, device), device, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["source", "dual"])
def test_it_builds_with_no_note_from_ptxas(name):
    """With two loads the widest tile spills a few registers."""
    planner, schedules = ping_pongs(name, emulated())
    built = build_library(planner.task, source_of(planner, schedules), emulated()).built
    assert sum(kernel.matrix == "wgmma" for kernel in built.kernels) >= 2
    assert built.notes == ()


@pytest.mark.parametrize(("k", "is_chosen"), [(768, True), (8192, False)])
def test_a_large_result_takes_it_at_a_short_k_only(k, is_chosen):
    task = make_task("a[M,K] b[N,K]", "y[M,N]", "y = a @ b.T", "bfloat16", {"main": {"M": 8192, "N": 8192 * 3, "K": k}})
    (step,) = Designs(Planner(task, HOPPER)).by_shape["main"][0].steps
    assert step.config.ping_pong == is_chosen


def test_tma_adds_up_the_weights_gradient_of_a_loss():
    planner = Planner(step_of(loss(sizes=GPT2)).forward, HOPPER)
    assert "PingPong<kforge::StagedSums<" in planner.render(
        planner.plan({"main": Designs(planner).by_shape["main"][0]})
    )
