"""The search that pairs and models build on, with a group of three runs, on a simulated GPU."""

import contextlib
import json
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import kforge
from kforge.runs.folder import read_history
from kforge.runs.group.state import Added, Group, Grouped
from kforge.runs.hand_edits import edit_notes
from kforge.workflows.optimize.group import GroupSearch, Watchers, first_shares
from kforge.workflows.optimize.settings import Options
from kforge.workflows.optimize.start import Start, fresh_folder
from kforge.workflows.report import report
from kforge.workflows.show import show
from kforge_toolchain import jobs
from kforge_toolchain.pools.fleet import OneCard
from kforge_toolchain.task import load_task
from simulated_gpu import PlannedPool, SimulatedPool, kernel
from support import events, write_task

FATES = {"norm": "100 us", "mlp": "200 us", "loss": "300 us"}
MANUAL = {"model": "manual", "judge_model": "builtin", "no_builtin": True}


def starts_in(folder, fates=FATES, reference="y = 2 * x", **fields):
    starts = {}
    for name, fate in fates.items():
        (own := folder / name).mkdir(exist_ok=True)
        (own / f"{name}.cu").write_text(kernel(fate))
        task = write_task(own, reference, **{"shape": "{R: 8, C: 8}", **fields})
        starts[name] = Start.of(load_task(task.rename(own / f"{name}.yaml")), own / f"{name}.cu")
    return starts


def search(folder, starts=None, pool=None, fleet=None, listener=None, **options):
    pool, options = pool or SimulatedPool(), Options(**{"max_rounds": 1, **options})
    fleet = fleet or OneCard(pool.device, pool)
    starts = starts or starts_in(folder)
    settings = first_shares(starts, options, fleet.device, Group.noun)
    started = Grouped(version=kforge.__version__, name="block", settings=next(iter(settings.values())))
    with (
        fresh_folder(folder / "runs", started.name, starts) as run,
        contextlib.closing(GroupSearch(run, Watchers(listener), Group(run, started))) as group,
    ):
        group.begin({name: (start, settings[name]) for name, start in starts.items()}, Added(runs=tuple(starts)))
        return group.advance(fleet, started.settings)


def test_every_view_has_the_sum_and_each_run(tmp_path):
    result = search(tmp_path)
    run = Path(result.run)
    assert (result.status, result.rounds, result.times_us, result.speedup) == ("finished", 3, {"main": 120}, 5)
    assert {name: each.speedup for name, each in result.runs.items()} == {"norm": 2.5, "mlp": 5, "loss": 7.5}
    assert json.loads((run / "result.json").read_text()) == result.model_dump(mode="json") | {"run": run.name}
    text = (run / "transcript.md").read_text()
    assert "| main | 600.0 | 120.0 | 30.0 |" in text and "| main, loss | 300.0 | 40.0 | 10.0 |" in text
    assert all((run / link).exists() for link in re.findall(r"\]\((.+?)\)", text)) and "## The mlp run" in text
    assert [each["run"] for each in show(run).document["attempts"] if each["round"]] == list(FATES)
    assert [each["speedup"] for each in show(run.parent).document["runs"]] == [5]
    html = report(run).read_text()
    ids = re.findall(r' id="([^"]+)"', html)
    assert len(ids) == len(set(ids)) and {f"{name}-attempt-1" for name in FATES} <= set(ids)
    assert set(re.findall(r' href="#([^"]+)"', html)) <= set(ids)
    (run / "loss/best.cu").write_text("// mine")
    (note,) = edit_notes(run)
    assert f"in {run}/loss is no part of the run's winner: best.cu. " in note
    with pytest.raises(kforge.InputError, match="this is a group of runs; give the folder of one of them"):
        kforge.export(run, out=tmp_path / "out")


def test_times_at_different_shapes_are_not_added_up(tmp_path):
    starts = starts_in(tmp_path)
    loaded = starts["loss"].loaded
    task = loaded.task.model_copy(update={"shapes": {"long": {"R": 64, "C": 8}}})
    starts["loss"] = starts["loss"]._replace(loaded=type(loaded)(task, loaded.folder, None))
    result = search(tmp_path, starts)
    assert (result.status, result.verdict, result.times_us, result.speedup) == ("finished", "correct", None, None)
    for text in (Path(result.run, "transcript.md").read_text(), report(Path(result.run)).read_text()):
        assert "long, loss" in text and "main, norm" in text and "Nothing was timed" not in text


