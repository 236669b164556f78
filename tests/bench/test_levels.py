"""KernelBench's figures by level, on simulated cards."""

import csv
import shutil

import pytest

from kforge.bench.problems import ProblemBench
from kforge.bench.result import Bench, ShapeBench, TaskBench, Timed
from kforge.bench.sheet import sheet
from kforge.bench.table import closing_lines
from kforge.runs.folder import read_history
from kforge.workflows.bench.main import bench
from kforge_toolchain import jobs
from kforge_toolchain.check.shortcuts import shortcut
from kforge_toolchain.errors import InputError
from kforge_toolchain.outcomes import Failure
from kforge_toolchain.task import load_task
from simulated_fleet import SimulatedCard, simulated_fleet, write_suite
from support import ROOT, write_task


def run(targets, before=None, **options):
    card = SimulatedCard(0, before=before)
    with simulated_fleet([card]) as fleet:
        result = bench(targets, _fleet=fleet, **{"peers": ["none"], "max_rounds": 0} | options)
    return result, {job.task.name for job in card.log if hasattr(job, "task")}


def figures(name, speedup, **problem):
    times = {"kforge": 100, "eager": 300 * (speedup or 1), "compile": 100 * (speedup or 1)}
    shape = ShapeBench(sizes={}, floor_us=1, contenders={peer: Timed(time_us=us) for peer, us in times.items()})
    own = {"shapes": {"main": shape}} if speedup else {"error": "no kernel"}
    return TaskBench(task=name, problem=ProblemBench(**{"level": "one", "minutes": 1} | problem), **own)


def test_a_fallback_counts_as_one_and_a_shortcut_not_at_all():
    result = Bench(command="", date="", out="", device="card", arch="sm_90", mode="idle", versions={})
    tasks = [figures("a", 16), figures("b", 0.5), figures("=c", None), figures("d", 50, shortcut="constant")]
    tasks += [TaskBench(task="e", problem=ProblemBench(level="three", whole=True, over_compile=x)) for x in (4, None)]
    for task in tasks:
        result = result.with_task(task, {})
    one, three = result.levels
    assert (one.problems, one.solved, one.shortcuts, one.geometric_mean, one.slower) == (4, 3, ("d",), 2, 1)
    assert (one.fast_p["1"], one.minutes) == (0.3333, 4)
    assert (three.solved, three.geometric_mean, three.fast_p["0"]) == (1, 2, 0.5)
    assert result.kernelbench.problems == 4
    assert any(line.endswith("removes their work: one/d") for line in closing_lines(result))
    rows = [(x["problem"], x["solved"], x["speedup"]) for x in csv.DictReader(sheet(result).splitlines())]
    assert rows[1:3] + rows[5:] == [("b", "True", "0.5"), ("'=c", "False", "1"), ("e", "False", "1")]


@pytest.mark.parametrize(
    ("reference", "why"),
    [
        ("h = x @ w.T\ny = np.tanh((h / 2 + 1).sum(axis=1))", "only a sum"),
        ("h = (x @ w.T).max(axis=1, keepdims=True)\ny = (h - h.mean(axis=1, keepdims=True))[:, 0]", "is constant"),
        ("y = np.maximum(x @ w.T, 0).sum(axis=1)", ""),
        ("y = (x @ w.T).max(axis=1)", ""),
        ("y = np.clip(np.abs(x @ w.T).sum(axis=1), 0, 1)", ""),
    ],
)
def test_a_task_that_can_be_solved_without_its_work_is_found(tmp_path, reference, why):
    task = load_task(write_task(tmp_path, reference, "{x: [R, C], w: [N, C]}", "{y: [R]}", "{R: 9, C: 9, N: 9}")).task
    found = shortcut(task, tmp_path) or ""
    assert why in found
    assert bool(found) == bool(why)


def test_a_bench_goes_on_where_another_machine_left_it(tmp_path):
    def fail(card, job):
        is_last = isinstance(job, jobs.TimePeers) and job.task.name == "t2"
        return Failure(kind="machine", stage="timing", reason="it was taken away") if is_last else None

    there, here = tmp_path / "there", tmp_path / "here"
    there.mkdir()
    first, _ = run([write_suite(there / "suite", 3)], fail, runs_dir=there / "runs")
    shutil.copytree(there, here, copy_function=shutil.copy)
    shutil.rmtree(there)
    again, worked = run([here / "suite"], runs_dir=here / "runs")
    assert (worked, again.exit_status) == ({"t2"}, 0)
    assert [each.run for each in again.tasks] == [each.run.replace(str(there), str(here)) for each in first.tasks]
    assert not list(here.glob("runs/bench-*/bench-1.json"))


def test_tf32_is_allowed_in_the_task_that_both_sides_get(tmp_path):
    suite = write_suite(tmp_path / "suite", 1)
    result, _ = run([suite], tf32=True, runs_dir=tmp_path / "runs")
    assert read_history(tmp_path / result.tasks[0].run).task.allow == ("tf32",)
    assert "TF32 allowed" in closing_lines(result)[-1]
    with pytest.raises(InputError, match="a run is timed as it was searched"):
        run([result.tasks[0].run], tf32=True)
    with pytest.raises(InputError, match="only KernelBench problems"):
        run([suite], whole=True, peers=None)
    with pytest.raises(InputError, match="with no --peers"):
        run([ROOT / "tasks/kernelbench/01_product.py"], whole=True, peers=["none"])


@pytest.mark.exhaustive
def test_a_whole_problem_with_no_region_in_use_is_a_fallback_and_is_kept(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("kforge_toolchain.pools.machine.has_pytorch", lambda: True)
    problem = shutil.copy(ROOT / "tasks/kernelbench/02_tempered_softmax.py", tmp_path)
    options = {"whole": True, "max_minutes": 0, "max_rounds": None, "peers": None, "runs_dir": tmp_path / "runs"}
    result, _ = run([problem], out=tmp_path / "out", **options)
    assert (result.exit_status, result.levels[0].solved, result.levels[0].geometric_mean) == (0, 0, 1)
    assert (tmp_path / "out/bench.csv").read_text().splitlines()[1].startswith(f"{tmp_path.name},")
    assert run([problem], out=tmp_path / "out", **options)[0].tasks == result.tasks
