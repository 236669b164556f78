"""Finds the dimension of a task whose rows do not depend on each other, so that a call may give it as any axes."""

from pathlib import Path

import numpy as np

from kforge_toolchain.check.observe import evaluate
from kforge_toolchain.check.shapes import SMALL_WORK, shrink, valid
from kforge_toolchain.task import Task, is_valid
from kforge_toolchain.task.dims import names_in
from kforge_toolchain.task.draw import Data, draw_inputs
from kforge_toolchain.task.reference import ReferenceFailed

_ROWS = 16


def find_batch(task: Task, folder: Path) -> str | None:
    """The first input's first axis, if the reference gives some rows, in another order, the values that they had.

    Outputs that lack the axis, such as sums over it, have no say.
    """
    batch = task.inputs[0].shape[0] if task.inputs and task.inputs[0].shape else None
    batched = {tensor.name for tensor in task.tensors if tensor.shape[:1] == (batch,)}
    elsewhere = [axis for tensor in task.tensors for axis in tensor.shape[tensor.name in batched :]]
    elsewhere += (end for tensor in task.inputs for end in tensor.range or ())
    compared = [tensor.name for tensor in task.outputs if tensor.name in batched]
    if batch not in task.dimensions or not compared or any(batch in names_in(axis) for axis in elsewhere):
        return None
    assert batch is not None
    for sizes in valid(task, [shrink(task, dict.fromkeys(task.dimensions, 5), SMALL_WORK) | {batch: _ROWS}]):
        if sizes[batch] < 4 or max(tensor.count(sizes) for tensor in task.tensors) > SMALL_WORK:
            return None
        fewer = sizes | {batch: sizes[batch] // 2}
        fewer = fewer if is_valid(task, fewer) else sizes
        rows = np.random.default_rng(0).permutation(sizes[batch])[: fewer[batch]]
        try:
            inputs = draw_inputs(task, folder, sizes, Data(0))
            whole = evaluate(task, sizes, inputs, np)
            part = evaluate(task, fewer, {name: x[rows] if name in batched else x for name, x in inputs.items()}, np)
        except ReferenceFailed:
            return None
        if all(np.allclose(whole[name][rows], part[name], rtol=1e-9, atol=1e-12, equal_nan=True) for name in compared):
            return batch
    return None
