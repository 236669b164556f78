"""Tells a race in the user's own shared memory from a report on memory that the user cannot touch."""

import re

from kforge_toolchain.source import Source

_ACCESS = re.compile(r"access at (?:void )?([\w:]+)(.*)")
_OF_TRITON = re.compile(r"\+0x\w+ in \S+\.py:")  # its names have no parameters
_OF_A_LIBRARY = re.compile(r"at::|at_cuda|cutlass|cublas|cudnn|nvjet|sm\d+_|pytorch_")
_BY_HAND = re.compile(r"^\s*(from|import)\s.*\b(gluon|tlx|numba|cutlass)\b", re.MULTILINE)


def is_not_its_own(report: str, source: Source) -> bool:
    """Triton's compiler places all shared memory and barriers, so no change to the kernel's text need mend these."""
    code = "\n".join(source.files.values())

    def is_managed(function: str, rest: str) -> bool:
        if re.search(rf"__(global|device)__[^;{{}}]*\b{function.rpartition('::')[2]}\s*[(<]", code):
            return False
        return not _BY_HAND.search(code) if _OF_TRITON.match(rest) else bool(_OF_A_LIBRARY.match(function))

    accesses = _ACCESS.findall(report)
    return bool(source.entry and accesses) and all(is_managed(*each) for each in accesses)
