"""Derived backward passes, held against autograd and against what a person would write."""

from dataclasses import replace

import numpy as np
import pytest

from kforge.codegen import Move, Planner
from kforge.compiler.frontend.numpy.tracer import trace
from kforge.compiler.frontend.passes import choices, split_pair
from kforge.compiler.ir import Kind
from kforge.compiler.ir.errors import Underivable
from kforge.compiler.ir.operators import OPERATORS
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.device import emulated
from kforge_toolchain.task import load_task
from kforge_toolchain.task.draw import Data, draw_inputs, widen
from kforge_toolchain.task.trial import outputs_of, trial_shape
from pairs.layers import LAYERS, ROWS, write_layer
from simulated import fused, launch, misses
from support import ROOT, write_task

HOPPER = emulated("sm_90a").model_copy(update={"name": "Simulated"})


def splits(folder, name, **fields):
    return {each.saved: each for each in choices(load_task(write_layer(folder, name, **fields)).task, folder)}


def split_of(folder, reference, backward="true", **fields):
    return split_pair(load_task(write_task(folder, reference, **{**ROWS, **fields}, backward=backward)).task, folder)


def step(split, sizes, given):
    known = given | outputs_of(split.forward, sizes, {t.name: given[t.name] for t in split.forward.inputs})
    return outputs_of(split.backward, sizes, {t.name: np.asarray(known[t.name]) for t in split.backward.inputs})


@pytest.mark.parametrize("name", LAYERS)
def test_every_choice_agrees_with_autograd(tmp_path, name):
    torch = pytest.importorskip("torch")
    pair = load_task(write_layer(tmp_path, name)).task
    sizes, rng = trial_shape(pair), np.random.default_rng(5)
    given = {name: widen(x) for name, x in draw_inputs(pair, tmp_path, sizes, Data(99)).items()}
    given = {name: x * rng.uniform(1, 1.1, x.shape) if x.dtype.kind == "f" else x for name, x in given.items()}
    names = {name: torch.tensor(x, requires_grad=x.dtype.kind == "f") for name, x in given.items()}
    leaves = {name: names[name] for name in pair.backward.gradients}
    names |= {"torch": torch, "F": torch.nn.functional, **sizes, "eps": float(np.float32(1e-6))}
    exec(LAYERS[name][1], names)
    given |= {f"d{t.name}": rng.standard_normal(t.extent(sizes)) for t in pair.outputs}
    sum((names[t.name] * torch.tensor(given[f"d{t.name}"])).sum() for t in pair.outputs).backward()

    for split in choices(pair, tmp_path):
        found = step(split, sizes, given)
        assert list(found) == [f"d{name}" for name in leaves]
        for leaf, tensor in leaves.items():
            np.testing.assert_allclose(found[f"d{leaf}"], tensor.grad.numpy(), rtol=1e-8, atol=1e-10)


def test_a_relu_network_reads_as_the_shipped_backward_task(tmp_path):
    backward = splits(tmp_path, "relu")["h",].backward
    assert [t.name for t in backward.inputs] == ["x", "w1", "w2", "h", "dy"]
    assert backward.reference.splitlines() == [
        "dh = dy @ w2",
        "dz = np.where(h <= 0.0, 0.0, dh)",
        "dx = dz @ w1",
        "dw1 = dz.T @ x",
        "db1 = dz.sum(axis=0)",
        "dw2 = dy.T @ h",
        "db2 = dy.sum(axis=0)",
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gelu", {"", "z", "h", "z h"}),
        ("three_layers", {"", "h1 h2"}),
        ("rmsnorm_linear", {"", "rstd", "n", "rstd n"}),
        ("gated", {"", "a b", "h", "a b h"}),
        ("softmax", {"", "y"}),
        ("split", {"", "z"}),
        ("rotary", {""}),
    ],
)
def test_the_choices_plan_and_take_right_kernels(tmp_path, name, expected):
    found = splits(tmp_path, name)
    assert {" ".join(saved) for saved in found} == expected
    for task in (each for split in found.values() for each in (split.forward, split.backward)):
        planner = Planner(task, HOPPER)
        assert 'extern "C" void launch' in planner.render(planner.first())
        case = Case(Setting(task, tmp_path, trial_shape(task)), Data(1))
        assert not misses(case, launch(case, fused(task)))


@pytest.mark.parametrize("saved", [(), ("z",)])
def test_each_pass_of_the_shipped_pair_fuses_into_one_kernel(saved):
    loaded = load_task(ROOT / "tasks/pairs/gelu_mlp.yaml")
    (split,) = (each for each in choices(loaded.task, loaded.folder) if each.saved == saved)
    for task in (split.forward, split.backward):
        planner = Planner(task, HOPPER)
        (only,) = planner.apply(planner.first(), Move.FUSE_PRODUCTS).shapes["narrow"].steps
        assert only.kind == "tile"
    assert Move.WARPGROUP_MMA in only.config.moves


@pytest.mark.parametrize(
    "reference",
    ["y = x / (1 + np.exp(-x * w))", "y = np.log(1 + np.exp(x * w))", "y = np.where(x > 0, x * w, np.exp(x) - 1)"],
)
def test_gradients_stay_finite_in_float32_where_an_exponential_overflows(tmp_path, reference):
    names = {"np": np, "x": np.float32([[-200, 200]]), "w": np.float32([1, 1]), "dy": np.float32([[1, 1]])}
    with np.errstate(all="ignore"):
        exec(split_of(tmp_path, reference).backward.reference, names)
    np.testing.assert_allclose(names["dx"], [[0, 1]], atol=1e-30)


