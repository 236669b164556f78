// The instructions of sm_90a: mbarriers, the tensor copy engine (TMA) and wgmma.
#pragma once

#include <cuda.h>

#include "mma.cuh"

namespace kforge {

// ---- Barriers in shared memory

struct Barrier {
  uint64_t state;

  KFORGE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  KFORGE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  KFORGE_DEVICE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Returns once the phase of this parity is over. On a new barrier, parity 1 counts as over.
  KFORGE_DEVICE void wait(int parity) {
    for (uint32_t over = 0; !over;)
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(over) : "r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// A position in a ring of stages.
template <int STAGES>
struct Cursor {
  int stage = 0, parity = 0;
  KFORGE_DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// TMA and wgmma see ordinary writes to shared memory, a barrier's first state among them, only after this.
KFORGE_DEVICE void publish_to_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- TMA

// 64 x 64 elements of a 16-bit type. A line of 128 bytes is the most that the swizzle spans, and the swizzle works on
// address bits, hence the alignment.
constexpr int BOX = 64;
struct alignas(1024) Box { uint16_t elements[BOX * BOX]; };

// A row-major matrix of a 16-bit type, to be read in boxes. `length` must be a multiple of 8.
inline CUtensorMap map_boxes(const void* matrix, int64_t lines, int64_t length) {
  static void* encode = nullptr;
  if (!encode) cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault, nullptr);
  const cuuint64_t sizes[] = {cuuint64_t(length), cuuint64_t(lines)}, line_bytes[] = {cuuint64_t(length) * 2};
  const cuuint32_t box[] = {BOX, BOX}, steps[] = {1, 1};
  CUtensorMap map = {};
  reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(matrix), sizes, line_bytes, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

// What lies beyond the matrix arrives as zeros, and counts towards the barrier's bytes all the same.
KFORGE_DEVICE void load_box(Box& to, const CUtensorMap& map, int line, int place, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(shared_address(&to)), "l"(&map), "r"(place), "r"(line), "r"(shared_address(&landed)) : "memory");
}

KFORGE_DEVICE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// ---- wgmma

template <int REGISTERS>
KFORGE_DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <int REGISTERS>
KFORGE_DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// A matrix descriptor: the address and two strides, each in units of 16 bytes, and the swizzle.
KFORGE_DEVICE uint64_t describe(uint32_t address, uint64_t leading_bytes, uint64_t stride_bytes, bool swizzled) {
  return (address & 0x3ffff) >> 4 | leading_bytes >> 4 << 16 | stride_bytes >> 4 << 32 | uint64_t(swizzled) << 62;
}

// Depths [k, k + 16) of boxes that follow each other along an operand's own axis. Either way round, groups of eight
// lines lie 1024 bytes apart; only an MN-major operand uses the leading stride, to reach its next box.
template <bool K_MAJOR>
KFORGE_DEVICE uint64_t describe_boxes(const Box* boxes, int k) {
  return describe(shared_address(boxes), K_MAJOR ? 16 : sizeof(Box), 1024, true) + (K_MAJOR ? k : k * BOX) * 2 / 16;
}

KFORGE_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
KFORGE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
KFORGE_DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The compiler does not know that wgmma writes its sums late. This keeps their readers behind the wait.
template <int COUNT>
KFORGE_DEVICE void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// An asm statement must spell out every register.
#define KFORGE_SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define KFORGE_SUMS_16(i) KFORGE_SUMS_4(i), KFORGE_SUMS_4(i + 4), KFORGE_SUMS_4(i + 8), KFORGE_SUMS_4(i + 12)
#define KFORGE_SUMS_32(i) KFORGE_SUMS_16(i), KFORGE_SUMS_16(i + 16)
#define KFORGE_TEN(t) \
  "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define KFORGE_30 KFORGE_TEN() KFORGE_TEN(1) KFORGE_TEN(2)
#define KFORGE_60 KFORGE_30 KFORGE_TEN(3) KFORGE_TEN(4) KFORGE_TEN(5)
#define KFORGE_120 KFORGE_60 KFORGE_TEN(6) KFORGE_TEN(7) KFORGE_TEN(8) KFORGE_TEN(9) KFORGE_TEN(10) KFORGE_TEN(11)
#define KFORGE_WGMMA_OF(TYPE, SHAPE, REGISTERS, KEEP, REST, ...)                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " KEEP ", 0; wgmma.mma_async.sync.aligned." SHAPE ".f32." TYPE "." \
               TYPE " {" REGISTERS "}, " REST "; }"                                                              \
               : __VA_ARGS__ : "r"(int(keep)), "l"(a), "l"(b), "n"(int(!LEFT_K)), "n"(int(!RIGHT_K)))
#define KFORGE_WGMMA(...)                                                       \
  if constexpr (std::is_same_v<T, __half>) KFORGE_WGMMA_OF("f16", __VA_ARGS__); \
  else KFORGE_WGMMA_OF("bf16", __VA_ARGS__)

// A warpgroup's 64 x 16 times 16 x N, added to `d` if `keep` and else written over it.
template <class T, int N, bool LEFT_K, bool RIGHT_K>
KFORGE_DEVICE void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool keep) {
  static_assert(N == 8 || N == 64 || N == 128 || N == 256);
  if constexpr (N == 8) {
    KFORGE_WGMMA("m64n8k16", "%0, %1, %2, %3", "%4", "%5, %6, p, 1, 1, %7, %8", KFORGE_SUMS_4(0));
  } else if constexpr (N == 64) {
    KFORGE_WGMMA("m64n64k16", KFORGE_30 "%30, %31", "%32", "%33, %34, p, 1, 1, %35, %36", KFORGE_SUMS_32(0));
  } else if constexpr (N == 128) {
    KFORGE_WGMMA("m64n128k16", KFORGE_60 "%60, %61, %62, %63", "%64", "%65, %66, p, 1, 1, %67, %68",
                 KFORGE_SUMS_32(0), KFORGE_SUMS_32(32));
  } else {
    KFORGE_WGMMA("m64n256k16", KFORGE_120 "%120, %121, %122, %123, %124, %125, %126, %127", "%128",
                 "%129, %130, p, 1, 1, %131, %132",
                 KFORGE_SUMS_32(0), KFORGE_SUMS_32(32), KFORGE_SUMS_32(64), KFORGE_SUMS_32(96));
  }
}

}  // namespace kforge
