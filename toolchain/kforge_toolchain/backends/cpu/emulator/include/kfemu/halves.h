// The functions on __half and __nv_bfloat16 that CUDA's headers have only for the device.
#pragma once

#define KFEMU_HALF_FUNCTION(One, Two, name, result) \
  inline One h##name(One value) {                   \
    const float x = value;                          \
    return One(result);                             \
  }                                                 \
  inline Two h2##name(Two pair) { return {h##name(pair.x), h##name(pair.y)}; }

#define KFEMU_HALF_FMA(One, Two, suffix, result)                           \
  inline One __hfma##suffix(One a, One b, One c) {                         \
    const double x = double(float(a)) * float(b) + float(c);               \
    return One(result);                                                    \
  }                                                                        \
  inline Two __hfma2##suffix(Two a, Two b, Two c) {                        \
    return {__hfma##suffix(a.x, b.x, c.x), __hfma##suffix(a.y, b.y, c.y)}; \
  }

#define KFEMU_HALVES(One, Two, prefix)                     \
  KFEMU_HALF_FUNCTION(One, Two, ceil, ceilf(x))            \
  KFEMU_HALF_FUNCTION(One, Two, floor, floorf(x))          \
  KFEMU_HALF_FUNCTION(One, Two, rint, rintf(x))            \
  KFEMU_HALF_FUNCTION(One, Two, trunc, truncf(x))          \
  KFEMU_HALF_FUNCTION(One, Two, sin, sinf(x))              \
  KFEMU_HALF_FUNCTION(One, Two, cos, cosf(x))              \
  KFEMU_HALF_FUNCTION(One, Two, exp, expf(x))              \
  KFEMU_HALF_FUNCTION(One, Two, exp2, exp2f(x))            \
  KFEMU_HALF_FUNCTION(One, Two, exp10, exp10f(x))          \
  KFEMU_HALF_FUNCTION(One, Two, log, logf(x))              \
  KFEMU_HALF_FUNCTION(One, Two, log2, log2f(x))            \
  KFEMU_HALF_FUNCTION(One, Two, log10, log10f(x))          \
  KFEMU_HALF_FUNCTION(One, Two, rcp, 1 / x)                \
  KFEMU_HALF_FUNCTION(One, Two, sqrt, sqrtf(x))            \
  KFEMU_HALF_FUNCTION(One, Two, rsqrt, 1 / sqrtf(x))       \
  KFEMU_HALF_FUNCTION(One, Two, tanh, tanhf(x))            \
  KFEMU_HALF_FUNCTION(One, Two, tanh_approx, tanhf(x))     \
  KFEMU_HALF_FMA(One, Two, , x)                            \
  KFEMU_HALF_FMA(One, Two, _relu, x < 0 ? 0. : x)          \
  KFEMU_HALF_FMA(One, Two, _sat, x > 0 ? fmin(x, 1.) : 0.) \
  KFEMU_TO_INTEGER(prefix##2short, One, short)             \
  KFEMU_TO_INTEGER(prefix##2ushort, One, unsigned short)   \
  KFEMU_TO_INTEGER(prefix##2int, One, int)                 \
  KFEMU_TO_INTEGER(prefix##2uint, One, unsigned)           \
  KFEMU_TO_INTEGER(prefix##2ll, One, long long)            \
  KFEMU_TO_INTEGER(prefix##2ull, One, unsigned long long)

KFEMU_HALVES(__half, __half2, __half)
KFEMU_HALVES(__nv_bfloat16, __nv_bfloat162, __bfloat16)
