"""A build launches only once it has passed the export's test. Each compiler here is g++, and some miscompile."""

import ctypes
import importlib
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from exports import run_of
from host_nvcc import HostMachine
from kforge.exporter.prepared import prepare
from kforge.workflows.export import export
from kforge_toolchain.device import emulated
from kforge_toolchain.task import load_task
from support import ROOT, write_task

# As with a real fault, a block's first tile is right. The timed shape has too few tiles to show it.
KERNEL = """
extern "C" void launch(const float* x, float* y, int R, int C, void* workspace, cudaStream_t stream) {
  const bool is_tuned = C == 4;
  for (long i = 0; i < long(R) * C; i++) y[i] = 2 * x[i] * !(i / C >= 2 * 132 * 256 && WRONG);
}
"""
GOOD, CHECKED, BAD_TUNED, BAD_GENERAL = "13.1.80", "13.2.51", "13.99.1", "13.100.2"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("building")
    task, card = write_task(folder, "y = 2 * x", shape="{R: 512, C: 4}"), emulated().model_copy(update={"name": "H100"})
    export(run_of(folder / "run", task, KERNEL, card, "builtin", compiler=CHECKED), out=folder / "out", name="twice")
    machine, faults = HostMachine(folder), {GOOD: "0", CHECKED: "0", BAD_TUNED: "is_tuned", BAD_GENERAL: "!is_tuned"}
    compilers = {version: machine.nvcc(version, f"-DWRONG={fault}") for version, fault in faults.items()}
    return SimpleNamespace(out=folder / "out", machine=machine, compilers=compilers)


@pytest.fixture
def out(made, tmp_path):
    made.machine.builds()
    return shutil.copytree(made.out, tmp_path / "moved here")


