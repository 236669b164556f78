"""An export gets the module named below, whole, in the place of this file."""

from kforge_toolchain.task.dims import FormulaError, evaluate, names_in, tidy

__all__ = ["FormulaError", "evaluate", "names_in", "tidy"]
