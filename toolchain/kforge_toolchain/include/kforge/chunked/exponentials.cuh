// The gradient of a cross entropy without a pass over the logits. But for its label's element, a row of it is
// exp(score - shift) times a factor, whatever the shift. So the logits' GEMM stores those exponentials, and the GEMMs
// that read them apply the factors: to their result's rows, or to the rows of their other operand. A chunk takes
//
//   find_shifts   a row's shift is its label's score, plus HEADROOM
//   the GEMM      stores the exponentials in bfloat16, and each strip's sum and maximum
//   finish_rows   stores each row's results, its factor and its label's element, and scales the other operand
//
// If a value leaves float32's range or is not finite, `redo` is set. Only then do two more kernels run: the GEMM stores
// plain logits and resets the factors, and the row kernel makes the gradient.
//
// `Softmax` is the loss. Its `at.row` counts all rows, and not only the chunk's.
//
//   label(at), hot(at)                                the column that it picks, and that of its one-hot row
//   scores(at, logits)                                what goes into the softmax
//   gradient(at, top, total, picked, power, is_hot)   of an element whose exp(score - top) is `power`
//   store_row(at, top, total, picked)
#pragma once

#include "kforge/chunked/chunk.cuh"
#include "kforge/statistics/epilogue.cuh"

namespace kforge {

// What the kernels of a chunk hand on, in the workspace.
struct Exponentials {
  using T = __nv_bfloat16;
  static constexpr float LOG2_E = 1.44269504f, HEADROOM = 32, LARGEST_SUM = 0x1p64f;  // so a loss may be up to 66

  struct alignas(8) Row {
    float shift;  // times LOG2_E
    int label;
    KFORGE_DEVICE float power(float score) const { return fast_exp2(fmaf(score, LOG2_E, -shift)); }
  };
  struct State {
    float largest = 0, sum = 0;  // of the exponentials: a maximum of the scores would keep both in registers
    KFORGE_DEVICE void merge(const State& other) { largest = fmaxf(largest, other.largest), sum += other.sum; }
  };
  using Partials = RowPartials<State>;

  Row* rows;
  float* picked;
  Factors factors;
  const T* operand;  // the chunk's rows of the one that is scaled
  int64_t operand_columns;
  Partials partials;

  // Before the loop, since the factors outlive the scratch space of the kernel that makes them.
  static Exponentials take(Queue& queue, int64_t most_rows, int64_t operand_columns) {
    Exponentials made = {queue.take<Row>(most_rows), queue.take<float>(most_rows)};
    made.factors = {queue.take<float>(most_rows), queue.take<T>(most_rows * operand_columns), queue.take<int>(1)};
    made.operand_columns = operand_columns;
    return made;
  }

  // A warp takes a row. Element k of column n's weights lies at n * across + k * along.
  template <class Softmax>
  KFORGE_DEVICE void find_shifts(const Softmax& softmax, const Chunk& chunk, const T* left, const T* weights,
                                 int64_t k_size, int64_t across, int64_t along) const {
    const int64_t row = int64_t(blockIdx.x) * Partials::ROWS + threadIdx.x / 32;
    if (row >= chunk.rows) return;
    const int64_t label = softmax.label(element(chunk, row, 0));
    float logit = 0;
#pragma unroll 4
    for (int64_t k = threadIdx.x % 32 * SPAN; k < k_size; k += 32 * SPAN) {
      const Span at = Span::at(0, k, 1, k_size);
      const Packed<T> a = at.load(left + row * k_size);
      const Packed<T> b = along == 1 ? at.load(weights + label * across) : at.load(weights + label * across, along);
#pragma unroll
      for (int i = 0; i < SPAN; i++) logit += a[i] * b[i];
    }
#pragma unroll
    for (int apart = 16; apart; apart /= 2) logit += __shfl_xor_sync(0xffffffffu, logit, apart);
    if (threadIdx.x % 32) return;
    rows[row] = {fmaf(softmax.scores(element(chunk, row, label), {{logit}})[0], LOG2_E, HEADROOM), int(label)};
    if (row == 0) *factors.redo = 0;
  }

  template <class Softmax>
  KFORGE_DEVICE void finish_rows(const Softmax& softmax, const Chunk& chunk, T* powers, int64_t columns) const {
    __shared__ float scales[Partials::ROWS];
    State state;
    if (const Span own = partials.merge(state, chunk.rows); own.count) {
      const Row row = rows[own.column];
      const auto at = element(chunk, own.column, row.label);
      const float logit = picked[own.column], largest = state.largest, total = state.sum / largest;
      const float score = softmax.scores(at, {{logit}})[0], power = row.power(score) / largest, top = score - logf(power);
      const float slope = softmax.gradient(at, top, total, logit, 1, false), scale = slope / largest;
      const float hot = softmax.gradient(at, top, total, logit, power, true), stored = hot == 0 ? 0 : hot / scale;
      softmax.store_row(at, top, total, logit);
      powers[own.column * chunk_pitch(columns) + row.label] = T(stored);
      factors.scales[own.column] = scales[threadIdx.x] = scale;
      const bool has_sum = state.sum < LARGEST_SUM && row.power(score) > 1 / LARGEST_SUM && fabsf(stored) < 2 * LARGEST_SUM;
      if (!has_sum || !is_kept(scale, slope) || (hot != slope * power && softmax.hot(at) != row.label)) *factors.redo = 1;
    }
    __syncthreads();
    const int64_t row = int64_t(blockIdx.x) * Partials::ROWS + threadIdx.x / 32;
    if (row < chunk.rows && !scale_row(row, scales[threadIdx.x / 32])) *factors.redo = 1;
  }

