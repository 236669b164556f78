"""Triton, a PyTorch extension and a bare CUDA file beside a run's winner, on the card.

`pytest -n 4 -k "one_table or wrong_one"` runs just the tables and the rejections, side by side.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kforge
from hand_samples import GRIDS, samples
from kforge.bench.comparison_table import comparison_lines
from kforge.runs.kernel_files import read_kernel
from kforge.workflows.bench.main import bench
from kforge.workflows.compare.main import compare
from kforge_toolchain.evaluator import Evaluator
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.python.building import build_python
from kforge_toolchain.task import load_task

pytestmark = pytest.mark.gpu
pytest.importorskip("triton")
IN_PYTHON = ["in_triton.py:norm", "in_extension.py:Norm"]


def kernels(folder, task):
    return [folder / name for name in (*IN_PYTHON, GRIDS["forward"], *[GRIDS["backward"]] * (task == "step.yaml"))]


@pytest.mark.parametrize("task", ["norm.yaml", "step.yaml"])
def test_they_stand_in_one_table_with_a_runs_winner(tmp_path, monkeypatch, task):
    # PyTorch takes some 20 s to start under the sanitizers, for each kernel and pass. Later tests have those.
    monkeypatch.setattr(Evaluator, "audit", Evaluator.screen)
    folder = samples(tmp_path)
    with ThreadPoolExecutor() as threads:  # the extension takes as long to compile as the run does to end
        threads.submit(build_python, read_kernel(folder / IN_PYTHON[1], load_task(folder / task).task), local_device())
        own = kforge.optimize(folder / task, max_rounds=1, runs_dir=tmp_path / "runs")
    result = compare(folder / task, [*kernels(folder, task), own.run], no_profile=task == "step.yaml")
    print("\n".join(text for text, _ in comparison_lines(result)))
    assert [(each.verdict, each.reason) for each in result.kernels] == [("correct", None)] * 4
    assert all(0.4 < each.over_floor["main"] < 10 for each in result.kernels)
    assert all(each.why or each.name in result.fastest for each in result.kernels)
    extension, bare = (each.times_us["main"] for each in result.kernels[1:3])
    assert extension == pytest.approx(bare, rel=0.1)  # they launch the same code


@pytest.mark.parametrize(("task", "wrong", "tensor"), [("norm.yaml", "forward", "y"), ("step.yaml", "backward", "dx")])
def test_a_wrong_one_of_each_is_rejected_with_the_place(tmp_path, task, wrong, tensor):
    folder = samples(tmp_path, wrong)
    result = compare(folder / task, kernels(folder, task))
    assert len(result.kernels) == 3
    for each in result.kernels:
        assert (each.verdict, each.partial, each.times_us) == ("rejected", False, None)
        assert f"`{tensor}` is never written" in each.reason
        assert "the last column of every row" in each.reason


@pytest.mark.parametrize("task", ["norm.yaml", "step.yaml"])
def test_triton_is_the_time_to_beat(tmp_path, task):
    folder = samples(tmp_path)
    run = kforge.optimize(folder / task, baseline=folder / IN_PYTHON[0], max_rounds=1, runs_dir=tmp_path / "runs")
    assert (run.status, run.speedup_over) == ("finished", "baseline")


def test_an_extension_passes_the_audit_and_the_sanitizers(tmp_path):
    result = kforge.check(samples(tmp_path) / "norm.yaml", tmp_path / IN_PYTHON[1])
    assert (result.verdict, result.reason, result.sanitized) == ("correct", None, True)


@pytest.mark.parametrize("kernel", ["extension.cu", "in_cupy.py:norm", "compiled.py:norm"])
def test_other_kinds_are_checked_and_timed(tmp_path, kernel):
    folder = samples(tmp_path)
    (folder / "compiled.py").write_text(
        "import torch\nnorm = torch.compile(lambda x, w, eps: torch.rms_norm(x, w.shape, w, eps))"
    )
    result = kforge.check(folder / "norm.yaml", folder / kernel, quick=True)
    assert (result.verdict, result.reason) == ("correct", None)
    assert result.times_us["main"] > 0.4 * result.floors_us["main"]


def test_memcheck_names_the_line_of_a_read_that_changes_no_result(tmp_path):
    path = samples(tmp_path) / "in_triton.py"
    masked, stray = "tl.load(x + row * C + at, at < C, 0.0)\n        squares", "tl.load(x + row * C + at, at <= C, 0.0)"
    path.write_text(path.read_text().replace(masked, f"tl.where(at < C, {stray}, 0.0)\n        squares"))
    result = kforge.check(tmp_path / "norm.yaml", path)
    assert (result.verdict, result.stage) == ("rejected", "sanitizers")
    assert "in_triton.py:14" in result.reason


def test_one_that_cannot_be_captured_gets_the_cause(tmp_path):
    (samples(tmp_path) / "waits.py").write_text(
        "import torch\ndef norm(x, w, eps):\n    assert x.isfinite().any().item() or True\n"
        "    return torch.rms_norm(x, w.shape, w, eps)\n"
    )
    result = kforge.check(tmp_path / "norm.yaml", tmp_path / "waits.py", quick=True)
    assert result.verdict == "rejected"
    assert "cannot be captured as a graph: it waits for the GPU" in result.reason
    assert "waits.py:3" in result.reason


@pytest.mark.parametrize("task", ["norm.yaml", "step.yaml"])
def test_a_bench_times_it_beside_the_winner_and_pytorch(tmp_path, task):
    folder = samples(tmp_path)
    run = kforge.optimize(folder / task, max_rounds=1, runs_dir=tmp_path / "runs")
    (figures,) = bench([run.run, folder / IN_PYTHON[0]], peers=["eager"], out=tmp_path / "bench").tasks
    assert figures.error is None
    assert all(figures.shapes["main"].contenders[name].time_us for name in ("kforge", "baseline", "eager"))
