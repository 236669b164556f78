"""Searches the constants that a kernel file declares as tunable: `constexpr int TILE = 64;  // tune: 32, 64, 128`."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kforge_toolchain.evaluator import Evaluator
from kforge_toolchain.outcomes import Failure
from kforge_toolchain.source import Source
from kforge_toolchain.threads import side_by_side
from kforge_toolchain.timing import Ratio

MOST_TRIALS = 48
_MOST_COMBINATIONS = 24  # that are all tried. With more, the constants take turns.
_LEAST_GAIN = 1.005
_LONGEST_LINE = 500

_MARK = re.compile(r"//\s*tune:")
_VALUE = r"-?\w+(?:\.\w*)?"
_DECLARATION = re.compile(
    rf"\s*(?:#\s*define\s+(?P<macro>\w+)\s+|(?:[\w:]+\s+)*const(?:expr)?\s+(?:[\w:]+\s+)+(?P<name>\w+)\s*=\s*)"
    rf"(?P<value>{_VALUE})\s*(?:;\s*)?//\s*tune:\s*(?P<values>{_VALUE}(?:[,\s]+{_VALUE})*)\s*"
)


class Tunable(NamedTuple):
    """`values` begin with the file's own, which lies at `span` of its line. Lines count from 1."""

    name: str
    line: int
    span: tuple[int, int]
    values: tuple[str, ...]


Choice = tuple[str, ...]


class Tuned(NamedTuple):
    source: Source
    changes: list[str]
    trials: int
    failures: list[str]


def declared(source: Source) -> tuple[list[Tunable], list[int]]:
    """The main file's tunable constants, and the numbers of marked lines that cannot be read."""
    found, unreadable = [], []
    for number, line in enumerate([] if source.entry else source.text.split("\n"), 1):
        if not _MARK.search(line):
            continue
        if len(line) > _LONGEST_LINE or not (match := _DECLARATION.fullmatch(line)):
            unreadable.append(number)
        elif len(values := tuple(dict.fromkeys([match["value"], *re.findall(_VALUE, match["values"])]))) > 1:
            found.append(Tunable(match["macro"] or match["name"], number, match.span("value"), values))
    return found, unreadable


def with_values(source: Source, values: Mapping[Tunable, str]) -> Source:
    lines = source.text.split("\n")
    for each, value in values.items():
        line = lines[each.line - 1]
        lines[each.line - 1] = line[: each.span[0]] + value + line[each.span[1] :]
    return Source(text="\n".join(lines), headers=source.headers)


def tune(evaluator: Evaluator, source: Source, timing: Evaluator | None = None) -> Tuned:
    """The fastest values found that pass the checks, or else the file as it is.

    With `timing`, the benchmarks are its work. It may turn some away, and the best of the rest is still checked.
    """
    tunables, _ = declared(source)
    search = _Search(evaluator, timing or evaluator, source, tunables)
    if math.prod(len(each.values) for each in tunables) <= _MOST_COMBINATIONS:
        search.offer(itertools.product(*(each.values for each in tunables)))
    else:
        before = None
        while before != search.best:
            before = search.best
            for at, each in enumerate(tunables):
                search.offer([(*search.best[:at], value, *search.best[at + 1 :]) for value in each.values])
    pairs = zip(tunables, search.best, strict=True)
    changes = [f"{each.name} = {value} (was {each.values[0]})" for each, value in pairs if value != each.values[0]]
    return Tuned(search.source(search.best), changes, len(search.tried) - 1, search.failures)


class _Search:
    def __init__(self, evaluator: Evaluator, timing: Evaluator, source: Source, tunables: list[Tunable]) -> None:
        self._evaluator, self._timing, self._source, self._tunables = evaluator, timing, source, tunables
        self.best: Choice = tuple(each.values[0] for each in tunables)
        self.tried = {self.best}
        self.failures: list[str] = []

    def source(self, choice: Choice) -> Source:
        return with_values(self._source, dict(zip(self._tunables, choice, strict=True)))

    def offer(self, choices: Iterable[Choice]) -> None:
        """Times each new choice against the best so far. Only one about to replace it meets the other checks."""
        fresh = [each for each in choices if each not in self.tried][: MOST_TRIALS + 1 - len(self.tried)]
        if not fresh:
            return
        self.tried.update(fresh)
        rival = self.source(self.best)
        outcomes = side_by_side(lambda each: self._timing.speedup_over(self.source(each), rival), fresh)
        gains: dict[Choice, float] = {}
        for choice, outcome in zip(fresh, outcomes, strict=True):
            if isinstance(outcome, Failure):
                self._fail(choice, outcome.reason)
            elif _is_worth_checking(outcome):
                gains[choice] = outcome.value
        for choice in sorted(gains, key=gains.__getitem__, reverse=True):
            report = self._evaluator.challenge(self.source(choice), self._source)
            if report.verdict == "correct" and not report.flag:
                self.best = choice
                return
            self._fail(choice, report.reason or report.flag or "")

    def _fail(self, choice: Choice, reason: str) -> None:
        values = ", ".join(f"{each.name} = {value}" for each, value in zip(self._tunables, choice, strict=True))
        self.failures.append(f"{values}: {' '.join(reason.split())[:200]}")


def _is_worth_checking(ratio: Ratio) -> bool:
    """Less than a promotion takes, since the gains of several constants add up."""
    return ratio.value > _LEAST_GAIN and ratio.low > 1
