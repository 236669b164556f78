// Calls the exported kernel, and compares every element with a loop on the host.
#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "unit_rows.h"

void must(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
  std::exit(1);
}

void must(unit_rows_status status) {
  if (status == UNIT_ROWS_OK) return;
  std::fprintf(stderr, "%s\n", unit_rows_last_error());
  std::exit(1);
}

float* upload(const std::vector<float>& values) {
  float* copy = nullptr;
  must(cudaMalloc(&copy, values.size() * sizeof(float)));
  must(cudaMemcpy(copy, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice));
  return copy;
}

int main() {
  const int R = 16384, C = 1024;
  const float eps = 1e-6f;
  std::vector<float> x(R * C), bias(C), y(R * C);
  for (int i = 0; i < R * C; i++) x[i] = i % 1001 / 500.0f - 1;
  for (int c = 0; c < C; c++) bias[c] = c % 7 / 10.0f;
  float *gpu_x = upload(x), *gpu_bias = upload(bias), *gpu_y = upload(y);
  cudaStream_t stream;
  must(cudaStreamCreate(&stream));

  size_t bytes = 0;
  void* workspace = nullptr;
  must(unit_rows_workspace_bytes(R, C, &bytes));
  if (bytes) must(cudaMalloc(&workspace, bytes));
  must(unit_rows_run(gpu_x, gpu_bias, gpu_y, R, C, eps, workspace, bytes, stream));

  must(cudaStreamSynchronize(stream));
  must(cudaMemcpy(y.data(), gpu_y, y.size() * sizeof(float), cudaMemcpyDeviceToHost));
  int wrong = 0;
  for (int r = 0; r < R; r++) {
    double sum = eps;
    for (int c = 0; c < C; c++) sum += std::pow(x[r * C + c] + bias[c], 2);
    for (int c = 0; c < C; c++) wrong += !(std::abs(y[r * C + c] - (x[r * C + c] + bias[c]) / std::sqrt(sum)) < 1e-6);
  }
  std::printf("%d of %d elements are wrong\n", wrong, R * C);
  return wrong != 0;
}
