"""`kforge init --from`: modules as tasks."""

import json
import os

import numpy as np
import pytest
from typer.testing import CliRunner

from kforge.cli.app import app
from kforge.codegen import Planner
from kforge.compiler.frontend.passes import split_pair
from kforge.workflows.init.from_module import task_from_module
from kforge_toolchain.check.observe import evaluate
from kforge_toolchain.device import emulated
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import load_task
from support import ROOT, kforge

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

FILE = """
import torch
import torch.nn.functional as F
from torch import nn


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * 1

    @staticmethod
    def backward(context, dy):
        return dy * (context.saved_tensors[0].abs() < 6)


class Of(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *tensors):
        return self.function(self, *tensors)


class Gated(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.both = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width).requires_grad_(False)
        self.spare = nn.Parameter(torch.ones(3))

    def forward(self, x, unused=None, *, residual):
        print("a module may print")
        wide = x.float()
        normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x) * self.gain
        gate, up = self.both(normed).chunk(2, dim=-1)
        return residual + self.down(F.gelu(gate, approximate="tanh") * up)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        B, T, C = x.shape
        q, k, v = (each.view(B, T, 2, C // 2).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).contiguous().view(B, T, C)


def cached(module, x):
    if module.table is None:
        module.table = torch.arange(x.shape[-1]).float().cos()
    return x * module.table


def remembering(module, x):
    y, module.last = x - module.last, x
    return y
"""


@pytest.fixture
def read(tmp_path):
    """The task of an expression among FILE's names, with the notes about it."""

    def read(expression, *inputs, backward=False, file=None):
        (tmp_path / "net.py").write_text(FILE)
        out = tmp_path / "task.yaml"
        notes = task_from_module(f"{file or tmp_path / 'net.py'}:{expression}", inputs, out, backward).notes
        return load_task(out).task, " ".join(notes)

    return read


def shapes(task):
    return {tensor.name: ", ".join(tensor.shape) for tensor in task.tensors}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("MLP", {"I": 64, "H": 128, "O": 16}),
        ("DeepMLP", {"I": 64, "H1": 128, "H2": 128, "O": 16}),
        ("NormLinear", {"I": 64, "O": 128}),
        ("GatedMLP", {"I": 64, "H": 128, "O": 64}),
    ],
)
def test_the_builtin_coder_plans_both_passes_of_the_tutorial_s_modules(name, sizes, read, tmp_path):
    task, notes = read(name, "x=512x512x64:bfloat16", backward=True, file=ROOT / "docs/training/layers.py")
    assert (task.shapes, task.dialect, task.module.batch, notes) == ({"main": {"B": 262144, **sizes}}, "numpy", "B", "")
    assert {tensor.dtype for tensor in task.tensors} == {"bfloat16"}
    assert task.backward.gradients == ("x", *task.module.parameters)
    split = split_pair(task, tmp_path)
    assert all(Planner(each, emulated("sm_90a")).first() for each in (split.forward, split.backward))


def test_a_module_keeps_its_names_its_scales_and_its_ties(read):
    task, notes = read("Gated(100, 48)", "residual=1x100:fp16", "x=1x100:fp16", backward=True)
    assert task.shapes["main"] == {"B": 1, "I": 100, "O": 100, "H": 48}
    assert shapes(task) == {
        **{"x": "B, I", "residual": "B, O", "y": "B, O"},
        **{"gain": "I", "both_weight": "2 * H, I", "down_weight": "O, H", "down_bias": "O"},
    }
    assert (task.module.arguments, task.module.parameters["down_bias"]) == (("x", "residual"), "down.bias")
    assert task.backward.gradients == ("x", "residual", "gain", "both_weight")
    assert [each.scale for each in task.inputs[2:5]] == pytest.approx([1, 300**-0.5, 144**-0.5], rel=0.03)
    assert "both = h @ both_weight.T" in task.reference
    assert ".to(torch.float32)" in task.peer
    assert (list(task.module.unused), task.module.frozen, notes) == (["spare"], ("down_weight", "down_bias"), "")


