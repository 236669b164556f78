// One thread an element: each sum is read straight from global memory, and the ReLU's mask is a kernel of its own.
// A plain baseline for mlp_backward_fp32.
#include "naive.cuh"

__global__ void column_sums(const float* matrix, float* out, int64_t M, int64_t N) {
  const int64_t n = element();
  if (n >= N) return;
  float sum = 0.0f;
  for (int64_t m = 0; m < M; ++m) sum += matrix[m * N + n];
  out[n] = sum;
}

extern "C" size_t workspace_bytes(int B, int I, int H, int O) { return sizeof(float) * B * H; }

extern "C" void launch(const float* x, const float* h, const float* w1, const float* w2, const float* dy, float* dx,
                       float* dw1, float* db1, float* dw2, float* db2, int B, int I, int H, int O, void* workspace,
                       cudaStream_t stream) {
  float* dh = static_cast<float*>(workspace);
  multiply({dy, O, 1}, {w2, 1, H}, dh, B, H, O, stream);
  finish(dh, MaskBy{h}, B, H, stream);
  multiply({dh, H, 1}, {w1, 1, I}, dx, B, I, H, stream);
  multiply({dh, 1, H}, {x, 1, I}, dw1, H, I, B, stream);
  multiply({dy, 1, O}, {h, 1, H}, dw2, O, H, B, stream);
  column_sums<<<blocks_for(H), kThreads, 0, stream>>>(dh, db1, B, H);
  column_sums<<<blocks_for(O), kThreads, 0, stream>>>(dy, db2, B, O);
}