def test_all_work_side_by_side_and_are_told_one_after_the_other(tmp_path):
    met, told = threading.Barrier(3, timeout=20), []

    def meet(job):
        if isinstance(job, jobs.Check) and job.stage == "audit":
            met.wait()

    def listener(event, history):
        told.append(history.task.name)

    starts = {name: start._replace(baseline=None, source=None) for name, start in starts_in(tmp_path).items()}
    result = search(tmp_path, starts, PlannedPool(fault=meet), listener=listener, max_minutes=9)
    assert result.status == "finished" and told == sorted(told, key=list(FATES).index) and set(told) == set(FATES)
    assert read_history(Path(result.run, "loss")).settings.minutes.amount == 9


def test_a_models_runs_share_the_minutes_and_all_ask_at_once(tmp_path):
    result = search(tmp_path, max_minutes=9, **MANUAL)
    assert [each.reply.split("/")[0] for each in result.waiting_for] == list(FATES)
    assert read_history(Path(result.run, "mlp")).settings.minutes.amount == 3
    for awaited, fate in zip(result.waiting_for, ("10 us", "20 us", "30 us"), strict=True):
        Path(result.run, awaited.reply).write_text(f"```cpp\n{kernel(fate)}\n```")
    assert kforge.resume(result.run, _pool=SimulatedPool()).times_us == {"main": 60}


def test_an_interrupted_group_is_moved_and_resumed_and_a_finished_run_rests(tmp_path):
    def interrupt(job):
        if isinstance(job, jobs.Check) and job.stage == "audit" and job.task.name == "mlp":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(tmp_path, pool=PlannedPool(fault=interrupt), max_rounds=0, **MANUAL)
    moved = Path(shutil.move(next((tmp_path / "runs").iterdir()), tmp_path / "moved"))
    assert show(moved).document["status"] == "stopped"
    result = kforge.resume(moved, _pool=PlannedPool())
    assert (result.status, result.times_us) == ("finished", {"main": 600})
    assert [len(events(moved / name, "audited")) for name in FATES] == [1, 1, 1]


def test_a_run_that_fails_holds_up_no_other(tmp_path):
    starts = starts_in(tmp_path, FATES | {"norm": "100 us, fails audit"})
    result = search(tmp_path, starts, max_rounds=0, **MANUAL)
    assert [each.status for each in result.runs.values()] == ["failed", "finished", "finished"]
    assert result.status == "failed" and result.message.startswith("in the norm run, no kernel passed")


def test_bad_input_names_its_cause_and_leaves_no_folder(tmp_path):
    with pytest.raises(kforge.InputError, match=r"loss\.cu: the baseline is rejected in stage build"):
        search(tmp_path, starts_in(tmp_path, FATES | {"loss": "fails build"}))
    assert not list((tmp_path / "runs").iterdir())


def test_a_log_that_names_a_run_outside_its_folder_is_refused(tmp_path):
    log = Path(search(tmp_path, max_rounds=0).run, "events.jsonl")
    log.write_text(log.read_text().replace('"mlp"', '"../mlp"'))
    with pytest.raises(kforge.InputError, match=r"events\.jsonl:2: this line is damaged"):
        show(log.parent)


def test_each_run_reads_its_own_data_file(tmp_path):
    class Recording(OneCard):
        def pool(self, folder, note):
            if (folder / "data").exists():
                seen[folder.name] = np.load(folder / "data/w.npy")[0]
            return super().pool(folder, note)

    seen, pool = {}, SimulatedPool()
    for number, name in enumerate(FATES):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "w.npy", np.full(8, number, np.float32))
    starts = starts_in(tmp_path, reference="y = w * x", inputs="{x: [R, C], w: {shape: [C], file: w.npy}}")
    assert search(tmp_path, starts, fleet=Recording(pool.device, pool), max_rounds=0).status == "finished"
    assert seen == {"norm": 0, "mlp": 1, "loss": 2}
