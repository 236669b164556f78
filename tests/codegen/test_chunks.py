"""Logits that are made and used up in chunks of rows."""

from pathlib import Path

import numpy as np
import pytest

from codegen.emulate import DEVICE, run
from codegen.losses import SIZES, VARIANTS, loss, pair_of, small_chunks, step_of
from codegen.test_compile import compile_quietly
from ir.references import make_task
from kforge.codegen import Move, Planner
from kforge.compiler.frontend.passes import split_pair
from kforge.compiler.kernels.chunked.rows import ChunkRowConfig
from kforge.compiler.kernels.gemm.config import Engine, EpilogueSchedule
from kforge_toolchain.jobs import Check
from kforge_toolchain.outcomes import Checked
from kforge_toolchain.pools.local import LocalPool, local_device
from kforge_toolchain.source import Source
from kforge_toolchain.task.draw import Data, draw_inputs
from support import ROOT

HOPPER = DEVICE.model_copy(update={"name": "H100"})
GPT2 = {"B": 16, "T": 1024, "K": 768, "V": 50257}
LOOP = ["chunk_product", "chunk_rows", "chunk_product", "chunk_product"]


def loop_of(planner):
    return [step.kind for step in planner.first().other.steps if step.kind.startswith("chunk_")]


def assert_passes(task, change=lambda planner, plan: plan, stages=("small", "timed")):
    with LocalPool(local_device(), ROOT) as pool:
        planner = Planner(task, pool.device)
        plan = planner.first()
        plan = (pool.device.is_gpu and planner.apply(plan, Move.WARPGROUP_MMA)) or plan
        assert loop_of(planner)[:4] == LOOP
        source = Source.of(planner.render(change(planner, plan)))
        for stage in stages:
            outcome = pool.run(Check(task=task, source=source, seed=1, stage=stage))
            assert isinstance(outcome, Checked), outcome


def keeping(kept_bytes):
    def change(planner, plan):
        main, config = plan.shapes["main"], ChunkRowConfig(blocks=16, kept_bytes=kept_bytes)
        steps = tuple(x.model_copy(update={"config": config}) if x.kind == "chunk_rows" else x for x in main.steps)
        return plan.model_copy(update={"shapes": {"main": main.model_copy(update={"steps": steps})}})

    return change


@pytest.mark.device
@small_chunks()
def test_every_variant_at_once_with_rows_that_do_not_fit_on_chip():
    """Three chunks, of which the last is short. A row has kept vectors, batches, single vectors and a ragged end."""
    assert_passes(step_of(loss(*VARIANTS, sizes=SIZES | {"V": 1979})).forward, keeping(1024), ["timed"])


@pytest.mark.exhaustive
@pytest.mark.device
@pytest.mark.parametrize("variants", [(), *((each,) for each in VARIANTS)], ids="+".join)
@small_chunks()
def test_a_variant(variants):
    assert_passes(step_of(loss(*variants)).forward, stages=["timed", "small"][: 1 if variants else 2])


