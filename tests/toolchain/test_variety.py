"""Each kind of data shows its kind of fault, and right kernels pass on it. The kernels are written in NumPy.

Every test runs with the reference in NumPy, and on a GPU in CuPy too.
"""

import importlib
import math
import random

import numpy as np
import pytest

from kforge_toolchain.check import variety
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.check.observe import to_host
from kforge_toolchain.check.scalars import other_scalars
from kforge_toolchain.check.tiling import find_tiling
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import load_task
from kforge_toolchain.task.draw import Data
from simulated import misses
from support import write_task

SIZES = "{R: 41, C: 67}"
TWO = "{x: [R, C], w: [R, C]}"
LABELS = "{x: [R, C], labels: {shape: [R], dtype: int32, range: [0, C], ignore_index: -100}}"
INDICES = "{shape: [R, 4], dtype: int32}"
ROWS = np.arange(41)[:, None]


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def setting(request, tmp_path):
    def setting(reference, shape=SIZES, **fields):
        task = load_task(write_task(tmp_path, reference, shape=shape, **fields)).task
        return Setting(task, tmp_path, task.shapes["main"], importlib.import_module(request.param))

    return setting


def outputs_of(case, kernel):
    with np.errstate(all="ignore"):
        found = kernel(**{name: to_host(values) for name, values in case.inputs.items()})
        found = found if isinstance(found, tuple) else (found,)
        tensors = case.setting.task.outputs
        return {each.name: np.asarray(x).astype(each.dtype.numpy) for each, x in zip(tensors, found, strict=True)}


def failures(setting, kernel, seed=0):
    """The kinds of data on which it is wrong."""
    cases = variety.varied_cases(setting, random.Random(seed))
    return {case.data.name.split()[0] for case in cases if misses(case, outputs_of(case, kernel))}


def hidden(setting, kernel, value=math.nan):
    """The inputs whose NaN it hides."""
    floats = [each for each in setting.task.inputs if each.dtype.is_float]
    found = set()
    for case in variety.spoiled_cases(setting, random.Random(0), [each.name for each in floats], value):
        outputs = outputs_of(case, kernel)
        owing = (each for each in setting.task.outputs if each.name in case.must_show)
        if any(case.hides(each, setting.xp.asarray(outputs[each.name])) for each in owing):
            found.add(case.data.spoiled[0])
    return found


def test_only_opposite_shifts_show_a_maximum_that_starts_at_zero(setting):
    own = setting(
        "s = x @ w.T / 8\ntop = s.max(axis=1)\ny = top + np.log(np.exp(s - top[:, None]).sum(axis=1))",
        inputs=TWO,
        outputs="{y: [R]}",
    )

    def kernel(start):
        def run(x, w):
            s = x @ w.T / 8
            top = s.max(axis=1, initial=start)
            return top + np.log(np.exp(s - top[:, None]).sum(axis=1))

        return run

    assert not failures(own, kernel(-np.inf))
    assert failures(own, kernel(0)) == {"opposed"}


@pytest.mark.parametrize("shape", ["[R, 3, C]", "[R, 3 * C]"])
def test_the_parts_of_a_packed_input_are_opposed(setting, shape):
    own = setting(
        "p = x.reshape(R, 3, C)\ny = (p[:, 0] * p[:, 1]).sum(axis=1)", inputs=f"{{x: {shape}}}", outputs="{y: [R]}"
    )
    (case,) = (each for each in variety.varied_cases(own, random.Random(0)) if each.data.parted)
    assert to_host(case.inputs["x"]).reshape(41, 3, 67).mean(axis=(0, 2)) == pytest.approx([16, -16, 16], abs=1)


def test_inputs_that_do_not_change_alone_meet_every_other_kind_of_data(setting):
    made = setting("y = x * w", inputs=TWO)
    alone, at_once = ([x.data for x in variety.varied_cases(made, random.Random(0), alone=y)] for y in (True, False))
    assert [each.redrawn for each in at_once[:2]] == [(), ("x", "w")]
    assert at_once[2:] == alone[3:] != []


def test_any_two_of_many_inputs_are_opposed(setting):
    names = "abcde"
    own = setting("y = a + b + c + d + e", inputs=f"{{{', '.join(f'{name}: [R, C]' for name in names)}}}")
    sides = [case.data.negated for case in variety.varied_cases(own, random.Random(0), both_ways=False)]
    assert sum(map(bool, sides)) == 3
    assert all(any((a in side) != (b in side) for side in sides) for a in names for b in names if a != b)


