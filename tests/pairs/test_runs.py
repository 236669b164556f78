"""Pairs through the real workflows, on a simulated GPU."""

import json
import re
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import kforge
from kforge.bench.comparison_table import comparison_lines
from kforge.runs.folder import read_history
from kforge.runs.group.pair import read_pair
from kforge.workflows.optimize import saved_tensors
from kforge.workflows.report import report
from kforge.workflows.show import show
from kforge_toolchain import jobs, outcomes
from kforge_toolchain.task import load_task
from pairs.layers import ROWS, write_layer
from simulated_gpu import PlannedPool, SimulatedPool, kernel, schedule_in
from support import events, write_task

FIXED = "{inputs: [x, w]}"
NORM = {"shape": "{B: 4096, H: 256, O: 256}"}


class Sweeping(SimulatedPool):
    """A swept half takes 40 µs, and 30 where its tensors hold `rstd` and no `n`. Its job `stops_at` is interrupted."""

    def __init__(self, name="Simulated A", stops_at=None, wrong=None):
        super().__init__(name)
        self._stops_at, self._wrong = stops_at, wrong

    def run(self, job):
        if self._stops_at and self._stops_at(job):
            raise KeyboardInterrupt
        outcome = super().run(job)
        if not isinstance(job, jobs.Sweep):
            return outcome
        saved = {tensor.name for tensor in job.task.tensors} & {"rstd", "n"}
        if saved == self._wrong:
            return outcomes.Failure(kind="rejected", stage="timing", reason="a wrong sum")
        return outcomes.Swept(times_us={0: 30 if saved == {"rstd"} else 40})


def files(folder, **fates):
    for name, fate in fates.items():
        (folder / f"{name}.cu").write_text(kernel(fate))
    return [folder / f"{name}.cu" for name in fates]


def scaling(folder, backward=FIXED, **fields):
    return write_task(folder, "y = np.tanh(x) * w", **{**ROWS, **fields}, backward=backward)


def optimize(task, pool=None, **options):
    return kforge.optimize(
        task, runs_dir=task.parent / "runs", _pool=pool or Sweeping(), **{"max_rounds": 1, **options}
    )


def with_baselines(folder, forward="100 us", backward="300 us", **options):
    first, second = files(folder, f=forward, b=backward)
    return optimize(scaling(folder), baseline=first, backward_baseline=second, **options)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    task, pool = write_layer(tmp_path_factory.mktemp("norm"), "rmsnorm_linear", **NORM), Sweeping()
    return task, optimize(task, pool), pool


def test_the_score_is_the_sum_of_both_passes(tmp_path):
    result = with_baselines(tmp_path)
    assert (result.status, result.rounds, result.speedup_over) == ("finished", 2, "baseline")
    assert (result.times_us, result.baseline_times_us, result.speedup) == ({"main": 80}, {"main": 400}, 5)
    assert [half.speedup for half in result.halves.values()] == [2.5, 7.5]
    stored = json.loads(Path(result.run, "result.json").read_text())
    assert stored == result.model_dump(mode="json") | {"run": Path(result.run).name}
    assert "| main | 400.0 | 80.0 | 20.0 |" in Path(result.run, "transcript.md").read_text()


def test_what_is_saved_is_measured_and_only_that_is_searched(measured):
    _, result, pool = measured
    assert result.saved == ("rstd",) != result.choices[0].saved
    assert sum(each.forward_us is not None for each in result.choices) == 3
    checked = {tuple(t.name for t in job.task.outputs) for job in pool.jobs if isinstance(job, jobs.Check)}
    assert checked == {("y", "rstd"), ("dx", "dg", "dw")}
    pair = read_pair(Path(result.run))
    assert list(pair.folders.values()) == ["forward", "backward"] and read_pair(pair.run_of("forward")) is None


def test_the_estimate_chooses_where_measuring_would_outlast_the_minutes(tmp_path):
    pool = Sweeping()
    result = optimize(write_layer(tmp_path, "rmsnorm_linear", **NORM), pool, max_minutes=1e-6)
    assert result.status == "finished" and result.saved == result.choices[0].saved
    assert not any(isinstance(job, jobs.Sweep) for job in pool.jobs)
    assert len({job.source.digest for job in pool.jobs if isinstance(job, jobs.Build)}) == 2  # a kernel for each pass
    assert "by estimate and not by measurement" in Path(result.run, "transcript.md").read_text()


