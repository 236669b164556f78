// design: flash attention wgmma persistent
// One thread feeds two consumer warpgroups by TMA. Every step issues S = Q K^T with the previous step's O += P V, also
// across query tiles, and one warpgroup's softmax runs under the other's products.
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

namespace fa3 {

using bf16 = __nv_bfloat16;

constexpr int PING_PONG = 1;  // tune: 0, 1, 2
constexpr int Q_IN_REGISTERS = 0;  // tune: 0, 1
constexpr int LAZY_RESCALE = 1;  // tune: 0, 1
constexpr int PREFETCH = 1;  // tune: 0, 1
constexpr int CONSUMER_REGISTERS = 232;  // tune: 232, 240

constexpr int kProducerRegisters = 504 - 2 * CONSUMER_REGISTERS;
constexpr int kThreads = 384;
constexpr int kRows = 128;   // queries or keys in a tile
constexpr int kBox = 16384;  // bytes of 128 rows of 64 columns
constexpr unsigned kAll = 0xffffffffu;

#define DEVICE __device__ __forceinline__

// Byte offsets. Q, K and V have two stages each, and each stage has a full and an empty barrier.
template <int D>
struct Smem {
  static constexpr int TILE = kRows * D * 2;
  static constexpr int Q = 0;
  static constexpr int K = 2 * TILE;
  static constexpr int V = 4 * TILE;
  static constexpr int O = 6 * TILE;
  static constexpr int Q_FULL = 7 * TILE;
  static constexpr int Q_EMPTY = Q_FULL + 16;
  static constexpr int K_FULL = Q_FULL + 32;
  static constexpr int K_EMPTY = Q_FULL + 48;
  static constexpr int V_FULL = Q_FULL + 64;
  static constexpr int V_EMPTY = Q_FULL + 80;
  static constexpr int BYTES = Q_FULL + 128 + 1024;
};

// ---------------------------------------------------------------- barriers and TMA

DEVICE void barrier_init(uint32_t barrier, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
DEVICE void barrier_expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// One arrival for the warp.
DEVICE void barrier_arrive_warp(uint32_t barrier, int lane) {
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      "setp.eq.s32 p, %1, 0;\n"
      "@p mbarrier.arrive.shared::cta.b64 _, [%0];\n"
      "}\n" ::"r"(barrier),
      "r"(lane)
      : "memory");
}
DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      "FA_WAIT:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra FA_DONE;\n"
      "bra FA_WAIT;\n"
      "FA_DONE:\n"
      "}\n" ::"r"(barrier),
      "r"(parity)
      : "memory");
}
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void tma_load(uint32_t to, const CUtensorMap* map, int column, int row, int head, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];" ::
          "r"(to),
      "l"(reinterpret_cast<uint64_t>(map)), "r"(barrier), "r"(column), "r"(row), "r"(head)
      : "memory");
}
DEVICE void tma_prefetch(const CUtensorMap* map, int column, int row, int head) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(reinterpret_cast<uint64_t>(map)),
               "r"(column), "r"(row), "r"(head)
               : "memory");
}
DEVICE void tma_store(uint32_t from, const CUtensorMap* map, int column, int row, int head) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(
                   reinterpret_cast<uint64_t>(map)),
               "r"(from), "r"(column), "r"(row), "r"(head)
               : "memory");
}
DEVICE void prefetch_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(reinterpret_cast<uint64_t>(map)) : "memory");
}

// ---------------------------------------------------------------- wgmma

DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
template <int N>
DEVICE void hold(float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(x[i])::"memory");
}
template <int N>
DEVICE void hold(uint32_t (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+r"(x[i])::"memory");
}

// A descriptor's low word has the address and the leading offset. Its high word is always the same: a stride of 1024
// bytes and the 128-byte swizzle.
constexpr uint32_t kDescriptorHigh = 0x40000040u;
DEVICE uint32_t descriptor_low(uint32_t address, uint32_t leading) {
  return ((address & 0x3FFFFu) >> 4) | ((leading >> 4) << 16);
}
DEVICE uint64_t descriptor(uint32_t low) {
  uint64_t whole;
  asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(low), "n"(kDescriptorHigh));
  return whole;
}

