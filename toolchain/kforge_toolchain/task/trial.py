"""Tries a task's reference at a small shape, so that its faults are found when the task is loaded."""

import ast
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kforge_toolchain.task.dims import names_in
from kforge_toolchain.task.document import Value
from kforge_toolchain.task.draw import Arrays, Data, draw_inputs, widen
from kforge_toolchain.task.dtypes import DType
from kforge_toolchain.task.fields import describe
from kforge_toolchain.task.files import fill_limit
from kforge_toolchain.task.model import Sizes, Task, Tensor
from kforge_toolchain.task.python_file import PythonFile
from kforge_toolchain.task.reference import ReferenceFailed, contained, explain, run_reference, scope
from kforge_toolchain.task.shapes import fit_shape
from kforge_toolchain.task.tensors import Declared

MAX_ELEMENTS = 1 << 24
_QUICK_ELEMENTS = 1 << 16  # primes pass this where an axis is a product, as that of heads and their width is

Place = Value | PythonFile

_PRIMES = [n for n in range(5, 400) if all(n % divisor for divisor in range(2, n))]


def elements(task: Task, sizes: Sizes) -> int:
    return sum(tensor.count(sizes) for tensor in task.tensors)


def trial_shape(task: Task) -> dict[str, int] | None:
    """A small valid shape whose sizes differ where they may, so that a swapped axis shows. None if none is small."""
    timed = next(iter(task.shapes.values()))
    names = sorted(timed, key=timed.__getitem__)

    def small(wanted: Sizes) -> dict[str, int] | None:
        sizes = fit_shape(task, wanted)
        return sizes if sizes and elements(task, sizes) <= MAX_ELEMENTS else None

    best = small(dict(zip(names, _PRIMES, strict=False)))
    if not best or sum(t.count(best) for t in task.tensors if any(map(names_in, t.shape))) > _QUICK_ELEMENTS:
        best = small(dict(zip(names, (2, 3, *_PRIMES), strict=False))) or best or small(dict.fromkeys(names, 2))
    for name in names[::-1]:
        for factor in (2, 3, 5):
            if best and list(best.values()).count(best[name]) > 1:
                other = small({**best, name: best[name] * factor})
                best = other if other and len(set(other.values())) > len(set(best.values())) else best
    return best


def outputs_of(task: Task, sizes: Sizes, inputs: Arrays) -> Arrays:
    return run_reference(task, scope(task, sizes, {name: widen(values) for name, values in inputs.items()}))


def same(first: Any, second: Any) -> bool:
    """Equal but for float64's own rounding."""
    first, second = (np.asarray(each).astype(np.float64) for each in (first, second))
    size = np.abs(first[np.isfinite(first) & (first > fill_limit(DType.FLOAT32))]).max(initial=0)
    with np.errstate(all="ignore"):
        return first.shape == second.shape and np.allclose(first, second, rtol=0, atol=1e-12 * size, equal_nan=True)


def try_reference(
    task: Task, folder: Path, place: Place, inputs: Mapping[str, Declared], outputs: Mapping[str, Declared]
) -> None:
    """Fails at the faulty line of the task file or the .py file. `place` is where the reference is written."""
    lines = _assignments(task, place)
    sizes = trial_shape(task)
    if sizes is None:
        for name, output in outputs.items():
            if not re.search(rf"\b{name}\b", task.reference):
                output.value.fail(f"the reference never sets the output {name!r}; add a line `{name} = ...`")
        return
    try:
        drawn = _draw(task, folder, sizes, inputs)
        first = outputs_of(task, sizes, drawn)
        for name, output in outputs.items():
            if problem := _output_problem(output.tensor, first[name], sizes):
                (place if name in lines else output.value).fail(f"the reference {problem}", lines.get(name))
        for name, each in inputs.items():
            if each.tensor.ignore_index is not None and drawn[name].size > 1:
                labels = drawn[name].copy()
                labels.flat[0] = each.tensor.ignore_index
                try:
                    outputs_of(task, sizes, {**drawn, name: labels})
                except ReferenceFailed as error:
                    remedy = "leave such entries out, as with np.where"
                    place.fail(
                        f"the reference fails on the `ignore_index` of {name!r}: {error.cause}; {remedy}", error.line
                    )
        # A rare event, such as dropout at 1%, needs many runs to show.
        for _ in range(100 if "rand" in task.reference and elements(task, sizes) < 1 << 16 else 1):
            again = outputs_of(task, sizes, drawn)
            for name, output in outputs.items():
                if _output_problem(output.tensor, again[name], sizes) or not same(first[name], again[name]):
                    place.fail(
                        f"the reference is random: {name!r} differs between runs on the same inputs, so it can check "
                        "nothing; make the random values an input",
                        _line_with("rand", task.reference) or lines.get(name),
                    )
    except ReferenceFailed as error:
        if error.tensor:
            outputs[error.tensor].value.fail(f"the reference {error.cause.removeprefix('it ')}")
        if isinstance(error.__cause__, NameError | AttributeError):
            place.fail(f"the reference fails: {error.cause}", error.line)
        remedy = "correct it, or rule such sizes out under `constraints`"
        place.fail(f"the reference fails at {describe(sizes)}: {error.cause}; {remedy}", error.line)
    except MemoryError:
        place.fail(f"the task's code runs out of memory at {describe(sizes)}; make its intermediates smaller")


