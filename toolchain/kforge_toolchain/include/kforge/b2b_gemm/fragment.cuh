// Matrices on chip, in 16 x 16 fragments. A lane holds eight elements of a fragment, as many as a vector has. Two m16n8
// accumulators have the same layout as mma.sync's left operand, so one GEMM's result feeds the next from registers.
#pragma once

#include "kforge/arch/sm80.cuh"
#include "kforge/memory/unaligned_load.cuh"

namespace kforge {

constexpr int FRAGMENT = 16;
static_assert(FRAGMENT * FRAGMENT == 32 * SPAN, "Packed and Values each hold a lane's share of a fragment");

KFORGE_ANYWHERE constexpr int count_fragments(int length) { return (length + FRAGMENT - 1) / FRAGMENT; }

// The coordinates of this lane's element i in a fragment.
KFORGE_DEVICE unsigned fragment_row(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
KFORGE_DEVICE unsigned fragment_column(int i) { return threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2; }

// The order in which ldmatrix takes a fragment's four 8 x 8 quarters.
enum class Quarters { COLUMN_MAJOR, ROW_MAJOR };

// A 16-bit matrix in shared memory, padded with zeros to whole fragments. `m` and `n` count fragments.
template <class T, int ROWS, int WIDTH>
struct alignas(128) SharedMatrix {
  static_assert(sizeof(T) == 2, "ldmatrix moves 16-bit elements");
  static constexpr int FRAGMENTS_M = count_fragments(ROWS), FRAGMENTS_N = count_fragments(WIDTH);
  static constexpr int PITCH = FRAGMENTS_N * FRAGMENT;

  T elements[FRAGMENTS_M * FRAGMENT * PITCH];

  template <bool TRANSPOSED, Quarters ORDER>
  KFORGE_DEVICE Packed<T> read(unsigned m, unsigned n) const {
    const unsigned odd = threadIdx.x / 8 % 2, upper = threadIdx.x / 16 % 2;
    const unsigned row = threadIdx.x % 8 + (ORDER == Quarters::COLUMN_MAJOR ? odd : upper) * 8;
    const unsigned half = ORDER == Quarters::COLUMN_MAJOR ? upper : odd;
    Packed<T> fragment;
    ldmatrix<TRANSPOSED>(fragment.words.at, elements + offset(m, n, row, half));
    return fragment;
  }

  KFORGE_DEVICE void write(unsigned m, unsigned n, const Packed<T>& fragment) {
#if __CUDA_ARCH__ >= 900
    stmatrix(elements + offset(m, n, threadIdx.x % 16, threadIdx.x / 16 % 2), fragment.words.at);
#else
#pragma unroll
    for (int i = 0; i < SPAN; i += 2) {
      T* pair = elements + offset(m, n, fragment_row(i), i / 4) + fragment_column(0);
      *reinterpret_cast<uint32_t*>(pair) = fragment.words.at[i / 2];
    }
#endif
  }

  // THREADS consecutive threads copy `rows` of a dense matrix to fragment row `m` on, and pad with zeros to COUNT
  // fragment rows.
  template <int THREADS, int COUNT>
  KFORGE_DEVICE void copy_in(unsigned m, const T* from, int rows) {
    if constexpr (UNIT == 1) {
      load_unaligned_rows<COUNT * FRAGMENT, PITCH, THREADS, 4>(
          from, WIDTH, rows, WIDTH, [&](unsigned row, unsigned column) {
            return elements + offset(m, column / FRAGMENT, row, column / SPAN % 2);
          });
    } else {
      for_each_piece<THREADS, COUNT>(m, rows, [&](T* piece, int index, bool inside) {
        cp_async<sizeof(Piece)>(piece, from + (inside ? index : 0), inside);
      });
    }
  }

  template <int THREADS, int COUNT>
  KFORGE_DEVICE void copy_out(unsigned m, T* to, int rows) {
    for_each_piece<THREADS, COUNT>(m, rows, [&](const T* piece, int index, bool inside) {
      if (inside) *reinterpret_cast<Piece*>(to + index) = *reinterpret_cast<const Piece*>(piece);
    });
  }

  // Writes zeros over all but the first `rows`.
  template <int THREADS, int COUNT>
  KFORGE_DEVICE void zero_rows_from(unsigned m, int rows) {
    for_each_piece<THREADS, COUNT>(m, rows, [](T* piece, int, bool inside) {
      if (!inside) *reinterpret_cast<Piece*>(piece) = Piece{};
    });
  }

  // The eight elements from `column` on, in one row of fragment row `m`.
  KFORGE_DEVICE uint4 vector(unsigned m, unsigned row, unsigned column) const {
    return *reinterpret_cast<const uint4*>(elements + offset(m, column / FRAGMENT, row, column / SPAN % 2));
  }

 private:
  // The widest access to which every row in global memory is aligned.
  static constexpr int UNIT = least(WIDTH & -WIDTH, SPAN);
  using Piece = std::conditional_t<(UNIT > 2), std::conditional_t<UNIT == 8, uint4, uint2>,
                                   std::conditional_t<UNIT == 2, uint32_t, uint16_t>>;

  // Vectors are swizzled in groups of SWIZZLE, so that one vector of eight consecutive rows covers all the banks.
  static constexpr unsigned SWIZZLE = least(2 * FRAGMENTS_N & -(2 * FRAGMENTS_N), 8);

  // Of the left or right `half` of a fragment's row. The terms are kept apart so that most become immediates.
  static KFORGE_DEVICE unsigned offset(unsigned m, unsigned n, unsigned row, unsigned half) {
    const unsigned swizzled = (2 * n % SWIZZLE + half) ^ (row % 8 / (8 / SWIZZLE));
    return (m * FRAGMENT * PITCH + 2 * n / SWIZZLE * SWIZZLE * SPAN) + (row * PITCH + swizzled * SPAN);
  }

  template <int THREADS, int COUNT, class Move>
  KFORGE_DEVICE void for_each_piece(unsigned m, int rows, const Move& move) {
    constexpr unsigned PER_ROW = PITCH / UNIT, PIECES = COUNT * FRAGMENT * PER_ROW;
    const auto take = [&](unsigned row, unsigned column, int index, bool inside) {
      T* piece = elements + offset(m, column / FRAGMENT, row, column / SPAN % 2) + column % SPAN;
      move(piece, index, inside && (WIDTH == PITCH || column < WIDTH));
    };
    const unsigned thread = threadIdx.x % THREADS;

    // With every row in bounds there is no branch between the copies, so they are all in flight at once
    if constexpr (UNIT > 1 && THREADS % PER_ROW == 0 && PIECES % THREADS == 0) {
      if (rows == COUNT * FRAGMENT) {
        const int top = thread / PER_ROW, column = thread % PER_ROW * UNIT, first = top * WIDTH + column;
#pragma unroll
        for (int row = 0; row < COUNT * FRAGMENT; row += THREADS / PER_ROW)
          take(top + row, column, first + row * WIDTH, true);
        return;
      }
    }
#pragma unroll 2  // fully unrolled, each address would take a register
    for (unsigned i = thread; i < PIECES; i += THREADS) {
      const int row = i / PER_ROW, column = i % PER_ROW * UNIT;
      take(row, column, row * WIDTH + column, row < rows);
    }
  }
};

// One value for each column, such as a bias, in shared memory. The four that a lane needs of a fragment are one float4.
template <int WIDTH>
struct alignas(128) SharedVector {
  float4 quads[count_fragments(WIDTH)][4];

  template <class T>
  KFORGE_DEVICE void load(const T* from) {
    const auto at = [&](unsigned column) { return column < WIDTH ? widen(from[column]) : 0.0f; };
    for (unsigned i = threadIdx.x; i < count_fragments(WIDTH) * 4; i += blockDim.x) {
      const unsigned column = i / 4 * FRAGMENT + i % 4 * 2;
      quads[i / 4][i % 4] = make_float4(at(column), at(column + 1), at(column + 8), at(column + 9));
    }
  }

  KFORGE_DEVICE Values<float> read(int n) const {
    const float4 quad = quads[n][threadIdx.x % 4];
    return {{quad.x, quad.y, quad.x, quad.y, quad.z, quad.w, quad.z, quad.w}};
  }
};

// total += left * right, for 16 x 16 fragments.
template <class T>
KFORGE_DEVICE void mma_fragments(Values<float>& total, const Packed<T>& left, const Packed<T>& right) {
  mma<T>(total.at, left.words.at, right.words.at[0], right.words.at[1]);
  mma<T>(total.at + 4, left.words.at, right.words.at[2], right.words.at[3]);
}

}  // namespace kforge