def test_exact_zeros_tell_one_comparison_from_another(setting):
    own = setting("y = w * (x > 0)", inputs=TWO)
    assert not failures(own, lambda x, w: np.where(x > 0, w, 0))
    assert failures(own, lambda x, w: np.where(x >= 0, w, 0)) == {"tied"}


def first_four(x):
    return np.argsort(-x, axis=1, kind="stable")[:, :4]


def last_four(x):
    return np.argsort(x, axis=1, kind="stable")[:, ::-1][:, :4]


def repeating_four(x):
    """Gives the first of equal values each time."""
    return (x[:, None, :] == x[ROWS, first_four(x)][:, :, None]).argmax(axis=2)


def gathering(pick):
    return lambda x, w: (w[ROWS, pick(x)], pick(x))


@pytest.mark.parametrize(
    ("picked", "dialect", "ordered"),
    [
        ("np.argsort(-x, axis=1, kind='stable')[:, :4]", "numpy", True),
        ("np.argsort(-x, axis=1)[:, :4]", "numpy", False),
        ("x.argsort(1)[:, ::-1][:, :4]", "numpy", False),
        ("torch.topk(x, 4).indices", "pytorch", False),
        ("torch.sort(x, dim=1, descending=True, stable=True).indices[:, :4]", "pytorch", True),
    ],
)
def test_indices_must_match_at_a_tie_only_for_a_stable_sort(setting, picked, dialect, ordered):
    if dialect == "pytorch":
        pytest.importorskip("torch")
    taken = "np.take_along_axis(w, at, 1)" if dialect == "numpy" else "w.gather(1, at)"
    fields = {"inputs": TWO, "outputs": f"{{y: [R, 4], at: {INDICES}}}", "constraints": "[C >= 4]", "dialect": dialect}
    own = setting(f"at = {picked}\ny = {taken}", **fields)
    assert not failures(own, gathering(first_four))
    assert failures(own, gathering(last_four)) == ({"tied", "sparse"} if ordered else set())
    assert "tied" in failures(own, gathering(repeating_four))


