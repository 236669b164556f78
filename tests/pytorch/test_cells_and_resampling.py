"""Reading one of these holds its NumPy, and its derived gradient, against PyTorch."""

import numpy as np
import pytest

from ir.evaluate import assert_same_as_numpy
from kforge.codegen import Planner
from kforge_toolchain.check.observe import evaluate
from kforge_toolchain.device import emulated

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

IMAGE, STATE = ["x=2x8x4x6"], ["x=3x4", "h=3x6"]
CASES = {
    "rnn": ("m.a(x, h) + m.b(x)", STATE, "a=nn.RNNCell(4, 6), b=nn.RNNCell(4, 6, False, 'relu')"),
    "gru": ("m.a(x, h)", STATE, "a=nn.GRUCell(4, 6)"),
    "lstm": ("m.a(x, (h, h.sin()))", STATE, "a=nn.LSTMCell(4, 6)"),
    "shuffles": ("F.interpolate(F.pixel_shuffle(x, 2), scale_factor=3), F.pixel_unshuffle(x, 2)", IMAGE, ""),
    "bilinear": ("F.interpolate(x, scale_factor=2, mode='bilinear')", IMAGE, ""),
    "corners": ("F.interpolate(x, (7, 3), mode='bilinear', align_corners=True)", IMAGE, ""),
    "patches": ("F.unfold(x, (2, 3), (2, 1), 1, (1, 2))", IMAGE, ""),
    "weight norm": ("m.a(x)", STATE[:1], "a=nn.utils.parametrizations.weight_norm(nn.Linear(4, 6))"),
    "one hot": ("x * F.one_hot(n, 4)", ["x=3x4", "n=3:int64"], ""),
}


@pytest.mark.parametrize(
    "case", [x if x in ("gru", "bilinear", "one hot") else pytest.param(x, marks=pytest.mark.exhaustive) for x in CASES]
)
@pytest.mark.parametrize("backward", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_it_is_read_as_numpy_and_planned(read_function, case, backward):
    expression, inputs, parts = CASES[case]
    task, _ = read_function(f"({expression})", *inputs, parts=parts, backward=backward)
    assert task.dialect == "numpy"
    assert Planner(task, emulated()).first()
    assert_same_as_numpy(task, task.shapes["main"])


@pytest.mark.parametrize("options", ["size=7", "scale_factor=41", "scale_factor=1.5, mode='linear'"])
def test_a_resampling_that_hangs_on_a_rounding_stays_in_pytorch(read_function, options):
    assert read_function(f"F.interpolate(x, {options})", "x=2x3x4")[0].dialect == "pytorch"


def test_what_is_not_finite_becomes_a_number_of_its_own_type(read_function):
    task, module = read_function("x.nan_to_num(1.0, 2.0)", "x=4:float16")
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 65504]).half()
    np.testing.assert_array_equal(evaluate(task, task.shapes["main"], {"x": x.double().numpy()}, np)["y"], module(x))


@pytest.mark.exhaustive
def test_parameters_whose_sum_of_sizes_is_split_keep_their_sizes(read_function):
    expression = "F.linear(x, m.w, torch.cat([m.a, m.b, m.c])).reshape(x.shape[0], -1, 2, 4).permute(1, 0, 2, 3)[0] * 2"
    parts = "w=nn.Parameter(torch.randn(24, 8)), " + ", ".join(f"{x}=nn.Parameter(torch.randn(8))" for x in "abc")
    task, _ = read_function(expression, "x=5x8", parts=parts, backward=True)
    assert (task.dialect, task.dynamic) == ("numpy", ("B",))
