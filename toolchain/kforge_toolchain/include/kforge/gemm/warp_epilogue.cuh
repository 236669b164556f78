// From tensor core accumulators to an epilogue. mma and wgmma leave each lane with pairs of columns, and coalesced
// stores need vectors, so the values are transposed through shared memory.
#pragma once

#include "kforge/product.cuh"

namespace kforge {

// Whether an epilogue first takes statistics from the accumulators; see statistics/epilogue.cuh.
template <class Epilogue, class = void>
constexpr bool REDUCES_ROWS = false;
template <class Epilogue>
constexpr bool REDUCES_ROWS<Epilogue, std::void_t<typename Epilogue::State>> = true;

// The distance to the column that an epilogue reads beside each element's own, or 0; see rotary.cuh.
template <class Epilogue, class = void>
constexpr int PARTNER = 0;
template <class Epilogue>
constexpr int PARTNER<Epilogue, std::void_t<decltype(Epilogue::PARTNER)>> = Epilogue::PARTNER;

// Accumulators as a dual GEMM has them, whose second side is the partners of the first. It only renames registers.
template <int COUNT>
struct WithPartners { float both[2 * COUNT]; };

template <int DISTANCE, int COLUMNS, int COUNT>
KFORGE_DEVICE WithPartners<COUNT> with_partners(const float (&acc)[COUNT]) {
  static_assert(DISTANCE == 1 || (DISTANCE >= 8 && !(DISTANCE & (DISTANCE - 1))), "a lane holds two of eight columns");
  static_assert(COLUMNS % (2 * DISTANCE) == 0, "a warp holds both columns of each pair");
  WithPartners<COUNT> made;
#pragma unroll
  for (int i = 0; i < COUNT; i++) made.both[i] = acc[i], made.both[COUNT + i] = acc[i ^ greatest(DISTANCE / 2, 1)];
  return made;
}

// A warp's ROWS x COLUMNS accumulators pass through its own scratch, one subtile of 16 rows at a time. The loop over
// subtiles stays rolled, which keeps the epilogue's code and the compile time small.
template <int ROWS, int COLUMNS>
struct WarpEpilogue {
  static constexpr int WIDTH = COLUMNS < 64 ? COLUMNS : 64, SCRATCH_FLOATS = 16 * WIDTH;
  static constexpr int SUBTILES_N = COLUMNS / WIDTH, SUBTILES = ROWS / 16 * SUBTILES_N;
  static constexpr int ROW_LANES = WIDTH / SPAN, PASSES = 16 * ROW_LANES / 32, ACC = ROWS * COLUMNS / 32;
  static_assert(ROWS % 16 == 0 && COLUMNS % WIDTH == 0 && PASSES >= 1, "a subtile must give every lane a vector");

  // Swizzled in chunks of four floats: neither the float2 writes nor the float4 reads have bank conflicts.
  static KFORGE_DEVICE int offset(int row, int column) {
    const int chunk = column / 4, flip = (row * WIDTH + column) / 32 % 2;
    return row * WIDTH + (chunk ^ row % 4 * 2 % (WIDTH / 4) ^ flip) * 4 + column % 4;
  }

  // Split-K partials. A lane stores four floats and not eight, whose two stores would each fill half of every 32-byte
  // sector.
  static KFORGE_DEVICE void store_partials(const float* scratch, const Product& job, const Tile& tile, int row,
                                           int column) {
    const int left = threadIdx.x % (WIDTH / 4) * 4;
    const Span top = job.span(tile, row, column + left);
    const int rows = top.count ? int(least<int64_t>(job.rows - tile.row - row, 16)) : 0;
#pragma unroll 2
    for (int down = threadIdx.x % 32 / (WIDTH / 4); down < rows; down += 128 / WIDTH) {
      const float* from = scratch + offset(down, left);
      float* to = job.partial_row(tile, top.row + down) + top.column;
      if (top.whole) {
        *reinterpret_cast<float4*>(to) = *reinterpret_cast<const float4*>(from);
      } else {
#pragma unroll 1
        for (int i = 0; i < least(top.count, 4); i++) to[i] = from[i];
      }
    }
  }

