"""What `init --from` finds of a module besides its values."""

import numpy as np
import pytest

from kforge_toolchain.check.observe import evaluate
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import is_valid, load_task, review_task
from kforge_toolchain.task.files import read_stored

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

PARTS = "drop=nn.Dropout(), off=nn.Dropout(0.0), norm=nn.BatchNorm1d(8), fc=nn.Linear(8, 8)"
BESIDE = """
def counting(m, x):
    m.steps += 1
    return x * min(1, 1000 / m.steps)


def hooked(x):
    h = x * 2
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-1e4, 1e4))
    return h


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 1)
    backward = staticmethod(lambda _, dy: dy.clamp(-1e4, 1e4))
"""


@pytest.mark.parametrize(
    ("expression", "mode", "modes"),
    [
        ("m.drop(m.off(m.norm(m.fc(x))))", ".eval()", {"drop": "eval", "norm": "eval"}),
        ("m.off(m.fc(x))", "", {}),
        ("(x * 2, x * 3)[m.training]", "", {"": "train"}),
        ("x * (2 if m.training and random.random() < 1e-9 else 1)", ".eval()", {"": "eval"}),
    ],
)
def test_the_submodules_whose_mode_matters_are_named(expression, mode, modes, read_function):
    assert read_function(expression, "x=4x8", parts=PARTS, mode=mode)[0].module.modes == modes


@pytest.mark.parametrize(
    ("expression", "results", "updated", "aliases"),
    [
        ("r.add_(x) * 2", ("y1",), {"r": "y2"}, {}),
        ("(r.add_(x), x.relu_() + 1)", ("y1", "y2"), {"r": "y1", "x": "y3"}, {}),
        ("r[:, :2].zero_().sum() + x", ("y1",), {"r": "y2"}, {}),
        ("(h := x + r, h, r)", ("y1", "y2", "y3"), {}, {"y2": "y1", "y3": "r"}),
    ],
)
def test_updated_arguments_are_outputs(expression, results, updated, aliases, read_function):
    task, module = read_function(expression, "x=4x8", "r=4x8", backward=True)
    key, given = task.module, {name: torch.randn(4, 8, dtype=torch.float64) for name in "xr"}
    assert (key.results, key.updated, key.aliases, key.obstacle) == (results, updated, aliases, None)
    found = evaluate(task, task.shapes["main"], {name: x.numpy().copy() for name, x in given.items()}, np)
    module(*given.values())
    for name, output in updated.items():
        np.testing.assert_allclose(found[output], given[name])


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("counting(m, x)", "changes `steps` at each call"),
        ("x.contiguous().add_(1) * 2", "overwrites `x` or a copy of it"),
        ("(x + 1, x.t())", "a view of `x`"),
        ("(h := x + 1, h[:, 0])", "share memory"),
    ],
)
def test_what_no_drop_in_can_do_is_named(expression, words, read_function):
    assert words in read_function(expression, "x=4x8", parts="steps=0", beside=BESIDE)[0].module.obstacle


def test_results_that_only_lie_side_by_side_are_no_obstacle(read_function):
    assert read_function("(x + 1).chunk(2, -1)", "x=4x8")[0].module.obstacle is None


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("Clipped.apply(x)", "the autograd.Function `Clipped` may change"),
        ("hooked(x)", "a gradient hook may change"),
        ("x + torch.no_grad()(F.relu)(x - 1e4)", "torch.no_grad may change"),
        ("(h := x * 2, torch.no_grad()(h[:, :2].clamp_)(max=1e4))[0]", "torch.no_grad may change"),
        ("x * (random.random() < 2)", "draws random numbers from `random`"),
        ("x.float().add_(1) * 2", "overwrites `x` through a cast"),
        ("x.t_() * 2", "changes the axes of `x` in place"),
        ("x.to(torch.float8_e4m3fn).float() * 2", "rounds to float8_e4m3fn"),
        ("x.half().view(torch.bfloat16) * 2", "takes a tensor's bits for another type"),
        ("x.half().float().sort(0).values", "rounds values to float16 and back"),
    ],
)
def test_what_no_trial_would_show_is_refused(expression, words, read_function):
    with pytest.raises(InputError, match=words):
        read_function(expression, "x=4x8", backward=True, beside=BESIDE)


