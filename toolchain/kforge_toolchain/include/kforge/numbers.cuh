// Scalar math and the reduction operators. Whatever the storage type, kernels compute in float or int64_t.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>

#include <type_traits>

#define KFORGE_DEVICE __device__ __forceinline__
#define KFORGE_ANYWHERE __host__ __device__ __forceinline__

namespace kforge {

template <class T>
KFORGE_ANYWHERE constexpr T least(T a, T b) { return b < a ? b : a; }
template <class T>
KFORGE_ANYWHERE constexpr T greatest(T a, T b) { return a < b ? b : a; }
KFORGE_ANYWHERE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// NumPy's integer division: it rounds toward negative infinity, and gives 0 for a divisor of 0.
KFORGE_ANYWHERE int64_t floor_div(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
KFORGE_ANYWHERE int64_t floor_mod(int64_t a, int64_t b) { return b ? a - floor_div(a, b) * b : 0; }

// These propagate NaN, as NumPy and PyTorch do. fmaxf and fminf would return the other operand.
KFORGE_DEVICE float maximum(float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}
KFORGE_DEVICE float minimum(float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

KFORGE_DEVICE float float_mod(float a, float b) {
  const float rest = fmodf(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
KFORGE_DEVICE float log_add_exp(float a, float b) {
  return fmaxf(a, b) + log1pf(a == b ? 1.0f : expf(-fabsf(a - b)));  // inf - inf would be NaN
}
KFORGE_DEVICE float fast_exp2(float a) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(a));
  return power;
}
// Two instructions, where expf takes about ten. Its error is about |a| ulp, and it flushes tiny results to zero.
KFORGE_DEVICE float fast_exp(float a) { return fast_exp2(a * 1.44269504f); }
// These two have an absolute error of about 2^-22, so they suit a result that is added to 1, as in GELU. Each takes
// under half the instructions of the exact function.
KFORGE_DEVICE float rough_tanh(float a) { return 1 - __fdividef(2, 1 + fast_exp2(a * (2 * 1.44269504f))); }
KFORGE_DEVICE float rough_erf(float a) {
  // A minimax fit of -log2(erfc(x)) / x on [0, 4]. It keeps rising past 4, so it needs no clamp.
  constexpr float TERMS[] = {4.5358516e-05f, -0.000445507f, 0.0014894396f, 0.00077463273f,
                             -0.028253684f,  0.14848162f,   0.9184164f,    1.6279086f};
  float sum = TERMS[0];
#pragma unroll
  for (int n = 1; n < 8; n++) sum = fmaf(sum, fabsf(a), TERMS[n]);
  return copysignf(1 - fast_exp2(-fabsf(a) * sum), a);
}
KFORGE_DEVICE int64_t magnitude(int64_t a) { return a < 0 ? -a : a; }
template <class T>
KFORGE_DEVICE T sign(T a) { return a != a ? a : T((a > 0) - (a < 0)); }

// A negative index counts from the end. The clamp keeps a read in bounds where its value is unused: for an element past
// the row's end, or an index out of range.
KFORGE_DEVICE int64_t wrap(int64_t index, int64_t size) {
  return least(greatest(index < 0 ? index + size : index, int64_t(0)), size - 1);
}

// Keys are ordered as their values are, with NaN on top. Of equal values, the one with the lowest index has the highest.
KFORGE_DEVICE int64_t rank_key(float value, int64_t index) {
  const int bits = __float_as_int(value), rank = value != value ? INT32_MAX : bits < 0 ? -(bits & INT32_MAX) : bits;
  return int64_t(uint64_t(uint32_t(rank)) << 32 | uint32_t(~index));
}
// A key has 32 bits for its index, so the host must refuse a longer axis.
KFORGE_DEVICE int64_t index_of_key(int64_t key) { return uint32_t(~key); }

// From a storage type to its compute type.
KFORGE_DEVICE float widen(float a) { return a; }
KFORGE_DEVICE float widen(__half a) { return __half2float(a); }
KFORGE_DEVICE float widen(__nv_bfloat16 a) { return __bfloat162float(a); }
template <class T>
KFORGE_DEVICE int64_t widen(T a) { return a; }

// ---- Reduction operators

template <class T>
struct Sum {
  using Value = T;
  static KFORGE_DEVICE T identity() { return 0; }
  static KFORGE_DEVICE T of(T a, T b) { return a + b; }
};

template <class T>
struct Prod {
  using Value = T;
  static KFORGE_DEVICE T identity() { return 1; }
  static KFORGE_DEVICE T of(T a, T b) { return a * b; }
};

template <class T>
struct Max {
  using Value = T;
  static KFORGE_DEVICE T identity() {
    if constexpr (std::is_integral_v<T>) return INT64_MIN;
    else return -INFINITY;
  }
  static KFORGE_DEVICE T of(T a, T b) {
    if constexpr (std::is_same_v<T, float>) return maximum(a, b);
    else return greatest(a, b);
  }
};

template <class T>
struct Min {
  using Value = T;
  static KFORGE_DEVICE T identity() {
    if constexpr (std::is_integral_v<T>) return INT64_MAX;
    else return INFINITY;
  }
  static KFORGE_DEVICE T of(T a, T b) {
    if constexpr (std::is_same_v<T, float>) return minimum(a, b);
    else return least(a, b);
  }
};

}  // namespace kforge
