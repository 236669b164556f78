"""A kernel in Python as a baseline and in a bench, and `compare`'s reasons, on a simulated GPU."""

from pathlib import Path

import pytest

import kforge
from endpoint import endpoint
from hand_samples import GRIDS, samples
from kforge.bench.comparison_table import comparison_lines
from kforge.runs.text.describe import summary
from kforge.workflows.bench.main import bench
from kforge.workflows.bench.suite import gather
from kforge.workflows.compare.main import compare
from kforge_toolchain import jobs, outcomes
from kforge_toolchain.errors import InputError
from simulated_fleet import SimulatedCard, simulated_fleet
from simulated_gpu import PlannedPool, ProfiledPool, SimulatedPool, kernel, kernels, resume
from support import write_task


def in_python(folder, fate):
    (folder / "tiles.py").write_text("BLOCK = 77")
    (folder / "mine.py").write_text(f"import tiles\ndef twice(x):  # {fate}\n    return 2 * x\n")
    return folder / "mine.py:twice"


def optimized(folder, fate, pool=None, backward=None, **options):
    task = write_task(folder, "y = 2 * x", shape="{R: 8, C: 8}", **{"backward": backward} if backward else {})
    options = {"max_rounds": 1, "runs_dir": folder / "runs", **options}
    return task, kforge.optimize(task, baseline=in_python(folder, fate), _pool=pool or SimulatedPool(), **options)


def test_a_model_sees_its_source_and_profile_and_writes_cuda(tmp_path):
    with endpoint(kernels("50 us")) as server:
        model = {"model": "scripted", "base_url": server.url, "judge_model": "builtin", "no_builtin": True}
        _, result = optimized(tmp_path, "100 us", ProfiledPool(), **model)
    assert (result.winner, result.speedup, result.speedup_over) == (1, 2, "baseline")
    prompt = Path(result.run, "prompts/1-coder-1.md").read_text()
    assert "```python\nimport tiles\ndef twice(x):" in prompt
    assert all(text in prompt for text in ("BLOCK = 77", "10% (DRAM)", "Write a whole CUDA file"))
    assert Path(result.run, "best.cu").read_text().strip() == kernel("50 us")
    assert not Path(result.run, "include").exists()
    again = optimized(tmp_path, "100 us", ProfiledPool(), replay=result.run)[1]
    assert (again.winner, again.speedup) == (1, 2)


def test_if_nothing_beats_it_the_run_says_so(tmp_path):
    task, result = optimized(tmp_path, "20 us", PlannedPool(lambda code: 40))
    run = Path(result.run)
    assert (result.status, result.winner) == ("finished", 0)
    assert summary(result).startswith("Nothing beat baseline")
    assert not (run / "best.cu").exists()
    assert "(candidates/baseline.py)" in (run / "transcript.md").read_text()
    assert "def twice" in (run / "candidates/baseline.py").read_text()
    with pytest.raises(InputError, match=r"nothing has beaten its baseline, mine\.py"):
        kforge.export(run, out=tmp_path / "out")
    pool = PlannedPool(lambda code: 40)
    assert compare(task, [run], _pool=pool).kernels[0].times_us == {"main": 40}
    assert not any(job.source.entry for job in pool.of(jobs.Build))  # it may be someone else's Python
    (tmp_path / "mine.py").unlink()
    assert resume(run, PlannedPool(lambda code: 40), max_rounds=0).winner == 0


@pytest.mark.parametrize(("fate", "speedup", "opening"), [("80 us", 2, "The winners"), ("20 us", 0.5, "Nothing beat")])
def test_a_step_is_the_time_to_beat_and_never_half_of_a_winner(tmp_path, fate, speedup, opening):
    _, result = optimized(tmp_path, fate, PlannedPool(lambda code: 40), backward="true")
    assert (result.status, result.speedup, result.speedup_over) == ("finished", speedup, "baseline")
    assert all(each.winner for each in result.halves.values())
    assert summary(result).startswith(opening)


