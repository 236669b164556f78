"""The built-in agents' search as a whole, on a simulated H200: what it tries, in which order, and what it spares."""

import json
import os
import re
import threading
from pathlib import Path

import pytest

from endpoint import endpoint, error
from kforge.runs.folder import read_history
from kforge_toolchain import jobs
from simulated_gpu import PlannedPool, SimulatedPool, kernel, kernels, optimize, resume, schedule_in
from support import ROOT, events, write_task

ROWS = "y = x / x.sum(axis=1, keepdims=True)"
MLP = {
    "inputs": "{x: [B, I], h: [B, H], w1: [H, I], w2: [O, H], dy: [B, O]}",
    "outputs": "{dx: [B, I], dw1: [H, I], db1: [H]}",
    "dtype": "bfloat16",
}
WIDE, NARROW = "{B: 8192, I: 1024, H: 4096, O: 1024}", "{B: 262144, I: 64, H: 128, O: 16}"


def mlp(folder):
    reference = "dh = (dy @ w2) * (h > 0)\ndx = dh @ w1\ndw1 = dh.T @ x\ndb1 = dh.sum(axis=0)"
    task = write_task(folder, reference, **MLP, shape=WIDE)
    task.write_text(task.read_text().replace(f"{{main: {WIDE}}}", f"{{wide: {WIDE}, narrow: {NARROW}}}"))
    return task


def is_fused(code):
    return "_narrow" in code


def price(code):
    return 40 if is_fused(code) else 100 if "Wgmma" in code else 900 if "FmaGemm" in code else 200


def test_only_the_compilers_kernels_are_taken_to_cache_nothing(tmp_path):
    with endpoint(kernels("10 us")) as server:
        optimize(tmp_path, server, pool := PlannedPool(), max_rounds=1, judge_model="builtin", no_builtin=False)
    checks = [job for job in pool.jobs if isinstance(job, jobs.Check) and job.only is None]
    assert {job.source.text[:6] for job in checks if not job.stateless} == {"// 100", "// 10 "}
    assert {"kforge's built-in Coder" in job.source.text for job in checks if job.stateless} == {True}
    folders = ("toolchain/kforge_toolchain/include", "agents/kforge/codegen", "agents/kforge/compiler")
    paths = [x for each in folders for x in (ROOT / each).rglob("*") if x.suffix in (".cuh", ".jinja", ".py")]
    variable = re.compile(r"^(?!//|#define).*__(device|constant|managed)__", re.MULTILINE)
    assert [path for path in paths if variable.search(path.read_text())] == []
    static = re.compile(r"^ +(?:static|thread_local) (?!constexpr)[^(\n=]*?(\w+)(?:\[\w*\])*(?: =|;|\{)", re.MULTILINE)
    found = {name for path in paths for name in static.findall(path.read_text())}
    assert found == {"encode", "devices"}  # on the host: a function of the driver, and streams


def search(folder, pool, task=mlp, **options):
    return optimize(folder, pool=pool, task=task(folder), **{"baseline": "1000 us", **options})


def rows(folder):
    return write_task(folder, ROWS, shape="{R: 4096, C: 1024}")


def moves(result):
    return [each["advice"]["move"] for each in events(result.run, "advised")]


def rejects(is_wrong, reason="a race", stage=jobs.Sanitize):
    return lambda job: isinstance(job, stage) and is_wrong(job.source.text) and reason