@pytest.mark.exhaustive
@pytest.mark.device
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@small_chunks()
def test_a_backward_pass_that_makes_the_logits_again(dtype):
    assert_passes(split_pair(pair_of(loss("bias", dtype=dtype)), Path()).backward, stages=["timed"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_takes_three_gemms_and_one_pass_over_the_logits(variant):
    planner = Planner(step_of(loss(variant, sizes=GPT2)).forward, HOPPER)
    program = planner.selector.program
    assert loop_of(planner) == LOOP + ["chunk_columns"] * (variant == "bias")
    others = [each for each in program.cover.regions if not program.is_chunked(each)]
    assert not any(program.loop.logits.shape[-1] in each.shape[-1:] for each in others if len(each.shape) > 1)
    assert [program.buffers[x].dtype.size for x in program.intermediates if program.loop.holds(x)] == [2, 2]


def test_an_odd_vocabulary_keeps_tma_for_every_gemm():
    planner = Planner(step_of(loss(sizes=GPT2)).forward, HOPPER)
    plan = planner.apply(planner.first(), Move.WARPGROUP_MMA)
    configs = [step.config for step in plan.shapes["main"].steps if step.kind == "chunk_product"]
    assert [(x.engine, x.padded, x.unaligned) for x in configs] == [(Engine.WGMMA, False, False)] * 3
    assert configs[0].epilogue is EpilogueSchedule.TMA_STORE
    assert "if (p.K == 768 && p.V == 50257" in (text := planner.render(plan))
    assert "p.V % 8" not in text
    assert planner.apply(plan, Move.OVERLAP) is None
    assert not any(trial.alone for trial in planner.trials(plan, {"main": ["chunk_rows_dflat", "product_z"]}))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_it_builds_without_spills(arch, tmp_path):
    assert compile_quietly(step_of(loss("bias", "cap", sizes=GPT2)).forward, arch, tmp_path, only="main") == (0, "")


@small_chunks()
def test_a_nan_reaches_its_own_row_unless_that_is_ignored():
    task = step_of(loss()).forward
    planner, inputs = Planner(task, DEVICE), draw_inputs(task, Path(), SIZES, Data(0))
    inputs["labels"][2, 5:7] = -100, 1
    inputs["x"][2, 5:7, 0] = np.nan
    general = planner.first().model_copy(update={"shapes": {}})
    (outputs,) = run(task, planner.render(general), [(SIZES, inputs)])
    assert np.argwhere(np.isnan(outputs["x_gradient"]).any(-1)).tolist() == [[2, 6]]
    assert not outputs["x_gradient"][2, 5].any()
    assert np.isnan(outputs["y"])


@small_chunks()
def test_logits_that_are_compared_are_not_rounded():
    """All of a row's would be equal in bfloat16."""
    reference = "z = x @ w.T\nd = np.where(z == z.max(1)[:, None], 1.0, 0) @ w"
    task = make_task("x[B,K] w[V,K]", "d[B,K]", reference, "bfloat16", {"main": SIZES})
    planner, inputs = Planner(task, DEVICE), draw_inputs(task, Path(), SIZES, Data(0))
    inputs["x"][:], inputs["w"][:] = 1, 1
    inputs["w"][7, 0] += 2**-7
    assert loop_of(planner) == LOOP[:3]
    (outputs,) = run(task, planner.render(planner.first().model_copy(update={"shapes": {}})), [(SIZES, inputs)])
    assert (outputs["d"] == inputs["w"][7]).all()


@pytest.mark.parametrize(("inputs", "size"), [("x[B,K] w[V,K]", 2), ("x[B,K]:float32 w[V,K]:float32", 4)])
@small_chunks()
def test_the_logits_of_a_log_sum_exp_have_their_operands_type(inputs, size):
    reference = "z = x @ w.T\ntop = z.max(1)[:, None]\nd = np.exp(z - np.where(np.isinf(top), 0, top)) @ w"
    program = Planner(make_task(inputs, "d[B,K]", reference, "bfloat16", {"main": SIZES}), DEVICE).selector.program
    assert program.buffers[program.loop.logits].dtype.size == size


@pytest.mark.parametrize(
    ("outputs", "rest"),
    [
        ("d[B,K] p[B,V]", "p = e\nd = e @ w"),
        ("d[B,K]", "d = (e / e.sum(0)) @ w"),
        ("d[B,K]", "d = (e * (e @ w).sum(1)[:, None]) @ w"),
        ("d[B,K]", "d = (e + e[::-1]) @ w"),
        ("w[V,K]", "w = w - e.T @ x"),
    ],
    ids=["they are an output", "a sum over all rows", "a result comes back", "other rows", "an update in place"],
)
@small_chunks()
def test_logits_stay_whole_where_a_chunk_is_not_enough(outputs, rest):
    def planner(outputs, rest):
        reference = f"z = x @ w.T\ne = np.exp(z - z.max(1)[:, None])\n{rest}"
        return Planner(make_task("x[B,K] w[V,K]", outputs, reference, "bfloat16", {"main": SIZES}), DEVICE)

    assert loop_of(planner("d[B,K]", "d = e @ w")) == LOOP[:3]
    assert loop_of(planner(outputs, rest)) == []
