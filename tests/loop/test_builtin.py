"""The built-in Judge and Coder, on made-up profiles."""

import dataclasses

from kforge.codegen import Move, Plan, Planner
from kforge.loop.builtin_coder import BuiltinCoder
from kforge.loop.builtin_judge import BuiltinJudge
from kforge.loop.findings import findings
from kforge.loop.profiler import diagnose
from kforge.loop.roles import Brief, Past, Refusal
from kforge.record.describe import diagnosis_text
from kforge.record.history import Attempt
from kforge.record.types import Advice, Candidate
from kforge_toolchain.device import emulated
from kforge_toolchain.examiner import Report
from kforge_toolchain.floor import Floor
from kforge_toolchain.outcomes import Built, KernelProfile, KernelStats, Profile, Times, Work
from kforge_toolchain.task import load_task
from support import ROOT

TASK = load_task(ROOT / "tasks/mlp_backward.yaml").task
DEVICE = emulated().model_copy(update={"name": "Some GPU"})
FLOORS = dict.fromkeys(TASK.shapes, Floor(us=10, bound="compute", work=Work(flops=1e9, bytes=1e6)))
PLANNER = Planner(TASK, DEVICE)


def times(**medians):
    return Times(samples={shape: (medians.get(shape, 100),) * 9 for shape in TASK.shapes})


def candidate(number, plan):
    return Candidate(id=number, author="builtin", digest=str(number), plan=plan.model_dump(mode="json"))


def brief(matrix, past=(), **metrics):
    stats = KernelStats(
        symbol="s", name="product_dx", registers=64, shared_bytes=0, stack_bytes=0, spill_bytes=0, matrix=matrix
    )
    report = Report(verdict="correct", seed=0, built=Built(kernels=(stats,)), times=times())
    launch = KernelProfile(symbol="s", metrics={"duration_ns": 9e4, "blocks": 1000, **metrics})
    diagnosis = diagnose(report, Profile(shapes={"wide": (launch,)}), FLOORS)
    attempt = Attempt(id=9, round=9, parent=1, repair=False)
    return Brief(TASK, DEVICE, attempt, candidate(1, PLANNER.first()), None, report, diagnosis, tuple(past))


def advise(brief):
    return BuiltinJudge().advise(brief)[1]


def test_float32_is_sent_to_tensor_cores_where_the_card_has_tf32_and_never_to_wgmma():
    task, t4 = load_task(ROOT / "tasks/mlp_backward_fp32.yaml").task, emulated("sm_75")

    def moves(matrix, device):
        return {each.move for each in findings(brief(matrix, fma=40, tensor=0, dram=2).diagnosis, task, device)}

    assert Move.TENSOR_CORES in moves(None, DEVICE) - moves(None, t4)
    assert not {Move.TENSOR_CORES, Move.WARPGROUP_MMA} & moves("mma", DEVICE)


def test_the_move_follows_from_the_figures():
    assert advise(brief(None, fma=40, tensor=0, dram=2)).move == "tensor_cores"
    assert advise(brief("mma", fma=2, tensor=40, dram=10)).move == "warpgroup_mma"
    assert advise(brief("wgmma", tensor=20, dram=10, blocks=16)).move == "more_splits"
    assert advise(brief("wgmma", tensor=40, dram=10, l2=80)).move == "larger_tiles"
    advice = advise(brief("wgmma", tensor=30, dram=30, stall_long_scoreboard=9))
    assert (advice.move, advice.kernel, advice.targets) == ("more_stages", "product_dx", {"wide": ("product_dx",)})
    assert "9.0 warps wait on memory" in advice.evidence[0]


def test_a_missing_metric_is_not_zero():
    lacking = brief("wgmma", tensor=90)
    assert "| 90% (tensor) | 90% | - | - |" in diagnosis_text(lacking.diagnosis)
    assert advise(lacking).move == "rewrite"


def test_a_move_that_lost_is_not_advised_again():
    past = []
    for expected in ("more_splits", "smaller_tiles", "stop"):
        advice = advise(brief("wgmma", past, tensor=20, dram=10, blocks=16))
        assert advice.move == expected
        lost = Report(verdict="correct", seed=0, times=times(wide=110), rival_times=times())
        past.append(Past(1, advice, None, candidate(2, PLANNER.first()), lost))


def test_a_gain_at_one_shape_is_kept_though_its_candidate_lost():
    other = PLANNER.apply(PLANNER.first(), Move.WARPGROUP_MMA)
    mixed = Report(verdict="correct", seed=0, times=times(wide=150, narrow=80), rival_times=times())
    tried = Advice(bottleneck="", move="warpgroup_mma", advice="")
    situation = brief("wgmma", [Past(1, tried, None, candidate(2, other), mixed)], tensor=90)
    advice = advise(situation)
    draft = BuiltinCoder().write(situation, advice)
    shapes = Plan.model_validate(draft.plan).shapes
    assert (advice.move, draft.also_from) == ("merge", (2,))
    assert (shapes["wide"], shapes["narrow"]) == (PLANNER.first().shapes["wide"], other.shapes["narrow"])


def test_the_coder_declines_a_move_that_changes_nothing():
    situation = brief("mma")
    refusal = BuiltinCoder().write(situation, Advice(bottleneck="", move="tensor_cores", advice=""))
    assert isinstance(refusal, Refusal)
    assert refusal.ask_again
    older = dataclasses.replace(situation, parent=Candidate(id=1, author="builtin", digest="", plan={"older": "form"}))
    assert BuiltinCoder().write(older, Advice(bottleneck="", move="overlap", advice="")).plan
