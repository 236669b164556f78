"""A new task that is read from a PyTorch module."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kforge.workflows.init.main import Started, create, refuse_existing, task_path
from kforge.workflows.inputs.problems import is_problem, naming, read_source
from kforge.workflows.inputs.tasks import PathLike
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import DType, Signature, load_task, review_task
from kforge_toolchain.task.dtypes import dtype_named
from kforge_toolchain.task.reference import require_pytorch
from kforge_toolchain.task.shapes import MAX_SIZE
from kforge_toolchain.text import suggest

if TYPE_CHECKING:
    from kforge.compiler.frontend.torch.source import Inputs

_SOURCE = re.compile(r"(.+?\.py)(?:::?(.*))?", re.DOTALL)
_INPUT = re.compile(r"((?u:\w+)(?:\.\d+)?)=(?:None|(\d{1,10}(?:[x,]\d{1,10})*)(?::([^:]*)(?::(.*))?)?)", re.ASCII)
_SPAN = re.compile(r"(-?\d{1,19})\.\.(-?\d{1,19})", re.ASCII)


def task_from_module(source: str, inputs: Sequence[str], out: PathLike, backward: bool = False) -> Started:
    """Writes the task `out`, and beside it the values of the module's buffers if it has any. Else it writes nothing."""
    path, shapes = task_path(out), _inputs(inputs)
    refuse_existing(path)
    if not (named := _SOURCE.fullmatch(source.strip())):
        raise InputError(f"--from is {source!r}; name a file and a class in it, like model.py:MLP")
    file, expression = Path(named[1]).expanduser(), (named[2] or "").strip()
    text = read_source(file)
    if not expression and (inputs or not is_problem(text)):
        classes = re.findall(r"^class (\w+)", text, re.MULTILINE)
        raise InputError(f"--from names no class; write it like {named[1]}:{(classes or ['MLP'])[-1]}")
    require_pytorch("--from")
    from kforge.compiler.frontend.torch.convert import convert
    from kforge.compiler.frontend.torch.source import module_example, problem_example
    from kforge.compiler.frontend.torch.threads import one_thread

    with naming(file), one_thread():
        example = module_example(file, text, expression, shapes) if expression else problem_example(file, text)
        converted = convert(example, path.stem, backward)
    data = {path.with_name(converted.data_name): converted.data} if converted.data else {}
    create({path: converted.text, **data})
    with one_thread():
        loaded = load_task(path)
        notes = (*converted.notes, *review_task(loaded))
    return Started(task=str(path.absolute()), kernel=None, signature=Signature(loaded.task).launch, notes=notes)


def _inputs(texts: Sequence[str]) -> "Inputs":
    found: dict[str, Any] = {}
    for text in texts:
        if not (parts := _INPUT.fullmatch(text.replace(" ", ""))):
            raise InputError(f"--input is {text!r}; give a name, sizes and a type, like x=8192x64:bfloat16")
        if parts[1] in found:
            raise InputError(f"--input names {parts[1]!r} twice; remove one")
        if parts[2] is None:
            found[parts[1]] = None
            continue
        shape, dtype = tuple(map(int, re.split("[x,]", parts[2]))), dtype_named(parts[3] or "float32")
        if not all(1 <= size <= MAX_SIZE for size in shape):
            raise InputError(f"--input is {text!r}; give sizes from 1 to {MAX_SIZE}")
        if dtype is None:
            hint = suggest("" if parts[3].endswith("64") else parts[3], [each.value for each in DType])
            raise InputError(f"--input is {text!r}, and {parts[3]!r} is no supported type; {hint}")
        found[parts[1]] = shape, dtype, None if parts[4] is None else _span(text, parts[4], dtype)
    return found


def _span(text: str, ends: str, dtype: DType) -> tuple[int, int]:
    """As a task's `range`, which leaves out its end."""
    if dtype.is_float or dtype is DType.BOOL:
        raise InputError(f"--input is {text!r}, and only integers take a range; remove it")
    least, most = dtype.span
    if not (parts := _SPAN.fullmatch(ends)) or not least <= int(parts[1]) <= int(parts[2]) < most:
        raise InputError(f"--input is {text!r}; end it with the least and the greatest value in {dtype}, like :0..9")
    return int(parts[1]), int(parts[2]) + 1
