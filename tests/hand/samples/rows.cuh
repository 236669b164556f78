// RMSNorm and its gradient, with a block of 256 threads for each row.
#pragma once

__device__ inline float block_sum(float value) {
  __shared__ float parts[8];
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  __syncthreads();
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
  __syncthreads();
  float sum = 0;
  for (float part : parts) sum += part;
  return sum;
}

__device__ inline float row_scale(const float* x, int C, float eps) {
  float squares = 0;
  for (int c = threadIdx.x; c < C; c += 256) squares += x[c] * x[c];
  return 1 / sqrtf(block_sum(squares) / C + eps);
}

__global__ void forward_rows(const float* x, const float* w, float* y, int C, float eps) {
  const size_t start = size_t(blockIdx.x) * C;
  const float scale = row_scale(x + start, C, eps);
  for (int c = threadIdx.x; c < C; c += 256) y[start + c] = x[start + c] * scale * w[c];
}

__global__ void backward_rows(const float* x, const float* w, const float* dy, float* dx, int C, float eps) {
  const size_t start = size_t(blockIdx.x) * C;
  const float scale = row_scale(x + start, C, eps);
  float products = 0;
  for (int c = threadIdx.x; c < C; c += 256) products += dy[start + c] * w[c] * x[start + c];
  const float along = block_sum(products) / C * scale * scale;
  for (int c = threadIdx.x; c < C; c += 256) dx[start + c] = scale * (dy[start + c] * w[c] - along * x[start + c]);
}
