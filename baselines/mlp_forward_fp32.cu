// Plain baseline for mlp_forward_fp32: two products from shared-memory tiles, with no tensor cores.
// The bias and the ReLU are applied as each sum is stored.
#include "plain.cuh"

using namespace plain;

extern "C" size_t workspace_bytes(int B, int I, int H, int O) {
  return std::max(product_bytes(B, H, I), product_bytes(B, O, H));
}

extern "C" void launch(const float* x, const float* w1, const float* b1, const float* w2, const float* b2, float* h,
                       float* y, int B, int I, int H, int O, void* workspace, cudaStream_t stream) {
  float* partials = static_cast<float*>(workspace);
  multiply<float>({x, I, 1}, {w1, I, 1}, {h, b1, true}, B, H, I, partials, stream);  // h = relu(x @ w1.T + b1)
  multiply<float>({h, H, 1}, {w2, H, 1}, {y, b2}, B, O, H, partials, stream);        // y = h @ w2.T + b2
}
