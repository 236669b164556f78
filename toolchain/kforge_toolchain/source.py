"""A kernel file with every header of its own, so that it builds the same anywhere and at any later time."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from kforge_toolchain.frozen import Frozen
from kforge_toolchain.task.model import Task
from kforge_toolchain.text import read_text

LIBRARY, LIBRARY_PREFIX = Path(__file__).parent / "include", "kforge/"
MAIN = "kernel.cu"
MAX_BYTES = 4 << 20

_UP, _OWN = "_up/", "_own/"  # stand for `../`, and for the folder of a header that is itself named as MAIN is
INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)

STORED = re.compile(r"/[^\s\"']*/kernels/[0-9a-f]{32}[^/]*/src/(\./)?")  # the folder that a source is built in

_Place = Path | Mapping[str, str]  # where headers are looked for: a folder, or texts by their names


class Called(Frozen):
    """How a kernel in Python, or a PyTorch extension, is called. `file` is the path of its text among its other files.

    `function` is Python among that file's names. `pair` is the training step whose passes its autograd stands for.
    `fixed` are the sizes that a module is made for.
    """

    file: str
    function: str
    fixed: dict[str, int] = {}
    pair: Task | None = None


class Source(Frozen):
    """`headers` maps a relative path to its text. With an `entry`, they are all the other files that it needs."""

    text: str
    headers: dict[str, str] = {}
    entry: Called | None = Field(default=None, exclude_if=lambda entry: entry is None)

    @model_validator(mode="after")
    def _stay_inside(self) -> Self:
        outside = [name for name in self.headers if _leaves(posixpath.normpath(name), self.main)]
        if outside := outside + [self.main] * _leaves(posixpath.normpath(self.main), ""):
            raise ValueError(f"the header {outside[0]!r} lies outside its kernel's folder")
        return self

    @property
    def main(self) -> str:
        return self.entry.file if self.entry else MAIN

    @property
    def files(self) -> dict[str, str]:
        return {self.main: self.text, **self.headers}

    @property
    def digest(self) -> str:
        called = [self.entry.model_dump_json(exclude_defaults=True)] if self.entry else []
        return hashlib.sha256(json.dumps([self.text, self.headers, *called], sort_keys=True).encode()).hexdigest()

    def line(self, file: str, number: int) -> str:
        """Its text, or nothing where there is no such line."""
        return "".join(self.files.get(file, "").split("\n")[number - 1 : number]).strip()

    def narrowed(self, task: Task) -> Task:
        """The task, at those sizes that this kernel can be called at."""
        fixed = tuple(f"{name} == {size}" for name, size in (self.entry.fixed if self.entry else {}).items())
        return task.model_copy(update={"constraints": task.constraints + fixed}) if fixed else task

    @property
    def library(self) -> dict[str, str]:
        """Its copies of the device library's headers."""
        return {name: text for name, text in self.headers.items() if name.startswith(LIBRARY_PREFIX)}

    @property
    def diverged(self) -> list[str]:
        """Its copies of library headers that differ from this release's, being older or edited."""
        return [name for name, text in self.library.items() if _find(name, [LIBRARY]) != text]

    @classmethod
    def read(cls, path: Path, stored: Mapping[str, str] | None = None) -> "Source":
        """A user's file. Its headers lie beside it, in `include/` beside it, in `stored`, or in the device library.

        One that a relative path leads to elsewhere is given a name inside, and the `#include` is changed to match.
        """
        own = _OwnHeaders(path)
        text = own.follow(read_text(path, "kernel file", MAX_BYTES), MAIN, path)
        return cls(text=text, headers=_gather(text, [own.headers, *own.folders, stored or {}, LIBRARY]))

    @classmethod
    def of(cls, text: str, *parents: "Source", beside: Sequence["Source"] = ()) -> "Source":
        """Generated text. It may include the device library and the other kernels' own headers, the earliest's first.

        Headers of two releases do not compile together. So the library's all come from one place: the first that
        has every one that is needed, of a parent, this release, and a kernel `beside` it.
        """
        known = {name: header for each in reversed([*parents, *beside]) for name, header in each.headers.items()}
        own = {name: header for name, header in known.items() if not name.startswith(LIBRARY_PREFIX)}
        libraries: list[_Place] = [*(each.library for each in parents), LIBRARY, *(each.library for each in beside)]
        for library in libraries:
            source = cls(text=text, headers=_gather(text, [own, library]))
            if not source.missing:
                return source
        return cls(text=text, headers=_gather(text, [own, LIBRARY]))

    @property
    def missing(self) -> list[str]:
        """The device library's headers that it includes and does not have."""
        named = (name for text in (self.text, *self.headers.values()) for name in INCLUDE.findall(text))
        return sorted({name for name in named if name.startswith(LIBRARY_PREFIX)} - self.headers.keys())

    def write(self, folder: Path) -> Path:
        """Lays the files out for a compiler that is given `-I folder`, and returns the main one."""
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        return folder / self.main


