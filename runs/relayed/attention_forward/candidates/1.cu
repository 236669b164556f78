// design: flash attention mma.sync
// Four warps own 128 queries (two m16 tiles each) and stream tiles of 64 keys and values through two stages. Scores
// stay in registers, and the output is rescaled only when a row's maximum has grown by much.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kforge/mma.cuh"
#include "kforge/numbers.cuh"
#include "kforge/span.cuh"

namespace {

using bf16 = __nv_bfloat16;

constexpr int HEAD_GROUP = 32;  // tune: 16, 32, 64
constexpr int PADDED = 0;  // tune: 0, 1
constexpr int LAZY_RESCALE = 1;  // tune: 0, 1
constexpr int LATE_VALUES = 1;  // tune: 0, 1

constexpr int kThreads = 128;
constexpr int kQueries = 128;
constexpr int kKeys = 64;
constexpr unsigned kAll = 0xffffffffu;

// Shared memory: Q, then two stages of K and V. Rows are padded by 16 bytes or swizzled.
template <int D>
struct Smem {
  static constexpr int PITCH = 2 * D + (PADDED ? 16 : 0);
  static constexpr int TILE = kKeys * PITCH;
  static constexpr int K0 = 2 * TILE;
  static constexpr int V0 = 3 * TILE;
  static constexpr int STAGE = 2 * TILE;
  static constexpr int BYTES = 6 * TILE;

  // The byte offset of a row's 16-byte chunk.
  static __device__ __forceinline__ int at(int row, int chunk) {
    return row * PITCH + (PADDED ? chunk : (chunk ^ (row & 7))) * 16;
  }
  // From the offset of chunk 0 or 1, that of the chunk 16 * i columns on.
  static __device__ __forceinline__ int step(int base, int i) {
    return PADDED ? base + i * 32 : (base ^ ((i & 3) * 32)) + (i >> 2) * 128;
  }
};

__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  uint32_t bits;
  memcpy(&bits, &pair, 4);
  return bits;
}

// Copies 64 rows, of which the first `valid` exist. `to` and `from + offset` are this thread's first chunk, and
// `from` itself is always inside the tensor.
template <int D>
__device__ __forceinline__ void fetch_tile(unsigned char* to, const bf16* from, int64_t offset, int valid) {
  constexpr int CHUNKS = D / 8, ROWS = kThreads / CHUNKS;
  const bf16* source = from + offset;
  if (valid >= kKeys) {
#pragma unroll
    for (int i = 0; i < kKeys / ROWS; i++)
      kforge::copy_async<16>(reinterpret_cast<bf16*>(to + i * ROWS * Smem<D>::PITCH), source + i * ROWS * D, true);
  } else {
    const int row = threadIdx.x / CHUNKS;
#pragma unroll 1
    for (int i = 0; i < kKeys / ROWS; i++) {
      const bool inside = row + i * ROWS < valid;
      kforge::copy_async<16>(reinterpret_cast<bf16*>(to + i * ROWS * Smem<D>::PITCH),
                             inside ? source + i * ROWS * D : from, inside);
    }
  }
}

// s = Q K^T for the m16 tiles from FIRST on.
template <int D, int FIRST>
__device__ __forceinline__ void score_tile(float (&s)[2][8][4], unsigned char* smem, int q_at, int k_at) {
  using L = Smem<D>;
#pragma unroll
  for (int m = FIRST; m < 2; m++) {
#pragma unroll
    for (int j = 0; j < 8; j++) {
#pragma unroll
      for (int e = 0; e < 4; e++) s[m][j][e] = 0.0f;
    }
  }
#pragma unroll
  for (int d = 0; d < D / 16; d++) {
    uint32_t a[2][4];
#pragma unroll
    for (int m = FIRST; m < 2; m++)
      kforge::load_matrices<false>(a[m], reinterpret_cast<bf16*>(smem + L::step(q_at, d) + m * L::TILE));
#pragma unroll
    for (int j = 0; j < 4; j++) {
      uint32_t b[4];
      kforge::load_matrices<false>(b, reinterpret_cast<bf16*>(smem + L::step(k_at, d) + j * 16 * L::PITCH));
#pragma unroll
      for (int m = FIRST; m < 2; m++) {
        kforge::mma<bf16>(s[m][2 * j], a[m], b[0], b[1]);
        kforge::mma<bf16>(s[m][2 * j + 1], a[m], b[2], b[3]);
      }
    }
  }
}

// Masks a 64 x 64 tile on the diagonal. `limit` is the thread's first row less its first column.
__device__ __forceinline__ void mask_tile(float (&s)[8][4], int limit) {
#pragma unroll
  for (int j = 0; j < 8; j++) {
#pragma unroll
    for (int e = 0; e < 4; e++)
      if (8 * j + (e & 1) - 8 * (e >> 1) > limit) s[j][e] = -INFINITY;
  }
}

