"""Finds the newest CUDA compiler that works, the system's or the one from PyPI. Older ones have known miscompiles."""

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kforge_toolchain.cache import cached_folder
from kforge_toolchain.errors import MachineError
from kforge_toolchain.process import clean_environment

CUDA_12_TOOLKIT = "conda install -c conda-forge cuda-toolkit=12.9"
_OLDEST = (12, 5)  # the first with cudaGetDriverEntryPointByVersion, which kernel files may call
_PROBE = "#include <cuda_bf16.h>\n__global__ void probe(float* x) { *x = rsqrtf(*x); }\n"


class _Unusable(Exception):
    """The fault of one compiler. Any other, such as a cache that cannot be written, is the machine's."""


@dataclass(frozen=True)
class Nvcc:
    """`origin` is "system" or "PyPI". `identity` changes with nvcc's version and with the host compiler's."""

    path: Path
    origin: str
    release: str
    identity: str
    root: Path

    @property
    def version(self) -> str:
        """In full, such as 13.0.88."""
        return ".".join(map(str, _numbers(self.identity)))

    @property
    def include(self) -> Path:
        return self.root / "include"

    @property
    def libraries(self) -> list[Path]:
        return [path for name in ("lib64", "lib") if (path := self.root / name).is_dir()]


@functools.cache
def find_nvcc(arch: str = "sm_90a", driver_major: int | None = None, libraries: bool = False) -> Nvcc:
    """The newest nvcc that builds for `arch`, and whose output a driver for that major CUDA version can load.

    With `libraries`, one whose toolkit has cuBLAS goes first.
    """
    missing = [tool for tool in ("g++", "nm", "objdump", "c++filt") if not shutil.which(tool)]
    if missing:
        raise MachineError(
            f"{missing[0]} is missing: install a C++ toolchain (`apt install g++`, `dnf install gcc-c++`)"
        )
    found, problems = [], []
    for path, origin in sorted(_candidates(), key=lambda each: _version(each[0]), reverse=True):
        try:
            found.append(_try(path, origin, arch, driver_major))
        except _Unusable as error:
            problems.append(f"\n  {path}: {error}")
            continue
        if not libraries or (found[-1].include / "cublas_v2.h").is_file():
            return found[-1]
    if found:
        return found[0]
    remedy = (
        "Install one with: conda install -c conda-forge cuda-nvcc\n"
        "Or, where no PyTorch pins it: pip install --upgrade 'cuda-toolkit[nvcc,cudart,cccl]>=13.2,<14'"
    )
    if driver_major == 12:
        remedy = (
            "A driver for CUDA 12 cannot run what CUDA 13 builds, and PyPI has no nvcc for CUDA 12. "
            f"Install driver 580 or later, or a toolkit from 12.5 to 12.9: {CUDA_12_TOOLKIT}"
        )
    raise MachineError(f"no usable nvcc.{''.join(problems)}\n{remedy}")


def toolkit_folders() -> list[str]:
    """Where a CUDA toolkit's programs may be, besides the PATH."""
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), *sorted(Path("/usr/local").glob("cuda*")))
    return [f"{home}/bin" for home in homes if home]


def _candidates() -> Iterator[tuple[Path, str]]:
    choice = os.environ.get("KFORGE_NVCC", "")
    if choice and choice != "pypi":
        yield Path(choice), "system"
        return
    if not choice:
        found: dict[Path, Path] = {}  # each under the first of its names
        for folder in (*os.get_exec_path(), *toolkit_folders()):
            if path := shutil.which(f"{folder}/nvcc"):
                found.setdefault(Path(path).resolve(), Path(path))
        yield from ((path, "system") for path in found.values())
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        yield from ((Path(str(file.locate())), "PyPI") for file in package.files or () if file.name == "nvcc")


def _version(path: Path) -> tuple[int, ...]:
    try:
        return _numbers(_run(path, "--version"))
    except _Unusable:
        return ()


def _numbers(banner: str) -> tuple[int, ...]:
    match = re.search(r"release \S+ V(\d+)\.(\d+)\.(\d+)", banner)
    return tuple(map(int, match.groups())) if match else ()


def _try(path: Path, origin: str, arch: str, driver_major: int | None) -> Nvcc:
    identity = _run(path, "--version") + _run("g++", "--version")
    if (version := _numbers(identity)) < _OLDEST:
        raise _Unusable("it is older than CUDA 12.5")
    if driver_major and version[0] > driver_major:
        raise _Unusable(f"it is CUDA {version[0]}, and the driver is for CUDA {driver_major}")

    def probe(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "probe.cu")
            source.write_text(_PROBE)
            log = _run(path, "-v", "-std=c++17", gencode(arch), "-c", source, "-o", source.with_suffix(".o"))
        top = re.search(r"^#\$ TOP=(.+)$", log, re.MULTILINE)
        (folder / "root").write_text(str(Path(top[1]).resolve() if top else path.resolve().parent.parent))

    root = Path((cached_folder("compilers", [str(path), identity, arch], probe) / "root").read_text())
    return Nvcc(path, origin, f"{version[0]}.{version[1]}", identity, root)


def gencode(arch: str, runs_on: int | str | None = None) -> str:
    """nvcc's flag. With `runs_on`, ptxas builds for that newer GPU, as a driver may refuse a newer nvcc's PTX."""
    return f"-gencode=arch=compute_{arch.partition('_')[2]},code={f'sm_{runs_on}' if runs_on else arch}"


def _run(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=clean_environment())
    except (OSError, subprocess.SubprocessError) as error:
        raise _Unusable(error) from None
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if not line.startswith("#") and line.strip()]
        raise _Unusable(lines[0] if lines else f"exit status {done.returncode}")
    return done.stdout + done.stderr
