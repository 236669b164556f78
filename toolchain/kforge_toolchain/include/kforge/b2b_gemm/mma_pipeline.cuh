// Back-to-back GEMMs on mma.sync. Persistent blocks take tiles of rows through every GEMM of a chain. The weights stay
// in shared memory, and the tiles arrive through a cp.async ring. Each warp owns some rows of a tile: it loads them,
// multiplies them in registers and stores them, without waiting for other warps. Only reductions over the rows
// (b2b_gemm/mma_accumulators.cuh) read the whole tile.
#pragma once

#include "kforge/b2b_gemm/fragment.cuh"
#include "kforge/queue.cuh"

namespace kforge {

// BLOCKS is the blocks per SM.
template <int ROWS_, int WARPS_, int STAGES_, int BLOCKS_>
struct Tiling {
  static constexpr int ROWS = ROWS_, WARPS = WARPS_, STAGES = STAGES_, BLOCKS = BLOCKS_, THREADS = 32 * WARPS;
  static constexpr int WARP_M = ROWS / WARPS / FRAGMENT;  // a warp's rows, in fragments
  static_assert(WARP_M * FRAGMENT * WARPS == ROWS, "each warp takes whole fragment rows");

  static KFORGE_DEVICE unsigned first_fragment() { return threadIdx.x / 32 * WARP_M; }

  // `Storage` is the block's shared memory.
  template <class Storage>
  static Grid grid(int64_t rows) {
    return {least<int64_t>(ceil_div(rows, ROWS), Queue::multiprocessors() * BLOCKS), THREADS, sizeof(Storage)};
  }
};

template <class Storage>
KFORGE_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) unsigned char b2b_shared[];
  return *reinterpret_cast<Storage*>(b2b_shared);
}

// A warp's rows of one tile. With none in bounds, `first` is 0, so that addresses made from it are valid.
struct WarpRows {
  int64_t first;
  int count;
};

// The right operand of one GEMM, in the same layout as in global memory.
template <class Tiling, class T, int ROWS, int WIDTH>
struct Weights : SharedMatrix<T, ROWS, WIDTH> {
  KFORGE_DEVICE void load(const T* from) {
    this->template copy_in<Tiling::THREADS, count_fragments(ROWS)>(0, from, ROWS);
  }
};

// A warp's rows in its registers.
template <class Tiling, class T, int WIDTH>
struct RegisterTile {
  Packed<T> fragments[Tiling::WARP_M][count_fragments(WIDTH)];

  // For the types that SharedTile does not take.
  KFORGE_DEVICE void store(T* matrix, const WarpRows& rows) const {
    auto* first = reinterpret_cast<typename Packed<T>::Bits*>(matrix) + rows.first * WIDTH;
#pragma unroll
    for (int j = 0; j < Tiling::WARP_M * count_fragments(WIDTH); j++) {
      const int m = j / count_fragments(WIDTH), n = j % count_fragments(WIDTH);
#pragma unroll
      for (int i = 0; i < SPAN; i++) {
        const int row = m * FRAGMENT + fragment_row(i), column = n * FRAGMENT + fragment_column(i);
        if (row < rows.count && column < WIDTH) first[row * WIDTH + column] = fragments[m][n].bits(i);
      }
    }
  }
};

// A tile in shared memory. Each call touches only the warp's own rows. Out-of-bounds rows load as zeros.
template <class Tiling, class T, int WIDTH>
struct SharedTile : SharedMatrix<T, Tiling::ROWS, WIDTH> {
  KFORGE_DEVICE void load(const T* matrix, const WarpRows& rows) {
    this->template copy_in<32, Tiling::WARP_M>(Tiling::first_fragment(), matrix + rows.first * WIDTH, rows.count);
  }

