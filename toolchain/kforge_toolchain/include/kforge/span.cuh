// Vectorized access to global memory. A thread loads, computes and stores a vector of SPAN consecutive elements of one
// row. A `Span` is that vector's coordinates, `Packed` its bits, and `Values` its values.
#pragma once

#include "kforge/numbers.cuh"

namespace kforge {

constexpr int SPAN = 8;  // 128 bits of a 16-bit type: a thread's widest load or store

// A vector in its compute type.
template <class T>
struct Values {
  T at[SPAN];
  KFORGE_DEVICE T& operator[](int i) { return at[i]; }
  KFORGE_DEVICE T operator[](int i) const { return at[i]; }
};

// A vector in its storage type. Elements are converted only when read, so the thread does not stall at the load.
template <class T>
struct Packed {
  static constexpr int BYTES = sizeof(T);
  static_assert(BYTES == 1 || BYTES == 2 || BYTES == 4 || BYTES == 8, "elements must pack into words");
  using Word = std::conditional_t<BYTES == 8, uint64_t, uint32_t>;
  using Bits = std::conditional_t<BYTES == 1, uint8_t, std::conditional_t<BYTES == 2, uint16_t, Word>>;
  static constexpr int IN_WORD = sizeof(Word) / BYTES;

  struct alignas(BYTES == 1 ? 8 : 16) Words { Word at[SPAN / IN_WORD]; } words;

  KFORGE_DEVICE Bits bits(int i) const { return Bits(words.at[i / IN_WORD] >> i % IN_WORD * BYTES * 8); }
  KFORGE_DEVICE void add_bits(int i, Bits bits) { words.at[i / IN_WORD] |= Word(bits) << i % IN_WORD * BYTES * 8; }

  KFORGE_DEVICE auto operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) return __uint_as_float(bits(i));
    else if constexpr (std::is_same_v<T, __nv_bfloat16>) return __uint_as_float(uint32_t(bits(i)) << 16);
    else if constexpr (std::is_same_v<T, __half>) return __half2float(__ushort_as_half(bits(i)));
    else return int64_t(T(bits(i)));
  }

  // To global memory. Beside a scalar path that stores words, nvcc splits a plain copy's first 128 bits into four.
  // Those of 32-bit elements may have their second half at another `gap`.
  KFORGE_DEVICE void store_aligned(T* to, int gap = SPAN / 2) const {
    if constexpr (BYTES == 4) {
#pragma unroll
      for (int i = 0; i < SPAN; i += 4) {
        const Word* w = words.at + i;
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                     :: "l"(i ? to + gap : to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
      }
    } else {
      *reinterpret_cast<Words*>(to) = words;
    }
  }

  // The same, for a whole warp in which each odd lane's vector follows its neighbour's. The two swap halves, so that
  // each store fills sectors: L2 takes far longer over two stores of half a sector.
  KFORGE_DEVICE void store_in_pairs(T* to) const {
    static_assert(BYTES == 4, "a vector is one sector");
    const bool odd = threadIdx.x % 2;
    Packed swapped;
#pragma unroll
    for (int i = 0; i < SPAN / 2; i++) {
      const Word low = words.at[i], high = words.at[SPAN / 2 + i], other = __shfl_xor_sync(~0u, odd ? low : high, 1);
      swapped.words.at[i] = odd ? other : low, swapped.words.at[SPAN / 2 + i] = odd ? high : other;
    }
    swapped.store_aligned(to - odd * SPAN / 2, SPAN);
  }

  template <class V>
  static KFORGE_DEVICE Packed of(const Values<V>& values) {
    Packed packed = {};
#pragma unroll
    for (int i = 0; i < SPAN; i += 2) {
      if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(values[i], values[i + 1]);
        packed.words.at[i / 2] = reinterpret_cast<const uint32_t&>(pair);
      } else if constexpr (std::is_same_v<T, __half>) {
        const __half2 pair = __floats2half2_rn(values[i], values[i + 1]);
        packed.words.at[i / 2] = reinterpret_cast<const uint32_t&>(pair);
      } else if constexpr (std::is_same_v<T, float>) {
        packed.words.at[i] = __float_as_uint(values[i]);
        packed.words.at[i + 1] = __float_as_uint(values[i + 1]);
      } else {
        packed.add_bits(i, Bits(values[i]));
        packed.add_bits(i + 1, Bits(values[i + 1]));
      }
    }
    return packed;
  }
};

// `load` and `store` take a pointer to the start of a row, which has the `columns` that `at` was given.
struct Span {
  int64_t row, column;
  int count;   // elements in bounds; 0 for a vector past the end
  bool whole;  // rows are a multiple of SPAN long, so the vector is aligned and moves in one access

  static KFORGE_DEVICE Span at(int64_t row, int64_t column, int64_t rows, int64_t columns) {
    const int count = row < rows && column < columns ? int(least<int64_t>(columns - column, SPAN)) : 0;
    return {row, column, count, columns % SPAN == 0};
  }

  // For a vector that is known to be aligned: the compiler then drops the scalar path.
  KFORGE_DEVICE Span as_whole() const { return {row, column, SPAN, true}; }

  // The column of element i, clamped to the row.
  KFORGE_DEVICE int64_t index(int i) const { return column + least(i, count - 1); }

  template <class T>
  KFORGE_DEVICE Packed<T> load(const T* row_start) const {
    if (whole) return {*reinterpret_cast<const typename Packed<T>::Words*>(row_start + column)};
    return load(row_start, 1);
  }

  template <class T>
  KFORGE_DEVICE Packed<T> load(const T* row_start, int64_t stride) const {
    const auto* first = reinterpret_cast<const typename Packed<T>::Bits*>(row_start) + column * stride;
    Packed<T> packed = {};
#pragma unroll
    for (int i = 0; i < SPAN; i++)
      if (i < count) packed.add_bits(i, first[i * stride]);
    return packed;
  }

  template <class T, class V>
  KFORGE_DEVICE void store(T* row_start, const Values<V>& values) const {
    const Packed<T> packed = Packed<T>::of(values);
    if (whole) {
      packed.store_aligned(row_start + column);
      return;
    }
    auto* first = reinterpret_cast<typename Packed<T>::Bits*>(row_start) + column;
#pragma unroll
    for (int i = 0; i < SPAN; i++)
      if (i < count) first[i] = packed.bits(i);
  }

  // An epilogue uses these for the tensors that a GEMM may move by TMA instead; see staged.cuh.
  template <class T>
  KFORGE_DEVICE Packed<T> load_source(const T* row_start) const { return load(row_start); }
  template <class T, class V>
  KFORGE_DEVICE void store_result(int, T* row_start, const Values<V>& values) const { store(row_start, values); }
};

// Vectors are numbered in row-major order.
KFORGE_ANYWHERE int64_t count_spans(int64_t rows, int64_t columns) { return rows * ceil_div(columns, SPAN); }

KFORGE_DEVICE Span nth_span(int64_t n, int64_t rows, int64_t columns) {
  const int64_t in_row = ceil_div(columns, SPAN), row = n / in_row;
  return Span::at(row, (n - row * in_row) * SPAN, rows, columns);
}

}  // namespace kforge
