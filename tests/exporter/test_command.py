import contextlib
import json
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from exports import export_halves, run_of
from kforge.exporter.files import COMPILE_FLAGS
from kforge.exporter.naming import export_name
from kforge.exporter.package.bounds import allowed, deviations
from kforge.exporter.package.sizes import infer
from kforge.runs.folder import Run
from kforge.workflows.export import export, load
from kforge.workflows.optimize import work
from kforge_toolchain.build import library
from kforge_toolchain.build.nvcc import find_nvcc
from kforge_toolchain.errors import InputError, MachineError
from kforge_toolchain.source import Source
from support import CASES, ROOT, code_blocks, kforge, pointwise, write_task

UNTIMED, TIMED = ROOT / "tests/formats/run-1", ROOT / "tests/formats/run-1-timed"


@pytest.mark.parametrize(
    "run", [ROOT / "runs/example", *sorted(ROOT.glob("tests/formats/run-*"))], ids=lambda path: path.name
)
def test_a_stored_run_exports_its_own_files_and_figures(run, tmp_path):
    result, stored = export(run, out=tmp_path), json.loads((run / "result.json").read_text())
    assert (tmp_path / "kernel.cu").read_text().endswith((run / "best.cu").read_text())
    for header in run.glob("include/**/*.cuh"):
        assert (tmp_path / header.relative_to(run)).read_text() == header.read_text()
    readme = (tmp_path / "README.md").read_text()
    assert ("untimed" in readme) == (stored["times_us"] is None) == (result.times_us is None)
    for time in (stored["times_us"] or {}).values():
        assert f"| {time:.1f} |" in readme
        assert stored["device"] in readme
    for module in tmp_path.rglob("*.py"):
        assert not re.search(r"^\s*(from|import) kforge", module.read_text(), re.MULTILINE), module


def test_a_moved_run_exports_and_a_full_folder_is_left_alone(tmp_path):
    run, out = shutil.copytree(UNTIMED, tmp_path / "moved here"), tmp_path / "a/b"
    done = kforge("export", run, "--out", out, "--name", "mine", "--json")
    assert (done.returncode, done.document["name"], done.document["times_us"]) == (0, "mine", None)
    assert "untimed" in done.stderr
    assert done.document["files"] == sorted(str(path.relative_to(out)) for path in out.rglob("*.*"))
    (out / "kernel.cu").write_text("edited")
    for taken in (out, out / "kernel.cu", out / "kernel.cu/below"):
        with pytest.raises(InputError, match=r"not an empty folder|cannot write"):
            export(run, out=taken)
    assert (out / "kernel.cu").read_text() == "edited"


def test_what_cannot_be_handed_over_is_refused(tmp_path, monkeypatch):
    lost = run_of(tmp_path / "lost", CASES / "softmax/task.yaml", "", verdict="rejected")
    changed = shutil.copytree(UNTIMED, tmp_path / "changed")
    (changed / "candidates/1.cu").write_text("// other")
    for run, name, message in [
        (lost, None, "no winner"),
        (changed, None, "was changed"),
        (tmp_path, None, "not a run folder"),
        (UNTIMED, "../x", "must be a letter"),
        (UNTIMED, "json", "json_op"),
    ]:
        with pytest.raises(InputError, match=message):
            export(run, out=tmp_path / "out", name=name)
    assert not (tmp_path / "out").exists()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(MachineError, match="no GPU"):
        load(UNTIMED)


def test_a_finished_run_exports_without_running_its_tasks_python(tmp_path):
    mark, run = tmp_path / "ran", tmp_path / "run"
    task = write_task(tmp_path, f"open({str(mark)!r}, 'w').close()\ny = 2 * x", shape="{R: 8, C: 4}")
    with contextlib.closing(Run(run_of(run, task, "// as checked"))) as opened, pytest.MonkeyPatch.context() as patch:
        without = export(run, out=tmp_path / "without")
        assert mark.exists()
        assert any("has no export.json" in note and "runs its task's Python" in note for note in without.notes)
        patch.setattr(work, "drive", lambda loop: None)
        assert work.work(opened, SimpleNamespace(loop=lambda *_: None), None).status == "finished"
    mark.unlink()
    result = export(shutil.copytree(run, tmp_path / "theirs"), out=tmp_path / "out")
    assert not mark.exists()
    assert not any("Python" in note for note in result.notes)
    assert all((tmp_path / "out" / x).read_text() == (tmp_path / "without" / x).read_text() for x in result.files)


