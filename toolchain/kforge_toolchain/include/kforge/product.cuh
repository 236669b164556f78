// What all the GEMMs share: operand descriptions and the tile scheduler. A GEMM is a class with
//
//   THREADS, BLOCKS                                   its launch bounds
//   Arguments                                         its kernel's parameter
//   static Product launch(queue, kernel, context, left, right, Extent, Division, Staging)
//   static __device__ void run(arguments, epilogue)   the kernel's body; columns.cuh describes epilogues
//
// `left` is the M x K operand, and `right` the K x N one. A step is BK of the K axis: one iteration of the mainloop.
#pragma once

#include "kforge/columns.cuh"

namespace kforge {

// ---- Operands

// An operand's contiguous axis: K, or its M or N.
enum class Major { K, MN };

struct Product;

template <class LeftType, Major LEFT_MAJOR, class RightType, Major RIGHT_MAJOR>
struct Operands {
  using Left = LeftType;
  using Right = RightType;
  static constexpr bool LEFT_K = LEFT_MAJOR == Major::K, RIGHT_K = RIGHT_MAJOR == Major::K;
  static constexpr int SIDES = 1, TERMS = 1;
  static constexpr bool STRIDED = false, BATCHED = false;
  static constexpr bool PROMOTED = false;  // whether WgmmaGemm must keep a sum as accurate as float32's own
  static constexpr int WARP_COLUMNS = 32;  // MmaGemm gives a warp all the columns of a tile that is no wider
  static constexpr int STREAM_K = 0;       // see gemm/stream_k.cuh
  using Job = Product;
};

// A dual GEMM, as in a gated MLP: one left operand times two right ones, its sides. Each side has half of a tile's BN
// columns, and the epilogue's `apply` takes (at, first, second, inputs). It has no batches and no split-K.
template <class Operands>
struct Paired : Operands {
  static constexpr int SIDES = 2;
};

// One side of a dual GEMM: the columns from `start` on, of a matrix that has `columns`. Unless that is K-major, `start`
// is a multiple of 8.
template <class T>
struct Side {
  const T* matrix;
  int64_t columns, start;
};
template <class T>
struct Sides {
  Side<T> first, second;
  KFORGE_DEVICE const Sides& operator+(int64_t) const { return *this; }  // a batch offset; there is one batch
};

// A sum of COUNT GEMMs with the same layouts, run as one over their concatenated K axes. It has no batches.
template <class Operands, int COUNT>
struct Added : Operands {
  static constexpr int TERMS = COUNT;
};

// The left operands of such a sum, or the right ones.
template <class T, int COUNT>
struct Terms {
  struct Term {
    const T* matrix;
    int64_t k_size;
  } at[COUNT];
};

// A batched GEMM whose matrices lie within larger tensors, as the heads of a projection do.
template <class Operands>
struct Strided : Operands {
  static constexpr bool STRIDED = true;
};

// For WgmmaGemm, which otherwise takes one batch. If they are `Strided`, starts and strides are multiples of 8.
template <class Operands>
struct Batched : Operands {
  static constexpr bool BATCHED = true;
};

template <class T>
struct StridedMatrix {
  const T* first;
  int64_t pitch;  // from row to row
};

// One of its operands. Batch number outer * inner_count + inner starts at outer * outer_stride + inner * inner_stride.
// Strides are in elements.
template <class T>
struct StridedBatches {
  const T* first;
  int64_t pitch, outer_stride, inner_stride = 0, inner_count = 1;

