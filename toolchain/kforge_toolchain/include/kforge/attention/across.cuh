// The sum of several batches' matrices, as the gradient of a bias that they share. A block owns one tile of the result,
// and computes that tile of each matrix in turn. Its sweep has one result, which is its term, and two more functions:
// `sharing` counts the results and the matrices of each, and `matrix` numbers those as batches and groups of rows.
#pragma once

#include "kforge/attention/mask.cuh"
#include "kforge/attention/plain.cuh"
#include "kforge/attention/tile.cuh"

namespace kforge::attention {

struct Sharing {
  int64_t results, matrices;
};

// A thread takes one vector of the result: it adds up the splits in their order, or with none, all the terms.
template <class Sweep>
struct SumMatrices {
  static constexpr int THREADS = 128, BLOCKS = 1;

  static KFORGE_ANYWHERE int64_t rows(const Sweep& sweep) { return sweep.sharing().results * sweep.extent().rows; }
  static int64_t blocks(const Sweep& sweep) {
    return ceil_div(count_spans(rows(sweep), sweep.extent().columns), THREADS);
  }

  static KFORGE_DEVICE void run(const Sweep& sweep, const Job& job) {
    const Extent extent = sweep.extent();
    const Span vector = nth_span(int64_t(blockIdx.x) * THREADS + threadIdx.x, rows(sweep), extent.columns);
    if (!vector.count) return;
    Values<float> total = {};
    for (int split = 0; split < job.splits; split++) {
      const Packed<float> part = vector.as_whole().load(job.partial(vector.row, split));
#pragma unroll
      for (int i = 0; i < SPAN; i++) total[i] += part[i];
    }
    for (int64_t n = 0; !job.splits && n < sweep.sharing().matrices; n++) {
      const int64_t matrix = sweep.matrix(vector.row / extent.rows, n);
      const int64_t index = matrix % extent.row_groups * extent.rows + vector.row % extent.rows;
      const auto batch = sweep.batch(matrix / extent.row_groups);
      const auto row = sweep.row(batch, index);
#pragma unroll 1
      for (int own = 0; own < vector.count; own++) {
        const Position at = {0, int(vector.column) + own};
        const auto column = sweep.column(batch, at, sweep.load_column(batch, at));
        const float term = sweep.template terms<true>(batch, row, at, column, dot_products(sweep, batch, index, at))[0];
#pragma unroll
        for (int i = 0; i < SPAN; i++) total[i] += i == own ? term : 0.0f;
      }
    }
    sweep.store(0, vector, total, RowTotals<Sweep>{});
  }
};

// It has one stage, so the BLOCKS of a multiprocessor hide each other's loads.
template <class Sweep, int WARPS, int M, int BN, int BLOCKS_, bool ALIGNED, int... WIDTHS>
struct AcrossBatches {
  static constexpr int BM = WARPS * M * 16, N = BN / 8, THREADS = WARPS * 32, BLOCKS = BLOCKS_;
  using Tiles = Operands<Sweep, BM, BN, ALIGNED, false, WIDTHS...>;
  using Row = typename Sweep::Row;
  using Column = typename Sweep::Column;
  static constexpr int SHARED = Tiles::ROW_BYTES + Tiles::COLUMN_BYTES + BN * sizeof(Column) + BM * sizeof(Row);
  static_assert(BM <= THREADS && BN <= THREADS, "a thread prepares one row and one column");

  // The matrices are split until there are about `wanted_blocks`.
  static Job job(const Sweep& sweep, Queue& queue, int wanted_blocks) {
    const Extent extent = sweep.extent();
    Job job = {unsigned(extent.rows), int(extent.row_groups)};
    job.row_tiles = int(ceil_div(extent.rows, BM)), job.column_tiles = int(ceil_div(extent.columns, BN));
    const int64_t unsplit = sweep.sharing().results * job.row_tiles * job.column_tiles;
    job.splits = int(greatest<int64_t>(least(wanted_blocks / unsplit, sweep.sharing().matrices), 1));
    job.blocks = unsplit * job.splits;
    job.record = int(ceil_div(extent.columns, SPAN) * SPAN);
    if (job.splits > 1) job.partials = queue.take<float>(job.splits * SumMatrices<Sweep>::rows(sweep) * job.record);
    return job;
  }

  static KFORGE_DEVICE void run(const Sweep& sweep, const Job& job) {
    extern __shared__ __align__(128) char shared[];
    constexpr unsigned stage = Tiles::ROW_BYTES;
    Column* columns = reinterpret_cast<Column*>(shared + stage + Tiles::COLUMN_BYTES);
    Row* rows = reinterpret_cast<Row*>(columns + BN);
    const Extent extent = sweep.extent();
    const unsigned tiles = job.row_tiles * job.column_tiles, tile = blockIdx.x % tiles;
    const int result = blockIdx.x / tiles / job.splits, split = blockIdx.x / tiles % job.splits;
    const int row_tile = tile / job.column_tiles, end = int(extent.columns);
    const Position first = {0, int(tile % job.column_tiles) * BN};
    const Position own_column = {0, least<int>(first.column + threadIdx.x % BN, end - 1)};

    float total[M][N][4] = {};
    for (int64_t n = split; n < sweep.sharing().matrices; n += job.splits) {
      const unsigned matrix = unsigned(sweep.matrix(result, n));
      const auto batch = sweep.batch(matrix / job.runs);
      const Rows own = job.rows(matrix % job.runs, row_tile, BM);
      if (!kept_of<BN>(sweep, job, batch, own, row_tile, first).high) continue;
      __syncthreads();
      Tiles::template load_rows<THREADS>(shared, sweep, batch, own);
      Tiles::template load_columns<THREADS>(shared, stage, sweep, batch, first);
      cp_async_commit();
      if (threadIdx.x < BN)
        columns[threadIdx.x] = sweep.column(batch, own_column, sweep.load_column(batch, own_column));
      if (threadIdx.x < BM) rows[threadIdx.x] = sweep.row(batch, own.clamped(threadIdx.x));
      cp_async_wait<0>();
      __syncthreads();
      const Products<Sweep, M, N> products(Tiles{}, shared, stage);
      for_elements<true, M, N>(rows, first, columns, end, [&](Element each, auto row, Position at, auto column) {
        each.of(total) += sweep.template terms<true>(batch, row, at, column, products.at(each))[0];
      });
    }

    const Rows own = job.rows(result, row_tile, BM);
#pragma unroll
    for (int i = 0; i < M * 2; i++) {
#pragma unroll
      for (int n = 0; n < N; n += 4) {
        const Values<float> values = vector_of(total[i / 2], n, i % 2);
        const int column = (n + threadIdx.x % 4) * SPAN;
        const Span at = Span::at(own.first + row_of<M>(i), first.column + column, own.first + own.count, end);
        if (!at.count || column >= BN) continue;
        if (job.splits > 1) at.as_whole().store(job.partial(at.row, split), values);
        else sweep.store(0, at, values, RowTotals<Sweep>{});
      }
    }
  }
};

}  // namespace kforge::attention
