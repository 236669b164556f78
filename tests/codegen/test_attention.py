"""Attention: what is found in a graph, and whether its kernels agree with NumPy on the emulator or a GPU."""

import subprocess

import numpy as np
import pytest

from codegen.attentions import (
    HEADS,
    POSITIONS,
    PRODUCT,
    SOFTMAX,
    ZEROS_IF_EMPTY,
    assert_agrees,
    attention,
    masked,
    passes_of,
    random_attention,
    text_of,
)
from codegen.choices import assert_all_right, options
from codegen.emulate import DEVICE, run
from ir.evaluate import draw, truth
from ir.references import make_task
from kforge.codegen import Planner, Schedule
from kforge_toolchain.build.nvcc import find_nvcc, gencode
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.source import Source
from kforge_toolchain.task.draw import Data
from support import ROOT

RAGGED = [{"B": 2, "H": 2, "G": 3, "T": 37, "S": 150, "D": 32}, {"B": 1, "H": 1, "G": 2, "T": 141, "S": 9, "D": 16}]
GROUPED = [
    POSITIONS,
    "s = q.reshape(B, H, G, T, D) @ k[:, :, None].swapaxes(-1, -2) / np.sqrt(D)",
    "s = np.where(i >= j, s, -np.inf)",
    ZEROS_IF_EMPTY,
    "y = (w @ v[:, :, None]).reshape(B, H * G, T, D)",
]
GROUPED_HEADS = "q[B,H*G,T,D] k[B,H,S,D] v[B,H,S,D]", "y[B,H*G,T,D]"


def kinds(task, device=DEVICE):
    return [step.kind for step in Planner(task, device).first().other.steps]


def stored_shapes(task):
    return [" ".join(map(str, each.shape)) for each in Planner(task, DEVICE).selector.program.intermediates]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


# ---- Plans


def test_a_pair_saves_row_totals_and_stores_no_scores():
    passes = passes_of(attention(GROUPED, *GROUPED_HEADS))
    assert passes.saved == ("y", "peak", "total")
    assert kinds(passes.forward) == ["attention"] and stored_shapes(passes.forward) == []
    assert kinds(passes.backward) == ["rows", "attention", "attention"]
    assert stored_shapes(passes.backward) == ["B H G T"]


@pytest.mark.parametrize(("fill", "scale", "is_saved"), [(-1e9, "", True), (-1e30, "", False), (-1e9, "/ 7", False)])
def test_a_maximum_is_saved_only_if_float32_holds_that_of_an_empty_row(fill, scale, is_saved):
    task = attention([POSITIONS, f"s = np.where(i > j, {PRODUCT}, {fill}) {scale}", SOFTMAX, "y = w @ v"])
    assert ("peak" in passes_of(task).saved) == is_saved


def test_a_scale_of_the_queries_takes_no_kernel():
    passes = passes_of(attention(["s = (q * D**-0.5) @ k.swapaxes(-1, -2)", SOFTMAX, "y = w @ v"]))
    assert kinds(passes.forward) + kinds(passes.backward) == ["attention", "rows", "attention", "attention"]


def test_heads_are_read_from_a_fused_projection_and_merged_as_they_are_stored():
    lines = [
        "q, k, v = (x @ u.T).reshape(B, T, 3, H, D).transpose(2, 0, 3, 1, 4)",
        f"s = {PRODUCT}",
        SOFTMAX,
        "y = (w @ v).swapaxes(1, 2).reshape(B, T, H * D) @ o",
    ]
    task = attention(lines, "x[B,T,S] u[3*H*D,S] o[H*D,S]", "y[B,T,S]")
    assert kinds(task) == ["product", "attention", "product"] and len(stored_shapes(task)) == 2


BIASED = {
    "split": "q, k, v = (a.reshape(B, T, H, D).swapaxes(1, 2) for a in np.split(x @ u.T + b, 3, -1))",
    "scaled": "q, k, v = (x @ u.T + b).reshape(B, T, 3, H, D).transpose(2, 0, 3, 1, 4)\nq = q * D**-0.5",
}