def with_paths_restored(message: str) -> str:
    """Calls each header from another folder by its path from the user's file."""
    return re.sub(rf"\b({_UP}|{_OWN})", lambda part: "../" if part[0] == _UP else "", message)


def _leaves(name: str, main: str = MAIN) -> bool:
    return name.startswith(("/", "../")) or name in ("..", main)


class _OwnHeaders:
    """Reads the headers of a user's file, and gives a name inside its folder to each that lies outside."""

    def __init__(self, main: Path) -> None:
        self._main, self.folders = main, (main.parent, main.parent / "include")
        self.headers: dict[str, str] = {}

    def follow(self, text: str, name: str, path: Path) -> str:
        """Reads the headers of the file at `path`, which is kept as `name`. Gives its text, with their new names."""

        def renamed(line: re.Match[str]) -> str:
            written, beside = line[1], path.parent / line[1]
            usual = _names(posixpath.dirname(name), written)
            found = [(each, folder / each) for each in usual if not _leaves(each) for folder in self.folders]
            found = [(each, file) for each, file in found if file.is_file()]
            reached = line[0].endswith('"') and not written.startswith("/") and beside.is_file()
            # Beside a header from another folder, its own neighbour counts, and not the user's file's.
            if reached and (not found or (name.startswith((_UP, _OWN)) and not beside.samefile(found[0][1]))):
                if beside.samefile(self._main):
                    return line[0]
                found = [(self._name(beside), beside)]
            if not found:
                return line[0]
            kept, file = found[0]
            if kept not in self.headers:
                self.headers[kept] = ""  # it may include itself
                self.headers[kept] = self.follow(read_text(file, "header", MAX_BYTES), kept, file)
            return line[0] if kept in usual else f'{line[0][: line.start(1) - line.start()]}{kept}"'

        return INCLUDE.sub(renamed, text)

    def _name(self, header: Path) -> str:
        name = os.path.relpath(header.resolve(), self._main.parent.resolve())
        return f"{_OWN}{MAIN}" if name == MAIN else re.sub(r"(?<![^/])\.\./", _UP, name)


def _names(folder: str, written: str) -> list[str]:
    """What an `#include` in that folder may mean, in the order in which a compiler tries them."""
    return [posixpath.normpath(name) for name in (posixpath.join(folder, written), written)]


def _find(name: str, places: Sequence[_Place]) -> str | None:
    for place in () if _leaves(name) else places:
        if not isinstance(place, Path):
            if name in place:
                return place[name]
        elif (place / name).is_file():
            return read_text(place / name, "header", MAX_BYTES)
    return None


def _gather(text: str, places: Sequence[_Place]) -> dict[str, str]:
    headers: dict[str, str] = {}
    pending = [("", text)]
    while pending:
        folder, includer = pending.pop()
        for written in INCLUDE.findall(includer):
            for name in _names(folder, written):
                if name in headers:
                    break
                if (found := _find(name, places)) is not None:
                    headers[name] = found
                    pending.append((posixpath.dirname(name), found))
                    break
    return dict(sorted(headers.items()))
