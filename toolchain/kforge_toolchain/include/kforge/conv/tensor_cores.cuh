// What the implicit GEMMs share: images in whole 16-byte chunks, a warp's tile on mma.sync, and the cp.async pipeline.
#pragma once

#include "kforge/conv/window.cuh"
#include "kforge/gemm_tf32x3.cuh"

namespace kforge::conv {

// An image of type T with channels last, in which each group's are padded with zeros to whole chunks. One that is not
// so already is copied once.
template <class T, class From>
struct Chunked {
  static constexpr int CHUNK = 16 / sizeof(T), PIXELS = 64;
  const T* data;
  Tensor tensor;
  int channels;  // of a group, with the padding
  int64_t pack_blocks;
  const From* from;
  Radix across, columns, plane, group_chunks;

  KFORGE_ANYWHERE void derive(const Tensor& own, int64_t groups) {
    channels = int(ceil_div(own.size[1] / groups, CHUNK) * CHUNK);
    tensor = Tensor::channels_last(own.size[0], channels * groups, own.size[2], own.size[3], own.size[4]);
  }

  void take(Queue& queue, const From* given, const Tensor& own) {
    data = reinterpret_cast<const T*>(from = given);
    if (std::is_same_v<T, From> && own.stride[1] == 1 && own.size[1] == tensor.size[1]) return;
    const int64_t pixels = own.size[0] * own.plane(), chunks = tensor.size[1] / CHUNK;
    data = queue.take<T>(pixels * chunks * CHUNK);
    pack_blocks = ceil_div(ceil_div(pixels, PIXELS) * PIXELS * chunks, PACK_THREADS);
    // A warp writes up to four chunks of each pixel, so that it reads and writes whole sectors
    across = Radix::of(chunks % 4 == 0 ? 4 : chunks % 2 == 0 ? 2 : 1), columns = Radix::of(chunks / across.value);
    plane = Radix::of(own.plane()), group_chunks = Radix::of(channels / CHUNK);
  }

  KFORGE_DEVICE void pack(int64_t block, const Tensor& own, int64_t groups) const {
    int64_t index = block * PACK_THREADS + threadIdx.x, chunk = across.take(index), pixel = index % PIXELS;
    index /= PIXELS;
    chunk += columns.take(index) * across.value;
    pixel += index * PIXELS;
    int64_t n = pixel, group = chunk;
    const int64_t place = plane.take(n), first = group_chunks.take(group) * CHUNK;
    const int64_t count = unsigned(own.size[1]) / unsigned(groups);
    if (n >= own.size[0]) return;
    const From* source = from + own.offset(n, group * count + first, 0, 0, place);
    Neighbours<T, CHUNK> values;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) values.at[i] = T(first + i < count ? widen(source[i * own.stride[1]]) : 0.0f);
    *reinterpret_cast<Neighbours<T, CHUNK>*>(const_cast<T*>(data) + pixel * tensor.size[1] + chunk * CHUNK) = values;
  }
};

// As cp_async<16>, but it keeps the line in L1, where the next tap finds it.
KFORGE_DEVICE void cp_async_cached(void* to, const void* from, bool inside) {
  const uint32_t address = shared_address(to), size = inside ? 16 : 0;
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
}

// Floats run as 3xTF32, or as one TF32 product, and 16-bit types as they are. gemm_tf32x3.cuh and gemm_mma.cuh say why
// sums are kept outside the tensor cores for floats, and for 16-bit types if ROUNDED.
enum class Math { USUAL, ROUNDED, TF32 };

// A block's tile, of WARPS_M x WARPS_N warps.
template <class T, int BM_, int BN_, int BK_, int STAGES_, int WARPS_M, int WARPS_N, Math MATH = Math::USUAL>
struct Tiles {
  using Type = T;
  static constexpr int BM = BM_, BN = BN_, BK = BK_, STAGES = STAGES_, THREADS = 32 * WARPS_M * WARPS_N;
  static constexpr int WM = BM / WARPS_M, WN = BN / WARPS_N, ACC = WM * WN / 32;
  static constexpr bool FLOAT = sizeof(T) == 4, SPLIT = FLOAT && MATH != Math::TF32, ROUNDED = MATH == Math::ROUNDED;
  static constexpr int BLOCKS = THREADS > 128 ? 1 : ACC > (FLOAT ? 32 : 64) ? 2 : 3;  // as registers allow
  static_assert(WM % 32 == 0 && WN % 16 == 0 && BK % 16 == 0 && STAGES >= 2 && (!FLOAT || WN <= 32));

  template <bool LEFT_K, bool RIGHT_K>
  struct Warp {
    static constexpr int LEFT_WIDTH = FLOAT && !LEFT_K ? 4 : 1, RIGHT_WIDTH = FLOAT && !RIGHT_K ? WN / 8 : 1;
    struct Stage {
      OperandTile<T, BM, BK, LEFT_K, THREADS> left;
      OperandTile<T, BN, BK, RIGHT_K, THREADS> right;
    };
    float acc[ACC] = {};

