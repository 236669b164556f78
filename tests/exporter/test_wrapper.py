"""An export's own C++ and Python, as they are written, over a kernel and a CUDA runtime that work on the host."""

import contextlib
import ctypes
import importlib
import itertools
import math
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from exports import host_cupy, run_of
from host_nvcc import HostMachine
from kforge.exporter.package.sizes import solve
from kforge.workflows import export as workflow
from kforge_toolchain.device import emulated
from kforge_toolchain.task import is_valid, load_task

HERE = Path(__file__).parent
# `self`, `restrict`, `I`, `min` and `bytes` each mean something to Python, C, a header or the export's own code.
TASK = """
name: 2 awkward.step
description: "*/ \\"\\"\\" <script>alert(1)</script> {{ name }} $(touch x)\\n# title \\e[31m"
dtype: float32
shapes: {"a|b": {I: 50, D: 8, B: 300, min: 3}}
constraints:
  - D % 4 == 0
  - min(min, 7) not in (5, 6) or (I - 60) // 7 == -2
  - 1 <= min ** 2 < 10 ** 25 and -B % 5 != 3 and I * 10000000000000000000000 > D & 12
inputs:
  self: [I, D]
  restrict: {shape: [B + 1], dtype: int32, range: [0, I]}
  grad: {shape: [B, 2 * D], from: "np.abs(grad)"}
scalars: {bytes: 0.5}
outputs:
  norm: []
  self: [I, D]
  marks: {shape: [min], dtype: int64}
reference: |
  import dataclasses
  @dataclasses.dataclass
  class Options:
      first: "int" = 0
  step = bytes * grad[:, Options().first:D]
  np.add.at(self, restrict[1:], -step)
  norm = (step * step).sum()
  marks = np.arange(min) + restrict[0]
"""
NAME = "op_2_awkward_step"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrapper")
    (folder / "task.yaml").write_text(TASK)
    run = run_of(folder / "run", folder / "task.yaml", (HERE / "host_kernel.cpp").read_text())
    out = Path(workflow.export(run, out=folder / "out").folder)
    machine = HostMachine(folder)
    compiler, runtime = machine.nvcc("13.2.51"), ctypes.CDLL(str(machine.runtime))
    runtime.host_log.restype = ctypes.c_char_p
    with pytest.MonkeyPatch.context() as patch:
        cupy = host_cupy(runtime)
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setenv("CUDACXX", str(compiler))
        patch.setenv("LD_LIBRARY_PATH", machine.environment["LD_LIBRARY_PATH"])
        patch.syspath_prepend(machine.environment["PYTHONPATH"])
        patch.syspath_prepend(out)
        package = importlib.import_module(NAME)
        package.run.workspace_bytes(I=1, D=4, B=1, min=1)
        yield SimpleNamespace(
            folder=folder, out=out, cupy=cupy, run=package.run, package=package, log=lambda: runtime.host_log().decode()
        )


def inputs(made, rows=6):
    values = np.zeros((5, 4), np.float32), np.ones(rows + 1, np.int32), np.ones((rows, 8), np.float32)
    return [made.cupy.asarray(each) for each in values]


def test_it_infers_sizes_makes_outputs_and_updates_in_place(made):
    table, ids, grad = inputs(made)
    norm, same, marks = made.run(self=table, restrict=ids, grad=grad, min=2, bytes=2)
    assert (norm.shape, norm.item(), marks.tolist()) == ((), 96, [1, 2])
    assert same is table
    assert table.values[:, 0].tolist() == [0, -12, 0, 0, 0]
    mine = made.cupy.empty((3,), np.int64)
    assert made.run(table, ids, grad, marks=mine)[2] is mine
    assert mine.tolist() == [1, 2, 3]


def test_an_equation_that_many_sizes_meet_settles_none():
    assert solve({"dimensions": ["N"], "tensors": {}, "equations": ["N - 2 * (N // 2)"]}, {}, {}) == {}
    assert solve({"dimensions": ["N"], "tensors": {}, "equations": ["2 * N - 6"]}, {}, {}) == {"N": 3}