  // Stores go through shared memory. Straight from registers, a row would be written 16 bytes at a time: half a sector.
  KFORGE_DEVICE void store(T* matrix, const WarpRows& rows) {
    __syncwarp();
    this->template copy_out<32, Tiling::WARP_M>(Tiling::first_fragment(), matrix + rows.first * WIDTH, rows.count);
  }

  KFORGE_DEVICE Packed<T> fragment(int m, int n) const {
    return this->template read<false, Quarters::COLUMN_MAJOR>(Tiling::first_fragment() + m, n);
  }

  KFORGE_DEVICE RegisterTile<Tiling, T, WIDTH> get() const {
    RegisterTile<Tiling, T, WIDTH> regs;
#pragma unroll
    for (int m = 0; m < Tiling::WARP_M; m++) {
#pragma unroll
      for (int n = 0; n < count_fragments(WIDTH); n++) regs.fragments[m][n] = fragment(m, n);
    }
    return regs;
  }

  KFORGE_DEVICE void put(const RegisterTile<Tiling, T, WIDTH>& regs) {
#pragma unroll
    for (int m = 0; m < Tiling::WARP_M; m++) {
#pragma unroll
      for (int n = 0; n < count_fragments(WIDTH); n++)
        this->write(Tiling::first_fragment() + m, n, regs.fragments[m][n]);
    }
  }

  // Needed before a reduction over the rows: an epilogue also gives values to out-of-bounds rows.
  KFORGE_DEVICE void zero_out_of_bounds(const WarpRows& rows) {
    if (rows.count == Tiling::WARP_M * FRAGMENT) return;
    __syncwarp();
    this->template zero_rows_from<32, Tiling::WARP_M>(Tiling::first_fragment(), rows.count);
  }
};

// One fragment of a warp's rows. It stands in for a Span in an epilogue.
struct FragmentCoord {
  WarpRows rows;
  int m, n, width;

  // Coordinates are clamped, so that every element can be read.
  KFORGE_DEVICE int64_t row(int i) const {
    return rows.first + greatest(least<int>(m * FRAGMENT + fragment_row(i), rows.count - 1), 0);
  }
  KFORGE_DEVICE int64_t index(int i) const { return least<int>(n * FRAGMENT + fragment_column(i), width - 1); }

  template <class Tiling, class T, int WIDTH>
  KFORGE_DEVICE Packed<T> load(const SharedTile<Tiling, T, WIDTH>& tile) const { return tile.fragment(m, n); }
  template <class Tiling, class T, int WIDTH>
  KFORGE_DEVICE Packed<T> load(const RegisterTile<Tiling, T, WIDTH>& regs) const { return regs.fragments[m][n]; }
  template <int WIDTH>
  KFORGE_DEVICE Values<float> load(const SharedVector<WIDTH>& vector) const { return vector.read(n); }

  // The padding becomes zeros: an epilogue may turn it into NaN, which a zero weight would not cancel.
  template <class Tiling, class T, int WIDTH>
  KFORGE_DEVICE void store(RegisterTile<Tiling, T, WIDTH>& regs, Values<float> values) const {
#pragma unroll
    for (int i = 0; i < SPAN; i++)
      if ((n + 1) * FRAGMENT > WIDTH && n * FRAGMENT + fragment_column(i) >= WIDTH) values[i] = 0;
    regs.fragments[m][n] = Packed<T>::of(values);
  }
};

// Calls `compute(at)` for each fragment of a warp's rows.
template <class Tiling, int WIDTH, class Compute>
KFORGE_DEVICE void for_each_fragment(const WarpRows& rows, const Compute& compute) {
#pragma unroll
  for (int j = 0; j < Tiling::WARP_M * count_fragments(WIDTH); j++)
    compute(FragmentCoord{rows, j % Tiling::WARP_M, j / Tiling::WARP_M, WIDTH});
}

