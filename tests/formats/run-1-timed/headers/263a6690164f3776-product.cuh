// What every GEMM here shares: the description of a product, its division into tiles, and the way from tensor-core
// accumulators to an epilogue. A GEMM is a class with
//
//   THREADS, BLOCKS                                   its launch bounds
//   Arguments                                         its kernel's argument
//   static Product launch(queue, kernel, context, left, right, Extent, splits)
//   static __device__ void run(arguments, epilogue)   the kernel's body; columns.cuh describes epilogues
#pragma once

#include "columns.cuh"

namespace kforge {

// Which axis of an operand is contiguous in memory: the summed one, or its own.
enum class Major { K, MN };

template <class LeftType, Major LEFT_MAJOR, class RightType, Major RIGHT_MAJOR>
struct Operands {
  using Left = LeftType;
  using Right = RightType;
  static constexpr bool LEFT_K = LEFT_MAJOR == Major::K, RIGHT_K = RIGHT_MAJOR == Major::K;
};

// An epilogue's rows count on through the batches.
struct Extent { int64_t batches, rows, columns, depth; };

// One block's work at one time: the steps [first, last) of the depth, for one tile of the result.
struct Tile {
  int64_t batch, row, column;
  int split, first, last;
  int sum_part, sum_first, sum_last;  // its share of the left operand's sums
};

struct Product : Extent {
  unsigned row_tiles, column_tiles;
  int steps, splits;
  float* partials;   // [splits][batches * rows][columns], where there is more than one split
  float* left_sums;  // [splits * column_tiles][rows]: parts of the left operand's sums over the depth, where asked for

  template <int BM, int BN, int BK, bool LEFT_SUMS>
  static Product divide(Queue& queue, const Extent& extent, int splits) {
    Product job = {extent, unsigned(ceil_div(extent.rows, BM)), unsigned(ceil_div(extent.columns, BN)),
                   int(ceil_div(extent.depth, BK)), 1, nullptr, nullptr};
    job.splits = limit_splits(splits, job.tiles(), job.steps / 2);
    if (job.splits > 1) job.partials = queue.take<float>(job.splits * job.batches * job.rows * job.columns);
    if (LEFT_SUMS) job.left_sums = queue.take<float>(job.rows * job.splits * job.column_tiles);
    return job;
  }

  KFORGE_ANYWHERE unsigned tiles() const { return unsigned(batches) * row_tiles * column_tiles * splits; }

  // What is left for `reduce_partials`.
  Columns second_stage() const {
    return Columns::of_partials(partials, batches * rows, columns, splits > 1 ? splits : 0);
  }
  Columns left_sums_stage() const {
    return Columns::of_partials(left_sums, 1, rows, left_sums ? int64_t(splits) * column_tiles : 0);
  }

  // Tiles go down bands of eight, so that those in flight share rows and columns of the operands in L2.
  template <int BM, int BN>
  KFORGE_DEVICE Tile tile(unsigned index) const {
    const unsigned in_matrix = row_tiles * column_tiles, matrix = index / in_matrix, within = index % in_matrix;
    const unsigned band = within / (8 * column_tiles), in_band = within % (8 * column_tiles);
    const unsigned height = least(8u, row_tiles - band * 8), across = in_band / height;
    const int split = matrix / unsigned(batches);
    const int first = share(steps, split, splits), last = share(steps, split + 1, splits);
    // The tiles of one row all load the same left operand, and each sums a share of it.
    return {matrix % unsigned(batches), int64_t(band * 8 + in_band % height) * BM, int64_t(across) * BN,
            split, first, last, int(split * column_tiles + across),
            first + share(last - first, across, column_tiles), first + share(last - first, across + 1, column_tiles)};
  }

  KFORGE_DEVICE Span span(const Tile& tile, int row, int column) const {
    Span at = Span::at(tile.row + row, tile.column + column, rows, columns);
    at.row += tile.batch * rows;
    return at;
  }

  KFORGE_DEVICE float* partial_row(const Tile& tile, int64_t row) const {
    return partials + (tile.split * batches * rows + row) * columns;
  }

  // `sums` is a 16 x 8 accumulator of the left operand times ones, so all of its columns are equal.
  KFORGE_DEVICE void store_left_sums(const Tile& tile, int row, const float (&sums)[4]) const {
    const int64_t upper = tile.row + row + threadIdx.x % 32 / 4;
    if (threadIdx.x % 4) return;
    if (upper < rows) left_sums[tile.sum_part * rows + upper] = sums[0];
    if (upper + 8 < rows) left_sums[tile.sum_part * rows + upper + 8] = sums[2];
  }

