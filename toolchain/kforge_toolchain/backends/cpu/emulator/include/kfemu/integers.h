// Integer intrinsics.
#pragma once

// With a signed and an unsigned operand, CUDA compares as unsigned.
#define KFEMU_MIN_MAX(Result, A, B)                                        \
  constexpr Result min(A a, B b) { return (Result)a < (Result)b ? a : b; } \
  constexpr Result max(A a, B b) { return (Result)a > (Result)b ? a : b; }
#define KFEMU_MIN_MAX_OF_WIDTH(T)                   \
  KFEMU_MIN_MAX(T, T, T)                            \
  KFEMU_MIN_MAX(unsigned T, unsigned T, unsigned T) \
  KFEMU_MIN_MAX(unsigned T, T, unsigned T)          \
  KFEMU_MIN_MAX(unsigned T, unsigned T, T)
KFEMU_MIN_MAX_OF_WIDTH(int)
KFEMU_MIN_MAX_OF_WIDTH(long)
KFEMU_MIN_MAX_OF_WIDTH(long long)

inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }
inline long long llmin(long long a, long long b) { return min(a, b); }
inline long long llmax(long long a, long long b) { return max(a, b); }
inline unsigned long long ullmin(unsigned long long a, unsigned long long b) { return min(a, b); }
inline unsigned long long ullmax(unsigned long long a, unsigned long long b) { return max(a, b); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }

inline unsigned long long __brevll(unsigned long long x) {
  unsigned long long reversed = 0;
  for (int bit = 0; bit < 64; bit++) reversed = reversed << 1 | (x >> bit & 1);
  return reversed;
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

inline int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128(a) * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }
inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline unsigned __sad(int a, int b, unsigned sum) { return sum + (a > b ? a - b : b - a); }
inline unsigned __usad(unsigned a, unsigned b, unsigned sum) { return sum + (a > b ? a - b : b - a); }

namespace kfemu {

inline uint64_t join_words(unsigned low, unsigned high) { return uint64_t(high) << 32 | low; }

// PTX's prmt: each nibble picks a byte, and its top bit asks for that byte's sign.
inline unsigned permute(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    const int8_t byte = join_words(low, high) >> selector % 8 * 8;
    result |= unsigned(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

template <class Byte, class T>
T dot_of_bytes(T a, T b, T sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += Byte(a >> shift) * Byte(b >> shift);
  return sum;
}

}  // namespace kfemu

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned s) { return kfemu::permute(low, high, s & 0x7777); }
inline int __dp4a(int a, int b, int sum) { return kfemu::dot_of_bytes<int8_t>(a, b, sum); }
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) { return kfemu::dot_of_bytes<uint8_t>(a, b, sum); }

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return kfemu::join_words(low, high) << min(shift, 32u) >> 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return kfemu::join_words(low, high) >> min(shift, 32u);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return __funnelshift_lc(low, high, by % 32);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return __funnelshift_rc(low, high, by % 32);
}
