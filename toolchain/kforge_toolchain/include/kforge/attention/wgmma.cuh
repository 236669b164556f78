// A sweep on wgmma, for 16-bit types on sm_90a. Each warpgroup owns 64 rows. `WgmmaFlash` loads by cp.async, and so
// takes what pipeline.cuh does not: wide heads, split columns, short groups of rows, and the gradients one by one.
#pragma once

#include "kforge/arch/sm90.cuh"
#include "kforge/attention/row_tile.cuh"

namespace kforge::attention {

// A tile's two GEMMs.
template <class Sweep, int WARPS, int BN, int STAGES, int... WIDTHS>
class WgmmaTile : public RowTile<Sweep, WARPS, 1, BN, STAGES, Operands<Sweep, WARPS * 16, BN, true, true, WIDTHS...>> {
  using Base = typename WgmmaTile::RowTile;
  using T = typename Sweep::T;
  static constexpr int N = BN / 8, RESULTS = Sweep::RESULTS;
  static_assert(sizeof(T) == 2 && WARPS % 4 == 0 && RESULTS > 0, "whole warpgroups, and a second GEMM of 16-bit types");

 public:
  using Tiles = typename Base::Tiles;

 protected:
  uint32_t weights_[RESULTS][BN / 16][4];  // as left operands

  // By a shuffle, so that it is known to be uniform.
  static KFORGE_DEVICE unsigned warpgroup() { return __shfl_sync(ALL_LANES, threadIdx.x / 128, 0); }
  static KFORGE_DEVICE unsigned following(unsigned stage) {
    return stage == Base::FIRST + (STAGES - 1) * Base::STAGE ? Base::FIRST : stage + Base::STAGE;
  }

  // The first COLUMNS of some fragments, as wgmma takes them.
  template <int COLUMNS, int ALL>
  static KFORGE_DEVICE auto& flat(float (&fragments)[1][ALL][4]) {
    return reinterpret_cast<float (&)[COLUMNS / 2]>(fragments);
  }

  static KFORGE_DEVICE void multiply(Fragments<Sweep, 1, N>& products, char* shared, unsigned stage,
                                     unsigned rows_at = 0) {
    const unsigned own = rows_at + warpgroup() * sizeof(Box);
    wgmma_fence();
    for_each<Sweep::PRODUCTS>([&](auto n) {
      constexpr int P = decltype(n)::value, ROW = BOX * sizeof(T);
      const uint64_t rows = box_descriptor<true>(shared + Tiles::template rows<P>(shared).offset + own, 0);
      const uint64_t columns = box_descriptor<true>(shared + Tiles::template columns<P>(shared, stage).offset, 0);
#pragma unroll
      for (int k = 0; k < Tiles::width(P); k += 16)
        wgmma<T, N * 8, true, true>(flat<N * 8>(products.fragments[P]),
                                    advance_descriptor<true>(rows, k / BOX * Base::BM * ROW, k % BOX),
                                    advance_descriptor<true>(columns, k / BOX * BN * ROW, k % BOX), k > 0);
    });
    wgmma_commit();
  }

  static KFORGE_DEVICE void fence_products(Fragments<Sweep, 1, N>& products) {
    for_each<Sweep::PRODUCTS>([&](auto n) { fence_registers(flat<N * 8>(products.fragments[decltype(n)::value])); });
  }

  KFORGE_DEVICE void keep(const float (&weights)[RESULTS][1][N][4], int first = 0, int end = BN) {
#pragma unroll
    for (int n = 0; n < RESULTS; n++)
#pragma unroll
      for (int i = first / 4; i < end / 4; i++) {
        const float* pair = weights[n][0][i / 2] + i % 2 * 2;
        weights_[n][i / 4][i % 4] = pack<T>(pair[0], pair[1]);
      }
  }

  KFORGE_DEVICE void accumulate(char* shared, unsigned stage) {
    fence_results();
    wgmma_fence();
    for_each<RESULTS>([&](auto n) {
      constexpr int R = decltype(n)::value, STREAM = Sweep::stream_of(R), WIDTH = Tiles::width(STREAM);
      const unsigned offset = Tiles::template columns<STREAM>(shared, stage).offset;
      const uint64_t values = box_descriptor<false, BN>(shared + offset, 0);
#pragma unroll
      for (int k = 0; k < BN; k += 16)
        wgmma_rs<T, WIDTH, false>(flat<WIDTH>(this->results_[R]), weights_[R][k / 16],
                                  advance_descriptor<false>(values, 0, k), true);
    });
    wgmma_commit();
  }

