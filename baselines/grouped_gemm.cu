// Plain baseline for grouped_gemm: a block for each tile of each group, with float32 sums and no tensor cores.
#include <cuda_bf16.h>

#include "plain.cuh"

namespace {

using namespace plain;
using bf16 = __nv_bfloat16;

__global__ void __launch_bounds__(kThreads)
    grouped_product(const bf16* x, const bf16* w, const int32_t* offsets, bf16* y, int E, int64_t N, int64_t K) {
  const int64_t across = ceil_div(N, kTile), n0 = blockIdx.x % across * kTile;

  // Walks the groups until it comes to the one that has this block's tile of rows.
  int64_t tile = blockIdx.x / across, start = 0, end = 0;
  int expert = 0;
  for (; expert < E; ++expert) {
    start = end, end = offsets[expert];
    const int64_t tiles = ceil_div(end - start, kTile);
    if (tile < tiles) break;
    tile -= tiles;
  }
  if (expert == E) return;
  const int64_t m0 = start + tile * kTile;

  __shared__ __align__(16) float x_tile[kStep][kTile + 4];
  __shared__ __align__(16) float w_tile[kStep][kTile + 4];
  const int row = threadIdx.x / (kTile / kPatch) * kPatch, column = threadIdx.x % (kTile / kPatch) * kPatch;
  float sums[kPatch][kPatch] = {};
  for (int64_t k0 = 0; k0 < K; k0 += kStep) {
    load_tile<bf16>(x_tile, {x, K, 1}, m0, end, k0, K);
    load_tile<bf16>(w_tile, {w + expert * N * K, K, 1}, n0, N, k0, K);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kStep; ++k)
      for (int i = 0; i < kPatch; ++i)
        for (int j = 0; j < kPatch; ++j) sums[i][j] += x_tile[k][row + i] * w_tile[k][column + j];
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
#pragma unroll
    for (int j = 0; j < kPatch; ++j) {
      const int64_t m = m0 + row + i, n = n0 + column + j;
      if (m < end && n < N) y[m * N + n] = bf16(sums[i][j]);
    }
  }
}

}  // namespace

extern "C" void launch(const __nv_bfloat16* x, const __nv_bfloat16* w, const int32_t* offsets, __nv_bfloat16* y, int E,
                       int T, int N, int K, void*, cudaStream_t stream) {
  // The host cannot see the offsets, so the grid allows for a partial tile in every group that can have a row.
  const int64_t tiles = T / kTile + std::min(E, T);
  grouped_product<<<tiles * ceil_div(N, kTile), kThreads, 0, stream>>>(x, w, offsets, y, E, N, K);
}
