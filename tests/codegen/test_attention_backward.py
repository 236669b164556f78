"""The backward pass in five GEMMs: where it is offered, whether the search reaches it, and whether it is right."""

import random

import pytest

from codegen.attentions import HEADS, POSITIONS, PRODUCT, SOFTMAX, attention, masked, passes_of, random_attention
from codegen.choices import assert_all_right, options, source_of
from codegen.test_attention import GROUPED, GROUPED_HEADS, slow
from codegen.test_attention_wgmma import HOPPER, on_few_blocks, on_wgmma, with_stand_in
from kforge.codegen import Move, Planner
from kforge.codegen.designs import Designs
from kforge.codegen.tuning import replaced
from kforge_toolchain.build.library import build_library
from kforge_toolchain.check.sanitize import sanitize
from kforge_toolchain.device import emulated
from kforge_toolchain.jobs import Sanitize
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.source import Source
from support import ROOT, hopper

PADDED = "(i + 100 >= j) & (d[:, None, None] > -2)", "d[B,S]:int32"


def fused(planner):
    """The schedule, and its step of five GEMMs."""
    schedule = planner.apply(planner.first(), Move.FUSE_PRODUCTS).shapes["main"]
    (step,) = (each for each in schedule.steps if each.fuses and each.kind == "attention")
    return schedule, step


def tilings(planner, has_wgmma):
    """A schedule for each of that engine's configs, the most promising first."""
    (schedule, step), sizes = fused(planner), planner.task.shapes["main"]
    steps = sorted(options(planner, step, sizes), key=lambda each: planner.selector[step].cost(each, sizes))
    return [replaced(schedule, step, on_few_blocks(each)) for each in steps if bool(each.config.moves) == has_wgmma]


def assert_right(task, folder, count, device=None):
    """So many tilings on each engine."""
    planner, rng = Planner(task, device := device or local_device()), random.Random(task.reference)
    found = (tilings(planner, has_wgmma) for has_wgmma in (False, True))
    chosen = [each for own in found for each in rng.sample(own, min(count, len(own)))]
    assert_all_right(planner, chosen, device, folder, with_stand_in)


def engines(schedule):
    return tuple((bool(x.fuses), bool(x.config.moves)) for x in schedule.steps if x.kind == "attention")


# ---- The search


@pytest.mark.parametrize("width", [64, 128])
def test_the_first_round_begins_with_it_and_also_times_two_kernels(width):
    task = passes_of(masked(B=4, H=16, T=2048, S=2048, D=width)).backward
    planner = Planner(task, HOPPER)
    designs = Designs(planner).by_shape["main"]
    assert list(dict.fromkeys(map(engines, designs))) == [((True, True),), ((False, True), (False, True))]
    assert all(planner.knows(planner.plan({"main": each})) for each in designs)
    assert not any(step.fuses for step in planner.plan({"main": designs[0]}).other.steps)


def test_a_deterministic_task_is_never_offered_it():
    task = passes_of(masked().model_copy(update={"deterministic": True})).backward
    planner = Planner(task, HOPPER)
    assert not any(step.fuses for each in Designs(planner).by_shape["main"] for step in each.steps)
    assert planner.apply(planner.first(), Move.FUSE_PRODUCTS) is None


@pytest.mark.parametrize(
    ("scale", "inputs"),
    [("0.25", "q[H,T,D] k[B,H,S,D] v[B,H,S,D]"), ("gains[..., None]", f"{HEADS} gains[B,H,T]")],
    ids=["shared queries", "a sum along the rows"],
)
def test_where_dq_keeps_its_own_kernel(scale, inputs):
    task = attention([f"s = {PRODUCT} * {scale}", SOFTMAX, "y = w @ v"], inputs)
    planner = Planner(passes_of(task).backward, emulated())
    assert planner.apply(planner.first(), Move.FUSE_PRODUCTS) is None


# ---- Results


@pytest.mark.device
@pytest.mark.parametrize("width", [72, *map(slow, (20, 32, 64, 96, 128, 256))])
def test_it_agrees_with_numpy(width, tmp_path):
    """Keys and queries are ragged, some tiles are skipped, and the stages go round more than once."""
    task = passes_of(masked(*PADDED, B=1, H=1, T=300 if width == 72 else 530, S=270, D=width)).backward
    assert_right(task, tmp_path, 1 if width == 72 else 3)


@pytest.mark.device
@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("arch", [None, "sm_80"])
def test_grouped_keys(arch, dtype, tmp_path):
    task = passes_of(attention(GROUPED, *GROUPED_HEADS, dtype, B=2, H=2, G=3, T=70, S=141, D=48)).backward
    assert_right(task, tmp_path, 4, arch and emulated(arch))


@pytest.mark.device
@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(24))
def test_random_scores_and_masks_agree_with_numpy(seed, tmp_path):
    task, _ = random_attention(seed)
    if "gains" in task.reference:
        pytest.skip("dQ keeps its own kernel")
    sizes = task.shapes["main"] | {"B": 2, "H": 1, "T": 530, "S": 523}
    assert_right(passes_of(task.model_copy(update={"shapes": {"main": sizes}})).backward, tmp_path, 1)


@pytest.mark.device
@pytest.mark.exhaustive
def test_an_epilogue_of_dq_may_read_dk_and_dv(tmp_path):
    task = attention(["s = x @ x.swapaxes(-1, -2) / 16", SOFTMAX, "y = w @ x"], "x[B,H,T,D]", B=1, H=2, T=150, D=64)
    assert_right(passes_of(task).backward, tmp_path, 1)


@pytest.mark.device
@pytest.mark.exhaustive
def test_the_keys_past_the_end_of_a_tile_add_nothing(tmp_path):
    """Their products are zero, which is so far above every row's maximum that their weights overflow."""
    lines = [POSITIONS, "s = (np.abs(q) + 3) @ (-3 - np.abs(k)).swapaxes(-1, -2)", SOFTMAX, "y = w @ v"]
    assert_right(passes_of(attention(lines, dtype="float32", B=1, H=1, T=70, S=41)).backward, tmp_path, 2)


@pytest.mark.parametrize(
    ("arch", "width"), [("sm_90a", 128), slow("sm_90a", 64), slow("sm_80", 64), slow("sm_80", 128)]
)
def test_the_designs_do_not_spill_and_ptxas_serializes_no_gemm(arch, width):
    task = passes_of(attention(GROUPED, *GROUPED_HEADS, B=8, T=4096, S=4096, D=width)).backward
    planner = Planner(task, device := emulated(arch))
    schedules = tilings(planner, False)[:1] + tilings(planner, True)[:1]
    built = build_library(task, source_of(planner, schedules), device).built
    assert sum(kernel.matrix == "wgmma" for kernel in built.kernels) == (arch == "sm_90a")
    assert built.notes == () and not any(kernel.spill_bytes for kernel in built.kernels)


@pytest.mark.gpu
@pytest.mark.parametrize(("direction", "width"), [("forward", 64), ("backward", 128)])
def test_the_sanitizers_find_nothing_in_the_kernels_with_tma(direction, width):
    task = getattr(passes_of(masked(*PADDED, B=1, H=2, T=300, S=270, D=width)), direction)
    planner = Planner(task, device := hopper())
    schedules = tilings(planner, True) if direction == "backward" else on_wgmma(planner, 1)
    schedule = next(each for each in schedules if each.steps[-1].config.KERNEL == "TmaFlash")
    source = Source.of(planner.render(planner.plan({"main": schedule})))
    assert sanitize(device, ROOT, Sanitize(task=task, source=source, seed=1, thorough=False)).sanitized
