// Plain baseline for spmv_csr: a warp for each row, whatever its length.
#include <cuda_runtime.h>

#include <cstdint>

namespace {

constexpr int kThreads = 256;
constexpr int kRows = kThreads / 32;  // of a block

__global__ void spmv(const int32_t* offsets, const int32_t* columns, const float* values, const float* x, float* y,
                     int R) {
  const int64_t row = int64_t(blockIdx.x) * kRows + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  if (row >= R) return;
  const int64_t start = offsets[row], end = offsets[row + 1];
  float sum = 0.0f;
  for (int64_t at = start + lane; at < end; at += 32) sum += values[at] * x[columns[at]];
  for (int apart = 16; apart > 0; apart /= 2) sum += __shfl_down_sync(0xffffffffu, sum, apart);
  if (lane == 0) y[row] = sum;
}

}  // namespace

extern "C" void launch(const int32_t* offsets, const int32_t* columns, const float* values, const float* x, float* y,
                       int R, int, int, void*, cudaStream_t stream) {
  spmv<<<(R - 1) / kRows + 1, kThreads, 0, stream>>>(offsets, columns, values, x, y, R);
}
