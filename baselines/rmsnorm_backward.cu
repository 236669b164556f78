// Plain baseline for rmsnorm_backward: a block for each row gives dx. Then a thread for each column and part of the
// rows reads x and dy again for dw.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <algorithm>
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

// Into how many parts the rows are cut for the sums across them, so that those fill the GPU.
int count_parts(int B, int H) { return std::max(1, std::min({B / 32, 256, (1 << 20) / H})); }

__global__ void input_gradient(const bf16* x, const bf16* w, const bf16* dy, bf16* dx, float* rstds, int H, float eps) {
  const int64_t start = int64_t(blockIdx.x) * H;
  float squares = 0.0f, dot = 0.0f;
  for (int64_t j = threadIdx.x; j < H; j += kThreads) {
    const float value = float(x[start + j]);
    squares += value * value;
    dot += float(dy[start + j]) * float(w[j]) * value;
  }
  const float rstd = rsqrtf(block_sum(squares) / H + eps), along = block_sum(dot) * rstd / H;
  if (threadIdx.x == 0) rstds[blockIdx.x] = rstd;
  for (int64_t j = threadIdx.x; j < H; j += kThreads)
    dx[start + j] = bf16(rstd * (float(dy[start + j]) * float(w[j]) - float(x[start + j]) * rstd * along));
}

__global__ void sum_parts(const bf16* x, const bf16* dy, const float* rstds, float* parts, int B, int H) {
  const int64_t j = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (j >= H) return;
  float sum = 0.0f;
  for (int64_t row = blockIdx.y; row < B; row += gridDim.y)
    sum += float(dy[row * H + j]) * float(x[row * H + j]) * rstds[row];
  parts[int64_t(blockIdx.y) * H + j] = sum;
}

__global__ void add_parts(const float* parts, bf16* sums, int count, int H) {
  const int64_t j = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (j >= H) return;
  float sum = 0.0f;
  for (int64_t part = 0; part < count; part++) sum += parts[part * H + j];
  sums[j] = bf16(sum);
}

}  // namespace

extern "C" size_t workspace_bytes(int B, int H) { return sizeof(float) * (B + size_t(count_parts(B, H)) * H); }

extern "C" void launch(const bf16* x, const bf16* w, const bf16* dy, bf16* dx, bf16* dw, int B, int H, float eps,
                       void* workspace, cudaStream_t stream) {
  float *rstds = static_cast<float*>(workspace), *parts = rstds + B;
  const int count = count_parts(B, H), across = (H - 1) / kThreads + 1;
  input_gradient<<<B, kThreads, 0, stream>>>(x, w, dy, dx, rstds, H, eps);
  sum_parts<<<dim3(across, count), kThreads, 0, stream>>>(x, dy, rstds, parts, B, H);
  add_parts<<<across, kThreads, 0, stream>>>(parts, dw, count, H);
}
