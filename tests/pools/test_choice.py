"""Which cards `--gpus` and `--card` name, on a machine whose CUDA driver is made up."""

import uuid
from types import SimpleNamespace

import pytest

import kforge
from kforge_toolchain.backends.gpu import driver
from kforge_toolchain.backends.gpu.tools import SoloRun
from kforge_toolchain.errors import InputError, MachineError
from kforge_toolchain.pools.choice import Where, open_fleet
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from support import write_task

A100, H100, A10, OLD = "NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3", "NVIDIA A10", "Quadro P400"
CARDS = [(A100, 80), (H100, 90), (H100, 90), (A10, 86), (OLD, 61)]


def uuid_of(number):
    return f"GPU-{uuid.UUID(int=number + 1)}"


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    def ask(function, answer, *arguments):
        name, capability = CARDS[arguments[-1]] if arguments else ("", 0)
        if function == "cuDeviceGetUuid_v2":
            answer.raw = uuid.UUID(int=arguments[-1] + 1).bytes
        elif function == "cuDeviceGetAttribute":
            answer.value = {75: capability // 10, 76: capability % 10}.get(arguments[0], 100)
        else:
            answer.value = {"cuDeviceGetCount": len(CARDS), "cuDeviceGetName": name.encode()}.get(function, 13000)
        return answer

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(driver, "_ask", ask)
    monkeypatch.setattr(driver, "driver", lambda: SimpleNamespace(cuInit=lambda flags: 0))


def shown(last=None, **options):
    """What CUDA_VISIBLE_DEVICES is for each worker."""
    with open_fleet(Where(**options), last) as fleet:
        devices = [card.device for card in fleet.card_queue.cards] if "gpus" in options else [fleet.device]
    return [each.environment.get("CUDA_VISIBLE_DEVICES") for each in devices]


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({"gpus": "2, 1"}, [2, 1]),
        ({"gpus": [1, 2]}, [1, 2]),
        ({"gpus": 0}, [0]),
        ({"gpus": "all"}, [1, 2]),
        ({"gpus": "all", "card": "a10"}, [3]),
        ({"gpus": "all", "card": "A100"}, [0]),
        ({"gpus": "0,1", "card": "sm_90a"}, [1]),
        ({"card": "sm_90"}, [1]),
    ],
)
def test_each_worker_is_shown_its_own_card_by_uuid(options, numbers):
    assert shown(**options) == [uuid_of(number) for number in numbers]


def test_without_options_the_environment_is_left_alone():
    assert shown() == [None]


def test_a_run_stays_on_its_kind_and_is_told_what_is_left_out():
    last = driver.find_gpus()[3]
    assert shown(last, gpus="all") == [uuid_of(3)]
    assert "pinned" not in last.model_dump_json()
    with open_fleet(Where(gpus="all")) as fleet:
        assert f"works on 2 x {H100} of this machine, and leaves out 1 x {A100} and" in fleet.notes[0]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"gpus": "0,1"}, InputError, "cannot be ranked together"),
        ({"gpus": "1,1"}, InputError, "names a GPU twice"),
        ({"gpus": "-1"}, InputError, "such as 0,1"),
        ({"gpus": []}, InputError, "such as 0,1"),
        ({"gpus": "0", "ray": "auto"}, InputError, "give one of them"),
        ({"gpus": "0", "arch": "sm_80"}, InputError, "--card asks for a kind"),
        ({"card": " "}, InputError, "names nothing"),
        ({"gpus": "5"}, MachineError, f"has only 0 ({A100}), 1"),
        ({"gpus": "4"}, MachineError, "older than Turing"),
        ({"card": "B200"}, MachineError, f"no GPU that fits --card B200; it has 1 x {A100} and 2 x {H100}"),
    ],
)
def test_what_cannot_be_had_is_said_before_a_run_begins(options, error, words, tmp_path):
    with pytest.raises(error) as raised:
        kforge.optimize(write_task(tmp_path, "y = 2 * x"), runs_dir=tmp_path / "runs", **options)
    assert words in str(raised.value)
    assert not (tmp_path / "runs").exists()


def test_hidden_gpus_stay_hidden(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(MachineError, match=r"none is visible.*CUDA_VISIBLE_DEVICES is ''"):
        shown(gpus="all")


def test_the_profiler_and_the_sanitizers_are_shown_the_same_card(tmp_path):
    task, device = load_task(write_task(tmp_path, "y = 2 * x")).task, driver.find_gpus()[2]
    solo = SoloRun(device=device, task=task, folder=tmp_path, source=Source(text=""), shapes=())
    assert solo.under(["sh", "-c", 'printf %s "$CUDA_VISIBLE_DEVICES"'], 10).output == uuid_of(2)


def test_a_gpu_stands_in_for_an_older_architecture_and_a_run_goes_on_so(monkeypatch):
    monkeypatch.setitem(globals(), "CARDS", [(H100, 90)])
    with open_fleet(Where(arch="sm_80")) as fleet:
        device = fleet.device
    assert (device.name, device.arch, device.runs_on, device.is_gpu) == (f"{H100} as sm_80", "sm_80", 90, True)
    for where, arch in ((Where(), "sm_80"), (Where(card="H100"), "sm_90a")):
        with open_fleet(where, device) as fleet:
            assert fleet.device.arch == arch
    with pytest.raises(InputError, match="stands in only for an older one"):
        open_fleet(Where(arch="sm_100"))
    monkeypatch.setitem(globals(), "CARDS", [(A10, 86)])
    with open_fleet(Where(), device) as fleet:
        assert fleet.device.name == A10
