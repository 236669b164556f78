// design: library gemms, fused narrow
// Large products go to the library's wgmma GEMMs. Where O is tiny, all that touches dy and h is one kernel, and where
// all the weights are tiny, a tile of rows goes through every product and dh never reaches global memory.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kforge/gemm_mma.cuh"
#include "kforge/gemm_wgmma.cuh"
#include "kforge/staged.cuh"
#include "kforge/pooled.cuh"
#include "kforge/mma.cuh"

using namespace kforge;
using T = __nv_bfloat16;

// wide
constexpr int WIDE_FORK = 1;  // tune: 0, 1
constexpr int WIDE_CLUSTER = 2;  // tune: 1, 2
// mnist
constexpr int THIN_MODE = 1;  // tune: 0, 1, 2
constexpr int THIN_DW1 = 0;  // tune: 0, 1, 2
constexpr int THIN_DX_BN = 128;  // tune: 64, 128, 256
constexpr int FRONT_ROWS = 64;  // tune: 64, 128
// narrow
constexpr int FUSED_CONFIG = 0;  // tune: 0, 1, 2

constexpr int FUSED_ROWS = FUSED_CONFIG == 0 ? 128 : 64;
constexpr int FUSED_STAGES = FUSED_CONFIG == 2 ? 5 : 3;
constexpr int FUSED_PER_SM = FUSED_CONFIG == 1 ? 2 : 1;

// ---------------------------------------------------------------- library products

struct Masked {
  const T* mask;
  T* y;
  int64_t N;
  struct Inputs { Packed<T> mask; };
  template <class At> KFORGE_DEVICE Inputs load(const At& at) const { return {at.load_source(mask + at.row * N)}; }
  template <class At> KFORGE_DEVICE void apply(const At& at, const Values<float>& total, const Inputs& in) const {
    Values<float> out;
#pragma unroll
    for (int i = 0; i < SPAN; i++) out[i] = in.mask[i] > 0 ? total[i] : 0;
    at.store_result(0, y + at.row * N, out);
  }
};

struct Store {
  T* to;
  int64_t N;
  struct Inputs {};
  template <class At> KFORGE_DEVICE Inputs load(const At&) const { return {}; }
  template <class At> KFORGE_DEVICE void apply(const At& at, const Values<float>& total, const Inputs&) const {
    at.store_result(0, to + at.row * N, total);
  }
};

template <class Gemm, class Epilogue>
__global__ void __launch_bounds__(Gemm::THREADS, Gemm::BLOCKS)
dh_product(const Epilogue epilogue, const __grid_constant__ typename Gemm::Arguments arguments) {
  Gemm::run(arguments, epilogue);
}
template <class Gemm, class Epilogue>
__global__ void __launch_bounds__(Gemm::THREADS, Gemm::BLOCKS)
dx_product(const Epilogue epilogue, const __grid_constant__ typename Gemm::Arguments arguments) {
  Gemm::run(arguments, epilogue);
}
template <class Gemm, class Epilogue>
__global__ void __launch_bounds__(Gemm::THREADS, Gemm::BLOCKS)
dw1_product(const Epilogue epilogue, const __grid_constant__ typename Gemm::Arguments arguments) {
  Gemm::run(arguments, epilogue);
}
template <class Gemm, class Epilogue>
__global__ void __launch_bounds__(Gemm::THREADS, Gemm::BLOCKS)
dw2_product(const Epilogue epilogue, const __grid_constant__ typename Gemm::Arguments arguments) {
  Gemm::run(arguments, epilogue);
}

__global__ void finish(const Store store, const Columns parts) {
  await_earlier();
  reduce_partials<Sum<float>>(parts, blockIdx.x, store);
}

// ---------------------------------------------------------------- sums over blocks

// Each of `count` records is [dw1: n_dw1][dw2: n_dw2][db1: H][db2: 16], `length` floats in all.
struct GradRecords {
  const float* data;
  int64_t length, n_dw1, n_dw2;
  int count, H, O;
  T *dw1, *dw2, *db1, *db2;
};

constexpr int RECORD_THREADS = Columns::THREADS;

