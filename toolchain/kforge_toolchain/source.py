"""A kernel file with every header of its own, so that it builds the same anywhere and at any later time."""

import hashlib
import json
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import field_validator

from kforge_toolchain.frozen import Frozen
from kforge_toolchain.text import read_text

LIBRARY = Path(__file__).parent / "include"
MAIN = "kernel.cu"
MAX_BYTES = 4 << 20

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


class Source(Frozen):
    """`headers` maps a relative path to its text."""

    text: str
    headers: dict[str, str] = {}

    @field_validator("headers")
    @classmethod
    def _stay_inside(cls, headers: dict[str, str]) -> dict[str, str]:
        if outside := [name for name in headers if _leaves(posixpath.normpath(name))]:
            raise ValueError(f"the header {outside[0]!r} lies outside its kernel's folder")
        return headers

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.text, self.headers], sort_keys=True).encode()).hexdigest()

    @classmethod
    def read(cls, path: Path) -> "Source":
        """A user's file. Its headers lie beside it, in `include/` beside it, or in the device library."""
        text = read_text(path, "kernel file", MAX_BYTES)
        return cls(text=text, headers=_gather(text, {}, [path.parent, path.parent / "include", LIBRARY]))

    @classmethod
    def of(cls, text: str, parent: "Source | None" = None) -> "Source":
        """Generated text. It may include the device library and its parent's headers."""
        return cls(text=text, headers=_gather(text, parent.headers if parent else {}, [LIBRARY]))

    def write(self, folder: Path) -> Path:
        """Lays the files out for a compiler that is given `-I folder`, and returns the main one."""
        for name, text in {**self.headers, MAIN: self.text}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        return folder / MAIN


def _leaves(name: str) -> bool:
    return name.startswith(("/", "../")) or name in ("..", MAIN)


def _gather(text: str, known: dict[str, str], folders: Sequence[Path]) -> dict[str, str]:
    def find(name: str) -> str | None:
        if _leaves(name):
            return None
        if name in known:
            return known[name]
        paths = (folder / name for folder in folders)
        return next((read_text(path, "header", MAX_BYTES) for path in paths if path.is_file()), None)

    headers: dict[str, str] = {}
    pending = [("", text)]
    while pending:
        folder, includer = pending.pop()
        for written in _INCLUDE.findall(includer):
            for name in map(posixpath.normpath, (posixpath.join(folder, written), written)):
                if name in headers:
                    break
                if (found := find(name)) is not None:
                    headers[name] = found
                    pending.append((posixpath.dirname(name), found))
                    break
    return dict(sorted(headers.items()))
