"""Preprocessed C++ as tokens that can be edited in place, so that every line keeps its number."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kforge_toolchain.backends.cpu.emulator.errors import Unsupported

_LINE_MARKER = re.compile(r'^(# \d+ "(?:[^"\\\n]|\\.)*"[ \d]*)$', re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<space>\s+|(?<![^\n])\#[^\n]*)
      | R"(?P<fence>[^(\s]*)\((?s:.*?)\)(?P=fence)"
      | "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)+'
      | \.?\d(?:[eEpP][+-]|[\w.'])* | \w+ | :: | -> | << | .""",
    re.VERBOSE,
)
_OPENERS, _CLOSERS = ("(", "[", "{"), (")", "]", "}")


@dataclass
class Token:
    """`space` is what comes before it: blanks, directives, and whole system headers."""

    space: str
    text: str


def tokenize(text: str) -> list[Token]:
    """The last token is empty, and holds the space at the end."""
    tokens, space = [], []
    in_system_header = False
    for index, part in enumerate(_LINE_MARKER.split(text)):
        if index % 2:
            in_system_header = "3" in part.rpartition('"')[2]
        if index % 2 or in_system_header:
            space.append(part)
            continue
        for match in _TOKEN.finditer(part):
            if match["space"]:
                space.append(match[0])
            else:
                tokens.append(Token("".join(space), match[0]))
                space = []
    return [*tokens, Token("".join(space), "")]


def partner(tokens: Sequence[Token], at: int) -> int:
    """The bracket that matches the one at `at`, before or after it."""
    depth = 0
    for index in range(at, len(tokens)) if tokens[at].text in _OPENERS else range(at, -1, -1):
        depth += (tokens[index].text in _OPENERS) - (tokens[index].text in _CLOSERS)
        if not depth:
            return index
    raise Unsupported("the emulator cannot match the file's brackets")


def outermost(tokens: Sequence[Token], start: int, stop: int | None = None) -> Iterator[int]:
    """The tokens outside brackets, with each opening bracket standing for its whole group."""
    while start < (len(tokens) if stop is None else stop):
        yield start
        start = partner(tokens, start) + 1 if tokens[start].text in _OPENERS else start + 1


def find(tokens: Sequence[Token], start: int, *texts: str) -> int:
    """The next of `texts` outside brackets."""
    for index in outermost(tokens, start):
        if tokens[index].text in texts:
            return index
    raise Unsupported(f"the emulator finds no {texts[0]!r} where it expects one")


def spelling(tokens: Sequence[Token]) -> str:
    """On one line."""
    return "".join((" " if token.space else "") + token.text for token in tokens).strip()


def is_name(token: Token) -> bool:
    return token.text.isidentifier()