#define ACC8(d, i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACC32(d) ACC8(d, 0), ACC8(d, 8), ACC8(d, 16), ACC8(d, 24)
#define ACC64(d) ACC32(d), ACC8(d, 32), ACC8(d, 40), ACC8(d, 48), ACC8(d, 56)
#define LIST32                                                               \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LIST64                                                                                 \
  LIST32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
         "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// 64 x 128 x 16, with both operands K-major in shared memory.
DEVICE void mma_shared(float (&d)[64], uint64_t a, uint64_t b, int keep) {
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      "setp.ne.b32 p, %66, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" LIST64 "}, %64, %65, p, 1, 1, 0, 0;\n"
      "}\n"
      : ACC64(d)
      : "l"(a), "l"(b), "r"(keep));
}
// 64 x 128 x 16, with the left operand in registers.
template <int TRANSPOSED>
DEVICE void mma_held(float (&d)[64], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint64_t b, int keep) {
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      "setp.ne.b32 p, %69, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" LIST64 "}, {%64, %65, %66, %67}, %68, p, 1, 1, %70;\n"
      "}\n"
      : ACC64(d)
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b), "r"(keep), "n"(TRANSPOSED));
}
// 64 x 64 x 16, with the left operand in registers.
template <int TRANSPOSED>
DEVICE void mma_held(float (&d)[32], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint64_t b, int keep) {
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      "setp.ne.b32 p, %37, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" LIST32 "}, {%32, %33, %34, %35}, %36, p, 1, 1, %38;\n"
      "}\n"
      : ACC32(d)
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b), "r"(keep), "n"(TRANSPOSED));
}

// ---------------------------------------------------------------- numbers

DEVICE float power2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t bits;
  asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// ---------------------------------------------------------------- the schedule

// A unit is the query tiles tiles - 1 - i and i of one head, the long one first.
struct Plan {
  int T, tiles;
  unsigned pairs, units;
};
struct Work {
  unsigned unit;
  int head, tile;
};
DEVICE Work begin_unit(const Plan& plan, unsigned unit) {
  const unsigned head = unit / plan.pairs;
  return Work{unit, int(head), plan.tiles - 1 - int(unit - head * plan.pairs)};
}
DEVICE Work next_work(const Plan& plan, const Work& work) {
  if (2 * work.tile > plan.tiles - 1) return Work{work.unit, work.head, plan.tiles - 1 - work.tile};
  return begin_unit(plan, work.unit + gridDim.x);
}

// ---------------------------------------------------------------- the producer

// Loads tile number `count` of a ring of two stages. The empty barriers lie 16 bytes after the full ones.
template <int D>
DEVICE void load_tile(uint32_t ring, uint32_t full, uint32_t count, const CUtensorMap* map, int tile, int head) {
  const uint32_t stage = count & 1;
  const uint32_t barrier = full + 8 * stage;
  barrier_wait(barrier + 16, ((count >> 1) & 1) ^ 1);
  barrier_expect(barrier, Smem<D>::TILE);
#pragma unroll
  for (int i = 0; i < D / 64; i++)
    tma_load(ring + stage * Smem<D>::TILE + i * kBox, map, 64 * i, tile * kRows, head, barrier);
}

template <int D>
DEVICE void prefetch_tiles(const CUtensorMap* k, const CUtensorMap* v, int tile, int head) {
#pragma unroll
  for (int i = 0; i < D / 64; i++) tma_prefetch(k, 64 * i, tile * kRows, head);
#pragma unroll
  for (int i = 0; i < D / 64; i++) tma_prefetch(v, 64 * i, tile * kRows, head);
}