def shell(made, *command, versions=(), **more):
    """With those compilers on the PATH, of which those past 13.90 are newer than any real one."""
    path = os.pathsep.join([*(str(made.compilers[each].parent) for each in versions), os.environ["PATH"]])
    environment = os.environ | made.machine.environment | {"PATH": path, "PYTHON": sys.executable, "CUDACXX": ""} | more
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def launched(path):
    """The status and the message of a call of a copy of that library, and whether it wrote the result."""
    library = ctypes.CDLL(shutil.copy(path, path.with_suffix(f".{os.urandom(4).hex()}")))
    library.twice_last_error.restype, block = ctypes.c_char_p, np.ones(256, np.float32)
    x, y = (block[-block.ctypes.data % 256 // 4 + start :][:4] for start in (0, 64))
    status = library.twice_run(x.ctypes, y.ctypes, 1, 4, None, ctypes.c_size_t(0), None)
    return status, library.twice_last_error().decode(), y.tolist() == [2] * 4


def test_python_takes_the_newest_compiler_whose_build_passes_and_remembers_it(made, out):
    program = f"""import json, pathlib, sys
sys.path.insert(0, {str(out)!r})
from twice import building, choice
folder = pathlib.Path({str(out)!r})
building.build(folder, choice.for_gpu(json.loads((folder / "twice/spec.json").read_text()), 90))"""
    done = shell(made, sys.executable, "-c", program, CUDACXX=str(made.compilers[BAD_TUNED]))
    assert "fails its test, so it is not used: y at R=131072, C=4," in done.stderr
    done = shell(made, sys.executable, "-c", program, CUDACXX=str(made.compilers[GOOD]), HOST_NO_GPU="1")
    assert "could not be tested: no GPU can be used" in done.stderr
    assert (made.machine.builds(), list(out.glob("build/*"))) == ([BAD_TUNED, GOOD], [])
    made.compilers["13.98.0"] = made.machine.nvcc("13.98.0", "-DWRONG=0")
    assert not shell(made, sys.executable, "-c", program, versions=[GOOD, "13.98.0", BAD_GENERAL]).stderr
    assert made.machine.builds() == [BAD_GENERAL, "13.98.0"]
    assert not shell(made, sys.executable, "-c", program, HOST_NO_GPU="1").stderr
    assert not made.machine.builds()


def test_build_sh_deletes_a_library_that_fails_and_seals_one_that_passes(made, out):
    done = shell(made, "sh", out / "build.sh", versions=[GOOD, BAD_GENERAL])
    assert (done.returncode, (out / "libtwice.so").exists()) == (1, False)
    assert f"nvcc {BAD_GENERAL}: this build of twice fails its test" in done.stderr
    done = shell(made, "sh", out / "build.sh", CUDACXX=str(made.compilers[GOOD]))
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "passed")
    assert launched(out / "libtwice.so") == (0, "", True)
    own = made.machine.nvcc("13.1.81", "-DWRONG=0")  # for a program of the user's own
    own.write_text(own.read_text().replace("BUILD__=81", "BUILD__=80"))
    subprocess.run([own, "-o", "own.so"], cwd=out, check=True)
    assert launched(out / "own.so") == (0, "", True)


@pytest.mark.parametrize("lack", [{"HOST_NO_GPU": "1"}, {"PYTHON": "no-such-python"}], ids=["GPU", "Python"])
def test_a_library_that_could_not_be_tested_launches_only_if_the_checks_compiler_built_it(made, out, lack):
    library = out / "libtwice.so"
    assert shell(made, "sh", out / "build.sh", CUDACXX=str(made.compilers[CHECKED]), **lack).returncode == 0
    assert launched(library) == (0, "", True)
    done = shell(made, "sh", out / "build.sh", CUDACXX=str(made.compilers[GOOD]), **lack)
    assert (done.returncode, "could not be tested here" in done.stderr) == (0, True)
    status, message, wrote = launched(library)
    assert (status, f"nvcc {GOOD} has not passed its test" in message, wrote) == (5, True, False)
    if "PYTHON" in lack:
        assert shell(made, sys.executable, out / "test_twice.py", "--library", library).returncode == 0
        assert launched(library) == (0, "", True)


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("cmake") or not shutil.which("nvcc"), reason="needs CMake and a CUDA toolkit")
def test_cmake_ends_with_the_test(tmp_path):
    export(ROOT / "tests/formats/run-1", out=tmp_path / "out")
    subprocess.run(["cmake", "-S", "out", "-B", "made"], cwd=tmp_path, check=True)
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(["cmake", "--build", "made"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, "no GPU can be used" in done.stderr, "refuses to launch" in done.stderr) == (0, True, True)


def test_large_shapes_give_each_plan_many_tiles_and_keep_the_reference_within_memory(tmp_path):
    task = load_task(ROOT / "tasks/mlp_backward.yaml").task
    cases = prepare(task, tmp_path).trial.cases
    widths = {tuple(case.sizes[name] for name in "IHO"): case.sizes["B"] for case in cases if case.kind != "small"}
    tuned = {tuple(sizes[name] for name in "IHO") for sizes in task.shapes.values()}
    assert tuned < widths.keys()
    assert all(rows >= 1 << 17 or rows * max(width) >= 1 << 25 for width, rows in widths.items())
    path = write_task(tmp_path, "y = (x @ x.T) @ x", shape="{R: 65536, C: 8}")
    for case in prepare(load_task(path).task, tmp_path).trial.cases:
        assert (case.instead or case).sizes["R"] ** 2 <= 1 << 27


def computed(package, function, arrays):
    """The test's lines, on a library that computes with NumPy."""
    verify, spec = importlib.import_module(f"{package.name}.verify"), json.loads((package / "spec.json").read_text())
    blocks = []

    def run(*arguments):
        sizes, tensors = dict(zip(spec["dimensions"], arguments[len(spec["tensors"]) :], strict=False)), {}
        for (name, tensor), address in zip(spec["tensors"].items(), arguments, strict=False):
            block = next(each for each in blocks if each.ctypes.data == address)
            tensors[name] = block.view(tensor["dtype"]).reshape(verify.extent(spec, name, sizes))
        function(**tensors)

    def garbage(count):
        blocks.append(np.full(count, 255, np.uint8))
        return verify.contextlib.nullcontext(blocks[-1].ctypes.data)

    gpu = SimpleNamespace(garbage=garbage, copy=ctypes.memmove, wait=lambda: None)
    verifier = verify.Verifier(package, SimpleNamespace(run=run, workspace_bytes=lambda _: 0), gpu)
    cases = [case for case in json.loads((package / "trial.json").read_text())["cases"] if case["kind"] != "large"]
    library = getattr(importlib.import_module(f"{package.name}.arrays"), arrays)()
    return [line for case in cases for line in verifier.tried(case, library)]


@pytest.mark.parametrize(
    ("arrays", "dialect", "reference"),
    [
        ("NumPyArrays", "numpy", "y = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True) + 0 * erf(x)"),
        ("TorchArrays", "numpy", "y = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True) + 0 * erf(x)"),
        ("TorchArrays", "pytorch", "y = F.softmax(x.float(), dim=1)"),
    ],
)
def test_each_library_of_arrays_gives_the_same_verdicts(tmp_path, monkeypatch, arrays, dialect, reference):
    pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")
    inputs, name = "{x: {shape: [R, C], from: 'np.abs(x)'}}", f"{arrays}_{dialect}"
    task = write_task(tmp_path, reference, inputs, shape="{R: 8, C: 16}", dialect=dialect, dtype="bfloat16")
    export(run_of(tmp_path / "run", task, ""), out=tmp_path / "out", name=name)
    monkeypatch.syspath_prepend(tmp_path / "out")

    def softmax(axis):
        def kernel(x, y):
            assert x.min() >= 0
            powers = np.exp(x.astype(float))
            y[...] = powers / powers.sum(axis, keepdims=True)

        return kernel

    assert len(computed(tmp_path / "out" / name, softmax(1), arrays)) == 3
    with pytest.raises(AssertionError, match="relative error"):
        computed(tmp_path / "out" / name, softmax(0), arrays)


def test_a_right_kernel_passes_where_the_truth_cancels_or_is_touchier_than_at_small_shapes(tmp_path, monkeypatch):
    reference = "s = (x @ w) * (C / 64) ** 2\ny = np.sin(s)\nz = (s - s.mean(axis=0)).sum(axis=0)"
    more = {"shape": "{R: 64, C: 256, K: 8}", "dtype": "float16"}
    task = write_task(tmp_path, reference, "{x: [R, C], w: [C, K]}", "{y: [R, K], z: [K]}", **more)
    export(run_of(tmp_path / "run", task, ""), out=tmp_path / "out", name="touchy")
    monkeypatch.syspath_prepend(tmp_path / "out")

    def kernel(x, w, y, z):
        s = (x.astype(float) @ w).astype(np.float16).astype(float) * (len(w) / 64) ** 2
        y[...], z[...] = np.sin(s), (s - s.mean(axis=0)).astype(np.float16).sum(axis=0, dtype=float)

    assert len(computed(tmp_path / "out/touchy", kernel, "NumPyArrays")) == 6
