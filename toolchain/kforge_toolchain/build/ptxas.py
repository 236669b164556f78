"""Reads the statistics that `ptxas -v` prints, and what the PTX shows of tensor cores."""

import re

from kforge_toolchain.build.symbols import demangle
from kforge_toolchain.outcomes import Built, KernelStats, Matrix

_SLOWDOWN = re.compile(r"\(C75\d\d\).*|Potential Performance Loss.*")


def read_statistics(log: str, ptx: str) -> Built:
    entries = re.split(r"\.entry\s+([\w$]+)", ptx)[1:]
    code = dict(zip(entries[::2], entries[1::2], strict=True))
    sections = re.split(r"Compiling entry function '([^']+)'", log)[1:]
    symbols = sections[::2]
    kernels = tuple(
        map(_kernel, symbols, demangle(symbols), sections[1::2], (code.get(symbol, "") for symbol in symbols))
    )
    notes = [note[:300] for note in dict.fromkeys(_SLOWDOWN.findall(log))]
    notes += [f"{kernel.name} spills {kernel.spill_bytes} bytes a thread" for kernel in kernels if kernel.spill_bytes]
    return Built(kernels=kernels, notes=tuple(dict.fromkeys(notes))[:12])


def short_name(demangled: str) -> str:
    return re.sub(r"(\(anonymous namespace\)|\w+)::", "", demangled).partition("<")[0]


def _kernel(symbol: str, demangled: str, section: str, code: str) -> KernelStats:
    def number(pattern: str) -> int:
        match = re.search(pattern, section)
        return int(match[1]) if match else 0

    return KernelStats(
        symbol=symbol,
        name=short_name(demangled),
        registers=number(r"Used (\d+) registers"),
        shared_bytes=number(r"(\d+) bytes smem"),
        stack_bytes=number(r"(\d+) bytes stack frame"),
        spill_bytes=number(r"(\d+) bytes spill stores"),
        matrix=_matrix(code),
    )


def _matrix(code: str) -> Matrix | None:
    """The newest kind of tensor-core instruction in it."""
    if "tcgen05.mma" in code:
        return "tcgen05"
    return "wgmma" if "wgmma.mma" in code else "mma" if re.search(r"\bmma\.", code) else None
