// PTX wrappers for sm_90a: mbarriers, clusters, TMA and wgmma.
#pragma once

#include <cuda.h>

#include "kforge/arch/sm80.cuh"
#include "kforge/arch/wgmma.cuh"
#include "kforge/queue.cuh"

namespace kforge {

// True in one lane of a converged warp, always the same one. Unlike `lane == 0`, it tells the compiler that a single
// thread runs what follows, which spares a loop around each TMA or mbarrier instruction.
KFORGE_DEVICE bool elect_one() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// ---- mbarriers

struct Mbarrier {
  uint64_t state;

  KFORGE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  KFORGE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Arrives at the same barrier in another block of the cluster.
  KFORGE_DEVICE void arrive_remote(unsigned rank) {
    asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }"
                 ::"r"(shared_address(this)), "r"(rank) : "memory");
  }
  KFORGE_DEVICE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  KFORGE_DEVICE void expect_tx(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Arrives once all of this thread's earlier cp.async have completed.
  KFORGE_DEVICE void arrive_on_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Returns once the phase of this parity has completed. On a new barrier, wait(1) returns at once.
  KFORGE_DEVICE void wait(int parity) {
    for (uint32_t done = 0; !done;)
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done) : "r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// A producer's or consumer's position in a ring of stages.
template <int STAGES>
struct PipelineState {
  int stage = 0, parity = 0;
  KFORGE_DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  KFORGE_DEVICE void skip(unsigned steps) { parity ^= (stage + steps) / STAGES % 2, stage = (stage + steps) % STAGES; }
};

// TMA and wgmma run in the async proxy, and see ordinary writes to shared memory, an mbarrier's init included, only
// after this fence.
KFORGE_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Like __syncthreads, for specialized warps that reach it on different branches.
template <int THREADS>
KFORGE_DEVICE void named_barrier_sync() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// The barriers from 2 to 15. `threads` counts those that wait and those that only arrive.
KFORGE_DEVICE void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
KFORGE_DEVICE void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// ---- Clusters. In a launch without them, each block is a cluster of one.

KFORGE_DEVICE unsigned cluster_rank() {
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
KFORGE_DEVICE unsigned cluster_index() {
  unsigned index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}
KFORGE_DEVICE unsigned cluster_count() {
  unsigned count;
  asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
  return count;
}

// A split barrier for all threads of the cluster. It is relaxed: it releases no writes, and so waits for none.
KFORGE_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
KFORGE_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Other blocks may use this block's mbarriers after this fence and a cluster barrier.
KFORGE_DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// The address of the same variable in another block's shared memory.
KFORGE_DEVICE uint32_t map_shared_rank(const void* shared, unsigned rank) {
  uint32_t there;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(shared_address(shared)), "r"(rank));
  return there;
}

// Stores two floats to distributed shared memory. The mbarrier in the target block counts their bytes.
KFORGE_DEVICE void st_async(uint32_t to, float first, float second, uint32_t barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
               ::"r"(to), "f"(first), "f"(second), "r"(barrier) : "memory");
}

// ---- TMA

// Rows of 64 16-bit elements, with the 128-byte swizzle. No swizzle spans a longer row. It works on address bits, hence
// the alignment.
constexpr int BOX = 64;
template <int COUNT>
struct alignas(1024) SwizzledRows { uint16_t elements[COUNT * BOX]; };
using Box = SwizzledRows<BOX>;

// The swizzled byte offset in a box whose rows have LENGTH elements. A column of 16-byte chunks has no bank conflicts.
template <int LENGTH>
KFORGE_DEVICE uint32_t swizzle(uint32_t offset) {
  static_assert(LENGTH == 16 || LENGTH == 32 || LENGTH == 64, "TMA swizzles over 32, 64 or 128 bytes");
  return offset ^ (offset / 128 % (LENGTH / 8)) * 16;
}