template <int D>
DEVICE void produce(uint32_t base, const CUtensorMap* q, const CUtensorMap* k, const CUtensorMap* v, const Plan& plan) {
  using L = Smem<D>;
  Work work = begin_unit(plan, blockIdx.x);
  load_tile<D>(base + L::Q, base + L::Q_FULL, 0, q, work.tile, work.head);
  uint32_t queries = 1, keys = 0;
  int v_tile = 0, v_head = 0;  // the values run one tile behind the keys
#pragma unroll 1
  while (true) {
    const Work next = next_work(plan, work);
    const bool more = next.unit < plan.units;
#pragma unroll 1
    for (int j = work.tile; j >= 0; j--) {
      load_tile<D>(base + L::K, base + L::K_FULL, keys, k, j, work.head);
      if (keys > 0) load_tile<D>(base + L::V, base + L::V_FULL, keys - 1, v, v_tile, v_head);
      v_tile = j;
      v_head = work.head;
      keys++;
      if (more && j == max(work.tile - 3, 0)) {
        load_tile<D>(base + L::Q, base + L::Q_FULL, queries, q, next.tile, next.head);
        queries++;
      }
      if (PREFETCH) {
        // Tiles that nobody has read yet: a new unit's diagonal, and all below the shortest of the long tiles.
        if (more && next.unit != work.unit && j == min(work.tile, 3)) prefetch_tiles<D>(k, v, next.tile, next.head);
        if (j >= 2 && work.tile == plan.tiles - int(plan.pairs)) prefetch_tiles<D>(k, v, j - 2, work.head);
      }
    }
    if (!more) break;
    work = next;
  }
  load_tile<D>(base + L::V, base + L::V_FULL, keys - 1, v, v_tile, v_head);
}

// ---------------------------------------------------------------- the consumers

template <int D>
struct Consumer {
  using L = Smem<D>;

  float out[D / 2], s[64];
  uint32_t p[32], q[D / 4];
  float top[2], total[2], fade[2];  // `top` is each row's reference, in scaled units of log2
  uint32_t base;
  uint32_t queries, keys;  // the numbers of the current tile of Q and of the current tile of K
  int warp, group, lane;   // warp 0 to 7, in group 0 or 1

  DEVICE void take_turn() {
    if (PING_PONG) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
  }
  DEVICE void pass_turn() {
    if (PING_PONG) asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
  }

  // This lane's address for a 16 x 16 matrix, among 16 swizzled lines.
  DEVICE uint32_t matrix_at(int i) const { return (lane & 15) * 128 + (((2 * i + (lane >> 4)) ^ (lane & 7)) << 4); }

