// Plain baseline for cross_entropy: a block for each row, which it reads three times, element by element.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace {

using bf16 = __nv_bfloat16;

constexpr int kThreads = 256;

// Every thread of the block gets the sum.
__device__ float block_sum(float value) {
  __shared__ float of_warp[kThreads / 32];
  for (int apart = 16; apart > 0; apart /= 2) value += __shfl_xor_sync(0xffffffffu, value, apart);
  __syncthreads();  // the last call's readers are done
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  float sum = 0.0f;
  for (float each : of_warp) sum += each;
  return sum;
}

__device__ float block_max(float value) {
  __shared__ float of_warp[kThreads / 32];
  for (int apart = 16; apart > 0; apart /= 2) value = fmaxf(value, __shfl_xor_sync(0xffffffffu, value, apart));
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  for (float each : of_warp) value = fmaxf(value, each);
  return value;
}

__global__ void cross_entropy(const bf16* logits, const int64_t* labels, float* loss, bf16* dlogits, int V) {
  const int64_t start = int64_t(blockIdx.x) * V, label = labels[blockIdx.x];
  float top = -INFINITY;
  for (int64_t j = threadIdx.x; j < V; j += kThreads) top = fmaxf(top, float(logits[start + j]));
  top = block_max(top);

  float total = 0.0f;
  for (int64_t j = threadIdx.x; j < V; j += kThreads) total += expf(float(logits[start + j]) - top);
  total = block_sum(total);

  if (threadIdx.x == 0) loss[blockIdx.x] = logf(total) - (float(logits[start + label]) - top);
  const float scale = 1.0f / total;
  for (int64_t j = threadIdx.x; j < V; j += kThreads)
    dlogits[start + j] = bf16(expf(float(logits[start + j]) - top) * scale - (j == label));
}

}  // namespace

extern "C" void launch(const bf16* logits, const int64_t* labels, float* loss, bf16* dlogits, int B, int V, void*,
                       cudaStream_t stream) {
  cross_entropy<<<B, kThreads, 0, stream>>>(logits, labels, loss, dlogits, V);
}