// A block finishes 32 neighbouring elements.
KFORGE_DEVICE void add_records(const GradRecords& r, int64_t block) {
  constexpr int GROUPS = RECORD_THREADS / 8;
  __shared__ float4 record_sums[GROUPS * 8];
  const int t = threadIdx.x;
  const int64_t first = block * 32 + (t & 7) * 4;
  float4 s = make_float4(0.f, 0.f, 0.f, 0.f);
  if (first < r.length) {
    for (int p = t >> 3; p < r.count; p += 5 * GROUPS) {
      float4 v[5];
#pragma unroll
      for (int i = 0; i < 5; i++) {
        v[i] = make_float4(0.f, 0.f, 0.f, 0.f);
        if (p + i * GROUPS < r.count)
          v[i] = *reinterpret_cast<const float4*>(r.data + int64_t(p + i * GROUPS) * r.length + first);
      }
#pragma unroll
      for (int i = 0; i < 5; i++) {
        s.x += v[i].x;
        s.y += v[i].y;
        s.z += v[i].z;
        s.w += v[i].w;
      }
    }
  }
  record_sums[t] = s;
  __syncthreads();
  if (t < 32) {
    const float* sums = reinterpret_cast<const float*>(record_sums);
    float total = 0.f;
#pragma unroll
    for (int i = 0; i < GROUPS; i++) total += sums[i * 32 + t];
    const T value = __float2bfloat16(total);
    const int64_t e0 = block * 32 + t, e1 = e0 - r.n_dw1, e2 = e1 - r.n_dw2, e3 = e2 - r.H;
    if (e1 < 0) r.dw1[e0] = value;
    else if (e2 < 0) r.dw2[e1] = value;
    else if (e3 < 0) r.db1[e2] = value;
    else if (e3 < r.O) r.db2[e3] = value;
  }
}

__global__ void __launch_bounds__(RECORD_THREADS) fused_tail(const GradRecords records) {
  await_earlier();
  add_records(records, blockIdx.x);
}

__global__ void __launch_bounds__(RECORD_THREADS)
thin_tail(const GradRecords records, const unsigned record_blocks, const Store store, const Columns parts) {
  await_earlier();
  if (blockIdx.x < record_blocks) add_records(records, blockIdx.x);
  else reduce_partials<Sum<float>>(parts, blockIdx.x - record_blocks, store);
}

// ---------------------------------------------------------------- pieces of the fused kernels

constexpr int PITCH_X = 72, PITCH_H = 136, PITCH_Y = 24;  // rows padded by 16 bytes
constexpr uint32_t MLP_BF16_ONE_PAIR = 0x3f803f80u;

KFORGE_DEVICE uint32_t round_two(float low, float high) {
  const __nv_bfloat162 v = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&v);
}
KFORGE_DEVICE float if_low_positive(uint32_t two, float v) { return int(two << 16) > 0 ? v : 0.f; }
KFORGE_DEVICE float if_high_positive(uint32_t two, float v) { return int(two) > 0xffff ? v : 0.f; }
KFORGE_DEVICE uint32_t masked_two(uint32_t two, float low, float high) {
  return round_two(if_low_positive(two, low), if_high_positive(two, high));
}

// w2^T as a left operand: 16 hidden units by 16 outputs, zero past O. `unit` includes g.
KFORGE_DEVICE void load_w2_fragment(uint32_t (&f)[4], const T* w2, int unit, int c, int H, int O) {
  const uint16_t* raw = reinterpret_cast<const uint16_t*>(w2);
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int o = c + (i >> 1) * 8, n = unit + (i & 1) * 8;
    uint32_t low = 0, high = 0;
    if (o < O) low = raw[int64_t(o) * H + n];
    if (o + 1 < O) high = raw[int64_t(o + 1) * H + n];
    f[i] = low | (high << 16);
  }
}

// ---------------------------------------------------------------- I = 64, H = 128, O = 16

constexpr int FUSED_STAGE_SIZE = FUSED_ROWS * (PITCH_X + PITCH_H + PITCH_Y);  // elements
constexpr int FUSED_RECORD = 128 * 64 + 16 * 128 + 128 + 16;

