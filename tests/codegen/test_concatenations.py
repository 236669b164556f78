"""Attention's gradients, stored in place as the gradient of a fused QKV projection."""

import pytest

from codegen.attentions import SOFTMAX
from codegen.choices import assert_all_right
from ir.references import make_task
from kforge.codegen import Move, Plan, Planner
from kforge.compiler.frontend.passes import split_pair
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.task.backward import Backward

SHAPES = {"main": {"B": 2, "T": 70, "H": 2, "D": 16, "K": 24}, "other": {"B": 1, "T": 9, "H": 2, "D": 16, "K": 24}}
ATTEND = f"s = q @ k.swapaxes(-1, -2) / 4\n{SOFTMAX}\ny = (w @ v).reshape(B, -1, T, D)"
# The projection's columns, the result's heads, and how the three are taken from it
LAYOUTS = {
    "stacked": ("3*H*D", "H", "q, k, v = z.reshape(B, T, 3, H, D).transpose(2, 0, 3, 1, 4)"),
    "by_head": ("3*H*D", "H", "q, k, v = z.reshape(B, T, H, 3, D).transpose(3, 0, 2, 1, 4)"),
    "split": ("3*H*D", "H", "q, k, v = (a.reshape(B, T, H, D).swapaxes(1, 2) for a in np.split(z, 3, -1))"),
    "grouped": (
        "4*H*D",
        "2*H",
        "parts = z[..., : 2 * H * D], z[..., 2 * H * D : 3 * H * D], z[..., 3 * H * D :]\n"
        "q, k, v = (a.reshape(B, T, H, -1, D).transpose(0, 2, 3, 1, 4) for a in parts)",
    ),
}


def backward_planner(layout, folder, projected=True, before=""):
    columns, heads, taken = LAYOUTS[layout]
    inputs = f"x[B,T,K] u[{columns},K] c[{columns}]" if projected else f"z[B,T,{columns}]"
    shapes = {name: {x: size for x, size in own.items() if x in f"{inputs}HD"} for name, own in SHAPES.items()}
    reference = "z = x @ u.T + c\n" * projected + f"{taken}\n{before}\n{ATTEND}"
    task = make_task(inputs, f"y[B,{heads},T,D]", reference, "bfloat16", shapes, constraints=["D <= 16"])
    pair = task.model_copy(update={"backward": Backward(gradients=tuple(each.name for each in task.inputs))})
    return Planner(split_pair(pair, folder).backward, emulated())


def kinds(plan):
    return [step.kind for step in plan.shapes["main"].steps]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_kernel_joins_the_gradients(layout, tmp_path):
    planner = backward_planner(layout, tmp_path)
    assert kinds(planner.first()).count("concatenation") == 1
    assert len(planner.selector.program.pieces) == 3
    assert planner.knows(Plan.model_validate_json(planner.first().model_dump_json()))


def test_a_piece_with_more_work_keeps_the_kernel(tmp_path):
    assert "concatenation" not in kinds(backward_planner("split", tmp_path, before="v = np.tanh(v)").first())


@pytest.mark.device
@pytest.mark.parametrize(
    ("layout", "projected"),
    [
        ("stacked", False),
        *(pytest.param(name, True, marks=pytest.mark.exhaustive) for name in LAYOUTS),
    ],
)
def test_they_meet_the_bound(layout, projected, tmp_path):
    """Also on several streams, where the pieces' kernels run side by side, and with dQ by atomics."""
    planner = backward_planner(layout, tmp_path, projected)
    first = planner.first().shapes["main"]
    assert "concatenation" in kinds(planner.first())
    overlapped = planner.apply(planner.first(), Move.OVERLAP).shapes["main"]
    assert_all_right(planner, [overlapped, *planner.fusions(first, "main")], local_device(), tmp_path)
