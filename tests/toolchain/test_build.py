import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kforge_toolchain.backends.gpu.driver import driver_problem
from kforge_toolchain.build.library import build_library
from kforge_toolchain.build.ptxas import read_statistics
from kforge_toolchain.build.symbols import vet
from kforge_toolchain.cache import cached_folder
from kforge_toolchain.device import emulated
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from support import NO_GPU, eventually, kforge, pointwise, processes_with, write_task

HEADERS = "".join(f"#include <{name}>\n" for name in ("cstdio", "cstdlib", "dlfcn.h", "sys/socket.h", "unistd.h"))


@pytest.fixture
def task(tmp_path):
    return load_task(write_task(tmp_path, "y = 2 * x")).task


def build(task, text, **headers):
    return build_library(task, Source(text=text, headers=headers), emulated())


def test_barred_host_calls_are_named_with_their_line_and_a_remedy(task):
    host = """if (R < 0) {
      puts(getenv("HOME")); socket(0, 0, 0); dlopen("", 0); fork();
      cudaMalloc(&workspace, 4); cudaDeviceSynchronize(); cudaLaunchHostFunc(stream, nullptr, nullptr);
      cudaDeviceSetLimit(cudaLimitPersistingL2CacheSize, 1);
    }"""
    text = pointwise(before=HEADERS, host=host)
    with pytest.raises(Rejected) as caught:
        build(task, text)
    for name in ("getenv", "socket", "dlopen", "fork", "cudaLaunchHostFunc", "cudaDeviceSetLimit", "Synchronize"):
        assert name in str(caught.value)
    line = text[: text.index("cudaMalloc")].count("\n") + 1
    assert f"cudaMalloc (line {line}): take scratch memory from `workspace`" in str(caught.value)
    assert 'extern "C" size_t workspace_bytes(int R, int C) { return' in str(caught.value)


@pytest.mark.parametrize(
    ("before", "host", "word"),
    [
        ("#include <fstream>\n#include <thread>", 'std::thread([] { std::ofstream("x"); }).join();', "std::"),
        ('extern "C" int cublasCreate_v2(void*);', "cublasCreate_v2(workspace);", "allow: [libraries]"),
        ("", 'if (R < 0) asm volatile("syscall");', "system call"),
    ],
)
def test_other_ways_out_are_barred(tmp_path, before, host, word):
    if word == "system call" and os.uname().machine != "x86_64":
        host = host.replace("syscall", "svc 0")
    # nvcc leaves host code to g++, which alone is far quicker.
    text = f'{before}\nextern "C" void launch(int R, void* workspace) {{ {host} }}'
    subprocess.run(["g++", "-O3", "-xc++", "-c", "-", "-o", tmp_path / "k.o"], input=text, text=True, check=True)
    with pytest.raises(Rejected) as caught:
        vet(tmp_path / "k.o", Source(text=text), allow_libraries=False)
    assert word in str(caught.value)


def test_ordinary_host_code_and_a_short_delay_loop_are_allowed(task):
    names = "algorithm cassert cmath cstdio cstdlib iostream map mutex stdexcept string vector".split()
    host = """static std::once_flag once; static std::map<int, std::vector<std::string>> seen; static std::mutex lock;
      std::call_once(once, [] { cudaDeviceProp properties; cudaGetDeviceProperties(&properties, 0); });
      std::lock_guard<std::mutex> guard(lock);
      seen[R].push_back(std::to_string(std::pow(C, 0.3) + std::log2(R)));
      assert(R > 0);
      if (C < 0) { fprintf(stderr, "C is %d\\n", C); exit(7); }
      cudaMemsetAsync(y, 0, 4, stream);
      if (cudaError_t error = cudaGetLastError()) {
        std::cerr << cudaGetErrorString(error) << std::endl;
        throw std::runtime_error(seen[R].at(0));
      }"""
    body = "for (volatile long long n = 0; n < 1000; n = n + 1) {} y[i] = x[i];"
    library = build(task, pointwise(body, before="".join(f"#include <{name}>\n" for name in names), host=host))
    assert [kernel.name for kernel in library.built.kernels] == ["each"]


def test_a_changed_header_or_architecture_is_built_again(task):
    text = pointwise("y[i] = FACTOR * x[i];", '#include "factor.h"')
    two, three = (Source(text=text, headers={"factor.h": f"#define FACTOR {n}"}) for n in (2, 3))
    builds = [(two, emulated()), (two, emulated()), (three, emulated()), (two, emulated("sm_80"))]
    paths = [build_library(task, source, device).path for source, device in builds]
    assert paths[0] == paths[1]
    assert len({path.read_bytes() for path in paths}) == 3


