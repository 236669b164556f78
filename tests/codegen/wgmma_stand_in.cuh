// arch/wgmma.cuh for the emulator, with the 128-byte swizzle, or floats with none. A GEMM runs as late as it may, at the
// wait that covers it, so a result that is read too soon and a tile that is overwritten too soon both show.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "kforge/numbers.cuh"

namespace kforge {
namespace stand_in {

// This thread's GEMMs. An empty one ends a group.
inline std::deque<std::function<void()>>& pending() {
  static std::map<std::pair<unsigned, unsigned>, std::deque<std::function<void()>>> all;
  return all[{blockIdx.x, threadIdx.x}];
}

inline void commit() { pending().push_back(nullptr); }

inline void wait(int groups) {
  int committed = 0;
  for (const auto& each : pending()) committed += !each;
  for (; committed > groups; pending().pop_front()) pending().front() ? pending().front()() : void(committed--);
}

// `at` counts along M or N.
template <class T, bool K_MAJOR>
float element(uint64_t descriptor, int at, int k) {
  constexpr uint32_t BASE = 64 << 10;  // the emulator's shared memory begins here, so its end overflows a descriptor
  const uint32_t start = BASE + (((descriptor & 0x3fff) << 4) - BASE) % (1 << 18);
  const uint32_t leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
  if constexpr (sizeof(T) == 4) {
    const uint32_t address = start + at / 8 * stride + at % 8 * 16 + k / 4 * leading + k % 4 * 4;
    return __uint_as_float(*static_cast<const uint32_t*>(__cvta_shared_to_generic(address)) & 0xffffe000);
  }
  const int row = K_MAJOR ? at : k, column = K_MAJOR ? k : at;
  const uint32_t address = start + row / 8 * stride + row % 8 * 128 + column / 64 * leading + column % 64 * 2;
  return float(*static_cast<const T*>(__cvta_shared_to_generic(address ^ (address >> 7 & 7) << 4)));
}

// `left(half, k)` gives an element of one of the lane's two rows.
template <class T, int N, bool RIGHT_K, class Left>
void start(float (&d)[N / 2], Left left, uint64_t b, bool accumulate) {
  pending().push_back([&d, left, b, accumulate] {
    for (int i = 0; i < N / 2; i++) {
      const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      float sum = accumulate ? d[i] : 0;
      for (int k = 0; k < 32 / int(sizeof(T)); k++) sum += left(i / 2 % 2, k) * element<T, RIGHT_K>(b, column, k);
      d[i] = sum;
    }
  });
}

}  // namespace stand_in

template <class T, int N, bool LEFT_K, bool RIGHT_K>
void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {
  const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  const auto left = [=](int half, int k) { return stand_in::element<T, LEFT_K>(a, row + half * 8, k); };
  stand_in::start<T, N, RIGHT_K>(d, left, b, accumulate);
}

template <class T, int N, bool RIGHT_K>
void wgmma_rs(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  T rows[2][32 / sizeof(T)];
  for (int i = 0; i < 16; i++) {
    const uint32_t word = __shfl_sync(0xffffffff, a[i / 4], i % 4, 4) & (sizeof(T) == 4 ? 0xffffe000 : ~0u);
    memcpy(&rows[i / 4 % 2][(i / 8 * 4 + i % 4) * 4 / sizeof(T)], &word, sizeof word);
  }
  stand_in::start<T, N, RIGHT_K>(d, [=](int half, int k) { return float(rows[half][k]); }, b, accumulate);
}

}  // namespace kforge
