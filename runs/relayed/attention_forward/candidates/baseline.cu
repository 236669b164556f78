// Plain baseline for attention_forward: a block for each tile of queries walks over the keys up to the diagonal, with an
// online softmax. Tiles are in shared memory, sums are float32, and there are no tensor cores.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace {

using bf16 = __nv_bfloat16;

constexpr int kTile = 32;  // queries of a block, and keys of a step
constexpr int kLanes = 4;  // threads that share a query
constexpr int kThreads = kTile * kLanes;

// Copies kTile rows of one head from `first` on, with zeros past its end.
template <int D>
__device__ void load_tile(float (*tile)[D + 1], const bf16* head, int64_t first, int T) {
  for (int e = threadIdx.x; e < kTile * D; e += kThreads)
    tile[e / D][e % D] = first + e / D < T ? float(head[first * D + e]) : 0.0f;
}

template <int D>
__global__ void attention(const bf16* q, const bf16* k, const bf16* v, bf16* o, int T, int tiles) {
  __shared__ float queries[kTile][D + 1];
  __shared__ float others[kTile][D + 1];  // a step's keys, and then its values
  __shared__ float scores[kTile][kTile + 1];
  const int row = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const int64_t head = int64_t(blockIdx.x / tiles) * T * D, first = int64_t(blockIdx.x % tiles) * kTile;
  const bool inside = first + row < T;
  load_tile<D>(queries, q + head, first, T);

  float top = -INFINITY, total = 0.0f, sums[D / kLanes] = {};
  for (int64_t start = 0; start <= first; start += kTile) {
    load_tile<D>(others, k + head, start, T);
    __syncthreads();
    if (inside) {
      float dots[kTile / kLanes] = {};
      for (int d = 0; d < D; ++d)
        for (int j = 0; j < kTile / kLanes; ++j) dots[j] += queries[row][d] * others[j * kLanes + lane][d];
      for (int j = 0; j < kTile / kLanes; ++j) scores[row][j * kLanes + lane] = dots[j] * rsqrtf(D);
    }
    __syncthreads();
    load_tile<D>(others, v + head, start, T);
    __syncthreads();
    if (inside) {
      const int visible = start < first ? kTile : row + 1;
      const float before = top;
      for (int j = 0; j < visible; ++j) top = fmaxf(top, scores[row][j]);
      const float fade = expf(before - top);
      total *= fade;
      for (float& sum : sums) sum *= fade;
      for (int j = 0; j < visible; ++j) {
        const float weight = expf(scores[row][j] - top);
        total += weight;
        for (int i = 0; i < D / kLanes; ++i) sums[i] += weight * others[j][i * kLanes + lane];
      }
    }
    __syncthreads();
  }

  if (!inside) return;
  for (int i = 0; i < D / kLanes; ++i) o[head + (first + row) * D + i * kLanes + lane] = bf16(sums[i] / total);
}

}  // namespace

extern "C" void launch(const bf16* q, const bf16* k, const bf16* v, bf16* o, int B, int T, int D, void*,
                       cudaStream_t stream) {
  const int tiles = (T - 1) / kTile + 1;
  if (D == 64) attention<64><<<B * tiles, kThreads, 0, stream>>>(q, k, v, o, T, tiles);
  else attention<128><<<B * tiles, kThreads, 0, stream>>>(q, k, v, o, T, tiles);
}