  KFORGE_DEVICE StridedMatrix<T> operator+(int64_t batch) const {
    const unsigned outer = unsigned(batch) / unsigned(inner_count);
    return {first + outer * outer_stride + (batch - outer * inner_count) * inner_stride, pitch};
  }
};

// What `launch` takes as its operands.
template <class Operands, class T>
using OneOperand = std::conditional_t<Operands::STRIDED, StridedBatches<T>, const T*>;
template <class Operands, class T = typename Operands::Left, class One = OneOperand<Operands, T>>
using LeftOperand = std::conditional_t<(Operands::TERMS > 1), Terms<T, Operands::TERMS>, One>;
template <class Operands, class T = typename Operands::Right, class One = OneOperand<Operands, T>>
using RightOperand = std::conditional_t<Operands::SIDES == 2, Sides<T>, LeftOperand<Operands, T, One>>;

// The problem's shape. The epilogue sees the batches stacked: its rows run from 0 to batches * rows.
struct Extent { int64_t batches, rows, columns, k_size; };

// The K that the mainloop covers. Each term of a sum starts on a new step, so its K is rounded up to BK.
template <int BK, class Left>
Extent pad_k_to_steps(const Extent& extent, const Left&) { return extent; }
template <int BK, class T, int COUNT>
Extent pad_k_to_steps(Extent extent, const Terms<T, COUNT>& terms) {
  extent.k_size = 0;
  for (const auto& term : terms.at) extent.k_size += ceil_div(term.k_size, BK) * BK;
  return extent;
}

// ---- Tile scheduler

// A thread block cluster, of at most 8. Its `rows` x `columns` adjacent tiles (1, 2 or 4 each way) share operand loads
// by TMA multicast, and `k_splits` blocks split each tile's K. Only WgmmaGemm has clusters.
struct Cluster {
  int rows = 1, columns = 1, k_splits = 1;
  KFORGE_ANYWHERE int multicast_size() const { return rows * columns; }
  KFORGE_ANYWHERE int size() const { return multicast_size() * k_splits; }
};

// How the work is scheduled. At most `splits` clusters split K through the workspace. Tiles are rasterized in groups of
// `raster_group` tile rows, so that those in flight reuse the operands in L2.
struct Division {
  int splits, raster_group;
  Cluster cluster;
  Division(int splits = 1, int raster_group = 8, Cluster cluster = {})
      : splits(splits), raster_group(raster_group), cluster(cluster) {}
};

// Fast divmod, by multiply and shift, for numbers under 2^31. The GPU has no integer divider, and a small GEMM would
// feel the emulation's latency.
struct Divisor {
  unsigned value, factor, shift;

  static Divisor of(unsigned value) {
    unsigned shift = 31;
    while (uint64_t(1) << (shift - 31) < value) shift++;
    return {value, unsigned(((uint64_t(1) << shift) + value - 1) / value), shift};
  }

  // Returns the quotient, and leaves the remainder in `number`.
  KFORGE_DEVICE unsigned divmod(unsigned& number) const {
    const unsigned quotient = unsigned(uint64_t(number) * factor >> shift);
    number -= quotient * value;
    return quotient;
  }
};

// A block's work item: the K steps [first, last) of one output tile.
struct Tile {
  int64_t batch, row, column;
  int split, first, last;
  int sum_partial, sum_first, sum_last;  // with LEFT_SUMS: which partial it writes, and over which steps
};

// A block's coordinates in its cluster.
struct ClusterCoord {
  unsigned row, column, k_split;

  static KFORGE_DEVICE ClusterCoord of(unsigned rank, const Cluster& cluster) {
    const unsigned rows = cluster.rows, columns = cluster.columns;
    const unsigned rest = rank >> rows / 2;  // for 1, 2 and 4, n / 2 is log2(n)
    return {rank & (rows - 1), rest & (columns - 1), rest >> columns / 2};
  }
};

// A scheduled GEMM. A unit is one cluster's work item.
struct Product : Extent {
  unsigned row_tiles, column_tiles;  // rounded up to whole clusters
  int steps, splits;
  Cluster cluster;
  struct Order {
    Divisor group, height, last_height;  // units in a raster group; its height; the last group's height
    unsigned full_groups, across, units;
    unsigned each, spare;  // a K split has `each` steps, and the first `spare` splits have one more
    Divisor matrix, batches;
  } order;
  float* partials;     // [splits][batches * rows][columns], with split-K
  float* left_sums;    // [left_sum_partials()][rows]: partials of the left operand's sums over K, if asked for
  float* row_sums;     // [column_tiles][rows] and
  float* column_sums;  // [rows / 16][columns]: partial sums of what the epilogue returns, if asked for

  template <int BM, int BN, int BK, bool LEFT_SUMS>
  static Product divide(Queue& queue, const Extent& extent, const Division& division) {
    return divide(queue, extent, division, BM, BN, BK, LEFT_SUMS);
  }

  KFORGE_HOST static Product divide(Queue& queue, const Extent& extent, const Division& division, int bm, int bn,
                                    int bk, bool left_sums) {
    Product job = {};
    static_cast<Extent&>(job) = extent;
    job.steps = int(ceil_div(extent.k_size, bk));
    const Cluster cluster = job.cluster = division.cluster;
    const unsigned down = ceil_div(extent.rows, bm * cluster.rows);
    const unsigned across = ceil_div(extent.columns, bn * cluster.columns);
    const unsigned batches = extent.batches, unsplit = batches * down * across;
    job.row_tiles = down * cluster.rows, job.column_tiles = across * cluster.columns;
    job.splits = limit_splits(division.splits, int64_t(unsplit) * cluster.size(), job.steps / cluster.k_splits / 2);
    if (job.splits > 1) job.partials = queue.take<float>(job.splits * job.batches * job.rows * job.columns);
    if (left_sums) job.left_sums = queue.take<float>(job.rows * job.left_sum_partials());

    const unsigned height = least(greatest(unsigned(division.raster_group / cluster.rows), 1u), down);
    const unsigned shares = job.splits * cluster.k_splits;
    job.order = {Divisor::of(height * across), Divisor::of(height), Divisor::of((down - 1) % height + 1),
                 down / height, across, unsplit * job.splits, job.steps / shares, job.steps % shares,
                 Divisor::of(down * across), Divisor::of(batches)};
    return job;
  }

