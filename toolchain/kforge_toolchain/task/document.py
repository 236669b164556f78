"""A YAML file as values that know their line. Every scalar stays text until a field asks for a type."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

import yaml

from kforge_toolchain.errors import InputError
from kforge_toolchain.text import read_text, suggest

MAX_BYTES = 256 << 10
MAX_DEPTH = 64
MAX_VALUES = 20_000

_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map", "merge")}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,4})?", re.ASCII)
_FLAGS = {"true": True, "yes": True, "y": True, "on": True, "1": True}
_FLAGS |= {"false": False, "no": False, "n": False, "off": False, "0": False}


def quote(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


@dataclass(frozen=True)
class Value:
    """`what` names the value in errors. `key_line` is the line of its key, where it has one."""

    path: Path
    node: yaml.Node
    what: str
    key_line: int | None = None

    @property
    def line(self) -> int:
        return self.key_line or int(self.node.start_mark.line) + 1

    @property
    def is_empty(self) -> bool:
        return self._is_plain and self.node.value in ("", "~", "null", "Null", "NULL")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_block(self) -> bool:
        """Whether it is written after `|`, so that its lines are the file's."""
        return isinstance(self.node, yaml.ScalarNode) and self.node.style == "|"

    @property
    def _is_plain(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and self.node.style is None

    def fail(self, message: str, inner_line: int | None = None) -> NoReturn:
        """`inner_line` counts within a block of text."""
        line = self.node.start_mark.line + 1 + inner_line if inner_line and self.is_block else self.line
        raise InputError(f"{self.path}:{line}: {message}") from None

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            self.fail(f"{self.what} must be one value; put quotes around text that has a colon or brackets")
        if re.search("[\0\ud800-\udfff]", self.node.value):
            self.fail(f"{self.what} holds an escape that is no character; remove it")
        return str(self.node.value)

    def decimal(self) -> Decimal | None:
        """The number that it spells, if any."""
        text = re.sub(r"(?<=\d)_(?=\d)|(?<=[\d.])f$", "", self.text().strip().lower().replace("\u2212", "-"))
        return Decimal(text) if len(text) < 100 and _NUMBER.fullmatch(text) else None

    def number(self) -> float:
        if infinite := re.fullmatch(r"([-+]?)\.?inf", self.text().strip().lower()):
            return -math.inf if infinite[1] == "-" else math.inf
        number = self.decimal()
        if number is None:
            self.fail(f"{self.what} is {quote(self.text())}, which is no number; write one such as 0.05 or 1e-5")
        if math.isinf(float(number)):
            self.fail(f"{self.what} is too large; write a number that fits a float")
        return float(number)

    def flag(self) -> bool:
        flag = _FLAGS.get(self.text().strip().lower())
        if flag is None:
            self.fail(f"{self.what} is {quote(self.text())}; write true or false")
        return flag

    def entries(self, example: str) -> list["Value"]:
        if not self.is_list:
            self.fail(f"{self.what} must be a list; write it like {example}")
        return [Value(self.path, node, self.what) for node in self.node.value]

    def items(self, example: str, kind: str = "") -> dict[str, "Value"]:
        """A mapping's values, with merge keys applied. `kind` is what its keys name."""
        if not self.is_mapping:
            self.fail(f"{self.what} must be a mapping; write it like {example}")
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key_node, node in self.node.value:
            key = Value(self.path, key_node, f"a key of {self.what}")
            name = key.text().strip()
            if name == "<<" and key._is_plain:
                source = Value(self.path, node, "what `<<` merges", key.line)
                for each in source.entries("") if source.is_list else [source]:
                    merged |= {k: v for k, v in each.items("<<: *anchor", kind).items() if k not in merged}
            elif name in own:
                key.fail(f"{quote(name)} is repeated, first on line {own[name].line}; remove or rename one")
            else:
                own[name] = Value(self.path, node, f"{kind} {quote(name)}" if kind else f"`{name}`", key.line)
        return merged | own

    def fields(self, known: Collection[str], example: str, owner: str = "") -> dict[str, "Value"]:
        """A mapping with fixed keys, less those that are left empty. A key that starts with `x-` is the user's own."""
        found = {name: value for name, value in self.items(example).items() if not name.startswith("x-")}
        for name, value in found.items():
            if name not in known:
                stray = "put quotes around a value that has a comma, and a space after each colon"
                value.fail(f"unknown key {quote(name)} in {self.what}; {suggest(name, known, stray * value.is_empty)}")
        return {
            name: Value(self.path, value.node, f"`{name}`{owner and ' of '}{owner}", value.line)
            for name, value in found.items()
            if not value.is_empty
        }


def read_document(path: Path, what: str) -> Value:
    lines = read_text(path, what, MAX_BYTES).replace("\xa0", " ").split("\n")
    text = "\n".join(line.rstrip(" \t") for line in lines)
    try:
        documents = [Value(path, node, f"the {what}") for node in _compose(text)]
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}:{line}: the character U+{error.character:04X} is not allowed; remove it") from None
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{path}:{_describe(error, lines)}") from None
    documents = [document for document in documents if not document.is_empty]
    if not documents:
        raise InputError(f"{path}:1: the {what} is empty; docs/tasks.md shows what it holds")
    if documents[1:]:
        documents[1].fail(f"a second document starts here; keep one in each {what}")
    return documents[0]


