"""The endpoints that this user has named for a run. A key goes to no other, whatever a run's log says.

The same list has a digest of each command that the user has named as a Coder, and no other is run.
"""

import contextlib
import hashlib
import json
from pathlib import Path

import platformdirs


def remember(address: str) -> None:
    """Adds the address to those that the user has named. If that fails, `resume` asks for it again."""
    if not is_named(address):
        with contextlib.suppress(OSError):
            _path().parent.mkdir(parents=True, exist_ok=True)
            with _path().open("a", encoding="utf-8") as file:
                file.write(f"{address.rstrip('/')}\n")


def of_command(command: str, nonce: str) -> str:
    """A command's entry in that list. Many users have the same command line, so it includes the run's nonce."""
    return f"command:{hashlib.sha256(json.dumps([command, nonce]).encode()).hexdigest()}"


def is_named(address: str) -> bool:
    try:
        return address.rstrip("/") in _path().read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return False


def _path() -> Path:
    return platformdirs.user_data_path("kforge") / "endpoints.txt"
