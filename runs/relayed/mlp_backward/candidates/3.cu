// design: library gemms, fused narrow
// Large products go to the library's wgmma GEMMs. Where O is tiny, dh is cheap, so it is made on chip from TMA tiles
// of h, feeds wgmma at once and never reaches global memory.
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kforge/gemm_mma.cuh"
#include "kforge/gemm_wgmma.cuh"
#include "kforge/staged.cuh"
#include "kforge/hopper.cuh"
#include "kforge/mma.cuh"

namespace kforge::mine {
using T = __nv_bfloat16;

// mnist
constexpr int THIN_ROLES = 0;  // tune: 0, 1
// narrow
constexpr int NARROW_STAGES = 3;  // tune: 2, 3
constexpr int NARROW_EVICT = 1;  // tune: 0, 1

constexpr int WIDE_CLUSTER = 2;
constexpr int FRONT_ROWS = 64;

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

constexpr uint32_t MLP_ONES = 0x3f803f80u;
constexpr int MLP_BOX = 8192;  // bytes of 64 lines of 64 elements
constexpr uint64_t MLP_EVICT_NORMAL = 0x1000000000000000ull, MLP_EVICT_FIRST = 0x12F0000000000000ull;

KFORGE_DEVICE uint32_t round_two(float low, float high) {
  const __nv_bfloat162 v = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&v);
}
KFORGE_DEVICE float if_low_positive(uint32_t two, float v) { return int(two << 16) > 0 ? v : 0.f; }
KFORGE_DEVICE float if_high_positive(uint32_t two, float v) { return int(two) > 0xffff ? v : 0.f; }
KFORGE_DEVICE uint32_t masked_two(uint32_t two, float low, float high) {
  const __nv_bfloat162 v = *reinterpret_cast<const __nv_bfloat162*>(&two);
  return round_two(low, high) & __hgt2_mask(v, __floats2bfloat162_rn(0.f, 0.f));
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

KFORGE_DEVICE uint32_t mlp_address(const void* p) { return uint32_t(__cvta_generic_to_shared(p)); }
KFORGE_DEVICE Box* mlp_box(unsigned char* p) { return reinterpret_cast<Box*>(p); }
KFORGE_DEVICE T* mlp_row(unsigned char* p) { return reinterpret_cast<T*>(p); }

KFORGE_DEVICE void mlp_init(uint32_t bar, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(arrivals) : "memory");
}
KFORGE_DEVICE void mlp_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
KFORGE_DEVICE void mlp_wait(uint32_t bar, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile(
        "{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
        : "=r"(done)
        : "r"(bar), "r"(parity)
        : "memory");
  } while (!done);
}
// One arrival for a whole warp.
KFORGE_DEVICE void mlp_release(uint32_t bar, int lane) {
  __syncwarp();
  if (lane == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory");
  __syncwarp();
}
KFORGE_DEVICE void mlp_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
KFORGE_DEVICE void mlp_publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  mlp_fence();
}
template <int ID, int COUNT> KFORGE_DEVICE void mlp_meet() {
  asm volatile("bar.sync %0, %1;" ::"n"(ID), "n"(COUNT) : "memory");
}
KFORGE_DEVICE void mlp_meet_group(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }
KFORGE_DEVICE void mlp_prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(reinterpret_cast<uint64_t>(&map)) : "memory");
}
KFORGE_DEVICE void mlp_load(uint32_t to, const CUtensorMap& map, int line, int column, uint32_t bar, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
      "l"(reinterpret_cast<uint64_t>(&map)), "r"(bar), "r"(column), "r"(line), "l"(policy)
      : "memory");
}
template <int PENDING> KFORGE_DEVICE void mlp_wait_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
template <int N> KFORGE_DEVICE void mlp_hold(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])::"memory");
}
KFORGE_DEVICE void mlp_hold_words(uint32_t (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i++) asm volatile("" : "+r"(a[i])::"memory");
}

// A warp's 16 x 64 results leave by TMA through `piece`, 2 KB of its own.
template <int PENDING>
KFORGE_DEVICE void mlp_store_piece(const float (&d)[32], uint32_t piece, const CUtensorMap& map, int line, int column,
                                   int lane) {
  if (lane == 0) mlp_wait_stores<PENDING>();
  __syncwarp();
#pragma unroll
  for (int p = 0; p < 4; p++) {
    const uint32_t at = piece + (lane & 15) * 128 + (((2 * p + (lane >> 4)) ^ (lane & 7)) << 4);
    const uint32_t r0 = round_two(d[8 * p], d[8 * p + 1]), r1 = round_two(d[8 * p + 2], d[8 * p + 3]);
    const uint32_t r2 = round_two(d[8 * p + 4], d[8 * p + 5]), r3 = round_two(d[8 * p + 6], d[8 * p + 7]);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(r0), "r"(r1),
                 "r"(r2), "r"(r3)
                 : "memory");
  }
  mlp_fence();
  __syncwarp();
  if (lane == 0) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(
                     reinterpret_cast<uint64_t>(&map)),
                 "r"(piece), "r"(column), "r"(line)
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
  __syncwarp();
}

