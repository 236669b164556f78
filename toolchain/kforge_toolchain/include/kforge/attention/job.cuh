// How the blocks of a tiled kernel share out a sweep, and the kernel that joins the parts of a split one.
#pragma once

#include "kforge/attention/sweep.cuh"

namespace kforge::attention {

// Rows of one batch, counted through its groups.
struct Rows {
  unsigned first;
  int count;
  KFORGE_DEVICE unsigned clamped(int row) const { return first + least(row, count - 1); }
};

struct Job {
  // A batch has `runs` of `run_length` rows, and no tile spans two. A run is a group, or all groups if they are short.
  unsigned run_length;
  int runs, row_tiles, column_tiles;
  int splits;      // blocks that share the columns of a tile of rows
  int section;     // batches whose streamed operands fit in L2 together
  int64_t blocks;
  uint8_t* table;   // see mask.cuh
  float* partials;  // for each split and row, a record: its results, its sums and its maximum
  int record;
  float* dq;          // see dq.cuh
  int64_t dq_floats;  // of a batch
  unsigned* claimed;  // see pipeline.cuh

  // Columns are split until there are about `wanted_blocks`. Short groups of rows share tiles only if it `packs`.
  template <class Sweep>
  static Job of(const Sweep& sweep, Queue& queue, int tile_rows, int tile_columns, int wanted_blocks,
                bool packs = true) {
    constexpr int64_t L2_SHARE = 16 << 20, FEWEST_COLUMNS = 128;
    const Extent extent = sweep.extent();
    const bool packed = packs && extent.rows < 2 * tile_rows && extent.rows % tile_rows;
    Job job = {unsigned(packed ? extent.batch_rows() : extent.rows), packed ? 1 : int(extent.row_groups)};
    job.row_tiles = int(ceil_div(job.run_length, tile_rows));
    job.column_tiles = int(ceil_div(extent.columns, tile_columns));
    const int64_t unsplit = extent.batches * job.runs * job.row_tiles, columns = extent.column_groups * extent.columns;
    job.splits = int(greatest<int64_t>(least(wanted_blocks / unsplit, columns / FEWEST_COLUMNS), 1));
    job.blocks = unsplit * job.splits;
    int64_t streamed = 0;
    for (int n = 0; n < Sweep::STREAMS; n++) streamed += columns * sweep.width(n) * sizeof(typename Sweep::T);
    job.section = int(ceil_div(extent.batches, ceil_div(extent.batches, greatest<int64_t>(L2_SHARE / streamed, 1))));
    if constexpr (Sweep::HAS_TABLE) job.table = queue.take<uint8_t>(job.table_size(sweep));
    job.record = int(Sweep::RESULTS * result_floats(sweep) + ceil_div(Sweep::SUMS + 1, SPAN) * SPAN);
    if (job.splits > 1) job.partials = queue.take<float>(job.splits * extent.all_rows() * job.record);
    return job;
  }

  template <class Sweep>
  static KFORGE_ANYWHERE int64_t result_floats(const Sweep& sweep) {
    return ceil_div(widest_result(sweep), SPAN) * SPAN;
  }

  template <class Sweep>
  KFORGE_ANYWHERE int64_t table_size(const Sweep& sweep) const {
    return sweep.masks() * row_tiles * column_tiles;
  }

  KFORGE_DEVICE Rows rows(int run, int tile, int tile_rows) const {
    return {run * run_length + tile * tile_rows, least(int(run_length) - tile * tile_rows, tile_rows)};
  }

  struct Share {
    unsigned batch;
    int run, turn, split;
  };

  // Within a section, every batch has its first turn before any has its second. So the longest rows can go first.
  KFORGE_DEVICE Share share(unsigned block, unsigned batches) const {
    const unsigned in_turn = runs * splits, in_batch = in_turn * row_tiles;
    const unsigned first = block / in_batch / section * section, count = least<unsigned>(section, batches - first);
    const unsigned rest = block - first * in_batch, place = rest % (count * in_turn);
    return {first + place / in_turn, int(place % runs), int(rest / (count * in_turn)), int(place % in_turn / runs)};
  }

  KFORGE_DEVICE float* partial(int64_t row, int split) const { return partials + (row * splits + split) * record; }
};

// Adds up the splits in their order. A thread takes one vector of each result.
template <class Sweep>
struct JoinSplits {
  static constexpr int THREADS = 128, BLOCKS = 1;

  static int64_t blocks(const Sweep& sweep) {
    return ceil_div(count_spans(sweep.extent().all_rows(), widest_result(sweep)), THREADS);
  }

  static KFORGE_DEVICE void run(const Sweep& sweep, const Job& job) {
    const Extent extent = sweep.extent();
    const Span at = nth_span(int64_t(blockIdx.x) * THREADS + threadIdx.x, extent.all_rows(), widest_result(sweep));
    if (!at.count) return;
    const auto batch = sweep.batch(at.row / extent.batch_rows());
    const int64_t width = Job::result_floats(sweep), sums = Sweep::RESULTS * width;
    RowTotals<Sweep> totals;
    if constexpr (Sweep::ONLINE) {
#pragma unroll 8
      for (int split = 0; split < job.splits; split++)
        totals.peak = maximum(totals.peak, job.partial(at.row, split)[sums + Sweep::SUMS]);
    }
    Values<float> results[greatest(Sweep::RESULTS, 1)] = {};
#pragma unroll 4
    for (int split = 0; split < job.splits; split++) {
      const float* record = job.partial(at.row, split);
      float factor = 1;
      if constexpr (Sweep::ONLINE)
        factor = fast_exp2((record[sums + Sweep::SUMS] - finite_or_zero(totals.peak)) * sweep.scale(batch) * LOG2_E);
#pragma unroll
      for (int n = 0; n < Sweep::SUMS; n++) totals.sums[n] += factor * record[sums + n];
#pragma unroll
      for (int n = 0; n < Sweep::RESULTS; n++) {
        if (at.column >= sweep.width(Sweep::stream_of(n))) continue;
        const Packed<float> part = at.as_whole().load(record + n * width);
#pragma unroll
        for (int i = 0; i < SPAN; i++) results[n][i] += factor * part[i];
      }
    }
    const float factor = totals.finish(sweep, batch, sweep.row(batch, at.row % extent.batch_rows()));
    if (at.column == 0) sweep.store_row(at.row, totals);
    for_each<Sweep::RESULTS>([&](auto n) {
      constexpr int N = decltype(n)::value;
      store_vector<N>(sweep, at.row, at.column, results[N], factor, totals);
    });
  }
};

}  // namespace kforge::attention
