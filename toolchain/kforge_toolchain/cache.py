"""A cache of folders that are either whole or absent."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs
from filelock import FileLock

from kforge_toolchain.errors import MachineError


def cache_root() -> Path:
    return Path(os.environ.get("KFORGE_CACHE") or platformdirs.user_cache_dir("kforge")).absolute()


def cached_folder(kind: str, key: Sequence[str], fill: Callable[[Path], None]) -> Path:
    """The folder for `key`, which `fill` makes on first use. If `fill` raises or is killed, nothing is kept.

    The lock is the kernel's, so it ends with its holder.
    """
    folder = cache_root() / kind / hashlib.sha256(json.dumps(list(key)).encode()).hexdigest()[:32]
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                for leftover in folder.parent.glob(f"{folder.name}.draft*"):
                    shutil.rmtree(leftover, ignore_errors=True)
                # The name is this process's own, as a killed build's compiler may still be writing to its draft.
                draft = folder.with_suffix(f".draft{os.getpid()}")
                draft.mkdir()
                try:
                    fill(draft)
                    draft.rename(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise MachineError(f"cannot build in {folder.parent}: {error}. KFORGE_CACHE names another folder") from None
    return folder
