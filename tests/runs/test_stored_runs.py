"""Runs and tasks that a release stored must open in every later one. The folders in tests/formats never change."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

import kforge
from endpoint import endpoint
from kforge.bench.result import Bench
from kforge.loop.lesson_store import LessonStore
from kforge.runs.folder import read_history
from kforge.runs.hand_edits import edit_notes
from kforge.runs.result import result_of
from kforge.runs.text.transcript import transcript
from kforge.runs.types import PASSES
from kforge.workflows.bench.main import bench
from kforge.workflows.report import report
from kforge.workflows.show import show
from kforge_toolchain.task import load_task
from simulated_fleet import SimulatedCard, simulated_fleet
from simulated_gpu import kernels, optimize, resume
from support import ROOT, quick_kforge

EXAMPLE = ROOT / "runs/example"
FORMATS = ROOT / "tests/formats"
STORED, PAIR = sorted(FORMATS.glob("run-*")), FORMATS / "pair-1"
TIMED = [run for run in STORED if run.name.endswith("timed")]


@pytest.mark.parametrize("run", [EXAMPLE, *STORED], ids=lambda path: path.name)
def test_the_log_gives_the_stored_result(run):
    stored = json.loads((run / "result.json").read_text())
    derived = json.loads(result_of(read_history(run), stored["run"]).model_dump_json())
    assert stored.items() <= derived.items()


@pytest.mark.parametrize("folder", sorted(FORMATS.glob("task-*")), ids=lambda path: path.name)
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
    assert not any("kforge check" in note for note in done.document["notes"])
    assert (tmp_path / "run/transcript-earlier.md").read_text() == (run / "transcript.md").read_text()
    assert not (tmp_path / "run/edits").exists()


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


@pytest.mark.parametrize("run", [*STORED, PAIR], ids=lambda path: path.name)
def test_a_stored_run_exports_its_winner_and_holds_no_edit(run, tmp_path):
    exported = kforge.export(shutil.copytree(run, tmp_path / "run"), out=tmp_path / "out")
    assert exported.verdict == "correct"
    for half, own in (exported.halves or {"": exported}).items():
        best = (run / half / "best.cu").read_text()
        assert any(best.strip() in Path(own.folder, name).read_text() for name in own.files)
    assert edit_notes(run) == []


def test_a_stored_pair_shows_reports_and_resumes(tmp_path):
    run, stored = shutil.copytree(PAIR, tmp_path / "pair"), json.loads((PAIR / "result.json").read_text())
    shown = show(run).document
    assert [(each["half"], each["verdict"]) for each in shown["attempts"]] == [(half, "correct") for half in PASSES]
    assert all(shown[key] == stored[key] for key in ("task", "status", "saved", "rounds", "minutes"))
    assert 'id="backward-attempt-1"' in report(run).read_text()
    done = quick_kforge("resume", run, "--max-rounds", 0, "--json")
    assert (done.returncode, done.document["verdict"]) == (0, "correct")
    assert (run / "best.cu").read_text() == (PAIR / "best.cu").read_text()
    assert not list(run.rglob("edits"))


def test_a_run_that_was_stored_inside_an_attempt_goes_on_and_takes_no_other_tasks_words_along(tmp_path):
    run = shutil.copytree(FORMATS / "stopped-1", tmp_path / "run")
    assert "moonshot" in (run / "prompts/1-coder-1.md").read_text()
    with endpoint(kernels("50 us")) as server:
        result = resume(run, base_url=server.url)
    assert (result.status, result.speedup, server.prompts["Judge"]) == ("finished", 2, [])
    assert "by vectorized access" in server.prompts["Coder"][0]
    assert "moonshot" not in server.prompts["Coder"][0]


def test_a_stored_store_of_lessons_opens_whole_and_takes_more(tmp_path, monkeypatch):
    monkeypatch.setenv("KFORGE_LESSONS", str(shutil.copy(FORMATS / "lessons-1.sqlite", tmp_path)))
    with contextlib.closing(sqlite3.connect(LessonStore().path)) as store:
        stored = [json.loads(text) for (text,) in store.execute("SELECT lesson FROM lessons ORDER BY id DESC")]
    with endpoint(kernels("25 us")) as server:
        optimize(tmp_path, server, max_rounds=1)
    assert "2.00x [2.00, 2.00] in another task" in server.prompts["Judge"][0]
    new, *old = quick_kforge("lessons", "--json").document["lessons"]
    assert (new["speedup"]["value"], len(stored)) == (4, 2)
    assert all(was.items() <= now.items() for was, now in zip(stored, old, strict=True))


def test_a_stored_bench_opens_and_a_later_one_in_its_folder_keeps_its_figures(tmp_path):
    folder, stored = shutil.copytree(FORMATS / "bench-1", tmp_path / "bench"), FORMATS / "bench-1/bench.json"
    read = Bench.model_validate_json(stored.read_text())
    assert json.loads(stored.read_text()).items() <= json.loads(read.model_dump_json()).items()
    (run,) = folder.glob("t0-*")
    shutil.copy(stored, run)
    html = report(run).read_text()
    assert "bench.json" in html and "is left out" not in html
    with simulated_fleet([SimulatedCard()]) as fleet:
        again = bench([run], peers=["none"], out=folder, _fleet=fleet)
    assert again.tasks[0].shapes == read.tasks[0].shapes
    assert (folder / "bench-1.json").read_text() == stored.read_text()
