"""Writes a run's files without ever losing what a person has put in their place."""

import contextlib
import itertools
import json
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from kforge.runs.disk import write_whole, writing
from kforge.runs.types import text_digest

BEST, INCLUDE, RESULT, TRANSCRIPT = "best.cu", "include", "result.json", "transcript.md"
_DIGESTS, _EDITS, _EARLIER = ".written", "edits", "transcript-earlier.md"


class Kept(NamedTuple):
    """Edited files, by their paths within a run, and the folder that has their copies under the same paths."""

    names: list[str]
    folder: Path


class OwnFiles:
    """A file is kforge's own if its text is one that kforge has written into this folder, or one of `texts`.

    So a copy of a run whose files are of different moments holds no edit.
    """

    def __init__(self, folder: Path, texts: Iterable[str] = ()) -> None:
        self._folder = folder
        written = self._read(_DIGESTS)
        self._is_unsigned = written is None
        self._digests = {*(written or "").split(), *map(_digest, texts)}
        if written is None and (result := self._read(RESULT)):  # a renamed run's differs from what the log gives
            with contextlib.suppress(ValueError):
                json.loads(result)
                self._digests.add(_digest(result))

    def is_edited(self, name: str) -> bool:
        text = self._read(name)
        return text is not None and _digest(text) not in self._digests

    def headers(self) -> list[str]:
        """The files in `include/`."""
        paths = (self._folder / INCLUDE).rglob("*")
        return sorted(str(path.relative_to(self._folder)) for path in paths if path.is_file())

    def write(self, files: Mapping[str, str]) -> Kept | None:
        """Writes the files. Any that a person has edited is first copied to a new folder in `edits/`."""
        changed = {name: text for name, text in files.items() if self._read(name) != text}
        if self._is_unsigned and TRANSCRIPT in changed and self.is_edited(TRANSCRIPT) and not self._read(_EARLIER):
            # Without digests, nothing tells an edit from the wording of an earlier release. So it is kept, as neither.
            with writing(self._folder / _EARLIER):
                (self._folder / TRANSCRIPT).replace(self._folder / _EARLIER)
        self._is_unsigned &= TRANSCRIPT not in files
        edited = [name for name in changed if self.is_edited(name)]
        kept = self._keep(edited) if edited else None
        if new := set(map(_digest, changed.values())) - self._digests:
            with writing(path := self._folder / _DIGESTS), path.open("a") as digests:
                digests.write("".join(f"\n{digest}" for digest in sorted(new)))
            self._digests |= new
        for name, text in changed.items():
            with writing(self._folder / name):
                write_whole(self._folder / name, text)
        return kept

    def remove(self, names: Iterable[str]) -> None:
        """Removes the files, except those that a person has edited or added."""
        for name in names:
            if not self.is_edited(name):
                with writing(self._folder / name):
                    (self._folder / name).unlink(missing_ok=True)

    def _keep(self, names: list[str]) -> Kept:
        """A kernel is copied with all of its headers, so that the copy builds as the edit did."""
        folders = (self._folder / _EDITS / str(number) for number in itertools.count(1))
        folder = next(each for each in folders if not each.exists())
        for name in {*names, *([BEST, *self.headers()] if any(map(is_of_best, names)) else [])}:
            with writing(folder / name), contextlib.suppress(FileNotFoundError):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self._folder / name, folder / name)
        return Kept(names, folder)

    def _read(self, name: str) -> str | None:
        path = self._folder / name
        # With escapes, a byte that is no UTF-8 still counts as an edit.
        return path.read_text(encoding="utf-8", errors="backslashreplace") if path.is_file() else None


def _digest(text: str) -> str:
    """Line ends do not count, as Git and Windows change them."""
    return text_digest(re.sub(r"\r\n?", "\n", text))


def is_of_best(name: str) -> bool:
    return name == BEST or name.startswith(f"{INCLUDE}/")
