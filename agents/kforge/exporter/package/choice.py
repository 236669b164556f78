"""Which of the folder's kernels serves a GPU. As a script it prints the compute capability to build spec.json for."""

import ctypes
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MAJOR, MINOR = 75, 76  # the driver's attributes of the compute capability


def for_gpu(spec: Mapping[str, Any], capability: int) -> dict[str, Any] | None:
    """The spec with that of its kernel for such a GPU, and None where it has none."""
    for kernel in spec["kernels"]:
        if capability in kernel["serves"] or (not kernel["serves"] and capability >= kernel["made_for"]):
            flags = [flag.replace("@", str(capability)) for flag in kernel["flags"]]
            return {**spec, **kernel, "flags": flags, "capability": capability}
    return None


def preferred(spec: Mapping[str, Any]) -> int:
    """That of a visible GPU which has a kernel of its own, else of one that is served, else the first kernel's."""
    own = [kernel["serves"][0] for kernel in spec["kernels"] if kernel["serves"]]
    served = [each for each in _visible() if for_gpu(spec, each)]
    return int(min(served, key=lambda each: each not in own, default=own[0]))


def _visible() -> list[int]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []

    def asked(function: str, *arguments: int) -> int:
        driver[function](ctypes.byref(answer := ctypes.c_int()), *arguments)
        return answer.value

    devices = [] if driver.cuInit(0) else [asked("cuDeviceGet", each) for each in range(asked("cuDeviceGetCount"))]
    return [10 * asked("cuDeviceGetAttribute", MAJOR, x) + asked("cuDeviceGetAttribute", MINOR, x) for x in devices]


if __name__ == "__main__":
    print(preferred(json.loads(Path(sys.argv[1]).read_bytes())))
