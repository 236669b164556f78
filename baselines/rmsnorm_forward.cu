// Plain baseline for rmsnorm_forward: a block for each row, which it reads twice, one element a thread at a time.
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

__global__ void normalise(const bf16* x, const bf16* w, bf16* y, int H, float eps) {
  const int64_t start = int64_t(blockIdx.x) * H;
  float squares = 0.0f;
  for (int64_t j = threadIdx.x; j < H; j += kThreads) squares += float(x[start + j]) * float(x[start + j]);
  const float rstd = rsqrtf(block_sum(squares) / H + eps);
  for (int64_t j = threadIdx.x; j < H; j += kThreads) y[start + j] = bf16(float(x[start + j]) * rstd * float(w[j]));
}

}  // namespace

extern "C" void launch(const bf16* x, const bf16* w, bf16* y, int B, int H, float eps, void*, cudaStream_t stream) {
  normalise<<<B, kThreads, 0, stream>>>(x, w, y, H, eps);
}
