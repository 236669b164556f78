// The two GEMMs of attention on mma.sync, for one warp: rows times columns from shared memory, and weights in registers
// times values. Float32 runs as 3xTF32, or with HI_ONLY as TF32.
//
// Fragments are [M][N][4], for M times 16 rows and N times 8 columns. Of each 16 x 8, element e of a lane is in row
// lane / 4 + e / 2 * 8 and column lane % 4 * 2 + e % 2.
#pragma once

#include "kforge/arch/sm80.cuh"
#include "kforge/attention/sweep.cuh"

namespace kforge::attention {

// ROWS x WIDTH in shared memory, in chunks of 16 bytes. Any eight rows of a chunk lie in different banks: by a swizzle
// where rows are multiples of 128 bytes, and else by one chunk of padding. If it is BOXED, as wgmma needs, all rows'
// first 128 bytes come before their second.
template <class T, int ROWS, int WIDTH, bool BOXED = false>
struct SharedTile {
  static_assert(WIDTH % 16 == 0 && ROWS % 16 == 0, "mma.sync takes 16 at a time");
  static constexpr int IN_CHUNK = 16 / sizeof(T), CHUNKS = WIDTH / IN_CHUNK;
  static constexpr bool SWIZZLED = CHUNKS % 8 == 0;
  static constexpr int PITCH = (CHUNKS + !SWIZZLED) * 16, BYTES = ROWS * PITCH;
  static constexpr int DOWN = BOXED ? 128 : PITCH, ACROSS = BOXED ? ROWS * 128 : 128;  // to the next row, and 128 bytes
  static_assert(SWIZZLED || !BOXED, "a box is 128 bytes wide");
  char* shared;
  unsigned offset;  // a multiple of 128, or if BOXED of 1024

  // Split into a lane's own part and a constant one, so that unrolled loops share a few addresses. `row` is a multiple
  // of 8, and `chunk` has no bit in common with `own_chunk`.
  KFORGE_DEVICE char* at(unsigned own_row, unsigned own_chunk, unsigned row = 0, unsigned chunk = 0) const {
    if constexpr (!SWIZZLED) return shared + (offset + own_row * PITCH + own_chunk * 16) + (row * PITCH + chunk * 16);
    const unsigned own = offset + own_row * DOWN + (own_chunk ^ own_row % 8) * 16;
    return shared + (own ^ chunk % 8 * 16) + (row * DOWN + chunk / 8 * ACROSS);
  }

  // Starts the copy of `rows` x `width`, and zeros the rest. `start` gives the address of a row, and is also asked for
  // rows past the end.
  template <int THREADS, bool ALIGNED, class Start>
  KFORGE_DEVICE void load(Start start, int rows, int width) const {
    static_assert(ALIGNED || !BOXED, "a lane's own chunk must lie in the first box");
    if constexpr (ALIGNED) {
      constexpr int LANES = least(CHUNKS & -CHUNKS, THREADS < 64 ? 4 : 8), STEP = THREADS / LANES;
      const unsigned own_row = threadIdx.x / LANES, own_chunk = threadIdx.x % LANES;
#pragma unroll
      for (int row = 0; row < ROWS; row += STEP) {
        if (ROWS % STEP && own_row + row >= ROWS) break;
        const T* from = start(own_row + row) + own_chunk * IN_CHUNK;
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += LANES) {
          const bool inside = int(own_row + row) < rows && int(own_chunk + chunk) * IN_CHUNK < width;
          cp_async<16>(at(own_row, own_chunk, row, chunk), from + chunk * IN_CHUNK, inside);
        }
      }
    } else {
#pragma unroll 4
      for (int row = threadIdx.x / 16; row < ROWS; row += THREADS / 16) {
        const T* from = start(row);
#pragma unroll
        for (int first = 0; first < WIDTH; first += 16) {
          const int column = first + threadIdx.x % 16;
          char* to = at(row, column / IN_CHUNK) + column % IN_CHUNK * sizeof(T);
          cp_async<sizeof(T)>(to, from + column, row < rows && column < width);
        }
      }
    }
  }

