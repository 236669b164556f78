// design: nnz-split segmented scan
// Each block takes an equal run of nonzeros and scans their products by row; only rows that cross tiles use atomics.
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "kforge/queue.cuh"

using namespace kforge;

namespace {

constexpr int THREADS = 256;  // tune: 128, 256, 512
constexpr int CHUNKS = 2;  // tune: 1, 2, 4
constexpr int CARVEOUT = 28;  // tune: 14, 28, 43

constexpr int WARPS = THREADS / 32;
constexpr int TILE = THREADS * CHUNKS * 4;
constexpr int PART_THREADS = 256;
constexpr unsigned ALL_LANES = 0xffffffffu;

// first[t] is the first row that starts at or after entry t * TILE. Rows that reach a tile's edge are cleared.
__global__ void __launch_bounds__(PART_THREADS)
    partition_rows(const int32_t* __restrict__ offsets, int* first, float* y, int R, int tiles) {
  await_earlier();
  const int64_t r0 = (int64_t(blockIdx.x) * PART_THREADS + threadIdx.x) * 4;
  if (r0 >= R) return;
  if (r0 == 0) {
    first[0] = 0;
    first[tiles] = R;
  }
  int o[5];
  if (r0 + 4 <= R) {
    const int4 q = *reinterpret_cast<const int4*>(offsets + r0);
    o[0] = q.x;
    o[1] = q.y;
    o[2] = q.z;
    o[3] = q.w;
    o[4] = offsets[r0 + 4];
  } else {
#pragma unroll
    for (int i = 0; i < 5; ++i) o[i] = offsets[r0 + i < R ? r0 + i : int64_t(R)];
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int lo = int(unsigned(o[i]) / TILE) + 1;
    int hi = int(unsigned(o[i + 1]) / TILE);
    if (hi > tiles - 1) hi = tiles - 1;
    if (lo <= hi) {  // never true past the last row, where both offsets are equal
      y[r0 + i] = 0.0f;
#pragma unroll 1
      for (int t = lo; t <= hi; ++t) first[t] = int(r0 + i + 1);
    }
  }
}

__global__ void __launch_bounds__(THREADS)
    spmv_tiles(const int32_t* __restrict__ offsets, const int32_t* __restrict__ columns,
               const float* __restrict__ values, const float* __restrict__ x, float* y, const int* first, int NNZ) {
  __shared__ float4 sums4[TILE / 4];
  __shared__ unsigned flags4[TILE / 4];
  __shared__ float warp_tail[WARPS];
  __shared__ int warp_head[WARPS];

  const int tid = threadIdx.x;
  const int lane = tid & 31;
  const int warp = tid >> 5;
  const int base = int(blockIdx.x) * TILE;
  const int count = NNZ - base < TILE ? NNZ - base : TILE;
  const int slot = warp * (CHUNKS * 32) + lane;  // in groups of four entries

  // These inputs are read-only, so their loads may start before the partition has ended.
  int4 col[CHUNKS];
  float4 p[CHUNKS];
  const int32_t* cp = columns + base;
  const float* vp = values + base;
  if (count == TILE) {
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) col[c] = __ldcs(reinterpret_cast<const int4*>(cp) + slot + c * 32);
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) p[c] = __ldcs(reinterpret_cast<const float4*>(vp) + slot + c * 32);
  } else {
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
      const int e = (slot + c * 32) * 4;
      col[c].x = e < count ? cp[e] : 0;
      col[c].y = e + 1 < count ? cp[e + 1] : 0;
      col[c].z = e + 2 < count ? cp[e + 2] : 0;
      col[c].w = e + 3 < count ? cp[e + 3] : 0;
      p[c].x = e < count ? vp[e] : 0.0f;
      p[c].y = e + 1 < count ? vp[e + 1] : 0.0f;
      p[c].z = e + 2 < count ? vp[e + 2] : 0.0f;
      p[c].w = e + 3 < count ? vp[e + 3] : 0.0f;
    }
  }

  await_earlier();
  const unsigned row_begin = unsigned(first[blockIdx.x]);
  const unsigned row_end = unsigned(first[blockIdx.x + 1]);

#pragma unroll
  for (int c = 0; c < CHUNKS; ++c) flags4[slot + c * 32] = 0u;
  __syncthreads();

  const unsigned row = row_begin + tid;
  int start = 0, stop = 0;
  if (row <= row_end) start = __ldg(offsets + row);
  if (row < row_end) stop = __ldg(offsets + row + 1);

  float4 g[CHUNKS];
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c) {
    g[c].x = __ldg(x + col[c].x);
    g[c].y = __ldg(x + col[c].y);
    g[c].z = __ldg(x + col[c].z);
    g[c].w = __ldg(x + col[c].w);
  }

  // Mark the first entry of each nonempty row.
  unsigned char* flags = reinterpret_cast<unsigned char*>(flags4);
  if (stop > start) flags[start - base] = 1;