def with_biased_projection(form):
    lines = [BIASED[form], f"s = {PRODUCT} / 64", SOFTMAX, "y = (w @ v).swapaxes(1, 2).reshape(B, T, H * D)"]
    return attention(lines, "x[B,T,S] u[3*H*D,S] b[3*H*D]", "y[B,T,H*D]")


@pytest.mark.parametrize("form", BIASED)
def test_a_projections_bias_is_added_in_its_epilogue_and_no_head_is_copied(form):
    task = with_biased_projection(form)
    assert kinds(task) == ["product", "attention"] and len(stored_shapes(task)) == 1


@pytest.mark.device
@pytest.mark.exhaustive
@pytest.mark.parametrize("form", BIASED)
def test_heads_of_a_projection_with_a_bias_agree_with_numpy(form):
    passes = passes_of(with_biased_projection(form))
    assert_agrees(passes.forward, RAGGED)
    assert_agrees(passes.backward, RAGGED)


@pytest.mark.parametrize(("mask", "found"), [("i >= j", True), ("j < 100", False)])
def test_without_a_softmax_two_positions_tell_short_attention_from_an_mlp(mask, found):
    task = attention([POSITIONS, f"w = np.where({mask}, 1 / (1 + np.exp(-{PRODUCT})), 0)", "y = w @ v"], D=256)
    assert ("attention" in kinds(task)) == found


QUERIES_BY_POSITION = {
    "one key head": ("bthd,bsd->bhts", "bhts,bsd->bthd", "q[B,T,H,D] k[B,S,D] v[B,S,D]", "y[B,T,H,D]"),
    "grouped": ("bthgd,bshd->bhgts", "bhgts,bshd->bthgd", "q[B,T,H,G,D] k[B,S,H,D] v[B,S,H,D]", "y[B,T,H,G,D]"),
}


def by_position(form):
    first, second, *tensors = QUERIES_BY_POSITION[form]
    lines = [f"s = np.einsum('{first}', q, k) / 4", SOFTMAX, f"y = np.einsum('{second}', w, v)"]
    return passes_of(attention(lines, *tensors))


@pytest.mark.parametrize("form", QUERIES_BY_POSITION)
def test_shared_keys_take_two_sweeps_back_wherever_the_heads_lie(form):
    assert kinds(by_position(form).backward) == ["rows", "attention", "attention"]


@pytest.mark.device
@pytest.mark.exhaustive
@pytest.mark.parametrize("form", QUERIES_BY_POSITION)
def test_shared_keys_agree_with_numpy_wherever_the_heads_lie(form):
    passes = by_position(form)
    assert_agrees(passes.forward, RAGGED)
    assert_agrees(passes.backward, RAGGED)


@pytest.mark.device
@pytest.mark.exhaustive
def test_a_transposed_result_is_stored_in_place_and_not_computed_again():
    lines = ["s = np.einsum('bthd,bshd->bhts', q, k) / 4", SOFTMAX, "y = (w @ v.swapaxes(1, 2)).swapaxes(1, 2)"]
    passes = passes_of(attention(lines, "q[B,T,H,D] k[B,S,H,D] v[B,S,H,D]", "y[B,T,H,D]", T=32))
    assert kinds(passes.forward) + kinds(passes.backward) == ["attention", "rows", "attention", "attention"]
    assert_agrees(passes.forward, RAGGED)
    assert_agrees(passes.backward, RAGGED)


@pytest.mark.parametrize(
    ("inputs", "outputs", "reference"),
    [
        ("x[B,I] u[H,I] w[O,H]", "y[B,O]", "y = np.maximum(x @ u.T, 0) @ w.T"),
        ("x[B,I] u[H,I]", "y[B,I]", f"s = x @ u.T{SOFTMAX}y = w @ u"),
        ("x[B,T,I] u[B,H,I]", "y[B,T,I] w[B,T,H]", f"s = x @ u.swapaxes(1, 2){SOFTMAX}y = w @ u"),
    ],
    ids=["an MLP", "a classifier's gradient", "weights that are an output"],
)
def test_what_is_left_to_other_kernels(inputs, outputs, reference):
    assert "attention" not in kinds(make_task(inputs, outputs, reference, "bfloat16"))


