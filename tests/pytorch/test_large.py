"""Large modules and recurrences are read without their data, and give the tasks that they would with it."""

import subprocess
import sys

import numpy as np
import pytest

import simulated
from kforge.workflows.inputs.problems import load_problem
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.check.cost import reference_cost
from kforge_toolchain.errors import InputError
from kforge_toolchain.floor import weigh
from kforge_toolchain.task.draw import Data

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate, self.up = (nn.Linear(width, 4 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(4 * width, width, bias=False)
        nn.init.trunc_normal_(self.down.weight, std=0.02)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))

def get_inputs():
    return [3 * torch.randn(64, WIDTH, WIDTH)]

def get_init_inputs():
    return [WIDTH]
"""
READ = """
import pathlib, re, sys
from kforge.workflows.init.from_module import task_from_module
for path in sys.argv[1:]:
    task_from_module(path, [], path.replace(".py", ".yaml"), backward=True)
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
HELPERS = """
import numpy as np

def layer(change):
    made = nn.Linear(1024, 1100, bias=False)
    change(made)
    return made

def from_numpy(made):
    made.weight.data = torch.from_numpy(np.full((1100, 1024), 0.5, np.float32))
"""


def test_a_module_of_terabytes_takes_the_memory_of_a_small_one_and_gives_its_task(tmp_path):
    files = {width: tmp_path / str(width) / "block.py" for width in (32, 1 << 18)}
    for width, file in files.items():
        file.parent.mkdir()
        file.write_text(PROBLEM.replace("WIDTH", str(width)))
    done = subprocess.run([sys.executable, "-c", READ, *files.values()], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    small_kib, large_kib = map(int, done.stdout.split())
    assert large_kib < small_kib + 100 * 1024
    small, large = (file.with_suffix(".yaml").read_text() for file in files.values())
    assert small.partition("outputs:")[2] == large.partition("outputs:")[2]
    assert f"main: {{B: {64 << 18}, D: {1 << 18}, H: {4 << 18}}}" in large
    assert all(f"scale: {scale}}}" in large for scale in (3, 0.0011, 0.02))


@pytest.mark.parametrize(
    ("change", "scale"),
    [
        ("lambda m: m.weight.data.normal_().mul_(torch.full((1100, 1), 2.0))", 2),
        ("lambda m: m.load_state_dict({'weight': torch.tensor(0.25).expand(1100, 1024)})", 0.25),
        ("lambda m: nn.init.orthogonal_(m.weight, 1100**0.5)", 1),
        ("lambda m: nn.init.ones_(m.weight).data[275:].zero_()", 0.5),
        ("from_numpy", 0.5),
    ],
)
def test_weights_that_are_computed_or_loaded_have_their_scale(change, scale, read_function):
    task, _ = read_function("m.fc(x)", "x=8x1024", parts=f"fc=layer({change})", beside=HELPERS)
    assert task.inputs[1].scale == scale


def test_a_large_buffer_keeps_its_values(read_function, tmp_path):
    from safetensors.torch import load_file

    _, module = read_function("x * m.table", "x=600x600", parts="table=2 * torch.ones(600, 600)")
    assert torch.equal(load_file(tmp_path / "task.safetensors")["table"], module.table)


def test_a_large_tensor_in_a_closure_is_named(read_function):
    with pytest.raises(InputError, match="is no attribute of a module"):
        read_function("m.f(x)", "x=8x600", parts="f=torch.ones(600, 600).__rmatmul__")


@pytest.mark.parametrize(
    ("made", "ends"),
    [
        ("torch.randint(5, 10**9, (1 << 20, 1 << 20))", ("5", str(10**9))),
        ("torch.randint(9, (1 << 19,)) - 3", ("-3", "6")),
    ],
)
def test_integers_from_get_inputs_have_their_whole_range(made, ends, tmp_path):
    model = "class Model(torch.nn.Module):\n    def forward(self, n):\n        return n * 0.5\n"
    (tmp_path / "p.py").write_text(f"import torch\n{model}def get_inputs():\n    return [{made}]\n")
    assert load_problem(tmp_path / "p.py").task.inputs[0].range == ends


def test_a_formula_that_is_wrong_only_on_the_values_of_long_sums_is_caught(read_function, monkeypatch):
    from kforge.compiler.frontend.torch.as_numpy import NumpyCode

    write = NumpyCode.write
    monkeypatch.setattr(NumpyCode, "write", lambda self: write(self) + "y = np.minimum(y, 40)\n")
    task, _ = read_function("m.fc(x)", "x=8x8192", parts="fc=nn.Linear(8192, 8192)")
    assert "`y` differs from the module" in task.description


def test_reduced_sizes_stay_beyond_an_index_in_the_code(read_function, monkeypatch):
    from kforge.compiler.frontend.torch.as_numpy import NumpyCode

    write = NumpyCode.write
    monkeypatch.setattr(NumpyCode, "write", lambda self: write(self).replace("500", "501"))
    task, _ = read_function(
        "m.fc(x) * (torch.arange(m.fc.bias.shape[0]) < 500)", "x=8x2048", parts="fc=nn.Linear(2048, 2048)"
    )
    assert "`y` differs from the module" in task.description


@pytest.mark.parametrize(
    ("layer", "gates"),
    [
        ("LSTM(8, 16, 2, batch_first=True)", 4),
        *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in (("GRU(8, 16, 2)", 3), ("RNN(8, 16, 2)", 1))),
    ],
)
def test_a_recurrence_is_one_operator_with_a_bound_and_a_cost(layer, gates, read_function, tmp_path):
    task, module = read_function("m.rnn(x)[0]", "x=5000x6000x8", parts=f"rnn=nn.{layer}", backward=True)
    assert (task.shapes["main"], task.constraints, task.module.modes) == ({"B": 5000, "T": 6000}, (), {})
    assert len(task.reference.splitlines()) <= 4
    case = Case(Setting(task, tmp_path, {"B": 12, "T": 12}, np), Data(0))
    module.load_state_dict({key: torch.tensor(case.inputs[name]) for name, key in task.module.parameters.items()})
    x = torch.tensor(case.inputs["x"])
    assert not simulated.misses(case, {"y": module(x).detach().numpy()})
    assert simulated.misses(case, {"y": module(x.half().float()).detach().numpy()})
    assert weigh(case.setting).flops == 2 * 12 * 12 * gates * 16 * (8 + 3 * 16)
    cost = reference_cost(task, tmp_path, task.shapes["main"])
    assert cost.operations > 5000 and cost.elements >= 5000 * 6000 * 16


def test_narrower_weights_do_not_multiply_the_rows_of_large_scores(read_function, monkeypatch):
    from kforge.compiler.frontend.torch.example import Example

    run, batches = Example.run_wide, []

    def run_few(self, *calls):
        batches.append(len(calls[0]["x"]))
        return run(self, *calls) if batches[-1] < 10 else pytest.fail(f"a batch of {batches[-1]}")

    monkeypatch.setattr(Example, "run_wide", run_few)
    scores = "m.fc(x).sum(-1).view(-1, 1024, 1) * x.sum(-1).view(-1, 1, 1024)"
    read_function(f"({scores}).sum(-1)", "x=2x1024x8", parts="fc=nn.Linear(8, 1 << 18)")
    assert batches


def test_a_batch_stays_fixed_where_a_larger_one_would_not_fit_in_memory(read_function, monkeypatch):
    scores = "(x.view(-1, 512, 1) * x.view(-1, 1, 512)).softmax(-1).amax(-1)"
    monkeypatch.setenv("KFORGE_MEMORY_GIB", "0.03")
    assert read_function(scores, "x=2x512")[0].inputs[0].shape[0] == "2"
