// For tiles that divide the GPU badly. The rows that make whole waves run as they are. The rest, the tail, run with
// split-K in a second launch of the same kernel, so that they too fill the GPU. It takes one batch, a K-major left
// operand, and any GEMM that splits K through the workspace.
#pragma once

#include "kforge/product.cuh"

namespace kforge {

// The partial sums of the rows from `first_row` on. Without a tail, they have no blocks.
struct Tail {
  Columns partials;
  int64_t first_row;
};

// BM, BN and BK are those of the GEMM's tile, and `division.splits` is for the tail.
template <class Gemm, int BM, int BN, int BK, class Kernel, class Context, class Left, class Right>
Tail launch_with_tail(Queue& queue, Kernel kernel, const Context& context, const Left* left, const Right* right,
                      const Extent& extent, const Division& division) {
  const Cluster& cluster = division.cluster;
  const int64_t height = BM * cluster.rows, wave = greatest(Queue::multiprocessors(), 1);
  const int64_t across = ceil_div(extent.columns, BN * cluster.columns) * cluster.multicast_size();
  const int64_t whole_waves = ceil_div(extent.rows, height) * across / wave * wave;
  Extent head = extent, tail = extent;
  head.rows = least(whole_waves / across * height, extent.rows);
  tail.rows = extent.rows - head.rows;

  // A tail that was not split would run the epilogue itself, on the wrong rows
  Queue dry;
  if (!tail.rows || Product::divide<BM, BN, BK, false>(dry, tail, division).splits == 1) head = extent, tail.rows = 0;
  if (head.rows) Gemm::launch(queue, kernel, context, left, right, head, Division(1, division.raster_group, cluster));
  if (!tail.rows) return {Columns::of_partials(nullptr, 1, 1, 0), 0};
  const Left* below = queue.live() ? left + head.rows * extent.k_size : left;
  return {Gemm::launch(queue, kernel, context, below, right, tail, division).second_stage(), head.rows};
}

// Gives an epilogue the tail's vectors in their place in the whole result.
template <class Epilogue>
struct TailEpilogue {
  using Inputs = typename Epilogue::Inputs;
  Epilogue whole;
  int64_t first_row;

  KFORGE_DEVICE Inputs load(const Span& at) const { return whole.load(placed(at)); }
  KFORGE_DEVICE void apply(const Span& at, const Values<float>& total, const Inputs& in) const {
    whole.apply(placed(at), total, in);
  }
  KFORGE_DEVICE Span placed(const Span& at) const { return {first_row + at.row, at.column, at.count, at.whole}; }
};

template <class Epilogue>
KFORGE_DEVICE void finish_tail(const Tail& tail, const Epilogue& epilogue) {
  await_earlier();
  reduce_partials<Sum<float>>(tail.partials, blockIdx.x, TailEpilogue<Epilogue>{epilogue, tail.first_row});
}

}  // namespace kforge
