"""The PTX wrappers that a hand-written attention kernel needs. Without Hopper they are only built."""

import subprocess
from pathlib import Path

import pytest

from kforge_toolchain.build.nvcc import find_nvcc
from kforge_toolchain.pools.local import local_device
from support import ROOT, examine, write_task

REFERENCE = """
left = a[:, :, :100]
wide = left @ k[:, :, :100].transpose(0, 2, 1)
scores = np.concatenate([wide[:, :, :n] for n in (8, 16, *range(32, 257, 32))], axis=2)
wide = left @ v
values = np.concatenate([wide[:, :, :n] for n in range(64, 257, 64)], axis=2)
copies = np.stack([u, u, u])
turned = u.transpose(0, 3, 1, 2, 4)
"""

# It stands in for the driver, and prints what each map would be made of.
ENCODING = r"""
#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdio>

CUresult show(CUtensorMap*, CUtensorMapDataType, cuuint32_t rank, void*, const cuuint64_t* sizes,
              const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps, CUtensorMapInterleave,
              CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  for (unsigned i = 0; i < rank; i++) printf("%lu/%lu/%u/%u ", sizes[i], i ? strides[i - 1] : 2, box[i], steps[i]);
  printf("swizzle %d\n", 16 << swizzle);
  return CUDA_SUCCESS;
}
#define cudaGetDriverEntryPointByVersion(name, entry, ...) *(entry) = reinterpret_cast<void*>(show)
#include "kforge/arch/sm90.cuh"

int main() {
  kforge::make_tensor_map(nullptr, 100, 72, 80, 16, 32);
  kforge::make_tensor_map(nullptr, {5, 100, 72}, {1, 128, 64});
  kforge::make_tensor_map(nullptr, {2, 3, 1 << 20, 4096}, {1, 2, 8, 16});
  kforge::make_tensor_map(nullptr, {7, 2, 3, 100, 72}, {43200, 216, 72, 432}, {1, 1, 1, 64, 64});
}
"""


@pytest.mark.device
@pytest.mark.parametrize(
    ("dtype", "c_type"),
    [("bfloat16", "__nv_bfloat16"), pytest.param("float16", "__half", marks=pytest.mark.exhaustive)],
)
def test_wgmma_from_registers_and_tensor_maps_of_any_rank_agree_with_numpy(dtype, c_type, tmp_path):
    device = local_device()
    if device.is_gpu and device.capability != 90:
        pytest.skip("needs Hopper")
    task = write_task(
        tmp_path,
        REFERENCE,
        "{a: [B, T, 128], k: [B, 256, 128], v: [B, 100, 256], u: [B, 2, 3, T, 72]}",
        "{scores: {shape: [B, T, 1176], dtype: float32}, values: {shape: [B, T, 640], dtype: float32},"
        " copies: [3, B, 2, 3, T, 72], turned: [B, T, 2, 3, 72]}",
        "{B: 3, T: 200}",
        dtype=dtype,
    )
    text = Path(__file__).with_name("primitives.cu").read_text()
    report = examine(task, f"#include <cuda_bf16.h>\n#include <cuda_fp16.h>\nusing Half = {c_type};\n{text}")
    assert report.verdict == ("correct" if device.is_gpu else "unchecked"), report.reason
    assert sum(kernel.matrix == "wgmma" for kernel in report.built.kernels) == 14
    assert report.built.notes == ()


def test_a_tensor_map_gives_the_driver_its_axes_innermost_first(tmp_path):
    nvcc = find_nvcc()
    (tmp_path / "maps.cu").write_text(ENCODING)
    folders = [f"-I{ROOT}/toolchain/kforge_toolchain/include", *(f"-L{path}" for path in nvcc.libraries)]
    subprocess.run(
        [nvcc.path, "-std=c++17", "-arch=sm_90", *folders, "maps.cu", "-o", "maps"], cwd=tmp_path, check=True
    )
    assert subprocess.check_output(tmp_path / "maps", text=True).splitlines() == [
        "72/2/32/1 100/160/16/1 swizzle 64",
        "72/2/64/1 100/144/128/1 5/14400/1/1 swizzle 128",
        f"4096/2/16/1 1048576/8192/8/1 3/{2**33}/2/1 2/{3 * 2**33}/1/1 swizzle 32",
        "72/2/64/1 100/864/64/1 3/144/1/1 2/432/1/1 7/86400/1/1 swizzle 128",
    ]
