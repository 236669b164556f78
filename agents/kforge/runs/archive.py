"""The archive: the fastest candidate of each kind of design, as the log gives it."""

from kforge.runs.history import History
from kforge.runs.types import BASELINE, BUILTIN, Entry
from kforge_toolchain.timing import NOISE, geometric_mean

_MOST_ANCESTORS = 6


def measured(history: History) -> dict[int, Entry]:
    """The timed candidates by id. Those of an open round are left out, so no attempt depends on another's pace."""
    here, unsettled = history.here, {attempt.id for attempt in history.open_attempts}
    entries = {}
    for number, evaluation in sorted(here.evaluations.items()):
        if evaluation.medians and number not in unsettled and (not evaluation.report.flag or number in here.leaders):
            if number not in here.entries:
                time = geometric_mean(evaluation.medians.values())
                here.entries[number] = Entry(number, _kind(history, number), evaluation.medians, time)
            entries[number] = here.entries[number]
    return entries


def archive(entries: dict[int, Entry], leader: int | None) -> list[Entry]:
    """The leader first, and then by time. A candidate takes another's place only by more than the noise."""
    best: dict[str, Entry] = {}
    for entry in entries.values():
        held = best.get(entry.kind)
        if not held or entry.id == leader or (held.id != leader and entry.time * (1 + NOISE) < held.time):
            best[entry.kind] = entry
    return sorted(best.values(), key=lambda entry: (entry.id != leader, entry.time))


def ancestors(history: History, candidate: int) -> list[int]:
    """The candidate's nearest few ancestors, following first parents."""
    line = [candidate]
    while len(line) <= _MOST_ANCESTORS and (parents := history.candidates[line[-1]].parents):
        line.append(parents[0])
    return line[1:]


def _kind(history: History, number: int) -> str:
    """Its author's name for the design, and two traits that the compiler vouches for."""
    candidate, report = history.candidates[number], history.here.evaluations[number].report
    kernels = report.built.kernels if report.built else ()
    name = "baseline" if number == BASELINE else "built-in" if candidate.author == BUILTIN else candidate.design
    matrix = max((kernel.matrix for kernel in kernels if kernel.matrix), default="no tensor cores")
    count = len({kernel.name for kernel in kernels})
    size = "one kernel" if count <= 1 else "2 to 4 kernels" if count <= 4 else "over 4 kernels"
    return f"{name or 'unnamed'} ({matrix}, {size}{', wrong at other shapes' * report.partial})"
