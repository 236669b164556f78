// A block's tile of rows on its way through the columns: all of a tiled sweep but its two GEMMs. mma.sync and wgmma
// give each lane the same elements, so both use it.
#pragma once

#include "kforge/attention/mask.cuh"
#include "kforge/attention/tile.cuh"

namespace kforge::attention {

// Each of the WARPS takes M times 16 rows. Shared memory holds the rows, STAGES of columns, and what is the block's.
template <class Sweep, int WARPS, int M, int BN, int STAGES, class Tiles_>
class RowTile {
 public:
  static constexpr int BM = WARPS * M * 16, THREADS = WARPS * 32;
  using Tiles = Tiles_;
  using Table = FillTable<Sweep, BM, BN>;
  using Batch = typename Sweep::Batch;
  using Row = typename Sweep::Row;
  using Column = typename Sweep::Column;

  // It lies in shared memory, as the rows' values do, since the tiles leave no registers to spare.
  struct alignas(16) Block {
    Batch batch;
    Rows rows;
    int row_tile, first_tile, end_tile, split;
    unsigned first_row;  // among those of all batches
  };

  static constexpr bool HAS_COLUMNS = !std::is_empty_v<Column>;
  static constexpr unsigned FIRST = Tiles::ROW_BYTES;  // the first stage's offset
  static constexpr int STAGE =
      Tiles::COLUMN_BYTES + (HAS_COLUMNS ? ceil_div(BN * sizeof(Column), Tiles::ALIGNMENT) * Tiles::ALIGNMENT : 0);
  static constexpr int SHARED = FIRST + STAGES * STAGE + sizeof(Block) + BM * sizeof(Row);
  static_assert(BM <= THREADS && BN <= THREADS, "a thread prepares one row and one column");

  static Job job(const Sweep& sweep, Queue& queue, int blocks) { return Job::of(sweep, queue, BM, BN, blocks); }

 protected:
  static constexpr int N = BN / 8, RESULTS = Sweep::RESULTS;
  static KFORGE_ANYWHERE constexpr int widest() {
    int found = 8;
    for (int n = 0; n < RESULTS; n++) found = greatest(found, Tiles::width(Sweep::stream_of(n)));
    return found;
  }
  template <int COLUMNS = BN>
  using Weights = float[greatest(RESULTS, 1)][M][COLUMNS / 8][4];

  float results_[greatest(RESULTS, 1)][M][widest() / 8][4] = {};
  RowTotals<Sweep> totals_[M * 2];  // each lane has its own part of the sums until the end

  static KFORGE_DEVICE Column* columns(char* shared, unsigned stage) {
    return reinterpret_cast<Column*>(shared + stage + Tiles::COLUMN_BYTES);
  }
  static KFORGE_DEVICE Row* rows(Block& block) { return reinterpret_cast<Row*>(&block + 1); }
  static KFORGE_DEVICE Position own_column(const Sweep& sweep, Position at) {
    return {at.group, least<int>(at.column + threadIdx.x % BN, int(sweep.extent().columns) - 1)};
  }

  static KFORGE_DEVICE Block& begin(char* shared, const Sweep& sweep, const Job& job) {
    Block& block = *reinterpret_cast<Block*>(shared + FIRST + STAGES * STAGE);
    if (threadIdx.x == 0) block = locate(sweep, job);
    __syncthreads();
    return block;
  }

  // Starts the copies of the rows and of the first columns. A barrier must follow.
  static KFORGE_DEVICE void load_first(char* shared, const Sweep& sweep, Block& block, const ColumnTile& tile) {
    const Batch& batch = block.batch;
    if (tile.exists) {
      Tiles::template load_rows<THREADS>(shared, sweep, batch, block.rows);
      Tiles::template load_columns<THREADS>(shared, FIRST, sweep, batch, tile.at);
      cp_async_commit();
      const Position at = own_column(sweep, tile.at);
      const Column column = sweep.column(batch, at, sweep.load_column(batch, at));
      if (HAS_COLUMNS && threadIdx.x < BN) columns(shared, FIRST)[threadIdx.x] = column;
    }
    if (threadIdx.x < BM) rows(block)[threadIdx.x] = sweep.row(batch, block.rows.clamped(threadIdx.x));
  }

  // Turns products into weights, for the PART times 8 columns from the `first` on. An online softmax takes whole tiles,
  // and calls `rescale(i, factor)` for each of the lane's rows.
  template <int PART, class Rescale>
  KFORGE_DEVICE void weigh(Weights<PART * 8>& weights, Fragments<Sweep, M, PART>& products, const Sweep& sweep,
                           const Batch& batch, const Row* rows, Position first, bool is_whole, const Column* columns,
                           Rescale rescale) {
    const int end = int(sweep.extent().columns);
    const auto take = [&](auto masked) {
      constexpr bool MASKED = decltype(masked)::value;
      for_elements<MASKED, M, PART>(rows, first, columns, end, [&](Element own, auto row, Position at, auto column) {
        const auto terms = sweep.template terms<MASKED>(batch, row, at, column, products.at(own));
        const bool counts = own.inside || Sweep::ONLINE;  // whose terms are multiples of a zero past the end
#pragma unroll
        for (int n = 0; n < RESULTS; n++) own.of(weights[n]) = counts ? terms[n] : 0.0f;
#pragma unroll
        for (int n = 0; n < Sweep::SUMS; n++) totals_[own.i].sums[n] += counts ? terms[RESULTS + n] : 0.0f;
      });
    };
    if constexpr (Sweep::ONLINE) {
      const auto score = [&](auto masked) {
        constexpr bool MASKED = decltype(masked)::value;
        for_elements<MASKED, M, N>(rows, first, columns, end, [&](Element own, auto row, Position at, auto column) {
          const float value = sweep.template score<MASKED>(batch, row, at, column, products.at(own));
          own.of(products.fragments[0]) = own.inside ? value : -INFINITY;
        });
      };
      is_whole ? score(std::false_type{}) : score(std::true_type{});
      exponentiate(products.fragments[0], sweep.scale(batch) * LOG2_E, rescale);
      take(std::true_type{});
    } else {
      is_whole ? take(std::false_type{}) : take(std::true_type{});
    }
  }

