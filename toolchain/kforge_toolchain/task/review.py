"""Finds what makes a valid task a weak test of kernels."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from kforge_toolchain.task.draw import Arrays, Data, draw_inputs, widen
from kforge_toolchain.task.load import TaskFile
from kforge_toolchain.task.model import Sizes, Task
from kforge_toolchain.task.reference import ReferenceFailed
from kforge_toolchain.task.trial import elements, outputs_of, same, trial_shape


def review_task(loaded: TaskFile) -> list[str]:
    """Warnings for outputs that are constant, unchanged or NaN, and for inputs and scalars that change nothing."""
    task, sizes = loaded.task, trial_shape(loaded.task)
    if sizes is None:
        return []
    # Large values bring out a clamp or a threshold that the usual ones never reach.
    draws = [Data(seed=0, real=True), Data(seed=1), Data(seed=2, gain=100)]
    if elements(task, sizes) < 1 << 16:
        draws += [Data(seed) for seed in range(3, 12)]
    try:
        inputs = [draw_inputs(task, loaded.folder, sizes, data) for data in draws]
        results = [outputs_of(task, sizes, each) for each in inputs]
    except ReferenceFailed as error:
        return [f"on some random inputs {error}"]
    warnings = list(_output_warnings(task, inputs, results))
    if all(np.isnan(np.asarray(values, np.float64)).all() for values in results[0].values()):
        return warnings
    # A scalar of zero may switch an input off, and checks pass it other values.
    switched = [name for name, value in task.scalars.items() if not value and name not in task.fixed]
    if switched and not warnings:
        with contextlib.suppress(ReferenceFailed):
            other = task.model_copy(update={"scalars": task.scalars | dict.fromkeys(switched, 0.25)})
            task, results = other, [outputs_of(other, sizes, each) for each in inputs]
    for kind, names, trials in (
        ("input", [tensor.name for tensor in task.inputs], _with_other_input),
        ("scalar", list(task.scalars), _with_other_scalar),
    ):
        for name in names:
            changes = (_differs(each, sizes, values, results[at]) for at, each, values in trials(task, name, inputs))
            if not re.search(rf"\b{name}\b", task.reference) or not any(changes):
                warnings.append(f"the reference ignores the {kind} {name!r}: no output changes with it")
    return warnings


def _output_warnings(task: Task, inputs: list[Arrays], results: list[Arrays]) -> Iterator[str]:
    varied = any(not same(values, inputs[1][name]) for name, values in inputs[0].items())
    for name, first in results[0].items():
        if np.isnan(np.asarray(first, np.float64)).any():
            yield f"the reference gives NaN in the output {name!r}: keep its inputs in their domain with `from`"
        elif name in inputs[0] and all(same(a[name], b[name]) for a, b in zip(inputs, results, strict=True)):
            yield f"the reference leaves the in-place output {name!r} as it was, so a kernel that skips it would pass"
        elif varied and all(same(first, result[name]) for result in results[1:]):
            yield f"the output {name!r} is constant, so a kernel that reads no input would get it right"


def _with_other_input(task: Task, name: str, inputs: list[Arrays]) -> Iterator[tuple[int, Task, Arrays]]:
    for at, drawn in enumerate(inputs):
        other: Any = inputs[at - 1][name]
        if same(other, drawn[name]):  # its `from` fixes it
            other = ~other if other.dtype == np.bool_ else widen(other) + 1
        yield at, task, {**drawn, name: other}


def _with_other_scalar(task: Task, name: str, inputs: list[Arrays]) -> Iterator[tuple[int, Task, Arrays]]:
    for at, drawn in enumerate(inputs[:3]):
        for value in (task.scalars[name] / 2 + 1, 0.25, -1.0):
            yield at, task.model_copy(update={"scalars": {**task.scalars, name: value}}), drawn


def _differs(task: Task, sizes: Sizes, inputs: Arrays, expected: Arrays) -> bool:
    try:
        return not all(same(expected[name], values) for name, values in outputs_of(task, sizes, inputs).items())
    except ReferenceFailed:
        return True
