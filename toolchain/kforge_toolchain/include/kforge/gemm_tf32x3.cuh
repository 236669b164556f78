// A 3xTF32 GEMM: float32 accuracy on the tensor cores of sm_80 and later, at any size and alignment. It takes `Added`
// operands. With LEFT_SUMS it also sums the left operand over K.
//
// Each element is split into hi, its nearest TF32 number, and the remainder, lo. A term is lo * hi + hi * lo + hi * hi.
// What that omits is about one float32 rounding of the term.
//
// gemm/tf32_fallback.cuh handles infinities. Below 2^-114 an element's lo is subnormal, and its error is up to 2^-136.
//
// Tf32Gemm takes only hi * hi, which has TF32's accuracy. Unless ROUNDED, it also accumulates in the tensor cores, and
// a sum then shrinks by up to 2^-26 for each term.
#pragma once

#include "kforge/gemm/multistage.cuh"
#include "kforge/gemm/tf32_fallback.cuh"
#include "kforge/gemm/warp_epilogue.cuh"

namespace kforge {

// From an MN-major tile, a lane loads WIDTH adjacent floats at once and uses them in WIDTH different slots of eight
// rows or columns. This gives the row or column that ends up at `index` of a slot.
template <int WIDTH>
KFORGE_DEVICE unsigned permuted(unsigned slot, unsigned index) {
  return slot / WIDTH * 8 * WIDTH + index * WIDTH + slot % WIDTH;
}

// Reads TILES fragments of 16 along M or N by 8 along K, in mma.sync's layout.
template <bool LEFT, int WIDTH, int TILES, int TILE_MN, int BK, bool K_MAJOR, int THREADS>
KFORGE_DEVICE void read_floats(uint32_t (&to)[TILES][4], OperandTile<float, TILE_MN, BK, K_MAJOR, THREADS>& smem,
                               unsigned mn, unsigned k) {
  if constexpr (K_MAJOR) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) smem.template read<LEFT>(to[tile], mn + tile * 16, k);
  } else {
    struct alignas(4 * WIDTH) Adjacent { float values[WIDTH]; };
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
      for (int first = 0; first < 2 * TILES; first += WIDTH) {
        // Rows four apart have the same swizzle, so their addresses differ by a constant
        const float* top = smem.at(threadIdx.x % 4, mn + permuted<WIDTH>(first, threadIdx.x % 32 / 4));
        const Adjacent loaded = *reinterpret_cast<const Adjacent*>(top + (k + half * 4) * TILE_MN);
#pragma unroll
        for (int slot = first; slot < first + WIDTH; slot++)
          to[slot / 2][LEFT ? half * 2 + slot % 2 : slot % 2 * 2 + half] = __float_as_uint(loaded.values[slot - first]);
      }
    }
  }
}

// Tensor cores ignore the low 13 bits, so lo needs no rounding.
KFORGE_DEVICE void split_tf32(uint32_t bits, uint32_t& hi, uint32_t& lo) {
  hi = (bits + 0x1000) & 0xffffe000;  // cheaper than cvt.rna
  lo = __float_as_uint(__uint_as_float(bits) - __uint_as_float(hi));
}

// Fragments for 16 of K, split into hi and lo.
template <bool LEFT, int WIDTH, int TILES>
struct HiLo {
  uint32_t hi[2][TILES][4], lo[2][TILES][4];

  template <class Smem>
  KFORGE_DEVICE HiLo(Smem& smem, unsigned mn, unsigned k) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      uint32_t raw[TILES][4];
      read_floats<LEFT, WIDTH>(raw, smem, mn, k + half * 8);
#pragma unroll
      for (int i = 0; i < TILES * 4; i++)
        split_tf32(raw[i / 4][i % 4], hi[half][i / 4][i % 4], lo[half][i / 4][i % 4]);
    }
  }
};

// Fragments for 8 of K, each the nearest TF32 number. Unlike split_tf32, cvt keeps every NaN.
template <bool LEFT, int WIDTH, int TILES, class Smem>
KFORGE_DEVICE void read_tf32(uint32_t (&to)[TILES][4], Smem& smem, unsigned mn, unsigned k) {
  read_floats<LEFT, WIDTH>(to, smem, mn, k);
#pragma unroll
  for (int i = 0; i < TILES * 4; i++)
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(to[i / 4][i % 4]) : "f"(__uint_as_float(to[i / 4][i % 4])));
}