@pytest.mark.parametrize(("rows", "width", "hidden"), [(4096, 64, 256), (4096, 256, 4096), (16, 64, 4096)])
def test_a_batch_of_mlps_keeps_its_gemms_and_may_save_its_hidden_layer(rows, width, hidden):
    sizes = {"main": {"E": 8, "N": rows, "I": width, "H": hidden}}
    reference = "h = np.maximum(x @ u, 0)\ny = h @ w"
    passes = passes_of(make_task("x[E,N,I] u[E,I,H] w[E,H,I]", "y[E,N,I]", reference, "bfloat16", sizes))
    assert passes.saved == ("h",)
    assert kinds(passes.forward) + kinds(passes.backward) == ["product"] * 6


def test_it_takes_tensor_cores_and_heads_of_up_to_256():
    assert kinds(masked(D=256)) == kinds(masked(dtype="float16"), emulated("sm_75")) == ["attention"]
    assert "attention" not in kinds(masked(D=264)) + kinds(masked(), emulated("sm_75"))


@pytest.mark.parametrize(
    ("mask", "inputs", "bounds", "has_table"),
    [
        ("np.tril(np.ones((T, S))) > 0", "", "less_equal(subtract(columns, rows), point(0))", False),
        ("(i - j < 9) & (j < n[:, None, None, None])", "n[B]:int32", "less(subtract(rows, columns), point(9))", False),
        ("(i >= j) & (d[:, None, None] > 0)", "d[B,S]:int32", "greater_equal(rows, columns)", True),
        ("(i >= j) | (d[:, None, None] > 0)", "d[B,S]:int32", "point(1)", True),
    ],
)
def test_positions_bound_a_mask_and_data_takes_a_table(mask, inputs, bounds, has_table):
    text = text_of(masked(mask, inputs), DEVICE)
    assert bounds in text.partition("Interval bounds")[2].partition("}")[0]
    assert ("HAS_TABLE = true" in text) == has_table


def with_added(mask, inputs, softmax=ZEROS_IF_EMPTY):
    return attention([f"s = {PRODUCT} / 4 + {mask}", softmax, "y = w @ v"], f"{HEADS} {inputs}", T=256, S=256)


@pytest.mark.parametrize(
    ("task", "has_table"),
    [
        (with_added("m", "m[T,S]"), True),
        (with_added("m[:, None, None]", "m[B,S]"), True),
        (with_added("m", "m[H,T,S]"), False),
        (with_added("m", "m[T,S]", "w = np.tanh(s)"), False),
    ],
    ids=["causal", "padding", "a bias for each head", "weights that stay"],
)
def test_a_mask_of_floats_takes_a_table_if_heads_share_it(task, has_table):
    assert ("HAS_TABLE = true" in text_of(task, DEVICE)) == has_table


@pytest.mark.parametrize("direction", ["forward", slow("backward")])
def test_tiles_where_a_mask_of_floats_is_minus_infinity_are_not_read(direction):
    task = with_added("m[:, None]", "m[B,T,S]")
    task = task if direction == "forward" else passes_of(task).backward
    sizes = {"B": 2, "H": 2, "T": 150, "S": 400, "D": 32}
    inputs, (i, j) = draw(task, sizes), np.ogrid[:150, :400]
    inputs["m"][0, (j > i + 100) | (i < 3)] = inputs["m"][1, (j < 128) | (j >= 256) | (j == i)] = -np.inf
    inputs |= {"total": np.abs(inputs["total"]) + 99} if "total" in inputs else {}
    expected = truth(task, sizes, inputs)
    if direction == "forward":
        inputs["v"][:, :, 256:] = inputs["v"][1, :, :128] = np.nan
    (outputs,) = run(task, text_of(task, DEVICE), [(sizes, inputs)])
    for name, values in outputs.items():
        np.testing.assert_allclose(values.astype(float), expected[name], atol=0.02 * np.abs(expected[name]).max())


@pytest.mark.parametrize("weights", ["w = np.tanh(np.where(i >= j, s, -np.inf))", "w = np.where(i >= j, s, 1)"])
def test_a_mask_that_leaves_weights_skips_nothing(weights):
    task = attention([POSITIONS, f"s = {PRODUCT}", weights, "y = w @ v"], T=256, S=256)
    assert "return point(1);" in text_of(task, DEVICE)