// The online softmax and out += P V. `top` is each row's reference, in scaled units of log2.
template <int D, int FIRST>
__device__ __forceinline__ void absorb_tile(float (&s)[2][8][4], float (&out)[2][D / 8][4], float (&top)[2][2],
                                            float (&total)[2][2], unsigned char* smem, int v_at) {
  using L = Smem<D>;
  constexpr float SCALE = (D == 64 ? 0.125f : 0.08838834764831845f) * 1.4426950408889634f;

  float best[2][2];
  bool grown = false;
#pragma unroll
  for (int m = FIRST; m < 2; m++) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float x = s[m][0][2 * h], y = s[m][0][2 * h + 1];
#pragma unroll
      for (int j = 1; j < 8; j++) {
        x = fmaxf(x, s[m][j][2 * h]);
        y = fmaxf(y, s[m][j][2 * h + 1]);
      }
      best[m][h] = fmaxf(x, y) * SCALE;
      grown |= best[m][h] > top[m][h] + 5.0f;
    }
  }

  // The first tile always comes here, and every row sees key 0, so `top` is finite from then on.
  if (!LAZY_RESCALE || __any_sync(kAll, grown)) {
#pragma unroll
    for (int m = FIRST; m < 2; m++) {
#pragma unroll
      for (int h = 0; h < 2; h++) {
        float x = best[m][h];
        x = fmaxf(x, __shfl_xor_sync(kAll, x, 1));
        x = fmaxf(x, __shfl_xor_sync(kAll, x, 2));
        x = fmaxf(x, top[m][h]);
        const float fade = kforge::fast_exp2(top[m][h] - x);
        top[m][h] = x;
        total[m][h] *= fade;
#pragma unroll
        for (int j = 0; j < D / 8; j++) {
          out[m][j][2 * h] *= fade;
          out[m][j][2 * h + 1] *= fade;
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 4; i++) {
    uint32_t a[2][4];
#pragma unroll
    for (int m = FIRST; m < 2; m++) {
#pragma unroll
      for (int r = 0; r < 4; r++) {
        const int j = 2 * i + (r >> 1), h = r & 1;
        const float p0 = kforge::fast_exp2(fmaf(s[m][j][2 * h], SCALE, -top[m][h]));
        const float p1 = kforge::fast_exp2(fmaf(s[m][j][2 * h + 1], SCALE, -top[m][h]));
        total[m][h] += p0 + p1;
        a[m][r] = pack_pair(p0, p1);
      }
    }
#pragma unroll
    for (int d = 0; d < D / 16; d++) {
      uint32_t b[4];
      kforge::load_matrices<true>(b, reinterpret_cast<bf16*>(smem + L::step(v_at, d) + i * 16 * L::PITCH));
#pragma unroll
      for (int m = FIRST; m < 2; m++) {
        kforge::mma<bf16>(out[m][2 * d], a[m], b[0], b[1]);
        kforge::mma<bf16>(out[m][2 * d + 1], a[m], b[2], b[3]);
      }
    }
  }
}

template <int D>
__global__ void __launch_bounds__(kThreads, 2)
attention(const bf16* __restrict__ q, const bf16* __restrict__ k, const bf16* __restrict__ v, bf16* __restrict__ o,
          int B, int T, int tiles) {
  using L = Smem<D>;
  constexpr int CHUNKS = D / 8;
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  unsigned char* smem = shared_bytes;
  const int tid = threadIdx.x, warp = tid >> 5, lane = tid & 31;

  // Groups of heads; in a group the head varies fastest and the longest query tiles come first.
  const unsigned per_group = unsigned(HEAD_GROUP) * unsigned(tiles);
  const int first_head = int(blockIdx.x / per_group) * HEAD_GROUP;
  const unsigned within = blockIdx.x % per_group;
  const unsigned heads = B - first_head < HEAD_GROUP ? B - first_head : HEAD_GROUP;
  const int first = (tiles - 1 - int(within / heads)) * kQueries;
  const int64_t head = int64_t(first_head + int(within % heads)) * T * D;
  const int rows = T - first;  // at least 1

  const int copy_at = L::at(tid / CHUNKS, tid % CHUNKS);
  int64_t offset = head + tid * 8;  // this thread's first chunk in the latest tile of keys
  fetch_tile<D>(smem + copy_at, q, offset + int64_t(first) * D, rows);
  fetch_tile<D>(smem + copy_at + L::TILE, q, offset + (int64_t(first) + 64) * D, rows - 64);
  fetch_tile<D>(smem + copy_at + L::K0, k, offset, T);
  fetch_tile<D>(smem + copy_at + L::V0, v, offset, T);
  kforge::commit_copies();

  const int q_at = L::at(16 * warp + (lane & 15), lane >> 4);
  const int k_at = L::K0 + L::at((lane & 7) + (lane >> 4) * 8, (lane >> 3) & 1);
  const int v_at = L::V0 + L::at(lane & 15, lane >> 4);

  float out[2][D / 8][4], s[2][8][4], top[2][2], total[2][2];
#pragma unroll
  for (int m = 0; m < 2; m++) {
    top[m][0] = top[m][1] = -INFINITY;
    total[m][0] = total[m][1] = 0.0f;
#pragma unroll
    for (int j = 0; j < D / 8; j++) {
#pragma unroll
      for (int e = 0; e < 4; e++) out[m][j][e] = 0.0f;
    }
  }

  // The tiles without a mask. Their count is even, so the diagonal begins in stage 0.
  int stage = 0;
#pragma unroll 1
  for (int next = kKeys; next <= first; next += kKeys) {
    const int other = L::STAGE - stage;
    offset += kKeys * D;
    kforge::wait_copies<0>();
    __syncthreads();
    fetch_tile<D>(smem + copy_at + other + L::K0, k, offset, T - next);
    if (!LATE_VALUES) fetch_tile<D>(smem + copy_at + other + L::V0, v, offset, T - next);
    score_tile<D, 0>(s, smem, q_at, k_at + stage);
    if (LATE_VALUES) fetch_tile<D>(smem + copy_at + other + L::V0, v, offset, T - next);
    kforge::commit_copies();
    absorb_tile<D, 0>(s, out, top, total, smem, v_at + stage);
    stage = other;
  }

  // The first diagonal tile: rows 0 to 63 are masked, and rows 64 to 127 see all of it.
  const int limit = 16 * warp + (lane >> 2) - 2 * (lane & 3);
  kforge::wait_copies<0>();
  __syncthreads();
  if (rows > 64) {
    offset += kKeys * D;
    fetch_tile<D>(smem + copy_at + L::STAGE + L::K0, k, offset, rows - 64);
    fetch_tile<D>(smem + copy_at + L::STAGE + L::V0, v, offset, rows - 64);
    kforge::commit_copies();
  }
  score_tile<D, 0>(s, smem, q_at, k_at);
  mask_tile(s[0], limit);
  absorb_tile<D, 0>(s, out, top, total, smem, v_at);

  // The second: rows 64 to 127 alone.
  if (rows > 64) {
    kforge::wait_copies<0>();
    __syncthreads();
    score_tile<D, 1>(s, smem, q_at, k_at + L::STAGE);
    mask_tile(s[1], limit);
    absorb_tile<D, 1>(s, out, top, total, smem, v_at + L::STAGE);
  }

  // The result passes through the warp's own rows of Q.
  __syncwarp();
#pragma unroll
  for (int m = 0; m < 2; m++) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float sum = total[m][h];
      sum += __shfl_xor_sync(kAll, sum, 1);
      sum += __shfl_xor_sync(kAll, sum, 2);
      const float inverse = 1.0f / sum;
      const int row = 64 * m + 16 * warp + 8 * h + (lane >> 2);
#pragma unroll
      for (int j = 0; j < D / 8; j++)
        *reinterpret_cast<uint32_t*>(smem + L::at(row, j) + 4 * (lane & 3)) =
            pack_pair(out[m][j][2 * h] * inverse, out[m][j][2 * h + 1] * inverse);
    }
  }
  __syncwarp();

  bf16* result = o + head + int64_t(first) * D;
  constexpr int ROWS = 32 / CHUNKS;
#pragma unroll
  for (int m = 0; m < 2; m++) {
#pragma unroll
    for (int i = 0; i < 16 / ROWS; i++) {
      const int row = 64 * m + 16 * warp + i * ROWS + lane / CHUNKS, chunk = lane % CHUNKS;
      const uint4 data = *reinterpret_cast<const uint4*>(smem + L::at(row, chunk));
      if (row < rows) *reinterpret_cast<uint4*>(result + row * D + chunk * 8) = data;
    }
  }
}

template <int D>
void enqueue_attention(const bf16* q, const bf16* k, const bf16* v, bf16* o, int B, int T, cudaStream_t stream) {
  const int tiles = (T - 1) / kQueries + 1;
  const unsigned blocks = unsigned(B) * unsigned(tiles);
  constexpr int bytes = Smem<D>::BYTES;
  cudaFuncSetAttribute(attention<D>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  attention<D><<<blocks, kThreads, bytes, stream>>>(q, k, v, o, B, T, tiles);
}

}  // namespace

extern "C" void launch(const __nv_bfloat16* q, const __nv_bfloat16* k, const __nv_bfloat16* v, __nv_bfloat16* o, int B,
                       int T, int D, void*, cudaStream_t stream) {
  if (D == 64) enqueue_attention<64>(q, k, v, o, B, T, stream);
  else enqueue_attention<128>(q, k, v, o, B, T, stream);
}
