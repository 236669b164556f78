"""Holds a built library to the task's reference in float64. It runs as a process of its own: see `building.examine`."""

import contextlib
import json
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import Arrays, NumPyArrays, TorchArrays
from .bounds import Bound, allowed, deviations, is_noise
from .building import FAILED, UNTESTED
from .choice import for_gpu
from .driver import Gpu, NoGpu
from .library import Library
from .sizes import extent

Case = Mapping[str, Any]

_FOR_THE_HOST = 1 << 20  # elements of all tensors, up to which importing a GPU's library would take longer
_IGNORED = slice(1, None, 4)  # the labels that are
_NUDGES, _NUDGE_MARGIN, _SHARE_MARGIN, _MOST_SHARE = 3, 6, 3, 0.1


class Wrong(AssertionError):
    """The library's fault."""


class Verifier:
    """`package` is the folder with spec.json."""

    def __init__(self, package: Path, library: Library, gpu: Gpu) -> None:
        self._spec, self._trial = (json.loads((package / name).read_bytes()) for name in ("spec.json", "trial.json"))
        self._reference = compile((package / "reference.txt").read_bytes(), "reference.txt", "exec")
        self._library, self._gpu = library, gpu
        self._dtypes = {name: tensor["dtype"] for name, tensor in self._spec["tensors"].items()}
        # PyTorch goes first on a GPU, as CuPy must compile each of its kernels.
        self._kinds: list[Any] = [TorchArrays, NumPyArrays] if self._trial["dialect"] == "numpy" else [TorchArrays]
        self._on_gpu: dict[type, Arrays | None] = {}

    def lines(self, small: bool = False) -> Iterator[str]:
        """A line for each output at each shape. Raises `Wrong` at the first that is."""
        cases = [case for case in self._trial["cases"] if case["kind"] == "small" or not small]
        if not cases:
            raise LookupError("there is no shape to test at")
        with np.errstate(all="ignore"):
            for case in cases:
                count = sum(math.prod(extent(self._spec, name, case["sizes"])) for name in self._dtypes)
                found = None if case["kind"] == "small" or count <= _FOR_THE_HOST else self._tried_on_gpu(case)
                try:
                    yield from found or self.tried(case["instead"] or case, self._kinds[-1]())
                except (IndexError, ValueError) as error:
                    if case["kind"] != "large":
                        raise
                    yield f"left out {case['sizes']}, which is not timed and where the reference fails: {error}"

    def _tried_on_gpu(self, case: Case) -> list[str] | None:
        """None where no library can evaluate the reference there, for want of a function or of memory."""
        for each in filter(None, (case, case["instead"])):
            for arrays in filter(None, map(self._proven, self._kinds)):
                try:
                    return self.tried(each, arrays)
                except Wrong:
                    raise
                except Exception:
                    pass
                arrays.release()
        return None

    def _proven(self, kind: Any) -> Arrays | None:
        """That library on the GPU, if it is there and passes the kernel at a shape at which the host did."""
        if kind not in self._on_gpu:
            self._on_gpu[kind] = None
            with contextlib.suppress(Exception):
                arrays = kind(self._gpu.index)
                for case in [case for case in self._trial["cases"] if case["kind"] == "small"][-1:]:
                    self.tried(case, arrays)
                self._on_gpu[kind] = arrays
        return self._on_gpu[kind]

    def tried(self, case: Case, arrays: Arrays) -> list[str]:
        sizes, lines = case["sizes"], []
        where = ", ".join(f"{name}={size}" for name, size in sizes.items())
        inputs = self._draw(case, arrays)
        after = self._launch(sizes, inputs, arrays, where)
        truths = self._truths(sizes, inputs, arrays)
        for name, truth in truths.items():
            values, bound = arrays.wide(after.pop(name), self._dtypes[name]), self._trial["bounds"][name]
            passes, line = _judged(values, truth, bound, arrays)
            if not passes:
                nudged = [self._truths(sizes, inputs, arrays, self._trial["unit"])[name] for _ in range(_NUDGES)]
                passes, line = _judged(values, truth, _widened(bound, nudged, truth, arrays), arrays)
            lines.append(f"{name} at {where}, against {arrays.name}: {line}")
            if not passes:
                raise Wrong(lines[-1])
        for name, values in after.items():
            if not ((values == inputs[name]) | (values != values) & (inputs[name] != inputs[name])).all():
                raise Wrong(f"the input {name} was changed at {where}")
        return lines

    def _draw(self, case: Case, arrays: Arrays) -> dict[str, Any]:
        trial, sizes, inputs = self._trial, case["sizes"], dict[str, Any]()
        np.random.seed(0)  # for a `from` that draws
        for name in self._spec["inputs"]:
            shape, ends = extent(self._spec, name, sizes), case["ranges"].get(name)
            values = arrays.integers(ends[0], ends[1], shape) if ends else arrays.normal(shape) * trial["scales"][name]
            if text := trial["expressions"].get(name):
                read = {each: arrays.wide(x, self._dtypes[each]) for each, x in inputs.items() if each in text}
                own = arrays.wide(values, "bool") if self._dtypes[name] == "bool" else values
                values = arrays.evaluate(text, self._numbers(sizes), {**read, name: own})
            inputs[name] = arrays.stored(values, shape, self._dtypes[name])
            if name in trial["ignored"]:
                inputs[name].reshape(-1)[_IGNORED] = trial["ignored"][name]
        return inputs

    def _launch(self, sizes: Mapping[str, int], inputs: Mapping[str, Any], arrays: Arrays, where: str) -> Any:
        """Every tensor after one call. Outputs and workspace start as garbage."""
        gpu, dimensions = self._gpu, [sizes[name] for name in self._spec["dimensions"]]
        after = {name: arrays.empty(extent(self._spec, name, sizes), dtype) for name, dtype in self._dtypes.items()}
        arrays.release()
        with contextlib.ExitStack() as memory:
            try:
                addresses = {name: memory.enter_context(gpu.garbage(x.nbytes)) for name, x in after.items()}
                for name, values in inputs.items():
                    gpu.copy(addresses[name], arrays.address(values), values.nbytes)
                count = self._library.workspace_bytes(dimensions)
                workspace = memory.enter_context(gpu.garbage(count))
                gpu.wait()
                self._library.run(
                    *addresses.values(), *dimensions, *self._spec["scalars"].values(), workspace, count, 0
                )
                for name, values in after.items():
                    gpu.copy(arrays.address(values), addresses[name], values.nbytes)
            except (RuntimeError, ValueError) as error:
                raise Wrong(f"it fails at {where}: {error}") from None
        return after

    def _truths(self, sizes: Mapping[str, int], inputs: Mapping[str, Any], arrays: Arrays, nudge: float = 0) -> Any:
        """`nudge` moves each float of the inputs by about that share of itself."""
        given = {name: arrays.wide(values, self._dtypes[name]) for name, values in inputs.items()}
        for name in self._trial["scales"] if nudge else ():
            given[name] = given[name] * (1 + nudge / 2 * arrays.normal(tuple(given[name].shape)))
        names = arrays.execute(self._reference, self._trial["dialect"], self._numbers(sizes), given)
        kinds = {name: "float64" if "float" in self._dtypes[name] else "int64" for name in self._spec["outputs"]}
        truths = {name: arrays.wide(names[name], kind) for name, kind in kinds.items()}
        names.clear()  # its functions refer to it, which would keep every array alive
        return {name: values.reshape(extent(self._spec, name, sizes)) for name, values in truths.items()}

    def _numbers(self, sizes: Mapping[str, int]) -> dict[str, float]:
        return {**sizes, **{name: float(np.float32(value)) for name, value in self._spec["scalars"].items()}}


