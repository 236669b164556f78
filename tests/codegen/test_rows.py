"""Row kernels: what they take in, how they are laid out, and that every layout agrees with NumPy."""

import random
import re

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from codegen import graphs
from codegen.choices import options, with_config
from codegen.emulate import DEVICE, assert_right
from ir.references import make_task
from kforge.codegen import Move, Plan, Planner, Schedule
from kforge_toolchain.device import emulated
from kforge_toolchain.jobs import Check
from kforge_toolchain.outcomes import Checked
from kforge_toolchain.pools.local import LocalPool, local_device
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from support import ROOT

SHIPPED = ["rmsnorm_forward", "rmsnorm_backward", "layernorm_forward", "layernorm_backward", "softmax", "cross_entropy"]
# Thread groups within a warp and of several warps, on rows that are aligned and rows that are not.
SHAPES = {
    "short": {"M": 301, "N": 24},
    "short_odd": {"M": 150, "N": 13},
    "long": {"M": 11, "N": 776},
    "long_odd": {"M": 35, "N": 643},
}
OTHER_SHAPES = [{"M": 1, "N": 1}, {"M": 290, "N": 3}, {"M": 9, "N": 264}, {"M": 19, "N": 2101}]


@pytest.fixture(scope="module")
def pool():
    with LocalPool(local_device(), ROOT / "tasks") as pool:
        yield pool


def shipped(name):
    return load_task(ROOT / f"tasks/{name}.yaml").task


def kinds(inputs, outputs, reference, shape=None):
    task = make_task(inputs, outputs, reference, shapes={"main": shape or {"B": 4096, "H": 512}})
    return [step.kind for step in Planner(task, DEVICE).first().other.steps]


def every_way(task, device, rng):
    """A plan in which the timed shapes hold their rows in different ways, and few blocks take many rows each."""
    planner = Planner(task, device)
    (general,) = planner.first().other.steps

    def schedule(step):
        return Schedule(steps=[with_config(step, grid=min(step.config.grid, 2))])

    shapes = {}
    for (shape, sizes), stages in zip(task.shapes.items(), rng.sample(range(4), 4), strict=True):
        kept = [step for step in options(planner, general, sizes) if step.config.columns and step.config.vectors <= 3]
        shapes[shape] = schedule(rng.choice([step for step in kept if step.config.stages == stages] or kept))
    return Plan(shapes=shapes, other=schedule(general))


def assert_passes_check(pool, task, text):
    for stage in ("small", "timed") if pool.device.is_gpu else ("small",):
        outcome = pool.run(Check(task=task, source=Source.of(text), seed=1, stage=stage))
        assert isinstance(outcome, Checked), outcome


def assert_every_way_is_right(pool, task, rng):
    """On a CPU the check has no stage for the timed shapes."""
    text = Planner(task, pool.device).render(every_way(task, pool.device, rng))
    if pool.device.is_gpu:
        assert_passes_check(pool, task, text)
    else:
        assert_right(task, text, [*task.shapes.values(), *OTHER_SHAPES, *reversed(task.shapes.values())], least_scale=1)


@pytest.mark.device
@seed(20262)
@graphs.examples(5)
@given(graphs.row_tasks(SHAPES), st.integers(0, 999))
def test_random_row_graphs(pool, task, draw):
    assert_every_way_is_right(pool, task, random.Random(draw))


@pytest.mark.device
def test_a_masked_softmax_in_place_with_a_column_total(pool):
    reference = """
        masked = np.where(np.arange(N) >= N // 2, x, -np.inf)
        e = np.exp(masked - masked.max(axis=1, keepdims=True))
        moved = x.mean(axis=0) + w
        x = e / e.sum(axis=1, keepdims=True) * N / 8
    """
    task = make_task("x[M,N] w[N]", "x[M,N] moved[N]", reference, shapes=SHAPES)
    assert_every_way_is_right(pool, task, random.Random(1))


@pytest.mark.device
@pytest.mark.parametrize("name", SHIPPED)
def test_the_first_plan_passes_the_check(pool, name):
    planner = Planner(shipped(name), pool.device)
    assert_passes_check(pool, planner.task, planner.render(planner.first()))


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_task_is_one_step_that_holds_its_row(name):
    task = shipped(name)
    planner = Planner(task, DEVICE)
    (step,) = planner.first().shapes["main"].steps
    dimension, columns = list(task.shapes["main"].items())[-1]
    text = planner.render(planner.first())
    assert step.config.columns == columns
    assert text.count(f"p.{dimension} == {columns}") == 1
    assert "queue.take<" not in text