 private:
  // Where part `part` of `total` things begins, when they are dealt out as evenly as they can be.
  static KFORGE_DEVICE int share(unsigned total, unsigned part, unsigned parts) {
    return total / parts * part + least(part, total % parts);
  }
};

template <class Operands>
struct PointerArguments {
  const typename Operands::Left* left;
  const typename Operands::Right* right;
  Product job;
};

// Tensor cores leave each lane with pairs of columns, and memory wants spans. So a warp's ROWS x COLUMNS sums pass
// through its own shared memory, one patch of 16 rows at a time. The loop over patches stays rolled, which keeps the
// epilogue's code, and the compiler's time, small.
template <int ROWS, int COLUMNS>
struct Drain {
  static constexpr int WIDTH = COLUMNS < 64 ? COLUMNS : 64, PATCH_FLOATS = 16 * WIDTH;
  static constexpr int ACROSS = COLUMNS / WIDTH, PATCHES = ROWS / 16 * ACROSS;
  static constexpr int LANES = WIDTH / SPAN, PASSES = 16 * LANES / 32;
  static_assert(ROWS % 16 == 0 && COLUMNS % WIDTH == 0 && PASSES >= 1, "a patch must give every lane a span");

  // Swizzled in chunks of four floats: neither the pairs going in nor the spans coming out meet in a bank.
  static KFORGE_DEVICE int offset(int row, int column) {
    const int chunk = column / 4, flip = (row * WIDTH + column) / 32 % 2;
    return row * WIDTH + (chunk ^ row % 4 * 2 % (WIDTH / 4) ^ flip) * 4 + column % 4;
  }

  // Four floats a lane and not a span, whose two stores would each fill only half of every 32-byte sector.
  static KFORGE_DEVICE void store_partials(const float* patch, const Product& job, const Tile& tile, int row,
                                           int column) {
    const int left = threadIdx.x % (WIDTH / 4) * 4;
    const Span top = job.span(tile, row, column + left);
    const int rows = top.count ? int(least<int64_t>(job.rows - tile.row - row, 16)) : 0;
#pragma unroll 2
    for (int down = threadIdx.x % 32 / (WIDTH / 4); down < rows; down += 128 / WIDTH) {
      const float* from = patch + offset(down, left);
      float* to = job.partial_row(tile, top.row + down) + top.column;
      if (top.whole) {
        *reinterpret_cast<float4*>(to) = *reinterpret_cast<const float4*>(from);
      } else {
#pragma unroll 1
        for (int i = 0; i < least(top.count, 4); i++) to[i] = from[i];
      }
    }
  }

  // `sums` holds 16 x 8 accumulators in row-major order; `row` and `column` are the warp's corner in the tile.
  template <bool WHOLE, class Epilogue>
  static KFORGE_DEVICE void run(const float (&sums)[ROWS * COLUMNS / 32], float* patch, const Product& job,
                                const Tile& tile, int row, int column, const Epilogue& epilogue) {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int current = 0; current < PATCHES; current++) {
      const auto span = [&](int pass) {
        return job.span(tile, row + current / ACROSS * 16 + pass * 32 / LANES + lane / LANES,
                        column + current % ACROSS * WIDTH + lane % LANES * SPAN);
      };

      // The epilogue's loads fly while the patch is turned
      typename Epilogue::Inputs inputs[PASSES];
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        const Span at = span(pass);
        if (at.count && job.splits == 1) inputs[pass] = epilogue.load(WHOLE ? at.as_whole() : at);
      }

      // Registers cannot be indexed at run time, hence a branch for each patch
#pragma unroll
      for (int each = 0; each < PATCHES; each++) {
        if (each != current) continue;
#pragma unroll
        for (int pair = 0; pair < WIDTH / 4; pair++) {
          const int first = each * WIDTH / 2 + pair * 2;
          float* to = patch + offset(lane / 4 + pair % 2 * 8, pair / 2 * 8 + lane % 4 * 2);
          *reinterpret_cast<float2*>(to) = make_float2(sums[first], sums[first + 1]);
        }
      }
      __syncwarp();

      if (job.splits > 1) {
        store_partials(patch, job, tile, row + current / ACROSS * 16, column + current % ACROSS * WIDTH);
        __syncwarp();
        continue;
      }
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        const int patch_row = pass * 32 / LANES + lane / LANES, patch_column = lane % LANES * SPAN;
        const float4 low = *reinterpret_cast<const float4*>(patch + offset(patch_row, patch_column));
        const float4 high = *reinterpret_cast<const float4*>(patch + offset(patch_row, patch_column + 4));
        const Values<float> sum = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
        const Span at = span(pass);
        if (at.count) epilogue.apply(WHOLE ? at.as_whole() : at, sum, inputs[pass]);
      }
      __syncwarp();
    }
  }
};

}  // namespace kforge
