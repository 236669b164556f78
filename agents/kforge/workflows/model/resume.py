"""Goes on with the searches of a model's run. The model is not there, so its next start tries the new winners."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

from kforge.runs import events as ev
from kforge.runs.folder import read_history
from kforge.runs.group.folder import GroupWriter, read_result
from kforge.runs.group.model import Model
from kforge.runs.group.pair import read_pair
from kforge.runs.result import Result
from kforge.workflows.model.store import Store
from kforge.workflows.model.winners import Unfinished, ending, keep
from kforge.workflows.optimize.settings import Options

_NEXT = "the new winners are stored, and the model's next start tries them; the step's figures here are from before"


def resume_model(
    folder: Path, options: Options, go_on: Callable[[Path, Options], Result], say: Callable[[str], None]
) -> Result:
    """Finished searches rest while another is not, unless there is more budget. They share minutes and dollars."""
    with contextlib.closing(GroupWriter(folder, say=say)) as writer:
        model = writer.group
        assert isinstance(model, Model)
        due = [
            x for x in model.searches if options.adds_budget or read_result(folder / x.run, x.run).status != "finished"
        ]
        due = due or model.searches
        cost, minutes = (limit and limit / max(len(due), 1) for limit in (options.max_cost, options.max_minutes))
        writer.log(ev.Ended(status="running"))
        try:
            for each in due:
                say(f"The {each.region} region")
                run = model.folder / each.run
                result = go_on(run, dataclasses.replace(options, max_cost=cost, max_minutes=minutes))
                try:
                    if result.device:
                        pair = read_pair(run)
                        history = read_history(pair.run_of("forward") if pair else run)
                        keep(result, each.key, each.shapes, Store(history.here.device))
                        writer.note(_NEXT)
                except Unfinished as error:
                    writer.note(*[f"{each.region}: {error}"] * (not error.is_waiting))
            writer.log(ending(writer))
        finally:
            writer.derive()
        return writer.result
