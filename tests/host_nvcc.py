"""A machine on which an export builds and tests itself: g++ stands for nvcc, and host memory for a GPU's."""

import subprocess
from pathlib import Path

from kforge_toolchain.build.nvcc import find_nvcc

SOURCES = Path(__file__).parent / "exporter"


class HostMachine:
    """`environment` is for a process that is to use it. It finds neither CuPy nor PyTorch for a GPU."""

    def __init__(self, folder):
        self.folder, self.runtime = folder, folder / "runtime.so"
        self._gxx = f"g++ -std=c++17 -w -Wl,--no-as-needed -shared -fPIC -I{find_nvcc().include}"
        self._gxx += f" -DCUDA_API_PER_THREAD_DEFAULT_STREAM -include {SOURCES}/host_device.h"
        # With versioned symbols, a real CUDA runtime in this process cannot answer instead.
        (folder / "version").write_text("HOST { global: *; };")
        (folder / "driver").mkdir()
        command = f"{self._gxx} {SOURCES}/host_runtime.cpp -Wl,--version-script=version -o runtime.so"
        command += f" && gcc -shared -fPIC {SOURCES}/host_driver.c -o driver/libcuda.so.1"
        subprocess.run(command, shell=True, cwd=folder, check=True)
        (folder / "driver/sitecustomize.py").write_text("import sys\nsys.modules.update(cupy=None, torch=None)\n")
        self.environment = dict.fromkeys(("LD_LIBRARY_PATH", "PYTHONPATH"), str(folder / "driver"))

    def nvcc(self, version, flags=""):
        """It compiles the sources named, or else its working folder's, once. It notes each call in `builds`."""
        path = self.folder / version / "nvcc"
        parts = zip(("MAJOR", "MINOR", "BUILD"), version.split("."), strict=True)
        flags += "".join(f" -D__CUDACC_VER_{part}__={number}" for part, number in parts)
        path.parent.mkdir()
        path.write_text(
            f"#!/bin/sh\ncase $1 in --version) echo V{version}; exit;; --list-gpu-code) echo sm_80 sm_90; exit;; esac\n"
            'while [ "$1" != -o ]; do case $1 in *.cu) cu="$cu $1";; -[DI]*) own="$own $1";; esac; shift; done\n'
            f"echo {version} >> {self.folder}/builds\nmade={path.parent}/$(echo $cu $own | cksum | tr -d ' ').so\n"
            f"[ -f $made ] || {self._gxx} {flags} $own -fno-gnu-unique -o $made {self.runtime} "
            '-x c++ ${cu:-*.cu} || exit\ncp $made "$2"\n'
        )
        path.chmod(0o755)
        return path

    def builds(self):
        """The versions that were called since the last time of asking."""
        log = self.folder / "builds"
        called = log.read_text().split() if log.exists() else []
        log.write_text("")
        return called