  // 16 rows by two chunks, as a left operand.
  KFORGE_DEVICE void read_left(uint32_t (&to)[4], unsigned row, unsigned chunk) const {
    ldmatrix<false>(to, at(threadIdx.x % 16, threadIdx.x / 16 % 2, row, chunk));
  }

  // The same as two right operands of 8 rows each.
  KFORGE_DEVICE void read_right(uint32_t (&to)[4], unsigned row, unsigned chunk) const {
    ldmatrix<false>(to, at(threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8, threadIdx.x / 8 % 2, row, chunk));
  }

  // The same as two right operands of one chunk each, whose K runs down the rows.
  KFORGE_DEVICE void read_transposed(uint32_t (&to)[4], unsigned row, unsigned chunk) const {
    ldmatrix<true>(to, at(threadIdx.x % 16, threadIdx.x / 16 % 2, row, chunk));
  }
};

// A fragment of floats for 16 of K, as TF32 numbers and their remainders.
template <int COUNT>
struct Split {
  uint32_t hi[2][COUNT], lo[2][COUNT];

  KFORGE_DEVICE void set(int half, int n, float value) {
    // NaN may come out as any `hi`. Its `lo` is NaN, and so is that of an infinity.
    hi[half][n] = value == value ? (__float_as_uint(value) + 0x1000) & 0xffffe000 : 0x7fffe000;
    lo[half][n] = __float_as_uint(value - __uint_as_float(hi[half][n]));
  }
};

// Tensor cores truncate as they add, and a gradient sums that bias over the sequence. So each adds only its own 8 large
// terms. The small terms are NaN if an operand is infinite, and are then left out.
template <bool HI_ONLY>
KFORGE_DEVICE void mma_split(float (&total)[4], const Split<4>& a, const Split<2>& b) {
  float part[4] = {};
#pragma unroll
  for (int half = 0; half < 2 && !HI_ONLY; half++) {
    mma_tf32(part, a.lo[half], b.hi[half][0], b.hi[half][1]);
    mma_tf32(part, a.hi[half], b.lo[half][0], b.lo[half][1]);
  }
#pragma unroll
  for (int e = 0; e < 4; e++) part[e] = part[e] == part[e] ? part[e] : 0.0f;
  float second[4] = {};
  mma_tf32(part, a.hi[0], b.hi[0][0], b.hi[0][1]);
  mma_tf32(HI_ONLY ? part : second, a.hi[1], b.hi[1][0], b.hi[1][1]);
#pragma unroll
  for (int e = 0; e < 4; e++) total[e] += HI_ONLY ? part[e] : part[e] + second[e];
}

// scores += rows * columns^T, for the warp's rows from `first` on.
template <bool HI_ONLY, int M, int N, class T, int BM, int WIDTH>
KFORGE_DEVICE void multiply(float (&scores)[M][N][4], SharedTile<T, BM, WIDTH> rows, unsigned first,
                            SharedTile<T, N * 8, WIDTH> columns) {
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int chunk = 0; chunk < WIDTH / 8; chunk += 2) {
      uint32_t a[M][4], b[4];
#pragma unroll
      for (int m = 0; m < M; m++) rows.read_left(a[m], first + m * 16, chunk);
#pragma unroll
      for (int n = 0; n < N; n += 2) {
        columns.read_right(b, n * 8, chunk);
#pragma unroll
        for (int m = 0; m < M; m++) mma<T>(scores[m][n], a[m], b[0], b[1]), mma<T>(scores[m][n + 1], a[m], b[2], b[3]);
      }
    }
  } else {
#pragma unroll 2
    for (int chunk = 0; chunk < WIDTH / 4; chunk += 4) {
      uint32_t raw[4];
      Split<4> a[M];
#pragma unroll
      for (int i = 0; i < M * 2; i++) {
        rows.read_left(raw, first + i / 2 * 16, chunk + i % 2 * 2);
#pragma unroll
        for (int e = 0; e < 4; e++) a[i / 2].set(i % 2, e, __uint_as_float(raw[e]));
      }
#pragma unroll
      for (int n = 0; n < N; n += 2) {
        Split<2> b[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
          columns.read_right(raw, n * 8, chunk + half * 2);
#pragma unroll
          for (int e = 0; e < 4; e++) b[e / 2].set(half, e % 2, __uint_as_float(raw[e]));
        }
#pragma unroll
        for (int i = 0; i < M * 2; i++) mma_split<HI_ONLY>(scores[i / 2][n + i % 2], a[i / 2], b[i % 2]);
      }
    }
  }
}

