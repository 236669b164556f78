// Reductions along the rows of a GEMM's result, in its epilogue. A warp reduces its strip of columns straight from the
// accumulators, and a second kernel merges the strips in a fixed order. The result itself need not be stored.
//
// `Statistics` has a `State`, with `merge(other)`, and `add(at, totals, state)`; partials.cuh has the parts of a state.
// The GEMM has one batch and no split-K, and each warp's strip is a multiple of 32 columns wide.
#pragma once

#include "kforge/gemm/warp_epilogue.cuh"
#include "kforge/statistics/partials.cuh"

namespace kforge {

// Stands in for a Span: what a lane holds of one row of four m16n8 accumulators. WHOLE ones lie within the row, and
// ALIGNED rows are a multiple of 8 long.
template <bool WHOLE, bool ALIGNED>
struct AccumulatorSpan {
  int64_t row, column;  // the row is clamped, so that it can be read
  int remaining;        // the columns from `column` on

  static KFORGE_DEVICE constexpr int offset(int i) { return i / 2 * 8 + i % 2; }
  KFORGE_DEVICE bool has(int i) const { return WHOLE || offset(i) < remaining; }
  KFORGE_DEVICE int64_t index(int i) const { return has(i) ? column + offset(i) : 0; }

  template <class T>
  KFORGE_DEVICE auto load(const T* row_start) const {
    if constexpr (ALIGNED && sizeof(T) == 2) {
      Packed<T> packed = {};
#pragma unroll
      for (int i = 0; i < SPAN; i += 2)
        if (has(i)) packed.words.at[i / 2] = *reinterpret_cast<const uint32_t*>(row_start + column + offset(i));
      return packed;
    } else {
      return load(row_start, 1);
    }
  }

  template <class T>
  KFORGE_DEVICE auto load(const T* row_start, int64_t stride) const {
    Values<decltype(widen(*row_start))> values = {};
#pragma unroll
    for (int i = 0; i < SPAN; i++)
      if (has(i)) values[i] = widen(row_start[(column + offset(i)) * stride]);
    return values;
  }
};

// The warp's strip: a wgmma warp has all of a tile's columns.
template <class Gemm, class = void>
constexpr int STRIP = Gemm::WIDTH;
template <class Gemm>
constexpr int STRIP<Gemm, std::void_t<decltype(Gemm::WN)>> = Gemm::WN;

// The states of all strips, as [strips][rows], and the grid that merges them.
template <class State>
struct RowPartials {
  static constexpr int THREADS = 256, ROWS = 8;  // a block's other threads share out the strips
  State* states;
  int64_t rows, strips;

  template <class Gemm>
  static RowPartials take(Queue& queue, int64_t rows, int64_t columns) {
    const int64_t strips = ceil_div(columns, STRIP<Gemm>);
    return {queue.take<State>(strips * rows), rows, strips};
  }
  int64_t blocks() const { return ceil_div(rows, ROWS); }

  // One thread gets each row's whole state. Its `at` is that row's one element, in a tensor whose last axis is `length`.
  KFORGE_DEVICE Span merge(State& state, int64_t length) const {
    const int64_t row = int64_t(blockIdx.x) * ROWS + threadIdx.x % ROWS;
#pragma unroll 4
    for (int64_t strip = threadIdx.x / ROWS; row < rows && strip < strips; strip += THREADS / ROWS)
      state.merge(states[strip * rows + row]);

    // No slot is written twice, so one barrier per round is enough
    __shared__ __align__(4) unsigned char bytes[THREADS * sizeof(State)];
    State* exchange = reinterpret_cast<State*>(bytes);
#pragma unroll 1
    for (unsigned half = THREADS / 2; half >= ROWS; half /= 2) {
      if (threadIdx.x >= half && threadIdx.x < 2 * half) exchange[threadIdx.x] = state;
      __syncthreads();
      if (threadIdx.x < half) state.merge(exchange[threadIdx.x + half]);
    }
    return {row / length, row % length, threadIdx.x < ROWS && row < rows, false};
  }
};

template <class State>
KFORGE_DEVICE State state_from_lane(State state, int apart) {
  float words[sizeof(State) / sizeof(float)];
  memcpy(words, &state, sizeof(State));
#pragma unroll
  for (float& word : words) word = __shfl_xor_sync(0xffffffffu, word, apart);
  memcpy(static_cast<void*>(&state), words, sizeof(State));
  return state;
}

// Four lanes hold the rows `upper` and `upper + 8`. They first swap, so that each has one row left to merge.
template <class State>
KFORGE_DEVICE void store_states(const State (&halves)[2], State* strip, int64_t upper, int64_t rows) {
  const bool is_lower = threadIdx.x % 2;
  State own = is_lower ? halves[1] : halves[0];
  own.merge(state_from_lane(is_lower ? halves[0] : halves[1], 1));
  own.merge(state_from_lane(own, 2));
  const int64_t row = upper + 8 * is_lower;
  if (threadIdx.x % 4 < 2 && row < rows) strip[row] = own;
}

// The kernel's parameter, in place of the pass alone.
template <class Pass, class State>
struct WithPartials {
  Pass pass;
  State* states;
};

struct NoStores {
  struct Inputs {};
  template <class At>
  KFORGE_DEVICE Inputs load(const At&) const { return {}; }
  template <class At>
  KFORGE_DEVICE void apply(const At&, const Values<float>&, const Inputs&) const {}
};

// The epilogue that the GEMM is given. `Stores` is an ordinary one, which runs after the statistics. With it, the
// result's rows are a multiple of 8 long.
template <class Statistics, class Stores>
struct WithStatistics : Stores {
  using State = typename Statistics::State;
  static constexpr bool STORES = !std::is_same_v<Stores, NoStores>;
  Statistics statistics;
  State* states;

  // `acc` holds the m16n8 accumulators of the warp's ROWS x COLUMNS, in row-major order.
  template <int ROWS, int COLUMNS>
  KFORGE_DEVICE void reduce_rows(const float* acc, const Product& job, int64_t top, int64_t left) const {
    static_assert(COLUMNS % 32 == 0, "a lane takes four accumulators at a time");
    if (left + COLUMNS <= job.columns) reduce_strip<ROWS, COLUMNS, true>(acc, job, top, left);
    else if (left < job.columns) reduce_strip<ROWS, COLUMNS, false>(acc, job, top, left);
  }

 private:
  template <int ROWS, int COLUMNS, bool WHOLE>
  KFORGE_DEVICE void reduce_strip(const float* acc, const Product& job, int64_t top, int64_t left) const {
    const int lane = threadIdx.x % 32, width = int(least<int64_t>(job.columns - left, COLUMNS));
#pragma unroll
    for (int down = 0; down < ROWS; down += 16, acc += COLUMNS / 2) {
      const int64_t upper = top + down + lane / 4;
      State halves[2];
#pragma unroll
      for (int n = 0; n < COLUMNS / 16; n++) {  // both halves in turn, which share what they load by column
        const int half = n % 2, across = n / 2 * 32 + lane % 4 * 2;
        Values<float> totals;
#pragma unroll
        for (int i = 0; i < SPAN; i++) totals[i] = acc[n / 2 * 16 + half * 2 + i / 2 * 4 + i % 2];
        const int64_t row = least(upper + 8 * half, job.rows - 1);
        statistics.add(AccumulatorSpan<WHOLE, STORES>{row, left + across, width - across}, totals, halves[half]);
      }
      store_states(halves, states + left / COLUMNS * job.rows, upper, job.rows);
    }
  }
};

}  // namespace kforge
