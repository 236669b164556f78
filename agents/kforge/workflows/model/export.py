"""A model's winners as a store of their own, for a machine that does not search."""

from collections.abc import Sequence
from pathlib import Path

from kforge.runs.group.model import Model
from kforge.workflows.model.store import card_folders, entries_in, store_root, verdicts_in
from kforge_toolchain.errors import InputError


def store_files(models: Sequence[Model]) -> dict[str, bytes]:
    """All that this machine's store has for their regions, on any card, and the outcomes of their graphs."""
    root, paths = store_root(), list[Path]()
    for model in models:
        keys = {each.key for each in model.searches} | {key for graph in model.graphs for key in graph.region_keys}
        found = [each for card in card_folders() for key in keys for each in entries_in(card, key)]
        if not any(each.entry.package for each in found):
            raise InputError(
                f"{model.folder}: {root} holds no winner for this model. Export it where it was searched, or name "
                "that store in KFORGE_WINNERS. `kforge resume` stores the winners of a run that has searched"
            )
        paths += (path for each in found for path in each.folder.rglob("*") if path.is_file())
        paths += (path for card in card_folders() for path, own in verdicts_in(card) if own.tried in model.graphs)
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
