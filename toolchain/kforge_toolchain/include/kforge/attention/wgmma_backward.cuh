// The backward pass in five GEMMs on wgmma: the sweep over keys, which also adds up dQ. That GEMM sums over the keys of
// all warpgroups, so their weights meet in shared memory. The barrier for that is a tile's only one, and tensor cores
// work on dK and dV across it. So one warpgroup's elementwise work can run beside another's GEMMs.
#pragma once

#include "kforge/attention/dq.cuh"
#include "kforge/attention/wgmma.cuh"

namespace kforge::attention {

template <class Sweep, int WARPS, int BN, int BLOCKS_, int... WIDTHS>
class WgmmaFlashBackward : public WgmmaTile<Sweep, WARPS, BN, 3, WIDTHS...> {
  using Base = typename WgmmaFlashBackward::WgmmaTile;
  using T = typename Sweep::T;
  using Shared = SharedTile<T, Base::BM, BN, true>;  // a tile's weights for dQ; two take turns
  static constexpr unsigned WEIGHTS = ceil_div(Base::SHARED, 1024) * 1024, BOTH = WEIGHTS ^ (WEIGHTS + Shared::BYTES);

 public:
  using Tiles = typename Base::Tiles;
  static constexpr int BLOCKS = BLOCKS_, SHARED = WEIGHTS + 2 * Shared::BYTES;

  static KFORGE_DEVICE void run(const Sweep& sweep, const Job& job) {
    extern __shared__ __align__(1024) char boxes[];
    auto& block = Base::begin(boxes, sweep, job);
    const auto& batch = block.batch;
    ColumnTiles<BN> tiles(block.first_tile);
    ColumnTile tile = tiles.next(sweep, job, block);
    Base::load_first(boxes, sweep, block, tile);
    ColumnTile next = tiles.next(sweep, job, block);
    const auto load = [&](unsigned stage, const ColumnTile& own) {
      if (own.exists) Tiles::template load_columns<Base::THREADS>(boxes, stage, sweep, batch, own.at);
      cp_async_commit();
    };
    load(Base::following(Base::FIRST), next);
    float* const sums = DqSums<Sweep>::of_lane(sweep, job, block.first_row);
    cp_async_wait<1>();
    fence_proxy_async();
    __syncthreads();

    WgmmaFlashBackward state;
    for (unsigned stage = Base::FIRST, for_dq = WEIGHTS; tile.exists; for_dq ^= BOTH) {
      const unsigned after = Base::following(stage);
      Fragments<Sweep, 1, BOX / 8> products[DOWN];
      Base::multiply(products[0], boxes, stage);
      const auto loaded = sweep.load_column(batch, Base::own_column(sweep, next.at));

      // Where a tile has two boxes of columns, the first one's dK and dV run while the second is weighed.
#pragma unroll
      for (int first = 0; first < BN; first += BOX) {
        first ? wgmma_wait<1>() : wgmma_wait<0>();
        Base::fence_products(products[first / BOX]);
        typename Base::template Weights<BOX> weights;
        state.weigh(weights, products[first / BOX], sweep, batch, Base::rows(block),
                    {tile.at.group, tile.at.column + first}, tile.is_whole, Base::columns(boxes, stage) + first,
                    [](int, float) {});
        state.keep(weights, first);
        share_weights(Shared{boxes, for_dq}, weights[Sweep::DQ_WEIGHTS], block.rows.count, first);
        if (first + BOX < BN) Base::multiply(products[DOWN - 1], boxes, stage, BOX);
        state.accumulate(boxes, stage, first, first + BOX);
      }
      if (Base::HAS_COLUMNS && threadIdx.x < BN)
        Base::columns(boxes, after)[threadIdx.x] = sweep.column(batch, Base::own_column(sweep, next.at), loaded);
      const ColumnTile further = tiles.next(sweep, job, block);

      // Past the barrier, all weights are there, the next stage has landed, and every GEMM of the last tile has ended.
      cp_async_wait<0>();
      fence_proxy_async();
      __syncthreads();
      float terms[OWN][1][BOX / 8][4];
      multiply_dq(terms, boxes, for_dq);
      load(Base::following(after), further);
      state.await_results();
#pragma unroll
      for (int n = 0; n < OWN; n++) {
        fence_registers(Base::template flat<BOX>(terms[n]));
        const int query = square(n) % DOWN * BOX + threadIdx.x / 32 % 4 * 16;
        DqSums<Sweep>::add(sweep, sums, {tile.at.group, tile.at.column + query}, square(n) / DOWN * 8, terms[n][0]);
      }
      stage = after, tile = next, next = further;
    }
    state.store(sweep, job, block);
  }

 private:
  // A tile of dQ is squares of 64 x 64, of which each warpgroup has its OWN.
  static constexpr int DOWN = BN / BOX, SQUARES = DOWN * Tiles::width(Sweep::DQ_KEYS) / BOX, OWN = SQUARES * 4 / WARPS;
  static_assert(!Sweep::ONLINE, "dQ needs each tile's weights as they finally are");
  static_assert(DOWN <= 2 && OWN > 0 && OWN * WARPS == SQUARES * 4, "one or two boxes, and equal shares of dQ");
  static KFORGE_DEVICE unsigned square(int n) { return Base::warpgroup() * OWN + n; }

  static KFORGE_DEVICE void multiply_dq(float (&terms)[OWN][1][BOX / 8][4], char* shared, unsigned for_dq) {
    constexpr int BM = Base::BM, BYTES = sizeof(SwizzledRows<BM>);
    const unsigned first = square(0), offset = Tiles::template rows<Sweep::DQ_KEYS>(shared).offset;
    wgmma_fence();
#pragma unroll
    for (int n = 0; n < OWN; n++) {
      const uint64_t weights = box_descriptor<false, BM>(shared + for_dq + (first + n) % DOWN * BYTES, 0);
      const uint64_t keys = box_descriptor<false, BM>(shared + offset + (first + n) / DOWN * BYTES, 0);
#pragma unroll
      for (int k = 0; k < BM; k += 16)
        wgmma<T, BOX, false, false>(Base::template flat<BOX>(terms[n]), advance_descriptor<false>(weights, 0, k),
                                    advance_descriptor<false>(keys, 0, k), k > 0);
    }
    wgmma_commit();
  }
};

}  // namespace kforge::attention
