// The backward pass in five GEMMs on mma.sync: flash.cuh's sweep over keys, which also adds up dQ. That GEMM sums over
// the keys of all warps, so their weights meet in shared memory. It runs a tile behind, and so needs no barrier of its
// own.
#pragma once

#include "kforge/attention/dq.cuh"
#include "kforge/attention/row_tile.cuh"

namespace kforge::attention {

// total += weights^T * keys, for M times 16 of the weights' columns from `query` on, and N times 8 of the keys' columns
// from `column` on. Past the keys' last columns, it takes those again.
template <bool HI_ONLY, int M, int N, class T, int BM, int BN, int WIDTH>
KFORGE_DEVICE void multiply_transposed(float (&total)[M][N][4], SharedTile<T, BM, BN> weights, unsigned query,
                                       SharedTile<T, BM, WIDTH> keys, unsigned column) {
  const unsigned lane = threadIdx.x % 32;
  const auto own = [&](int n) { return least<unsigned>(column + n * 8, WIDTH - 16 + n % 2 * 8); };
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int k = 0; k < BM; k += 16) {
      uint32_t a[M][4], b[4];
#pragma unroll
      for (int m = 0; m < M; m++)
        ldmatrix<true>(a[m], weights.at(lane % 8 + lane / 16 * 8, lane / 8 % 2, k, query / 8 + m * 2));
#pragma unroll
      for (int n = 0; n < N; n += 2) {
        keys.read_transposed(b, k, own(n) / 8);
#pragma unroll
        for (int m = 0; m < M; m++) mma<T>(total[m][n], a[m], b[0], b[1]), mma<T>(total[m][n + 1], a[m], b[2], b[3]);
      }
    }
  } else {
    // Of eight keys, lane t takes 2t and 2t + 1 from both operands, which lie in different banks.
    const auto read = [&](auto tile, int key, int odd, unsigned first) {
      return reinterpret_cast<const float*>(tile.at(lane % 4 * 2 + odd, lane / 16, key, first / 4))[lane / 4 % 4];
    };
#pragma unroll 1
    for (int k = 0; k < BM; k += 16) {
      Split<4> a[M];
#pragma unroll
      for (int i = 0; i < M * 8; i++)
        a[i / 8].set(i / 4 % 2, i % 4, read(weights, k + i / 4 % 2 * 8, i / 2 % 2, query + i / 8 * 16 + i % 2 * 8));
#pragma unroll
      for (int n = 0; n < N; n++) {
        Split<2> b;
#pragma unroll
        for (int i = 0; i < 4; i++) b.set(i / 2, i % 2, read(keys, k + i / 2 * 8, i % 2, own(n)));
#pragma unroll
        for (int m = 0; m < M; m++) mma_split<HI_ONLY>(total[m][n], a[m], b);
      }
    }
  }
}

// How many of the warps lie down a tile of 16 x 16 squares: so that each has the fewest, and then reads the least.
KFORGE_ANYWHERE constexpr int warps_down(int warps, int down, int across) {
  int best = 1, lowest = 1 << 30;
  for (int own = 1; own <= warps && own <= down; own *= 2) {
    const int rows = down / own, columns = (across * own + warps - 1) / warps;
    if (const int cost = rows * columns * 64 + rows + columns; cost < lowest) best = own, lowest = cost;
  }
  return best;
}