template <class Operands, int BM, int BN, int BK, int STAGES, bool LEFT_SUMS = false, bool ROUNDED = true,
          bool HI_ONLY = false>
struct Tf32x3Gemm {
  using Arguments = PointerArguments<Operands>;
  static constexpr int WARPS = BM * BN > 8192 ? 8 : 4, THREADS = 32 * WARPS;
  static constexpr int WARPS_N = BM == 16 ? 4 : BN <= 32 ? 1 : BN / 32, WARPS_M = WARPS / WARPS_N;
  static constexpr int WM = BM / WARPS_M, WN = BN / WARPS_N;
  // Blocks per SM, as registers allow. Vectorized loads, LEFT_SUMS and wide tiles each take more of them.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
  static constexpr int LEAN = 0;  // ptxas needs more there, and shared memory would not hold the extra block
#else
  static constexpr int LEAN = Operands::LEFT_K && !LEFT_SUMS && BN <= 64;
#endif
  static constexpr int BLOCKS = WARPS == 8 ? 1 : WM * WN > 1024 ? 2 + LEAN : WM * WN > 512 ? 3 + LEAN : 4;
  static_assert(std::is_same_v<typename Operands::Left, float> && std::is_same_v<typename Operands::Right, float>);
  static_assert((WM == 16 || WM % 32 == 0) && (WN == 16 || WN == 32), "the warps must tile BM x BN");
  static_assert(ROUNDED || HI_ONLY, "float32's accuracy needs sums that round to nearest");
  static_assert(BK % 16 == 0 && STAGES >= 2, "K goes 16 at a time, and one stage loads while another is read");

  // A warp takes its rows SUB_M at a time. Vectorized loads permute the accumulators, and undoing that costs a pass. It
  // pays only if the left operand, with up to two thirds of the loads, gains from them.
  static constexpr int SUB_M = WM < 32 ? WM : 32;
  static constexpr int LEFT_WIDTH = Operands::LEFT_K ? 1 : SUB_M / 8;
  static constexpr int RIGHT_WIDTH = Operands::LEFT_K || Operands::RIGHT_K ? 1 : WN / 8;

  struct Stage {
    OperandTile<float, BM, BK, Operands::LEFT_K, THREADS> left;
    OperandTile<float, BN, BK, Operands::RIGHT_K, THREADS> right;
  };
  using Accumulators = float[WM * WN / 32];
  using Output = WarpEpilogue<WM, WN>;
  static constexpr int SCRATCH_FLOATS = Output::SCRATCH_FLOATS > SUB_M * WN ? Output::SCRATCH_FLOATS : SUB_M * WN;
  static constexpr int RING_BYTES = STAGES * sizeof(Stage), SCRATCH_BYTES = WARPS * SCRATCH_FLOATS * sizeof(float);

  template <class Kernel, class Context>
  static Product launch(Queue& queue, Kernel kernel, const Context& context, LeftOperand<Operands> left,
                        RightOperand<Operands> right, const Extent& extent, const Division& division,
                        const Staging& = {}) {
    const Product job = Product::divide<BM, BN, BK, LEFT_SUMS>(queue, pad_k_to_steps<BK>(extent, left), division);
    queue.launch(kernel, job.tiles(), THREADS, greatest(RING_BYTES, SCRATCH_BYTES), context,
                 Arguments{left, right, job});
    return job;
  }

