"""Rewrites what is CUDA and not C++: kernels, launches, shared variables and inline PTX."""

import re
from collections import defaultdict
from dataclasses import dataclass

from kforge_toolchain.backends.cpu.emulator.errors import Unsupported
from kforge_toolchain.backends.cpu.emulator.ptx import refusal, translate
from kforge_toolchain.backends.cpu.emulator.tokens import Token, find, is_name, outermost, partner, spelling, tokenize

_ASM = ("asm", "__asm", "__asm__")
_ATTRIBUTES = ("alignas", "__attribute__")
_KEYWORDS_BEFORE_CALLS = ("return", "else", "do", "if", "for", "while", "constexpr", "switch")
_LIBRARY_HEADER = re.compile(r'^# 1 "/[^"]*/include/((?:cub|thrust|cuda)/[^"]+)" 1 3', re.MULTILINE)


@dataclass(frozen=True)
class Rewritten:
    text: str
    uses_volatile: bool


def rewrite(preprocessed: str) -> Rewritten:
    if header := _LIBRARY_HEADER.search(preprocessed):  # they would take their host paths without a word
        raise Unsupported(f"the emulator does not have <{header[1]}>")
    return _Rewriter(tokenize(preprocessed)).run()


class _Rewriter:
    """Edits are kept beside the tokens, so that each rule reads the file as it was written."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.replaced: dict[int, str] = {}
        self.before: dict[int, str] = defaultdict(str)
        self.after: dict[int, str] = defaultdict(str)

    def run(self) -> Rewritten:
        rules = {
            "__global__": self.kernel,
            "__shared__": self.shared,
            "__noinline__": self.noinline,
            "<<": self.launch,
            "launch_packed": self.typed_kernel,
            "launch_extended_packed": self.typed_kernel,
            **dict.fromkeys(_ASM, self.asm),
        }
        for index, token in enumerate(self.tokens):
            if token.text in rules and index not in self.replaced:
                rules[token.text](index)
        pieces = (
            token.space + self.before[index] + self.replaced.get(index, token.text) + self.after[index]
            for index, token in enumerate(self.tokens)
        )
        volatile = any(token.text == "volatile" and at not in self.replaced for at, token in enumerate(self.tokens))
        return Rewritten("".join(pieces), volatile)

    def text(self, index: int) -> str:
        return self.tokens[index].text

    def cut(self, first: int, last: int) -> str:
        self.replaced.update(dict.fromkeys(range(first, last + 1), ""))
        return spelling(self.tokens[first : last + 1])

    def start_of_declaration(self, index: int) -> int:
        while index and self.text(index - 1) not in (";", "{", "}", ":"):
            index = partner(self.tokens, index - 1) if self.text(index - 1) == ")" else index - 1
        return index

    def kernel(self, at: int) -> None:
        """`__global__ void f(...) { body }` becomes a function that enqueues the body."""
        self.replaced[at] = "__attribute__((noipa))"
        body = find(self.tokens, at, "{", ";")
        bounds, prologue = "()", ""
        for index in range(self.start_of_declaration(at), body):
            if self.text(index) in ("__launch_bounds__", "__cluster_dims__"):
                self.replaced[index] = ""
                arguments = self.cut(index + 1, partner(self.tokens, index + 1))
                if self.text(index) == "__launch_bounds__":
                    bounds = arguments
                else:
                    prologue = refusal("clusters")
        if self.text(body) == "{":
            self.after[body] += f" kfemu::kernel(__func__, kfemu::max_threads{bounds}, [=]() mutable {{ {prologue}"
            self.before[partner(self.tokens, body)] += "}); "

    def launch(self, at: int) -> None:
        """`f<<<configuration>>>(...)` becomes `(configure(configuration), f(...))`."""
        if self.text(at + 1) != "<" or self.text(at - 1) == "operator":
            return
        ends = (i for i in outermost(self.tokens, at + 2) if [t.text for t in self.tokens[i : i + 4]] == list(">>>("))
        if (end := next(ends, None)) is None:
            raise Unsupported("the emulator cannot find the end of a <<< >>> launch")
        self.cut(at, end + 2)
        self.before[self.start_of_callee(at)] += f"(kfemu::configure({spelling(self.tokens[at + 2 : end])}), "
        self.after[partner(self.tokens, end + 3)] += ")"

    def start_of_callee(self, end: int) -> int:
        """Walks back over names, template arguments, calls, subscripts and member accesses."""
        last = end - 1
        if self.text(last) == ">":
            return self.start_of_callee(self.start_of_template_arguments(last))
        if self.text(last) in (")", "]"):
            first = partner(self.tokens, last)
            return self.start_of_callee(first) if self.ends_operand(first - 1) else first
        last -= self.text(last - 1) == "template"
        if self.text(last - 1) in ("::", ".", "->"):
            return self.start_of_callee(last - 1) if self.ends_operand(last - 2) else last - 1
        return last

    def ends_operand(self, index: int) -> bool:
        """The parenthesis that closes `if (...)` does not."""
        if self.text(index) == ")":
            return self.text(partner(self.tokens, index) - 1) not in _KEYWORDS_BEFORE_CALLS
        return self.text(index) in (">", "]") or (
            is_name(self.tokens[index]) and self.text(index) not in _KEYWORDS_BEFORE_CALLS
        )

    def start_of_template_arguments(self, index: int) -> int:
        depth = 0
        while self.text(index) != ";":
            if self.text(index) in (")", "]", "}"):
                index = partner(self.tokens, index)
            depth += self.angle(index)
            if not depth:
                return index
            index -= 1
        raise Unsupported("the emulator cannot read a launch's template arguments")

    def angle(self, index: int) -> int:
        """1 for a `<` that opens template arguments and -1 for a `>`, as far as the next token can tell."""
        if self.text(index + 1) == "=" and not self.tokens[index + 1].space:
            return 0
        return (self.text(index) == "<") - (self.text(index) == ">")

    def typed_kernel(self, at: int) -> None:
        """Drops the cast in `cudaLaunchKernel((void*)f, ...)`: the kernel's type says how to copy its arguments."""
        if self.text(at + 1) != "(":
            return
        start = at + 2 if self.text(at) == "launch_packed" else find(self.tokens, at + 2, ",") + 1
        words = [token.text for token in self.tokens[start : start + 7]]
        for length in range(4, 7):
            if re.fullmatch(r"\((const)?void\*\)|reinterpret_cast<(const)?void\*>", "".join(words[:length])):
                self.cut(start, start + length - 1)

    def shared(self, at: int) -> None:
        """The declaration only lends its type. Each name becomes a static reference to memory from the runtime."""
        start, end = self.start_of_declaration(at), find(self.tokens, at, ";")
        parts = list(outermost(self.tokens, start, end))
        is_extern = any(self.text(index) == "extern" for index in parts)
        for index in parts:
            if self.text(index) in ("static", "extern"):
                self.replaced[index] = ""
            elif self.text(index) == "alignas" or (self.text(index) == "__attribute__" and is_extern):
                attribute = self.cut(index, partner(self.tokens, index + 1))
                self.before[start] += "" if is_extern else f"{attribute} "
        self.replaced[at] = "typedef" if is_extern else "static"
        for index in self.declared_names(parts):
            name = self.text(index)
            model = self.replaced[index] = f"kfemu_{name}_{index}"
            memory = f'shared_variable<decltype({model})>(__alignof__({model}), "__shared__ {name}")'
            if is_extern:
                memory = f"extern_shared_variable<{model}>()"
            self.after[end] += f" static auto& {name} = kfemu::{memory};"

    def declared_names(self, parts: list[int]) -> list[int]:
        """In each declarator, the last name outside brackets."""
        names, depth = [0], 0
        for index in parts:
            depth += self.angle(index)
            if not depth and self.text(index) == ",":
                names.append(0)
            elif not depth and is_name(self.tokens[index]) and self.text(index) not in _ATTRIBUTES:
                names[-1] = index
        return names

    def noinline(self, at: int) -> None:
        if self.text(at - 1) != "(":  # there it is GCC's attribute of the same name
            self.replaced[at] = ""

    def asm(self, at: int) -> None:
        opening = find(self.tokens, at, "(")
        closing = partner(self.tokens, opening)
        self.cut(at, closing)
        self.replaced[at] = translate(self.tokens[opening + 1 : closing])