def test_bad_calls_are_refused_before_any_launch(made):
    cupy, (table, ids, grad) = made.cupy, inputs(made)
    with cupy.cuda.Device(1):
        elsewhere = cupy.asarray(grad.values)
    good = {"self": table, "restrict": ids, "grad": grad, "min": 2}
    made.log()
    for change, kind, message in [
        ({"grad": grad.values}, TypeError, "grad must be a CuPy array"),
        ({"grad": None}, TypeError, "grad is missing"),
        ({"grad": cupy.empty((6, 8), np.float64)}, TypeError, "must be float32"),
        ({"grad": cupy.empty((48,), np.float32)}, ValueError, r"must be \[B, 2 \* D\]"),
        ({"grad": cupy.empty((6, 9), np.float32)}, ValueError, r"is \[6, 8\] at I=5, D=4, B=6"),
        ({"grad": cupy.empty((0, 8), np.float32)}, ValueError, "must not be empty"),
        ({"grad": cupy.ndarray(cupy.empty((8, 6), np.float32).T)}, ValueError, "row-major"),
        ({"grad": cupy.ndarray(cupy.empty((7, 8), np.float32).values[1:])}, ValueError, "256-byte"),
        ({"grad": elsewhere}, ValueError, "grad on GPU 1"),
        ({"self": cupy.empty((5, 3), np.float32)}, ValueError, "D % 4 == 0"),
        ({"self": cupy.ndarray(grad.reshape(-1, 4))}, ValueError, "grad overlaps self"),
        ({"min": None}, ValueError, "pass min="),
        ({"min": 2**32 + 2}, ValueError, "from 1 to"),
        ({"B": 9}, ValueError, "B=9"),
        ({"bytes": "1"}, TypeError, "must be a number"),
        ({"workspace": cupy.empty((511,), np.uint8)}, ValueError, "has 511 bytes, and needs 512"),
        ({"stream": 7}, TypeError, "CuPy stream"),
        ({"rate": 1}, TypeError, "unknown argument 'rate'"),
    ]:
        with pytest.raises(kind, match=message):
            made.run(**good | change)
    assert not made.log()


def test_a_failed_launch_is_reported_and_the_next_works(made):
    with pytest.raises(RuntimeError, match="the launch fails: invalid configuration"):
        made.run(*inputs(made), min=1, bytes=-1)
    assert made.run(*inputs(made), min=1)[0].item() == 6


def test_a_hand_kernel_runs_on_the_default_stream_between_the_callers_work(made):
    made.log()
    with made.cupy.cuda.Stream(50):
        made.run(*inputs(made), min=1)
    assert made.log() == "record 50,wait 2,wait 2,launch 2,record 2,record 2,wait 50,"
    made.run(*inputs(made), min=1)
    assert made.log().startswith("record 1,")  # the legacy stream, though the library's own 0 is the thread's


def test_a_given_stream_leaves_the_callers_current_one_as_it_was(made):
    cuda = made.cupy.cuda
    with cuda.Stream(50):
        cuda.Stream(51).use()
        made.log()
        made.run(*inputs(made), min=1, stream=cuda.Stream(52))
        assert made.log().startswith("record 52,")
        assert cuda.get_current_stream().ptr == 51


def test_threads_and_gpus_never_share_statics(made):
    def call(number):
        with made.cupy.cuda.Device(number % 2):
            arrays = inputs(made)
        return made.run(*arrays, min=1)[0]

    with ThreadPoolExecutor(4) as pool:
        norms = list(pool.map(call, range(80)))
    assert [(norm.item(), norm.data.device_id) for norm in norms] == [(6, 0), (6, 1)] * 40
    assert len((made.folder / "builds").read_text().split()) <= 2  # one may be load's
    with made.cupy.cuda.Device(2), pytest.raises(RuntimeError, match="for sm_90, and GPU 2 is sm_80"):
        made.run(*inputs(made), min=1)


def test_a_capture_keeps_its_memory_and_its_streams_to_itself(made):
    cuda, kept = made.cupy.cuda, made.package.wrapper._CAPTURED
    stream = cuda.Stream(60)
    with stream.capture():
        norm = made.run(*inputs(made), min=1, stream=stream)[0]
        made.run(*inputs(made), min=1, stream=stream)
        assert len(made.run._copies._loaded[0]) == 1
        assert kept[0]["norm"] is norm
        assert kept[0]["workspace"].nbytes == 256
        with pytest.raises(ValueError, match="part of another graph capture"):
            made.run(*inputs(made), min=1, stream=cuda.Stream(61))
        assert len(made.run._copies._loaded[0]) == 2
    assert made.run(*inputs(made), min=1)[0].item() == 6