  template <class Epilogue>
  static KFORGE_DEVICE void run(const Arguments& arguments, const Epilogue& epilogue) {
    extern __shared__ __align__(128) unsigned char tf32x3_shared[];
    const Product& job = arguments.job;
    const Tile tile = job.template tile<BM, BN>(blockIdx.x);
    const int warp = threadIdx.x / 32, row = warp / WARPS_N * WM, column = warp % WARPS_N * WN;
    const bool outside = tile.row + row >= job.rows || tile.column + column >= job.columns;  // it only helps to load

    // Mainloop
    Accumulators acc = {};
    float left_sums[WM / 16][2] = {};
    mainloop<BK, STAGES>(reinterpret_cast<Stage*>(tf32x3_shared), arguments, tile, [&](Stage& stage, int step) {
      if (outside) return;
      if constexpr (HI_ONLY) {
#pragma unroll
        for (int k = 0; k < BK; k += 8) multiply_hi(acc, stage, row, column, k);
      } else {
#pragma unroll 1  // unrolled, ptxas loads and splits so far ahead that it spills
        for (int k = 0; k < BK; k += 16) multiply(acc, stage, row, column, k);
      }
      if (LEFT_SUMS && column == 0 && step >= tile.sum_first && step < tile.sum_last) add_left(left_sums, stage, row);
    });
    if (outside) return;

    // Epilogue. Its scratch reuses the stages' memory
    if (LEFT_SUMS && column == 0) store_left(left_sums, job, tile, row);
    float* scratch = reinterpret_cast<float*>(tf32x3_shared) + warp * SCRATCH_FLOATS;
    if constexpr (LEFT_WIDTH > 1) restore_order(acc, scratch);
    if constexpr (!HI_ONLY) {
      recompute_nans<WM * WN / 32>(acc, [&](int i) {
        const unsigned down = row + i / (WN / 2) * 16 + i / 2 % 2 * 8 + threadIdx.x % 32 / 4;
        const unsigned across = column + i % (WN / 2) / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        return dot_with_fmas<BK>(arguments, tile, tile.row + down, tile.column + across);
      });
    }
    __syncwarp();
    Output::template run<false>(acc, scratch, job, tile, row, column, epilogue);
  }

 private:
  // Tensor cores accumulate with truncation toward zero, so their error is biased and grows with the sum. Hence they
  // sum only 16 of K, from zero and with the small terms first. FADDs, which round to nearest, keep the running sums.
  static KFORGE_DEVICE void multiply(Accumulators& acc, Stage& stage, int row, int column, int k) {
    const HiLo<false, RIGHT_WIDTH, WN / 16> b(stage.right, column, k);
#pragma unroll
    for (int sub_m = 0; sub_m < WM; sub_m += SUB_M) {
      const HiLo<true, LEFT_WIDTH, SUB_M / 16> a(stage.left, row + sub_m, k);
#pragma unroll
      for (int m = 0; m < SUB_M / 16; m++) {
        float partial[WN / 2] = {};
        const auto add = [&](const auto& lefts, const auto& rights) {
#pragma unroll
          for (int half = 0; half < 2; half++) {
#pragma unroll
            for (int n = 0; n < WN / 8; n++) {
              const uint32_t* right = rights[half][n / 2] + n % 2 * 2;
              mma_tf32(partial + n * 4, lefts[half][m], right[0], right[1]);
            }
          }
        };
        add(a.lo, b.hi);
        add(a.hi, b.lo);
        add(a.hi, b.hi);
#pragma unroll
        for (int i = 0; i < WN / 2; i++) acc[(sub_m / 16 + m) * WN / 2 + i] += partial[i];
      }
    }
  }

