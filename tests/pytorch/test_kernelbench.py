"""KernelBench's problem files as tasks, and a bench of them."""

import json
import shutil

import pytest

from kforge.bench.problems import Score
from kforge.bench.table import closing_lines, task_lines
from kforge.workflows.bench.main import bench
from kforge.workflows.bench.suite import gather
from kforge.workflows.inputs.tasks import find_task
from kforge_toolchain import jobs
from kforge_toolchain.errors import InputError
from kforge_toolchain.outcomes import Entry, Failure, PeerTimings
from kforge_toolchain.peers.lineup import PROTOCOL
from simulated_fleet import SimulatedCard, simulated_fleet
from support import ROOT

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

SAMPLES = ROOT / "tasks/kernelbench"
SCALE = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(width)

    def forward(self, x, factor):
        return self.norm(x) * factor

def get_inputs():
    return [torch.rand(32, 8), 3.0]

def get_init_inputs():
    return [8]
"""


def raced(card, job):
    """Every winner takes 40 µs. The second problem is off by 1e-3 in the protocol, and the third's protocol fails."""
    if not isinstance(job, jobs.TimePeers):
        return None
    number = int(job.task.name[:2])
    if job.peers != (PROTOCOL,):
        times = {"kforge": 40} | {peer: 40 * number if peer == "eager" else 50 for peer in job.peers}
        return PeerTimings(entries={name: Entry(samples_us=(time,)) for name, time in times.items()})
    if number == 3:
        return Failure(kind="rejected", stage="timing", reason="it ran out of memory")
    own = Entry(samples_us=(10, 10, 100), relative_error=1e-3 if number == 2 else 1e-6)
    return PeerTimings(entries={"kforge": own, "eager": Entry(samples_us=(120,))})


def test_every_sample_has_a_result_or_a_reason_and_every_one_counts(tmp_path):
    suite = shutil.copytree(SAMPLES, tmp_path / "suite")
    (suite / "helpers.py").write_text("raise SystemExit")
    with simulated_fleet([SimulatedCard(before=raced)]) as fleet:
        result = bench([suite], max_rounds=1, runs_dir=tmp_path / "runs", _fleet=fleet)
    assert [task.task[:2] for task in result.tasks] == [f"{number:02}" for number in range(1, 11)]
    assert [task.error for task in result.tasks[:9]] == [None] * 9
    assert "draws random numbers" in result.tasks[9].error
    scores = result.kernelbench
    assert (scores.problems, scores.cost_usd, scores.minutes > 0) == (10, 0, True)
    assert (scores.strict.correct, scores.strict.mean, scores.strict.median) == (0.9, 1.1, 1.25)
    assert scores.strict_eager.fast_p == {"0": 0.9, "0.5": 0.9, "0.8": 0.9, "1": 0.8, "1.5": 0.8, "2": 0.7}
    assert (scores.protocol.correct, scores.protocol_wide.correct, scores.protocol.geometric_mean) == (0.7, 0.8, 3)
    assert "3.00x; wrong at 1e-04" in task_lines(result.tasks[1])[-1]
    assert "ran out of memory" in task_lines(result.tasks[2])[-1]
    assert "counting all of 10 problems" in "\n".join(closing_lines(result))
    assert json.loads(next(tmp_path.glob("runs/bench-*/bench.json")).read_text())["kernelbench"]["problems"] == 10


def test_a_problem_with_a_misspelt_name_still_counts(tmp_path):
    (tmp_path / "typo.py").write_text(SCALE.replace("get_inputs", "get_input"))
    (member,) = gather([tmp_path], None)
    assert member.is_problem
    with pytest.raises(InputError, match="it has no `get_inputs`"):
        member.read()


def test_a_suite_without_a_solution_scores_nothing():
    score = Score.of([None, None])
    assert (score.correct, score.mean, score.geometric_mean, set(score.fast_p.values())) == (0, 0, None, {0})


def test_the_protocol_gives_a_kernel_the_problem_s_own_data_and_finds_its_tolerance(tmp_path):
    from kforge_toolchain.peers.problem import Problem

    (tmp_path / "scale.py").write_text(SCALE)
    task = find_task(tmp_path / "scale.py").task
    tensors = {each.name: torch.zeros(each.extent(task.shapes["main"])) for each in task.tensors}
    Problem(task.model_copy(update={"allow": ("tf32",)}), tensors)
    assert torch.get_float32_matmul_precision() == "high"
    problem, seen = Problem(task, tensors), set()
    assert torch.get_float32_matmul_precision() == "highest"

    def launch(error):
        x, weight, bias, y = tensors.values()
        seen.add(float(x.sum()))
        y.copy_(3 * torch.nn.functional.batch_norm(x, None, None, weight, bias, training=True) + error)

    assert problem.difference(lambda: launch(0)) < 1e-6
    assert problem.difference(lambda: launch(1e-3)) == pytest.approx(1e-3, rel=0.02)
    assert problem.difference(lambda: None) == float("inf")
    assert len(seen) == 5


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("return [8]", "return []", "correct `get_init_inputs`"),
        ("torch.rand(32, 8)", "torch.rnd(32, 8)", "`get_inputs` fails with AttributeError"),
        ("import torch", "import torch(", "SyntaxError"),
        ("class Model", "class Net", "kforge init --from"),
    ],
)
def test_a_faulty_problem_is_named(right, wrong, words, tmp_path):
    (tmp_path / "scale.py").write_text(SCALE.replace(right, wrong))
    with pytest.raises(InputError, match=r"scale\.py: ") as caught:
        find_task(tmp_path / "scale.py")
    assert words in str(caught.value)


@pytest.mark.gpu
def test_the_protocol_runs_on_the_card():
    from kforge.codegen import Planner
    from kforge_toolchain.peers.dispatch import follow_protocol
    from kforge_toolchain.pools.local import LocalPool, local_device
    from kforge_toolchain.source import Source

    loaded, device = find_task(SAMPLES / "03_residual_layer_norm.py"), local_device()
    planner = Planner(loaded.task, device)
    with LocalPool(device, loaded.folder) as pool:
        outcome = follow_protocol(pool, loaded.task, Source.of(planner.render(planner.first())))
    assert isinstance(outcome, PeerTimings), outcome.reason
    assert outcome.entries["kforge"].relative_error < 1e-5
    for entry in outcome.entries.values():
        assert (len(entry.samples_us), 2 < min(entry.samples_us) < 500) == (100, True)