def test_one_copy_of_the_c_library_serves_one_gpu_of_the_right_kind(made):
    binary, spec = made.run._copies._built[90]
    library = made.package.library.Library(binary, made.out, spec)
    with made.cupy.cuda.Device(2), pytest.raises(RuntimeError, match="this GPU is sm_80"):
        library.workspace_bytes([5, 4, 6, 2])
    assert library.workspace_bytes([5, 4, 6, 2]) == 512
    with made.cupy.cuda.Device(1), pytest.raises(RuntimeError, match="serves GPU 0"):
        library.workspace_bytes([5, 4, 6, 2])
    for pointers, message in [((0, 512, 1024), "self is null"), ((256, 516, 1024), "restrict must start on a 256")]:
        with pytest.raises(ValueError, match=message):
            library.run(*pointers, 2048, 4096, 5, 4, 6, 2, 1.0, 8192, 512, 0)


def test_c_allows_exactly_the_sizes_that_the_task_does(made):
    task, library = load_task(made.folder / "task.yaml").task, made.run._copies.on(0)
    verdicts = set()
    for sizes in itertools.product((-1, 1, 45, 46, 52, 53, 2**31 - 1), (0, 4, 6), (1, 2, 7, 2**31 - 1), (1, 5, 7)):
        try:
            allowed = library.workspace_bytes(sizes) > 0
        except ValueError:
            allowed = False
        assert allowed == is_valid(task, dict(zip(task.dimensions, sizes, strict=True))), sizes
        verdicts.add(allowed)
    assert verdicts == {True, False}


def test_the_exported_test_passes(made, capsys):
    runpy.run_path(str(made.out / f"test_{NAME}.py"))["test_it_agrees_with_the_reference"]()
    printed = capsys.readouterr().out
    assert "marks at I=50, D=8, B=300, min=3" in printed
    assert printed.endswith("passed\n")


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("self", lambda values: values.fill(0)),
        ("self", lambda values: values.put(-1, np.nan)),
        ("self", lambda values: values.put(0, values.flat[0] + 0.05)),
        ("self", lambda values: np.multiply(values, 1.002, out=values)),
        ("norm", lambda values: values.fill(0)),
        ("marks", lambda values: values.put(0, -1)),
        ("grad", lambda values: values.put(0, -1)),
    ],
)
def test_the_exported_test_rejects(made, name, spoil):
    verify, library, spec = importlib.import_module(f"{NAME}.verify"), made.run._copies.on(0), made.run._spec

    def wrong(*arguments):
        library.run(*arguments)
        shape = verify.extent(spec, name, dict(zip(spec["dimensions"], arguments[5:], strict=False)))
        kind = np.ctypeslib.as_ctypes_type(spec["tensors"][name]["dtype"]) * math.prod(shape)
        spoil(np.ctypeslib.as_array(kind.from_address(arguments[list(spec["tensors"]).index(name)])))

    @contextlib.contextmanager
    def garbage(count):
        block = made.cupy.empty((count,), np.uint8)
        yield block.data.ptr

    gpu = SimpleNamespace(garbage=garbage, copy=ctypes.memmove, wait=lambda: None)
    stand_in = SimpleNamespace(run=wrong, workspace_bytes=library.workspace_bytes)
    with pytest.raises(AssertionError, match=name):
        list(verify.Verifier(made.out / NAME, stand_in, gpu).lines(small=True))


def test_the_header_is_c_and_hostile_text_stays_text(made):
    program = f'#include <complex.h>\n#include "{NAME}.h"\nint main(void) {{ return {NAME.upper()}_OK; }}\n'
    command = ["gcc", "-std=c99", "-Wall", "-Werror", "-pedantic", "-fsyntax-only", f"-I{made.out}", "-xc", "-"]
    subprocess.run(command, input=program, text=True, check=True)
    holders = [path for path in made.out.rglob("*.*") if b"alert" in path.read_bytes() and path.suffix != ".so"]
    assert [path.name for path in holders] == ["README.md"]
    assert not any(text in holders[0].read_text() for text in ("<script>", "\n# title", "\x1b"))


def test_load_gives_the_same_wrapper(made, monkeypatch):
    home = "kforge.exporter.package.wrapper"
    monkeypatch.setattr(importlib.import_module(home), "cupy", made.cupy)
    monkeypatch.setenv("KFORGE_CACHE", str(made.folder / "cache"))
    monkeypatch.setattr(workflow, "find_gpu", emulated)
    monkeypatch.setattr(
        workflow, "find_nvcc", lambda *_: SimpleNamespace(identity="", path=made.folder / "13.2.51/nvcc")
    )
    try:
        kernel = workflow.load(made.folder / "run")
        assert kernel(*inputs(made), min=1)[0].item() == 6
        assert Path(sys.modules[home].__file__).read_text() == (made.out / NAME / "wrapper.py").read_text()
    finally:
        del sys.modules[home]  # it was imported with the stand-in