KFORGE_DEVICE void fetch_rows(T* stage, const T* x, const T* h, const T* dy, int tile, int B) {
  const int t = threadIdx.x;
  const int64_t row0 = int64_t(tile) * FUSED_ROWS;
  const int left = int(B - row0);
  T* xs = stage;
  T* hs = xs + FUSED_ROWS * PITCH_X;
  T* ys = hs + FUSED_ROWS * PITCH_H;
  const T* hg = h + row0 * 128;
  const T* xg = x + row0 * 64;
  const T* yg = dy + row0 * 16;
#pragma unroll
  for (int i = 0; i < FUSED_ROWS / 16; i++) {
    const int row = (t >> 4) + 16 * i;
    const bool inside = row < left;
    copy_async<16>(hs + row * PITCH_H + (t & 15) * 8, hg + (inside ? (t + 256 * i) * 8 : 0), inside);
  }
#pragma unroll
  for (int i = 0; i < FUSED_ROWS / 32; i++) {
    const int row = (t >> 3) + 32 * i;
    const bool inside = row < left;
    copy_async<16>(xs + row * PITCH_X + (t & 7) * 8, xg + (inside ? (t + 256 * i) * 8 : 0), inside);
  }
  if (t < 2 * FUSED_ROWS) {
    const int row = t >> 1;
    const bool inside = row < left;
    copy_async<16>(ys + row * PITCH_Y + (t & 1) * 8, yg + (inside ? t * 8 : 0), inside);
  }
}

__global__ void __launch_bounds__(256, FUSED_PER_SM)
fused_narrow(const T* x, const T* h, const T* w1, const T* w2, const T* dy, T* dx, float* records, int B, int tiles) {
  extern __shared__ __align__(1024) unsigned char fused_memory[];
  T* const stages = reinterpret_cast<T*>(fused_memory);
  constexpr int STEPS = FUSED_ROWS / 16;
  constexpr int NT = FUSED_ROWS / 32;  // a warp's piece of dx is 32 rows by 8 * NT columns
  constexpr int ACROSS = 8 / NT;
  const int t = threadIdx.x, warp = t >> 5, lane = t & 31, g = lane >> 2, q = lane & 3, c = 2 * q;
  const int lr = (lane & 7) + (lane >> 4) * 8, lc = ((lane >> 3) & 1) * 8;  // ldmatrix address in a 16 x 16 block
  const int dx_row = (warp / ACROSS) * 32, dx_col = (warp % ACROSS) * 8 * NT;
  const int grid = gridDim.x;
  await_earlier();

  uint32_t w2f[4];
  uint32_t w1f[8][NT / 2][4];
  {
    uint32_t words[16];
#pragma unroll
    for (int i = 0; i < 16; i++) words[i] = reinterpret_cast<const uint32_t*>(w1)[t + 256 * i];
    load_w2_fragment(w2f, w2, 16 * warp + g, c, 128, 16);
#pragma unroll
    for (int s = 0; s < FUSED_STAGES - 1; s++) {
      const int tile = int(blockIdx.x) + s * grid;
      if (tile < tiles) fetch_rows(stages + s * FUSED_STAGE_SIZE, x, h, dy, tile, B);
      commit_copies();
    }
    // w1 passes through the idle stage, its columns permuted so that a thread's results are neighbours.
    T* ws = stages + (FUSED_STAGES - 1) * FUSED_STAGE_SIZE;
    const int within = lane % (4 * NT);
    const int place = lane - within + (within % NT) * 4 + within / NT;
#pragma unroll
    for (int i = 0; i < 16; i++) *reinterpret_cast<uint32_t*>(ws + (warp + 8 * i) * PITCH_X + 2 * place) = words[i];
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 8; k++) {
#pragma unroll
      for (int j = 0; j < NT / 2; j++)
        load_matrices<true>(w1f[k][j], ws + (16 * k + lr) * PITCH_X + dx_col + 16 * j + lc);
    }
  }

  float sum_w1[8][4] = {}, sum_w2[2][4] = {}, sum_b1[4] = {}, sum_b2[4] = {};
  int now = 0, idle = FUSED_STAGES - 1;
  for (int tile = blockIdx.x; tile < tiles; tile += grid) {
    wait_copies<FUSED_STAGES - 2>();
    __syncthreads();
    const int ahead = tile + (FUSED_STAGES - 1) * grid;
    if (ahead < tiles) fetch_rows(stages + idle * FUSED_STAGE_SIZE, x, h, dy, ahead, B);
    commit_copies();
    T* xs = stages + now * FUSED_STAGE_SIZE;
    T* hs = xs + FUSED_ROWS * PITCH_X;
    T* ys = hs + FUSED_ROWS * PITCH_H;
    idle = now;
    now = now + 1 == FUSED_STAGES ? 0 : now + 1;

    // Phase A: this warp's 16 hidden units of dh^T, and their sums over rows.
    uint32_t dht[STEPS][4];
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
      uint32_t y[4], yt[4], ht[4];
      load_matrices<false>(y, ys + (16 * s + lr) * PITCH_Y + lc);
      load_matrices<true>(ht, hs + (16 * s + lr) * PITCH_H + 16 * warp + lc);
      load_matrices<true>(yt, ys + (16 * s + lr) * PITCH_Y + lc);
      float d0[4] = {}, d1[4] = {};
      mma<T>(d0, w2f, y[0], y[1]);
      mma<T>(d1, w2f, y[2], y[3]);
      mma<T>(sum_w2[0], ht, yt[0], yt[2]);
      mma<T>(sum_w2[1], ht, yt[1], yt[3]);
      mma<T>(sum_b2, yt, MLP_BF16_ONE_PAIR, MLP_BF16_ONE_PAIR);
      dht[s][0] = masked_two(ht[0], d0[0], d0[1]);
      dht[s][1] = masked_two(ht[1], d0[2], d0[3]);
      dht[s][2] = masked_two(ht[2], d1[0], d1[1]);
      dht[s][3] = masked_two(ht[3], d1[2], d1[3]);
    }
    __syncwarp();
    // Each 16 x 16 block of h is replaced by the same block of dh, transposed.
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        *reinterpret_cast<uint32_t*>(hs + (16 * s + g + (i & 1) * 8) * PITCH_H + 16 * warp + c + (i >> 1) * 8) =
            dht[s][i];
    }
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
      uint32_t xt[4][4];
