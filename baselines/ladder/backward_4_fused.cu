// Fused product and ReLU: a sum of dh meets the ReLU's mask while it is in a register, so dh is written only once.
// A plain baseline for mlp_backward_fp32.
#include "parameters.cuh"
#include "transpose.cuh"

extern "C" size_t workspace_bytes(int B, int I, int H, int O) { return sizeof(float) * H * (size_t(B) + I + O); }

extern "C" void launch(const float* x, const float* h, const float* w1, const float* w2, const float* dy, float* dx,
                       float* dw1, float* db1, float* dw2, float* db2, int B, int I, int H, int O, void* workspace,
                       cudaStream_t stream) {
  float *dh = static_cast<float*>(workspace), *w1t = dh + int64_t(B) * H, *w2t = w1t + int64_t(I) * H;
  transpose(w1, w1t, H, I, stream);
  transpose(w2, w2t, O, H, stream);
  multiply<kAlongSums>({dy, O, 1}, {w2t, O, 1}, dh, B, H, O, stream, MaskBy{h});
  multiply<kAlongSums>({dh, H, 1}, {w1t, H, 1}, dx, B, I, H, stream);
  parameter_gradients(dh, x, dw1, db1, B, H, I, stream);
  parameter_gradients(dy, h, dw2, db2, B, O, H, stream);
}
