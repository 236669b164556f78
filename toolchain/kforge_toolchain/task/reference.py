"""Runs a task's own Python: its reference, and the `from` expressions of its inputs."""

import builtins
import contextlib
import importlib
import math
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kforge_toolchain.errors import InputError, MachineError
from kforge_toolchain.task.model import Sizes, Task
from kforge_toolchain.task.origin import origin
from kforge_toolchain.task.windows import Windows
from kforge_toolchain.text import suggest

INSTALL_PYTORCH = "install it with: python -m pip install torch"

_FILENAME = "<reference>"
_STDOUT_LOCK = threading.RLock()


class ReferenceFailed(InputError):
    """`line` counts from the reference's first line, and is None where no one line is at fault.

    `tensor` names the input whose `from` failed, or the output that was never set.
    `place` is that line as `ref.py:12`, where the reference came from a file.
    """

    def __init__(
        self, cause: str, line: int | None = None, tensor: str | None = None, place: str | None = None
    ) -> None:
        where = f" at {place}" if place else f" at its line {line}" if line else ""
        super().__init__(f"the reference fails{where}: {cause}")
        self.cause, self.line, self.tensor, self.place = cause, line, tensor, place


def erf(values: Any) -> Any:
    """The error function of a NumPy or CuPy array."""
    if type(values).__module__.startswith("cupy"):
        from cupyx.scipy.special import erf as on_gpu

        return on_gpu(values)
    array = np.asarray(values)
    return np.fromiter(map(math.erf, array.flat), np.float64, array.size).reshape(array.shape)[()]


def scope(
    task: Task, sizes: Sizes, arrays: Mapping[str, Any], np: Any = np, erf: Any = erf, nn: Any = None
) -> dict[str, Any]:
    """The names that the task's code sees. `np`, `erf` and `nn` may be stand-ins. `import numpy` gives that `np`."""

    def import_module(name: str, *arguments: Any, **options: Any) -> Any:
        if name == "numpy":
            return np
        if name in ("numpy.linalg", "numpy.fft"):
            members = arguments[2] if arguments[2:] else None
            part = getattr(np, name.removeprefix("numpy."))
            return part if members else np
        return __import__(name, *arguments, **options)

    # A dataclass looks its module up by this name.
    python = {"__name__": __name__, "__builtins__": {**vars(builtins), "__import__": import_module}}
    return {**python, "np": np, "erf": erf, "nn": nn or Windows(np), **sizes, **_as_passed(task.scalars), **arrays}


def run_reference(task: Task, names: dict[str, Any]) -> dict[str, Any]:
    """Runs the reference among `names`, which it adds to, and returns the outputs."""
    given, dialect = set(names), _dialect(task, names)
    try:
        with contained(), dialect:
            exec(compile(task.reference, _FILENAME, "exec"), names)
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _FILENAME]
        if isinstance(error, SyntaxError) and not lines:
            lines = [error.lineno]
        line = lines[-1] if lines else None
        raise ReferenceFailed(explain(error, names), line, place=place_of(task, line)) from error
    wanted = [output.name for output in task.outputs]
    for name in wanted:
        if name not in names:
            spare = [each for each in names if each not in given and each not in wanted]
            hint = suggest(name, spare, f"add a line `{name} = ...`")
            raise ReferenceFailed(f"it never sets the output {name!r}; {hint}", tensor=name)
    return {name: names[name] for name in wanted}


def require_pytorch(what: str) -> None:
    """Raises `MachineError` where PyTorch cannot be imported. `what` needs it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module("torch")
    except (ImportError, OSError) as error:
        raise MachineError(f"{what} needs PyTorch, which cannot be loaded ({error}); {INSTALL_PYTORCH}") from None


def _dialect(task: Task, names: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    if task.dialect == "numpy":
        return contextlib.nullcontext()
    require_pytorch(f"the reference of {task.name}")
    from kforge_toolchain.dialect.run import in_pytorch

    return in_pytorch(task, names)


def place_of(task: Task, line: int | None) -> str | None:
    """A line of the reference as `ref.py:12`, if it came from a file."""
    found = origin(task.reference, line)
    return f"{found[0]}:{found[1]}" if found else None


def explain(error: BaseException, names: Mapping[str, Any]) -> str:
    """An error of the task's code in one line, with the name that was likely meant."""
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    text = f"{type(error).__name__}: {' '.join(str(message).split())[:400]}"
    if isinstance(error, NameError) and error.name:
        known = [name for name in names if not name.startswith("__")]
        if error.name in vars(np) and "np" in names:
            return f"{text}; did you mean 'np.{error.name}'?"
        return f"{text}; {suggest(error.name, known)}"
    if isinstance(error, AttributeError) and error.name:
        remedy = f"write it in plain {'NumPy' if 'np' in names else 'PyTorch'}"
        return f"{text}; {suggest(error.name, dir(error.obj), remedy)}"
    return text


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """While the task's code runs, standard output goes to standard error and floating-point faults are silent."""
    with _STDOUT_LOCK, contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # a process may lack either stream
            sys.stdout.flush()
            saved = os.dup(1)
            stack.callback(os.close, saved)
            os.dup2(2, 1)
            stack.callback(os.dup2, saved, 1)
            stack.callback(sys.stdout.flush)
        with contextlib.redirect_stdout(sys.stderr), np.errstate(all="ignore"):
            yield


def _as_passed(scalars: Mapping[str, float]) -> dict[str, float]:
    """A kernel gets float32 scalars. With the unrounded 0.999, `1 - beta` would differ from its in the fifth digit."""
    return {name: float(np.float32(value)) for name, value in scalars.items()}
