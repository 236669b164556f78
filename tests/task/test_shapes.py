import random

import pytest

from kforge_toolchain.task import Task, Tensor, fit_shape, is_valid
from kforge_toolchain.task.dims import FormulaError, evaluate
from kforge_toolchain.task.trial import trial_shape


def task_with(*constraints, axes=("A",), high="2", timed=None):
    return Task(
        name="t",
        dtype="float32",
        shapes={"main": timed or {"A": 256, "B": 64, "C": 4}},
        inputs=(Tensor(name="x", shape=axes, dtype="int8", range=("1", high)),),
        outputs=(Tensor(name="y", shape=(), dtype="float32"),),
        reference="y = x.sum()",
        constraints=constraints,
    )


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2 * A + -B // 2 - A % 4", 10),
        ("max(A, B) ** 2 + min(A, B, 1)", 50),
        ("1 <= B < A != 8", 1),
        ("A in (1, 7) and not B in [2] or A < 0", 0),
        ("B & (B - 1) == 0 and A not in {2}", 1),
    ],
)
def test_formulas(text, value):
    assert evaluate(text, {"A": 7, "B": 2}) == value


@pytest.mark.parametrize(
    "text", ["abs(A)", "A.real", "1.5", "'A'", "9 ** 9 ** 9", "2 ** -1", "A % 0", "Z", "-" * 99 + "1"]
)
def test_what_is_no_formula(text):
    with pytest.raises(FormulaError):
        evaluate(text, {"A": 7})


@pytest.mark.parametrize(
    ("task", "wanted", "fitted"),
    [
        (task_with(), (1, 2**26, 3), (1, 2**26, 3)),
        (task_with(), (0, 2**40, 3), (1, 2**31 - 1, 3)),
        (task_with("A % 8 == 0"), (1, 5, 3), (8, 5, 3)),
        (task_with("A % 128 == 0"), (2**26 + 70, 5, 3), (2**26 + 128, 5, 3)),
        (task_with("A % 8 == 0 and A <= 65535"), (2**26, 5, 3), (65528, 5, 3)),
        (task_with("(A + 44) % 100 == 0"), (1000, 5, 3), (956, 5, 3)),
        (task_with("A % 32 == 0", "A % 24 == 16"), (1000, 5, 3), (1024, 5, 3)),
        (task_with("B == 64"), (3, 1, 3), (3, 64, 3)),
        (task_with("B in (64, 96, 128)"), (3, 100, 3), (3, 96, 3)),
        (task_with("A == 4 * B"), (41, 10, 3), (40, 10, 3)),
        (task_with("A == 4 * B", "B % 8 == 0"), (1, 1, 1), (32, 8, 1)),
        (task_with("A == 4 * B", "A <= 1000"), (7, 2**26, 1), (1000, 250, 1)),
        (task_with("A == B * C"), (36, 7, 5), (35, 7, 5)),
        (task_with("A % C == 0"), (36, 7, 5), (35, 7, 5)),
        (task_with("C <= B <= A"), (9, 9, 10), (9, 9, 9)),
        (task_with("A & (A - 1) == 0"), (1000, 9, 9), (1024, 9, 9)),
        (task_with(axes=("A - 20", "B // 2")), (3, 1, 1), (21, 2, 1)),
        (task_with(high="B"), (3, 1, 1), (3, 2, 1)),
        (task_with(high="B"), (3, 999, 1), (3, 128, 1)),
    ],
)
def test_the_nearest_valid_shape(task, wanted, fitted):
    assert fit_shape(task, dict(zip("ABC", wanted, strict=True))) == dict(zip("ABC", fitted, strict=True))
    assert is_valid(task, dict(zip("ABC", fitted, strict=True)))
    assert is_valid(task, dict(zip("ABC", wanted, strict=True))) == (wanted == fitted)


def test_no_valid_shape():
    assert fit_shape(task_with("A < B", "B < A"), {"A": 1, "B": 1, "C": 1}) is None


def test_a_small_wish_stays_small_under_many_constraints():
    timed = {"A": 4096, "B": 128, "C": 32, "G": 8, "S": 2048, "T": 1024}
    task = task_with("A == B * C", "B in (64, 128)", "C % G == 0", "T <= S", "S % 16 == 0", timed=timed)
    rng = random.Random(0)
    for _ in range(20):
        sizes = fit_shape(task, {name: rng.randint(1, 9) for name in timed})
        assert is_valid(task, sizes)
        assert (sizes["B"], sizes["S"]) == (64, 16)
        assert sizes["A"] <= 256


def test_the_trial_shape_has_distinct_sizes():
    sizes = trial_shape(task_with("A % 64 == 0", "B % 64 == 0"))
    assert sizes == {"A": 128, "B": 64, "C": 5}
