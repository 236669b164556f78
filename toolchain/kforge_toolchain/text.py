"""Reads text files as people save them."""

import codecs
from pathlib import Path

from kforge_toolchain.errors import InputError


def read_text(path: Path, what: str, max_bytes: int) -> str:
    """The file's text with plain line ends, whatever its encoding. `what` names it in errors."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read this {what}: {error.strerror}") from None
    if len(raw) > max_bytes:
        raise InputError(f"{path}: a {what} may have at most {max_bytes >> 10} KiB")
    try:
        text = raw.decode(_encoding(raw))
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path}: this {what} is not text")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if raw[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if raw[:1] == b"\0" else "utf-8"