  // `acc` holds m16n8 accumulators in row-major order, and in a dual GEMM the second side's follow the first's. `row`
  // and `column` are the warp's offset in the tile.
  template <bool ALIGNED, class Epilogue, int COUNT>
  static KFORGE_DEVICE void run(const float (&acc)[COUNT], float* scratch, const Product& job, const Tile& tile,
                                int row, int column, const Epilogue& epilogue) {
    if constexpr (PARTNER<Epilogue> > 0)
      run_sides<ALIGNED>(with_partners<PARTNER<Epilogue>, COLUMNS>(acc).both, scratch, job, tile, row, column, epilogue);
    else run_sides<ALIGNED>(acc, scratch, job, tile, row, column, epilogue);
  }

 private:
  template <bool ALIGNED, class Epilogue, int COUNT>
  static KFORGE_DEVICE void run_sides(const float (&acc)[COUNT], float* scratch, const Product& job, const Tile& tile,
                                      int row, int column, const Epilogue& epilogue) {
    constexpr bool DUAL = COUNT == 2 * ACC;
    static_assert(DUAL || COUNT == ACC, "the accumulators cover the warp's tile, once for each side");
    if constexpr (REDUCES_ROWS<Epilogue>) {
      epilogue.template reduce_rows<ROWS, COLUMNS>(acc, job, tile.row + row, tile.column + column);
      if (!Epilogue::STORES) return;
    }
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int current = 0; current < SUBTILES; current++) {
      const auto coords = [&](int pass) {
        return job.span(tile, row + current / SUBTILES_N * 16 + pass * 32 / ROW_LANES + lane / ROW_LANES,
                        column + current % SUBTILES_N * WIDTH + lane % ROW_LANES * SPAN);
      };

      // Issue the epilogue's loads, so that they overlap the transpose
      typename Epilogue::Inputs inputs[PASSES];
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        const Span at = coords(pass);
        if (at.count && job.splits == 1) inputs[pass] = epilogue.load(ALIGNED ? at.as_whole() : at);
      }

      // Accumulators to shared memory
      [[maybe_unused]] Values<float> firsts[PASSES];
      if constexpr (DUAL) {
        fill(scratch, acc, current, lane);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) firsts[pass] = read(scratch, pass, lane);
        __syncwarp();
      }
      fill(scratch, acc + COUNT - ACC, current, lane);

      // Read back as vectors: store partials, or run the epilogue
      if (!DUAL && job.splits > 1) {
        store_partials(scratch, job, tile, row + current / SUBTILES_N * 16, column + current % SUBTILES_N * WIDTH);
        __syncwarp();
        continue;
      }
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        const Values<float> sum = read(scratch, pass, lane);
        const Span at = coords(pass);
        if constexpr (DUAL) {
          if (at.count) epilogue.apply(ALIGNED ? at.as_whole() : at, firsts[pass], sum, inputs[pass]);
        } else {
          if (at.count) epilogue.apply(ALIGNED ? at.as_whole() : at, sum, inputs[pass]);
        }
      }
      __syncwarp();
    }
  }

  // Registers cannot be indexed at run time, hence a branch for each subtile.
  static KFORGE_DEVICE void fill(float* scratch, const float* acc, int current, int lane) {
#pragma unroll
    for (int each = 0; each < SUBTILES; each++) {
      if (each != current) continue;
#pragma unroll
      for (int pair = 0; pair < WIDTH / 4; pair++) {
        const int first = each * WIDTH / 2 + pair * 2;
        float* to = scratch + offset(lane / 4 + pair % 2 * 8, pair / 2 * 8 + lane % 4 * 2);
        *reinterpret_cast<float2*>(to) = make_float2(acc[first], acc[first + 1]);
      }
    }
    __syncwarp();
  }

  static KFORGE_DEVICE Values<float> read(const float* scratch, int pass, int lane) {
    const int row = pass * 32 / ROW_LANES + lane / ROW_LANES, column = lane % ROW_LANES * SPAN;
    const float4 low = *reinterpret_cast<const float4*>(scratch + offset(row, column));
    const float4 high = *reinterpret_cast<const float4*>(scratch + offset(row, column + 4));
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
};

}  // namespace kforge