def test_a_choice_that_fails_its_sweep_is_left_out(tmp_path):
    result = optimize(write_layer(tmp_path, "rmsnorm_linear", **NORM), Sweeping(wrong={"rstd"}))
    assert result.status == "finished" and result.saved == ("n",)  # of two that tie, the smaller
    assert any(note.startswith("saving rstd could not be measured") for note in result.notes)


def test_the_transcripts_key_fixes_the_same_choice(measured, tmp_path):
    task, result, _ = measured
    pair = read_pair(Path(result.run))
    (tmp_path / "task.yaml").write_text(task.read_text().replace("backward: true", pair.fixing_key()))
    again = optimize(tmp_path / "task.yaml")
    assert len(again.choices) == 1
    assert read_pair(Path(again.run)).passes.backward.tensors == pair.passes.backward.tensors


@pytest.mark.parametrize("half", ["screening", "forward", "backward"])
def test_an_interrupted_run_is_moved_and_resumed(tmp_path, half):
    def stops_at(job):
        kind = jobs.Sweep if half == "screening" else jobs.Time
        return isinstance(job, kind) and (half == "screening" or job.task.name.endswith(half))

    with pytest.raises(KeyboardInterrupt):
        optimize(write_layer(tmp_path, "rmsnorm_linear", **NORM), Sweeping(stops_at=stops_at))
    moved = Path(shutil.move(next((tmp_path / "runs").iterdir()), tmp_path / "moved"))
    with (moved / "events.jsonl").open("a") as log:
        log.write('{"at": "cut sh')
    assert show(moved).document["status"] == "stopped" and report(moved).exists()

    pool = Sweeping()
    result = kforge.resume(moved, _pool=pool)
    assert (result.status, result.rounds, result.saved, result.times_us) == ("finished", 2, ("rstd",), {"main": 80})
    assert len(events(moved, "screened")) == len(events(moved / "forward", "audited")) == 1
    assert any(isinstance(job, jobs.Sweep) for job in pool.jobs) == (half == "screening")


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_passes_begin_with_what_the_choice_measured(tmp_path, is_interrupted):
    def interrupt(job):
        if isinstance(job, jobs.Sweep):
            favourites.add(schedule_in(job.source, "choice_0"))
        if is_interrupted and isinstance(job, jobs.Check):
            raise KeyboardInterrupt

    def against_the_estimate(code):
        return 90 if code in favourites else 50

    favourites = set()
    task = write_layer(tmp_path, "rmsnorm_linear", **NORM)
    first, second = PlannedPool(against_the_estimate, interrupt), PlannedPool(against_the_estimate)
    try:
        result = optimize(task, first)
    except KeyboardInterrupt:
        result = kforge.resume(next((tmp_path / "runs").iterdir()), _pool=second)
    assert (result.status, bool(second.jobs)) == ("finished", is_interrupted)
    assert result.halves["backward"].times_us == {"main": 50}
    sweeps = first.of(jobs.Sweep) + second.of(jobs.Sweep)
    assert len(sweeps) == 2 * sum(each.forward_us is not None for each in result.choices)


def test_the_passes_run_side_by_side_and_are_told_one_after_the_other(tmp_path):
    met, told = threading.Barrier(2, timeout=20), []

    def meet(job):
        if isinstance(job, jobs.Time):
            met.wait()

    def listener(event, history):
        told.append(history.task.name)

    result = optimize(scaling(tmp_path), PlannedPool(fault=meet), max_minutes=10, _listener=listener)
    assert result.status == "finished"
    assert told[1:] == sorted(told[1:], reverse=True) and {"task_forward", "task_backward"} <= set(told)
    assert read_history(Path(result.run, "backward")).settings.minutes.amount == 10
    assert max(each.minutes for each in result.halves.values()) <= result.minutes + 0.001
    assert result.minutes < sum(each.minutes for each in result.halves.values()) + 0.001


def test_an_interrupt_stops_both_passes_and_each_keeps_its_kernel(tmp_path):
    audits, over = threading.Barrier(2, timeout=20), threading.Event()

    def interrupt(job):
        if isinstance(job, jobs.Check) and job.stage == "audit":
            audits.wait()
            if job.task.name.endswith("forward"):
                raise KeyboardInterrupt
            over.wait(20)

    with pytest.raises(KeyboardInterrupt):
        optimize(scaling(tmp_path), PlannedPool(fault=interrupt))
    over.set()
    (run,) = (tmp_path / "runs").iterdir()
    assert [events(run / half, "ended")[-1]["status"] for half in ("forward", "backward")] == ["stopped"] * 2
    assert (run / "best.cu").exists()
    assert kforge.resume(run, _pool=PlannedPool()).times_us == {"main": 200}