  DEVICE void acquire_queries() {
    barrier_wait(base + L::Q_FULL + 8 * (queries & 1), (queries >> 1) & 1);
    if constexpr (Q_IN_REGISTERS != 0) {
      const uint32_t from = base + L::Q + (queries & 1) * L::TILE + warp * 2048;
#pragma unroll
      for (int i = 0; i < D / 16; i++)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(q[4 * i]), "=r"(q[4 * i + 1]), "=r"(q[4 * i + 2]), "=r"(q[4 * i + 3])
                     : "r"(from + (i >> 2) * kBox + matrix_at(i & 3))
                     : "memory");
      hold(q);
    }
  }
  DEVICE void release_queries() {
    barrier_arrive(base + L::Q_EMPTY + 8 * (queries & 1));
    queries++;
  }
  DEVICE void await_keys() { barrier_wait(base + L::K_FULL + 8 * (keys & 1), (keys >> 1) & 1); }
  DEVICE void release_keys() { barrier_arrive_warp(base + L::K_EMPTY + 8 * (keys & 1), lane); }
  DEVICE void await_values() { barrier_wait(base + L::V_FULL + 8 * ((keys - 1) & 1), ((keys - 1) >> 1) & 1); }
  DEVICE void release_values() { barrier_arrive_warp(base + L::V_EMPTY + 8 * ((keys - 1) & 1), lane); }

  // S = Q K^T
  DEVICE void issue_scores() {
    const uint32_t right = descriptor_low(base + L::K, 16) + (keys & 1) * (L::TILE >> 4);
    const uint32_t left = descriptor_low(base + L::Q, 16) + (queries & 1) * (L::TILE >> 4) + group * 512;
    hold(s);
    mma_fence();
#pragma unroll
    for (int i = 0; i < D / 16; i++) {
      const uint32_t step = (i >> 2) * (kBox >> 4) + (i & 3) * 2;
      if constexpr (Q_IN_REGISTERS != 0)
        mma_held<0>(s, q[4 * i], q[4 * i + 1], q[4 * i + 2], q[4 * i + 3], descriptor(right + step), i > 0);
      else
        mma_shared(s, descriptor(left + step), descriptor(right + step), i > 0);
    }
    mma_commit();
  }

  // O += P V, or O = P V if not `keep`, for the previous tile of keys.
  DEVICE void issue_values(int keep) {
    const uint32_t right = descriptor_low(base + L::V, kBox) + ((keys - 1) & 1) * (L::TILE >> 4);
    mma_fence();
#pragma unroll
    for (int i = 0; i < 8; i++)
      mma_held<1>(out, p[4 * i], p[4 * i + 1], p[4 * i + 2], p[4 * i + 3], descriptor(right + i * 128),
                  i > 0 ? 1 : keep);
    mma_commit();
  }

  // Issues both products, and returns when the scores are there. P V is still in flight.
  DEVICE void issue_both(int keep) {
    hold(out);
    hold(p);
    await_keys();
    take_turn();
    issue_scores();
    if (PING_PONG == 2) pass_turn();
    await_values();
    issue_values(keep);
    if (PING_PONG != 2) pass_turn();
    mma_wait<1>();
    hold(s);
    release_keys();
  }
  DEVICE void finish_values() {
    hold(s);
    mma_wait<0>();
    hold(out);
    release_values();
  }

  // Turns scores into weights, in place. A query tile's FIRST tile of keys is the diagonal one.
  template <bool FIRST>
  DEVICE void softmax() {
    constexpr float SCALE = (D == 64 ? 0.125f : 0.08838834764831845f) * 1.4426950408889634f;
    if constexpr (FIRST) {
      const int limit = 16 * warp + (lane >> 2) - 2 * (lane & 3);
#pragma unroll
      for (int j = 0; j < 16; j++) {
#pragma unroll
        for (int e = 0; e < 4; e++)
          s[4 * j + e] = (8 * j + (e & 1) - 8 * (e >> 1) > limit) ? -INFINITY : s[4 * j + e];
      }
    }

    float best[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float x = s[2 * h], y = s[2 * h + 1];
#pragma unroll
      for (int j = 1; j < 16; j++) {
        x = fmaxf(x, s[4 * j + 2 * h]);
        y = fmaxf(y, s[4 * j + 2 * h + 1]);
      }
      best[h] = fmaxf(x, y);
    }
#pragma unroll
    for (int h = 0; h < 2; h++) best[h] = fmaxf(best[h], __shfl_xor_sync(kAll, best[h], 1));
#pragma unroll
    for (int h = 0; h < 2; h++) best[h] = fmaxf(best[h], __shfl_xor_sync(kAll, best[h], 2));

#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float x = __fmul_rn(best[h], SCALE);
      if constexpr (FIRST) {
        top[h] = x;  // finite: every row sees the tile's first key
      } else {
        const float raised = LAZY_RESCALE ? (x > top[h] + 5.0f ? x : top[h]) : fmaxf(x, top[h]);
        fade[h] = power2(top[h] - raised);
        top[h] = raised;
      }
    }

    float sum[4];
