"""Finds calls and functions in a kernel file's text. It serves messages and guesses, which the checks then try."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kforge_toolchain.source import MAIN, Source

NO_CODE = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'', re.DOTALL)
_ATTRIBUTE = r"(?:__\w+__\s*(?:\((?:[^()]|\([^()]*\))*\)\s*)?|(?:static|inline|void)\s+)"
_KERNEL = re.compile(rf"(\btemplate\s*<[^;{{}}]*>[^;{{}}]*)?\b__global__\s+{_ATTRIBUTE}*+(\w+)\s*\(([^;{{}}]*)\)\s*\{{")


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"line {self.line}" + f" of {self.file}" * (self.file != MAIN)


class Kernel(NamedTuple):
    name: str
    parameters: list[str]
    template: str


class Outline:
    """The functions and calls of a file and its own headers. The device library is left out."""

    def __init__(self, source: Source) -> None:
        library = source.library
        own = {MAIN: source.text} | {name: text for name, text in source.headers.items() if name not in library}
        self._code = {name: NO_CODE.sub(lambda gap: " " + "\n" * gap[0].count("\n"), own[name]) for name in own}

    def definition(self, function: str) -> Place | None:
        return next((self._place(file, start) for file, start, _ in self._bodies(function)), None)

    def calls(self, function: str) -> list[Place]:
        """Where the function is called in `launch` itself, or if it is not, anywhere."""
        pattern, bodies = re.compile(rf"\b{re.escape(function)}\s*(<[^;()]*>\s*)?\("), list(self._bodies("launch"))
        found = [(file, call.start()) for file, code in self._code.items() for call in pattern.finditer(code)]
        inside = [(file, at) for file, at in found if any(file == f and start < at < end for f, start, end in bodies)]
        return list(dict.fromkeys(self._place(file, at) for file, at in inside or found))

    @property
    def kernels(self) -> list[Kernel]:
        matches = (match for code in self._code.values() for match in _KERNEL.finditer(code))
        return [Kernel(match[2], _parameters(match[3]), match[1] or "") for match in matches]

    def _bodies(self, function: str) -> Iterator[tuple[str, int, int]]:
        for file, code in self._code.items():
            for head in re.finditer(rf"\b(?:void|int)\s+{function}\s*\([^;{{}}]*\)\s*\{{", code):
                depth, end = 1, len(code)
                for brace in re.finditer("[{}]", code[head.end() :]):
                    depth += 1 if brace[0] == "{" else -1
                    if not depth:
                        end = head.end() + brace.end()
                        break
                yield file, head.start(), end

    def _place(self, file: str, offset: int) -> Place:
        return Place(file, self._code[file].count("\n", 0, offset) + 1)


def _parameters(text: str) -> list[str]:
    """Each as it is declared. A comma within a type's angle brackets parts nothing."""
    parts = (re.sub(r"\b__restrict(__)?\b|=.*", "", part) for part in re.split(r",(?![^<>]*>)", " ".join(text.split())))
    return [" ".join(words) for part in parts if (words := part.split()) and words != ["void"]]
