// Transposes a weight matrix. It is small beside the activations, so a thread an element will do.
#pragma once

#include "elements.cuh"

__global__ void transpose_elements(const float* from, float* to, int64_t rows, int64_t columns) {
  const int64_t at = element();
  if (at < rows * columns) to[at] = from[at % rows * columns + at / rows];
}

inline void transpose(const float* from, float* to, int64_t rows, int64_t columns, cudaStream_t stream) {
  transpose_elements<<<blocks_for(rows * columns), kThreads, 0, stream>>>(from, to, rows, columns);
}
