"""The one name that an export's C functions, files, CMake target and Python package share."""

import keyword
import re
import sys

from kforge_toolchain.errors import InputError
from kforge_toolchain.source import Source

_FORM = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,79}")
# The folder goes on the paths of a compiler, a linker and Python, where it must hide nothing.
_TAKEN = frozenset(
    """kernel include portable build check kforge numpy cupy cupyx ml_dtypes torch all clean help install package
    c m dl rt gcc pthread cudart cudadevrt cublas cusparse cufft cusolver curand cudnn mma
    alloca assert complex ctype endian error features fenv float inttypes limits malloc memory sched setjmp stdarg
    stdbool stddef stdint stdio stdlib strings threads unistd wchar wctype
    builtin_types channel_descriptor cooperative_groups device_types driver_functions driver_types library_types
    surface_types texture_types vector_functions vector_types""".split()
)


def export_name(task: str, source: Source, wanted: str | None) -> str:
    """`wanted`, or else the task's name as near as it can be had."""
    if wanted is not None:
        if not _FORM.fullmatch(wanted):
            raise InputError(f"the name {wanted!r} must be a letter and then up to 79 ASCII letters, digits or _")
        if _is_taken(wanted, source):
            raise InputError(f"the name {wanted!r} is that of a keyword, module or header; try '{wanted}_op'")
        return wanted
    name = "_".join(re.findall(r"[A-Za-z0-9]+", task))[:64].rstrip("_") or "op"
    name = name if name[0].isalpha() else f"op_{name}"
    while _is_taken(name, source):
        name += "_op"
    return name


def _is_taken(name: str, source: Source) -> bool:
    known = name in _TAKEN or name in sys.stdlib_module_names or keyword.iskeyword(name)
    return (
        known
        or bool(re.fullmatch(r"cuda(_(?!.*op$).*)?|sm_\d+", name))
        or bool({f"{name}.h", f"{name}.cu"} & {*source.headers})
    )
