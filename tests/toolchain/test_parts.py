"""References whose intermediates are too large to hold, tried with little room."""

import dataclasses
import random
import types

import numpy as np
import pytest

from kforge.compiler.frontend.passes import split_pair
from kforge_toolchain.check import settings, variety
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.check.cost import reference_cost
from kforge_toolchain.check.observe import Operation, is_array
from kforge_toolchain.check.parts import find_parts
from kforge_toolchain.check.tiling import find_tiling
from kforge_toolchain.floor import weigh
from kforge_toolchain.task import load_task
from kforge_toolchain.task.draw import Data, widen
from support import write_task

ATTENTION = {
    "inputs": "{q: [B, H * G, T, D], k: [B, H, S, D], v: [B, H, S, D]}",
    "outputs": "{y: [B, H * G, T, D]}",
    "shape": "{B: 2, H: 2, G: 3, T: 48, S: 48, D: 4}",
    "dtype": "bfloat16",
}
LOSS = {
    "inputs": "{x: [R, C], w: [V, C], labels: {shape: [R], dtype: int64, range: [0, V], ignore_index: -100}}",
    "outputs": "{loss: {shape: [], dtype: float32}}",
    "shape": "{R: 90, C: 4, V: 64}",
    "dtype": "bfloat16",
}
CROSS_ENTROPY = """
logits = x @ w.T
top = logits.max(axis=1, keepdims=True)
kept = labels != -100
each = np.log(np.exp(logits - top).sum(axis=1)) + top[:, 0] - logits[np.arange(R), np.where(kept, labels, 0)]
loss = np.where(kept, each, 0).sum() / kept.sum()
"""


def attention(mask="np.arange(T)[:, None] >= np.arange(S)"):
    return f"""
    scores = np.where({mask}, q.reshape(B, H, G, T, D) @ k[:, :, None].swapaxes(-1, -2), -np.inf)
    peak = scores.max(axis=-1, keepdims=True)
    e = np.exp(scores - peak)
    total = e.sum(axis=-1, keepdims=True)
    y = ((e / total) @ v[:, :, None]).reshape(B, H * G, T, D)
    """


def whole(folder, reference, fields, **more):
    task = load_task(write_task(folder, reference, **fields | more)).task
    return Setting(task, folder, task.shapes["main"])


def in_parts(setting, elements):
    def excess(task, sizes):
        return reference_cost(task, setting.folder, sizes).elements - elements

    parts = find_parts(setting.task, setting.folder, setting.sizes, excess)
    return parts and dataclasses.replace(setting, parts=parts)


def assert_same_truth(one, other, data, most):
    largest = []

    def watch(operation):
        result = operation()
        largest.append(result.size if is_array(result) else 0)
        return result

    wanted, found = Case(one, data), Case(other, data)
    for name, values in wanted.inputs.items():
        np.testing.assert_array_equal(widen(found.inputs[name]), widen(values))
    outputs = found.evaluate(watch)
    for name, truth in wanted.evaluate(Operation.__call__).items():
        np.testing.assert_allclose(outputs[name], truth, rtol=1e-9, atol=1e-12)
    assert max(largest) <= most


@pytest.mark.parametrize(
    "mask", ["np.arange(T)[:, None] >= np.arange(S)", "abs(np.arange(T)[:, None] - np.arange(S)) < 20"]
)
def test_attention_is_worked_out_for_a_few_queries_at_a_time(tmp_path, mask):
    setting = whole(tmp_path, attention(mask), ATTENTION)
    parted = in_parts(setting, 700)
    assert parted.parts.largest(setting.sizes) == {"B": 1, "H": 1, "G": 3, "T": 3, "S": 48, "D": 4}
    assert_same_truth(setting, parted, Data(3), 700)


def test_a_mask_that_cannot_follow_the_queries_keeps_them_together(tmp_path):
    setting = whole(tmp_path, attention("np.tri(T, S, 20, dtype=bool)"), ATTENTION)
    assert in_parts(setting, 700) is None
    assert_same_truth(setting, in_parts(setting, 3 * 48 * 48), Data(3), 3 * 48 * 48)


@pytest.mark.parametrize(
    "change",
    [
        "h = np.where(np.arange(R)[:, None] >= R - 100, h, 0)",
        "h = np.where(np.arange(R)[:, None] - R + V - np.arange(V) < 40, h, 0)",
        "h[200:] = 0",
        "h[::3] = 0",
        "h = h / max(R, 128)",
        "h = h * np.minimum(1, 100 / np.sqrt((h * h).sum()))",
    ],
)
def test_what_only_a_long_dimension_shows_keeps_it_together(tmp_path, change):
    fields = {"inputs": "{x: [R, C], w: [V, C]}", "outputs": "{y: [R]}", "shape": "{R: 300, C: 4, V: 64}"}
    setting = whole(tmp_path, f"h = x @ w.T\n{change}\ny = np.tanh(h).sum(axis=1)", fields)
    assert_same_truth(setting, in_parts(setting, 2000) or setting, Data(3), 300 * 64)
    assert find_tiling(setting.task, tmp_path, setting.sizes, "R", 60) is None


def test_a_backward_pass_gets_its_saved_tensors_in_parts_too(tmp_path):
    saved = "{peak: [B, H, G, T, 1], total: [B, H, G, T, 1]}"
    pair = whole(tmp_path, attention(), ATTENTION, backward=f"{{gradients: [q, k, v], saved: {saved}}}")
    setting = dataclasses.replace(pair, task=split_pair(pair.task, tmp_path).backward)
    parted = in_parts(setting, 1200)
    assert set(parted.parts.derived) == {"peak", "total"}
    assert_same_truth(setting, parted, Data(3), 1200)


