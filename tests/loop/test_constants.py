"""Constants that a kernel declares as tunable."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kforge
from endpoint import code, endpoint
from kforge.loop.budget import Budget
from kforge.runs.folder import read_history
from kforge_toolchain import jobs, outcomes
from kforge_toolchain.evaluator import Evaluator
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from kforge_toolchain.tune import MOST_TRIALS, declared, tune, with_values
from simulated_gpu import SimulatedPool, kernel, kernels, optimize, resume
from support import pointwise, write_task

TWO = "100 us\nconstexpr int A = 1;  // tune: 1, 2, 3\n#define B 1  // tune: 2 4"


class ValuePool(SimulatedPool):
    """Time falls with the sum of a kernel's constants. A = 3 is wrong at ragged shapes, and B = 4 does not compile."""

    def run(self, job):
        text = job.source.text if hasattr(job, "source") else ""
        if ("A = 3;" in text and job.stage == "small") or ("B 4 " in text and isinstance(job, jobs.Build)):
            return outcomes.Failure(kind="rejected", stage=job.stage, reason="a fault")
        outcome = super().run(job)
        if not isinstance(outcome, outcomes.Timings):
            return outcome
        sums = [sum(int(each.values[0]) - 1 for each in declared(source)[0]) for source in job.sources]
        times = [each.medians["main"] * 0.97**total for each, total in zip(outcome.times, sums, strict=True)]
        return outcomes.Timings(times=[outcomes.Times(samples={"main": (time,)}) for time in times])


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("constexpr int T = 64;  // tune: 32, 64", "constexpr int T = 32;  // tune: 32, 64"),
        ("  static const unsigned long T=64; //tune:8\r", "  static const unsigned long T=8; //tune:8\r"),
        ("# define T true // tune: true false", "# define T false // tune: true false"),
        ("constexpr float T = -0.5f;  // tune: 1.f", "constexpr float T = 1.f;  // tune: 1.f"),
    ],
)
def test_a_value_is_replaced_where_it_stands(line, changed):
    source = Source(text=f"// first\n{line}\nint rest;")
    (tunable,), unreadable = declared(source)
    assert (tunable.name, unreadable) == ("T", [])
    assert with_values(source, {tunable: tunable.values[1]}).text == f"// first\n{changed}\nint rest;"


@pytest.mark.parametrize(
    "line", ["constexpr int A = 1, B = 2;  // tune: 3", "#define A (2 * B)  // tune: 3", "#define A 1  // tune: 2; x()"]
)
def test_a_marked_line_in_another_form_gets_a_note(tmp_path, line):
    result = optimize(tmp_path, baseline=f"100 us\n{line}", max_rounds=0)
    assert "line 2 of baseline is not tuned" in read_history(Path(result.run)).notes[-1]


def test_a_hand_kernel_is_tuned_once_and_in_no_round(tmp_path):
    pool = ValuePool()
    result = optimize(tmp_path, pool=pool, baseline=TWO, max_rounds=0)
    run = Path(result.run)
    assert (result.status, result.rounds) == ("finished", 0)
    assert re.findall(r"[AB] =? ?\d", (run / "best.cu").read_text()) == ["A = 2", "B 2"]
    assert "A = 2 (was 1)" in read_history(run).candidates[1].changes
    assert "Tuning the constants of [baseline]" in (run / "transcript.md").read_text()
    resume(run, pool, max_rounds=0)
    assert list(read_history(run).attempts) == [1]


def test_no_round_needs_no_reference_that_the_built_in_coder_can_trace(tmp_path):
    (tmp_path / "k.cu").write_text(kernel(TWO))
    task = write_task(tmp_path, "y = np.sort(x, axis=1)", shape="{R: 8, C: 8}")
    result = kforge.optimize(task, baseline=tmp_path / "k.cu", max_rounds=0, runs_dir=tmp_path, _pool=ValuePool())
    assert read_history(Path(result.run)).leader == 1


def test_a_models_last_kernel_is_tuned_with_no_further_call(tmp_path):
    with endpoint(coder=[code(kernel(TWO.replace("100", "80")))]) as server:
        result = optimize(tmp_path, server, ValuePool(), max_rounds=1, no_builtin=True, judge_model="builtin")
    history = read_history(Path(result.run))
    assert (result.rounds, history.leader, len(history.replies)) == (1, 2, 1)
    assert history.candidates[2].parents == (1,)


