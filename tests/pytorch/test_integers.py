"""What `init --from` reads of a module's integers: their ranges, their ignored value, and how they overflow."""

import numpy as np
import pytest

from kforge.codegen import Planner
from kforge.compiler.frontend.passes import split_pair
from kforge_toolchain.check.observe import evaluate
from kforge_toolchain.device import emulated
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import load_task

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

POSITIONS = "torch.arange(x.shape[1])"
PICKED = "x.gather(1, {}[:, None])[:, 0]"


@pytest.mark.parametrize(
    ("expression", "given", "ends", "ignored"),
    [
        ("F.cross_entropy(x, n, ignore_index=255)", "int64", (0, 20), 255),
        ("F.cross_entropy(x, n.long() - 1, ignore_index=-1)", "uint8", (1, 21), 0),
        ("F.cross_entropy(x, n, weight=x[0].detach().exp())", "int64", (0, 20), -100),
        ("F.cross_entropy(F.embedding(n, x.T @ x), n)", "int64", (0, 20), None),
        ("x.T[n]", "int64", (-20, 20), None),
        ("F.embedding(n + 2, x.T)", "int32", (-2, 18), None),
        (PICKED.format("n.clamp(min=0)") + " * (n != -100)", "int64", (0, 20), -100),
        (f"(x * ({POSITIONS} < n[:, None])).sum(1)", "int64", (0, 21), None),
        (f"(x * ({POSITIONS} < n[:, None])).sum(1) / n.sign()", "int64:1..7", (1, 8), None),
        (f"x.masked_fill({POSITIONS} >= n[:, None], -torch.inf).softmax(1)", "int32", (1, 21), 0),
        (f"x * ({POSITIONS} == n[:, None])", "int64", (0, 20), None),
        ("x.masked_fill(n[:, None] == 0, 5)", "int64", (-1, 2), None),
        ("x * n[:, None]", "int8:-3..100", (-3, 101), None),
    ],
)
def test_a_range_is_derived_or_given(expression, given, ends, ignored, read_function):
    task, _ = read_function(expression, "x=8x20", f"n=8:{given}")
    tensor = task.inputs[1]
    assert (tuple(eval(end, dict(task.shapes["main"])) for end in tensor.range), tensor.ignore_index) == (ends, ignored)


@pytest.mark.parametrize(
    ("expression", "given", "words"),
    [
        ("x * n[:, None]", "n=8:int64", "does not show which values `n` may have.*--input n=8:int64:0..9"),
        (PICKED.format("n.clamp(0, 19)"), "n=8:int64", "does not show which values `n` may have"),
        ("x * n[:, None]", "n=8:uint8:0..256", "the least and the greatest value in uint8"),
        ("x * n[:, None]", "n=8:int64:5..4", "the least and the greatest"),
        ("x * n[:, None]", "n=8:float32:0..4", "only integers take a range"),
    ],
)
def test_a_range_is_never_guessed(expression, given, words, read_function):
    with pytest.raises(InputError, match=words):
        read_function(expression, "x=8x20", given)


@pytest.mark.parametrize("expression", ["(n - 3) * n / 2", "(-n + 1).to(torch.int8) * 1.0", "(n * n).cumsum(0) * 1.0"])
def test_narrow_integers_overflow_as_in_pytorch(expression, read_function):
    task, module = read_function(expression, "n=256:uint8:0..255")
    n = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(evaluate(task, task.shapes["main"], {"n": n}, np)["y"], module(torch.tensor(n)))
    assert task.dialect == "pytorch" or Planner(task, emulated()).first()


@pytest.mark.parametrize(
    ("expression", "given", "ends"),
    [
        ("x * (n != -100)", "int64", ("-101", "-99")),
        ("x * ((n > 2) | (n == 0))", "uint8", ("0", "3")),
        ("x * (n + 1 == 0)", "uint8", None),
        ("x * (n.to(torch.int8) == 0)", "int64", None),
        ("x * (n != 0)", "int64:0..9", None),
        ("x * (n == -1)", "uint8", None),
        ("x * ((m := n.clone(), m[:2].add_(100))[0] > 105)", "int64", None),
        ("x * (torch.arange(8)[:, None] < n + 1)", "int32", ("-2147483648", "7")),
        ("x * (n > torch.arange(8)[:, None])", "int64", ("0", "8")),
        ("x * (n >= torch.arange(8)[:, None])", "int32", ("-2147483648", "8")),
        ("x * (torch.arange(8)[:, None] < n) * (n < 20)", "int64", None),
        ("x * (torch.arange(8)[:, None] < n) / n.clamp(min=1)", "int64", None),
        ("x * (torch.arange(8)[:, None] == n)", "int64", None),
    ],
)
def test_an_argument_is_clamped_only_where_that_changes_nothing(expression, given, ends, read_function):
    assert read_function(expression, "x=8", f"n=8:{given}")[0].module.clamped.get("n") == ends


def test_an_argument_is_clamped_between_two_ends(read_function, tmp_path):
    read_function("x * (n != 0)", "x=8", "n=8:int64")
    path = tmp_path / "task.yaml"
    path.write_text(path.read_text().replace('{n: ["-1", 1]}', "{n: [1]}"))
    with pytest.raises(InputError, match="needs two ends"):
        load_task(path)


def test_a_loss_with_ignored_labels_reads_its_logits_once_in_each_half(read_function, tmp_path):
    task, _ = read_function("F.cross_entropy(x, n)", "x=4096x32000:bfloat16", "n=4096:int64", backward=True)
    split = split_pair(task, tmp_path)
    for each in (split.forward, split.backward):
        planner = Planner(each, emulated("sm_90a"))
        steps = [line for line in planner.changes(None, planner.first())[:-1] if "across rows" not in line]
        assert len(steps) == 1 and "each row" in steps[0]
