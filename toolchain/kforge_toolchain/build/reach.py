"""Leaves out of a program what `launch` cannot reach: its `main`, its helpers, and the libraries that only they use.

It works on the text, by names, so that nvcc, the emulator and an export all get the same file. A name that is mentioned
counts as used, and a declaration that is not plainly a function, a class or a variable stays. What is left is still
vetted and checked as any file is.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kforge_toolchain.build.outline import NO_CODE
from kforge_toolchain.source import Source

_ENTRIES = {"launch", "workspace_bytes", "kforge_choice"}
_CALLED_BACK = set("begin end size data get swap min max abs".split())  # by the standard library's templates
_PLAIN = "void|bool|char|int|float|double|size_t"
_INCLUDE = "#include"  # as a name, which nothing mentions
_WORD = re.compile(r"\b[A-Za-z_]\w*")
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_SCOPE = re.compile(r"\s*((inline\s+)?namespace\b[\w\s:]*|extern\s*)")
_DECORATION = re.compile(r"\[\[.*?\]\]|\b(__\w+__|alignas|decltype)\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", re.S)
_MACRO = re.compile(r"\s*#\s*define\s+(\w+)")
# These match a declaration whose brackets have been emptied.
_TYPE = re.compile(r"(?:struct|class)\s+(\w+)\s*(?::[^:{][^{]*)?\{\}\s*;")
_HEAD = r"[\w\s:<>,*&]*?[\s*&>](\w+)\s*(?:<[^()]*>\s*)?\(\)\s*(?:noexcept\s*)?(?:->[\w\s:<>,*&]*)?"
_FUNCTION, _PROTOTYPE = re.compile(_HEAD + r"\{\}"), re.compile(rf"(?=[^(]*\b(?:{_PLAIN})\b){_HEAD};")
_ON_DEMAND = re.compile(r"\b(__global__|__device__|__forceinline__|static|inline|constexpr|template)\b")
_ASSEMBLY = re.compile(r"\b(__)?asm(__)?\b")  # its strings may name a function
_GOES_ON = re.compile(r"\s*[,{]")  # as after a member's initializer
_SELF_STARTING = re.compile(r"\b(operator|constructor|destructor)\b")
_VENDORS = "cublas|cudnn|curand|cusparse|cusolver|cufft|nccl|nvtx|omp_|MPI_"
_VARIABLE = re.compile(rf"(?:(?:static|extern)\s+)*(?:(?:{_VENDORS})\w+|{_PLAIN})[\s*]+(\w+)\s*(?:=[\w\s*.+-]+)?;")
_VENDOR_HEADER = re.compile(
    r"#\s*include\s*[<\"](cublas|cudnn|curand|cusparse|cusolver|cufft|nccl|nvtx|omp|mpi)\b", re.I
)
_VENDOR_FILE = re.compile(r"(?<=cublas)(Lt|_v2)|(?<=nvtx)3")


class _Piece(NamedTuple):
    """A declaration outside any function, or a directive. One without a `name` always stays.

    A host function `is_emitted` even if nothing calls it, unless it is static, inline or a template.
    """

    file: str
    start: int
    end: int
    code: str
    name: str | None
    is_emitted: bool = False


def reachable(source: Source) -> Source:
    """The source without what `launch` cannot reach, unless that costs nothing. Each line keeps its number."""
    library = source.library
    texts = {name: text for name, text in source.files.items() if name not in library}
    try:
        pieces = _unmasked([piece for name, text in texts.items() for piece in _pieces(name, text)])
    except _Unbalanced:
        return source
    if not any(piece.name == "launch" for piece in pieces):
        return source
    used = _used(pieces)
    if not any((piece.is_emitted and piece.name not in used) or _is_spare_header(piece, used) for piece in pieces):
        return source
    used = _used(pieces, *(NO_CODE.sub(" ", text) for text in library.values()))  # a template may call back
    for piece in pieces:
        is_directive = piece.code.lstrip().startswith("#")
        if _is_spare_header(piece, used) or (piece.name and piece.name not in used and not is_directive):
            texts[piece.file] = _without(texts[piece.file], piece, is_directive)
    return source.model_copy(update={"text": texts.pop(source.main), "headers": source.headers | texts})


class _Unbalanced(Exception):
    """The branches of an `#if` open or close braces each."""


def _blank(found: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", found[0])


def _pieces(file: str, text: str) -> Iterator[_Piece]:
    code = NO_CODE.sub(_blank, text)
    for line in _DIRECTIVE.finditer(code):
        macro = _MACRO.match(line[0])
        is_include = re.match(r"\s*#\s*include", line[0])
        own = text[line.start() : line.end()] if is_include or _ASSEMBLY.search(line[0]) else line[0]
        yield _Piece(file, line.start(), line.end(), own, _INCLUDE if is_include else macro and macro[1])
    code, start, depth, scopes = _DIRECTIVE.sub(_blank, code), 0, 0, 0
    for mark in re.finditer(r"[(){};]", code):
        if not depth and mark[0] == "{" and _SCOPE.fullmatch(code, start, mark.start()):
            start, scopes = mark.end(), scopes + 1
        elif not depth and mark[0] == "}":
            yield _Piece(file, start, mark.start(), code[start : mark.start()], None)
            start, scopes = mark.end(), scopes - 1
        else:
            depth += (mark[0] in "({") - (mark[0] in ")}")
            if depth or mark[0] not in "};":
                continue
            own, end = code[start : mark.end()], mark.end()
            if mark[0] == ";" or (_has_body(own) and not _GOES_ON.match(code, end)):
                strings = NO_CODE.findall(text, start, end) if _ASSEMBLY.search(own) else []
                yield _Piece(file, start, end, " ".join([own, *strings]), *_declared(own))
                start = end
    if depth or scopes:
        raise _Unbalanced
    yield _Piece(file, start, len(code), code[start:], None)


def _bare(code: str) -> str:
    """Without attributes and a template's parameters."""
    code = _DECORATION.sub(" ", code)
    while (shorter := re.sub(r"^(\s*template\s*<[^>]*)(<[^<>]*>|\([^()]*\))", r"\1", code)) != code:
        code = shorter
    return re.sub(r"^\s*template\s*<[^<>]*>", " ", code)