#pragma unroll
      for (int j = 0; j < 4; j++) load_matrices<true>(xt[j], xs + (16 * s + lr) * PITCH_X + 16 * j + lc);
      mma<T>(sum_b1, dht[s], MLP_BF16_ONE_PAIR, MLP_BF16_ONE_PAIR);
#pragma unroll
      for (int j = 0; j < 4; j++) {
        mma<T>(sum_w1[2 * j], dht[s], xt[j][0], xt[j][2]);
        mma<T>(sum_w1[2 * j + 1], dht[s], xt[j][1], xt[j][3]);
      }
    }
    __syncthreads();

    // Phase B: dx.
    float acc[2][NT][4] = {};
#pragma unroll
    for (int k = 0; k < 8; k++) {
      uint32_t a[2][4];
#pragma unroll
      for (int m = 0; m < 2; m++) load_matrices<true>(a[m], hs + (dx_row + 16 * m + lr) * PITCH_H + 16 * k + lc);
#pragma unroll
      for (int m = 0; m < 2; m++) {
#pragma unroll
        for (int j = 0; j < NT / 2; j++) {
          mma<T>(acc[m][2 * j], a[m], w1f[k][j][0], w1f[k][j][2]);
          mma<T>(acc[m][2 * j + 1], a[m], w1f[k][j][1], w1f[k][j][3]);
        }
      }
    }
    const int64_t row0 = int64_t(tile) * FUSED_ROWS;
    const int left = int(B - row0);
    T* const dx_tile = dx + row0 * 64 + dx_col + c * NT;
#pragma unroll
    for (int m = 0; m < 2; m++) {
#pragma unroll
      for (int u = 0; u < 2; u++) {
        const int row = dx_row + 16 * m + 8 * u + g;
        uint32_t out[4] = {};
#pragma unroll
        for (int j = 0; j < NT; j++) out[j] = round_two(acc[m][j][2 * u], acc[m][j][2 * u + 1]);
        if (row < left) {
          if (NT == 4) *reinterpret_cast<uint4*>(dx_tile + row * 64) = make_uint4(out[0], out[1], out[2], out[3]);
          else *reinterpret_cast<uint2*>(dx_tile + row * 64) = make_uint2(out[0], out[1]);
        }
      }
    }
  }
  wait_copies<0>();

  float* record = records + int64_t(blockIdx.x) * FUSED_RECORD;
  const int unit = 16 * warp + g;
