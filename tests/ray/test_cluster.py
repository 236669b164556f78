"""A real Ray cluster of two nodes, with the CPU back end."""

import hashlib
import itertools
import json
import os
import shutil
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pytest
import ray
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.util.client.worker import Worker

import kforge as api
from endpoint import code, endpoint
from kforge.compiler.frontend.passes import split_pair
from kforge.workflows.bench.main import bench
from kforge_toolchain.device import emulated
from kforge_toolchain.errors import MachineError
from kforge_toolchain.evaluator import Evaluator
from kforge_toolchain.jobs import Build, Calibrate, Check, TimePeers, Weigh
from kforge_toolchain.outcomes import Built
from kforge_toolchain.peers.step import BACKWARD, Step
from kforge_toolchain.pools import node
from kforge_toolchain.pools.card_queue import CardQueue
from kforge_toolchain.pools.choice import Where, open_fleet
from kforge_toolchain.pools.cluster import cluster_fleet
from kforge_toolchain.pools.connection import connected
from kforge_toolchain.pools.local import LocalPool
from kforge_toolchain.pools.remote import Builder
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from ray_cluster import ADDRESS, CLIENT, SimulatedActor
from simulated_fleet import without_nvcc, write_suite
from support import ROOT, command, events, eventually, kforge, pointwise, write_task

RIGHT, WRONG = pointwise(), pointwise("y[i] = x[i];")
CRASHES = pointwise(before="#include <cstdlib>", host="abort();")
SHAPE, NODES = "{R: 4, C: 8}", ("head", "second")

# A test reaches into an evaluation through the task's reference, which runs in the worker.
IN_A_WORKER = """
import os, pathlib, sys, time
marks, node = pathlib.Path({marks!r}), os.path.basename(os.environ.get("KFORGE_CACHE", ""))
if sys.argv[0].endswith("serve.py"):
{code}
y = 2 * x
"""


def task_that(folder, *lines):
    text = IN_A_WORKER.format(marks=str(folder), code="\n".join(f"    {line}" for line in lines))
    return write_task(folder, text, shape=SHAPE)


def start(*arguments, env=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command(*arguments, "--card", "cpu", "--json"), env=os.environ | (env or {}), **pipes)


def cost_of_a_job(fleet, count=20):
    """The job carries the example run's winner with its headers."""
    task, source = load_task(ROOT / "tasks/mlp_backward.yaml").task, Source.read(ROOT / "runs/example/best.cu")
    with fleet.pool(ROOT) as pool:
        before = time.process_time()
        assert all(pool.run(Check(task=task, source=source, seed=n, stage="small")).launches for n in range(count))
        return (time.process_time() - before) / count


