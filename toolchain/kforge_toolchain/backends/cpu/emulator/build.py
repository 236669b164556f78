"""Builds a kernel file for the CPU: preprocess, rewrite, compile, and link to the runtime."""

import functools
import hashlib
import platform
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kforge_toolchain.backends.cpu.emulator.errors import Unsupported
from kforge_toolchain.backends.cpu.emulator.rewrite import rewrite
from kforge_toolchain.build.nvcc import Nvcc, find_nvcc
from kforge_toolchain.cache import cached_folder
from kforge_toolchain.device import Device
from kforge_toolchain.process import run_bounded
from kforge_toolchain.source import MAIN, Source

SOURCES = "kfemu-sources"  # the folder of the user's files, by which their lines are known in the debug information

_HERE = Path(__file__).parent
_SECONDS = 180
_MARKED_FEATURE = re.compile(rb"kfemu-unsupported:([^\0]+)")

_COMMON_FLAGS = ("-std=gnu++17", "-fPIC", "-w", "-fno-strict-aliasing", "-fcf-protection=none", "-U_FORTIFY_SOURCE")
_KERNEL_FLAGS = (
    *("-O2", "-g1", "-fvisibility=hidden", "-fno-math-errno", "-ftrack-macro-expansion=0"),
    # Unrolled, a loop over a thread's few registers tests their alignment once. Scheduling only lengthens the build.
    *("-fpeel-loops", "--param=max-completely-peel-times=4", "-fno-schedule-insns2"),
    # Kernels lean on behaviour that C++ leaves undefined and that a GPU makes harmless.
    *("-fwrapv", "-fno-aggressive-loop-optimizations", "-fno-delete-null-pointer-checks"),
    # The runtime handles these checks itself. A large frame must not step over its stack's guard.
    *("-fsanitize=alignment,shift-exponent,return", "-fstack-clash-protection"),
    # The runtime knows a kernel, and a call's line, by the return address. It may leave a static's initialiser.
    *("-fno-optimize-sibling-calls", "-fno-reorder-blocks-and-partition", "-fno-threadsafe-statics"),
    *("-ffunction-sections", "-fdata-sections"),
)
_VOLATILE_FLAGS = (
    "-fsanitize=thread",
    "--param=tsan-distinguish-volatile=1",
    "--param=tsan-instrument-func-entry-exit=0",
)

_ENTRY = """\
#include "prelude.h"
#define __CUDA_ARCH__ {capability}0
#define __CUDA_ARCH_LIST__ {capability}0
#if {capability} >= 90
#define __CUDA_ARCH_SPECIFIC__ {capability}0
#define __CUDA_ARCH_FAMILY_SPECIFIC__ {capability}0
#define __CUDA_ARCH_FEAT_SM{capability}_ALL 1
#endif
#pragma GCC visibility push(default)
#include "signature.h"
extern "C" void kfemu_call_launch(void* arguments) {{ kfemu::call_unpacked(launch, static_cast<void**>(arguments)); }}
#pragma GCC visibility pop
#include "{sources}/{main}"
"""


@dataclass(frozen=True)
class Emulation:
    """`unsupported` names features in the file's reachable code that would end a run, if one came to them."""

    library: Path
    unsupported: tuple[str, ...]


def build_emulated(source: Source, signature_header: str, device: Device) -> Emulation:
    """For a source that nvcc has accepted: whatever g++ refuses is then the emulator's limit, not the kernel's."""
    nvcc = find_nvcc(device.arch)
    with ThreadPoolExecutor() as pool:
        building = pool.submit(_runtime, nvcc)
        prelude, runtime = _prelude(nvcc), building.result()

    def fill(folder: Path) -> None:
        source.write(folder / SOURCES)
        (folder / "signature.h").write_text(signature_header)
        (folder / "entry.cpp").write_text(_ENTRY.format(capability=device.capability, sources=SOURCES, main=MAIN))
        _compile(folder, nvcc, prelude)
        (folder / "exports").write_text("{ global: launch; workspace_bytes; kfemu_call_launch; local: *; };")
        options = "-Wl,--gc-sections,--no-undefined,--version-script=exports,--wrap=__assert_fail,--no-as-needed"
        _gxx(["-shared", options, "kernel.o", runtime, "-o", "kernel.so"], folder)
        (folder / "kernel.o").unlink()

    key = [source.digest, signature_header, device.arch, str(prelude), str(runtime), _digest("*.py")]
    library = cached_folder("emulated", key, fill) / "kernel.so"
    features = {feature.decode() for feature in _MARKED_FEATURE.findall(library.read_bytes())}
    return Emulation(library, tuple(sorted(features)))