#pragma unroll
  for (int j = 0; j < 8; j++) {
    *reinterpret_cast<float2*>(record + unit * 64 + 8 * j + c) = make_float2(sum_w1[j][0], sum_w1[j][1]);
    *reinterpret_cast<float2*>(record + (unit + 8) * 64 + 8 * j + c) = make_float2(sum_w1[j][2], sum_w1[j][3]);
  }
  record += 128 * 64;
#pragma unroll
  for (int j = 0; j < 2; j++) {
#pragma unroll
    for (int i = 0; i < 4; i++) record[(8 * j + c + (i & 1)) * 128 + unit + (i >> 1) * 8] = sum_w2[j][i];
  }
  record += 16 * 128;
  if (q == 0) {
    record[unit] = sum_b1[0];
    record[unit + 8] = sum_b1[2];
    if (warp == 0) {
      record[128 + g] = sum_b2[0];
      record[128 + g + 8] = sum_b2[2];
    }
  }
}

// ---------------------------------------------------------------- O <= 16, H a multiple of 128

// A block takes FRONT_ROWS rows and 128 hidden units: dh, and parts of dw2, db1 and db2.
__global__ void __launch_bounds__(256)
thin_front(const T* h, const T* w2, const T* dy, T* dh, float* records, int64_t length, int B, int H, int O) {
  __shared__ uint4 h_memory[FRONT_ROWS * PITCH_H / 8];
  __shared__ uint4 y_memory[FRONT_ROWS * PITCH_Y / 8];
  T* const hs = reinterpret_cast<T*>(h_memory);
  T* const ys = reinterpret_cast<T*>(y_memory);
  constexpr int STEPS = FRONT_ROWS / 16;
  const int t = threadIdx.x, warp = t >> 5, lane = t & 31, g = lane >> 2, q = lane & 3, c = 2 * q;
  const int lr = (lane & 7) + (lane >> 4) * 8, lc = ((lane >> 3) & 1) * 8;
  const unsigned across = unsigned(H) / 128;
  const unsigned row_tile = blockIdx.x / across;
  const int col0 = int(blockIdx.x % across) * 128;
  const int64_t row0 = int64_t(row_tile) * FRONT_ROWS;
  const int left = int(B - row0);
  const int tr = t >> 4, tc = t & 15;
  await_earlier();

#pragma unroll
  for (int i = 0; i < STEPS; i++) {
    const int row = tr + 16 * i;
    const bool inside = row < left;
    copy_async<16>(hs + row * PITCH_H + tc * 8, h + (row0 + (inside ? row : 0)) * H + col0 + tc * 8, inside);
  }
  commit_copies();
  uint16_t yv[STEPS];
  const uint16_t* yg = reinterpret_cast<const uint16_t*>(dy) + row0 * O;
#pragma unroll
  for (int i = 0; i < STEPS; i++) {
    const int row = tr + 16 * i;
    yv[i] = 0;
    if (row < left && tc < O) yv[i] = yg[row * O + tc];
  }
  uint32_t w2f[4];
  load_w2_fragment(w2f, w2, col0 + 16 * warp + g, c, H, O);
#pragma unroll
  for (int i = 0; i < STEPS; i++) reinterpret_cast<uint16_t*>(y_memory)[(tr + 16 * i) * PITCH_Y + tc] = yv[i];
  wait_copies<0>();
  __syncthreads();

  float sum_w2[2][4] = {}, sum_b1[2][2] = {}, sum_b2[4] = {};
  uint32_t out[STEPS][4];
#pragma unroll
  for (int s = 0; s < STEPS; s++) {
    uint32_t y[4], yt[4], hp[4], ht[4];
    load_matrices<false>(y, ys + (16 * s + lr) * PITCH_Y + lc);
    load_matrices<true>(yt, ys + (16 * s + lr) * PITCH_Y + lc);
    load_matrices<false>(hp, hs + (16 * s + lr) * PITCH_H + 16 * warp + lc);
    load_matrices<true>(ht, hs + (16 * s + lr) * PITCH_H + 16 * warp + lc);
    const uint32_t a[4] = {y[0], y[2], y[1], y[3]};
    float d[2][4] = {};
    mma<T>(d[0], a, w2f[0], w2f[2]);
    mma<T>(d[1], a, w2f[1], w2f[3]);
    mma<T>(sum_w2[0], ht, yt[0], yt[2]);
    mma<T>(sum_w2[1], ht, yt[1], yt[3]);
    mma<T>(sum_b2, yt, MLP_BF16_ONE_PAIR, MLP_BF16_ONE_PAIR);
#pragma unroll
    for (int u = 0; u < 2; u++) {
#pragma unroll
      for (int j = 0; j < 2; j++) {
        const float low = if_low_positive(hp[2 * u + j], d[j][2 * u]);
        const float high = if_high_positive(hp[2 * u + j], d[j][2 * u + 1]);
        sum_b1[j][0] += low;
        sum_b1[j][1] += high;
        out[s][2 * u + j] = round_two(low, high);
      }
    }
  }
  __syncwarp();
#pragma unroll
  for (int s = 0; s < STEPS; s++) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      *reinterpret_cast<uint32_t*>(hs + (16 * s + g + (i >> 1) * 8) * PITCH_H + 16 * warp + c + (i & 1) * 8) =
          out[s][i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < STEPS; i++) {
    const int row = tr + 16 * i;
    if (row < left)
      *reinterpret_cast<uint4*>(dh + (row0 + row) * H + col0 + tc * 8) = h_memory[row * (PITCH_H / 8) + tc];
  }

  float* record = records + int64_t(row_tile) * length;
  const int unit0 = col0 + 16 * warp;
#pragma unroll
  for (int j = 0; j < 2; j++) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int o = 8 * j + c + (i & 1);
      if (o < O) record[int64_t(o) * H + unit0 + g + (i >> 1) * 8] = sum_w2[j][i];
    }
  }
  record += int64_t(O) * H;