def test_a_mask_may_be_made_without_gradients(read_function):
    task, _ = read_function("x * torch.no_grad()(lambda: x.abs() > 0.5)()", "x=4x8", backward=True)
    assert task.dialect == "numpy"


def test_a_size_that_a_number_may_come_from_cannot_be_edited(read_function, tmp_path):
    task, _ = read_function("m.fc(x) * 24**-0.5", "x=4x24", parts="fc=nn.Linear(24, 6)")
    assert task.module.fixed == {"I": 24, "O": 6}
    path = tmp_path / "task.yaml"
    path.write_text(path.read_text().replace("B: 4", "B: 400"))
    assert load_task(path).task.shapes["main"]["B"] == 400
    path.write_text(path.read_text().replace("I: 24", "I: 256", 1))
    with pytest.raises(InputError, match="may have worked out from I = 24"):
        load_task(path)


@pytest.mark.parametrize(
    ("expression", "other"),
    [
        ("x * 2 if x.shape[0] % 2 else x * 3", {"B": 6}),
        ("x * 2 if x.shape[0] != x.shape[1] else x.T * 1", {"B": 8}),
        ("x.squeeze()[..., :-1] * 2", {"B": 1}),
        ("x * 2 if x.shape[0] < 2**24 else x * 3", {"B": 2**24}),
    ],
)
def test_sizes_at_which_the_module_branches_are_ruled_out(expression, other, read_function):
    task, _ = read_function(expression, "x=5x8")
    assert is_valid(task, task.shapes["main"] | {"B": 7}) and not is_valid(task, task.shapes["main"] | other)


@pytest.mark.parametrize("expression", ["x.softmax(1 if x.ndim == 4 else -1)", "x.squeeze(0) * 2"])
def test_leading_axes_are_no_batch_where_some_rank_or_size_differs(expression, read_function):
    assert read_function(expression, "x=4x8")[0].module.batch is None


@pytest.mark.parametrize(
    "expression",
    [
        "torch.cat([x[:, :16], 2 * x[:, 16:]], 1)",
        "x * 2 if x.shape[1] > 16 else x * 3",
        "x * (torch.arange(x.shape[1]) < 16).reshape(-1, *[1] * (x.ndim - 2))",
    ],
)
def test_leading_axes_are_no_batch_where_only_late_positions_differ(expression, read_function):
    task, module = read_function(expression, "x=2x20x8")
    assert task.module.batch is None
    x = torch.randn(2, 20, 8, dtype=torch.float64)
    np.testing.assert_allclose(evaluate(task, task.shapes["main"], {"x": x.numpy()}, np)["y"], module(x))


def test_a_write_at_indices_rounds_nothing(read_function):
    one_hot = "x * torch.zeros(x.shape, dtype=torch.half).scatter_(1, i, 1.0)"
    assert read_function(one_hot, "x=4x8", "i=4x1:int64")[0].dialect == "pytorch"


@pytest.mark.parametrize(("fill", "dtype"), [("torch.finfo().min", "bfloat16"), ("-1e9", "float16")])
def test_a_fill_that_16_bits_cannot_hold_is_infinite(fill, dtype, read_function, tmp_path):
    parts = f"mask=torch.full((8, 8), {fill}).triu(1)"
    task, _ = read_function("(x + m.mask).softmax(-1)", f"x=4x8x8:{dtype}", parts=parts)
    assert set(read_stored(tmp_path, task.inputs[1]).values.astype(float).flat) == {0, -np.inf}


@pytest.mark.parametrize("fill", ["-torch.inf", "torch.finfo().min"])
def test_a_fill_may_reach_the_output(fill, read_function, tmp_path):
    parts = f"fc=nn.Linear(8, 4), ban=torch.tensor([0, {fill}, 0, 0])"
    assert read_function("m.fc(x) + m.ban", "x=4x8", parts=parts, backward=True)[0].dialect == "numpy"
    assert review_task(load_task(tmp_path / "task.yaml")) == []


def test_a_cast_of_a_mask_rounds_nothing(read_function):
    assert read_function("(x * k.half()).sort().values", "x=4x8", "k=4x8:bool")[0].dialect == "pytorch"


