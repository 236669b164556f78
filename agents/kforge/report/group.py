"""A group for `show` and `report`: the sum, its own sections, and each of its runs as any other run."""

import re
from collections.abc import Iterator

from markupsafe import Markup

from kforge.bench.table import one_line
from kforge.report.files import peers_of
from kforge.report.lines import Line, ending_lines, run_lines, table_lines
from kforge.report.page import audited, document, run_body
from kforge.runs import events as ev
from kforge.runs.group.pair import Pair
from kforge.runs.group.state import Group
from kforge.runs.group.text import outcome, outcome_rows
from kforge.runs.history import History
from kforge.runs.result import GroupResult
from kforge.runs.text.why import why


def group_lines(group: Group, result: GroupResult) -> Iterator[Line]:
    for name, history in group.histories.items():
        own = result.runs[name].model_copy(update={"run": str(group.run_of(name))})
        yield from [*run_lines(history, own, in_group=True), Line()]
    yield Line(one_line(f"{group.name}: {group.description}".removesuffix(": ")), "bold")
    for section in group.sections():
        yield Line(one_line(section.text))
        yield from [Line(), *table_lines(section.rows, section.texts)] if section.rows else ()
    yield from [Line(), *table_lines(rows)] if (rows := outcome_rows(result)) else ()
    yield from [Line(), *ending_lines(result)]


def group_page(group: Group, result: GroupResult) -> str:
    def body(name: str, history: History) -> Markup:
        """One run's HTML, with its name before each id. Users' and models' text is escaped, so it cannot match."""
        return Markup(re.sub(r' (id="|href="#)', rf" \1{name}-", run_body(group.run_of(name), history)))

    task = group.task if isinstance(group, Pair) else None  # a bench times a pair, and no other group
    return document(
        "group.html.jinja",
        group=group,
        task=task,
        result=result,
        rows=outcome_rows(result),
        outcome=outcome(result),
        audited=audited(result),
        peers=task and peers_of(group.folder, History(ev.Started(version=group.started.version, task=task))),
        whys={name: why(history) for name, history in group.histories.items()},
        bodies={name: body(name, history) for name, history in group.histories.items()},
    )
