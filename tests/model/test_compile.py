"""`kforge.compile` from end to end. Kernels are real and run on the emulator; only the clock is scripted."""

import contextlib
import copy
import json
import shutil
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import kforge
from kforge.pytorch import emulated, inductor, searches, trials
from kforge.pytorch.session import Session
from kforge.workflows.model.store import Entry, Store
from kforge.workflows.model.winners import refuse
from kforge.workflows.report import report
from kforge.workflows.show import show
from kforge_toolchain.device import emulated as emulated_device
from kforge_toolchain.errors import InputError
from kforge_toolchain.pools.fleet import OneCard
from model.models import stack
from model.scripted import scripted, without_codegen
from simulated_gpu import SimulatedPool

REGION = "linear2_tanh"


def train(model, original, inputs):
    """All that a step leaves behind."""
    torch.manual_seed(1)
    original.zero_grad()
    x = inputs["x"].detach().requires_grad_()
    result = model(x=x)
    result["loss"].backward()
    gradients = [each.grad for each in (x, *original.parameters())]
    return result, gradients, copy.deepcopy(original.state_dict()), torch.get_rng_state()


def assert_as_pytorch(fast, model, plain, inputs):
    torch.testing.assert_close(train(fast, model, inputs), train(plain, plain, inputs), rtol=1e-4, atol=1e-5)


def started(**keywords):
    """A new start of the same program."""
    torch.compiler.reset()
    model, inputs = stack()
    return kforge.compile(model, card="cpu", **keywords), model, copy.deepcopy(model), inputs


def launches_of_a_step(machine, *step):
    before = len(machine.launches)
    assert_as_pytorch(*step)
    return [name.rpartition("_")[2] for name in machine.launches[before:]]


SWAPPED = ["forward", "forward", "backward", "backward"]


def test_one_rank_searches_and_both_train_with_its_kernels(searched):
    seen = [json.loads((searched / f"{rank}.json").read_text()) for rank in range(2)]
    assert [each["launches"][1] for each in seen] == [4, 4]
    assert max(error for each in seen for error in each["errors"]) < 1e-4
    assert "Searching" in (searched / "0.log").read_text()
    assert "kforge" not in (searched / "1.log").read_text()
    assert len(list((searched / "runs").iterdir())) == 1


def test_a_rank_does_not_search_while_another_is_in_a_collective(searched):
    assert json.loads((searched / "0.json").read_text())["alone"] is False


def test_stored_winners_serve_under_fsdp(searched):
    for rank in range(2):
        launches, error = json.loads((searched / f"{rank}.json").read_text())["sharded"]
        assert (launches, error) == (4, pytest.approx(0, abs=1e-4))


def test_the_run_has_the_contracts_result_a_transcript_and_a_report(searched, tmp_path):
    (run,) = (searched / "runs").iterdir()
    result = json.loads((run / "result.json").read_text())
    assert (result["status"], result["speedup_over"], result["task"]) == ("finished", "torch.compile", "Stack")
    assert result["speedup"] == pytest.approx(100 / 80, rel=0.01)
    assert result["peak_bytes"] == result["baseline_peak_bytes"] == 64 << 20
    (region,) = result["regions"]
    assert region | {"run": ""} == {
        **{"name": REGION, "layer": "mlps.0.0", "calls": 2, "share": 1, "pytorch_us": 100, "kforge_us": 90},
        **{"run": "", "reason": None, "status": "used"},
    }
    assert json.loads((run / region["run"] / "result.json").read_text())["halves"]["backward"]["verdict"] == "correct"
    assert "F.linear" in (run / region["run"] / "region.py").read_text()
    page = report(run, tmp_path).read_text()
    shown = "\n".join(line.text for line in show(run).lines)
    for text in ((run / "transcript.md").read_text(), shown, page, (searched / "0.log").read_text()):
        assert "1 of 1 region swapped, the step is 1.25x" in text
    assert '<i class="used"' in page


