// A forward pass in FlashAttention-3's design. Each step starts a tile's scores and the last tile's second GEMM, from
// one item into the next too. Warpgroups take turns at that, so one's softmax runs under another's GEMMs.
#pragma once

#include "kforge/attention/pipeline.cuh"

namespace kforge::attention {

template <class Sweep, int WARPS, int BN, int STAGES, int... WIDTHS>
class TmaFlash : public Pipeline<Sweep, WARPS, BN, 2, STAGES, 0, false, WIDTHS...> {
  using Base = typename TmaFlash::Pipeline;
  using Control = typename Base::Control;
  using Scores = Fragments<Sweep, 1, BN / 8>;
  static_assert(Sweep::PRODUCTS == 1 && Sweep::RESULTS == 1 && Sweep::stream_of(0) == 1, "keys, and then values");

 public:
  static KFORGE_DEVICE void run(const Sweep& sweep, const PipelineJob& job) {
    extern __shared__ __align__(1024) char boxes[];
    Base::specialize(boxes, sweep, job, [&](Control& control) { TmaFlash().consume(boxes, control, sweep, job); });
  }

 private:
  PipelineState<STAGES> keys_, values_;
  PipelineState<Base::NOTES> notes_;

  static KFORGE_DEVICE void take_turn() { named_barrier_sync(2 + Base::warpgroup(), 256); }
  static KFORGE_DEVICE void pass_turn() { named_barrier_arrive(2 + (Base::warpgroup() + 1) % (WARPS / 4), 256); }

  KFORGE_DEVICE void consume(char* shared, Control& control, const Sweep& sweep, const PipelineJob& job) {
    const bool is_last = Base::warpgroup() == WARPS / 4 - 1;
    if (is_last) pass_turn();
    unsigned n = 0;
    int tiles = Base::await_item(control, n);
    Base::await_rows(control, n);
    step<false>(shared, control, sweep, n, [](auto&) {});
    while (true) {
#pragma unroll 1
      while (--tiles) {
        step<true>(shared, control, sweep, n, [&](const float (&factors)[2]) {
          if constexpr (Sweep::ONLINE) this->scale_results(0, factors[0]), this->scale_results(1, factors[1]);
        });
      }
      if (!(tiles = Base::await_item(control, n + 1))) break;
      Base::await_rows(control, n + 1);
      RowTotals<Sweep> totals[2] = {this->totals_[0], this->totals_[1]};
      this->totals_[0] = this->totals_[1] = {};
      step<true>(shared, control, sweep, n + 1, [](auto&) {});
      Base::arrive(control.rows_empty[n % 2]);
      this->template store<false>(sweep, job, control.items[n % Base::ITEMS], totals);
      __syncwarp();  // or ptxas takes the warp to have diverged, and keeps no descriptor in uniform registers
      this->clear_results();
      n++;
    }
    take_turn();
    start_values(shared, control);
    if (!is_last) pass_turn();
    this->await_results();
    this->template store<false>(sweep, job, control.items[n % Base::ITEMS], this->totals_);
  }

  KFORGE_DEVICE void start_values(char* shared, Control& control) {
    control.full[1][values_.stage].wait(values_.parity);
    this->accumulate(shared, Base::columns_at(values_.stage));
  }

  // For a tile of item `n`. If it is BEHIND another, that one's results are there when it calls `rescale(factors)`.
  template <bool BEHIND, class Rescale>
  KFORGE_DEVICE void step(char* shared, Control& control, const Sweep& sweep, unsigned n, Rescale rescale) {
    Scores scores;
    control.full[0][keys_.stage].wait(keys_.parity);
    take_turn();
    Base::multiply(scores, shared, Base::columns_at(keys_.stage), Base::rows_at(n));
    if constexpr (BEHIND) start_values(shared, control);
    pass_turn();
    const auto& note = control.notes[notes_.stage];
    const Position at = note.at;
    const bool is_whole = __any_sync(ALL_LANES, note.is_whole);
    wgmma_wait<BEHIND>();
    Base::fence_products(scores);
    Base::arrive(control.empty[0][keys_.stage]);

    typename Base::Weights weights;
    float factors[2];
    this->weigh(weights, scores, sweep, control.items[n % Base::ITEMS].batch, control.rows[n % 2], at, is_whole,
                note.columns, [&](int i, float factor) { factors[i] = factor; });
    fence_registers(Base::template flat<BN>(weights[0]));
    if constexpr (BEHIND) {
      this->await_results();
      Base::arrive(control.empty[1][values_.stage]);
      values_.advance();
    }
    this->keep(weights);
    rescale(factors);
    keys_.advance(), notes_.advance();
  }
};

}  // namespace kforge::attention
