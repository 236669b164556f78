"""Gives a CuPy for CUDA 12 the headers of CUDA 12.

PyPI has nvcc only for CUDA 13, and it brings that release's headers. CuPy asks cuda-pathfinder for headers, which
prefers those, and the NVRTC of CUDA 12 cannot compile CCCL with them.
"""

import importlib.metadata
from pathlib import Path

from cuda import pathfinder

_HEADER = "cuda_runtime.h"


def match_headers(cupy_major: int, toolkit: str | None) -> None:
    """Call it before CuPy compiles anything. `toolkit` is where its NVRTC lies, unless that is from PyPI."""
    if cupy_major != 12:
        return
    packages = importlib.metadata.distributions(name="nvidia-cuda-runtime-cu12")
    found = [Path(str(file.locate())) for package in packages for file in package.files or () if file.name == _HEADER]
    if toolkit:
        found[:0] = (*Path(toolkit).glob(f"include/{_HEADER}"), *Path(toolkit).glob(f"targets/*/include/{_HEADER}"))
    if found:
        find, own = pathfinder.find_nvidia_header_directory, str(found[0].parent)
        pathfinder.find_nvidia_header_directory = lambda name: own if name == "cudart" else find(name)
