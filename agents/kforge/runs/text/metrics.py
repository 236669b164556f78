"""A diagnosis as tables of plain text, for the report, `show` and the prompts."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kforge.runs.types import Diagnosis, KernelDiagnosis, ShapeDiagnosis
from kforge_toolchain.outcomes import KernelStats

_PERCENTS = {"tensor": "tensor", "fma": "FMA", "dram": "DRAM", "l2": "L2", "l1": "L1", "occupancy": "occupancy"}
_HEAD = ["kernel", "share", "ncu µs", "of its roof", *_PERCENTS.values(), "DRAM MB", "L2 hits", "grid", "waves"]
_HEAD += ["registers", "shared KB", "spills", "bank conflicts", "sectors a load", "stalls"]
_COMPILED_HEAD = ["kernel", "tensor cores", "registers", "static shared bytes", "stack bytes", "spill bytes"]
_WHOLE = {"l2_hits": 100, "conflict_share": 1}
_MOST_ARGUMENTS = 3
NO_DRAM = "Nsight Compute has no DRAM metrics for this GPU, so only the floor says how near memory's peak it is."


class Section(NamedTuple):
    """`text` is about `shape`, and `rows` begin with their head. Any of the three may be empty."""

    shape: str
    text: str
    rows: list[list[str]]


def sections(diagnosis: Diagnosis, most: int | None = None) -> Iterator[Section]:
    """At each shape the longest launches come first, and only `most` of them."""
    for name, shape in sound(diagnosis).shapes.items():
        floor = shape.floor
        text = f"{shape.time_us:.1f} µs, which is {shape.time_us / floor.us:.1f} times its {floor.bound} floor"
        launches = sorted(
            zip(launch_names(shape.kernels), shape.kernels, strict=True), key=lambda x: -(x[1].share or 0)
        )
        rows = [_launch_row(*each) for each in launches[:most]]
        cut = f" These are the longest of its {len(launches)} launches." * (len(rows) < len(launches))
        cut += " It was not profiled." * (name in diagnosis.skipped)
        cut += f" {NO_DRAM}" * lacks_dram(shape)
        yield Section(name, f"{text} of {floor.us:.1f} µs.{cut}", [_HEAD, *rows] if rows else [])
    if (compiled := diagnosis.compiled) and not any(shape.kernels for shape in diagnosis.shapes.values()):
        names = _told_apart([each.name[:60] for each in compiled], [each.symbol for each in compiled])
        yield Section("", "", [_COMPILED_HEAD, *map(_compiled_row, names[: most and 2 * most], compiled)])
    yield from (Section("", f"Compiler: {note}", []) for note in diagnosis.notes)


def lacks_dram(shape: ShapeDiagnosis) -> bool:
    """Whether the profile has no DRAM metrics, as on the GB10, whose memory is the host's."""
    return bool(shape.kernels) and not any("dram" in each.metrics for each in shape.kernels)


def busiest(kernel: KernelDiagnosis) -> tuple[float, float]:
    """The busiest unit's percent of its peak (NaN if unknown), and the share of the time that may be slack."""
    return (math.nan, 0.5) if kernel.roof_percent is None else (kernel.roof_percent, 1 - kernel.roof_percent / 100)


def sound(diagnosis: Diagnosis) -> Diagnosis:
    """The diagnosis without shares over 100%, which divide counters of different replay passes and mean nothing."""

    def kept(kernel: KernelDiagnosis) -> KernelDiagnosis:
        metrics = {name: value for name, value in kernel.metrics.items() if value <= _WHOLE.get(name, value)}
        return kernel.model_copy(update={"metrics": metrics})

    shapes = {
        name: x.model_copy(update={"kernels": tuple(map(kept, x.kernels))}) for name, x in diagnosis.shapes.items()
    }
    return diagnosis.model_copy(update={"shapes": shapes})


def launch_names(kernels: Sequence[KernelDiagnosis]) -> list[str]:
    """For one shape's launches, in their order: `gemm<64>` and `gemm<128>`, or `product #1` and `product #2`."""
    return _told_apart([each.name for each in kernels], [each.stats.symbol if each.stats else "" for each in kernels])


def _told_apart(names: Sequence[str], symbols: Sequence[str]) -> list[str]:
    """By the integer template arguments in which namesakes differ, and where that is not enough, by a count."""
    arguments = [re.findall(r"L[a-z](n?\d+)E", symbol) for symbol in symbols]
    titles = []
    for name, own in zip(names, arguments, strict=True):
        family = [each for other, each in zip(names, arguments, strict=True) if other == name]
        differing = [own[at] for at, values in enumerate(zip(*family, strict=False)) if len(set(values)) > 1]
        is_short = 0 < len(differing) <= _MOST_ARGUMENTS
        titles.append(f"{name}<{', '.join(differing).replace('n', '-')}>" if is_short else name)
    return [
        f"{title} #{titles[:at].count(title) + 1}" if titles.count(title) > 1 else title
        for at, title in enumerate(titles)
    ]


def stalls(kernel: KernelDiagnosis) -> list[tuple[str, float]]:
    """The reasons that warps wait, worst first, each in warps waiting for one that issues."""
    found = [(name[6:], value) for name, value in kernel.metrics.items() if name.startswith("stall_")]
    return sorted(found, key=lambda each: -each[1])


def _launch_row(title: str, kernel: KernelDiagnosis) -> list[str]:
    def show(name: str, form: str, scale: float = 1) -> str:
        return form.format(kernel.metrics[name] * scale) if name in kernel.metrics else "-"

    return [
        title,
        "-" if kernel.share is None else f"{kernel.share:.0%}",
        show("duration_ns", "{:.1f}", 1e-3),
        f"{kernel.roof_percent:.0f}% ({kernel.roof})" if kernel.roof else "-",
        *(show(name, "{:.0f}%") for name in _PERCENTS),
        show("dram_bytes", "{:.1f}", 1e-6),
        show("l2_hits", "{:.0f}%"),
        f"{show('blocks', '{:.0f}')} x {show('threads', '{:.0f}')}",
        show("waves", "{:.2f}"),
        show("registers", "{:.0f}"),
        show("shared_bytes", "{:.0f}", 1 / 1024),
        str(kernel.stats.spill_bytes) if kernel.stats else "-",
        show("conflict_share", "{:.0%}"),
        show("sectors_a_load", "{:.1f}"),
        ", ".join(f"{name} {warps:.1f}" for name, warps in stalls(kernel)[:2]) or "-",
    ]


def _compiled_row(title: str, stats: KernelStats) -> list[str]:
    figures = (stats.registers, stats.shared_bytes, stats.stack_bytes, stats.spill_bytes)
    return [title, stats.matrix or "no", *map(str, figures)]
