"""`bench.csv`: a row for each KernelBench problem."""

import csv
import io

from kforge.bench.result import Bench
from kforge.bench.table import one_line
from kforge_toolchain.peers.dispatch import WINNER
from kforge_toolchain.peers.lineup import PYTORCH

_TIMED = (WINNER, *PYTORCH)


def sheet(bench: Bench) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    times = [f"{name}_us" for name in _TIMED]
    writer.writerow(["level", "problem", "solved", "speedup", *times, "minutes", "shortcut", "error"])
    for task, problem in ((each, each.problem) for each in bench.tasks if each.problem):
        shape = next(iter(task.shapes.values()), None)
        found = {name: each.time_us for name, each in shape.contenders.items()} if shape else {}
        speedup, error = task.solved_speedup, task.error or (shape.error if shape else None)
        figures = [speedup is not None, 1 if speedup is None else round(speedup, 4) or None, *map(found.get, _TIMED)]
        writer.writerow(
            [_text(problem.level), _text(task.task), *figures, problem.minutes, problem.shortcut, _text(error)]
        )
    return text.getvalue()


def _text(text: str | None) -> str:
    """A spreadsheet would run some as formulas."""
    line = one_line(text or "")
    return "'" * line.startswith(("=", "+", "-", "@")) + line