def test_a_maximum_that_only_steadies_an_exponential_gets_no_gradient(tmp_path):
    assert "==" not in splits(tmp_path, "softmax")[()].backward.reference
    assert "==" in split_of(tmp_path, "y = np.exp(x - x.max(axis=1, keepdims=True)) * w").backward.reference


def test_a_gradient_passes_through_a_cast_and_is_zero_for_an_unused_input(tmp_path):
    split = split_of(tmp_path, "y = (x * x).astype(np.float16)")
    found = step(split, {"B": 1, "H": 2}, {"x": np.array([[1.0, 3]]), "w": np.ones(2), "dy": np.ones((1, 2))})
    assert found["dx"].tolist() == [[2, 6]] and found["dw"].tolist() == [0, 0]


def test_a_wrong_rule_is_caught_when_the_pass_is_derived(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "erf", replace(OPERATORS["erf"], derivative=lambda d: 0))
    with pytest.raises(Underivable, match=r"failed its check: dx gives a slope of .* finite differences"):
        splits(tmp_path, "gelu")


def test_what_cannot_be_derived_is_named_with_the_remedy(tmp_path):
    with pytest.raises(Underivable, match=r"cannot trace `np.sort` \(line 1 .* `reference` under `backward`"):
        split_of(tmp_path, "y = np.sort(x * w, axis=1)")


def test_the_gradient_of_an_embedding_is_a_scatter_add(tmp_path):
    backward = splits(tmp_path, "embedding")[()].backward
    assert "np.add.at(scattered, (labels,), " in backward.reference
    assert [node.kind for node in trace(backward).nodes].count(Kind.SCATTER) == 1


def test_saved_tensors_are_drawn_as_a_forward_pass_would_leave_them(tmp_path):
    def drawn(split):
        found = draw_inputs(split.backward, tmp_path, {"B": 9, "H": 16, "I": 5, "O": 3}, Data(3))
        return {name: widen(x) for name, x in found.items()}

    norm = drawn(splits(tmp_path, "rmsnorm_linear")["rstd", "n"])
    np.testing.assert_allclose(norm["rstd"][:, 0] ** -2, (norm["x"] ** 2).mean(axis=1), rtol=1e-4)
    np.testing.assert_allclose(norm["n"], norm["x"] * norm["rstd"] * norm["g"], rtol=2**-8)
    relu = drawn(splits(tmp_path, "relu")["h",])  # it has no b1
    assert relu["h"].min() == 0 and 0.2 < (relu["h"] > 0).mean() < 0.8
    reference = "def unit(v):\n    return v / np.sqrt((v * v).sum(axis=1, keepdims=True))\ny = unit(x + w)"
    unit = drawn(split_of(tmp_path, reference, "{inputs: [x, w, y]}"))
    np.testing.assert_allclose((unit["y"] ** 2).sum(axis=1), 1, rtol=1e-2)


@pytest.mark.parametrize(
    ("reference", "x", "dx"),
    [
        ("y = 0 * x * w + x.max()", [[3, 3, 0], [3, 1, 0]], [[2, 2, 0], [2, 0, 0]]),
        ("y = w * np.maximum(x.max(1, keepdims=True), 1000)", [[2000, 0, 0], [1, 2, 3]], [[3, 0, 0], [0, 0, 0]]),
    ],
    ids=["ties over two axes", "a maximum that seldom counts"],
)
def test_a_maximum_gets_its_whole_gradient(tmp_path, reference, x, dx):
    given = {"x": np.array(x, float), "w": np.ones(3), "dy": np.ones((2, 3))}
    np.testing.assert_allclose(step(split_of(tmp_path, reference), {"B": 2, "H": 3}, given)["dx"], dx)


def test_a_minimum_beside_a_softmax_is_never_saved(tmp_path):
    reference = "top = x.max(1, keepdims=True)\ne = np.exp(x - top)\ntotal = e.sum(1, keepdims=True)\n"
    reference += "low = (x * w).min(1, keepdims=True)\ny = e / total * low"
    pair = load_task(write_task(tmp_path, reference, **ROWS, backward="true")).task
    saved = [each.saved for each in choices(pair, tmp_path)]
    assert len(saved) > 1
    assert not any("low" in names for names in saved)


@pytest.mark.parametrize("added", ["+ np.where(keep, 0, -3.3895313892515355e38)", "- (1.0 - keep) * 1e9"])
def test_a_row_that_a_huge_added_mask_empties_has_a_gradient_that_is_checked(tmp_path, monkeypatch, added):
    reference = f"""
keep = np.arange(B)[:, None] > np.arange(H)
s = np.tanh(x) * w {added}
e = np.exp(s - s.max(axis=1, keepdims=True))
y = e / e.sum(axis=1, keepdims=True)
"""
    given = {"x": np.zeros((1, 2)), "w": np.ones(2), "dy": np.array([[1.0, 0]])}
    assert step(split_of(tmp_path, reference), {"B": 1, "H": 2}, given)["dx"].tolist() == [[0.25, -0.25]]
    monkeypatch.setitem(OPERATORS, "tanh", replace(OPERATORS["tanh"], derivative=lambda d: 0))
    with pytest.raises(Underivable, match="failed its check"):
        split_of(tmp_path, reference)
