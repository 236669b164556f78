"""The failures that end a command. A kernel's own faults are results instead: see `jobs.Failure`."""


class KforgeError(Exception):
    """A failure whose message names the cause, and is shown without a traceback."""

    exit_status = 1


class InputError(KforgeError):
    """The user's files or arguments are at fault."""

    exit_status = 2


class MachineError(KforgeError):
    """This machine, or the model's endpoint, cannot do what was asked."""

    exit_status = 3
