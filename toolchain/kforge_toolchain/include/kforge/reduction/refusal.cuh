// For sizes at which the kernels would be wrong. `launch` returns nothing, so its caller learns of them by a CUDA error.
#pragma once

#include <stdio.h>

#include "kforge/queue.cuh"

namespace kforge {

template <int = 0>
__global__ void refused_sizes() {}

// A block with no threads fails to launch, and leaves the context as it was. Returns the bytes of workspace.
inline size_t refuse(Queue& queue, const char* reason) {
  if (queue.live()) fprintf(stderr, "kforge: %s\n", reason);
  queue.launch(refused_sizes<>, /*blocks=*/1, /*threads=*/0, /*shared=*/0);
  return 0;
}

}  // namespace kforge