  // In the GEMM's second launch: whether it has work to do.
  KFORGE_DEVICE bool begin_redo(const Chunk& chunk) const {
    await_earlier();
    if (!*factors.redo) return false;
    const int warps = blockDim.x / 32;
#pragma unroll 1
    for (int64_t row = int64_t(blockIdx.x) * warps + threadIdx.x / 32; row < chunk.rows; row += int64_t(gridDim.x) * warps)
      factors.scales[row] = 1, scale_row(row, 1);
    return true;
  }

 private:
  static KFORGE_DEVICE AccumulatorSpan<false, false> element(const Chunk& chunk, int64_t row, int64_t column) {
    return {chunk.first + row, column, 1};
  }

  // Whether a multiple of `value` is finite, and has not underflowed.
  static KFORGE_DEVICE bool is_kept(float multiple, float value) {
    return fabsf(multiple) < 0x1p127f && (fabsf(multiple) >= 0x1p-126f || value == 0);
  }

  // By a warp. Returns whether the lane's elements stayed in range.
  KFORGE_DEVICE bool scale_row(int64_t row, float scale) const {
    bool are_kept = true;
#pragma unroll 2
    for (int64_t column = threadIdx.x % 32 * SPAN; column < operand_columns; column += 32 * SPAN) {
      const Span at = Span::at(0, column, 1, operand_columns);
      const Packed<T> given = at.load(operand + row * operand_columns);
      Values<float> scaled;
#pragma unroll
      for (int i = 0; i < SPAN; i++) scaled[i] = given[i] * scale, are_kept &= is_kept(scaled[i], scale ? given[i] : 0);
      at.store(factors.scaled + row * operand_columns, scaled);
    }
    return are_kept;
  }
};

// The GEMM's parameter, in place of the pass alone.
template <class Pass>
struct WithExponentials {
  Pass pass;
  Exponentials exponentials;
};

// The GEMM's epilogue. It turns the accumulators into exponentials where they are, and then stores them as they are.
template <class Softmax>
struct StoreExponentials : StoreRows<Exponentials::T> {
  using State = Exponentials::State;
  static constexpr bool STORES = true;
  Softmax softmax;
  const Exponentials& shared;
  int64_t first_row;

  template <int ROWS, int COLUMNS>
  KFORGE_DEVICE void reduce_rows(const float* accumulators, const Product& job, int64_t top, int64_t left) const {
    static_assert(COLUMNS % 32 == 0, "a lane takes four accumulators at a time");
    if (left >= job.columns) return;
#pragma unroll
    for (int down = 0; down < ROWS; down += 16)
      take_strip<COLUMNS>(const_cast<float*>(accumulators) + down / 16 * COLUMNS / 2, job, top + down, left);
  }

 private:
  // Accumulator i is in the lane's row i / 2 % 2, and i / 4 * 8 + i % 2 columns past its first.
  template <int COLUMNS>
  KFORGE_DEVICE void take_strip(float* acc, const Product& job, int64_t top, int64_t left) const {
    const int lane = threadIdx.x % 32;
    const int64_t upper = top + lane / 4, column = left + lane % 4 * 2;
    const int64_t rows[2] = {least(upper, job.rows - 1), least(upper + 8, job.rows - 1)};
    const Exponentials::Row own[2] = {shared.rows[rows[0]], shared.rows[rows[1]]};

#pragma unroll
    for (int half = 0; half < 2; half++) {
      const unsigned place = own[half].label - unsigned(column);
      if (place >= COLUMNS || place % 8 > 1 || upper + 8 * half >= job.rows) continue;
      float logit = 0;
#pragma unroll
      for (int i = 0; i < COLUMNS / 4; i++) logit = place == i / 2 * 8 + i % 2 ? acc[i / 2 * 4 + half * 2 + i % 2] : logit;
      shared.picked[rows[half]] = logit;
    }

    if (left + COLUMNS <= job.columns) to_scores<COLUMNS, true>(acc, rows, column, COLUMNS);
    else to_scores<COLUMNS, false>(acc, rows, column, int(job.columns - column));
    State halves[2];
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) {
      acc[i] = own[i / 2 % 2].power(acc[i]);
      halves[i / 2 % 2].merge({acc[i], acc[i]});
    }
    store_states(halves, shared.partials.states + left / COLUMNS * job.rows, upper, job.rows);
  }

  template <int COLUMNS, bool WHOLE>
  KFORGE_DEVICE void to_scores(float* acc, const int64_t (&rows)[2], int64_t column, int remaining) const {
#pragma unroll
    for (int n = 0; n < COLUMNS / 16; n++) {
      const AccumulatorSpan<WHOLE, WHOLE> at = {first_row + rows[n % 2], column + n / 2 * 32, remaining - n / 2 * 32};
      float* first = acc + n / 2 * 16 + n % 2 * 2;
      Values<float> values;
#pragma unroll
      for (int i = 0; i < SPAN; i++) values[i] = first[i / 2 * 4 + i % 2];
      values = softmax.scores(at, values);
#pragma unroll
      for (int i = 0; i < SPAN; i++) first[i / 2 * 4 + i % 2] = at.has(i) ? values[i] : -INFINITY;
    }
  }
};

}  // namespace kforge
