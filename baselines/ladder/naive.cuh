// A product in which each thread reads both of its rows from global memory.
#pragma once

#include "elements.cuh"

// out(m, n) = sum over k of a(m, k) * b(n, k)
__global__ void naive_product(Operand a, Operand b, float* out, int64_t M, int64_t N, int64_t K) {
  const int64_t at = element(), m = at / N, n = at % N;
  if (m >= M) return;
  float sum = 0.0f;
  for (int64_t k = 0; k < K; ++k) sum += a(m, k) * b(n, k);
  out[at] = sum;
}

inline void multiply(Operand a, Operand b, float* out, int64_t M, int64_t N, int64_t K, cudaStream_t stream) {
  naive_product<<<blocks_for(M * N), kThreads, 0, stream>>>(a, b, out, M, N, K);
}
