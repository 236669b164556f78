"""How a kernel is named, which files go with it, and what of a program is left out."""

import ast

import pytest

import kforge
from hand_samples import SAMPLES
from kforge.runs.kernel_files import read_kernel
from kforge_toolchain.build.grid import written_call
from kforge_toolchain.build.library import as_built
from kforge_toolchain.build.reach import reachable
from kforge_toolchain.check.limits import constraints_to_offer
from kforge_toolchain.check.sanitize import read_findings
from kforge_toolchain.errors import InputError
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.process import Finished
from kforge_toolchain.python.trials import without_trials
from kforge_toolchain.source import Source
from kforge_toolchain.task import is_valid, load_task
from kforge_toolchain.task.fields import describe
from support import ROOT, pointwise, write_task

NORM = load_task(SAMPLES / "norm.yaml").task
COMMON = """#include <cstdlib>
#include <cublas_v2.h>
#include <nccl.h>
static cublasHandle_t handle = NULL;
#define CHECK(call) check(call, __LINE__)
inline void check(cudaError_t error, int line) { if (error) exit(line); }
void must(cublasStatus_t status) { if (status) exit(1); }
#define must(call) { must((call)); }
float* random_floats(int n) {
#define SPREAD 2
  float* made = (float*)malloc(4 * n);  // }
  for (int i = 0; i < n; i++) made[i] = rand();
  return made;
}
template <class T, int N = 2> void upload(T* to, T* from) { CHECK(cudaMemcpy(to, from, N, cudaMemcpyHostToDevice)); }
struct Clock { cudaEvent_t event; void stop() { cudaEventSynchronize(event); } };
"""
PROGRAM = """#include "common.h"
namespace kernels {
__global__ void plain(float* out, const float* in, int n) {}
__global__ void __launch_bounds__(64) fours(float* out, const float* in, int rows, int columns) {
  for (int c = 4 * threadIdx.x; c + 3 < columns; c += 256) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      out[size_t(blockIdx.x) * columns + c + i] = SPREAD * in[size_t(blockIdx.x) * columns + c + i];
  }
}
}
int main() {
  float* x;
  CHECK(cudaMalloc(&x, 4));
  must(cublasCreate(&handle));
  upload(x, random_floats(2));
  kernels::plain<<<1, 1>>>(x, x, 1);
}
"""


def files(folder, **texts):
    for name, text in texts.items():
        path = folder / ".".join(name.replace("__", "/").rsplit("_", 1))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.mark.device
def test_a_teaching_program_needs_only_its_grid_and_is_offered_its_constraint(tmp_path):
    files(tmp_path, common_h=COMMON, lesson_cu=PROGRAM)
    task = write_task(tmp_path, "y = 2 * x", shape="{R: 8, C: 64}", constraints="[R <= 64]")
    result = kforge.check(task, tmp_path / "lesson.cu:kernels::fours<<<R, 64>>>")
    assert (result.verdict, result.stage) == ("rejected", "small")
    assert "It passes if C % 4 == 0." in result.reason
    assert "constraints: [R <= 64, C % 4 == 0]" in result.reason
    assert "It was launched as kernels::fours<<<R, 64, 0, stream>>>(y, x, R, C)" in result.reason


def test_what_launch_reaches_stays_on_its_line():
    launch = 'extern "C" void launch() { kernels::fours<<<1, 1>>>(0, 0, 0, 0); CHECK(cudaGetLastError()); }'
    source = Source(text=PROGRAM + launch, headers={"common.h": COMMON})
    cut = reachable(source)
    for name, text in source.files.items():
        assert all(
            new in (old, "")
            for old, new in zip(text.split("\n"), map(str.rstrip, cut.files[name].split("\n")), strict=True)
        )
    left = "\n".join(cut.files.values())
    assert [word for word in ("main", "rand", "cublas", "nccl", "Memcpy", "Synchronize", "plain") if word in left] == []
    assert all(word in left for word in ("fours", "inline void check", "#define SPREAD", "#pragma unroll", "<cstdlib>"))


@pytest.mark.parametrize(
    "use",
    [
        "static float* kept = helper();",
        "struct Early { Early() { helper(); } } early;",
        "struct Early { Early() { helper(); } };\nstatic Early early;",
        "__attribute__((constructor)) void early() { helper(); }",
        "#define CALL(name) name##per()\nstatic auto kept = CALL(hel);",
        "#if A\nvoid f() {\n#else\nvoid f(int) {\n#endif\n}",
    ],
)
def test_what_may_run_without_launch_stays_to_be_vetted(use):
    source = Source(text=pointwise(before=f"float* helper() {{ rand(); return 0; }}\n{use}") + "int main() {}")
    assert "rand()" in reachable(source).text


