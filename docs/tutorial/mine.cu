// A plain first try: one thread for each row.
__global__ void normalise(const float* x, const float* bias, float* y, int R, int C, float eps) {
  const size_t row = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= R) return;
  x += row * C;
  y += row * C;
  float sum = 0;
  for (int c = 0; c < C; c++) sum += (x[c] + bias[c]) * (x[c] + bias[c]);
  const float scale = rsqrtf(sum + eps);
  for (int c = 0; c < C; c++) y[c] = (x[c] + bias[c]) * scale;
}

extern "C" void launch(const float* x, const float* bias, float* y, int R, int C, float eps, void* workspace,
                       cudaStream_t stream) {
  normalise<<<(R - 1) / 128 + 1, 128, 0, stream>>>(x, bias, y, R, C, eps);
}
