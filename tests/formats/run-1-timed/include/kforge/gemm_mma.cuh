// A GEMM on the tensor cores of sm_80 and later, at any size and alignment: cp.async fills a ring of stages, ldmatrix
// reads them, mma.sync multiplies. With LEFT_SUMS it also sums the left operand over the depth.
#pragma once

#include "mma.cuh"
#include "product.cuh"

namespace kforge {

// One step of an operand in shared memory, OWN x BK, laid out the way round that it is in global memory.
template <class T, int OWN, int BK, bool K_MAJOR, int THREADS>
struct Panel {
  static constexpr int LINES = K_MAJOR ? OWN : BK, LENGTH = K_MAJOR ? BK : OWN, CHUNKS = LENGTH / 8;
  static constexpr int SWIZZLE = CHUNKS < 8 ? CHUNKS : 8;
  static_assert(sizeof(T) == 2 && THREADS % CHUNKS == 0);

  T elements[LINES * LENGTH];

  // Chunks of 16 bytes are swizzled, so that the same chunk of eight lines in a row covers all the banks.
  KFORGE_DEVICE T* at(unsigned line, unsigned place) {
    return elements + line * LENGTH + (place / 8 ^ line / (8 / SWIZZLE) % SWIZZLE) * 8 + place % 8;
  }

  // Zeros stand for what lies beyond the matrix. The length of its lines decides how wide a copy may be.
  KFORGE_DEVICE void load(const T* matrix, int64_t first, int64_t size, int64_t first_k, int64_t depth) {
    const unsigned owns = least<int64_t>(size - first, OWN), ks = least<int64_t>(depth - first_k, BK);
    const unsigned lines = K_MAJOR ? owns : ks, length = K_MAJOR ? ks : owns;
    const int64_t stride = K_MAJOR ? depth : size;
    const T* corner = matrix + (K_MAJOR ? first * depth + first_k : first_k * size + first);
    if (stride % 8 == 0) {
      const unsigned top = threadIdx.x / CHUNKS, place = threadIdx.x % CHUNKS * 8;
      const T* from = corner + top * stride + place;
#pragma unroll
      for (unsigned down = 0; down < LINES; down += THREADS / CHUNKS, from += THREADS / CHUNKS * stride) {
        const bool inside = top + down < lines && place < length;
        if (LINES * CHUNKS >= THREADS || top < LINES)
          copy_async<16>(at(top + down, place), inside ? from : matrix, inside);
      }
    } else if (stride % 2 == 0) {
#pragma unroll 1
      for (unsigned i = threadIdx.x * 2; i < LINES * LENGTH; i += THREADS * 2) {
        const unsigned line = i / LENGTH, place = i % LENGTH;
        const bool inside = line < lines && place < length;
        copy_async<4>(at(line, place), inside ? corner + line * stride + place : matrix, inside);
      }
    } else {  // cp.async moves no fewer than four bytes
#pragma unroll 1
      for (unsigned i = threadIdx.x; i < LINES * LENGTH; i += THREADS) {
        const unsigned line = i / LENGTH, place = i % LENGTH;
        const auto* from = reinterpret_cast<const uint16_t*>(corner) + line * stride + place;
        *reinterpret_cast<uint16_t*>(at(line, place)) = line < lines && place < length ? *from : 0;
      }
    }
  }

  // 16 x 16 elements as mma.sync takes them: one left operand, or two right ones.
  template <bool LEFT>
  KFORGE_DEVICE void read(uint32_t (&fragment)[4], unsigned own, unsigned k) {
    const unsigned line = threadIdx.x % 8, odd = threadIdx.x / 8 % 2 * 8, upper = threadIdx.x / 16 % 2 * 8;
    own += LEFT ? odd : upper;
    k += LEFT ? upper : odd;
    load_matrices<!K_MAJOR>(fragment, K_MAJOR ? at(own + line, k) : at(k + line, own));
  }
};

template <class Operands, int BM, int BN, int BK, int STAGES, bool LEFT_SUMS = false>
struct MmaGemm {
  using T = typename Operands::Left;
  using Arguments = PointerArguments<Operands>;
  static constexpr int THREADS = 128, WARPS_N = BM == 16 ? 4 : BN <= 32 ? 1 : 2, WARPS_M = 4 / WARPS_N;
  static constexpr int WM = BM / WARPS_M, WN = BN / WARPS_N;
  static constexpr int BLOCKS = WM * WN > 2048 ? 2 : WM * WN > 1024 ? 3 : 4;  // what the sums leave registers for
  static_assert(std::is_same_v<T, typename Operands::Right> && sizeof(T) == 2, "tensor cores take one 16-bit type");
  static_assert(WM % 16 == 0 && WN % 16 == 0 && BK % 16 == 0 && STAGES >= 2);

