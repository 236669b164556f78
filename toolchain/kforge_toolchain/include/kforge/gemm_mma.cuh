// A multistage tensor core GEMM for 16-bit types, at any size and alignment: cp.async, ldmatrix and mma.sync. It takes
// `Paired` and `Added` operands. With LEFT_SUMS it also sums the left operand over K.
//
// Tensor cores accumulate with truncation toward zero, so a sum of millions of terms shrinks by percents. With ROUNDED
// they only multiply, and FADDs, which round to nearest, accumulate.
//
// sm_75 takes only float16. It has no cp.async, so two stages are enough, and other blocks hide the latency.
#pragma once

#include "kforge/gemm/multistage.cuh"
#include "kforge/gemm/warp_epilogue.cuh"

namespace kforge {

template <class Operands, int BM, int BN, int BK, int STAGES, bool LEFT_SUMS = false, bool ROUNDED = false>
struct MmaGemm {
  using T = typename Operands::Left;
  using Arguments = PointerArguments<Operands>;
  using Job = typename Operands::Job;
  static constexpr int SIDES = Operands::SIDES, WIDTH = BN / SIDES;  // an output tile's columns
  static constexpr int WARPS_N = BM == 16 ? 4 : WIDTH <= Operands::WARP_COLUMNS ? 1 : 2, WARPS_M = 4 / WARPS_N;
  static constexpr int THREADS = 128;
  static constexpr int WM = BM / WARPS_M, WN = WIDTH / WARPS_N, AREA = SIDES * WM * WN;
  static constexpr int BLOCKS = AREA > 2048 ? 2 : AREA > 1024 || ROUNDED ? 3 : 4;  // as registers allow
  static_assert(std::is_same_v<T, typename Operands::Right> && sizeof(T) == 2, "tensor cores take one 16-bit type");
  static_assert(WM % 16 == 0 && WN % 16 == 0 && BK % 16 == 0, "a warp works in fragments of 16 x 16");
  static_assert(STAGES >= 2, "one stage loads while another is read");

  struct Stage {
    OperandTile<T, BM, BK, Operands::LEFT_K, THREADS> left;
    RightTiles<Operands, BN, BK, THREADS> right;
  };
  using Output = WarpEpilogue<WM, WN>;
  static constexpr int RING_BYTES = STAGES * sizeof(Stage), SCRATCH_BYTES = 4 * Output::SCRATCH_FLOATS * sizeof(float);

  template <class Kernel, class Context>
  static Job launch(Queue& queue, Kernel kernel, const Context& context, LeftOperand<Operands> left,
                    RightOperand<Operands> right, const Extent& extent, Division division, const Staging& = {}) {
    if (SIDES == 2) division.splits = 1;
    Job job;
    unsigned blocks;
    if constexpr (Operands::STREAM_K) {
      job = Job::template divide<BM, BN, BK>(queue, extent, division, Operands::STREAM_K);
      blocks = job.whole + job.shares;
    } else {
      job = Product::divide<BM, WIDTH, BK, LEFT_SUMS>(queue, pad_k_to_steps<BK>(extent, left), division);
      blocks = job.tiles();
    }
    queue.launch(kernel, blocks, THREADS, greatest(RING_BYTES, SCRATCH_BYTES), context, Arguments{left, right, job});
    return job;
  }

  template <class Epilogue>
  static KFORGE_DEVICE void run(const Arguments& arguments, const Epilogue& epilogue) {
    if constexpr (Operands::STREAM_K) {  // a whole tile, or a share's one or two pieces
      unsigned unit = blockIdx.x;
#pragma unroll 1
      do run_unit(arguments, unit, epilogue);
      while (unit >= arguments.job.whole && arguments.job.has(unit += arguments.job.grid));
    } else {
      run_unit(arguments, blockIdx.x, epilogue);
    }
  }

 private:
  template <class Epilogue>
  static KFORGE_DEVICE void run_unit(const Arguments& arguments, unsigned unit, const Epilogue& epilogue) {
    extern __shared__ __align__(128) unsigned char mma_shared[];
    const Job& job = arguments.job;
    const Tile tile = job.template tile<BM, WIDTH>(unit);
    const int warp = threadIdx.x / 32, row = warp / WARPS_N * WM, column = warp % WARPS_N * WN;

    // Mainloop
    float acc[AREA / 32] = {}, left_sums[WM / 16][4] = {};
    mainloop<BK, STAGES>(reinterpret_cast<Stage*>(mma_shared), arguments, tile, [&](Stage& stage, int step) {
      const bool sums_left = LEFT_SUMS && column == 0 && step >= tile.sum_first && step < tile.sum_last;
#pragma unroll
      for (int k = 0; k < BK; k += 16) {
        uint32_t a[WM / 16][4], b[SIDES * WN / 16][4];
#pragma unroll
        for (int m = 0; m < WM / 16; m++) stage.left.template read<true>(a[m], row + m * 16, k);
#pragma unroll
        for (int n = 0; n < SIDES * WN / 16; n++)
          side_of(stage.right, n * 16 / WN).template read<false>(b[n], column + n * 16 % WN, k);
#pragma unroll
        for (int m = 0; m < WM / 16; m++) {
#pragma unroll
          for (int n = 0; n < SIDES * WN / 8; n++) {
            float* to = acc + n * 8 / WN * Output::ACC + (m * WN / 8 + n % (WN / 8)) * 4;
            [[maybe_unused]] float term[4] = {};
            mma<T>(ROUNDED ? term : to, a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
            if constexpr (ROUNDED) to[0] += term[0], to[1] += term[1], to[2] += term[2], to[3] += term[3];
          }
        }
        if (sums_left) {
#pragma unroll
          for (int m = 0; m < WM / 16; m++) mma<T>(left_sums[m], a[m], TWO_ONES<T>, TWO_ONES<T>);
        }
      }
    });

    if constexpr (Operands::STREAM_K)
      if (tile.split >= 0) return job.template store_piece<BM, BN, WM, WN>(acc, tile, row, column);

    // Epilogue. Its scratch reuses the stages' memory
    if (LEFT_SUMS && column == 0) {
#pragma unroll
      for (int m = 0; m < WM / 16; m++) job.store_left_sums(tile, row + m * 16, left_sums[m]);
    }
    float* scratch = reinterpret_cast<float*>(mma_shared) + warp * Output::SCRATCH_FLOATS;
    Output::template run<false>(acc, scratch, job, tile, row, column, epilogue);
  }
};

}  // namespace kforge