# ---- Results


@pytest.mark.device
@pytest.mark.parametrize("seed", [1, *map(slow, (0, *range(2, 40)))])
def test_random_scores_masks_and_lengths_agree_with_numpy(seed):
    task, shapes = random_attention(seed)
    passes = passes_of(task)
    assert "attention" in kinds(passes.forward) and "attention" in kinds(passes.backward)
    assert_agrees(passes.forward, shapes)
    assert_agrees(passes.backward, shapes)


@pytest.mark.parametrize(("bias", "is_approximate"), [("", True), ("+ b", False)])
def test_a_cap_over_a_bias_takes_the_exact_tanh(bias, is_approximate):
    lines = [f"s = 50 * np.tanh(({PRODUCT} / np.sqrt(D) {bias}) / 50)", ZEROS_IF_EMPTY, "y = w @ v"]
    text = text_of(attention(lines, HEADS + " b[T,S]:float32" * bool(bias)), DEVICE)
    assert ("approximate_tanh" in text) == is_approximate


@pytest.mark.parametrize("dtype", ["bfloat16", slow("float16")])
def test_the_saved_maximum_of_small_capped_scores_keeps_its_precision(dtype):
    lines = [f"s = 5 * np.tanh({PRODUCT} / 20)", ZEROS_IF_EMPTY, "y = w @ v"]
    task, sizes = passes_of(attention(lines, dtype=dtype)).forward, {"B": 1, "H": 1, "T": 9, "S": 37, "D": 32}
    inputs = {name: values / values.dtype.type(1024) for name, values in draw(task, sizes).items()}
    (outputs,) = run(task, text_of(task, DEVICE), [(sizes, inputs)])
    np.testing.assert_allclose(outputs["peak"], truth(task, sizes, inputs)["peak"], rtol=0.01)


@pytest.mark.device
@pytest.mark.parametrize("width", [32, *map(slow, (80, 128, 256))])
def test_grouped_keys_at_any_head_size(width):
    """The last two are too narrow to be aligned and too wide, and take the plain kernel."""
    passes = passes_of(attention(GROUPED, *GROUPED_HEADS, constraints=["D <= 300"], D=width, T=8))
    small = {"B": 1, "H": 2, "G": 2, "T": 3, "S": 35}
    shapes = [RAGGED[0] | {"D": width}, RAGGED[1], small | {"D": 96}, small | {"D": 5}, small | {"D": 264}]
    assert_agrees(passes.forward, shapes)
    assert_agrees(passes.backward, shapes)


@pytest.mark.device
@pytest.mark.parametrize("softmax", [SOFTMAX, slow(ZEROS_IF_EMPTY)], ids=["NaN", "zeros"])
def test_a_row_with_no_key_gives_what_the_reference_gives(softmax):
    task = masked("i >= j + 70", softmax=softmax, T=64)
    sizes = {"B": 1, "H": 1, "T": 100, "S": 300, "D": 32}
    (outputs,) = run(task, text_of(task, DEVICE), [(sizes, draw(task, sizes))])
    empty = outputs["y"][0, 0, :70].astype(float)
    assert (np.isnan(empty) if softmax == SOFTMAX else empty == 0).all()
    assert_agrees(task, [sizes])


@pytest.mark.parametrize("scale", ["/ np.sqrt(D)", slow("/ np.sqrt(D) / 0.7 * 1.3")])
def test_a_huge_fill_that_is_then_scaled_leaves_a_row_with_no_key_its_gradients(scale):
    """An FMA of the scale and the row's maximum would leave the product's rounding error, of 1e12, in the exponent."""
    lines = [POSITIONS, f"s = np.where(i > j + 5, {PRODUCT}, -1e20) {scale}", SOFTMAX, "y = w @ v"]
    task = passes_of(attention(lines, T=32)).backward
    sizes = {"B": 1, "H": 1, "T": 20, "S": 40, "D": 24}
    inputs = Case(Setting(task, ROOT, sizes), Data(seed=1)).inputs
    (outputs,) = run(task, text := text_of(task, DEVICE), [(sizes, inputs)])
    np.testing.assert_allclose(outputs["dv"].astype(float), truth(task, sizes, inputs)["dv"], atol=0.02)
    assert "s = __fmul_rn(" in text  # the emulator's compiler need not fuse what nvcc does


