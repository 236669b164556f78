// Finds the tiles that a mask empties, which are skipped, and those that it keeps whole, which are not masked.
//
// The sweep's `bounds` tell that from positions. A mask that is data, such as the documents packed in a row, is its
// `keeps`. `FillTable` evaluates that once for all the heads that share it, and leaves a byte for each tile.
#pragma once

#include "kforge/attention/interval.cuh"
#include "kforge/attention/job.cuh"

namespace kforge::attention {

constexpr int KEEPS_SOME = 1, KEEPS_ALL = 2;

template <class Sweep, int BM, int BN>
struct FillTable {
  static constexpr int THREADS = 128, BLOCKS = 1;

  // A lane keeps some columns, and the warps share out the rows.
  static KFORGE_DEVICE void run(const Sweep& sweep, const Job& job) {
    constexpr int EACH = (BN + 31) / 32;
    __shared__ typename Sweep::Row values[BM];
    const unsigned row_tile = blockIdx.x / job.column_tiles;
    const int first = blockIdx.x % job.column_tiles * BN;
    const int last = int(least<int64_t>(sweep.extent().columns, first + BN)) - 1;
    const auto batch = sweep.batch(unsigned(sweep.batch_with_mask(row_tile / job.row_tiles)));
    const Rows rows = job.rows(0, row_tile % job.row_tiles, BM);
    const auto at = [&](int i) { return Position{0, least<int>(first + i * 32 + threadIdx.x % 32, last)}; };
    typename Sweep::Column columns[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) columns[i] = sweep.column(batch, at(i), sweep.load_column(batch, at(i)));
    for (int n = threadIdx.x; n < rows.count; n += THREADS) values[n] = sweep.row(batch, rows.first + n);
    __syncthreads();
    bool some = false, all = true;
#pragma unroll 4
    for (int n = threadIdx.x / 32; n < rows.count; n += THREADS / 32) {
      const auto row = values[n];
#pragma unroll
      for (int i = 0; i < EACH; i++) {
        const bool kept = sweep.keeps(batch, row, at(i), columns[i]);
        some |= kept, all &= kept;
      }
    }
    const int entry = (__syncthreads_or(some) ? KEEPS_SOME : 0) | (__syncthreads_and(all) ? KEEPS_ALL : 0);
    if (threadIdx.x == 0) job.table[blockIdx.x] = uint8_t(entry);
  }
};

// Whether the mask keeps the tile of BN columns from `at` on. One that reaches past the last column is not whole.
template <int BN, class Sweep, class Batch>
KFORGE_DEVICE Interval kept_of(const Sweep& sweep, const Job& job, const Batch& batch, Rows rows, int row_tile,
                               Position at) {
  const int64_t end = int64_t(at.column) + BN, columns = sweep.extent().columns;
  Interval kept = sweep.bounds(batch, {rows.first, rows.first + rows.count - 1}, interval::point(at.group),
                               {at.column, least(end, columns) - 1});
  if constexpr (Sweep::HAS_TABLE) {
    const int entry = job.table[(sweep.mask_of(batch) * job.row_tiles + row_tile) * job.column_tiles + at.column / BN];
    kept = interval::logical_and(kept, {entry & KEEPS_ALL, entry & KEEPS_SOME});
  }
  return {kept.low && end <= columns, kept.high};
}

// The tile of rows whose turn it is. Where the first rows do not reach the last columns, as under a causal mask, later
// rows are taken to be longer.
template <int BM, int BN, class Sweep, class Batch>
KFORGE_DEVICE int longest_first(const Sweep& sweep, const Job& job, const Batch& batch, int turn) {
  const Position last = {0, (job.column_tiles - 1) * BN};
  return kept_of<BN>(sweep, job, batch, job.rows(0, 0, BM), 0, last).high ? turn : job.row_tiles - 1 - turn;
}

struct ColumnTile {
  Position at;
  bool exists, is_whole;
};

// Goes through a block's tiles that are not empty. Each lane judges one of the next 32, so a warp needs no barrier.
//
// IN_STEP, it takes all groups at one position before the next, and from the last one if the block `descends`. Under a
// causal mask, long blocks that descend together then read the same tiles at the same time, while L2 has them. So do
// the short ones that follow them and ascend.
template <int BN, bool IN_STEP = false>
class ColumnTiles {
 public:
  KFORGE_DEVICE explicit ColumnTiles(int first) : first_(first - 32) {}

  template <class Sweep, class Block>
  KFORGE_DEVICE ColumnTile next(const Sweep& sweep, const Job& job, const Block& block) {
    while (!pending_)
      if (!judge_more(sweep, job, block)) return {};
    const int lane = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    return {position(sweep, job, block, first_ + lane), true, bool(whole_ >> lane & 1)};
  }

  template <class Sweep, class Block>
  static KFORGE_DEVICE int count(const Sweep& sweep, const Job& job, const Block& block) {
    int found = 0;
    for (ColumnTiles tiles(block.first_tile); tiles.judge_more(sweep, job, block);) found += __popc(tiles.pending_);
    return found;
  }

 private:
  int first_;
  unsigned pending_ = 0, whole_ = 0;

  template <class Sweep, class Block>
  static KFORGE_DEVICE Position position(const Sweep& sweep, const Job& job, const Block& block, unsigned n) {
    const unsigned groups = unsigned(sweep.extent().column_groups);
    if constexpr (IN_STEP) {
      n = block.descends ? block.first_tile + block.end_tile - 1 - n : n;
      return {int(n % groups), int(n / groups) * BN};
    } else {
      const unsigned group = groups == 1 ? 0 : n / job.column_tiles;
      return {int(group), int(n - group * job.column_tiles) * BN};
    }
  }

  template <class Sweep, class Block>
  KFORGE_DEVICE bool judge_more(const Sweep& sweep, const Job& job, const Block& block) {
    if (first_ + 32 >= block.end_tile) return false;
    first_ += 32;
    Interval kept = {};
    if (const int own = first_ + threadIdx.x % 32; own < block.end_tile)
      kept = kept_of<BN>(sweep, job, block.batch, block.rows, block.row_tile, position(sweep, job, block, own));
    pending_ = __ballot_sync(ALL_LANES, kept.high != 0), whole_ = __ballot_sync(ALL_LANES, kept.low != 0);
    return true;
  }
};

}  // namespace kforge::attention