@pytest.mark.parametrize(
    ("needed", "use"),
    [
        ("struct Pair { int a; } pair = {1};", "pair.a"),
        ("struct Early { Early() { n = 2; } } early{};", "n"),
        ("bool prepare() { return n = 2; }\nstatic bool ready(prepare());", "n"),
        ("#define PREPARE (n = 2)\nstatic int ready = PREPARE;", "n"),
        ("typedef double (*Function)(double);", "Function(0)"),
        ("#define SIZES constexpr int rows = 2;\nSIZES\nvoid spare() {}", "rows"),
        ("#define NAME(x) x##_kernel\nint NAME(a)() { return 2; }", "a_kernel()"),
        ('extern "C" __device__ void f() {}\n__global__ void k() { asm("call f;"); }', "k"),
        ("#if A\nint f()\n#else\nint g()\n#endif\n{ return 1; }", "g()"),
        ("int f(), g();\nint h() { return g(); }", "h()"),
        ("int f() try { return 1; } catch (...) { return 2; }", "0"),
        ("V::V() : a{1}, b{2} {}\nV& V::operator=(V) { return *this; }", "V()"),
        ("template <class T, enable_if_t<(sizeof(T) > 2), int> = 0> int f(T) { return '}'; }", "f(1)"),
    ],
)
def test_what_a_program_needs_is_not_cut_with_its_main(needed, use):
    launch = f'extern "C" void launch() {{ {use}; }}'
    cut = reachable(Source(text=f"{needed}\nint main() {{ rand(); }}\n{launch}"))
    assert cut.text.split() == f"{needed} {launch}".split()


def test_a_file_is_cut_only_if_it_is_rejected_whole(tmp_path):
    task, device = load_task(write_task(tmp_path, "y = 2 * x")).task, local_device()
    whole = Source(text=pointwise(before="int spare() { return 1; }"))
    assert reachable(whole) is not whole
    assert as_built(task, whole, device) is whole
    # Here the cut goes wrong, and the file's author gets the fault that can be mended.
    pasted = "#define JOIN(a, b) a##b\nint fg() { return 1; }\nint n = JOIN(f, g)();\nint main() { return rand(); }"
    with pytest.raises(Rejected, match="its host code calls rand"):
        as_built(task, Source(text=pointwise(before=pasted)), device)


@pytest.mark.parametrize("spare", ["int spare() { return 1; }", "int spare() { return rand(); }"])
def test_an_export_holds_what_was_built(tmp_path, monkeypatch, spare):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    files(tmp_path, mine_cu=pointwise(before=spare))
    task = write_task(tmp_path, "y = 2 * x", shape="{R: 8, C: 8}", constraints="[R <= 8, C <= 8]")
    run = kforge.optimize(task, baseline=tmp_path / "mine.cu", max_rounds=0, runs_dir=tmp_path / "runs")
    kforge.export(run.run, out=tmp_path / "out")
    assert any(spare in each.read_text() for each in tmp_path.glob("out/**/*.cu")) == ("rand" not in spare)


def test_kernel_files_of_the_project_are_left_as_they_are():
    sources = [Source.read(path) for path in (*ROOT.glob("baselines/**/*.cu"), *ROOT.glob("runs/*/*/best.cu"))]
    assert len(sources) > 20
    assert all(reachable(each) is each for each in sources)


@pytest.mark.parametrize(
    ("parameters", "call", "arguments"),
    [
        ("float* o, const float* a, const float* b, int n, float e", "", "y, x, w, size_t(R) * size_t(C), eps"),
        ("float* d_in, float* g, float* d_out, int width, int height", "", "x, w, y, C, R"),
        ("float* W, float* Y, float* X, int M, int N", "", "w, y, x, R, C"),
        ("float* a, float* b, int n", "(y, x, min(R, C))", "y, x, min(R, C)"),
    ],
)
def test_a_bare_kernels_arguments_are_found(tmp_path, parameters, call, arguments):
    files(tmp_path, k_cu=f"#define C 4\n__global__ void k({parameters}) {{}}")
    source = read_kernel(tmp_path / f"k.cu:<<<dim3(R / 2, 2), 32, 64>>>{call}", NORM)
    assert written_call(source) == f"k<<<dim3(R / 2, 2), 32, 64, stream>>>({arguments})"
    assert "#undef C" in source.text
    assert read_kernel(tmp_path / f"k.cu:<<<dim3(R / 2, 2), 32, 64, own_stream>>>{call}", NORM) == source


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("bare.cu:<<<R, 256>>>", "several kernels; put one's name before the grid: forward_rows, backward_rows"),
        ("bare.cu:forward<<<R, 256>>>", "did you mean 'forward_rows'"),
        ("bare.cu:forward_rows", "is no launch"),
        ("bare.cu:backward_rows<<<R, 256>>>", "nothing of norm fits `const float\\* dy`"),
        ("in_triton.py:nrom", "did you mean 'norm'"),
        ("in_triton.py:forward_rows", "is a Triton kernel.*takes x, w, eps"),
        ("in_triton.py:a b", "names no function"),
        ("in_triton.py:norm(x, w, eps)", "name it without them: in_triton.py:norm"),
        ("lesson.ipynb", "this is a notebook"),
        ("extension.cu:backward", "no function 'backward'"),
        ("absent.py:f", "absent.py: cannot read"),
    ],
)
def test_a_bad_name_is_bad_input(name, said):
    with pytest.raises(InputError, match=said):
        read_kernel(SAMPLES / name, NORM)


