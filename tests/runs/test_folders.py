"""A run's folder that was edited by hand, copied while it was going, or made by someone else."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import kforge
from endpoint import endpoint, error
from kforge.runs.hand_edits import edit_notes
from kforge.workflows.bench.main import bench
from kforge.workflows.report import report
from kforge.workflows.show import show
from simulated_fleet import SimulatedCard, simulated_fleet
from simulated_gpu import SimulatedPool, kernel, kernels, optimize, resume
from support import ROOT, events, write_task

MINE = "\n// my own work\n"


def append(path, text=MINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)


def holders(run):
    return sorted(
        str(path.relative_to(run)) for path in run.rglob("*") if path.is_file() and MINE.encode() in path.read_bytes()
    )


@pytest.fixture
def run(tmp_path):
    """Finished, and led by a baseline with a header."""
    (tmp_path / "tile.cuh").write_text("// a tile\n")
    return Path(optimize(tmp_path, baseline='100 us\n#include "tile.cuh"', max_rounds=0).run)


@pytest.fixture
def pair(tmp_path):
    (tmp_path / "b.cu").write_text(kernel("300 us"))
    task = write_task(tmp_path, "y = x * x", backward="{inputs: [x]}")
    return Path(optimize(tmp_path, task=task, backward_baseline=tmp_path / "b.cu", max_rounds=0).run)


@pytest.mark.parametrize("name", ["best.cu", "include/tile.cuh"])
def test_an_edit_of_the_winner_is_kept_and_the_command_that_is_named_checks_it(run, name, tmp_path):
    assert edit_notes(run) == []
    before = (run / name).read_text()
    append(run / name)
    (note,) = edit_notes(run)
    assert f"winner: {name}. Check it with `kforge check TASK {run}/best.cu`" in note

    (note,) = [note for note in resume(run, max_rounds=0).notes if name in note]
    assert (holders(run), (run / name).read_text(), edit_notes(run)) == ([f"edits/1/{name}"], before, [])
    pool = SimulatedPool()
    kforge.check(tmp_path / "task.yaml", re.search(r"kforge check TASK (\S+)`", note)[1], _pool=pool)
    source = next(job.source for job in pool.jobs if hasattr(job, "source"))
    assert MINE in source.text + source.headers["tile.cuh"]

    append(run / name, MINE * 2)
    resume(run, max_rounds=0)
    assert holders(run) == [f"edits/1/{name}", f"edits/2/{name}"]


@pytest.mark.parametrize("name", ["transcript.md", "result.json", "candidates/baseline.cu", "candidates/1.cu"])
def test_an_edit_of_any_other_file_is_kept(run, name):
    append(run / name)
    result = resume(run, max_rounds=1)
    assert (result.winner, holders(run)) == (1, [f"edits/1/{name}"])
    assert any(name in note and "edits/1" in note for note in result.notes)


def test_an_added_header_stays_while_those_of_a_former_leader_go(run):
    append(run / "include/deep/mine.cuh")
    result = resume(run, max_rounds=1)
    assert (result.winner, holders(run)) == (1, ["include/deep/mine.cuh"])
    assert not (run / "include/tile.cuh").exists()
    assert sum("include/deep/mine.cuh" in note and "kforge check" in note for note in result.notes) == 1


def test_an_edit_that_is_made_while_the_run_goes_on_is_kept(run):
    resume(run, max_rounds=1, _listener=lambda event, _: event.type == "selected" and append(run / "best.cu"))
    assert holders(run) == ["edits/1/best.cu"]


def test_an_edited_prompt_is_kept_and_an_untouched_one_is_not(tmp_path):
    run = Path(optimize(tmp_path, model="manual").run)
    assert resume(run).status == "waiting" and not (run / "edits").exists()
    append(run / "prompts/1-judge-1.md")
    resume(run)
    assert holders(run) == ["edits/1/prompts/1-judge-1.md"]


def test_a_run_that_was_stored_without_its_digests_keeps_an_edit_too(tmp_path):
    run = shutil.copytree(ROOT / "tests/formats/run-1", tmp_path / "run")
    header = run / "include/kforge/rows.cuh"
    header.write_bytes(header.read_bytes().replace(b"\n", b"\r\n"))
    append(run / "best.cu")
    (note,) = edit_notes(run)
    assert "winner: best.cu. " in note
    resume(run, SimulatedPool("cpu"), max_rounds=0)
    assert holders(run) == ["edits/1/best.cu"]


@pytest.mark.parametrize(
    ("name", "kept"), [("best.cu", "edits/1/best.cu"), ("backward/best.cu", "backward/edits/1/best.cu")]
)
def test_an_edit_of_a_pair_is_kept(pair, name, kept):
    append(pair / name)
    (note,) = edit_notes(pair)
    assert f"in {(pair / name).parent} is no part of the run's winner: best.cu. " in note
    result = resume(pair, max_rounds=0)
    assert (holders(pair), edit_notes(pair)) == ([kept], [])
    assert any(kept in note and "kforge check TASK FORWARD.cu" in note for note in result.notes)


def test_a_bench_names_an_edit_and_keeps_what_it_finds_in_its_folder(run):
    def timed(**options):
        with simulated_fleet([SimulatedCard()]) as fleet:
            return bench([run], peers=["none"], out=run, _fleet=fleet, **options)

    append(run / "best.cu")
    append(run / "bench.json")
    assert any("best.cu" in note and "kforge check" in note for note in timed().tasks[0].notes)
    timed()
    timed(mode="idle")
    assert holders(run) == ["bench-1.json", "best.cu"]
    assert [json.loads((run / f"{name}.json").read_text())["mode"] for name in ("bench-2", "bench")] == [
        "back-to-back",
        "idle",
    ]
    assert not (run / "bench-3.json").exists()


def test_a_report_replaces_an_earlier_one_unless_that_was_edited(run):
    report(run)
    path = report(run)
    path.write_text(path.read_text().replace("<main>", f"<main>{MINE}"))
    with pytest.raises(kforge.InputError, match="this report was edited"):
        report(run)
    assert holders(run) == ["report.html"]


def by_parent(request):
    """The same kernel for the same question, whenever it is asked."""
    return kernels("25 us" if "// 50 us" in request["messages"][0]["content"] else "50 us")[0]


@pytest.mark.parametrize("copied", [False, True], ids=["in place", "copied"])
def test_a_log_that_is_behind_the_checkpoint_and_the_candidates_wins(tmp_path, copied):
    with endpoint([by_parent, error(401, "no"), by_parent]) as server:
        run = Path(optimize(tmp_path, server, max_rounds=2, no_lessons=True).run)
        stopped = shutil.copytree(run, tmp_path / "stopped")
        assert (stopped / "checkpoint.sqlite").exists()
        lines = (stopped / "events.jsonl").read_text().splitlines(keepends=True)
        for count in range(3 + copied, len(lines), 2):
            folder = shutil.copytree(stopped, tmp_path / str(count) if copied else run, dirs_exist_ok=True)
            (folder / "events.jsonl").write_text("".join(lines[:count]) + lines[count][:20])
            result = resume(folder)
            assert (result.status, result.winner, result.speedup) == ("finished", 2, 4), count
            assert (folder / "best.cu").read_text().startswith("// 25 us")
            assert len(events(folder, "replied")) == 4 and not (folder / "edits").exists()


def test_a_log_that_is_ahead_of_every_other_file_wins(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    resume(run, max_rounds=1)
    shutil.copy(run / "events.jsonl", copy)
    assert "+#include" in show(copy, attempt=1).document["attempts"][0]["diff"]
    assert edit_notes(copy) == []
    assert resume(copy, max_rounds=0).winner == 1
    for path in [run / "best.cu", *run.glob("candidates/*"), *run.glob("headers/*"), *run.glob("include/**/*.cuh")]:
        assert (copy / path.relative_to(run)).read_text() == path.read_text()
    assert not (copy / "edits").exists()


@pytest.mark.parametrize("name", ["include", "candidates", "events.jsonl", ".written", "prompts/1-judge-1.reply.md"])
def test_a_link_out_of_the_folder_is_refused_before_anything_is_written(run, name, tmp_path):
    link, outside = run / name, tmp_path / "outside"
    link.parent.mkdir(exist_ok=True)
    link.rename(outside) if link.exists() else outside.write_text("private")
    link.symlink_to(outside)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(kforge.InputError, match=f"{name}: this is a link to"):
        resume(run, model="manual", max_rounds=1)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_report_is_not_written_through_a_link_in_the_folder(run, tmp_path):
    (run / "report.html").symlink_to(tmp_path / "one")
    (run / ".report.html.draft").symlink_to(tmp_path / "two")
    assert "<main>" in report(run).read_text()
    assert not (tmp_path / "one").exists() and not (tmp_path / "two").exists()


@pytest.mark.parametrize(
    ("old", "new"), [("data/w.npy", "../../w.npy"), ("data/w.npy", "/w.npy"), ("tile.cuh", "../../t.cuh")]
)
def test_a_log_that_names_a_path_outside_the_folder_is_refused(tmp_path, old, new):
    np.save(tmp_path / "w.npy", np.ones(1024, np.float32))
    (tmp_path / "tile.cuh").write_text("// a tile\n")
    task = write_task(tmp_path, "y = x * w", inputs="{x: [R, C], w: {shape: [C], file: w.npy}}")
    run = Path(optimize(tmp_path, baseline='100 us\n#include "tile.cuh"', task=task, max_rounds=0).run)
    log = run / "events.jsonl"
    log.write_text(log.read_text().replace(f'"{old}"', f'"{new}"'))
    for command in (resume, show, lambda run: kforge.export(run, out=tmp_path / "out")):
        with pytest.raises(kforge.InputError, match=f"names {new}, outside the run's folder"):
            command(run)


def test_the_commands_that_only_read_a_run_do_not_run_its_task(tmp_path):
    theirs, ran = shutil.copytree(ROOT / "tests/formats/run-1-model", tmp_path / "theirs"), tmp_path / "ran"
    log = theirs / "events.jsonl"
    log.write_text(log.read_text().replace("y = 2 * x", f"open('{ran}', 'w').close(); y = 2 * x", 1))
    task = write_task(tmp_path, "y = 2 * x", shape="{R: 8, C: 8}", name="twice")
    assert show(theirs).document["winner"] == 1 and report(theirs).exists() and not edit_notes(theirs)
    assert optimize(tmp_path, task=task, replay=theirs).winner == 1
    assert kforge.compare(task, [theirs], _pool=SimulatedPool()).fastest == ("theirs",)
    assert not ran.exists()
    resume(theirs, model="builtin", max_rounds=1)
    assert ran.exists()
