// The mbarriers and TMA of arch/sm90.cuh for the emulator, with the 128-byte swizzle only. A load lands at once, so a
// tile that is freed too soon shows. A store leaves as late as it may, at the wait that covers it.
#pragma once

#include <cuda.h>

#include "kforge/arch/sm80.cuh"
#include "kforge/arch/wgmma.cuh"

namespace kforge {

inline bool elect_one() { return threadIdx.x % 32 == 0; }

struct alignas(8) Mbarrier {
  int bytes;
  int arrivals : 12, left : 12, phase : 2;

  void init(int count) { *this = {0, count, count, 0}; }
  void count(int arrived, int expected) {
    left -= arrived, bytes += expected;
    if (!left && !bytes) left = arrivals, phase ^= 1;
  }
  void arrive() { count(1, 0); }
  void arrive_expect_tx(int expected) { count(1, expected); }
  void wait(int parity) {
    while (phase == parity) kfemu::poll(this);
  }
};

namespace stand_in {

struct Map {
  const uint16_t* tensor;
  int64_t sizes[4], strides[3], rows;
};

inline std::deque<std::function<void()>>& stores() {
  static std::map<std::pair<unsigned, unsigned>, std::deque<std::function<void()>>> all;
  return all[{blockIdx.x, threadIdx.x}];
}

}  // namespace stand_in

inline CUtensorMap make_tensor_map(const void* tensor, const int64_t (&sizes)[4], const int64_t (&strides)[3],
                                   const int64_t (&box)[4]) {
  stand_in::Map own = {static_cast<const uint16_t*>(tensor), {}, {}, box[2]};
  memcpy(own.sizes, sizes, sizeof sizes), memcpy(own.strides, strides, sizeof strides);
  CUtensorMap map;
  memcpy(&map, &own, sizeof own);
  return map;
}

inline void tma_load(void* to, const CUtensorMap& map, const int64_t (&at)[4], Mbarrier& full) {
  stand_in::Map own;
  memcpy(&own, &map, sizeof own);
  for (int i = 0; i < own.rows * 64; i++) {
    const int64_t row = at[2] + i / 64, column = at[3] + i % 64;
    const bool inside = at[0] < own.sizes[0] && at[1] < own.sizes[1] && row < own.sizes[2] && column < own.sizes[3];
    const int64_t offset = at[0] * own.strides[0] + at[1] * own.strides[1] + row * own.strides[2] + column;
    const uint32_t address = shared_address(to) + i * 2;
    *static_cast<uint16_t*>(__cvta_shared_to_generic(address ^ (address >> 7 & 7) << 4)) = inside ? own.tensor[offset] : 0;
  }
  full.count(0, -own.rows * 128);
}

inline void tma_prefetch(const CUtensorMap&, const int64_t (&)[4]) {}

inline void bulk_load(void* to, const void* from, int bytes, Mbarrier& full) {
  memcpy(to, from, bytes);
  full.count(0, -bytes);
}

inline void bulk_add(float* to, const void* from, int bytes) {
  stand_in::stores().push_back([=] {
    for (int i = 0; i < bytes / 4; i++) to[i] += static_cast<const float*>(from)[i];
  });
}

inline void tma_store_commit() {}

template <int PENDING>
void tma_store_wait() {
  for (auto& own = stand_in::stores(); own.size() > PENDING; own.pop_front()) own.front()();
}

}  // namespace kforge