template <class T>
KFORGE_DEVICE uint32_t pack(float low, float high) {
  return Packed<T>::of(Values<float>{low, high}).words.at[0];
}

// total += weights * values. The fragments of one GEMM's result are those of the next one's left operand.
template <bool HI_ONLY, int M, int N, int WIDEST, class T, int WIDTH>
KFORGE_DEVICE void accumulate(float (&total)[M][WIDEST][4], const float (&weights)[M][N][4],
                              SharedTile<T, N * 8, WIDTH> values) {
#pragma unroll
  for (int k = 0; k < N; k += 2) {
    if constexpr (sizeof(T) == 2) {
      uint32_t a[M][4], b[4];
#pragma unroll
      for (int i = 0; i < M * 4; i++) {
        const float* pair = weights[i / 4][k + i % 4 / 2] + i % 2 * 2;
        a[i / 4][i % 4] = pack<T>(pair[0], pair[1]);
      }
#pragma unroll
      for (int n = 0; n < WIDTH / 8; n += 2) {
        values.read_transposed(b, k * 8, n);
#pragma unroll
        for (int m = 0; m < M; m++) mma<T>(total[m][n], a[m], b[0], b[1]), mma<T>(total[m][n + 1], a[m], b[2], b[3]);
      }
    } else {
      // TF32 wants K's elements t and t + 4 in a lane, which has 2t and 2t + 1. So the values are read in that order.
      const unsigned lane = threadIdx.x % 32;
      Split<4> a[M];
#pragma unroll
      for (int i = 0; i < M * 8; i++)
        a[i / 8].set(i / 4 % 2, i % 4, weights[i / 8][k + i / 4 % 2][i % 2 * 2 + i / 2 % 2]);
#pragma unroll
      for (int n = 0; n < WIDTH / 8; n++) {
        Split<2> b;
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const char* chunk = values.at(lane % 4 * 2 + i % 2, lane / 16, (k + i / 2) * 8, n * 2);
          b.set(i / 2, i % 2, reinterpret_cast<const float*>(chunk)[lane / 4 % 4]);
        }
#pragma unroll
        for (int m = 0; m < M; m++) mma_split<HI_ONLY>(total[m][n], a[m], b);
      }
    }
  }
}

// The four lanes of a row trade their pairs, so that lane t has all eight columns of fragment `first + t`.
template <int N>
KFORGE_DEVICE Values<float> vector_of(const float (&fragments)[N][4], int first, int half) {
  Values<float> values;
#pragma unroll
  for (int i = 0; i < SPAN; i++)
    values[i] = first + i / 2 < N ? fragments[(first + i / 2) % N][half * 2 + i % 2] : 0.0f;
#pragma unroll
  for (int step = 1; step < 4; step *= 2) {
    const bool upper = threadIdx.x & step;
#pragma unroll
    for (int i = 0; i < SPAN; i++) {
      if (i & step * 2) continue;
      float &low = values[i], &high = values[i + step * 2];
      const float taken = __shfl_xor_sync(ALL_LANES, upper ? low : high, step);
      low = upper ? taken : low, high = upper ? high : taken;
    }
  }
  return values;
}

}  // namespace kforge::attention