def test_a_copied_store_serves_and_the_search_leaves_no_trace(store, capsys):
    """Its kernels go through Inductor here, also at other sizes. Random numbers are left to eager's generator."""
    with scripted(generates_code=True) as machine, torch._inductor.config.patch(fallback_random=True):
        step = started(minutes=0)
        assert_as_pytorch(*step)
        assert launches_of_a_step(machine, *step) == SWAPPED
        assert "used" in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_models_export_serves_a_machine_that_does_not_search(searched, tmp_path, monkeypatch, capsys):
    (run,), out = (searched / "runs").iterdir(), tmp_path / "out"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KFORGE_WINNERS", str(out))
    with pytest.raises(InputError, match="holds no winner for this model"):
        kforge.export(run, out=out)
    monkeypatch.setenv("KFORGE_WINNERS", str(searched / "winners"))
    result = kforge.export(run, out=out)
    assert (result.store, result.portable, len(list(out.glob("*/graphs/*.json")))) == (True, True, 1)
    (card,) = out.iterdir()
    card.rename(out / card.name.replace("cpu-sm_90a-", "Another-card-sm_80-1"))  # and another nvcc
    monkeypatch.setenv("KFORGE_WINNERS", str(out))
    assert not Store(emulated_device()).entries(next(out.glob("*/regions/*")).name, ())  # one that searches does so
    with scripted() as machine:
        step = started(minutes=0)
        assert_as_pytorch(*step)
        assert launches_of_a_step(machine, *step) == SWAPPED
        assert "used" in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_second_start_searches_and_tries_nothing(store, capsys):
    with scripted() as machine:
        assert_as_pytorch(*started())
        with mock.patch.object(machine, "times", side_effect=AssertionError):
            capsys.readouterr()
            step = started()
            assert_as_pytorch(*step)
            assert capsys.readouterr().err == "kforge: Using 1 stored region, with which the step was 1.25x\n"
            assert launches_of_a_step(machine, *step) == SWAPPED
    assert not Path("runs").exists()


def test_batches_may_vary_and_modes_hooks_and_state_are_torch_compiles(store):
    with scripted() as machine:
        fast, model, plain, inputs = started(minutes=0)
        for rows in (24, 30):
            assert_as_pytorch(fast, model, plain, {"x": torch.randn(rows, 16)})
        with torch.compiler.set_stance("fail_on_recompile"):
            for rows in (18, 200):
                assert launches_of_a_step(machine, fast, model, plain, {"x": torch.randn(rows, 16)}) == SWAPPED
        assert list(fast.state_dict()) == list(torch.compile(model).state_dict())
        fast.eval(), plain.eval()
        assert_as_pytorch(fast, model, plain, inputs)
        with torch.no_grad():
            torch.testing.assert_close(fast(**inputs), plain(**inputs))
        fast, model, plain, inputs = started(minutes=0)
        for each in (model, plain):
            each.mlps[0][1].register_forward_hook(lambda module, given, result: 2 * result)
        assert_as_pytorch(fast, model, plain, inputs)
        assert launches_of_a_step(machine, fast, model, plain, inputs) == ["forward", "backward"]


def test_no_kernel_makes_a_graph_compile_again_at_each_length(store, capsys):
    def halves(x):
        first, second = x.tanh().chunk(2, 1)
        return (first * second).softmax(-1)

    pool = SimulatedPool("cpu")
    fleet = mock.patch.object(searches, "open_fleet", return_value=contextlib.nullcontext(OneCard(pool.device, pool)))
    with scripted() as machine, fleet:
        fast = kforge.compile(halves, card="cpu", max_rounds=1)
        for length, stance in [(6, "default"), (8, "default"), (10, "fail_on_recompile")]:
            with torch.compiler.set_stance(stance):
                torch.testing.assert_close(fast(x := torch.randn(3, length, 8)), halves(x))
    assert machine.launches
    assert "an axis of 2 * T that varies" in capsys.readouterr().err


def test_symbolic_sizes_from_the_start_and_inference_mode(store):
    with scripted() as machine:
        step = started(minutes=0, dynamic=True, mode="reduce-overhead")
        assert_as_pytorch(*step)
        assert launches_of_a_step(machine, *step) == SWAPPED
        with mock.patch.object(searches, "read", side_effect=kforge.InputError("no")) as read, torch.inference_mode():
            fast, model, plain, inputs = started()
            torch.testing.assert_close(fast.eval()(**inputs), plain.eval()(**inputs))
            torch.testing.assert_close(model.state_dict(), plain.state_dict())
        assert not read.call_args.args[0].trains