    static KFORGE_DEVICE int first_row() { return threadIdx.x / 32 / WARPS_N * WM; }
    static KFORGE_DEVICE int first_column() { return threadIdx.x / 32 % WARPS_N * WN; }

    // Of accumulator i, in the block's tile
    static KFORGE_DEVICE int row(int i) {
      const int slot = i / (WN / 2) * 2 + i / 2 % 2;
      return first_row() + slot / 4 * 32 + permuted<LEFT_WIDTH>(slot % 4, threadIdx.x % 32 / 4);
    }
    static KFORGE_DEVICE int column(int i) {
      return first_column() + permuted<RIGHT_WIDTH>(i % (WN / 2) / 4, threadIdx.x % 4 * 2 + i % 2);
    }

    // `fill(stage, step)` starts a step's copies, in order. Afterwards the stages' memory is free for reuse.
    template <class Fill>
    KFORGE_DEVICE void mainloop(Stage* stages, int steps, const Fill& fill) {
      int filling = 0;
#pragma unroll 1
      for (int step = 1 - STAGES; step < steps; step++) {
        if (step >= 0) {
          cp_async_wait<STAGES - 2>();
          __syncthreads();  // this step's copies are done, and no thread still reads the stage to be filled
        }
        if (step + STAGES - 1 < steps) fill(stages[filling], step + STAGES - 1);
        cp_async_commit();
        filling = filling + 1 == STAGES ? 0 : filling + 1;
        if (step < 0) continue;
#pragma unroll(FLOAT ? 1 : BK / 16)
        for (int k = 0; k < BK; k += 16) multiply(stages[filling], k);
      }
      cp_async_wait<0>();
      __syncthreads();
    }

   private:
    KFORGE_DEVICE void multiply(Stage& stage, int k) {
      if constexpr (MATH == Math::TF32) {
        uint32_t a[2][2][4], b[2][WN / 16][4];
        read_tf32<false, RIGHT_WIDTH>(b[0], stage.right, first_column(), k);
        read_tf32<false, RIGHT_WIDTH>(b[1], stage.right, first_column(), k + 8);
#pragma unroll
        for (int down = 0; down < WM; down += 32) {
          read_tf32<true, LEFT_WIDTH>(a[0], stage.left, first_row() + down, k);
          read_tf32<true, LEFT_WIDTH>(a[1], stage.left, first_row() + down, k + 8);
#pragma unroll
          for (int i = 0; i < WN / 4; i++) {
            const int m = i / (WN / 8), n = i % (WN / 8);
            float term[4] = {}, *to = acc + down / 16 * WN / 2 + i * 4;
            mma_tf32(term, a[0][m], b[0][n / 2][n % 2 * 2], b[0][n / 2][n % 2 * 2 + 1]);
            mma_tf32(term, a[1][m], b[1][n / 2][n % 2 * 2], b[1][n / 2][n % 2 * 2 + 1]);
            to[0] += term[0], to[1] += term[1], to[2] += term[2], to[3] += term[3];
          }
        }
      } else if constexpr (FLOAT) {
        const HiLo<false, RIGHT_WIDTH, WN / 16> b(stage.right, first_column(), k);
#pragma unroll
        for (int down = 0; down < WM; down += 32) {
          const HiLo<true, LEFT_WIDTH, 2> a(stage.left, first_row() + down, k);
#pragma unroll
          for (int m = 0; m < 2; m++) {
            float partial[WN / 2] = {};
#pragma unroll
            for (int i = 0; i < 6 * WN / 8; i++) {  // lo * hi, hi * lo and hi * hi, each in two halves of K
              const int n = i % (WN / 8), half = i / (WN / 8) % 2, term = i / (WN / 4);
              const uint32_t* right = (term == 1 ? b.lo : b.hi)[half][n / 2] + n % 2 * 2;
              mma_tf32(partial + n * 4, (term == 0 ? a.lo : a.hi)[half][m], right[0], right[1]);
            }
#pragma unroll
            for (int i = 0; i < WN / 2; i++) acc[(down / 16 + m) * WN / 2 + i] += partial[i];
          }
        }
      } else {
        uint32_t a[WM / 16][4], b[WN / 16][4];
#pragma unroll
        for (int m = 0; m < WM / 16; m++) stage.left.template read<true>(a[m], first_row() + m * 16, k);
#pragma unroll
        for (int n = 0; n < WN / 16; n++) stage.right.template read<false>(b[n], first_column() + n * 16, k);
#pragma unroll
        for (int i = 0; i < ACC / 4; i++) {
          const int m = i / (WN / 8), n = i % (WN / 8);
          float* to = acc + i * 4;
          [[maybe_unused]] float term[4] = {};
          mma<T>(ROUNDED ? term : to, a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
          if constexpr (ROUNDED) to[0] += term[0], to[1] += term[1], to[2] += term[2], to[3] += term[3];
        }
      }
    }
  };
};

}  // namespace kforge::conv