  static KFORGE_DEVICE void multiply_hi(Accumulators& acc, Stage& stage, int row, int column, int k) {
    uint32_t b[WN / 16][4];
    read_tf32<false, RIGHT_WIDTH>(b, stage.right, column, k);
#pragma unroll
    for (int sub_m = 0; sub_m < WM; sub_m += SUB_M) {
      uint32_t a[SUB_M / 16][4];
      read_tf32<true, LEFT_WIDTH>(a, stage.left, row + sub_m, k);
#pragma unroll
      for (int m = 0; m < SUB_M / 16; m++) {
#pragma unroll
        for (int n = 0; n < WN / 8; n++) {
          float* to = acc + (sub_m / 16 + m) * WN / 2 + n * 4;
          [[maybe_unused]] float term[4] = {};
          mma_tf32(ROUNDED ? term : to, a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
          if constexpr (ROUNDED) to[0] += term[0], to[1] += term[1], to[2] += term[2], to[3] += term[3];
        }
      }
    }
  }

  // Few steps sum the left operand, so those read it again, and `multiply` stays free of branches.
  static KFORGE_DEVICE void add_left(float (&left_sums)[WM / 16][2], Stage& stage, int row) {
#pragma unroll 1
    for (int k = 0; k < BK; k += 8) {
      uint32_t a[WM / 16][4];
      read_floats<true, 1>(a, stage.left, row, k);
#pragma unroll
      for (int i = 0; i < WM / 8; i++)
        left_sums[i / 2][i % 2] += __uint_as_float(a[i / 2][i % 2]) + __uint_as_float(a[i / 2][i % 2 + 2]);
    }
  }

  // Four lanes hold each row's K elements.
  static KFORGE_DEVICE void store_left(const float (&left_sums)[WM / 16][2], const Product& job, const Tile& tile,
                                       int row) {
    const auto of_four = [](float sum) {
      sum += __shfl_xor_sync(~0u, sum, 1);
      return sum + __shfl_xor_sync(~0u, sum, 2);
    };
#pragma unroll
    for (int m = 0; m < WM / 16; m++) {
      const float upper = of_four(left_sums[m][0]), lower = of_four(left_sums[m][1]);
      const float accumulator[4] = {upper, upper, lower, lower};
      job.store_left_sums(tile, row + m * 16, accumulator);
    }
  }

  // Undoes `permuted` on the accumulators, through shared memory, for WarpEpilogue.
  static KFORGE_DEVICE void restore_order(Accumulators& acc, float* scratch) {
    const unsigned down = threadIdx.x % 32 / 4, across = threadIdx.x % 4 * 2;
    // Chunks of four floats are swizzled, for rows that are written LEFT_WIDTH apart and read consecutively
    const auto at = [&](unsigned row, unsigned column) {
      const unsigned swizzle = (row ^ row / 4) % 4 * 2 + row / LEFT_WIDTH % 2;
      return scratch + row * WN + (column / 4 ^ swizzle % (WN / 4)) * 4 + column % 4;
    };
    constexpr int RUN = RIGHT_WIDTH == 1 ? 2 : 4;  // a lane's adjacent columns, as many as one store takes
    struct alignas(4 * RUN) Run { float values[RUN]; };
#pragma unroll
    for (int sub_m = 0; sub_m < WM; sub_m += SUB_M) {
      const auto sum = [&](int slot, int n, int odd) -> float& {
        return acc[((sub_m / 16 + slot / 2) * WN / 8 + n) * 4 + slot % 2 * 2 + odd];
      };
#pragma unroll
      for (int slot = 0; slot < SUB_M / 8; slot++) {
#pragma unroll
        for (int first = 0; first < WN / 4; first += RUN) {
          // The lane's i-th column from the left is in this accumulator, and is its even or its odd one
          const auto n = [](int i) { return RIGHT_WIDTH == 1 ? i / 2 : i % RIGHT_WIDTH; };
          const auto odd = [](int i) { return i / RIGHT_WIDTH % 2; };
          Run run;
#pragma unroll
          for (int i = 0; i < RUN; i++) run.values[i] = sum(slot, n(first + i), odd(first + i));
          float* to = at(permuted<LEFT_WIDTH>(slot, down), permuted<RIGHT_WIDTH>(n(first), across + odd(first)));
          *reinterpret_cast<Run*>(to) = run;
        }
      }
      __syncwarp();
#pragma unroll
      for (int slot = 0; slot < SUB_M / 8; slot++) {
#pragma unroll
        for (int n = 0; n < WN / 8; n++) {
          const float2 pair = *reinterpret_cast<const float2*>(at(slot * 8 + down, n * 8 + across));
          sum(slot, n, 0) = pair.x;
          sum(slot, n, 1) = pair.y;
        }
      }
      __syncwarp();
    }
  }
};

template <class Operands, int BM, int BN, int BK, int STAGES, bool LEFT_SUMS = false, bool ROUNDED = false>
using Tf32Gemm = Tf32x3Gemm<Operands, BM, BN, BK, STAGES, LEFT_SUMS, ROUNDED, /*HI_ONLY=*/true>;

}  // namespace kforge
