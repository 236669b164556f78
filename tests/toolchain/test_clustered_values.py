"""Where all rows of logits are nearly the same, a right kernel rounds them alike, and the errors add up."""

import numpy as np
import pytest

from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.check.observe import evaluate
from kforge_toolchain.check.precision import rounded
from kforge_toolchain.check.rounding import Rounding
from kforge_toolchain.task import DType, load_task
from kforge_toolchain.task.draw import Data, widen
from support import write_task

REFERENCE = """e = np.exp(n @ w.T)
d = e / e.sum(axis=1, keepdims=True) - (np.arange(C) == labels[:, None])
y = d.T @ n"""
INPUTS = '{n: {shape: [R, W], from: "0 * n + 0.05"}, w: [C, W], labels: {shape: [R], dtype: int64, range: [0, C]}}'


def misses(folder, rows):
    """In how many draws a kernel that keeps `d` in bfloat16, and sums that many of its rows, misses the bound."""
    task = load_task(
        write_task(
            folder,
            REFERENCE,
            dtype="bfloat16",
            inputs=INPUTS,
            outputs="{y: [C, W]}",
            shapes="{main: {R: 64, C: 19, W: 8}}",
        )
    ).task
    count = 0
    for seed in range(20):
        case = Case(Setting(task, folder, {"R": 2000, "C": 19, "W": 1}), Data(seed))
        n, w, labels = (widen(case.inputs[name]) for name in ("n", "w", "labels"))
        e = np.exp(n @ w.T)
        d = rounded(e / e.sum(axis=1, keepdims=True) - (np.arange(19) == labels[:, None]), DType.BFLOAT16)
        count += bool(case.judge(task.outputs[0], rounded(d[:rows].T @ n[:rows], DType.BFLOAT16)))
    return count


def test_roundings_that_add_up_over_equal_rows_are_no_fault(tmp_path):
    assert misses(tmp_path, rows=2000) == 0


def test_a_sum_that_leaves_out_a_quarter_of_those_rows_is_one(tmp_path):
    assert misses(tmp_path, rows=1500) == 20


def test_clustered_values_move_alike_and_others_no_further_than_at_random(tmp_path):
    task, sizes = load_task(write_task(tmp_path, "y = np.exp(x)", dtype="bfloat16")).task, {"R": 300, "C": 300}

    def moves(gain, clustered):
        inputs = Setting(task, tmp_path, sizes).draw(Data(0, gain=gain))
        moved = evaluate(task, sizes, inputs, np, Rounding(task, np, 4, clustered=clustered))
        return moved["y"] / evaluate(task, sizes, inputs, np)["y"] - 1

    at_random = moves(1, False).std()
    assert moves(1e-6, True).std() < at_random / 100 < moves(1e-6, False).std() / 90
    assert moves(1, True).std() == pytest.approx(at_random, rel=0.05)
