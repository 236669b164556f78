"""Hugging Face's `kernels` swaps an export into a model. Its kernels are real, and run on the emulator."""

import copy
import importlib
import sys
from types import SimpleNamespace

import pytest

from kforge.exporter.layer import layer_files
from kforge_toolchain.errors import InputError
from kforge_toolchain.pools.local import local_device

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")
kernels = pytest.importorskip("kernels", reason="needs Hugging Face's kernels, which is in the extra `test`")
pytestmark = pytest.mark.device

MODULE = """import torch

class Gate(torch.nn.Module):
    def __init__(self, eps=1e-5):
        super().__init__()
        self.eps, self.inner = eps, torch.nn.Sequential(torch.nn.Tanh())
        self.weight = torch.nn.Parameter(torch.randn(16))
        self.register_buffer("shift", torch.randn(16))

    def forward(self, hidden, /, mask=None, *, residual, **kwargs):
        scale = torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.inner(hidden * scale * self.weight + self.shift) + residual
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    from drop_ins.maker import Maker

    (file := tmp_path_factory.mktemp("layer") / "gate_module.py").write_text(MODULE)
    maker = Maker(tmp_path_factory, local_device() if torch.cuda.is_available() else None)
    drop_in = maker.make(file, "Gate()", "hidden=8x16", "residual=8x16", layer=True)
    sys.path.insert(0, str(file.parent))
    gate = kernels.use_kernel_forward_from_hub("Gate")(importlib.import_module("gate_module").Gate)
    sys.path.pop(0)

    class Model(torch.nn.Module):
        def __init__(self, **options):
            super().__init__()
            self.first, self.gate = torch.nn.Linear(16, 16), gate(**options)

        def forward(self, x):
            return self.gate(self.first(x), residual=x)

    def pair(mode=kernels.Mode.TRAINING, **options):
        plain = Model(**options).to(maker.place)
        repository = kernels.LocalLayerRepository(drop_in._export.package.parents[1], layer_name="Gate")
        with kernels.use_kernel_mapping({"Gate": {maker.place: repository}}, inherit_mapping=False):
            return kernels.kernelize(copy.deepcopy(plain), mode=mode, use_fallback=False), plain

    x = torch.randn(3, 5, 16, device=maker.place)
    return SimpleNamespace(
        pair=pair, x=x, task=maker.task, launchers=(drop_in._export.forward, drop_in._export.backward)
    )


def assert_same_step(made, swapped, plain):
    with pytest.MonkeyPatch.context() as patch:
        launched = []
        for each in made.launchers:
            patch.setattr(each, "launch", lambda *given, own=each.launch: launched.append(1) or own(*given))
        steps = [
            (y := model(made.x), torch.autograd.grad(y.square().sum(), [*model.parameters()]))
            for model in (swapped, plain)
        ]
    torch.testing.assert_close(*steps, rtol=1e-4, atol=1e-4)
    assert len(launched) == 2


def test_a_swapped_layer_trains_as_the_original_and_follows_its_tensors(made):
    swapped, plain = made.pair()
    for model in (swapped, plain):
        model.gate.register_forward_hook(lambda module, given, result: 2 * result)
    assert_same_step(made, swapped, plain)
    assert list(swapped.state_dict()) == list(plain.state_dict())
    for model in (swapped, plain):
        model.gate.shift = torch.ones_like(model.gate.shift)
        model.gate.weight = torch.nn.Parameter(2 * model.gate.shift)
    assert_same_step(made, swapped, plain)
    assert_same_step(made, copy.deepcopy(swapped), plain)


@pytest.mark.parametrize(
    "change",
    [
        lambda gate: setattr(gate, "eps", 0.5),
        lambda gate: gate.inner.append(torch.nn.ReLU()),
        lambda gate: gate.inner.__setitem__(0, torch.nn.Sigmoid()),
        lambda gate: gate.inner[0].register_forward_hook(lambda *_: None),
    ],
)
def test_a_layer_that_has_come_to_compute_something_else_is_refused(made, change):
    swapped, _ = made.pair()
    swapped(made.x)
    change(swapped.gate)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"cannot stand for|has a hook"):
            swapped(made.x)


def test_arguments_that_were_not_read_are_refused(made):
    gate = made.pair()[0].gate
    with pytest.raises(ValueError, match="was read with None for mask"):
        gate(made.x, made.x, residual=made.x)
    with pytest.raises(TypeError, match="unknown argument 'cache'"):
        gate(made.x, residual=made.x, cache=1)


def test_an_argument_never_takes_the_place_of_one_that_is_left_out(made):
    module = made.task.module.model_copy(update={"declared": "hidden, mask, residual, *more"})
    swapped, plain = made.pair()
    name = made.launchers[0].spec["name"].removesuffix("_forward")
    files = layer_files(
        made.task.model_copy(update={"module": module}), {"name": name, "drop_in": "Gate", "task": made.task}, "v0"
    )
    exec(files["torch-universal/layers.py"], layers := {})
    forward = layers["Gate"].forward
    torch.testing.assert_close(forward(swapped.gate, made.x, residual=made.x), plain.gate(made.x, residual=made.x))


def test_it_compiles_whole_after_one_call(made):
    swapped, plain = made.pair(kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE)
    swapped(made.x)
    assert_same_step(made, torch.compile(swapped, fullgraph=True, backend="aot_eager"), plain)


@pytest.mark.parametrize("declared", ["x): pass\nimport os\ndef f(y", "*, *", "class", "self"])
def test_a_tasks_parameters_stay_text(made, declared):
    task = made.task.model_copy(update={"module": made.task.module.model_copy(update={"declared": declared})})
    with pytest.raises(InputError, match="which Python refuses"):
        layer_files(task, {}, "v0")