def _judged(values: Any, truth: Any, bound: Bound, arrays: Arrays) -> tuple[bool, str]:
    error, share = deviations(values, truth, bound, arrays.xp)
    if is_noise(bound):
        return math.isfinite(error), "its true values cancel to zero, so it need only be finite"
    most = allowed(bound, math.prod(truth.shape))
    line = f"relative error {error:.1e} of {most:.1e} allowed, {share:.2%} of it far off"
    return error <= most and share <= bound["share"], line


def _widened(bound: Bound, nudged: list[Any], truth: Any, arrays: Arrays) -> Bound:
    """Bounds were set at small shapes. This adds what rounding the inputs does to the truth at this one."""
    errors = [deviations(each, truth, bound, arrays.xp)[0] for each in nudged]
    bound = {**bound, "seen": _NUDGE_MARGIN * max(filter(math.isfinite, errors), default=0)}
    share = max(deviations(each, truth, bound, arrays.xp)[1] for each in nudged)
    return {**bound, "share": max(bound["share"], min(_SHARE_MARGIN * share, _MOST_SHARE))}


def main(package: str, binary: str, capability: str, device: str, shapes: str) -> int:
    spec = for_gpu(json.loads(Path(package, "spec.json").read_bytes()), int(capability))
    assert spec
    try:
        gpu = Gpu(spec["capability"], int(device) if device else None)
        library = Library(Path(binary).read_bytes(), Path(binary).parent, spec)
        for line in Verifier(Path(package), library, gpu).lines(shapes == "small"):
            print(line, flush=True)
    except Wrong as error:
        print(error)
        return FAILED
    except Exception as error:
        print(error if isinstance(error, NoGpu) else f"{type(error).__name__}: {error}")
        return UNTESTED
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
