"""One export for several kinds of GPU. On the host's stand-in, GPUs 0 and 1 are sm_90 and GPU 2 is sm_80."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from codegen.test_engines import assert_passes_small_stage
from exports import export_halves, run_of
from host_nvcc import HostMachine
from kforge.codegen import Planner
from kforge.exporter import portable, prepared
from kforge.exporter.package.choice import for_gpu
from kforge.runs import events as ev
from kforge.runs.folder import Run, read_history
from kforge.workflows.export import export
from kforge_toolchain.build.nvcc import find_nvcc
from kforge_toolchain.device import CAPABILITIES, emulated
from kforge_toolchain.errors import InputError
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from support import ROOT, hopper, kforge, write_task

KERNEL = """#include <cstdio>
extern "C" void launch(const float* x, float* y, int R, int C, void* workspace, cudaStream_t stream) {
  for (long i = 0; i < long(R) * C; i++) y[i] = FACTOR * x[i];
  if (R == 1) puts("WHICH");
}
"""


def kernel(which, factor=2):
    return KERNEL.replace("WHICH", which).replace("FACTOR", str(factor))


def runs(folder, *archs, reference="y = 2 * x"):
    task = write_task(folder, reference, shape="{R: 512, C: 4}")
    return [run_of(folder / f"on{each}", task, kernel(f"sm_{each}"), emulated(f"sm_{each}")) for each in archs]


def with_portable(run, text):
    """The host's compiler takes no CUDA."""
    found = prepared.prepare(read_history(run).task, run).model_copy(update={"portable": Source(text=text)})
    (run / prepared.FILE).write_text(found.model_dump_json())
    return run


def chosen(out):
    spec = json.loads((out / "task/spec.json").read_text())
    found = {each: for_gpu(spec, each) for each in (*CAPABILITIES, 130)}
    return {each: own and own["sources"][0].removesuffix("kernel.cu") for each, own in found.items()}