def test_verdicts_through_a_client_connection_are_those_of_a_local_run(cluster, tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", np.arange(32, dtype=np.float32).reshape(4, 8))
    task = load_task(write_task(tmp_path, "y = 2 * x", "{x: {shape: [R, C], file: x.npy}}", shape=SHAPE)).task
    with open_fleet(Where(ray=CLIENT, card="cpu")) as fleet, fleet.pool(tmp_path) as pool:
        assert fleet.notes == ("it works on 2 x cpu of the cluster",)
        Evaluator(pool, task).build_ahead(*(Source(text=text) for text in (RIGHT, WRONG, CRASHES)))
        with fleet.pool(tmp_path) as other:  # each has its own home
            assert all(Evaluator(each, task).workspace_bytes(Source(text=RIGHT)) for each in (pool, other))
        head, second = (list(cluster.cache(name).glob("kernels/*/kernel.so")) for name in NODES)
        built = [path for path in head + second if (path.parent / "src").exists()]
        assert (len(built), len(head + second)) == (3, 4)  # the one that both have needed was sent, and not built twice
        shutil.copytree(cluster.cache("head"), tmp_path / "cache", symlinks=True)  # to spare the local run's builds
        shutil.copytree(cluster.cache("second") / "kernels", tmp_path / "cache/kernels", dirs_exist_ok=True)
        monkeypatch.setenv("KFORGE_CACHE", str(tmp_path / "cache"))
        with LocalPool(emulated(), tmp_path) as here:

            def both(text, seed=1):
                there, local = (Evaluator(each, task).screen(Source(text=text), seed=seed) for each in (pool, here))
                assert there == local
                return there

            @settings(max_examples=2, deadline=None, database=None)
            @given(st.integers(0, 2**32 - 1))
            def whatever_the_seed(seed):
                assert both(RIGHT, seed).verdict == "correct"

            whatever_the_seed()
            rejected = [both(text) for text in (WRONG, CRASHES, "#error no")]
    assert [(each.verdict, each.stage) for each in rejected] == [("rejected", s) for s in ("small", "small", "build")]
    assert rejected[1].reason.endswith("it crashed (Aborted)")
    copies = [path.read_bytes() for name in NODES for path in cluster.cache(name).glob("data/*/tensor")]
    assert set(copies) == {(tmp_path / "x.npy").read_bytes()}


def test_a_client_server_that_dies_at_its_start_is_asked_for_again_and_spoils_no_later_connection(cluster, monkeypatch):
    start = Worker._server_init
    symptoms = [
        "RuntimeError: Starting Ray client server failed. See its log",
        "psutil.ZombieProcess: PID still exists but it's a zombie (pid=1)",
        "RuntimeError: Proxy failed to Connect to backend!",
    ]

    def start_or_die(*arguments):
        if symptom := next(deaths, None):
            raise ConnectionAbortedError(f"Initialization failure from server:\nTraceback\n{symptom}")
        start(*arguments)

    monkeypatch.setattr(Worker, "_server_init", start_or_die)
    deaths = itertools.cycle(symptoms)
    with pytest.raises(MachineError, match=r"failed 4 times.*client server failed"), connected(CLIENT):
        pass
    deaths = iter(symptoms[1:2])
    for address in (ADDRESS, CLIENT):
        with connected(address):
            assert ray.cluster_resources()["CPU"] == 2
    assert list(deaths) == []


def test_each_try_to_connect_has_its_own_deadline(cluster, monkeypatch):
    tries = []

    def init(*arguments, **options):
        tries.append(time.sleep(1))
        raise ConnectionAbortedError("it has died")

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setenv("KFORGE_CLUSTER_SECONDS", "3.5")
    with pytest.raises(MachineError, match="it has died"), connected(CLIENT):
        pass
    assert len(tries) == 4


def test_one_lost_actor_is_forgiven_and_a_kernel_that_kills_two_is_rejected(cluster, tmp_path):
    task = task_that(
        tmp_path,
        "for fuse in list(marks.glob('fuse-*'))[:1]:",
        "    fuse.rename(marks / f'{node}-{fuse.name}')",
        "    os.kill(os.getppid(), 9)",
        "    time.sleep(60)",
    )
    notes, source = [], Source(text=RIGHT)
    with open_fleet(Where(ray=ADDRESS, card="cpu")) as fleet, fleet.pool(tmp_path, notes.append) as pool:
        evaluator = Evaluator(pool, load_task(task).task)
        for name in ("fuse-1", "fuse-2"):
            (tmp_path / name).touch()
        report = evaluator.screen(source)
        assert (report.verdict, report.reason.endswith("It has killed two workers")) == ("rejected", True)
        assert {path.name.partition("-")[0] for path in tmp_path.glob("*-fuse-*")} == set(NODES)
        (tmp_path / "fuse-3").touch()
        assert evaluator.screen(source).verdict == "correct"
    assert len(notes) == 1
    assert notes[0].startswith("a worker was lost on the node ")


def test_a_node_that_cannot_store_a_data_file_is_left_out(cluster, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4, 8), np.float32))
    task = load_task(write_task(tmp_path, "y = 2 * x", "{x: {shape: [R, C], file: x.npy}}", shape=SHAPE)).task
    in_the_way = cluster.cache("second") / "data" / hashlib.sha256((tmp_path / "x.npy").read_bytes()).hexdigest()
    in_the_way.parent.mkdir(parents=True, exist_ok=True)
    in_the_way.touch()
    notes = []
    with open_fleet(Where(ray=ADDRESS, card="cpu")) as fleet:
        for _ in NODES:  # each has its own home
            assert fleet.pool(tmp_path, notes.append).run(Weigh(task=task)).shapes
    assert [note.partition(",")[0] for note in notes] == ["the node second is left out from here on"]


def test_a_suite_takes_every_card_of_one_kind_and_gives_the_others_back(cluster, tmp_path):
    suite = write_suite(tmp_path / "suite", 4)
    with cluster_fleet(CLIENT, None, None, None, SimulatedActor) as fleet:
        assert fleet.notes[0].startswith("it works on 2 x Simulated A of the cluster, and leaves out 1 x Simulated B")
        result = bench([suite], peers=["none"], max_rounds=0, runs_dir=tmp_path, _fleet=without_nvcc(fleet))
        print(f"a job costs the driver {cost_of_a_job(fleet) * 1e3:.1f} ms of CPU")
        eventually(lambda: ray.available_resources().get("GPU") == 1)
    assert (result.device, result.exit_status) == ("Simulated A", 0)
    assert [each.task for each in result.tasks] == ["t0", "t1", "t2", "t3"]


def test_a_lost_actor_among_mixed_cards_is_replaced_on_a_card_of_its_kind(cluster, tmp_path):
    """The head's first GPU is of the other kind, and Ray gives out the first that is free."""
    with cluster_fleet(ADDRESS, "Simulated B", None, None, SimulatedActor) as fleet:
        (card,) = fleet.card_queue.cards
        eventually(lambda: ray.available_resources().get("GPU") == 2)
        ray.kill(card._actor)
        eventually(lambda: card.refresh() or card.lost)
        assert fleet.pool(tmp_path).run(Calibrate()).empty_launch_us
        eventually(lambda: ray.available_resources().get("GPU") == 2)


