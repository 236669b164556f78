// Statistics of a part of a row, which merge into those of the whole. Each has `add(at, terms)` for a vector, of which
// it takes the elements that `at.has`, and `merge(other)`. A new one is that of no elements, and all hold floats only.
#pragma once

#include "kforge/span.cuh"

namespace kforge {

// A sum, a product, a maximum or a minimum.
template <class Op>
struct PartialFold {
  float value = Op::identity();

  template <class At>
  KFORGE_DEVICE void add(const At& at, const Values<float>& terms) {
#pragma unroll
    for (int i = 0; i < SPAN; i++)
      if (at.has(i)) value = Op::of(value, terms[i]);
  }
  KFORGE_DEVICE void merge(const PartialFold& other) { value = Op::of(value, other.value); }
};

// The online softmax. `value` is the maximum, and the sum is of exp(term - maximum), or of exp(term) while that is
// infinite. So an infinity gives what it gives in a plain softmax or log-sum-exp, whichever shift is asked for.
template <bool FAST>
struct PartialExpSum {
  float value = -INFINITY, sum = 0;

  template <class At>
  KFORGE_DEVICE void add(const At& at, Values<float> terms) {
    float top = value;
#pragma unroll
    for (int i = 0; i < SPAN; i++) top = maximum(top, terms[i] = at.has(i) ? terms[i] : -INFINITY);
    const float base = base_of(top);
    sum *= power(value - base), value = top;
#pragma unroll
    for (int i = 0; i < SPAN; i++) sum += power(terms[i] - base);
  }

  KFORGE_DEVICE void merge(const PartialExpSum& other) {
    const float top = maximum(value, other.value), base = base_of(top);
    sum = sum * power(value - base) + other.sum * power(other.value - base), value = top;
  }

  // The sum of exp(term - shift).
  KFORGE_DEVICE float about(float shift) const { return sum * expf(base_of(value) - shift); }

 private:
  static KFORGE_DEVICE float base_of(float top) { return fabsf(top) == INFINITY ? 0 : top; }
  static KFORGE_DEVICE float power(float a) { return FAST ? fast_exp(a) : expf(a); }
};

// Squares about the part's own mean, merged by Chan's rule. Unlike a sum of plain squares, they do not cancel.
struct PartialSquares {
  float count = 0, mean = 0, squares = 0;

  template <class At>
  KFORGE_DEVICE void add(const At& at, const Values<float>& terms) {
    PartialSquares own;
#pragma unroll
    for (int i = 0; i < SPAN; i++)
      if (at.has(i)) own.count += 1, own.mean += terms[i];
    own.mean *= 1 / fmaxf(own.count, 1);
#pragma unroll
    for (int i = 0; i < SPAN; i++)
      if (at.has(i)) own.squares += (terms[i] - own.mean) * (terms[i] - own.mean);
    merge(own);
  }

  KFORGE_DEVICE void merge(const PartialSquares& other) {
    const float gap = other.mean - mean, share = other.count / fmaxf(count + other.count, 1);
    squares += other.squares + gap * (count * share) * gap;
    mean += gap * share, count += other.count;
  }

  // The sum of (term - centre)^2.
  KFORGE_DEVICE float about(float centre) const { return squares + count * (mean - centre) * (mean - centre); }
};

// The element in one column, such as a label's logit. Only the part that has it holds anything but zero.
struct PartialPick {
  float value = 0;

  template <class At>
  KFORGE_DEVICE void add(const At& at, const Values<float>& terms, int64_t column) {
    if (uint64_t(column - at.column) > At::offset(SPAN - 1)) return;
#pragma unroll
    for (int i = 0; i < SPAN; i++)
      if (int(column - at.column) == At::offset(i)) value = terms[i];
  }
  KFORGE_DEVICE void merge(const PartialPick& other) { value += other.value; }
};

}  // namespace kforge
