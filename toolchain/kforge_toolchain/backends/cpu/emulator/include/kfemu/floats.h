// CUDA's additions to <math.h>. Fast approximations are computed in full.
#pragma once

// C libraries declare some of these names themselves, and which ones depends on the version.
#define __expf kfemu_fast_expf
#define __exp10f kfemu_fast_exp10f
#define __logf kfemu_fast_logf
#define __log2f kfemu_fast_log2f
#define __log10f kfemu_fast_log10f
#define __sinf kfemu_fast_sinf
#define __cosf kfemu_fast_cosf
#define __tanf kfemu_fast_tanf
#define __tanhf kfemu_fast_tanhf
#define __sincosf kfemu_fast_sincosf
#define __powf kfemu_fast_powf
#define rsqrt kfemu_rsqrt
#define rsqrtf kfemu_rsqrtf
#define sinpi kfemu_sinpi
#define sinpif kfemu_sinpif
#define cospi kfemu_cospi
#define cospif kfemu_cospif

namespace kfemu {

// Keeps a result from being fused into a multiply-add.
template <class T>
T rounded(T value) {
  asm("" : "+m"(value));
  return value;
}

// A GPU's conversions saturate. They turn NaN into zero, or into the top bit alone where there are 64.
template <class Integer>
Integer saturate(double whole) {
  using Limits = std::numeric_limits<Integer>;
  if (whole != whole) return sizeof(Integer) == 8 ? Integer(1ull << 63) : 0;
  return whole <= double(Limits::min()) ? Limits::min() : whole >= double(Limits::max()) ? Limits::max() : whole;
}

inline float flush(float x) { return fabsf(x) < FLT_MIN ? copysignf(0, x) : x; }
inline float truncate_tf32(float x) { return bit_cast<float>(bit_cast<uint32_t>(x) & ~0x1fffu); }
inline float round_tf32_away(float x) {
  return x != x ? x : truncate_tf32(bit_cast<float>(bit_cast<uint32_t>(x) + 0x1000));
}
inline float round_tf32_even(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return x != x ? x : truncate_tf32(bit_cast<float>(bits + 0xfff + (bits >> 13 & 1)));
}

}  // namespace kfemu

// The C library's versions are calls, and these are in most inner loops. Zeros of unlike sign are ordered as on a GPU.
inline float kfemu_fmaxf(float a, float b) { return a > b || b != b || (a == b && __builtin_signbit(b)) ? a : b; }
inline float kfemu_fminf(float a, float b) { return a < b || b != b || (a == b && __builtin_signbit(a)) ? a : b; }
namespace std {
using ::kfemu_fmaxf;
using ::kfemu_fminf;
}  // namespace std
#define fmaxf kfemu_fmaxf
#define fminf kfemu_fminf

inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
inline double min(float a, double b) { return fmin(a, b); }
inline double max(float a, double b) { return fmax(a, b); }
inline double min(double a, float b) { return fmin(a, b); }
inline double max(double a, float b) { return fmax(a, b); }

inline float __expf(float x) { return expf(x); }
inline float __exp10f(float x) { return exp10f(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __log10f(float x) { return log10f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __tanf(float x) { return tanf(x); }
inline float __tanhf(float x) { return tanhf(x); }
inline void __sincosf(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
inline float __powf(float x, float y) { return x < 0 ? NAN : powf(x, y); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(double(x)); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double sinpi(double x) { return sin(M_PI * remainder(x, 2)); }
inline double cospi(double x) { return cos(M_PI * remainder(x, 2)); }
inline float sinpif(float x) { return sinpi(x); }
inline float cospif(float x) { return cospi(x); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sinpif(x), *cosine = cospif(x); }
inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
inline double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
inline float normcdff(float x) { return normcdf(x); }
inline float rcbrtf(float x) { return 1 / cbrt(double(x)); }
inline float rhypotf(float x, float y) { return 1 / hypot(double(x), double(y)); }
inline float fdividef(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }

inline float __fadd_rn(float a, float b) { return kfemu::rounded(a) + kfemu::rounded(b); }
inline float __fsub_rn(float a, float b) { return kfemu::rounded(a) - kfemu::rounded(b); }
inline float __fmul_rn(float a, float b) { return kfemu::rounded(a * b); }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fmaf_ieee_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline double __dadd_rn(double a, double b) { return kfemu::rounded(a) + kfemu::rounded(b); }
inline double __dsub_rn(double a, double b) { return kfemu::rounded(a) - kfemu::rounded(b); }
inline double __dmul_rn(double a, double b) { return kfemu::rounded(a * b); }
inline double __ddiv_rn(double a, double b) { return a / b; }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
inline double __drcp_rn(double x) { return 1 / x; }
inline double __dsqrt_rn(double x) { return sqrt(x); }

inline int __float_as_int(float x) { return kfemu::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return kfemu::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return kfemu::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return kfemu::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return kfemu::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return kfemu::bit_cast<double>(x); }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline double __hiloint2double(int high, int low) { return __longlong_as_double(kfemu::join_words(low, high)); }
inline float __double2float_rn(double x) { return x; }

// The roundings to nearest, up and down. CUDA's own headers have the one toward zero for the 16-bit types.
#define KFEMU_TO_INTEGER(name, From, To)                                       \
  inline To name##_rn(From x) { return kfemu::saturate<To>(rint(double(x))); } \
  inline To name##_ru(From x) { return kfemu::saturate<To>(ceil(double(x))); } \
  inline To name##_rd(From x) { return kfemu::saturate<To>(floor(double(x))); }
#define KFEMU_CONVERSIONS(Float, word, Integer)                                                  \
  KFEMU_TO_INTEGER(__##Float##2##word, Float, Integer)                                           \
  inline Integer __##Float##2##word##_rz(Float x) { return kfemu::saturate<Integer>(trunc(x)); } \
  inline Float __##word##2##Float##_rn(Integer x) { return x; }
KFEMU_CONVERSIONS(float, int, int)
KFEMU_CONVERSIONS(float, uint, unsigned)
KFEMU_CONVERSIONS(float, ll, long long)
KFEMU_CONVERSIONS(float, ull, unsigned long long)
KFEMU_CONVERSIONS(double, int, int)
KFEMU_CONVERSIONS(double, uint, unsigned)
KFEMU_CONVERSIONS(double, ll, long long)
KFEMU_CONVERSIONS(double, ull, unsigned long long)
