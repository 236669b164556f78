"""Layers at the sizes of real models are read in seconds, with their batch and length free."""

import math
import re
from types import SimpleNamespace

import pytest

from kforge.codegen import Planner
from kforge.compiler.frontend.passes import choices, split_pair
from kforge.workflows.init.from_module import task_from_module
from kforge.workflows.optimize.saved_tensors import checkable
from kforge_toolchain.check import shapes
from kforge_toolchain.check.cost import reference_cost
from kforge_toolchain.device import emulated
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import load_task
from support import ROOT

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")


@pytest.fixture
def read(tmp_path):
    """The task of a module of tests/drop_ins/layers.py."""

    def read(expression, *inputs, backward=True):
        source = f"{ROOT / 'tests/drop_ins/layers.py'}:{expression}"
        assert task_from_module(source, inputs, tmp_path / "task.yaml", backward).notes == ()
        return load_task(tmp_path / "task.yaml").task

    return read


def runs_tuned_plan(task, **sizes):
    """By the condition under which the kernel file takes the timed shape's schedule."""
    planner = Planner(task, emulated("sm_90a"))
    (condition,) = re.findall(r"if \((.*)\) enqueue_main\(", planner.render(planner.first()))
    condition = condition.replace("&&", "and").replace("INT32_MAX", str(2**31 - 1))
    return eval(condition, {"p": SimpleNamespace(**task.shapes["main"] | sizes), "int64_t": int})


def test_a_layer_tuned_at_4096_tokens_runs_its_tuned_plan_at_4000(read, tmp_path):
    task = read("nn.Sequential(nn.Linear(2048, 8192), nn.SiLU(), nn.Linear(8192, 2048))", "x=4096x2048:bfloat16")
    split = split_pair(task, tmp_path)
    for each in (split.forward, split.backward):
        assert runs_tuned_plan(each, B=4000)
        assert not runs_tuned_plan(each, H=8000)
    assert shapes.shorten(task, task.shapes["main"], 300) == task.shapes["main"] | {"B": 300}


@pytest.mark.exhaustive
def test_a_decoder_block_of_a_billion_parameter_model(read, tmp_path):
    task = read("Decoder(2048, 32, 8, 2048).bfloat16()", "x=4x2048x2048:bfloat16")
    assert (task.dynamic, task.constraints, task.module.obstacle) == (("B", "T"), ("T <= 2048",), None)
    split = split_pair(task, tmp_path)
    assert all(runs_tuned_plan(each, B=3, T=2000) for each in (split.forward, split.backward))
    splits, card = choices(task, tmp_path), emulated("sm_90a").model_copy(update={"memory_bytes": 24 << 30})
    assert not any({"scores", "weights"} & set(each.saved) for each in splits)
    assert checkable([splits[0], splits[1]], tmp_path, card) == splits[:1]


@pytest.mark.parametrize(
    ("queries", "keys", "mask", "dynamic"),
    [
        ("2x32x4096x128", "2x8x4096x128", "None", "BHGTS"),
        ("16x12x1024x64", "16x12x512x64", "1x1x1024x512:bool", "BHTS"),
        ("1x12x1024x64", "1x12x1024x64", "1024x1024:bfloat16", "BHTS"),
        ("8x12x1x64", "8x12x4096x64", "8x1x1x4096:bool", "BHS"),
    ],
)
def test_attention_has_its_batch_and_lengths_free(queries, keys, mask, dynamic, read, tmp_path):
    task = read("Attend()", f"q={queries}:bfloat16", f"k={keys}:bfloat16", f"v={keys}:bfloat16", f"mask={mask}")
    assert (task.dynamic, task.constraints) == (tuple(dynamic), ())
    batch, heads = map(int, queries.split("x")[:2])
    assert reference_cost(task, tmp_path, task.shapes["main"]).batch == batch * heads