  KFORGE_DEVICE void await_results() {
    wgmma_wait<0>();
    fence_results();
  }

  // Arithmetic on the results and the weights stays on its side of this.
  KFORGE_DEVICE void fence_results() {
    for_each<RESULTS>([&](auto n) {
      constexpr int R = decltype(n)::value;
      fence_registers(flat<Tiles::width(Sweep::stream_of(R))>(this->results_[R]));
#pragma unroll
      for (int i = 0; i < BN / 4; i++) asm volatile("" : "+r"(weights_[R][i / 4][i % 4])::"memory");
    });
  }
};

// With LAGS, a tile's weights meet its values only in the next turn, as in FlashAttention-3. Tensor cores then work on
// that GEMM while the next softmax runs. It costs a third stage, and the registers that hold the weights meanwhile.
template <class Sweep, int WARPS, int BN, int BLOCKS_, bool LAGS, int... WIDTHS>
class WgmmaFlash : public WgmmaTile<Sweep, WARPS, BN, 2 + LAGS, WIDTHS...> {
  using Base = typename WgmmaFlash::WgmmaTile;

 public:
  using Tiles = typename Base::Tiles;
  static constexpr int BLOCKS = BLOCKS_;

  static KFORGE_DEVICE void run(const Sweep& sweep, const Job& job) {
    extern __shared__ __align__(1024) char boxes[];
    auto& block = Base::begin(boxes, sweep, job);
    const auto& batch = block.batch;
    ColumnTiles<BN> tiles(block.first_tile);
    ColumnTile tile = tiles.next(sweep, job, block);
    Base::load_first(boxes, sweep, block, tile);
    ColumnTile next = tiles.next(sweep, job, block);

    // One barrier a tile: past it, this stage has landed, and every GEMM that read the next stage has ended.
    WgmmaFlash state;
    unsigned stage = Base::FIRST, before = stage;
    const auto turn = [&](auto has_weights) {
      constexpr bool BEHIND = decltype(has_weights)::value;
      const unsigned after = Base::following(stage);
      cp_async_wait<0>();
      fence_proxy_async();
      __syncthreads();

      Fragments<Sweep, 1, BN / 8> products;
      Base::multiply(products, boxes, stage);
      if constexpr (BEHIND) state.accumulate(boxes, before);
      if (next.exists) Tiles::template load_columns<Base::THREADS>(boxes, after, sweep, batch, next.at);
      cp_async_commit();
      const auto loaded = sweep.load_column(batch, Base::own_column(sweep, next.at));
      wgmma_wait<BEHIND>();
      Base::fence_products(products);

      typename Base::Weights weights;
      float factors[2];
      state.weigh(weights, products, sweep, batch, Base::rows(block), tile.at, tile.is_whole,
                  Base::columns(boxes, stage), [&](int i, float factor) { factors[i] = factor; });
      // The branches of `tiles.next` keep ptxas from moving the wait ahead of the exponentials.
      for_each<Sweep::RESULTS>([&](auto n) { fence_registers(Base::template flat<BN>(weights[decltype(n)::value])); });
      const ColumnTile further = tiles.next(sweep, job, block);
      if constexpr (BEHIND) state.await_results();
      if constexpr (Sweep::ONLINE) state.scale_results(0, factors[0]), state.scale_results(1, factors[1]);
      state.keep(weights);
      if constexpr (!LAGS) state.accumulate(boxes, stage);
      if (Base::HAS_COLUMNS && threadIdx.x < BN)
        Base::columns(boxes, after)[threadIdx.x] = sweep.column(batch, Base::own_column(sweep, next.at), loaded);
      if constexpr (!LAGS) state.await_results();
      before = stage, stage = after, tile = next, next = further;
    };
    if constexpr (!LAGS) {
      while (tile.exists) turn(std::false_type{});
    } else if (tile.exists) {
      turn(std::false_type{});
      while (tile.exists) turn(std::true_type{});
      state.accumulate(boxes, before);
      state.await_results();
    }
    state.store(sweep, job, block, state.totals_);
  }
};

}  // namespace kforge::attention