def test_a_gradient_may_go_to_any_one_of_tied_maxima_and_not_to_all(setting):
    own = setting("y = w[:, :1] * (np.arange(C) == x.argmax(axis=1)[:, None])", inputs=TWO)

    def middle(x, w):
        tops = x == x.max(axis=1, keepdims=True)
        return w[:, :1] * (tops & (tops.cumsum(axis=1) == (tops.sum(axis=1, keepdims=True) + 1) // 2))

    assert not failures(own, middle)
    assert "tied" in failures(own, lambda x, w: w[:, :1] * (x == x.max(axis=1, keepdims=True)))


def test_a_sum_of_equal_terms_may_be_taken_one_by_one(setting):
    own = setting("y = np.exp(x / 3 + 0.1).sum(axis=1)", "{R: 20, C: 5001}", outputs="{y: [R]}")
    assert not failures(own, lambda x: np.cumsum(np.exp(x / 3 + np.float32(0.1)), axis=1)[:, -1]) & {"tied", "sparse"}


@pytest.mark.parametrize(("part", "shown_by"), [(np.s_[: 1 << 16], "rising"), (np.s_[::2], "sparse")])
def test_a_mean_of_half_of_the_data_is_found(setting, part, shown_by):
    own = setting("y = (x * x).mean()", f"{{N: {1 << 17}}}", inputs="{x: [N]}", outputs="{y: []}", dtype="bfloat16")
    assert not failures(own, lambda x: (x.astype(np.float32) ** 2).mean())
    found = failures(own, lambda x: (x[part].astype(np.float32) ** 2).mean())
    assert shown_by in found
    assert "usual" not in found


def test_repeated_blocks_differ_from_region_to_region(setting):
    own = setting("y = (x * x).mean()", "{R: 2000, C: 16}", outputs="{y: []}", dtype="bfloat16")
    tiling = find_tiling(own.task, own.folder, own.sizes, "R", 1600)
    case = variety.rising_case(Setting(own.task, own.folder, own.sizes, own.xp, tiling), random.Random(0))
    whole = np.empty((2000, 16), np.float32)
    for _, part, values in tiling.pieces(own.task.inputs[0], whole, to_host(case.inputs["x"])):
        part[...] = values
    assert not misses(case, {"y": np.asarray((whole**2).mean())})
    assert misses(case, {"y": np.asarray((whole[:1000] ** 2).mean())})


def test_the_ignored_label_is_drawn_for_some_rows_and_for_all(setting):
    own = setting(
        "keep = labels != -100\ny = np.where(keep, x[np.arange(R), labels * keep], 0).sum() / max(int(keep.sum()), 1)",
        inputs=LABELS,
        outputs="{y: []}",
    )

    def kernel(least):
        return lambda x, labels: (
            (x[ROWS[:, 0], labels % 67] * (labels >= 0)).sum() / np.fmax((labels >= 0).sum(), least)
        )

    assert not failures(own, kernel(1))
    assert failures(own, kernel(0)) == {"all"}
    assert failures(own, lambda x, labels: x[ROWS[:, 0], labels % 67].mean()) == {"half", "all"}


@pytest.mark.parametrize("seed", range(3))
def test_other_scalars_are_sensible(setting, seed):
    scalars = "{beta: 0.999, eps: 1e-8, step: 1, decay: 0, drop: 0, low: -2.5, cap: 50, k: {value: 2, fixed: true}}"
    reference = "y = k * np.maximum(x, low) / (1 - beta**step) / (1 - drop) + decay * np.tanh(x / cap) + eps"
    found, again = other_scalars(setting(reference, scalars=scalars), random.Random(seed))
    assert again == {"decay": 3}  # a 1 would hide a factor that is left out
    assert 0.5 < found["beta"] < 0.99
    assert 0.01 < found["eps"] < 0.5
    assert 0 < found["drop"] < 1
    assert found["low"] < -2.5
    assert (found["step"] in (2, 3), found["decay"], found["cap"] in range(9, 50)) == (True, 1, True)
    assert "k" not in found


def test_a_value_that_wipes_a_term_out_is_tried_apart(setting):
    own = setting("y = w + (1 - dampening) * (x + decay * w)", inputs=TWO, scalars="{dampening: 0, decay: 0}")
    assert other_scalars(own, random.Random(0)) == [{"decay": 1}, {"dampening": 1}, {"decay": 3, "dampening": 3}]


def test_the_ends_of_a_clamp_do_not_cross_and_a_size_is_left_alone(setting):
    fields = {"scalars": "{low: 0, high: 0.5, k: 4}", "outputs": "{y: [R, 4]}", "constraints": "[C >= 5]"}
    sets = other_scalars(setting("y = np.clip(x[:, : int(k)], low, high)", **fields), random.Random(0))
    assert set().union(*sets) == {"low", "high"}
    assert all(found.get("low", 0) < found.get("high", 0.5) for found in sets)


@pytest.mark.parametrize(
    ("reference", "dialect"), [("y = np.maximum(x * w + 1, 0)", "numpy"), ("y = F.relu(x * w + 1)", "pytorch")]
)
def test_a_nan_that_reaches_an_output_must_show(setting, reference, dialect):
    if dialect == "pytorch":
        pytest.importorskip("torch")
    own = setting(reference, inputs=TWO, dialect=dialect)
    assert not hidden(own, lambda x, w: np.maximum(x * w + 1, 0))
    assert hidden(own, lambda x, w: np.fmax(x * w + 1, 0)) == {"x", "w"}
    assert hidden(own, lambda x, w: np.maximum(x * np.nan_to_num(w) + 1, 0)) == {"w"}


def test_a_nan_is_followed_through_scalars_and_quotients(setting):
    own = setting("y = np.minimum(a * (1 / (2 + x * x)) / (1 - a), 0.3)", scalars="{a: 0.5}")
    assert hidden(own, lambda x: np.fmin(1 / (2 + x * x), 0.3)) == {"x"}


def test_an_infinity_must_show_too_but_not_a_nan_that_a_formula_makes_of_it(setting):
    assert hidden(setting("y = 2 * x"), lambda x: np.clip(2 * x, -3e38, 3e38), math.inf) == {"x"}
    assert not hidden(setting("y = np.exp(x) / (1 + np.exp(x))"), lambda x: 1 / (1 + np.exp(-x)), math.inf)


@pytest.mark.parametrize(
    "reference",
    [
        "y = x * (w > 9)",
        "y = x.copy()\ny *= w > 9",
        "y = (np.maximum(w - 9, 0) @ x.T) @ w",
        "y = np.einsum('rc,kc,kd->rd', 0.0 * w, x, w)",
    ],
)
def test_a_nan_behind_a_zero_factor_may_be_dropped(setting, reference):
    case = Case(setting(reference, inputs=TWO), Data(0, spoiled=("x", math.nan)))
    assert case.hides(case.setting.task.outputs[0], case.setting.xp.zeros((41, 67)))
    assert not case.must_show
    assert Case(
        setting(reference.replace("9", "-9").replace("0.0", "1.0").replace("- -", "+ "), inputs=TWO), case.data
    ).must_show


@pytest.mark.parametrize(
    ("reference", "owed"),
    [
        ("y = np.sqrt(x)", True),
        ("y = np.sqrt(x * x / 3 * 3 - x * x) + np.sqrt(-1e-17 * x * x)", False),
        ("s = np.where(x > 9, x, -np.inf)\ny = np.exp(s - s.max(axis=1, keepdims=True))", False),
        ("e = np.exp(x) * (x > 9)\ny = e / e.sum(axis=1, keepdims=True)", False),
    ],
)
def test_a_nan_from_finite_data_must_show_unless_a_mask_or_rounding_made_it(setting, reference, owed):
    assert bool(Case(setting(reference), Data(0)).must_show) == owed


@pytest.mark.parametrize(
    ("module", "failed"), [({}, set()), ({"module": "{name: Top, arguments: [x], results: [y]}"}, {"tied"})]
)
def test_only_a_module_s_argmax_must_be_the_first_of_its_ties(setting, module, failed):
    own = setting("y = x.argmax(axis=1)", outputs="{y: {shape: [R], dtype: int64}}", **module)
    assert not failures(own, lambda x: x.argmax(axis=1))
    assert failures(own, lambda x: x.shape[1] - 1 - x[:, ::-1].argmax(axis=1)) - {"sparse"} == failed


def test_huge_scores_beside_their_saved_maximum_fail_no_right_kernel_and_excuse_no_other(setting):
    def recomputing(scores):
        peak = f"{{shape: [R], dtype: float32, from: '({scores}).max(axis=1)'}}"
        reference = f"y = np.exp({scores} - peak[:, None]) @ x\nm = x.max(axis=1)"
        fields = {"inputs": f"{{x: [R, C], w: [R, C], peak: {peak}}}", "outputs": "{y: [R, C], m: [R]}"}
        return setting(reference, dtype="bfloat16", **fields)

    def kernel(operands, scores_in=np.float32, least=-np.inf):
        def run(x, w, peak):
            left, right = (each.astype(x.dtype).astype(np.float32) for each in operands(x, w))
            weights = np.exp((left @ right.T).astype(scores_in) - peak[:, None])
            return weights @ x.astype(np.float32), np.maximum(x.max(axis=1), least)

        return run

    of_inputs, of_products = recomputing("x @ w.T"), recomputing("(x * w) @ (x * w).T")
    assert not failures(of_inputs, kernel(lambda x, w: (x, w)))
    assert "large" in failures(of_inputs, kernel(lambda x, w: (x, w), scores_in=np.float16))
    assert not failures(of_products, kernel(lambda x, w: (x * w, x * w)))
    assert "large" in failures(of_products, kernel(lambda x, w: (x * w, x * w), least=0))


def test_a_mask_from_a_file_is_met_with_its_fills_and_with_other_values(setting, tmp_path):
    hides = np.arange(67) > ROWS
    np.save(tmp_path / "m.npy", np.where(hides, -np.inf, 0))
    own = setting("y = np.exp(np.tanh(x) + m)", inputs="{x: [R, C], m: {shape: [R, C], file: m.npy}}")
    assert not failures(own, lambda x, m: np.exp(np.tanh(x) + m))
    assert failures(own, lambda x, m: np.exp(np.tanh(x) + np.maximum(m, -9))) >= {"usual"}
    assert failures(own, lambda x, m: np.exp(np.tanh(x) + m) * ~hides) >= {"usual", "shifted"}
    assert [np.isinf(to_host(x.inputs["m"])).any() for x in variety.usual_cases(own, random.Random(0))] == [False, True]


def test_a_stray_infinity_in_a_file_is_named(setting, tmp_path):
    np.save(tmp_path / "w.npy", np.where(np.arange(67) == 3, -np.inf, 1))
    own = setting("y = x * w / (x * w).sum(axis=1, keepdims=True)", inputs="{x: [R, C], w: {shape: [C], file: w.npy}}")
    with pytest.raises(InputError, match="gives NaN where the file of `w` has -inf"):
        next(variety.varied_cases(own, random.Random(0)))
