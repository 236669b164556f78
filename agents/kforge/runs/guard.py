"""Undoes what a user's command writes into a run's folder.

While the command runs, a copy of the folder lies in kforge's data folder, and the run's events go to both. After a kill
that copy is still there: the log is read from it, and the next writer restores the folder first.
"""

import contextlib
import filecmp
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from kforge.runs.disk import LOG, Log, group_kind, guard_of, trusted_log, writing
from kforge.runs.folder import Run
from kforge_toolchain.errors import InputError

_MOST_NAMED = 5


@contextlib.contextmanager
def guarded(run: Run) -> Iterator[None]:
    """Within this context the run may only log events; other writes are undone. A group is guarded whole."""
    folder = run.folder.resolve()
    root = folder.parent if group_kind(folder.parent) else folder
    guard = guard_of(root)
    with _locked(guard, root):
        with writing(guard):
            shutil.rmtree(draft := guard.with_suffix(".draft"), ignore_errors=True)
            shutil.copytree(root, draft, symlinks=True)
            draft.rename(guard)
        try:
            with run.mirrored(guard / folder.relative_to(root) / LOG):
                yield
        finally:
            note = _restore(root)
    if note:
        run.note(note)


def recover(folder: Path) -> list[str]:
    """Undoes the writes of a command that a kill interrupted, before the run is opened. Returns the notes."""
    notes = []
    for root in (folder.resolve().parent, folder.resolve()):
        if guard_of(root).is_dir():
            with _locked(guard_of(root), root):
                for log in (*root.glob(LOG), *root.glob(f"*/{LOG}")):
                    trusted_log(log.parent)
                notes.append(_restore(root))
    return list(filter(None, notes))


@contextlib.contextmanager
def _locked(guard: Path, root: Path) -> Iterator[None]:
    with writing(guard):
        guard.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        held = FileLock(guard.with_suffix(".lock")).acquire(blocking=False)
    except Timeout:
        raise InputError(f"{root}: another kforge is working on this run") from None
    with held:
        yield


def _restore(root: Path) -> str | None:
    """Nothing is lost: a file that was changed or added moves to a new folder in `edits/`."""
    copy, folders = guard_of(root), (root / "edits" / str(number) for number in itertools.count(1))
    with writing(root):
        before, now = _files(copy), _files(root)
        changed = sorted(name for name in before | now if not _is_same(copy / name, root / name))
        kept = [name for name in changed if _is_plain(root / name) and name in now and not _is_behind(name, copy, root)]
        for name in now.intersection(changed) - {*kept}:
            (root / name).unlink()
        aside = next(each for each in folders if not each.exists())
        for name in kept:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).rename(aside / name)
        for name in before.intersection(changed):
            shutil.rmtree(root / name, ignore_errors=True)  # a folder in its place, and by now an empty one
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(copy / name, root / name, follow_symlinks=False)
            if name.name == LOG:
                Log.reopen(root / name)
        shutil.rmtree(spent := copy.with_suffix(".draft"), ignore_errors=True)
        copy.rename(spent)  # at once, or a kill would leave half a copy to restore from
        shutil.rmtree(spent)
    if not (named := [name for name in changed if name in kept or name.name != LOG or name not in now]):
        return None
    names = ", ".join(map(str, named[:_MOST_NAMED])) + ", ..." * (len(named) > _MOST_NAMED)
    where = f" What was written is kept in {aside.relative_to(root)}/" * bool(kept)
    return f"the run's folder was changed while the Coder's command ran, and is restored: {names}.{where}"


def _files(root: Path) -> set[Path]:
    """Links count as files, and are not followed."""
    paths = (Path(parent, name) for parent, folders, files in os.walk(root) for name in (*folders, *files))
    return {path.relative_to(root) for path in paths if path.is_symlink() or not path.is_dir()}


def _is_plain(path: Path) -> bool:
    return path.is_file() and path.resolve() == path


def _is_same(old: Path, new: Path) -> bool:
    if old.is_symlink():
        return new.is_symlink() and old.readlink() == new.readlink()
    filecmp.clear_cache()
    return old.is_file() and _is_plain(new) and filecmp.cmp(old, new, shallow=False)


def _is_behind(name: Path, copy: Path, root: Path) -> bool:
    """An event goes to the copy first, so a kill may leave the log itself one short."""
    is_log = name.name == LOG and (copy / name).is_file()
    return is_log and (copy / name).read_bytes().startswith((root / name).read_bytes())
