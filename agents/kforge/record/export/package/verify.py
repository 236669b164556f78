"""Holds a kernel to the task's reference, which NumPy or PyTorch evaluates in float64."""

import builtins
import importlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .sizes import extent

_ELEMENT_MARGIN = 6  # an element's bound over that of the norm
_MOST_ERROR = 0.5  # no bound is wider, so zeros never pass


def verify(run: Callable[..., Any], package: Path, timed: bool = True) -> Iterator[str]:
    """Gives a line for each output at each shape, and raises `AssertionError` at the first that is wrong."""
    spec, trial = (json.loads((package / name).read_text(encoding="utf-8")) for name in ("spec.json", "trial.json"))
    reference = compile((package / "reference.txt").read_text(encoding="utf-8"), "reference.txt", "exec")
    cases = [case for case in trial["cases"] if timed or not case["timed"]]
    _require(bool(cases), "there is no shape to test at")
    for case in cases:
        sizes = case["sizes"]
        where = ", ".join(f"{name}={size}" for name, size in sizes.items())
        inputs = _draw(spec, trial, case)
        after = _launch(run, spec, sizes, inputs)
        truths = _scope(spec, sizes, inputs)
        with np.errstate(all="ignore"):
            if trial["dialect"] == "numpy":
                exec(reference, truths)
            else:
                _exec_in_pytorch(reference, truths, spec)
        for name, values in after.items():
            if name not in spec["outputs"]:
                _require(values.tobytes() == inputs[name].tobytes(), f"the input {name} was changed at {where}")
                continue
            bound, truth = trial["bounds"][name], np.reshape(truths[name], values.shape)
            error, share = deviations(values, truth, bound)
            allowed = _allowed(bound, values.size)
            line = f"{name} at {where}: relative error {error:.1e} of {allowed:.1e} allowed, {share:.2%} of it far off"
            _require(error <= allowed and share <= bound["share"], line)
            yield line


def deviations(values: Any, truth: Any, bound: Mapping[str, float]) -> tuple[float, float]:
    """The error's norm over the truth's, and the share of the elements that are far off. Integers have no norm."""
    if not bound["error"]:
        return 0.0, float(np.mean(values != truth.astype(values.dtype)))
    values, truth = np.atleast_1d(values.astype(np.float64), truth.astype(np.float64))
    with np.errstate(all="ignore"):
        # A true NaN admits anything, and a truth past the type's range admits the type's end.
        ordinary = abs(truth) <= bound["largest"]
        if not (ordinary | np.isnan(truth) | (values * np.sign(truth) >= bound["largest"])).all():
            return math.inf, 1.0
        truth, values = np.where(ordinary, truth, 0), np.where(ordinary, values, 0)
        error, squares = np.maximum(abs(values - truth) - 2 * bound["tiny"], 0), truth * truth
        typical = np.sqrt(np.maximum(squares.mean(axis=-1, keepdims=True), squares.mean()))
        near = error <= _ELEMENT_MARGIN * _allowed(bound, truth.size) * (abs(truth) + typical)
        return math.sqrt((error * error).sum() / (squares.sum() or 1)), float(np.mean(~near))


def _allowed(bound: Mapping[str, float], count: int) -> float:
    """A few elements may all happen to be small beside their rounding."""
    return min(bound["error"] * (1 + 8 / math.sqrt(count)), _MOST_ERROR)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _draw(spec: Mapping[str, Any], trial: Mapping[str, Any], case: Mapping[str, Any]) -> dict[str, Any]:
    rng, inputs = np.random.default_rng(0), dict[str, Any]()
    np.random.seed(0)  # for a `from` that draws
    for name in spec["inputs"]:
        shape = extent(spec, name, case["sizes"])
        if name in case["ranges"]:
            low, high = case["ranges"][name]
            values: Any = np.asarray(rng.integers(low, high, shape))
        else:
            values = np.asarray(rng.standard_normal(shape, np.float32) * trial["scales"][name])
        if text := trial["expressions"].get(name):
            with np.errstate(all="ignore"):
                values = np.broadcast_to(eval(text, _scope(spec, case["sizes"], {**inputs, name: values})), shape)
        inputs[name] = values.astype(spec["tensors"][name]["dtype"], order="C")
    return inputs


def _scope(spec: Mapping[str, Any], sizes: Mapping[str, int], arrays: Mapping[str, Any]) -> dict[str, Any]:
    wide = {name: x.astype(np.int64 if x.dtype.kind in "iu" else np.float64) for name, x in arrays.items()}
    scalars = {name: float(np.float32(value)) for name, value in spec["scalars"].items()}
    erf = np.vectorize(math.erf, otypes=[np.float64])
    # A dataclass looks its module up by this name.
    return {"__name__": __name__, "__builtins__": builtins, "np": np, "erf": erf, **sizes, **scalars, **wide}


def _exec_in_pytorch(reference: Any, names: dict[str, Any], spec: Mapping[str, Any]) -> None:
    torch, wide = importlib.import_module("torch"), importlib.import_module(".wide", __package__)
    names |= {"torch": torch, "F": torch.nn.functional} | names
    names |= {name: torch.from_numpy(names[name]) for name in spec["inputs"]}
    with wide.defaults("cpu"), wide.Wide():
        exec(reference, names)
    names |= {name: torch.as_tensor(names[name]).detach().numpy() for name in spec["outputs"]}


def _launch(run: Any, spec: Mapping[str, Any], sizes: Mapping[str, int], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Every tensor after one call. Outputs and workspace start with all bits set, which is NaN."""
    import cupy

    def garbage(shape: tuple[int, ...], dtype: str) -> Any:
        return np.full(math.prod(shape) * np.dtype(dtype).itemsize, 255, np.uint8).view(dtype).reshape(shape)

    arrays = {
        name: cupy.asarray(inputs[name] if name in inputs else garbage(extent(spec, name, sizes), tensor["dtype"]))
        for name, tensor in spec["tensors"].items()
    }
    run(**arrays, **sizes, workspace=cupy.asarray(garbage((run.workspace_bytes(**sizes),), "uint8")))
    return {name: cupy.asnumpy(array) for name, array in arrays.items()}
