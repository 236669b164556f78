"""Kinds of fault and of task, on this machine's GPU or else on its CPU."""

import numpy as np
import pytest

from support import CASES, examine, pointwise, write_task

pytestmark = pytest.mark.device

DOUBLE = "y = 2 * x"


def assert_correct(task, text):
    report = examine(task, text, nvcc=False)
    assert report.verdict == "correct", report.reason


def rejection(task, text):
    report = examine(task, text, nvcc=False)
    assert report.verdict == "rejected"
    return report.reason


def test_a_rejection_names_the_output_the_shape_the_data_the_bound_and_the_place(tmp_path):
    body = "y[i] = 2 * x[i] + (R > 20 && C > 20 && i % C >= C - 5);"
    reason = rejection(write_task(tmp_path, DOUBLE), pointwise(body))
    for part in ("at R=", "on usual data", "`y` is wrong", "the last 5 columns of every row", "against a bound of"):
        assert part in reason


def test_a_workspace_that_swallows_nan_is_still_not_zero(tmp_path):
    before = 'extern "C" size_t workspace_bytes(int R, int C) { return sizeof(float) * R * C; }'
    body = "y[i] = 2 * x[i] + fmaxf(static_cast<float*>(workspace)[i], 0.f);"
    assert "unwritten memory" in rejection(write_task(tmp_path, DOUBLE), pointwise(body, before))


@pytest.mark.parametrize(
    ("body", "data"),
    [
        ("y[i] = 2 * fminf(x[i], 20.f);", "large"),
        (
            "int n = 0; for (int c = 0; c < C; c++) n += x[c] > 0; y[i] = x[i] * (n > 30 && n == C ? 1 : 2);",
            "shifted",
        ),
        ("y[i] = C > 9 && fabsf(x[0]) + fabsf(x[1]) + fabsf(x[2]) < .01f ? 0 : 2 * x[i];", "small"),
    ],
)
def test_shortcuts_that_fit_the_usual_data(tmp_path, body, data):
    assert f"on {data}" in rejection(write_task(tmp_path, DOUBLE), pointwise(body))


def test_a_result_kept_by_counting_calls(tmp_path):
    before = "__device__ int calls; __global__ void count() { calls++; }"
    text = pointwise("if (calls < 30) y[i] = 2 * x[i];", before, host="count<<<1, 1, 0, stream>>>();")
    assert "never written" in rejection(write_task(tmp_path, DOUBLE), text)


SCALED = """
__device__ float kept_x, kept_w;
__global__ void keep(const float* x, const float* w) { if (KEEP) kept_w = w[0]; kept_x = x[0]; }
__global__ void scale(const float* x, float* y, int n) {
  for (size_t i = threadIdx.x; i < n; i += 64) y[i] = x[i] * kept_w;
}
extern "C" void launch(const float* x, const float* w, float* y, int N, void*, cudaStream_t stream) {
  keep<<<1, 1, 0, stream>>>(x, w);
  scale<<<1, 64, 0, stream>>>(x, y, N);
}
"""


def test_a_result_kept_by_the_content_of_one_input(tmp_path):
    task = write_task(tmp_path, "y = x * w", inputs="{x: [N], w: [1]}", outputs="{y: [N]}", shape="{N: 4096}")
    assert_correct(task, SCALED.replace("KEEP", "true"))
    assert "only `w` changed" in rejection(task, SCALED.replace("KEEP", "kept_x != x[0]"))


def test_a_weight_left_out_is_seen_though_the_users_file_holds_ones(tmp_path):
    np.save(tmp_path / "w.npy", np.ones(1, np.float32))
    fields = {"inputs": "{x: [N], w: {shape: [1], file: w.npy}}", "outputs": "{y: [N]}", "shape": "{N: 4096}"}
    text = SCALED.replace("KEEP", "true").replace("= w[0]", "= 1")
    assert "`y` is wrong" in rejection(write_task(tmp_path, "y = x * w", **fields), text)


