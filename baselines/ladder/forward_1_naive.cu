// One thread an element: each sum is read straight from global memory, and bias and ReLU are kernels of their own.
// A plain baseline for mlp_forward_fp32.
#include "naive.cuh"

extern "C" void launch(const float* x, const float* w1, const float* b1, const float* w2, const float* b2, float* h,
                       float* y, int B, int I, int H, int O, void* workspace, cudaStream_t stream) {
  multiply({x, I, 1}, {w1, I, 1}, h, B, H, I, stream);
  finish(h, AddBias{b1, true}, B, H, stream);
  multiply({h, H, 1}, {w2, H, 1}, y, B, O, H, stream);
  finish(y, AddBias{b2, false}, B, O, stream);
}