@pytest.mark.parametrize(
    ("launch_us", "mib", "keywords", "status", "reason"),
    [
        (lambda name, is_whole: 1, 0, {}, "slower", ""),
        (lambda name, is_whole: 1 if is_whole else -5, 0, {}, "slower", "with it the step was 0.96x"),
        (lambda name, is_whole: -5, 2, {}, "left", "took 72 MiB for 64"),
        (lambda name, is_whole: -5, 2, {"extra_memory": 0.2}, "used", ""),
    ],
    ids=["slower alone", "slower in the step", "more memory", "more memory is allowed"],
)
def test_a_swap_is_kept_only_if_the_step_is_faster_and_no_larger(
    store, capsys, launch_us, mib, keywords, status, reason
):
    with scripted() as machine:
        machine.launch_us, machine.launch_mib = staticmethod(launch_us), staticmethod(lambda name: mib)
        step = started(minutes=0, **keywords)
        assert_as_pytorch(*step)
        assert launches_of_a_step(machine, *step) == (SWAPPED if status == "used" else [])
    (row,) = (line for line in capsys.readouterr().err.splitlines() if "mlps.0.0" in line)
    assert f" {status}" in row and reason in row


def test_at_most_two_subsets_are_tried_after_all():
    regions = [
        mock.Mock(pytorch_us=100, kforge_us=time, sites=[0] * calls)
        for time, calls in [(50, 1), (60, 9), (90, 1), (99, 1)]
    ]
    a, b, c, _ = regions
    assert list(trials.subsets(regions, lambda _: True, lambda: False)) == [regions, [a, b], [b]]
    assert list(trials.subsets(regions, lambda each: each in (a, c), lambda: True)) == [regions, [a, c], [a]]
    assert list(trials.subsets([a], lambda _: True, lambda: False)) == [[a]]


@pytest.mark.parametrize("is_second_start", [False, True])
def test_kernels_that_differ_on_the_models_tensors_are_left_out(store, capsys, is_second_start):
    with scripted() as machine:
        if is_second_start:
            assert_as_pytorch(*started(minutes=0))
        launch = emulated.EmulatedLauncher.launch

        def off(self, *arguments):
            made = launch(self, *arguments)
            return [1.01 * made[0], *made[1:]] if self.spec["name"].endswith("backward") else made

        with mock.patch.object(emulated.EmulatedLauncher, "launch", off):
            step = started(minutes=0)
            assert_as_pytorch(*step)
            assert launches_of_a_step(machine, *step) == []
    assert "on the model's tensors, its gradient of `x0` has a relative error of 1.0e-02" in capsys.readouterr().err


def test_a_damaged_or_unwritable_store_costs_only_the_gain(store, capsys):
    with scripted() as machine:
        (next(store.iterdir()) / "graphs").write_text("a file in the place of a folder")
        step = started(minutes=0)
        assert_as_pytorch(*step)
        assert launches_of_a_step(machine, *step) == SWAPPED
        assert "The outcome is not stored: cannot write to" in capsys.readouterr().err
        next(store.rglob("interface.json")).write_text("{")
        with mock.patch.object(searches, "read", side_effect=kforge.MachineError("it is searched again")):
            assert launches_of_a_step(machine, *started()) == []
        assert f"{REGION} is left to PyTorch: it is searched again" in capsys.readouterr().err


def test_a_damaged_entry_is_replaced_by_its_like(store):
    winners, entry = Store(emulated_device()), Entry(shapes=((2,),), coder="builtin", reason="no")
    (refuse(winners, "key", entry).folder / "entry.json").write_text("{")
    assert winners.entries("key", entry.shapes) == []
    assert [refuse(winners, "key", entry)] == winners.entries("key", entry.shapes)


def test_a_gpu_that_stands_in_finds_what_its_search_has_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("KFORGE_WINNERS", str(tmp_path))
    card = emulated_device().model_copy(update={"name": "H100"})
    monkeypatch.setattr("kforge.pytorch.machine.find_gpus", lambda: [card])
    found = refuse(Store(card.standing_for("sm_80")), "key", Entry(shapes=((2,),), coder="builtin", reason="no"))
    machine = Session.of({"arch": "sm_80"}).machine(torch.device("cuda", 0))
    assert Store(machine.device).entries("key", ((2,),)) == [found]


def test_a_winner_of_an_earlier_format_is_searched_again(tmp_path, monkeypatch):
    monkeypatch.setenv("KFORGE_WINNERS", str(tmp_path))
    winners, entry = Store(emulated_device()), Entry(shapes=((2,),), coder="builtin", package="old")
    (refuse(winners, "key", entry).folder / "entry.json").write_text(entry.model_dump_json(exclude={"format"}))
    assert winners.entries("key", entry.shapes) == []


@pytest.mark.parametrize("launch_us", [-5, 1], ids=["used", "slower"])
def test_the_graph_can_be_retained_for_a_second_backward_pass(store, launch_us):
    with scripted() as machine:
        machine.launch_us = staticmethod(lambda *_: launch_us)
        fast, model, _, inputs = started(minutes=0)
        loss = fast(**inputs)["loss"]
        torch.testing.assert_close(*(torch.autograd.grad(loss, [*model.parameters()], retain_graph=True) for _ in "ab"))