#pragma unroll
  for (int j = 0; j < 2; j++) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      float v = sum_b1[j][i];
      v += __shfl_xor_sync(0xffffffffu, v, 4);
      v += __shfl_xor_sync(0xffffffffu, v, 8);
      v += __shfl_xor_sync(0xffffffffu, v, 16);
      if (g == 0) record[unit0 + 8 * j + c + i] = v;
    }
  }
  if (unit0 == 0 && q == 0) {
    record[int64_t(H) + g] = sum_b2[0];
    record[int64_t(H) + g + 8] = sum_b2[2];
  }
}

// ---------------------------------------------------------------- host

struct MlpTensors {
  const T *x, *h, *w1, *w2, *dy;
  T *dx, *dw1, *db1, *dw2, *db2;
};

using OperandsNN = Operands<T, Major::K, T, Major::MN>;
using OperandsTN = Operands<T, Major::MN, T, Major::MN>;

static int64_t pieces_of(int64_t a, int64_t b) { return (a + b - 1) / b; }

static int query_sm_count() {
  int device = 0, count = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count > 0 ? count : 132;
}

static int pick_split_count(int64_t slots, int64_t tiles, int64_t K) {
  return int(std::max<int64_t>(1, std::min<int64_t>(slots / tiles, K / 512)));
}

static void enqueue_fused(Queue& queue, const MlpTensors& p, int64_t B, int sms) {
  const int tiles = int(pieces_of(B, FUSED_ROWS));
  const int blocks = std::min(tiles, sms * FUSED_PER_SM);
  float* records = queue.take<float>(int64_t(blocks) * FUSED_RECORD);
  queue.chain();
  queue.launch(fused_narrow, blocks, 256, FUSED_STAGES * FUSED_STAGE_SIZE * 2, p.x, p.h, p.w1, p.w2, p.dy, p.dx,
               records, int(B), tiles);
  const GradRecords all{records, FUSED_RECORD, 128 * 64, 16 * 128, blocks, 128, 16, p.dw1, p.dw2, p.db1, p.db2};
  queue.launch(fused_tail, pieces_of(FUSED_RECORD, 32), RECORD_THREADS, 0, all);
}

