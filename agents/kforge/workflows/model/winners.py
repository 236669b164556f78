"""Puts what a region's search has come to into the store."""

from pathlib import Path

from kforge.runs import events as ev
from kforge.runs.folder import read_history, source_of
from kforge.runs.group.folder import GroupWriter, read_result
from kforge.runs.group.model import Model
from kforge.runs.group.pair import read_pair
from kforge.runs.result import STOP_REASONS, Result
from kforge.workflows.export import export
from kforge.workflows.model.store import EXPORT, Entry, Found, Shapes, Store
from kforge_toolchain.errors import KforgeError


class Unfinished(KforgeError):
    """A search has stopped without a winner, and could go on."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.message or "its search is unfinished")
        self.is_waiting = result.status == "waiting"
        self.had_no_time = STOP_REASONS["minutes"] in str(self)


def keep(result: Result, key: str, shapes: Shapes, store: Store) -> Found:
    """Stores a search's winner, or that it has none. Raises `Unfinished`."""
    if result.status not in ("finished", "failed"):
        raise Unfinished(result)
    if result.verdict != "correct" or result.status == "failed":
        reason = result.message or "its kernels could not be checked"
        return refuse(store, key, Entry(shapes=shapes, coder=result.model, reason=reason))
    run, package = Path(result.run), f"region_{key}"
    entry = Entry(
        shapes=shapes,
        coder=result.model,
        package=package,
        time_us=sum(result.times_us.values()) if result.times_us else None,
    )
    if result.device == "cpu":
        pair = read_pair(run)
        folders = {f"{package}_{name}": pair.run_of(name) for name in pair.folders} if pair else {package: run}
        for name, folder in folders.items():
            history = read_history(folder)
            assert history.leader is not None
            entry.emulated[name] = history.task, source_of(folder, history, history.leader)
    with store.draft(key) as draft:
        export(run, out=draft / EXPORT, name=package)
        return store.add(draft, entry)


def refuse(store: Store, key: str, entry: Entry) -> Found:
    """Stores why a region has no kernel, so that it is not tried again."""
    with store.draft(key) as draft:
        return store.add(draft, entry)


def ending(writer: GroupWriter) -> ev.Ended:
    """Of a model's run. A search that has failed or stopped costs only its region's gain."""
    assert isinstance(writer.group, Model)
    results = (read_result(writer.group.folder / each.run, each.run) for each in writer.group.searches)
    waiting = [each.message for each in results if each.status == "waiting"]
    return ev.Ended(status="waiting", message=waiting[0]) if waiting else ev.Ended(status="finished")