class _Refused(yaml.MarkedYAMLError):
    """Its `problem` is a whole message."""


class _Composer(yaml.BaseLoader):
    """Measures each value as its aliases would expand, without expanding them."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._count = 0
        self._measures: dict[yaml.Node, tuple[int, int]] = {}  # how many values a node holds, and how deep

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        too_deep = f"values nest more than {MAX_DEPTH} deep; flatten them"

        def require(condition: bool, problem: str) -> None:
            if not condition:
                raise _Refused(problem=problem, problem_mark=event.start_mark)

        require(self._depth < MAX_DEPTH, too_deep)
        before = self._count
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if isinstance(event, yaml.AliasEvent):
            require(node in self._measures, f"the alias *{event.anchor} lies inside its own anchor; move it out")
            self._count += self._measures[node][0]
        else:
            require(node.tag in _TAGS, f"the tag {quote(node.tag)} is not supported; write the plain value")
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            if isinstance(node, yaml.MappingNode):
                children = [child for pair in children for child in pair]
            self._count += 1
            self._measures[node] = self._count - before, 1 + max((self._measures[c][1] for c in children), default=0)
        require(self._depth + self._measures[node][1] <= MAX_DEPTH, too_deep)
        require(self._count <= MAX_VALUES, f"there are over {MAX_VALUES} values, with aliases expanded; use fewer")
        return node


def _compose(text: str) -> list[yaml.Node]:
    composer: Any = _Composer(text)
    try:
        return [composer.get_node() for _ in iter(composer.check_node, False)]
    except (ValueError, OverflowError):  # an escape or a directive with a number out of range
        raise _Refused(problem="a number here is out of range; remove it", problem_mark=composer.get_mark()) from None


def _describe(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    """`LINE: problem; remedy` for a fault of syntax."""
    problem, context = error.problem or "", error.context or ""
    line = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    opened = error.context_mark.line if error.context_mark else line
    if isinstance(error, _Refused):
        return f"{line + 1}: {problem}"
    if "'\\t'" in problem or lines[line].lstrip(" ").startswith("\t"):
        return f"{line + 1}: YAML does not allow a tab here; use spaces"
    if "escape" in problem or "escape" in context or "hexadecimal" in problem:
        return f"{line + 1}: {problem}; use single quotes, or / in a path"
    if "flow" in context or "quoted" in context:
        remedy = "close each bracket and quote, and put quotes around an expression"
        return f"{min(opened, line) + 1}: not valid YAML: {problem}; {remedy}"
    if "simple key" in context:
        return f"{min(opened, line) + 1}: not valid YAML: {problem}; write `key: value`, or indent this line"
    if "alias" in problem or "anchor" in context:
        return f"{line + 1}: not valid YAML: {context or problem}; define each anchor once, before its aliases"
    return f"{line + 1}: not valid YAML: {problem}; check the indentation, and put quotes around text with a colon"