struct FrontSums {
  float w2[2][2][4], b1[2][4], b2[4];
};

// A warp replaces 64 rows by 32 units of h with dh, and adds to its sums. The units begin at 16-byte chunk `chunk0` of
// the box `hs`. `ys` has 64 rows of 16 outputs, with the 32-byte swizzle.
KFORGE_DEVICE void front_rows(FrontSums& sums, const uint32_t (&w2f)[2][4], unsigned char* hs, int chunk0,
                              unsigned char* ys, int lane) {
  const int lr = (lane & 7) + (lane >> 4) * 8, side = (lane >> 3) & 1;
  unsigned char* const y_at = ys + lr * 32 + ((side ^ ((lr >> 2) & 1)) << 4);
  unsigned char* const h_at[2] = {hs + lr * 128 + (((chunk0 + side) ^ (lane & 7)) << 4),
                                  hs + lr * 128 + (((chunk0 + 2 + side) ^ (lane & 7)) << 4)};
  uint32_t y[4][4], yt[4][4], ht[4][2][4];
#pragma unroll
  for (int s = 0; s < 4; s++) {
    load_matrices<false>(y[s], mlp_row(y_at + s * 512));
    load_matrices<true>(yt[s], mlp_row(y_at + s * 512));
#pragma unroll
    for (int b = 0; b < 2; b++) load_matrices<true>(ht[s][b], mlp_row(h_at[b] + s * 2048));
  }
#pragma unroll
  for (int s = 0; s < 4; s++) {
    float d[2][2][4] = {};
#pragma unroll
    for (int b = 0; b < 2; b++) {
      mma<T>(d[b][0], w2f[b], y[s][0], y[s][1]);
      mma<T>(d[b][1], w2f[b], y[s][2], y[s][3]);
    }
#pragma unroll
    for (int b = 0; b < 2; b++) {
      mma<T>(sums.w2[b][0], ht[s][b], yt[s][0], yt[s][2]);
      mma<T>(sums.w2[b][1], ht[s][b], yt[s][1], yt[s][3]);
    }
    mma<T>(sums.b2, yt[s], MLP_ONES, MLP_ONES);
#pragma unroll
    for (int b = 0; b < 2; b++) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        ht[s][b][i] = masked_two(ht[s][b][i], d[b][i >> 1][2 * (i & 1)], d[b][i >> 1][2 * (i & 1) + 1]);
    }
  }
  __syncwarp();
#pragma unroll
  for (int s = 0; s < 4; s++) {
#pragma unroll
    for (int b = 0; b < 2; b++) {
      const uint32_t at = mlp_address(h_at[b]) + s * 2048;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(at),
                   "r"(ht[s][b][0]), "r"(ht[s][b][1]), "r"(ht[s][b][2]), "r"(ht[s][b][3])
                   : "memory");
      mma<T>(sums.b1[b], ht[s][b], MLP_ONES, MLP_ONES);
    }
  }
}

// Writes a warp's share of [dw2: O * H][db1: H][db2: 16].
KFORGE_DEVICE void write_front(float* record, const FrontSums& sums, int unit0, int H, int O, int lane) {
  const int g = lane >> 2, c = 2 * (lane & 3);
#pragma unroll
  for (int b = 0; b < 2; b++) {
    const int unit = unit0 + 16 * b + g;
#pragma unroll
    for (int j = 0; j < 2; j++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int o = 8 * j + c + (i & 1);
        if (o < O) record[o * H + unit + (i >> 1) * 8] = sums.w2[b][j][i];
      }
    }
    if (c == 0) {
      record[O * H + unit] = sums.b1[b][0];
      record[O * H + unit + 8] = sums.b1[b][2];
    }
  }
  if (unit0 == 0 && c == 0) {
    record[O * H + H + g] = sums.b2[0];
    record[O * H + H + g + 8] = sums.b2[2];
  }
}

// ---------------------------------------------------------------- I = 64, H = 128, O = 16

// Shared memory: w1 (2 boxes), dx (2 boxes), two rings, barriers. A stage is h (2 boxes), x (1 box) and dy.
constexpr int NARROW_STAGE = 3 * MLP_BOX + 2048;
constexpr int NARROW_RING = NARROW_STAGES * NARROW_STAGE;
constexpr int NARROW_BARS = 4 * MLP_BOX + 2 * NARROW_RING;
constexpr int NARROW_BYTES = NARROW_BARS + 128;
constexpr int FUSED_RECORD = 128 * 64 + 16 * 128 + 128 + 16;
static_assert(FUSED_RECORD * 4 <= NARROW_RING, "a record passes through a ring");

KFORGE_DEVICE void narrow_fetch(uint32_t stage, uint32_t bar, const CUtensorMap& x_map, const CUtensorMap& h_map,
                                const CUtensorMap& y_map, int tile) {
  constexpr uint64_t POLICY = NARROW_EVICT ? MLP_EVICT_FIRST : MLP_EVICT_NORMAL;
  const int row = tile * 64;
  mlp_expect(bar, NARROW_STAGE);
  mlp_load(stage, h_map, row, 0, bar, POLICY);
  mlp_load(stage + MLP_BOX, h_map, row, 64, bar, POLICY);
  mlp_load(stage + 2 * MLP_BOX, x_map, row, 0, bar, POLICY);
  mlp_load(stage + 3 * MLP_BOX, y_map, row, 0, bar, POLICY);
}

