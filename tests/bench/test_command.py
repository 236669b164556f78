"""`kforge bench` and `optimize --peers` without a GPU."""

import shutil

import pytest

from kforge.workflows.bench.main import bench
from kforge.workflows.bench.suite import Unreadable, gather
from kforge.workflows.inputs.tasks import shipped_tasks
from kforge_toolchain.errors import InputError
from simulated_gpu import SimulatedPool
from support import ROOT, pointwise, quick_kforge, write_task


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 3, "there is no GPU here; `kforge doctor`"),
        ([ROOT / "runs/example", "--compile-only"], 3, "there is no GPU here"),
        (["mlp_forwards"], 2, "did you mean mlp_forward?"),
        (["."], 2, "holds no task file and no run"),
        (["--peers", "eager,cublas"], 2, "did you mean 'cublaslt'?"),
        (["--peers", ","], 2, "--peers names nothing"),
        (["mlp_forward", "--shapes", "mnist,wid"], 2, "did you mean 'wide'?"),
        (["--mode", "fast"], 2, "Invalid value for '--mode'"),
        (["mlp_forward", "--base-url", "http://localhost/v1"], 2, "--base-url needs --model"),
    ],
)
def test_what_cannot_be_benched_is_said_before_any_work(arguments, status, words, tmp_path):
    done = quick_kforge("bench", *arguments, "--json", cwd=tmp_path)
    assert (done.returncode, done.document["exit_status"]) == (status, status)
    assert words in done.document["error"]
    assert not list(tmp_path.iterdir())


def test_a_folder_gives_its_tasks_and_runs_and_survives_a_broken_one(tmp_path):
    shutil.copytree(ROOT / "runs/example", tmp_path / "a run")
    (tmp_path / "broken.yml").write_text("shapes: [")
    (tmp_path / "notes.txt").touch()
    write_task(tmp_path, "y = 2 * x")
    run, broken, task = gather([tmp_path], None)
    assert (run.is_run, run.shapes, task.is_run, task.shapes) == (True, ("wide", "mnist", "narrow"), False, ("main",))
    assert isinstance(broken, Unreadable)
    assert [each.path.name for each in gather([tmp_path], ["mnist"])] == ["a run", "broken.yml"]


@pytest.mark.parametrize(
    ("targets", "model", "tried"),
    [
        ([], None, shipped_tasks().keys() - {"grouped_gemm", "spmv_csr"}),
        ([], "some-model", shipped_tasks().keys()),
        (["spmv_csr"], None, {"spmv_csr"}),
    ],
)
def test_a_task_that_needs_a_model_is_tried_only_with_one_or_by_name(targets, model, tried, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise InputError("no run is needed here")

    monkeypatch.setattr("kforge_toolchain.pools.local.find_gpu", lambda: SimulatedPool().device)
    monkeypatch.setattr("kforge.workflows.optimize.main.optimize", refuse)
    assert {each.task for each in bench(targets, model=model, peers=["cublaslt"], out=tmp_path).tasks} == tried


def test_optimize_without_a_gpu_says_why_there_are_no_peers(tmp_path):
    task = write_task(tmp_path, "y = 2 * x")
    (tmp_path / "k.cu").write_text(pointwise())
    options = ["--baseline", "k.cu", "--peers", "--max-rounds", 0, "--json"]
    done = quick_kforge("optimize", task, *options, cwd=tmp_path)
    assert (done.returncode, done.document["status"], done.document["peers"]) == (0, "finished", None)
    assert f"on a GPU: kforge bench {done.document['run']}" in done.stderr
