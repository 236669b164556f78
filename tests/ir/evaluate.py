"""Evaluates an op graph with NumPy, and draws inputs and true outputs to hold it against."""

from pathlib import Path

import ml_dtypes
import numpy as np

from kforge.compiler.frontend.numpy.tracer import trace
from kforge.compiler.frontend.passes import split_pair
from kforge.compiler.ir import Kind, Number, Size
from kforge.compiler.ir.sizes import written
from kforge_toolchain.task.backward import Backward
from kforge_toolchain.task.reference import erf, run_reference, scope

_TYPES = {Number.BOOL: np.bool_, Number.INT: np.int64, Number.FLOAT: np.float64}
_MAPS = {
    **dict.fromkeys(("copy", "float", "int", "bool"), lambda a: a),
    **{name: lambda a, name=name: a.astype(name) for name in ("float16", "int8", "uint8", "int16", "int32")},
    "bfloat16": lambda a: a.astype(ml_dtypes.bfloat16),
    "wrap": lambda index, size: np.clip(np.where(index < 0, index + size, index), 0, size - 1),
    "erf": erf,
    "rank_key": lambda a, index: np.unique(a, return_inverse=True)[1].reshape(a.shape) * 2**32 + (2**32 - 1 - index),
    "index_of_key": lambda key, _: 2**32 - 1 - key % 2**32,
}


def draw(task, sizes, seed=0):
    rng = np.random.default_rng(seed)
    return {
        t.name: np.asarray(
            rng.standard_normal(t.extent(sizes)) * t.scale if t.dtype.is_float else rng.integers(-3, 3, t.extent(sizes))
        ).astype(t.dtype.numpy)
        for t in task.inputs
    }


def widened(inputs):
    return {
        name: a.astype({"i": np.int64, "u": np.int64, "b": bool}.get(a.dtype.kind, np.float64))
        for name, a in inputs.items()
    }


def truth(task, sizes, inputs):
    return run_reference(task, scope(task, sizes, widened(inputs)))


def _accessed(source, edge, at, loops):
    """No index may be out of bounds where the mask holds, since a kernel would read there."""
    indices, mask = ([np.broadcast_to(written(x).at(at), loops) for x in part] for part in (edge.indices, edge.mask))
    inside = np.all([np.ones(loops, bool), *(each >= 0 for each in mask)], axis=0)
    assert all(((index >= 0) & (index < size))[inside].all() for index, size in zip(indices, source.shape, strict=True))
    return np.where(inside, source[tuple(np.where(inside, index, 0) for index in indices)], 0)


def _scanned(node, operands):
    """Step by step."""
    steps = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum, "logsumexp": np.logaddexp}
    step = steps.get(node.op, lambda h, a, b: a * h + b)
    state = {"prod": 1, "max": -np.inf, "min": np.inf, "logsumexp": -np.inf}.get(node.op, 0)
    terms, result = [np.moveaxis(x, node.value.axis, 0) for x in operands], np.empty(operands[0].shape)
    for t in range(len(terms[0]))[:: -1 if node.value.reverse else 1]:
        before, state = state, step(state, *(x[t] for x in terms))
        np.moveaxis(result, node.value.axis, 0)[t] = before if node.value.exclusive else state
    return result


@np.errstate(all="ignore")  # a value under a mask is computed all the same
def evaluate(graph, task, sizes, inputs):
    names, values = scope(task, sizes, widened(inputs)), {}
    for node in graph.nodes:
        loops = [size.at(sizes) for size in node.loops]
        grid = np.indices(loops, sparse=True)
        edges = node.operands[1:] if node.source else node.operands
        operands = [np.broadcast_to(values[e.node][tuple(grid[axis] for axis in e.axes)], loops) for e in edges]
        over = tuple(range(len(node.shape), len(loops)))
        match node.kind:
            case Kind.INPUT | Kind.SCALAR:
                value = np.reshape(names[node.op], loops)
            case Kind.CONSTANT:
                value = node.value.at(sizes) if isinstance(node.value, Size) else node.value
            case Kind.IOTA:
                value = grid[0]
            case Kind.MAP:
                value = (_MAPS.get(node.op) or getattr(np, node.op))(*operands)
            case Kind.REDUCE:
                value = getattr(np, node.op)(operands[0], axis=over)
            case Kind.SCAN:
                value = _scanned(node, operands)
            case Kind.CONTRACT:
                value = (operands[0] * operands[1]).sum(axis=over)
            case Kind.VIEW | Kind.GATHER:
                at = sizes | {f"#{axis}": each for axis, each in enumerate([*grid, *operands])}
                value = _accessed(values[node.source], node.operands[0], at, loops)
            case Kind.SCATTER:
                value, first = np.zeros(loops[: len(node.shape)]), (0,) * len(node.shape)
                np.add.at(value, tuple(each[first] for each in operands[1:]), operands[0][first])
        values[node] = np.asarray(value).astype(_TYPES[node.number])
    return {t.name: values[graph.outputs[t.name]].reshape(t.extent(sizes)) for t in task.outputs}


def assert_same_as_numpy(task, sizes):
    inputs = draw(task, sizes)
    expected = truth(task, sizes, inputs)
    for name, values in evaluate(trace(task), task, sizes, inputs).items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-9, atol=1e-12, err_msg=f"{name} of {task.reference}")


def backward_of(task):
    """Its derived backward pass, which has been held against finite differences."""
    floats = tuple(tensor.name for tensor in task.inputs if tensor.dtype.is_float)
    return split_pair(task.model_copy(update={"backward": Backward(gradients=floats)}), Path()).backward
