"""A reference's `nn`: its values against PyTorch's, its memory, its FLOPs and its refusals."""

import tracemalloc

import numpy as np
import pytest

from ir.references import make_task
from kforge.compiler.frontend.numpy.tracer import trace
from kforge.compiler.ir import Untraceable
from kforge_toolchain.check.case import Setting
from kforge_toolchain.floor import weigh
from kforge_toolchain.task.windows import Windows

nn = Windows(np)
OPTIONS = [
    {"stride": 2, "padding": 1},
    {"stride": (3, 1), "padding": ((2, 0), (-1, 3)), "dilation": (1, 2)},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_each_function_agrees_with_its_peer_in_pytorch(options):
    torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")
    from kforge_toolchain.peers.windows import WindowFunctions

    rng = np.random.default_rng(0)
    x, w = np.round(rng.standard_normal((2, 4, 11, 10))), rng.standard_normal((6, 2, 3, 2))
    dy = rng.standard_normal(nn.conv(x, w, groups=2, **options).shape)
    calls = [("conv", [x, w], {"groups": 2}), ("conv_transpose", [dy, w], {"groups": 2, "size": (11, 10)})]
    calls += [("conv_transpose", [dy, w], {"output_padding": (1, 0)})]
    calls += [("conv_weight", [x, dy], {"size": (3, 2), "groups": 2})]
    calls += [(name, [x], {"size": 3}) for name in ("sum_pool", "max_pool", "argpool")]
    for name, operands, own in calls:
        peer = getattr(WindowFunctions(), f"nn_{name}")(*map(torch.from_numpy, operands), **own, **options)
        np.testing.assert_allclose(getattr(nn, name)(*operands, **own, **options), peer, atol=1e-12, err_msg=name)


def test_a_convolution_of_27_taps_needs_only_a_few_times_its_tensors():
    x, w = np.ones((2, 8, 24, 24, 24)), np.ones((8, 8, 3, 3, 3))
    tracemalloc.start()
    nn.conv_weight(x, nn.conv_transpose(nn.conv(x, w, padding=1), w, padding=1), 3, padding=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * x.nbytes


@pytest.mark.parametrize(
    ("call", "sizes", "terms"),
    [
        ("nn.conv(x, w, 2, groups=2)", "6,4,4", 6 * 4 * 4 * 3 * 9),
        ("nn.conv_transpose(x, w, 2, groups=2)", "6,19,19", 6 * 9 * 9 * 3 * 9),
        ("nn.max_pool(x, 3)", "6,3,3", 0),
    ],
)
def test_the_floor_counts_each_product_once(call, sizes, terms, tmp_path):
    task = make_task("x[B,6,9,9] w[6,3,3,3]", f"y[B,{sizes}]", f"y = {call}", shapes={"main": {"B": 5}})
    assert weigh(Setting(task, tmp_path, {"B": 5}, np)).flops == pytest.approx(2 * 5 * terms)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: nn.conv(x, np.ones((2, 3, 3))), "4 channels and 2 filters for 3 channels do not make 1 groups"),
        (lambda x: nn.max_pool(x, 9), "a window of [9] does not fit in [8]"),
        (lambda x: nn.max_pool(x, (2, 2)), "the window has 2 values for 1 axes"),
        (lambda x: nn.sum_pool(x, 2, dilation=0), "must be from 1 to"),
        (lambda x: nn.sum_pool(x[0], 2), "this tensor has 2 in all"),
        (lambda x: nn.conv_transpose(x, np.ones((4, 1, 3)), size=[20]), "have [18] windows, and not [8]"),
    ],
)
def test_what_does_not_fit_is_named(call, words):
    with pytest.raises(ValueError, match=words.replace("[", r"\[")):
        call(np.ones((1, 4, 8)))


@pytest.mark.parametrize(("taps", "words"), [("T", "a window of T, which may vary"), (3, "the constraint `H >= 3`")])
def test_the_coder_names_what_it_lacks(taps, words):
    with pytest.raises(Untraceable, match=words):
        trace(make_task(f"x[B,I,H] w[O,I,{taps}]", "y[B,O]", "y = nn.conv(x, w).sum(-1)"))
