// The backward pass in five GEMMs on wgmma: the sweep over keys, which also adds up dQ. That GEMM sums over the keys of
// both warpgroups, so their weights meet in shared memory. It runs a tile behind, so the two need not keep in step, and
// one's elementwise work runs under the other's GEMMs.
#pragma once

#include "kforge/attention/dq.cuh"
#include "kforge/attention/pipeline.cuh"

namespace kforge::attention {

// If dQ is STAGED, each warp leaves its terms in shared memory, and TMA adds them. Otherwise its own atomics do.
template <class Sweep, int BN, int ROW_STAGES, int STAGES, bool STAGED, int... WIDTHS>
class TmaFlashBackward : public Pipeline<Sweep, 8, BN, ROW_STAGES, STAGES, 512 * BN + STAGED * 32768, true, WIDTHS...> {
  using Base = typename TmaFlashBackward::Pipeline;
  using Control = typename Base::Control;
  using T = typename Sweep::T;
  using Shared = SharedTile<T, Base::BM, BN, true>;  // a tile's weights for dQ; two take turns
  using Square = float[1][BOX / 8][4];               // a warpgroup's half of a tile of dQ

 public:
  using Tiles = typename Base::Tiles;

  static KFORGE_DEVICE void run(const Sweep& sweep, const PipelineJob& job) {
    extern __shared__ __align__(1024) char boxes[];
    Base::specialize(boxes, sweep, job,
                     [&](Control& control) { TmaFlashBackward().consume(boxes, control, sweep, job); });
  }

 private:
  static constexpr int DOWN = BN / BOX;  // squares
  static_assert(!Sweep::ONLINE, "dQ needs each tile's weights as they finally are");
  static_assert(BN * Tiles::width(Sweep::DQ_KEYS) == 2 * BOX * BOX, "a square of dQ for each warpgroup");

  unsigned shared_ = 0;  // tiles whose weights have been shared

  static KFORGE_DEVICE Mbarrier& weights_full(Control& control, unsigned tile) { return control.own[tile % 2]; }
  static KFORGE_DEVICE Mbarrier& weights_empty(Control& control, unsigned tile) { return control.own[2 + tile % 2]; }
  static KFORGE_DEVICE unsigned weights_at(unsigned tile) { return Base::OWN_AT + tile % 2 * Shared::BYTES; }

  KFORGE_DEVICE void consume(char* shared, Control& control, const Sweep& sweep, const PipelineJob& job) {
    PipelineState<STAGES> ring;
    for (unsigned n = 0; const int tiles = Base::await_item(control, n); n++) {
      const auto& item = control.items[n % Base::ITEMS];
      Base::await_rows(control, n);
      const bool has_all_rows = __all_sync(ALL_LANES, item.rows.count == Base::BM);
      Position before = {};
#pragma unroll 1
      for (int tile = 0; tile < tiles; tile++, ring.advance()) {
        const unsigned stage = Base::columns_at(ring.stage);
        Fragments<Sweep, 1, BN / 8> products;
        for (int s = 0; s < 2; s++) control.full[s][ring.stage].wait(ring.parity);
        Base::multiply(products, shared, stage, Base::rows_at(n));
        const auto& note = control.notes[ring.stage];
        const Position at = note.at;
        const bool is_whole = __any_sync(ALL_LANES, note.is_whole);
        const auto batch = item.batch;
        weights_empty(control, shared_).wait(shared_ / 2 % 2 ^ 1);
        wgmma_wait<0>();
        Base::fence_products(products);

        const auto share = [&](auto masked, auto clamped) {
          typename Base::Weights weights;
          this->take_terms(masked, clamped, weights, products, sweep, batch, control.rows[n % ROW_STAGES], at,
                           note.columns, [&](int end) {
                             share_weights(shared, weights, end, decltype(clamped)::value ? item.rows.count : Base::BM);
                           });
        };
        Base::by_mask(is_whole && has_all_rows, has_all_rows && Base::is_inside(sweep, at), share);
        fence_proxy_async();
        Base::arrive(weights_full(control, shared_));
        if (tile) {
          Square dq;
          multiply_dq(dq, shared, control, n, shared_ - 1);
          this->accumulate(shared, stage);
          wgmma_wait<1>();
          add_dq(dq, shared, control, sweep, job, item.batch_index, before, shared_ - 1);
          this->await_results();
        } else {
          this->accumulate(shared, stage);
          this->await_results();
        }
        for (int s = 0; s < 2; s++) Base::arrive(control.empty[s][ring.stage]);
        before = at, shared_++;
      }

      // With room for the next rows, the warpgroup that is ahead stores while the other makes the weights of its last
      // dQ. Without, the store hides the wait for those rows.
      if constexpr (ROW_STAGES > 1) this->template store<false>(sweep, job, item, this->totals_);
      Square dq;
      multiply_dq(dq, shared, control, n, shared_ - 1);
      wgmma_wait<0>();
      Base::arrive(control.rows_empty[n % ROW_STAGES]);
      add_dq(dq, shared, control, sweep, job, item.batch_index, before, shared_ - 1);
      if constexpr (ROW_STAGES == 1) this->template store<false>(sweep, job, item, this->totals_);
      __syncwarp();
      this->clear_results();
      this->totals_[0] = this->totals_[1] = {};
    }
    if constexpr (STAGED) tma_store_wait<0>();
  }

