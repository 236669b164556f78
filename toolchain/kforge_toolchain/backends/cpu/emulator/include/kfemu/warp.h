// Barriers, shuffles, votes, matches and reductions.
#pragma once

inline void __syncthreads() { kfemu::barrier(); }
inline int __syncthreads_count(int vote) { return kfemu::barrier(0, 0, vote).yes; }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __barrier_sync(unsigned id) { kfemu::barrier(id); }
inline void __barrier_sync_count(unsigned id, unsigned threads) { kfemu::barrier(id, threads); }
inline void __syncwarp(unsigned mask = kfemu::ALL_LANES) { kfemu::sync_warp(mask); }
inline unsigned __activemask(int line = __builtin_LINE()) { return kfemu::converged_lanes(line); }

inline unsigned __ballot_sync(unsigned mask, int vote) { return kfemu::ballot(mask, vote).yes; }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
inline int __uni_sync(unsigned mask, int vote) {
  const kfemu::Votes votes = kfemu::ballot(mask, vote);
  return !votes.yes || votes.yes == votes.all;
}

namespace kfemu {

template <class T>
T from_lane(unsigned mask, T value, unsigned lane) {
  for (size_t at = 0; at < sizeof value; at += 8) {
    char* part = reinterpret_cast<char*>(&value) + at;
    const size_t bytes = sizeof value - at < 8 ? sizeof value - at : 8;
    uint64_t bits = 0;
    memcpy(&bits, part, bytes);
    bits = shuffle(mask, bits, lane);
    memcpy(part, &bits, bytes);
  }
  return value;
}

enum class Shuffle { idx, up, down, bfly };

// PTX's rule. `control` holds the mask of a segment's first lane, and in its low byte the last lane to read from.
inline int source_lane(Shuffle mode, unsigned operand, unsigned control) {
  const int own = lane(), step = operand % 32, segment = control >> 8 & 31;
  const int bound = (own & segment) | (control & 31 & ~segment);
  if (mode == Shuffle::up) return own - step >= bound ? own - step : -1;
  const int source = mode == Shuffle::down   ? own + step
                     : mode == Shuffle::bfly ? own ^ step
                                             : (own & segment) | (step & ~segment);
  return source <= bound ? source : -1;
}

template <class T>
T shuffle_in_segments(Shuffle mode, unsigned mask, T value, unsigned operand, int width) {
  const int source = source_lane(mode, operand, (32 - width) << 8 | (mode == Shuffle::up ? 0 : 31));
  return from_lane(mask, value, source < 0 ? lane() : source);
}

template <class T>
Votes lanes_that_match(unsigned mask, T value) {
  uint64_t own = 0, values[32];
  memcpy(&own, &value, sizeof value);
  Votes votes{0, gather(mask, own, values)};
  for (int lane = 0; lane < 32; lane++) votes.yes |= unsigned(values[lane] == own) << lane & votes.all;
  return votes;
}

template <class T, class Combine>
T reduce_lanes(unsigned mask, T value, Combine combine) {
  uint64_t values[32];
  const unsigned others = gather(mask, value, values) & ~(1u << lane());
  for (int lane = 0; lane < 32; lane++)
    if (others >> lane & 1) value = combine(value, T(values[lane]));
  return value;
}

}  // namespace kfemu

// Overloads and not templates, so that arguments are promoted and converted as they are under nvcc.
#define KFEMU_SHUFFLE(name, mode, T)                                                      \
  inline T name(unsigned mask, T value, unsigned operand, int width = 32) {               \
    return kfemu::shuffle_in_segments(kfemu::Shuffle::mode, mask, value, operand, width); \
  }
#define KFEMU_SHUFFLES(T)                  \
  KFEMU_SHUFFLE(__shfl_sync, idx, T)       \
  KFEMU_SHUFFLE(__shfl_up_sync, up, T)     \
  KFEMU_SHUFFLE(__shfl_down_sync, down, T) \
  KFEMU_SHUFFLE(__shfl_xor_sync, bfly, T)
KFEMU_SHUFFLES(int)
KFEMU_SHUFFLES(unsigned)
KFEMU_SHUFFLES(long)
KFEMU_SHUFFLES(unsigned long)
KFEMU_SHUFFLES(long long)
KFEMU_SHUFFLES(unsigned long long)
KFEMU_SHUFFLES(float)
KFEMU_SHUFFLES(double)
KFEMU_SHUFFLES(__half)
KFEMU_SHUFFLES(__half2)
KFEMU_SHUFFLES(__nv_bfloat16)
KFEMU_SHUFFLES(__nv_bfloat162)

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  return kfemu::lanes_that_match(mask, value).yes;
}

template <class T>
unsigned __match_all_sync(unsigned mask, T value, int* all_match) {
  const kfemu::Votes votes = kfemu::lanes_that_match(mask, value);
  *all_match = votes.yes == votes.all;
  return *all_match ? mask : 0;
}

#define KFEMU_REDUCE(name, T, result)                                         \
  inline T __reduce_##name##_sync(unsigned mask, T value) {                   \
    return kfemu::reduce_lanes(mask, value, [](T a, T b) { return result; }); \
  }
KFEMU_REDUCE(add, int, a + b)
KFEMU_REDUCE(min, int, a < b ? a : b)
KFEMU_REDUCE(max, int, a > b ? a : b)
KFEMU_REDUCE(add, unsigned, a + b)
KFEMU_REDUCE(min, unsigned, a < b ? a : b)
KFEMU_REDUCE(max, unsigned, a > b ? a : b)
KFEMU_REDUCE(and, unsigned, a& b)
KFEMU_REDUCE(or, unsigned, a | b)
KFEMU_REDUCE(xor, unsigned, a ^ b)
