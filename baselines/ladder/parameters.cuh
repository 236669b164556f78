// The gradients of a layer's weights and bias, which are the same on the backward ladder's last three rungs.
#pragma once

#include "tiles.cuh"

// A block sums 32 columns, and each of its warps every eighth row of them.
__global__ void tiled_column_sums(const float* matrix, float* out, int64_t M, int64_t N) {
  __shared__ float sums[kAcross][kTile];
  const int64_t n = int64_t(blockIdx.x) * kTile + threadIdx.x;
  float sum = 0.0f;
  for (int64_t m = threadIdx.y; m < M && n < N; m += kAcross) sum += matrix[m * N + n];
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || n >= N) return;
  for (int warp = 1; warp < kAcross; ++warp) sum += sums[warp][threadIdx.x];
  out[n] = sum;
}

// dw = d.T @ in and db = d.sum(axis=0), with d of B x N and `in` of B x K.
inline void parameter_gradients(const float* d, const float* in, float* dw, float* db, int64_t B, int64_t N, int64_t K,
                                cudaStream_t stream) {
  multiply({d, 1, N}, {in, 1, K}, dw, N, K, B, stream);
  tiled_column_sums<<<unsigned((N + kTile - 1) / kTile), dim3(kTile, kAcross), 0, stream>>>(d, db, B, N);
}
