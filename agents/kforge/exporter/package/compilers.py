"""Finds the CUDA compilers of this machine. As a script it prints the newest that builds for the architecture given."""

import ctypes
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

_OLDEST = (12, 5)
_FOR_12 = "conda install -c conda-forge cuda-nvcc=12.9"  # PyPI has no nvcc for CUDA 12
_FOR_13 = "pip install 'cuda-toolkit[nvcc,cudart,cccl]' nvidia-cuda-nvcc nvidia-cuda-cccl"


def compilers(capability: int) -> list[Path]:
    """The one in `CUDACXX`. Else all that know the GPU and that its driver can follow, the newest first."""
    chosen = os.environ.get("CUDACXX")
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), *sorted(Path("/usr/local").glob("cuda*"))]
    places = [chosen] if chosen else [f"{folder}/nvcc" for folder in os.get_exec_path()]
    places += () if chosen else (f"{home}/bin/nvcc" for home in homes if home)
    for package in () if chosen else importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        places += (str(file.locate()) for file in package.files or () if file.name == "nvcc")
    found = list({Path(each).resolve(): Path(each).absolute() for each in map(shutil.which, places) if each}.values())
    if not chosen:
        versions, newest = {path: _version(path, capability) for path in found}, _driver_major()
        usable = [path for path, version in versions.items() if version >= _OLDEST and version[0] <= newest]
        found = sorted(usable, key=versions.__getitem__, reverse=True)
    if not found:
        wanted = f"{chosen}, which CUDACXX names" if chosen else f"of 12.5 or later for sm_{capability} and this driver"
        remedy = "Name one in CUDACXX, or run: " + (_FOR_12 if _driver_major() == 12 else _FOR_13)
        raise RuntimeError(f"there is no nvcc {wanted}. {remedy}")
    return found


def _version(nvcc: Path, capability: int) -> tuple[int, ...]:
    """Empty for one that does not run, or does not know the GPU."""
    try:
        version, known = (
            subprocess.run([nvcc, flag], capture_output=True, text=True, errors="replace", check=True).stdout
            for flag in ("--version", "--list-gpu-code")
        )
    except (OSError, subprocess.CalledProcessError):
        return ()
    match = re.search(r"V(\d+)\.(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match and f"sm_{capability}" in known.split() else ()


def _driver_major() -> float:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return float("inf")  # it builds for another machine
    return version.value // 1000 or float("inf")


if __name__ == "__main__":
    print(compilers(int(sys.argv[1]))[0])
