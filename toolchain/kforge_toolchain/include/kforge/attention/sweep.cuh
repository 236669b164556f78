// What every attention kernel shares. A sweep takes each row of a matrix of scores through all its columns, and never
// stores the matrix. In the forward pass and for dQ the rows are queries; for dK and dV they are keys.
//
// A `Sweep` type says what is computed, and knows nothing of tiles or instructions:
//
//   T, PRODUCTS, STREAMS    product n is resident operand n, by rows, times streamed operand n, by columns
//   RESULTS, SUMS           `terms` turns the products into a weight for each result, and then a term for each row sum.
//                           Result n is its weights times the streamed operand `stream_of(n)`.
//   ONLINE                  an online softmax: `terms` gets exp(scale * (score - maximum)) in place of the products
//   IN_TF32                 whether float32 operands may be rounded to TF32
//   batch, row, column      compute once what is the same along the other axes; `load_column` only issues loads
//   bounds, keeps           where the mask leaves terms; see mask.cuh
//   store_row, store        take a row's maximum and sums, and a vector of a result
#pragma once

#include "kforge/queue.cuh"
#include "kforge/span.cuh"

namespace kforge::attention {

constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.44269504f;

// One instruction, with a relative error of 2^-11: an eighth of what rounding its result to bfloat16 could lose.
KFORGE_DEVICE float approximate_tanh(float a) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(a));
  return result;
}

// Rows and columns come in groups, as the queries of heads that share their keys do. A group is below 2^31.
struct Extent {
  int64_t batches, row_groups, rows, column_groups, columns;
  KFORGE_ANYWHERE int64_t batch_rows() const { return row_groups * rows; }
  KFORGE_ANYWHERE int64_t all_rows() const { return batches * batch_rows(); }
};

struct Position {
  int group, column;
};

// The tensor that an operand lies in, and the elements from one of its rows to the next.
template <class T>
struct Strided {
  const T* first;
  int64_t pitch;
};

template <int N>
struct Floats {
  float at[N ? N : 1];
  KFORGE_DEVICE float& operator[](int i) { return at[i]; }
  KFORGE_DEVICE float operator[](int i) const { return at[i]; }
};

// Calls `f` with each number below N as a type, so that it can pick a template.
template <int N, class F>
KFORGE_DEVICE void for_each(F f) {
  if constexpr (N > 0) {
    for_each<N - 1>(f);
    f(std::integral_constant<int, N - 1>{});
  }
}

// What an online softmax subtracts. A row with no key so far must not meet -inf - -inf.
KFORGE_DEVICE float finite_or_zero(float peak) { return isinf(peak) ? 0.0f : peak; }

// A row's running maximum, before the scale, and its sums.
template <class Sweep>
struct RowTotals {
  float peak = -INFINITY;
  Floats<Sweep::SUMS> sums = {};

  // Takes in a maximum that is no lower, and gives the factor for all that has been added up.
  KFORGE_DEVICE float raise(float higher, float scale_log2) {
    const float factor = fast_exp2((peak - finite_or_zero(higher)) * scale_log2);
    peak = higher;
    scale_sums(factor);
    return factor;
  }

  // Changes to the shift that the reference itself takes, and gives the factor for the results. That is what makes a
  // row with no key zero in one reference and NaN in another.
  template <class Batch, class Row>
  KFORGE_DEVICE float finish(const Sweep& sweep, const Batch& batch, const Row& row) {
    if constexpr (Sweep::ONLINE) {
      peak = __fmul_rn(peak, sweep.scale(batch));
      const float factor = expf(peak - sweep.shift(batch, row, peak));
      scale_sums(factor);
      return factor;
    }
    return 1;
  }

  KFORGE_DEVICE void scale_sums(float factor) {
#pragma unroll
    for (int n = 0; n < Sweep::SUMS; n++) sums[n] *= factor;
  }

  // Adds up the sums of LANES neighbouring lanes.
  template <int LANES>
  KFORGE_DEVICE void gather_sums() {
#pragma unroll
    for (int n = 0; n < Sweep::SUMS; n++)
#pragma unroll
      for (int step = 1; step < LANES; step *= 2) sums[n] += __shfl_xor_sync(ALL_LANES, sums[n], step);
  }
};

template <int LANES>
KFORGE_DEVICE float maximum_across(float value) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) value = maximum(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

template <class Sweep>
KFORGE_ANYWHERE int64_t widest_result(const Sweep& sweep) {
  int64_t widest = 1;
  for (int n = 0; n < Sweep::RESULTS; n++) widest = greatest(widest, sweep.width(Sweep::stream_of(n)));
  return widest;
}

// Hands the vector at `column` of result N to its epilogue, unless it lies past the row's end. A WHOLE one does not.
template <int N, bool WHOLE = false, class Sweep>
KFORGE_DEVICE void store_vector(const Sweep& sweep, int64_t row, int64_t column, Values<float> values, float factor,
                                const RowTotals<Sweep>& totals) {
  const Span at = Span::at(row, column, row + 1, sweep.width(Sweep::stream_of(N)));
#pragma unroll
  for (int i = 0; i < SPAN; i++) values[i] *= factor;
  if (WHOLE || at.count) sweep.store(N, WHOLE ? at.as_whole() : at, values, totals);
}

KFORGE_DEVICE Values<float> repeated(float a) { return {a, a, a, a, a, a, a, a}; }

}  // namespace kforge::attention
