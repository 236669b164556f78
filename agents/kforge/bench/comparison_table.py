"""A comparison in words and columns, laid out as a bench's are."""

import textwrap
from collections.abc import Iterator

from kforge.bench.comparison import Comparison, Contender, PairComparison
from kforge.bench.contrast import METRICS
from kforge.bench.table import aligned, one_line, ratio_cell
from kforge_toolchain.outcomes import HIDES
from kforge_toolchain.timing import Ratio

Line = tuple[str, str]  # its text, and its style


def comparison_lines(comparison: Comparison) -> Iterator[Line]:
    for own in comparison.halves if isinstance(comparison, PairComparison) and comparison.speedup_over else ():
        for title, rows in _tables(own):
            yield f"{one_line(own.task)}, {title}", "bold"
            yield from [*((line.rstrip(), "") for line in aligned(rows)), ("", "")]
    untimed = f", untimed: built for {comparison.arch}, and checked on the CPU at small shapes"
    yield (
        one_line(comparison.task) + (untimed if comparison.device == "cpu" else f" on the {comparison.device}"),
        "bold",
    )
    for title, rows in _tables(comparison):
        yield f"\n{title}", "bold"
        yield from ((line.rstrip(), "") for line in aligned(rows))
    yield "", ""
    for kernel in comparison.kernels:
        if kernel.why:
            yield from [(f"Why {one_line(kernel.name)} is slower", "bold"), (kernel.why, ""), ("", "")]
    for kernel in comparison.kernels:
        yield from _verdict(kernel)
    yield from ((f"note: {note}", "yellow") for note in _notes(comparison))
    yield from ((line, "bold") for line in _conclusion(comparison))


def _tables(comparison: Comparison) -> Iterator[tuple[str, list[list[str]]]]:
    kernels, floors = comparison.kernels, comparison.floors_us or {}
    if comparison.speedup_over is None:
        head = ["kernel", "verdict", "functions", "tensor cores", "registers", "static shared bytes", "spill bytes"]
        yield (
            "The compiler's figures: of a file's functions, the most",
            [[*head, "workspace bytes"], *map(_built, kernels)],
        )
        return
    head = ["kernel", "verdict", "µs", "speedup [95%]", "x floor", "workspace bytes"]
    for shape, floor_us in floors.items():
        yield (
            f"{one_line(shape)} (floor {floor_us:.1f} µs)",
            [head, *(_timed(each, shape, comparison) for each in kernels)],
        )
        if names := comparison.differing.get(shape):
            rows = [
                [one_line(each.name), *(_metric(each, shape, name) for name in names)]
                for each in kernels
                if each.metrics
            ]
            title = f"{one_line(shape)}: the metrics that differ most"
            yield title, [["kernel", *(METRICS[name].head for name in names)], *rows]
    if len(floors) > 1:
        rows = [[one_line(each.name), _speedup(each, each.speedup, comparison)] for each in kernels if each.speedup]
        yield "Geometric mean over the shapes", [["kernel", "speedup [95%]"], *rows]


def _opening(kernel: Contender) -> list[str]:
    partly = "hides a NaN" if (kernel.reason or "").startswith(HIDES) else "timed shapes only"
    return [one_line(kernel.name), partly if kernel.partial else kernel.verdict]


def _built(kernel: Contender) -> list[str]:
    functions, workspace = (
        kernel.compiled,
        f"{max(kernel.workspace_bytes.values()):,}" if kernel.workspace_bytes else "-",
    )
    if not functions:
        return [*_opening(kernel), *"-----", workspace]
    matrix = max((each.matrix for each in functions if each.matrix), default="no")
    most = map(max, zip(*((each.registers, each.shared_bytes, each.spill_bytes) for each in functions), strict=True))
    return [*_opening(kernel), str(len(functions)), matrix, *(f"{figure:,}" for figure in most), workspace]


def _timed(kernel: Contender, shape: str, comparison: Comparison) -> list[str]:
    if not (kernel.times_us and kernel.shape_speedups and kernel.over_floor):
        return [*_opening(kernel), *"----"]
    return [
        *_opening(kernel),
        f"{kernel.times_us[shape]:.1f}",
        _speedup(kernel, kernel.shape_speedups[shape], comparison),
        f"{kernel.over_floor[shape]:.1f}",
        f"{kernel.workspace_bytes[shape]:,}" if kernel.workspace_bytes else "-",
    ]


def _speedup(kernel: Contender, ratio: Ratio, comparison: Comparison) -> str:
    return "1" if kernel.name == comparison.speedup_over else ratio_cell(ratio)


def _metric(kernel: Contender, shape: str, name: str) -> str:
    value = (kernel.metrics or {})[shape].get(name)
    return "-" if value is None else METRICS[name].form.format(value)


def _verdict(kernel: Contender) -> Iterator[Line]:
    if kernel.reason:
        right = "the timed shapes" if kernel.times_us else "shapes like the timed ones"
        opening = f"warning: {kernel.name} is right at {right}, and" if kernel.partial else f"{kernel.name} is"
        style = "red" if kernel.verdict == "rejected" and not kernel.partial else "yellow"
        yield f"{opening} {kernel.verdict} in stage {kernel.stage}:\n{textwrap.indent(kernel.reason, '  ')}", style


def _notes(comparison: Comparison) -> Iterator[str]:
    """Each once, with those that it is about."""
    yield from comparison.notes
    for note in dict.fromkeys(note for kernel in comparison.kernels for note in kernel.notes):
        if note not in comparison.notes:
            yield f"{', '.join(kernel.name for kernel in comparison.kernels if note in kernel.notes)}: {note}"


def _conclusion(comparison: Comparison) -> Iterator[str]:
    if comparison.device == "cpu":
        yield "Nothing was timed, so none is known to be faster: that takes a GPU."
        return
    fastest, seen = comparison.fastest, set[str]()
    for kernel in comparison.kernels:
        seen.add(kernel.name)
        if ties := [name for name in kernel.ties if name not in seen and not {name, kernel.name} <= {*fastest}]:
            yield f"{kernel.name} ties with {', '.join(ties)}."
    if not fastest:
        yield "No kernel is correct with a time that can be believed."
    elif len(fastest) > 1:
        yield f"The fastest correct kernels tie: {', '.join(fastest)}."
    elif len(comparison.kernels) > 1:
        yield f"The fastest correct kernel is {fastest[0]}."
