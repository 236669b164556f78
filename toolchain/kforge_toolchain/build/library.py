"""Compiles, vets and links a source, through the cache."""

import contextlib
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from kforge_toolchain.build.delays import refuse_long_delays
from kforge_toolchain.build.nvcc import Nvcc, find_nvcc, gencode
from kforge_toolchain.build.ptxas import read_statistics
from kforge_toolchain.build.reach import reachable
from kforge_toolchain.build.remedies import for_compile_error, for_no_launch
from kforge_toolchain.build.symbols import defines_launch, vet
from kforge_toolchain.cache import cached_folder
from kforge_toolchain.device import Device
from kforge_toolchain.errors import KforgeError, MachineError
from kforge_toolchain.outcomes import Built, Rejected
from kforge_toolchain.process import excerpt, run_bounded
from kforge_toolchain.python.building import build_python
from kforge_toolchain.source import MAIN, Source
from kforge_toolchain.task import Signature, Task

_SECONDS = 300
# An export builds with these too.
COMPILE_FLAGS = (
    *("-std=c++17", "-O3", "-lineinfo", "--expt-relaxed-constexpr", "--extended-lambda"),
    "--split-compile=0",
    # Launches that name no stream are captured too.
    "--default-stream=per-thread",
    # Without no-gnu-unique, a static in a template would be shared by every library in the worker.
    "-Xcompiler=-fPIC,-fno-gnu-unique",
)
_FLAGS = (*COMPILE_FLAGS, "--threads=2", "-Xptxas=-v")
_EXPORTS = "{ global: launch; workspace_bytes; kforge_choice; kforge_last_error; local: *; };"
_WRAPPED = ("cudaGetDriverEntryPointByVersion_ptsz", "cudaGetDriverEntryPoint_ptsz")
_MACHINE_TROUBLE = re.compile(
    r"No space left on device|Disk quota exceeded|Cannot allocate memory|died due to signal 9"
)
_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Library:
    path: Path
    built: Built


class _NotCompiled(Rejected):
    pass


def build_library(task: Task, source: Source, device: Device) -> Library:
    """Raises `Rejected` where the source is at fault, and `MachineError` where the compiler is."""
    if source.entry:
        return Library(build_python(source, device), Built(kernels=()))
    signature, allow_libraries = Signature(task), "libraries" in task.allow
    nvcc = find_nvcc(device.arch, device.driver_major, allow_libraries)

    def make(folder: Path, source: Source, is_cut: bool) -> None:
        source.write(folder / "src")
        (folder / "signature.h").write_text(signature.header)
        (folder / "exports").write_text(_EXPORTS)
        (folder / "steps").mkdir()
        log = _compile(nvcc, device, folder, source, signature)
        ptx = "".join(path.read_text(errors="replace") for path in folder.glob("steps/*.ptx"))
        shutil.rmtree(folder / "steps")
        refuse_long_delays(ptx)
        if not defines_launch(folder / "kernel.o"):
            raise Rejected(for_no_launch(source, signature))
        _link(nvcc, folder, vet(folder / "kernel.o", source, allow_libraries, signature))
        (folder / "kernel.o").unlink()
        built = read_statistics(log, ptx).model_copy(update={"compiler": nvcc.version, "is_cut": is_cut})
        (folder / "built.json").write_text(built.model_dump_json())

    def fill(folder: Path) -> None:
        """Builds the file, or if that is rejected, only what `launch` reaches. That is a guess from the text."""
        try:
            make(folder, source, False)
        except Rejected as whole:
            if (cut := reachable(source)) is source:
                raise
            shutil.rmtree(folder)
            folder.mkdir()
            try:
                make(folder, cut, True)
            except _NotCompiled as fault:
                raise (fault if isinstance(whole, _NotCompiled) else whole) from None

    # This package's own files are in the key, so that a changed flag or rule never meets an old binary.
    recipe = [path.read_text() for pattern in ("*.py", "*.cpp") for path in sorted(_HERE.glob(pattern))]
    key = [source.digest, signature.header, str(allow_libraries), device.arch, str(device.chip), nvcc.identity, *recipe]
    folder = cached_folder("kernels", key, fill)
    return Library(folder / "kernel.so", Built.model_validate_json((folder / "built.json").read_text()))


def as_built(task: Task, source: Source, device: Device) -> Source:
    cut = reachable(source)
    return cut if cut is not source and build_library(task, source, device).built.is_cut else source


def prepare_builds(device: Device) -> None:
    """Finds nvcc and builds the shim ahead of the first build, which reports any fault."""
    with contextlib.suppress(KforgeError):
        _shim(find_nvcc(device.arch, device.driver_major, False))


def _compile(nvcc: Nvcc, device: Device, folder: Path, source: Source, signature: Signature) -> str:
    paths = ["-I.", "--pre-include=../signature.h", "--keep", "--keep-dir=../steps", "-c", MAIN, "-o", "../kernel.o"]
    target = gencode(device.arch, device.runs_on)
    done = run_bounded([nvcc.path, *_FLAGS, target, *paths], folder / "src", _SECONDS)
    if done.limit:
        raise Rejected(f"its build {done.limit}")
    if done.status:
        log = "\n".join(line for line in done.output.splitlines() if not re.match(r"ptxas info|\s+\d+ bytes", line))
        if _MACHINE_TROUBLE.search(log) or not re.search(r"error|fatal", log, re.IGNORECASE):
            raise MachineError(f"nvcc failed with status {done.status}; try `kforge doctor`.\n{excerpt(log)}")
        advice = for_compile_error(log, source, signature)
        raise _NotCompiled("\n".join(["it does not compile:", excerpt(log), *advice]))
    return done.output


def _shim(nvcc: Nvcc) -> Path:
    source = _HERE / "shim.cpp"

    def fill(folder: Path) -> None:
        done = run_bounded(["g++", "-fPIC", "-c", source, f"-I{nvcc.include}", "-o", "shim.o"], folder, _SECONDS)
        if done.status != 0:
            raise MachineError(f"g++ cannot use the CUDA toolkit in {nvcc.root}:\n{excerpt(done.output)}")

    return cached_folder("shims", [source.read_text(), str(nvcc.root), nvcc.identity], fill) / "shim.o"


def _link(nvcc: Nvcc, folder: Path, vendor: list[str]) -> None:
    command = [
        *("g++", "-shared", "-fPIC", "-o", "kernel.so", "kernel.o", str(_shim(nvcc))),
        *(flag for path in nvcc.libraries for flag in (f"-L{path}", f"-Wl,-rpath,{path}")),
        *(f"-l{name}" for name in vendor),
        *("-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--version-script=exports,-Bsymbolic"),
        *(f"-Wl,--wrap={name}" for name in _WRAPPED),
    ]
    done = run_bounded(command, folder, _SECONDS)
    if done.status == 0:
        return
    if "multiple definition" in done.output:
        raise Rejected(f"it does not link:\n{excerpt(done.output)}")
    raise MachineError(f"g++ cannot link against the CUDA toolkit in {nvcc.root}:\n{excerpt(done.output)}")
