"""The real graph's decisions, on a simulated GPU."""

import contextlib
import itertools
import json
import statistics
import time

import pytest

from kforge.coder.model import ModelCoder
from kforge.judge.model import ModelJudge
from kforge.llm.client import Reply
from kforge.loop.budget import Budget
from kforge.loop.checkpoint import drive
from kforge.loop.constants import ConstantTuner
from kforge.loop.graph import Loop
from kforge.loop.prebuild import Prebuilder
from kforge.loop.promotion import Promoter
from kforge.profiler.agent import Profiler
from kforge.roles.brief import Agents
from kforge.roles.conversation import Conversation
from kforge.runs import events as ev
from kforge.runs.errors import Waiting
from kforge.runs.folder import Run
from kforge.runs.types import Settings
from kforge.tools.workspace import Tools
from kforge_toolchain import jobs
from kforge_toolchain.evaluator import Evaluator
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from simulated_gpu import SimulatedPool, kernel
from support import events, write_task

ADVICE = json.dumps({"bottleneck": "slow", "move": "hurry", "advice": "Hurry."})


class ScriptedModel:
    model = "scripted"

    def __init__(self, kernels, advice=ADVICE):
        self.kernels, self.advice, self.prompts = list(kernels), advice, []

    def complete(self, question):
        prompt = question.text
        self.prompts.append(prompt)
        if prompt.startswith("You are the Judge"):
            return Reply(self.advice)
        reply = self.kernels.pop(0)
        return reply if isinstance(reply, Reply) else Reply(f"```\n{kernel(reply)}\n```")


def search(folder, model, pool=None, baseline="100 us", rounds=20, listener=None, **settings):
    """Begins a run, or goes on with the one in `folder`."""
    pool, new = pool or SimulatedPool(), not (folder / "events.jsonl").exists()
    started = ev.Started(version="0", task=load_task(write_task(folder, "y = 2 * x")).task) if new else None
    with contextlib.closing(Run(folder, listener, started)) as run:
        run.log(ev.Configured(settings=Settings(model="scripted", last_round=rounds, **settings), afresh=True))
        if new and baseline:
            run.propose(0, Source(text=kernel(baseline)), author="user")
        evaluator = Evaluator(pool, run.history.task)
        budget, promoter = Budget(run.history), Promoter(run, evaluator, pool.device)
        talk = Conversation(model, run, budget)
        drive(
            Loop(
                run,
                promoter,
                Profiler(run, evaluator, pool.device),
                budget,
                ConstantTuner(run, None),
                Prebuilder(pool),
                model=Agents(
                    ModelJudge(talk), ModelCoder(talk, Tools(run, evaluator, pool.device.is_gpu, budget.allows))
                ),
            )
        )
        run.log(ev.Ended(status="finished"))
        return run.result


def test_gains_inside_the_noise_end_in_a_plateau(tmp_path):
    pool = SimulatedPool()
    result = search(tmp_path, ScriptedModel(["50 us", "49.5 us", "60 us", "49.2 us", "49.9 us"]), pool)
    assert (result.stop_reason, result.rounds, result.winner, result.speedup) == ("plateau", 5, 1, 2)
    assert len([job for job in pool.jobs if isinstance(job, jobs.Sanitize)]) == 3  # two promotions and the audit
    assert len([job for job in pool.jobs if isinstance(job, jobs.Inspect)]) == 1
    assert len([note for note in result.notes if "no profiler here" in note]) == 1


def test_it_stops_near_the_floor(tmp_path):
    result = search(tmp_path, ScriptedModel(["12.3 us"]))
    assert (result.stop_reason, result.rounds, result.floors_us) == ("floor", 1, {"main": 10})


