"""The `kforge` command."""

from kforge.cli import commands  # noqa: F401
from kforge.cli.app import main

__all__ = ["main"]
