"""An export gets the module named below, whole, in the place of this file."""

from kforge_toolchain.task.windows import Windows

__all__ = ["Windows"]
