"""The lock that gives a card to one kforge process at a time."""

import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock

from kforge_toolchain.device import Device


def card_lock(device: Device) -> BaseFileLock:
    """Keeps out other kforge processes, of any user: even a check would disturb their times."""
    return FileLock(Path(tempfile.gettempdir(), f"kforge-{device.uuid}.lock"), mode=0o666)