template <class Sweep, int WARPS, int M, int BN, int BLOCKS_, bool ALIGNED, int... WIDTHS>
class FlashBackward
    : public RowTile<Sweep, WARPS, M, BN, 2, Operands<Sweep, WARPS * M * 16, BN, ALIGNED, false, WIDTHS...>> {
  using Base = typename FlashBackward::RowTile;
  using Shared = SharedTile<typename Sweep::T, Base::BM, BN>;  // a tile's weights for dQ; each stage has its own
  static constexpr unsigned WEIGHTS = ceil_div(Base::SHARED, 128) * 128;
  static_assert(!Sweep::ONLINE, "dQ needs each tile's weights as they finally are");

 public:
  using Tiles = typename Base::Tiles;
  static constexpr int BLOCKS = BLOCKS_, SHARED = WEIGHTS + 2 * Shared::BYTES;

  static KFORGE_DEVICE void run(const Sweep& sweep, const Job& job) {
    extern __shared__ __align__(128) char shared[];
    constexpr unsigned FIRST = Base::FIRST, BOTH = FIRST ^ (FIRST + Base::STAGE);  // the stages' offsets
    auto& block = Base::begin(shared, sweep, job);
    const auto& batch = block.batch;
    ColumnTiles<BN> tiles(block.first_tile);
    ColumnTile tile = tiles.next(sweep, job, block), before = {};
    Base::load_first(shared, sweep, block, tile);
    const auto weights_of = [&](unsigned stage) { return Shared{shared, WEIGHTS + (stage != FIRST) * Shared::BYTES}; };

    // One barrier a tile: past it, this stage has landed, and of the other only the weights are still read.
    FlashBackward state;
    for (unsigned stage = FIRST; tile.exists || before.exists; stage ^= BOTH) {
      const ColumnTile next = tiles.next(sweep, job, block);
      cp_async_wait<0>();
      __syncthreads();
      if (next.exists) Tiles::template load_columns<Base::THREADS>(shared, stage ^ BOTH, sweep, batch, next.at);
      cp_async_commit();
      const auto own = [&] { return Base::own_column(sweep, next.at); };
      const auto loaded = sweep.load_column(batch, own());  // used after dQ, which hides the wait
      if (before.exists) add_dq(sweep, job, block.batch_index, before.at, weights_of(stage ^ BOTH));
      if (Base::HAS_COLUMNS && threadIdx.x < BN)
        Base::columns(shared, stage ^ BOTH)[threadIdx.x] = sweep.column(batch, own(), loaded);
      if (tile.exists) state.add(sweep, block, tile, stage, weights_of(stage));
      before = tile, tile = next;
    }
    state.store(sweep, job, block, state.totals_);
  }

 private:
  KFORGE_DEVICE void add(const Sweep& sweep, typename Base::Block& block, const ColumnTile& tile, unsigned stage,
                         Shared for_dq) {
    char* const shared = for_dq.shared;
    Products<Sweep, M, BN / 8> products(Tiles{}, shared, stage);
    typename Base::Weights weights;
    this->weigh(weights, products, sweep, block.batch, Base::rows(block), tile.at, tile.is_whole,
                Base::columns(shared, stage), [](int, float) {});
    share_weights(for_dq, weights[Sweep::DQ_WEIGHTS], block.rows.count);
    for_each<Sweep::RESULTS>([&](auto n) {
      constexpr int R = decltype(n)::value;
      const auto values = Tiles::template columns<Sweep::stream_of(R)>(shared, stage);
      accumulate<Sweep::IN_TF32>(this->results_[R], weights[R], values);
    });
  }

  static KFORGE_DEVICE void add_dq(const Sweep& sweep, const Job& job, unsigned batch, Position at, Shared weights) {
    constexpr int SQUARES = Tiles::width(Sweep::DQ_KEYS) / 16, DOWN = warps_down(WARPS, BN / 16, SQUARES);
    constexpr int ROWS = BN / 16 / DOWN, COLUMNS = (SQUARES * DOWN + WARPS - 1) / WARPS;  // a warp's squares
    const unsigned query = threadIdx.x / 32 % DOWN * ROWS * 16, column = threadIdx.x / 32 / DOWN * COLUMNS * 16;
    if (column >= SQUARES * 16) return;
    float terms[ROWS][COLUMNS * 2][4] = {};
    const auto keys = Tiles::template rows<Sweep::DQ_KEYS>(weights.shared);
    multiply_transposed<Sweep::IN_TF32>(terms, weights, query, keys, column);
#pragma unroll
    for (int m = 0; m < ROWS; m++)
      DqSums<Sweep>::add(sweep, job, batch, {at.group, at.column + int(query) + m * 16}, column / 8, terms[m]);
  }
};

}  // namespace kforge::attention
