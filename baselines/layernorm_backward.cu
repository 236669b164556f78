// Plain baseline for layernorm_backward: a block for each row gives dx. Then a thread for each column and part of the
// rows reads x and dy again for dw and db.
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

__global__ void input_gradient(const bf16* x, const bf16* w, const bf16* dy, const float* means, const float* rstds,
                               bf16* dx, int H) {
  const int64_t start = int64_t(blockIdx.x) * H;
  const float mean = means[blockIdx.x], rstd = rstds[blockIdx.x];
  float sum = 0.0f, dot = 0.0f;
  for (int64_t j = threadIdx.x; j < H; j += kThreads) {
    const float g = float(dy[start + j]) * float(w[j]);
    sum += g;
    dot += g * (float(x[start + j]) - mean) * rstd;
  }
  const float shift = block_sum(sum) / H, along = block_sum(dot) / H;
  for (int64_t j = threadIdx.x; j < H; j += kThreads) {
    const float g = float(dy[start + j]) * float(w[j]), xhat = (float(x[start + j]) - mean) * rstd;
    dx[start + j] = bf16(rstd * (g - shift - xhat * along));
  }
}

__global__ void sum_parts(const bf16* x, const bf16* dy, const float* means, const float* rstds, float* dw_parts,
                          float* db_parts, int B, int H) {
  const int64_t j = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (j >= H) return;
  float dw = 0.0f, db = 0.0f;
  for (int64_t row = blockIdx.y; row < B; row += gridDim.y) {
    dw += float(dy[row * H + j]) * (float(x[row * H + j]) - means[row]) * rstds[row];
    db += float(dy[row * H + j]);
  }
  dw_parts[int64_t(blockIdx.y) * H + j] = dw;
  db_parts[int64_t(blockIdx.y) * H + j] = db;
}

__global__ void add_parts(const float* parts, bf16* sums, int count, int H) {
  const int64_t j = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (j >= H) return;
  float sum = 0.0f;
  for (int64_t part = 0; part < count; part++) sum += parts[part * H + j];
  sums[j] = bf16(sum);
}

}  // namespace

extern "C" size_t workspace_bytes(int B, int H) { return sizeof(float) * 2 * count_parts(B, H) * H; }

extern "C" void launch(const bf16* x, const bf16* w, const bf16* dy, const float* mean, const float* rstd, bf16* dx,
                       bf16* dw, bf16* db, int B, int H, void* workspace, cudaStream_t stream) {
  const int count = count_parts(B, H), across = (H - 1) / kThreads + 1;
  float *dw_parts = static_cast<float*>(workspace), *db_parts = dw_parts + int64_t(count) * H;
  input_gradient<<<B, kThreads, 0, stream>>>(x, w, dy, mean, rstd, dx, H);
  sum_parts<<<dim3(across, count), kThreads, 0, stream>>>(x, dy, mean, rstd, dw_parts, db_parts, B, H);
  add_parts<<<across, kThreads, 0, stream>>>(dw_parts, dw, count, H);
  add_parts<<<across, kThreads, 0, stream>>>(db_parts, db, count, H);
}
