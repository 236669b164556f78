// For deep chains without sums over the rows, whose weights leave little shared memory. All results leave through one
// small buffer, and one stage is enough for the inputs: a warp reloads its rows as soon as it has read them.
#pragma once

#include "kforge/b2b_gemm/mma_pipeline.cuh"

namespace kforge {

// Two fragments for each warp. A row of those is two whole sectors.
template <class Tiling, class T>
class StoreBuffer {
 public:
  template <int WIDTH>
  KFORGE_DEVICE void store(const RegisterTile<Tiling, T, WIDTH>& regs, T* matrix, const WarpRows& rows) {
    static_assert(WIDTH % SPAN == 0, "rows are stored as aligned vectors");
    const int warp = threadIdx.x / 32, top = threadIdx.x % 32 / 4, left = threadIdx.x % 4 * SPAN;
    T* const first = matrix + rows.first * WIDTH + (top * WIDTH + left);
#pragma unroll
    for (int m = 0; m < Tiling::WARP_M; m++) {
#pragma unroll
      for (int n = 0; n < count_fragments(WIDTH); n += 2) {
        smem_.write(warp, 0, regs.fragments[m][n]);
        if (n + 1 < count_fragments(WIDTH)) smem_.write(warp, 1, regs.fragments[m][n + 1]);
        __syncwarp();
        if ((n + 2) * FRAGMENT <= WIDTH || n * FRAGMENT + left < WIDTH) {
          const uint4 upper = smem_.vector(warp, top, left), lower = smem_.vector(warp, top + 8, left);
          T* const to = first + (m * FRAGMENT * WIDTH + n * FRAGMENT);
          if (m * FRAGMENT + top < rows.count) *reinterpret_cast<uint4*>(to) = upper;
          if (m * FRAGMENT + top + 8 < rows.count) *reinterpret_cast<uint4*>(to + 8 * WIDTH) = lower;
        }
        __syncwarp();
      }
    }
  }

 private:
  SharedMatrix<T, Tiling::WARPS * FRAGMENT, 2 * FRAGMENT> smem_;
};

// As `for_each_tile`. `compute(stage, rows, release)` calls `release()` once, after its last read of the stage.
template <class Tiling, class Stage, class Prologue, class Load, class Compute>
KFORGE_DEVICE void for_each_deep_tile(int64_t rows, Stage* stages, const Prologue& prologue, const Load& load,
                                      const Compute& compute) {
  if constexpr (Tiling::STAGES > 1) {
    for_each_tile<Tiling, false>(rows, stages, prologue, load,
                                 [&](const Stage& stage, const WarpRows& own) { compute(stage, own, [] {}); });
  } else {
    constexpr int HEIGHT = Tiling::WARP_M * FRAGMENT;
    const int64_t stride = int64_t(gridDim.x) * Tiling::ROWS;
    const auto from = [&](int64_t first) { return WarpRows{first, int(least<int64_t>(rows - first, HEIGHT))}; };
    int64_t first = int64_t(blockIdx.x) * Tiling::ROWS + Tiling::first_fragment() * FRAGMENT;

    // Prologue
    if (first < rows) load(*stages, from(first));
    prologue();
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();

    // Mainloop. No warp waits for another
#pragma unroll 1
    for (; first < rows; first += stride) {
      compute(*stages, from(first), [&] {
        __syncwarp();
        if (first + stride < rows) load(*stages, from(first + stride));
        cp_async_commit();
      });
      cp_async_wait<0>();
      __syncwarp();
    }
  }
}

}  // namespace kforge
