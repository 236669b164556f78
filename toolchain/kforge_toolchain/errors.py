"""The failures that end a command. A kernel's own faults are results instead: see `jobs.Failure`."""

import errno


class KforgeError(Exception):
    """A failure whose message names the cause, and is shown without a traceback."""

    exit_status = 1


class InputError(KforgeError):
    """The user's files or arguments are at fault."""

    exit_status = 2


class MachineError(KforgeError):
    """This machine, or the model's endpoint, cannot do what was asked."""

    exit_status = 3


def is_disk_full(error: OSError) -> bool:
    """A quota and a limit on the size of files count too."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cannot_write(path: object, error: OSError, remedy: str) -> KforgeError:
    """The error for a path that the user chose. A full disk is the machine's fault, and gets no `remedy`."""
    if is_disk_full(error):
        return MachineError(f"{path}: cannot write here: {error.strerror}. Free some space")
    return InputError(f"{path}: cannot write here: {error.strerror}. {remedy}")
