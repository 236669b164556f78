"""Reads text as people save and type it."""

import codecs
import difflib
import re
from collections.abc import Iterable
from pathlib import Path

from kforge_toolchain.errors import InputError


def read_text(path: Path, what: str, max_bytes: int) -> str:
    """The file's text with plain line ends, whatever its encoding. `what` names it in errors."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read this {what}: {getattr(error, 'strerror', error)}") from None
    if len(raw) > max_bytes:
        raise InputError(f"{path}: a {what} may have at most {max_bytes >> 10} KiB")
    try:
        text = raw.decode(_encoding(raw))
    except UnicodeDecodeError:
        text = raw.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path}: this {what} is not text")
    return re.sub(r"\r\r?\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """A question that names the known word most like this one; without one, `otherwise` or a list of them."""
    words = list(known)
    folded = {each.lower(): each for each in words}
    if close := difflib.get_close_matches(word.lower()[:100], folded, n=1):
        return f"did you mean {folded[close[0]]!r}?"
    return otherwise or f"choose from {', '.join(words[:16])}{', ...' if words[16:] else ''}"


def _encoding(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if raw[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if raw[:1] == b"\0" else "utf-8"
