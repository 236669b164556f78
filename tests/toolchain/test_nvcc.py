"""Which of several compilers is taken."""

from pathlib import Path

import pytest
from cuda import pathfinder

from kforge.exporter.package import compilers
from kforge_toolchain.backends.gpu.headers import match_headers
from kforge_toolchain.build import nvcc
from kforge_toolchain.errors import MachineError


@pytest.fixture
def find(tmp_path, monkeypatch):
    """Among stand-ins of these versions. One with `+` has cuBLAS, and one with `!` compiles nothing."""
    monkeypatch.setenv("KFORGE_CACHE", str(tmp_path / "cache"))

    def among(names, **options):
        paths = [tmp_path / name / "bin/nvcc" for name in names]
        for name, path in zip(names, paths, strict=True):
            path.parent.mkdir(parents=True)
            banner = f"release {name.rpartition('.')[0]}, V{name.rstrip('+!')}"
            path.write_text(f'#!/bin/sh\necho "{banner}"\n[ "$1" = --version ] || exit {int("!" in name)}\n')
            path.chmod(0o755)
            if "+" in name:
                (tmp_path / name / "include").mkdir()
                (tmp_path / name / "include/cublas_v2.h").touch()
        monkeypatch.setattr(nvcc, "_candidates", lambda: [(path, "system") for path in paths])
        return nvcc.find_nvcc.__wrapped__(**options).version

    return among


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (["13.0.88", "13.10.1", "13.5.79"], {}, "13.10.1"),
        (["13.0.88", "13.5.79!"], {}, "13.0.88"),
        (["12.6.1", "13.5.79", "12.9.2"], {"driver_major": 12}, "12.9.2"),
        (["13.0.88+", "13.5.79"], {"libraries": True}, "13.0.88"),
        (["13.0.88", "13.5.79"], {"libraries": True}, "13.5.79"),
    ],
)
def test_the_newest_that_works(find, names, options, expected):
    assert find(names, **options) == expected


def test_a_driver_for_cuda_12_is_told_why_pypis_compiler_cannot_serve(find):
    with pytest.raises(MachineError, match=r"(?s)it is CUDA 13.*PyPI has no nvcc for CUDA 12.*conda install"):
        find(["13.5.79"], driver_major=12)


def test_a_cupy_for_cuda_12_gets_the_headers_of_its_own_nvrtc(tmp_path, monkeypatch):
    monkeypatch.setattr(pathfinder, "find_nvidia_header_directory", lambda name: f"cu13/{name}")
    for folder in ("site/nvidia/cuda_runtime/include", "conda/targets/x86_64-linux/include"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "cuda_runtime.h").touch()
    (package := tmp_path / "site/nvidia_cuda_runtime_cu12-12.8.90.dist-info").mkdir()
    (package / "RECORD").write_text("nvidia/cuda_runtime/include/cuda_runtime.h,,\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    for major, toolkit, expected in (
        (13, None, "cu13/cudart"),
        (12, None, f"{tmp_path}/site/nvidia/cuda_runtime/include"),
        (12, f"{tmp_path}/conda", f"{tmp_path}/conda/targets/x86_64-linux/include"),
    ):
        match_headers(major, toolkit)
        assert pathfinder.find_nvidia_header_directory("cudart") == expected
    assert pathfinder.find_nvidia_header_directory("cccl") == "cu13/cccl"


def test_an_export_looks_in_the_same_places(tmp_path, monkeypatch):
    homes = [tmp_path / name for name in ("first", "second", "home", "local/cuda-13.5")]
    for home in homes:
        (home / "bin").mkdir(parents=True)
        (home / "bin/nvcc").touch(0o755)
    (tmp_path / "local/cuda").symlink_to(homes[-1])
    monkeypatch.setenv("PATH", f"{homes[0]}/bin:{homes[1]}/bin")
    monkeypatch.setenv("CUDA_HOME", str(homes[2]))
    for name in ("CUDA_PATH", "CUDACXX", "KFORGE_NVCC"):
        monkeypatch.delenv(name, raising=False)
    for module in (nvcc, compilers):
        monkeypatch.setattr(module, "Path", lambda path: tmp_path / "local" if path == "/usr/local" else Path(path))
    monkeypatch.setattr(compilers, "_version", lambda *_: (12, 9))
    found = [path.resolve() for path, _ in nvcc._candidates()]
    assert found == [path.resolve() for path in compilers.compilers(90)]
    assert found[:4] == [(home / "bin/nvcc").resolve() for home in homes]
