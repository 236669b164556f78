// The sums of a scatter-add, in the workspace. Both classes have
//
//   static zeros(queue, count, terms)   takes and clears `count` sums, which have at most `terms` terms together
//   add(pass, terms)                    called for every vector, by one kernel for each of PASSES
//   load(at, row_offset)                a vector of finished sums, in a later kernel
#pragma once

#include "kforge/memory/zeros.cuh"

namespace kforge {

// A thread's terms, and the sums that they go to. Zeros are skipped: masked terms are zeros, and often have one offset.
struct ScatterTerms {
  Values<int64_t> offsets;
  Values<float> values;

  // Whether the four from `first` on go to one aligned float4, and none is skipped.
  KFORGE_DEVICE bool is_float4(int first) const {
    bool is_run = offsets[first] % 4 == 0;
#pragma unroll
    for (int i = 0; i < 4; i++) is_run &= offsets[first + i] == offsets[first] + i && values[first + i] != 0;
    return is_run;
  }
};

// Terms arrive in any order, so the last bits of a sum differ from run to run.
struct FloatScatter {
  static constexpr int PASSES = 1;
  float* sums;

  static FloatScatter zeros(Queue& queue, int64_t count, int64_t) { return {take_zeros<float>(queue, count)}; }

  KFORGE_DEVICE void add(int, const ScatterTerms& terms) const {
#pragma unroll
    for (int first = 0; first < SPAN; first += 4) {
#if __CUDA_ARCH__ >= 900
      // Neighbouring lanes are a vector apart, so each atomic of each lane is a request of its own to L2
      if (terms.is_float4(first)) {
        const float* four = terms.values.at + first;
        float4* to = reinterpret_cast<float4*>(sums + terms.offsets[first]);
        atomicAdd(to, make_float4(four[0], four[1], four[2], four[3]));
        continue;
      }
#endif
#pragma unroll
      for (int i = first; i < first + 4; i++)
        if (terms.values[i] != 0) atomicAdd(sums + terms.offsets[i], terms.values[i]);
    }
  }

  KFORGE_DEVICE Values<float> load(const Span& at, int64_t row_offset) const {
    const Packed<float> packed = at.load(sums + row_offset);
    Values<float> total;
#pragma unroll
    for (int i = 0; i < SPAN; i++) total[i] = packed[i];
    return total;
  }
};

// Integer addition is associative, so these sums repeat bit for bit. The first pass finds each sum's largest term. The
// second adds in fixed point, with `bits` below that term's leading one: 38 for 2^24 terms, where float32 has 24.
struct FixedPointScatter {
  static constexpr int PASSES = 2;
  static constexpr unsigned INFINITE = 0x7f800000;  // as bits, magnitudes are ordered, and NaN comes after this
  static constexpr unsigned long long POSITIVE = 1, NEGATIVE = 2;  // the infinities that a sum has seen
  unsigned* largest;
  unsigned long long* sums;
  int bits;

  static FixedPointScatter zeros(Queue& queue, int64_t count, int64_t terms) {
    int bits = 62;
    while (int64_t(1) << (62 - bits) < terms) bits--;
    return {take_zeros<unsigned>(queue, count), take_zeros<unsigned long long>(queue, count), bits};
  }

  KFORGE_DEVICE void add(int pass, const ScatterTerms& terms) const {
#pragma unroll
    for (int i = 0; i < SPAN; i++) add(pass, terms.offsets[i], terms.values[i]);
  }

  KFORGE_DEVICE Values<float> load(const Span& at, int64_t row_offset) const {
    Values<float> total;
#pragma unroll
    for (int i = 0; i < SPAN; i++) {
      const unsigned most = largest[row_offset + at.index(i)];
      const unsigned long long sum = sums[row_offset + at.index(i)];
      if (most < INFINITE) total[i] = float(double((long long)sum) * power_of_two(-shift(most)));
      else total[i] = most > INFINITE || sum == (POSITIVE | NEGATIVE) ? NAN : sum == POSITIVE ? INFINITY : -INFINITY;
    }
    return total;
  }

 private:
  KFORGE_DEVICE void add(int pass, int64_t offset, float value) const {
    const unsigned magnitude = __float_as_uint(value) & 0x7fffffff;
    if (magnitude == 0) return;
    if (pass == 0) atomicMax(largest + offset, magnitude);
    else if (magnitude == INFINITE) atomicOr(sums + offset, value > 0 ? POSITIVE : NEGATIVE);
    else if (const unsigned most = largest[offset]; most < INFINITE)
      atomicAdd(sums + offset, (unsigned long long)__double2ll_rn(value * power_of_two(shift(most))));
  }

  // A float with the exponent field e is under 2^(e - 126).
  KFORGE_DEVICE int shift(unsigned most) const { return bits - (int(most >> 23) - 126); }
  static KFORGE_DEVICE double power_of_two(int exponent) { return __longlong_as_double((1023ll + exponent) << 52); }
};

}  // namespace kforge
