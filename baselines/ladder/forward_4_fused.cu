// Fused product and ReLU: a sum gets its bias and its ReLU while it is in a register, so h is written only once.
// A plain baseline for mlp_forward_fp32.
#include "tiles.cuh"
#include "transpose.cuh"

extern "C" size_t workspace_bytes(int B, int I, int H, int O) { return sizeof(float) * H * (size_t(I) + O); }

extern "C" void launch(const float* x, const float* w1, const float* b1, const float* w2, const float* b2, float* h,
                       float* y, int B, int I, int H, int O, void* workspace, cudaStream_t stream) {
  float *w1t = static_cast<float*>(workspace), *w2t = w1t + int64_t(I) * H;
  transpose(w1, w1t, H, I, stream);
  transpose(w2, w2t, O, H, stream);
  multiply<kAlongColumns>({x, I, 1}, {w1t, 1, H}, h, B, H, I, stream, AddBias{b1, true});
  multiply<kAlongColumns>({h, H, 1}, {w2t, 1, O}, y, B, O, H, stream, AddBias{b2, false});
}