def test_the_winner_is_measured_afresh_with_a_seed_that_no_prompt_saw(tmp_path):
    pool, model = SimulatedPool(), ScriptedModel(["50 us", "25 us"])
    result = search(tmp_path, model, pool, rounds=2)
    *earlier, last = (job for job in pool.jobs if isinstance(job, jobs.Time))
    assert [source.text.split()[1] for source in last.sources] == ["25", "100"]
    assert last.seed not in {job.seed for job in earlier}
    assert [job.stage for job in pool.jobs[-6:]] == ["build", "small", "timed", "timing", "audit", "sanitizers"]
    assert (result.stop_reason, result.speedup, result.baseline_times_us) == ("budget", 4, {"main": 100})
    assert all("C7511" in prompt for prompt in model.prompts)


def test_a_time_far_under_the_floor_is_measured_again_and_never_wins(tmp_path):
    pool = SimulatedPool()
    assert search(tmp_path, ScriptedModel(["3 us"]), pool, rounds=1).winner == 0
    assert len([job for job in pool.jobs if isinstance(job, jobs.Time) and "// 3 us" in job.sources[0].text]) == 2
    assert "far under the floor" in (tmp_path / "transcript.md").read_text()


@pytest.mark.parametrize("stage", ["sanitizers", "audit"])
def test_a_kernel_that_fails_late_is_not_the_winner(tmp_path, stage):
    result = search(tmp_path, ScriptedModel(["50 us", f"20 us, fails {stage}"]), rounds=2)
    assert (result.winner, result.speedup) == (1, 2)
    assert "50 us" in (tmp_path / "best.cu").read_text()


def test_what_the_audit_rejects_is_repaired_while_rounds_remain(tmp_path):
    model = ScriptedModel(["12 us, fails audit loudly", "12.1 us"])
    assert search(tmp_path, model).winner == 2
    assert "a fault in audit" in model.prompts[-1]
    assert len(model.prompts[-1]) < 16000


def test_after_two_failed_repairs_it_goes_back_to_the_leader(tmp_path):
    search(tmp_path, ScriptedModel([f"{n} us, fails small" for n in range(4)]))
    assert [each["parent"] for each in events(tmp_path, "selected")] == [0, 1, 2, 0]


def test_without_a_baseline_speedups_are_over_the_first_correct_candidate(tmp_path):
    result = search(tmp_path, ScriptedModel(["fails small", "80 us", "40 us"]), baseline=None, rounds=3)
    assert (result.speedup, result.speedup_over) == (2, "candidate 2")


def test_unusable_replies_build_nothing(tmp_path):
    pool, cut = SimulatedPool(), Reply(f"```\n{kernel('1 us')}\n```", cut_off=True)
    model = ScriptedModel([cut, Reply(""), Reply("```\nvoid launch() {"), *["50 us"] * 4], advice="no JSON")
    search(tmp_path, model, pool, rounds=3)
    reasons = [each["reason"] for each in events(tmp_path, "declined")]
    assert "asked 3 times" in reasons[0]
    assert "the same as candidate 2" in reasons[1]
    assert "the same as candidate 2" in model.prompts[-1]
    assert {job.source.text.split()[1] for job in pool.jobs if isinstance(job, jobs.Build)} == {"100", "50"}
    assert {each["author"] for each in events(tmp_path, "advised")} == {"builtin"}
    assert len([prompt for prompt in model.prompts if prompt.startswith("You are the Judge")]) == 6


def test_a_run_from_a_cpu_is_timed_on_a_gpu_and_again_on_another(tmp_path):
    untimed = search(tmp_path, ScriptedModel(["50 us", "70 us"]), SimulatedPool("cpu"), rounds=2)
    assert (untimed.winner, untimed.speedup, untimed.times_us) == (2, None, None)
    timed = search(tmp_path, ScriptedModel([]), rounds=2)
    assert (timed.winner, timed.device, timed.times_us) == (1, "Simulated A", {"main": 50})
    other = search(tmp_path, ScriptedModel([]), SimulatedPool("Simulated B", slowdown=2), rounds=2)
    assert (other.winner, other.device, other.times_us) == (1, "Simulated B", {"main": 100})
    assert [each["candidate"] for each in events(tmp_path, "evaluated")] == [0, 1, 2] * 3


