"""The `kforge` command."""

from kforge.cli import commands, compare, export, init, show  # noqa: F401
from kforge.cli.app import main

__all__ = ["main"]