@pytest.mark.parametrize(
    ("function", "width", "constraints"),
    [
        ("(x[:, 1:] - x[:, :-1]).mean(1)", "D", ("T >= 2",)),
        ("x.reshape(*x.shape[:2], 8, x.shape[2] // 8).softmax(-1).mean(1)", "8 * D", ()),
        ("(x[..., ::2] * x[..., 1::2]).mean(1)", "2 * D", ()),
        ("F.pad(x, (0, 0, 0, -x.shape[1] % 5)).unflatten(1, (-1, 5)).amax(2)", "D", ()),
    ],
)
def test_a_view_keeps_its_sizes_free_and_says_what_it_needs_of_them(function, width, constraints, read):
    task = read(f"Of(lambda x: {function})", "x=4x12x16")
    assert (task.inputs[0].shape, task.constraints) == (("B", "T", width), constraints)


def test_stock_layers_of_pytorch_take_and_give_what_they_do(read):
    task = read(
        "nn.MultiheadAttention(16, 2, bias=False, batch_first=True)", "query=2x6x16", "key=2x9x16", "value=2x9x16"
    )
    assert len(task.dynamic) == 3
    assert (task.module.signature["attn_mask"], task.module.signature["need_weights"]) == ("None", "True")


def test_nested_results_are_noted(read_function):
    task, _ = read_function("m.rnn(x)", "x=4x6x8", parts="rnn=nn.LSTM(8, 16)")
    assert task.module.returns == "(y1, (y2, y3))"


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (["hidden=4x8", "mask=None", "angles.1=4x8"], "names 'angles.1' out of turn"),
        (["hidden=4x8", "mask=None", "angles=4x8", "angles.0=4x8"], "names 'angles.0' out of turn"),
        (["hidden=4x8", "mask=None", "angles.0=4x8", "angles.1=4x8", "flip=None"], "which is not its default"),
        (["hidden=4x8", "angles.0=4x8", "angles.1=4x8"], "or --input mask=None"),
        (["hidden=4x8", "mask=4x8:bool:0..1"], "only integers take a range"),
    ],
)
def test_arguments_that_are_refused(inputs, words, read):
    with pytest.raises(InputError, match=re.escape(words)):
        read("Rotary()", *inputs)


def test_fixed_sizes_that_no_memory_holds_are_refused_before_they_are_tried(read):
    with pytest.raises(InputError, match="holds its sizes fixed"):
        read("Of(lambda x: (x.view(1 << 20, 1) * x.view(1, 1 << 20)).sum(0))", f"x={1 << 20}", backward=False)


SATURATED = "F.scaled_dot_product_attention(*(f(x)[:, None] for f in m.qkv))[:, 0]"
PROJECTIONS = "qkv=nn.ModuleList(nn.Sequential(nn.Linear(64, 64, False), nn.Linear(64, 64, False)) for _ in 'qkv')"


def test_a_gradient_that_cancels_behind_a_saturated_softmax_is_no_fault(read_function):
    task, _ = read_function(SATURATED, "x=2x8x64", parts=PROJECTIONS, backward=True)
    assert task.dialect == "numpy"


@pytest.mark.parametrize(
    "fault", [lambda x, _: x * (1 + 1e-5), lambda x, top: x + 1e-8 * top, lambda x, _: x * math.nan]
)
def test_a_planted_fault_in_that_gradient_is_caught(fault, read_function, monkeypatch):
    from kforge.compiler.frontend.torch import verify

    derived = verify._derived

    def faulty(*arguments):
        found = derived(*arguments)
        top = max(abs(each).max() for each in found.values())
        return found | {"dqkv_0_0_weight": fault(found["dqkv_0_0_weight"], top)}

    monkeypatch.setattr(verify, "_derived", faulty)
    with pytest.raises(InputError, match="`dqkv_0_0_weight` differs from autograd's"):
        read_function(SATURATED, "x=2x8x64", parts=PROJECTIONS, backward=True)