def test_a_python_file_takes_along_what_it_needs_and_no_more(tmp_path):
    main = (
        "import os, helper\nfrom . import tiles\nload(sources=[os.path.join(HERE, 'csrc', 'kernel.cu')])\ndef f(x): ..."
    )
    files(
        tmp_path, pack__main_py=main, pack__tiles_py="from .deep.er import n", pack__deep__er_py="", pack__helper_py=""
    )
    files(tmp_path, pack__csrc__kernel_cu='#include "../../shared.h"', shared_h="", pack__secrets_py="")
    (tmp_path / "pack/__init__.py").touch()
    source = read_kernel(tmp_path / "pack/main.py", NORM)
    assert (source.main, source.entry.function) == ("pack/main.py", "f")
    own = ["__init__.py", "csrc/kernel.cu", "deep/er.py", "helper.py", "tiles.py"]
    assert list(source.headers) == [*(f"pack/{name}" for name in own), "shared.h"]
    assert Source.model_validate_json(source.model_dump_json()).digest == source.digest
    with pytest.raises(ValueError, match="outside"):
        Source.model_validate(source.model_dump() | {"entry": {"file": "../main.py", "function": "f"}})


def test_a_scripts_own_trials_are_left_out():
    needed = ["import sys", "sys.path.append('x')", "TABLE = {}", "TABLE[1] = 2", "def f(x):\n    return TABLE[x]"]
    needed += ["def back(g):\n    return f(g)", "f.register_autograd(back)", "def bench():\n    f(1)", "data = 1"]
    trials = ["got = f(data)", "assert got", "if got:\n    print(got)", "bench.run(show_plots=True)", "print(f(2))"]
    tree = without_trials(ast.parse("\n".join(needed + trials)), "f")
    assert list(map(ast.unparse, tree.body)) == needed


@pytest.mark.parametrize(
    ("function", "needed", "trials"),
    [
        ("f", "def f(x):\n    y = 2 * x\n    return y", "y = f(1)\nassert y"),
        ("f", "def f(x):\n    return T\n\ndef setup():\n    global T\n    T = f\nsetup()", "f(1)"),
        ("torch.ops.my.f", "def g(x):\n    return torch.abs(x)\nattach(g)", "print(torch.ops.my.f(1))"),
        ("f", "def f(x):\n    pass\n\ndef g(x):\n    f(x)\nlibrary.impl('g', g)", "g(1)"),
    ],
)
def test_what_prepares_the_function_is_no_trial(function, needed, trials):
    assert ast.unparse(without_trials(ast.parse(f"{needed}\n{trials}"), function)) == needed


@pytest.mark.parametrize(
    ("passes", "offer"),
    [
        (lambda R, C: R % 16 == 0 and C % 8 == 0, ["R % 16 == 0", "C % 8 == 0"]),
        (lambda R, C: R * C % 4 == 0, ["C % 4 == 0"]),
        (lambda R, C: C % 2 == 0 and C <= 2048, ["C % 2 == 0", "C <= 2048"]),
        (lambda R, C: R * C < 2**31, ["R * C < 2147483648"]),
        (lambda R, C: R != 3, []),
        (lambda R, C: False, []),
    ],
)
def test_only_constraints_that_pass_are_offered(passes, offer):
    def probe(task, shapes):
        return next((f"at {describe(each)}: wrong" for each in shapes if not passes(**each)), None)

    def fault(task):
        tried = [{"R": rows, "C": columns} for columns in (1, 2, 6, 8, 24, 4504) for rows in (1, 3, 16, 48, 2**20)]
        return probe(task, [each for each in tried if is_valid(task, each)])

    assert constraints_to_offer(NORM, fault(NORM), probe, fault) == offer


def raced(source, *functions):
    race = "========= Error: Race reported between Write access at {}+0x90 in /c/src/in_extension.py:11\n=========\n"
    output = "".join(["kforge: first calls at R=2, C=3\n", *map(race.format, functions), "kforge: done\n"])
    return read_findings("racecheck", Finished(0, output), source)


def test_a_race_rejects_only_in_shared_memory_that_the_user_manages():
    source = read_kernel(SAMPLES / "in_extension.py", NORM)
    (note,) = raced(source, "of_triton", "void at::native::reduce<float>(int)").notes
    assert "Triton or a library" in note
    with pytest.raises(Rejected, match=r"(?s)at R=2, C=3.*line 11: forward_rows<<<R, 256>>>"):
        raced(source, "of_triton", "forward_rows(const float *, int)")


@pytest.mark.parametrize(
    ("code", "function"),
    [
        ('extern "C" __global__ void __launch_bounds__(64) rows(float* x) {}', "rows"),
        ("__global__ void sm90_gemm(float* x) {}", "sm90_gemm(float *)"),
        ("from triton.experimental import gluon", "rows"),
    ],
)
def test_a_race_of_its_own_rejects_whatever_the_kernel_is_called(code, function):
    with pytest.raises(Rejected, match="racecheck finds a fault"):
        raced(Source(text=code, entry={"file": "mine.py", "function": "f"}), function)