def test_a_pair_with_no_minutes_still_gets_both_kernels(tmp_path):
    result = optimize(write_layer(tmp_path, "rmsnorm_linear", **NORM), PlannedPool(), max_minutes=0, max_rounds=None)
    assert (result.status, result.stop_reason, result.times_us) == ("finished", "minutes", {"main": 200})


def test_a_choice_made_without_a_gpu_is_measured_on_the_first_one(tmp_path):
    untimed = optimize(write_layer(tmp_path, "rmsnorm_linear", **NORM), Sweeping("cpu"))
    assert (untimed.status, untimed.speedup, untimed.saved) == ("finished", None, ("rstd", "n"))
    kept = shutil.copytree(untimed.run, tmp_path / "kept")
    assert kforge.resume(kept, max_rounds=0, _pool=Sweeping()).halves["forward"].run == "forward"
    result = kforge.resume(untimed.run, max_rounds=1, _pool=Sweeping())
    assert (result.saved, result.rounds, result.halves["forward"].run) == (("rstd",), 2, "forward-2")
    assert Path(result.run, "forward/best.cu").exists()
    other = kforge.resume(untimed.run, max_rounds=0, _pool=Sweeping("Simulated B"))
    assert (other.device, other.times_us, len(events(other.run, "screened"))) == ("Simulated B", {"main": 80}, 1)


def test_measuring_counts_against_the_minutes_where_the_choice_stands(tmp_path):
    untimed = optimize(write_layer(tmp_path, "rmsnorm_linear", **NORM), Sweeping("cpu"))
    result = kforge.resume(untimed.run, max_rounds=1, max_minutes=10, _pool=PlannedPool(fault=_unless_all_is_saved))
    (screened,) = events(result.run, "screened")
    assert result.saved == untimed.saved
    for name in ("forward", "backward"):
        left = events(Path(result.run, name), "configured")[-1]["settings"]["minutes"]["amount"]
        assert left == pytest.approx(10 - screened["minutes"], abs=1e-9) and left < 10


def _unless_all_is_saved(job):
    return isinstance(job, jobs.Sweep) and not {"rstd", "n"} <= {each.name for each in job.task.tensors} and "wrong"


def test_passes_that_take_turns_measure_for_half_of_the_minutes_of_both(tmp_path, monkeypatch):
    given, measure = [], saved_tensors.measure
    monkeypatch.setattr(saved_tensors, "measure", lambda *each: given.append(each[-1]) or measure(*each))
    optimize(write_layer(tmp_path, "rmsnorm_linear", **NORM), model="manual", no_builtin=True, max_minutes=10)
    assert given == [10]


def test_a_wrong_backward_baseline_is_refused_before_any_search(tmp_path):
    pool = Sweeping()
    with pytest.raises(kforge.InputError, match=r"b\.cu: the baseline is rejected in stage build"):
        with_baselines(tmp_path, backward="fails build", pool=pool)
    assert not list((tmp_path / "runs").iterdir())
    assert all(job.source.text.startswith(("// 100", "// fails")) for job in pool.jobs if hasattr(job, "source"))


def test_both_passes_ask_at_once_and_their_replies_are_replayed(tmp_path):
    result = with_baselines(tmp_path, model="manual", judge_model="builtin", no_builtin=True, max_minutes=10)
    assert [each.reply.split("/")[0] for each in result.waiting_for] == ["forward", "backward"]
    assert read_history(Path(result.run, "forward")).settings.minutes.amount == 5
    for awaited, fate in zip(result.waiting_for, ("20 us", "30 us"), strict=True):
        Path(result.run, awaited.reply).write_text(f"```cpp\n{kernel(fate)}\n```")
    assert kforge.resume(result.run, _pool=Sweeping()).times_us == {"main": 50}
    replayed = with_baselines(tmp_path, replay=result.run)
    assert (replayed.times_us, replayed.replay_of) == ({"main": 50}, Path(result.run).name)


def test_data_files_move_with_the_run(tmp_path):
    np.save(tmp_path / "w.npy", np.ones(1024, np.float32))
    result = optimize(scaling(tmp_path, "true", inputs="{x: [B, H], w: {shape: [H], file: w.npy}}"))
    for folder in (Path(result.run, half) for half in ("forward", "backward")):
        (path,) = (tensor.file.path for tensor in read_history(folder).task.inputs if tensor.file)
        assert (folder / path).exists() and (folder.parent / path).exists()


