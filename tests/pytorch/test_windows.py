"""Convolutions, pools and norms over channels as `init` reads them. It holds both passes against PyTorch's itself."""

import random

import numpy as np
import pytest

from kforge.codegen import Planner
from kforge.compiler.frontend.passes import split_pair
from kforge_toolchain.check.observe import evaluate
from kforge_toolchain.check.shapes import small_shapes
from kforge_toolchain.device import emulated
from kforge_toolchain.task.draw import Data, draw_inputs

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

LINE, IMAGE, VOLUME = "x=2x4x23", "x=2x4x13x11", "x=2x4x7x8x9"
USUAL = [
    ("nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2)", IMAGE),
    ("nn.MaxPool2d(3, 2, 1, ceil_mode=True)", IMAGE),
    ("nn.InstanceNorm1d(4, affine=True, track_running_stats=True)", LINE),
]
MORE = [
    ("nn.Conv1d(4, 6, 4, padding='same', dilation=3)", LINE),
    ("nn.Conv1d(4, 1, 3, padding='valid', bias=False)", "x=4x23"),
    *((f"nn.Conv2d(4, 4, 3, 2, 2, padding_mode='{mode}')", IMAGE) for mode in ("reflect", "replicate", "circular")),
    ("nn.Conv3d(4, 8, (1, 2, 3), groups=4)", VOLUME),
    ("Of(lambda m, x: F.conv2d(x, m.w.permute(0, 3, 1, 2)), w=nn.Parameter(torch.randn(5, 3, 2, 4)))", IMAGE),
    ("nn.Conv2d(1, 5, 1)", "x=2x1x9x9"),
    ("nn.ConvTranspose1d(4, 6, 3, 1, 2, 2, dilation=3)", LINE),
    ("nn.ConvTranspose2d(4, 6, (3, 4), (3, 2), 1, (2, 1), 2)", IMAGE),
    ("nn.ConvTranspose3d(4, 2, 2, 3)", VOLUME),
    ("nn.MaxPool1d(4, 1, 2, 3)", LINE),
    ("nn.MaxPool1d(2, 3, 1, ceil_mode=True)", "x=2x4x22"),
    ("nn.MaxPool3d(2)", VOLUME),
    ("nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(80, 3))", IMAGE),
    ("nn.AvgPool1d(4)", "x=4x23"),
    ("nn.AvgPool2d(3, 2, 1, count_include_pad=False)", IMAGE),
    ("nn.AvgPool2d((2, 3), ceil_mode=True, padding=(0, 1))", IMAGE),
    ("nn.AvgPool3d(2, 3, 1, divisor_override=5)", VOLUME),
    ("nn.AdaptiveAvgPool2d((5, 1))", IMAGE),
    ("nn.AdaptiveAvgPool3d((None, 4, 11))", VOLUME),
    ("nn.AdaptiveAvgPool1d(1)", LINE),
    ("nn.InstanceNorm2d(4)", IMAGE),
    ("nn.InstanceNorm2d(4, track_running_stats=True).eval()", IMAGE),
    ("nn.BatchNorm1d(4, momentum=0.3)", "x=9x4"),
    ("nn.Sequential(norm := nn.BatchNorm3d(4, affine=False), nn.Tanh(), norm)", VOLUME),
    ("nn.Sequential(nn.Conv2d(4, 6, 3, 2), nn.GroupNorm(2, 6), nn.AvgPool2d(2))", IMAGE),
]


@pytest.mark.parametrize(("layer", "x"), [*USUAL, *(pytest.param(*x, marks=pytest.mark.exhaustive) for x in MORE)])
def test_both_passes_are_in_numpy_and_planned(layer, x, read_function, tmp_path):
    task, _ = read_function("m.layer(x)", x, parts=f"layer=({layer})", backward=True)
    assert (task.dialect, task.module.obstacle) == ("numpy", None), task.description
    passes = split_pair(task, tmp_path)
    for each in (passes.forward, passes.backward):
        planner = Planner(each, emulated())
        assert "__global__" in planner.render(planner.first())


@pytest.mark.parametrize("layer", ["nn.AdaptiveMaxPool2d((3, 4))", "nn.MaxPool2d(2, return_indices=True)"])
@pytest.mark.exhaustive
def test_maxima_without_their_indices(layer, read_function):
    task, module = read_function("m.layer(x)[0]", IMAGE, parts=f"layer={layer}")
    x = torch.randn(2, 4, 13, 11, dtype=torch.float64)
    assert task.dialect == "numpy"
    np.testing.assert_array_equal(evaluate(task, task.shapes["main"], {"x": x.numpy()}, np)["y"], module(x))


@pytest.mark.parametrize(
    "layer",
    [
        "nn.Sequential(nn.Conv2d(4, 4, 3, 2), nn.BatchNorm2d(4))",
        pytest.param("nn.BatchNorm2d(4)", marks=pytest.mark.exhaustive),
        pytest.param("nn.InstanceNorm2d(4, track_running_stats=True)", marks=pytest.mark.exhaustive),
    ],
)
def test_no_shape_of_a_check_takes_a_running_variance_from_one_value(layer, read_function, tmp_path):
    task, _ = read_function("m.layer(x)", IMAGE, parts=f"layer={layer}")
    for sizes in small_shapes(task, random.Random(0), 1 << 12):
        outputs = evaluate(task, sizes, draw_inputs(task, tmp_path, sizes, Data(0)), np)
        assert all(np.isfinite(each).all() for each in outputs.values())