def test_a_pairs_benchmark_is_sent_the_libraries_of_both_passes(tmp_path, monkeypatch):
    pair = load_task(write_task(tmp_path, "y = np.tanh(x)", shape=SHAPE, backward="true")).task
    split, builder = split_pair(pair, tmp_path), Builder(emulated(), CardQueue())
    builder._task = SimpleNamespace(remote=lambda job, *rest: [(Built(kernels=()), job.source.text), "its files"])
    monkeypatch.setattr("kforge_toolchain.pools.remote.answer", lambda ask, *rest: ask())
    sources = {"kforge": Source(text="forward"), f"kforge{BACKWARD}": Source(text="backward")}
    for half, source in zip((split.forward, split.backward), sources.values(), strict=True):
        builder(Build(task=half, source=source))
    race = TimePeers(task=Step.of(pair, split).pair, shape="main", sources=sources, peers=(), mode="idle", seed=0)
    assert list(builder.artifacts(race)) == ["forward", "backward"]


def test_a_cluster_that_cannot_serve_says_why(cluster, tmp_path, monkeypatch):
    task, runs = write_task(tmp_path, "y = 2 * x"), tmp_path / "runs"
    done = kforge("optimize", task, "--ray", "ray://127.0.0.1:10000", "--runs-dir", runs, "--json")
    assert (done.returncode, "cannot be reached" in done.document["error"]) == (3, True)
    with pytest.raises(api.InputError, match="--ray takes ray://HOST:PORT"):
        api.optimize(task, ray="local", runs_dir=runs)

    with ray.init(ADDRESS):  # a program's own connection is lent, and stays open
        with pytest.raises(api.MachineError, match=r"no GPU that fits.*the node head: Ray counts a GPU there that"):
            api.optimize(task, ray="auto", runs_dir=runs)
        monkeypatch.setattr(api, "__version__", "9.9")
        node.own_edition.cache_clear()
        try:
            with pytest.raises(api.MachineError, match=r"of the cluster has kforge 0\..*this machine has kforge 9\.9"):
                api.optimize(task, ray="auto", card="cpu", runs_dir=runs)
        finally:
            node.own_edition.cache_clear()
        assert ray.is_initialized()
    assert not runs.exists()


def test_a_lost_driver_resumes(cluster, tmp_path):
    task = task_that(
        tmp_path, "if not (marks / 'reached').exists():", "    (marks / 'reached').touch()", "    time.sleep(60)"
    )
    (tmp_path / "k.cu").write_text(RIGHT)
    options = ["--baseline", tmp_path / "k.cu", "--max-rounds", 0, "--runs-dir", tmp_path / "runs"]
    with start("optimize", task, "--ray", CLIENT, *options) as driver:
        eventually(lambda: (tmp_path / "reached").exists() or driver.poll() is not None, 180)
        driver.kill()
    (run,) = (tmp_path / "runs").iterdir()
    assert not events(run, "evaluated")
    result = api.resume(run, ray=ADDRESS, card="cpu")
    assert (result.status, result.verdict, len(events(run, "evaluated"))) == ("finished", "correct", 1)


def test_a_node_that_dies_in_mid_evaluation_loses_no_candidate_and_counts_none_twice(cluster, tmp_path):
    """The head holds its candidate until the second node is at work on the other, where the test kills it."""
    task = task_that(
        tmp_path,
        "(marks / f'on-{node}').touch()",
        "while node == 'second' or not (marks / 'on-second').exists():",
        "    time.sleep(0.1)",
    )
    with endpoint([code(RIGHT), code(WRONG)]) as server:
        model = ["--model", "scripted", "--base-url", server.url, "--no-builtin", "--width", 2, "--max-rounds", 1]
        arguments = ["optimize", task, "--ray", ADDRESS, *model, "--runs-dir", tmp_path / "runs"]
        with start(*arguments, env={"OPENAI_API_KEY": "sk-stays-with-the-driver"}) as driver:
            try:
                eventually(lambda: (tmp_path / "on-second").exists() or driver.poll() is not None, 180)
                assert not cluster.holds(b"sk-stays-with-the-driver")
                cluster.kill("second")
                output, errors = driver.communicate(timeout=120)
            finally:
                driver.kill()
    assert driver.returncode == 0, errors
    result = json.loads(output)
    verdicts = {each["candidate"]: each["report"] for each in events(result["run"], "evaluated")}
    assert len(events(result["run"], "proposed")) == len(events(result["run"], "evaluated")) == len(verdicts) == 2
    assert sorted(each["verdict"] for each in verdicts.values()) == ["correct", "rejected"]
    assert not any("lost" in (each["reason"] or "") for each in verdicts.values())
    assert "a worker was lost on the node second, and its job was run again" in result["notes"]
    assert len(server.prompts["Coder"]) == 2