def test_a_timed_run_builds_on_a_cpu_and_then_waits_for_a_gpu(tmp_path):
    search(tmp_path, ScriptedModel(["50 us"]), rounds=1)
    laptop = SimulatedPool("cpu")
    with pytest.raises(Waiting, match="candidate 2 is built"):
        search(tmp_path, ScriptedModel(["fails build", "25 us"]), laptop, rounds=2)
    assert {type(job) for job in laptop.jobs} == {jobs.Build}
    result = search(tmp_path, ScriptedModel([]), rounds=2)
    assert (result.winner, result.speedup) == (2, 4)


def test_a_damaged_checkpoint_loses_nothing(tmp_path):
    with pytest.raises(IndexError):
        search(tmp_path, ScriptedModel(["50 us"]), rounds=2)
    (tmp_path / "checkpoint.sqlite").write_bytes(b"not a database" * 99)
    assert search(tmp_path, ScriptedModel(["25 us"]), rounds=2).speedup == 4
    assert [each["candidate"] for each in events(tmp_path, "evaluated")] == [0, 1, 2]


def test_a_models_text_stays_text_in_the_transcript(tmp_path):
    words = "<script>alert(1)</script> ![x](http://localhost/x)\n# heading \x1b[2J"
    advice = json.dumps({"bottleneck": words, "evidence": words, "move": "stop", "advice": words})
    assert search(tmp_path, ScriptedModel(["50 us"], advice), rounds=1).winner == 1
    transcript = (tmp_path / "transcript.md").read_text()
    assert r"\<script\>" in transcript
    assert not any(part in transcript for part in ("<script>", "![x]", "\n# heading", "\x1b"))


def test_those_that_lost_to_a_failed_leader_are_timed_again(tmp_path):
    result = search(tmp_path, ScriptedModel(["20 us, fails audit", "25 us", "20.1 us"]), rounds=3)
    assert (result.winner, result.times_us) == (3, {"main": 20.1})


def test_a_failed_leader_is_repaired_though_later_rounds_had_gone_by(tmp_path):
    model = ScriptedModel(["20 us, fails audit", "21 us", "22 us", "23 us", "24 us", "12 us"])
    assert search(tmp_path, model).winner == 6
    assert "a fault in audit" in model.prompts[-1]


def test_a_leader_that_fails_in_a_benchmark_loses_the_lead(tmp_path):
    result = search(tmp_path, ScriptedModel(["20 us, fails as a rival", "50 us"]), rounds=2)
    assert (result.winner, result.speedup) == (2, 2)


def test_a_baseline_under_the_floor_shows_the_floor_to_be_wrong(tmp_path):
    result = search(tmp_path, ScriptedModel(["1.5 us"]), baseline="3 us", rounds=1)
    assert (result.winner, result.speedup) == (1, 2)
    assert any("baseline is flagged" in note for note in result.notes)


def test_a_baseline_that_fails_only_the_audit_gives_way(tmp_path):
    result = search(tmp_path, ScriptedModel(["120 us"]), baseline="100 us, fails audit", rounds=1)
    assert (result.winner, result.speedup_over) == (1, "baseline")


@pytest.mark.exhaustive
def test_over_200_rounds_neither_prompts_nor_the_time_of_a_round_grow(tmp_path):
    fates = (f"design: kind {n % 40}\n// {50 + n % 7} us{', fails small' * (n % 5 == 4)}, {n}" for n in range(200))
    model, clock = ScriptedModel(fates), []

    def listener(event, history):
        if isinstance(event, ev.Closed):
            clock.append(time.process_time())

    assert search(tmp_path, model, rounds=200, listener=listener, patience=200).rounds == 200
    sizes, times = list(map(len, model.prompts)), [after - before for before, after in itertools.pairwise(clock)]
    assert max(sizes[-80:]) < 1.1 * max(sizes[40:120])
    assert statistics.median(times[-40:]) < 2 * statistics.median(times[20:60])
