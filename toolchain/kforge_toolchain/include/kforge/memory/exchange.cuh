// Passes a struct of 32-bit words to other threads: by shuffles within a warp, and through the workspace between the
// blocks of one launch.
#pragma once

#include <string.h>

#include "kforge/memory/zeros.cuh"

namespace kforge {

template <class T>
constexpr int WORDS = sizeof(T) / sizeof(uint32_t);

template <class T, class Move>
KFORGE_DEVICE T move_words(T value, const Move& move) {
  static_assert(sizeof(T) % sizeof(uint32_t) == 0, "it must consist of whole words");
  uint32_t words[WORDS<T>];
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (uint32_t& word : words) word = move(word);
  memcpy(&value, words, sizeof value);
  return value;
}

template <class T>
KFORGE_DEVICE T shuffle(const T& value, int lane) {
  return move_words(value, [&](uint32_t word) { return __shfl_sync(0xffffffffu, word, lane); });
}

// Slots that are each written once in a launch. Every word carries its own flag in one 64-bit access, so no fence is
// needed, and a reader waits for a single round trip.
struct Mailbox {
  uint64_t* words = nullptr;  // the first counts the tickets

  static Mailbox take(Queue& queue, int64_t count) { return {take_zeros<uint64_t>(queue, 1 + count)}; }
  // For slots that only a later launch reads, which need no clearing.
  static Mailbox take_for_later(Queue& queue, int64_t count) { return {queue.take<uint64_t>(1 + count)}; }

  // Numbers the blocks in the order in which they start, which need not be that of blockIdx. So whichever block has a
  // lower number is running or done, and it is safe to wait for it.
  KFORGE_DEVICE unsigned ticket() const {
    __shared__ unsigned drawn;
    if (threadIdx.x == 0) drawn = atomicAdd(reinterpret_cast<unsigned*>(words), 1u);
    __syncthreads();
    return drawn;
  }

  // `place` counts words, and a value's lie `stride` apart.
  template <class T>
  KFORGE_DEVICE void publish(int64_t place, const T& value, int stride = 1) const {
    uint64_t* to = words + 1 + place;
    move_words(value, [&](uint32_t word) {
      asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(uint64_t(1) << 32 | word) : "memory");
      return to += stride, word;
    });
  }

  template <class T>
  KFORGE_DEVICE T await(int64_t place, int stride = 1) const {
    for (;;) {
      const uint64_t* from = words + 1 + place;
      uint32_t ready = 1;
      const T value = move_words(T{}, [&](uint32_t) {
        uint64_t flagged;
        asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(flagged) : "l"(from) : "memory");
        ready &= uint32_t(flagged >> 32);
        return from += stride, uint32_t(flagged);
      });
      if (ready) return value;
    }
  }

  // What an earlier launch has published. With no flag to test, several reads overlap.
  template <class T>
  KFORGE_DEVICE T read(int64_t place, int stride) const {
    const uint64_t* from = words + 1 + place;
    return move_words(T{}, [&](uint32_t) { return from += stride, uint32_t(from[-stride]); });
  }
};

}  // namespace kforge