@pytest.mark.parametrize(("allow", "least", "most"), [(("tf32",), 2e-5, 5e-3), slow((), 0, 5e-6)])
def test_float32_takes_one_tf32_product_only_where_that_is_allowed(allow, least, most):
    task = masked(dtype="float32", T=16, D=16).model_copy(update={"allow": allow})
    sizes = {"B": 1, "H": 1, "T": 20, "S": 40, "D": 16}
    inputs = draw(task, sizes)
    (outputs,) = run(task, text_of(task, DEVICE), [(sizes, inputs)])
    assert least < abs(outputs["y"] - truth(task, sizes, inputs)["y"]).max() < most


def test_masked_tiles_are_not_read_and_large_scores_stay_finite():
    """A NaN among the values would spread from any tile that is read, even through weights of zero."""
    task = masked("(i - j < 20) & (i >= j) & (kept[:, None, None] > 0)", "kept[B,S]:int32", T=16, B=99)
    sizes = {"B": 1, "H": 1, "T": 400, "S": 600, "D": 32}
    inputs = draw(task, sizes)
    inputs["kept"][:] = np.arange(600) >= 128
    inputs["q"] *= 2.0**40
    expected = truth(task, sizes, inputs)["y"]
    inputs["v"][:, :, :128] = inputs["v"][:, :, 512:] = np.nan
    (outputs,) = run(task, text_of(task, DEVICE), [(sizes, inputs)])
    np.testing.assert_allclose(outputs["y"].astype(float), expected, atol=0.02)


@pytest.mark.device
@pytest.mark.parametrize("bias", ["bias[H,G,T,S]", *map(slow, ["bias[T,S]", "bias[B,H,1,T,S]", "bias[H,1,1,S]"])])
def test_a_learned_bias_gets_its_gradient_with_no_scores_in_memory(bias):
    inputs, outputs = GROUPED_HEADS
    backward = passes_of(attention([*GROUPED[:2], "s = s + bias", *GROUPED[2:]], f"{inputs} {bias}", outputs)).backward
    assert not any("T S" in shape for shape in stored_shapes(backward))
    assert_agrees(backward, [*RAGGED, RAGGED[1] | {"B": 3, "T": 7, "D": 5}])


def with_whole_bias(dtype="bfloat16", bias="bias[B,H,T,S]"):
    lines = [POSITIONS, f"s = np.where(i + 40 >= j, {PRODUCT} / 4 + bias, -np.inf)", SOFTMAX, "y = w @ v"]
    return passes_of(attention(lines, f"{HEADS} {bias}", dtype=dtype)).backward


def test_the_gradient_of_a_bias_that_nothing_shares_is_the_only_matrix_in_memory():
    assert stored_shapes(with_whole_bias()) == ["B H T"]


@pytest.mark.device
@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "of_bias"), [("bfloat16", ""), ("float16", ":float32"), ("float32", "")])
def test_a_bias_that_nothing_shares_gets_its_gradient(dtype, of_bias):
    assert_agrees(with_whole_bias(dtype, f"bias[B,H,T,S]{of_bias}"), [*RAGGED, RAGGED[1] | {"T": 7, "D": 5}])


@pytest.mark.device
@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_each_tiling_that_the_tuner_may_pick(dtype, tmp_path):
    device = local_device()
    passes = passes_of(
        masked("(i >= j) & (d[:, None, None] > -2)", "d[B,S]:int32", dtype=dtype, B=1, H=1, T=150, S=270)
    )
    for task in (passes.forward, passes.backward):
        planner = Planner(task, device)
        *before, last = planner.first().shapes["main"].steps
        steps = [step for step in options(planner, last, task.shapes["main"]) if not step.config.moves]
        by_shape = {(step.config.warps, step.config.fragments): step for step in steps}
        by_shape |= {step.config.columns: step for step in steps}
        assert_all_right(planner, [Schedule(steps=(*before, step)) for step in by_shape.values()], device, tmp_path)


