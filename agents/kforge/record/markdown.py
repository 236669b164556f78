"""Markdown in which text from users and models stays text."""

import re
from collections.abc import Iterable, Iterator, Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Without the characters that steer a terminal or reorder a line."""
    return _CONTROL.sub("\ufffd", text)


def inline(text: str) -> str:
    """One line with no markup. An underscore inside a word is none."""
    line = printable(" ".join(text.split()))
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)|^[#+=-]|(?<=^\d)[.)]|:(?=//)", r"\\\g<0>", line)


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text.rstrip())}\n{fence}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column is text and the rest are figures. The cells are given as Markdown."""
    lines = [head, ["---", *["---:"] * (len(head) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def blocks(markdown: str) -> Iterator[str | list[list[str]]]:
    """Undoes `inline` and `table`: gives each paragraph as plain text, and each table as rows with its head."""

    def plain(text: str) -> str:
        return re.sub(r"\\(.)|\*\*", r"\1", text)

    for block in filter(None, markdown.split("\n\n")):
        if block.startswith("| "):
            head, _, *rows = block.split("\n")
            yield [[plain(cell) for cell in line[2:-2].split(" | ")] for line in (head, *rows)]
        else:
            yield plain(block)