  // Keeps the weights of the 16 columns before that `end`, and leaves dQ's in shared memory. Those of rows past the
  // `count` may be infinite, and become zeros.
  KFORGE_DEVICE void share_weights(char* shared, const typename Base::Weights& weights, int end, int count) {
    const int k = end / 16 - 1, lane = threadIdx.x % 32;
    this->keep(weights, end - 16, end);
    auto& own = this->weights_[Sweep::DQ_WEIGHTS][k];
#pragma unroll
    for (int i = 0; i < 4; i++) own[i] = count == Base::BM || row_of<1>(i % 2) < count ? own[i] : 0;
    stmatrix(Shared{shared, weights_at(shared_)}.at(lane % 16, lane / 16, threadIdx.x / 32 * 16, k * 2), own);
    // Or ptxas puts off dV's weights to the end, and spills what they are made of.
    if constexpr (Sweep::RESULTS == 2) keep_live(this->weights_[1 - Sweep::DQ_WEIGHTS][k]);
  }

  static KFORGE_DEVICE void multiply_dq(Square& dq, char* shared, Control& control, unsigned n, unsigned tile) {
    constexpr int BM = Base::BM, BYTES = sizeof(SwizzledRows<BM>);
    const unsigned own = Base::warpgroup();
    const unsigned offset = Base::rows_at(n) + Tiles::template rows<Sweep::DQ_KEYS>(shared).offset;
    const uint64_t weights = box_descriptor<false, BM>(shared + weights_at(tile) + own % DOWN * BYTES, 0);
    const uint64_t keys = box_descriptor<false, BM>(shared + offset + own / DOWN * BYTES, 0);
    weights_full(control, tile).wait(tile / 2 % 2);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BM; k += 16)
      wgmma<T, BOX, false, false>(Base::template flat<BOX>(dq), advance_descriptor<false>(weights, 0, k),
                                  advance_descriptor<false>(keys, 0, k), k > 0);
    wgmma_commit();
  }

  static KFORGE_DEVICE void add_dq(Square& dq, char* shared, Control& control, const Sweep& sweep, const Job& job,
                                   unsigned batch, Position at, unsigned tile) {
    fence_registers(Base::template flat<BOX>(dq));
    Base::arrive(weights_empty(control, tile));
    const unsigned own = Base::warpgroup();
    at.column += own % DOWN * BOX + threadIdx.x / 32 % 4 * 16;
    const int first = own / DOWN * 8;
    if constexpr (!STAGED) {
      DqSums<Sweep>::add(sweep, job, batch, at, first, dq[0]);
    } else if (__all_sync(ALL_LANES, at.column < sweep.extent().columns)) {
      char* const room = shared + Base::OWN_AT + 2 * Shared::BYTES;
      auto* const staged = reinterpret_cast<float4(*)[8][32]>(room)[threadIdx.x / 32];
      tma_store_wait<0>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 8; i++) staged[i][threadIdx.x % 32] = {dq[0][i][0], dq[0][i][1], dq[0][i][2], dq[0][i][3]};
      fence_proxy_async();
      __syncwarp();
      if (elect_one()) {
        const int bytes = least(DqSums<Sweep>::across(sweep) - first, 8) * int(sizeof *staged);
        if (bytes > 0) bulk_add(DqSums<Sweep>::at_fragment(sweep, job, batch, at, first), staged, bytes);
        tma_store_commit();
      }
    }
    __syncwarp();
  }
};

}  // namespace kforge::attention