def parse_code(text: str, key: str, place: Place) -> ast.Module:
    """The Python under that key of a task file."""
    try:
        with contained():
            compile(text, f"<{key}>", "exec")  # it finds more than the parser does, such as a stray `return`
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        folded = isinstance(place, Value) and not place.is_block
        remedy = f"write `{key}: |` and indent its lines below" if folded else "correct this line"
        place.fail(f"the {key} is not valid Python: {explain(error, {})}; {remedy}", getattr(error, "lineno", None))


def _assignments(task: Task, place: Place) -> dict[str, int]:
    """The last line of the reference that assigns each name."""
    tree = parse_code(task.reference, "reference", place)
    stores = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return {node.id: node.lineno for node in sorted(stores, key=lambda node: node.lineno)}


def _line_with(word: str, text: str) -> int | None:
    return next((at for at, line in enumerate(text.split("\n"), 1) if word in line.partition("#")[0]), None)


def _draw(task: Task, folder: Path, sizes: Sizes, inputs: Mapping[str, Declared]) -> Arrays:
    try:
        drawn = draw_inputs(task, folder, sizes, Data(seed=0))
        again = draw_inputs(task, folder, sizes, Data(seed=0)) if any(t.expression for t in task.inputs) else drawn
    except ReferenceFailed as error:
        assert error.tensor is not None
        remedy = f"; write one NumPy expression over earlier inputs that works at {describe(sizes)}"
        inputs[error.tensor].fields["from"].fail(error.cause + ("" if error.cause.endswith("?") else remedy))
    for name, declared in inputs.items():
        if declared.tensor.expression and not same(drawn[name], again[name]):
            declared.fields["from"].fail(
                f"`from` of input {name!r} gives other values each time, so a failure could not be repeated; "
                "derive them from the input's own draw, or call np.random's functions directly"
            )
    return drawn


def _output_problem(tensor: Tensor, result: Any, sizes: Sizes) -> str | None:
    subject = f"sets the output {tensor.name!r}"
    try:
        values = np.asarray(result)
    except Exception:  # the object is the user's, and may raise anything
        values = np.asarray(None)
    if values.dtype.kind not in "biuf" and values.dtype != tensor.dtype.numpy:
        kind = f"{values.dtype} values" if isinstance(result, np.ndarray) else f"a {type(result).__name__}"
        return f"{subject} to {kind}; make it an array of real numbers"
    extent = tensor.extent(sizes)
    if values.shape != extent:
        remedy = "change one of them"
        if values.shape == extent[::-1]:
            remedy = "is it transposed?"
        elif [size for size in values.shape if size != 1] == [size for size in extent if size != 1]:
            remedy = "they differ by an axis of 1, as `keepdims` leaves"
        return (
            f"{subject} in the shape {list(values.shape)}, but [{', '.join(tensor.shape)}] is {list(extent)} "
            f"at {describe(sizes)}; {remedy}"
        )
    if tensor.dtype is DType.BOOL and not np.isin(values, (0, 1)).all():
        return f"{subject} to other values than 0 and 1, but it is bool; compare them, or give it another type"
    if not tensor.dtype.is_float and values.dtype.kind == "f" and (values != np.round(values)).any():
        return f"{subject} to fractions, but it is {tensor.dtype}; round them, or give it a float type"
    return None