@pytest.mark.parametrize("backward", [False, True])
def test_parts_share_the_count_of_labels(tmp_path, backward):
    setting = whole(tmp_path, CROSS_ENTROPY, LOSS, backward="{gradients: [x, w]}")
    passes = split_pair(setting.task, tmp_path)
    setting = dataclasses.replace(setting, task=passes.backward if backward else passes.forward)
    assert_same_truth(setting, in_parts(setting, 1000), Data(3, ignored=0.5), 1000)


def test_repeats_share_the_count_of_labels(tmp_path):
    setting = whole(tmp_path, CROSS_ENTROPY, LOSS)
    tiling = find_tiling(setting.task, tmp_path, setting.sizes, "R", 60)
    repeated, plain = Case(dataclasses.replace(setting, tiling=tiling), Data(1, ignored=0.5)), Case(setting, Data(0))
    for tensor in setting.task.inputs:
        for _, part, values in tiling.pieces(tensor, plain.inputs[tensor.name], repeated.inputs[tensor.name]):
            part[...] = values
    found, wanted = (case.evaluate(Operation.__call__)["loss"] for case in (repeated, plain))
    assert found == pytest.approx(wanted, rel=1e-12)


def test_a_mean_and_then_a_variance_take_a_pass_each(tmp_path):
    reference = "h = x @ w.T\nc = h - h.mean(axis=0)\ny = (c / np.sqrt((c * c).mean(axis=0) + 1e-5)).max(axis=1)"
    fields = {"inputs": "{x: [R, C], w: [V, C]}", "outputs": "{y: [R]}", "shape": "{R: 90, C: 4, V: 64}"}
    setting = whole(tmp_path, reference, fields)
    parted = in_parts(setting, 1000)
    assert [len(split.passes) for split, _ in parted.parts.cuts] == [2]
    assert_same_truth(setting, parted, Data(3, shift=2), 1000)


def test_a_reference_in_pytorch_comes_apart_too(tmp_path):
    pytest.importorskip("torch")
    reference = "import torch\ny = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)"
    setting = whole(tmp_path, reference, ATTENTION, dialect="pytorch")
    assert_same_truth(setting, in_parts(setting, 3 * 48 * 48), Data(3), 3 * 48 * 48)


@pytest.mark.parametrize("which", ["attention", "loss"])
def test_the_bound_in_parts_is_that_of_the_whole(tmp_path, which):
    reference, fields = (attention(), ATTENTION) if which == "attention" else (CROSS_ENTROPY, LOSS)
    pair = whole(tmp_path, reference, fields, backward=f"{{gradients: {'[k]' if which == 'attention' else '[w]'}}}")
    setting = dataclasses.replace(pair, task=split_pair(pair.task, tmp_path).backward)
    (output,), allowed = setting.task.outputs, []
    for own in (setting, in_parts(setting, 3500)):
        case = next(variety.usual_cases(own, random.Random(0)))
        truth = case.evaluate(Operation.__call__)[output.name]
        assert not case.judge(output, truth.astype(output.dtype.numpy))
        allowed.append(case.judge(output, (1.2 * truth).astype(output.dtype.numpy)).allowed)
    assert 0.7 < allowed[1] / allowed[0] < 1.15


@pytest.mark.parametrize(
    ("reference", "fields", "shape"),
    [
        (attention(), ATTENTION, "{B: 2, H: 8, G: 4, T: 4096, S: 4096, D: 128}"),
        (attention(), ATTENTION, "{B: 1, H: 2, G: 4, T: 131072, S: 131072, D: 128}"),
        (CROSS_ENTROPY, LOSS, "{R: 16384, C: 2048, V: 128256}"),
    ],
)
def test_real_sizes_stay_on_the_card(tmp_path, reference, fields, shape):
    setting = whole(tmp_path, reference, fields, shape=shape)
    card = types.SimpleNamespace(xp=object(), free_bytes=lambda: 70 << 30)
    chosen = settings.choose_setting(card, setting.task, tmp_path, setting.sizes)
    assert chosen.xp is card.xp
    assert reference_cost(setting.task, tmp_path, chosen.parts.largest(setting.sizes)).elements < 1 << 30


@pytest.mark.parametrize(
    ("mask", "tiles"),
    [
        ("True", 64),
        ("np.arange(T)[:, None] >= np.arange(S)", 36),
        ("abs(np.arange(T)[:, None] - np.arange(S)) < 9", 22),
    ],
)
def test_the_floor_leaves_out_the_tiles_that_a_mask_empties(tmp_path, mask, tiles):
    setting = whole(tmp_path, attention(mask), ATTENTION, shape="{B: 2, H: 1, G: 2, T: 128, S: 128, D: 4}")
    for own in (setting, in_parts(setting, 32 * 128)):
        assert weigh(own).flops == pytest.approx(2 * 2 * 4 * tiles * 16 * 16 * 4)


def test_the_floor_counts_once_what_each_part_repeats(tmp_path):
    fields = {"inputs": "{x: [R, C], w: [V, C], u: [C, C]}", "outputs": "{y: [R]}", "shape": "{R: 90, C: 4, V: 64}"}
    setting = whole(tmp_path, "y = np.maximum(x @ (w @ u).T, 0).sum(axis=1)", fields)
    assert weigh(in_parts(setting, 1000)).flops == weigh(setting).flops == 2 * 64 * 4 * (4 + 90)
