"""The store of winners: plain files that name no path, so that a team can copy or merge them.

CARD/regions/KEY/DIGEST/    one search's outcome: entry.json, and the winner's export
CARD/graphs/DIGEST.json     which of those made one graph faster
"""

import contextlib
import hashlib
import json
import math
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import ValidationError

from kforge import __version__
from kforge.runs.group.model import Tried
from kforge.runs.types import BUILTIN
from kforge_toolchain.build.nvcc import find_nvcc
from kforge_toolchain.cache import cache_root
from kforge_toolchain.device import Device
from kforge_toolchain.errors import MachineError
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task

Shapes = tuple[tuple[int, ...], ...]
_Stored = TypeVar("_Stored", bound=Frozen)

EXPORT = "export"
_ENTRY = "entry.json"
_FORMAT = 2  # this release's Python runs a stored export, so raise it when their spec.json or interface.json changes
_NEAR = 4  # times more or fewer elements than a winner was tuned for


class Entry(Frozen):
    """`package` names the export, or `reason` says why there is none. `time_us` is its search's, for both passes.

    `emulated` has each kernel of a search on the CPU, as the emulator takes it. `checksums` are of its files.
    """

    shapes: Shapes
    coder: str
    package: str | None = None
    reason: str | None = None
    time_us: float | None = None
    emulated: dict[str, tuple[Task, Source]] = {}
    checksums: dict[str, int] = {}
    format: int = 1

    def is_near(self, shapes: Shapes) -> bool:
        """Whether its search stands for one at these sizes."""
        return _distance(self.shapes, shapes) <= _NEAR


class Found(NamedTuple):
    entry: Entry
    folder: Path


class Verdict(Frozen):
    """`used` has the regions whose swaps were kept. Unless it `is_whole`, more than `minutes` could search others."""

    tried: Tried
    used: tuple[str, ...]
    coder: str
    minutes: float
    is_whole: bool

    def leaves_work(self, coder: str, minutes: float) -> bool:
        return minutes > 0 and (coder not in (BUILTIN, self.coder) or (not self.is_whole and minutes > self.minutes))


def store_root() -> Path:
    return Path(os.environ.get("KFORGE_WINNERS") or cache_root() / "winners").absolute()


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def card_folders() -> list[Path]:
    """Those of this release."""
    return sorted(store_root().glob(f"*-{_folder_name(__version__)}"))


def entries_in(card: Path, key: str) -> list[Found]:
    folders = sorted(path.parent for path in card.glob(f"regions/{key}/[!.]*/{_ENTRY}"))
    return [Found(entry, folder) for folder in folders if (entry := _intact(folder))]


def verdicts_in(card: Path) -> list[tuple[Path, Verdict]]:
    return [(path, verdict) for path in card.glob("graphs/*.json") if (verdict := _read(Verdict, path))]


def _folder_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text)


class Store:
    """That of one kind of card, and of this machine's compiler.

    One that `borrows` takes the winners of others where it has none. They are built, tested and timed here like any.
    """

    def __init__(self, device: Device, borrows: bool = False) -> None:
        nvcc = find_nvcc(device.arch, device.driver_major).version
        self.folder = store_root() / _folder_name(f"{device.name} {device.arch} {nvcc} {__version__}")
        self._arch, self._borrows = device.arch, borrows

    def entries(self, key: str, shapes: Shapes) -> list[Found]:
        """Every winner, the nearest in size first and then the fastest. After them come failures at such sizes."""
        found = entries_in(self.folder, key)
        if self._borrows and not any(each.entry.package for each in found):
            found += self._borrowed(key)
        found.sort(key=lambda x: (not x.entry.package, _distance(x.entry.shapes, shapes), x.entry.time_us or 0))
        return [each for each in found if each.entry.package or each.entry.is_near(shapes)]

    def _borrowed(self, key: str) -> list[Found]:
        """This architecture's, or else any. Those run their portable kernels here."""
        others = [(card, x) for card in card_folders() for x in entries_in(card, key) if x.entry.package]
        alike = [each for card, each in others if f"-{self._arch}-" in card.name] or [each for _, each in others]
        return [Found(each.entry.model_copy(update={"time_us": None}), each.folder) for each in alike]

    @contextlib.contextmanager
    def draft(self, key: str) -> Iterator[Path]:
        """A folder to fill, for `add`."""
        with self._writing():
            (parent := self.folder / "regions" / key).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=parent) as scratch:
                (folder := Path(scratch, "entry")).mkdir()
                yield folder

    def add(self, draft: Path, entry: Entry) -> Found:
        """In one step, so that no reader finds half of it."""
        files = sorted(path for path in draft.rglob("*") if path.is_file())
        checksums = {path.relative_to(draft).as_posix(): zlib.crc32(path.read_bytes()) for path in files}
        text = (entry := entry.model_copy(update={"checksums": checksums, "format": _FORMAT})).model_dump_json()
        (draft / _ENTRY).write_text(text, encoding="utf-8")
        if not _intact(folder := draft.parent.parent / digest(text)):
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
        return Found(entry, folder)

    def verdict(self, key: str) -> Verdict | None:
        return _read(Verdict, self.folder / "graphs" / f"{key}.json")

    def settle(self, key: str, verdict: Verdict) -> None:
        path = self.folder / "graphs" / f"{key}.json"
        draft = path.with_suffix(f".{os.urandom(8).hex()}")  # ranks may write the same one at once
        with self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(verdict.model_dump_json(), encoding="utf-8")
            draft.replace(path)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise MachineError(f"cannot write to {self.folder.parent}: {cause}. KFORGE_WINNERS names another") from None


def _read(kind: type[_Stored], path: Path) -> _Stored | None:
    """A damaged file counts as none, so its work is done again."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def _intact(folder: Path) -> Entry | None:
    """One that was copied in part, or changed, or is of another format, counts as none too."""
    entry = _read(Entry, folder / _ENTRY)
    if not entry or entry.format != _FORMAT:
        return None
    with contextlib.suppress(OSError):
        if all(zlib.crc32((folder / name).read_bytes()) == crc for name, crc in entry.checksums.items()):
            return entry
    return None


def _distance(first: Sequence[Sequence[int]], second: Sequence[Sequence[int]]) -> float:
    counts = [(math.prod(one), math.prod(other)) for one, other in zip(first, second, strict=False)]
    return max((max(pair) / max(min(pair), 1) for pair in counts), default=1)