  struct Stage {
    Panel<T, BM, BK, Operands::LEFT_K, THREADS> left;
    Panel<T, BN, BK, Operands::RIGHT_K, THREADS> right;
  };
  using WarpDrain = Drain<WM, WN>;
  static constexpr int RING_BYTES = STAGES * sizeof(Stage), PATCH_BYTES = 4 * WarpDrain::PATCH_FLOATS * sizeof(float);

  template <class Kernel, class Context>
  static Product launch(Queue& queue, Kernel kernel, const Context& context, const T* left, const T* right,
                        const Extent& extent, int splits) {
    const Product job = Product::divide<BM, BN, BK, LEFT_SUMS>(queue, extent, splits);
    queue.launch(kernel, job.tiles(), THREADS, greatest(RING_BYTES, PATCH_BYTES), context, Arguments{left, right, job});
    return job;
  }

  template <class Epilogue>
  static KFORGE_DEVICE void run(const Arguments& arguments, const Epilogue& epilogue) {
    extern __shared__ __align__(128) unsigned char mma_shared[];
    Stage* stages = reinterpret_cast<Stage*>(mma_shared);
    const Product& job = arguments.job;
    const Tile tile = job.template tile<BM, BN>(blockIdx.x);
    const int warp = threadIdx.x / 32, row = warp / WARPS_N * WM, column = warp % WARPS_N * WN;
    const T* left = arguments.left + tile.batch * job.rows * job.depth;
    const T* right = arguments.right + tile.batch * job.columns * job.depth;

    // Loads run STAGES - 1 steps ahead, so the first turns only load
    float sums[WM * WN / 32] = {}, left_sums[WM / 16][4] = {};
    int filling = 0;
#pragma unroll 1
    for (int step = tile.first - (STAGES - 1); step < tile.last; step++) {
      if (step >= tile.first) {
        wait_copies<STAGES - 2>();
        __syncthreads();  // this step has landed for every thread, and none still reads the stage about to be filled
      }
      if (const int ahead = step + STAGES - 1; ahead < tile.last) {
        stages[filling].left.load(left, tile.row, job.rows, int64_t(ahead) * BK, job.depth);
        stages[filling].right.load(right, tile.column, job.columns, int64_t(ahead) * BK, job.depth);
      }
      commit_copies();  // even if empty, so that the count of pending groups holds to the end
      filling = filling + 1 == STAGES ? 0 : filling + 1;
      if (step < tile.first) continue;

      Stage& stage = stages[filling];  // the next to be filled is the oldest
      const bool sums_left = LEFT_SUMS && column == 0 && step >= tile.sum_first && step < tile.sum_last;
#pragma unroll
      for (int k = 0; k < BK; k += 16) {
        uint32_t a[WM / 16][4], b[WN / 16][4];
#pragma unroll
        for (int m = 0; m < WM / 16; m++) stage.left.template read<true>(a[m], row + m * 16, k);
#pragma unroll
        for (int n = 0; n < WN / 16; n++) stage.right.template read<false>(b[n], column + n * 16, k);
#pragma unroll
        for (int m = 0; m < WM / 16; m++) {
#pragma unroll
          for (int n = 0; n < WN / 8; n++)
            mma<T>(sums + (m * WN / 8 + n) * 4, a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
        }
        if (sums_left) {
#pragma unroll
          for (int m = 0; m < WM / 16; m++) mma<T>(left_sums[m], a[m], TWO_ONES<T>, TWO_ONES<T>);
        }
      }
    }

    // The patches take over the ring's memory
    wait_copies<0>();
    __syncthreads();
    if (LEFT_SUMS && column == 0) {
#pragma unroll
      for (int m = 0; m < WM / 16; m++) job.store_left_sums(tile, row + m * 16, left_sums[m]);
    }
    float* patch = reinterpret_cast<float*>(mma_shared) + warp * WarpDrain::PATCH_FLOATS;
    WarpDrain::template run<false>(sums, patch, job, tile, row, column, epilogue);
  }
};

}  // namespace kforge