// A tensor map of a 16-bit tensor. Axes go outermost first, as in NumPy, and the last is contiguous. `strides` are
// those of the others, in elements and multiples of 8. A box is at most 256 along each axis, and 16, 32 or 64 along the
// last. In shared memory it is dense and swizzled. TYPE may be FLOAT32, or TFLOAT32, which rounds floats as it loads
// them. Then half as many elements make a stride or a box's row.
template <int RANK, CUtensorMapDataType TYPE = CU_TENSOR_MAP_DATA_TYPE_UINT16>
KFORGE_HOST CUtensorMap make_tensor_map(const void* tensor, const int64_t (&sizes)[RANK],
                                        const int64_t (&strides)[RANK - 1], const int64_t (&box)[RANK]) {
  constexpr int BYTES = TYPE == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 4;
  static_assert(2 <= RANK && RANK <= 5, "a tensor map has 2 to 5 axes");
  static void* encode = nullptr;
  if (!encode) cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault, nullptr);
  cuuint64_t lengths[RANK], stride_bytes[RANK - 1];  // the driver wants the innermost axis first
  cuuint32_t box_lengths[RANK], steps[RANK];
  for (int i = 0; i < RANK; i++) lengths[i] = sizes[RANK - 1 - i], box_lengths[i] = box[RANK - 1 - i], steps[i] = 1;
  for (int i = 0; i < RANK - 1; i++) stride_bytes[i] = strides[RANK - 2 - i] * BYTES;
  const CUtensorMapSwizzle swizzle = box_lengths[0] * BYTES == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_lengths[0] * BYTES == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                    : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map = {};
  reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      &map, TYPE, RANK, const_cast<void*>(tensor), lengths, stride_bytes, box_lengths, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

// The same for a contiguous tensor.
template <int RANK>
KFORGE_HOST CUtensorMap make_tensor_map(const void* tensor, const int64_t (&sizes)[RANK], const int64_t (&box)[RANK]) {
  int64_t strides[RANK - 1], stride = 1;
  for (int i = RANK - 1; i > 0; i--) strides[i - 1] = stride *= sizes[i];
  return make_tensor_map(tensor, sizes, strides, box);
}

// The same for a row-major matrix, whose row stride is `pitch`.
KFORGE_HOST inline CUtensorMap make_tensor_map(const void* matrix, int64_t rows, int64_t columns, int64_t pitch,
                                               unsigned box_rows, unsigned box_columns) {
  return make_tensor_map(matrix, {rows, columns}, {pitch}, {box_rows, box_columns});
}

KFORGE_DEVICE void prefetch_tensor_map(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Out-of-bounds elements arrive as zeros, and still count toward the barrier's bytes. With a `multicast` mask, the box
// lands in each of those blocks of the cluster, and each block's own barrier counts it.
KFORGE_DEVICE void tma_load(void* to, const CUtensorMap& map, int row, int column, Mbarrier& full,
                            uint16_t multicast = 0) {
  if (multicast)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&full)), "h"(multicast)
                 : "memory");
  else
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&full)) : "memory");
}

// Out-of-bounds elements are dropped.
KFORGE_DEVICE void tma_store(const void* from, const CUtensorMap& map, int row, int column) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               ::"l"(&map), "r"(column), "r"(row), "r"(shared_address(from)) : "memory");
}

// The same, but it adds the box to what is there, by atomics. The map's type is FLOAT32.
KFORGE_DEVICE void tma_add(const void* from, const CUtensorMap& map, int row, int column) {
  asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];"
               ::"l"(&map), "r"(column), "r"(row), "r"(shared_address(from)) : "memory");
}

// Operands 0 to 4 are the coordinates, innermost first. An instruction names only as many as its map has axes.
#define KFORGE_AT(i) "r"(int(at[i < RANK ? RANK - 1 - i : 0]))
#define KFORGE_TMA_OF(AXES, COORDINATES, OPCODE, BEFORE, AFTER, ...) \
  if constexpr (RANK == AXES) \
    asm volatile(OPCODE "." #AXES "d." BEFORE "[%5, {" COORDINATES "}]" AFTER ";" \
                 ::KFORGE_AT(0), KFORGE_AT(1), KFORGE_AT(2), KFORGE_AT(3), KFORGE_AT(4), __VA_ARGS__ : "memory")
#define KFORGE_TMA(...) \
  static_assert(2 <= RANK && RANK <= 5, "a tensor map has 2 to 5 axes"); \
  KFORGE_TMA_OF(2, "%0, %1", __VA_ARGS__); \
  KFORGE_TMA_OF(3, "%0, %1, %2", __VA_ARGS__); \
  KFORGE_TMA_OF(4, "%0, %1, %2, %3", __VA_ARGS__); \
  KFORGE_TMA_OF(5, "%0, %1, %2, %3, %4", __VA_ARGS__)