static void enqueue_thin(Queue& queue, const MlpTensors& p, int64_t B, int64_t I, int64_t H, int64_t O, int sms) {
  constexpr int DW_BM = THIN_DW1 == 2 ? 64 : 128;
  constexpr int DW_DEPTH = THIN_DW1 == 2 ? 7 : THIN_DW1 == 1 ? 4 : 5;
  constexpr int DW_POOL = THIN_DW1 == 2 ? 4 : THIN_DW1 == 1 ? 8 : 1;
  constexpr int DX_COLUMNS = THIN_DX_BN == 64 ? 64 : 128;
  using DwWay = std::conditional_t<THIN_DW1 == 0, Direct<>, Pooled<>>;
  using Dw = WgmmaGemm<OperandsTN, DW_BM, 128, DW_DEPTH, false, DwWay>;
  using Dx = WgmmaGemm<OperandsNN, 128, THIN_DX_BN, 4, false, Staged<DX_COLUMNS>>;

  const int64_t row_tiles = pieces_of(B, FRONT_ROWS), length = O * H + H + 16;
  T* dh = queue.take<T>(B * H);
  float* records = queue.take<float>(row_tiles * length);
  const T* dh_in = dh;

  if (THIN_MODE != 1) queue.chain();
  queue.launch(thin_front, row_tiles * (H / 128), 256, 0, p.h, p.w2, p.dy, dh, records, length, int(B), int(H),
               int(O));
  if (THIN_MODE != 0) {
    queue.fork(2);
    queue.on(0);
  }
  const int splits = pick_split_count(sms, pieces_of(H, DW_BM) * pieces_of(I, 128) * DW_POOL, B);
  const Product job = Dw::launch(queue, dw1_product<Dw, Store>, Store{p.dw1, I}, dh_in, p.x, {1, H, I, B},
                                 {splits, 8, {1, 1, DW_POOL}});
  if (THIN_MODE != 0) queue.on(1);
  Dx::launch(queue, dx_product<Dx, Store>, Store{p.dx, I}, dh_in, p.w1, {1, B, I, H}, {1, 8}, {nullptr, {p.dx}});
  if (THIN_MODE != 0) queue.on(0);
  const GradRecords all{records, length, 0, O * H, int(row_tiles), int(H), int(O), p.dw1, p.dw2, p.db1, p.db2};
  const unsigned record_blocks = unsigned(pieces_of(length, 32));
  queue.launch(thin_tail, int64_t(record_blocks) + int64_t(job.second_stage().blocks()), RECORD_THREADS, 0, all,
               record_blocks, Store{p.dw1, I}, job.second_stage());
  if (THIN_MODE != 0) queue.join();
}

using FastGrad = WgmmaGemm<OperandsTN, 128, 256, 4, true>;
using AnyGrad = MmaGemm<OperandsTN, 64, 64, 32, 3, true>;

static void finish_gradient(Queue& queue, const Product& job, T* dw, T* db, int64_t M, int64_t N) {
  queue.launch(finish, job.second_stage().blocks(), Columns::THREADS, 0, Store{dw, N}, job.second_stage());
  queue.launch(finish, job.left_sums_stage().blocks(), Columns::THREADS, 0, Store{db, M}, job.left_sums_stage());
}

// dw[M, N] = left.T @ right, and db[M] = left.sum(axis=0).
template <class FastKernel, class AnyKernel>
static void weight_gradient(Queue& queue, FastKernel fast_kernel, AnyKernel any_kernel, const T* left, const T* right,
                            T* dw, T* db, int64_t M, int64_t N, int64_t K, int sms) {
  if (M % 8 == 0 && N % 8 == 0) {
    const int splits = pick_split_count(sms, pieces_of(M, 128) * pieces_of(N, 256), K);
    if (splits == 1 && M % 256 == 0) {
      const Product job =
          FastGrad::launch(queue, fast_kernel, Store{dw, N}, left, right, {1, M, N, K}, {1, 8, {WIDE_CLUSTER, 1}});
      finish_gradient(queue, job, dw, db, M, N);
    } else {
      const Product job = FastGrad::launch(queue, fast_kernel, Store{dw, N}, left, right, {1, M, N, K}, {splits, 8});
      finish_gradient(queue, job, dw, db, M, N);
    }
  } else {
    const int splits = pick_split_count(4 * sms, pieces_of(M, 64) * pieces_of(N, 64), K);
    const Product job = AnyGrad::launch(queue, any_kernel, Store{dw, N}, left, right, {1, M, N, K}, {splits});
    finish_gradient(queue, job, dw, db, M, N);
  }
}