def test_many_constants_take_turns_within_the_limit(tmp_path):
    text = "100 us\n" + "\n".join(f"constexpr int C{n} = 1;  // tune: 2, 3, 4, 5" for n in range(14))
    task = load_task(write_task(tmp_path, "y = 2 * x", shape="{R: 8, C: 8}")).task
    tuned = tune(Evaluator(ValuePool(), task), Source(text=kernel(text.replace("100", "900"))))
    assert tuned.trials == MOST_TRIALS
    assert tuned.changes == [f"C{n} = 5 (was 1)" for n in range(MOST_TRIALS // 4)]


@pytest.mark.gpu
def test_the_fastest_right_value_wins_on_a_gpu(tmp_path):
    body = "float v = x[i];\nfor (int n = 0; n < STEPS; n++) v = fmaf(v, .5f, x[i]);\ny[i] = v;"
    (tmp_path / "k.cu").write_text("constexpr int STEPS = 900;  // tune: 2, 300, 2000\n" + pointwise(body))
    task = write_task(tmp_path, "y = 2 * x", shape="{R: 2048, C: 1024}")
    result = kforge.optimize(task, baseline=tmp_path / "k.cu", max_rounds=0, runs_dir=tmp_path / "runs")
    assert "STEPS = 300;" in Path(result.run, "best.cu").read_text()


class LatePool(ValuePool):
    """The run's time ends with the third race of a kernel against another."""

    def __init__(self, monkeypatch):
        super().__init__()
        monkeypatch.setattr(Budget, "seconds_left", property(lambda _: 0 if self.races >= 3 else 60))

    @property
    def races(self):
        return sum(isinstance(job, jobs.Time) and len(job.sources) > 1 for job in self.jobs)


def test_a_search_that_runs_out_of_time_keeps_its_best_and_resume_ends_it(tmp_path, monkeypatch):
    baseline = "100 us\nconstexpr int C = 1;  // tune: " + ", ".join(map(str, range(2, 14)))
    monkeypatch.setattr("kforge_toolchain.threads.ThreadPoolExecutor", lambda most: ThreadPoolExecutor(1))
    with monkeypatch.context() as patch:
        result = optimize(tmp_path, pool=LatePool(patch), baseline=baseline, max_rounds=0, max_minutes=9)
    assert (result.stop_reason, result.winner) == ("minutes", 1)
    assert "C = 4;" in Path(result.run, "best.cu").read_text()
    resume(result.run, ValuePool(), max_rounds=0)
    assert "C = 13;" in Path(result.run, "best.cu").read_text()


def test_a_value_that_only_the_sanitizer_faults_gives_way_to_the_next(tmp_path):
    class RacyPool(ValuePool):
        def run(self, job):
            if isinstance(job, jobs.Sanitize) and "C = 5;" in job.source.text:
                return outcomes.Failure(kind="rejected", stage=job.stage, reason="a race")
            return super().run(job)

    result = optimize(tmp_path, pool=RacyPool(), baseline="100 us\nconstexpr int C = 1;  // tune: 4, 5", max_rounds=0)
    assert "C = 4;" in Path(result.run, "best.cu").read_text()


def test_a_baseline_under_the_floor_is_tuned(tmp_path):
    assert optimize(tmp_path, pool=ValuePool(), baseline=TWO.replace("100", "3"), max_rounds=0).winner == 1


def test_tuning_does_not_take_the_place_of_a_failed_leaders_repair(tmp_path):
    with endpoint(coder=kernels("50 us, fails as a rival", TWO.replace("100", "80"), "40 us")) as server:
        result = optimize(tmp_path, server, ValuePool(), max_rounds=3, judge_model="builtin")
    attempts = read_history(Path(result.run)).attempts.values()
    assert [(each.parent, each.tunes, each.repair) for each in attempts][2:] == [(2, True, False), (1, False, True)]


def test_a_kernel_that_was_far_behind_is_tuned_once_the_leader_has_failed(tmp_path):
    with endpoint(coder=kernels("30 us, fails audit", TWO.replace("100", "80"))) as server:
        result = optimize(tmp_path, server, ValuePool(), max_rounds=2, judge_model="builtin")
    assert result.winner == 3


def test_a_search_that_moves_to_another_gpu_is_made_once_there(tmp_path):
    def interrupt(event, _):
        if event.type == "advised":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        optimize(tmp_path, pool=ValuePool(), baseline=TWO, max_rounds=0, _listener=interrupt)
    result = resume(next(tmp_path.glob("runs/*")), ValuePool("Simulated B"))
    assert (result.winner, list(read_history(Path(result.run)).attempts)) == (1, [1])


@pytest.mark.parametrize("limit", [None, 9])
def test_under_a_time_limit_the_leader_is_tuned_first(tmp_path, limit):
    fates = [TWO.replace("100", time) for time in ("90", "80", "70")]
    with endpoint(coder=kernels(*fates)) as server:
        options = {"width": 3, "max_rounds": 1, "judge_model": "builtin", "max_minutes": limit}
        history = read_history(Path(optimize(tmp_path, server, ValuePool(), **options).run))
    parents = [each.parent for each in history.attempts.values() if each.tunes]
    times = [history.report(parent).times.medians["main"] for parent in parents]
    assert sorted(parents) == [1, 2, 3]
    assert (times if limit else parents) == sorted(times if limit else parents)
