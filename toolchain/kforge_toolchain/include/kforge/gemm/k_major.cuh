// wgmma takes TF32 operands only K-major. So those of `Whole` that are not are first transposed into the workspace.
#pragma once

#include "kforge/product.cuh"

namespace kforge {

using FloatsAlongK = Operands<float, Major::K, float, Major::K>;
constexpr int TRANSPOSED_TILE = 64, TRANSPOSING_THREADS = 256;

template <class T>
__global__ void transpose(const T* from, T* to, int64_t rows, int64_t columns) {
  constexpr int TILE = TRANSPOSED_TILE, STEP = TRANSPOSING_THREADS / TILE;
  __shared__ T tile[TILE][TILE + 1];
  await_earlier();
  const unsigned across = unsigned(ceil_div(columns, TILE)), lane = threadIdx.x % TILE, line = threadIdx.x / TILE;
  const int64_t row = int64_t(blockIdx.x / across) * TILE, column = int64_t(blockIdx.x % across) * TILE;
#pragma unroll
  for (int n = 0; n < TILE; n += STEP)
    if (row + line + n < rows && column + lane < columns)
      tile[line + n][lane] = from[(row + line + n) * columns + column + lane];
  __syncthreads();
#pragma unroll
  for (int n = 0; n < TILE; n += STEP)
    if (column + line + n < columns && row + lane < rows)
      to[(column + line + n) * rows + row + lane] = tile[lane][line + n];
}

// `Gemm` takes FloatsAlongK. K is a multiple of 4.
template <class Whole, class Gemm>
struct KMajor : Gemm {
  template <class Kernel, class Context>
  static Product launch(Queue& queue, Kernel kernel, const Context& context, const float* left, const float* right,
                        const Extent& extent, const Division& division, const Staging& staging = {}) {
    if (!Whole::LEFT_K) left = transposed(queue, left, extent.k_size, extent.rows);
    if (!Whole::RIGHT_K) right = transposed(queue, right, extent.k_size, extent.columns);
    return Gemm::launch(queue, kernel, context, left, right, extent, division, staging);
  }

 private:
  static const float* transposed(Queue& queue, const float* matrix, int64_t rows, int64_t columns) {
    float* copy = queue.take<float>(rows * columns);
    const int64_t tiles = ceil_div(rows, TRANSPOSED_TILE) * ceil_div(columns, TRANSPOSED_TILE);
    queue.launch(transpose<float>, tiles, TRANSPOSING_THREADS, 0, matrix, copy, rows, columns);
    return copy;
  }
};

}  // namespace kforge
