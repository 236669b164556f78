// A product from tiles of 32 x 32 in shared memory. Each thread has four sums of one row.
#pragma once

#include "elements.cuh"

constexpr int kTile = 32, kSums = 4, kAcross = kTile / kSums;
static_assert(kTile * kAcross == kThreads, "the threads cover the tile");

// How the tiles lie in shared memory.
enum Layout {
  kPadded,        // Rows of 33 floats: an operand may be turned on its way in, with no bank conflict.
  kAlongColumns,  // b runs along n in memory, and its tile does too: one read of 16 bytes serves four sums.
  kAlongSums,     // a and b run along k in memory, and their tiles do too: one read of 16 bytes gives four terms.
};

// Neighbouring threads read neighbouring floats. Past the edges the tile gets zeros.
__device__ inline void load_tile(float* tile, int i_pitch, int k_pitch, Operand from, int64_t i0, int64_t rows,
                                 int64_t k0, int64_t K) {
  for (int e = threadIdx.x; e < kTile * kTile; e += kThreads) {
    const int i = from.k_stride == 1 ? e / kTile : e % kTile, k = from.k_stride == 1 ? e % kTile : e / kTile;
    tile[i * i_pitch + k * k_pitch] = i0 + i < rows && k0 + k < K ? from(i0 + i, k0 + k) : 0.0f;
  }
}

// out(m, n) = finish(sum over k of a(m, k) * b(n, k))
template <Layout kLayout, class Finish>
__global__ void tiled_product(Operand a, Operand b, float* out, Finish finish, int64_t M, int64_t N, int64_t K) {
  constexpr bool kTurned = kLayout == kAlongColumns;
  constexpr int kPitch = kLayout == kPadded ? kTile + 1 : kTile + 4;
  constexpr int kPitchN = kTurned ? 1 : kPitch, kPitchK = kTurned ? kPitch : 1;
  __shared__ __align__(16) float a_tile[kTile * kPitch];
  __shared__ __align__(16) float b_tile[kTile * kPitch];
  const int64_t across = (N + kTile - 1) / kTile, m0 = blockIdx.x / across * kTile, n0 = blockIdx.x % across * kTile;
  const int row = threadIdx.x / kAcross, first = threadIdx.x % kAcross * (kTurned ? kSums : 1);
  constexpr int kApart = kTurned ? 1 : kAcross;  // between a thread's columns

  float sums[kSums] = {};
  for (int64_t k0 = 0; k0 < K; k0 += kTile) {
    load_tile(a_tile, kPitch, 1, a, m0, M, k0, K);
    load_tile(b_tile, kPitchN, kPitchK, b, n0, N, k0, K);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kTile; ++k)
      for (int j = 0; j < kSums; ++j)
        sums[j] += a_tile[row * kPitch + k] * b_tile[(first + j * kApart) * kPitchN + k * kPitchK];
    __syncthreads();
  }
#pragma unroll
  for (int j = 0; j < kSums; ++j) {
    const int64_t m = m0 + row, n = n0 + first + j * kApart;
    if (m < M && n < N) out[m * N + n] = finish(sums[j], m * N + n, n);
  }
}

template <Layout kLayout = kPadded, class Finish = Keep>
void multiply(Operand a, Operand b, float* out, int64_t M, int64_t N, int64_t K, cudaStream_t stream, Finish how = {}) {
  const unsigned tiles = unsigned((M + kTile - 1) / kTile * ((N + kTile - 1) / kTile));
  tiled_product<kLayout><<<tiles, kThreads, 0, stream>>>(a, b, out, how, M, N, K);
}
