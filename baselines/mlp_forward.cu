// Plain baseline for mlp_forward: two products from shared-memory tiles, with float32 sums and no tensor cores.
// The bias and the ReLU are applied as each sum is stored.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

namespace {

using bf16 = __nv_bfloat16;

constexpr int kThreads = 256;
constexpr int kTile = 64;  // a block computes kTile x kTile outputs,
constexpr int kPatch = 4;  // of which each thread holds kPatch x kPatch,
constexpr int kStep = 16;  // and takes kStep terms of their sums at a time
static_assert((kTile / kPatch) * (kTile / kPatch) == kThreads, "the patches cover the tile");

__host__ __device__ int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Over how many blocks each sum of `terms` terms is split, so that an output of few tiles still fills the GPU.
int count_parts(int64_t tiles, int64_t terms) {
  return int(std::max<int64_t>(1, std::min<int64_t>({1024 / tiles, terms / 256, 256})));
}

int64_t count_tiles(int64_t M, int64_t N) { return ceil_div(M, kTile) * ceil_div(N, kTile); }

size_t product_bytes(int64_t M, int64_t N, int64_t K) {
  const int parts = count_parts(count_tiles(M, N), K);
  return parts > 1 ? sizeof(float) * parts * M * N : 0;
}

struct Output {
  bf16* data;
  const bf16* bias;
  bool relu;

  __device__ void store(int64_t at, int64_t column, float sum) const {
    sum += __bfloat162float(bias[column]);
    data[at] = __float2bfloat16(relu && sum < 0.0f ? 0.0f : sum);
  }
};

// Copies kTile x kStep elements of a row-major matrix from (i0, k0), transposed, with zeros past its edges.
__device__ void load_tile(float (*tile)[kTile + 4], const bf16* from, int64_t i0, int64_t rows, int64_t k0, int64_t K) {
  for (int e = threadIdx.x; e < kTile * kStep; e += kThreads) {
    const int i = e / kStep, k = e % kStep;
    tile[k][i] = i0 + i < rows && k0 + k < K ? __bfloat162float(from[(i0 + i) * K + k0 + k]) : 0.0f;
  }
}

// out(m, n) = sum over k of a(m, k) * b(n, k). blockIdx.x is the tile, and blockIdx.y the part of its sums.
__global__ void __launch_bounds__(kThreads)
    product(const bf16* a, const bf16* b, Output out, float* partials, int64_t M, int64_t N, int64_t K) {
  // The padding spreads transposed writes over the banks, and keeps rows aligned for 16-byte reads.
  __shared__ __align__(16) float a_tile[kStep][kTile + 4];
  __shared__ __align__(16) float b_tile[kStep][kTile + 4];
  const int64_t across = ceil_div(N, kTile);
  const int64_t m0 = blockIdx.x / across * kTile, n0 = blockIdx.x % across * kTile;
  const int row = threadIdx.x / (kTile / kPatch) * kPatch, column = threadIdx.x % (kTile / kPatch) * kPatch;

  float sums[kPatch][kPatch] = {};
  for (int64_t k0 = blockIdx.y * kStep; k0 < K; k0 += gridDim.y * kStep) {
    load_tile(a_tile, a, m0, M, k0, K);
    load_tile(b_tile, b, n0, N, k0, K);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kStep; ++k)
      for (int i = 0; i < kPatch; ++i)
        for (int j = 0; j < kPatch; ++j) sums[i][j] += a_tile[k][row + i] * b_tile[k][column + j];
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
#pragma unroll
    for (int j = 0; j < kPatch; ++j) {
      const int64_t m = m0 + row + i, n = n0 + column + j;
      if (m >= M || n >= N) continue;
      if (gridDim.y == 1) out.store(m * N + n, n, sums[i][j]);
      else partials[(blockIdx.y * M + m) * N + n] = sums[i][j];
    }
  }
}

__global__ void add_parts(const float* partials, Output out, int parts, int64_t M, int64_t N) {
  const int64_t count = M * N;
  const int64_t at = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (at >= count) return;
  float sum = 0.0f;
  for (int part = 0; part < parts; ++part) sum += partials[part * count + at];
  out.store(at, at % N, sum);
}

void multiply(const bf16* a, const bf16* b, Output out, int64_t M, int64_t N, int64_t K, float* partials,
              cudaStream_t stream) {
  const int64_t tiles = count_tiles(M, N);
  const int parts = count_parts(tiles, K);
  product<<<dim3(tiles, parts), kThreads, 0, stream>>>(a, b, out, partials, M, N, K);
  if (parts > 1) add_parts<<<ceil_div(M * N, kThreads), kThreads, 0, stream>>>(partials, out, parts, M, N);
}

}  // namespace

extern "C" size_t workspace_bytes(int B, int I, int H, int O) {
  return std::max(product_bytes(B, H, I), product_bytes(B, O, H));
}

extern "C" void launch(const bf16* x, const bf16* w1, const bf16* b1, const bf16* w2, const bf16* b2, bf16* h, bf16* y,
                       int B, int I, int H, int O, void* workspace, cudaStream_t stream) {
  float* partials = static_cast<float*>(workspace);
  multiply(x, w1, {h, b1, true}, B, H, I, partials, stream);   // h = relu(x @ w1.T + b1)
  multiply(h, w2, {y, b2, false}, B, O, H, partials, stream);  // y = h @ w2.T + b2
}