def test_check_takes_a_kernel_for_each_pass_or_a_run(tmp_path, measured):
    task, (fast, slow, wrong) = scaling(tmp_path), files(tmp_path, fast="20 us", slow="50 us", wrong="fails small")
    result = kforge.check(task, fast, slow, _pool=Sweeping())
    assert (result.verdict, result.times_us, result.halves["backward"].times_us) == (
        "correct",
        {"main": 70},
        {"main": 50},
    )
    result = kforge.check(task, fast, wrong, _pool=Sweeping())
    assert (result.verdict, result.times_us) == ("rejected", None)
    assert result.reason.startswith("in the backward pass, a fault in small")
    assert kforge.check(measured[0], measured[1].run, _pool=Sweeping()).times_us == {"main": 80}
    with pytest.raises(kforge.InputError, match=r"needs a second file(.|\n)*const float\* dy, float\* dx"):
        kforge.check(task, fast)
    with pytest.raises(kforge.InputError, match="whose tensors are not those of"):
        kforge.check(task, measured[1].run)
    with pytest.raises(kforge.InputError, match="is no pair"):
        kforge.check("softmax", fast, slow)


def test_the_runs_best_cu_holds_both_winners_and_stands_for_the_run(tmp_path):
    run = Path(with_baselines(tmp_path, max_rounds=0).run)
    task, best = tmp_path / "task.yaml", run / "best.cu"
    for flags, own, other in (([], "100 us", "300 us"), (["-DKFORGE_BACKWARD"], "300 us", "100 us")):
        text = subprocess.check_output(["g++", "-E", "-C", "-x", "c++", *flags, best], text=True)
        assert own in text and other not in text
    assert kforge.check(task, best, _pool=Sweeping()).times_us == {"main": 400}
    assert kforge.compare(task, [best], _pool=Sweeping()).fastest == (run.name,)
    best.write_text(best.read_text().replace("100 us", "10 us"))
    with pytest.raises(kforge.InputError, match="differs from its runs'"):
        kforge.check(task, best, _pool=Sweeping())


def test_compare_ranks_steps_that_save_different_tensors(tmp_path, measured):
    task, run = measured[0], measured[1].run
    slow, fast, unsound = files(tmp_path, slow="150 us", fast="10 us", unsound="20 us, fails audit")
    result = kforge.compare(task, [slow, fast, run, fast, unsound], _pool=Sweeping())
    assert [(each.verdict, each.times_us) for each in result.kernels] == [
        ("correct", {"main": 160}),
        ("correct", {"main": 80}),
        ("rejected", {"main": 30}),  # right at the timed shapes alone, so it is timed and cannot win
    ]
    assert (result.fastest, result.kernels[1].speedup.value) == ((Path(run).name,), 2)
    assert [each.task for each in result.halves] == ["task_forward", "task_backward"] * 2
    text = "\n".join(line for line, _ in comparison_lines(result))
    assert "in the backward pass, a fault in audit" in text and "not in turns" in text


def test_show_and_report_tell_the_step_and_both_passes(measured, tmp_path):
    run = Path(measured[1].run)
    shown = show(run)
    text = "\n".join(line.text for line in shown.lines)
    assert re.search(r"rstd \(chosen\) +main +0\.0 +[\d.]+ +30\.0 +30\.0 +60\.0", text)
    assert [each["half"] for each in shown.document["attempts"]] == ["forward", "backward"]
    assert [each["times_us"] for each in show(run.parent).document["runs"]] == [{"main": 80}]
    with pytest.raises(kforge.InputError, match="give the folder of its forward or backward pass"):
        show(run, round_=1)
    html = report(run, tmp_path).read_text()
    ids = re.findall(r' id="([^"]+)"', html)
    assert len(ids) == len(set(ids)) and {"forward-attempt-1", "backward-attempt-1"} <= set(ids)
    assert set(re.findall(r' href="#([^"]+)"', html)) <= set(ids)


@pytest.mark.gpu
def test_a_small_pair_is_screened_on_a_gpu(tmp_path):
    from kforge.compiler.frontend.passes import choices
    from kforge.workflows.optimize.saved_tensors import measure, ranked
    from kforge_toolchain.pools.local import LocalPool, local_device

    reference = "r = 1 / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-6)\ny = x * r + w"
    pair, device = load_task(write_task(tmp_path, reference, **ROWS, backward="true")).task, local_device()
    order = ranked(choices(pair, tmp_path), device)
    with LocalPool(device, tmp_path) as pool:
        screened, notes = measure(order, [0, 1], pool)
    assert not notes and all(half["main"] > 0 for number in (0, 1) for half in screened.times_us[number].values())
