"""Finds hand edits of a run's `best.cu` and `include/`. It only reads."""

from pathlib import Path

from kforge.runs.folder import edits_of, read_history
from kforge.runs.group.folder import read_group
from kforge.runs.own_files import BEST, OwnFiles
from kforge.runs.text.edits import in_place_note


def edit_notes(folder: Path) -> list[str]:
    """An export or a benchmark takes the winner from the log. These notes name the edits that it so ignores."""
    if not (group := read_group(folder)):
        names = edits_of(folder, read_history(folder))
        return [in_place_note(folder, names)] if names else []
    notes = [note for name in group.folders for note in edit_notes(group.run_of(name))]
    if OwnFiles(folder, [group.best_file() or ""]).is_edited(BEST):
        notes.append(in_place_note(folder, [BEST]))
    return notes
