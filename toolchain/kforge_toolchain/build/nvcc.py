"""Finds a CUDA compiler that works: the system's, else the one from PyPI."""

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

_OLDEST = (12, 5)  # the first with cudaGetDriverEntryPointByVersion, which kernel files may call
_PROBE = "#include <cuda_bf16.h>\n__global__ void probe(float* x) { *x = rsqrtf(*x); }\n"


@dataclass(frozen=True)
class Nvcc:
    """`origin` is "system" or "PyPI". `identity` changes with nvcc's version and with the host compiler's."""

    path: Path
    origin: str
    release: str
    identity: str
    root: Path

    @property
    def include(self) -> Path:
        return self.root / "include"

    @property
    def libraries(self) -> list[Path]:
        return [path for name in ("lib64", "lib") if (path := self.root / name).is_dir()]


@functools.cache
def find_nvcc(arch: str = "sm_90a", driver_major: int | None = None) -> Nvcc:
    """The first nvcc that builds for `arch`, and whose output a driver for that major CUDA version can load."""
    missing = [tool for tool in ("g++", "nm", "objdump", "c++filt") if not shutil.which(tool)]
    if missing:
        raise MachineError(
            f"{missing[0]} is missing: install a C++ toolchain (`apt install g++`, `dnf install gcc-c++`)"
        )
    problems = []
    for path, origin in _candidates():
        try:
            return _try(path, origin, arch, driver_major)
        except (OSError, subprocess.SubprocessError, MachineError) as error:
            problems.append(f"\n  {path}: {error}")
    remedy = "pip install --upgrade 'cuda-toolkit[nvcc,cudart,cccl]>=13.2,<14'"
    if driver_major == 12:
        remedy = "conda install -c conda-forge cuda-nvcc=12.9"
    raise MachineError(f"no usable nvcc.{''.join(problems)}\nInstall one with: {remedy}")


def toolkit_folders() -> list[str]:
    """Where a CUDA toolkit's programs may be, besides the PATH."""
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    return [f"{home}/bin" for home in homes if home]


def _candidates() -> Iterator[tuple[Path, str]]:
    choice = os.environ.get("KFORGE_NVCC", "")
    if choice and choice != "pypi":
        yield Path(choice), "system"
        return
    if not choice:
        paths = [shutil.which("nvcc"), *(f"{folder}/nvcc" for folder in toolkit_folders())]
        yield from ((Path(path), "system") for path in dict.fromkeys(paths) if path and Path(path).is_file())
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        yield from ((Path(str(file.locate())), "PyPI") for file in package.files or () if file.name == "nvcc")


def _try(path: Path, origin: str, arch: str, driver_major: int | None) -> Nvcc:
    version = _run(path, "--version")
    match = re.search(r"release (\d+)\.(\d+)", version)
    if not match or (int(match[1]), int(match[2])) < _OLDEST:
        raise MachineError("it is older than CUDA 12.5")
    if driver_major and int(match[1]) > driver_major:
        raise MachineError(f"it is CUDA {match[1]}, and the driver is for CUDA {driver_major}")
    identity = version + _run("g++", "--version")

    def probe(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "probe.cu")
            source.write_text(_PROBE)
            log = _run(path, "-v", "-std=c++17", gencode(arch), "-c", source, "-o", source.with_suffix(".o"))
        top = re.search(r"^#\$ TOP=(.+)$", log, re.MULTILINE)
        (folder / "root").write_text(str(Path(top[1]).resolve() if top else path.resolve().parent.parent))

    root = Path((cached_folder("compilers", [str(path), identity, arch], probe) / "root").read_text())
    return Nvcc(path, origin, f"{match[1]}.{match[2]}", identity, root)


def gencode(arch: str) -> str:
    return f"-gencode=arch=compute_{arch.partition('_')[2]},code={arch}"


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=clean_environment(), check=False)
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if not line.startswith("#") and line.strip()]
        raise MachineError(lines[0] if lines else f"exit status {done.returncode}")
    return done.stdout + done.stderr
