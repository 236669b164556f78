// The grid of a pointwise kernel.
#pragma once

#include "kforge/memory/spread.cuh"
#include "kforge/queue.cuh"

namespace kforge {

// One thread for each vector of a rows x columns tensor.
struct Pointwise {
  static constexpr int THREADS = 256;
  int64_t rows, columns;

  int64_t blocks() const { return ceil_div(count_spans(rows, columns), THREADS); }
  KFORGE_DEVICE Span span() const { return nth_span(int64_t(blockIdx.x) * THREADS + threadIdx.x, rows, columns); }

  // In place of `own`, which is in bounds. Up to a warp of its row's threads share their elements.
  KFORGE_DEVICE Spread<true> spread(const Span& own) const {
    const int lane = own.column / SPAN % 32;
    const int64_t first = own.column - lane * SPAN;
    const int left = int(least<int64_t>(columns - first, 32 * SPAN)), lanes = (left + SPAN - 1) / SPAN;
    if (own.whole) return {own.row, first + lane * SPAN / 2, lanes, SPAN, true, true};
    return {own.row, first + lane, lanes, (left - lane + lanes - 1) / lanes, false, true};
  }
};

}  // namespace kforge