// Calls `epilogue(at, total)` for each fragment of `left` times `weights`, or times their transpose.
template <bool TRANSPOSED, class Tiling, class T, int K, int ROWS, int COLUMNS, class Epilogue>
KFORGE_DEVICE void warp_gemm(const WarpRows& rows, const RegisterTile<Tiling, T, K>& left,
                             const Weights<Tiling, T, ROWS, COLUMNS>& weights, const Epilogue& epilogue) {
  static_assert(K == (TRANSPOSED ? COLUMNS : ROWS), "the operands must agree on K");
  constexpr int WIDTH = TRANSPOSED ? ROWS : COLUMNS, FRAGMENTS_N = count_fragments(WIDTH), WARP_M = Tiling::WARP_M;
  constexpr int UNROLL_N = greatest(4 / WARP_M, 1);  // four fragments are eight independent mmas, which hide latency
#pragma unroll
  for (int first = 0; first < FRAGMENTS_N; first += UNROLL_N) {
    Values<float> acc[UNROLL_N][WARP_M] = {};
#pragma unroll
    for (int k = 0; k < count_fragments(K); k++) {
#pragma unroll
      for (int j = 0; j < UNROLL_N; j++) {
        if (first + j >= FRAGMENTS_N) continue;
        const Packed<T> right = TRANSPOSED ? weights.template read<false, Quarters::ROW_MAJOR>(first + j, k)
                                           : weights.template read<true, Quarters::COLUMN_MAJOR>(k, first + j);
#pragma unroll
        for (int m = 0; m < WARP_M; m++) mma_fragments(acc[j][m], left.fragments[m][k], right);
      }
    }
#pragma unroll
    for (int j = 0; j < UNROLL_N * WARP_M; j++)
      if (first + j / WARP_M < FRAGMENTS_N)
        epilogue(FragmentCoord{rows, j % WARP_M, first + j / WARP_M, WIDTH}, acc[j / WARP_M][j % WARP_M]);
  }
}

// A grid-stride loop over tiles. `load(stage, rows)` starts a warp's loads, and `compute(stage, rows)` uses them.
// `prologue()` loads the weights and vectors. With CROSS_WARP, `compute` may read other warps' rows, after a barrier of
// its own.
template <class Tiling, bool CROSS_WARP, class Stage, class Prologue, class Load, class Compute>
KFORGE_DEVICE void for_each_tile(int64_t rows, Stage* stages, const Prologue& prologue, const Load& load,
                                 const Compute& compute) {
  constexpr int STAGES = Tiling::STAGES;
  static_assert(STAGES >= 2, "one stage loads while another is read");
  const int64_t stride = int64_t(gridDim.x) * Tiling::ROWS, start = int64_t(blockIdx.x) * Tiling::ROWS;
  const auto warp_rows = [&](int64_t top) {
    const int64_t first = top + Tiling::first_fragment() * FRAGMENT;
    return first < rows ? WarpRows{first, int(least<int64_t>(rows - first, Tiling::WARP_M * FRAGMENT))}
                        : WarpRows{0, 0};
  };
  const auto fill = [&](int stage, int64_t top) {
    if (top < rows) load(stages[stage], warp_rows(top));
    cp_async_commit();  // even if empty, so that wait_group's count stays right to the end
  };

  // Prologue
  fill(0, start);  // first, because `prologue` blocks on the vectors that it loads
  prologue();
  cp_async_commit();
#pragma unroll 1
  for (int stage = 1; stage < STAGES - 1; stage++) fill(stage, start + stage * stride);
  cp_async_wait<STAGES - 2>();
  __syncthreads();

  // Mainloop
  int free = STAGES - 1;
#pragma unroll 1
  for (int64_t top = start; top < rows; top += stride) {
    fill(free, top + (STAGES - 1) * stride);
    free = free + 1 == STAGES ? 0 : free + 1;
    cp_async_wait<STAGES - 1>();
    __syncwarp();
    compute(stages[free], warp_rows(top));
    if constexpr (CROSS_WARP) __syncthreads();  // none still reads the rows that are written next
    else __syncwarp();
  }
}

}  // namespace kforge
