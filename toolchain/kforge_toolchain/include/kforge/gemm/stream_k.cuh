// Stream-K, for tiles that divide the GPU badly. Whole waves of tiles run as they are. The K steps of the other tiles,
// the tail, are laid end to end and shared evenly among a wave of blocks. A block's share is shorter than a tile, so it
// has one or two pieces. It stores their partial sums, and a second kernel adds those up in a fixed order and runs the
// epilogue. No block waits for another, so the grid need not be resident at once.
//
// It takes MmaGemm and WgmmaGemm, with one batch, one side and one term, and no split-K or LEFT_SUMS.
#pragma once

#include "kforge/product.cuh"

namespace kforge {

// A Product whose units from `whole` on are pieces. Cluster c takes the units c, c + grid, c + 2 * grid, and so on.
struct StreamedProduct : Product {
  static constexpr int LEAST_STEPS = 4;  // of a share, to make up for its partial sums
  unsigned whole, tail, shares, grid;
  unsigned each, spare;  // a share has `each` steps, and the first `spare` have one more
  Divisor tile_steps;
  float* pieces;  // [share + tile of the tail][block of the cluster][BM][BN]

  template <int BM, int BN, int BK>
  static StreamedProduct divide(Queue& queue, const Extent& extent, Division division, int blocks_per_sm) {
    division.splits = 1;
    StreamedProduct job = {Product::divide<BM, BN, BK, false>(queue, extent, division)};
    const unsigned units = job.order.units;
    const unsigned wave = greatest(Queue::multiprocessors() * blocks_per_sm / job.cluster.size(), 1);
    const int64_t steps = int64_t(units % wave) * job.steps;
    job.tail = units % wave, job.shares = unsigned(least<int64_t>(steps / LEAST_STEPS, wave));
    if (job.shares <= job.tail || steps > INT32_MAX) job.tail = job.shares = 0;
    job.whole = units - job.tail;
    job.grid = job.whole ? least(wave, units) : job.shares;
    if (!job.tail) return job;
    job.each = unsigned(steps / job.shares), job.spare = unsigned(steps % job.shares);
    job.tile_steps = Divisor::of(job.steps);
    job.pieces = queue.take<float>(int64_t(job.shares + job.tail - 1) * job.cluster.size() * BM * BN);
    return job;
  }

  KFORGE_DEVICE bool has(unsigned unit) const {
    if (unit < whole) return true;
    const bool second = unit - whole >= grid;
    const unsigned share = unit - whole - second * grid;
    if (share >= shares) return false;
    unsigned first = start(share);
    tile_steps.divmod(first);
    return !second || first + length(share) > unsigned(steps);
  }

  // `split` is -1 for a whole tile, and else says where the piece is stored.
  template <int BM, int BN, bool = false, bool = false>
  KFORGE_DEVICE Tile tile(unsigned unit, const ClusterCoord& coord = {}) const {
    unsigned first = 0, last = steps;
    int split = -1;
    if (unit >= whole) {
      const bool second = unit - whole >= grid;
      const unsigned share = unit - whole - second * grid;
      first = start(share);
      const unsigned index = tile_steps.divmod(first) + second, end = first + length(share);
      last = second ? end - steps : least(end, last), first = second ? 0 : first;
      unit = whole + index, split = (share + index) * cluster.size() + coord.column * cluster.rows + coord.row;
    }
    Tile found = Product::tile<BM, BN, false, false>(unit, coord);
    found.split = split, found.first = first, found.last = last;
    return found;
  }

  // A warp's m16n8 accumulators, at `row` and `column` of the tile. Four lanes fill a 32-byte sector.
  template <int BM, int BN, int ROWS, int COLUMNS>
  KFORGE_DEVICE void store_piece(const float (&acc)[ROWS * COLUMNS / 32], const Tile& tile, int row, int column) const {
    float* to = pieces + (int64_t(tile.split) * BM + row + threadIdx.x % 32 / 4) * BN + column + threadIdx.x % 4 * 2;
#pragma unroll
    for (int pair = 0; pair < ROWS * COLUMNS / 64; pair++) {
      const int down = pair / (COLUMNS / 4) * 16 + pair % 2 * 8, across = pair % (COLUMNS / 4) / 2 * 8;
      *reinterpret_cast<float2*>(to + down * BN + across) = make_float2(acc[2 * pair], acc[2 * pair + 1]);
    }
  }

  // The second kernel. It has Columns::THREADS, and each takes a vector of the tail.
  template <int BM, int BN>
  int64_t finish_blocks() const { return ceil_div(int64_t(tail) * cluster.size() * (BM * BN / SPAN), Columns::THREADS); }

  template <int BM, int BN, class Epilogue>
  KFORGE_DEVICE void finish(const Epilogue& epilogue) const {
    constexpr unsigned VECTORS = BM * BN / SPAN;
    const unsigned thread = blockIdx.x * Columns::THREADS + threadIdx.x, vector = thread % VECTORS, size = cluster.size();
    const unsigned index = thread / VECTORS / size, rank = thread / VECTORS % size;
    await_earlier();
    if (index >= tail) return;
    const Tile tile = Product::tile<BM, BN, false, false>(whole + index, ClusterCoord::of(rank, cluster));
    const Span at = span(tile, vector / (BN / SPAN), vector % (BN / SPAN) * SPAN);
    if (!at.count) return;
    const typename Epilogue::Inputs inputs = epilogue.load(at);
    const unsigned last = share_of((index + 1) * steps - 1);
    Values<float> total = {};
#pragma unroll 4
    for (unsigned share = share_of(index * steps); share <= last; share++) {
      const float* piece = pieces + (int64_t(share + index) * size + rank) * (BM * BN);
      const Packed<float> part = Span{0, vector * SPAN, SPAN, true}.load(piece);
#pragma unroll
      for (int i = 0; i < SPAN; i++) total[i] += part[i];
    }
    epilogue.apply(at, total, inputs);
  }

 private:
  KFORGE_DEVICE unsigned start(unsigned share) const { return share * each + least(share, spare); }
  KFORGE_DEVICE unsigned length(unsigned share) const { return each + (share < spare); }
  KFORGE_DEVICE unsigned share_of(unsigned step) const {
    return step < spare * (each + 1) ? step / (each + 1) : (step - spare) / each;
  }
};

// A wave has BLOCKS_PER_SM on each multiprocessor.
template <class Operands, int BLOCKS_PER_SM>
struct StreamK : Operands {
  static_assert(Operands::SIDES * Operands::TERMS == 1 && !Operands::STRIDED && !Operands::BATCHED);
  static constexpr int STREAM_K = BLOCKS_PER_SM;
  using Job = StreamedProduct;
};

}  // namespace kforge
