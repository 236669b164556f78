"""Shapes at which a kernel's workspace falls."""

import pytest

from kforge_toolchain.check.switches import switches
from kforge_toolchain.task import load_task
from support import ROOT, examine

TASK = ROOT / "tasks" / "mlp_forward.yaml"


def test_the_shape_lies_just_past_the_steepest_fall():
    def asked(sizes):
        return 90 if sizes["B"] < 300 else 80 if sizes["B"] < 1000 else 8

    assert list(switches(load_task(TASK).task, asked)) == [dict.fromkeys("BIHO", 1024) | {name: 512} for name in "IHO"]


def test_a_workspace_that_only_grows_gives_no_shape():
    assert not list(switches(load_task(TASK).task, lambda sizes: sizes["B"] * sizes["H"]))


def test_inputs_that_are_made_from_others_are_not_drawn_so_large():
    task = load_task(ROOT / "tasks" / "layernorm_backward.yaml").task
    assert not list(switches(task, lambda sizes: int(sizes["B"] < 1000)))


@pytest.mark.device
def test_a_launch_that_still_splits_where_the_workspace_is_gone():
    text = (ROOT / "baselines" / "mlp_forward.cu").read_text().replace("count_parts(tiles, K)", "count_parts(K, K)")
    report = examine(TASK, text, nvcc=False)
    assert report.verdict == "rejected"
    assert "I=512" in report.reason