def _compile(folder: Path, nvcc: Nvcc, prelude: Path) -> None:
    """The rewriter works between the preprocessor and the compiler, where macros are gone and lines are marked."""
    flags = _kernel_flags(nvcc)
    _gxx([*flags, "-I", prelude, "-I", SOURCES, "-E", "-fpch-preprocess", "entry.cpp", "-o", "kernel.ii"], folder)
    rewritten = rewrite((folder / "kernel.ii").read_text(encoding="utf-8", errors="replace"))
    (folder / "kernel.ii").write_text(rewritten.text, encoding="utf-8")
    _gxx([*flags, *(_VOLATILE_FLAGS if rewritten.uses_volatile else ()), "-c", "kernel.ii", "-o", "kernel.o"], folder)
    (folder / "kernel.ii").unlink()


def _prelude(nvcc: Nvcc) -> Path:
    """The folder of the precompiled prelude."""
    flags = _kernel_flags(nvcc)

    def fill(folder: Path) -> None:
        (folder / "prelude.h").write_text("#include <kfemu/prelude.h>\n")
        _gxx([*flags, "-x", "c++-header", "prelude.h", "-o", "prelude.h.gch"], folder)

    return cached_folder("emulator", ["prelude", nvcc.identity, _digest("include/**/*.h"), *flags], fill)


def _runtime(nvcc: Nvcc) -> Path:
    flags = [*_flags(nvcc), "-O3", "-shared", "-fno-semantic-interposition"]

    def fill(folder: Path) -> None:
        parts = sorted(_HERE.glob("runtime/*.cpp"))
        (folder / "runtime.cpp").write_text("".join(f"#include <{part.name}>\n" for part in parts))
        # With a version on each symbol, a real CUDA runtime in the same process cannot answer in this one's place.
        (folder / "exports").write_text("KFEMU { global: *; };")
        options = "-Wl,--version-script=exports,-Bsymbolic-functions,-z,now"
        _gxx([*flags, "-I", _HERE / "runtime", options, "runtime.cpp", "-ldl", "-o", "runtime.so"], folder)

    key = ["runtime", nvcc.identity, _digest("runtime/*"), _digest("include/kfemu/runtime.h"), *flags]
    return cached_folder("emulator", key, fill) / "runtime.so"


def _flags(nvcc: Nvcc) -> list[str]:
    return [*_COMMON_FLAGS, *_processor_flags(), "-isystem", str(_HERE / "include"), "-isystem", str(nvcc.include)]


def _kernel_flags(nvcc: Nvcc) -> list[str]:
    return [*_flags(nvcc), *_KERNEL_FLAGS]


@functools.cache
def _processor_flags() -> tuple[str, ...]:
    """Named one by one and not as -march=native, so that a cache that moves between machines has them in its keys."""
    cpuinfo = Path("/proc/cpuinfo")
    features = set(cpuinfo.read_text().split()) if platform.machine() == "x86_64" and cpuinfo.exists() else set()
    return ("-mavx2", "-mfma") if {"avx2", "fma"} <= features else ()


@functools.cache
def _digest(pattern: str) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(_HERE.glob(pattern)))).hexdigest()


def _gxx(arguments: Sequence[str | Path], folder: Path) -> None:
    done = run_bounded(["g++", *arguments], folder, _SECONDS)
    if done.limit:
        raise Unsupported(f"the emulator's build {done.limit}")
    if done.status:
        raise Unsupported(_reason(done.output))


def _reason(log: str) -> str:
    if missing := re.search(r"undefined reference to [`'](.+)'", log):
        return f"the emulator does not have {missing[1]}"
    if header := re.search(r"fatal error: (.+): No such file", log):
        return f"the emulator does not have <{header[1]}>"
    first = next((line for line in log.splitlines() if "error" in line), log.strip())
    return f"the emulator cannot build it: {first.replace(f'{SOURCES}/', '').replace(f'{_HERE}/', '')[:300]}"
