"""What pauses a run, so that `resume` can go on with it."""

from kforge_toolchain.errors import KforgeError


class Waiting(KforgeError):
    """The run cannot go on here, and has lost nothing."""

    exit_status = 4


class Spent(Exception):
    """The budget is spent. The attempt stays open, and goes on when the run has a new one."""
