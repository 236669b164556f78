// A float32 GEMM on 16-bit tensor cores. Each operand is first cut into three bfloat16 slices in the workspace, whose
// sum it is. Of their nine products, the six largest run as one sum of GEMMs, smallest first. What that omits is under
// one float32 rounding of each term. Below 2^-110 an element's last slice is subnormal, and its error is up to 2^-134.
//
// Both operands' rows are a multiple of 8 long, and there is one batch.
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

// An infinity must meet only the other operand's first slice: the rest may be zero, or have the other sign. So that one
// is stored twice, and is zero in place of what is not finite the second time.
enum Slice { FIRST_SLICE, FINITE_SLICE, SECOND_SLICE, THIRD_SLICE, SLICES };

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
    const bool is_finite = fabsf(whole[i]) < INFINITY;
    const float value = is_finite ? whole[i] : 0.0f, high = float(T(fminf(fmaxf(value, -LARGEST), LARGEST)));
    slices[FIRST_SLICE][i] = is_finite ? high : whole[i], slices[FINITE_SLICE][i] = high;
    slices[SECOND_SLICE][i] = float(T(value - high));
    slices[THIRD_SLICE][i] = value - high - slices[SECOND_SLICE][i];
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
    constexpr Slice LEFT[] = {THIRD_SLICE, FINITE_SLICE, SECOND_SLICE, SECOND_SLICE, FINITE_SLICE, FIRST_SLICE};
    constexpr Slice RIGHT[] = {FINITE_SLICE, THIRD_SLICE, SECOND_SLICE, FINITE_SLICE, SECOND_SLICE, FIRST_SLICE};
    const auto lefts = terms(queue, left, extent.rows, extent.k_size, LEFT);
    const auto rights = terms(queue, right, extent.columns, extent.k_size, RIGHT);
    return Gemm::launch(queue, kernel, context, lefts, rights, extent, division, staging);
  }

 private:
  static Terms<T, 6> terms(Queue& queue, const float* matrix, int64_t size, int64_t k_size, const Slice (&order)[6]) {
    const int64_t count = size * k_size;
    T* slices = queue.take<T>(SLICES * count);
    queue.launch(slice<T>, ceil_div(count, 256 * SPAN), 256, 0, matrix, slices, count);
    Terms<T, 6> found;
    for (int n = 0; n < 6; n++) found.at[n] = {slices + order[n] * count, k_size};
    return found;
  }
};

}  // namespace kforge
