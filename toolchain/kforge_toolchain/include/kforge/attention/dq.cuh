// dQ in the sweep over keys, which then is the whole backward pass: five GEMMs where two sweeps take seven. Each block
// has a term of every query's dQ, and adds it to float32 sums in the workspace. Terms arrive in any order, so the last
// bits differ from run to run. Such a sweep also has:
//
//   DQ_WEIGHTS, DQ_KEYS     dQ is the transposed weights of that result, times that resident operand
//   dq_row, store_dq        give a column's row of dQ, and take a vector of it
#pragma once

#include "kforge/attention/tile.cuh"
#include "kforge/memory/zeros.cuh"

namespace kforge::attention {

// The sums lie as the tensor cores leave them, in fragments of 16 queries by 8, so that a warp's atomic covers whole
// lines of L2. As a kernel, this hands them to the epilogue: a thread takes two rows of one fragment.
template <class Sweep>
struct DqSums {
  static constexpr int THREADS = 128, BLOCKS = 1, FRAGMENT = 128;
#if __CUDA_ARCH__ >= 900
  static constexpr bool IN_FOURS = true;  // a lane's four floats are neighbours, and take one atomic
#else
  static constexpr bool IN_FOURS = false;
#endif

  static KFORGE_ANYWHERE int across(const Sweep& sweep) { return unsigned(sweep.width(Sweep::DQ_KEYS) + 7) / 8; }
  static KFORGE_ANYWHERE int down(const Sweep& sweep) { return unsigned(sweep.extent().columns + 15) / 16; }
  static KFORGE_ANYWHERE int64_t fragments(const Sweep& sweep, int64_t batches) {
    return batches * sweep.extent().column_groups * down(sweep) * across(sweep);
  }
  static void clear(const Sweep& sweep, Queue& queue, Job& job) {
    job.dq_floats = fragments(sweep, 1) * FRAGMENT;
    const int64_t floats = sweep.extent().batches * job.dq_floats;
    job.dq = take_zeros<float>(queue, floats + 1);
    if (queue.live()) job.claimed = reinterpret_cast<unsigned*>(job.dq + floats);
  }
  static int64_t blocks(const Sweep& sweep) { return ceil_div(fragments(sweep, sweep.extent().batches) * 8, THREADS); }

  // Fragment `first` of the 16 queries from `at` on.
  static KFORGE_DEVICE float* at_fragment(const Sweep& sweep, const Job& job, unsigned batch, Position at, int first) {
    const int64_t strip = at.group * down(sweep) + unsigned(at.column) / 16;
    return job.dq + batch * job.dq_floats + (strip * across(sweep) + first) * FRAGMENT;
  }

  // A warp's terms from that fragment on. What lies past an end is dropped.
  template <int N>
  static KFORGE_DEVICE void add(const Sweep& sweep, const Job& job, unsigned batch, Position at, int first,
                                const float (&terms)[N][4]) {
    if (at.column >= sweep.extent().columns) return;
    float* const sums = at_fragment(sweep, job, batch, at, first) + threadIdx.x % 32 * (IN_FOURS ? 4 : 1);
    const int count = across(sweep) - first;
#pragma unroll
    for (int n = 0; n < N; n++) {
      if (n >= count) break;
#if __CUDA_ARCH__ >= 900
      const float4 four = make_float4(terms[n][0], terms[n][1], terms[n][2], terms[n][3]);
      atomicAdd(reinterpret_cast<float4*>(sums + n * FRAGMENT), four);
#else
#pragma unroll
      for (int e = 0; e < 4; e++) atomicAdd(sums + n * FRAGMENT + e * 32, terms[n][e]);
#endif
    }
  }

  static KFORGE_DEVICE void run(const Sweep& sweep, const Job& job) {
    const Extent extent = sweep.extent();
    // The last sums come first, while L2 still has them.
    const int64_t thread = int64_t(gridDim.x - 1 - blockIdx.x) * THREADS + threadIdx.x;
    if (thread >= fragments(sweep, extent.batches) * 8) return;
    const unsigned line = unsigned(thread / across(sweep)), strip = line / 8, run = strip / down(sweep);
    const int n = int(thread - int64_t(line) * across(sweep)), row = line % 8;
    const float4* from = reinterpret_cast<const float4*>(job.dq + (int64_t(strip) * across(sweep) + n) * FRAGMENT);
    float held[4][4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float4 four = from[IN_FOURS ? row * 4 + i : i * 8 + row];
      held[i][0] = four.x, held[i][1] = four.y, held[i][2] = four.z, held[i][3] = four.w;
    }
    const unsigned groups = unsigned(extent.column_groups);
    const auto batch = sweep.batch(run / groups);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Position at = {int(run % groups), int(strip % down(sweep)) * 16 + half * 8 + row};
      if (at.column >= extent.columns) return;
      Values<float> values;
#pragma unroll
      for (int i = 0; i < SPAN; i++)
        values[i] = IN_FOURS ? held[i / 2][half * 2 + i % 2] : held[half * 2 + i % 2][i / 2];
      const int64_t own = sweep.dq_row(batch, at);
      sweep.store_dq(Span::at(own, n * SPAN, own + 1, sweep.width(Sweep::DQ_KEYS)), values);
    }
  }
};

// Leaves a warp's weights in shared memory, where dQ's GEMM reads them transposed. Those of rows past the `count` may
// be infinite, and become zeros.
template <int M, int N, class T, int BM, int BN>
KFORGE_DEVICE void share_weights(SharedTile<T, BM, BN> tile, const float (&weights)[M][N][4], int count) {
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (int m = 0; m < M; m++) {
    const unsigned first = (threadIdx.x / 32 * M + m) * 16;
    const bool inside[2] = {row_of<M>(m * 2) < count, row_of<M>(m * 2 + 1) < count};
#pragma unroll
    for (int n = 0; n < N; n += 2) {
      if constexpr (sizeof(T) == 2) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float* pair = weights[m][n + i / 2] + i % 2 * 2;
          pairs[i] = inside[i % 2] ? pack<T>(pair[0], pair[1]) : 0;
        }
#if __CUDA_ARCH__ >= 900
        stmatrix(tile.at(lane % 16, lane / 16, first, n), pairs);
#else
#pragma unroll
        for (int i = 0; i < 4; i++)
          reinterpret_cast<uint32_t*>(tile.at(lane / 4, 0, first + i % 2 * 8, n + i / 2))[lane % 4] = pairs[i];
#endif
      } else {
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float* pair = weights[m][n + i / 2] + i % 2 * 2;
          char* chunk = tile.at(lane / 4, lane / 2 % 2, first + i % 2 * 8, (n + i / 2) * 2);
          reinterpret_cast<float2*>(chunk)[lane % 2] = inside[i % 2] ? make_float2(pair[0], pair[1]) : float2{};
        }
      }
    }
  }
}

}  // namespace kforge::attention