#pragma unroll
    for (int j = 0; j < 16; j++) {
#pragma unroll
      for (int e = 0; e < 4; e++) {
        const float weight = power2(fmaf(s[4 * j + e], SCALE, -top[e >> 1]));
        s[4 * j + e] = weight;
        if (j == 0) sum[e] = weight;
        else sum[e] += weight;
      }
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float part = sum[2 * h] + sum[2 * h + 1];
      if constexpr (FIRST) total[h] = part;
      else total[h] = fmaf(total[h], fade[h], part);
    }
  }

  DEVICE void pack_weights() {
#pragma unroll
    for (int i = 0; i < 32; i++) p[i] = pack_pair(s[2 * i], s[2 * i + 1]);
  }

  DEVICE void rescale() {
    if (!LAZY_RESCALE || __any_sync(kAll, fade[0] != 1.0f || fade[1] != 1.0f)) {
#pragma unroll
      for (int i = 0; i < D / 2; i++) out[i] *= fade[(i >> 1) & 1];
    }
  }

  DEVICE float inverse_of(float part) const {
    part += __shfl_xor_sync(kAll, part, 1);
    part += __shfl_xor_sync(kAll, part, 2);
    return reciprocal(part);
  }

  // Each warp sends its 16 rows through its own part of the O buffer.
  DEVICE void store(const CUtensorMap* map, int tile, int head, int T, float upper, float lower) {
    const uint32_t buffer = base + L::O + warp * (32 * D);
    if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncwarp();
#pragma unroll
    for (int i = 0; i < D / 16; i++) {
      const uint32_t r0 = pack_pair(out[8 * i] * upper, out[8 * i + 1] * upper);
      const uint32_t r1 = pack_pair(out[8 * i + 2] * lower, out[8 * i + 3] * lower);
      const uint32_t r2 = pack_pair(out[8 * i + 4] * upper, out[8 * i + 5] * upper);
      const uint32_t r3 = pack_pair(out[8 * i + 6] * lower, out[8 * i + 7] * lower);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       buffer + (i >> 2) * 2048 + matrix_at(i & 3)),
                   "r"(r0), "r"(r1), "r"(r2), "r"(r3)
                   : "memory");
    }
    fence_async();
    __syncwarp();
    const int row = tile * kRows + 16 * warp;
    if (lane == 0 && row < T) {
#pragma unroll
      for (int i = 0; i < D / 64; i++) tma_store(buffer + i * 2048, map, 64 * i, row, head);
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
    __syncwarp();
  }

  DEVICE void run(const CUtensorMap* map, const Plan& plan) {
    queries = 0;
    keys = 0;
#pragma unroll
    for (int i = 0; i < D / 2; i++) out[i] = 0.0f;
#pragma unroll
    for (int i = 0; i < 64; i++) s[i] = 0.0f;
    if (group == 1) pass_turn();

    // The block's very first scores have no P V beside them.
    Work work = begin_unit(plan, blockIdx.x);
    acquire_queries();
    await_keys();
    take_turn();
    issue_scores();
    pass_turn();
    mma_wait<0>();
    hold(s);
    release_keys();
    softmax<true>();
    pack_weights();
    keys++;

#pragma unroll 1
    while (true) {
      // The tiles below the diagonal.
#pragma unroll 1
      for (int j = 0; j < work.tile; j++) {
        issue_both(j);
        softmax<false>();
        finish_values();
        pack_weights();
        rescale();
        keys++;
      }
      release_queries();

      const Work next = next_work(plan, work);
      if (next.unit >= plan.units) break;

      // The next query tile's diagonal, beside this one's last P V.
      acquire_queries();
      issue_both(work.tile);
      const float upper = inverse_of(total[0]), lower = inverse_of(total[1]);
      softmax<true>();
      finish_values();
      pack_weights();
      store(map, work.tile, work.head, plan.T, upper, lower);
      keys++;
      work = next;
    }

    // The very last P V. Group 1 passed one turn at the start, so it passes none here.
    hold(out);
    hold(p);
    await_values();
    take_turn();
    issue_values(work.tile);
    mma_wait<0>();
    hold(out);
    if (group == 0) pass_turn();
    const float upper = inverse_of(total[0]), lower = inverse_of(total[1]);
    store(map, work.tile, work.head, plan.T, upper, lower);
    if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
};

