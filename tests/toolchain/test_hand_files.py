"""Files as people have them: bare kernels, whole programs, and headers in other folders."""

import subprocess

import pytest

from kforge_toolchain.build.library import build_library
from kforge_toolchain.build.remedies import for_barred_calls, for_compile_error, for_its_author, for_no_launch
from kforge_toolchain.check.shapes import stand_ins
from kforge_toolchain.device import emulated
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature, load_task
from support import ROOT, pointwise, write_task

PROGRAM = """// __global__ void old(float* y) {}
__global__ void __launch_bounds__(256) twice(const float* __restrict__ d_x,
                                             float* y, int r, size_t count) {}
int main() {
  float* x;
  cudaMalloc(&x, 4);
}
"""


@pytest.fixture
def task(tmp_path):
    return load_task(write_task(tmp_path, "y = 2 * x")).task


def test_a_program_is_given_the_launch_to_add(task):
    with pytest.raises(Rejected, match="defines no") as caught:
        build_library(task, Source(text=PROGRAM), emulated())
    assert (
        f"{Signature(task).launch} {{\n"
        "  twice<<</* blocks */, /* threads */, 0, stream>>>(x, y, R, size_t(R) * size_t(C));\n}"
    ) in str(caught.value)
    assert "'kernel.cu:twice<<<BLOCKS, THREADS>>>'" in str(caught.value)


def test_templates_kernels_in_headers_and_another_launch_are_named(task):
    header = "template <int N>\nstatic __global__ void tiled(Pair<int, int> p, float x, int C = 1) {}"
    source = Source(text='#include "k.cuh"\nvoid launch(float* x) {}', headers={"k.cuh": header})
    message = for_no_launch(source, Signature(task))
    assert "tiled</* its template's arguments */><<<" in message
    assert ">>>(/* Pair<int, int> p */, /* float x */, C);" in message
    assert "(line 2) has other parameters" in message
    assert "main" not in message


def test_a_bare_kernel_that_does_not_compile_is_given_it_too(task):
    log = "kernel.cu:1:10: fatal error: torch/extension.h: No such file or directory"
    lines = for_compile_error(log, Source(text=PROGRAM), Signature(task))
    assert lines[0].startswith("A header is looked for")
    assert f"{Signature(task).launch} {{" in lines
    assert for_compile_error("error", Source(text=pointwise()), Signature(task)) == []


def test_a_barred_call_has_its_file_and_line(task):
    text = (
        f'{PROGRAM}extern "C" void launch() {{\n  /* cudaMalloc(\n */ cudaMalloc(&p, 4);\n  {{ }} cudaMalloc(&q, 4); }}'
    )
    source = Source(text=text, headers={"_up/_up/wait.h": "\nvoid wait() { cudaDeviceSynchronize (); }"})
    reason = for_barred_calls(["cudaMalloc", "cudaDeviceSynchronize"], source, Signature(task))
    message = for_its_author(reason, source, "mine.cu")
    assert "cudaMalloc (line 10 of mine.cu, line 11 of mine.cu): take scratch" in message
    assert "cudaDeviceSynchronize (line 2 of ../../wait.h): remove it" in message


def test_a_copy_that_waits_has_its_line_and_compile_errors_the_files_name():
    source = Source(text="\ncudaMemcpy(&top, y, 4, cudaMemcpyDeviceToHost);")
    reason = "a CUDA call in `launch` fails with: operation not permitted when stream is capturing"
    assert "cudaMemcpy (line 2 of mine.cu) waits" in for_its_author(reason, source, "mine.cu")
    assert for_its_author("kernel.cu(3): my_kernel.cu", source, r"\1.cu") == r"\1.cu(3): my_kernel.cu"


def test_headers_from_other_folders_are_kept_and_build_anywhere(tmp_path):
    files = {
        "a/b/main.cu": '#include "../common/one.h"\n#include "kernel.cu"\n#include "in.h"\nONE TWO THREE FOUR FIVE',
        "a/b/kernel.cu": '#include "../common/one.h"\n#define TWO 2',
        "a/b/include/in.h": '#include "../four.h"',
        "a/b/four.h": "#define FOUR 4",
        "a/b/five.h": "#define FIVE wrong",
        "a/common/one.h": '#ifndef ONE\n#define ONE 1\n#include "one.h"\n'
        '#include "../../three.h"\n#include "five.h"\n#endif',
        "a/common/five.h": "#define FIVE 5",
        "three.h": "#define THREE 3",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    source = Source.read(tmp_path / "a/b/main.cu")
    main = source.write(tmp_path / "far/away")
    expanded = subprocess.check_output(["g++", "-E", "-P", "-xc++", "-I.", main.name], cwd=main.parent, text=True)
    assert expanded.split() == ["1", "2", "3", "4", "5"]
    assert Source.of(source.text, source) == source
    source.write(tmp_path / "run/include").rename(tmp_path / "run/best.cu")
    assert Source.read(tmp_path / "run/best.cu") == source
    assert Source.of('#include "../../../pyproject.toml"').headers == {}


def test_a_cpus_stand_ins_keep_what_they_can_of_the_timed_shapes(task):
    assert stand_ins(task) == [task.shapes["main"]]
    assert stand_ins(load_task(ROOT / "tasks/mlp_forward_fp32.yaml").task) == [{"B": 128, "I": 784, "H": 256, "O": 10}]