__global__ void __launch_bounds__(256, 1)
fused_narrow(const __grid_constant__ CUtensorMap x_map, const __grid_constant__ CUtensorMap h_map,
             const __grid_constant__ CUtensorMap y_map, const __grid_constant__ CUtensorMap w1_map,
             const __grid_constant__ CUtensorMap dx_map, const T* w2, float* records, int tiles) {
  extern __shared__ __align__(1024) unsigned char mlp_memory[];
  const int t = threadIdx.x, lane = t & 31, warp = (t >> 5) & 3, g = lane >> 2, c = 2 * (lane & 3);
  const int group = __shfl_sync(0xffffffffu, t >> 7, 0);
  const bool leader = (t & 127) == 0;
  const uint32_t base = mlp_address(mlp_memory);
  const uint32_t full = base + NARROW_BARS + group * NARROW_STAGES * 8;
  const uint32_t w1_bar = base + NARROW_BARS + 2 * NARROW_STAGES * 8;
  unsigned char* const ring = mlp_memory + 4 * MLP_BOX + group * NARROW_RING;
  const uint32_t ring_at = mlp_address(ring);
  const int first = int(blockIdx.x) + group * int(gridDim.x), step = 2 * int(gridDim.x);

  if (t == 0) {
#pragma unroll
    for (int i = 0; i <= 2 * NARROW_STAGES; i++) mlp_init(base + NARROW_BARS + 8 * i, 1);
    mlp_publish_barriers();
  }
  if (t == 32) {
    mlp_prefetch(w1_map);
    mlp_prefetch(h_map);
    mlp_prefetch(x_map);
    mlp_prefetch(y_map);
    mlp_prefetch(dx_map);
  }
  __syncthreads();
  await_earlier();

  if (leader) {
    if (group == 0) {
      mlp_expect(w1_bar, 2 * MLP_BOX);
      mlp_load(base, w1_map, 0, 0, w1_bar, MLP_EVICT_NORMAL);
    }
#pragma unroll
    for (int s = 0; s < NARROW_STAGES; s++) {
      const int tile = first + s * step;
      if (tile < tiles) narrow_fetch(ring_at + s * NARROW_STAGE, full + 8 * s, x_map, h_map, y_map, tile);
    }
  }
  __syncwarp();
  uint32_t w2f[2][4];
#pragma unroll
  for (int b = 0; b < 2; b++) load_w2_fragment(w2f[b], w2, 32 * warp + 16 * b + g, c, 128, 16);

  FrontSums sums = {};
  float sum_w1[2][32] = {};
  const uint32_t piece = base + (2 + group) * MLP_BOX + warp * 2048;
  mlp_wait(w1_bar, 0);

  int now = 0;
  uint32_t parity = 0;
#pragma unroll 1
  for (int tile = first; tile < tiles; tile += step) {
    unsigned char* const stage = ring + now * NARROW_STAGE;
    mlp_wait(full + 8 * now, parity);
    __syncwarp();
    front_rows(sums, w2f, stage + (warp >> 1) * MLP_BOX, (warp & 1) * 4, stage + 3 * MLP_BOX, lane);
    mlp_fence();
    mlp_meet_group(group);

    float acc[32] = {};
    mlp_hold(acc);
    mlp_hold(sum_w1[0]);
    mlp_hold(sum_w1[1]);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < 8; k++)
      wgmma<T, 64, true, false>(acc, describe_boxes<true>(mlp_box(stage + (k >> 2) * MLP_BOX), 16 * (k & 3)),
                                describe_boxes<false>(mlp_box(mlp_memory + (k >> 2) * MLP_BOX), 16 * (k & 3)), k > 0);
#pragma unroll
    for (int k = 0; k < 4; k++) {
#pragma unroll
      for (int b = 0; b < 2; b++)
        wgmma<T, 64, false, false>(sum_w1[b], describe_boxes<false>(mlp_box(stage + b * MLP_BOX), 16 * k),
                                   describe_boxes<false>(mlp_box(stage + 2 * MLP_BOX), 16 * k), true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    mlp_hold(acc);
    mlp_hold(sum_w1[0]);
    mlp_hold(sum_w1[1]);
    mlp_meet_group(group);

    const int ahead = tile + NARROW_STAGES * step;
    if (leader && ahead < tiles) narrow_fetch(ring_at + now * NARROW_STAGE, full + 8 * now, x_map, h_map, y_map, ahead);
    __syncwarp();
    mlp_store_piece<0>(acc, piece, dx_map, tile * 64 + 16 * warp, 0, lane);
    if (++now == NARROW_STAGES) {
      now = 0;
      parity ^= 1;
    }
  }

  // Each warpgroup lays a record in its drained ring, with dw1's columns swizzled, and the block adds the two.
  float* const own = reinterpret_cast<float*>(ring);
#pragma unroll
  for (int b = 0; b < 2; b++) {
#pragma unroll
    for (int j = 0; j < 8; j++) {
      float* const at = own + (64 * b + 16 * warp + g) * 64 + 8 * (j ^ g) + c;
      *reinterpret_cast<float2*>(at) = make_float2(sum_w1[b][4 * j], sum_w1[b][4 * j + 1]);
      *reinterpret_cast<float2*>(at + 8 * 64) = make_float2(sum_w1[b][4 * j + 2], sum_w1[b][4 * j + 3]);
    }
  }
  write_front(own + 128 * 64, sums, 32 * warp, 128, 16, lane);
  __syncthreads();
  const float4* const one = reinterpret_cast<const float4*>(mlp_memory + 4 * MLP_BOX);
  const float4* const other = reinterpret_cast<const float4*>(mlp_memory + 4 * MLP_BOX + NARROW_RING);
  float4* const record = reinterpret_cast<float4*>(records + int64_t(blockIdx.x) * FUSED_RECORD);
#pragma unroll
  for (int i = 0; i < (FUSED_RECORD / 4 + 255) / 256; i++) {
    const int e = t + 256 * i;
    if (e < FUSED_RECORD / 4) {
      const int from = i < 8 ? (e ^ (((e >> 4) & 7) * 2)) : e;
      const float4 u = one[from], v = other[from];
      record[e] = make_float4(u.x + v.x, u.y + v.y, u.z + v.z, u.w + v.w);
    }
  }
  if (lane == 0) mlp_wait_stores<0>();
}

// ---------------------------------------------------------------- H = 256, O even and at most 16

// A dw block sums 1024 rows into 128 units by 192 columns of dw1 (208 in the last slice). Its stage is h (2 boxes) and
// x (4 boxes). A dx block makes 128 rows of dx, and a record of dw2, db1 and db2. Its stage is 64 columns of w1.
constexpr int ROLE_DW_STAGE = 6 * MLP_BOX, ROLE_DX_STAGE = 4 * MLP_BOX;
constexpr int ROLE_H = 4 * ROLE_DX_STAGE;
constexpr int ROLE_Y = 4 * ROLE_DW_STAGE;
constexpr int ROLE_BARS = ROLE_Y + 4 * MLP_BOX;  // full[4], empty[4], and one for h
constexpr int ROLE_BYTES = ROLE_BARS + 128;
constexpr int ROLE_OCTETS = 26;  // groups of 8 columns in a dw block

struct RoleJob {
  const T *w2, *dy;
  float* records;
  float4* parts;
  int B, I, O, slices, splits, dw_blocks;
};

// Thread t takes word t % 8 of rows row0 + t / 8 + 32 i of dy, padded with zeros.
template <int N> KFORGE_DEVICE void load_dy_words(uint32_t (&words)[N], const RoleJob& job, int row0, int t) {
  const int pairs = job.O >> 1, row = row0 + (t >> 3);
  const uint32_t* const from = reinterpret_cast<const uint32_t*>(job.dy);
  const int limit = (t & 7) < pairs ? job.B : 0;
  const int at = row * pairs + (t & 7);
#pragma unroll
  for (int i = 0; i < N; i++) {
    words[i] = 0;
    if (row + 32 * i < limit) words[i] = from[at + 32 * i * pairs];
  }
}

KFORGE_DEVICE void role_dw(unsigned char* memory, const RoleJob& job, int group, int row0, int unit0, int count,
                           bool last) {
  const int t = threadIdx.x, lane = t & 31, warp = (t >> 5) & 3;
  const uint32_t full = mlp_address(memory) + ROLE_BARS, empty = full + 32;
  uint32_t w2f[4];
  {
    // Tile i of dy is depths 16 (i % 4) onwards of the K-major box i / 4.
    uint32_t words[32];
    load_dy_words(words, job, row0, t);
    load_w2_fragment(w2f, job.w2, unit0 + 16 * (t >> 5) + (lane >> 2), 2 * (lane & 3), 256, job.O);
#pragma unroll
    for (int i = 0; i < 32; i++) {
      const int line = (t >> 3) + 32 * (i & 1), chunk = 2 * ((i >> 1) & 3) + ((t >> 2) & 1);
      *reinterpret_cast<uint32_t*>(memory + ROLE_Y + (i >> 3) * MLP_BOX + line * 128 + ((chunk ^ (line & 7)) << 4) +
                                   (t & 3) * 4) = words[i];
    }
  }
  mlp_fence();
  mlp_meet<1, 256>();

  float pre[32] = {}, acc[3][32] = {}, extra[8] = {};
  mlp_hold(pre);
  mlp_hold_words(w2f);
  wgmma_begin();
  wgmma_held<T, 64, true>(pre, w2f, describe_boxes<true>(mlp_box(memory + ROLE_Y), 0), false);
  wgmma_commit();
  wgmma_wait<0>();
  mlp_hold(pre);

  const int lr = (lane & 7) + (lane >> 4) * 8;
  const int h_offset = group * MLP_BOX + lr * 128 + (((2 * warp + ((lane >> 3) & 1)) ^ (lane & 7)) << 4);
#pragma unroll 1
  for (int i = 0; i < count; i++) {
    const int now = i & 3, next = (i + 1) & 15;
    unsigned char* const stage = memory + now * ROLE_DW_STAGE;
    mlp_wait(full + 8 * now, (i >> 2) & 1);
    __syncwarp();
    uint32_t a[4][4];
#pragma unroll
    for (int s = 0; s < 4; s++) load_matrices<true>(a[s], mlp_row(stage + h_offset + s * 2048));
#pragma unroll
    for (int s = 0; s < 4; s++) {
#pragma unroll
      for (int e = 0; e < 4; e++) a[s][e] = masked_two(a[s][e], pre[8 * s + 2 * e], pre[8 * s + 2 * e + 1]);
      mlp_hold_words(a[s]);
    }
    mlp_hold(pre);
#pragma unroll
    for (int j = 0; j < 3; j++) mlp_hold(acc[j]);
    mlp_hold(extra);

    wgmma_begin();
    wgmma_held<T, 64, true>(
        pre, w2f, describe_boxes<true>(mlp_box(memory + ROLE_Y + (next >> 2) * MLP_BOX), 16 * (next & 3)), false);
#pragma unroll
    for (int s = 0; s < 4; s++) {
#pragma unroll
      for (int j = 0; j < 3; j++)
        wgmma_held<T, 64, false>(acc[j], a[s], describe_boxes<false>(mlp_box(stage + (2 + j) * MLP_BOX), 16 * s), true);
      // Only the last slice loads this box, and only it keeps these columns.
      wgmma_held<T, 16, false>(extra, a[s], describe_boxes<false>(mlp_box(stage + 5 * MLP_BOX), 16 * s), true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    mlp_hold(pre);
#pragma unroll
    for (int j = 0; j < 3; j++) mlp_hold(acc[j]);
    mlp_hold(extra);
    mlp_release(empty + 8 * now, lane);
  }

  // The parts stay in the order of the accumulators.
  float4* const to = job.parts + int64_t(blockIdx.x) * (ROLE_OCTETS * 256) + t;
#pragma unroll
  for (int j = 0; j < 3; j++) {
#pragma unroll
    for (int e = 0; e < 8; e++)
      to[(8 * j + e) * 256] = make_float4(acc[j][4 * e], acc[j][4 * e + 1], acc[j][4 * e + 2], acc[j][4 * e + 3]);
  }
  if (last) {
    to[24 * 256] = make_float4(extra[0], extra[1], extra[2], extra[3]);
    to[25 * 256] = make_float4(extra[4], extra[5], extra[6], extra[7]);
  }
}

KFORGE_DEVICE void role_dx(unsigned char* memory, const RoleJob& job, const CUtensorMap& dx_map, int group, int block,
                           int chunks) {
  const int t = threadIdx.x, lane = t & 31, warp = t >> 5, row0 = block * 128;
  const uint32_t full = mlp_address(memory) + ROLE_BARS, empty = full + 32, h_bar = full + 64;
  {
    uint32_t words[4], w2f[2][4];
    load_dy_words(words, job, row0, t);
#pragma unroll
    for (int b = 0; b < 2; b++)
      load_w2_fragment(w2f[b], job.w2, 32 * warp + 16 * b + (lane >> 2), 2 * (lane & 3), 256, job.O);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int row = (t >> 3) + 32 * i;
      *reinterpret_cast<uint32_t*>(memory + ROLE_Y + row * 32 + ((((t >> 2) ^ (row >> 2)) & 1) << 4) + (t & 3) * 4) =
          words[i];
    }
    mlp_meet<1, 256>();
    mlp_wait(h_bar, 0);
    __syncwarp();
    FrontSums sums = {};
#pragma unroll
    for (int r = 0; r < 2; r++)
      front_rows(sums, w2f, memory + ROLE_H + (4 * r + (warp >> 1)) * MLP_BOX, (warp & 1) * 4,
                 memory + ROLE_Y + r * 2048, lane);
    write_front(job.records + int64_t(block) * (job.O * 256 + 256 + 16), sums, 32 * warp, 256, job.O, lane);
    __syncwarp();
    mlp_meet<1, 256>();
  }

  // A warp keeps its 16 rows of dh in registers, and their place in shared memory then stages its results.
  unsigned char* const own = memory + ROLE_H + group * 4 * MLP_BOX + (warp & 3) * 2048;
  uint32_t a[16][4];
#pragma unroll
  for (int k = 0; k < 16; k++)
    load_matrices<false>(a[k], mlp_row(own + (k >> 2) * MLP_BOX + (lane & 15) * 128 +
                                       (((2 * (k & 3) + (lane >> 4)) ^ (lane & 7)) << 4)));
  const uint32_t pieces = mlp_address(own);
  float acc[32] = {};
  int chunk = block % chunks;
#pragma unroll 1
  for (int i = 0; i < chunks; i++) {
    const int now = i & 3;
    unsigned char* const stage = memory + now * ROLE_DX_STAGE;
    mlp_wait(full + 8 * now, (i >> 2) & 1);
    __syncwarp();
    mlp_hold(acc);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < 16; k++)
      wgmma_held<T, 64, false>(acc, a[k], describe_boxes<false>(mlp_box(stage + (k >> 2) * MLP_BOX), 16 * (k & 3)),
                               k > 0);
    wgmma_commit();
    wgmma_wait<0>();
    mlp_hold(acc);
    mlp_release(empty + 8 * now, lane);
    mlp_store_piece<3>(acc, pieces + now * MLP_BOX, dx_map, row0 + 16 * warp, chunk * 64, lane);
    if (++chunk == chunks) chunk = 0;
  }
  if (lane == 0) mlp_wait_stores<0>();
}

__global__ void __launch_bounds__(384, 1)
thin_roles(const __grid_constant__ CUtensorMap x_map, const __grid_constant__ CUtensorMap h_map,
           const __grid_constant__ CUtensorMap w1_map, const __grid_constant__ CUtensorMap dx_map, const RoleJob job) {
  extern __shared__ __align__(1024) unsigned char mlp_memory[];
  const int t = threadIdx.x, id = blockIdx.x;
  const int group = __shfl_sync(0xffffffffu, t >> 7, 0);
  const uint32_t base = mlp_address(mlp_memory), full = base + ROLE_BARS, empty = full + 32, h_bar = full + 64;
  const bool makes_dw = id < job.dw_blocks;
  // For a dw block.
  const int slice = (id >> 1) % job.slices, row0 = ((id >> 1) / job.slices) * 1024, unit0 = (id & 1) * 128;
  const int whole = (job.B - row0 + 63) / 64, count = whole < 16 ? whole : 16;
  const bool last = slice == job.slices - 1;
  // For a dx block.
  const int block = id - job.dw_blocks, chunks = (job.I + 63) / 64;

  if (t == 0) {
#pragma unroll
    for (int s = 0; s < 4; s++) {
      mlp_init(full + 8 * s, 1);
      mlp_init(empty + 8 * s, 8);
    }
    mlp_init(h_bar, 1);
    mlp_publish_barriers();
  }
  if (t == 256) {
    mlp_prefetch(h_map);
    if (makes_dw) {
      mlp_prefetch(x_map);
    } else {
      mlp_prefetch(w1_map);
      mlp_prefetch(dx_map);
    }
  }
  __syncthreads();
  await_earlier();

  if (group == 2) {
    give_up_registers<40>();
    if (t == 256) {
      if (makes_dw) {
#pragma unroll 1
        for (int i = 0; i < count; i++) {
          const int now = i & 3, row = row0 + 64 * i;
          const uint32_t stage = base + now * ROLE_DW_STAGE, bar = full + 8 * now;
          if (i >= 4) mlp_wait(empty + 8 * now, ((i >> 2) & 1) ^ 1);
          mlp_expect(bar, (last ? 6 : 5) * MLP_BOX);
#pragma unroll
          for (int j = 0; j < 3; j++)
            mlp_load(stage + (2 + j) * MLP_BOX, x_map, row, slice * 192 + 64 * j, bar, MLP_EVICT_NORMAL);
          if (last) mlp_load(stage + 5 * MLP_BOX, x_map, row, slice * 192 + 192, bar, MLP_EVICT_NORMAL);
          mlp_load(stage, h_map, row, unit0, bar, MLP_EVICT_NORMAL);
          mlp_load(stage + MLP_BOX, h_map, row, unit0 + 64, bar, MLP_EVICT_NORMAL);
        }
      } else {
        mlp_expect(h_bar, 8 * MLP_BOX);
#pragma unroll
        for (int j = 0; j < 8; j++)
          mlp_load(base + ROLE_H + j * MLP_BOX, h_map, block * 128 + (j >> 2) * 64, (j & 3) * 64, h_bar,
                   MLP_EVICT_NORMAL);
        int chunk = block % chunks;
#pragma unroll 1
        for (int i = 0; i < chunks; i++) {
          const int now = i & 3;
          if (i >= 4) mlp_wait(empty + 8 * now, ((i >> 2) & 1) ^ 1);
          mlp_expect(full + 8 * now, ROLE_DX_STAGE);
          mlp_load(base + now * ROLE_DX_STAGE, w1_map, 0, chunk * 64, full + 8 * now, MLP_EVICT_NORMAL);
          if (++chunk == chunks) chunk = 0;
        }
      }
    }
  } else {
    claim_registers<232>();
    if (makes_dw) role_dw(mlp_memory, job, group, row0, unit0, count, last);
    else role_dx(mlp_memory, job, dx_map, group, block, chunks);
  }
}

static_assert(RECORD_THREADS == 256, "roles_tail mirrors the 256 consumers of a dw block");

__global__ void __launch_bounds__(RECORD_THREADS)
roles_tail(const GradRecords records, const unsigned record_blocks, const RoleJob job) {
  await_earlier();
  if (blockIdx.x < record_blocks) {
    add_records(records, blockIdx.x);
    return;
  }
  const int t = threadIdx.x, id = int(blockIdx.x - record_blocks);
  const int tile = id / ROLE_OCTETS, j = id % ROLE_OCTETS, slice = tile >> 1, column = slice * 192 + 8 * j;
  if (column >= job.I || (j >= 24 && slice != job.slices - 1)) return;
  const float4* const from = job.parts + int64_t(id) * 256 + t;
  const int64_t stride = int64_t(job.slices) * (2 * ROLE_OCTETS * 256);
  float4 s = make_float4(0.f, 0.f, 0.f, 0.f);
  for (int p = 0; p < job.splits; p += 8) {
    float4 v[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      v[i] = make_float4(0.f, 0.f, 0.f, 0.f);
      if (p + i < job.splits) v[i] = from[(p + i) * stride];
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
      s.x += v[i].x;
      s.y += v[i].y;
      s.z += v[i].z;
      s.w += v[i].w;
    }
  }
  const int unit = (tile & 1) * 128 + 16 * (t >> 5) + ((t & 31) >> 2);
  T* const to = records.dw1 + int64_t(unit) * job.I + column + 2 * (t & 3);
  *reinterpret_cast<uint32_t*>(to) = round_two(s.x, s.y);
  *reinterpret_cast<uint32_t*>(to + 8 * int64_t(job.I)) = round_two(s.z, s.w);
}

// ---------------------------------------------------------------- O <= 16, H a multiple of 128

constexpr int PITCH_H = 136, PITCH_Y = 24;  // rows padded by 16 bytes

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
    mma<T>(sum_b2, yt, MLP_ONES, MLP_ONES);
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

// A dense matrix in swizzled boxes that are 64 or 16 elements long. Nothing is encoded while workspace is counted.
static CUtensorMap mlp_map(const T* pointer, int64_t lines, int64_t length, int box_lines, int box_length) {
  CUtensorMap map{};
  if (pointer == nullptr) return map;
  using MlpEncode = CUresult (*)(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
                                 const cuuint64_t*, const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave,
                                 CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill);
  void* entry = nullptr;
  cudaDriverEntryPointQueryResult found;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000, cudaEnableDefault, &found);
  const cuuint64_t sizes[2] = {cuuint64_t(length), cuuint64_t(lines)};
  const cuuint64_t pitches[1] = {cuuint64_t(length) * 2};
  const cuuint32_t box_sizes[2] = {cuuint32_t(box_length), cuuint32_t(box_lines)};
  const cuuint32_t steps[2] = {1, 1};
  reinterpret_cast<MlpEncode>(entry)(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<T*>(pointer), sizes, pitches,
                                     box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                     box_length == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_32B,
                                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

static void enqueue_fused(Queue& queue, const MlpTensors& p, int64_t B, int sms) {
  const int tiles = int(pieces_of(B, 64));
  const int blocks = std::min(tiles, sms);
  float* records = queue.take<float>(int64_t(blocks) * FUSED_RECORD);
  const CUtensorMap x_map = mlp_map(p.x, B, 64, 64, 64), h_map = mlp_map(p.h, B, 128, 64, 64);
  const CUtensorMap y_map = mlp_map(p.dy, B, 16, 64, 16), w1_map = mlp_map(p.w1, 128, 64, 128, 64);
  const CUtensorMap dx_map = mlp_map(p.dx, B, 64, 16, 64);
  queue.chain();
  queue.launch(fused_narrow, blocks, 256, NARROW_BYTES, x_map, h_map, y_map, w1_map, dx_map, p.w2, records, tiles);
  const GradRecords all{records, FUSED_RECORD, 128 * 64, 16 * 128, blocks, 128, 16, p.dw1, p.dw2, p.db1, p.db2};
  queue.launch(fused_tail, pieces_of(FUSED_RECORD, 32), RECORD_THREADS, 0, all);
}

static void enqueue_roles(Queue& queue, const MlpTensors& p, int64_t B, int64_t I, int64_t O) {
  const int slices = I <= 208 ? 1 : int(pieces_of(I - 16, 192));
  const int splits = int(pieces_of(B, 1024));
  const int dw_blocks = 2 * slices * splits, dx_blocks = int(pieces_of(B, 128));
  const int64_t length = O * 256 + 256 + 16;
  float* parts = queue.take<float>(int64_t(dw_blocks) * ROLE_OCTETS * 256 * 4);
  float* records = queue.take<float>(dx_blocks * length);
  const CUtensorMap x_map = mlp_map(p.x, B, I, 64, 64), h_map = mlp_map(p.h, B, 256, 64, 64);
  const CUtensorMap w1_map = mlp_map(p.w1, 256, I, 256, 64), dx_map = mlp_map(p.dx, B, I, 16, 64);
  const RoleJob job{p.w2, p.dy, records, reinterpret_cast<float4*>(parts), int(B), int(I), int(O), slices, splits,
                    dw_blocks};
  queue.chain();
  queue.launch(thin_roles, dw_blocks + dx_blocks, 384, ROLE_BYTES, x_map, h_map, w1_map, dx_map, job);
  const GradRecords all{records, length, 0, O * 256, dx_blocks, 256, int(O), p.dw1, p.dw2, p.db1, p.db2};
  const unsigned record_blocks = unsigned(pieces_of(length, 32));
  queue.launch(roles_tail, int64_t(record_blocks) + 2 * slices * ROLE_OCTETS, RECORD_THREADS, 0, all, record_blocks,
               job);
}

static void enqueue_thin(Queue& queue, const MlpTensors& p, int64_t B, int64_t I, int64_t H, int64_t O, int sms) {
  using Dw = WgmmaGemm<OperandsTN, 128, 128, 5, false, Direct<>>;
  using Dx = WgmmaGemm<OperandsNN, 128, 128, 4, false, Staged<128>>;

  const int64_t row_tiles = pieces_of(B, FRONT_ROWS), length = O * H + H + 16;
  T* dh = queue.take<T>(B * H);
  float* records = queue.take<float>(row_tiles * length);
  const T* dh_in = dh;

  queue.launch(thin_front, row_tiles * (H / 128), 256, 0, p.h, p.w2, p.dy, dh, records, length, int(B), int(H),
               int(O));
  queue.fork(2);
  queue.on(0);
  const int splits = pick_split_count(sms, pieces_of(H, 128) * pieces_of(I, 128), B);
  const Product job = Dw::launch(queue, dw1_product<Dw, Store>, Store{p.dw1, I}, dh_in, p.x, {1, H, I, B},
                                 {splits, 8, {1, 1, 1}});
  queue.on(1);
  Dx::launch(queue, dx_product<Dx, Store>, Store{p.dx, I}, dh_in, p.w1, {1, B, I, H}, {1, 8}, {nullptr, {p.dx}});
  queue.on(0);
  const GradRecords all{records, length, 0, O * H, int(row_tiles), int(H), int(O), p.dw1, p.dw2, p.db1, p.db2};
  const unsigned record_blocks = unsigned(pieces_of(length, 32));
  queue.launch(thin_tail, int64_t(record_blocks) + int64_t(job.second_stage().blocks()), RECORD_THREADS, 0, all,
               record_blocks, Store{p.dw1, I}, job.second_stage());
  queue.join();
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

  queue.fork(3);
  queue.on(1);
  weight_gradient(queue, dw2_product<FastGrad, Store>, dw2_product<AnyGrad, Store>, p.dy, p.h, p.dw2, p.db2, O, H, B,
                  sms);

  queue.on(0);
  if (H % 8 == 0 && O % 8 == 0)
    FastDh::launch(queue, dh_product<FastDh, Masked>, Masked{p.h, dh, H}, p.dy, p.w2, {1, B, H, O},
                   {1, 8, {WIDE_CLUSTER, 1}}, {p.h, {dh}});
  else
    AnyNN::launch(queue, dh_product<AnyNN, Masked>, Masked{p.h, dh, H}, p.dy, p.w2, {1, B, H, O}, {1});
  auto ready = queue.mark();
  queue.on(2);
  queue.wait(ready);
  queue.on(0);

  weight_gradient(queue, dw1_product<FastGrad, Store>, dw1_product<AnyGrad, Store>, dh_in, p.x, p.dw1, p.db1, H, I, B,
                  sms);

  queue.on(2);
  if (H % 8 == 0 && I % 8 == 0)
    FastDx::launch(queue, dx_product<FastDx, Store>, Store{p.dx, I}, dh_in, p.w1, {1, B, I, H},
                   {1, 8, {WIDE_CLUSTER, 1}}, {nullptr, {p.dx}});
  else
    AnyNN::launch(queue, dx_product<AnyNN, Store>, Store{p.dx, I}, dh_in, p.w1, {1, B, I, H}, {1});
  queue.join();
}

static size_t enqueue_all(Queue queue, const MlpTensors& p, int64_t B, int64_t I, int64_t H, int64_t O) {
  const int sms = query_sm_count();
  const bool thin = O <= 16 && H % 128 == 0 && I % 8 == 0;
  if (I == 64 && H == 128 && O == 16) enqueue_fused(queue, p, B, sms);
  else if (THIN_ROLES && thin && H == 256 && O % 2 == 0 && B <= 131072 && I <= 8192) enqueue_roles(queue, p, B, I, O);
  else if (thin) enqueue_thin(queue, p, B, I, H, O, sms);
  else enqueue_general(queue, p, B, I, H, O, sms);
  return queue.bytes_taken();
}

}  // namespace kforge::mine

extern "C" size_t workspace_bytes(int B, int I, int H, int O) {
  return kforge::mine::enqueue_all(kforge::Queue{}, kforge::mine::MlpTensors{}, B, I, H, O);
}

extern "C" void launch(const __nv_bfloat16* x, const __nv_bfloat16* h, const __nv_bfloat16* w1,
                       const __nv_bfloat16* w2, const __nv_bfloat16* dy, __nv_bfloat16* dx, __nv_bfloat16* dw1,
                       __nv_bfloat16* db1, __nv_bfloat16* dw2, __nv_bfloat16* db2, int B, int I, int H, int O,
                       void* workspace, cudaStream_t stream) {
  kforge::mine::enqueue_all(kforge::Queue{workspace, stream},
                            kforge::mine::MlpTensors{x, h, w1, w2, dy, dx, dw1, db1, dw2, db2}, B, I, H, O);
}