template <int D>
__global__ void __launch_bounds__(kThreads, 1)
attention(const __grid_constant__ CUtensorMap q, const __grid_constant__ CUtensorMap k,
          const __grid_constant__ CUtensorMap v, const __grid_constant__ CUtensorMap o, const Plan plan) {
  using L = Smem<D>;
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  const uint32_t base = (uint32_t(__cvta_generic_to_shared(shared_bytes)) + 1023u) & ~1023u;
  const int warp = __shfl_sync(kAll, int(threadIdx.x >> 5), 0);

  if (threadIdx.x == 32) {
    prefetch_map(&q);
    prefetch_map(&k);
    prefetch_map(&v);
    prefetch_map(&o);
  }
  if (threadIdx.x == 0) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      barrier_init(base + L::Q_FULL + 8 * i, 1);
      barrier_init(base + L::Q_EMPTY + 8 * i, 256);
      barrier_init(base + L::K_FULL + 8 * i, 1);
      barrier_init(base + L::K_EMPTY + 8 * i, 8);
      barrier_init(base + L::V_FULL + 8 * i, 1);
      barrier_init(base + L::V_EMPTY + 8 * i, 8);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_async();
  }
  __syncthreads();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (threadIdx.x == 0) produce<D>(base, &q, &k, &v, plan);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    Consumer<D> consumer;
    consumer.base = base;
    consumer.warp = warp - 4;
    consumer.group = (warp - 4) >> 2;
    consumer.lane = threadIdx.x & 31;
    consumer.run(&o, plan);
  }
}

// ---------------------------------------------------------------- the host

using Encode = CUresult (*)(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*, const cuuint64_t*,
                            const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                            CUtensorMapL2promotion, CUtensorMapFloatOOBfill);

// Rows past T load as zeros, and are clipped on a store.
static void make_map(Encode encode, CUtensorMap* map, const bf16* tensor, int B, int T, int D, int box_rows) {
  const cuuint64_t sizes[3] = {cuuint64_t(D), cuuint64_t(T), cuuint64_t(B)};
  const cuuint64_t strides[2] = {cuuint64_t(D) * 2, cuuint64_t(T) * cuuint64_t(D) * 2};
  const cuuint32_t box[3] = {64, cuuint32_t(box_rows), 1};
  const cuuint32_t steps[3] = {1, 1, 1};
  encode(map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, const_cast<bf16*>(tensor), sizes, strides, box, steps,
         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

template <int D>
void enqueue_attention(const bf16* q, const bf16* k, const bf16* v, bf16* o, int B, int T, cudaStream_t stream) {
  void* entry = nullptr;
  cudaDriverEntryPointQueryResult found;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000, cudaEnableDefault, &found);
  const Encode encode = reinterpret_cast<Encode>(entry);

  alignas(64) CUtensorMap q_map;
  alignas(64) CUtensorMap k_map;
  alignas(64) CUtensorMap v_map;
  alignas(64) CUtensorMap o_map;
  make_map(encode, &q_map, q, B, T, D, kRows);
  make_map(encode, &k_map, k, B, T, D, kRows);
  make_map(encode, &v_map, v, B, T, D, kRows);
  make_map(encode, &o_map, o, B, T, D, 16);

  Plan plan;
  plan.T = T;
  plan.tiles = (T - 1) / kRows + 1;
  plan.pairs = unsigned(plan.tiles + 1) / 2;
  plan.units = unsigned(B) * plan.pairs;

  int device = 0, processors = 132;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
  // The fewest blocks that take no more rounds than all multiprocessors would.
  const unsigned rounds = (plan.units - 1) / unsigned(processors) + 1;
  const unsigned blocks = (plan.units - 1) / rounds + 1;

  constexpr int bytes = Smem<D>::BYTES;
  cudaFuncSetAttribute(attention<D>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  attention<D><<<blocks, kThreads, bytes, stream>>>(q_map, k_map, v_map, o_map, plan);
}

}  // namespace fa3

extern "C" void launch(const __nv_bfloat16* q, const __nv_bfloat16* k, const __nv_bfloat16* v, __nv_bfloat16* o, int B,
                       int T, int D, void*, cudaStream_t stream) {
  if (D == 64) fa3::enqueue_attention<64>(q, k, v, o, B, T, stream);
  else fa3::enqueue_attention<128>(q, k, v, o, B, T, stream);
}