@pytest.mark.parametrize(
    "rounded",
    [
        *(f"x.{cast}" for cast in ("half().float()", "bfloat16().float()", "bfloat16()", "half().t().float().t()")),
        "torch.empty_like(x, dtype=torch.bfloat16).copy_(x).float()",
        "torch.zeros_like(x, dtype=torch.half).add_(x)",
        "(b := torch.zeros(x.shape, dtype=torch.half), b.chunk(2, 1)[1].copy_(x.chunk(2, 1)[1]))[0]",
        "torch.empty_like(x).copy_(x.bfloat16())",
        "x.half().clone().float()",
        "torch.cat([x[:, :4].half(), x[:, 4:]], 1)",
    ],
)
def test_a_cast_or_a_write_that_is_there_to_round_rounds(rounded, read_function):
    task, module = read_function(f"x - {rounded}", "x=4x8")
    x = 1e5 * torch.randn(4, 8) ** 3
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(evaluate(task, task.shapes["main"], {"x": x.numpy()}, np)["y"], module(x))


@pytest.mark.parametrize("length", [12, 16])
def test_a_mask_that_is_cut_to_the_length_leaves_every_length_up_to_its_own(length, read_function):
    expression = "(x @ x.mT).masked_fill(m.mask[:, : x.shape[1], : x.shape[1]] == 0, -9.0)"
    task, _ = read_function(expression, f"x=3x{length}x8", parts="mask=torch.ones(1, 16, 16).tril()")
    assert task.constraints == ("T <= 16",) and "T" in task.dynamic


@pytest.mark.parametrize(
    "question",
    [
        "cut.is_contiguous()",
        "cut.contiguous() is cut",
        pytest.param("cut.flatten()._is_view()", marks=pytest.mark.exhaustive),
    ],
)
def test_a_module_that_asks_for_the_layout_of_a_cut_mask_gets_the_real_one(question, read_function):
    expression = f"(cut := m.mask[: x.shape[1], : x.shape[1]]) @ x * (1 + ({question}))"
    task, module = read_function(expression, "x=3x16x8", parts="mask=torch.ones(16, 16).tril()")
    given = {"x": torch.randn(3, 16, 8).numpy(), "mask": module.mask.numpy()}
    found = evaluate(task, task.shapes["main"], given, np)["y"]
    np.testing.assert_allclose(found, module(torch.tensor(given["x"])), atol=1e-5)


def test_a_mask_that_is_cut_may_also_be_viewed_flat(read_function):
    expression = "(x @ x.mT) * m.mask[: x.shape[1], : x.shape[1]] + m.mask.view(-1).sum()"
    assert read_function(expression, "x=3x16x8", parts="mask=torch.ones(16, 16).tril()")[0].dialect == "numpy"


def test_frequencies_stay_float32_beside_a_16_bit_argument(read_function):
    angles = "torch.outer(torch.arange(x.shape[0]).float(), m.frequencies)"
    parts = "frequencies=0.1 ** torch.linspace(0, 4, 8), gain=torch.rand(8)"
    task, _ = read_function(f"x * m.gain * {angles}.cos().to(x.dtype)", "x=4096x8:bfloat16", parts=parts)
    assert {each.name: each.dtype for each in task.tensors if each.dtype != "bfloat16"} == {"frequencies": "float32"}


def test_a_number_is_rounded_to_the_type_that_it_is_compared_with(read_function):
    tests = [f"(x {sign} {number})" for sign in ("<", "<=", ">", ">=", "==") for number in (0.1, 0.7)]
    task, module = read_function(f"torch.cat([each * 1.0 for each in ({', '.join(tests)})])", "x=4:bfloat16")
    x = torch.tensor([0.1, 0.7, 0.0996, 0.703]).bfloat16()
    np.testing.assert_array_equal(evaluate(task, task.shapes["main"], {"x": x.double().numpy()}, np)["y"], module(x))


def test_a_mask_of_floats_that_is_compared_with_zero_is_not_called_ignored(read_function, tmp_path):
    beside = "class Masks(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
    beside += "        self.register_buffer('tri', torch.ones(8, 8).tril())\n"
    read_function("x.masked_fill(m.masks.tri == 0, -3.0)", "x=4x8x8", parts="masks=Masks()", beside=beside)
    assert review_task(load_task(tmp_path / "task.yaml")) == []
