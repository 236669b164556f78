// WgmmaGemm's simplest epilogue schedule: each warp stores its results straight to global memory. It takes any
// epilogue, and split-K. The tensor cores idle meanwhile, so it suits a long K.
//
// An epilogue schedule has a member template ForTile<BM, BN>. Each consumer thread holds one, which has
//
//   PERSISTENT, SPLIT_K                     whether a block goes on to other tiles; whether K may be split
//   REUSED_STAGE_BYTES                      how much of the mainloop's stages it overwrites
//   Arguments, Shared                       its share of the kernel's parameter and of shared memory
//   static arguments(queue, job, staging)   on the host
//   static init(arguments, shared, job)     in one thread, before the block's first barrier
//   before_step(step, job, tile, epilogue)  before each step of the mainloop
//   run(acc, job, tile, epilogue, stages)   with BN / 2 accumulators, or BN in a dual GEMM
//   static producer_tail(job)               in the producer's threads, after their last load
//   consumer_tail()                         after the last tile
//
// For `PingPong` it also has these, which are given a tile's second half:
//
//   prefetch(job, tile, epilogue)           late in the mainloop
//   load_source(tile)                       before its `run`
#pragma once

#include "kforge/arch/sm90.cuh"
#include "kforge/gemm/warp_epilogue.cuh"
#include "kforge/memory/unaligned_store.cuh"

namespace kforge {

// Passed to an epilogue's `load` in place of a Span: it prefetches to L2 and loads nothing.
template <bool SOURCE_TOO>
struct PrefetchSpan : Span {
  template <class T>
  KFORGE_DEVICE Packed<T> load(const T* row_start, int64_t stride = 1) const {
    prefetch_to_l2(row_start + column * stride);
    return {};
  }
  template <class T>
  KFORGE_DEVICE Packed<T> load_source(const T* row_start) const { return SOURCE_TOO ? load(row_start) : Packed<T>{}; }
};

// The step at which to prefetch the epilogue's inputs. The tensor cores idle during an epilogue, so it should not wait
// for DRAM as well.
KFORGE_DEVICE int prefetch_step(const Tile& tile) { return greatest(tile.first, tile.last - 8); }

template <int BN, bool SOURCE_TOO, class Epilogue>
KFORGE_DEVICE void prefetch_inputs(const Product& job, const Tile& tile, int warp, const Epilogue& epilogue) {
#pragma unroll 1
  for (int column = threadIdx.x % 2 * 32; column < BN && job.splits == 1; column += 64) {
    const Span at = job.span(tile, warp * 16 + threadIdx.x % 32 / 2, column);
    if (at.count) epilogue.load(PrefetchSpan<SOURCE_TOO>{at});
  }
  __syncwarp();
}

// With ALIGNED, the result's rows are a multiple of 8 long. BN is 16, 32 or a multiple of 64.
template <bool ALIGNED = true>
struct Direct {
  template <int BM, int BN>
  struct ForTile {
    using Output = WarpEpilogue<16, BN>;
    static constexpr bool PERSISTENT = true, SPLIT_K = true;
    static constexpr int REUSED_STAGE_BYTES = 0;
    struct Arguments {};
    struct Shared { alignas(16) float scratch[BM / 16][Output::SCRATCH_FLOATS]; };

    static Arguments arguments(Queue&, Product&, const Staging&) { return {}; }
    static KFORGE_DEVICE void init(const Arguments&, Shared&, const Product&) {}
    static KFORGE_DEVICE void producer_tail(const Product&) {}

    template <class Epilogue>
    KFORGE_DEVICE void before_step(int step, const Product& job, const Tile& tile, const Epilogue& epilogue) {
      if (step == prefetch_step(tile)) prefetch_inputs<BN, true>(job, tile, warp, epilogue);
    }

    template <class Epilogue, int COUNT>
    KFORGE_DEVICE void run(const float (&acc)[COUNT], const Product& job, const Tile& tile,
                           const Epilogue& epilogue, void*) {
      float* scratch = shared.scratch[warp];
      if constexpr (ALIGNED) Output::template run<true>(acc, scratch, job, tile, warp * 16, 0, epilogue);
      else Output::template run<false>(acc, scratch, job, tile, warp * 16, 0, UnalignedEpilogue<Epilogue>{epilogue});
    }

    KFORGE_DEVICE void consumer_tail() {}

    const Arguments& args;
    Shared& shared;
    const int warp;
  };
};

}  // namespace kforge