def test_tied_weights_and_results_that_autocast_leaves_in_float32_are_noted(read):
    forward = "lambda m, x: (x + m.b(m.a(x)), m.a(x), m.a(x).softmax(-1).log().sum(-1))"
    task, notes = read(f"Of({forward}, a=(fc := nn.Linear(8, 8, bias=False)), b=fc)", "x=4x8:bfloat16")
    assert (task.module.tied, notes) == ({"b.weight": "a_weight"}, "")
    assert list(task.module.widened.values()) == [("x",), "always"]


def test_the_covered_layers_are_numpy_and_give_what_pytorch_gives(read):
    layers = """nn.Sequential(
        nn.Linear(8, 8), nn.GroupNorm(2, 8), nn.LeakyReLU(), nn.ELU(), nn.SELU(), nn.Mish(), nn.Hardswish(),
        nn.LayerNorm(8), nn.PReLU(), nn.Softplus(), nn.Tanh(), nn.Dropout(), nn.BatchNorm1d(8), nn.RMSNorm(8), nn.GLU(),
        nn.ReLU(inplace=True), nn.LogSoftmax(1)).eval()"""
    task, _ = read(layers, "x=10x8")
    module = eval(layers, {"nn": torch.nn}).double()
    module[13].eps = torch.finfo(torch.float32).eps
    keys, x = task.module.parameters | task.module.buffers, torch.randn(10, 8, dtype=torch.float64)
    inputs = {"x": x.numpy()} | {name: module.state_dict()[key].numpy() for name, key in keys.items()}
    assert task.dialect == "numpy"
    np.testing.assert_allclose(evaluate(task, task.shapes["main"], inputs, np)["y"], module(x).detach(), atol=1e-12)


def test_an_uncovered_operator_is_in_pytorch_with_autograd_as_its_backward_pass(read, tmp_path):
    task, notes = read(
        "nn.Sequential(nn.Conv2d(4, 6, 3, stride=2), Of(lambda _, x: x.sinc()))", "x=2x4x9x9:bfloat16", backward=True
    )
    assert (task.dialect, task.module.batch, task.constraints[:2]) == ("pytorch", None, ("H >= 3", "W >= 3"))
    assert shapes(task)["y"] == "B, O, (H - 3) // 2 + 1, (W - 3) // 2 + 1"
    assert "torch.autograd.grad" in split_pair(task, tmp_path).backward.reference
    assert "`sinc` is not covered" in notes


def test_sizes_in_the_code_stay_sizes_and_what_depends_on_them_is_a_constraint(read):
    task, _ = read("Of(lambda _, x: (x.log().sum(0) / x.shape[0] if x.shape[0] > 9 else x, x.squeeze()))", "x=40x10")
    assert task.reference.startswith("y1 = np.log(x).sum(axis=0) / B\n")
    assert (task.constraints, task.inputs[0].expression) == (("B > 9", "D >= 2"), "np.abs(x)")
    assert task.module.batch is None


def test_leading_axes_that_differ_only_on_large_values_stay_apart(read):
    task, _ = read("Of(lambda _, x: (x - 2).relu() - (x - 2).relu().mean(1, keepdim=True))", "x=4x5x6")
    assert (shapes(task)["x"], task.module.batch) == ("B, T, D", None)


def test_labels_are_in_range_and_a_table_keeps_its_values(read, tmp_path):
    loss = "Of(lambda m, x, labels: F.cross_entropy(x + m.prior, labels), prior=torch.arange(5.0))"
    task, notes = read(loss, "x=40x5", "labels=40:int64")
    assert (task.dialect, task.inputs[1].range, task.inputs[1].ignore_index) == ("numpy", ("0", "5"), -100)
    assert (tmp_path / task.inputs[2].file.path).name == "task.safetensors"
    assert (task.module.non_persistent, notes) == (("prior",), "")


def test_a_tuple_of_one_is_noted_as_such(read):
    task, notes = read("Of(lambda _, x: (x.relu(),))", "x=4x8")
    assert (task.module.returns, notes) == ("(y,)", "")


