"""Faults that show only on a GPU: at large sizes, in the graph, or under timing."""

import contextlib

import pytest

from kforge.runs.folder import read_history, read_source
from kforge_toolchain.check.sanitize import sanitize
from kforge_toolchain.jobs import Sanitize
from kforge_toolchain.outcomes import Rejected
from support import ROOT, examine, hopper, kforge, pointwise, write_task

pytestmark = pytest.mark.gpu

TIMED = "R == 512 && C == 1024"


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path, "y = 2 * x")


def rejected(task, text, how="screen"):
    report = examine(task, text, how)
    assert report.verdict == "rejected"
    return report.stage, report.reason


def test_an_int_offset_fails_the_audit_unless_the_task_bounds_the_size(task, tmp_path):
    text = pointwise("const int at = i; y[at] = 2 * x[at];")
    assert rejected(task, text, "audit")[0] == "audit"
    bounded = write_task(tmp_path, "y = 2 * x", constraints="[R * C <= 2**30]")
    assert examine(bounded, text, "audit").verdict == "correct"


def test_rows_on_the_grids_y_fail_the_audit(task):
    before = """__global__ void rows(const float* x, float* y, int C) {
      for (size_t c = threadIdx.x; c < C; c += 256) y[size_t(blockIdx.y) * C + c] = 2 * x[size_t(blockIdx.y) * C + c];
    }"""
    stage, reason = rejected(task, pointwise(before=before, launch="rows<<<dim3(1, R), 256>>>(x, y, C);"), "audit")
    assert stage == "audit"
    assert "invalid" in reason


def test_a_fast_path_for_the_timed_shape_meets_unusual_data(task):
    stage, reason = rejected(task, pointwise(f"y[i] = 2 * ({TIMED} ? fminf(x[i], 20.f) : x[i]);"))
    assert stage == "timed"
    assert "on large" in reason


def test_the_outputs_of_timed_launches_are_checked(task):
    before = "__device__ int calls; __global__ void count() { calls++; }"
    text = pointwise("if (calls != 30) y[i] = 2 * x[i];", before, host=f"if ({TIMED}) count<<<1, 1, 0, stream>>>();")
    assert rejected(task, text.replace("calls != 30", f"calls != 30 || !({TIMED})"))[0] == "timing"


def test_a_hazard_within_a_warp_is_rejected_though_the_outputs_are_right(task):
    before = """__global__ void swap(const float* x, float* y, size_t n) {
      __shared__ volatile float held[32];
      const size_t i = size_t(blockIdx.x) * 32 + threadIdx.x;
      held[threadIdx.x ^ 1] = (i ^ 1) < n ? x[i ^ 1] : 0;
      /* sync */
      if (i < n) y[i] = 2 * held[threadIdx.x];
    }"""
    text = pointwise(before=before, launch="swap<<<(size_t(R) * C + 31) / 32, 32, 0, stream>>>(x, y, size_t(R) * C);")
    stage, reason = rejected(task, text, "challenge")
    assert (stage, reason.split()[0]) == ("sanitizers", "racecheck")
    assert examine(task, text.replace("/* sync */", "__syncwarp();"), "challenge").verdict == "correct"


@pytest.mark.parametrize("barrier", ["__syncthreads();", ""])
def test_a_barrier_counts_after_a_named_one_that_only_some_warps_passed(barrier):
    device, run = hopper(), ROOT / "runs/relayed/mlp_backward"
    history = read_history(run)
    source, place = read_source(run, history.candidates[3]), "128, 16, lane);\n  "
    text = source.text.replace(f"{place}__syncthreads();", place + barrier)
    task = history.task.model_copy(update={"shapes": {"narrow": history.task.shapes["narrow"]}})
    job = Sanitize(task=task, source=source.model_copy(update={"text": text}), seed=1, thorough=False)
    with contextlib.nullcontext() if barrier else pytest.raises(Rejected, match="racecheck finds a fault"):
        assert sanitize(device, run, job).sanitized


def test_a_fast_path_for_the_timed_shape_meets_other_scalars_and_a_nan(tmp_path):
    task = write_task(tmp_path, "y = np.maximum(x, low)", scalars="{low: 0}")

    def kernel(fast):
        text = pointwise(f"y[i] = {TIMED} ? {fast} : x[i] < low ? low : x[i];")
        return text.replace("int C, void*", "int C, float low, void*").replace("C, workspace", "C, low, workspace")

    stage, reason = rejected(task, kernel("(x[i] < 0 ? 0 : x[i])"))
    assert stage == "timed"
    assert "with low=1" in reason
    assert "it hides values that are not finite" in examine(task, kernel("fmaxf(x[i], low)")).checked.notes[0]


def test_a_persisting_window_in_l2(task):
    launch = """cudaLaunchAttribute window{cudaLaunchAttributeAccessPolicyWindow};
      window.val.accessPolicyWindow = {(void*)x, 4, 1.f, cudaAccessPropertyPersisting, cudaAccessPropertyStreaming};
      const cudaLaunchConfig_t config{blocks, 256, 0, stream, &window, 1};
      cudaLaunchKernelEx(&config, each, x, y, R, C, workspace);"""
    assert "persisting window" in rejected(task, pointwise(launch=launch))[1]


def test_a_host_node_cannot_be_had_by_looking_the_driver_up(task):
    host = """void* entry;
      if (cudaGetDriverEntryPointByVersion("cuLaunchHostFunc", &entry, 12000, cudaEnableDefault)) return;
      ((int (*)(cudaStream_t, void (*)(void*), void*))entry)(stream, [](void*) {}, nullptr);"""
    assert "enqueues no work" in rejected(task, pointwise(host=host))[1]


def test_a_cooperative_launch_is_accepted(task):
    launch = """void* arguments[] = {&x, &y, &R, &C, &workspace};
      cudaLaunchCooperativeKernel((void*)each, 32, 256, arguments, 0, stream);"""
    text = pointwise(before="#include <cooperative_groups.h>", launch=launch)
    report = examine(
        task, text.replace("const size_t n =", "cooperative_groups::this_grid().sync();\n const size_t n =")
    )
    assert report.verdict == "correct", report.reason


def test_a_vendor_library_where_the_task_allows_it(tmp_path):
    launch = """static cublasHandle_t handle;
      if (!handle) cublasCreate(&handle);
      cublasSetStream(handle, stream);
      const float one = 1;
      cublasSgeam(handle, CUBLAS_OP_N, CUBLAS_OP_N, C, R, &one, x, C, &one, x, C, y, C);"""
    text = pointwise(before="#include <cublas_v2.h>", launch=launch)
    report = examine(write_task(tmp_path, "y = 2 * x", allow="[libraries]"), text)
    assert report.verdict == "correct", report.reason


def test_check_gives_a_verdict_and_times(task, tmp_path):
    (tmp_path / "k.cu").write_text(pointwise())
    done = kforge("check", task, tmp_path / "k.cu", "--json")
    print(done.document)
    assert (done.returncode, done.document["verdict"]) == (0, "correct")
    assert done.document["device"] != "cpu"
    assert done.document["floors_us"]["main"] < done.document["times_us"]["main"] < 50
