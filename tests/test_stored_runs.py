"""Runs and tasks that a release stored must open in every later one. The folders in tests/formats never change."""

import json
import shutil

import pytest

from kforge.record.folder import read_history
from kforge.record.result import result_of
from kforge.record.transcript import transcript
from kforge.workflows.report import report
from kforge.workflows.show import show
from kforge_toolchain.task import load_task
from support import ROOT, quick_kforge

EXAMPLE = ROOT / "runs/example"
STORED = sorted((ROOT / "tests/formats").glob("run-*"))
TIMED = [run for run in STORED if run.name.endswith("timed")]


@pytest.mark.parametrize("run", [EXAMPLE, *STORED], ids=lambda path: path.name)
def test_the_log_gives_the_stored_result(run):
    stored = json.loads((run / "result.json").read_text())
    derived = json.loads(result_of(read_history(run), stored["run"]).model_dump_json())
    assert stored.items() <= derived.items()


@pytest.mark.parametrize("folder", sorted((ROOT / "tests/formats").glob("task-*")), ids=lambda path: path.name)
def test_a_stored_task_means_what_it_did(folder):
    task = load_task(folder / "task.yaml").task
    assert task == type(task).model_validate_json((folder / "read.json").read_text())


@pytest.mark.parametrize("run", [EXAMPLE, *sorted(ROOT.glob("runs/relayed/*/"))], ids=lambda path: path.name)
def test_a_published_transcript_is_what_its_log_gives(run):
    assert (run / "transcript.md").read_text() == transcript(read_history(run))


@pytest.mark.parametrize("run", [run for run in STORED if run not in TIMED], ids=lambda path: path.name)
def test_a_stored_run_resumes(run, tmp_path):
    done = quick_kforge("resume", shutil.copytree(run, tmp_path / "run"), "--max-rounds", 0, "--json")
    assert (done.returncode, done.document["verdict"]) == (0, "correct")
    assert (tmp_path / "run/best.cu").read_text() == (run / "best.cu").read_text()


@pytest.mark.parametrize("run", TIMED, ids=lambda path: path.name)
def test_a_timed_run_waits_for_a_gpu_and_keeps_its_times(run, tmp_path):
    done = quick_kforge("resume", shutil.copytree(run, tmp_path / "run"), "--json")
    assert (done.returncode, done.document["status"]) == (4, "waiting")
    assert done.document["times_us"] == json.loads((run / "result.json").read_text())["times_us"]


@pytest.mark.parametrize("run", [EXAMPLE, *STORED], ids=lambda path: path.name)
def test_a_moved_run_shows_and_reports_and_is_only_read(run, tmp_path):
    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    moved, stored = shutil.copytree(run, tmp_path / "another name"), json.loads((run / "result.json").read_text())
    (moved / "report.html").unlink(missing_ok=True)
    before = files(moved)
    assert (stored | {"run": str(moved)}).items() <= show(moved).document.items()
    assert show(moved, round_=1).document["attempts"][0]["diff"].startswith("--- candidates/baseline.cu\n")
    html = report(moved).read_text()
    assert (f"{stored['speedup']:.2f}x" if stored["speedup"] else "This run is untimed") in html
    assert str(tmp_path) not in html
    (moved / "report.html").unlink()
    assert files(moved) == before