def _has_body(code: str) -> bool:
    return bool(re.match(r"[^={]*\(", re.sub(r"\boperator\b[^(]*", "", _bare(code))))


def _emptied(code: str) -> str:
    kept, depth = [], 0
    for part in re.split(r"([(){}])", code):
        depth -= part in (")", "}")
        kept += [part] * (not depth)
        depth += part in ("(", "{")
    return "".join(kept).strip()


def _declared(code: str) -> tuple[str | None, bool]:
    """A piece's `name`, and whether it `is_emitted`."""
    bare, head = _bare(code), code.partition("{")[0]
    outer = _emptied(bare)
    if named := _TYPE.fullmatch(outer) or _VARIABLE.fullmatch(outer):
        return named[1], False
    if _SELF_STARTING.search(head):
        return None, False
    if named := _FUNCTION.fullmatch(outer):
        return named[1], not _ON_DEMAND.search(head)
    named = _PROTOTYPE.fullmatch(outer)  # with a call in its brackets, it may be an object that the call starts
    return named[1] if named and bare.count("(") == 1 else None, False


def _unmasked(pieces: list[_Piece]) -> list[_Piece]:
    """A macro may give a declaration another name, put others before it, or run code for a variable."""
    # One that uses its own name only wraps the function of that name.
    macros = [x for x in pieces if _MACRO.match(x.code) and _WORD.findall(x.code).count(x.name) == 1]
    names = {each.name for each in macros}
    declaring = {each.name for each in macros if re.search("[;{}]", each.code)}

    def is_masked(piece: _Piece) -> bool:
        head, _, value = re.split("[({]", piece.code)[0].partition("=")
        return bool(names & {piece.name, *_WORD.findall(value)} or declaring.intersection(_WORD.findall(head)))

    return [
        x._replace(name=None, is_emitted=False) if not _DIRECTIVE.match(x.code) and is_masked(x) else x for x in pieces
    ]


def _used(pieces: list[_Piece], *more: str) -> set[str]:
    """Where a macro pastes tokens, a name is used too if a used word begins or ends it."""
    used = _ENTRIES.union(_CALLED_BACK, *map(_WORD.findall, more))
    waiting, pastes = list(pieces), False
    while True:
        if pastes:
            parts = tuple(word for word in used if len(word) > 2)
            used |= {x.name for x in waiting if x.name and (x.name.startswith(parts) or x.name.endswith(parts))}
        reached = [piece for piece in waiting if piece.name is None or piece.name in used]
        if not reached:
            return used
        waiting = [piece for piece in waiting if piece.name and piece.name not in used]
        used = used.union(*(_WORD.findall(piece.code) for piece in reached))
        pastes = pastes or any("##" in piece.code for piece in reached)


def _is_spare_header(piece: _Piece, used: set[str]) -> bool:
    """A machine may lack a library that only `main` calls. `curand_kernel.h` and its like are for device code.

    The libraries' headers also bring in `cuComplex`.
    """
    header = piece.name == _INCLUDE and _VENDOR_HEADER.search(_VENDOR_FILE.sub("", piece.code))
    return bool(header and not any(x.lower().startswith(header[1].lower()) or "Complex" in x for x in used))


def _without(text: str, piece: _Piece, is_directive: bool) -> str:
    """Directives within it stay, as they may define a macro or end an `#if`."""
    part = text[piece.start : piece.end]
    kept = [] if is_directive else _DIRECTIVE.finditer(NO_CODE.sub(_blank, part))
    blank = list(re.sub(r"[^\n]", " ", part))
    for line in kept:
        if not re.match(r"\s*#\s*pragma\s+(unroll|omp|nv_)", line[0]):
            is_include = re.match(r"\s*#\s*include", line[0])
            original = part[line.start() : line.end()]
            blank[line.start() : line.end()] = original if is_include else NO_CODE.sub(_keep_literals, original)
    return text[: piece.start] + "".join(blank) + text[piece.end :]


def _keep_literals(found: re.Match[str]) -> str:
    """A comment may go on past its directive's line."""
    return _blank(found) if found[0].startswith("/") else found[0]
