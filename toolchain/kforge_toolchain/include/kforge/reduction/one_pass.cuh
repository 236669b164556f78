// Reduction operators for a sum that depends on another reduction of the same values, so that both take one pass. Each
// gives that sum `about` the centre that is known afterwards.
#pragma once

#include "kforge/span.cuh"

namespace kforge {

// The sum of (value - centre)^2, by Welford's method and Chan's rule for merging. It stays accurate for shifted data.
struct SquaresAbout {
  struct Value {
    float count, mean, squares;
    KFORGE_DEVICE float about(float centre) const { return fmaf(count * (mean - centre), mean - centre, squares); }
  };
  static KFORGE_DEVICE Value identity() { return {0, 0, 0}; }
  static KFORGE_DEVICE Value single(float value) { return {1, value, 0}; }
  static KFORGE_DEVICE Value of(const Value& a, const Value& b) {
    const float count = a.count + b.count, gap = b.mean - a.mean;
    const float ratio = b.count * rough_reciprocal(count), share = a.count ? ratio : 1;
    return {count, fmaf(gap, share, a.mean), fmaf(gap * share * a.count, gap, a.squares + b.squares)};
  }

  // Of the elements that `at` has. It works on their distances from the first, so equal values give exactly zero.
  template <class At>
  static KFORGE_DEVICE Value of_vector(const At& at, const Values<float>& values) {
    float count = 0, sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < SPAN; i++) count += at.is_in_row(i), sum += at.is_in_row(i) ? values[i] - values[0] : 0;
    const float mean = fmaf(sum, rough_reciprocal(count), values[0]);
#pragma unroll
    for (int i = 0; i < SPAN; i++) squares = at.is_in_row(i) ? fmaf(values[i] - mean, values[i] - mean, squares) : squares;
    return {count, mean, squares};
  }

 private:
  // Unlike a division, it has no branch.
  static KFORGE_DEVICE float rough_reciprocal(float a) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
    return a;
  }
};

// The sum of exp(value - centre), as in the online softmax.
template <bool FAST>
struct PowersAbout {
  static KFORGE_DEVICE float power(float a) { return FAST ? fast_exp(a) : expf(a); }
  struct Value {
    float top, sum;
    KFORGE_DEVICE float about(float centre) const { return sum * power(top - centre); }
  };
  static KFORGE_DEVICE Value identity() { return {-INFINITY, 0}; }
  static KFORGE_DEVICE Value single(float value) { return {value, 1}; }
  static KFORGE_DEVICE Value of(const Value& a, const Value& b) {
    const float scale = power(fminf(-fabsf(a.top - b.top), 0));  // the minimum drops the NaN of inf - inf
    const bool leads = a.top > b.top;
    return {maximum(a.top, b.top), fmaf(leads ? b.sum : a.sum, scale, leads ? a.sum : b.sum)};
  }

  template <class At>
  static KFORGE_DEVICE Value of_vector(const At& at, const Values<float>& values) {
    float top = values[0], sum = 0;
#pragma unroll
    for (int i = 1; i < SPAN; i++) top = maximum(top, at.is_in_row(i) ? values[i] : top);
#pragma unroll
    for (int i = 0; i < SPAN; i++) sum += power(at.is_in_row(i) ? values[i] - top : -INFINITY);
    return {top, isinf(top) ? 1 : sum};  // beside an infinity, only that the sum is positive matters
  }
};

}  // namespace kforge