// The same for any map. `at` is the box's first element, with a coordinate for each of the map's axes, in their order.
// Each axis has its own bounds, so a box at the end of one head does not reach into the next. Coordinates must fit 32
// bits: their type is wider only so that braces take `blockIdx.x` as well as an int.
template <int RANK>
KFORGE_DEVICE void tma_load(void* to, const CUtensorMap& map, const int64_t (&at)[RANK], Mbarrier& full,
                            uint16_t multicast = 0) {
  if (multicast) {
    KFORGE_TMA("cp.async.bulk.tensor", "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%6], ",
               ", [%7], %8", "l"(&map), "r"(shared_address(to)), "r"(shared_address(&full)), "h"(multicast));
  } else {
    KFORGE_TMA("cp.async.bulk.tensor", "shared::cluster.global.mbarrier::complete_tx::bytes [%6], ", ", [%7]",
               "l"(&map), "r"(shared_address(to)), "r"(shared_address(&full)));
  }
}
template <int RANK>
KFORGE_DEVICE void tma_store(const void* from, const CUtensorMap& map, const int64_t (&at)[RANK]) {
  KFORGE_TMA("cp.async.bulk.tensor", "global.shared::cta.bulk_group ", ", [%6]", "l"(&map), "r"(shared_address(from)));
}

// Brings a box into L2, for a later load.
template <int RANK>
KFORGE_DEVICE void tma_prefetch(const CUtensorMap& map, const int64_t (&at)[RANK]) {
  KFORGE_TMA("cp.async.bulk.prefetch.tensor", "L2.global ", "", "l"(&map));
}

// Copies contiguous bytes, with no tensor map. Their number and both addresses are multiples of 16.
KFORGE_DEVICE void bulk_load(void* to, const void* from, int bytes, Mbarrier& full) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&full)) : "memory");
}

// Adds contiguous floats to those in global memory, by atomics. It counts as a store.
KFORGE_DEVICE void bulk_add(float* to, const void* from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}

KFORGE_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's last PENDING groups of stores have finished reading shared memory.
template <int PENDING>
KFORGE_DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

KFORGE_DEVICE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// ---- wgmma

// Every warp of a warpgroup must call these alike. REGISTERS is a multiple of 8, from 24 to 256.
template <int REGISTERS>
KFORGE_DEVICE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <int REGISTERS>
KFORGE_DEVICE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// A shared-memory matrix descriptor: the address and two strides, each in units of 16 bytes, and the swizzle mode.
KFORGE_DEVICE uint64_t make_descriptor(uint32_t address, uint64_t leading_bytes, uint64_t stride_bytes, bool swizzled) {
  return (address & 0x3ffff) >> 4 | leading_bytes >> 4 << 16 | stride_bytes >> 4 << 32 | uint64_t(swizzled) << 62;
}

// Describes K elements [k, k + 16) of boxes that are consecutive along M or N. In both layouts, groups of eight rows
// lie 1024 bytes apart. Only an MN-major operand uses the leading stride, to reach its next box of ROWS rows.
template <bool K_MAJOR, int ROWS = BOX>
KFORGE_DEVICE uint64_t box_descriptor(const void* boxes, int k) {
  return make_descriptor(shared_address(boxes), K_MAJOR ? 16 : sizeof(SwizzledRows<ROWS>), 1024, true) +
         (K_MAJOR ? k : k * BOX) * 2 / 16;
}

// The same, for boxes that lie `bytes` further on. The address field cannot carry, so a 32-bit add is enough.
template <bool K_MAJOR>
KFORGE_DEVICE uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes, int k) {
  return descriptor >> 32 << 32 | (uint32_t(descriptor) + bytes / 16 + (K_MAJOR ? k : k * BOX) * 2 / 16);
}

KFORGE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
KFORGE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
KFORGE_DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The compiler does not know that wgmma writes its accumulators asynchronously. This keeps their reads after the wait.
template <int COUNT>
KFORGE_DEVICE void fence_registers(float (&acc)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(acc[i])::"memory");
}

// The ptxas of CUDA 13.0 may treat wgmma's register operands as dead after their last use in a loop body, and overwrite
// them before the next iteration. This use, placed after the loop, keeps them live. It never stores, as no grid is
// empty.
KFORGE_DEVICE void keep_live(const uint32_t (&a)[4]) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0; @p st.volatile.shared.v4.b32 [%0], {%1, %2, %3, %4}; }"
               ::"r"(gridDim.x), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}

}  // namespace kforge
