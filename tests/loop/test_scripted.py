"""The whole command against a scripted endpoint, with real builds and checks."""

import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from endpoint import code, completion, endpoint
from kforge_toolchain.pools.local import local_device
from support import ALL, NO_GPU, command, events, kforge, pointwise, quick_kforge, write_task

RIGHT = pointwise()
SLOW = pointwise(launch="for (int n = 0; n < 3; n++) each<<<blocks, 256, 0, stream>>>(x, y, R, C, workspace);")
BROKEN = pointwise("y[i] = 2 * x[i]")
WRONG = pointwise("y[i] = 3 * x[i];")
KEY = "sk-test-0123456789abcdef"


@pytest.fixture
def optimize(tmp_path):
    (tmp_path / "slow.cu").write_text(SLOW)
    task = write_task(tmp_path, "y = 2 * x", shape="{R: 4096, C: 4096}", baseline="slow.cu")
    return [
        "optimize",
        task,
        "--runs-dir",
        tmp_path / "runs",
        "--json",
        "--no-builtin",
        "--model",
        "scripted",
        "--base-url",
    ]


@pytest.mark.device
def test_it_repairs_rejects_promotes_and_stops(optimize):
    copies = [code(f"// copy {n}\n{RIGHT}") for n in range(9)]
    rounds = [] if ALL or local_device().is_gpu else ["--max-rounds", 2]  # on a CPU, the copies only fill the budget
    with endpoint([code(BROKEN), code(WRONG), code(RIGHT), *copies]) as server:
        done = kforge(*optimize, server.url, *rounds, env={"OPENAI_API_KEY": KEY})
    result, run = done.document, Path(done.document["run"])
    assert (done.returncode, result["status"], result["winner"]) == (0, "finished", 2)
    assert done.stderr.startswith(f"Coder and Judge: scripted at {server.url} (change with --model). Budget:")
    reports = [(each["report"]["verdict"], each["report"]["stage"]) for each in events(run, "evaluated")]
    assert reports[:3] == [("correct", None), ("rejected", "small"), ("correct", None)]
    assert [(each["parent"], each["repair"]) for each in events(run, "selected")][:2] == [(0, False), (1, True)]
    assert (run / "best.cu").read_text().strip() == RIGHT.strip()

    first, second, third = server.prompts["Coder"][:3]
    for part in (
        "y = 2 * x",
        'extern "C" void launch(const float* x, float* y, int R, int C',
        SLOW.strip(),
        "Do it once.",
    ):
        assert part in first
    assert 'error: expected a ";"' in second
    assert "`y` is wrong" in third
    assert {key for _, key in server.requests} == {f"Bearer {KEY}"}
    assert all(
        request.keys() - {"tools"} == {"model", "messages", "stream", "stream_options"}
        for request, _ in server.requests
    )
    assert not any(KEY.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())

    if result["device"] == "cpu":
        assert (result["speedup"], result["times_us"], result["stop_reason"]) == (None, None, "budget")
        assert "Nothing was timed" in done.stderr
    else:
        print(done.stderr)
        assert result["speedup"] > 2
        assert result["speedup_over"] == "baseline"
        assert "DRAM" in first


def test_a_refusing_endpoint_stops_the_run_and_resume_goes_on_elsewhere(optimize, tmp_path):
    refusal = 401, json.dumps({"error": {"message": f"Incorrect API key provided: {KEY}"}})
    with endpoint([refusal, code(RIGHT)]) as server:
        stopped = kforge(*optimize, server.url, "--max-rounds", 1, env={**NO_GPU, "OPENAI_API_KEY": KEY})
        assert (stopped.returncode, stopped.document["status"]) == (3, "stopped")
        assert "HTTP 401" in stopped.stderr
        assert KEY not in stopped.stderr + stopped.stdout
        moved = shutil.move(stopped.document["run"], tmp_path / "some other place")
        done = quick_kforge("resume", moved, "--json")
    assert (done.returncode, done.document["winner"], done.document["run"]) == (0, 1, str(moved))
    assert len(server.prompts["Judge"]) == 1


@pytest.mark.exhaustive
def test_a_killed_run_resumes_without_asking_anything_twice(optimize, tmp_path):
    asked, killed = threading.Event(), threading.Event()

    def never(request):
        asked.set()
        killed.wait(60)
        return completion("too late")

    with endpoint([code(WRONG), never, code(RIGHT)]) as server:
        process = subprocess.Popen(command(*optimize, server.url, "--max-rounds", 2), env=os.environ | NO_GPU)
        assert asked.wait(120)
        (run,) = (tmp_path / "runs").iterdir()
        assert "another kforge" in quick_kforge("resume", run).stderr
        process.kill()
        process.wait()
        killed.set()
        with (run / "events.jsonl").open("a") as log:
            log.write('{"type": "repl')
        assert (run / "checkpoint.sqlite").exists()
        done = quick_kforge("resume", run, "--json")
    assert (done.returncode, done.document["rounds"], done.document["winner"]) == (0, 2, 2)
    assert [each["call"] for each in events(run, "replied")] == ["1-judge-1", "1-coder-1", "2-judge-1", "2-coder-1"]
    assert [each["candidate"] for each in events(run, "evaluated")] == [0, 1, 2]
    assert len(server.prompts["Judge"]) == 2
