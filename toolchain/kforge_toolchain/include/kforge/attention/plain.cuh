// A sweep without tensor cores or tiles: slow, and right at any head size. A warp takes one row, and 256 columns of
// each result. Each lane computes the scores of one of the next 32 columns.
#pragma once

#include "kforge/attention/job.cuh"

namespace kforge::attention {

template <class Sweep, class Batch>
KFORGE_DEVICE Floats<Sweep::PRODUCTS> dot_products(const Sweep& sweep, const Batch& batch, int64_t row, Position at) {
  Floats<Sweep::PRODUCTS> products = {};
#pragma unroll
  for (int n = 0; n < Sweep::PRODUCTS; n++) {
    const typename Sweep::T *left = sweep.resident(n, batch, row), *right = sweep.streamed(n, batch, at);
    double total = 0;  // an exponential magnifies what a long sum of floats loses
    for (int64_t first = 0; first < sweep.width(n); first += 64) {
      float part = 0;
      for (int64_t k = first; k < least(first + 64, sweep.width(n)); k++) part += widen(left[k]) * widen(right[k]);
      total += part;
    }
    products[n] = float(total);
  }
  return products;
}

template <class Sweep>
struct Plain {
  static constexpr int THREADS = 128, BLOCKS = 1, RESULTS = Sweep::RESULTS;

  static KFORGE_ANYWHERE int64_t pieces(const Sweep& sweep) { return ceil_div(widest_result(sweep), 32 * SPAN); }
  static int64_t blocks(const Sweep& sweep) {
    return ceil_div(sweep.extent().all_rows() * pieces(sweep), THREADS / 32);
  }

  static KFORGE_DEVICE void run(const Sweep& sweep, const Job&) {
    const Extent extent = sweep.extent();
    const int lane = threadIdx.x % 32, end = int(extent.columns);
    const int64_t warp = int64_t(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32, place = warp / pieces(sweep);
    if (place >= extent.all_rows()) return;
    const int64_t own = (warp % pieces(sweep) * 32 + lane) * SPAN, row_index = place % extent.batch_rows();
    const auto batch = sweep.batch(place / extent.batch_rows());
    const auto row = sweep.row(batch, row_index);
    RowTotals<Sweep> totals;
    Values<float> results[greatest(RESULTS, 1)] = {};
    for (int group = 0; group < extent.column_groups; group++) {
      for (int first = 0; first < end; first += 32) {
        const int count = least(end - first, 32);
        const Position at = {group, first + least(lane, count - 1)};
        const auto column = sweep.column(batch, at, sweep.load_column(batch, at));
        auto products = dot_products(sweep, batch, row_index, at);
        float factor = 1;
        if constexpr (Sweep::ONLINE) {
          const float score = sweep.template score<true>(batch, row, at, column, products);
          const float scale_log2 = sweep.scale(batch) * LOG2_E;
          factor = totals.raise(maximum(totals.peak, maximum_across<32>(score)), scale_log2);
          products[0] = fast_exp2((score - finite_or_zero(totals.peak)) * scale_log2);
        }
        const auto terms = sweep.template terms<true>(batch, row, at, column, products);
#pragma unroll
        for (int n = 0; n < Sweep::SUMS; n++) totals.sums[n] += lane < count ? terms[RESULTS + n] : 0.0f;
#pragma unroll
        for (int n = 0; n < RESULTS; n++) {
          const Span vector = Span::at(0, own, 1, sweep.width(Sweep::stream_of(n)));
          Values<float> part = {};
          for (int k = 0; k < count; k++) {
            const float weight = __shfl_sync(ALL_LANES, terms[n], k);
            const auto values = vector.load(sweep.streamed(Sweep::stream_of(n), batch, {group, first + k}), 1);
#pragma unroll
            for (int i = 0; i < SPAN; i++) part[i] += weight * values[i];
          }
#pragma unroll
          for (int i = 0; i < SPAN; i++) results[n][i] = results[n][i] * factor + part[i];
        }
      }
    }
    totals.template gather_sums<32>();
    const float factor = totals.finish(sweep, batch, row);
    if (own == 0) sweep.store_row(place, totals);
    for_each<RESULTS>([&](auto n) {
      constexpr int N = decltype(n)::value;
      store_vector<N>(sweep, place, own, results[N], factor, totals);
    });
  }
};

}  // namespace kforge::attention