def test_round_1_takes_every_design_move_and_waits_for_no_build(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    begun = threading.Semaphore(0)

    def hold_the_baseline(job):
        """Until its own build, the first kernel's, 2 sweeps' and 6 trials' have begun."""
        if isinstance(job, jobs.Build) and threading.current_thread() is not threading.main_thread():
            begun.release()
        if isinstance(job, jobs.Check) and not pool.of(jobs.Check):
            assert all(begun.acquire(timeout=20) for _ in range(10))

    pool = PlannedPool(price, hold_the_baseline)
    result = search(tmp_path, pool)
    history = read_history(Path(result.run))
    (advice,), winner = history.attempts[1].advice, history.candidates[result.winner]
    assert (result.winner, result.times_us, moves(result)[1:]) == (1, {"wide": 100, "narrow": 40}, ["tune", "stop"])
    assert advice.moves == ("tensor_cores", "warpgroup_mma", "fuse_reductions", "fuse_products", "overlap")
    assert "FMA pipe 35%" in advice.evidence[0] and all(each.evidence for each in advice.also)
    assert winner.moves == advice.moves[:-1]
    assert [job for job in pool.waited_for if "built-in Coder" in job.source.text] == []
    assert len(pool.of(jobs.Time)) == 3  # the baseline, the winner and its audit
    assert {job.shape for job in pool.of(jobs.Sweep) if job.alone} == {"wide"}


def test_a_sweep_overrules_the_cost_model_and_the_loser_is_not_advised_again(tmp_path):
    result = search(tmp_path, PlannedPool(lambda code: 300 if is_fused(code) else price(code)))
    assert (result.times_us, moves(result)[1:]) == ({"wide": 100, "narrow": 100}, ["tune", "stop"])
    assert "fuse_products" not in read_history(Path(result.run)).candidates[1].moves


@pytest.mark.parametrize(("floor", "profiled"), [(10, ["wide", "narrow"]), (39, ["wide"]), (97, None)])
def test_counters_are_read_only_far_from_the_floor(tmp_path, floor, profiled):
    pool = PlannedPool(lambda code: 100 if floor == 97 else price(code), floor_us=floor)
    search(tmp_path, pool)
    assert [list(job.task.shapes) for job in pool.of(jobs.Inspect)] == [["wide"], *filter(None, [profiled])]


def test_a_row_task_is_never_profiled_until_a_model_takes_over(tmp_path):
    pool = PlannedPool()
    result = search(tmp_path, pool, rows)
    assert (moves(result), pool.of(jobs.Inspect)) == (["rewrite", "tune", "stop"], [])
    assert read_history(Path(result.run)).here.diagnoses[1].skipped == ("main",)
    resume(result.run, pool, model="manual", judge_model="builtin", max_rounds=1)
    assert pool.of(jobs.Inspect) and all(job.lines for job in pool.of(jobs.Inspect))
    assert not read_history(Path(result.run)).here.diagnoses[0].skipped


def test_without_a_gpu_round_1_is_the_best_plan_that_the_emulator_runs(tmp_path):
    result = search(tmp_path, SimulatedPool("cpu"))
    winner = read_history(Path(result.run)).candidates[result.winner]
    assert (winner.id, winner.moves) == (1, ("tensor_cores", "fuse_reductions", "fuse_products"))
    assert moves(result)[1:] == ["stop"]
    timed = resume(result.run, PlannedPool(price))
    assert (timed.winner, timed.times_us) == (3, {"wide": 100, "narrow": 40})


@pytest.mark.parametrize("stage", [jobs.Sanitize, jobs.Build])
def test_a_rejected_fusion_falls_back_to_wgmma_and_is_not_tried_again(tmp_path, stage):
    result = search(tmp_path, PlannedPool(price, rejects(lambda text: "tile_" in text, stage=stage)))
    assert (result.winner, result.times_us, moves(result)[1]) == (2, {"wide": 100, "narrow": 100}, "fall_back")
    assert "fuse_products" not in moves(result)


def test_only_the_shape_that_a_rejection_names_falls_back(tmp_path):
    def is_wrong(text):
        return "void enqueue_wide" in text and "Wgmma" in text.partition("void enqueue_wide")[2].partition("\n}")[0]

    pool = PlannedPool(price, rejects(is_wrong, "at B=77, I=1024, H=4096, O=1024 on usual data: `dx` is wrong"))
    assert search(tmp_path, pool, max_rounds=2).times_us == {"wide": 200, "narrow": 40}


def test_a_leader_that_fails_the_audit_falls_back_too(tmp_path):
    def fault(job):
        return job.stage == "audit" and "tile_" in job.source.text and "an offset overflows"

    assert search(tmp_path, PlannedPool(price, fault)).times_us == {"wide": 100, "narrow": 100}


def test_the_slowest_plan_is_the_last_resort(tmp_path):
    result = search(tmp_path, PlannedPool(price, rejects(lambda text: "MmaGemm" in text)), baseline=None)
    assert (result.status, moves(result)[:4]) == ("finished", ["rewrite", *["fall_back"] * 3])
    assert result.times_us == {"wide": 900, "narrow": 900}


def test_a_rejected_row_kernel_gives_way_to_the_next_best_and_is_not_tuned_back(tmp_path):
    first = Path(search(tmp_path, PlannedPool(), rows, max_rounds=1).run, "best.cu").read_text()
    pool = PlannedPool(lambda code: 50 if code in first else 100, rejects(lambda text: text == first))
    result = search(tmp_path, pool, rows)
    assert (result.winner, moves(result)) == (2, ["rewrite", "fall_back", "tune", "stop"])
    assert "void enqueue_main" in Path(result.run, "best.cu").read_text()  # the slowest plan has only `other`


def test_a_baseline_that_is_the_first_kernel_is_tuned(tmp_path):
    first = Path(search(tmp_path, PlannedPool(), rows, max_rounds=1).run, "best.cu")
    pool = PlannedPool(lambda code: 100 if code in first.read_text() else 50)
    task = tmp_path / "task.yaml"
    task.write_text(task.read_text() + f"\nbaseline: {first}\n")
    assert optimize(tmp_path, pool=pool, task=task, baseline=None).times_us == {"main": 50}


@pytest.mark.parametrize(("time", "gain"), [(99.3, "0.7%"), (98.5, "1.5%")])
def test_a_tuning_that_could_not_earn_a_promotion_is_not_built(tmp_path, time, gain):
    first = Path(search(tmp_path, PlannedPool(), rows, max_rounds=1).run, "best.cu").read_text()
    result = search(tmp_path, PlannedPool(lambda code: 100 if code in first else time), rows)
    assert len(events(result.run, "proposed")) == 2
    assert f"tuning found {gain}, which is too little" in events(result.run, "declined")[0]["reason"]


# ---- Remembered configs


@pytest.fixture
def tuned(tmp_path):
    """A pool's prices, under which tuning has halved the time of a row task."""
    first = Path(search(tmp_path, PlannedPool(), rows, max_rounds=1).run, "best.cu").read_text()
    layout = first.partition("void enqueue_main")[2].partition("<")[2].partition(">")[0]

    def prices(code):
        return 100 if f"<{layout}>" in code else 50

    assert not (tmp_path / "cache").exists()
    assert search(tmp_path, PlannedPool(prices), rows).winner == 2
    return prices


def first_time(folder, pool, reference="out = z / z.sum(axis=1, keepdims=True)", columns=1024, **fields):
    names = {"inputs": "{z: [M, N]}", "outputs": "{out: [M, N]}", "shape": f"{{M: 4096, N: {columns}}}"}
    result = optimize(folder, pool=pool, task=write_task(folder, reference, **names, **fields), max_rounds=1)
    return Path(result.run, "candidates/1.cu").read_text(), result


def test_a_tuned_step_starts_a_search_that_has_it_under_other_names(tmp_path, tuned):
    pool = PlannedPool(tuned)
    text, result = first_time(tmp_path, pool)
    assert result.times_us == {"main": 50} and not pool.of(jobs.Sweep)
    assert {job.stage for job in pool.of(jobs.Check) if job.source.text == text} == {"small", "timed", "audit"}


@pytest.mark.parametrize(
    "other",
    [{"columns": 1032}, {"dtype": "float16"}, {"reference": "out = z / z.max(axis=1, keepdims=True)"}, {"card": "B"}],
)
def test_another_size_type_operation_or_card_starts_afresh(tmp_path, tuned, other):
    card = other.get("card", "Simulated H200")
    other = {name: value for name, value in other.items() if name != "card"}
    text, _ = first_time(tmp_path, PlannedPool(name=card), **other)
    (entry,) = (tmp_path / "cache/configs").iterdir()
    entry.unlink()
    assert first_time(tmp_path, PlannedPool(name=card), **other)[0] == text


@pytest.mark.parametrize("damage", ["cut", "outdated", "a list", "a folder"])
def test_an_entry_that_is_of_no_use_is_ignored(tmp_path, tuned, damage):
    (entry,) = (tmp_path / "cache/configs").iterdir()
    outdated = json.dumps([json.loads(entry.read_text())[0] | {"stages": 77}])
    entry.unlink()
    if damage == "a folder":
        entry.mkdir()
    else:
        entry.write_bytes({"cut": b'{"til\xff', "outdated": outdated.encode(), "a list": b"[]"}[damage])
    result = search(tmp_path, PlannedPool(tuned), rows)
    assert (result.winner, result.times_us) == (2, {"main": 50})
    assert list((tmp_path / "cache/configs").iterdir()) == [entry]


def test_a_remembered_config_that_is_rejected_gives_way_to_the_cost_models(tmp_path, tuned):
    def fault(job):
        is_own = isinstance(job, jobs.Sanitize) and "built-in Coder" in job.source.text
        return is_own and tuned(schedule_in(job.source, "main")) == 50 and "a race"

    result = search(tmp_path, PlannedPool(tuned, fault), rows, max_rounds=2)
    assert (result.winner, result.times_us) == (2, {"main": 100})


# ---- Budgets


@pytest.mark.parametrize("options", [{}, {"model": "manual", "judge_model": "builtin", "no_builtin": False}])
def test_with_no_time_and_no_baseline_there_is_still_a_kernel(tmp_path, options):
    pool = PlannedPool(price, rejects(lambda text: "tile_" in text))
    result = search(tmp_path, pool, baseline=None, max_minutes=0, **options)
    assert (result.status, result.stop_reason, result.times_us) == ("finished", "minutes", {"wide": 100, "narrow": 100})
    assert not pool.of(jobs.Sweep) + pool.of(jobs.Inspect)


@pytest.mark.parametrize("is_waiting", [True, False])
def test_time_in_which_another_process_has_the_card_does_not_count(tmp_path, is_waiting):
    def slow_race(job):
        if isinstance(job, jobs.Time):
            histories[-1].minutes += 10
            pool.waited_seconds += 600 * is_waiting

    histories, pool = [], PlannedPool(fault=slow_race)
    result = search(tmp_path, pool, rows, max_minutes=5, _listener=lambda _, history: histories.append(history))
    assert (result.stop_reason, result.winner) == (("exhausted", 1) if is_waiting else ("minutes", 0))
    assert (result.minutes < 1) == is_waiting
    assert sum(each["seconds"] for each in events(result.run, "waited")) == 1800 * is_waiting


def test_a_run_that_stops_in_mid_round_hands_over_what_has_won_its_race(tmp_path):
    with endpoint([*kernels("50 us"), error(401, "no")]) as server:
        result = optimize(tmp_path, server, width=2, judge_model="builtin", max_rounds=1)
    assert result.status == "stopped"
    assert Path(result.run, "best.cu").read_text().strip() == kernel("50 us")
