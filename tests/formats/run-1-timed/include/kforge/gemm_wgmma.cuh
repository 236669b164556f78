// A persistent, warp-specialised GEMM for Hopper. One thread keeps TMA filling a ring of stages, straight on into the
// next tile; each consumer warpgroup multiplies 64 rows with wgmma and then runs the epilogue. With LEFT_SUMS it also
// sums the left operand over the depth.
//
// It takes one batch, sizes under 2^31, and operands and a result whose rows are multiples of 8 long.
#pragma once

#include "hopper.cuh"
#include "product.cuh"

namespace kforge {

// Given to an epilogue's `load` in place of a span, it asks L2 for the data and loads nothing.
struct Prefetch : Span {
  template <class T>
  KFORGE_DEVICE Packed<T> load(const T* row_start, int64_t stride = 1) const {
    prefetch_to_l2(row_start + column * stride);
    return {};
  }
};

template <class Operands, int BM, int BN, int STAGES, bool LEFT_SUMS = false>
struct WgmmaGemm {
  using T = typename Operands::Left;
  using WarpDrain = Drain<16, BN>;
  static constexpr int BK = BOX, CONSUMERS = BM / 64 * 128;
  static_assert(std::is_same_v<T, typename Operands::Right> && sizeof(T) == 2, "tensor cores take one 16-bit type");
  static_assert((BM == 64 || BM == 128) && BN % BOX == 0 && STAGES >= 2);

  struct Stage { Box left[BM / BOX], right[BN / BOX]; };
  struct Shared {
    Stage stages[STAGES];
    float patches[CONSUMERS / 32][WarpDrain::PATCH_FLOATS];
    uint32_t ones[64];  // a 16 x 8 right operand
    Barrier full[STAGES], empty[STAGES];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared) + alignof(Shared);

  // The largest tile needs the producer's registers, and they change hands only between whole warpgroups.
  static constexpr bool TRADES_REGISTERS = BM == 128 && BN == 256;
  static constexpr int THREADS = CONSUMERS + (TRADES_REGISTERS ? 128 : 32);
  static constexpr int BLOCKS = BM * BN <= 64 * 128 && SHARED_BYTES <= 113 * 1024 ? 2 : 1;

  struct Arguments {
    CUtensorMap left, right;
    Product job;
  };

  template <class Kernel, class Context>
  static Product launch(Queue& queue, Kernel kernel, const Context& context, const T* left, const T* right,
                        const Extent& extent, int splits) {
    const Product job = Product::divide<BM, BN, BK, LEFT_SUMS>(queue, extent, splits);
    if (!queue.live()) return job;
    int device = 0, multiprocessors = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
    const Arguments arguments = {
        Operands::LEFT_K ? map_boxes(left, job.rows, job.depth) : map_boxes(left, job.depth, job.rows),
        Operands::RIGHT_K ? map_boxes(right, job.columns, job.depth) : map_boxes(right, job.depth, job.columns), job};
    const int64_t blocks = least<int64_t>(job.tiles(), multiprocessors * BLOCKS);
    queue.launch(kernel, blocks, THREADS, SHARED_BYTES, context, arguments);
    return job;
  }

  template <class Epilogue>
  static KFORGE_DEVICE void run(const Arguments& arguments, const Epilogue& epilogue) {
    extern __shared__ unsigned char wgmma_shared[];
    Shared& shared = *reinterpret_cast<Shared*>(wgmma_shared + -shared_address(wgmma_shared) % alignof(Shared));

    if (threadIdx.x < STAGES) {
      shared.full[threadIdx.x].init(1);
      shared.empty[threadIdx.x].init(CONSUMERS / 32);
    }
    if (LEFT_SUMS && threadIdx.x < 64) shared.ones[threadIdx.x] = TWO_ONES<T>;
    publish_to_async();
    __syncthreads();

    // The shuffle tells the compiler that a warp agrees on its number, so descriptors stay in uniform registers.
    const int warp = __shfl_sync(0xffffffffu, threadIdx.x / 32, 0);
    if (warp >= CONSUMERS / 32) {
      if constexpr (TRADES_REGISTERS) give_up_registers<40>();
      if (threadIdx.x == CONSUMERS) produce(arguments, shared);
    } else {
      if constexpr (TRADES_REGISTERS) claim_registers<232>();
      consume(arguments.job, shared, warp, epilogue);
    }
  }

