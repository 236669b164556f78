// Workspace that a kernel clears on every launch, since a replayed graph finds there whatever was left.
#pragma once

#include "kforge/pointwise/grid.cuh"

namespace kforge {

template <class Word>
__global__ void __launch_bounds__(Pointwise::THREADS) clear_words(Word* words, int64_t count) {
  await_earlier();
  const int64_t n = int64_t(blockIdx.x) * Pointwise::THREADS + threadIdx.x;
  if (n < count) words[n] = Word{};
}

// A kernel and not a memset, so that the next kernel can still start early.
template <class T>
T* take_zeros(Queue& queue, int64_t count) {
  const int64_t words = ceil_div(count * sizeof(T), sizeof(uint4));
  uint4* first = queue.take<uint4>(words);
  queue.launch(clear_words<uint4>, ceil_div(words, Pointwise::THREADS), Pointwise::THREADS, 0, first, words);
  return reinterpret_cast<T*>(first);
}

}  // namespace kforge
