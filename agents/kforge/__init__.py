"""Agents that refine CUDA kernels. The names in `__all__` are the whole public API; see docs/commands.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kforge.bench.comparison import Comparison, Contender
    from kforge.pytorch.entry import compile
    from kforge.runs.result import Result
    from kforge.workflows.check import CheckResult, check
    from kforge.workflows.compare.main import compare
    from kforge.workflows.export import ExportResult, export, load
    from kforge.workflows.optimize.main import optimize, resume
    from kforge_toolchain.errors import InputError, KforgeError, MachineError

__version__ = "0.1.0"
__all__ = [
    "CheckResult",
    "Comparison",
    "Contender",
    "ExportResult",
    "InputError",
    "KforgeError",
    "MachineError",
    "Result",
    "check",
    "compare",
    "compile",
    "export",
    "load",
    "optimize",
    "resume",
]

# Loaded on first use, since LangGraph alone takes a second.
_HOMES = {
    "kforge.bench.comparison": ("Comparison", "Contender"),
    "kforge.pytorch.entry": ("compile",),
    "kforge.runs.result": ("Result",),
    "kforge.workflows.check": ("CheckResult", "check"),
    "kforge.workflows.compare.main": ("compare",),
    "kforge.workflows.export": ("ExportResult", "export", "load"),
    "kforge.workflows.optimize.main": ("optimize", "resume"),
    "kforge_toolchain.errors": ("InputError", "KforgeError", "MachineError"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'kforge' has no attribute {name!r}")