def test_each_card_gets_its_own_kernel_or_the_nearest_that_fits_or_the_portable_one(tmp_path):
    result = export(*runs(tmp_path, 90, 80, 89), out=tmp_path / "out")
    assert (result.archs, result.portable) == (("sm_90a", "sm_80", "sm_89"), True)
    expected = {75: None, 80: "sm_80/", 86: "portable/", 87: "sm_80/", 90: "", 130: "portable/"}
    assert chosen(tmp_path / "out") == expected | dict.fromkeys((89, 100, 103, 110, 120, 121), "sm_89/")
    (echo := tmp_path / "nvcc").write_text('#!/bin/sh\necho "$@"; exit 9\n')
    echo.chmod(0o755)
    spec = json.loads((tmp_path / "out/task/spec.json").read_text())
    for capability in (*CAPABILITIES, 130):
        environment = os.environ | {"CUDACXX": str(echo), "KFORGE_SM": str(capability)}
        done = subprocess.run(["sh", tmp_path / "out/build.sh"], env=environment, capture_output=True, text=True)
        own = for_gpu(spec, capability)
        assert {*own["sources"], *own["flags"]} < set(done.stdout.split()) if own else "has no kernel" in done.stderr
    assert "-gencode=arch=compute_89,code=sm_120" in for_gpu(spec, 120)["flags"]


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize(
    ("options", "variable", "folder"), [([], "", ""), ([], "80", "sm_80/"), (["-DKFORGE_SM=86"], "80", "portable/")]
)
def test_cmake_takes_the_card_from_its_own_variable_or_the_shells(tmp_path, options, variable, folder):
    export(*runs(tmp_path, 90, 80), out=tmp_path / "out")
    text = (tmp_path / "out/CMakeLists.txt").read_text()
    unwanted = set(re.findall(r"\b(project|set_property|\w*target_\w+|add_custom_command)\(", text))  # they need nvcc
    stubs = "".join(f"function({each})\nendfunction()\n" for each in unwanted)
    (tmp_path / "out/choose").write_text(f'{stubs}function(add_library)\nmessage("${{ARGV2}}")\nendfunction()\n{text}')
    environment = os.environ | {"KFORGE_SM": variable, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = ["cmake", *options, "-P", "choose"]
    done = subprocess.run(command, cwd=tmp_path / "out", env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, f"{folder}kernel.cu\n")


def test_there_is_no_portable_kernel_where_the_built_in_coder_has_none_or_only_wrong_ones(tmp_path):
    (run,) = runs(tmp_path, 90, reference="y = np.linalg.pinv(x).T")
    assert not export(run, out=tmp_path / "out").portable
    assert {each for each, folder in chosen(tmp_path / "out").items() if folder is not None} == {90}
    (run,) = runs(tmp_path, 80)
    with contextlib.closing(Run(run)) as opened:
        opened.propose(1, Source(text="// wrong"), author="builtin")
        report = opened.history.report(0).model_copy(update={"verdict": "rejected"})
        opened.log(ev.Evaluated(candidate=1, rival=0, report=report))
    assert not export(run, out=tmp_path / "other").portable


def test_runs_that_do_not_belong_together_are_refused(tmp_path):
    first, second = runs(tmp_path, 90, 80)
    (other,), pair = runs(tmp_path, 86, reference="y = 3 * x"), ROOT / "tests/formats/pair-1"
    reordered = run_of(tmp_path / "reordered", write_task(tmp_path, "y = 2 * x", shape="{C: 4, R: 512}"), "")
    for given, message in [
        ((first, second, first), "are both for sm_90a"),
        ((first, other), "they differ in `reference`"),
        ((first, reordered), "they differ in `shapes`"),
        ((first, pair), "not a run of the same task"),
        ((pair, tmp_path / "nowhere"), "not a run folder"),
    ]:
        with pytest.raises(InputError, match=message):
            export(*given, out=tmp_path / "out")
    done = kforge("export", first, second, "--out", tmp_path / "out", "--layer")
    assert (done.returncode, "a layer needs a drop-in" in done.stderr, (tmp_path / "out").exists()) == (2, True, False)


def test_a_run_that_was_resumed_on_another_card_keeps_the_first_cards_winner(tmp_path):
    run = shutil.copytree(ROOT / "tests/formats/run-1-timed", tmp_path / "run")
    with contextlib.closing(Run(run)) as opened:
        report = opened.history.report(0).model_copy(update={"times": None})
        opened.log(ev.Configured(settings=opened.history.settings))
        opened.log(ev.Placed(device=emulated("sm_80").model_copy(update={"name": "A100"}), floors={}))
        opened.log(ev.Evaluated(candidate=0, rival=None, report=report))
        opened.log(ev.Promoted(candidate=0))
    result = export(run, out=tmp_path / "out")
    assert (result.archs, result.winner) == (("sm_80", "sm_90a"), 0)
    assert (
        (tmp_path / "out/sm_90/kernel.cu")
        .read_text()
        .endswith((ROOT / "tests/formats/run-1-timed/best.cu").read_text())
    )


def test_kernels_share_their_headers_unless_they_disagree_on_one(tmp_path):
    task = write_task(tmp_path, "y = 2 * x")
    headers = {90: {"a.h": "// a"}, 80: {"a.h": "// a", "b.h": "// b"}, 86: {"a.h": "// other", "b.h": "// b"}}
    given = [
        run_of(tmp_path / str(x), task, Source(text="", headers=own), emulated(str(x))) for x, own in headers.items()
    ]
    files = export(*given, out=tmp_path / "out").files
    assert [each for each in files if re.search(r"/([ab]\.h|queue\.cuh)", each)] == [
        *("include/a.h", "include/b.h", "include/kforge/queue.cuh", "sm_86/include/a.h", "sm_86/include/b.h")
    ]


@pytest.fixture(scope="module")
def host_machine(tmp_path_factory):
    return HostMachine(tmp_path_factory.mktemp("cards"))


@pytest.fixture
def machine(host_machine):
    """With a compiler that has built nothing yet."""
    shutil.rmtree(host_machine.folder / "13.1.80", ignore_errors=True)
    host_machine.environment |= {"CUDACXX": str(host_machine.nvcc("13.1.80")), "PYTHON": sys.executable}
    host_machine.builds()
    return host_machine


def shell(machine, *command, **more):
    return subprocess.run(command, env=os.environ | machine.environment | more, capture_output=True, text=True)


CALLS = """import ctypes, json, pathlib, sys, numpy as np
sys.path.insert(0, sys.argv[1])
from task.library import Copies
out, runtime = pathlib.Path(sys.argv[1]), ctypes.CDLL(sys.argv[2])
copies = Copies(out, json.loads((out / "task/spec.json").read_text()), lambda gpu: 80 if gpu == 2 else 90)
block = np.ones(256, np.float32)
x, y = (block[-block.ctypes.data % 256 // 4 + start :][:4] for start in (0, 64))
for gpu in map(int, sys.argv[3]):
    runtime.host_use(gpu)
    copies.run(gpu, x.ctypes.data, y.ctypes.data, 1, 4, 0, 0, 0)
    assert y.tolist() == [2] * 4
"""


@pytest.mark.parametrize("factor", [2, 3], ids=["right", "wrong"])
def test_the_portable_kernel_runs_on_another_card_only_after_its_test(machine, tmp_path, factor):
    export(with_portable(runs(tmp_path, 90)[0], kernel("portable", factor)), out=tmp_path / "out")
    done = shell(machine, sys.executable, "-c", CALLS, tmp_path / "out", machine.runtime, "202")
    assert "runs its portable kernel on sm_80" in done.stderr
    if factor == 3:
        assert ("fails its test, so it is not used" in done.stderr, done.stdout) == (True, "")
    else:
        assert (done.stdout.split(), len(machine.builds())) == (["portable", "sm_90", "portable"], 2), done.stderr


def test_an_export_made_for_sm_80_runs_on_hopper_from_python_and_from_c(machine, tmp_path):
    export(*runs(tmp_path, 80), out=(out := tmp_path / "out"))
    done = shell(machine, sys.executable, "-c", CALLS, out, machine.runtime, "0")
    assert (done.stdout.split(), done.stderr) == (["sm_80"], "")
    assert shell(machine, "sh", out / "build.sh", KFORGE_SM="90").stdout.endswith("passed\n")
    assert b"verified, nvcc 13.1.80 for sm_90 of kernel.cu" in (out / "libtask.so").read_bytes()


def test_each_pass_of_a_pair_builds_and_tests_itself_with_the_shared_python(machine, tmp_path):
    head = "name: pair\ndtype: float32\nshapes: {main: {R: 8, C: 4}}\n"
    forward = head + "inputs: {x: [R, C]}\noutputs: {y: [R, C]}\nreference: y = 2 * x\n"
    backward = head + "inputs: {dy: [R, C]}\noutputs: {dx: [R, C]}\nreference: dx = 2 * dy\n"
    out, _ = export_halves(tmp_path, "pair", forward + "backward: true", forward, backward, write=lambda _: kernel(""))
    done = shell(machine, sys.executable, out / "test_pair.py", "--small")
    assert (done.returncode, done.stdout.count("passed")) == (0, 2), done.stderr
    assert shell(machine, "sh", out / "backward/build.sh").stdout.endswith("passed\n")


@pytest.mark.parametrize("name", ["hgemm", "mlp_backward"])
@pytest.mark.exhaustive
def test_the_portable_kernel_is_right_within_the_least_shared_memory(name):
    task = load_task(ROOT / f"tasks/{name}.yaml").task
    source = portable.portable_source(task)
    assert not any("wgmma" in each for each in source.headers)
    assert_passes_small_stage(task, source, emulated("sm_86"))


@pytest.mark.parametrize("sm", ["120", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("86", "100"))])
def test_nvcc_builds_the_portable_kernel_for_the_card_that_is_named(tmp_path, sm):
    export(*runs(tmp_path, 90), out=tmp_path / "out")
    nvcc = find_nvcc(f"sm_{sm}")
    environment = os.environ | {"CUDACXX": str(nvcc.path), "KFORGE_SM": sm, "CUDA_VISIBLE_DEVICES": ""}
    script = ["sh", tmp_path / "out/build.sh", *(f"-L{path}" for path in nvcc.libraries)]
    subprocess.run(script, env=environment | {"PYTHON": "false"}, check=True)
    binary = (tmp_path / "out/libtask.so").read_bytes()
    assert f"untested, nvcc {nvcc.version} for sm_{sm} of portable/kernel.cu".encode() in binary
    assert f"-arch sm_{sm} ".encode() in binary


@pytest.mark.gpu
@pytest.mark.parametrize(("arch", "folder"), [("sm_80", ""), ("sm_75", "portable/")])
def test_an_export_for_an_older_card_passes_its_test_on_hopper(tmp_path, arch, folder):
    hopper()
    planner = Planner(load_task(path := ROOT / "tasks/hgemm.yaml").task, emulated(arch))
    run = run_of(tmp_path / "run", path, planner.render(planner.first()), emulated(arch), "builtin")
    export(run, out=tmp_path / "out", name="task")
    assert chosen(tmp_path / "out")[90] == folder
    subprocess.run([sys.executable, tmp_path / "out/test_task.py"], check=True)
