"""Finds the tasks that can be solved without their work, whose speedups say nothing about kernels."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kforge_toolchain.check.observe import PRODUCTS, Observer, Operation, evaluate, is_float
from kforge_toolchain.task import Task
from kforge_toolchain.task.draw import Data, draw_inputs
from kforge_toolchain.task.reference import ReferenceFailed
from kforge_toolchain.task.trial import trial_shape

_MOST_GEMMS = 8  # past which no single one is the task's work


def shortcut(task: Task, folder: Path) -> str | None:
    """Why, if it is one. It is tried at a small shape."""
    if not (sizes := trial_shape(task)):
        return None
    arguments = task.module.arguments if task.module else tuple(tensor.name for tensor in task.inputs)
    shapes: list[tuple[int, ...]] = []

    def note(operation: Operation) -> Any:
        result = operation()
        shapes.extend([result.shape] * _is_gemm(operation, result))
        return result

    def outputs(observer: Observer = Operation.__call__, seed: int = 0, **data: Any) -> list[Any]:
        return list(evaluate(task, sizes, draw_inputs(task, folder, sizes, Data(seed, **data)), np, observer).values())

    with contextlib.suppress(ReferenceFailed):
        draws: Iterator[dict[str, Any]] = ({"seed": seed, "gain": gain} for seed, gain in enumerate((1, 0.1, 10) * 3))
        if all(_same(outputs(**each), outputs(**each, redrawn=tuple(arguments))) for each in draws):
            return "its output is constant"
        truth = outputs(note)
        for number, shape in enumerate(shapes if len(shapes) <= _MOST_GEMMS else ()):
            summed = (size > 2 and _same(outputs(_stirring(number, axis)), truth) for axis, size in enumerate(shape))
            if any(summed) and not _same(outputs(_stirring(number, None)), truth):  # which a clamp may hide
                return "only a sum over a GEMM's or a convolution's result counts"
    return None


def _stirring(number: int, axis: int | None) -> Observer:
    """Changes the result of that GEMM, but not its sums along that axis, if there is one."""
    count = itertools.count()

    def stir(operation: Operation) -> Any:
        result = operation()
        if not _is_gemm(operation, result) or next(count) != number:
            return result
        noise = np.random.default_rng(0).standard_normal(result.shape) * 100 * (1 + abs(result).max())
        return result + noise - (0 if axis is None else noise.mean(axis, keepdims=True))

    return stir


def _is_gemm(operation: Operation, result: Any) -> bool:
    return operation.name in PRODUCTS and is_float(result)


def _same(found: list[Any], truth: list[Any]) -> bool:
    return all(np.allclose(a, b, rtol=1e-9, atol=1e-10) for a, b in zip(found, truth, strict=True))