def test_a_search_that_overruns_leaves_later_graphs_no_minutes(store):
    def broken(x):
        x = (2 * x).softmax(-1)
        torch._dynamo.graph_break()
        return (3 * x).softmax(-1)

    def overrun(self, tasks):
        self.end -= 600
        searched.extend(tasks)

    searched = []
    stubs = mock.patch.multiple(searches.Searches, run=overrun, keep_memory=mock.DEFAULT)
    with scripted(), mock.patch.object(searches, "read"), stubs:
        kforge.compile(broken, card="cpu", minutes=10)(torch.randn(4, 8))
    assert len(searched) == 1


@pytest.mark.parametrize(("failures", "launches"), [(1, SWAPPED), (9, [])])
def test_a_build_that_fails_beside_the_others_is_made_again_alone(store, capsys, failures, launches):
    outcomes = [RuntimeError("out of memory")] * failures + [None] * 9
    with scripted() as machine, mock.patch.object(emulated.EmulatedLauncher, "prepare", side_effect=outcomes):
        step = started(minutes=0)
        assert_as_pytorch(*step)
        assert launches_of_a_step(machine, *step) == launches
    assert capsys.readouterr().err.count("is left to PyTorch: RuntimeError: out of memory") == (not launches)


def test_a_failed_search_costs_only_the_gain_and_is_made_again(store, capsys):
    shutil.rmtree(store)
    with scripted(), mock.patch.object(searches, "read", side_effect=kforge.MachineError("the disk is full")) as read:
        for count in (1, 2):
            assert_as_pytorch(*started())
            assert read.call_count == count
    assert f"kforge: {REGION} is left to PyTorch: the disk is full\n" in capsys.readouterr().err
    results = [json.loads(path.read_text()) for path in Path("runs").glob("*/result.json")]
    assert [(each["status"], each["speedup"]) for each in results] == [("finished", 1)] * 2


def test_a_region_that_cannot_be_read_is_not_read_again(store, capsys):
    shutil.rmtree(store)
    with (
        scripted(),
        mock.patch.object(searches, "read", side_effect=kforge.InputError("`tanh` is not covered")) as read,
    ):
        for _ in range(2):
            assert_as_pytorch(*started())
    assert read.call_count == 1
    assert "`tanh` is not covered" in capsys.readouterr().err


def test_neither_start_is_seen_by_a_checkpoint_round_the_model(store, capsys):
    for _ in range(2):
        with scripted():
            fast, model, plain, inputs = started(minutes=0)
            model.norm.eval(), plain.norm.eval()
            both = [lambda x, f=f: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=False) for f in (fast, plain)]
            found, wanted = train(both[0], model, inputs), train(both[1], plain, inputs)
            torch.testing.assert_close(found[:2], wanted[:2], rtol=1e-4, atol=1e-5)
    assert "Using 1 stored region" in capsys.readouterr().err


def test_on_the_cpu_the_named_back_end_is_inductor(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    backend = EntryPoint("kforge", project["entry-points"]["torch_dynamo_backends"]["kforge"], "").load()
    model, inputs = stack()
    torch.compiler.reset()
    with mock.patch.object(inductor, "compile_fx", side_effect=without_codegen) as lowered:
        fast = torch.compile(model, backend=backend, options={"minutes": 1, "max_autotune": True})
        assert_as_pytorch(fast, model, copy.deepcopy(model), inputs)
    assert [each.kwargs for each in lowered.call_args_list] == [{"config_patches": {"max_autotune": True}}]
    assert (capsys.readouterr().err, list(tmp_path.glob("runs"))) == ("", [])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"minute": 3}, "no keyword 'minute'; did you mean"),
        ({"minutes": -1}, "`minutes` must be a number of 0 or more"),
        ({"extra_memory": "10%"}, "`extra_memory` must be a number"),
        ({"max_rounds": -1}, "--max-rounds must be 0 or more"),
        ({"max_rounds": "3"}, "`max_rounds` is '3'. Input should be a valid integer"),
        ({"agent": ["a", "b"]}, "`agent` is .* valid string"),
        ({"mode": "fastest"}, "fastest"),
    ],
)
def test_a_bad_keyword_is_named_at_once(keywords, message):
    with pytest.raises(kforge.InputError, match=message):
        kforge.compile(nn.Linear(2, 2), **keywords)
