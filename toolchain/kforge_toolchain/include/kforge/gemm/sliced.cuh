// A float32 GEMM on 16-bit tensor cores. Each operand is first cut into three bfloat16 slices in the workspace, whose
// sum it is. Of their nine products, the six largest run as one sum of GEMMs, smallest first. What that omits is under
// one float32 rounding of each term. Below 2^-110 an element's last slice is subnormal, and its error is up to 2^-134.
//
// Both operands' rows are a multiple of 8 long, and there is one batch. A tile is at most 128 x 192, and the slices
// take 1.5 times the operands' size.
#pragma once

#include "kforge/product.cuh"

namespace kforge {

template <class Whole>
struct SliceOperands
    : Operands<__nv_bfloat16, Whole::LEFT_K ? Major::K : Major::MN,
               __nv_bfloat16, Whole::RIGHT_K ? Major::K : Major::MN> {
  static constexpr bool PROMOTED = true;
};

// What the inner GEMM takes, for the float32 operands `Whole`.
template <class Whole>
using Slices = Added<SliceOperands<Whole>, 6>;

constexpr int SLICES = 3;

template <class T>
__global__ void slice(const float* from, T* to, int64_t count) {
  await_earlier();
  const int64_t first = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) * SPAN;
  if (first >= count) return;
  constexpr float LARGEST = 0x1.fep127f;  // in bfloat16
  const Span at = {0, first, SPAN, true};
  const Packed<float> whole = at.load(from);
  Values<float> slices[SLICES];
#pragma unroll
  for (int i = 0; i < SPAN; i++) {
    const float value = whole[i];
    slices[0][i] = float(T(fabsf(value) < INFINITY ? fminf(fmaxf(value, -LARGEST), LARGEST) : value));
    slices[1][i] = float(T(value - slices[0][i]));
    slices[2][i] = value - slices[0][i] - slices[1][i];
  }
#pragma unroll
  for (int n = 0; n < SLICES; n++) at.store(to + n * count, slices[n]);
}

template <class Gemm>
struct Sliced : Gemm {
  using T = __nv_bfloat16;

  template <class Kernel, class Context>
  static Product launch(Queue& queue, Kernel kernel, const Context& context, const float* left, const float* right,
                        const Extent& extent, const Division& division, const Staging& staging = {}) {
    const auto lefts = terms(queue, left, extent.rows, extent.k_size, {2, 0, 1, 1, 0, 0});
    const auto rights = terms(queue, right, extent.columns, extent.k_size, {0, 2, 1, 0, 1, 0});
    return Gemm::launch(queue, kernel, context, lefts, rights, extent, division, staging);
  }

 private:
  static Terms<T, 6> terms(Queue& queue, const float* matrix, int64_t size, int64_t k_size, const int (&order)[6]) {
    const int64_t count = size * k_size;
    T* slices = queue.take<T>(SLICES * count);
    queue.launch(slice<T>, ceil_div(count, 256 * SPAN), 256, 0, matrix, slices, count);
    Terms<T, 6> found;
    for (int n = 0; n < 6; n++) found.at[n] = {slices + order[n] * count, k_size};
    return found;
  }
};

}  // namespace kforge
