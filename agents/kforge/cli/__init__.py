"""The `kforge` command."""

from kforge.cli.commands import main

__all__ = ["main"]