 private:
  template <bool K_MAJOR, int COUNT>
  static KFORGE_DEVICE void load(Box (&boxes)[COUNT], const CUtensorMap& map, int own, int k, Barrier& landed) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      load_box(boxes[i], map, K_MAJOR ? own + i * BOX : k, K_MAJOR ? k : own + i * BOX, landed);
  }

  static KFORGE_DEVICE void produce(const Arguments& arguments, Shared& shared) {
    Cursor<STAGES> ring;
    for (unsigned index = blockIdx.x; index < arguments.job.tiles(); index += gridDim.x) {
      const Tile tile = arguments.job.template tile<BM, BN>(index);
#pragma unroll 1
      for (int step = tile.first; step < tile.last; step++, ring.advance()) {
        Stage& stage = shared.stages[ring.stage];
        Barrier& full = shared.full[ring.stage];
        shared.empty[ring.stage].wait(ring.parity ^ 1);
        full.arrive_and_expect(sizeof(Stage));
        load<Operands::LEFT_K>(stage.left, arguments.left, int(tile.row), step * BK, full);
        load<Operands::RIGHT_K>(stage.right, arguments.right, int(tile.column), step * BK, full);
      }
    }
  }

  template <class Epilogue>
  static KFORGE_DEVICE void consume(const Product& job, Shared& shared, int warp, const Epilogue& epilogue) {
    const int lane = threadIdx.x % 32;
    const uint64_t ones = describe(shared_address(shared.ones), 128, 128, false);
    Cursor<STAGES> ring;
    float sums[BN / 2] = {};
    for (unsigned index = blockIdx.x; index < job.tiles(); index += gridDim.x) {
      const Tile tile = job.template tile<BM, BN>(index);

      // The tensor cores idle during the epilogue, so it should not wait for DRAM as well
#pragma unroll 1
      for (int column = lane % 2 * 32; column < BN && job.splits == 1; column += 64) {
        const Span at = job.span(tile, warp * 16 + lane / 2, column);
        if (at.count) epilogue.load(Prefetch{at});
      }

      // One step's wgmmas stay in flight while the next are issued, so a stage is released one step late
      float left_sums[4] = {};
      int previous = 0;
#pragma unroll 1
      for (int step = tile.first; step < tile.last; step++, previous = ring.stage, ring.advance()) {
        const Box* left = shared.stages[ring.stage].left + warp / 4;
        const Box* right = shared.stages[ring.stage].right;
        shared.full[ring.stage].wait(ring.parity);
        if (LEFT_SUMS && step >= tile.sum_first && step < tile.sum_last) {
          wgmma_begin();
#pragma unroll
          for (int k = 0; k < BK; k += 16)
            wgmma<T, 8, Operands::LEFT_K, true>(left_sums, describe_boxes<Operands::LEFT_K>(left, k), ones, true);
          wgmma_commit();
        }
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < BK; k += 16)
          wgmma<T, BN, Operands::LEFT_K, Operands::RIGHT_K>(sums, describe_boxes<Operands::LEFT_K>(left, k),
                                                            describe_boxes<Operands::RIGHT_K>(right, k),
                                                            k > 0 || step > tile.first);
        wgmma_commit();
        wgmma_wait<1>();
        if (step > tile.first && lane == 0) shared.empty[previous].arrive();
      }
      wgmma_wait<0>();
      if (lane == 0) shared.empty[previous].arrive();

      pin(sums);
      if constexpr (LEFT_SUMS) {
        pin(left_sums);
        job.store_left_sums(tile, warp * 16, left_sums);
      }
      WarpDrain::template run<true>(sums, shared.patches[warp], job, tile, warp * 16, 0, epilogue);
    }
  }
};

}  // namespace kforge
