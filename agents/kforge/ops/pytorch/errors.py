"""The ways in which reading a module fails."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from kforge_toolchain.errors import InputError, KforgeError


class Unreadable(InputError):
    """This way of reading the module has failed, and another may work. The message names what stood in the way."""


def told(error: BaseException, path: Path | None = None) -> str:
    """An error of PyTorch's or the user's in one line, with the line of `path` that it came from."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    first = " ".join(str(error).strip().split("\n\n")[0].split())[:400]
    return f"{type(error).__name__}: {first}" + (f" (line {lines[-1]})" if lines else "")


@contextlib.contextmanager
def blaming(what: str, path: Path | None = None, kind: type[InputError] = InputError) -> Iterator[None]:
    """For code that is the user's, or that runs theirs, and may raise anything."""
    try:
        yield
    except KforgeError:
        raise
    except (Exception, SystemExit) as error:
        raise kind(f"{what} fails with {told(error, path)}") from None
