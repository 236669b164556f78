"""Writes the measured tables of docs/performance.md from the bench.json files of `kforge bench`.

A table stands between `<!-- KIND by MODEL: TASK ... -->` and `<!-- end -->`. It is replaced only if the files have
every one of its tasks, timed at every shape, so no loss drops out unseen. Where two files have a task, the later wins.
"""

import argparse
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kforge.bench.result import Bench, Rival, TaskBench
from kforge.bench.table import RIVAL_NAMES, conditions, one_line, ratio_cell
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


KINDS: dict[str, Callable[[Sequence[TaskBench]], Rows]] = {"times": times, "means": means}


def table(kind: str, found: Sequence[tuple[Bench, TaskBench]]) -> str:
    """With a line for each bench that it draws on."""
    head, *rows = KINDS[kind]([task for _, task in found])
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---", *["---:"] * (len(head) - 1)], *rows)]
    sources: dict[str, list[str]] = {}
    for bench, task in found:
        source = f"{conditions(bench)}, {bench.date[:10]}: `{one_line(bench.command)}`"
        sources.setdefault(source, []).append(f"`{task.task}`")
    notes = [f"- {', '.join(names)}: {source}" for source, names in sources.items()] if len(sources) > 1 else sources
    return "\n".join(["", *lines, "", *notes, "", ""])


def rewrite(page: str, benches: Sequence[Bench], say: Callable[[str], None] = print) -> str:
    # A task has a mean over PyTorch only if that was timed at each of its shapes.
    timed = {(task.model, task.task): (bench, task) for bench in benches for task in bench.tasks}
    timed = {key: found for key, found in timed.items() if "pytorch" in found[1].speedups}

    def replace(match: re.Match[str]) -> str:
        model, names = match["model"], match["tasks"].split()
        if missing := [name for name in names if (model, name) not in timed]:
            say(f"Kept the table with {names[0]} by {model}: no times beside PyTorch for {', '.join(missing)}")
            return match[0]
        say(f"Wrote the table with {names[0]} by {model}. Check the text that quotes it, in the README too.")
        return match[1] + table(match["kind"], [timed[model, name] for name in names]) + match[5]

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
