// softmax in float32, written by kforge's built-in Coder.
//
//   e = np.exp(x - x.max(axis=1, keepdims=True))
//   y = e / e.sum(axis=1, keepdims=True)
//
// The idea: one team of threads takes a row through all of its reductions.

#include "kforge/rows.cuh"

namespace {

struct Pass {
  int64_t R, C;
  const float* x;
  float* y;
};

// ---- y --------------------------------------------------------------------------------------------------------------

__global__ void __launch_bounds__(kforge::Rows::MAX_THREADS) rows_y(const Pass p, const kforge::Rows job) {
  const kforge::Team team(job);

  // A pass for e_max
  float e_max = kforge::Max<float>::identity();
  for (kforge::Span at = team.first(); at.count; at = team.next(at)) {
    const auto x = at.load(p.x + at.row * p.C);
    #pragma unroll
    for (int i = 0; i < kforge::SPAN; i++) {
      if (i >= at.count) break;
      e_max = kforge::Max<float>::of(e_max, x[i]);
    }
  }
  e_max = team.reduce<kforge::Max<float>>(e_max);

  // A pass for y_sum; the row is in the cache by now
  float y_sum = kforge::Sum<float>::identity();
  for (kforge::Span at = team.first(); at.count; at = team.next(at)) {
    const auto x = at.load(p.x + at.row * p.C);
    #pragma unroll
    for (int i = 0; i < kforge::SPAN; i++) {
      if (i >= at.count) break;
      const float e = expf(x[i] - e_max);
      y_sum = kforge::Sum<float>::of(y_sum, e);
    }
  }
  y_sum = team.reduce<kforge::Sum<float>>(y_sum);

  // Results
  for (kforge::Span at = team.first(); at.count; at = team.next(at)) {
    const auto x = at.load(p.x + at.row * p.C);
    kforge::Values<float> y;
    #pragma unroll
    for (int i = 0; i < kforge::SPAN; i++) {
      const float e = expf(x[i] - e_max);
      y[i] = e / y_sum;
    }
    at.store(p.y + at.row * p.C, y);
  }
}

void run_y(const Pass& p, kforge::Queue& queue, int spans_per_thread) {
  const auto job = kforge::Rows::divide(p.R, p.C, spans_per_thread);
  queue.launch(rows_y, job.blocks(), job.threads(), 0, p, job);
}

// ---- Schedules ------------------------------------------------------------------------------------------------------

// Right at any size.
void enqueue_other(const Pass& p, kforge::Queue& queue) {
  run_y(p, queue, /*spans_per_thread=*/4);
}

// Returns the bytes of workspace that the pass takes.
size_t enqueue(Pass p, kforge::Queue queue) {
  enqueue_other(p, queue);
  return queue.bytes_taken();
}

}  // namespace

extern "C" size_t workspace_bytes(int R, int C) {
  return ::enqueue({R, C}, {});
}

extern "C" void launch(const float* x, float* y, int R, int C, void* workspace, cudaStream_t stream) {
  ::enqueue({R, C, x, y}, {workspace, stream});
}