def test_column_reductions_join_a_kernel_that_reads_the_same_tensor():
    assert kinds("x[B,H] g[B,H]", "b[H] y[B,H]", "b = g.sum(0)\ny = np.tanh(x) * g") == ["rows"]
    assert kinds("x[B,H]", "s[H] m[H]", "s, m = (x * x).sum(0), x.max(0)") == ["rows"]
    assert kinds("x[B,H]", "s[H]", "s = (x / x.sum(1)[:, None]).sum(0)") == ["rows"]


def test_a_gather_from_gathered_rows_needs_no_step_of_its_own():
    reference = "rows = table[ids]\ny = rows.sum(1) - rows[np.arange(B), ids]"
    assert kinds("table[H,H] ids[B]:int32", "y[B]", reference) == ["rows"]


def test_other_column_reductions_stay_steps_of_their_own():
    assert kinds("x[B,H]", "s[H]", "s = x.sum(0)") == ["columns"]
    assert kinds("x[B,H] g[B,H]", "y[B,H] b[H]", "y, b = 2 * x, g.sum(0)") == ["pointwise", "columns"]
    assert kinds("x[B,H]", "y[B,H]", "y = x - x.mean(0)") == ["axes"]
    assert kinds("x[B,H]", "y[B,H] v[H]", "y, v = 2 * x, x.var(0)") == ["axes"]
    too_long = {"B": 64, "H": 1 << 17}
    assert kinds("x[B,H]", "y[B,H] b[H]", "y, b = 2 * x, x.sum(0)", too_long) == ["pointwise", "columns"]


def test_elementwise_work_on_odd_rows_is_one_long_row_or_a_row_kernel():
    odd = {"B": 4096, "H": 4097}
    assert kinds("x[B,H] w[H]", "y[B,H]", "y = x * w", odd) == ["rows"]
    planner = Planner(make_task("x[B,H]", "y[B,H]", "y = 2 * x", shapes={"main": odd}), DEVICE)
    assert "Pointwise job = {1, p.B * p.H}" in planner.render(planner.first())


@pytest.mark.parametrize(
    ("dtype", "last", "calls"),
    [
        ("bfloat16", "y", {"fast_exp", "inverse_e_sum"}),
        ("float32", "y", {"expf", "inverse_e_sum"}),
        ("bfloat16", "np.floor(y * 10)", {"expf"}),
    ],
)
def test_cheaper_arithmetic_only_where_it_cannot_show(dtype, last, calls):
    reference = f"e = np.exp(x)\ne_sum = e.sum(1, keepdims=True)\ny = e / e_sum\nz = {last}"
    planner = Planner(make_task("x[B,H]", "z[B,H]", reference, dtype), DEVICE)
    assert set(re.findall(r"fast_exp|expf|inverse_e_sum", planner.render(planner.first()))) == calls


def test_exp_is_kept_on_a_short_row_and_summed_online_on_a_long_one():
    def call(columns):
        planner = Planner(shipped("softmax").model_copy(update={"shapes": {"main": {"B": 4096, "H": columns}}}), DEVICE)
        return re.search(r"(\w+)<kforge::(\w+)", planner.render(planner.first()).split("Schedules")[1]).groups()

    assert call(4096) == ("keeping_run_y", "PersistentReduction")
    assert call(50257) == ("run_y", "PersistentReduction")
    assert call(1 << 21) == ("online_run_y", "LoopedReduction")


def test_moves_change_a_row_kernel_and_turing_has_no_stages():
    planner = Planner(shipped("layernorm_backward"), DEVICE)
    first = planner.first()
    (old,) = first.shapes["main"].steps
    assert planner.apply(first, Move.LARGER_TILES).shapes["main"].steps[0].config.vectors > old.config.vectors
    assert planner.apply(first, Move.FEWER_STAGES).shapes["main"].steps[0].config.stages < old.config.stages
    assert planner.apply(first, Move.SIMPLIFY).shapes["main"] == first.other
    assert Planner(shipped("layernorm_backward"), emulated("sm_75")).first().shapes["main"].steps[0].config.stages == 0