def test_a_bench_takes_it_after_a_task_or_a_run(tmp_path):
    task, card = write_task(tmp_path, "y = 2 * x", shape="{R: 8, C: 8}"), SimulatedCard(0)
    options = {"peers": ["none"], "max_rounds": 1, "runs_dir": tmp_path / "runs"}
    with simulated_fleet([card]) as fleet:
        (first,) = bench([task, in_python(tmp_path, "80 us")], _fleet=fleet, **options).tasks
        (second,) = bench([first.run, in_python(tmp_path, "60 us")], _fleet=fleet, **options).tasks
        (wrong,) = bench([first.run, in_python(tmp_path, "fails small, fails timed")], _fleet=fleet, **options).tasks
        with pytest.raises(InputError, match="comes right after its task"):
            bench([tmp_path / "mine.py:twice", task], _fleet=fleet, **options)
    timed = [job.sources["baseline"].text for job in card.log if isinstance(job, jobs.TimePeers)]
    assert (first.error, second.error, len(timed)) == (None, None, 2)
    assert "80 us" in timed[0] and "60 us" in timed[1]
    assert "it is rejected in stage timed" in wrong.error


def test_a_bench_is_not_resumed_over_an_edit_of_a_pairs_bare_kernels(tmp_path):
    targets = [samples(tmp_path) / "step.yaml", *(tmp_path / each for each in GRIDS.values())]
    before = gather(targets, None)[0].state
    (tmp_path / "bare.cu").write_text('#include "rows.cuh"  // edited')
    assert gather(targets, None)[0].state != before


class CountedPool(SimulatedPool):
    """A kernel of 100 µs has `launches`, each with these metrics."""

    def __init__(self, metrics, launches=1):
        super().__init__()
        self._metrics, self._launches = metrics, launches

    def run(self, job):
        outcome = super().run(job)
        if not isinstance(job, jobs.Inspect):
            return outcome
        metrics = {"duration_ns": 1e5, "dram": 90, "blocks": 1000} | (
            self._metrics if "100 us" in job.source.text else {}
        )
        line = outcomes.StalledLine(file=job.source.main, line=2, text="v = x[i];", share=0.8, reason="long_scoreboard")
        launch = outcomes.KernelProfile(symbol="_ZN2at4rowsIfEEvPf", metrics=metrics, lines=(line,) * job.lines)
        return outcomes.Profile(shapes=dict.fromkeys(job.task.shapes, (launch,) * self._launches))


@pytest.mark.parametrize(
    ("metrics", "launches", "figure", "change"),
    [
        ({"dram": 9, "sectors_a_load": 32, "blocks": 64}, 1, "touches 32.0 sectors", "neighbouring threads"),
        ({"dram": 9, "blocks": 8}, 1, "8 blocks for 132 multiprocessors", "more blocks"),
        ({"dram": 30, "conflict_share": 0.9, "l1": 80}, 1, "Bank conflicts cause 90%", "pad or swizzle"),
        ({"dram": 85, "dram_bytes": 3e6}, 3, "It moves 9.0 MB", "fuse the launches"),
        ({"dram": 40, "stall_long_scoreboard": 12, "occupancy": 90}, 1, "12.0 wait for memory", "16 bytes a thread"),
    ],
)
def test_compare_says_what_holds_the_slower_one_back(tmp_path, metrics, launches, figure, change):
    for name, fate in (("slow", "100 us"), ("fast", "25 us"), ("twin", "25.1 us")):
        (tmp_path / f"{name}.cu").write_text(kernel(fate))
    paths = [tmp_path / f"{name}.cu" for name in ("slow", "fast", "twin")]
    result = compare(write_task(tmp_path, "y = 2 * x"), paths, _pool=CountedPool(metrics, launches))
    why, *others = (each.why for each in result.kernels)
    assert others == [None, None]
    assert why.startswith("At main it takes 4.00 times as long as fast.cu. That is 10.0 times its memory floor. `rows")
    assert figure in why
    assert "80% of its waiting is at slow.cu:2, mostly for global memory: `v = x[i];`" in why
    assert change in why.partition("Try this: ")[2]
    assert why in [text for text, _ in comparison_lines(result)]


def test_a_slower_step_is_explained_by_its_worse_pass(tmp_path):
    (tmp_path / "forward.cu").write_text(kernel("90 us"))
    (tmp_path / "backward.cu").write_text(kernel("25 us"))
    paths = [in_python(tmp_path, "100 us"), tmp_path / "forward.cu", tmp_path / "backward.cu"]
    pool = CountedPool({"dram": 9, "blocks": 8})
    python, cuda = compare(write_task(tmp_path, "y = x * x", backward="true"), paths, _pool=pool).kernels
    assert (python.times_us, cuda.times_us, cuda.why) == ({"main": 200}, {"main": 115}, None)
    assert python.why.startswith(
        "At main its backward pass takes 4.00 times as long as that of forward.cu + backward.cu"
    )
    assert "mine.py:2" in python.why
    assert [len(job.sources) for job in pool.jobs if isinstance(job, jobs.Time) and job.sources[1:]] == [2, 2]