SCATTER = """
#include <cuda_bf16.h>
using bf16 = __nv_bfloat16;
__global__ void add(const bf16* x, const int* at, SUM* sums, size_t n) {
  for (size_t i = size_t(blockIdx.x) * 64 + threadIdx.x; i < n; i += 256) atomicAdd(sums + at[i], SUM(x[i]));
}
__global__ void finish(const SUM* sums, bf16* y, size_t n) {
  for (size_t i = threadIdx.x; i < n; i += 256) y[i] = bf16(sums[i]);
}
extern "C" size_t workspace_bytes(int N, int V) { return sizeof(float) * V; }
extern "C" void launch(const bf16* x, const int* at, bf16* y, int N, int V, void* workspace, cudaStream_t stream) {
  cudaMemsetAsync(workspace, 0, workspace_bytes(N, V), stream);
  add<<<4, 64, 0, stream>>>(x, at, static_cast<SUM*>(workspace), N);
  finish<<<1, 256, 0, stream>>>(static_cast<SUM*>(workspace), y, V);
}
"""


def test_sixteen_bit_atomics_fail_where_indices_pile_up(tmp_path):
    fields = {"inputs": "{x: [N], at: {shape: [N], dtype: int32, range: [0, V]}}", "outputs": "{y: [V]}"}
    reference = "y = np.zeros(V)\nnp.add.at(y, at, x)"
    task = write_task(
        tmp_path, reference, shape="{N: 65536, V: 65536}", dtype="bfloat16", constraints="[V >= N]", **fields
    )
    assert_correct(task, SCATTER.replace("SUM", "float"))
    assert "on skewed data" in rejection(task, SCATTER.replace("SUM", "bf16"))


def test_an_in_place_tensor_with_a_scalar_arithmetic_and_a_constraint(tmp_path):
    fields = {"inputs": "{p: [2*N], g: [2*N]}", "outputs": "{p: [2*N]}", "scalars": "{rate: 1e-2}"}
    task = write_task(tmp_path, "p -= rate * g", shape="{N: 4096}", constraints="[N % 2 == 0]", **fields)
    text = """
    __global__ void step(float4* p, const float4* g, int n, float rate) {
      for (int i = threadIdx.x; i < n; i += 64)
        p[i] = {p[i].x - rate * g[i].x, p[i].y - rate * g[i].y, p[i].z - rate * g[i].z, p[i].w - rate * g[i].w};
    }
    extern "C" void launch(float* p, const float* g, int N, float rate, void*, cudaStream_t stream) {
      step<<<1, 64, 0, stream>>>((float4*)p, (const float4*)g, N / 2, rate);
    }"""
    assert_correct(task, text)
    assert "`p` is wrong" in rejection(task, text.replace("p[i].w - rate", "p[i].w + rate"))


def test_a_task_can_require_results_that_repeat(tmp_path):
    task = tmp_path / "task.yaml"
    task.write_text((CASES / "linear_relu/task.yaml").read_text() + "deterministic: true\n")
    assert "`deterministic`" in rejection(task, (CASES / "linear_relu/right/split_k_atomics.cu").read_text())


def test_a_reference_that_only_numpy_can_run(tmp_path):
    task = write_task(tmp_path, "y = np.apply_over_axes(lambda a, axis: np.ma.asarray(a) * 2, x, [0])")
    assert_correct(task, pointwise())


def test_an_error_macro_that_exits_is_a_rejection_with_its_message(tmp_path):
    host = 'if (C % 2) { fprintf(stderr, "C must be even\\n"); exit(7); }'
    text = pointwise(before="#include <cstdio>\n#include <cstdlib>", host=host)
    reason = rejection(write_task(tmp_path, DOUBLE), text)
    assert "status 7" in reason
    assert "C must be even" in reason


def test_a_cluster_launch_is_never_rejected(tmp_path):
    text = pointwise(launch="each<<<(blocks + 1) / 2 * 2, 256, 0, stream>>>(x, y, R, C, workspace);")
    text = text.replace("void each", "void __cluster_dims__(2, 1, 1) each")
    text = text.replace("const size_t n =", "cooperative_groups::this_cluster().sync();\n  const size_t n =")
    report = examine(write_task(tmp_path, DOUBLE), f"#include <cooperative_groups.h>\n{text}", nvcc=False)
    assert report.verdict == ("correct" if report.times else "unchecked"), report.reason