#pragma unroll 1
  for (unsigned r = row + THREADS; r < row_end; r += THREADS) {
    const int a = __ldg(offsets + r), b = __ldg(offsets + r + 1);
    if (b > a) flags[a - base] = 1;
  }
  __syncthreads();

  // Segmented inclusive scan within the warp.
  unsigned f[CHUNKS];
  float incoming[CHUNKS];
  bool reaches[CHUNKS];  // no head lies between the warp's start and this group
  float run = 0.0f;
  bool seen = false;
  const unsigned below = (1u << lane) - 1u;
  const unsigned up_to = below | (1u << lane);
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c) {
    f[c] = flags4[slot + c * 32];
    p[c].x *= g[c].x;
    p[c].y = fmaf(p[c].y, g[c].y, (f[c] & 0x00000100u) ? 0.0f : p[c].x);
    p[c].z = fmaf(p[c].z, g[c].z, (f[c] & 0x00010000u) ? 0.0f : p[c].y);
    p[c].w = fmaf(p[c].w, g[c].w, (f[c] & 0x01000000u) ? 0.0f : p[c].z);
    const unsigned heads = __ballot_sync(ALL_LANES, f[c] != 0u);
    const int distance = lane - (31 - __clz(int((heads & up_to) | 1u)));
    float v = p[c].w;
#pragma unroll
    for (int d = 1; d < 32; d *= 2) {
      const float u = __shfl_up_sync(ALL_LANES, v, d);
      if (d <= distance) v += u;
    }
    // Lane 0 receives the chunk's tail, and the others their left neighbour's sum.
    const float left = __shfl_sync(ALL_LANES, v, (lane + 31) & 31);
    const float tail = __shfl_sync(ALL_LANES, v, 31);
    const bool unbroken = (heads & below) == 0u;
    incoming[c] = (lane ? left : 0.0f) + (unbroken ? run : 0.0f);
    reaches[c] = unbroken && !seen;
    run = heads ? tail : run + tail;
    seen = seen || heads != 0u;
  }
  if (lane == 0) {
    warp_tail[warp] = run;
    warp_head[warp] = seen ? 1 : 0;
  }
  __syncthreads();

  float carry = 0.0f;
#pragma unroll 1
  for (int w = warp - 1; w >= 0; --w) {
    carry += warp_tail[w];
    if (warp_head[w]) break;
  }
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c) {
    const float add = incoming[c] + (reaches[c] ? carry : 0.0f);
    if (!(f[c] & 0x000000ffu)) p[c].x += add;
    if (!(f[c] & 0x0000ffffu)) p[c].y += add;
    if (!(f[c] & 0x00ffffffu)) p[c].z += add;
    if (!f[c]) p[c].w += add;
    sums4[slot + c * 32] = p[c];
  }
  __syncthreads();

  const float* sums = reinterpret_cast<const float*>(sums4);
  if (tid == 0) {  // the part of a row that began in an earlier tile
    const int h = start - base < count ? start - base : count;
    if (h > 0) atomicAdd(y + (row_begin - 1), sums[h - 1]);
  }
#pragma unroll 1
  for (unsigned r = row; r < row_end; r += THREADS) {
    if (r != row) {
      start = __ldg(offsets + r);
      stop = __ldg(offsets + r + 1);
    }
    const int e = stop - base;
    if (e > count) {
      atomicAdd(y + r, sums[count - 1]);
    } else {
      float result = 0.0f;
      if (stop > start) result = sums[e - 1];
      y[r] = result;
    }
  }
}

int tile_count(int NNZ) { return NNZ > 0 ? (NNZ - 1) / TILE + 1 : 1; }

}  // namespace

extern "C" size_t workspace_bytes(int, int, int NNZ) { return (size_t(tile_count(NNZ)) + 1) * sizeof(int) + 256; }

extern "C" void launch(const int32_t* offsets, const int32_t* columns, const float* values, const float* x, float* y,
                       int R, int, int NNZ, void* workspace, cudaStream_t stream) {
  const int tiles = tile_count(NNZ);
  int* first = static_cast<int*>(workspace);
  cudaFuncSetAttribute(partition_rows, cudaFuncAttributePreferredSharedMemoryCarveout, CARVEOUT);
  cudaFuncSetAttribute(spmv_tiles, cudaFuncAttributePreferredSharedMemoryCarveout, CARVEOUT);
  kforge::Queue queue{workspace, stream};
  queue.chain();
  queue.launch(partition_rows, (R - 1) / (PART_THREADS * 4) + 1, PART_THREADS, 0, offsets, first, y, R, tiles);
  queue.launch(spmv_tiles, tiles, THREADS, 0, offsets, columns, values, x, y, static_cast<const int*>(first), NNZ);
}