@pytest.mark.device
def test_one_query_over_a_long_cache_is_split_across_blocks():
    lines = [GROUPED[1].replace("T, D", "1, D"), SOFTMAX, GROUPED[-1].replace("T, D", "D")]
    task = attention(lines, "q[B,H*G,D] k[B,H,S,D] v[B,H,S,D]", "y[B,H*G,D]", "float16", B=1, S=32768)
    (step,) = Planner(task, DEVICE).first().shapes["main"].steps
    assert step.config.rows == 16 and step.config.grid >= DEVICE.multiprocessors
    assert_agrees(task, [{"B": 1, "H": 2, "G": 4, "S": 1500, "D": 32}])


@pytest.mark.device
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("inputs", "lines"),
    [
        (
            HEADS,
            [
                "s = q / 2 @ (0.5 * k).swapaxes(2, 3)",
                "e = np.exp(s - s.max(-1, keepdims=True))",
                "y = e @ v / e.sum(-1)[..., None]",
            ],
        ),
        (HEADS, [f"s = {PRODUCT} / 4", SOFTMAX, "y = np.exp(s - (peak + np.log(total))) @ v"]),
        (HEADS, [f"s = ({PRODUCT}) ** 2 + 1", "y = s / s.sum(-1, keepdims=True) @ v"]),
        (HEADS, [POSITIONS, f"s = np.where(i > j, {PRODUCT} / 4, -3e38)", SOFTMAX, "y = w @ v"]),
        (f"{HEADS} m[B,H,T,S]:bool", [f"s = {PRODUCT} / 4", SOFTMAX, "y = w * m / 0.5 @ v"]),
        ("q[B,H,T,D] k[B,H,D,S] v[B,H,D,S]", ["s = q @ k / 4", SOFTMAX, "y = w @ v.swapaxes(2, 3)"]),
        (
            "q[B,T,H,D] k[B,S,D] v[B,S,D]",
            ["s = np.einsum('bthd,bsd->bhts', q, k) / 4", SOFTMAX, "y = np.einsum('bhts,bsd->bhtd', w, v)"],
        ),
        ("q[T,D] k[S,D] v[S,D] x[B,H]", ["s = q @ k.T / 4", SOFTMAX, "y = x[..., None, None] * (w @ v)"]),
        (
            f"{HEADS} sinks[H]",
            [
                f"s, sink = {PRODUCT} / 4, sinks[:, None, None]",
                "peak = np.maximum(s.max(-1, keepdims=True), sink)",
                "e = np.exp(s - peak)",
                "y = e / (e.sum(-1, keepdims=True) + np.exp(sink - peak)) @ v",
            ],
        ),
    ],
    ids=[
        "divided last",
        "log-sum-exp",
        "no exp",
        "finite mask",
        "dropout",
        "transposed",
        "one key head",
        "one head",
        "sinks",
    ],
)
def test_other_ways_to_write_it(inputs, lines):
    passes = passes_of(attention(lines, inputs, T=256, S=256))
    assert not any(
        {"T", "S"} <= set(x.split()) for task in (passes.forward, passes.backward) for x in stored_shapes(task)
    )
    assert_agrees(passes.forward, RAGGED)
    assert_agrees(passes.backward, RAGGED)


@pytest.mark.parametrize(
    ("arch", "dtype", "width"),
    [
        ("sm_90a", "bfloat16", 128),
        *(slow(arch, "bfloat16", width) for arch in ("sm_80", "sm_86") for width in (64, 128, 256)),
        *(slow(*each) for each in [("sm_90a", "float16", 64), ("sm_75", "float16", 64), ("sm_90a", "float32", 64)]),
    ],
)
def test_the_first_plans_do_not_spill(arch, dtype, width, tmp_path):
    passes = passes_of(attention(GROUPED, *GROUPED_HEADS, dtype, B=8, T=4096, S=4096, D=width))
    for task in (passes.forward, passes.backward):
        main = Source.of(text_of(task, emulated(arch))).write(folder := tmp_path / task.name)
        command = [find_nvcc().path, "-std=c++17", gencode(arch), "-Xptxas=--warn-on-spills", "-cubin", "-I", folder]
        done = subprocess.run([*command, "-o", folder / "out", main], capture_output=True, text=True, check=False)
        assert (done.returncode, done.stdout + done.stderr) == (0, "")