  // The grid size of a kernel that is not persistent.
  KFORGE_ANYWHERE unsigned tiles() const { return order.units * cluster.size(); }
  int64_t left_sum_partials() const { return int64_t(splits) * cluster.k_splits * column_tiles; }

  // Work for `reduce_partials`, in a second kernel. A stage that is not needed has no blocks.
  Columns second_stage() const {
    return Columns::of_partials(partials, batches * rows, columns, splits > 1 ? splits : 0);
  }
  Columns left_sums_stage() const {
    return Columns::of_partials(left_sums, 1, rows, left_sums ? left_sum_partials() : 0);
  }
  Columns row_sums_stage() const { return Columns::of_partials(row_sums, 1, rows, row_sums ? column_tiles : 0); }
  Columns column_sums_stage() const {
    return Columns::of_partials(column_sums, 1, columns, column_sums ? ceil_div(rows, 16) : 0);
  }

  // The first load waits for this arithmetic, so a GEMM without batches or split-K compiles their divisions out.
  template <int BM, int BN, bool BATCHES = true, bool SPLITS = true>
  KFORGE_DEVICE Tile tile(unsigned unit, const ClusterCoord& coord = {}) const {
    unsigned down = unit, batch = BATCHES || SPLITS ? order.matrix.divmod(down) : 0;
    const unsigned split = BATCHES ? order.batches.divmod(batch) : batch, group = order.group.divmod(down);
    Divisor height = order.height;
    if (group >= order.full_groups) height = order.last_height;
    unsigned across = height.divmod(down);
    if (group % 2) across = order.across - 1 - across;  // serpentine: reuse the columns that the last group left in L2
    down = (group * order.height.value + down) * cluster.rows + coord.row;
    across = across * cluster.columns + coord.column;

    const unsigned k_split = SPLITS ? split * cluster.k_splits + coord.k_split : 0;
    const int first = k_split * order.each + least(k_split, order.spare);
    const int count = order.each + (SPLITS && k_split < order.spare);
    // All tiles of a row load the same left operand, so each sums a share of its steps.
    return {BATCHES ? batch : 0, int64_t(down) * BM, int64_t(across) * BN, int(split), first, first + count,
            int(k_split * column_tiles + across),
            first + share(count, across, column_tiles), first + share(count, across + 1, column_tiles)};
  }

  KFORGE_DEVICE Span span(const Tile& tile, int row, int column) const {
    Span at = Span::at(tile.row + row, tile.column + column, rows, columns);
    at.row += tile.batch * rows;
    return at;
  }

  KFORGE_DEVICE float* partial_row(const Tile& tile, int64_t row) const {
    return partials + (tile.split * batches * rows + row) * columns;
  }

  // `sums` is the m16n8 accumulator of the left operand times ones, so all its columns are equal.
  KFORGE_DEVICE void store_left_sums(const Tile& tile, int row, const float (&sums)[4]) const {
    const int64_t upper = tile.row + row + threadIdx.x % 32 / 4;
    if (threadIdx.x % 4) return;
    if (upper < rows) left_sums[tile.sum_partial * rows + upper] = sums[0];
    if (upper + 8 < rows) left_sums[tile.sum_partial * rows + upper + 8] = sums[2];
  }

 private:
  // Where share `index` of `count` begins, when `total` items are divided as evenly as can be.
  static KFORGE_DEVICE int share(unsigned total, unsigned index, unsigned count) {
    return total / count * index + least(index, total % count);
  }
};

// The tensors that an epilogue reads with `load_source` and writes with `store_result`. Only staged.cuh needs them.
struct Staging {
  const void* source;
  void* results[3];
  int64_t pitches[3];  // each result's row stride in elements, where that exceeds its length
};

template <class Operands>
struct PointerArguments {
  LeftOperand<Operands> left;
  RightOperand<Operands> right;
  typename Operands::Job job;
};

}  // namespace kforge