  KFORGE_DEVICE void scale_results(int i, float factor) {
#pragma unroll
    for (int n = 0; n < RESULTS; n++)
#pragma unroll
      for (int j = 0; j < widest() / 4; j++) Element{i, j}.of(results_[n]) *= factor;
  }

  KFORGE_DEVICE void store(const Sweep& sweep, const Job& job, const Block& block) {
    const int64_t width = Job::result_floats(sweep);
    for_each<M * 2>([&](auto i) {
      constexpr int I = decltype(i)::value;
      const int own = row_of<M>(I);
      if (own / 8 * 8 >= block.rows.count) return;
      const bool inside = own < block.rows.count, leads = inside && threadIdx.x % 4 == 0;
      const int64_t row = block.first_row + own;
      RowTotals<Sweep>& totals = totals_[I];
      totals.template gather_sums<4>();
      float factor = 1, *record = job.splits > 1 ? job.partial(row, block.split) : nullptr;
      if (!record) {
        factor = totals.finish(sweep, block.batch, sweep.row(block.batch, block.rows.clamped(own)));
        if (leads) sweep.store_row(row, totals);
      } else if (leads) {
#pragma unroll
        for (int n = 0; n < Sweep::SUMS; n++) record[RESULTS * width + n] = totals.sums[n];
        record[RESULTS * width + Sweep::SUMS] = totals.peak;
      }
      for_each<RESULTS>([&](auto n) {
        constexpr int R = decltype(n)::value, STREAM = Sweep::stream_of(R);
#pragma unroll
        for (int first = 0; first < Tiles::width(STREAM) / 8; first += 4) {
          const Values<float> values = vector_of(results_[R][I / 2], first, I % 2);
          const int column = (first + threadIdx.x % 4) * SPAN;
          if (!inside || column >= sweep.width(STREAM)) continue;
          if (record) Span{row, column, SPAN, true}.store(record + R * width, values);
          else store_vector<R, Tiles::ALIGNED>(sweep, row, column, values, factor, totals);
        }
      });
    });
  }

 private:
  static KFORGE_DEVICE Block locate(const Sweep& sweep, const Job& job) {
    const Extent extent = sweep.extent();
    const Job::Share share = job.share(blockIdx.x, unsigned(extent.batches));
    const Batch batch = sweep.batch(share.batch);
    const int row_tile = longest_first<BM, BN>(sweep, job, batch, share.turn);
    const int tiles = int(extent.column_groups) * job.column_tiles, each = (tiles + job.splits - 1) / job.splits;
    const Rows rows = job.rows(share.run, row_tile, BM);
    return {batch, rows, row_tile, share.split * each, least(tiles, (share.split + 1) * each), share.split,
            share.batch * unsigned(extent.batch_rows()) + rows.first};
  }

  // One step of the online softmax. An element takes one FMA and one ex2.
  template <class Rescale>
  KFORGE_DEVICE void exponentiate(float (&scores)[M][N][4], float scale_log2, Rescale rescale) {
    float peaks[M * 2], largest = 0;
#pragma unroll
    for (int i = 0; i < M * 2; i++) {
      float peak = totals_[i].peak;
#pragma unroll
      for (int j = 0; j < N * 2; j++) peak = maximum(peak, Element{i, j}.of(scores));
      peaks[i] = maximum_across<4>(peak);
      largest = fmaxf(largest, fabsf(finite_or_zero(peaks[i])));
    }
    // The rounding of a large shift would show, and at last overflow. Then the maximum is subtracted first.
    const bool subtracts = sizeof(typename Sweep::T) == 4 || __any_sync(ALL_LANES, largest * scale_log2 > 256);
    if (subtracts) {
#pragma unroll
      for (int i = 0; i < M * 2; i++)
#pragma unroll
        for (int j = 0; j < N * 2; j++) Element{i, j}.of(scores) -= finite_or_zero(peaks[i]);
    }
#pragma unroll
    for (int i = 0; i < M * 2; i++) {
      const float factor = totals_[i].raise(peaks[i], scale_log2);
      const float shift = subtracts ? 0.0f : finite_or_zero(peaks[i]) * scale_log2;
      rescale(i, factor);
#pragma unroll
      for (int j = 0; j < N * 2; j++) {
        float& score = Element{i, j}.of(scores);
        score = fast_exp2(fmaf(score, scale_log2, -shift));
      }
    }
  }
};

}  // namespace kforge::attention
