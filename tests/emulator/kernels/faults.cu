// Kernels that end a run. A comment marks the line that the report must name.
#include <assert.h>

__global__ void read_at(const float* x, float* y, int n) {
  if (blockIdx.x == 1 && threadIdx.x == 2) *y = __ldg(x + n);  // read_at
}

__global__ void write_input(float* x) { *x = 1; }  // write_input

__global__ void vector_at(const float* x, float4* y, int n) {
  *y = *reinterpret_cast<const float4*>(x + n);  // vector_at
}

__global__ void local_vector(const float4* x, float* y) {
  float values[4];
  *reinterpret_cast<float4*>(values) = *x;
  *y = values[3 - threadIdx.x];
}

__global__ void static_at(float* y, int n) {
  __shared__ float tile[64];
  tile[n] = 1;  // static_at
  __syncthreads();
  *y = tile[threadIdx.x];
}

__global__ void dynamic_at(int n) {
  extern __shared__ float words[];
  words[n] = 1;
}

__global__ void two_barriers() {
  if (threadIdx.x < 32) asm volatile("bar.sync 1, 64;");  // two_barriers
  else __syncthreads();
}

__global__ void absent_lanes(float* y) {
  if (threadIdx.x < 16) *y = __shfl_xor_sync(~0u, *y, 1);  // absent_lanes
  __syncthreads();
}

__global__ void copy_from(const float* x) {
  __shared__ float4 chunk;
  const unsigned to = __cvta_generic_to_shared(&chunk);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(x));  // copy_from
}

__global__ void asserts(int n) { assert(n > 0); }  // asserts
__global__ void divides(float* y, int n) { *y = 7 / n; }
__global__ void shifts(float* y, int n) { *y = 1u << n; }

__global__ void deep(float* y, int n) {
  float values[100000];
  for (int i = 0; i < 100000; i++) values[i] = y[i % 2];
  *y = values[n];
}

LAUNCH {
  TEST(read_at) read_at<<<2, 4>>>(x, y, n);
  TEST(write_input) write_input<<<1, 1>>>(const_cast<float*>(x));
  TEST(vector_at) vector_at<<<1, 1>>>(x, reinterpret_cast<float4*>(y), n);
  TEST(local_vector) local_vector<<<1, 1>>>(reinterpret_cast<const float4*>(x), y);
  TEST(static_at) static_at<<<1, 1>>>(y, n);
  TEST(dynamic_at) dynamic_at<<<1, 1, 256>>>(n);
  TEST(two_barriers) two_barriers<<<1, 64>>>();
  TEST(absent_lanes) absent_lanes<<<1, 32>>>(y);
  TEST(copy_from) copy_from<<<1, 1>>>(x + n);
  TEST(asserts) asserts<<<1, 1>>>(n);
  TEST(divides) divides<<<1, 1>>>(y, n);
  TEST(shifts) shifts<<<1, 1>>>(y, n);
  TEST(deep) deep<<<1, 1>>>(y, n);
  TEST(memset) cudaMemsetAsync(y, 0, 4 * n, stream);
}
