"""Attention as people write it, and seeded random variants of it."""

import random
from pathlib import Path

from codegen.emulate import run
from ir.references import make_task
from kforge.codegen import Planner
from kforge.compiler.frontend.passes import choices
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.jobs import Check
from kforge_toolchain.outcomes import Checked
from kforge_toolchain.pools.local import LocalPool, local_device
from kforge_toolchain.source import Source
from kforge_toolchain.task.backward import Backward
from kforge_toolchain.task.draw import Data
from support import ROOT

HEADS = "q[B,H,T,D] k[B,H,S,D] v[B,H,S,D]"
PRODUCT = "q @ k.swapaxes(-1, -2)"
POSITIONS = "i, j = np.arange(T)[:, None], np.arange(S)"
SOFTMAX = """
peak = s.max(axis=-1, keepdims=True)
e = np.exp(s - peak)
total = e.sum(axis=-1, keepdims=True)
w = e / total
"""
ZEROS_IF_EMPTY = """
peak = s.max(axis=-1, keepdims=True)
e = np.exp(s - np.where(peak == -np.inf, 0, peak))
total = e.sum(axis=-1, keepdims=True)
w = e / np.where(peak == -np.inf, 1, total)
"""
SIZES = {"B": 2, "H": 3, "G": 2, "T": 160, "S": 160, "D": 32, "E": 48}

# Each with the inputs that it needs
SCORES = [
    ("s / np.sqrt(D)", ""),
    ("s * 0.2", ""),
    ("s * -0.2", ""),
    ("5 * np.tanh(s / 20)", ""),
    ("s * 0.2 + 0.1 * slopes[:, None, None] * (j - i)", "slopes[H]"),
    ("s * 0.2 - 2.0 ** (-1 - np.arange(H))[:, None, None] * np.abs(i - j)", ""),
    ("s * 0.2 + bias", "bias[H,T,S]"),
    ("s * 0.2 + table[:, np.clip(i - j, -4, 4) + 4]", "table[H,9]"),
    ("s * 0.2 + offsets[:, None, None]", "offsets[B,S]"),
    ("s * 0.1 * gains[..., None]", "gains[B,H,T]"),
]
MASKS = [
    ("i >= j", ""),
    ("i + S - T >= j", ""),
    ("i > j + 20", ""),
    ("i - j < 40", ""),
    ("np.abs(i - j) <= 33", ""),
    ("i // 48 == j // 48", ""),
    ("(i >= j) | (j < 10)", ""),
    ("(i - j) % 3 == 0", ""),
    ("np.tril(np.ones((T, S))) == 1", ""),
    ("j < S + 30 * lengths[:, None, None, None]", "lengths[B]:int32"),
    ("padding[:, None, None] >= -1", "padding[B,S]:int32"),
    ("(i // 70 + 9 * asks[:, None, :, None] == j // 70 + 9 * has[:, None, None])", "asks[B,T]:int32 has[B,S]:int32"),
    ("allowed", "allowed[T,S]:bool"),
]
MASKINGS = ["np.where({}, s, -np.inf)", "np.where(~({}), -np.inf, s)", "s + np.where({}, 0, -np.inf)"]
WEIGHTS = [ZEROS_IF_EMPTY] * 3 + ["w = 1 / (1 + np.exp(-s))", "w = np.maximum(s, 0) / S", "w = np.maximum(s, 0) ** 2"]


def attention(lines, inputs=HEADS, outputs="y[B,H,T,D]", dtype="bfloat16", constraints=None, **sizes):
    """The heads are no wider than the timed ones, unless the `constraints` say otherwise, which spares a kernel."""
    sizes = {name: size for name, size in (SIZES | sizes).items() if name in inputs + outputs}
    narrow = [f"{name} <= {sizes[name]}" for name in "DE" if name in sizes]
    reference = "\n".join(line.strip() for line in lines)
    return make_task(inputs, outputs, reference, dtype, {"main": sizes}, constraints=constraints or narrow)


def masked(mask="i >= j", inputs="", softmax=ZEROS_IF_EMPTY, **options):
    lines = [POSITIONS, f"s = np.where({mask}, {PRODUCT} / np.sqrt(D), -np.inf)", softmax, "y = w @ v"]
    return attention(lines, f"{HEADS} {inputs}", **options)


def random_attention(seed):
    """A task, and ragged sizes to run it at."""
    rng = random.Random(seed)
    (score, own), masks = rng.choice(SCORES), rng.sample(MASKS, rng.choice([0, 1, 1, 2]))
    lines = [POSITIONS, f"s = {PRODUCT}", f"s = {score}"]
    lines += [f"s = {rng.choice(MASKINGS).format(mask)}" for mask, _ in masks]
    inputs = " ".join(["q[B,H,T,D] k[B,H,S,D] v[B,H,S,E]", own, *(needed for _, needed in masks)])
    widths = {name: rng.choice([16, 24, 32, 40, 64, 20]) for name in "DE"}
    timed = {name: rng.choice([20, 200, 2000]) for name in "BT"} | {"S": 500} | widths
    dtype = rng.choice(["bfloat16", "float16", "float32"])
    if (weights := rng.choice(WEIGHTS)) != ZEROS_IF_EMPTY:
        timed |= {"T": 2000, "S": 600}  # short ones are left to the GEMMs
    task = attention([*lines, weights, "y = w @ v"], inputs, "y[B,H,T,E]", dtype, **timed)
    ragged = [{"B": b, "H": 3 - b, "T": rng.randint(1, 170), "S": rng.randint(1, 290)} | widths for b in (1, 2)]
    return task, ragged


def passes_of(task):
    """The split that saves most, with a gradient for each input of floats."""
    floats = tuple(tensor.name for tensor in task.inputs if tensor.dtype.is_float)
    pair = task.model_copy(update={"backward": Backward(gradients=floats)})
    return max(choices(pair, Path()), key=lambda each: len(each.saved))


def text_of(task, device):
    planner = Planner(task, device)
    return planner.render(planner.first())


def assert_agrees(task, shapes):
    """Within the checker's bound: on the emulator at the `shapes`, or on a GPU by the whole check."""
    device = local_device()
    text = text_of(task, device)
    if device.is_gpu:
        with LocalPool(device, ROOT) as pool:
            for stage in ("small", "timed"):
                outcome = pool.run(Check(task=task, source=Source.of(text), seed=1, stage=stage))
                assert isinstance(outcome, Checked) and outcome.repeats, outcome
        return
    shapes = [{name: sizes[name] for name in task.dimensions} for sizes in shapes]
    cases = [Case(Setting(task, ROOT, sizes), Data(seed=1)) for sizes in shapes]
    calls = [(sizes, case.inputs) for sizes, case in zip(shapes, cases, strict=True)]
    for sizes, case, outputs in zip(shapes, cases, run(task, text, calls, device), strict=True):
        assert [each.name for each in task.outputs if case.judge(each, outputs[each.name])] == [], sizes