def test_a_run_that_stored_no_portable_kernel_still_exports_without_its_python(tmp_path, monkeypatch):
    monkeypatch.delattr("kforge.exporter.prepared.prepare")
    result = export(ROOT / "runs/example", out=tmp_path)
    assert (result.portable, ["has no portable kernel" in note for note in result.notes]) == (False, [True])


def test_a_hand_edit_of_the_winner_is_named_with_the_way_to_check_it(tmp_path):
    run = shutil.copytree(UNTIMED, tmp_path / "run")
    assert not any("best.cu" in note and "kforge check" in note for note in export(run, out=tmp_path / "before").notes)
    (run / "best.cu").write_text("// mine")
    (run / "include").mkdir(exist_ok=True)
    (run / "include/mine.cuh").write_text("// mine too")
    done = kforge("export", run, "--out", tmp_path / "out", "--json")
    assert all(word in done.document["notes"][0] for word in ("best.cu", "mine.cuh", "kforge check"))
    assert "mine.cuh" in done.stderr
    assert (run / "best.cu").read_text() == "// mine"


def test_a_pair_exports_each_half_as_alone_but_for_what_they_share(tmp_path):
    head = "name: forward\ndtype: float32\nshapes: {main: {N: 8}}\n"
    forward = head + "inputs: {x: [N]}\noutputs: {y: [N]}\nreference: y = 2 * x\n"
    backward = head + "inputs: {dy: [N]}\noutputs: {dx: [N]}\nreference: dx = 2 * dy\n"
    out, _ = export_halves(tmp_path, None, forward + "backward: true", forward, backward)
    alone = export(tmp_path / "run/backward", out=tmp_path / "alone", name="forward_op_backward")
    for each in ("kernel.cu", "portable/kernel.cu", "forward_op_backward.cu", "forward_op_backward.h"):
        assert (tmp_path / "alone" / each).read_text() == (out / "backward" / each).read_text()
    assert len(list(out.rglob("queue.cuh"))) == len(list(out.rglob("building.py"))) == 1
    done = kforge("export", tmp_path / "run", "--out", tmp_path / "again", "--json")
    assert done.document["winner"] is None
    assert {"kernel.cu", "build.sh"} < set(done.document["halves"]["backward"]["files"]) < set(alone.files)
    assert "from forward_op.pytorch import run" in done.stderr
    with pytest.raises(InputError, match="two kernels"):
        load(tmp_path / "run")


def test_a_name_hides_nothing():
    source = Source(text="", headers={"gelu.h": ""})
    wanted = {"a b+c": "a_b_c", "math": "math_op", "lambda": "lambda_op", "kernel": "kernel_op", "gelu": "gelu_op"}
    wanted |= {"3d": "op_3d", "+": "op", "cuda_runtime": "cuda_runtime_op", "cuda": "cuda_op"}
    assert {task: export_name(task, source, None) for task in wanted} == wanted


def test_the_flags_are_those_of_the_check():
    assert set(library._FLAGS) - set(COMPILE_FLAGS) <= {"--threads=2", "-Xptxas=-v"}


def test_only_allowed_libraries_that_are_called_are_linked(tmp_path):
    text = "// cudnnCreate()\nvoid f() { cublasSgemm(h); curand_init(s); cuTensorMapEncodeTiled(m); }"
    task = write_task(tmp_path, "y = 2 * x", allow="[libraries]")
    export(run_of(tmp_path / "run", task, text), out=tmp_path / "out")
    assert re.findall(r" -l(cu\w+)", (tmp_path / "out/build.sh").read_text()) == ["cublas", "cuda"]
    assert re.findall(r"CUDA::(\w+)", (tmp_path / "out/CMakeLists.txt").read_text()) == ["cublas", "cuda_driver"]


@pytest.mark.parametrize(
    ("text", "has_variables"),
    [
        ("__device__ unsigned done = 0;", True),
        ("static __device__ __align__(16) float sums[128];", True),
        ("__device__ const float TABLE[] = {1, 2};", False),
        ("__device__ float twice(float x) { return 2 * x; }\n__device__ A& operator+=(A& a, A b);", False),
        ("#include <kforge/gemm.cuh>", False),
    ],
)
def test_replays_take_turns_only_where_a_kernel_has_variables_in_device_memory(tmp_path, text, has_variables):
    export(run_of(tmp_path / "run", write_task(tmp_path, "y = 2 * x"), text), out=tmp_path / "out")
    assert ("cudaEventWaitExternal" in (tmp_path / "out/task.cu").read_text()) == has_variables