@pytest.mark.parametrize(
    "function",
    [
        "x.clamp(-1, 1) + x.clamp_min(0) * t.clamp(max=2)",
        "torch.maximum(x, t) * torch.min(x, 2 * t)",
        "x / (x.norm(dim=-1, keepdim=True) + 0.5) + t / (x.std(-1, keepdim=True) + 0.25)",
        "(x - x.max(-1, keepdim=True).values.detach()).softmax(-1) * t",
    ],
)
def test_gradients_are_autograd_s_at_ties_and_at_a_row_of_zeros(function, read, tmp_path):
    task, _ = read(f"Of(lambda _, x, t: {function})", "x=32x8", "t=32x8", backward=True)
    rng, sizes, split = np.random.default_rng(0), task.shapes["main"], split_pair(task, tmp_path)
    known = {name: rng.integers(-3, 4, (32, 8)).astype(np.float64) for name in ("x", "t", "dy")}
    known["x"][0] = 0
    x, t = (torch.tensor(known[name], requires_grad=True) for name in "xt")
    truths = torch.autograd.grad(eval(function), [x, t], torch.tensor(known["dy"]), materialize_grads=True)
    found = evaluate(split.backward, sizes, {each.name: known[each.name] for each in split.backward.inputs}, np)
    assert task.dialect == "numpy"
    np.testing.assert_allclose([found["dx"], found["dt"]], torch.stack(truths), atol=1e-12)


@pytest.mark.parametrize(
    ("expression", "given", "words"),
    [
        ("nn.Embedding(1000, 4, padding_idx=0)", "x=8x16:int64", "`padding_idx`"),
        ("Of(lambda _, x: x + (x.clamp(-30, 30) - x).detach())", "x=8x16", "`detach` stops a gradient"),
        ("Of(lambda _, x: (x.exp(), x.detach().mean()))", "x=8x16", "`detach` stops a gradient"),
    ],
)
def test_a_gradient_that_differs_only_on_rare_values_is_left_to_autograd(expression, given, words, read):
    task, notes = read(expression, given, backward=True)
    assert task.dialect == "pytorch" and words in notes


def test_the_builtin_coder_can_trace_an_attention_block(read):
    task, _ = read("Attention()", "x=4x12x16")
    assert task.dialect == "numpy" and Planner(task, emulated("sm_90a")).first()


def test_a_module_may_cache_a_table(read):
    task, _ = read("Of(cached, table=None)", "x=4x3x8")
    assert "np.cos(" in task.reference


def test_a_wrong_formula_is_caught_against_the_module(read, monkeypatch):
    from kforge.compiler.frontend.torch import as_numpy

    monkeypatch.setitem(as_numpy._GELUS, "none", as_numpy._GELUS["tanh"])
    task, notes = read("nn.GELU()", "x=4x8")
    assert task.dialect == "pytorch"
    assert "`y` differs from the module's" in notes


