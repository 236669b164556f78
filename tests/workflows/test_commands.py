"""The commands and the Python API, without a GPU."""

import json
import pkgutil
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kforge as api
from endpoint import completion, endpoint
from kforge.cli import main
from support import NO_GPU, events, kforge, pointwise, quick_kforge, write_task

KERNELS = {"right": pointwise(), "wrong": pointwise("y[i] = 3 * x[i];"), "broken": pointwise("y[i] = 2 * x[i]")}


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv(*next(iter(NO_GPU.items())))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def task(tmp_path):
    """Beside it lies a file for each of KERNELS."""
    for name, text in KERNELS.items():
        (tmp_path / f"{name}.cu").write_text(text)
    return write_task(tmp_path, "y = 2 * x")


def test_a_shipped_task_runs_by_name_and_leaves_a_whole_folder():
    done = kforge("optimize", "mlp_forward", "--max-rounds", 1, "--json")
    result, run = done.document, Path(done.document["run"])
    assert done.returncode == 0
    assert (
        done.stderr.splitlines()[0]
        == "Coder and Judge: built-in rules (change with --model). Budget: 1 round (--max-rounds)."
    )
    assert (result["format"], result["status"], result["device"], result["rounds"]) == (1, "finished", "cpu", 1)
    assert (result["speedup"], result["times_us"], result["speedup_over"]) == (None, None, "baseline")
    assert run.is_absolute()
    assert run.name.startswith("mlp_forward-")
    assert json.loads((run / "result.json").read_text()) == result | {"run": run.name}
    assert (run / "best.cu").read_text() == (run / "candidates/1.cu").read_text()
    assert "Nothing was timed" in (run / "transcript.md").read_text()
    assert "repeat bit for bit in those; at larger sizes they may not" in (run / "transcript.md").read_text()
    assert events(run, "advised")[0]["advice"]["move"] == "tensor_cores"
    assert not any(str(run.parent) in path.read_text() for path in run.rglob("*") if path.is_file())


def test_a_run_keeps_its_data_and_headers_when_the_originals_are_gone(tmp_path):
    folder = tmp_path / "my task"
    folder.mkdir()
    np.save(folder / "x.npy", np.ones((4, 8), np.float32))
    (folder / "two.h").write_text("#define TWO 2")
    (folder / "k.cu").write_text(pointwise("y[i] = TWO * x[i];", '#include "two.h"'))
    task = write_task(folder, "y = 2 * x", "{x: {shape: [R, C], file: x.npy}}", shape="{R: 4, C: 8}")
    first = api.optimize(task, baseline=folder / "k.cu", max_rounds=0)
    assert (first.rounds, first.winner) == (0, 0)
    shutil.rmtree(folder)
    second = api.resume(shutil.move(first.run, tmp_path / "moved"))
    assert (second.status, second.winner, second.verdict) == ("finished", 1, "correct")
    assert second.stop_reason == "exhausted"
    checked = api.check(write_task(tmp_path, "y = 2 * x"), tmp_path / "moved/best.cu")
    assert (checked.verdict, checked.times_us) == ("correct", None)


@pytest.mark.parametrize(("kernel", "status", "verdict"), [("right.cu", 0, "correct"), ("wrong.cu", 1, "rejected")])
def test_check(task, kernel, status, verdict):
    done = kforge("check", task, kernel, "--json", "--seed", 5)
    assert (done.returncode, done.document["verdict"], done.document["device"]) == (status, verdict, "cpu")
    assert api.check(task, kernel, seed=5).reason == done.document["reason"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["optimize", "nowhere.yaml"], "nowhere.yaml: cannot read"),
        (["optimize", "mlp_backwards"], "did you mean mlp_backward?"),
        (["optimize", "mlp_forward", "--baseline", "gone.cu"], "gone.cu: cannot read"),
        (["optimize", "mlp_forward", "--model", "some-model"], "needs OPENAI_API_KEY"),
        (["optimize", "mlp_forward", "--arch", "sm_12"], "unknown architecture"),
        (["optimize", "mlp_forward", "--runs-dir", "/dev/null/runs"], "cannot make a run folder"),
        (["optimize", "task.yaml", "--baseline", "broken.cu"], "not compile"),
        (["optimize", "task.yaml", "--baseline", "wrong.cu"], "is wrong"),
        (["check", "mlp_forward", "."], "Is a directory"),
        (["check", "mlp_forward", "k.cu", "--seed", "many"], "Invalid value for '--seed'"),
        (["resume", "."], "not a run folder"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_nothing(arguments, words, task, tmp_path, monkeypatch, capsys):
    """In this process, as a new one would spend its time on imports."""
    monkeypatch.setattr(sys, "argv", ["kforge", *arguments, "--json"])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit) as ended:
        main()
    printed = capsys.readouterr()
    assert ended.value.code == 2
    assert words in printed.err
    assert words in json.loads(printed.out)["error"]
    assert not list(tmp_path.glob("runs/*"))


def test_a_reference_that_cannot_be_traced_is_left_to_a_model(tmp_path):
    done = quick_kforge("optimize", write_task(tmp_path, "y = np.sort(x, axis=1)"))
    assert done.returncode == 2
    assert "sort" in done.stderr
    assert "A model can take the task" in done.stderr


def test_an_ignored_input_is_said_before_any_model_call(tmp_path):
    task = write_task(tmp_path, "y = 2 * x", "{x: [R, C], unused: [C]}")
    with endpoint([(401, "{}")]) as server:
        done = quick_kforge("optimize", task, "--base-url", server.url, env={"KFORGE_MODEL": "from-the-environment"})
    assert done.returncode == 3
    assert done.stdout.index("unused") < done.stdout.index("Round 1")
    assert server.requests[0][0]["model"] == "from-the-environment"


def test_a_run_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"type": "started", "format": 99}\n')
    with pytest.raises(api.InputError, match="format 99"):
        api.resume(tmp_path)


def test_doctor_tries_everything_and_gives_remedies():
    with endpoint([completion("ready")]) as server:
        done = kforge("doctor", "--json", "--model", "small", "--base-url", server.url, env={"KFORGE_NVCC": ""})
    states = {probe["name"]: probe["state"] for probe in done.document["probes"]}
    assert done.returncode == 0
    assert {name for name, state in states.items() if state == "ok"} == {"compiler", "CPU back end", "endpoint"}
    assert {name for name, state in states.items() if state == "missing"} == {"driver", "Nsight Compute", "sanitizer"}
    broken = kforge("doctor", env={"KFORGE_NVCC": "/bin/false"})
    assert broken.returncode == 3
    assert "pip install" in broken.stdout


def test_help_loads_nothing_heavy():
    script = "import sys, kforge.cli; print(*{'numpy', 'pydantic', 'langgraph', 'openai', 'cupy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
    assert "optimize" in kforge("--help").stdout


def test_every_public_name_loads_and_no_subpackage_can_shadow_one():
    assert not {module.name for module in pkgutil.iter_modules(api.__path__)} & {*api.__all__, "compile"}
    assert all(callable(getattr(api, name)) for name in api.__all__)
