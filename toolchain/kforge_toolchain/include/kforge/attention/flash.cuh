// A sweep on mma.sync, in FlashAttention-2's design. A block keeps a tile of rows in shared memory, and streams tiles
// of columns through two stages by cp.async. Each warp owns its rows, so scores and weights stay in its registers.
#pragma once

#include "kforge/attention/row_tile.cuh"

namespace kforge::attention {

// Each of the WARPS takes M times 16 rows. BLOCKS share a multiprocessor's registers.
template <class Sweep, int WARPS, int M, int BN, int BLOCKS_, bool ALIGNED, int... WIDTHS>
class Flash : public RowTile<Sweep, WARPS, M, BN, 2, Operands<Sweep, WARPS * M * 16, BN, ALIGNED, false, WIDTHS...>> {
  using Base = typename Flash::RowTile;

 public:
  using Tiles = typename Base::Tiles;
  static constexpr int BLOCKS = BLOCKS_;

  static KFORGE_DEVICE void run(const Sweep& sweep, const Job& job) {
    extern __shared__ __align__(128) char shared[];
    constexpr unsigned FIRST = Base::FIRST, BOTH = FIRST ^ (FIRST + Base::STAGE);  // the stages' offsets
    auto& block = Base::begin(shared, sweep, job);
    const auto& batch = block.batch;
    ColumnTiles<BN> tiles(block.first_tile);
    ColumnTile tile = tiles.next(sweep, job, block);
    Base::load_first(shared, sweep, block, tile);

    // One barrier a tile: past it, this stage has landed, and no warp still reads the other.
    Flash state;
    for (unsigned stage = FIRST; tile.exists; stage ^= BOTH) {
      const ColumnTile next = tiles.next(sweep, job, block);
      cp_async_wait<0>();
      __syncthreads();
      if (next.exists) Tiles::template load_columns<Base::THREADS>(shared, stage ^ BOTH, sweep, batch, next.at);
      cp_async_commit();
      const auto own = [&] { return Base::own_column(sweep, next.at); };
      const auto loaded = sweep.load_column(batch, own());  // used after the tile, which hides the wait
      const bool has_rows = int(threadIdx.x / 32 * M * 16) < block.rows.count;  // or the warp only loads
      if (has_rows) state.add(sweep, batch, Base::rows(block), tile.at, tile.is_whole, shared, stage);
      if (Base::HAS_COLUMNS && threadIdx.x < BN)
        Base::columns(shared, stage ^ BOTH)[threadIdx.x] = sweep.column(batch, own(), loaded);
      tile = next;
    }
    state.store(sweep, job, block, state.totals_);
  }

 private:
  KFORGE_DEVICE void add(const Sweep& sweep, const typename Sweep::Batch& batch, const typename Sweep::Row* rows,
                         Position first, bool is_whole, char* shared, unsigned stage) {
    Products<Sweep, M, BN / 8> products(Tiles{}, shared, stage);
    typename Base::Weights weights;
    this->weigh(weights, products, sweep, batch, rows, first, is_whole, Base::columns(shared, stage),
                [&](int i, float factor) { this->scale_results(i, factor); });
    for_each<Sweep::RESULTS>([&](auto n) {
      constexpr int R = decltype(n)::value;
      const auto values = Tiles::template columns<Sweep::stream_of(R)>(shared, stage);
      accumulate<Sweep::IN_TF32>(this->results_[R], weights[R], values);
    });
  }
};

}  // namespace kforge::attention
