"""A bench in words and columns. The columns are laid out here, so that a narrow terminal never cuts a figure."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from kforge.bench.problems import SLOWER, THRESHOLDS, WIDE_TOLERANCE, Level, ProblemBench, Scores
from kforge.bench.result import Bench, Rival, ShapeBench, TaskBench, Timed
from kforge.runs.text.markdown import printable
from kforge.runs.usage import dollars
from kforge_toolchain.peers.dispatch import BASELINE, WINNER
from kforge_toolchain.peers.lineup import CUBLASLT, PYTORCH, TF32, USUAL
from kforge_toolchain.process import excerpt
from kforge_toolchain.timing import Ratio

RIVAL_NAMES: dict[Rival, str] = {"pytorch": "the fastest PyTorch", "cublaslt": "cuBLASLt", "baseline": "the baseline"}
WITH_TF32 = "With TF32, which this task does not allow, and no ratio is taken over:"
_COLUMNS = (WINNER, BASELINE, *PYTORCH, CUBLASLT)
_HEADS: dict[Rival, str] = {"pytorch": "over PyTorch", "cublaslt": "over cuBLASLt", "baseline": "over baseline"}
_ORIGINS = {"stated": "PyTorch as the task states it", "derived": "PyTorch derived from the reference"}


def rivals_of(task: TaskBench) -> list[Rival]:
    """Those that the table has ratios for: the peers, or without any the baseline."""
    timed = [rival for rival in RIVAL_NAMES if any(rival in shape.speedups for shape in task.shapes.values())]
    return [rival for rival in timed if rival != "baseline"] or timed


def heading(task: TaskBench) -> str:
    facts = [
        each for each in (task.dtype, task.pair and "forward and backward", task.peer and _ORIGINS[task.peer]) if each
    ]
    return one_line(task.task) + (f" ({'; '.join(facts)})" if facts else "")


class TaskTable(NamedTuple):
    """`times` and `tf32` have their heads, and `tf32` may be empty. `remarks` say what the marks in them mean."""

    times: list[list[str]]
    tf32: list[list[str]]
    remarks: list[str]
    verdicts: list[str]


def task_table(task: TaskBench) -> TaskTable:
    remarks: list[str] = []
    times, tf32 = list(_time_rows(task, remarks)), list(_tf32_rows(task, remarks))
    head = ["shape", "kforge µs", "its error", "PyTorch with TF32 µs", "its error", "its peer"]
    marked = [f"[{number}] {remark}" for number, remark in enumerate(remarks, 1)]
    return TaskTable(times, [head, *tf32] if tf32 else [], marked, [_verdict(task, rival) for rival in rivals_of(task)])


def task_lines(task: TaskBench) -> list[str]:
    """The table of one task, what its marks mean, and how the winner fared."""
    if task.error:
        return [f"Nothing was timed: {one_line(task.error)}"]
    if task.problem and task.problem.whole:
        if speedup := task.problem.over_compile:
            return [f"Through kforge.compile it is {speedup:.2f}x over torch.compile."]
        return ["No region is used, so it falls back to torch.compile."]
    table = task_table(task)
    tf32 = [WITH_TF32, *aligned(table.tf32)] if table.tf32 else []
    return [*aligned(table.times), *tf32, *table.remarks, *table.verdicts, *_protocol_lines(task.problem)]


def _protocol_lines(problem: ProblemBench | None) -> Iterator[str]:
    if problem and problem.error:
        yield f"KernelBench's protocol failed: {one_line(problem.error)}"
    elif problem and problem.speedup:
        verdict = "wrong" if problem.speedup_within(problem.tolerance) is None else "correct"
        yield (
            f"By KernelBench's protocol: {problem.kforge_us:.1f} µs to eager's {problem.eager_us:.1f} µs, so "
            f"{problem.speedup:.2f}x; {verdict} at {problem.tolerance:.0e} (off by {problem.difference:.1e})."
        )


def _score_lines(scores: Scores) -> list[str]:
    named = {
        "strict, over the fastest PyTorch": scores.strict,
        "strict, over eager": scores.strict_eager,
        "its protocol": scores.protocol,
        f"its protocol, at {WIDE_TOLERANCE:.0e}": scores.protocol_wide,
    }
    thresholds = list(scores.strict.fast_p)[1:]
    rows = [["", "correct", "mean", "median", "geomean of solved", *(f"fast_{p}" for p in thresholds)]]
    for name, score in named.items():
        speedups = ("-" if x is None else f"{x:.2f}x" for x in (score.mean, score.median, score.geometric_mean))
        rows.append([name, f"{score.correct:.0%}", *speedups, *(f"{score.fast_p[p]:.0%}" for p in thresholds)])
    count, cost = scores.problems, "an unknown price" if scores.cost_usd is None else dollars(scores.cost_usd)
    head = (
        f"KernelBench, counting all of {count} problem{'s' * (count > 1)}. One that is not solved has a speedup of 0."
    )
    return [head, *aligned(rows), f"The searches took {scores.minutes:.1f} min and {cost} in all."]


def level_rows(levels: Sequence[Level]) -> list[list[str]]:
    thresholds = [f"{p:g}" for p in THRESHOLDS if p >= 1]
    heads = ["level", "problems", "solved", "fallbacks", "geomean", f"under {SLOWER}x"]
    rows = [[*heads, *(f"fast_{p}" for p in thresholds), "minutes"]]
    for each in levels:
        counts = map(str, (each.problems, each.solved, each.problems - each.solved))
        mean = f"{each.geometric_mean:.2f}x" if each.geometric_mean else "-"
        shares = (f"{each.fast_p[p]:.0%}" if each.fast_p else "-" for p in thresholds)
        rows.append([one_line(each.name) or "-", *counts, mean, str(each.slower), *shares, f"{each.minutes:.0f}"])
    return rows


def shortcut_lines(levels: Sequence[Level]) -> list[str]:
    names = (f"{each.name}/" * bool(each.name) + name for each in levels for name in each.shortcuts)
    listed = ", ".join(map(one_line, names))
    return [f"Left out of those figures, as their output is constant or algebra removes their work: {listed}"] * bool(
        listed
    )


class Tally(NamedTuple):
    """How a suite stands. `kept` tasks are an earlier start's, and `done` this one's, of which some have `failed`."""

    total: int
    kept: int
    concurrency: int
    out: str
    done: int = 0
    failed: int = 0

    def after(self, task: TaskBench) -> "Tally":
        return self._replace(done=self.done + 1, failed=self.failed + bool(task.exit_status))

    def line(self, seconds: float) -> str:
        """`seconds` have passed since the start. The first tasks end all at once, and say little about the rest."""
        ended, left = self.kept + self.done, self.total - self.kept - self.done
        parts = [f"{ended} of {self.total} tasks done", *[f"{self.failed} of them failed"] * bool(self.failed)]
        if not self.done and self.kept:
            parts.append(f"as {self.out} has their figures; --fresh does them again")
        elif left and self.concurrency > 1:
            parts.append(f"{min(left, self.concurrency)} under way")
        if left and self.done >= self.concurrency:
            parts.append(f"about {math.ceil(seconds / self.done * left / 60)} min left")
        return ", ".join(parts)


def closing_lines(bench: Bench) -> list[str]:
    lines = [
        f"Geometric mean over {RIVAL_NAMES[rival]}, across {mean.tasks} of {len(bench.tasks)} tasks: {mean.value:.2f}x"
        for rival, mean in bench.speedups.items()
        if mean.tasks > 1 and (rival != "baseline" or len(bench.speedups) == 1)
    ]
    if failed := [one_line(task.task) for task in bench.tasks if task.exit_status]:
        lines.append(f"Failed: {', '.join(failed)}")
    lines += _score_lines(bench.kernelbench) if bench.kernelbench else []
    if bench.levels:
        lines.append("By level, over the fastest PyTorch that was timed. A fallback to PyTorch counts as 1x.")
        lines += [*aligned(level_rows(bench.levels)), *shortcut_lines(bench.levels)]
    files = f"bench.json{', bench.csv' * bool(bench.levels)} and bench.svg"
    return [*lines, f"{conditions(bench)}. Saved in {bench.out}: {files}"]


def conditions(bench: Bench) -> str:
    torch = f", PyTorch {bench.versions['torch']}" if "torch" in bench.versions else ""
    return f"{bench.device}{torch}, {bench.mode} mode{', TF32 allowed' * bench.tf32}"


def one_line(text: str) -> str:
    return printable(" ".join(excerpt(text, 800).split()))


def _time_rows(task: TaskBench, remarks: list[str]) -> Iterator[list[str]]:
    columns = [name for name in _COLUMNS if any(name in shape.contenders for shape in task.shapes.values())] or [WINNER]
    rivals = rivals_of(task)
    yield ["shape", *(f"{name} µs" for name in columns), "floor µs", *(f"{_HEADS[rival]} [95%]" for rival in rivals)]
    for name, shape in task.shapes.items():
        cells = [_cell(column, shape.contenders.get(column), remarks) for column in columns]
        if shape.error:
            cells[0] = f"failed {_mark(one_line(shape.error), remarks)}"
        yield [one_line(name), *cells, f"{shape.floor_us:.1f}", *(ratio_cell(shape.speedups.get(r)) for r in rivals)]
    if len(task.shapes) > 1 and task.speedups:
        yield [
            "geometric mean",
            *[""] * (len(columns) + 1),
            *(ratio_cell(task.speedups.get(r)) for r in rivals),
        ]


def _cell(name: str, entry: Timed | None, remarks: list[str]) -> str:
    if entry is None:
        return "-"
    if entry.time_us is None:
        return "none " + _mark(one_line(f"{name}: {entry.absent}"), remarks)
    if entry.miss:
        remark = f"{name} misses the bound that kernels are held to, with a relative error of {_error(entry)}"
        return f"{_mark(remark, remarks)} {entry.time_us:.1f}"
    return f"{entry.time_us:.1f}"


def _mark(remark: str, remarks: list[str]) -> str:
    if remark not in remarks:
        remarks.append(remark)
    return f"[{remarks.index(remark) + 1}]"


def ratio_cell(ratio: Ratio | None) -> str:
    if ratio is None:
        return "-"
    return f"{'slower ' if ratio.is_loss else '' if ratio.is_gain else 'tie '}{ratio}"


def _error(entry: Timed) -> str:
    return "-" if entry.relative_error is None else f"{entry.relative_error:.1e}"


def _tf32_rows(task: TaskBench, remarks: list[str]) -> Iterator[list[str]]:
    for name, shape in task.shapes.items():
        if best := _fastest_with_tf32(shape):
            cells = {peer: _cell(peer, entry, remarks) for peer, entry in shape.contenders.items()}
            own, other = shape.contenders[WINNER], shape.contenders[best]
            yield [one_line(name), cells[WINNER], _error(own), cells[best], _error(other), best.removesuffix(TF32)]


def _fastest_with_tf32(shape: ShapeBench) -> str | None:
    times = {name: entry.time_us or float("inf") for name, entry in shape.contenders.items() if name.endswith(TF32)}
    return min(times, key=times.__getitem__, default=None)


def _verdict(task: TaskBench, rival: Rival) -> str:
    ratios = {one_line(name): shape.speedups[rival] for name, shape in task.shapes.items() if rival in shape.speedups}
    losses = [f"{name} ({1 / r.value - 1:.0%} more time than {r.over})" for name, r in ratios.items() if r.is_loss]
    ties = [name for name, ratio in ratios.items() if not (ratio.is_gain or ratio.is_loss)]
    who, gains = rival_name(task, rival), ", ".join(name for name in ratios if name not in ties)
    if losses:
        return f"The winner is SLOWER than {who} at {', '.join(losses)}."
    if ties:
        return f"The winner ties with {who} at {', '.join(ties)}" + f", and is faster at {gains}" * bool(gains) + "."
    return f"The winner is faster than {who} at {'every shape' if len(ratios) == len(task.shapes) else gains}."


def rival_name(task: TaskBench, rival: Rival) -> str:
    """A peer that was not timed at some shape may have been the fastest there."""
    timed_with = [shape.contenders for shape in task.shapes.values() if rival in shape.speedups]
    untimed = [peer for peer in USUAL if not all(peer in each and each[peer].time_us for each in timed_with)]
    return RIVAL_NAMES[rival] + f" that was timed (not {', '.join(untimed)})" * bool(rival == "pytorch" and untimed)


def aligned(rows: list[list[str]], words: Container[int] = (0,)) -> list[str]:
    """The columns in `words` stand to the left, and the others to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(index: int, cell: str) -> str:
        gap = " " * (widths[index] - cell_len(cell))
        return cell + gap if index in words else gap + cell

    return ["  ".join(padded(index, cell) for index, cell in enumerate(row)) for row in rows]
