"""Reads a kernel file that a user names. One that lies in a run's folder is built with that run's headers."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple, Self

from kforge.runs.folder import is_run, read_history, source_of
from kforge.runs.types import source_path
from kforge_toolchain.build.grid import with_launch
from kforge_toolchain.build.outline import Outline
from kforge_toolchain.errors import InputError
from kforge_toolchain.python.files import is_extension, read_extension, read_python
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task

_WITH_CALL = re.compile(r"(.*?\.(?:py|cu|cuh|cpp|cc|cxx|h|hpp)):(.*)", re.IGNORECASE | re.DOTALL)


class KernelFile(NamedTuple):
    """`FILE` or `FILE:CALL`, where the call is a function's name, or a `__global__` function's with its grid."""

    path: Path
    call: str | None

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> Self:
        parts = None if os.path.lexists(given) else _WITH_CALL.fullmatch(os.fspath(given))
        return cls(Path(parts[1]), parts[2].strip() or None) if parts else cls(Path(given), None)

    @property
    def name(self) -> str:
        return self.path.absolute().name + f":{self.call}" * bool(self.call)

    @property
    def is_python(self) -> bool:
        """Whether it is called from Python, as a PyTorch extension is too."""
        if self.path.suffix.lower() == ".py":
            return True
        source = Source.read(self.path) if self.path.is_file() and "<<<" not in (self.call or "") else None
        return bool(source and is_extension(source) and not Outline(source).definition("launch"))


def read_kernel(given: Path, task: Task, pair: Task | None = None) -> Source:
    """Where `task` is a pass, `pair` is its training step. One kernel in Python serves both passes."""
    path, call = file = KernelFile.of(given)
    if path.suffix.lower() == ".ipynb":
        raise InputError(f"{path}: this is a notebook; save the kernel's cells as a .py or a .cu file")
    if file.is_python:
        return (read_python if path.suffix.lower() == ".py" else read_extension)(path, call, pair or task)
    source = read_cuda(path)
    try:
        return with_launch(source, task, call) if call else source
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_cuda(path: Path) -> Source:
    """A run may be from another release, whose device library has other headers or other names in them."""
    file = path.resolve()
    for folder in filter(is_run, file.parents[:2]):
        with contextlib.suppress(InputError):  # a run that cannot be read leaves the file to stand alone
            return Source.read(path, _stored_headers(folder, file))
    return Source.read(path)


def _stored_headers(folder: Path, file: Path) -> dict[str, str]:
    """Those of the candidate that the file is, or else the leader's. An edit may include more, so others' are added.

    A resumed run holds headers of several releases. A candidate's belong with those so far if all that they share are
    the same.
    """
    history, headers = read_history(folder), dict[str, str]()
    for number in sorted(history.candidates, key=lambda n: (folder / source_path(n) != file, n != history.leader)):
        with contextlib.suppress(InputError):
            others = {} if history.candidates[number].entry else source_of(folder, history, number).headers
            if all(headers.get(name, text) == text for name, text in others.items()):
                headers |= others
    return headers