def test_a_files_indices_are_tested_only_where_they_fit(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(512))
    inputs = "{x: [R, C], ids: {shape: [R], dtype: int32, file: ids.npy}}"
    export(run_of(tmp_path / "run", write_task(tmp_path, "y = x[ids]", inputs), ""), out=tmp_path / "out")
    cases = json.loads((tmp_path / "out/task/trial.json").read_text())["cases"]
    assert cases
    assert all((case["sizes"]["R"], case["ranges"]) == (512, {"ids": [0, 512]}) for case in cases)


@pytest.mark.parametrize(
    ("axes", "equations", "shape", "sizes"),
    [
        (["N * M", "M - 1"], [], (12, 2), {"N": 4, "M": 3}),
        (["100 - N"], ["M - 4 * N"], (93,), {"N": 7, "M": 28}),
        (["2 ** N", "M"], [], (8, 1), {"N": 3, "M": 1}),
        (["N // 2", "M"], [], (3, 1), None),
        (["N % 4", "M"], [], (2, 1), None),
        (["2 * N", "M"], [], (7, 1), None),
    ],
)
def test_a_size_is_inferred_only_where_one_fits(axes, equations, shape, sizes):
    spec = {"tensors": {"x": {"shape": axes}}, "dimensions": ["N", "M"], "equations": equations, "conditions": []}
    if sizes:
        assert infer(spec, {"x": shape}, {}) == sizes
    else:
        with pytest.raises(ValueError, match="no single size of N"):
            infer(spec, {"x": shape}, {})


def test_the_bound_of_a_16_bit_task_admits_rounding_and_no_more(tmp_path):
    export(TIMED, out=tmp_path)
    bound = json.loads((tmp_path / "mlp_backward/trial.json").read_text())["bounds"]["dx"]
    rng = np.random.default_rng(0)
    dy, w2, w1 = (rng.standard_normal((64, 64)) for _ in range(3))
    truth, rounded = dy @ w2 @ w1, ((dy @ w2).astype("bfloat16").astype(float) @ w1).astype("bfloat16")
    error, share = deviations(rounded.astype(float), truth, bound, np)
    assert error < allowed(bound, truth.size) / 3
    assert share == 0
    assert deviations((dy[:, 1:] @ w2[1:]) @ w1, truth, bound, np)[0] > 3 * allowed(bound, truth.size)


def test_nvcc_builds_a_library_that_shows_only_its_own_functions(tmp_path):
    """So any two exports link into one program. This one stops short of the GPU."""
    nvcc, task = find_nvcc(), write_task(tmp_path, "y = 2 * x", constraints="[C % 4 == 0]")
    export(run_of(tmp_path / "run", task, pointwise(), author="builtin"), out=tmp_path / "one", name="one")
    script = ["sh", tmp_path / "one/build.sh", *(f"-L{path}" for path in nvcc.libraries)]
    subprocess.run(script, env=os.environ | {"CUDACXX": str(nvcc.path)}, check=True)
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "one/one.h"\nint main(void) {\n  size_t bytes;\n'
        '  printf("%d ", one_workspace_bytes(1, 6, &bytes));\n  puts(one_last_error());\n}\n'
    )
    command = "gcc main.c one/libone.so && ./a.out && nm -DC --defined-only one/libone.so >&2"
    done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "1 the task asks for C % 4 == 0, and the sizes are R=1, C=6\n"
    shown = {line.split()[-1] for line in done.stderr.splitlines() if "std::" not in line}
    assert shown == {"one_run", "one_run_packed", "one_workspace_bytes", "one_last_error"}


def test_the_tutorial_quotes_its_files_as_they_are():
    page = (ROOT / "docs/tutorial.md").read_text()
    for language, file in {"yaml": "unit_rows.yaml", "cpp": "main.cu", "python": "use.py"}.items():
        (quoted,) = code_blocks(page, language)
        assert quoted in (ROOT / "docs/tutorial" / file).read_text()