def test_eight_builds_at_once_fill_once(tmp_path, monkeypatch):
    monkeypatch.setenv("KFORGE_CACHE", str(tmp_path))
    fills = []
    with ThreadPoolExecutor(8) as threads:
        folders = set(threads.map(lambda _: cached_folder("kind", ["key"], fills.append), range(8)))
    assert len(folders) == len(fills) == 1


def test_a_killed_build_leaves_no_entry_no_lock_and_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("KFORGE_CACHE", str(tmp_path))
    marker = f"compiler-{tmp_path.name}"
    script = f"""
from kforge_toolchain.build.symbols import vet
from kforge_toolchain.cache import cached_folder
from kforge_toolchain.process import run_bounded
compiler = ["sh", "-c", "touch half; sleep 99", "compiler-" + {tmp_path.name!r}]
cached_folder("kind", ["key"], lambda draft: run_bounded(compiler, draft, 99))
"""
    builder = subprocess.Popen([sys.executable, "-c", script])
    eventually(lambda: list(tmp_path.glob("kind/*/half")))
    assert processes_with(marker)
    builder.send_signal(signal.SIGKILL)
    builder.wait()
    eventually(lambda: not processes_with(marker))
    folder = cached_folder("kind", ["key"], lambda draft: (draft / "whole").touch())
    assert [path.name for path in tmp_path.glob("kind/*/*")] == ["whole"]
    assert (folder / "whole").exists()


def test_a_broken_compiler_blames_no_kernel(tmp_path):
    (tmp_path / "k.cu").write_text(pointwise())
    done = kforge(
        "check", write_task(tmp_path, "y = 2 * x"), tmp_path / "k.cu", env={**NO_GPU, "KFORGE_NVCC": "/bin/false"}
    )
    assert done.returncode == 3
    assert "no usable nvcc" in done.stderr
    assert "pip install" in done.stderr


def test_spills_and_silent_slowdowns_are_noted():
    log = """ptxas info    : (C7511) Potential Performance Loss: wgmma.mma_async instructions are serialized
ptxas info    : Compiling entry function '_ZN2ns4gemmILi64EEEvPf' for 'sm_90a'
    16 bytes stack frame, 12 bytes spill stores, 8 bytes spill loads
ptxas info    : Used 168 registers, used 1 barriers, 1024 bytes smem"""
    built = read_statistics(log, ".visible .entry _ZN2ns4gemmILi64EEEvPf(\n{ wgmma.mma_async.sync; }")
    (kernel,) = built.kernels
    assert (kernel.name, kernel.registers, kernel.shared_bytes, kernel.matrix) == ("gemm", 168, 1024, "wgmma")
    assert "C7511" in built.notes[0]
    assert built.notes[1] == "gemm spills 12 bytes a thread"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_kernel_file_as_people_save_it(tmp_path, encoding):
    text = f'// Größe der Blöcke, 5 µs\n#include "my header.h"\n{pointwise()}'
    folder = tmp_path / "with space"
    folder.mkdir()
    (folder / "k.cu").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    header = "// Größe der Blöcke\nconstexpr int threads_in_a_block = 256;\n"
    (folder / "my header.h").write_bytes(header.replace("\n", "\r\n").encode(encoding))
    assert Source.read(folder / "k.cu") == Source(text=text, headers={"my header.h": header})


def test_a_driver_for_cuda_12_gets_the_command_that_mends_it():
    assert "pip install 'cupy-cuda12x" in driver_problem(12, {"cupy-cuda13x"})
    assert driver_problem(12, {"cupy-cuda12x"}) is None
    assert driver_problem(13, {"cupy-cuda13x"}) is None
    assert "580" in driver_problem(11, set())


@pytest.mark.parametrize(
    ("major", "installed", "command"),
    [
        (13, set(), "\n  python -m pip install 'cupy-cuda13x"),
        (12, set(), "\n  python -m pip install 'cupy-cuda12x"),
        (13, {"nvidia-cublas-cu12"}, "\n  python -m pip install 'cupy-cuda12x"),
        (13, {"cupy-cuda12x", "cupy-cuda13x"}, "uninstall -y cupy-cuda12x cupy-cuda13x && "),
    ],
)
def test_a_gpu_needs_one_cupy_that_suits_the_driver_and_pytorch(major, installed, command):
    assert command in driver_problem(major, installed)
    assert ("toolkit" in driver_problem(major, installed)) == (major == 12)
    assert driver_problem(major, {"cupy"}) is None  # conda's