@pytest.mark.parametrize(
    ("expression", "inputs", "words"),
    [
        ("Of(lambda m, x: m.drop(x), drop=nn.Dropout())", ["x=4x8"], "`drop` (Dropout) draws random numbers"),
        ("nn.BatchNorm1d(8, momentum=None)", ["x=4x8"], "BatchNorm1d has momentum=None, so its average depends"),
        ("Of(lambda m, x: m.f(x, x, x), f=nn.GaussianNLLLoss())", ["x=4"], "`f` (GaussianNLLLoss) branches on"),
        ("nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6))", ["x=3x4"], "changes the buffer `param"),
        ("Of(lambda m, x: x * m.w.data.clamp_(0), w=nn.Parameter(torch.ones(4)))", ["x=4"], "changes the parameter"),
        ("Of(lambda m, x: m.seen.add_(x), seen=torch.ones(8))", ["x=8"], "changes the buffer `seen`"),
        ("Of(lambda _, x: x if x.sum() > 0 else -x)", ["x=8"], "branches on a tensor's values (line 26)"),
        ("Of(lambda _, x: x * torch.no_grad()(torch.exp)(x))", ["x=8"], "torch.no_grad may change its gradient"),
        ("Of(lambda _, x: Clipped.apply(x))", ["x=64x8"], "the autograd.Function `Clipped` may change"),
        ("Of(remembering, last=0)", ["x=4x8"], "`y` differs from the module's"),
        ("Of(lambda _, x, y: F.ctc_loss(x, y, [6, 6], [3, 3]))", ["x=6x2x5", "y=2x3:int64"], "sizes in `ctc_loss`"),
        ("nn.Embedding(8, 4, sparse=True)", ["x=4:int64"], "asks for a sparse gradient"),
        ("nn.Embedding(8, 4).requires_grad_(False)", ["x=4:int64"], "leave --backward out"),
        ("nn.Sequential(*(nn.Linear(2, 2) for _ in range(32)))", ["x=2"], "it has 65 tensors"),
        ("Of(lambda _, x: (-x * x).sqrt())", ["x=8"], "gives NaN on random inputs"),
        ("Of(lambda _, x: {'y': x})", ["x=8"], "returns a dict"),
        ("nn.Linear(8, 4)", ["x=4x9"], "its `forward` fails with RuntimeError"),
        ("Gated", ["x=4x8"], "like --from 'net.py:Gated(64, 128)'"),
        ("Gate", ["x=4x8"], "did you mean 'Gated'?"),
        ("Gated(8, 8)", ["x=4x8"], "also takes 'residual'"),
        ("Gated(8, 8)", ["x=4x8", "residul=4x8"], "did you mean 'residual'?"),
        ("Gated(8, 8)", [], "like --input x=8192x64:bfloat16"),
        ("Gated(8, 8)", ["x=4by8"], "give a name, sizes and a type"),
        ("Gated(8, 8)", ["x=4x8:float64"], "no supported type"),
        ("", ["x=4x8"], "net.py:Attention"),
    ],
)
def test_what_cannot_be_a_task_is_named_and_nothing_is_written(expression, inputs, words, read, tmp_path):
    with pytest.raises(InputError) as caught:
        read(expression, *inputs, backward=True)
    assert words in str(caught.value)
    assert [each.name for each in tmp_path.iterdir()] == ["net.py"]


def test_the_command_prints_one_document_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(FILE)
    words = ["init", "--from", "net.py:Gated(8, 8)", "--input", "x=4x8", "--input", "residual=4x8", "--json"]
    first, second = (CliRunner().invoke(app, [*words, "--out", "net.yaml"]) for _ in range(2))
    assert (first.exit_code, second.exit_code) == (0, 2)
    assert json.loads(first.stdout)["task"] == str(tmp_path / "net.yaml")


def test_a_script_with_options_compiled_parts_and_names_beyond_ascii(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["kforge", "init"])
    lines = [
        "import argparse, torch",
        "argparse.ArgumentParser().parse_args()",
        "gate = torch.compile(lambda x: x.sigmoid(), backend=lambda *_: 1 / 0)",
        "class Net(torch.nn.Module):",
        "    def forward(self, größe, x): return gate(größe) * x",
    ]
    (tmp_path / "net.py").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    words = ["init", "--from", "net.py:Net", "--input", "größe=4x8", "--input", "x=4x8", "--out", "net.yaml"]
    assert CliRunner().invoke(app, words).exit_code == 0
    assert "np.exp(" in (tmp_path / "net.yaml").read_text()


def test_a_pair_without_a_module_gets_a_starter_and_a_stub_for_each_half(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(app, ["init", "--backward", "--out", "pair.yaml"]).exit_code == 0
    assert "pair_forward.cu pair_backward.cu" in CliRunner().invoke(app, ["init", "--stub-for", "pair.yaml"]).stdout
    assert "TODO: write dx[i]" in (tmp_path / "pair_backward.cu").read_text()


def test_without_pytorch_the_machine_is_blamed(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('none here')")
    (tmp_path / "net.py").write_text(FILE)
    path = {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    done = kforge("init", "--from", "net.py:Of", "--input", "x=4", "--out", "a.yaml", env=path, cwd=tmp_path)
    assert (done.returncode, "pip install torch" in done.stderr) == (3, True)
