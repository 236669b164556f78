"""Vets what a kernel file's host code calls, from its object file and before it is linked or loaded."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from kforge_toolchain.build.remedies import VENDOR_CALL, for_barred_calls
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature

_MATH = (
    "a?(sin|cos|tan)h?|atan2|sincos|exp(2|10|m1)?|log(2|10|1p|b)?|ilogb|pow|sqrt|cbrt|hypot|erfc?|[lt]gamma|fabs|"
    "floor|ceil|trunc|l?l?(round|rint)|nearbyint|fmod|remainder|fma|fmin|fmax|fdim|frexp|ldexp|scalbn|modf|nan|"
    "nextafter|copysign"
)
_ALLOWED = re.compile(
    "|".join(
        [
            # What compilers emit.
            r"__cuda\w+|_GLOBAL_OFFSET_TABLE_|__dso_handle|__cxa_\w+|__gxx_personality|_Unwind_\w+|atexit",
            r"__stack_chk_\w+|__tls_get_addr|__libc_single_threaded|__dynamic_cast|__aarch64_\w+|__[a-z]+[sdthb][if]\d?",
            # Computing, and error macros that print and exit.
            rf"({_MATH})[fl]?|l?l?abs|(__)?(mem|str)[a-z]+(_chk)?|bcmp|qsort|bsearch",
            r"malloc|calloc|realloc|free|aligned_alloc|posix_memalign|pthread_(once|mutex_\w+|key_create)|__once_proxy",
            r"(__)?v?(f|s|sn)?printf(_chk)?|f?puts|f?putc|putchar|fwrite|fflush|perror|stdout|stderr",
            r"exit|_exit|_Exit|abort|__assert_fail|__errno_location",
            # Enqueueing work, and asking about the device.
            r"cudaLaunch(Kernel|KernelExC|CooperativeKernel)|cudaMem(set|cpy)\w*|cudaFunc\w+|cudaOccupancy\w+",
            r"cudaGet(Device\w*|Error\w+|LastError|Symbol\w+|Kernel|DriverEntryPoint\w*)|cudaPeekAtLastError",
            r"cudaDeviceGet(Attribute|Limit|StreamPriorityRange|CacheConfig)|cuda(Driver|Runtime)GetVersion",
            r"cudaStream(Create\w*|Destroy|WaitEvent|IsCapturing|GetPriority|GetFlags)",
            r"cudaEvent(Create\w*|Destroy|Record\w*)|cudaPointerGetAttributes|cudaSetDevice",
            r"cuda(Create|Destroy)TextureObject|cudaCreateChannelDesc|cuTensorMap\w+|cuGetError\w+",
        ]
    )
)
_STANDARD_CXX = re.compile(
    r"((vtable|VTT|typeinfo|typeinfo name) for )?([\w:<>,& *]+ )?(std|__cxxabiv1|__gnu_cxx)::|operator (new|delete)"
)
_BARRED_CXX = re.compile(r"fstream|filebuf|basic_file|filesystem|thread|future|random_device|chrono|std::w?cin")
_SYSTEM_CALL = re.compile(r"\t(syscall|sysenter|svc\s|int\s+\$0x80)")


def defines_launch(object_file: Path) -> bool:
    return bool(re.search(r" T launch$", _tool("nm", "--defined-only", object_file), re.MULTILINE))


def vet(object_file: Path, source: Source, allow_libraries: bool, signature: Signature | None = None) -> list[str]:
    """Raises `Rejected` for a barred call, and returns the vendor libraries to link."""
    if _SYSTEM_CALL.search(_tool("objdump", "-d", "--no-show-raw-insn", object_file)):
        raise Rejected("its host code makes a system call of its own")
    libraries, barred = set(), []
    for line in _tool("nm", "--undefined-only", "--demangle", object_file).splitlines():
        symbol = re.sub(r"(_v\d)?(_pt(sz|ds))?$", "", line.split(maxsplit=1)[1])
        if allow_libraries and (library := VENDOR_CALL.fullmatch(symbol)):
            libraries.add(library[1])
        elif not _ALLOWED.fullmatch(symbol) and (not _STANDARD_CXX.match(symbol) or _BARRED_CXX.search(symbol)):
            barred.append(symbol)
    if barred:
        raise Rejected(for_barred_calls(barred, source, signature))
    return sorted(libraries)


def demangle(symbols: Sequence[str]) -> list[str]:
    return _tool("c++filt", "--no-params", *symbols).splitlines() if symbols else []


def _tool(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout
