"""Runs a task's own Python: its reference, and the `from` expressions of its inputs."""

import math
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from kforge_toolchain.errors import InputError
from kforge_toolchain.task.model import Sizes, Task

_FILENAME = "<reference>"


class ReferenceFailed(InputError):
    """`line` counts from the reference's first line, and is None where no one line is at fault."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(f"the reference fails{f' at its line {line}' if line else ''}: {cause}")
        self.cause, self.line = cause, line


def erf(values: Any) -> Any:
    """The error function of a NumPy or CuPy array."""
    if type(values).__module__.startswith("cupy"):
        from cupyx.scipy.special import erf as on_gpu

        return on_gpu(values)
    return np.vectorize(math.erf, otypes=[np.float64])(values)


def scope(task: Task, sizes: Sizes, arrays: Mapping[str, Any], np: Any = np, erf: Any = erf) -> dict[str, Any]:
    """The names that the task's code sees. `np` and `erf` may be stand-ins."""
    return {"np": np, "erf": erf, **sizes, **task.scalars, **arrays}


def run_reference(task: Task, names: dict[str, Any]) -> dict[str, Any]:
    """Runs the reference among `names`, which it adds to, and returns the outputs."""
    try:
        with np.errstate(all="ignore"):
            exec(compile(task.reference, _FILENAME, "exec"), names)
    except MemoryError:
        raise
    except SyntaxError as error:
        raise ReferenceFailed(error.msg, error.lineno) from error
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _FILENAME]
        raise ReferenceFailed(f"{type(error).__name__}: {error}", lines[-1] if lines else None) from error
    for output in task.outputs:
        if output.name not in names:
            raise ReferenceFailed(f"it never sets the output {output.name!r}")
    return {output.name: names[output.name] for output in task.outputs}
