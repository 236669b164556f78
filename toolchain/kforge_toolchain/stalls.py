"""Reads Nsight Compute's source page: the lines at which each launch's warps wait, and its hottest loop."""

import csv
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kforge_toolchain.outcomes import StalledLine
from kforge_toolchain.source import Source

_MOST_LINES, _LEAST_SHARE, _FEWEST_SAMPLES = 5, 0.04, 100
_SHORTEST_LOOP, _MOST_INSTRUCTIONS = 8, 120  # a shorter loop only spins on a barrier
_BRANCH = re.compile(r"\bBRA\b.*\b(0x[0-9a-f]+)")
_REASONS = """barrier branch_resolving dispatch_stall drain imc_miss lg_throttle long_scoreboard math_pipe_throttle
    membar mio_throttle misc no_instructions short_scoreboard sleeping tex_throttle wait""".split()
# These take one pass. The section SourceCounters has them too, but also reruns each kernel with its code patched.
SAMPLED = {f"smsp__pcsamp_warps_issue_stalled_{reason}": reason for reason in _REASONS}

_Place = tuple[str, int]


@dataclass
class _Launch:
    """By an instruction's address: its samples by reason, and its lines. An inlined one may have several."""

    symbol: str
    files: set[str] = field(default_factory=set)
    samples: dict[int, dict[str, int]] = field(default_factory=dict)
    code: dict[int, str] = field(default_factory=dict)
    places: dict[int, list[_Place]] = field(default_factory=lambda: defaultdict(list))


def read_stalls(page: Iterable[str], source: Source) -> list[tuple[str, tuple[StalledLine, ...]]]:
    """For each launch in order, its symbol and its worst lines."""
    return [(launch.symbol, tuple(_worst(launch, source))) for launch in _launches(page)]


def read_hot_loops(page: Iterable[str]) -> list[tuple[str, ...]]:
    """For each launch in order, the SASS where it waits most, with each instruction's share of the waits."""
    return [tuple(_hot_loop(launch)) for launch in _launches(page)]


def _launches(page: Iterable[str]) -> list[_Launch]:
    """The page has a table for each file of each launch, and no mark between launches."""
    launches: list[_Launch] = []
    file, line, reasons = "", 0, dict[int, str]()
    for row in csv.reader(page):
        match row:
            case ["File Path", path]:
                file = re.sub(r"^.*/kernels/[^/]+/src/(\./)?", "", path)
            case ["Function Name", symbol]:
                if not launches or launches[-1].symbol != symbol or file in launches[-1].files:
                    launches.append(_Launch(symbol))
                launches[-1].files.add(file)
            case ["Line No", *_]:
                reasons = {at: SAMPLED[name] for at, name in enumerate(row) if name in SAMPLED}
            case [number, *_] if number.isdigit():
                line = int(number)
            case ["", "", address, code, *_] if launches and re.fullmatch("0x[0-9a-f]+", address):
                counts = {reasons[at]: int(cell) for at, cell in enumerate(row) if at in reasons and cell.isdigit()}
                launches[-1].samples[int(address, 16)] = counts
                launches[-1].code[int(address, 16)] = " ".join(code.split())
                launches[-1].places[int(address, 16)].append((file, line))
    return launches


def _hot_loop(launch: _Launch) -> Iterator[str]:
    """The shortest loop with half of the waits, else the one with most, else the whole. A long one is cut."""
    addresses = sorted(launch.code)
    waits = [sum(launch.samples[each].values()) for each in addresses]
    if (total := sum(waits)) < _FEWEST_SAMPLES:
        return
    first, index, before = addresses[0], {x: at for at, x in enumerate(addresses)}, [0, *itertools.accumulate(waits)]

    def weight(part: range) -> int:
        return before[part.stop] - before[part.start]

    def offset(text: str) -> str:
        return f"{int(text, 16) - first:#x}" if int(text, 16) in index else text

    loops = []
    for end, address in enumerate(addresses, 1):
        if branch := _BRANCH.search(launch.code[address]):  # its target is an address, or an offset in the function
            start = index.get(target := int(branch[1], 16), index.get(first + target, end))
            loops += [range(start, end)] * (end - start >= _SHORTEST_LOOP)
    heaviest = max(filter(weight, loops), key=weight, default=range(len(addresses)))
    loop = min((each for each in loops if 2 * weight(each) >= total), key=len, default=heaviest)
    parts = (loop[at : at + _MOST_INSTRUCTIONS] for at in range(max(len(loop) - _MOST_INSTRUCTIONS, 0) + 1))
    shown = max(parts, key=weight)
    what = f"{'a loop of' if loop in loops else 'no loop found among'} {len(loop)} instructions"
    yield f"// {what}, with {weight(loop) / total:.0%} of the waits" + f"; {len(shown)} are shown" * (shown != loop)
    for at in shown:
        address, share = addresses[at], waits[at] / total
        code = re.sub(r"0x[0-9a-f]{9,}", lambda found: offset(found[0]), launch.code[address])
        reason = max(launch.samples[address], key=launch.samples[address].__getitem__, default="")
        yield f"{address - first:#06x}  {code}" + f"  // {share:.0%} {reason}" * (share >= 0.01)


def _worst(launch: _Launch, source: Source) -> Iterator[StalledLine]:
    """An instruction from the toolkit's headers, such as a conversion, counts for the last line before it."""
    files = source.files
    waits, place = defaultdict[_Place, Counter[str]](Counter), None
    for address, samples in sorted(launch.samples.items()):
        own = (each for each in launch.places[address] if each[0] in files)
        if place := min(own, key=lambda each: each[0] != source.main, default=place):
            waits[place].update(samples)
    total = sum(sum(samples.values()) for samples in launch.samples.values())
    for (file, line), reasons in sorted(waits.items(), key=lambda each: -each[1].total())[:_MOST_LINES]:
        if total >= _FEWEST_SAMPLES and (share := reasons.total() / total) >= _LEAST_SHARE:
            text, reason = "".join(files[file].split("\n")[line - 1 : line]), reasons.most_common(1)[0][0]
            yield StalledLine(file=file, line=line, text=text.strip()[:160], share=round(share, 3), reason=reason)