static void enqueue_general(Queue& queue, const MlpTensors& p, int64_t B, int64_t I, int64_t H, int64_t O, int sms) {
  using FastDh = WgmmaGemm<OperandsNN, 128, 256, 3, false, Staged<256, 1, true>>;
  using FastDx = WgmmaGemm<OperandsNN, 128, 256, 4, false, Staged<128>>;
  using AnyNN = MmaGemm<OperandsNN, 64, 64, 32, 3>;
  T* dh = queue.take<T>(B * H);
  const T* dh_in = dh;

  if (WIDE_FORK) {
    queue.fork(3);
    queue.on(1);
  } else {
    queue.chain();
  }
  weight_gradient(queue, dw2_product<FastGrad, Store>, dw2_product<AnyGrad, Store>, p.dy, p.h, p.dw2, p.db2, O, H, B,
                  sms);

  if (WIDE_FORK) queue.on(0);
  if (H % 8 == 0 && O % 8 == 0)
    FastDh::launch(queue, dh_product<FastDh, Masked>, Masked{p.h, dh, H}, p.dy, p.w2, {1, B, H, O},
                   {1, 8, {WIDE_CLUSTER, 1}}, {p.h, {dh}});
  else
    AnyNN::launch(queue, dh_product<AnyNN, Masked>, Masked{p.h, dh, H}, p.dy, p.w2, {1, B, H, O}, {1});
  if (WIDE_FORK) {
    auto ready = queue.mark();
    queue.on(2);
    queue.wait(ready);
    queue.on(0);
  }

  weight_gradient(queue, dw1_product<FastGrad, Store>, dw1_product<AnyGrad, Store>, dh_in, p.x, p.dw1, p.db1, H, I, B,
                  sms);

  if (WIDE_FORK) queue.on(2);
  if (H % 8 == 0 && I % 8 == 0)
    FastDx::launch(queue, dx_product<FastDx, Store>, Store{p.dx, I}, dh_in, p.w1, {1, B, I, H},
                   {1, 8, {WIDE_CLUSTER, 1}}, {nullptr, {p.dx}});
  else
    AnyNN::launch(queue, dx_product<AnyNN, Store>, Store{p.dx, I}, dh_in, p.w1, {1, B, I, H}, {1});
  if (WIDE_FORK) queue.join();
}

static size_t enqueue(Queue queue, const MlpTensors& p, int64_t B, int64_t I, int64_t H, int64_t O) {
  const int sms = query_sm_count();
  if (I == 64 && H == 128 && O == 16) enqueue_fused(queue, p, B, sms);
  else if (O <= 16 && H % 128 == 0 && I % 8 == 0) enqueue_thin(queue, p, B, I, H, O, sms);
  else enqueue_general(queue, p, B, I, H, O, sms);
  return queue.bytes_taken();
}

extern "C" size_t workspace_bytes(int B, int I, int H, int O) { return enqueue(Queue{}, MlpTensors{}, B, I, H, O); }

extern "C" void launch(const __nv_bfloat16* x, const __nv_bfloat16* h, const __nv_bfloat16* w1,
                       const __nv_bfloat16* w2, const __nv_bfloat16* dy, __nv_bfloat16* dx, __nv_bfloat16* dw1,
                       __nv_bfloat16* db1, __nv_bfloat16* dw2, __nv_bfloat16* db2, int B, int I, int H, int O,
                       void* workspace, cudaStream_t stream) {
  enqueue(Queue{workspace, stream}, MlpTensors{x, h, w1, w2, dy, dx, dw1, db1, dw2, db2}, B, I, H, O);
}
