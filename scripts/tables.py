"""Writes the measured tables of docs/performance.md from the bench.json files of `kforge bench`.

A table stands between `<!-- KIND by MODEL: TASK ... -->` and `<!-- end -->`. It is replaced only if the files have
every one of its tasks, timed at every shape, so no loss drops out unseen. Where two files have a task, the later wins.
A table of the kind `levels` names folders of KernelBench problems, and takes each from a bench that has finished.
"""

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kforge.bench.problems import Level
from kforge.bench.result import Bench, Rival, TaskBench
from kforge.bench.table import RIVAL_NAMES, conditions, level_rows, one_line, ratio_cell
from kforge_toolchain.peers.dispatch import WINNER
from kforge_toolchain.peers.lineup import USUAL

PAGE = Path(__file__).parent.parent / "docs/performance.md"
TABLE = re.compile(r"(<!-- (?P<kind>\w+) by (?P<model>\S+): (?P<tasks>[^>]+) -->\n).*?(<!-- end -->)", re.DOTALL)
Rows = Iterator[list[str]]


def times(tasks: Sequence[TaskBench]) -> Rows:
    """A row for each shape."""
    columns = (WINNER, *USUAL)
    yield ["task", *columns, "floor", f"over {RIVAL_NAMES['pytorch']}"]
    for task in tasks:
        for name, shape in task.shapes.items():
            label = f"`{task.task}`" + (f", {one_line(name)}" if len(task.shapes) > 1 else "")
            found = {contender: entry.time_us for contender, entry in shape.contenders.items()}
            cells = [f"{found[each]:.1f}" if found.get(each) else "-" for each in columns]
            yield [label, *cells, f"{shape.floor_us:.1f}", ratio_cell(shape.speedups["pytorch"])]


def means(tasks: Sequence[TaskBench]) -> Rows:
    """A row for each task, with its worst shape beside each geometric mean."""
    rivals: tuple[Rival, ...] = ("pytorch", "cublaslt")
    yield ["task", "shapes", *(head for rival in rivals for head in (f"over {RIVAL_NAMES[rival]}", "worst"))]
    for task in tasks:
        row = [f"`{task.task}`", str(len(task.shapes))]
        for rival in rivals:
            if rival in task.speedups:
                worst = min(shape.speedups[rival].value for shape in task.shapes.values())
                row += [ratio_cell(task.speedups[rival]), f"{worst:.2f}x"]
            else:
                row += ["-", "-"]
        yield row


def timed_tasks(bench: Bench, model: str) -> dict[str, TaskBench]:
    """A task has a mean over PyTorch only if that was timed at each of its shapes."""
    return {task.task: task for task in bench.tasks if task.model == model and "pytorch" in task.speedups}


def timed_levels(bench: Bench, model: str) -> dict[str, Level]:
    """A problem that failed before its run began has no model."""
    is_whole = bench.finished and {task.model for task in bench.tasks} - {None} == {model}
    return {level.name: level for level in bench.levels if is_whole and level.geometric_mean}


class Kind(NamedTuple):
    find: Callable[[Bench, str], Mapping[str, Any]]
    rows: Callable[[Sequence[Any]], Iterable[list[str]]]


KINDS = {"times": Kind(timed_tasks, times), "means": Kind(timed_tasks, means), "levels": Kind(timed_levels, level_rows)}


def table(rows: Iterable[list[str]], benches: Mapping[str, Bench]) -> str:
    """With a line for each bench that it draws on."""
    head, *body = rows
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---", *["---:"] * (len(head) - 1)], *body)]
    sources: dict[str, list[str]] = {}
    for name, bench in benches.items():
        source = f"{conditions(bench)}, {bench.date[:10]}: `{one_line(bench.command)}`"
        sources.setdefault(source, []).append(f"`{name}`")
    notes = [f"- {', '.join(names)}: {source}" for source, names in sources.items()] if len(sources) > 1 else sources
    return "\n".join(["", *lines, "", *notes, "", ""])


def rewrite(page: str, benches: Sequence[Bench], say: Callable[[str], None] = print) -> str:
    def replace(match: re.Match[str]) -> str:
        kind, model, names = KINDS[match["kind"]], match["model"], match["tasks"].split()
        found = {name: (bench, each) for bench in benches for name, each in kind.find(bench, model).items()}
        if missing := [name for name in names if name not in found]:
            say(f"Kept the table with {names[0]} by {model}: no times beside PyTorch for {', '.join(missing)}")
            return match[0]
        say(f"Wrote the table with {names[0]} by {model}. Check the text that quotes it, in the README too.")
        rows = kind.rows([found[name][1] for name in names])
        return match[1] + table(rows, {name: found[name][0] for name in names}) + match[5]

    return TABLE.sub(replace, page)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="bench.json")
    parser.add_argument("--page", type=Path, default=PAGE, help="another page to write to")
    options = parser.parse_args(arguments)
    benches = []
    for path in options.files:
        try:
            benches.append(Bench.model_validate_json(path.read_bytes()))
        except OSError as error:
            parser.error(str(error))
        except ValueError:
            parser.error(f"{path} is not the bench.json of `kforge bench`")
    try:
        options.page.write_text(rewrite(options.page.read_text(encoding="utf-8"), benches), encoding="utf-8")
    except OSError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])
