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
    unsigned batch_index, first_row;  // among the rows of all batches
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
  using Weights = float[greatest(RESULTS, 1)][M][N][4];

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
    if (threadIdx.x == 0) block = locate(sweep, job, blockIdx.x);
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

  // Beside wgmma every instruction shows, so there a masked tile that needs no clamp has a branch of its own.
  static KFORGE_DEVICE bool is_inside(const Sweep& sweep, Position first) {
    return Tiles::BOXED && __all_sync(ALL_LANES, first.column + BN <= int(sweep.extent().columns));
  }

  // Calls `f(masked, clamped)` with two types.
  template <class F>
  static KFORGE_DEVICE void by_mask(bool is_whole, bool is_inside, F f) {
    if (is_whole) return f(std::false_type{}, std::false_type{});
    if constexpr (Tiles::BOXED)
      if (is_inside) return f(std::true_type{}, std::false_type{});
    f(std::true_type{}, std::true_type{});
  }

  // Calls `done(columns)` whenever it has the weights of 16 more.
  template <bool MASKED, bool CLAMPED, class Done>
  KFORGE_DEVICE void take_terms(std::bool_constant<MASKED>, std::bool_constant<CLAMPED>, Weights& weights,
                                Fragments<Sweep, M, N>& products, const Sweep& sweep, const Batch& batch,
                                const Row* rows, Position first, const Column* columns, Done done) {
    const int end = int(sweep.extent().columns);
    for_elements<CLAMPED, M, N>(rows, first, columns, end, [&](Element own, auto row, Position at, auto column) {
      const auto terms = sweep.template terms<MASKED>(batch, row, at, column, products.at(own));
      const bool counts = own.inside || Sweep::ONLINE;  // whose terms are multiples of a zero past the end
#pragma unroll
      for (int n = 0; n < RESULTS; n++) own.of(weights[n]) = counts ? terms[n] : 0.0f;
#pragma unroll
      for (int n = 0; n < Sweep::SUMS; n++) totals_[own.i].sums[n] += counts ? terms[RESULTS + n] : 0.0f;
      if (own.i == M * 2 - 1 && own.j % 4 == 3) done(own.j * 4 + 4);
    });
  }

  // Turns products into weights. An online softmax calls `rescale(i, factor)` for each of the lane's rows.
  template <class Rescale>
  KFORGE_DEVICE void weigh(Weights& weights, Fragments<Sweep, M, N>& products, const Sweep& sweep,
                           const Batch& batch, const Row* rows, Position first, bool is_whole, const Column* columns,
                           Rescale rescale) {
    const auto take = [&](auto masked, auto clamped) {
      take_terms(masked, clamped, weights, products, sweep, batch, rows, first, columns, [](int) {});
    };
    if constexpr (Sweep::ONLINE) {
      const int end = int(sweep.extent().columns);
      by_mask(is_whole, is_inside(sweep, first), [&](auto masked, auto clamped) {
        constexpr bool MASKED = decltype(masked)::value, CLAMPED = decltype(clamped)::value;
        for_elements<CLAMPED, M, N>(rows, first, columns, end, [&](Element own, auto row, Position at, auto column) {
          const float value = sweep.template score<MASKED>(batch, row, at, column, products.at(own));
          own.of(products.fragments[0]) = own.inside ? value : -INFINITY;
        });
      });
      exponentiate(products.fragments[0], sweep.scale(batch) * LOG2_E, rescale);
      take(std::true_type{}, std::true_type{});
    } else {
      by_mask(is_whole, is_inside(sweep, first), take);
    }
  }

  KFORGE_DEVICE void scale_results(int i, float factor) {
#pragma unroll
    for (int n = 0; n < RESULTS; n++)
#pragma unroll
      for (int j = 0; j < widest() / 4; j++) Element{i, j}.of(results_[n]) *= factor;
  }

  KFORGE_DEVICE void clear_results() {
#pragma unroll
    for (int n = 0; n < RESULTS; n++)
#pragma unroll
      for (int i = 0; i < M * widest() / 2; i++) Element{i % (M * 2), i / (M * 2)}.of(results_[n]) = 0;
  }

  // All shuffles come before the branches, so that they do not wait for each other.
  template <bool MAY_BE_SPLIT = true>
  KFORGE_DEVICE void store(const Sweep& sweep, const Job& job, const Block& block, RowTotals<Sweep> (&rows)[M * 2]) {
    const int64_t width = Job::result_floats(sweep);
    const int lane = threadIdx.x % 4;
    for_each<M * 2>([&](auto i) {
      constexpr int I = decltype(i)::value, VECTORS = (widest() + 31) / 32;
      RowTotals<Sweep>& totals = rows[I];
      totals.template gather_sums<4>();
      Values<float> vectors[greatest(RESULTS, 1)][VECTORS];
#pragma unroll
      for (int n = 0; n < RESULTS * VECTORS; n++)
        vectors[n / VECTORS][n % VECTORS] = vector_of(results_[n / VECTORS][I / 2], n % VECTORS * 4, I % 2);
      const auto for_vectors = [&](auto f) {
        for_each<RESULTS>([&](auto n) {
          constexpr int R = decltype(n)::value, STREAM = Sweep::stream_of(R);
#pragma unroll
          for (int v = 0; v < (Tiles::width(STREAM) + 31) / 32; v++) {
            const int column = (v * 4 + lane) * SPAN;
            if (column >= int(sweep.width(STREAM))) return;
            f(n, column, vectors[R][v]);
          }
        });
      };

      const int own = row_of<M>(I);
      const int64_t row = block.first_row + own;
      if (own >= block.rows.count) return;
      if (MAY_BE_SPLIT && job.splits > 1) {
        float* const record = job.partial(row, block.split);
        if (lane == 0) {
#pragma unroll
          for (int n = 0; n < Sweep::SUMS; n++) record[RESULTS * width + n] = totals.sums[n];
          record[RESULTS * width + Sweep::SUMS] = totals.peak;
        }
        return for_vectors([&](auto n, int column, auto& values) {
          Span{row, column, SPAN, true}.store(record + decltype(n)::value * width, values);
        });
      }
      const float factor = totals.finish(sweep, block.batch, sweep.row(block.batch, block.rows.first + own));
      if (lane == 0) sweep.store_row(row, totals);
      for_vectors([&](auto n, int column, auto& values) {
        store_vector<decltype(n)::value, Tiles::ALIGNED>(sweep, row, column, values, factor, totals);
      });
    });
  }

  static KFORGE_DEVICE Block locate(const Sweep& sweep, const Job& job, unsigned index) {
    const Extent extent = sweep.extent();
    const Job::Share share = job.share(index, unsigned(extent.batches));
    const Batch batch = sweep.batch(share.batch);
    const int row_tile = longest_first<BM, BN>(sweep, job, batch, share.turn);
    const int tiles = int(extent.column_groups) * job.column_tiles, each = (tiles + job.splits - 1) / job.splits;
    const Rows rows = job.rows(share.run, row_tile, BM);
    return {batch, rows, row_tile, share.split * each, least(tiles, (share.split + 1) * each), share.split,
            share.batch, share.batch * unsigned(extent.batch_rows()) + rows.first};
  }

 private:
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
